//! Multicast groups: who is in them, and whom a packet reaches.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use softverbs_device::{Gid, Qp, QpType};

use super::queue_pair::find_qp;
use super::{Context, Engine, Nic, Verdict};
use crate::link::{Hop, Slot};
use crate::scenario::Features;
use crate::wire::Packet;
use crate::world::{ANY_PORT, PortId};

impl Nic {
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
