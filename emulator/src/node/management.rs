//! The connection manager's way in and out: datagrams between QP1s.

use std::sync::Arc;

use softverbs_device::{Address, Result};

use super::{Node, quietly};
use crate::engine::Management;
use crate::link::Slot;
use crate::world::PortId;

/// A management datagram.
#[derive(Clone, Debug)]
pub(crate) struct Mad {
    /// The local device's place among its host's.
    pub device: usize,
    /// The way to the other end.
    pub address: Address,
    /// The process at the other end.
    pub process: Slot,
    pub bytes: [u8; 256],
}

pub(super) type Handler = Box<dyn Fn(Option<Mad>) + Send + Sync>;

impl Node {
    /// Has `handler` called, with no lock held, for each datagram that arrives, and with `None`
    /// when a port has changed. Only the first handler counts, and it lives as long as the node.
    pub(crate) fn on_management(
        self: &Arc<Self>,
        handler: impl Fn(Option<Mad>) + Send + Sync + 'static,
    ) -> Result<()> {
        self.on_management.get_or_init(|| Box::new(handler));
        quietly(|| {
            self.call(self.subject("rdma_create_id", ""), |state| {
                Ok(state.connect(self)?)
            })
        })
    }

    /// Sends a datagram, which routes and rules may lose like any other packet.
    pub(crate) fn send_mad(self: &Arc<Self>, mad: &Mad) -> Result<()> {
        let Mad {
            device,
            address,
            process,
            bytes,
        } = *mad;
        let datagram = Management {
            port: self.first_port + device as PortId,
            address,
            process,
            bytes,
        };
        let subject = self.subject(
            "rdma_connect",
            &self.scenario.hosts[self.host()].devices[device].name,
        );
        quietly(|| {
            self.call(subject, |state| {
                state.connect(self)?;
                state.engine.nic.send_management(&mut state.link, &datagram)
            })
        })
    }

    pub(super) fn hand_over(&self, datagram: Management) {
        let Management {
            port,
            address,
            process,
            bytes,
        } = datagram;
        let device = usize::from(port.wrapping_sub(self.first_port));
        if let Some(handler) = self.on_management.get()
            && device < self.scenario.hosts[self.host()].devices.len()
        {
            handler(Some(Mad {
                device,
                address,
                process,
                bytes,
            }));
        }
    }
}
