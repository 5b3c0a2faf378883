//! Transports: ordered streams for descriptors, payloads and control.

#[cfg(all(test, target_os = "linux"))]
mod interleavings;
#[cfg(target_os = "linux")]
mod ring;
#[cfg(target_os = "linux")]
mod shm;

use std::fmt::Debug;
use std::io::IoSlice;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use softverbs_device::{BoxFuture, Stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::builder::{Entries, Entry};
use crate::handshake::Negotiation;
use crate::{Error, Result, verbs};

pub(crate) const SHM: &str = "shm";
pub(crate) const IBV: &str = "ibv";
pub(crate) const TCP: &str = "tcp";

pub(crate) fn built_in() -> Entries<dyn Transport> {
    #[cfg(target_os = "linux")]
    let shm = shm::Shm;
    #[cfg(not(target_os = "linux"))]
    let shm = crate::channel::LinuxOnly(SHM);
    let entry = |name: &str, priority, maker| (name.to_owned(), Entry { priority, maker });
    Entries::from([
        entry(SHM, 200, Some(Arc::new(shm) as Arc<dyn Transport>)),
        entry(IBV, 100, Some(Arc::new(verbs::Ibv))),
        entry(TCP, 0, None),
    ])
}

/// A way to make an ordered, reliable byte stream to a peer.
///
/// If the stream later fails or ends, the pipe carries on elsewhere with nothing lost, and calls
/// [`Transport::connect`] again.
pub trait Transport: Debug + Send + Sync {
    /// The name by which both ends know it.
    fn name(&self) -> &str;

    /// Makes the stream. Both ends call this at once, and can talk through `negotiation`.
    fn connect<'a>(&'a self, negotiation: &'a Negotiation) -> BoxFuture<'a, Result<Link>>;
}

/// One end of a transport's stream.
#[derive(Debug)]
pub struct Link(pub(crate) Box<dyn Conduit>);

impl Link {
    /// A link over any asynchronous stream.
    pub fn new(
        stream: impl AsyncRead + AsyncWrite + Debug + Send + Sync + Unpin + 'static,
    ) -> Self {
        Self::boxed(Box::new(stream))
    }

    pub(crate) fn boxed(stream: Box<dyn Stream>) -> Self {
        Self(Box::new(stream))
    }
}

/// A byte stream that may be cheap to poll and dear to sleep on.
pub(crate) trait Conduit: Debug + Send {
    /// Reads at least one byte; 0 is the end of the stream.
    fn poll_read(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<Result<usize>>;

    fn poll_write(&mut self, cx: &mut Context<'_>, from: &[IoSlice<'_>]) -> Poll<Result<usize>>;

    fn poll_flush(&mut self, _cx: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Whether polling sees new bytes without the runtime's help. `Pending` then promises no
    /// wake-up until [`Conduit::arm`] has been called.
    fn is_polled(&self) -> bool {
        false
    }

    /// Has `cx` woken when there are bytes to read or, if `writing`, room to write. Gives `false`
    /// if there may be some already.
    fn arm(&mut self, _cx: &mut Context<'_>, _writing: bool) -> Result<bool> {
        Ok(true)
    }
}

impl Conduit for Box<dyn Stream> {
    fn poll_read(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<Result<usize>> {
        let mut into = ReadBuf::new(into);
        let read = ready!(AsyncRead::poll_read(Pin::new(self), cx, &mut into));
        read.map_err(|error| Error::io("read from the stream", error))?;
        Poll::Ready(Ok(into.filled().len()))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, from: &[IoSlice<'_>]) -> Poll<Result<usize>> {
        let written = Pin::new(self).poll_write_vectored(cx, from);
        written.map_err(|error| Error::io("write to the stream", error))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let flushed = AsyncWrite::poll_flush(Pin::new(self), cx);
        flushed.map_err(|error| Error::io("write to the stream", error))
    }
}
