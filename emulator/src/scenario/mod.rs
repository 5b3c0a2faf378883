//! The worlds that programs are put in.

mod model;

pub use model::Scenario;
pub(crate) use model::{DeviceSpec, Features, GidSpec, HostSpec, Limits, Stack};
