//! Which QP sends next, and whose timer is due. An idle QP costs nothing here.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::Engine;
use super::queue_pair::QueuePair;
use crate::link::{Link, Room, Slot};
use crate::time::{MICROSECOND, MILLISECOND, NEVER, Time};

/// How many packets a QP sends before the next has its turn.
const TURN: usize = 60;

/// How many turns one call takes, so that a long message cannot keep arrivals waiting.
const TURNS_PER_CALL: usize = 64;

/// What came of asking a QP for a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Sent,
    Idle,
    /// It has one, for a process that has no room.
    Paused(Slot),
}

/// Where the scheduler has a QP, so that it has it there only once.
#[derive(Debug, Default)]
pub(super) struct Standing {
    is_ready: bool,
    paused_for: Option<Slot>,
    timer: Option<Time>,
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    /// Each QP in these is there with the time since which it waits.
    ready: VecDeque<(u32, Time)>,
    paused: BTreeMap<Slot, VecDeque<(u32, Time)>>,
    /// When QPs last had their turns.
    served_at: Time,
    /// An entry may be earlier than its QP's deadline, which is then entered anew. That spares
    /// the heap a change for every ACK.
    timers: BinaryHeap<Reverse<(Time, u32)>>,
    /// When to look again whether the paused have room.
    retry_at: Option<Time>,
}

impl Scheduler {
    /// To be called after anything that may have given `qp` something to send or to wait for.
    pub(super) fn attend(&mut self, qp: &mut QueuePair) {
        if !std::mem::replace(&mut qp.standing.is_ready, true) {
            self.ready.push_back((qp.number, self.served_at));
        }
    }

    fn watch_timer(&mut self, qp: &mut QueuePair) {
        let deadline = qp.requester.deadline();
        if deadline < qp.standing.timer.unwrap_or(NEVER) {
            qp.standing.timer = Some(deadline);
            self.timers.push(Reverse((deadline, qp.number)));
        }
    }

    /// The QP that has waited longest for a process that now has room.
    fn unpause(&mut self, link: &mut dyn Link, now: Time) -> Option<(u32, Time)> {
        self.retry_at = None;
        let mut resumed = None;
        for (&receiver, waiting) in &mut self.paused {
            let room = link.room(receiver, now);
            let wait = if room == Room::Stuck {
                20 * MILLISECOND
            } else {
                100 * MICROSECOND
            };
            self.retry_at = Some(self.retry_at.unwrap_or(NEVER).min(now + wait));
            if room == Room::Free {
                resumed = waiting.pop_front();
                break;
            }
        }
        self.paused.retain(|_, waiting| !waiting.is_empty());
        resumed
    }

    /// Since when a QP has been waiting for a turn that is sure to come.
    fn longest_wait(&self, link: &mut dyn Link, now: Time) -> Option<Time> {
        let paused = self.paused.iter();
        let moving = paused.filter(|&(&receiver, _)| link.room(receiver, now) != Room::Stuck);
        let queues = moving.map(|(_, waiting)| waiting).chain([&self.ready]);
        queues.filter_map(|waiting| Some(waiting.front()?.1)).min()
    }
}

impl Engine {
    /// When [`Engine::handle_timeout`] or [`Engine::transmit`] next has something to do.
    pub(crate) fn deadline(&self) -> Time {
        let scheduler = &self.scheduler;
        let timer = scheduler
            .timers
            .peek()
            .map_or(NEVER, |Reverse((due, _))| *due);
        let sending = if scheduler.ready.is_empty() {
            scheduler.retry_at
        } else {
            Some(self.nic.now)
        };
        timer
            .min(sending.unwrap_or(NEVER))
            .min(self.nic.world.next_change())
    }

    pub(crate) fn has_timer_due(&self) -> bool {
        self.scheduler
            .timers
            .peek()
            .is_some_and(|Reverse((due, _))| *due <= self.nic.now)
    }

    pub(crate) fn handle_timeout(&mut self, link: &mut dyn Link) {
        while self.has_timer_due()
            && let Some(Reverse((due, number))) = self.scheduler.timers.pop()
        {
            if let Some(qp) = self
                .qps
                .get_mut(&number)
                .filter(|qp| qp.standing.timer == Some(due))
            {
                qp.standing.timer = None;
                qp.handle_timeout(&mut self.nic, link);
                self.scheduler.attend(qp);
            }
        }
    }

    pub(crate) fn transmit(&mut self, link: &mut dyn Link) {
        let now = self.nic.now;
        if self.scheduler.retry_at.is_some_and(|due| due <= now) {
            self.wake_the_unreliable(link);
        }
        self.scheduler.served_at = now;
        self.give_turns(link);
        let since = self.scheduler.longest_wait(link, now);
        link.flush();
        self.nic.member.process().set_backlog(since);
    }

    /// Tells senders that an answer may be due, before they can see that their packet was read.
    pub(super) fn owe_answer(&self) {
        let process = self.nic.member.process();
        if process.backlog_since().is_none() {
            process.set_backlog(Some(self.scheduler.served_at));
        }
    }

    fn give_turns(&mut self, link: &mut dyn Link) {
        let (now, mut busy_turns) = (self.nic.now, 0);
        while busy_turns < TURNS_PER_CALL {
            let resumed = self.scheduler.unpause(link, now);
            let Some((number, _)) = resumed.or_else(|| self.scheduler.ready.pop_front()) else {
                return;
            };
            let Some(qp) = self.qps.get_mut(&number) else {
                continue;
            };
            match resumed {
                Some(_) => qp.standing.paused_for = None,
                None => qp.standing.is_ready = false,
            }
            let mut step = Step::Sent;
            for _ in 0..TURN {
                step = match qp.send_reply(&mut self.nic, link) {
                    Step::Idle => qp.send_request(&mut self.nic, link),
                    step => step,
                };
                if step != Step::Sent {
                    break;
                }
            }
            self.scheduler.watch_timer(qp);
            match step {
                Step::Sent => {
                    busy_turns += 1;
                    self.scheduler.attend(qp);
                }
                Step::Paused(receiver) if qp.standing.paused_for != Some(receiver) => {
                    qp.standing.paused_for = Some(receiver);
                    self.scheduler
                        .paused
                        .entry(receiver)
                        .or_default()
                        .push_back((number, now));
                }
                Step::Paused(_) | Step::Idle => {}
            }
        }
    }

    /// Unreliable QPs do not wait for a stopped process: they lose its packets and go on.
    fn wake_the_unreliable(&mut self, link: &mut dyn Link) {
        let paused = self.scheduler.paused.iter();
        let stuck =
            paused.filter(|&(&receiver, _)| link.room(receiver, self.nic.now) == Room::Stuck);
        for (number, _) in stuck
            .flat_map(|(_, waiting)| waiting)
            .copied()
            .collect::<Vec<_>>()
        {
            if let Some(qp) = self.qps.get_mut(&number).filter(|qp| !qp.is_reliable()) {
                self.scheduler.attend(qp);
            }
        }
    }
}
