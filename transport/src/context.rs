//! What the pipes of one process share.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;
use softverbs_device::{Connection, Host};
use tokio::time::timeout;

use crate::cuda::Gpu;
use crate::verbs::Nics;
use crate::{Builder, Error, Limits, Listener, Pipe, Result, handshake, interfaces};

/// How many warnings are remembered, so as not to be repeated.
const REMEMBERED_WARNINGS: usize = 64;

/// A process's settings and open devices, from which it listens and connects.
///
/// Clones are the same context. Pipes and listeners keep it alive.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    host: Arc<dyn Host>,
    settings: Builder,
    nics: Arc<Nics>,
    gpus: Mutex<BTreeMap<u32, Gpu>>,
    warnings: Mutex<VecDeque<String>>,
}

impl Context {
    /// A context with no settings but those of the environment.
    pub fn new(host: impl Host + 'static) -> Result<Self> {
        Self::builder().build(host)
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) fn start(host: Arc<dyn Host>, settings: Builder) -> Result<Self> {
        let context = Self(Arc::new(Inner {
            nics: Arc::new(Nics::new(host.clone(), &settings.overrides)?),
            host,
            settings,
            gpus: Mutex::default(),
            warnings: Mutex::default(),
        }));
        if context.settings().overrides.socket_ifname.is_some() {
            context.addresses()?;
        }
        Ok(context)
    }

    /// Listens on `HOST:PORT`. Port 0 picks a free one.
    pub async fn listen(&self, address: impl ToString) -> Result<Listener> {
        let address = address.to_string();
        let mut failure = None;
        for candidate in self.resolve(&address).await? {
            match self.host().listen(candidate).await {
                Ok(socket) => return Ok(Listener::start(self.clone(), socket)),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        let error = failure.unwrap_or_else(|| io::ErrorKind::NotFound.into());
        Err(Error::io(format!("listen on {address}"), error))
    }

    /// Connects to a listener at `HOST:PORT`, and returns once a path has been proved.
    pub async fn connect(&self, address: impl ToString) -> Result<Pipe> {
        let address = address.to_string();
        let limit = self.limits().handshake_timeout;
        let connecting = async {
            let connection = self.dial(&address).await?;
            Pipe::establish(handshake::greet(self, connection).await?).await
        };
        let late = |_| handshake::late(&address, limit);
        timeout(limit, connecting).await.map_err(late)?
    }

    /// The addresses at which other hosts can reach this one, best first. Link-local addresses are
    /// left out, and those of container bridges and loopback come last.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let filter = self.settings().overrides.socket_ifname.as_ref();
        interfaces::advertised(&self.host().interfaces(), filter)
    }

    /// A GPU, by its number in this process. The first call makes a context on it, and blocks for
    /// as long as the driver takes. With no driver or no such GPU, this is [`Error::Gpu`].
    pub fn gpu(&self, ordinal: u32) -> Result<Gpu> {
        let mut gpus = self.0.gpus.lock();
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Gpu::new(self.host().open_gpu(ordinal)?);
        Ok(gpus.entry(ordinal).or_insert(gpu).clone())
    }

    /// The machine that it runs on.
    pub fn host(&self) -> &Arc<dyn Host> {
        &self.0.host
    }

    /// How much time and memory a peer can cost.
    pub fn limits(&self) -> &Limits {
        &self.settings().limits
    }

    /// The latest warnings, oldest first: each fallback, failover and shortage, with its remedy.
    /// Each also goes to `tracing`, once.
    pub fn warnings(&self) -> Vec<String> {
        self.0.warnings.lock().iter().cloned().collect()
    }

    pub(crate) fn warn(&self, warning: String) {
        let mut warnings = self.0.warnings.lock();
        if warnings.contains(&warning) {
            return;
        }
        if warnings.len() == REMEMBERED_WARNINGS {
            warnings.pop_front();
        }
        warnings.push_back(warning.clone());
        drop(warnings);
        tracing::warn!("{warning}");
    }

    pub(crate) fn settings(&self) -> &Builder {
        &self.0.settings
    }

    pub(crate) fn nics(&self) -> &Arc<Nics> {
        &self.0.nics
    }

    async fn resolve(&self, address: &str) -> Result<Vec<SocketAddr>> {
        let resolved = self.host().resolve(address).await;
        resolved.map_err(|error| Error::io(format!("resolve {address:?}"), error))
    }

    /// Tries each address of a name. One that swallows packets gets only its share of the time.
    async fn dial(&self, address: &str) -> Result<Connection> {
        let candidates = self.resolve(address).await?;
        let share = self.limits().handshake_timeout / candidates.len().clamp(1, 4) as u32;
        let mut failure = None;
        for candidate in candidates {
            let dialled = timeout(share, self.host().dial(candidate)).await;
            match dialled.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(connection) => return Ok(connection),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        let error = failure.unwrap_or_else(|| io::ErrorKind::NotFound.into());
        Err(Error::io(format!("connect to {address}"), error))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("host", &self.host().identity().hostname)
            .field("settings", self.settings())
            .finish_non_exhaustive()
    }
}
