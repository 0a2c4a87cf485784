//! A good tenant beside each kind of flood.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use limiter_tests::certificates;
use limiter_tests::client::{bearer, head};
use limiter_tests::process::{Process, shell};
use socket2::{Domain, Socket, Type};

use crate::peers::{self, Contender};
use crate::rig::{self, GATEWAY, Rig};
use crate::{Options, table, wrk};

/// A second address of the gateway's. Traffic to it leaves from an address of its own.
const TARGET: &str = "198.18.0.5";
/// How long a flood runs before anything is measured.
const ONSET: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, PartialEq)]
enum Flood {
    Retries,
    Tls,
    MadeUp,
    Pipelined,
    Http2,
    Reconnecting,
}

pub fn run(options: &Options) {
    let rig = Rig::new();
    certificates::issue(&rig.lab, "site");
    shell(&format!(
        "ip address add {TARGET}/24 dev gateway; cd '{}'; cat site.pem site.key > both.pem",
        rig.lab.path("").display()
    ));
    rig.remote.run(|| shell(&format!("ip route add {TARGET} dev remote src 198.18.0.3")));
    table::heading(
        "A good tenant beside a flood",
        &["flood", "gateway", "throughput kept", "p99 ÷ without the flood", "gateway's CPU, flood alone"],
    );
    for (name, flood) in [
        ("retries on 512 connections", Flood::Retries),
        ("the same over TLS", Flood::Tls),
        ("the same with made-up tokens", Flood::MadeUp),
        ("pipelined, 10,000 a second", Flood::Pipelined),
        ("HTTP/2, 10,000 a second", Flood::Http2),
        ("reconnecting, 3,000 a second", Flood::Reconnecting),
    ] {
        for contender in contenders(&rig, flood) {
            let scheme = if flood == Flood::Tls { "https" } else { "http" };
            let good = || {
                wrk::run(
                    &rig,
                    &format!("{scheme}://{GATEWAY}:{}/open/", contender.port),
                    &wrk::with_key("key-good"),
                    options.seconds,
                )
            };
            let before = good();
            let (beside, cpu) = during(&rig, flood, &contender, || {
                (good(), rig::gateway_cpu(|| std::thread::sleep(ONSET)).1 / ONSET.as_secs_f64())
            });
            let cells = [
                format!("{:.0}%", 100.0 * beside.per_second() / before.per_second()),
                format!("{:.1}", beside.p99 / before.p99),
                format!("{:.0}%", 100.0 * cpu.max(0.0)),
            ];
            table::row(name, [contender.name.clone()].into_iter().chain(cells));
        }
    }
}

fn contenders(rig: &Rig, flood: Flood) -> Vec<Contender> {
    let tls = |text: &str| if flood == Flood::Tls { text.to_owned() } else { String::new() };
    let mut all =
        vec![peers::limiter(rig, "limiter", &tls("tls = { cert = \"site.pem\", key = \"site.key\" }"), "")];
    if flood == Flood::Reconnecting {
        all.push(peers::limiter(rig, "limiter, `limit_connections`", "holds.limit_connections = true", ""));
    }
    all.push(peers::nginx(rig, &tls("ssl")));
    let bind = tls(&format!("ssl crt {}", rig.lab.path("both.pem").display()));
    for (name, action) in [
        ("HAProxy, 429", "deny deny_status 429"),
        ("HAProxy, `tarpit`", "tarpit deny_status 429"),
        ("HAProxy, `silent-drop`", "silent-drop"),
    ] {
        all.push(peers::haproxy(rig, name, action, &bind));
    }
    all
}

fn during<T>(rig: &Rig, flood: Flood, contender: &Contender, measure: impl FnOnce() -> T) -> T {
    let (stop, remote, log) = (AtomicBool::new(false), &rig.remote, rig.lab.path("flood.log"));
    let port = if flood == Flood::Http2 { contender.http2_port } else { contender.port };
    std::thread::scope(|scope| {
        let _waiting = matches!(flood, Flood::Retries | Flood::Tls | Flood::MadeUp).then(|| {
            let url =
                format!("{}://{TARGET}:{port}/tight/", if flood == Flood::Tls { "https" } else { "http" });
            let header = bearer(if flood == Flood::MadeUp { "nobody" } else { "bad" });
            remote.run(|| {
                Process::spawn(Command::new("wrk").args(["-t1", "-c512", "-d60s", "-H", &header, &url]), &log)
            })
        });
        if _waiting.is_none() {
            scope.spawn(|| remote.run(|| press(flood, format!("{TARGET}:{port}").parse().unwrap(), &stop)));
        }
        std::thread::sleep(ONSET);
        let result = measure();
        stop.store(true, Relaxed);
        result
    })
}

/// Sends at a fixed rate, whatever comes back.
fn press(flood: Flood, target: SocketAddr, stop: &AtomicBool) {
    let (per_second, lanes) = if flood == Flood::Reconnecting { (3000.0, 32) } else { (10_000.0, 16) };
    let mut lanes: Vec<_> = (0..lanes).map(|_| Lane::open(flood, target)).collect();
    let (started, mut sent) = (Instant::now(), 0);
    while !stop.load(Relaxed) && started.elapsed().as_secs() < 60 {
        std::thread::sleep(Duration::from_millis(2));
        while (sent as f64) < started.elapsed().as_secs_f64() * per_second {
            let index = sent / if flood == Flood::Reconnecting { 1 } else { 10 } % lanes.len();
            if flood == Flood::Reconnecting {
                lanes[index] = Lane::open(flood, target);
            }
            lanes[index].queue(flood);
            sent += 1;
        }
        for lane in lanes.iter_mut().filter(|lane| !lane.unsent.is_empty()) {
            if !lane.flush() && flood != Flood::Reconnecting {
                *lane = Lane::open(flood, target);
            }
        }
    }
}

struct Lane {
    socket: Socket,
    unsent: Vec<u8>,
    stream: u32,
}

impl Lane {
    fn open(flood: Flood, target: SocketAddr) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        let _in_progress = socket.connect(&target.into());
        // The preface, the settings, their acknowledgement and a wide window.
        let opening = [
            &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
            &frame(4, 0, 0, &[]),
            &frame(4, 1, 0, &[]),
            &frame(8, 0, 0, &[0x7f, 0, 0, 0]),
        ]
        .concat();
        Self { socket, unsent: if flood == Flood::Http2 { opening } else { Vec::new() }, stream: 1 }
    }

    fn queue(&mut self, flood: Flood) {
        if flood == Flood::Http2 {
            let headers =
                [&[0x82, 0x86, 4, 7][..], b"/tight/", &[1, 1, b'a', 0x0f, 8, 14], b"Bearer key-bad"].concat();
            self.unsent.extend(frame(1, 5, self.stream, &headers));
            self.stream += 2;
        } else {
            self.unsent.extend(head("GET", "/tight/", &[&bearer("bad")]).bytes());
        }
    }

    /// False if the server has closed it.
    fn flush(&mut self) -> bool {
        let is_fine = |error: std::io::Error| error.kind() == ErrorKind::WouldBlock;
        let is_open = self.socket.read(&mut [0; 1 << 15]).map_or_else(is_fine, |length| length > 0);
        is_open
            && self
                .socket
                .write(&self.unsent)
                .map(|length| drop(self.unsent.drain(..length)))
                .map_or_else(is_fine, |()| true)
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&[0, 0, payload.len() as u8, kind, flags][..], &stream.to_be_bytes(), payload].concat()
}
