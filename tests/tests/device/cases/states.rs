//! The queue pair's state machine.

use softverbs_device::*;

use super::{SEND, outcome, refusal, write};
use crate::departures::Departure;
use crate::rig::Rig;

const STEPS: [QpState; 3] = [QpState::Init, QpState::Rtr, QpState::Rts];

async fn each_step_up_needs_every_one_of_its_attributes(rig: &Rig) {
    for kind in QpType::ALL {
        let (a, b) = (rig.a.endpoint(*kind), rig.b.endpoint(*kind));
        let mut attr = a.towards(&b);
        for state in STEPS {
            let (before, required) = (a.state(), QpMask::required(*kind, state));
            attr.state = state;
            for omitted in required - QpMask::STATE {
                let result = a.modify(&attr, required - omitted);
                assert_eq!(
                    refusal(result),
                    Errno::EINVAL,
                    "{kind} to {state} without {omitted:?}"
                );
                assert_eq!(a.state(), before);
            }
            a.modify(&attr, required).unwrap();
            assert_eq!(a.state(), state);
        }
    }
}

async fn an_attribute_of_another_step_or_service_is_refused(rig: &Rig) {
    for (kind, state, extra) in [
        (QpType::Rc, QpState::Init, QpMask::QKEY),
        (QpType::Rc, QpState::Init, QpMask::SQ_PSN),
        (QpType::Rc, QpState::Rtr, QpMask::TIMEOUT),
        (QpType::Rc, QpState::Rts, QpMask::DEST_QPN),
        (QpType::Uc, QpState::Rtr, QpMask::MIN_RNR_TIMER),
        (QpType::Uc, QpState::Rts, QpMask::RETRY_CNT),
        (QpType::Ud, QpState::Init, QpMask::ACCESS_FLAGS),
        (QpType::Ud, QpState::Rtr, QpMask::DEST_QPN),
    ] {
        let (a, b) = (rig.a.endpoint(kind), rig.b.endpoint(kind));
        let mut attr = a.towards(&b);
        STEPS
            .iter()
            .filter(|step| **step < state)
            .for_each(|step| a.step(attr, *step).unwrap());
        attr.state = state;
        let result = a.modify(&attr, QpMask::required(kind, state) | extra);
        assert_eq!(
            refusal(result),
            Errno::EINVAL,
            "{kind} to {state} with {extra:?}"
        );
    }
}

async fn a_step_cannot_be_skipped_or_undone(rig: &Rig) {
    use QpState::*;

    let (a, b) = (rig.a.endpoint(QpType::Rc), rig.b.endpoint(QpType::Rc));
    let attr = a.towards(&b);
    for (from, illegal) in [
        (Reset, [Rtr, Rts, Sqd]),
        (Init, [Rts, Sqd, Sqe]),
        (Rtr, [Init, Rtr, Sqd]),
        (Rts, [Init, Rtr, Sqe]),
        (Error, [Init, Rtr, Rts]),
    ] {
        a.step(attr, from).unwrap();
        for to in illegal {
            assert_eq!(refusal(a.step(attr, to)), Errno::EINVAL, "{from} to {to}");
            assert_eq!(a.state(), from);
        }
    }
}

async fn an_attribute_out_of_range_is_refused(rig: &Rig) {
    type Change = fn(&mut QpAttr);
    let changes: [(QpState, Change); 5] = [
        (QpState::Init, |attr| attr.port = 0),
        (QpState::Init, |attr| attr.port = 9),
        (QpState::Rtr, |attr| attr.max_dest_rd_atomic = 255),
        (QpState::Rts, |attr| attr.max_rd_atomic = 255),
        (QpState::Rts, |attr| attr.timeout = 32),
    ];
    for (state, change) in changes {
        let (a, b) = (rig.a.endpoint(QpType::Rc), rig.b.endpoint(QpType::Rc));
        let mut attr = a.towards(&b);
        STEPS
            .iter()
            .filter(|step| **step < state)
            .for_each(|step| a.step(attr, *step).unwrap());
        change(&mut attr);
        let unchecked = state == QpState::Rtr && rig.departs(Departure::UncheckedResponderDepth);
        let refused = a.step(attr, state).err().map(|error| error.errno());
        assert_eq!(refused, (!unchecked).then_some(Errno::EINVAL), "{attr:?}");
    }
}

async fn a_query_gives_back_what_was_set(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Rc, |attr| {
        (attr.sq_psn, attr.rq_psn, attr.path_mtu) = (0x12_3456, 0x65_4321, Mtu::B512);
        (
            attr.timeout,
            attr.retry_cnt,
            attr.rnr_retry,
            attr.min_rnr_timer,
        ) = (17, 5, 3, 12);
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (2, 4);
        attr.access = Access::REMOTE_READ;
    });
    let attr = a.attr();
    assert_eq!(
        (attr.sq_psn, attr.rq_psn, attr.path_mtu),
        (0x12_3456, 0x65_4321, Mtu::B512)
    );
    assert_eq!(
        (
            attr.timeout,
            attr.retry_cnt,
            attr.rnr_retry,
            attr.min_rnr_timer
        ),
        (17, 5, 3, 12)
    );
    assert_eq!((attr.max_rd_atomic, attr.max_dest_rd_atomic), (2, 4));
    assert_eq!(
        (attr.access, attr.port, attr.dest_qp_num),
        (Access::REMOTE_READ, 1, b.number)
    );
    let place = |address: Address| {
        (
            address.dlid,
            address.global.map(|route| (route.dgid, route.sgid_index)),
        )
    };
    assert_eq!(place(attr.address), place(rig.a.address_of(&rig.b)));
}

async fn receives_need_init_and_sends_need_rts(rig: &Rig) {
    let (a, b) = (rig.a.endpoint(QpType::Rc), rig.b.endpoint(QpType::Rc));
    let receive = [RecvRequest { id: 1, sges: &[] }];
    assert_eq!(refusal(a.try_recv(&receive)), Errno::EINVAL);
    for next in STEPS {
        assert_eq!(
            refusal(a.try_post(&[SendRequest::new(1, SEND, &[])])),
            Errno::EINVAL
        );
        a.step(a.towards(&b), next).unwrap();
        a.try_recv(&receive).unwrap();
    }
}

async fn a_queue_pair_in_rtr_answers_and_says_that_it_is_established(rig: &Rig) {
    let (a, b) = (rig.a.endpoint(QpType::Rc), rig.b.endpoint(QpType::Rc));
    b.step(b.towards(&a), QpState::Init).unwrap();
    b.recv(1, &[]);
    b.step(b.towards(&a), QpState::Rtr).unwrap();
    a.connect_with(&b, |_| ());

    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(outcome(b.received().await), (1, Status::Success));
    b.raises(EventKind::Established, rig).await;
}

async fn the_error_state_flushes_all_work_in_order(rig: &Rig) {
    // The peer posts no receive, so the sends stay queued.
    let (a, _b) = rig.pair_with(QpType::Rc, |attr| attr.min_rnr_timer = 20);
    for id in 0..4 {
        a.recv(id, &[]);
        a.try_post(&[SendRequest::new(id, SEND, &[]).flags(SendFlags::empty())])
            .unwrap();
    }
    a.move_to(QpState::Error).unwrap();
    for id in 0..4 {
        assert_eq!(outcome(a.sent().await), (id, Status::Flushed));
        let received = a.received().await;
        assert_eq!(
            (outcome(received), received.qp_number),
            ((id, Status::Flushed), a.number)
        );
    }
    a.completes_nothing().await;
}

async fn work_posted_in_the_error_state_is_flushed(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    a.move_to(QpState::Error).unwrap();
    assert_eq!(a.run(SEND, &[]).await, Status::Flushed);
    a.recv(2, &[]);
    match rig.departs(Departure::LateReceivesStay) {
        false => assert_eq!(outcome(a.received().await), (2, Status::Flushed)),
        true => a.completes_nothing().await,
    }
}

async fn a_reset_discards_work_and_lets_the_queue_pair_start_again(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    b.recv(1, &[]);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(outcome(b.received().await), (1, Status::Success));
    b.recv(2, &[]);
    a.move_to(QpState::Error).unwrap();
    a.move_to(QpState::Reset).unwrap();
    b.move_to(QpState::Reset).unwrap();
    b.completes_nothing().await;

    a.join(&b);
    b.recv(3, &[]);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(outcome(b.received().await), (3, Status::Success));
}

async fn sqd_holds_back_new_sends_and_still_receives(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    let mut drain = QpAttr::state(QpState::Sqd);
    drain.en_sqd_async_notify = true;
    a.modify(&drain, QpMask::STATE | QpMask::EN_SQD_ASYNC_NOTIFY)
        .unwrap();
    assert_eq!(
        rig.a.event(EventKind::SqDrained).await,
        EventSource::Qp(a.qp)
    );
    assert_eq!((a.state(), a.attr().sq_draining), (QpState::Sqd, false));

    b.recv(1, &[]);
    a.post(2, SEND, &[]);
    b.completes_nothing().await;
    a.recv(3, &[]);
    assert_eq!(b.run(SEND, &[]).await, Status::Success);
    assert_eq!(outcome(a.received().await), (3, Status::Success));

    a.move_to(QpState::Rts).unwrap();
    if rig.departs(Departure::NoRestartAfterSqd) {
        a.completes_nothing().await;
        a.post(4, write(Remote::default()), &[]);
    }
    assert_eq!(outcome(a.sent().await), (2, Status::Success));
    assert_eq!(outcome(b.received().await), (1, Status::Success));
}

async fn rights_can_be_changed_in_rts(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Rc, |attr| attr.access = Access::empty());
    b.modify(&b.towards(&a), QpMask::ACCESS_FLAGS).unwrap();
    let (source, target) = (rig.a.buffer(8).filled(1), rig.b.buffer(8));
    assert_eq!(
        a.run(write(target.remote(0)), &source.all()).await,
        Status::Success
    );
}

on_every_backend!(
    each_step_up_needs_every_one_of_its_attributes,
    an_attribute_of_another_step_or_service_is_refused,
    a_step_cannot_be_skipped_or_undone,
    an_attribute_out_of_range_is_refused,
    a_query_gives_back_what_was_set,
    receives_need_init_and_sends_need_rts,
    a_queue_pair_in_rtr_answers_and_says_that_it_is_established,
    the_error_state_flushes_all_work_in_order,
    work_posted_in_the_error_state_is_flushed,
    a_reset_discards_work_and_lets_the_queue_pair_start_again,
    sqd_holds_back_new_sends_and_still_receives,
    rights_can_be_changed_in_rts,
);
