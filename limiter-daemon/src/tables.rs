//! The tables of `limiter-core` as slices: views of BPF maps, or plain memory without the kernel program.
#![expect(unsafe_code, reason = "views mapped memory as rows")]

use std::io;
use std::os::fd::BorrowedFd;

use limiter_core::bucket::Bucket;
use limiter_core::settings::Settings;
use limiter_core::shared::Row;
use memmap2::{MmapOptions, MmapRaw};

/// What a decision reads and changes. It lives as long as the process.
#[derive(Clone, Copy)]
pub struct Tables {
    pub settings: &'static Settings,
    pub buckets: &'static [Bucket],
}

impl Tables {
    pub fn in_memory(buckets: u32) -> io::Result<Self> {
        Ok(Self { settings: &zeroed(1)?[0], buckets: zeroed(buckets)? })
    }
}

/// Maps the rows of a `BPF_F_MMAPABLE` array.
pub fn mapped<T: Row>(array: BorrowedFd<'_>, rows: u32) -> io::Result<&'static [T]> {
    Ok(leak(options::<T>(rows).map_raw(&array)?))
}

/// Zeroed rows, which take memory only once they are written.
fn zeroed<T: Row>(rows: u32) -> io::Result<&'static [T]> {
    Ok(leak(options::<T>(rows).map_anon()?.into()))
}

fn options<T>(rows: u32) -> MmapOptions {
    let mut options = MmapOptions::new();
    options.len(rows as usize * size_of::<T>());
    options
}

fn leak<T: Row>(memory: MmapRaw) -> &'static [T] {
    let memory = Box::leak(Box::new(memory));
    // SAFETY: the mapping is page-aligned and never unmapped. A `Row` is valid for any bytes, and is
    // made of atomic cells, so others may write to it.
    unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), memory.len() / size_of::<T>()) }
}
