//! The settings of a context.

use std::collections::BTreeMap;
use std::sync::Arc;

use softverbs_device::{Backing, Host};

use crate::channel::{self, Channel};
use crate::handshake::{Menu, Offer};
use crate::link::{self, Transport};
use crate::overrides::{Filter, Overrides};
use crate::{Context, Error, Limits, Result, cuda};

/// A transport or a channel on offer. `tcp` and `basic` are the pipe's own, and have no maker.
#[derive(Debug)]
pub(crate) struct Entry<T: ?Sized> {
    pub priority: i32,
    pub maker: Option<Arc<T>>,
}

impl<T: ?Sized> Clone for Entry<T> {
    fn clone(&self) -> Self {
        Self {
            priority: self.priority,
            maker: self.maker.clone(),
        }
    }
}

pub(crate) type Entries<T> = BTreeMap<String, Entry<T>>;

/// The settings of a [`Context`]. None is needed.
///
/// What is set here wins over the environment, which simulated hosts do not read.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) limits: Limits,
    pub(crate) overrides: Overrides,
    pub(crate) transports: Entries<dyn Transport>,
    pub(crate) channels: Entries<dyn Channel>,
    pub(crate) demanded_transport: Option<String>,
    pub(crate) demanded_channel: Option<String>,
    pub(crate) demanded_gpu_channel: Option<String>,
    pub(crate) spin: bool,
    priorities: BTreeMap<String, i32>,
    excluded: BTreeMap<String, String>,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            limits: Limits::default(),
            overrides: Overrides::default(),
            transports: link::built_in(),
            channels: channel::built_in(),
            demanded_transport: None,
            demanded_channel: None,
            demanded_gpu_channel: None,
            spin: true,
            priorities: BTreeMap::new(),
            excluded: BTreeMap::new(),
        }
    }

    /// Demands a transport, so that anything else is an error. Unless a channel is demanded too,
    /// tensors then keep to the same medium: RDMA for `ibv`, this machine's memory for `shm`, and
    /// the socket for `tcp`.
    pub fn transport(mut self, name: impl Into<String>) -> Self {
        self.demanded_transport = Some(name.into());
        self
    }

    /// Demands a channel for every tensor, however small, so that anything else is an error.
    ///
    /// One of [`CUDA_CHANNELS`](crate::CUDA_CHANNELS) binds only tensors that leave or enter a GPU,
    /// and any other binds only the rest, so one of each may be demanded. `cuda-gdr` implies `rdma`.
    pub fn channel(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        if name == cuda::GDR {
            self.demanded_channel = Some(channel::RDMA.into());
        }
        match crate::CUDA_CHANNELS.contains(&name.as_str()) {
            true => self.demanded_gpu_channel = Some(name),
            false => self.demanded_channel = Some(name),
        }
        self
    }

    /// Changes the priority of a transport or a channel. The ends add up theirs and try the
    /// highest first. The defaults are `shm` 200, `ibv` 100 and `tcp` 0; `in-process` 300, `cma`
    /// 200, `rdma` 100 and `basic` 0; `cuda-ipc` 200, `cuda-gdr` 100 and `cuda-staged` 0.
    pub fn priority(mut self, name: impl Into<String>, priority: i32) -> Self {
        self.priorities.insert(name.into(), priority);
        self
    }

    /// Rules out a transport or a channel. Both ends give `reason` for passing it over, up to
    /// its first 512 bytes.
    pub fn exclude(mut self, name: impl Into<String>, reason: impl Into<String>) -> Self {
        self.excluded.insert(name.into(), reason.into());
        self
    }

    /// Offers a transport of your own, in place of any that has its name. Building fails if that
    /// is `tcp`, `basic` or one of [`CUDA_CHANNELS`](crate::CUDA_CHANNELS), which are part of the
    /// pipe.
    pub fn add_transport(mut self, priority: i32, transport: impl Transport + 'static) -> Self {
        let name = transport.name().to_owned();
        let maker = Some(Arc::new(transport) as _);
        self.transports.insert(name, Entry { priority, maker });
        self
    }

    /// Offers a channel of your own, in place of any that has its name. The names that
    /// [`Builder::add_transport`] refuses are refused here too.
    pub fn add_channel(mut self, priority: i32, channel: impl Channel + 'static) -> Self {
        let name = channel.name().to_owned();
        let maker = Some(Arc::new(channel) as _);
        self.channels.insert(name, Entry { priority, maker });
        self
    }

    /// Uses only these RDMA devices, as `SOFTVERBS_DEVICE` does: `mlx5_0,mlx5_1:2` with an
    /// optional port, `mlx5_*` for a prefix, or `^mlx5_2` for all others.
    pub fn device(mut self, devices: impl Into<String>) -> Self {
        self.overrides.device = Some(Filter::new(devices));
        self
    }

    /// Sends from this entry of the GID table, as `SOFTVERBS_GID_INDEX` does. If it does not reach
    /// a peer that another entry does, connecting fails and names that entry.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.overrides.gid_index = Some(index);
        self
    }

    /// Advertises only the addresses of these interfaces, as `SOFTVERBS_SOCKET_IFNAME` does. The
    /// syntax is that of [`Builder::device`].
    pub fn socket_ifname(mut self, interfaces: impl Into<String>) -> Self {
        self.overrides.socket_ifname = Some(Filter::new(interfaces));
        self
    }

    /// Asks for this many queue pairs for each pipe, from 1 to 64, as `SOFTVERBS_LANES` does. By
    /// default there is one for each pair of NICs that reach each other, up to 4.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.overrides.lanes = Some(lanes);
        self
    }

    /// Has queue pairs send again after 4.096 µs × 2^`exponent`, and fail after 7 tries. The
    /// default is 14 (67 ms) on hardware and 12 (17 ms) on the emulator.
    pub fn qp_timeout(mut self, exponent: u8) -> Self {
        self.overrides.qp_timeout = Some(exponent);
        self
    }

    /// Whether a waiting call polls for up to half a millisecond before it sleeps, as it does by
    /// default while answers come that soon.
    pub fn spin(mut self, spin: bool) -> Self {
        self.spin = spin;
        self
    }

    /// Sets how much time and memory a peer can cost.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Makes the context. No device is opened until a pipe needs one.
    pub fn build(self, host: impl Host + 'static) -> Result<Context> {
        self.build_shared(Arc::new(host))
    }

    /// [`Builder::build`] for a host that is chosen at run time.
    pub fn build_shared(mut self, host: Arc<dyn Host>) -> Result<Context> {
        if host.backing() != Backing::Simulated {
            self.overrides.fill_from_environment()?;
        }
        self.overrides.check()?;
        self.limits.check()?;
        self.check_names()?;
        Context::start(host, self)
    }

    fn check_names(&self) -> Result<()> {
        check_added("add_transport", &self.transports)?;
        check_added("add_channel", &self.channels)?;
        let transports: Vec<_> = self.transports.keys().map(String::as_str).collect();
        let channels = self.channels.keys().map(String::as_str);
        let channels: Vec<_> = channels
            .chain(crate::CUDA_CHANNELS.iter().copied())
            .collect();
        let both = [&transports[..], &channels[..]].concat();
        let known = |setting, name: &String, names: &[&str]| {
            if names.contains(&name.as_str()) {
                return Ok(());
            }
            let problem = format!("{name:?} is not one of {}", names.join(", "));
            Err(Error::config(setting, problem))
        };
        let mut demanded = self.demanded_transport.iter();
        demanded.try_for_each(|name| known("transport", name, &transports))?;
        let mut demanded = self.demanded_channel.iter();
        demanded.try_for_each(|name| known("channel", name, &channels))?;
        let mut ranked = self.priorities.keys();
        ranked.try_for_each(|name| known("priority", name, &both))?;
        let mut excluded = self.excluded.keys();
        excluded.try_for_each(|name| known("exclude", name, &both))
    }

    /// What to tell a peer of these transports or channels.
    pub(crate) fn menu<T: ?Sized>(&self, entries: &Entries<T>, demand: &Option<String>) -> Menu {
        let offer = |(name, entry): (&String, &Entry<T>)| Offer {
            name: name.clone(),
            priority: *self.priorities.get(name).unwrap_or(&entry.priority),
            excluded: self.excluded.get(name).map(|why| Offer::reason(why)),
        };
        Menu {
            offers: entries.iter().map(offer).collect(),
            demand: demand.clone(),
        }
    }
}

/// The pipe knows these by name, and would not use what stood in their place.
fn check_added<T: ?Sized>(setting: &str, entries: &Entries<T>) -> Result<()> {
    let mut reserved = [link::TCP, channel::BASIC]
        .iter()
        .chain(crate::CUDA_CHANNELS);
    let is_added = |entry: &Entry<T>| entry.maker.is_some();
    let Some(name) = reserved.find(|name| entries.get(**name).is_some_and(is_added)) else {
        return Ok(());
    };
    let problem = format!("{name:?} is part of the pipe and cannot be replaced; use another name");
    Err(Error::config(setting, problem))
}
