//! What carries packets. Faults and capture each wrap a link, and are links.

mod capture;
mod faulty;

use softverbs_device::GidType;

pub(crate) use capture::{Capture, Captured};
pub(crate) use faulty::Faulty;

use crate::time::Time;
use crate::wire::{Header, Network, icrc};
use crate::world::PortId;

/// A process's place in its fabric.
pub(crate) type Slot = u16;

/// Where a packet comes from and goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hop {
    pub network: Network,
    pub kind: GidType,
    /// False for an InfiniBand packet with no GRH.
    pub global: bool,
    pub sl: u8,
    pub from: PortId,
    pub to: PortId,
    pub sender: Slot,
    pub receiver: Slot,
}

/// A packet on its way out, apart from its payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame<'a> {
    pub hop: Hop,
    pub header: Header,
    pub payload_length: usize,
    /// The QP that sends it.
    pub qp_number: u32,
    /// Why it will not arrive. Such a frame still goes down the links, to be captured.
    pub lost: Option<&'a str>,
    /// The bit to flip after the ICRC is made.
    pub corrupt_bit: Option<usize>,
}

/// Writes a frame's payload in place, so that it is copied only once. False if it cannot.
pub(crate) type Fill<'a> = &'a mut dyn FnMut(&mut [u8]) -> bool;

impl Frame<'_> {
    pub(crate) fn length(&self) -> usize {
        self.header.packet_length(self.payload_length)
    }

    /// Writes the whole packet into `packet`, which has [`Frame::length`] bytes.
    pub(crate) fn write(&self, packet: &mut [u8], fill: Fill<'_>) -> bool {
        if !fill(self.header.encode(self.payload_length, packet)) {
            return false;
        }
        icrc::seal(&self.hop.network, packet);
        if let Some(bit) = self.corrupt_bit {
            packet[bit / 8] ^= 1 << (bit % 8);
        }
        true
    }
}

/// A [`Fill`] for a payload that is already at hand.
pub(crate) fn copy_of(payload: &[u8]) -> impl FnMut(&mut [u8]) -> bool {
    |place| {
        place.copy_from_slice(payload);
        true
    }
}

/// Whether a receiver can take more. Like a fabric with flow control, links pause rather than
/// overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Free,
    Full,
    /// Full, and its process has read nothing for long: it is stopped.
    Stuck,
}

/// Takes a packet that has arrived, or the reason that one was discarded.
pub(crate) type Deliver<'a> = &'a mut dyn FnMut(&Hop, Result<&[u8], &'static str>);

/// Hands a packet over if its ICRC is right.
pub(crate) fn deliver_checked(hop: &Hop, packet: &[u8], deliver: Deliver<'_>) {
    let intact = icrc::is_intact(&hop.network, packet);
    deliver(hop, intact.then_some(packet).ok_or("its ICRC is wrong"));
}

pub(crate) trait Link: Send {
    fn room(&mut self, receiver: Slot, now: Time) -> Room;

    /// Queues a packet. False if `fill` failed, and nothing was queued.
    fn send(&mut self, frame: &Frame<'_>, now: Time, fill: Fill<'_>) -> bool;

    /// Sends what is queued.
    fn flush(&mut self);

    /// Delivers some of the packets that have arrived. True if more may be waiting.
    fn receive(&mut self, now: Time, deliver: Deliver<'_>) -> bool;

    /// While it is hurried, a link keeps back nothing that has arrived.
    fn set_hurry(&mut self, _is_hurried: bool) {}

    /// Wakes a process, so that it looks at its socket and at the board.
    fn nudge(&mut self, process: Slot);
}
