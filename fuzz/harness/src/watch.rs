//! The invariants of every target: a bounded heap, and no panic, not even one that tokio catches.
#![allow(unsafe_code, reason = "counts what the allocator hands out")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Once;

/// The most that one input may make us hold at a time.
const MOST_HEAP: isize = 32 << 20;

thread_local! {
    static HELD: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
    static PANICKED: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    HELD.set(HELD.get().saturating_add(bytes));
    PEAK.set(PEAK.get().max(HELD.get()));
}

// SAFETY: each call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: our caller makes the same promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: our caller makes the same promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs a target on one input, and checks what holds for all of them.
pub fn watch(target: fn(&[u8]), input: &[u8]) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICKED.set(true);
            previous(panic);
        }));
    });
    HELD.set(0);
    PEAK.set(0);
    PANICKED.set(false);
    target(input);
    assert!(!PANICKED.get(), "a task panicked");
    assert!(PEAK.get() <= MOST_HEAP, "it held {} bytes", PEAK.get());
}

/// How many bytes the last input left allocated.
#[cfg(test)]
pub(crate) fn left_behind() -> isize {
    HELD.get()
}
