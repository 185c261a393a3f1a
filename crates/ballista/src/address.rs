//! Where a scheduler or an executor listens. Ballista has no authentication, so the default is loopback.

use std::net::{IpAddr, SocketAddr};

use crate::Result;

pub const LOOPBACK: &str = "127.0.0.1";

/// The address of `--bind-host`, which every port of a process is on.
#[derive(Clone, Copy)]
pub struct BindHost(IpAddr);

fn ip_address(host: &str) -> std::result::Result<IpAddr, std::net::AddrParseError> {
    host.trim_matches(['[', ']']).parse()
}

fn is_loopback(host: &str) -> bool {
    let by_name = host.eq_ignore_ascii_case("localhost");
    ip_address(host).map_or(by_name, |address| address.is_loopback())
}

impl BindHost {
    pub fn parse(host: &str) -> Result<Self> {
        match ip_address(host) {
            Ok(address) => Ok(Self(address)),
            Err(error) => Err(format!("--bind-host {host}: {error}").into()),
        }
    }

    pub fn with_port(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.0, port)
    }

    /// Refuses a `flag` that names another machine, which could not connect back to loopback.
    pub fn check_peer(self, flag: &str, host: &str) -> Result<()> {
        if self.0.is_loopback() && !is_loopback(host) {
            return Err(format!(
                "{flag} {host} is not loopback, but no other machine can reach --bind-host {}. \
                 Give --bind-host an address on a network that you trust",
                self.0
            )
            .into());
        }
        Ok(())
    }

    /// Refuses an `--external-host` that cannot lead to this address.
    pub fn check_external(self, host: &str) -> Result<()> {
        if is_loopback(host) && !self.0.is_loopback() && !self.0.is_unspecified() {
            return Err(format!(
                "--external-host {host} does not lead to --bind-host {}. \
                 Give --external-host that address, or a name for it",
                self.0
            )
            .into());
        }
        self.check_peer("--external-host", host)
    }

    /// Logs what other machines can do through `ports`, if they can reach them.
    pub fn warn_of_exposure(self, ports: &[u16], abilities: &str) {
        if !self.0.is_loopback() {
            let addresses = ports.iter().map(|&port| self.with_port(port).to_string());
            log::warn!(
                "--bind-host exposes {} with no authentication and no encryption. Whoever can connect can {abilities}",
                Vec::from_iter(addresses).join(", ")
            );
        }
    }
}
