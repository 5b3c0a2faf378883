//! A GPU's memory, and who keeps it allocated.
#![allow(unsafe_code, reason = "takes memory by its address")]

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use softverbs_device::gpu as raw;
use tokio::sync::oneshot;

use super::Gpu;
use crate::verbs::Registry;

type Owner = Box<dyn Any + Send + Sync>;

/// A range of addresses that stays valid for as long as this lasts. Queued work holds on to it.
pub(crate) struct Block {
    /// Never reused, unlike the address.
    pub id: u64,
    pub address: u64,
    pub len: usize,
    owner: Option<Owner>,
    /// Gets the owner, which is otherwise dropped.
    heir: Mutex<Option<oneshot::Sender<Owner>>>,
    gpu: Arc<dyn raw::Gpu>,
    registry: Arc<Registry>,
}

impl Block {
    pub(super) fn new(gpu: &Gpu, address: u64, len: usize, owner: impl Any + Send + Sync) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self {
            id: MADE.fetch_add(1, Relaxed),
            address,
            len,
            owner: Some(Box::new(owner)),
            heir: Mutex::default(),
            gpu: gpu.raw().clone(),
            registry: gpu.registry().clone(),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // No registration outlives its memory, so none is ever found under a reused address.
        self.registry.forget(self.id);
        let unclaimed = match (self.heir.get_mut().take(), self.owner.take()) {
            (Some(heir), Some(owner)) => heir.send(owner).err(),
            (_, owner) => owner,
        };
        unclaimed
            .into_iter()
            .for_each(|owner| self.gpu.dispose(owner));
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

/// A range of one GPU's memory, with one owner. The allocation is freed once every part of it has
/// been dropped and no queued copy or transfer uses it.
pub struct Memory {
    gpu: Gpu,
    block: Arc<Block>,
    offset: usize,
    len: usize,
}

impl Memory {
    pub(super) fn new(gpu: &Gpu, block: Block) -> Self {
        Self {
            gpu: gpu.clone(),
            offset: 0,
            len: block.len,
            block: Arc::new(block),
        }
    }

    /// Takes over memory that another library allocated, such as part of a caching allocator's.
    ///
    /// # Safety
    ///
    /// The range must be memory of `gpu`'s primary context, and stay allocated until `owner` is
    /// dropped, which may happen on any thread.
    pub unsafe fn from_raw(
        gpu: &Gpu,
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::new(gpu, Block::new(gpu, address, len, owner))
    }

    /// Gives back the `owner` of [`Memory::from_raw`], once every other part of the memory has been
    /// dropped and no queued copy uses it. If it is of another type, this gives the memory at once.
    pub async fn into_owner<T: Any>(self) -> Result<T, Self> {
        let (heir, bequest) = oneshot::channel();
        {
            let mut place = self.block.heir.lock();
            let is_claimed = place.as_ref().is_some_and(|other| !other.is_closed());
            if is_claimed || !(self.block.owner.as_deref()).is_some_and(|owner| owner.is::<T>()) {
                drop(place);
                return Err(self);
            }
            *place = Some(heir);
        }
        drop(self);
        let owner = bequest.await.ok().and_then(|owner| owner.downcast().ok());
        Ok(*owner.expect("the block sends its owner, whose type was checked"))
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Its `CUdeviceptr`.
    pub fn address(&self) -> u64 {
        self.block.address + self.offset as u64
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Keeps the first `at` bytes, and gives the rest.
    ///
    /// # Panics
    ///
    /// If it has fewer.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(
            at <= self.len,
            "memory of {} bytes cannot be split at {at}",
            self.len
        );
        Self {
            gpu: self.gpu.clone(),
            block: self.block.clone(),
            offset: self.offset + at,
            len: std::mem::replace(&mut self.len, at) - at,
        }
    }

    pub(crate) fn block(&self) -> &Arc<Block> {
        &self.block
    }

    pub(crate) fn location(&self) -> crate::Location {
        crate::Location::Cuda(self.gpu.info().ordinal)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut memory = f.debug_struct("Memory");
        memory
            .field("gpu", &self.gpu)
            .field("len", &self.len)
            .finish()
    }
}
