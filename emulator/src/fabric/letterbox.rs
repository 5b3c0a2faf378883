//! A place on the board for one ACK, which spares a process that is polling anyway a datagram.
//!
//! A responder must have answered before its program sees the message, since that may then exit.
//! As a datagram, the answer would double the cost of each small message.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
#[cfg(not(test))]
use std::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(test)]
use softverbs_interleave::{AtomicU32, AtomicU64};
use zerocopy::FromBytes;

use super::envelope::ENVELOPE;
use crate::time::Time;

/// Its owner will look soon without being woken.
const OPEN: u32 = 1;
/// A sender has it. If that one dies, ACKs go as datagrams until the slot has a new owner.
const CLAIMED: u32 = 2;
const FULL: u32 = 4;

/// An ACK has 20 bytes.
const WORDS: usize = (ENVELOPE + 20).div_ceil(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Letter {
    pub sent_at: Time,
    /// An ACK in its envelope.
    pub words: [u64; WORDS],
}

/// What came of leaving a letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Posted {
    Refused,
    WillBeSeen,
    /// The box closed meanwhile, so its owner must be woken.
    Late,
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub(super) struct Letterbox {
    state: AtomicU32,
    sent_at: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl Letterbox {
    pub(super) fn open(&self) {
        self.state.fetch_or(OPEN, AcqRel);
    }

    /// The owner must look once more before it sleeps.
    pub(super) fn close(&self) {
        self.state.fetch_and(!OPEN, AcqRel);
    }

    pub(super) fn is_open(&self) -> bool {
        self.state.load(Relaxed) & OPEN != 0
    }

    pub(super) fn reset(&self) {
        self.state.store(0, Release);
    }

    pub(super) fn post(&self, letter: &Letter) -> Posted {
        let claim = (self.state).compare_exchange(OPEN, OPEN | CLAIMED, Acquire, Relaxed);
        if claim.is_err() {
            return Posted::Refused;
        }
        self.sent_at.store(letter.sent_at, Relaxed);
        for (cell, word) in self.words.iter().zip(letter.words) {
            cell.store(word, Relaxed);
        }
        match self.state.fetch_or(FULL, AcqRel) & OPEN {
            0 => Posted::Late,
            _ => Posted::WillBeSeen,
        }
    }

    pub(super) fn peek(&self) -> Option<Letter> {
        let is_full = self.state.load(Acquire) & FULL != 0;
        is_full.then(|| Letter {
            sent_at: self.sent_at.load(Relaxed),
            words: self.words.each_ref().map(|cell| cell.load(Relaxed)),
        })
    }

    pub(super) fn empty(&self) {
        self.state.fetch_and(OPEN, Release);
    }
}
