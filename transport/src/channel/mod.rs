//! Channels: ways to move a tensor into the receiver's memory.

#[cfg(target_os = "linux")]
mod cma;
mod exchange;
mod in_process;
#[cfg(not(target_os = "linux"))]
mod linux_only;

use std::fmt::Debug;
use std::sync::Arc;

pub use exchange::Exchange;
pub(crate) use exchange::{Mail, Request};
#[cfg(not(target_os = "linux"))]
pub(crate) use linux_only::LinuxOnly;
use softverbs_device::BoxFuture;

use crate::buffer::Target;
use crate::builder::{Entries, Entry};
use crate::handshake::Negotiation;
use crate::link::SHM;
use crate::{Error, Location, Result, Tensor, verbs};

pub(crate) const IN_PROCESS: &str = "in-process";
pub(crate) const CMA: &str = "cma";
pub(crate) const RDMA: &str = "rdma";
pub(crate) const BASIC: &str = "basic";

const CMA_PRIORITY: i32 = 200;
pub(crate) const RDMA_PRIORITY: i32 = 100;

/// How many bytes a channel copies before it lets other tasks run.
const COPY_SLICE: usize = 4 << 20;

pub(crate) fn built_in() -> Entries<dyn Channel> {
    #[cfg(target_os = "linux")]
    let cma = cma::Cma;
    #[cfg(not(target_os = "linux"))]
    let cma = LinuxOnly(CMA);
    let in_process: Arc<dyn Channel> = Arc::new(in_process::InProcess);
    let entry = |name: &str, priority, maker| (name.to_owned(), Entry { priority, maker });
    Entries::from([
        entry(IN_PROCESS, 300, Some(in_process)),
        entry(CMA, CMA_PRIORITY, Some(Arc::new(cma))),
        entry(RDMA, RDMA_PRIORITY, Some(Arc::new(verbs::Rdma))),
        entry(BASIC, 0, None),
    ])
}

/// Declines beside `shm`, unless the user has demanded the channel or raised its `usual` priority.
pub(crate) fn defer_to_shm(negotiation: &Negotiation, name: &str, usual: i32) -> Result<()> {
    let channels = &negotiation.terms.channels;
    let is_raised = (channels.allowed(name))
        .is_some_and(|place| channels.candidates[place].priority > 2 * i64::from(usual));
    let is_beside_shm = negotiation.findings.lock().transport.as_deref() == Some(SHM);
    if is_beside_shm && !channels.demanded && !is_raised {
        let reason = "shm is quicker, since both ends copy at once";
        return Err(Error::Declined(reason.into()));
    }
    Ok(())
}

/// A way to move tensors, which makes a [`Carrier`] for each pipe.
pub trait Channel: Debug + Send + Sync {
    /// The name by which both ends know it.
    fn name(&self) -> &str;

    /// Sets the channel up and proves it. Both ends call this at once, and can talk through
    /// `negotiation`. It is called again whenever the pipe rebuilds its path.
    fn connect<'a>(
        &'a self,
        negotiation: &'a Negotiation,
    ) -> BoxFuture<'a, Result<Arc<dyn Carrier>>>;

    /// Whether it carries only the host's memory, by itself, so that no lesser such channel is
    /// needed beside it. One that stages through others says `false`.
    fn is_host_only(&self) -> bool {
        true
    }

    /// Whether someone who demands this transport, and no channel, would expect it.
    fn suits(&self, _transport: &str) -> bool {
        true
    }
}

/// One pipe's end of a channel.
///
/// Once the receiver has memory for a tensor, the pipe runs [`Carrier::receive`] at that end and
/// [`Carrier::send`] at the other, for several tensors at a time. The futures run inside the
/// pipe's own calls, so they must not block or call that pipe, and may be dropped at any point.
///
/// [`Error::Declined`](crate::Error::Declined) from either passes the rest of that tensor to the
/// next channel. Any other error makes the pipe rebuild its path.
pub trait Carrier: Debug + Send + Sync {
    /// Whether it can move a tensor from the sender's `source` to the receiver's `target`.
    fn carries(&self, source: Location, target: Location) -> bool {
        (source, target) == (Location::Cpu, Location::Cpu)
    }

    /// Sends a tensor, or what remains of one. It is dropped once the receiver has finished.
    fn send<'a>(&'a self, tensor: Tensor, exchange: &'a Exchange) -> BoxFuture<'a, Result<()>>;

    /// Fills what remains of `target`.
    fn receive<'a>(
        &'a self,
        target: &'a mut Target,
        exchange: &'a Exchange,
    ) -> BoxFuture<'a, Result<()>>;
}
