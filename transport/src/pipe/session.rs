//! The state of a pipe, and one step of its work. Whichever task holds the lock takes the step.

use std::sync::Arc;
use std::task::Context;

use bytes::Bytes;
use softverbs_device::Stream;

use super::fetching::Fetching;
use super::frame::{Header, Kind};
use super::inbound::Inbound;
use super::liveness::Liveness;
use super::outbound::Outbound;
use super::recovery::Recovery;
use super::serving::Serving;
use super::wire::Wire;
use crate::cause::Cause;
use crate::channel::Carrier;
use crate::handshake::{Route, Terms, decode, encode};
use crate::link::Link;
use crate::{Counters, Error, Path, Result};

/// How many frames one step reads from a wire. A chunk counts as several.
const FRAMES_PER_STEP: usize = 64;
/// How many replies may wait for a peer that does not read them.
const MAX_REPLIES: usize = 1 << 15;

/// What a transfer needs of the route in use.
pub(super) struct Road<'a> {
    pub wire: &'a mut Wire,
    pub carriers: &'a [(String, Arc<dyn Carrier>)],
    pub generation: u64,
    pub terms: &'a Terms,
    pub closing: bool,
}

/// The streams of a pipe, and the route that they make.
pub(super) struct Ways {
    /// The connection that the pipe began with; `None` once the pipe has ended. It carries the
    /// talk about paths, and the messages too while there is no `link`.
    pub control: Option<Wire>,
    pub link: Option<Wire>,
    /// `None` before the first route, and while a demanded one is being rebuilt.
    pub route: Option<Route>,
    /// Round `n` makes generation `2n`, whose failure makes `2n + 1`.
    pub generation: u64,
    pub closing: bool,
}

impl Ways {
    pub(super) fn road<'a>(&'a mut self, terms: &'a Terms) -> Option<Road<'a>> {
        Some(Road {
            carriers: &self.route.as_ref()?.carriers,
            wire: self.link.as_mut().or(self.control.as_mut())?,
            generation: self.generation,
            terms,
            closing: self.closing,
        })
    }

    pub(super) fn signal(&mut self, kind: Kind, a: u64, b: u64) {
        self.tell(kind, a, b, Bytes::new());
    }

    pub(super) fn tell(&mut self, kind: Kind, a: u64, b: u64, body: Bytes) {
        if let Some(control) = &mut self.control {
            control.frame(kind, a, b, body);
        }
    }

    fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.control.iter().chain(&self.link)
    }
}

pub(super) struct Session {
    pub terms: Arc<Terms>,
    pub ways: Ways,
    pub outbound: Outbound,
    pub inbound: Inbound,
    pub serving: Serving,
    pub fetching: Fetching,
    pub recovery: Recovery,
    pub liveness: Liveness,
    /// The route in use, or else the last one.
    pub path: Path,
    pub counters: Counters,
    /// How many messages the peer sent in all, once it is closing.
    pub peer_total: Option<u64>,
    /// Why the pipe ended; [`Error::Closed`] if it did so in good order.
    pub ended: Option<Error>,
    /// Something changed that moved no bytes.
    pub changed: bool,
    /// A timer was set, and wakes nobody until a step has looked at it.
    pub wants_timers: bool,
}

impl Session {
    pub(super) fn new(terms: Arc<Terms>, stream: Box<dyn Stream>) -> Self {
        let max_descriptor = terms.context.limits().max_descriptor_size;
        Self {
            ways: Ways {
                control: Some(Wire::new(Link::boxed(stream), max_descriptor)),
                link: None,
                route: None,
                generation: 0,
                closing: false,
            },
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            serving: Serving::default(),
            fetching: Fetching::default(),
            recovery: Recovery::new(&terms),
            liveness: Liveness::new(&terms),
            path: Path::default(),
            counters: Counters::default(),
            peer_total: None,
            ended: None,
            changed: false,
            wants_timers: false,
            terms,
        }
    }

    /// Does what can be done now, and says whether that was anything. Timers and the control
    /// connection wake `cx`, so they need a look only if it was `woken`.
    pub(super) fn step(&mut self, cx: &mut Context<'_>, woken: bool) -> bool {
        if self.ended.is_some() {
            return false;
        }
        let activity = |ways: &Ways| ways.wires().map(Wire::activity).sum::<u64>();
        let before = activity(&self.ways);
        if let Err(error) = self.try_step(cx, woken) {
            self.fail(cx, error);
        }
        std::mem::take(&mut self.changed) || activity(&self.ways) != before
    }

    fn try_step(&mut self, cx: &mut Context<'_>, woken: bool) -> Result<()> {
        if woken || self.ways.link.is_none() {
            self.read_control(cx)?;
        }
        let outcome = self.read_link(cx).and_then(|()| self.transfer(cx));
        self.survive(outcome)?;
        if woken {
            self.watch_peer(cx)?;
            self.recover(cx)?;
        }
        self.write(cx)
    }

    /// Whether work is under way that stalls unless somebody keeps stepping.
    pub(super) fn is_busy(&self) -> bool {
        self.outbound.is_busy()
            || self.serving.is_busy()
            || self.fetching.is_busy()
            || self.ways.closing
            || self.ways.wires().any(|wire| !wire.is_flushed())
    }

    /// Whether a step can find something new without the runtime's help.
    pub(super) fn is_polled(&mut self) -> bool {
        (self.ways.link.as_mut()).is_some_and(|link| link.conduit().is_polled())
    }

    /// Queues the acknowledgement that was waiting for company, and says whether there was one.
    pub(super) fn acknowledge(&mut self) -> bool {
        let owed = self.inbound.owes_ack();
        let road = self.ways.road(&self.terms).filter(|_| owed);
        road.map(|road| self.inbound.acknowledge(road.wire))
            .is_some()
    }

    /// Sends any acknowledgement and asks the link for wake-ups.
    /// Gives `false` if there is more to do first.
    pub(super) fn settle(&mut self, cx: &mut Context<'_>) -> bool {
        if self.acknowledge() {
            return false;
        }
        let armed = self.arm(cx);
        let quiet = matches!(armed, Ok(true));
        if let Err(error) = self.survive(armed.map(drop)) {
            self.fail(cx, error);
        }
        self.start_timers(cx);
        quiet
    }

    fn arm(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let lanes = self.ways.route.as_ref().and_then(|r| r.lanes.as_ref());
        let mut quiet = lanes.map_or(Ok(true), |lanes| lanes.arm(cx))?;
        if let Some(link) = &mut self.ways.link {
            let writing = !link.is_flushed();
            quiet &= link.conduit().arm(cx, writing)?;
        }
        Ok(quiet)
    }

    /// Sends what is queued without looking for anything new.
    pub(super) fn transmit(&mut self, cx: &mut Context<'_>) {
        if let Err(error) = self.write(cx) {
            self.fail(cx, error);
        }
    }

    fn write(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if let Some(road) = self.ways.road(&self.terms) {
            self.outbound.transmit(road.wire, self.terms.peer_window);
            let limits = self.terms.context.limits();
            if !road.wire.is_flushed() || self.inbound.ack_is_due(limits) {
                self.inbound.acknowledge(road.wire);
            }
        }
        let written = self
            .ways
            .link
            .as_mut()
            .map_or(Ok(()), |link| link.write(cx));
        self.survive(written)?;
        let Some(control) = &mut self.ways.control else {
            return Ok(());
        };
        if control.write(cx).is_err() {
            // Reading fails next, but first gives the peer's last words.
            control.discard_unsent();
        }
        let delivered = self.outbound.delivered == self.outbound.sent;
        if self.ways.closing && control.is_flushed() && (delivered || self.peer_total.is_some()) {
            self.end(Error::Closed);
        }
        self.start_timers(cx);
        if self.ways.wires().any(|wire| wire.pieces() > MAX_REPLIES) {
            return Err(Error::protocol("it keeps asking and never reads"));
        }
        Ok(())
    }

    fn start_timers(&mut self, cx: &mut Context<'_>) {
        if std::mem::take(&mut self.wants_timers) {
            cx.waker().wake_by_ref();
        }
    }

    fn read_control(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let mut budget = FRAMES_PER_STEP;
        while let Some(control) = &mut self.ways.control {
            let (header, body) = match control.read(cx, &mut self.fetching) {
                Ok(Some(frame)) => frame,
                Ok(None) => break,
                Err(Error::Io { error, .. }) => return Err(self.hung_up(cx, error.to_string())),
                Err(error) => return Err(error),
            };
            self.on_control(cx, header, body)?;
            budget = budget.saturating_sub(effort(header));
            if budget == 0 {
                cx.waker().wake_by_ref();
                break;
            }
        }
        Ok(())
    }

    /// The peer's last messages may still be in the link.
    fn hung_up(&mut self, cx: &mut Context<'_>, how: String) -> Error {
        let read = |session: &Self| session.ways.link.as_ref().map(Wire::bytes_read);
        for _ in 0..FRAMES_PER_STEP * FRAMES_PER_STEP {
            let before = read(self);
            if self.read_link(cx).is_err() || read(self) == before {
                break;
            }
        }
        if self.has_everything() {
            return Error::Closed;
        }
        let peer = self.terms.peer.to_string();
        Error::PeerLost { peer, how }
    }

    /// Whether the peer is closing and all that it sent is here.
    pub(super) fn has_everything(&self) -> bool {
        self.peer_total == Some(self.inbound.delivered)
    }

    fn read_link(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let lanes = self.ways.route.as_ref().and_then(|r| r.lanes.as_ref());
        // What arrived before a failure is still good.
        let polled = lanes.map_or(Ok(false), |lanes| lanes.poll());
        let mut budget = FRAMES_PER_STEP;
        while let Some(link) = self.ways.link.as_mut().filter(|_| budget > 0) {
            let read = link.read(cx, &mut self.fetching);
            let Some((header, body)) = read.map_err(|e| polled.clone().err().unwrap_or(e))? else {
                break;
            };
            self.on_data(header, body)?;
            budget = budget.saturating_sub(effort(header));
        }
        self.changed |= polled?;
        Ok(())
    }

    fn transfer(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let Some(mut road) = self.ways.road(&self.terms) else {
            return Ok(());
        };
        let served = self.serving.advance(cx, &mut road);
        let fetched = served.and_then(|()| self.fetching.advance(cx, &mut road));
        self.collect();
        fetched
    }

    fn collect(&mut self) {
        for (part, tensor) in self.fetching.arrived.drain(..) {
            self.inbound.fill(part, tensor);
            self.changed = true;
        }
    }

    fn on_control(&mut self, cx: &mut Context<'_>, header: Header, body: Bytes) -> Result<()> {
        let (a, b) = header.words();
        let terms = self.terms.clone();
        let cause = || Ok::<_, Error>(decode::<Cause>(&body)?.reported_by(&terms.peer));
        match header.kind {
            Kind::Heartbeat => self.on_heartbeat(a, b),
            Kind::Propose => self.on_propose(cx, a)?,
            Kind::Nudge => self.nudge(),
            Kind::Step => self.on_step(cx, a, b != 0, body)?,
            Kind::Broken => self.on_broken(a, cause()?)?,
            Kind::Failed => return Err(self.outage().unwrap_or(cause()?)),
            Kind::Closing => {
                self.outbound.acknowledge(b, 0)?;
                self.outbound.abandon();
                self.peer_total = Some(a);
            }
            _ => self.on_data(header, body)?,
        }
        Ok(())
    }

    /// Messages and acknowledgements count on whichever route they come. Transfers belong to one.
    fn on_data(&mut self, header: Header, body: Bytes) -> Result<()> {
        let (a, b) = header.words();
        match (header.kind, self.ways.road(&self.terms)) {
            (Kind::Message, _) if self.peer_total.is_some_and(|total| a >= total) => {
                return Err(Error::protocol("a message after closing"));
            }
            (Kind::Message, _) => self.inbound.accept(a, body, self.terms.context.limits())?,
            (Kind::Ack, _) => self.outbound.acknowledge(a, b)?,
            (Kind::ToSender, _) => self.serving.note(a, body)?,
            (Kind::ToReceiver, _) => self.fetching.note(a, body)?,
            (Kind::Release, _) => self.serving.release(a, b != 0),
            (Kind::Pull, Some(mut road)) if b == road.generation => {
                self.serving.pull(a, &body, &self.outbound, &mut road)?;
            }
            (Kind::Chunk, Some(mut road)) => self.fetching.end_of_chunk(a, &mut road),
            (Kind::Declined, Some(mut road)) => {
                let why = decode::<Cause>(&body)?.reported_by(&self.terms.peer);
                self.fetching.on_declined(a, why, &mut road)?;
            }
            (Kind::Pull | Kind::Chunk | Kind::Declined, _) => {}
            (kind, _) => return Err(Error::Protocol(format!("a {kind:?} frame on the link"))),
        }
        self.collect();
        Ok(())
    }

    /// Sends no more, takes no more, and ends once everything sent has been delivered.
    pub(super) fn close(&mut self) {
        if !self.ways.closing {
            self.ways.closing = true;
            let (sent, delivered) = (self.outbound.sent, self.inbound.delivered);
            self.ways.signal(Kind::Closing, sent, delivered);
        }
    }

    /// Lets go of the route. The queue pairs go first, so that no device touches a transfer's
    /// memory once that is released.
    pub(super) fn leave_route(&mut self) {
        let route = self.ways.route.take();
        if let Some(lanes) = route.as_ref().and_then(|route| route.lanes.as_ref()) {
            lanes.shut_down();
        }
        self.serving.abandon();
        self.fetching.rewind();
        self.ways.link = None;
        self.outbound.rewind();
        self.inbound.rewind();
        self.changed = true;
    }

    fn fail(&mut self, cx: &mut Context<'_>, error: Error) {
        if let Some(control) = &mut self.ways.control
            && !matches!(error, Error::Closed | Error::Remote { .. })
        {
            control.frame(Kind::Failed, 0, 0, encode(&Cause::of(&error)));
            // If this is lost, the peer still sees the connection end.
            let _ = control.write(cx);
        }
        self.end(error);
    }

    /// Releases everything but the messages that are here whole.
    pub(super) fn end(&mut self, why: Error) {
        if self.ended.is_none() {
            tracing::debug!(peer = %self.terms.peer, "the pipe ended: {why}");
            self.ended = Some(why);
            self.leave_route();
            self.recovery.abandon();
            self.fetching.abandon();
            self.outbound.abandon();
            self.ways.control = None;
        }
    }
}

fn effort(header: Header) -> usize {
    match header.kind {
        Kind::Chunk => FRAMES_PER_STEP / 8,
        _ => 1,
    }
}
