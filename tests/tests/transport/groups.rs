//! Ranks that meet, agree and reach each other.

use std::future::Future;

use softverbs_emulator::Simulation;
use softverbs_transport::{Builder, Context, Error, Group, Launch, Message, Result};
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::support::{MS, SECOND, assert_says, builtin, numbered, simulate, simulate_seed, twins};

const ADDRESS: &str = "a:7000";

/// Runs each future as a task, and gives their values in order.
pub(crate) async fn together<T: Send + 'static>(
    futures: impl IntoIterator<Item = impl Future<Output = T> + Send + 'static>,
) -> Vec<T> {
    let tasks: Vec<_> = futures.into_iter().map(tokio::spawn).collect();
    let mut values = Vec::new();
    for task in tasks {
        values.push(task.await.unwrap());
    }
    values
}

fn rank(
    world: &Simulation,
    host: &str,
    settings: Builder,
    launch: Launch,
) -> impl Future<Output = Result<Group>> + use<> {
    let context = settings.build(world.host(host)).unwrap();
    async move { Group::join(&context, launch).await }
}

/// Starts a rank on each host but those named `-`.
async fn join(world: &Simulation, hosts: &[&str]) -> Vec<Result<Group>> {
    let present = hosts.iter().enumerate().filter(|(_, host)| **host != "-");
    together(present.map(|(number, host)| {
        let launch = Launch::new(number, hosts.len(), ADDRESS);
        rank(world, host, Context::builder(), launch)
    }))
    .await
}

/// Each rank sends to those that are these distances ahead, and gives the transports it used.
async fn pass_around(group: Result<Group>, distances: &[usize]) -> Vec<String> {
    let group = group.unwrap();
    let (rank, size) = (group.rank(), group.size());
    let mut transports = Vec::new();
    for distance in distances {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        let pipe = group.pipe(to).await.unwrap();
        pipe.send(numbered(rank, 100)).await.unwrap();
        let received = group.pipe(from).await.unwrap().recv().await.unwrap();
        assert_eq!(received, numbered(from, 100));
        transports.push(pipe.path().transport);
    }
    group.close().await.unwrap();
    transports
}

#[test]
fn one_rank_without_a_port_turns_rdma_off_for_all() {
    for (scenario, reason) in [
        ("one-node-no-port", "DOWN"),
        ("one-node-no-driver", "ENOSYS"),
    ] {
        simulate(builtin(scenario), async |world| {
            let groups = join(world, &["a", "b", "c"]).await;
            let decision = groups[0].as_ref().unwrap().decision().clone();
            assert!(!decision.use_rdma);
            assert_eq!(decision.at_fault.len(), 1);
            assert_says(&decision, &["rank 1 on host b", reason]);
            assert!(groups.iter().flatten().all(|it| *it.decision() == decision));
            // Hosts a and c could have used it between themselves.
            let path = groups[0].as_ref().unwrap().pipe(2).await.unwrap().path();
            assert_eq!(path.why_not("ibv"), Some(&*decision.to_string()));
            let used = together(groups.into_iter().map(|it| pass_around(it, &[1, 2]))).await;
            assert_eq!(used.concat(), ["tcp"; 6]);
        });
    }
}

#[test]
fn ranks_with_many_reasons_to_do_without_rdma_still_have_pipes() {
    let device = |n| format!("[[host.device]]\nname = 'softverbs{n}'\ndevice_node = false\n");
    simulate(
        twins(&String::from_iter((0..16).map(device))),
        async |world| {
            let groups = join(world, &["a", "b", "a", "b"]).await;
            let used = together(groups.into_iter().map(|it| pass_around(it, &[1]))).await;
            assert_eq!(used.concat(), ["tcp"; 4]);
        },
    );
}

#[test]
fn thirty_two_healthy_ranks_all_use_rdma() {
    simulate(builtin("two-hosts"), async |world| {
        let groups = join(world, &["a", "b"].repeat(16)).await;
        assert!(groups.iter().flatten().all(|it| it.decision().use_rdma));
        let used = together(groups.into_iter().map(|it| pass_around(it, &[1]))).await;
        assert_eq!(used.concat(), ["ibv"; 32]);
    });
}

#[test]
fn a_rank_whose_settings_rule_rdma_out_decides_for_all() {
    simulate(builtin("two-hosts"), async |world| {
        let settings = [
            Context::builder(),
            Context::builder().exclude("ibv", "policy"),
        ];
        let ranks = settings.into_iter().zip(["a", "b"]).enumerate();
        let ranks = ranks.map(|(n, (it, host))| rank(world, host, it, Launch::new(n, 2, ADDRESS)));
        for group in together(ranks).await {
            assert_says(group.unwrap().decision(), &["rank 1", "policy"]);
        }
    });
}

#[test]
fn two_ranks_that_ask_at_about_the_same_time_get_one_pipe() {
    for (seed, lag) in (0..8).zip([0, 0, 1, 1, 2, 3, 5, 8]) {
        simulate_seed(builtin("two-hosts"), seed, async |world| {
            crate::support::inject(world, "delay by=1ms");
            let groups = join(world, &["a", "b"]).await.into_iter().zip(seed..);
            together(groups.map(|(group, turn)| async move {
                sleep(MS * lag * (turn % 2) as u32).await;
                pass_around(group, &[1, 1]).await
            }))
            .await;
        });
    }
}

#[test]
fn ranks_that_never_come_are_named_by_all_that_do() {
    simulate(builtin("two-hosts"), async |world| {
        for outcome in join(world, &["a", "-", "b", "-", "-", "-", "b"]).await {
            let error = outcome.unwrap_err();
            assert_says(
                &error,
                &["ranks 1, 3-5 did not arrive at a:7000 within 60s"],
            );
            assert!(matches!(error, Error::MissingRanks { ranks, .. } if ranks == [1, 3, 4, 5]));
        }
        assert_eq!(world.now().as_secs(), 60);
        let error = join(world, &["-", "b"]).await.remove(0).unwrap_err();
        assert_says(error, &["rank 0 did not arrive", "refused"]);
    });
}

#[test]
fn rank_0_may_come_last() {
    simulate(builtin("two-hosts"), async |world| {
        let place = |number, host| {
            rank(
                world,
                host,
                Context::builder(),
                Launch::new(number, 2, ADDRESS),
            )
        };
        let early = tokio::spawn(place(1, "b"));
        sleep(50 * SECOND).await;
        assert_eq!(place(0, "a").await.unwrap().members()[1].host, "b");
        assert_eq!(early.await.unwrap().unwrap().rank(), 1);
    });
}

#[test]
fn strangers_and_other_jobs_do_not_spoil_the_meeting() {
    simulate(builtin("two-hosts"), async |world| {
        let start = |host, launch| rank(world, host, Context::builder(), launch);
        let first = tokio::spawn(start("a", Launch::new(0, 3, ADDRESS)));
        let second = tokio::spawn(start("b", Launch::new(1, 3, ADDRESS)));
        sleep(SECOND).await;

        let stranger = Context::new(world.host("b")).unwrap();
        let address = stranger.host().resolve(ADDRESS).await.unwrap()[0];
        let mut raw = stranger.host().dial(address).await.unwrap();
        raw.stream
            .write_all(b"GET / HTTP/1.1\r\n\r\n")
            .await
            .unwrap();
        let _silent = stranger.connect(ADDRESS).await.unwrap();
        let talkative = stranger.connect(ADDRESS).await.unwrap();
        talkative.send(Message::new().payload("{}")).await.unwrap();

        let mut other_job = Launch::new(2, 3, ADDRESS);
        other_job.job = "other".into();
        let refused = [
            (other_job, "another job"),
            (Launch::new(2, 4, ADDRESS), "has 3 ranks, not 4"),
            (Launch::new(1, 3, ADDRESS), "rank 1 already"),
            (Launch::new(0, 3, ADDRESS), "SOFTVERBS_RENDEZVOUS"),
        ];
        for (launch, reason) in refused {
            assert_says(start("a", launch).await.unwrap_err(), &[reason]);
        }
        let third = start("b", Launch::new(2, 3, ADDRESS)).await;
        let groups = [first.await.unwrap(), second.await.unwrap(), third];
        assert!(groups.iter().all(Result::is_ok), "{groups:?}");
    });
}

#[test]
fn a_rank_that_dies_is_named_when_the_others_close() {
    simulate(builtin("one-node-no-port"), async |world| {
        let mut groups = join(world, &["a", "b", "c"]).await;
        let _dead = groups.pop();
        world.crash("c");
        for outcome in together(groups.into_iter().map(|it| it.unwrap().close())).await {
            assert_says(outcome.unwrap_err(), &["rank 2 has left"]);
        }
    });
}

#[test]
fn ranks_advertise_only_addresses_that_the_others_reach() {
    simulate(builtin("unreachable-interface"), async |world| {
        let groups = join(world, &["a", "b"]).await;
        let pipe = groups[1].as_ref().unwrap().pipe(0).await.unwrap();
        assert_eq!(pipe.peer().address.ip().to_string(), "192.0.2.1");
    });
}

#[test]
fn a_group_of_one_has_no_peers() {
    simulate(builtin("default"), async |world| {
        let group = join(world, &["a"]).await.remove(0).unwrap();
        for rank in [0, 1] {
            assert_says(group.pipe(rank).await.unwrap_err(), &["has no peer"]);
        }
        group.close().await.unwrap();
    });
}
