//! Shared receive queues.

use softverbs_device::*;

use super::{SEND, outcome, refusal};
use crate::rig::{Endpoint, Rig};

/// A connection whose second end takes its receives from `srq`.
fn sharing(rig: &Rig, kind: QpType, srq: Srq) -> (Endpoint<'_>, Endpoint<'_>) {
    let (a, b) = (
        rig.a.endpoint(kind),
        rig.b.endpoint_with(kind, |init| init.srq = Some(srq)),
    );
    a.join(&b);
    (a, b)
}

async fn queue_pairs_take_shared_receives_in_order(rig: &Rig) {
    let (srq, _) = rig.b.srq(8);
    let pairs = [(); 2].map(|()| sharing(rig, QpType::Rc, srq));
    let targets = [(); 4].map(|()| rig.b.buffer(9000));
    for (id, target) in (0..).zip(targets) {
        rig.b
            .try_share_recv(srq, id, &[target.sge(0..10), target.sge(10..9000)])
            .unwrap();
    }
    for (id, pair) in (0..).zip([1, 0, 0, 1]) {
        let ((a, b), source) = (&pairs[pair], rig.a.buffer(9000).filled(id));
        assert_eq!(a.run(SEND, &source.all()).await, Status::Success);
        let received = b.received().await;
        assert_eq!(
            (outcome(received), received.qp_number),
            ((id, Status::Success), b.number)
        );
        assert!(targets[id as usize].bytes() == source.bytes());
    }
}

async fn datagrams_take_shared_receives(rig: &Rig) {
    let (srq, _) = rig.b.srq(8);
    let (a, b) = sharing(rig, QpType::Ud, srq);
    rig.b
        .try_share_recv(srq, 1, &rig.b.buffer(40).all())
        .unwrap();
    assert_eq!(
        a.submit(SendRequest::new(0, SEND, &[]).to(a.destination(&b)))
            .await,
        Status::Success
    );
    assert_eq!(outcome(b.received().await), (1, Status::Success));
}

async fn a_sharing_queue_pair_has_no_receive_queue(rig: &Rig) {
    let (_a, b) = sharing(rig, QpType::Rc, rig.b.srq(8).0);
    assert_eq!(
        refusal(b.try_recv(&[RecvRequest { id: 1, sges: &[] }])),
        Errno::EINVAL
    );
}

async fn an_empty_shared_queue_makes_the_sender_wait(rig: &Rig) {
    let (srq, _) = rig.b.srq(8);
    let (a, b) = sharing(rig, QpType::Rc, srq);
    a.post(
        1,
        Operation::Write {
            remote: Remote::default(),
            imm: Some(3),
        },
        &[],
    );
    a.completes_nothing().await;
    rig.b.try_share_recv(srq, 2, &[]).unwrap();
    assert_eq!(outcome(a.sent().await), (1, Status::Success));
    assert_eq!(outcome(b.received().await), (2, Status::Success));
}

async fn a_shared_queue_is_finite_and_grows_if_advertised(rig: &Rig) {
    let (srq, granted) = rig.b.srq(7);
    assert_eq!(rig.b.device.query_srq(srq), Ok(granted));
    assert!(granted.max_wr >= 7 && granted.max_sge >= 2);
    (0..granted.max_wr).for_each(|id| rig.b.try_share_recv(srq, id.into(), &[]).unwrap());
    assert_eq!(refusal(rig.b.try_share_recv(srq, 99, &[])), Errno::ENOMEM);

    let resized = rig.b.device.modify_srq(srq, Some(2 * granted.max_wr), None);
    assert_eq!(
        resized.is_ok(),
        rig.b.attr.flags.contains(DeviceFlags::SRQ_RESIZE)
    );
    assert_eq!(rig.b.try_share_recv(srq, 99, &[]).is_ok(), resized.is_ok());
    let (a, b) = sharing(rig, QpType::Rc, srq);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(outcome(b.received().await), (0, Status::Success));
}

async fn the_limit_raises_one_event_when_the_queue_falls_below_it(rig: &Rig) {
    let (device, (srq, _)) = (&rig.b.device, rig.b.srq(8));
    let (a, _b) = sharing(rig, QpType::Rc, srq);
    (0..4).for_each(|id| rig.b.try_share_recv(srq, id, &[]).unwrap());
    assert_eq!(
        refusal(device.modify_srq(srq, None, Some(1000))),
        Errno::EINVAL
    );
    device.modify_srq(srq, None, Some(3)).unwrap();
    assert_eq!(device.query_srq(srq).unwrap().srq_limit, 3);

    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(rig.b.events(), []);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(
        rig.b.event(EventKind::SrqLimitReached).await,
        EventSource::Srq(srq)
    );
    assert_eq!(device.query_srq(srq).unwrap().srq_limit, 0);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(rig.b.events(), []);
}

async fn a_failed_queue_pair_leaves_shared_receives_to_the_others(rig: &Rig) {
    let (srq, _) = rig.b.srq(8);
    let [(_, failed), (a, b)] = [(); 2].map(|()| sharing(rig, QpType::Rc, srq));
    rig.b.try_share_recv(srq, 1, &[]).unwrap();
    failed.move_to(QpState::Error).unwrap();
    failed.raises(EventKind::LastWqeReached, rig).await;
    failed.completes_nothing().await;

    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(outcome(b.received().await), (1, Status::Success));
}

on_every_backend!(
    queue_pairs_take_shared_receives_in_order,
    datagrams_take_shared_receives,
    a_sharing_queue_pair_has_no_receive_queue,
    an_empty_shared_queue_makes_the_sender_wait,
    a_shared_queue_is_finite_and_grows_if_advertised,
    the_limit_raises_one_event_when_the_queue_falls_below_it,
    a_failed_queue_pair_leaves_shared_receives_to_the_others,
);
