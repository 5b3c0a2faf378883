//! Memory that a NIC may touch at any moment.
#![allow(unsafe_code, reason = "a device reads and writes the memory")]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::Range;

use softverbs_device::{Region, Remote, Sge, Span};

/// Zeroed pages.
pub(crate) struct Pages {
    start: *mut u8,
    layout: Layout,
}

impl Pages {
    pub(super) fn new(length: usize) -> Self {
        let layout = Layout::from_size_align(length.max(1), 4096).unwrap();
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(layout) };
        assert!(!start.is_null());
        Self { start, layout }
    }

    pub(super) fn span(&self, length: usize) -> Span {
        Span::new(self.start, length)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: they were allocated with this layout.
        unsafe { dealloc(self.start, self.layout) }
    }
}

/// A registered buffer, whose pages its NIC's fixture owns.
#[derive(Clone, Copy)]
pub(crate) struct Buffer<'a> {
    pub(crate) span: Span,
    pub(crate) region: Region,
    pub(super) _owner: &'a super::Nic,
}

/// Bytes that are never zero, and that do not repeat at any MTU.
pub(crate) fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251)
        .map(|i| ((i * 7 + seed % 251 * 13) % 251 + 1) as u8)
        .collect();
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

impl Buffer<'_> {
    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.span.addr as usize)
    }

    fn length(&self) -> usize {
        self.span.length as usize
    }

    /// A range, which may lie out of bounds.
    pub(crate) fn sge(&self, range: Range<usize>) -> Sge {
        Sge {
            addr: self.span.iova + range.start as u64,
            length: range.len() as u32,
            lkey: self.region.lkey,
        }
    }

    pub(crate) fn all(&self) -> [Sge; 1] {
        [self.sge(0..self.length())]
    }

    pub(crate) fn remote(&self, offset: usize) -> Remote {
        Remote {
            addr: self.span.iova + offset as u64,
            rkey: self.region.rkey,
        }
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.length());
        // SAFETY: the range is in bounds, and tests write only where no work is under way.
        unsafe {
            self.start()
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }

    /// Fills it with a [`pattern`].
    pub(crate) fn filled(self, seed: u64) -> Self {
        self.write(0, &pattern(seed, self.length()));
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        // SAFETY: the pages are alive, and tests read only when no work is under way.
        unsafe { std::slice::from_raw_parts(self.start(), self.length()) }.to_vec()
    }

    pub(crate) fn word(&self, index: usize) -> u64 {
        u64::from_ne_bytes(self.bytes().as_chunks().0[index])
    }

    pub(crate) fn is_untouched(&self) -> bool {
        self.bytes().iter().all(|byte| *byte == 0)
    }
}
