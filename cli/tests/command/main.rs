//! The `softverbs` command, as its users meet it.

mod findings;
mod run;
mod scenario;
mod support;
mod sweep;
mod symptoms;
