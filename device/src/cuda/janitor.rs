//! A thread for the calls that wait for a whole GPU, so that no runtime does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, ThreadId};

use crate::gpu::{Error, Result};

type Chore = Box<dyn FnOnce() + Send>;

static JANITOR: OnceLock<Result<(Sender<Chore>, ThreadId)>> = OnceLock::new();
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

pub(super) fn start() -> Result<()> {
    let spawn = || {
        let (sender, chores) = channel::<Chore>();
        let work = move || {
            for chore in chores {
                _ = catch_unwind(AssertUnwindSafe(chore));
                UNFINISHED.fetch_sub(1, AcqRel);
            }
        };
        match thread::Builder::new()
            .name("softverbs-cuda".into())
            .spawn(work)
        {
            Ok(thread) => Ok((sender, thread.thread().id())),
            Err(error) => Err(Error::NoDriver(format!(
                "no thread can be started: {error}"
            ))),
        }
    };
    JANITOR.get_or_init(spawn).clone().map(drop)
}

/// The janitor does its own chores at once, so that what they release keeps its order.
pub(super) fn run(chore: impl FnOnce() + Send + 'static) {
    match JANITOR.get() {
        Some(Ok((sender, janitor))) if *janitor != thread::current().id() => {
            UNFINISHED.fetch_add(1, AcqRel);
            _ = sender.send(Box::new(chore));
        }
        _ => chore(),
    }
}

/// Waits for the chores so far, and says whether there were any.
pub(super) fn catch_up() -> bool {
    let any = UNFINISHED.load(Acquire) > 0;
    if any {
        let (done, finished) = channel();
        run(move || _ = done.send(()));
        _ = finished.recv();
    }
    any
}
