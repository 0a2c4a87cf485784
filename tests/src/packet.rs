//! Frames for `BPF_PROG_TEST_RUN`.

use std::net::{IpAddr, SocketAddr};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[derive(Clone)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub sequence: u32,
    pub flags: u8,
    pub vlan: bool,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn new(from: SocketAddr, to: SocketAddr, payload: impl Into<Vec<u8>>) -> Self {
        Self { from, to, sequence: 1000, flags: ACK, vlan: false, payload: payload.into() }
    }

    /// Moves on to the connection's next segment.
    pub fn advance(&mut self) {
        self.sequence = self.sequence.wrapping_add(self.payload.len() as u32);
    }

    /// Checksums are left out: the program does not read them.
    pub fn frame(&self) -> Vec<u8> {
        let ports = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        // Twelve bytes of options, as Linux sends.
        let tcp = [
            &ports[..],
            &self.sequence.to_be_bytes(),
            &[0; 4],
            &[0x80, self.flags, 255, 255],
            &[0; 4],
            &[1; 12],
            &self.payload,
        ]
        .concat();
        let length = |header: usize| ((header + tcp.len()) as u16).to_be_bytes();
        let ip = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => [
                &[0x08, 0, 0x45, 0][..],
                &length(20),
                &[0, 0, 0x40, 0, 64, 6, 0, 0],
                &from.octets(),
                &to.octets(),
            ]
            .concat(),
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                [&[0x86, 0xdd, 0x60, 0, 0, 0][..], &length(0), &[6, 64], &from.octets(), &to.octets()]
                    .concat()
            }
            _ => panic!("the two ends are of different families"),
        };
        [&[2; 12][..], if self.vlan { &[0x81, 0, 0, 7] } else { &[] }, &ip, &tcp].concat()
    }
}
