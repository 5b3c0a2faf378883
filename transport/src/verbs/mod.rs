//! The `ibv` transport and the `rdma` channel, written against the device traits alone.

mod admit;
mod endpoint;
mod gpudirect;
mod lane;
mod memlock;
mod memory;
mod nic;
mod probe;
mod search;
mod select;
mod stream;
mod survey;
mod write;

pub(crate) use admit::Refusal;
pub(crate) use gpudirect::{Gdr, Registry};
pub(crate) use lane::{Lanes, Quality};
pub(crate) use memlock::size;
pub(crate) use memory::MORE_MEMORY;
pub(crate) use nic::{Nics, Watch};
pub(crate) use probe::connect as probe;
pub(crate) use search::lanes;
pub(crate) use select::{FULL_MEMBER, Pairing, Side, mismatch, pairings};
use softverbs_device::Status;
pub(crate) use stream::Ibv;
pub(crate) use survey::{Port, PortGid, Survey};
pub(crate) use write::{Rdma, Writer};

use crate::Error;

/// Whether an error says only that a queue pair had failed already, and not why.
pub(crate) fn is_flush(error: &Error) -> bool {
    error.status() == Some(Status::Flushed)
}

/// How often to try a call that releases something, before leaking it.
const RELEASE_TRIES: usize = 4;

/// Makes a call that releases something, and says whether it did.
fn release(mut call: impl FnMut() -> softverbs_device::Result<()>) -> bool {
    let mut outcomes = (0..RELEASE_TRIES).map(|_| call());
    outcomes.any(|outcome| outcome.inspect_err(|e| tracing::debug!("{e}")).is_ok())
}
