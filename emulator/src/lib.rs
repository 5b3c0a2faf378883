//! Emulated RDMA hosts and NICs, with faults on demand.

mod fault;
mod scenario;

pub use fault::Rule;
pub use scenario::{Scenario, ScenarioError};
