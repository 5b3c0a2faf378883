//! QP 1, which carries the connection manager's datagrams.

use softverbs_device::{Address, QpType};

use super::datagram::source_lid;
use super::path::{Outgoing, Path};
use super::{Nic, Verdict};
use crate::link::{Hop, Link, Slot};
use crate::wire::{Class, Header, Opcode, Packet, Position};
use crate::world::PortId;

pub(super) const MANAGEMENT_QP: u32 = 1;
const MANAGEMENT_QKEY: u32 = 0x8001_0000;

/// A management datagram, between two QP1s.
#[derive(Clone, Debug)]
pub(crate) struct Mad {
    /// The local end.
    pub port: PortId,
    /// The way to the other end.
    pub address: Address,
    /// The process at the other end.
    pub process: Slot,
    pub bytes: [u8; 256],
}

impl Nic {
    pub(crate) fn send_management(&mut self, link: &mut dyn Link, datagram: &Mad) -> Verdict {
        let mut path = Path::new(&self.world, datagram.port, &datagram.address)?;
        let header = Header {
            opcode: Opcode::new(QpType::Ud, Class::Send, Position::Only),
            pkey: 0xffff,
            dest_qp: MANAGEMENT_QP,
            qkey: MANAGEMENT_QKEY,
            source_qp: MANAGEMENT_QP,
            ..Header::default()
        };
        let (receiver, payload_length) = (datagram.process, datagram.bytes.len() as u32);
        let packet = Outgoing {
            qp_number: MANAGEMENT_QP,
            receiver,
            header,
            payload_length,
            lost: None,
        };
        _ = self.emit(link, &mut path, packet, |_, place| {
            place.copy_from_slice(&datagram.bytes);
            Ok(())
        });
        Ok(())
    }

    pub(super) fn receive_management(
        &mut self,
        hop: &Hop,
        packet: &Packet<'_>,
    ) -> Result<(), String> {
        let is_addressed =
            packet.header.opcode.service() == QpType::Ud && packet.header.qkey == MANAGEMENT_QKEY;
        let (true, Ok(bytes)) = (is_addressed, packet.payload.try_into()) else {
            return Err("it is not a management datagram".into());
        };
        let mut address = Address::by_lid(1, 0);
        if hop.global {
            let mut entries = self.world.gid_entries(hop.to).into_iter();
            let entry = entries.find(|it| (it.gid, it.kind) == (hop.network.destination, hop.kind));
            let entry = entry
                .ok_or_else(|| format!("the port does not have {}", hop.network.destination))?;
            address = Address::by_gid(1, entry.index, hop.network.source);
        }
        (address.dlid, address.sl) = (source_lid(&self.world, hop), hop.sl);
        self.management.push(Mad {
            port: hop.to,
            address,
            process: hop.sender,
            bytes,
        });
        Ok(())
    }
}
