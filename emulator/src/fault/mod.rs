//! Faults: the rules that ask for them, and the decisions that those lead to.

mod calls;
mod injector;
mod parse;
mod rule;
mod rule_builder;
mod write;

pub(crate) use calls::CALLS;
pub(crate) use injector::{Brought, Injector, Strike};
pub(crate) use parse::Setting;
pub use rule::Rule;
pub(crate) use rule::{Action, Held};
