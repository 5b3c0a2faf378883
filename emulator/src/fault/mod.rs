//! Faults: the rules that ask for them, and the decisions that those lead to.

mod rule;

pub use rule::Rule;
pub(crate) use rule::{Action, Held};
