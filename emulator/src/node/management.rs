//! The connection manager's way in and out: datagrams between QP1s.

use std::sync::Arc;

use softverbs_device::Result;

use super::{Node, quietly};
use crate::engine::Mad;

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
        quietly(|| {
            self.call(self.subject("rdma_connect", ""), |state| {
                state.connect(self)?;
                state.engine.nic.send_management(&mut state.link, mad)
            })
        })
    }

    pub(super) fn hand_over(&self, mad: Mad) {
        let device = usize::from(mad.port.wrapping_sub(self.first_port));
        if let Some(handler) = self.on_management.get()
            && device < self.scenario.hosts[self.host()].devices.len()
        {
            handler(Some(mad));
        }
    }
}
