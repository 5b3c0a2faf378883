//! What a host has to offer for RDMA at this moment, and why the rest is of no use.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use softverbs_device::{self as device, GidEntry, GidType, Interface, LinkLayer, PortState};

use super::admit::Refusal;
use super::endpoint::{Endpoint, RECV_DEPTH};
use super::nic::{Nic, Nics};
use crate::text::printable;
use crate::{Error, Result, interfaces};

/// Bounds on what is offered, which keep a survey within one note.
const MAX_PORTS: usize = 32;
const MAX_GIDS: usize = 16;
const MAX_PKEYS: usize = 32;
const MAX_PROBLEMS: usize = 16;

/// A host's usable ports. It is sent to the peer as it stands.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Survey {
    pub host: String,
    pub ports: Vec<Port>,
    /// Why there are no more, each with its remedy.
    pub problems: Vec<String>,
    /// Whether the machine has no RDMA stack, which waiting will not change.
    pub hopeless: bool,
    /// The entry of the GID table that the user forces.
    pub gid_index: Option<u8>,
    /// The number of lanes that the user asks for.
    pub lanes: Option<usize>,
}

/// An active port on which an endpoint has been built.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    pub infiniband: bool,
    pub lid: u16,
    pub mtu: u32,
    /// The largest message that it can register and carry.
    pub max_message: u64,
    pub read_depth: u8,
    pub gids: Vec<PortGid>,
    /// The filled entries: index and value.
    pub pkeys: Vec<(u16, u16)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PortGid {
    pub index: u8,
    pub ip: IpAddr,
    /// A raw [`GidType`].
    pub kind: u32,
    /// The length of its subnet's prefix, if one of the host's interfaces has the address.
    pub prefix: Option<u8>,
    /// Whether it belongs to an overlay or a container bridge.
    pub overlay: bool,
}

impl Survey {
    /// Looks at every device that the settings allow. Also gives the device of each port.
    pub(crate) fn take(nics: &Arc<Nics>) -> (Self, Vec<Arc<Nic>>) {
        let mut survey = Self {
            host: nics.host.identity().hostname,
            gid_index: nics.gid_index,
            ..Self::default()
        };
        let devices = nics.host.devices().unwrap_or_else(|error| {
            survey.hopeless = matches!(
                error,
                device::Error::NoLibrary(_) | device::Error::NoKernelSupport(_)
            );
            survey.problems.push(error.to_string());
            Vec::new()
        });
        let mut owners = Vec::new();
        for info in &devices {
            match nics.admit(&info.name) {
                Ok(nic) => survey.add_ports(nics, &nic, &mut owners),
                Err(refusal) => survey.problems.push(refusal.to_string()),
            }
        }
        survey.ports.truncate(MAX_PORTS);
        survey.problems.truncate(MAX_PROBLEMS);
        (survey, owners)
    }

    fn add_ports(&mut self, nics: &Nics, nic: &Arc<Nic>, owners: &mut Vec<Arc<Nic>>) {
        for number in 1..=nic.attr.phys_port_cnt {
            match nics.admit_port(nic, number) {
                Ok(port) => {
                    self.ports.push(port);
                    owners.push(nic.clone());
                }
                Err(refusal) => {
                    // It may have been removed and brought back under the same name.
                    if matches!(refusal, Refusal::Call(_)) {
                        nics.forget(nic);
                    }
                    self.problems.push(refusal.to_string());
                }
            }
        }
    }

    /// Why this host cannot use RDMA, if it cannot.
    pub(crate) fn obstacle(&self) -> Option<String> {
        let reasons = self.problems.join("; ");
        let obstacle = format!("host {} has no usable RDMA port: {reasons}", self.host);
        self.ports.is_empty().then(|| printable(&obstacle))
    }

    /// Holds a peer's survey to the bounds of our own.
    pub(crate) fn checked(mut self) -> Result<Self> {
        let fits = |port: &Port| port.gids.len() <= MAX_GIDS && port.pkeys.len() <= MAX_PKEYS;
        if self.ports.len() > MAX_PORTS || !self.ports.iter().all(fits) {
            return Err(Error::protocol("too many ports, GIDs or pkeys"));
        }
        self.host = printable(&self.host);
        for port in &mut self.ports {
            port.device = printable(&port.device);
        }
        Ok(self)
    }
}

impl Port {
    pub(super) fn inspect(nics: &Nics, nic: &Arc<Nic>, number: u8) -> Result<Self> {
        let attr = nic.device.query_port(number)?;
        let unusable = |why: &str| Error::Unavailable(format!("{}:{number} {why}", nic.name()));
        match attr.state {
            PortState::Active => {}
            PortState::Down => return Err(unusable("is DOWN; check its cable and switch")),
            state => {
                return Err(unusable(&format!(
                    "is {state}; is a subnet manager running?"
                )));
            }
        }
        let infiniband = attr.link_layer == LinkLayer::InfiniBand;
        let interfaces = nics.host.interfaces();
        let entries = nic.device.query_gids(number)?;
        let mut gids: Vec<_> = (entries.iter())
            .map(|entry| PortGid::new(entry, &interfaces))
            .collect();
        if gids.is_empty() && !infiniband {
            return Err(unusable("has no GID; give its interface an IP address"));
        }
        if gids.is_empty() {
            let none = GidEntry::new(0, device::Gid::default(), GidType::InfiniBand);
            gids.push(PortGid::new(&none, &[]));
        }
        gids.sort_by_key(|gid| (Some(gid.index) != nics.gid_index, gid.overlay, gid.class()));
        gids.truncate(MAX_GIDS);

        let table = (0..).zip(nic.device.query_pkeys(number)?);
        let filled = table.filter(|(_, pkey)| pkey & !super::select::FULL_MEMBER != 0);
        let pkeys: Vec<_> = filled.take(MAX_PKEYS).collect();
        let Some(&(pkey_index, _)) = pkeys.first() else {
            return Err(unusable("is in no partition; check the subnet manager"));
        };
        if !nic.proved.lock().contains(&number) {
            drop(Endpoint::new(nic, number, pkey_index, RECV_DEPTH)?);
            nic.proved.lock().push(number);
        }
        Ok(Self {
            device: nic.name().to_owned(),
            number,
            infiniband,
            lid: attr.lid,
            mtu: attr.active_mtu.bytes(),
            max_message: nic.attr.max_mr_size.min(attr.max_msg_sz.into()),
            read_depth: (nic.attr.max_qp_rd_atom.min(nic.attr.max_qp_init_rd_atom)).min(16) as u8,
            gids,
            pkeys,
        })
    }
}

impl PortGid {
    fn new(entry: &GidEntry, interfaces: &[Interface]) -> Self {
        let ip = entry.gid.ip();
        let mut subnets = interfaces.iter().flat_map(|each| &each.addresses);
        Self {
            index: entry.index,
            ip,
            kind: entry.kind.raw(),
            prefix: subnets.find(|net| net.address == ip).map(|net| net.prefix),
            overlay: entry
                .interface
                .as_deref()
                .is_some_and(interfaces::is_virtual),
        }
    }

    pub(crate) fn protocol(&self) -> &'static str {
        match GidType::from_raw(self.kind) {
            Some(GidType::InfiniBand) => "InfiniBand",
            Some(GidType::RoceV1) => "RoCE v1",
            Some(GidType::RoceV2) => "RoCE v2",
            _ => "unknown",
        }
    }

    /// How likely it is to reach another host: less is better.
    pub(crate) fn class(&self) -> u8 {
        let link_local = device::Gid::from(self.ip).is_link_local();
        let version = u8::from(self.kind == GidType::RoceV1.raw());
        4 * version + 2 * u8::from(link_local) + u8::from(self.ip.is_ipv6())
    }
}
