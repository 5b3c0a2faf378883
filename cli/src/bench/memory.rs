//! The memory that tensors are in. Nothing else in `bench` knows one kind from another.

use std::borrow::Cow;

use miette::bail;
use softverbs_transport::{Buffer, Bytes, Context, Result, Tensor, TensorInfo};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum TensorType {
    #[default]
    Cpu,
    Cuda,
}

impl TensorType {
    /// Refuses memory that this build cannot use.
    pub(super) fn check(self) -> miette::Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda => bail!("this build has no CUDA support; use --tensor-type cpu"),
        }
    }

    /// A tensor with these bytes. It is made outside the timed span.
    pub(super) fn tensor(self, _context: &Context, bytes: Bytes) -> Result<Tensor> {
        Ok(bytes.into())
    }
}

/// Memory to receive `wanted` into: that of `previous`, if it fits and the pipe has let go of it.
pub(super) fn buffer(
    _context: &Context,
    wanted: &TensorInfo,
    previous: Option<Tensor>,
) -> Result<Buffer> {
    let fitting = previous.filter(|tensor| tensor.len() == wanted.len);
    match fitting.and_then(|tensor| tensor.into_bytes()?.try_into_mut().ok()) {
        Some(bytes) => Ok(bytes.into()),
        None => Buffer::zeroed(wanted.len),
    }
}

/// A received tensor's bytes, where they can be compared. They are read outside the timed span.
pub(super) fn contents(tensor: &Tensor) -> Result<Cow<'_, [u8]>> {
    Ok(Cow::Borrowed(tensor.bytes().map_or(&[], |bytes| bytes)))
}
