//! The link between a fabric's processes: UDP on loopback.
//!
//! Senders count on the board what they have put in a receiver's socket, and pause before its
//! buffer would overflow. An ACK that travels alone may go by the receiver's letterbox instead.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use rustc_hash::FxHashMap;
use socket2::SockRef;
use zerocopy::{FromBytes, IntoBytes};

use super::Member;
use super::envelope::{DatagramBuffer, ENVELOPE, Envelope};
use super::letterbox::{Letter, Posted};
use super::linger::Linger;
use super::offload::{self, MOST_BYTES, MOST_SEGMENTS};
use crate::link::{Deliver, Fill, Frame, Link, Room, Slot, deliver_checked};
use crate::time::{MICROSECOND, MILLISECOND, Time};
use crate::wire::{Class, Syndrome};
use crate::world::{ANY_PORT, PortId};

const WANTED_BUFFER: usize = 4 << 20;

/// Asks for another size of receive buffer, to try what a machine with a low limit would grant.
const BUFFER_VARIABLE: &str = "SOFTVERBS_SOCKET_BUFFER";

/// More in flight than this only falls out of the processor's cache.
const MOST_IN_FLIGHT: usize = 1 << 20;

/// How many datagrams are read before their senders are answered.
const DATAGRAMS_PER_ROUND: usize = 4;

/// While the board says that nothing has been sent, polls spare themselves the system call. Not
/// every datagram is counted, so the socket is still read this often.
const TRUST_IN_COUNTS: Time = 10 * MICROSECOND;

/// How long a sender commonly takes, at most, from charging a datagram to sending it.
const LONGEST_SEND: Time = 100 * MICROSECOND;

/// How often a full receiver is checked for signs of life.
const LIVENESS_INTERVAL: Time = 10 * MILLISECOND;

/// A full receiver that has read nothing for this long is taken to be stopped.
const STUCK_AFTER: Time = 1000 * MILLISECOND;

/// Packets for one process, evenly spaced, as segmentation offload needs them.
struct Batch {
    bytes: DatagramBuffer,
    receiver: Slot,
    stride: usize,
    count: usize,
    end: usize,
    /// When its last packet was sent, if that is an ACK with no complaint and no data.
    ack_sent_at: Option<Time>,
}

impl Batch {
    fn stamp(&mut self, position: u64, charge: u32) {
        let (first, _) = Envelope::mut_from_prefix(&mut self.bytes).expect("a batch is larger");
        (first.position, first.charge) = (position, charge);
    }

    fn takes(&self, receiver: Slot, size: usize) -> bool {
        (1..MOST_SEGMENTS).contains(&self.count)
            && receiver == self.receiver
            && size <= self.stride
            && self.count * self.stride + size <= MOST_BYTES
    }
}

/// Since when a full receiver has read nothing.
struct Stall {
    taken: u64,
    since: Time,
    checked: Time,
}

pub(super) struct Loopback {
    pub socket: Arc<UdpSocket>,
    member: Arc<Member>,
    secret: u64,
    ports: PortId,
    has_offload: bool,
    batch: Batch,
    inbox: DatagramBuffer,
    stalls: FxHashMap<Slot, Stall>,
    read_at: Time,
    /// Until when a datagram that was charged, but was not there yet, may turn up.
    expected_until: Time,
    linger: Linger,
    /// A timer is due, so no ACK may linger.
    is_hurried: bool,
}

fn position_of(bytes: &[u8]) -> u64 {
    Envelope::ref_from_prefix(bytes).map_or(0, |(envelope, _)| envelope.position)
}

fn address_of(member: &Member, slot: Slot) -> Option<SocketAddr> {
    let port = member.board.process(slot)?.udp_port.load(Relaxed);
    (port != 0).then(|| (Ipv4Addr::LOCALHOST, port).into())
}

fn nudge(socket: &UdpSocket, member: &Member, slot: Slot) {
    // A dead process's port may be another program's by now.
    if let Some(address) = address_of(member, slot).filter(|_| member.is_alive(slot)) {
        _ = socket.send_to(&[0], address);
    }
}

/// Has every other process look at the board.
pub(super) fn nudge_others(member: &Member) {
    if let Ok(socket) = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)) {
        member
            .others()
            .for_each(|slot| nudge(&socket, member, slot));
    }
}

/// An upper bound on what a datagram takes of a socket's buffer. The kernel rounds a small one
/// up to a power of two, and adds its bookkeeping.
fn charge(length: usize) -> u32 {
    (length + length.min(16 << 10) + 1024) as u32
}

fn receive_buffer() -> io::Result<usize> {
    let Ok(text) = std::env::var(BUFFER_VARIABLE) else {
        return Ok(WANTED_BUFFER);
    };
    crate::parse_size(&text)
        .map(|size| size.min(1 << 30) as usize)
        .map_err(|error| io::Error::other(format!("{BUFFER_VARIABLE}: {error}")))
}

impl Loopback {
    pub(super) fn bind(member: Arc<Member>, ports: PortId) -> io::Result<Self> {
        let socket =
            UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).map_err(|error| match error.kind() {
                io::ErrorKind::AddrNotAvailable => {
                    io::Error::other("the loopback interface is down")
                }
                _ => error,
            })?;
        socket.set_nonblocking(true)?;
        let options = SockRef::from(&socket);
        // The system may grant less, and we go by what it granted.
        _ = options.set_recv_buffer_size(receive_buffer()?);
        _ = options.set_send_buffer_size(WANTED_BUFFER);
        let capacity = (options.recv_buffer_size()? / 8 * 5).min(MOST_IN_FLIGHT);
        let has_offload = offload::enable(&socket);
        member.process().capacity.store(capacity as u32, Relaxed);
        member
            .process()
            .udp_port
            .store(socket.local_addr()?.port(), Release);
        Ok(Self {
            socket: Arc::new(socket),
            secret: member.board.secret.load(Relaxed),
            member,
            ports,
            has_offload,
            batch: Batch {
                bytes: DatagramBuffer::new(),
                receiver: 0,
                stride: 0,
                count: 0,
                end: 0,
                ack_sent_at: None,
            },
            inbox: DatagramBuffer::new(),
            stalls: FxHashMap::default(),
            read_at: 0,
            expected_until: 0,
            linger: Linger::default(),
            is_hurried: false,
        })
    }

    /// Delivers the packets of one datagram, and gives what its sender charged for it.
    fn unpack(&self, mut bytes: &[u8], deliver: Deliver<'_>) -> u64 {
        let mut charged = 0;
        while let Ok((envelope, rest)) = Envelope::read_from_prefix(bytes)
            && envelope.secret == self.secret
            && let Some(packet) = rest.get(..envelope.length.into())
            && let Some(hop) = envelope.hop(self.member.slot)
        {
            charged += u64::from(envelope.charge);
            let is_multicast = hop.to == ANY_PORT && hop.network.destination.is_multicast();
            if hop.from < self.ports && (hop.to < self.ports || is_multicast) {
                deliver_checked(&hop, packet, deliver);
            }
            bytes = bytes
                .get(usize::from(envelope.stride).max(ENVELOPE)..)
                .unwrap_or_default();
        }
        charged
    }

    fn deliver_letter(&mut self, letter: &Letter, deliver: Deliver<'_>) {
        self.member.process().letterbox.empty();
        self.linger.on_ack_shown();
        self.unpack(letter.words.as_bytes(), deliver);
    }

    /// Reads one datagram, or else a letter. Gives whether more may be waiting.
    fn receive_one(&mut self, now: Time, deliver: Deliver<'_>) -> bool {
        let process = self.member.process();
        let (offered, taken) = (process.offered(), process.taken());
        // Only a letter that was there before the socket proved empty overtakes nothing.
        let letter = process.letterbox.peek();
        let Ok(length) = self.socket.recv(&mut self.inbox) else {
            // Whatever else was charged was lost, or is only just on its way.
            if taken != offered {
                process.taken.store(offered, Release);
                self.expected_until = now + LONGEST_SEND;
            }
            let may_linger = process.letterbox.is_open() && !self.is_hurried;
            if let Some(letter) = letter
                && !(may_linger && self.linger.holds(letter.sent_at, now))
            {
                self.deliver_letter(&letter, deliver);
            }
            return false;
        };
        self.expected_until = 0;
        let is_earlier =
            |it: &Letter| position_of(it.words.as_bytes()) <= position_of(&self.inbox[..length]);
        if let Some(letter) = process.letterbox.peek().filter(is_earlier) {
            self.deliver_letter(&letter, deliver);
        }
        let (datagram, process) = (&self.inbox[..length], self.member.process());
        self.linger
            .on_packet(datagram.get(ENVELOPE..).unwrap_or_default());
        let taken = taken + self.unpack(datagram, deliver);
        let offered = process.offered();
        process.taken.store(taken.min(offered), Release);
        taken < offered || process.letterbox.peek().is_some()
    }
}

impl Link for Loopback {
    fn room(&mut self, receiver: Slot, now: Time) -> Room {
        let Some(process) = self.member.board.process(receiver) else {
            return Room::Free;
        };
        if self.batch.takes(receiver, self.batch.stride) {
            return Room::Free;
        }
        let (taken, is_batched) = (
            process.taken(),
            self.batch.count > 0 && self.batch.receiver == receiver,
        );
        let queued = process.offered().saturating_sub(taken)
            + if is_batched { self.batch.end as u64 } else { 0 };
        if queued == 0 || queued + MOST_BYTES as u64 <= process.capacity.load(Relaxed).into() {
            return Room::Free;
        }
        let fresh = || Stall {
            taken,
            since: now,
            checked: now,
        };
        let stall = self.stalls.entry(receiver).or_insert_with(fresh);
        if stall.taken != taken {
            *stall = fresh();
        }
        if now.saturating_sub(stall.checked) >= LIVENESS_INTERVAL {
            let is_first_check = std::mem::replace(&mut stall.checked, now) == stall.since;
            if !self.member.is_alive(receiver) {
                self.member.bury_the_dead();
                return Room::Free;
            }
            if is_first_check {
                // What fills it may be the charge of a sender that died before it sent.
                nudge(&self.socket, &self.member, receiver);
            }
        }
        if now.saturating_sub(stall.since) >= STUCK_AFTER {
            Room::Stuck
        } else {
            Room::Full
        }
    }

    fn send(&mut self, frame: &Frame<'_>, now: Time, fill: Fill<'_>) -> bool {
        if frame.lost.is_some() {
            return true;
        }
        let (length, receiver) = (frame.length(), frame.hop.receiver);
        if !self.batch.takes(receiver, ENVELOPE + length) {
            self.flush();
            // With room for the longest headers, so that one message can follow another.
            (self.batch.receiver, self.batch.stride) =
                (receiver, (ENVELOPE + length + 20).next_multiple_of(64));
        }
        let batch = &mut self.batch;
        let start = batch.count * batch.stride;
        let (envelope, packet) =
            batch.bytes[start..start + ENVELOPE + length].split_at_mut(ENVELOPE);
        envelope.copy_from_slice(
            Envelope::new(self.secret, &frame.hop, length, batch.stride).as_bytes(),
        );
        let written = frame.write(packet, fill);
        if written {
            (batch.count, batch.end) = (batch.count + 1, start + ENVELOPE + length);
            let is_ack = frame.header.opcode.class() == Class::Acknowledge
                && matches!(frame.header.syndrome, Syndrome::Ack { .. });
            batch.ack_sent_at = is_ack.then_some(now);
        }
        written
    }

    fn flush(&mut self) {
        let batch = &mut self.batch;
        let count = std::mem::take(&mut batch.count);
        if count == 0 {
            return;
        }
        let Some((process, to)) = self
            .member
            .board
            .process(batch.receiver)
            .zip(address_of(&self.member, batch.receiver))
        else {
            return;
        };
        if let (1, Some(sent_at)) = (count, batch.ack_sent_at) {
            batch.stamp(process.offered(), 0);
            let (words, _) = FromBytes::read_from_prefix(&batch.bytes).expect("a batch is larger");
            match process.letterbox.post(&Letter { sent_at, words }) {
                Posted::WillBeSeen => return,
                Posted::Late => return nudge(&self.socket, &self.member, batch.receiver),
                Posted::Refused => {}
            }
        }
        let charge = charge(batch.end);
        // Before the send, so that nothing is ever in the socket without being counted.
        batch.stamp(process.offered.fetch_add(charge.into(), AcqRel), charge);
        let bytes = &batch.bytes[..batch.end];
        if count > 1 && self.has_offload {
            match offload::send_segments(&self.socket, to, bytes, batch.stride as u16) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => self.has_offload = false,
                _ => return,
            }
        }
        // The envelopes tell the packets apart, so they can also travel as one datagram.
        _ = self.socket.send_to(bytes, to);
    }

    fn receive(&mut self, now: Time, deliver: Deliver<'_>) -> bool {
        let process = self.member.process();
        if (self.expected_until..self.read_at + TRUST_IN_COUNTS).contains(&now)
            && process.offered() == process.taken()
            && process.letterbox.peek().is_none()
        {
            return false;
        }
        self.read_at = now;
        let has_more = (0..DATAGRAMS_PER_ROUND).all(|_| self.receive_one(now, deliver));
        let letterbox = &self.member.process().letterbox;
        if has_more && !letterbox.is_open() && letterbox.peek().is_some() {
            // It may be all that is left, and only the socket wakes us.
            self.nudge(self.member.slot);
        }
        has_more
    }

    fn set_hurry(&mut self, is_hurried: bool) {
        self.is_hurried = is_hurried;
    }

    fn nudge(&mut self, process: Slot) {
        nudge(&self.socket, &self.member, process);
    }
}
