//! Why the engine refused a verb, or failed a work request.

use softverbs_device::{Errno, Status};

use super::{Context, Table};
use crate::report::FindingKind;

/// Returns a [`Refusal`] with this errno and cause.
macro_rules! refuse {
    ($errno:ident, $($cause:tt)+) => {
        return Err($crate::engine::Refusal::new(softverbs_device::Errno::$errno, format!($($cause)+)))
    };
}

pub(crate) type Verdict<T = ()> = Result<T, Refusal>;

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub errno: Errno,
    pub cause: String,
    pub kind: FindingKind,
}

impl Refusal {
    pub(crate) fn new(errno: Errno, cause: impl Into<String>) -> Self {
        Self {
            errno,
            cause: cause.into(),
            kind: FindingKind::CallRefused,
        }
    }

    pub(crate) fn misuse(self, kind: FindingKind) -> Self {
        Self { kind, ..self }
    }
}

/// Why a work request failed.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub status: Status,
    pub cause: String,
}

impl Failure {
    pub(super) fn new(status: Status, cause: impl Into<String>) -> Self {
        Self {
            status,
            cause: cause.into(),
        }
    }
}

/// An object that one context made, and that no other may use.
pub(super) trait Object {
    const NAME: &'static str;

    fn owner(&self) -> Context;
}

pub(super) fn owned<T: Object>(found: Option<&mut T>, context: Context) -> Verdict<&mut T> {
    match found {
        Some(object) if object.owner() == context => Ok(object),
        Some(_) => refuse!(EINVAL, "the {} belongs to another context", T::NAME),
        None => Err(
            Refusal::new(Errno::EINVAL, format!("the {} was destroyed", T::NAME))
                .misuse(FindingKind::DestroyedHandle),
        ),
    }
}

pub(super) fn find<T: Object>(
    table: &mut Table<T>,
    handle: u64,
    context: Context,
) -> Verdict<&mut T> {
    owned(table.get_mut(&handle), context)
}

/// Refuses a size above a device's limit.
pub(super) fn within(what: &str, wanted: u32, limit_name: &str, limit: u32) -> Verdict {
    if wanted > limit {
        refuse!(EINVAL, "{what} is {wanted}, and {limit_name} is {limit}");
    }
    Ok(())
}

macro_rules! object {
    ($kind:ty, $name:literal) => {
        impl $crate::engine::refusal::Object for $kind {
            const NAME: &'static str = $name;

            fn owner(&self) -> $crate::engine::Context {
                self.owner
            }
        }
    };
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        let fallback = match error.kind() {
            std::io::ErrorKind::AddrInUse => Errno::EADDRINUSE,
            _ => Errno::EIO,
        };
        Self::new(
            error.raw_os_error().map_or(fallback, Errno),
            error.to_string(),
        )
    }
}

impl From<crate::memory::Unmapped> for Refusal {
    fn from(_: crate::memory::Unmapped) -> Self {
        Self::new(Errno::EFAULT, "the buffer is not in mapped memory")
    }
}
