//! One run of a test body.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::time::Duration;

use super::Outcome;
use crate::{Rule, Scenario, Simulation};

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// How a body failed.
pub(super) struct Symptom {
    pub message: String,
    /// What stays the same when it fails in the same way with other counts and QP numbers.
    kind: String,
}

impl Symptom {
    fn returned(message: String) -> Self {
        let has_digit = |word: &&str| word.contains(|c: char| c.is_ascii_digit());
        let first_clause = message.split([':', '\n']).next().unwrap_or_default();
        let kind = first_clause
            .split(' ')
            .filter(|word| !has_digit(word))
            .collect();
        Self { message, kind }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.kind == other.kind
    }
}

thread_local! {
    /// The panics of the body that this thread is running, if it is running one.
    static PANICS: RefCell<Option<Vec<Symptom>>> = const { RefCell::new(None) };
}

/// Collects the panics of bodies, of which shrinking causes hundreds, and passes on all others.
fn install_hook() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let collected = PANICS.try_with(|panics| {
                let symptom = || Symptom {
                    message: info.to_string(),
                    kind: info.location().map(ToString::to_string).unwrap_or_default(),
                };
                panics
                    .borrow_mut()
                    .as_mut()
                    .map(|panics| panics.push(symptom()))
            });
            if collected != Ok(Some(())) {
                previous(info);
            }
        }));
    });
}

pub(super) struct Failure {
    pub symptom: Symptom,
    pub fired: Vec<Rule>,
}

pub(super) fn attempt<O: Outcome>(
    scenario: &Scenario,
    seed: u64,
    body: &mut impl AsyncFnMut(Simulation) -> O,
) -> Option<Failure> {
    assert!(
        tokio::runtime::Handle::try_current().is_err(),
        "explore makes its own runtimes; call it from a plain #[test]"
    );
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .expect("a runtime without I/O needs nothing from the system");
    let simulation = runtime.block_on(async { Simulation::new(scenario.clone(), seed) });
    install_hook();
    PANICS.set(Some(Vec::new()));
    let limited = async { tokio::time::timeout(TIME_LIMIT, body(simulation.clone())).await };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(limited)));
    // The first panic is the cause, even if it was a spawned task's, which nobody joined.
    let first_panic = PANICS.take().and_then(|panics| panics.into_iter().next());
    let symptom = first_panic.or_else(|| {
        let message = match outcome {
            Ok(Ok(returned)) => returned.failure()?,
            Ok(Err(_)) => "the body hung: it had not ended after ten simulated minutes".to_owned(),
            Err(_) => "the body panicked".to_owned(),
        };
        Some(Symptom::returned(message))
    })?;
    let fired = simulation.fired();
    Some(Failure { symptom, fired })
}
