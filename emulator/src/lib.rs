//! Emulated RDMA hosts and NICs, with faults on demand.
//!
//! A [`Scenario`] describes hosts, their NICs and their faults. A [`Simulation`] runs it on one
//! thread in virtual time, where a seed fixes everything. A [`Fabric`] runs it among real
//! processes, over UDP on loopback. Both hand out [`EmulatedHost`]s, which implement the same
//! [`Host`](softverbs_device::Host) trait as a real machine.
//!
//! ```
//! use softverbs_device::{Errno, Host};
//! use softverbs_emulator::{Scenario, Simulation};
//!
//! let rule = "fail call=ibv_alloc_pd errno=ENOMEM nth=2".parse()?;
//! let simulation = Simulation::new(Scenario::builtin("two-hosts")?.with_fault(rule)?, 7);
//! let host = simulation.host("a");
//! let device = host.open(&host.devices()?[0].name)?;
//! assert!(device.alloc_pd().is_ok());
//! assert_eq!(device.alloc_pd().unwrap_err().errno(), Errno::ENOMEM);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[doc(hidden)]
pub mod cm;
mod engine;
mod explore;
mod fabric;
#[doc(hidden)]
pub mod face;
mod fault;
#[doc(hidden)]
pub mod fuzzing;
mod gpu;
mod link;
mod memory;
mod node;
mod report;
mod scenario;
mod simulation;
mod time;
mod wire;
mod world;

pub use explore::{Counterexample, Outcome, explore};
pub use fabric::{Fabric, FabricError, FabricOptions};
pub use fault::Rule;
pub use node::EmulatedHost;
pub use report::{Finding, FindingKind, Report};
pub use scenario::{Scenario, ScenarioError};
#[doc(hidden)]
pub use scenario::{parse_duration, parse_size};
pub use simulation::Simulation;
