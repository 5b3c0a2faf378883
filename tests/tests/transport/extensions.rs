//! A transport and a channel written against the public API alone.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use softverbs_transport::extend::{
    BoxFuture, Carrier, Channel, Exchange, Link, Negotiation, Target, Transport,
};
use softverbs_transport::{Buffer, Context, Error, Result, Tensor};
use tokio::io::DuplexStream;

use crate::suite::run_simulated;
use crate::support::*;

/// A second connection, to a port that the accepting end names.
#[derive(Debug)]
struct SecondSocket;

impl Transport for SecondSocket {
    fn name(&self) -> &str {
        "second-socket"
    }

    fn connect<'a>(&'a self, negotiation: &'a Negotiation) -> BoxFuture<'a, Result<Link>> {
        let failed = |error| Error::io("open a second socket", error);
        Box::pin(async move {
            let host = negotiation.context().host();
            if negotiation.is_dialer() {
                let note = negotiation.recv().await?;
                let port = u16::from_le_bytes([note[0], note[1]]);
                let address = SocketAddr::new(negotiation.peer().address.ip(), port);
                return Ok(Link::new(host.dial(address).await.map_err(failed)?.stream));
            }
            let address = SocketAddr::new(negotiation.local_address().ip(), 0);
            let mut listener = host.listen(address).await.map_err(failed)?;
            negotiation.send(listener.address().port().to_le_bytes().to_vec())?;
            let connection = std::future::poll_fn(|cx| listener.poll_accept(cx)).await;
            Ok(Link::new(connection.map_err(failed)?.stream))
        })
    }
}

/// Stages a tensor in pieces over another channel, as one for a GPU would.
#[derive(Clone, Debug, Default)]
struct Staged {
    decline_after: Option<usize>,
    pieces: Arc<AtomicUsize>,
}

const PIECE: usize = 100_000;

impl Channel for Staged {
    fn name(&self) -> &str {
        "staged"
    }

    fn is_host_only(&self) -> bool {
        false
    }

    fn connect<'a>(&'a self, _: &'a Negotiation) -> BoxFuture<'a, Result<Arc<dyn Carrier>>> {
        Box::pin(async { Ok(Arc::new(self.clone()) as _) })
    }
}

impl Carrier for Staged {
    fn send<'a>(&'a self, tensor: Tensor, exchange: &'a Exchange) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let bytes = tensor.into_bytes().unwrap();
            for (piece, chunk) in bytes.chunks(PIECE).enumerate() {
                if self.decline_after == Some(piece) {
                    return Err(Error::Declined("out of staging buffers".into()));
                }
                exchange.lend(piece as u32, bytes.slice_ref(chunk));
                exchange.send("ready")?;
                exchange.recv().await;
            }
            Ok(())
        })
    }

    fn receive<'a>(
        &'a self,
        target: &'a mut Target,
        exchange: &'a Exchange,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            for piece in 0..target.remaining().div_ceil(PIECE) {
                exchange.recv().await;
                let buffer = Buffer::zeroed(target.remaining().min(PIECE))?;
                let staged = exchange.fetch(piece as u32, buffer).await?;
                target.unfilled()[..staged.len()].copy_from_slice(staged.bytes().unwrap());
                target.advance(staged.len());
                self.pieces.fetch_add(1, Ordering::Relaxed);
                exchange.send("taken")?;
            }
            Ok(())
        })
    }
}

/// Connects, and then swallows everything until told to fail.
#[derive(Clone, Debug, Default)]
struct BlackHole {
    refuses: Arc<AtomicBool>,
    far_ends: Arc<Mutex<Vec<DuplexStream>>>,
}

impl Transport for BlackHole {
    fn name(&self) -> &str {
        "black-hole"
    }

    fn connect<'a>(&'a self, negotiation: &'a Negotiation) -> BoxFuture<'a, Result<Link>> {
        Box::pin(async move {
            if self.refuses.load(Ordering::SeqCst) {
                if negotiation.is_dialer() {
                    std::future::pending::<()>().await;
                }
                return Err(Error::Unavailable("switched off".into()));
            }
            let (near, far) = tokio::io::duplex(1024);
            self.far_ends.lock().unwrap().push(far);
            Ok(Link::new(near))
        })
    }
}

#[test]
fn a_users_transport_passes_the_suite() {
    let settings = Context::builder().add_transport(0, SecondSocket);
    run_simulated(builtin("two-hosts"), settings, "second-socket", "rdma");
}

#[test]
fn a_users_channel_is_preferred_by_priority_and_can_decline() {
    simulate(builtin("two-hosts"), async |world| {
        let staged = Staged {
            decline_after: Some(2),
            ..Staged::default()
        };
        let pair = Pair::with(world, Context::builder().add_channel(500, staged.clone())).await;
        pair.assert_path("ibv + staged");
        stream(&pair.a, &pair.b, &[150_000, 350_000]).await.unwrap();
        assert_eq!(staged.pieces.load(Ordering::Relaxed), 4);
        let carried = pair.b.counters().bytes_by_channel;
        assert_eq!((carried["staged"], carried["rdma"]), (350_000, 500_000));
        assert_says(&pair.contexts[1].warnings()[0], &["out of staging buffers"]);
    });
}

#[test]
fn a_users_channel_survives_a_failover() {
    simulate(builtin("two-hosts"), async |world| {
        let settings = Context::builder().add_channel(0, Staged::default());
        let pair = Pair::with(world, settings.channel("staged")).await;
        inject(world, "port-down host=a after=60 for=100ms");
        pair.exchange(&[500_000, 8]).await;
        assert_eq!(pair.a.counters().failovers, 1);
    });
}

#[test]
fn what_only_one_end_has_is_passed_over() {
    simulate(builtin("two-hosts"), async |world| {
        let ends = [
            Context::builder().add_transport(900, SecondSocket),
            Context::builder(),
        ];
        let path = Pair::of(world, ends).await.unwrap().b.path();
        assert_eq!(
            path.why_not("second-socket"),
            Some("host b does not have it")
        );
    });
}

#[test]
fn a_transport_that_swallows_bytes_is_left_at_the_deadline() {
    simulate(builtin("two-hosts"), async |world| {
        let hole = BlackHole::default();
        let settings = Context::builder().add_transport(900, hole.clone());
        let pair = Pair::with(world, settings.clone()).await;
        assert_eq!(pair.a.path().transport, "black-hole");
        hole.refuses.store(true, Ordering::SeqCst);
        pair.exchange(&[8, 100_000]).await;
        assert_says(&pair.contexts[0].warnings()[0], &["delivered nothing"]);
        pair.wait_for_path("ibv + rdma").await;
        let path = Pair::with(world, settings).await.a.path();
        assert_eq!(
            path.why_not("black-hole"),
            Some("host b reports: switched off")
        );
    });
}

/// A transport or a channel with nothing but a name.
#[derive(Debug)]
struct Named(&'static str);

impl Transport for Named {
    fn name(&self) -> &str {
        self.0
    }

    fn connect<'a>(&'a self, _: &'a Negotiation) -> BoxFuture<'a, Result<Link>> {
        Box::pin(async { Err(Error::Declined("only a name".into())) })
    }
}

impl Channel for Named {
    fn name(&self) -> &str {
        self.0
    }

    fn connect<'a>(&'a self, _: &'a Negotiation) -> BoxFuture<'a, Result<Arc<dyn Carrier>>> {
        Box::pin(async { Err(Error::Declined("only a name".into())) })
    }
}

#[test]
fn what_is_part_of_the_pipe_cannot_be_replaced_and_the_rest_can() {
    simulate(builtin("two-hosts"), async |world| {
        for name in ["tcp", "basic", "cuda-ipc", "cuda-gdr", "cuda-staged"] {
            for settings in [
                Context::builder().add_transport(1, Named(name)),
                Context::builder().add_channel(1, Named(name)),
            ] {
                let error = settings.build(world.host("a")).unwrap_err();
                assert!(matches!(error, Error::Config { .. }), "{error}");
                assert_says(error, &[name, "cannot be replaced"]);
            }
        }
        let settings = Context::builder().add_transport(100, Named("ibv"));
        let pair = Pair::with(world, settings.add_channel(100, Named("rdma"))).await;
        for name in ["ibv", "rdma"] {
            assert_eq!(pair.a.path().why_not(name), Some("only a name"));
        }
    });
}
