//! The cases, by topic.

mod atomics;
mod completion_queues;
mod datagrams;
mod memory;
mod objects;
mod rdma;
mod retries;
mod send;
mod shared_receives;
mod states;
mod unreliable;
mod windows;
mod work_queues;

use softverbs_device::{Completion, Errno, Error, Operation, Remote, Status};

pub(crate) const SEND: Operation = Operation::Send { imm: None };

pub(crate) fn write(remote: Remote) -> Operation {
    Operation::Write { remote, imm: None }
}

pub(crate) fn read(remote: Remote) -> Operation {
    Operation::Read { remote }
}

/// The error number of a call that must be refused.
#[track_caller]
fn refusal<T>(result: Result<T, impl Into<Error>>) -> Errno {
    result
        .err()
        .expect("the call was not refused")
        .into()
        .errno()
}

/// The parts of a completion that mean something even if it failed.
fn outcome(completion: Completion) -> (u64, Status) {
    (completion.id, completion.status)
}
