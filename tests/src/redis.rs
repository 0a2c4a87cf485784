//! Real Redis servers, and a relay that can swallow or delay their traffic.

use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::process::{Process, output};
use crate::{Lab, upstream, wait_for};

pub struct Redis {
    pub address: SocketAddr,
    pub process: Process,
    config: PathBuf,
    flags: Vec<String>,
}

impl Redis {
    pub fn start(lab: &Lab) -> Self {
        Self::with(lab, lab.address(), "", &[])
    }

    /// `REDIS_SERVER` names another server to test against, such as Valkey's.
    pub fn with(lab: &Lab, address: SocketAddr, config: &str, flags: &[&str]) -> Self {
        let (port, folder) = (address.port(), lab.path(&format!("redis-{}", address.port())));
        std::fs::create_dir_all(&folder).unwrap();
        let config = lab.write(
            &format!("redis-{port}.conf"),
            format!("port {port}\ndir {}\n{config}\n", folder.display()),
        );
        let flags: Vec<_> = flags.iter().map(|&flag| flag.into()).collect();
        Self { process: spawn(address, &config, &flags), address, config, flags }
    }

    /// A cluster of `nodes` servers with `replicas` for each primary.
    pub fn cluster(lab: &Lab, nodes: usize, replicas: usize) -> Vec<Self> {
        let config = "cluster-enabled yes\ncluster-node-timeout 1000\nrepl-diskless-sync-delay 0\nsave \"\"";
        let servers: Vec<_> = (0..nodes).map(|_| Self::with(lab, lab.address(), config, &[])).collect();
        let addresses: Vec<_> = servers.iter().map(|server| server.address.to_string()).collect();
        servers[0].cli(&format!(
            "--cluster create {} --cluster-replicas {replicas} --cluster-yes",
            addresses.join(" ")
        ));
        wait_for("the cluster", || {
            servers.iter().all(|server| server.cli("cluster info").contains("cluster_state:ok"))
        });
        servers
    }

    /// Starts it again, empty, after it has ended.
    pub fn revive(&mut self) {
        self.process = spawn(self.address, &self.config, &self.flags);
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// The `[redis]` section for it, with every default.
    pub fn default_section(&self) -> String {
        format!("[redis]\nurl = \"{}\"", self.url())
    }

    pub fn cli(&self, command: &str) -> String {
        output(
            Command::new("redis-cli").args(["-p", &self.address.port().to_string()]).args(command.split(' ')),
        )
        .trim()
        .into()
    }
}

fn spawn(address: SocketAddr, config: &std::path::Path, flags: &[String]) -> Process {
    let server = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
    let process = Process::spawn(Command::new(server).arg(config).args(flags), &config.with_extension("log"));
    wait_for("Redis to listen", || TcpStream::connect(address).is_ok());
    process
}

/// The `[redis]` section for one server. `max_wait` is generous, so that a busy machine does not fail open.
pub fn section(address: SocketAddr) -> String {
    format!("[redis]\nurl = \"redis://{address}\"\nmax_wait = \"1s\"\n")
}

pub struct Relay {
    pub address: SocketAddr,
    /// In milliseconds, each way.
    delay: Arc<AtomicU64>,
}

impl Relay {
    pub const SWALLOW: u64 = u64::MAX;

    pub fn start(lab: &Lab, to: SocketAddr, delay: u64) -> Self {
        let (address, delay) = (lab.address(), Arc::new(AtomicU64::new(delay)));
        let (listener, shared) = (limiter_daemon::proxy::listen(address).unwrap(), Arc::downgrade(&delay));
        let relay = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let (Ok((mut client, _)), Some(delay)) = (listener.accept().await, shared.upgrade()) {
                tokio::spawn(async move {
                    let mut server = tokio::net::TcpStream::connect(to).await?;
                    let (client, server) = (client.split(), server.split());
                    tokio::try_join!(pass(client.0, server.1, &delay), pass(server.0, client.1, &delay))
                });
            }
        };
        std::thread::spawn(|| upstream::runtime().block_on(relay));
        Self { address, delay }
    }

    pub fn set_delay(&self, millis: u64) {
        self.delay.store(millis, SeqCst);
    }
}

/// A connection that has lost bytes stays silent for good, as one does behind a firewall that forgot it.
async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    delay: &AtomicU64,
) -> std::io::Result<()> {
    let (mut buffer, mut silent) = (vec![0; 1 << 16], false);
    loop {
        let length = from.read(&mut buffer).await?;
        silent |= delay.load(SeqCst) == Relay::SWALLOW;
        if length == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        } else if !silent {
            if let millis @ 1..10_000 = delay.load(SeqCst) {
                tokio::time::sleep(Duration::from_millis(millis)).await;
            }
            to.write_all(&buffer[..length]).await?;
        }
    }
}
