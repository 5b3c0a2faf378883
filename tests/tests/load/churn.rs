//! Processes killed at random while the others carry on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use softverbs_emulator::{Fabric, Scenario};
use softverbs_transport::{Context, Error, Pipe, TRANSPORTS};
use tokio::task::JoinHandle;

use crate::pipes::{demanding, message, patient, runtime};
use crate::process::{Worker, alone, home, role, say, this_test};
use crate::usage::{descriptors, resident_bytes};
use crate::{fabric_of, pattern};

const WORKERS: usize = 6;

/// So few QPs that they run out unless those of the dead come back.
const SCENARIO: &str = r#"
[[host]]
name = "a"

[[host.device]]
name = "softverbs0"
limits = { max_qp = 12 }

[[fault]]
action = "drop"
probability = 0.002
"#;

async fn echo() {
    let context = patient().build(home()).unwrap();
    let listener = context.listen("127.0.0.1:0").await.unwrap();
    say(&listener.address().to_string());
    let pipe = listener.accept_or_fail().await.unwrap();
    while let Ok(message) = pipe.recv().await {
        _ = pipe.send(message).await;
    }
}

/// A worker, and the task that keeps it busy.
struct Client {
    worker: Worker,
    pipe: Pipe,
    is_killed: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

async fn keep_busy(pipe: &Pipe) -> Result<(), Error> {
    for label in 0.. {
        pipe.send(message(label)).await?;
        assert!(pipe.recv().await? == message(label), "a wrong byte");
    }
    Ok(())
}

impl Client {
    async fn start(fabric: &Fabric, context: &Context) -> Self {
        let mut worker = Worker::start(fabric, this_test("echo", &[]));
        let pipe = context.connect(worker.hear()).await.unwrap();
        let is_killed = Arc::new(AtomicBool::new(false));
        let (busy, was_killed) = (pipe.clone(), is_killed.clone());
        let task = tokio::spawn(async move {
            let error = keep_busy(&busy).await.unwrap_err();
            assert!(was_killed.load(SeqCst), "a bystander failed: {error}");
            assert!(matches!(error, Error::PeerLost { .. }), "{error:?}");
        });
        Self {
            worker,
            pipe,
            is_killed,
            task,
        }
    }

    /// Gives how many messages it had echoed.
    async fn kill(mut self) -> u64 {
        self.is_killed.store(true, SeqCst);
        self.worker.kill();
        self.task.await.unwrap();
        self.pipe.counters().messages_received
    }
}

/// Kills and replaces workers for as long as `goes_on` says, which is told the number of kills.
async fn churn(goes_on: impl Fn(usize) -> bool) {
    let fabric = fabric_of(Scenario::parse(SCENARIO).unwrap());
    let host = fabric.host("a").unwrap();
    let context = |transport: &&str| demanding(transport).build(host.clone()).unwrap();
    let contexts = Vec::from_iter(TRANSPORTS.iter().map(context));
    let mut clients = Vec::new();
    // The first of each transport is never killed.
    for context in contexts.iter().cycle().take(WORKERS) {
        clients.push(Client::start(&fabric, context).await);
    }
    let (mut samples, mut echoed) = (Vec::new(), 0);
    while goes_on(samples.len()) {
        let dice = pattern(samples.len() as u64, 6);
        tokio::time::sleep(Duration::from_micros(u64::from(dice[2]) * 400)).await;
        let victim =
            clients.remove(contexts.len() + usize::from(dice[3]) % (WORKERS - contexts.len()));
        let transport = TRANSPORTS
            .iter()
            .position(|name| *name == victim.pipe.path().transport);
        echoed += victim.kill().await;
        clients.push(Client::start(&fabric, &contexts[transport.unwrap()]).await);
        samples.push((resident_bytes(), descriptors().len()));
    }
    for client in clients {
        echoed += client.kill().await;
    }

    let least = |samples: &[(usize, usize)]| {
        samples.iter().fold((usize::MAX, usize::MAX), |least, it| {
            (least.0.min(it.0), least.1.min(it.1))
        })
    };
    let quarter = samples.len() / 4;
    let (early, late) = (
        least(&samples[quarter..2 * quarter]),
        least(&samples[3 * quarter..]),
    );
    println!(
        "{} kills, {echoed} messages echoed; bytes and descriptors held: {early:?} in the second quarter, {late:?} in the last",
        samples.len()
    );
    assert!(late.0 < early.0 + (8 << 20) && late.1 <= early.1, "a leak");
}

fn run(goes_on: impl Fn(usize) -> bool) {
    if role().is_some_and(|role| role == "echo") {
        return runtime().block_on(echo());
    }
    alone(&[], || runtime().block_on(churn(goes_on)));
}

#[test]
#[ignore = "load"]
fn processes_are_killed_at_random_while_others_carry_on() {
    run(|kills| kills < 60);
}

#[test]
#[ignore = "takes ten minutes"]
fn memory_stays_flat_over_a_soak() {
    let start = Instant::now();
    run(|_| start.elapsed() < Duration::from_secs(600));
}
