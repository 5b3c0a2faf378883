//! Why a host or a device refused.

use crate::Errno;

/// The result of a call on a host or a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a host or a device refused a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs is missing or unusable.
    #[error("libibverbs cannot be loaded ({0}); install rdma-core")]
    NoLibrary(String),
    /// `ibv_get_device_list` gave ENOSYS, of either sign.
    #[error(
        "the kernel has no RDMA support (ibv_get_device_list gave {0}); \
         load ib_uverbs and the NIC's driver"
    )]
    NoKernelSupport(Errno),
    /// The stack works but lists no device.
    #[error("there is no RDMA device; check that the NIC's driver is loaded")]
    NoDevices,
    /// A verbs call failed.
    #[error("{call}{} failed with {errno}: {cause}", on(.device))]
    #[non_exhaustive]
    Call {
        /// The C name of the call.
        call: &'static str,
        /// The device's name; empty for a call that concerns none.
        device: String,
        /// What the call returned.
        errno: Errno,
        /// The reason, as far as it is known.
        cause: String,
    },
}

fn on(device: &str) -> String {
    if device.is_empty() {
        String::new()
    } else {
        format!(" on {device}")
    }
}

impl Error {
    /// A failed verbs call.
    pub fn call(call: &'static str, device: &str, errno: Errno, cause: impl Into<String>) -> Self {
        Self::Call {
            call,
            device: device.to_owned(),
            errno,
            cause: cause.into(),
        }
    }

    /// The error number that a C program would see.
    pub fn errno(&self) -> Errno {
        match self {
            Self::NoLibrary(_) => Errno::ENOENT,
            Self::NoDevices => Errno::ENODEV,
            Self::NoKernelSupport(errno) | Self::Call { errno, .. } => *errno,
        }
    }
}

/// A list of work requests was accepted only in part.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error}")]
pub struct PostError {
    /// How many requests were accepted. The next one was refused, and the rest were not tried.
    pub posted: usize,
    /// Why that one was refused.
    pub error: Error,
}

impl From<PostError> for Error {
    fn from(refused: PostError) -> Self {
        refused.error
    }
}
