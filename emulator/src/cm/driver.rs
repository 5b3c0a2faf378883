//! Gives the manager a clock, and a thread that sleeps until a datagram, a timeout, a change to
//! the world or the death of a peer.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use softverbs_device::{Errno, Host};

use super::manager::Manager;
use super::network::Network;
use super::presence::Presence;
use super::{Refusal, refuse};
use crate::engine::Mad;
use crate::fabric::spawn_without_signals;
use crate::link::Slot;
use crate::{EmulatedHost, face};

/// More datagrams than this are dropped, as from a full QP 1; their senders repeat them.
const INBOX: usize = 8192;
/// How long a dead peer's last datagrams get to arrive, before it counts as having hung up.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// A process's connection manager.
pub struct ConnectionManager {
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    /// Apart from `state`, since sending with that locked may deliver here.
    inbox: Mutex<Vec<Mad>>,
    alarm: UnixStream,
    stopping: AtomicBool,
}

struct State {
    manager: Manager,
    /// When the thread will next look by itself.
    next_look: Option<Duration>,
    /// Peers that have died, each with the end of its [`LAST_WORDS`].
    dying: Vec<(Slot, Duration)>,
}

impl ConnectionManager {
    /// Fails on a host with no RDMA device, as librdmacm does.
    pub fn start(host: &EmulatedHost) -> Result<Self, Refusal> {
        if let Err(error) = face::quietly(|| host.devices()) {
            return refuse(Errno::ENODEV, error.to_string());
        }
        Self::spawn(host).or_else(|error| {
            refuse(
                Errno::from(&error),
                format!("the connection manager cannot start: {error}"),
            )
        })
    }

    fn spawn(host: &EmulatedHost) -> io::Result<Self> {
        let node = &host.node;
        let world = node.enter().map(|entered| entered.engine.nic.world.clone());
        let world = world.ok_or_else(|| io::Error::other("the host is the parent process's"))?;
        let fabric = node.member.board.secret.load(Relaxed);
        let presence = (node.member.folder())
            .map(|folder| Presence::announce(folder, fabric, node.member.slot));
        let manager = Manager::new(Network::new(node.clone(), world, presence.transpose()?));
        let (alarm, ear) = UnixStream::pair()?;
        alarm.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                manager,
                next_look: None,
                dying: Vec::new(),
            }),
            inbox: Mutex::default(),
            alarm,
            stopping: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&shared);
        let connected =
            node.on_management(move |mad| _ = weak.upgrade().map(|shared| shared.receive(mad)));
        connected.map_err(io::Error::other)?;
        let theirs = shared.clone();
        spawn_without_signals("softverbs-cm", move || theirs.run(&ear))?;
        Ok(Self { shared })
    }

    /// Runs `act` with the manager locked and up to date.
    pub fn with<T>(&self, act: impl FnOnce(&mut Manager) -> T) -> T {
        let mut state = self.shared.state.lock();
        let State {
            manager, next_look, ..
        } = &mut *state;
        manager.catch_up();
        let outcome = act(manager);
        let sooner = manager
            .poll_timeout()
            .filter(|due| next_look.is_none_or(|planned| *due < planned));
        if sooner.is_some()
            || manager
                .network
                .presence
                .as_ref()
                .is_some_and(|it| it.changed)
        {
            *next_look = sooner.or(*next_look);
            self.shared.wake();
        }
        outcome
    }

    /// Hangs up on every peer, at the process's exit.
    pub fn shut_down(&self) {
        // The thread that holds the lock may be the one that a signal made exit.
        if let Some(mut state) = self.shared.state.try_lock_for(LAST_WORDS) {
            state.manager.catch_up();
            state.manager.detach_all();
            state
                .manager
                .network
                .presence
                .as_ref()
                .inspect(|presence| presence.withdraw());
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        self.shut_down();
        self.shared.stopping.store(true, Relaxed);
        self.shared.wake();
    }
}

impl Shared {
    fn wake(&self) {
        // If this would block, the thread has plenty to wake it.
        let _ = (&self.alarm).write(&[0]);
    }

    fn receive(&self, mad: Option<Mad>) {
        let Some(mad) = mad else { return self.wake() };
        let mut inbox = self.inbox.lock();
        if inbox.len() < INBOX {
            inbox.push(mad);
        }
        if inbox.len() == 1 {
            self.wake();
        }
    }

    fn run(&self, mut ear: &UnixStream) {
        let mut dead = Vec::new();
        while !self.stopping.load(Relaxed) {
            let (peers, sleep) = self.work(&dead);
            let mut fds: Vec<_> = peers
                .iter()
                .map(|(_, fifo)| PollFd::new(fifo, PollFlags::IN))
                .collect();
            fds.push(PollFd::new(ear, PollFlags::IN));
            let timeout = sleep.and_then(|sleep| Timespec::try_from(sleep).ok());
            let _ = rustix::event::poll(&mut fds, timeout.as_ref());
            // A program that closes every descriptor has no more use for us.
            if fds.iter().any(|fd| fd.revents().contains(PollFlags::NVAL)) {
                return;
            }
            let hung_up = peers
                .iter()
                .zip(&fds)
                .filter(|(_, fd)| !fd.revents().is_empty());
            dead = hung_up.map(|((process, _), _)| *process).collect();
            let _ = ear.read(&mut [0; 256]);
        }
    }

    /// Does all that is due. Gives the peers to watch, and how long to sleep at most.
    fn work(&self, dead: &[Slot]) -> (Vec<(Slot, Arc<OwnedFd>)>, Option<Duration>) {
        let mut state = self.state.lock();
        let State {
            manager,
            next_look,
            dying,
        } = &mut *state;
        manager.catch_up();
        let now = manager.now;
        let mads = std::mem::take(&mut *self.inbox.lock());
        mads.iter().for_each(|mad| manager.handle_mad(mad));
        for (process, _) in dying.extract_if(.., |(_, due)| *due <= now) {
            manager.handle_exit(process);
            manager
                .network
                .presence
                .iter_mut()
                .for_each(|presence| presence.forget(process));
        }
        manager.handle_timeout();

        let mut watched = Vec::new();
        for (process, fifo) in manager
            .network
            .presence
            .iter_mut()
            .flat_map(Presence::peers)
        {
            match fifo {
                _ if dying.iter().any(|(known, _)| *known == process) => {}
                Some(fifo) if !dead.contains(&process) => watched.push((process, fifo)),
                _ => dying.push((process, now + LAST_WORDS)),
            }
        }
        *next_look = dying
            .iter()
            .map(|(_, due)| *due)
            .chain(manager.poll_timeout())
            .min();
        (watched, next_look.map(|due| due.saturating_sub(now)))
    }
}
