//! The invariant CRC: CRC-32 over a packet and its network headers, with ones in place of the
//! fields that a router may change (IBA A17.3.3).

use std::sync::LazyLock;

use crc32fast::Hasher;

use super::Network;

pub(crate) const LENGTH: usize = 4;

/// The shortest packet: a base transport header and the ICRC.
const SHORTEST: usize = 16;

/// Having hashed the eight bytes that stand for InfiniBand's local route header.
static START: LazyLock<Hasher> = LazyLock::new(|| {
    let mut hasher = Hasher::new();
    hasher.update(&[0xff; 8]);
    hasher
});

pub(crate) fn compute(network: &Network, packet: &[u8]) -> u32 {
    let masked = Network {
        hop_limit: !0,
        traffic_class: !0,
        flow_label: !0,
        ..*network
    };
    let mut front = masked.unchecked(packet.len());
    if network.is_ipv4() {
        front[10..12].fill(0xff);
    }
    let transport = front.len();
    front[transport - 2..].fill(0xff);
    front.extend_from_slice(&packet[..12]);
    front[transport + 4] = 0xff;

    let mut hasher = START.clone();
    hasher.update(&front);
    hasher.update(&packet[12..packet.len() - LENGTH]);
    hasher.finalize()
}

/// Fills in the last four bytes of `packet`.
pub(crate) fn seal(network: &Network, packet: &mut [u8]) {
    let (crc, end) = (compute(network, packet), packet.len() - LENGTH);
    packet[end..].copy_from_slice(&crc.to_le_bytes());
}

pub(crate) fn is_intact(network: &Network, packet: &[u8]) -> bool {
    packet.len() >= SHORTEST && packet.ends_with(&compute(network, packet).to_le_bytes())
}
