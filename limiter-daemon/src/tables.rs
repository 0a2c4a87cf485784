//! The tables of `limiter-core` as slices: views of BPF maps, or plain memory without the kernel program.
#![expect(unsafe_code, reason = "views mapped memory as rows")]

use std::io;
use std::marker::PhantomData;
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

/// Rows in mapped memory.
pub struct Mapping<T>(MmapRaw, PhantomData<T>);

impl<T: Row> Mapping<T> {
    /// The rows of a `BPF_F_MMAPABLE` array.
    pub fn of(array: BorrowedFd<'_>, rows: u32) -> io::Result<Self> {
        Ok(Self(options::<T>(rows).map_raw(&array)?, PhantomData))
    }

    pub fn leak(self) -> &'static [T] {
        Box::leak(Box::new(self))
    }
}

impl<T: Row> std::ops::Deref for Mapping<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned and outlives the borrow. A `Row` is valid for any bytes, and
        // is made of atomic cells, so others may write to it.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<T>()) }
    }
}

/// Zeroed rows, which take memory only once they are written.
fn zeroed<T: Row>(rows: u32) -> io::Result<&'static [T]> {
    Ok(Mapping(options::<T>(rows).map_anon()?.into(), PhantomData).leak())
}

fn options<T>(rows: u32) -> MmapOptions {
    let mut options = MmapOptions::new();
    options.len(rows as usize * size_of::<T>());
    options
}
