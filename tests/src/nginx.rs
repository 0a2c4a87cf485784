//! nginx, as an upstream or a peer.

use crate::Lab;

/// One process, so that it can be ended by its id.
pub fn config(lab: &Lab, top: &str, http: &str) -> String {
    let folder = lab.path("").display().to_string();
    format!(
        "{top} daemon off; master_process off; user root; pid {folder}/nginx.pid; error_log stderr crit; worker_rlimit_nofile 20000;
         events {{ worker_connections 19000; }}
         http {{ access_log off; keepalive_requests 100000000; tcp_nodelay on; sendfile on; {http} }}"
    )
}
