//! Forcing an order of events in simulation.

use std::future::poll_fn;
use std::time::Duration;

use softverbs_device::*;
use softverbs_emulator::Rule;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::*;
use crate::rig::settle;

fn two_hosts() -> (Simulation, Cluster) {
    let simulation = Simulation::new(scenario("two-hosts", &[]), 1);
    (simulation.clone(), Cluster::Simulated(simulation))
}

async fn streams(a: &dyn Host, b: &dyn Host) -> (Box<dyn Stream>, Box<dyn Stream>) {
    let mut listener = b.listen("0.0.0.0:7000".parse().unwrap()).await.unwrap();
    let dialled = a.dial(a.resolve("b:7000").await.unwrap()[0]).await.unwrap();
    let accepted = poll_fn(|cx| listener.poll_accept(cx)).await.unwrap();
    (dialled.stream, accepted.stream)
}

#[tokio::test(start_paused = true)]
async fn a_held_acknowledgement_lets_the_reply_come_first() {
    let (simulation, cluster) = two_hosts();
    let (a, b) = cluster.nics();
    let (from, to) = reliable(&a, &b, 19);
    simulation
        .inject(Rule::hold_packet().host("b").opcode("ACKNOWLEDGE"))
        .unwrap();
    from.recv(1, &a.buffer(8).all());
    to.recv(2, &b.buffer(8).all());
    from.post(3, SEND, &a.buffer(8).all());
    to.received().await;
    to.post(4, SEND, &b.buffer(8).all());
    from.received().await;
    from.completes_nothing().await;
    assert_eq!(simulation.held(), 1);
    simulation.release();
    assert_eq!((from.sent().await.id, simulation.held()), (3, 0));
}

#[tokio::test(start_paused = true)]
async fn a_held_completion_keeps_later_ones_behind_it() {
    let (simulation, cluster) = two_hosts();
    let (a, b) = cluster.nics();
    let (from, to) = reliable(&a, &b, 19);
    simulation
        .inject(Rule::hold_completion().opcode("RECV").nth(1))
        .unwrap();
    for id in 1..=2 {
        to.recv(id, &b.buffer(8).all());
        assert_eq!(from.run(SEND, &a.buffer(8).all()).await, Status::Success);
    }
    to.completes_nothing().await;
    assert!(simulation.held() > 0);
    simulation.release();
    assert_eq!([to.received().await.id, to.received().await.id], [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_held_handshake_message_arrives_late_and_in_order() {
    let (simulation, cluster) = two_hosts();
    let (a, b) = (cluster.host("a"), cluster.host("b"));
    let (mut near, mut far) = streams(&a, &b).await;
    simulation
        .inject(Rule::hold_handshake().to("b").nth(2))
        .unwrap();
    for byte in 1..=3 {
        near.write_u8(byte).await.unwrap();
    }
    far.write_u8(9).await.unwrap();
    assert_eq!(
        (far.read_u8().await.unwrap(), near.read_u8().await.unwrap()),
        (1, 9)
    );
    assert!(
        timeout(Duration::from_secs(60), far.read_u8())
            .await
            .is_err()
    );
    assert!(simulation.held() > 0);
    simulation.release();
    assert_eq!(far.read_u16().await.unwrap(), 0x0203);
}

#[tokio::test(start_paused = true)]
async fn a_crashed_host_is_silent_and_restarts_with_nothing() {
    let (simulation, cluster) = two_hosts();
    let (a, b) = cluster.nics();
    let (from, to) = reliable(&a, &b, 14);
    let (mut near, _far) = streams(&*a.host, &*b.host).await;
    let (data, old) = (a.buffer(8).filled(1), b.buffer(8));
    let (remote, imm) = (old.remote(0), None);
    simulation.crash("b");
    let stale = Operation::Write { remote, imm };
    assert_eq!(from.run(stale, &data.all()).await, Status::RetryExceeded);
    assert!(old.is_untouched() && near.read_u8().await.is_err());
    assert!(b.device.alloc_pd().is_err());

    let restarted = cluster.nic("b");
    let fresh = restarted.buffer(8);
    let (from, new) = reliable(&a, &restarted, 14);
    assert_ne!(new.number, to.number);
    assert_eq!(from.run(stale, &data.all()).await, Status::RemoteAccess);
    assert!(fresh.is_untouched());
    reaches(&a, &restarted).await;
}

#[tokio::test(start_paused = true)]
async fn an_injected_rule_is_checked_and_counts_from_its_injection() {
    let (simulation, cluster) = two_hosts();
    let a = cluster.nic("a");
    assert!(simulation.inject(Rule::drop().host("c")).is_err());
    tokio::time::sleep(Duration::from_secs(5)).await;
    simulation
        .inject(Rule::port_down().host("A").at(Duration::from_secs(1)))
        .unwrap();
    settle().await;
    assert_eq!(a.events(), []);
    a.event(EventKind::PortError).await;
}
