//! A scheduler and executors, as child processes that only this machine can reach.

use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use ballista::prelude::{SessionConfigExt, SessionContextExt};
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::CudaExt;
use tempfile::TempDir;
use tokio::net::TcpSocket;

const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;
const LONGEST_START: Duration = Duration::from_secs(120);

/// A process that ends, and loses its files, when this is dropped.
pub struct Node {
    pub process: Child,
    #[allow(dead_code, reason = "only a test looks inside")]
    pub folder: TempDir,
}

impl Node {
    /// Returns once the process listens on `port`.
    fn start(command: &mut Command, port: u16, folder: TempDir) -> io::Result<Self> {
        command.args(["--external-host", &HOST.to_string()]);
        command.args(["--bind-port", &port.to_string()]);
        command.args(["--log-level-setting", "error,datafusion_cuda=warn"]);
        let process = command.stdin(Stdio::null()).spawn()?;
        let (mut node, start) = (Self { process, folder }, Instant::now());
        while TcpStream::connect((HOST, port)).is_err() {
            if node.process.try_wait()?.is_some() || start.elapsed() > LONGEST_START {
                let role = command.get_args().next().unwrap_or_default().display();
                return Err(io::Error::other(format!("the {role} did not start")));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(node)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub struct Cluster {
    program: PathBuf,
    environment: Vec<(String, String)>,
    port: u16,
    pub executors: Vec<Node>,
    #[allow(dead_code, reason = "only a test looks inside")]
    pub scheduler: Node,
}

/// A free port, which the system gives to no other program while the socket lives. A server that
/// names the port can still listen on it.
fn reserve_port() -> io::Result<(u16, TcpSocket)> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((HOST, 0).into())?;
    Ok((socket.local_addr()?.port(), socket))
}

impl Cluster {
    /// Starts a scheduler with `flags`. `program` is `datafusion-cuda-ballista`.
    pub fn start(program: &Path, flags: &[&str]) -> io::Result<Self> {
        Self::start_with(program, flags, Vec::new())
    }

    /// As [`Self::start`], with more variables in the `environment` of each process.
    pub fn start_with(
        program: &Path,
        flags: &[&str],
        environment: Vec<(String, String)>,
    ) -> io::Result<Self> {
        let (port, _reserved) = reserve_port()?;
        let mut command = Command::new(program);
        command.arg("scheduler").args(flags);
        command.envs(environment.clone());
        Ok(Self {
            program: program.to_owned(),
            environment,
            port,
            executors: Vec::new(),
            scheduler: Node::start(&mut command, port, TempDir::new()?)?,
        })
    }

    /// Starts an executor with `flags`. It opens its port after it has joined the scheduler.
    pub fn add_executor(&mut self, flags: &[&str]) -> io::Result<()> {
        let reserved = [reserve_port()?, reserve_port()?, reserve_port()?];
        let [port, grpc, health] = reserved.each_ref().map(|(port, _)| *port);
        let folder = TempDir::new()?;
        let mut command = Command::new(&self.program);
        command.arg("executor").args(flags);
        command.envs(self.environment.clone());
        command.args(["--scheduler-host", &HOST.to_string()]);
        command.args(["--scheduler-port", &self.port.to_string()]);
        command.args(["--bind-grpc-port", &grpc.to_string()]);
        command.args(["--bind-health-port", &health.to_string()]);
        command.arg("--work-dir").arg(folder.path());
        self.executors
            .push(Node::start(&mut command, port, folder)?);
        Ok(())
    }

    pub fn url(&self) -> String {
        format!("df://{HOST}:{}", self.port)
    }

    pub async fn client(&self) -> datafusion::common::Result<SessionContext> {
        let state = SessionStateBuilder::new_with_default_features()
            .with_config(SessionConfig::new_with_ballista().with_information_schema(true))
            .build();
        let ctx = SessionContext::remote_with_state(&self.url(), state).await?;
        Ok(ctx.with_cuda()?.enable_url_table())
    }
}
