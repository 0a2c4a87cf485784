//! Floods that send at a fixed rate, whatever comes back.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use limiter_tests::client::{bearer, head};
use limiter_tests::http2;
use socket2::{Domain, Socket, Type};

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Pipelined,
    Http2,
    Reconnecting,
}

/// Connections that the server closes are opened again.
pub fn press(manner: Manner, target: SocketAddr, stop: &AtomicBool) {
    let (per_second, lanes, per_write) =
        if manner == Manner::Reconnecting { (3000.0, 32, 1) } else { (10_000.0, 16, 10) };
    let mut lanes: Vec<_> = (0..lanes).map(|_| Lane::open(manner, target)).collect();
    let (started, mut writes) = (Instant::now(), 0);
    while !stop.load(Relaxed) && started.elapsed().as_secs() < 60 {
        std::thread::sleep(Duration::from_millis(4));
        let (first, count) = (writes, lanes.len());
        while ((writes * per_write) as f64) < started.elapsed().as_secs_f64() * per_second {
            let lane = &mut lanes[writes % count];
            if manner == Manner::Reconnecting {
                *lane = Lane::open(manner, target);
            }
            (0..per_write).for_each(|_| lane.queue(manner));
            writes += 1;
        }
        // A new connection cannot send until the next round.
        let due = if manner == Manner::Reconnecting { 0..count } else { first..writes };
        for lane in due.map(|index| index % count) {
            if !lanes[lane].unsent.is_empty() && !lanes[lane].flush() && manner != Manner::Reconnecting {
                lanes[lane] = Lane::open(manner, target);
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
    fn open(manner: Manner, target: SocketAddr) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        let _in_progress = socket.connect(&target.into());
        Self {
            socket,
            unsent: if manner == Manner::Http2 { http2::opening() } else { Vec::new() },
            stream: 1,
        }
    }

    fn queue(&mut self, manner: Manner) {
        if manner == Manner::Http2 {
            self.unsent.extend(http2::get(self.stream, "/tight/", "bad"));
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
