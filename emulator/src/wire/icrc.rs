//! The invariant CRC: CRC-32 over a packet and its network headers, with ones in place of the
//! fields that a router may change (IBA A17.3.3).

use std::cell::RefCell;
use std::sync::LazyLock;

use crc32fast::Hasher;

use super::{BTH, Network};

pub(crate) const LENGTH: usize = 4;

/// The shortest packet: a base transport header and the ICRC.
pub(crate) const SHORTEST: usize = 16;

thread_local! {
    /// The packets of a long message all have the same network headers.
    static LAST_FRONT: RefCell<Option<(Network, usize, Hasher)>> = const { RefCell::new(None) };
}

/// Hashes what comes before a packet of `length` bytes.
fn front(network: &Network, length: usize) -> Hasher {
    let masked = Network {
        hop_limit: !0,
        traffic_class: !0,
        flow_label: !0,
        ..*network
    };
    let mut headers = masked.unchecked(length);
    if network.is_ipv4() {
        headers[10..12].fill(0xff);
    }
    let end = headers.len();
    headers[end - 2..].fill(0xff);
    let mut hasher = Hasher::new();
    // These stand for InfiniBand's local route header.
    hasher.update(&[0xff; 8]);
    hasher.update(&headers);
    hasher
}

pub(crate) fn compute(network: &Network, packet: &[u8]) -> u32 {
    let length = packet.len();
    let mut hasher = LAST_FRONT.with_borrow_mut(|last| {
        last.take_if(|(known, known_length, _)| (&*known, *known_length) != (network, length));
        let fresh = || (*network, length, front(network, length));
        last.get_or_insert_with(fresh).2.clone()
    });
    let mut transport = [0; BTH];
    transport.copy_from_slice(&packet[..BTH]);
    transport[4] = 0xff;
    hasher.update(&transport);
    hasher.update(&packet[BTH..length - LENGTH]);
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

/// The CRC's polynomial, with x^0 in the top bit as in all the values below.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;
/// The value that gives [`ONE`] when multiplied by x.
const INVERSE_OF_X: u32 = (ONE ^ POLYNOMIAL) << 1 | 1;

fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for term in (0..32).rev() {
        product ^= b * (a >> term & 1);
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
    }
    product
}

/// [`INVERSE_OF_X`] to the powers 1, 2, 4 and so on, far enough for the bits of any datagram.
static INVERSE_POWERS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let square = |&power: &u32| Some(multiply(power, power));
    let powers = std::iter::successors(Some(INVERSE_OF_X), square);
    powers.take(20).collect()
});

/// The IPv4 identification that makes a packet's ICRC right, since a socket does not show it.
///
/// A CRC is linear, so the error against `network.id` is the difference between the two
/// identifications, shifted past all that follows. Shifted back, it must fit in 16 bits.
pub(crate) fn find_id(network: &Network, packet: &[u8]) -> Option<u16> {
    let stated = packet.last_chunk().filter(|_| packet.len() >= SHORTEST)?;
    let mut error = compute(network, packet) ^ u32::from_le_bytes(*stated);
    if error == 0 || !network.is_ipv4() {
        return (error == 0).then_some(network.id);
    }
    let bits = 8 * (16 + 8 + packet.len() - LENGTH);
    for (place, &power) in INVERSE_POWERS.iter().enumerate() {
        if bits >> place & 1 == 1 {
            error = multiply(error, power);
        }
    }
    u16::try_from(error)
        .ok()
        .map(|difference| network.id ^ difference.swap_bytes())
}
