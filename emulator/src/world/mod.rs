//! A scenario's ports as they are at this moment.

mod change;
mod route;

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use softverbs_device::{
    DeviceAttr, DeviceFlags, EventKind, Gid, GidEntry, LinkLayer, Mtu, PortAttr, PortState,
};

pub(crate) use change::{Change, ChangeKind};
pub(crate) use route::{FIRST_MULTICAST_LID, Source};

use crate::Scenario;
use crate::fabric::Board;
use crate::scenario::{DeviceSpec, Features, GidSpec, HostSpec};
use crate::time::{NEVER, Time};

/// A device and its one port, counted over all hosts.
pub(crate) type PortId = u16;

/// Stands for a multicast group's members, or for a port on a real network.
pub(crate) const ANY_PORT: PortId = PortId::MAX;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Port {
    pub host: usize,
    /// Its place among its host's devices.
    pub device: usize,
    pub present: bool,
    pub state: PortState,
    pub gids: Vec<GidSpec>,
    /// The hosts that its packets do not reach; `None` for all others.
    cut_off_from: Vec<Option<usize>>,
}

#[derive(Clone, Debug)]
pub(crate) struct World {
    pub scenario: Arc<Scenario>,
    /// Whether packets leave on a real interface, so that unknown addresses may be peers.
    pub real_network: bool,
    ports: Vec<Port>,
    changes: Vec<Change>,
    /// The board's, when `changes` was read from it.
    changes_version: u64,
    /// `NEVER` before the first, so that a new process hears of no past outage.
    last_look: Time,
    /// Moves on whenever a route might have changed.
    epoch: u64,
    next_change: Time,
}

impl World {
    pub(crate) fn new(scenario: Arc<Scenario>, real_network: bool) -> Self {
        let ports = initial_ports(&scenario);
        Self {
            scenario,
            real_network,
            ports,
            changes: Vec::new(),
            changes_version: 0,
            last_look: NEVER,
            epoch: 1,
            next_change: NEVER,
        }
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn next_change(&self) -> Time {
        self.next_change
    }

    pub(crate) fn port(&self, id: PortId) -> &Port {
        &self.ports[usize::from(id)]
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = (PortId, &Port)> + Clone {
        (0..).zip(&self.ports)
    }

    pub(crate) fn ports_of(&self, host: usize) -> impl Iterator<Item = PortId> {
        self.ports()
            .filter(move |(_, port)| port.host == host)
            .map(|(id, _)| id)
    }

    pub(crate) fn has_port(&self, id: PortId) -> bool {
        usize::from(id) < self.ports.len()
    }

    pub(crate) fn host(&self, id: PortId) -> &HostSpec {
        &self.scenario.hosts[self.port(id).host]
    }

    pub(crate) fn spec(&self, id: PortId) -> &DeviceSpec {
        &self.host(id).devices[self.port(id).device]
    }

    /// A port as a sentence names it.
    pub(crate) fn name(&self, id: PortId) -> String {
        format!("{} of host {}", self.spec(id).name, self.host(id).name)
    }

    /// Catches up with the board's changes, and gives the events that they raise by `now`.
    #[inline]
    pub(crate) fn follow(&mut self, board: &Board, now: Time) -> Vec<(PortId, EventKind)> {
        let last_look = std::mem::replace(&mut self.last_look, now);
        let version = board.changes_version.load(Acquire);
        if version != self.changes_version {
            (self.changes_version, self.changes) = (version, board.changes());
            // From the last look on, since another process's outage may be over already.
            self.next_change = self.next_change.min(last_look).min(now);
        }
        if self.next_change > now {
            return Vec::new();
        }
        self.advance(now)
    }

    /// Goes through every change up to `now`, so that a short outage is not missed.
    #[cold]
    fn advance(&mut self, now: Time) -> Vec<(PortId, EventKind)> {
        let mut events = Vec::new();
        while self.next_change <= now {
            let moment = self.next_change;
            let mut ports = initial_ports(&self.scenario);
            for change in &self.changes {
                if let Some(port) = ports.get_mut(usize::from(change.port)) {
                    change.apply(port, moment);
                }
            }
            for ((id, old), new) in self.ports().zip(&ports) {
                events.extend(events_between(old, new).map(|kind| (id, kind)));
            }
            self.ports = ports;
            self.epoch += 1;
            let edges = self
                .changes
                .iter()
                .flat_map(|change| [change.start, change.end]);
            self.next_change = edges.filter(|&edge| edge > moment).min().unwrap_or(NEVER);
        }
        events
    }

    pub(crate) fn device_attr(&self, id: PortId) -> DeviceAttr {
        let spec = self.spec(id);
        let mut attr = spec.limits.attr.clone();
        attr.fw_ver = env!("CARGO_PKG_VERSION").to_owned();
        attr.node_guid = spec.guid;
        // A locally administered OUI, so no vendor's; the GUIDs derive from it.
        attr.vendor_id = 0x02_5356;
        attr.phys_port_cnt = 1;
        attr.atomics = !spec.missing.contains(Features::ATOMICS);
        attr.flags = DeviceFlags::CURRENT_QP_STATE
            | DeviceFlags::PORT_ACTIVE_EVENT
            | DeviceFlags::SYS_IMAGE_GUID
            | DeviceFlags::RC_RNR_NAK;
        if spec.missing.contains(Features::SRQ) {
            (attr.max_srq, attr.max_srq_wr, attr.max_srq_sge) = (0, 0, 0);
        } else {
            attr.flags |= DeviceFlags::SRQ_RESIZE;
        }
        if spec.missing.contains(Features::WINDOWS) {
            attr.max_mw = 0;
        } else {
            attr.flags |= DeviceFlags::MEM_WINDOW
                | DeviceFlags::MEM_WINDOW_TYPE_2B
                | DeviceFlags::MEM_MGT_EXTENSIONS;
        }
        if spec.missing.contains(Features::MULTICAST) {
            (attr.max_mcast_grp, attr.max_mcast_qp_attach) = (0, 0);
            attr.max_total_mcast_qp_attach = 0;
        }
        if spec.missing.contains(Features::DEVICE_MEMORY) {
            attr.max_dm_size = 0;
        }
        attr
    }

    pub(crate) fn port_attr(&self, id: PortId) -> PortAttr {
        let spec = self.spec(id);
        let mut attr = PortAttr::default();
        attr.state = self.port(id).state;
        attr.link_layer = spec.link_layer;
        attr.max_mtu = Mtu::B4096;
        attr.active_mtu = spec.mtu;
        attr.max_msg_sz = spec.limits.max_msg_sz;
        // Room for the addresses to move, and no more, since programs read every entry.
        let highest = spec.gids.last().map_or(0, |entry| u32::from(entry.index));
        attr.gid_tbl_len = (2 * (highest + 1)).next_power_of_two().clamp(16, 256);
        attr.pkey_tbl_len = spec.pkeys.len() as u16;
        attr.lid = spec.lid;
        attr.sm_lid = u16::from(spec.link_layer == LinkLayer::InfiniBand);
        attr
    }

    pub(crate) fn gid_entries(&self, id: PortId) -> Vec<GidEntry> {
        let entry = |spec: &GidSpec| {
            let mut entry = GidEntry::new(spec.index, Gid::from(spec.subnet.address), spec.kind);
            entry.interface.clone_from(&spec.interface);
            entry
        };
        self.port(id).gids.iter().map(entry).collect()
    }
}

fn initial_ports(scenario: &Scenario) -> Vec<Port> {
    let hosts = scenario.hosts.iter().enumerate();
    let ports = hosts.flat_map(|(host, spec)| {
        spec.devices
            .iter()
            .enumerate()
            .map(move |(device, spec)| Port {
                host,
                device,
                present: true,
                state: spec.state,
                gids: spec.gids.clone(),
                cut_off_from: Vec::new(),
            })
    });
    ports.collect()
}

fn events_between(old: &Port, new: &Port) -> impl Iterator<Item = EventKind> {
    let (was_up, is_up) = (
        old.state == PortState::Active,
        new.state == PortState::Active,
    );
    let events = [
        (old.present && !new.present, EventKind::DeviceFatal),
        (was_up && !is_up, EventKind::PortError),
        (!was_up && is_up, EventKind::PortActive),
        (old.gids != new.gids, EventKind::GidChange),
    ];
    events
        .into_iter()
        .filter_map(|(happened, kind)| happened.then_some(kind))
}
