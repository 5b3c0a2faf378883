//! One process's membership of a fabric.

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::board::{Board, Process, QP_BITS, Quota, SLOTS};
use crate::link::Slot;
use crate::memory::Mapped;
use crate::world::{Change, PortId};

/// Numbers below this are those of the management QPs, or look like them.
const FIRST_QP: u32 = 0x11;

/// How a process marks itself alive, and learns who else is.
pub(crate) trait Roster: Debug + Send + Sync {
    /// Takes a slot that no living process has.
    fn try_claim(&self, slot: Slot) -> bool;

    fn is_alive(&self, slot: Slot) -> bool;

    /// Runs `work` while no other process or thread does.
    fn exclusively(&self, work: &mut dyn FnMut());

    /// Where the fabric's files are, if it has any.
    fn folder(&self) -> Option<&Path> {
        None
    }
}

#[derive(Debug)]
pub(crate) struct Member {
    pub board: Arc<Mapped<Board>>,
    pub slot: Slot,
    roster: Box<dyn Roster>,
    /// How many ports the scenario has.
    ports: usize,
}

impl Member {
    /// `None` if every slot is taken.
    pub(crate) fn join(
        board: Arc<Mapped<Board>>,
        roster: Box<dyn Roster>,
        host: usize,
        ports: usize,
    ) -> Option<Self> {
        let mut claimed = None;
        roster.exclusively(&mut || {
            let first = board.next_slot.load(Relaxed) as usize;
            let mut slots = (first..first + SLOTS).map(|slot| (slot % SLOTS) as Slot);
            claimed = slots.find(|&slot| roster.try_claim(slot));
            if let Some(slot) = claimed {
                board.next_slot.store(u32::from(slot) + 1, Relaxed);
                board.vacate(slot, ports);
                board.processes[usize::from(slot)]
                    .host
                    .store(host as u16 + 1, Release);
            }
        });
        Some(Self {
            board,
            slot: claimed?,
            roster,
            ports,
        })
    }

    pub(crate) fn process(&self) -> &Process {
        &self.board.processes[usize::from(self.slot)]
    }

    /// The board's folder, which all members share whatever their own `TMPDIR`. `None` in a
    /// simulation.
    pub(crate) fn folder(&self) -> Option<&Path> {
        self.roster.folder()
    }

    pub(crate) fn is_alive(&self, slot: Slot) -> bool {
        let is_taken = self.board.process(slot).is_some_and(|it| !it.is_vacant());
        is_taken && (slot == self.slot || self.roster.is_alive(slot))
    }

    pub(crate) fn exclusively(&self, mut work: impl FnMut()) {
        self.roster.exclusively(&mut work);
    }

    /// The slots in use, with any whose process has died unnoticed.
    pub(crate) fn everyone(&self) -> impl Iterator<Item = (Slot, &Process)> {
        (0..)
            .zip(&self.board.processes)
            .filter(|(_, process)| !process.is_vacant())
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = Slot> {
        self.everyone()
            .map(|(slot, _)| slot)
            .filter(|&slot| slot != self.slot)
    }

    /// Gives back what dead processes held.
    pub(crate) fn bury_the_dead(&self) {
        self.exclusively(|| {
            for slot in self.others().filter(|&slot| !self.roster.is_alive(slot)) {
                self.board.vacate(slot, self.ports);
            }
        });
    }

    pub(crate) fn leave(&self) {
        self.exclusively(|| self.board.vacate(self.slot, self.ports));
    }

    /// False if the board had no room for them all.
    pub(crate) fn publish(&self, changes: impl Iterator<Item = (Change, Option<Slot>)>) -> bool {
        let (mut changes, mut fitted) = (changes, true);
        self.exclusively(|| {
            fitted = changes.all(|(change, owner)| self.board.add_change(change, owner));
        });
        fitted
    }

    /// Takes `amount` of a device's `limit`, if so much is left.
    pub(crate) fn take(&self, port: PortId, quota: Quota, amount: u32, limit: u32) -> bool {
        let (port, quota) = (usize::from(port), quota as usize);
        let try_take = || {
            let grown = |used: u32| used.checked_add(amount).filter(|&grown| grown <= limit);
            self.board.usage[port][quota]
                .fetch_update(Relaxed, Relaxed, grown)
                .is_ok()
        };
        let taken = try_take() || {
            self.bury_the_dead();
            try_take()
        };
        if taken {
            self.board.usage_by_process[usize::from(self.slot)][port][quota]
                .fetch_add(amount, Relaxed);
        }
        taken
    }

    pub(crate) fn give_back(&self, port: PortId, quota: Quota, amount: u32) {
        let (port, quota) = (usize::from(port), quota as usize);
        let own = &self.board.usage_by_process[usize::from(self.slot)][port][quota];
        // A crashed host of a simulation has given everything back already.
        if own
            .fetch_update(Relaxed, Relaxed, |used| used.checked_sub(amount))
            .is_ok()
        {
            self.board.usage[port][quota].fetch_sub(amount, Relaxed);
        }
    }

    /// The next of this slot's QP numbers that is free.
    pub(crate) fn next_qp_number(&self, is_taken: impl Fn(u32) -> bool) -> Option<u32> {
        let count = (1 << QP_BITS) - FIRST_QP;
        let next = || FIRST_QP + self.process().next_qp.fetch_add(1, Relaxed) % count;
        (0..count)
            .map(|_| u32::from(self.slot) << QP_BITS | next())
            .find(|&it| !is_taken(it))
    }
}
