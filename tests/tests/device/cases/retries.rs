//! Peers that are not ready, or not there.

use std::time::Duration;

use softverbs_device::*;

use super::{SEND, outcome, read, write};
use crate::departures::Departure;
use crate::rig::Rig;

async fn a_send_waits_for_a_late_receive(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Rc, |attr| attr.min_rnr_timer = 16);
    let (source, target) = (rig.a.buffer(9000).filled(1), rig.b.buffer(9000));
    a.post(1, SEND, &source.all());
    a.completes_nothing().await;

    b.recv(2, &target.all());
    assert_eq!(outcome(a.sent().await), (1, Status::Success));
    assert_eq!(outcome(b.received().await), (2, Status::Success));
    assert!(target.bytes() == source.bytes());
}

async fn rnr_retries_run_out_at_the_sender_alone(rig: &Rig) {
    let write_imm = Operation::Write {
        remote: Remote::default(),
        imm: Some(1),
    };
    for (retries, operation) in [(0, SEND), (2, SEND), (2, write_imm)] {
        let (a, b) = rig.pair_with(QpType::Rc, |attr| {
            (attr.rnr_retry, attr.min_rnr_timer) = (retries, 20)
        });
        let start = tokio::time::Instant::now();
        a.try_post(&[
            SendRequest::new(1, operation, &[]),
            SendRequest::new(2, SEND, &[]),
        ])
        .unwrap();
        assert_eq!(outcome(a.sent().await), (1, Status::RnrRetryExceeded));
        // A timer of 20 is 10.24 ms. A kernel's timers may be a tick early.
        assert!(start.elapsed() >= Duration::from_millis(4) * retries.into());
        assert_eq!(outcome(a.sent().await), (2, Status::Flushed));
        assert_eq!((a.state(), b.state()), (QpState::Error, QpState::Rts));
    }
}

async fn a_fenced_send_is_retried_though_a_read_follows_it(rig: &Rig) {
    let fenced = SendRequest::new(1, SEND, &[]).flags(SendFlags::FENCE);
    let requests = [fenced, SendRequest::new(2, read(Remote::default()), &[])];
    first_is_retried(rig, &requests, Departure::FenceDeadlock).await;
}

async fn a_send_is_retried_though_a_mistake_follows_it(rig: &Rig) {
    let too_long = [rig.a.buffer(8).sge(0..9)];
    let requests = [
        SendRequest::new(1, SEND, &[]),
        SendRequest::new(2, SEND, &too_long),
    ];
    first_is_retried(rig, &requests, Departure::NoRetryBeforeLocalError).await;
}

async fn first_is_retried(rig: &Rig, requests: &[SendRequest<'_>], stall: Departure) {
    let (a, _b) = rig.pair_with(QpType::Rc, |attr| {
        (attr.rnr_retry, attr.min_rnr_timer) = (2, 20)
    });
    a.try_post(requests).unwrap();
    match rig.departs(stall) {
        false => assert_eq!(outcome(a.sent().await), (1, Status::RnrRetryExceeded)),
        true => {
            tokio::time::sleep(Duration::from_millis(300)).await;
            a.completes_nothing().await;
        }
    }
}

fn impatient(attr: &mut QpAttr) {
    (attr.timeout, attr.retry_cnt) = (11, 2);
}

async fn retries_run_out_when_the_peer_is_gone_or_not_ready(rig: &Rig) {
    for state in [None, Some(QpState::Reset), Some(QpState::Error)] {
        let (a, b) = rig.pair_with(QpType::Rc, impatient);
        match state {
            Some(state) => b.move_to(state).unwrap(),
            None => rig.b.device.destroy_qp(b.qp).unwrap(),
        }
        a.recv(3, &[]);
        a.try_post(&[
            SendRequest::new(1, SEND, &[]),
            SendRequest::new(2, SEND, &[]),
        ])
        .unwrap();
        assert_eq!(
            outcome(a.sent().await),
            (1, Status::RetryExceeded),
            "{state:?}"
        );
        assert_eq!(outcome(a.sent().await), (2, Status::Flushed));
        assert_eq!(outcome(a.received().await), (3, Status::Flushed));
        assert_eq!(a.state(), QpState::Error);
    }
}

async fn a_retry_count_of_seven_is_finite(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Rc, |attr| (attr.timeout, attr.retry_cnt) = (10, 7));
    rig.b.device.destroy_qp(b.qp).unwrap();
    a.post(1, SEND, &[]);
    if rig.departs(Departure::EndlessRetries) {
        tokio::time::sleep(Duration::from_millis(300)).await;
        a.completes_nothing().await;
    } else {
        assert_eq!(outcome(a.sent().await), (1, Status::RetryExceeded));
    }
}

async fn a_retry_reaches_a_peer_that_came_up_late(rig: &Rig) {
    let (a, b) = (rig.a.endpoint(QpType::Rc), rig.b.endpoint(QpType::Rc));
    a.connect_with(&b, |attr| attr.timeout = 17);
    let (source, target) = (rig.a.buffer(9000).filled(1), rig.b.buffer(9000));
    a.post(1, write(target.remote(0)), &source.all());
    a.completes_nothing().await;

    b.connect_with(&a, |_| ());
    assert_eq!(outcome(a.sent().await), (1, Status::Success));
    assert!(target.bytes() == source.bytes());
}

async fn ends_that_disagree_on_the_psn_deliver_nothing(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Rc, |attr| {
        impatient(attr);
        (attr.sq_psn, attr.rq_psn) = (5000, 100);
    });
    b.recv(1, &[]);
    assert_eq!(a.run(SEND, &[]).await, Status::RetryExceeded);
    b.completes_nothing().await;
}

async fn ends_that_disagree_on_the_mtu_fail_on_large_messages_only(rig: &Rig) {
    let (a, b) = (rig.a.endpoint(QpType::Rc), rig.b.endpoint(QpType::Rc));
    a.connect_with(&b, |attr| attr.path_mtu = Mtu::B1024);
    b.connect_with(&a, |attr| attr.path_mtu = Mtu::B256);
    let (source, target) = (rig.a.buffer(3000).filled(1), rig.b.buffer(3000));
    assert_eq!(
        a.run(write(target.remote(0)), &[source.sge(0..256)]).await,
        Status::Success
    );
    assert_eq!(
        a.run(write(target.remote(0)), &source.all()).await,
        Status::RemoteInvalidRequest
    );
}

on_every_backend!(
    a_send_waits_for_a_late_receive,
    rnr_retries_run_out_at_the_sender_alone,
    retries_run_out_when_the_peer_is_gone_or_not_ready,
    a_fenced_send_is_retried_though_a_read_follows_it,
    a_send_is_retried_though_a_mistake_follows_it,
    a_retry_count_of_seven_is_finite,
    a_retry_reaches_a_peer_that_came_up_late,
    ends_that_disagree_on_the_psn_deliver_nothing,
    ends_that_disagree_on_the_mtu_fail_on_large_messages_only,
);
