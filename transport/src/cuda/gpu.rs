//! A GPU that the application has named, with the pools that its transfers share.
#![allow(unsafe_code, reason = "frees memory, and shows pinned memory as bytes")]

use std::any::Any;
use std::sync::Arc;
use std::{fmt, ptr, slice};

use softverbs_device::gpu as raw;

use super::memory::{Block, Memory};
use super::pool::{Lease, Pool};
use super::stream::{Owned, Stream};
use crate::Result;
use crate::verbs::Registry;

/// The size of each pinned buffer.
pub(super) const PIECE: usize = 1 << 20;

/// A GPU, from [`Context::gpu`](crate::Context::gpu). Clones are the same GPU.
#[derive(Clone)]
pub struct Gpu(Arc<Inner>);

/// Freeing any of these may wait for the whole GPU, so none is freed while the GPU is in use.
struct Inner {
    raw: Arc<dyn raw::Gpu>,
    registry: Arc<Registry>,
    queues: Pool<Owned>,
    pinned: Pool<Block>,
    outboxes: Pool<Block>,
    scratch: Pool<Block>,
}

/// Gives an address back to the driver when it is dropped.
struct Release {
    gpu: Arc<dyn raw::Gpu>,
    address: u64,
    call: Releaser,
}

pub(super) type Releaser = unsafe fn(&(dyn raw::Gpu + 'static), u64) -> raw::Result<()>;

impl Drop for Release {
    fn drop(&mut self) {
        // SAFETY: a block drops this once, when no work uses its memory any more.
        if let Err(error) = unsafe { (self.call)(&*self.gpu, self.address) } {
            tracing::warn!("memory is leaked: {error}");
        }
    }
}

impl Gpu {
    pub(crate) fn new(raw: Arc<dyn raw::Gpu>) -> Self {
        Self(Arc::new(Inner {
            raw,
            registry: Arc::default(),
            queues: Pool::default(),
            pinned: Pool::default(),
            outboxes: Pool::default(),
            scratch: Pool::default(),
        }))
    }

    /// What it is.
    pub fn info(&self) -> &raw::Info {
        self.0.raw.info()
    }

    /// Makes a stream, which does not wait for CUDA's default one.
    pub fn stream(&self) -> Result<Stream> {
        let owned = Owned::create(self.raw())?;
        Ok(Stream::new(self, owned.handle, owned))
    }

    /// Allocates memory, and does not clear it.
    pub fn alloc(&self, len: usize) -> Result<Memory> {
        Ok(Memory::new(self, self.allocate(len)?))
    }

    pub(crate) fn raw(&self) -> &Arc<dyn raw::Gpu> {
        &self.0.raw
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.0.registry
    }

    /// Makes what NICs have written visible to the GPU, if it does not see to that itself.
    pub(crate) fn flush_rdma_writes(&self) -> Result<()> {
        if self.info().needs_flush {
            self.raw().flush_rdma_writes()?;
        }
        Ok(())
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A block whose address is given back by `call`.
    pub(super) fn block(&self, address: u64, len: usize, call: Releaser) -> Block {
        let gpu = self.raw().clone();
        Block::new(self, address, len, Release { gpu, address, call })
    }

    fn allocate(&self, len: usize) -> Result<Block> {
        if len == 0 {
            return Ok(Block::new(self, 0, 0, ()));
        }
        Ok(self.block(self.raw().alloc(len)?, len, raw::Gpu::free))
    }

    /// A stream for one transfer alone, so that waiting for one application stream holds up no
    /// other transfer.
    pub(crate) fn queue(&self) -> Result<Stream> {
        let lease = self.0.queues.take(|| Owned::create(self.raw()))?;
        Ok(Stream::new(self, lease.handle, lease))
    }

    /// A pinned buffer, of which the first `len` bytes show. `keeps` is dropped with it.
    pub(super) fn pinned(&self, len: usize, keeps: impl Any + Send + Sync) -> Result<Pinned> {
        assert!(len <= PIECE);
        let lease = self.0.pinned.take(|| {
            let address = self.raw().alloc_pinned(PIECE)?;
            // SAFETY: the memory is new, and the host's.
            unsafe {
                ptr::with_exposed_provenance_mut::<u8>(address as usize).write_bytes(0, PIECE)
            };
            Ok(self.block(address, PIECE, raw::Gpu::free_pinned))
        })?;
        let _keeps = Box::new(keeps);
        Ok(Pinned { lease, len, _keeps })
    }

    /// Memory to show to one other process. Every call must ask for the same size.
    pub(super) fn outbox(&self, len: usize) -> Result<Memory> {
        self.borrow(&self.0.outboxes, len)
    }

    /// Memory for a probe. Every call must ask for the same size.
    pub(crate) fn scratch(&self, len: usize) -> Result<Memory> {
        self.borrow(&self.0.scratch, len)
    }

    fn borrow(&self, pool: &Pool<Block>, len: usize) -> Result<Memory> {
        let lease = pool.take(|| self.allocate(len))?;
        Ok(Memory::new(
            self,
            Block::new(self, lease.address, lease.len, lease),
        ))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.info().ordinal).finish()
    }
}

/// The host's memory, from the pool. Whoever queues a copy to or from it gives it up until then.
pub(super) struct Pinned {
    lease: Lease<Block>,
    len: usize,
    _keeps: Box<dyn Any + Send + Sync>,
}

impl Pinned {
    pub(super) fn address(&self) -> u64 {
        self.lease.address
    }

    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address() as usize)
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and the lease makes them ours alone.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl AsMut<[u8]> for Pinned {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and the lease makes them ours alone.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}
