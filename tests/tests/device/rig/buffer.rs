//! Memory that a NIC may touch at any moment.
#![allow(unsafe_code, reason = "a device reads and writes the memory")]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::Range;
use std::sync::Mutex;

use softverbs_device::{Region, Remote, Sge, Span};

/// The memory of the process that has a NIC open. Tests touch only what they have registered,
/// and only while no work on it is under way.
pub(crate) trait Memory {
    /// Zeroed pages, which last as long as this does.
    fn allocate(&self, length: usize) -> Span;
    fn store(&self, addr: u64, bytes: &[u8]);
    fn load(&self, span: Span) -> Vec<u8>;
}

/// This process's.
#[derive(Default)]
pub(super) struct Local(Mutex<Vec<(u64, Layout)>>);

fn pointer(addr: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(addr as usize)
}

impl Memory for Local {
    fn allocate(&self, length: usize) -> Span {
        let layout = Layout::from_size_align(length.max(1), 4096).unwrap();
        // SAFETY: the size is not zero.
        let span = Span::new(unsafe { alloc_zeroed(layout) }, length);
        assert_ne!(span.addr, 0);
        self.0.lock().unwrap().push((span.addr, layout));
        span
    }

    fn store(&self, addr: u64, bytes: &[u8]) {
        // SAFETY: `Buffer::write` has checked the range.
        unsafe { pointer(addr).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    fn load(&self, span: Span) -> Vec<u8> {
        // SAFETY: the span is a buffer's, whose pages are alive.
        unsafe { std::slice::from_raw_parts(pointer(span.addr), span.length as usize) }.to_vec()
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        for (addr, layout) in self.0.get_mut().unwrap().drain(..) {
            // SAFETY: it was allocated with this layout.
            unsafe { dealloc(pointer(addr), layout) }
        }
    }
}

/// A registered buffer, whose pages its NIC's fixture owns.
#[derive(Clone, Copy)]
pub(crate) struct Buffer<'a> {
    pub(crate) span: Span,
    pub(crate) region: Region,
    pub(super) memory: &'a dyn Memory,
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
        self.memory.store(self.span.addr + offset as u64, bytes);
    }

    /// Fills it with a [`pattern`].
    pub(crate) fn filled(self, seed: u64) -> Self {
        self.write(0, &pattern(seed, self.length()));
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.memory.load(self.span)
    }

    pub(crate) fn word(&self, index: usize) -> u64 {
        u64::from_ne_bytes(self.bytes().as_chunks().0[index])
    }

    pub(crate) fn is_untouched(&self) -> bool {
        self.bytes().iter().all(|byte| *byte == 0)
    }
}
