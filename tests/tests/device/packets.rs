//! What shows only on the wire or on a virtual clock: how many packets, and when.

use std::time::Duration;

use softverbs_device::{Mtu, QpState, QpType, Status};
use softverbs_emulator::{Scenario, Simulation};
use tokio::time::{Instant, sleep};

use crate::cases::{SEND, read, write};
use crate::rig::Rig;

fn simulate(faults: &[&str]) -> (Simulation, Rig) {
    let simulation = Simulation::new(Scenario::builtin("two-hosts").unwrap(), 1);
    for rule in faults {
        simulation.inject(rule.parse().unwrap()).unwrap();
    }
    let rig = Rig::within(&simulation);
    (simulation, rig)
}

#[tokio::test(start_paused = true)]
async fn a_silent_peer_gets_one_try_more_than_the_retry_count_a_timeout_apart() {
    for (retry_cnt, tries) in [(0, 1), (6, 7), (7, 8)] {
        let (simulation, rig) = simulate(&[]);
        let (a, b) = rig.pair_with(QpType::Rc, |attr| {
            (attr.timeout, attr.retry_cnt) = (14, retry_cnt)
        });
        rig.b.device.destroy_qp(b.qp).unwrap();
        let start = Instant::now();
        assert_eq!(a.run(SEND, &[]).await, Status::RetryExceeded);
        assert_eq!(simulation.report().packets_sent, tries);
        // 4.096 µs times 2 to the 14th is 67.1 ms.
        let each = start.elapsed().as_millis() as u64 / tries;
        assert!((67..=69).contains(&each), "{each} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_is_not_ready_gets_one_try_more_than_the_rnr_count() {
    for (rnr_retry, tries) in [(0, 1), (2, 3)] {
        let (simulation, rig) = simulate(&[]);
        let (a, _b) = rig.pair_with(QpType::Rc, |attr| attr.rnr_retry = rnr_retry);
        assert_eq!(a.run(SEND, &[]).await, Status::RnrRetryExceeded);
        assert_eq!(
            simulation.report().packets_sent,
            2 * tries,
            "each try and its NAK"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_acknowledgement_covers_many_packets() {
    let (simulation, rig) = simulate(&[]);
    let (a, _b) = rig.pair_with(QpType::Rc, |attr| attr.path_mtu = Mtu::B256);
    let (source, target) = (rig.a.buffer(160 * 256), rig.b.buffer(160 * 256));
    assert_eq!(
        a.run(write(target.remote(0)), &source.all()).await,
        Status::Success
    );
    assert!((161..=180).contains(&simulation.report().packets_sent));
}

#[tokio::test(start_paused = true)]
async fn a_gap_draws_a_nak_and_the_sender_goes_back_to_it_at_once() {
    let (simulation, rig) = simulate(&["drop host=a nth=4"]);
    // With no timeout, only the NAK can start the retry.
    let (a, _b) = rig.pair_with(QpType::Rc, |attr| {
        (attr.path_mtu, attr.timeout) = (Mtu::B256, 0)
    });
    let (source, target) = (rig.a.buffer(10 * 256).filled(1), rig.b.buffer(10 * 256));
    assert_eq!(
        a.run(write(target.remote(0)), &source.all()).await,
        Status::Success
    );
    assert_eq!(simulation.report().retransmits, 7);
    assert_eq!(target.bytes(), source.bytes());
}

#[tokio::test(start_paused = true)]
async fn a_late_copy_of_a_read_whose_key_is_revoked_does_no_harm() {
    let (_, rig) = simulate(&["delay by=500ms host=a nth=1"]);
    let (a, b) = rig.pair_with(QpType::Rc, |attr| attr.timeout = 14);
    let (target, source) = (rig.a.buffer(64), rig.b.buffer(64));
    assert_eq!(
        a.run(read(source.remote(0)), &target.all()).await,
        Status::Success
    );
    rig.b.device.dereg_mr(source.region.mr).unwrap();

    sleep(Duration::from_secs(1)).await;
    assert_eq!(b.state(), QpState::Rts, "{:?}", b.explain());
    b.recv(1, &[]);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
}
