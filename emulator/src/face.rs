//! What the drop-in libraries need beyond the traits. Not public API.

use softverbs_device::{DeviceAttr, GidEntry, PortAttr, Qp, Result, SendRequest, gpu};

pub use crate::fabric::runtime_dir;
pub use crate::gpu::{DRIVER_VERSION, EmulatedGpu, Turn};
pub use crate::node::quietly;
use crate::{EmulatedHost, FindingKind};

/// A device as sysfs shows it.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "as the verbs of the same names give them")]
pub struct Nic {
    pub name: String,
    pub guid: u64,
    pub device_node: bool,
    pub attr: DeviceAttr,
    pub port: PortAttr,
    pub gids: Vec<GidEntry>,
    pub pkeys: Vec<u16>,
}

/// The devices that the host has at this moment.
pub fn nics(host: &EmulatedHost) -> Vec<Nic> {
    let Some(entered) = host.node.enter() else {
        return Vec::new();
    };
    let world = &entered.engine.nic.world;
    let describe = |port| {
        let spec = world.spec(port);
        Nic {
            name: spec.name.clone(),
            guid: spec.guid,
            device_node: spec.device_node,
            attr: world.device_attr(port),
            port: world.port_attr(port),
            gids: world.gid_entries(port),
            pkeys: spec.pkeys.clone(),
        }
    };
    host.node.listed_ports(world).map(describe).collect()
}

/// Counts a C call that has no method of its own, and lets `fail` rules strike it. `device` is
/// empty for a call that concerns none.
pub fn admit(host: &EmulatedHost, call: &'static str, device: &str) -> Result<()> {
    host.node.call(host.node.subject(call, device), |_| Ok(()))
}

/// Refuses a batch that `post_send` would take only in part; `ibv_wr_complete` posts all or none.
pub fn check_batch(
    host: &EmulatedHost,
    device: &str,
    qp: Qp,
    requests: &[SendRequest<'_>],
) -> Result<()> {
    let node = &host.node;
    let verdict = node.enter().map(|it| it.engine.check_batch(qp, requests));
    let refuse = |refusal| node.refuse(node.subject("ibv_wr_complete", device), refusal);
    verdict.unwrap_or(Ok(())).map_err(refuse)
}

/// Opens a GPU that the host has listed, with the calls that only libcuda has.
pub fn open_gpu(host: &EmulatedHost, listed: gpu::Info) -> gpu::Result<EmulatedGpu> {
    EmulatedGpu::retain(&host.node, listed)
}

/// Records what only the C face can see.
pub fn note(host: &EmulatedHost, kind: FindingKind, message: impl AsRef<str>) {
    host.node.recorder.note(kind, message.as_ref());
}

/// The clock of completions' timestamps, in nanoseconds.
pub fn clock(host: &EmulatedHost) -> u64 {
    host.node.site.now()
}

/// In strict mode, lists the objects that the process leaves behind.
pub fn note_exit(host: &EmulatedHost) {
    if let Some(objects) = host.node.leftovers() {
        note(
            host,
            FindingKind::ObjectsLeaked,
            format!("alive at exit: {objects}"),
        );
    }
}
