//! Packets as a hostile peer writes them: any field may be wrong, but most are right, so that
//! they get past the first checks.

use arbitrary::Arbitrary;

use super::{MTU, ZONE, Zone};

/// What the peer knows of the queue pair.
pub(super) struct Knowledge<'a> {
    pub service: u8,
    pub qp_number: u32,
    /// The PSN that it expects next, and that of the last request that it sent.
    pub expected: u32,
    pub last_sent: u32,
    pub keys: &'a [u32],
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Size {
    Packets(u8),
    Bytes(u16),
    Any(u32),
}

impl Size {
    fn bytes(self) -> u32 {
        match self {
            Self::Packets(count) => u32::from(count % 4) * MTU,
            Self::Bytes(count) => u32::from(count) % (4 * MTU),
            Self::Any(count) => count,
        }
    }
}

#[derive(Arbitrary, Debug)]
pub(super) struct Forgery {
    operation: u8,
    wants_ack: bool,
    psn_offset: i8,
    zone: Zone,
    offset: i16,
    length: Size,
    payload: Size,
    syndrome: u8,
    operand: u8,
    /// The place of a byte to spoil, and how.
    damage: Option<(u8, u8)>,
}

impl Forgery {
    /// The packet, with room for its ICRC.
    pub(super) fn write(&self, known: &Knowledge<'_>) -> Vec<u8> {
        let is_datagram = known.service == 0x60;
        let operation = if is_datagram {
            4 + self.operation % 2
        } else {
            self.operation % 24
        };
        let payload = match operation {
            0x0c | 0x11..=0x14 => 0,
            _ => self.payload.bytes() % 8192,
        };
        let padding = payload.next_multiple_of(4) - payload;
        let is_response = matches!(operation, 0x0d..=0x12);
        let base = if is_response {
            known.last_sent
        } else {
            known.expected
        };
        let psn = base.wrapping_add_signed((self.psn_offset / 8).into()) & 0xff_ffff;
        let key = known.keys[self.zone as usize];
        let address =
            (self.zone.range().start as i64 + i64::from(self.offset) % (2 * ZONE as i64)) as u64;

        let mut packet = vec![known.service | operation, (padding as u8) << 4, 0xff, 0xff];
        let mut put = |words: &[u32]| packet.extend(words.iter().flat_map(|it| it.to_be_bytes()));
        put(&[known.qp_number, u32::from(self.wants_ack) << 31 | psn]);
        let (remote, operand) = (
            [(address >> 32) as u32, address as u32, key],
            self.operand.into(),
        );
        match operation {
            _ if is_datagram => put(&[0, super::PEER_QP]),
            0x06 | 0x0a..=0x0c => put(&[&remote[..], &[self.length.bytes()]].concat()),
            0x13 | 0x14 => put(&[&remote[..], &[0, operand, 0, 0]].concat()),
            0x0d | 0x0f..=0x11 => put(&[u32::from(self.syndrome % 0x68) << 24]),
            0x12 => put(&[u32::from(self.syndrome % 0x68) << 24, 0, operand]),
            _ => {}
        }
        if matches!(operation, 0x03 | 0x05 | 0x09 | 0x0b | 0x16 | 0x17) {
            put(&[key]);
        }
        packet.resize(
            packet.len() + (payload + padding) as usize + 4,
            self.operand & 0x3f,
        );
        if let Some((place, bits)) = self.damage {
            let place = usize::from(place) % packet.len().min(40);
            packet[place] ^= bits;
        }
        packet
    }
}
