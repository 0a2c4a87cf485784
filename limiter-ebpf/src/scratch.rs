//! This CPU's copy of a request head. A payload may lie in pages that cannot be read directly.

use core::arch::asm;
use core::ffi::{c_long, c_void};

use aya_ebpf::helpers::generated::bpf_loop;
use limiter_core::scan::{Cursor, MAX_HEAD, Text};
use limiter_core::shared::Word;

use crate::packet::{Frame, Segment};

/// Words wiped in one go.
const LINE: usize = 16;

#[repr(C)]
pub struct Scratch {
    pub cursor: Cursor,
    lines: [[Word<u64>; LINE]; MAX_HEAD as usize / 8 / LINE + 1],
}

impl Scratch {
    /// Runs `read` on a copy of the payload's start, and wipes the copy: it holds credentials, and
    /// bpftool can dump it. So the scratch is all zeros between packets, and a copy ends in zeros.
    #[inline(always)]
    pub fn with_copy<T>(
        &self,
        frame: &impl Frame,
        segment: &Segment,
        read: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        let last = masked(segment.length.min(MAX_HEAD).wrapping_sub(1));
        // SAFETY: `lines` holds more than `MAX_HEAD` bytes, all of them cells.
        let copied = unsafe { frame.copy(segment.offset, self.lines.as_ptr().cast_mut().cast(), last + 1) };
        let result = if copied { read() } else { None };
        for (index, line) in self.lines.iter().enumerate() {
            line.iter().for_each(|word| word.store(0));
            if index >= last as usize / 8 / LINE {
                break;
            }
        }
        result
    }
}

impl Text for Scratch {
    #[inline(always)]
    fn word(&self, at: u32) -> u64 {
        let word;
        // SAFETY: the mask keeps all eight bytes inside `lines`. An offset that wraps is harmless: the
        // proxy checks every ticket against its own reading.
        unsafe {
            asm!(
                "{word} = {at}",
                "{word} &= {mask}",
                "{word} += {base}",
                "{word} = *(u64 *)({word} + 0)",
                word = out(reg) word,
                at = in(reg) u64::from(at),
                base = in(reg) self.lines.as_ptr(),
                mask = const MAX_HEAD - 1,
                options(pure, readonly, nostack),
            );
        }
        word
    }

    #[inline(always)]
    fn repeat(&self, times: u32, mut step: impl FnMut() -> bool) {
        #[inline(always)]
        fn run<F: FnMut() -> bool>(times: u32, step: &mut F) {
            extern "C" fn call<F: FnMut() -> bool>(_: u64, step: *mut c_void) -> c_long {
                // SAFETY: `bpf_loop` hands back the pointer that it was given below.
                c_long::from(!unsafe { (*step.cast::<F>())() })
            }
            // SAFETY: the callback and its argument match, and `step` outlives the call.
            unsafe { bpf_loop(times, call::<F> as *mut c_void, core::ptr::from_mut(step).cast(), 0) };
        }
        run(times, &mut step);
    }
}

/// Shows the verifier that an offset is below `MAX_HEAD`. The compiler knows, and would drop a plain mask.
#[inline(always)]
fn masked(offset: u32) -> u32 {
    let mut offset = u64::from(offset);
    // SAFETY: it changes one register.
    unsafe { asm!("{0} &= {1}", inout(reg) offset, const MAX_HEAD - 1, options(pure, nomem, nostack)) };
    offset as u32
}
