//! Unreliable datagrams: address handles, the GRH, multicast groups and the management QP.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use softverbs_device::{Address, Ah, CompletionFlags, Gid, GidType, Pd, Qp, QpType, SendRequest};

use super::path::{Outgoing, Path};
use super::queue_pair::{QueuePair, find_qp};
use super::refusal::find;
use super::responder::received;
use super::{Context, Engine, Mad, Nic, Verdict};
use crate::fabric::Quota;
use crate::link::{Hop, Link, Slot};
use crate::scenario::Features;
use crate::wire::{Class, Header, MASK_24, Opcode, Packet, Position};
use crate::world::{ANY_PORT, PortId, World};

pub(super) const MANAGEMENT_QP: u32 = 1;
const MANAGEMENT_QKEY: u32 = 0x8001_0000;

/// Every datagram's receive buffer starts with room for a global route header.
const GRH: usize = 40;
const INFINIBAND_NEXT_HEADER: u8 = 0x1b;

/// With this bit set, a request's Q_Key stands for the sending QP's own.
const OWN_QKEY: u32 = 1 << 31;

pub(super) struct AddressHandle {
    owner: Context,
    pd: Pd,
    path: Path,
}

object!(AddressHandle, "address handle");

/// Where a posted datagram goes.
pub(super) struct Destination {
    path: Path,
    qp_number: u32,
    qkey: u32,
}

impl Destination {
    /// Fills in the header, and gives the path to send it on.
    pub(super) fn address(&mut self, header: &mut Header, source_qp: u32) -> &mut Path {
        (header.dest_qp, header.qkey, header.source_qp) = (self.qp_number, self.qkey, source_qp);
        &mut self.path
    }
}

/// The first 40 bytes of a datagram's buffer. An IPv4 header takes the last 20.
fn network_header(hop: &Hop, length: usize) -> [u8; GRH] {
    if hop.kind != GidType::RoceV2 {
        return hop.network.ipv6(length as u16, INFINIBAND_NEXT_HEADER);
    }
    let (mut header, size) = ([0; GRH], if hop.network.is_ipv4() { 20 } else { GRH });
    header[GRH - size..].copy_from_slice(&hop.network.encode(length)[..size]);
    header
}

/// On RoCE a completion's service level tells the kind of packet, as Mellanox NICs do and UCX
/// expects.
fn service_level(hop: &Hop) -> u8 {
    const OVER_UDP: u8 = 8;
    match hop.kind {
        GidType::RoceV1 => 0,
        GidType::RoceV2 => OVER_UDP | if hop.network.is_ipv4() { 2 } else { 1 },
        _ => hop.sl,
    }
}

fn source_lid(world: &World, hop: &Hop) -> u16 {
    let has_lid = world.has_port(hop.from) && world.is_infiniband(hop.from);
    if has_lid { world.spec(hop.from).lid } else { 0 }
}

impl QueuePair {
    pub(super) fn receive_datagram(
        &mut self,
        nic: &mut Nic,
        hop: &Hop,
        packet: &Packet<'_>,
    ) -> Result<(), String> {
        let (Packet { header, payload }, number) = (packet, self.number);
        if header.qkey != self.attr.qkey {
            return Err(format!(
                "its Q_Key is {:#x}, and QP {number:#x} has {:#x}",
                header.qkey, self.attr.qkey
            ));
        }
        let mut receive = self
            .take_receive(nic)
            .ok_or_else(|| format!("UD QP {number:#x} has no receive posted"))?;
        let front = if hop.global {
            network_header(hop, header.packet_length(payload.len()))
        } else {
            [0; GRH]
        };
        let placed = receive.place(nic, number, 0, &front);
        if let Err(failure) = placed.and_then(|()| receive.place(nic, number, GRH as u32, payload))
        {
            self.fail_receive(nic, receive, failure);
            return Ok(());
        }
        let mut completion = received(header, (GRH + payload.len()) as u32);
        completion.flags.set(CompletionFlags::GRH, hop.global);
        (completion.src_qp, completion.pkey_index) = (header.source_qp, self.attr.pkey_index);
        (completion.slid, completion.sl) = (source_lid(&nic.world, hop), service_level(hop));
        self.complete_receive(nic, receive, completion, header.solicited);
        Ok(())
    }
}

impl Nic {
    pub(crate) fn create_ah(&mut self, owner: Context, pd: Pd, address: &Address) -> Verdict<Ah> {
        let path = Path::new(&self.world, owner.port, address)?;
        self.enter_domain(owner, pd, Quota::Ah)?;
        let handle = self.new_handle();
        self.address_handles
            .insert(handle, AddressHandle { owner, pd, path });
        Ok(Ah(handle))
    }

    pub(crate) fn destroy_ah(&mut self, context: Context, ah: Ah) -> Verdict {
        let pd = find(&mut self.address_handles, ah.0, context)?.pd;
        self.address_handles.remove(&ah.0);
        self.leave_domain(context, pd, Quota::Ah);
        Ok(())
    }

    pub(super) fn destination(
        &mut self,
        qp: &QueuePair,
        request: &SendRequest<'_>,
    ) -> Verdict<Box<Destination>> {
        let Some(to) = request.destination else {
            refuse!(EINVAL, "a datagram needs an address handle")
        };
        let handle = find(&mut self.address_handles, to.ah.0, qp.owner)?;
        handle.path.refresh(&self.world);
        let qkey = if to.qkey & OWN_QKEY == 0 {
            to.qkey
        } else {
            qp.attr.qkey
        };
        Ok(Box::new(Destination {
            path: handle.path.clone(),
            qp_number: to.qp_number & MASK_24,
            qkey,
        }))
    }

    /// Each process that is in any group gets a copy, and looks for members among its own QPs.
    pub(super) fn multicast_receivers(&self) -> SmallVec<[Slot; 4]> {
        if self.world.real_network {
            return smallvec::smallvec![self.member.slot];
        }
        let listening = self
            .member
            .everyone()
            .filter(|(_, it)| it.multicast_members.load(Relaxed) > 0);
        listening.map(|(slot, _)| slot).collect()
    }

    /// Detaches a QP from the groups that are `chosen`, and says from how many.
    pub(super) fn leave_groups(&mut self, number: u32, chosen: impl Fn(Gid) -> bool) -> usize {
        let before = self.attachments();
        self.groups.retain(|&(group, _), members| {
            members.retain(|&member| member != number || !chosen(group));
            !members.is_empty()
        });
        before - self.publish_attachments()
    }

    fn attachments(&self) -> usize {
        self.groups.values().map(Vec::len).sum()
    }

    fn publish_attachments(&self) -> usize {
        let count = self.attachments();
        self.member
            .process()
            .multicast_members
            .store(count as u32, Relaxed);
        count
    }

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

impl Engine {
    pub(crate) fn attach_mcast(&mut self, context: Context, qp: Qp, group: Gid) -> Verdict {
        let (nic, qp) = (&mut self.nic, find_qp(&mut self.qps, context, qp)?);
        nic.require(context, Features::MULTICAST, "multicast")?;
        if qp.kind != QpType::Ud {
            refuse!(
                EINVAL,
                "only UD QPs can join a group, and QP {:#x} is {}",
                qp.number,
                qp.kind
            );
        }
        if !group.is_multicast() {
            refuse!(EINVAL, "{group} is not a multicast address");
        }
        let members = nic
            .groups
            .get(&(group, context.port))
            .map_or(&[][..], Vec::as_slice);
        if members.contains(&qp.number) {
            return Ok(());
        }
        let on_port = || {
            nic.groups
                .iter()
                .filter(|((_, port), _)| *port == context.port)
        };
        let attr = &nic.limits(context).attr;
        let needs = [
            (
                on_port().count() + usize::from(members.is_empty()),
                "max_mcast_grp",
                attr.max_mcast_grp,
            ),
            (
                members.len() + 1,
                "max_mcast_qp_attach",
                attr.max_mcast_qp_attach,
            ),
            (
                on_port().map(|(_, it)| it.len()).sum::<usize>() + 1,
                "max_total_mcast_qp_attach",
                attr.max_total_mcast_qp_attach,
            ),
        ];
        if let Some((_, name, limit)) = needs
            .iter()
            .find(|(needed, _, limit)| *needed > *limit as usize)
        {
            refuse!(ENOMEM, "the device's {name} of {limit} is used up");
        }
        nic.groups
            .entry((group, context.port))
            .or_default()
            .push(qp.number);
        nic.publish_attachments();
        Ok(())
    }

    pub(crate) fn detach_mcast(&mut self, context: Context, qp: Qp, group: Gid) -> Verdict {
        let number = find_qp(&mut self.qps, context, qp)?.number;
        if self.nic.leave_groups(number, |other| other == group) == 0 {
            refuse!(EINVAL, "QP {number:#x} is not attached to {group}");
        }
        Ok(())
    }

    /// No router forwards multicast, so it reaches the members on the sender's link.
    pub(super) fn receive_multicast(&mut self, hop: &Hop, packet: &Packet<'_>) {
        let (world, group) = (&self.nic.world, hop.network.destination);
        let is_reached = |port: PortId| {
            !world.has_port(hop.from)
                || world.is_infiniband(hop.from) == world.is_infiniband(port)
                    && world.on_one_link(hop.from, port)
                    && world.obstacle(hop.from, port).is_none()
        };
        let groups = self.nic.groups.range((group, 0)..(group, ANY_PORT));
        let reached = groups.filter(|&(&(_, port), _)| is_reached(port));
        let members =
            reached.flat_map(|(&(_, port), members)| members.iter().map(move |&it| (port, it)));
        for (to, number) in members.collect::<Vec<_>>() {
            if let Err(cause) = self.deliver(number, &Hop { to, ..*hop }, packet) {
                self.nic.discard(number, &cause);
            }
        }
    }
}
