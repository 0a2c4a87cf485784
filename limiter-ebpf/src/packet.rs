//! Finding the TCP segment in a frame.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::{bpf_skb_load_bytes, bpf_xdp_load_bytes};
use aya_ebpf::programs::{TcContext, XdpContext};
use limiter_core::connection::Address;

/// A frame, as XDP or TC presents it.
pub trait Frame: EbpfContext {
    /// The start and end of the part that can be read directly.
    fn linear(&self) -> (usize, usize);

    /// The frame's length, where the IP header may not know it.
    fn length(&self) -> Option<u32>;

    /// Copies from anywhere in the frame, and says whether it could.
    ///
    /// # Safety
    /// `to` must have room for `length` bytes.
    unsafe fn copy(&self, from: u32, to: *mut c_void, length: u32) -> bool;
}

impl Frame for XdpContext {
    #[inline(always)]
    fn linear(&self) -> (usize, usize) {
        (self.data(), self.data_end())
    }

    #[inline(always)]
    fn length(&self) -> Option<u32> {
        None
    }

    #[inline(always)]
    unsafe fn copy(&self, from: u32, to: *mut c_void, length: u32) -> bool {
        // SAFETY: the caller vouches for `to`, and the helper checks the range in the frame.
        unsafe { bpf_xdp_load_bytes(self.ctx, from, to, length) == 0 }
    }
}

impl Frame for TcContext {
    #[inline(always)]
    fn linear(&self) -> (usize, usize) {
        (self.data(), self.data_end())
    }

    #[inline(always)]
    fn length(&self) -> Option<u32> {
        Some(self.len())
    }

    #[inline(always)]
    unsafe fn copy(&self, from: u32, to: *mut c_void, length: u32) -> bool {
        // SAFETY: the caller vouches for `to`, and the helper checks the range in the frame.
        unsafe { bpf_skb_load_bytes(self.as_ptr(), from, to, length) == 0 }
    }
}

pub struct Segment {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub sequence: u32,
    pub flags: u8,
    /// Where the payload starts in the frame.
    pub offset: u32,
    pub length: u32,
}

impl Segment {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;

    /// The frame's segment, if it is plain TCP to `port`: no fragment, IP option or extension header.
    #[inline(always)]
    pub fn to_port(frame: &impl Frame, port: u16) -> Option<Self> {
        let ethernet = Header::<18>::at(frame, 0)?;
        match ethernet.be16::<12>() {
            VLAN => Self::in_ip(frame, ethernet.be16::<16>(), 18, port),
            kind => Self::in_ip(frame, kind, 14, port),
        }
    }

    #[inline(always)]
    fn in_ip(frame: &impl Frame, kind: u16, ip: usize, port: u16) -> Option<Self> {
        match kind {
            IPV4 => {
                let header = Header::<40>::at(frame, ip)?;
                let plain = header.byte::<0>() == 0x45 && header.be16::<6>() & 0x3fff == 0;
                if header.be16::<22>() != port || header.byte::<9>() != TCP || !plain {
                    return None;
                }
                let ends = [Address::v4(header.le32::<12>()), Address::v4(header.le32::<16>())];
                let length = u32::from(header.be16::<2>()).saturating_sub(20);
                Self::in_tcp(frame, ip + 20, ends, length)
            }
            IPV6 => {
                let header = Header::<60>::at(frame, ip)?;
                if header.be16::<42>() != port || header.byte::<6>() != TCP {
                    return None;
                }
                let source = Address([header.le64::<8>(), header.le64::<16>()]);
                let destination = Address([header.le64::<24>(), header.le64::<32>()]);
                Self::in_tcp(frame, ip + 40, [source, destination], header.be16::<4>().into())
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn in_tcp(
        frame: &impl Frame,
        tcp: usize,
        [source, destination]: [Address; 2],
        length: u32,
    ) -> Option<Self> {
        let header = Header::<20>::at(frame, tcp)?;
        let header_length = u32::from(header.byte::<12>() >> 4) * 4;
        // Merged segments above 64 KiB carry a length of zero.
        let length = if length == 0 { frame.length()?.checked_sub(tcp as u32)? } else { length };
        Some(Self {
            source,
            destination,
            source_port: header.be16::<0>(),
            sequence: header.le32::<4>().swap_bytes(),
            flags: header.byte::<13>(),
            offset: tcp as u32 + header_length,
            length: length.checked_sub(header_length).filter(|_| header_length >= 20)?,
        })
    }
}

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
const TCP: u8 = 6;

/// `N` bytes that lie within the frame's linear part.
struct Header<const N: usize>(usize);

/// Declares a method that loads one field with a single instruction. Rust would split an unaligned
/// load into bytes, though the kernel allows it.
macro_rules! field {
    ($name:ident, $int:ty, $load:literal) => {
        #[inline(always)]
        fn $name<const AT: usize>(&self) -> $int {
            const { assert!(AT + size_of::<$int>() <= N) };
            let value: u64;
            // SAFETY: `at` checked that the `N` bytes are in the frame.
            unsafe {
                core::arch::asm!($load, value = out(reg) value, base = in(reg) self.0, at = const AT, options(pure, readonly, nostack));
            }
            value as $int
        }
    };
}

impl<const N: usize> Header<N> {
    #[inline(always)]
    fn at(frame: &impl Frame, offset: usize) -> Option<Self> {
        let (start, end) = frame.linear();
        (start + offset + N <= end).then_some(Self(start + offset))
    }

    field!(byte, u8, "{value} = *(u8 *)({base} + {at})");
    field!(le16, u16, "{value} = *(u16 *)({base} + {at})");
    field!(le32, u32, "{value} = *(u32 *)({base} + {at})");
    field!(le64, u64, "{value} = *(u64 *)({base} + {at})");

    #[inline(always)]
    fn be16<const AT: usize>(&self) -> u16 {
        self.le16::<AT>().swap_bytes()
    }
}
