//! Learns that a peer's process has died, without polling for it.
//!
//! On a real host the kernel outlives the process and hangs up for it. Here each process holds a
//! FIFO open, which reads as hung up to its peers once nobody does.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use crate::link::Slot;

pub(super) struct Presence {
    /// What all the fabric's FIFOs are called, but for the slot.
    stem: PathBuf,
    slot: Slot,
    _held: OwnedFd,
    /// `None` for a peer that was gone before we could look.
    peers: BTreeMap<Slot, Option<Arc<OwnedFd>>>,
    /// Whether the driver has yet to see the latest of `peers`.
    pub changed: bool,
}

impl Presence {
    pub(super) fn announce(folder: &Path, fabric: u64, slot: Slot) -> io::Result<Self> {
        let stem = folder.join(format!("cm-{:08x}", crc32fast::hash(&fabric.to_le_bytes())));
        let path = stem.with_added_extension(slot.to_string());
        // A child of the slot's last holder may still have the old one open.
        let _ = std::fs::remove_file(&path);
        make_fifo(&path)?;
        let held = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self {
            stem,
            slot,
            _held: held,
            peers: BTreeMap::new(),
            changed: false,
        })
    }

    pub(super) fn withdraw(&self) {
        let _ = std::fs::remove_file(self.stem.with_added_extension(self.slot.to_string()));
    }

    pub(super) fn watch(&mut self, peer: Slot) {
        if peer == self.slot || self.peers.contains_key(&peer) {
            return;
        }
        // If we are out of descriptors, its silence will tell instead.
        if let Ok(fifo) = open_if_held(&self.stem.with_added_extension(peer.to_string())) {
            self.peers.insert(peer, fifo.map(Arc::new));
            self.changed = true;
        }
    }

    pub(super) fn peers(&mut self) -> Vec<(Slot, Option<Arc<OwnedFd>>)> {
        self.changed = false;
        self.peers
            .iter()
            .map(|(slot, fifo)| (*slot, fifo.clone()))
            .collect()
    }

    pub(super) fn forget(&mut self, peer: Slot) {
        self.peers.remove(&peer);
    }
}

fn open_if_held(path: &Path) -> rustix::io::Result<Option<OwnedFd>> {
    match rustix::fs::open(
        path,
        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    ) {
        // With no writer, a read gives the end of the file and not EAGAIN.
        Ok(fifo) => Ok(rustix::io::read(&fifo, &mut [0]).is_err().then_some(fifo)),
        Err(rustix::io::Errno::NOENT) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Removes the FIFO of a process that was killed.
pub(crate) fn remove_if_abandoned(path: &Path) {
    if matches!(open_if_held(path), Ok(None)) {
        let _ = std::fs::remove_file(path);
    }
}

#[allow(unsafe_code, reason = "rustix has no mkfifo for macOS")]
fn make_fifo(path: &Path) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the path ends in NUL.
    match unsafe { libc::mkfifo(path.as_ptr(), 0o600) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
