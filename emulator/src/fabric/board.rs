//! The facts that a fabric's processes share. There is no daemon: each reads and writes these.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(test))]
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use rustc_hash::FxBuildHasher;
#[cfg(test)]
use softverbs_interleave::{AtomicU16, AtomicU32, AtomicU64};
use zerocopy::FromBytes;

use super::letterbox::Letterbox;
use crate::Scenario;
use crate::cm::PortTable;
use crate::link::Slot;
use crate::memory::Text;
use crate::time::Time;
use crate::world::{Change, ChangeKind};

/// A QP number is its process's slot and then this many bits, so that a packet finds its process.
pub(crate) const QP_BITS: u32 = 15;

/// The last is left out, since its highest QP number would be the multicast one.
pub(crate) const SLOTS: usize = (1 << (24 - QP_BITS)) - 1;

const MOST_CHANGES: usize = 4096;
const NOBODY: u16 = u16::MAX;

pub(crate) fn slot_of(qp_number: u32) -> Slot {
    (qp_number >> QP_BITS) as Slot
}

/// What a device has only so many of, for all processes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quota {
    Pd,
    Mr,
    Mw,
    Cq,
    Qp,
    Srq,
    Ah,
    DmBytes,
}

pub(super) type Usage = [[AtomicU32; 8]; Scenario::MAX_DEVICES];

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Board {
    /// Random, and in every datagram, so that strangers' datagrams are ignored.
    pub secret: AtomicU64,
    /// When the first run began, which is what the scenario's own rules count from.
    pub started: AtomicU64,
    /// Moves on whenever `changes` does.
    pub changes_version: AtomicU64,
    /// Slots are handed out in turn, so that QP numbers are not soon reused.
    pub(super) next_slot: AtomicU32,
    changes_used: AtomicU32,
    pub processes: [Process; SLOTS],
    remarks: [Remark; 251],
    changes: [SharedChange; MOST_CHANGES],
    /// The connection manager's ports.
    pub ports: PortTable,
    pub(super) usage: Usage,
    /// Each process's part of `usage`, to give back when it dies.
    pub(super) usage_by_process: [Usage; SLOTS],
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct Process {
    /// How many bytes senders have put in its socket's buffer, as the kernel would count them.
    pub offered: AtomicU64,
    /// How many of those it has taken out.
    pub taken: AtomicU64,
    /// 0, or 1 more than the time since which one of its QPs waits for its turn to send.
    backlog: AtomicU64,
    /// How far `offered` may run ahead of `taken`.
    pub capacity: AtomicU32,
    /// Its loopback port; 0 until it has one.
    pub udp_port: AtomicU16,
    /// 0 for a free slot, else 1 more than its host's index.
    pub host: AtomicU16,
    /// How many of its QPs are attached to multicast groups.
    pub multicast_members: AtomicU32,
    /// Not 0 if it may have claims in the table of ports.
    pub has_ports: AtomicU32,
    /// Outlives the process.
    pub next_qp: AtomicU32,
    pub(super) letterbox: Letterbox,
}

impl Process {
    pub(crate) fn is_vacant(&self) -> bool {
        self.host.load(Acquire) == 0
    }

    pub(crate) fn offered(&self) -> u64 {
        self.offered.load(Acquire)
    }

    pub(crate) fn taken(&self) -> u64 {
        self.taken.load(Acquire)
    }

    pub(crate) fn backlog_since(&self) -> Option<Time> {
        self.backlog.load(Acquire).checked_sub(1)
    }

    pub(crate) fn set_backlog(&self, since: Option<Time>) {
        // Senders read this cache line, so it is written only when there is news.
        if self.backlog_since() != since {
            self.backlog
                .store(since.map_or(0, |since| since + 1), Release);
        }
    }
}

/// The latest reason that a QP's packets, in or out, came to nothing. It lets the process whose
/// work then fails give a cause that only another process saw.
#[derive(FromBytes)]
#[repr(C)]
struct Remark {
    at: AtomicU64,
    /// Of the QP's number and the cause. QPs share entries, and write them with no lock.
    seal: AtomicU64,
    cause: Text,
}

fn seal(qp_number: u32, cause: &str) -> u64 {
    FxBuildHasher.hash_one((qp_number, cause))
}

#[derive(FromBytes)]
#[repr(C)]
struct SharedChange {
    start: AtomicU64,
    end: AtomicU64,
    /// 0 for a free entry, else 1 more than the kind's index.
    kind: AtomicU16,
    port: AtomicU16,
    to: AtomicU16,
    owner: AtomicU16,
}

impl Board {
    pub(crate) fn process(&self, slot: Slot) -> Option<&Process> {
        self.processes.get(usize::from(slot))
    }

    pub(crate) fn remark(&self, qp_number: u32, cause: &str, now: Time) {
        let remark = &self.remarks[qp_number as usize % self.remarks.len()];
        let cause = remark.cause.store(cause);
        remark.at.store(now, Relaxed);
        remark.seal.store(seal(qp_number, cause), Release);
    }

    /// The latest remark on any of these QPs, if it was made at `since` or later.
    pub(crate) fn latest_remark(&self, qp_numbers: &[u32], since: Time) -> Option<String> {
        let about = |&qp_number: &u32| {
            let remark = &self.remarks[qp_number as usize % self.remarks.len()];
            let (sealed, cause) = (remark.seal.load(Acquire), remark.cause.load());
            (sealed == seal(qp_number, &cause)).then(|| (remark.at.load(Relaxed), cause))
        };
        let remarks = qp_numbers.iter().filter_map(about);
        let (at, cause) = remarks.max_by_key(|(at, _)| *at)?;
        (at >= since).then_some(cause)
    }

    fn used_changes(&self) -> impl Iterator<Item = &SharedChange> {
        self.changes
            .iter()
            .take(self.changes_used.load(Acquire) as usize)
    }

    pub(crate) fn changes(&self) -> Vec<Change> {
        let load = |shared: &SharedChange| {
            let kind =
                *ChangeKind::ALL.get(usize::from(shared.kind.load(Acquire).checked_sub(1)?))?;
            let to = Some(shared.to.load(Relaxed))
                .filter(|&to| to != NOBODY)
                .map(usize::from);
            let (start, end) = (shared.start.load(Relaxed), shared.end.load(Relaxed));
            Some(Change {
                kind,
                port: shared.port.load(Relaxed),
                to,
                start,
                end,
            })
        };
        self.used_changes().filter_map(load).collect()
    }

    /// Needs the fabric's lock. False if the board is full.
    pub(crate) fn add_change(&self, change: Change, owner: Option<Slot>) -> bool {
        let mut entries = (1..).zip(&self.changes);
        let Some((used, free)) = entries.find(|(_, it)| it.kind.load(Relaxed) == 0) else {
            return false;
        };
        free.start.store(change.start, Relaxed);
        free.end.store(change.end, Relaxed);
        free.port.store(change.port, Relaxed);
        free.to
            .store(change.to.map_or(NOBODY, |to| to as u16), Relaxed);
        free.owner.store(owner.unwrap_or(NOBODY), Relaxed);
        free.kind.store(change.kind as u16 + 1, Release);
        self.changes_used.fetch_max(used, Release);
        self.changes_version.fetch_add(1, Release);
        true
    }

    /// Gives back all that a process held. Needs the fabric's lock.
    pub(crate) fn vacate(&self, slot: Slot, ports: usize) {
        let process = &self.processes[usize::from(slot)];
        process.udp_port.store(0, Relaxed);
        process.letterbox.reset();
        process.set_backlog(None);
        process.multicast_members.store(0, Relaxed);
        if process.has_ports.load(Acquire) != 0 {
            self.ports.sweep(slot);
            process.has_ports.store(0, Relaxed);
        }
        process.taken.store(process.offered.load(Relaxed), Relaxed);
        let own = self.usage_by_process[usize::from(slot)]
            .iter()
            .take(ports)
            .flatten();
        for (own, all) in own.zip(self.usage.iter().flatten()) {
            if own.load(Relaxed) > 0 {
                all.fetch_sub(own.swap(0, Relaxed), Relaxed);
            }
        }
        for change in self
            .used_changes()
            .filter(|change| change.owner.load(Relaxed) == slot)
        {
            change.kind.store(0, Release);
            change.owner.store(NOBODY, Relaxed);
            self.changes_version.fetch_add(1, Release);
        }
        process.host.store(0, Release);
    }
}
