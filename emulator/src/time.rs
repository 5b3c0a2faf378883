//! Time as the engine counts it.

use std::time::Duration;

/// Nanoseconds of the monotonic clock, which all processes share, or of a simulation's own.
pub(crate) type Time = u64;

pub(crate) const NEVER: Time = Time::MAX;
pub(crate) const MICROSECOND: Time = 1_000;
pub(crate) const MILLISECOND: Time = 1_000_000;

pub(crate) fn after(start: Time, span: Duration) -> Time {
    start.saturating_add(span.as_nanos().try_into().unwrap_or(NEVER))
}

pub(crate) fn monotonic() -> Time {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as Time * 1_000 * MILLISECOND + now.tv_nsec as Time
}
