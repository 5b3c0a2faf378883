//! The IP and UDP headers around a packet. No link carries ours: they serve the ICRC, the GRH
//! of a datagram, and captures.

use std::net::IpAddr;

use bytes::BufMut;
use smallvec::SmallVec;
use softverbs_device::Gid;

pub(crate) const ROCE_PORT: u16 = 4791;

const UDP_HEADER: usize = 8;
const UDP_PROTOCOL: u8 = 17;
const DONT_FRAGMENT: u16 = 0x4000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Network {
    pub source: Gid,
    pub destination: Gid,
    pub source_port: u16,
    /// The IPv4 identification.
    pub id: u16,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// The Internet checksum (RFC 1071) of parts of even length.
fn checksum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.as_chunks().0);
    !words.fold(0, |sum: u16, &word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(word));
        sum + u16::from(carry)
    })
}

impl Network {
    pub(crate) fn is_ipv4(&self) -> bool {
        self.source.ip().is_ipv4() && self.destination.ip().is_ipv4()
    }

    /// The IP header and the UDP header of a packet of `length` bytes, with no checksums.
    pub(super) fn unchecked(&self, length: usize) -> SmallVec<[u8; 96]> {
        let datagram = (UDP_HEADER + length) as u16;
        let mut bytes = [0; 96];
        let mut out = &mut bytes[..];
        if let (IpAddr::V4(from), IpAddr::V4(to)) = (self.source.ip(), self.destination.ip()) {
            out.put_slice(&[0x45, self.traffic_class]);
            out.put_u16(datagram.wrapping_add(20));
            out.put_u16(self.id);
            out.put_u16(DONT_FRAGMENT);
            out.put_slice(&[self.hop_limit, UDP_PROTOCOL, 0, 0]);
            out.put_u32(from.to_bits());
            out.put_u32(to.to_bits());
        } else {
            out.put_slice(&self.ipv6(datagram, UDP_PROTOCOL));
        }
        out.put_u16(self.source_port);
        out.put_u16(ROCE_PORT);
        out.put_u16(datagram);
        out.put_u16(0);
        let unused = out.len();
        SmallVec::from_buf_and_len(bytes, 96 - unused)
    }

    /// The IP header and the UDP header of a packet of `length` bytes.
    pub(crate) fn encode(&self, length: usize) -> SmallVec<[u8; 96]> {
        let mut bytes = self.unchecked(length);
        if self.is_ipv4() {
            let sum = checksum(&[&bytes[..20]]);
            bytes[10..12].copy_from_slice(&sum.to_be_bytes());
        }
        bytes
    }

    /// The same for a capture. RoCE leaves the UDP checksum 0, for which Wireshark flags each IPv6
    /// packet; the ICRC does not cover it.
    pub(crate) fn encode_for_capture(&self, packet: &[u8]) -> SmallVec<[u8; 96]> {
        let mut bytes = self.encode(packet.len());
        if !self.is_ipv4() {
            let (length, addresses_and_udp) = (&bytes[4..6], &bytes[8..]);
            let sum = checksum(&[length, &[0, UDP_PROTOCOL], addresses_and_udp, packet]);
            let sum = if sum == 0 { 0xffff } else { sum };
            bytes[46..].copy_from_slice(&sum.to_be_bytes());
        }
        bytes
    }

    /// An IPv6 header, which is also the layout of InfiniBand's GRH.
    pub(crate) fn ipv6(&self, payload: u16, next_header: u8) -> [u8; 40] {
        let mut bytes = [0; 40];
        let mut out = &mut bytes[..];
        out.put_u32(6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff);
        out.put_u16(payload);
        out.put_slice(&[next_header, self.hop_limit]);
        out.put_slice(&self.source.0);
        out.put_slice(&self.destination.0);
        bytes
    }
}
