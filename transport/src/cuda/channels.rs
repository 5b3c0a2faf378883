//! Which of the CUDA channels a route has.
//!
//! Connecting costs them nothing and touches no GPU. Each proves itself with the first tensor of a
//! GPU, and declines from then on if it cannot.

use std::sync::Arc;

use super::ipc::Ipc;
use super::staged::Staged;
use crate::builder::{Entries, Entry};
use crate::channel::{Carrier, RDMA};
use crate::handshake::Terms;
use crate::link::{IBV, SHM};
use crate::verbs::{Gdr, Writer};
use crate::{Error, PassedOver, Path};

pub(crate) const IPC: &str = "cuda-ipc";
pub(crate) const GDR: &str = "cuda-gdr";
pub(crate) const STAGED: &str = "cuda-staged";

pub(crate) fn built_in() -> Entries<()> {
    let entry = |(name, priority): (&str, _)| {
        (
            name.to_owned(),
            Entry {
                priority,
                maker: None,
            },
        )
    };
    [(IPC, 200), (GDR, 100), (STAGED, 0)].map(entry).into()
}

/// Passes a tensor to the next channel, since another route would not mend a GPU.
pub(crate) fn declined(error: Error) -> Error {
    match error {
        Error::Protocol(_) | Error::Declined(_) => error,
        other => Error::Declined(other.to_string()),
    }
}

/// The carriers that go with a path, in the same order at both ends. `writer` is that of `rdma`.
pub(crate) fn install(
    terms: &Terms,
    writer: Option<Arc<Writer>>,
    path: &mut Path,
) -> Vec<(String, Arc<dyn Carrier>)> {
    let keeps_to_medium = terms.transports.demanded && !terms.gpu_channels.demanded;
    let strays = |medium| keeps_to_medium && path.transport != medium;
    let make = |name: &str| -> Result<Arc<dyn Carrier>, String> {
        match (name, &writer) {
            (IPC, _) if !terms.peer.same_machine => Err("the peer is on another machine".into()),
            (IPC, _) if !strays(SHM) => Ok(Arc::new(Ipc::new(terms))),
            (GDR, Some(writer)) if !strays(IBV) => Ok(Arc::new(Gdr::new(writer.clone()))),
            (GDR, None) => Err(format!(
                "it needs the channel {RDMA}, and the pipe has {}",
                path.channel
            )),
            (IPC | GDR, _) => Err(format!("the transport {} is demanded", path.transport)),
            (STAGED, _) => Ok(Arc::new(Staged::default())),
            _ => Err("this version does not have it".into()),
        }
    };
    let (mut carriers, mut passed_over) = (Vec::new(), Vec::new());
    for candidate in &terms.gpu_channels.candidates {
        let name = &candidate.name;
        match candidate.objection.clone().map_or_else(|| make(name), Err) {
            Ok(carrier) => carriers.push((name.clone(), carrier)),
            Err(reason) => passed_over.push(PassedOver::new(name, reason)),
        }
    }
    path.gpu_channels = carriers.iter().map(|(name, _)| name.clone()).collect();
    path.gpu_passed_over = passed_over;
    carriers
}
