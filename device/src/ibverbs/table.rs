//! Handles for the library's objects, which unlike pointers can be told to be stale.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// A handle is the index of its slot, below a serial number that no other in the process has.
const INDEX_BITS: u32 = 28;

fn index(handle: u64) -> usize {
    (handle & ((1 << INDEX_BITS) - 1)) as usize
}

/// The objects of one kind.
pub(super) struct Table<T>(RwLock<Slots<T>>);

/// A table's contents. None of them is destroyed while this is borrowed.
pub(super) struct Slots<T> {
    slots: Vec<Option<(u64, T)>>,
    vacant: Vec<usize>,
}

impl<T> Slots<T> {
    #[inline]
    pub(super) fn get(&self, handle: u64) -> Option<&T> {
        let (own, value) = self.slots.get(index(handle))?.as_ref()?;
        (*own == handle).then_some(value)
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(RwLock::new(Slots {
            slots: Vec::new(),
            vacant: Vec::new(),
        }))
    }
}

impl<T> Table<T> {
    #[inline]
    pub(super) fn read(&self) -> RwLockReadGuard<'_, Slots<T>> {
        self.0.read()
    }

    /// For calls that change an object's C struct.
    pub(super) fn exclusive(&self) -> RwLockWriteGuard<'_, Slots<T>> {
        self.0.write()
    }

    pub(super) fn insert(&self, value: T) -> u64 {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let mut table = self.0.write();
        let index = table.vacant.pop().unwrap_or_else(|| {
            table.slots.push(None);
            table.slots.len() - 1
        });
        let handle = SERIAL.fetch_add(1, Ordering::Relaxed) << INDEX_BITS | index as u64;
        table.slots[index] = Some((handle, value));
        handle
    }

    /// Forgets an object if `destroy` succeeds. That may be slow, so the table is not locked
    /// meanwhile, and the handle is already refused.
    pub(super) fn remove<E>(
        &self,
        handle: u64,
        destroy: impl FnOnce(&T) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let index = index(handle);
        let entry = self
            .0
            .write()
            .slots
            .get_mut(index)?
            .take_if(|(own, _)| *own == handle)?;
        let result = destroy(&entry.1);
        let mut table = self.0.write();
        match result {
            Ok(()) => table.vacant.push(index),
            Err(_) => table.slots[index] = Some(entry),
        }
        Some(result)
    }

    pub(super) fn handles(&self) -> Vec<u64> {
        self.read()
            .slots
            .iter()
            .flatten()
            .map(|(handle, _)| *handle)
            .collect()
    }
}
