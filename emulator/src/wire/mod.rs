//! RoCEv2 packets, from the base transport header to the ICRC (IBA volume 1, chapter 9 and
//! annex A17).

mod header;
pub(crate) mod icrc;
mod network;
mod opcode;
#[cfg(test)]
mod tests;

pub(crate) use header::{BTH, Header, Nak, Packet, Syndrome};
pub(crate) use network::{Network, ROCE_PORT};
pub(crate) use opcode::{Class, Opcode, Position};

/// Packet sequence numbers, QP numbers and message sequence numbers have 24 bits.
pub(crate) const MASK_24: u32 = 0xff_ffff;

/// The QP number that addresses a multicast group.
pub(crate) const MULTICAST_QP: u32 = MASK_24;

/// The bit of a pkey that makes its holder a full member of the partition.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

/// Two ports may talk if they share a partition, and one is a full member of it (IBA 10.9.3).
pub(crate) fn pkeys_match(a: u16, b: u16) -> bool {
    (a ^ b) & !FULL_MEMBER == 0 && a & !FULL_MEMBER != 0 && (a | b) & FULL_MEMBER != 0
}

/// How far `psn` is ahead of `base`; negative in the half of the circle behind it.
pub(crate) fn psn_distance(base: u32, psn: u32) -> i32 {
    (psn.wrapping_sub(base) << 8).cast_signed() >> 8
}

pub(crate) fn psn_add(psn: u32, count: u32) -> u32 {
    psn.wrapping_add(count) & MASK_24
}

/// How many packets carry a message. An empty message takes one.
pub(crate) fn packet_count(length: u32, mtu: u32) -> u32 {
    length.div_ceil(mtu).max(1)
}
