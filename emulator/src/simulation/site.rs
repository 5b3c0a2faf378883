//! A node's surroundings in a simulation.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use softverbs_device::{Backing, BoxFuture, Connection, Listener};

use super::medium::Medium;
use super::streams;
use crate::fabric::Roster;
use crate::link::{Deliver, Fill, Frame, Link, Room, Slot, deliver_checked};
use crate::node::{Node, Site};
use crate::time::Time;

pub(super) struct Simulated {
    pub medium: Arc<Medium>,
    pub slot: Slot,
}

impl Simulated {
    fn check_alive(&self) -> io::Result<()> {
        self.medium
            .is_alive(self.slot)
            .then_some(())
            .ok_or_else(streams::crashed)
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        self.medium.dismiss(self.slot);
    }
}

impl Site for Simulated {
    fn backing(&self) -> Backing {
        Backing::Simulated
    }

    fn now(&self) -> Time {
        self.medium.now()
    }

    fn connect(&self, _node: &Arc<Node>) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(Wire {
            medium: self.medium.clone(),
            slot: self.slot,
        }))
    }

    fn schedule(&self, deadline: Time, _is_waiting: bool) {
        self.medium.schedule(self.slot, deadline);
    }

    fn listen<'a>(
        &'a self,
        node: &'a Arc<Node>,
        address: SocketAddr,
    ) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            self.check_alive()?;
            self.medium.streams.listen(node, address)
        })
    }

    fn dial<'a>(
        &'a self,
        node: &'a Arc<Node>,
        address: SocketAddr,
    ) -> BoxFuture<'a, io::Result<Connection>> {
        Box::pin(async move {
            self.check_alive()?;
            self.medium.streams.dial(node, address)
        })
    }
}

struct Wire {
    medium: Arc<Medium>,
    slot: Slot,
}

impl Link for Wire {
    fn room(&mut self, receiver: Slot, _now: Time) -> Room {
        if self.medium.has_room(receiver) {
            Room::Free
        } else {
            Room::Full
        }
    }

    fn send(&mut self, frame: &Frame<'_>, now: Time, fill: Fill<'_>) -> bool {
        let mut bytes = vec![0; frame.length()];
        let written = frame.write(&mut bytes, fill);
        if written && frame.lost.is_none() {
            self.medium.send(frame.hop, bytes, now);
        }
        written
    }

    fn flush(&mut self) {}

    fn receive(&mut self, now: Time, deliver: Deliver<'_>) -> bool {
        while let Some(packet) = self.medium.take_arrived(self.slot, now) {
            deliver_checked(&packet.hop, &packet.bytes, deliver);
        }
        false
    }

    fn nudge(&mut self, process: Slot) {
        self.medium.schedule(process, 0);
    }
}

/// Who is alive in a simulation. It has one thread, so nothing needs excluding.
pub(super) struct Attendance(pub Arc<Medium>);

impl std::fmt::Debug for Attendance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Attendance")
    }
}

impl Roster for Attendance {
    fn try_claim(&self, slot: Slot) -> bool {
        self.0.try_claim(slot)
    }

    fn is_alive(&self, slot: Slot) -> bool {
        self.0.is_alive(slot)
    }

    fn exclusively(&self, work: &mut dyn FnMut()) {
        work();
    }
}
