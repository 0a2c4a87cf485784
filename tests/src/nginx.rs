//! nginx, as an upstream or a peer.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use crate::process::Process;
use crate::{Lab, wait_for};

/// Starts it with this `http` block, and waits until it listens on `address`.
pub fn serve(lab: &Lab, address: SocketAddr, http: &str) -> Process {
    let config = lab.write("nginx.conf", config(lab, "", http));
    let process = Process::spawn(Command::new("nginx").arg("-c").arg(config), &lab.path("nginx.log"));
    wait_for("nginx", || TcpStream::connect(address).is_ok());
    process
}

/// One process, so that it can be ended by its id.
pub fn config(lab: &Lab, top: &str, http: &str) -> String {
    let folder = lab.path("").display().to_string();
    format!(
        "{top} daemon off; master_process off; user root; pid {folder}/nginx.pid; error_log stderr crit; worker_rlimit_nofile 20000;
         events {{ worker_connections 19000; }}
         http {{ access_log off; keepalive_requests 100000000; tcp_nodelay on; sendfile on; {http} }}"
    )
}
