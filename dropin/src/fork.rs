//! State that a forked child does not inherit.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A number that differs between a process and its forked child, once any [`PerProcess`] is used.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

fn count_forks() {
    static COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
    }
    // Racing threads may both register, which only makes the count go up in twos.
    if !COUNTING.load(Acquire) {
        // SAFETY: the handler is async-signal-safe, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        COUNTING.swap(true, AcqRel);
    }
}

/// A lazy static that each process makes afresh. The parent's is left untouched in the child,
/// where the threads that held its locks no longer exist.
pub(crate) struct PerProcess<T> {
    slot: AtomicPtr<(u32, OnceLock<T>)>,
    shares: PhantomData<OnceLock<T>>,
}

impl<T: 'static> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self {
            slot: AtomicPtr::new(ptr::null_mut()),
            shares: PhantomData,
        }
    }

    fn own(slot: *mut (u32, OnceLock<T>)) -> Option<&'static OnceLock<T>> {
        // SAFETY: a slot is null, or a box that is never freed.
        let (made_in, cell) = unsafe { slot.as_ref() }?;
        (*made_in == generation()).then_some(cell)
    }

    /// This process's value, if it has made one.
    pub(crate) fn get(&self) -> Option<&'static T> {
        Self::own(self.slot.load(Acquire))?.get()
    }

    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> T) -> &'static T {
        loop {
            let seen = self.slot.load(Acquire);
            if let Some(cell) = Self::own(seen) {
                return cell.get_or_init(make);
            }
            count_forks();
            // The loser of a race leaks an empty cell.
            let fresh = Box::into_raw(Box::new((generation(), OnceLock::new())));
            let _ = self.slot.compare_exchange(seen, fresh, AcqRel, Acquire);
        }
    }
}
