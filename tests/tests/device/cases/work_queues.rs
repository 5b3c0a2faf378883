//! Signalling, and the limits of send and receive queues.

use softverbs_device::*;

use super::{SEND, outcome, refusal};
use crate::departures::Departure;
use crate::rig::{Endpoint, Rig, settle};

fn unsignalled(id: u64, operation: Operation) -> SendRequest<'static> {
    SendRequest::new(id, operation, &[]).flags(SendFlags::empty())
}

/// An empty WRITE, which needs neither memory nor a receive.
const NOTHING: Operation = Operation::Write {
    remote: Remote { addr: 0, rkey: 0 },
    imm: None,
};

fn small_pair(rig: &Rig) -> (Endpoint<'_>, Endpoint<'_>) {
    let shrink = |init: &mut QpInit| (init.caps.max_send_wr, init.caps.max_recv_wr) = (8, 8);
    let (a, b) = (
        rig.a.endpoint_with(QpType::Rc, shrink),
        rig.b.endpoint(QpType::Rc),
    );
    a.connect_with(&b, |_| ());
    b.connect_with(&a, |attr| attr.min_rnr_timer = 20);
    (a, b)
}

async fn only_signalled_work_completes(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let signalled = SendRequest::new(2, NOTHING, &[]);
    a.try_post(&[unsignalled(1, NOTHING), signalled, unsignalled(3, NOTHING)])
        .unwrap();
    assert_eq!(outcome(a.sent().await), (2, Status::Success));
    a.completes_nothing().await;
}

async fn signal_all_overrides_the_flag(rig: &Rig) {
    let a = rig
        .a
        .endpoint_with(QpType::Rc, |init| init.signal_all = true);
    a.join(&rig.b.endpoint(QpType::Rc));
    assert_eq!(a.submit(unsignalled(1, NOTHING)).await, Status::Success);
}

async fn unsignalled_work_completes_if_it_fails(rig: &Rig) {
    let (a, _b) = rig.pair_with(QpType::Rc, |attr| attr.rnr_retry = 0);
    assert_eq!(
        a.submit(unsignalled(1, SEND)).await,
        Status::RnrRetryExceeded
    );
}

async fn a_full_queue_refuses_the_rest_of_a_list(rig: &Rig) {
    let (a, _b) = small_pair(rig);
    let admitted = |granted: u32| match rig.departs(Departure::RoundedQueues) {
        false => granted as usize,
        true => (granted as usize + 1).next_power_of_two() - 1,
    };
    let refused = a
        .try_post(&[SendRequest::new(1, SEND, &[]); 300])
        .unwrap_err();
    assert_eq!(refused.posted, admitted(a.init.caps.max_send_wr));
    assert_eq!(refused.error.errno(), Errno::ENOMEM);

    let refused = a
        .try_recv(&[RecvRequest { id: 1, sges: &[] }; 300])
        .unwrap_err();
    assert_eq!(refused.posted, admitted(a.init.caps.max_recv_wr));
    assert_eq!(refused.error.errno(), Errno::ENOMEM);
}

async fn a_slot_is_freed_only_when_a_completion_is_polled(rig: &Rig) {
    let (a, b) = small_pair(rig);
    let slots = u64::from(a.init.caps.max_send_wr);
    b.recv(1, &[]);
    (1..slots).for_each(|id| a.try_post(&[unsignalled(id, NOTHING)]).unwrap());
    a.post(slots, SEND, &[]);
    b.received().await;
    settle().await;

    let one_more = a.try_post(&[unsignalled(0, NOTHING)]);
    match rig.departs(Departure::EarlySlotRelease) {
        false => assert_eq!(refusal(one_more), Errno::ENOMEM),
        true => one_more.unwrap(),
    }
    assert_eq!(outcome(a.sent().await), (slots, Status::Success));
    (0..slots).for_each(|id| a.try_post(&[unsignalled(id, NOTHING)]).unwrap());
}

async fn a_long_list_is_posted_up_to_its_first_mistake(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let too_many = vec![rig.a.buffer(8).sge(0..1); a.init.caps.max_send_sge as usize + 1];
    let mut requests: Vec<_> = (0..50)
        .map(|id| SendRequest::new(id, NOTHING, &[]))
        .collect();
    requests[40].sges = &too_many;
    assert_eq!(a.try_post(&requests).unwrap_err().posted, 40);
    for id in 0..40 {
        assert_eq!(outcome(a.sent().await), (id, Status::Success));
    }
    a.completes_nothing().await;
    assert_eq!(a.state(), QpState::Rts);
}

async fn a_request_larger_than_a_slot_is_refused(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let (caps, buffer) = (a.init.caps, rig.a.buffer(4096));
    let too_long = [buffer.sge(0..caps.max_inline_data as usize + 1)];
    let inline = SendRequest::new(1, SEND, &too_long).flags(SendFlags::INLINE);
    // Providers disagree on the number.
    assert!(matches!(
        refusal(a.try_post(&[inline])),
        Errno::EINVAL | Errno::ENOMEM
    ));

    let sges = &vec![buffer.sge(0..1); caps.max_recv_sge as usize + 1];
    assert_eq!(
        refusal(a.try_recv(&[RecvRequest { id: 1, sges }])),
        Errno::EINVAL
    );
}

on_every_backend!(
    only_signalled_work_completes,
    signal_all_overrides_the_flag,
    unsignalled_work_completes_if_it_fails,
    a_full_queue_refuses_the_rest_of_a_list,
    a_slot_is_freed_only_when_a_completion_is_polled,
    a_long_list_is_posted_up_to_its_first_mistake,
    a_request_larger_than_a_slot_is_refused,
);
