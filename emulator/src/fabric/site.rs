//! A node's surroundings among real processes: the system's clock, sockets and threads.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use softverbs_device::{Backing, BoxFuture, Connection, Listener};

use super::Birth;
use super::bare::Bare;
use super::interface::Adapter;
use super::loopback::Loopback;
use super::progress::Progress;
use crate::link::{Capture, Captured, Link};
use crate::node::{Node, Site};
use crate::scenario::HostSpec;
use crate::time::{Time, monotonic};
use crate::world::PortId;

/// After this many empty polls in a row the program gives up its core now and then. A NIC works
/// beside a spinning program, but the peer's emulator may need that very core.
const POLLS_BEFORE_YIELDING: u32 = 128;
const POLLS_PER_YIELD: u32 = 16;

pub(super) struct Processes {
    captures: Vec<PathBuf>,
    adapter: Option<Adapter>,
    progress: OnceLock<Arc<Progress>>,
    empty_polls: AtomicU32,
    birth: Birth,
}

impl Processes {
    pub(super) fn new(captures: Vec<PathBuf>, adapter: Option<Adapter>) -> Self {
        Self {
            captures,
            adapter,
            progress: OnceLock::new(),
            empty_polls: AtomicU32::new(0),
            birth: Birth::now(),
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        if let Some(progress) = self.progress.get().filter(|_| !self.birth.is_inherited()) {
            progress.stop();
        }
    }
}

impl Site for Processes {
    fn backing(&self) -> Backing {
        Backing::Emulated
    }

    fn now(&self) -> Time {
        monotonic()
    }

    fn connect(&self, node: &Arc<Node>) -> io::Result<Box<dyn Link>> {
        let capture = (!self.captures.is_empty())
            .then(|| Capture::open(&self.captures))
            .transpose()?;
        let ports_of =
            |hosts: &[HostSpec]| hosts.iter().map(|host| host.devices.len() as PortId).sum();
        let hosts = &node.scenario.hosts;
        let (sockets, inner): (_, Box<dyn Link>) = if let Some(adapter) = &self.adapter {
            let port = ports_of(&hosts[..node.host()]);
            let bare = Bare::bind(adapter, port, node.member.slot, node.recorder.clone())?;
            (bare.sockets(), Box::new(bare))
        } else {
            let loopback = Loopback::bind(node.member.clone(), ports_of(hosts))?;
            (vec![loopback.socket.clone() as _], Box::new(loopback))
        };
        let progress = Progress::start(Arc::downgrade(node), sockets)?;
        self.progress.get_or_init(|| progress);
        Ok(match capture {
            Some(capture) => Box::new(Captured { capture, inner }),
            None => inner,
        })
    }

    fn schedule(&self, deadline: Time, is_waiting: bool) {
        if let Some(progress) = self.progress.get() {
            progress.schedule(deadline, is_waiting);
        }
    }

    /// Yields before a poll and not after, so that "empty" is still true when the program hears it.
    fn will_poll(&self) {
        let streak = self.empty_polls.load(Relaxed);
        if streak >= POLLS_BEFORE_YIELDING && streak.is_multiple_of(POLLS_PER_YIELD) {
            self.empty_polls.store(streak + 1, Relaxed);
            std::thread::yield_now();
        }
    }

    fn polled(&self, now: Time, was_empty: bool) {
        if let Some(progress) = self.progress.get() {
            progress.polled(now);
        }
        let streak = if was_empty {
            self.empty_polls.load(Relaxed).wrapping_add(1)
        } else {
            0
        };
        self.empty_polls.store(streak, Relaxed);
    }

    fn listen<'a>(
        &'a self,
        node: &'a Arc<Node>,
        address: SocketAddr,
    ) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(node.fiction.listen(address))
    }

    fn dial<'a>(
        &'a self,
        node: &'a Arc<Node>,
        address: SocketAddr,
    ) -> BoxFuture<'a, io::Result<Connection>> {
        Box::pin(node.fiction.dial(address))
    }
}
