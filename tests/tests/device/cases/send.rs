//! SEND on reliable connections.

use softverbs_device::*;

use super::{SEND, outcome};
use crate::departures::Departure;
use crate::rig::{Buffer, EVERY_RIGHT, Rig, pattern};

async fn messages_of_every_size_arrive_whole(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    let mtu = rig.a.mtu();
    for length in [
        1,
        2,
        3,
        4,
        255,
        mtu - 1,
        mtu,
        mtu + 1,
        2 * mtu,
        3 * mtu + 5,
        300_001,
    ] {
        let (source, target) = (rig.a.buffer(length).filled(1), rig.b.buffer(length + 8));
        b.recv(7, &target.all());
        a.post(9, SEND, &source.all());

        let (sent, received) = (a.sent().await, b.received().await);
        assert_eq!(
            (outcome(sent), sent.opcode),
            ((9, Status::Success), CompletionOpcode::Send)
        );
        assert_eq!(
            (outcome(received), received.opcode),
            ((7, Status::Success), CompletionOpcode::Recv)
        );
        assert_eq!(
            (received.byte_len as usize, received.qp_number),
            (length, b.number)
        );
        assert!(
            target.bytes() == [source.bytes(), vec![0; 8]].concat(),
            "{length} bytes"
        );
    }
}

async fn immediate_data_arrives_only_when_sent(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    let length = 2 * rig.a.mtu() + 1;
    let (source, target) = (rig.a.buffer(length).filled(1), rig.b.buffer(length));
    for (imm, length) in [
        (Some(0x0102_0304), 0),
        (None, 4),
        (Some(0), 4),
        (Some(!7), length),
    ] {
        b.recv(1, &target.all());
        let sges = [source.sge(0..length)];
        assert_eq!(
            a.run(Operation::Send { imm }, &sges[..length.min(1)]).await,
            Status::Success
        );
        let received = b.received().await;
        assert_eq!(
            received
                .flags
                .contains(CompletionFlags::WITH_IMM)
                .then_some(received.imm),
            imm
        );
        assert_eq!(received.byte_len as usize, length);
        assert_eq!(
            received.flags.contains(CompletionFlags::GRH),
            rig.departs(Departure::GrhOnConnected)
        );
    }
}

async fn an_empty_message_needs_no_memory(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    b.recv(1, &[]);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
    let received = b.received().await;
    assert_eq!(
        (outcome(received), received.byte_len),
        ((1, Status::Success), 0)
    );
}

async fn lists_are_gathered_and_scattered_in_order(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Rc, |attr| attr.path_mtu = Mtu::B256);
    let (first, second) = (rig.a.buffer(1000).filled(1), rig.a.buffer(1000).filled(2));
    let (one, other) = (rig.b.buffer(1000), rig.b.buffer(1000));
    b.recv(1, &[one.sge(900..1000), other.sge(1..701), one.sge(0..500)]);
    let gathered = [second.sge(10..310), first.sge(0..1), first.sge(300..1000)];
    assert_eq!(a.run(SEND, &gathered).await, Status::Success);
    assert_eq!(b.received().await.byte_len, 1001);

    let (first, second, one, other) = (first.bytes(), second.bytes(), one.bytes(), other.bytes());
    assert_eq!(
        [&one[900..], &other[1..701], &one[..201]].concat(),
        [&second[10..310], &first[..1], &first[300..]].concat()
    );
    assert_eq!((one[201], one[899], other[0], other[701]), (0, 0, 0, 0));
}

async fn inline_data_is_copied_at_the_post_and_needs_no_key(rig: &Rig) {
    let (a, b) = rig.pair_with(QpType::Rc, |attr| attr.min_rnr_timer = 16);
    let source = rig.a.buffer(64).filled(1);
    let sges = [0..24, 24..64].map(|range| Sge {
        lkey: 0,
        ..source.sge(range)
    });
    let flags = SendFlags::INLINE | SendFlags::SIGNALED;
    a.try_post(&[SendRequest::new(1, SEND, &sges).flags(flags)])
        .unwrap();
    source.filled(2);

    let target = rig.b.buffer(64);
    b.recv(2, &target.all());
    assert_eq!(outcome(a.sent().await), (1, Status::Success));
    assert_eq!(b.received().await.byte_len, 64);
    assert_eq!(target.bytes(), pattern(1, 64));
}

async fn both_ends_stream_at_once_across_the_psn_wrap(rig: &Rig) {
    const COUNT: usize = 40;
    const SIZE: usize = 700;
    let (a, b) = rig.pair_with(QpType::Rc, |attr| {
        (attr.sq_psn, attr.rq_psn, attr.path_mtu) = (0xff_ffe0, 0xff_ffe0, Mtu::B256);
    });
    let ends = [&a, &b];
    let targets = ends.map(|end| end.nic.buffer(COUNT * SIZE));
    let sources = ends.map(|end| end.nic.buffer(COUNT * SIZE).filled(end.number.into()));
    for id in 0..COUNT {
        let slot = |buffer: Buffer<'_>| [buffer.sge(id * SIZE..(id + 1) * SIZE)];
        (0..2).for_each(|end| ends[end].recv(id as u64, &slot(targets[end])));
        (0..2).for_each(|end| ends[end].post(id as u64, SEND, &slot(sources[end])));
    }
    for id in 0..COUNT as u64 {
        for end in ends {
            assert_eq!(outcome(end.sent().await), (id, Status::Success));
            assert_eq!(outcome(end.received().await), (id, Status::Success));
        }
    }
    assert!(targets[0].bytes() == sources[1].bytes() && targets[1].bytes() == sources[0].bytes());
}

async fn a_queue_pair_can_be_its_own_peer(rig: &Rig) {
    let a = rig.a.endpoint(QpType::Rc);
    a.connect_with(&a, |_| ());
    let (source, target) = (rig.a.buffer(9000).filled(1), rig.a.buffer(9000));
    a.recv(1, &target.all());
    assert_eq!(a.run(SEND, &source.all()).await, Status::Success);
    assert_eq!(outcome(a.received().await), (1, Status::Success));
    assert!(target.bytes() == source.bytes());
}

async fn a_receive_that_is_too_small_fails_both_ends(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    let (source, target) = (rig.a.buffer(101).filled(1), rig.b.buffer(200));
    b.recv(1, &[target.sge(0..100)]);
    b.recv(2, &target.all());
    let (sender, receiver) = match rig.departs(Departure::ShortReceiveStatus) {
        false => (Status::RemoteInvalidRequest, Status::LocalLength),
        true => (Status::RemoteOperation, Status::LocalQpOperation),
    };
    assert_eq!(a.run(SEND, &source.all()).await, sender);
    assert_eq!(outcome(b.received().await), (1, receiver));
    assert_eq!(outcome(b.received().await), (2, Status::Flushed));
    a.reaches(QpState::Error).await;
    b.reaches(QpState::Error).await;
    assert_eq!(target.bytes()[100], 0);
}

fn local_key_status(rig: &Rig) -> Status {
    match rig.departs(Departure::LocalKeyStatus) {
        false => Status::LocalProtection,
        true => Status::LocalQpOperation,
    }
}

async fn a_receive_into_memory_that_is_not_writable_fails_both_ends(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    let (source, target) = (
        rig.a.buffer(64).filled(1),
        rig.b.buffer_with(64, Access::empty()),
    );
    b.recv(1, &target.all());
    assert_eq!(a.run(SEND, &source.all()).await, Status::RemoteOperation);
    assert_eq!(outcome(b.received().await), (1, local_key_status(rig)));
    assert!(target.is_untouched());
}

async fn a_bad_local_key_fails_in_its_turn_and_flushes_the_rest(rig: &Rig) {
    let source = rig.a.buffer(64);
    let other_domain = rig.a.device.alloc_pd().unwrap();
    let foreign = rig
        .a
        .register(other_domain, source.span, EVERY_RIGHT)
        .unwrap();
    let wrong_key = Sge {
        lkey: source.region.lkey ^ 0x55,
        ..source.sge(0..64)
    };
    for (bad, expected) in [
        (wrong_key, local_key_status(rig)),
        (foreign.sge(0..64), local_key_status(rig)),
        (source.sge(1..65), Status::LocalProtection),
    ] {
        let (a, b) = rig.pair(QpType::Rc);
        let target = rig.b.buffer(64);
        (0..3).for_each(|id| b.recv(id, &target.all()));
        let (good, bad) = (source.all(), [bad]);
        let request = |id, sges| SendRequest::new(id, SEND, sges);
        a.try_post(&[request(0, &good), request(1, &bad), request(2, &good)])
            .unwrap();

        assert_eq!(outcome(a.sent().await), (0, Status::Success));

        assert_eq!(outcome(a.sent().await), (1, expected));
        assert_eq!(outcome(a.sent().await), (2, Status::Flushed));
        assert_eq!(outcome(b.received().await), (0, Status::Success));
        b.completes_nothing().await;
        assert_eq!((a.state(), b.state()), (QpState::Error, QpState::Rts));
    }
}

on_every_backend!(
    messages_of_every_size_arrive_whole,
    immediate_data_arrives_only_when_sent,
    an_empty_message_needs_no_memory,
    lists_are_gathered_and_scattered_in_order,
    inline_data_is_copied_at_the_post_and_needs_no_key,
    both_ends_stream_at_once_across_the_psn_wrap,
    a_queue_pair_can_be_its_own_peer,
    a_receive_that_is_too_small_fails_both_ends,
    a_receive_into_memory_that_is_not_writable_fails_both_ends,
    a_bad_local_key_fails_in_its_turn_and_flushes_the_rest,
);
