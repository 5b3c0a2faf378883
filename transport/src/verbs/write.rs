//! The `rdma` channel: WRITEs from the sender's tensor straight into the receiver's buffer.
//!
//! The receiver registers a segment at a time and grants it on one of the lanes. The sender writes
//! it and says so, and the receiver revokes the key. Nobody watches memory for a flag.
#![allow(unsafe_code, reason = "lends tensors and buffers to the device")]

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use softverbs_device::{Access, BoxFuture, Operation, Remote, Span};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lane::Lanes;
use super::memlock::pages;
use super::memory::{Pinned, Registration};
use super::nic::Nic;
use super::search;
use crate::buffer::Target;
use crate::channel::{Carrier, Channel, Exchange, RDMA};
use crate::handshake::Negotiation;
use crate::link::{IBV, SHM};
use crate::{Error, Result, Tensor};

/// A tensor is not split below this just to use more lanes.
const LEAST_STRIPE: usize = 64 << 10;
/// The most segments of one tensor that are granted at once.
const MAX_GRANTS: usize = 32;

#[derive(Debug)]
pub(crate) struct Rdma;

impl Channel for Rdma {
    fn name(&self) -> &str {
        RDMA
    }

    fn connect<'a>(
        &'a self,
        negotiation: &'a Negotiation,
    ) -> BoxFuture<'a, Result<Arc<dyn Carrier>>> {
        Box::pin(async move {
            let transport = negotiation.findings.lock().transport.clone();
            if transport.as_deref() == Some(SHM) && !negotiation.terms.channels.demanded {
                let reason = "shared memory is quicker than a trip through the NIC";
                return Err(Error::Declined(reason.into()));
            }
            let lanes = search::lanes(negotiation).await?;
            let memlock = &negotiation.context().nics().memlock;
            let theirs = negotiation.swap(&memlock.segment()).await?;
            let largest = lanes.map(|lane| lane.max_message).into_iter();
            let segment = largest.fold(memlock.segment().min(theirs).max(1) as usize, usize::min);
            let nics = lanes.map(|lane| lane.nic().clone());
            let max_mr = nics.iter().map(|nic| nic.attr.max_mr).min().unwrap_or(0);
            let allowance = |pages: &Arc<Semaphore>| Allowance {
                pages: pages.clone(),
                regions: Arc::new(Semaphore::new((max_mr as usize / 4).clamp(1, 64))),
            };
            Ok(Arc::new(Writer {
                incoming: allowance(&memlock.incoming),
                outgoing: allowance(&memlock.outgoing),
                shares_first_lane: transport.as_deref() == Some(IBV),
                lanes,
                nics,
                segment,
                next_lane: Default::default(),
            }) as _)
        })
    }

    fn suits(&self, transport: &str) -> bool {
        transport == IBV
    }
}

/// Leave to write the next `length` bytes of a tensor.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Grant {
    addr: U64,
    rkey: U32,
    length: U32,
    lane: U32,
}

/// How much may be registered at once in one direction.
#[derive(Debug)]
struct Allowance {
    pages: Arc<Semaphore>,
    regions: Arc<Semaphore>,
}

type Permit = [OwnedSemaphorePermit; 2];

impl Allowance {
    async fn take(&self, bytes: usize) -> Result<Permit> {
        let closed = |_| Error::Closed;
        let region = self.regions.clone().acquire_owned().await.map_err(closed)?;
        let pages = self.pages.clone().acquire_many_owned(pages(bytes)).await;
        Ok([region, pages.map_err(closed)?])
    }

    fn try_take(&self, bytes: usize) -> Option<Permit> {
        let region = self.regions.clone().try_acquire_owned().ok()?;
        let pages = self.pages.clone().try_acquire_many_owned(pages(bytes));
        Some([region, pages.ok()?])
    }
}

#[derive(Debug)]
struct Writer {
    lanes: Arc<Lanes>,
    nics: Vec<Arc<Nic>>,
    segment: usize,
    /// Notes then go on the first lane, and so cannot overtake its WRITEs.
    shares_first_lane: bool,
    incoming: Allowance,
    outgoing: Allowance,
    next_lane: std::sync::atomic::AtomicUsize,
}

/// Passes a tensor that cannot be registered to a channel that copies.
fn declined(error: Error) -> Error {
    Error::Declined(error.to_string())
}

impl Carrier for Writer {
    fn send<'a>(&'a self, tensor: Tensor, exchange: &'a Exchange) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { self.write_all(tensor.host_bytes()?.clone(), exchange).await })
    }

    fn receive<'a>(
        &'a self,
        target: &'a mut Target,
        exchange: &'a Exchange,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.grant_all(target, exchange))
    }
}

// The pipe polls every transfer after it polls the lanes, so waiting on a lane needs no waker.
impl Writer {
    async fn write_all(&self, mut rest: Bytes, exchange: &Exchange) -> Result<()> {
        let mut under_way = VecDeque::new();
        let mut outcome = Ok(());
        while !rest.is_empty() || !under_way.is_empty() {
            let oldest = under_way.front().copied();
            let landed = poll_fn(|_| match oldest {
                Some((0, _)) if self.shares_first_lane => Poll::Ready(Ok::<_, Error>(())),
                Some((lane, number)) if self.lanes.get(lane)?.completed >= number => {
                    Poll::Ready(Ok(()))
                }
                _ => Poll::Pending,
            });
            tokio::select! {
                biased;
                landed = landed => {
                    landed?;
                    under_way.pop_front();
                    exchange.tell(&());
                }
                grant = exchange.hear(), if !rest.is_empty() => {
                    match self.write(&mut rest, grant?).await {
                        Ok(write) => under_way.push_back(write),
                        // The receiver revokes its grants on hearing, so our WRITEs must be over.
                        Err(error @ Error::Declined(_)) => (outcome, rest) = (Err(error), Bytes::new()),
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        outcome
    }

    /// Posts the WRITE that a grant allows, and gives its lane and number.
    async fn write(&self, rest: &mut Bytes, grant: Grant) -> Result<(usize, u64)> {
        let (index, length) = (grant.lane.get() as usize, grant.length.get() as usize);
        if index >= self.nics.len() || !(1..=self.segment.min(rest.len())).contains(&length) {
            return Err(Error::protocol("a grant that does not fit the tensor"));
        }
        let permit = self.outgoing.take(length).await?;
        let pinned =
            Pinned::readable(&self.nics[index], rest.split_to(length)).map_err(declined)?;
        // Half of the queue is left for the transport.
        poll_fn(|_| {
            let lane = self.lanes.get(index)?;
            match lane.room() > u64::from(lane.endpoint.send_depth / 2) {
                true => Poll::Ready(Ok::<_, Error>(())),
                false => Poll::Pending,
            }
        })
        .await?;
        let remote = Remote {
            addr: grant.addr.get(),
            rkey: grant.rkey.get(),
        };
        let (write, sge) = (
            Operation::Write { remote, imm: None },
            pinned.registration.sge(0, length),
        );
        let mut lane = self.lanes.get(index)?;
        // SAFETY: the lane holds the registered bytes until the WRITE has completed.
        let number = unsafe { lane.post(write, sge, 0) }?;
        lane.holds.push_back((number, Box::new((pinned, permit))));
        Ok((index, number))
    }

    async fn grant_all(&self, target: &mut Target, exchange: &Exchange) -> Result<()> {
        let lanes = self.nics.len();
        let stripe = target.remaining().div_ceil(lanes).max(LEAST_STRIPE);
        let stripe = stripe.min(self.segment);
        let depth = (2 * lanes).clamp(4, MAX_GRANTS);
        let mut grants = Grants {
            target,
            open: VecDeque::new(),
            granted: 0,
        };
        let mut outcome = Ok(());
        loop {
            while outcome.is_ok() && grants.open.len() < depth && grants.ungranted() > 0 {
                let length = stripe.min(grants.ungranted());
                // Waiting while holding a grant could wait for ourselves.
                let permit = match self.incoming.try_take(length) {
                    Some(permit) => permit,
                    None if grants.open.is_empty() => self.incoming.take(length).await?,
                    None => break,
                };
                let turn = (self.next_lane).fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                let granted = grants.add(&self.nics[turn % lanes], length, permit);
                outcome = granted.map_err(declined).map(|remote| {
                    exchange.tell(&Grant {
                        addr: remote.addr.into(),
                        rkey: remote.rkey.into(),
                        length: (length as u32).into(),
                        lane: ((turn % lanes) as u32).into(),
                    });
                });
            }
            if grants.open.is_empty() {
                return outcome;
            }
            exchange.hear::<()>().await?;
            grants.close_oldest()?;
        }
    }
}

/// The segments of a buffer that the peer may write, in order from its first unfilled byte.
///
/// Only this module makes one, inside a future that the pipe drops before it uses the buffer.
struct Grants<'a> {
    target: &'a mut Target,
    open: VecDeque<(Registration, usize, Permit)>,
    granted: usize,
}

impl Grants<'_> {
    fn ungranted(&self) -> usize {
        self.target.remaining() - self.granted
    }

    fn add(&mut self, nic: &Arc<Nic>, length: usize, permit: Permit) -> Result<Remote> {
        assert!(length <= self.ungranted());
        let span = Span::new(self.target.cursor().wrapping_add(self.granted), length);
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        // SAFETY: the target stays borrowed until each grant is revoked or its memory is leaked.
        let registration = unsafe { Registration::new(nic, span, access) }?;
        let remote = registration.remote();
        self.open.push_back((registration, length, permit));
        self.granted += length;
        Ok(remote)
    }

    fn close_oldest(&mut self) -> Result<()> {
        let Some((registration, length, _permit)) = self.open.pop_front() else {
            return Ok(());
        };
        if !registration.revoke() {
            self.target.abandon();
            let problem = "ibv_dereg_mr keeps failing, so a receive buffer had to be leaked";
            return Err(Error::Unavailable(problem.into()));
        }
        self.granted -= length;
        self.target.advance(length);
        Ok(())
    }
}

impl Drop for Grants<'_> {
    fn drop(&mut self) {
        let stuck = self.open.iter().filter(|(open, ..)| !open.revoke());
        if stuck.count() > 0 {
            self.target.abandon();
        }
    }
}
