//! What each fuzz target does with its input. Each `run` panics if an invariant is broken.

mod arena;
pub mod cm;
pub mod faults;
pub mod packets;
pub mod pipe;
#[cfg(test)]
mod replay;
pub mod scenario;
pub mod verbs;
mod watch;

use std::sync::LazyLock;

use arbitrary::{Arbitrary, Unstructured};
use softverbs_device::Gid;
use softverbs_emulator::{Scenario, Simulation};

pub use watch::watch;

/// The entry of the default GID table that is RoCE v2 over IPv4.
const GID_INDEX: u8 = 3;

/// The GID at [`GID_INDEX`] of each of [`two_hosts`].
fn gid_of(host: usize) -> Gid {
    std::net::IpAddr::from([198, 18, 0, 1 + host as u8]).into()
}

fn two_hosts() -> Simulation {
    static SCENARIO: LazyLock<Scenario> = LazyLock::new(|| Scenario::builtin("two-hosts").unwrap());
    Simulation::new(SCENARIO.clone(), 0)
}

/// Reads an input as a set-up and then at most `most` steps.
fn script<'a, Setup: Arbitrary<'a>, Step: Arbitrary<'a>>(
    input: &'a [u8],
    most: usize,
) -> (Setup, Vec<Step>) {
    let mut input = Unstructured::new(input);
    let setup = input.arbitrary().expect("any bytes make a set-up");
    let steps = std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary().ok())?);
    (setup, steps.take(most).collect())
}

/// The place in `items` that any byte stands for, unless there are none.
fn place_in<T>(items: &[T], choice: u8) -> Option<usize> {
    usize::from(choice).checked_rem(items.len())
}

fn pick<T: Copy>(items: &[T], choice: u8) -> Option<T> {
    place_in(items, choice).map(|index| items[index])
}
