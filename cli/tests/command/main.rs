//! The `softverbs` command, as its users meet it.

mod run;
mod support;
