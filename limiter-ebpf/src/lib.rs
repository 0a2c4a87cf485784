//! The XDP and TC entry points. Both run [`inspect::inspect`], and neither changes a packet.
#![no_std]
#![feature(asm_experimental_arch)]

mod inspect;
mod maps;
mod packet;
mod scratch;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};

use crate::inspect::{Action, inspect};

#[xdp(frags)]
pub fn limiter_xdp(context: XdpContext) -> u32 {
    match inspect(&context) {
        Action::Pass => xdp_action::XDP_PASS,
        Action::Drop => xdp_action::XDP_DROP,
    }
}

#[classifier]
pub fn limiter_tc(context: TcContext) -> i32 {
    match inspect(&context) {
        // "Unspecified" lets the rest of the chain run.
        Action::Pass => TC_ACT_UNSPEC,
        Action::Drop => TC_ACT_SHOT,
    }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses any program that could get here.
    loop {}
}
