//! What goes before each packet between a fabric's processes: its fictional addresses.

use softverbs_device::{Gid, GidType};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::link::{Hop, Slot};
use crate::wire::Network;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub(super) struct Envelope {
    pub secret: u64,
    /// The receiver's `offered` before this was sent, which orders letters and datagrams.
    pub position: u64,
    /// What the sender added to it. Both are in a batch's first envelope only.
    pub charge: u32,
    flow_label: u32,
    source: [u8; 16],
    destination: [u8; 16],
    pub length: u16,
    /// From the start of this envelope to the start of the next.
    pub stride: u16,
    from: u16,
    to: u16,
    sender: u16,
    source_port: u16,
    /// The GID type, and [`GLOBAL`].
    kind: u8,
    sl: u8,
    hop_limit: u8,
    traffic_class: u8,
}

pub(super) const ENVELOPE: usize = size_of::<Envelope>();
const GLOBAL: u8 = 0x80;

impl Envelope {
    pub(super) fn new(secret: u64, hop: &Hop, length: usize, stride: usize) -> Self {
        let Hop {
            network,
            kind,
            global,
            sl,
            from,
            to,
            sender,
            ..
        } = *hop;
        let Network {
            source,
            destination,
            source_port,
            hop_limit,
            traffic_class,
            flow_label,
            ..
        } = network;
        let (source, destination, length, stride) =
            (source.0, destination.0, length as u16, stride as u16);
        let kind = kind.raw() as u8 | if global { GLOBAL } else { 0 };
        Self {
            secret,
            source,
            destination,
            position: 0,
            charge: 0,
            flow_label,
            length,
            stride,
            from,
            to,
            sender,
            source_port,
            kind,
            sl,
            hop_limit,
            traffic_class,
        }
    }

    pub(super) fn hop(&self, receiver: Slot) -> Option<Hop> {
        let Self {
            source_port,
            hop_limit,
            traffic_class,
            flow_label,
            sl,
            from,
            to,
            sender,
            ..
        } = *self;
        let (source, destination) = (Gid(self.source), Gid(self.destination));
        let network = Network {
            source,
            destination,
            source_port,
            id: 0,
            hop_limit,
            traffic_class,
            flow_label,
        };
        let (kind, global) = (
            GidType::from_raw((self.kind & !GLOBAL).into())?,
            self.kind & GLOBAL != 0,
        );
        Some(Hop {
            network,
            kind,
            global,
            sl,
            from,
            to,
            sender,
            receiver,
        })
    }
}
