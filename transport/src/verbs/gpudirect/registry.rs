//! Registering a GPU's memory, and keeping the registrations that only read it.
//!
//! A kept one is found by its block and not its address, and ends before the block does. One that
//! lets a peer write is never kept: a buffer comes back with its key revoked.
#![allow(unsafe_code, reason = "lends a GPU's memory to a NIC")]

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use parking_lot::Mutex;
use softverbs_device::gpu::page_size;
use softverbs_device::{Access, Sge, Span};

use crate::cuda::{Gpu, Source};
use crate::verbs::lane::Hold;
use crate::verbs::memory::Registration;
use crate::verbs::nic::Nic;
use crate::{Error, Result};

/// Half of the smallest BAR in common use.
const MOST_BYTES: u64 = 128 << 20;
const MOST_REGIONS: usize = 256;

/// A registration that no peer can use, so that one which cannot be revoked does no harm.
#[derive(Debug)]
struct Kept {
    block: u64,
    nic: Arc<Nic>,
    span: Span,
    registration: Registration,
}

impl Drop for Kept {
    fn drop(&mut self) {
        _ = self.registration.revoke();
    }
}

/// One GPU's kept registrations, the least recently used first.
#[derive(Debug, Default)]
pub(crate) struct Registry(Mutex<VecDeque<Arc<Kept>>>);

impl Registry {
    /// Ends the registrations of a block that nothing uses any more.
    pub(crate) fn forget(&self, block: u64) {
        self.remove(|_, kept| kept.block == block);
    }

    /// Says whether there were any. They end with no lock held, or when their work does.
    fn remove(&self, mut unwanted: impl FnMut(usize, &Kept) -> bool) -> bool {
        let mut all = self.0.lock();
        let mut removed = Vec::new();
        for (age, place) in (0..all.len()).rev().enumerate() {
            if unwanted(age, &all[place]) {
                removed.extend(all.remove(place));
            }
        }
        drop(all);
        !removed.is_empty()
    }

    fn find(&self, wanted: impl Fn(&Kept) -> bool) -> Option<Arc<Kept>> {
        let mut all = self.0.lock();
        let place = all.iter().rposition(|kept| wanted(kept))?;
        let kept = all.remove(place)?;
        all.push_back(kept.clone());
        Some(kept)
    }

    fn add(&self, kept: Arc<Kept>) {
        self.0.lock().push_back(kept);
        let mut bytes = 0;
        self.remove(|age, kept| {
            bytes += kept.span.length;
            age >= MOST_REGIONS || bytes > MOST_BYTES
        });
    }
}

/// Lets a NIC read the first `length` bytes of `source`, for as long as the hold lasts.
pub(in crate::verbs) fn readable(
    nic: &Arc<Nic>,
    source: &Source,
    length: usize,
) -> Result<(Sge, Hold)> {
    let (gpu, block, address) = (source.gpu(), source.memory().block().id, source.address());
    let found = gpu.registry().find(|kept| {
        let Span {
            addr, length: size, ..
        } = kept.span;
        let covers = addr <= address && address + length as u64 <= addr + size;
        kept.block == block && Arc::ptr_eq(&kept.nic, nic) && covers
    });
    let kept = match found {
        Some(kept) => kept,
        None => {
            let kept = Arc::new(Kept {
                // SAFETY: the block ends the registration before it frees the memory.
                registration: unsafe { register(nic, gpu, address, length, Access::empty()) }?,
                span: span(address, length),
                nic: nic.clone(),
                block,
            });
            gpu.registry().add(kept.clone());
            kept
        }
    };
    let sge = kept
        .registration
        .sge((address - kept.span.addr) as usize, length);
    Ok((sge, Box::new((kept, source.clone()))))
}

fn span(address: u64, length: usize) -> Span {
    Span {
        addr: address,
        length: length as u64,
        iova: address,
    }
}

/// Registers by dma-buf, or else as peer memory. If that fails, the BAR may be full of ours.
///
/// # Safety
///
/// As for [`Registration::new`].
pub(in crate::verbs) unsafe fn register(
    nic: &Arc<Nic>,
    gpu: &Gpu,
    address: u64,
    length: usize,
    access: Access,
) -> Result<Registration> {
    let by_dma_buf = || {
        if !gpu.info().dma_buf {
            return Err(Error::Unavailable("the GPU's driver has none".into()));
        }
        let skipped = address as usize % page_size();
        let pages = (skipped + length).next_multiple_of(page_size());
        let fd = gpu.raw().export_dma_buf(address - skipped as u64, pages)?;
        let span = Span {
            addr: skipped as u64,
            ..span(address, length)
        };
        // SAFETY: the caller answers for the memory, and the descriptor is open.
        let region = unsafe {
            nic.device
                .reg_dmabuf_mr(nic.pd, fd.as_raw_fd(), span, access)
        }?;
        Ok(Registration::of(nic, region, span))
    };
    let attempt = || {
        by_dma_buf().or_else(|first| {
            // SAFETY: the caller's promise.
            unsafe { Registration::new(nic, span(address, length), access) }.map_err(|second| {
                Error::Unavailable(format!(
                    "the memory of GPU {} cannot be registered, by dma-buf ({first}) or as peer \
                     memory ({second}); use NVIDIA's open kernel module or load nvidia_peermem, \
                     and check the size of the BAR",
                    gpu.info().ordinal
                ))
            })
        })
    };
    match attempt() {
        Err(_) if gpu.registry().remove(|_, _| true) => attempt(),
        outcome => outcome,
    }
}
