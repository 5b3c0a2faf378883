//! What a reliable connection promises under any faults, checked in simulation.

use std::process::Command;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use softverbs_device::*;
use softverbs_emulator::{Scenario, Simulation};
use softverbs_tests::{rerun, seeded};

use crate::cases::{read, write};
use crate::rig::{Buffer, Endpoint, Rig, paused_runtime};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Send,
    Write,
    WriteImm,
    Read,
    FetchAdd,
    CompareSwap,
}

#[derive(Clone, Copy, Debug)]
struct Work {
    kind: Kind,
    length: usize,
    flags: SendFlags,
}

#[derive(Clone, Debug)]
struct Trial {
    seed: u64,
    faults: Vec<String>,
    first_psn: u32,
    depth: u8,
    /// Whether the receives are posted only after the sends.
    late_receives: bool,
    work: Vec<Work>,
}

fn work() -> impl Strategy<Value = Work> {
    use Kind::*;

    let kind = prop::sample::select(&[Send, Write, WriteImm, Read, FetchAdd, CompareSwap]);
    let length =
        prop_oneof![4 => 1..1500_usize, 1 => Just(256), 1 => Just(512), 1 => 20_000..40_000_usize];
    (
        kind,
        length,
        prop::bool::weighted(0.7),
        prop::bool::weighted(0.1),
    )
        .prop_map(|(kind, length, signalled, fenced)| {
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::SIGNALED, signalled);
            flags.set(SendFlags::FENCE, fenced);
            let length = if matches!(kind, FetchAdd | CompareSwap) {
                8
            } else {
                length
            };
            Work {
                kind,
                length,
                flags,
            }
        })
}

/// A rule that strikes packets, as `trigger` says.
fn fault(trigger: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let action = prop::sample::select(&[
        "drop",
        "drop",
        "duplicate",
        "reorder",
        "corrupt",
        "delay by=300us",
        "delay by=6ms",
    ]);
    let target = prop::sample::select(&[
        "",
        "",
        "host=a",
        "host=b",
        "opcode=ACKNOWLEDGE",
        "opcode=READ",
    ]);
    (action, target, trigger)
        .prop_map(|(action, target, trigger)| format!("{action} {target} {trigger}"))
}

fn trial(faults: impl Strategy<Value = Vec<String>>) -> impl Strategy<Value = Trial> {
    let psn = prop_oneof![0..1_u32 << 24, 0xff_ffc0..1_u32 << 24];
    let work = prop::collection::vec(work(), 1..24);
    (any::<u64>(), faults, psn, 1..=4_u8, any::<bool>(), work).prop_map(
        |(seed, faults, first_psn, depth, late_receives, mut work)| {
            work.last_mut().unwrap().flags |= SendFlags::SIGNALED;
            Trial {
                seed,
                faults,
                first_psn,
                depth,
                late_receives,
                work,
            }
        },
    )
}

fn random_faults() -> impl Strategy<Value = Vec<String>> {
    let chance = (1..=50).prop_map(|percent| format!("probability=0.{percent:02}"));
    let for_good = (0..100).prop_map(|packets| format!("after={packets}"));
    prop::collection::vec(fault(prop_oneof![5 => chance, 1 => for_good]), 1..4)
}

/// One request, with memory of its own at both ends.
struct Job<'a> {
    work: Work,
    local: Buffer<'a>,
    remote: Buffer<'a>,
    /// How many atomics come before it, each of which raises the counter by one.
    count: u64,
}

impl Job<'_> {
    fn is_atomic(&self) -> bool {
        matches!(self.work.kind, Kind::FetchAdd | Kind::CompareSwap)
    }

    fn needs_receive(&self) -> bool {
        matches!(self.work.kind, Kind::Send | Kind::WriteImm)
    }

    fn operation(&self, id: u64, counter: Remote) -> Operation {
        let (remote, imm) = (self.remote.remote(0), Some(id as u32));
        match self.work.kind {
            Kind::Send => Operation::Send { imm },
            Kind::Write => write(remote),
            Kind::WriteImm => Operation::Write { remote, imm },
            Kind::Read => read(remote),
            Kind::FetchAdd => Operation::FetchAdd {
                remote: counter,
                add: 1,
            },
            Kind::CompareSwap => Operation::CompareSwap {
                remote: counter,
                compare: self.count,
                swap: self.count + 1,
            },
        }
    }

    fn assert_done(&self, id: u64) {
        if self.is_atomic() {
            assert_eq!(self.local.word(0), self.count, "atomic {id}");
        } else {
            let expected = crate::rig::pattern(id, self.work.length);
            assert!(
                self.local.bytes() == expected && self.remote.bytes() == expected,
                "work {id}"
            );
        }
    }
}

fn jobs<'a>(rig: &'a Rig, work: &[Work]) -> Vec<Job<'a>> {
    let mut count = 0;
    let job = |(id, work): (u64, &Work)| {
        let job = Job {
            work: *work,
            local: rig.a.buffer(work.length),
            remote: rig.b.buffer(work.length),
            count,
        };
        if work.kind == Kind::Read {
            job.remote
        } else {
            job.local
        }
        .filled(id);
        count += u64::from(job.is_atomic());
        job
    };
    (0..).zip(work).map(job).collect()
}

/// Checks the order of the send completions, and says how much work succeeded.
async fn successes(sender: &Endpoint<'_>, jobs: &[Job<'_>]) -> usize {
    let mut next = 0;
    while next < jobs.len() {
        let completion = sender.sent().await;
        let id = completion.id as usize;
        let is_signalled = |job: &Job<'_>| job.work.flags.contains(SendFlags::SIGNALED);
        assert!(
            id >= next && !jobs[next..id].iter().any(is_signalled),
            "{id} came for {next}"
        );
        if completion.status != Status::Success {
            assert_eq!(
                completion.status,
                Status::RetryExceeded,
                "{:?}",
                sender.explain()
            );
            for flushed in id + 1..jobs.len() {
                let completion = sender.sent().await;
                assert_eq!(
                    (completion.id, completion.status),
                    (flushed as u64, Status::Flushed)
                );
            }
            return id;
        }
        assert!(is_signalled(&jobs[id]));
        // The memory must be right at the moment of the completion.
        (next..=id).for_each(|id| jobs[id].assert_done(id as u64));
        next = id + 1;
    }
    next
}

/// Checks every promise, and gives the simulation and whether all the work succeeded.
async fn check(trial: &Trial) -> (Simulation, bool) {
    let add =
        |scenario: Scenario, rule: &String| scenario.with_fault(rule.parse().unwrap()).unwrap();
    let scenario = trial
        .faults
        .iter()
        .fold(Scenario::builtin("two-hosts").unwrap(), add);
    let simulation = Simulation::new(scenario, trial.seed).traced();
    let rig = Rig::within(&simulation);
    let (a, b) = rig.pair_with(QpType::Rc, |attr| {
        (attr.sq_psn, attr.rq_psn, attr.path_mtu) = (trial.first_psn, trial.first_psn, Mtu::B256);
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (trial.depth, trial.depth);
        (attr.timeout, attr.min_rnr_timer) = (10, 14);
    });
    let (jobs, counter) = (jobs(&rig, &trial.work), rig.b.buffer(8));
    let receivers = || (0..).zip(&jobs).filter(|(_, job)| job.needs_receive());
    let post_receives = || receivers().for_each(|(id, job)| b.recv(id, &job.remote.all()));
    if !trial.late_receives {
        post_receives();
    }
    for (id, job) in (0..).zip(&jobs) {
        let (operation, sges) = (job.operation(id, counter.remote(0)), job.local.all());
        a.try_post(&[SendRequest::new(id, operation, &sges).flags(job.work.flags)])
            .unwrap();
    }
    if trial.late_receives {
        tokio::time::sleep(std::time::Duration::from_millis(3)).await;
        post_receives();
    }
    // A duplicate would take this receive.
    b.recv(u64::MAX, &rig.b.buffer(40_000).all());

    let done = successes(&a, &jobs).await;
    crate::rig::settle().await;
    assert_eq!(rig.a.try_poll(a.init.send_cq), None);
    assert_eq!(b.state(), QpState::Rts, "{:?}", b.explain());

    // Work that failed at the sender may still have been carried out, but only once and in order.
    let mut expected = receivers();
    while let Some(received) = rig.b.try_poll(b.init.recv_cq) {
        let (id, job) = expected.next().expect("a message arrived twice");
        assert_eq!(
            (received.id, received.imm.into(), received.status),
            (id, id, Status::Success)
        );
        assert_eq!(received.byte_len as usize, job.work.length);
        job.assert_done(id);
    }
    assert!(
        expected.all(|(id, _)| id >= done as u64),
        "a message that succeeded did not arrive"
    );
    let atomics = |jobs: &[Job<'_>]| jobs.iter().filter(|job| job.is_atomic()).count() as u64;
    assert!((atomics(&jobs[..done])..=atomics(&jobs)).contains(&counter.word(0)));
    (simulation, done == jobs.len())
}

#[test]
fn work_completes_once_and_in_order_or_fails_and_flushes_in_order() {
    proptest!(seeded(128), |(trial in trial(random_faults()))| {
        paused_runtime().block_on(check(&trial));
    });
}

#[test]
fn faults_fewer_than_the_retries_are_survived() {
    let once = (1..60).prop_map(|packet| format!("nth={packet}"));
    proptest!(seeded(128), |(trial in trial(prop::collection::vec(fault(once), 1..4)))| {
        prop_assert!(paused_runtime().block_on(check(&trial)).1);
    });
}

fn trace(seed: u64) -> String {
    let faults = ["drop", "duplicate", "reorder", "corrupt"]
        .map(|action| format!("{action} probability=0.05"));
    let strategy =
        trial(Just(faults.to_vec())).prop_filter("too short", |trial| trial.work.len() > 16);
    let mut trial = strategy
        .new_tree(&mut TestRunner::deterministic())
        .unwrap()
        .current();
    trial.seed = seed;
    paused_runtime().block_on(check(&trial)).0.trace()
}

#[test]
#[ignore = "the other half of the_same_seed_gives_the_same_trace_in_another_process"]
fn print_a_trace() {
    let trace = trace(7);
    assert!(trace.lines().count() > 32, "{trace}");
    println!("<{trace}>");
}

#[test]
fn the_same_seed_gives_the_same_trace_in_another_process() {
    let theirs = rerun(
        &mut Command::new("env"),
        &["print_a_trace", "--show-output"],
    );
    assert!(theirs.contains(&format!("<{}>", trace(7))));
    assert_ne!(trace(7), trace(8));
}
