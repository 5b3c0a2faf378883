//! The `softverbs` command, as its users meet it.

mod cm;
mod findings;
mod interface;
mod run;
mod scenario;
mod support;
mod sweep;
mod symptoms;
