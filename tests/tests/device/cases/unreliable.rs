//! Unreliable connections.

use softverbs_device::*;

use super::{SEND, outcome, read, refusal, write};
use crate::departures::Departure;
use crate::rig::{Rig, eventually, settle};

async fn sends_and_writes_arrive_whole(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Uc, |attr| {
        (attr.sq_psn, attr.rq_psn) = (0xff_fffd, 0xff_fffd)
    });
    for length in [1, rig.a.mtu(), 3 * rig.a.mtu() + 1] {
        let (source, sent, written) = (
            rig.a.buffer(length).filled(1),
            rig.b.buffer(length),
            rig.b.buffer(length),
        );
        b.recv(1, &sent.all());
        b.recv(2, &[]);
        let write = Operation::Write {
            remote: written.remote(0),
            imm: Some(20),
        };
        for (id, operation) in [(1, Operation::Send { imm: Some(10) }), (2, write)] {
            assert_eq!(a.run(operation, &source.all()).await, Status::Success);
            let received = b.received().await;
            assert_eq!(outcome(received), (id, Status::Success));
            assert_eq!(
                (u64::from(received.imm), received.byte_len as usize),
                (id * 10, length)
            );
        }
        assert!(sent.bytes() == source.bytes() && written.bytes() == source.bytes());
    }
}

async fn a_send_succeeds_with_nobody_there(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Uc);
    rig.b.device.destroy_qp(b.qp).unwrap();
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
}

async fn a_message_that_finds_no_receive_is_lost_and_the_next_is_not(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Uc);
    let length = 2 * rig.a.mtu() + 1;
    let (source, target) = (rig.a.buffer(length).filled(1), rig.b.buffer(length));
    assert_eq!(
        a.run(Operation::Send { imm: Some(1) }, &source.all()).await,
        Status::Success
    );
    // Once this has landed, the message before it has come and gone.
    assert_eq!(
        a.run(write(target.remote(0)), &[source.sge(0..1)]).await,
        Status::Success
    );
    eventually("the write", || (!target.is_untouched()).then_some(())).await;

    b.recv(1, &target.all());
    assert_eq!(
        a.run(Operation::Send { imm: Some(2) }, &source.all()).await,
        Status::Success
    );
    let received = b.received().await;
    assert_eq!((outcome(received), received.imm), ((1, Status::Success), 2));
}

async fn a_write_that_loses_its_last_packet_spares_the_next_message(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Uc);
    let source = rig.a.buffer(2 * rig.a.mtu()).filled(1);
    let [cut_short, next] = [(); 2].map(|()| rig.b.buffer(2 * rig.a.mtu()));
    // No receive is posted for the immediate data.
    for (target, imm) in [(cut_short, Some(1)), (next, None)] {
        let operation = Operation::Write {
            remote: target.remote(0),
            imm,
        };
        assert_eq!(a.run(operation, &source.all()).await, Status::Success);
    }
    if rig.departs(Departure::UcLosesNextMessage) {
        settle().await;
        assert!(next.is_untouched());
    } else {
        eventually("the next write", || {
            (next.bytes() == source.bytes()).then_some(())
        })
        .await;
    }
}

async fn a_write_with_a_wrong_key_is_dropped_in_silence(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Uc);
    let (source, target) = (rig.a.buffer(64).filled(1), rig.b.buffer(64));
    let wrong = Remote {
        rkey: target.region.rkey ^ 0x55,
        ..target.remote(0)
    };
    b.recv(1, &[]);
    assert_eq!(a.run(write(wrong), &source.all()).await, Status::Success);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    assert_eq!(outcome(b.received().await), (1, Status::Success));
    assert!(target.is_untouched());
}

async fn a_local_error_stops_the_send_queue_alone(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Uc);
    let too_long = rig.a.buffer(8).sge(0..9);
    assert_eq!(a.run(SEND, &[too_long]).await, Status::LocalProtection);
    a.reaches(if rig.departs(Departure::NoSendQueueError) {
        QpState::Error
    } else {
        QpState::Sqe
    })
    .await;
}

async fn reads_and_atomics_are_not_offered(rig: &Rig) {
    let (local, remote) = (rig.a.buffer(8).all(), rig.b.buffer(8).remote(0));
    for operation in [read(remote), Operation::FetchAdd { remote, add: 1 }] {
        let (a, _b) = rig.pair(QpType::Uc);
        // The specification lets a device refuse the post or fail the work.
        match a.try_post(&[SendRequest::new(1, operation, &local)]) {
            Ok(()) => assert_eq!(outcome(a.sent().await), (1, Status::LocalQpOperation)),
            refused => assert_eq!(refusal(refused), Errno::EINVAL),
        }
    }
}

on_every_backend!(
    sends_and_writes_arrive_whole,
    a_send_succeeds_with_nobody_there,
    a_message_that_finds_no_receive_is_lost_and_the_next_is_not,
    a_write_that_loses_its_last_packet_spares_the_next_message,
    a_write_with_a_wrong_key_is_dropped_in_silence,
    a_local_error_stops_the_send_queue_alone,
    reads_and_atomics_are_not_offered,
);
