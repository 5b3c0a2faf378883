//! A manager with no thread, for a simulation: its caller is its driver.

use std::sync::mpsc;
use std::time::Duration;

use softverbs_device::{Address, Gid};

use super::Manager;
use super::message::{MAD_BYTES, Message};
use super::network::Network;
use crate::EmulatedHost;
use crate::engine::Mad;

pub struct Stepped {
    pub manager: Manager,
    inbox: mpsc::Receiver<Mad>,
}

impl Stepped {
    pub fn new(host: &EmulatedHost) -> Self {
        let (node, (sender, inbox)) = (host.node.clone(), mpsc::channel());
        node.on_management(move |mad| _ = mad.map(|mad| sender.send(mad).ok()))
            .expect("a simulated link cannot fail");
        let world = node.enter().map(|state| state.engine.nic.world.clone());
        let network = Network::new(node, world.expect("the host is this process's"), None);
        Self {
            manager: Manager::new(network),
            inbox,
        }
    }

    /// Does all that is due, and gives the datagrams that had arrived.
    pub fn step(&mut self) -> Vec<[u8; MAD_BYTES]> {
        self.manager.catch_up();
        let arrived: Vec<Mad> = self.inbox.try_iter().collect();
        arrived.iter().for_each(|mad| self.manager.handle_mad(mad));
        self.manager.handle_timeout();
        arrived.iter().map(|mad| mad.bytes).collect()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.manager.poll_timeout()
    }

    /// Has a datagram arrive at a GID index of the first device, as from `process` at `source`.
    ///
    /// # Panics
    ///
    /// If it can be read, but does not read the same once it is written again.
    pub fn forge(&mut self, gid_index: u8, source: Gid, process: u16, bytes: [u8; MAD_BYTES]) {
        if let Ok(message) = Message::decode(bytes) {
            assert_eq!(Message::decode(message.encode()), Ok(message));
        }
        let address = Address::by_gid(1, gid_index, source);
        let here = self.manager.network.view();
        let Some(port) = here.world.ports_of(here.host).next() else {
            return;
        };
        self.manager.handle_mad(&Mad {
            port,
            address,
            process,
            bytes,
        });
    }

    /// How many entries the manager's tables have in all.
    pub fn holdings(&self) -> usize {
        let Manager {
            endpoints,
            queues,
            claims,
            conversations,
            openers,
            timers,
            ..
        } = &self.manager;
        endpoints.len()
            + queues.len()
            + claims.len()
            + conversations.len()
            + openers.len()
            + timers.len()
    }
}
