//! Pipes of every transport: a huge message, many messages, none at all, and valgrind.

use std::time::Duration;

use softverbs_emulator::Fabric;
use softverbs_transport::{
    Builder, Bytes, Context, Limits, Listener, Message, Pipe, Result, TRANSPORTS,
};
use tokio::runtime::Runtime;

use crate::process::alone;
use crate::queues::{share_a_cq, there_and_back};
use crate::usage::{cpu_time, resident_bytes, show_scaling};
use crate::{pattern, two_hosts};

pub(crate) fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

/// The processes may outnumber the cores many times over.
pub(crate) fn patient() -> Builder {
    let mut limits = Limits::default();
    limits.handshake_timeout *= 10;
    limits.deadline *= 10;
    Context::builder().limits(limits)
}

/// Within one process too, `shm` is to copy its tensors as it does between two.
pub(crate) fn demanding(transport: &str) -> Builder {
    patient()
        .transport(transport)
        .exclude("in-process", "the test wants copies")
}

pub(crate) async fn connect(dialer: &Context, listener: &Listener) -> Result<[Pipe; 2]> {
    let dialled = dialer.connect(listener.address()).await?;
    Ok([dialled, listener.accept().await?])
}

async fn pair(fabric: &Fabric, transport: &str) -> [Pipe; 2] {
    let context = || {
        demanding(transport)
            .build(fabric.host("a").unwrap())
            .unwrap()
    };
    let listener = context().listen("127.0.0.1:0").await.unwrap();
    connect(&context(), &listener).await.unwrap()
}

/// Messages of all sizes, a few of them large.
pub(crate) fn message(label: u64) -> Message {
    let size = [8, 100, 5000, 0, 70_000, 900, 300_000][label as usize % 7];
    Message::new()
        .metadata(label.to_string())
        .tensor(pattern(label, size))
}

pub(crate) async fn stream([sender, receiver]: &[Pipe; 2], count: usize) -> Result<()> {
    let sending = async {
        for label in 0..count as u64 {
            sender.send(message(label)).await?;
        }
        sender.flush().await
    };
    let receiving = async {
        for label in 0..count as u64 {
            assert!(receiver.recv().await? == message(label), "a wrong byte");
        }
        Ok(())
    };
    tokio::try_join!(sending, receiving).map(drop)
}

#[test]
#[ignore = "load; needs 9 GiB of memory at worst"]
fn a_message_over_4_gib_arrives_whole() {
    const SIZE: usize = (4 << 30) + 12_345;
    alone(&[], || {
        // Mostly untouched zeros, which take no memory.
        let mut tensor = vec![0; SIZE];
        for offset in (0..SIZE - 8).step_by((8 << 20) + 1).chain([SIZE - 8]) {
            tensor[offset..][..8].copy_from_slice(&(!offset).to_le_bytes());
        }
        let (fabric, runtime, tensor) = (two_hosts(), runtime(), Bytes::from(tensor));
        for &transport in TRANSPORTS {
            let pipes = runtime.block_on(pair(&fabric, transport));
            show_scaling(&format!("bytes over {}", pipes[0].path()), SIZE, |size| {
                let message = Message::new().tensor(tensor.slice(..size));
                runtime.block_on(pipes[0].send(message.clone())).unwrap();
                assert!(
                    runtime.block_on(pipes[1].recv()).unwrap() == message,
                    "a wrong byte"
                );
            });
            assert_eq!(pipes[1].counters().failovers, 0);
        }
    });
}

#[test]
#[ignore = "load"]
fn memory_does_not_grow_with_the_messages_sent() {
    alone(&[], || {
        let (fabric, runtime) = (two_hosts(), runtime());
        for &transport in TRANSPORTS {
            let (pipes, mut resident) = (runtime.block_on(pair(&fabric, transport)), Vec::new());
            show_scaling(&format!("messages over {transport}"), 5000, |count| {
                runtime.block_on(stream(&pipes, count)).unwrap();
                resident.push(resident_bytes());
            });
            // A pipe may hold 16 MiB of the 270 that go through it.
            assert!(resident[1] < resident[0] + (24 << 20), "{resident:?}");
        }
    });
}

#[test]
#[ignore = "load"]
fn idle_devices_and_pipes_use_no_cpu() {
    const IDLE: Duration = Duration::from_secs(5);
    alone(&[], || {
        let (fabric, runtime) = (two_hosts(), runtime());
        let connect = |transport: &&str| runtime.block_on(pair(&fabric, transport));
        let pairs = Vec::from_iter(TRANSPORTS.iter().map(connect));
        let use_all = || {
            pairs
                .iter()
                .for_each(|pipes| runtime.block_on(stream(pipes, 20)).unwrap())
        };
        use_all();
        let used = cpu_time(|| runtime.block_on(async { tokio::time::sleep(IDLE).await }));
        println!("six pipe ends and their devices, idle for {IDLE:?}: {used:.2?} of CPU");
        assert!(used < IDLE / 100);
        use_all();
    });
}

#[test]
#[ignore = "needs valgrind"]
fn the_unsafe_code_is_clean_under_valgrind() {
    let valgrind = [
        "valgrind",
        "--quiet",
        "--error-exitcode=99",
        "--fair-sched=yes",
        "--leak-check=full",
        "--show-leak-kinds=definite",
        "--errors-for-leak-kinds=definite",
    ];
    alone(&valgrind, || {
        let (fabric, runtime) = (two_hosts(), runtime());
        there_and_back(&fabric, 3, 70_001, || {});
        share_a_cq(&fabric, 2, 20);
        for &transport in TRANSPORTS {
            runtime.block_on(async {
                let pipes = pair(&fabric, transport).await;
                stream(&pipes, 14).await.unwrap();
                // The pipes go while the buffers of a transfer are lent.
                pipes[0].send(message(6)).await.unwrap();
                let incoming = pipes[1].recv_descriptor().await.unwrap();
                let buffer = vec![0; incoming.descriptor().tensors[0].len];
                _ = tokio::time::timeout(Duration::ZERO, incoming.read_into([buffer])).await;
            });
        }
    });
}
