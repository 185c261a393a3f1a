//! A cluster is on loopback unless told otherwise, and says so when it is not.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use crate::loopback::Node;
use crate::losses::entries;
use crate::{Result, program, start};

/// The address of each TCP socket that `node` listens on, in the kernel's hexadecimal.
fn listening_addresses(node: &Node) -> Result<Vec<String>> {
    const LISTENING: &str = "0A";
    let process = PathBuf::from(format!("/proc/{}", node.process.id()));
    let open = entries(&process.join("fd")).flat_map(fs::read_link);
    let open = Vec::from_iter(open);
    // A kernel without IPv6 lacks the second table.
    let tables = fs::read_to_string(process.join("net/tcp"))?
        + &fs::read_to_string(process.join("net/tcp6")).unwrap_or_default();
    let addresses = tables.lines().filter_map(|socket| {
        let fields = Vec::from_iter(socket.split_whitespace());
        let is_own = open.contains(&format!("socket:[{}]", fields[9]).into());
        let (address, _port) = fields[1].split_once(':')?;
        (is_own && fields[3] == LISTENING).then(|| address.to_owned())
    });
    Ok(addresses.collect())
}

pub async fn every_port_is_on_loopback() -> Result {
    let (cluster, _client) = start(&[], &[&[]]).await?;
    let loopback = format!("{:08X}", u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets()));
    assert_eq!(listening_addresses(&cluster.scheduler)?, [&*loopback]);
    assert_eq!(listening_addresses(&cluster.executors[0])?, [&*loopback; 3]);
    Ok(())
}

/// What `arguments` print. A bad flag that is checked later ends the program before it opens any socket.
fn messages(arguments: &str) -> Result<String> {
    let bad_flag = match arguments.starts_with("scheduler") {
        true => "--stage-max-failures=2",
        false => "--cuda-device=99",
    };
    let mut command = Command::new(program());
    command.args(arguments.split(' ')).arg(bad_flag);
    Ok(String::from_utf8(
        command.env_remove("RUST_LOG").output()?.stderr,
    )?)
}

pub async fn another_address_is_announced() -> Result {
    for (arguments, exposed) in [
        ("scheduler --bind-host=0.0.0.0", Some("0.0.0.0:50050")),
        (
            "executor --bind-host=:: --scheduler-host=far.invalid",
            Some("[::]:50051, [::]:50052, [::]:50053"),
        ),
        ("scheduler", None),
        ("executor --bind-host=::1 --scheduler-host=[::1]", None),
    ] {
        let log = messages(arguments)?;
        let warned = log.split_once("--bind-host exposes ");
        let warned = warned.and_then(|(_, rest)| rest.split_once(" with no authentication"));
        assert_eq!(warned.map(|(addresses, _)| addresses), exposed, "{log}");
        assert!(!log.contains("Give --"), "{log}");
    }
    Ok(())
}

pub async fn addresses_that_cannot_meet_are_refused() -> Result {
    for (arguments, cause) in [
        (
            "scheduler --external-host=far.invalid",
            "--external-host far.invalid is not loopback",
        ),
        (
            "executor --external-host=far.invalid",
            "--external-host far.invalid is not loopback",
        ),
        (
            "executor --scheduler-host=far.invalid",
            "--scheduler-host far.invalid is not loopback",
        ),
        (
            "scheduler --bind-host=192.0.2.1",
            "--external-host localhost does not lead to --bind-host 192.0.2.1",
        ),
    ] {
        let log = messages(arguments)?;
        assert!(log.contains(cause), "{log}");
    }
    Ok(())
}
