//! What every call goes through: counting, `fail` rules, and the record of a refusal.

use std::cell::Cell;

use softverbs_device::{Errno, Error, Result};

use super::{Node, State};
use crate::engine::{Refusal, Verdict};
use crate::report::FindingKind;
use crate::world::PortId;

thread_local! {
    static QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Runs calls that are our own and not the program's: they are not counted, struck by rules or
/// reported.
pub fn quietly<T>(calls: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            QUIET.set(self.0);
        }
    }
    let _restore = Restore(QUIET.replace(true));
    calls()
}

/// A call, and what it is made on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subject<'a> {
    pub call: &'static str,
    pub device: &'a str,
    pub port: Option<PortId>,
    pub qp_number: Option<u32>,
}

impl Node {
    pub(crate) fn subject<'a>(&self, call: &'static str, device: &'a str) -> Subject<'a> {
        let index = self.scenario.hosts[self.host()]
            .devices
            .iter()
            .position(|it| it.name == device);
        Subject {
            call,
            device,
            port: index.map(|it| self.first_port + it as PortId),
            qp_number: None,
        }
    }

    /// Makes a set-up call.
    pub(crate) fn call<T>(
        &self,
        subject: Subject<'_>,
        work: impl FnOnce(&mut State) -> Verdict<T>,
    ) -> Result<T> {
        if !QUIET.get() {
            self.recorder.count_call(subject.call);
        }
        self.call_uncounted(subject, work)
    }

    /// Makes a call of the data path, which is too frequent to count.
    pub(super) fn call_uncounted<T>(
        &self,
        subject: Subject<'_>,
        work: impl FnOnce(&mut State) -> Verdict<T>,
    ) -> Result<T> {
        let verdict = match self.enter() {
            Some(mut state) => state.admit(subject).and_then(|()| work(&mut state)),
            None => Err(inherited()),
        };
        verdict.map_err(|refusal| self.refuse(subject, refusal))
    }

    #[cold]
    pub(crate) fn refuse(&self, subject: Subject<'_>, refusal: Refusal) -> Error {
        let error = Error::call(subject.call, subject.device, refusal.errno, refusal.cause);
        self.report(refusal.kind, &error);
        error
    }

    pub(crate) fn report(&self, kind: FindingKind, error: &dyn std::error::Error) {
        if !QUIET.get() || kind == FindingKind::InheritedHandle {
            self.recorder.note(kind, &error.to_string());
        }
    }

    /// Makes a call that concerns no NIC, and leaves the wording of a refusal to the caller.
    pub(crate) fn attempt<T>(
        &self,
        call: &'static str,
        work: impl FnOnce(&mut State) -> T,
    ) -> Verdict<T> {
        if !QUIET.get() {
            self.recorder.count_call(call);
        }
        let mut state = self.enter().ok_or_else(inherited)?;
        if state.has_crashed {
            return Err(Refusal::new(Errno::ENODEV, "the process has been killed"));
        }
        state.admit(self.subject(call, ""))?;
        Ok(work(&mut state))
    }
}

fn inherited() -> Refusal {
    let cause = "the handle is the parent process's; after fork, open the device afresh";
    Refusal::new(Errno::EBADF, cause).misuse(FindingKind::InheritedHandle)
}

impl State {
    fn admit(&mut self, subject: Subject<'_>) -> Verdict {
        let (
            Subject {
                call,
                port,
                qp_number,
                ..
            },
            nic,
        ) = (subject, &mut self.engine.nic);
        let struck = (!QUIET.get()).then(|| nic.injector.on_call(call, port, qp_number, nic.now));
        struck
            .flatten()
            .map_or(Ok(()), |(errno, cause)| Err(Refusal::new(errno, cause)))
    }
}
