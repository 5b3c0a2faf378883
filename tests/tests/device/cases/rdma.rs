//! WRITE and READ.

use softverbs_device::*;

use super::{outcome, read, write};

use crate::departures::Departure;
use crate::rig::{Buffer, EVERY_RIGHT, Rig, pattern};

async fn writes_of_every_size_land_exactly_and_complete_only_at_the_sender(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    b.recv(1, &[]);
    let mtu = rig.a.mtu();
    for length in [1, 7, mtu, mtu + 1, 3 * mtu, (1 << 20) + 3] {
        let (source, target) = (rig.a.buffer(length).filled(1), rig.b.buffer(length + 6));
        a.post(2, write(target.remote(3)), &source.all());
        let sent = a.sent().await;
        assert_eq!(
            (outcome(sent), sent.opcode),
            ((2, Status::Success), CompletionOpcode::Write)
        );
        assert!(
            target.bytes() == [vec![0; 3], source.bytes(), vec![0; 3]].concat(),
            "{length} bytes"
        );
    }
    b.completes_nothing().await;
}

async fn a_write_with_immediate_consumes_a_receive_but_not_its_memory(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    for length in [1, 2 * rig.a.mtu() + 1] {
        let (source, target) = (rig.a.buffer(length).filled(1), rig.b.buffer(length));
        let spare = rig.b.buffer(8);
        b.recv(1, &spare.all());
        let operation = Operation::Write {
            remote: target.remote(0),
            imm: Some(0x0102_0304),
        };
        assert_eq!(a.run(operation, &source.all()).await, Status::Success);

        let received = b.received().await;
        assert_eq!(
            (outcome(received), received.opcode),
            ((1, Status::Success), CompletionOpcode::RecvWriteImm)
        );
        assert!(received.flags.contains(CompletionFlags::WITH_IMM));
        assert_eq!(
            (received.imm, received.byte_len as usize),
            (0x0102_0304, length)
        );
        assert!(target.bytes() == source.bytes() && spare.is_untouched());
    }
}

async fn reads_of_every_size_fetch_exactly(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let mtu = rig.a.mtu();
    for length in [1, 7, mtu, mtu + 1, 3 * mtu, (1 << 20) + 3] {
        let (target, source) = (rig.a.buffer(length + 3), rig.b.buffer(length + 5).filled(1));
        a.post(1, read(source.remote(5)), &[target.sge(0..length)]);
        let done = a.sent().await;
        assert_eq!(
            (outcome(done), done.opcode),
            ((1, Status::Success), CompletionOpcode::Read)
        );
        assert_eq!(done.byte_len as usize, length);
        assert!(
            target.bytes() == [&source.bytes()[5..], &[0; 3]].concat(),
            "{length} bytes"
        );
    }
}

async fn a_write_gathers_and_a_read_scatters(rig: &Rig) {
    let (a, _b) = rig.pair_with(QpType::Rc, |attr| attr.path_mtu = Mtu::B256);
    let (source, remote, copy) = (
        rig.a.buffer(900).filled(1),
        rig.b.buffer(900),
        rig.a.buffer(900),
    );
    let pieces = |buffer: Buffer<'_>| [600..900, 0..1, 1..600].map(|range| buffer.sge(range));
    assert_eq!(
        a.run(write(remote.remote(0)), &pieces(source)).await,
        Status::Success
    );
    assert_eq!(
        remote.bytes(),
        [&source.bytes()[600..], &source.bytes()[..600]].concat()
    );
    assert_eq!(
        a.run(read(remote.remote(0)), &pieces(copy)).await,
        Status::Success
    );
    assert_eq!(copy.bytes(), source.bytes());
}

async fn reads_past_the_outstanding_limit_wait_their_turn(rig: &Rig) {
    const SIZE: usize = 600;
    let (a, _b) = rig.pair_with(QpType::Rc, |attr| {
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (2, 2);
        (attr.sq_psn, attr.rq_psn, attr.path_mtu) = (0xff_fff0, 0xff_fff0, Mtu::B256);
    });
    let (target, source) = (rig.a.buffer(20 * SIZE), rig.b.buffer(20 * SIZE).filled(1));
    for id in 0..20 {
        a.post(
            id as u64,
            read(source.remote(id * SIZE)),
            &[target.sge(id * SIZE..(id + 1) * SIZE)],
        );
    }
    for id in 0..20 {
        assert_eq!(outcome(a.sent().await), (id, Status::Success));
    }
    assert!(target.bytes() == source.bytes());
}

async fn a_read_sees_the_write_before_it_and_a_fenced_write_the_read(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let (source, relay) = (rig.a.buffer(20_000).filled(1), rig.a.buffer(20_000));
    let (first, last) = (rig.b.buffer(20_000), rig.b.buffer(20_000));
    let fenced = SendFlags::FENCE | SendFlags::SIGNALED;
    a.try_post(&[
        SendRequest::new(0, write(first.remote(0)), &source.all()),
        SendRequest::new(1, read(first.remote(0)), &relay.all()),
        SendRequest::new(2, write(last.remote(0)), &relay.all()).flags(fenced),
    ])
    .unwrap();
    for id in 0..3 {
        assert_eq!(outcome(a.sent().await), (id, Status::Success));
    }
    assert!(last.bytes() == source.bytes());
}

async fn empty_work_needs_no_valid_key(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let nowhere = Remote {
        addr: 0x1000,
        rkey: 0xbad,
    };
    assert_eq!(a.run(write(nowhere), &[]).await, Status::Success);
    assert_eq!(a.run(read(nowhere), &[]).await, Status::Success);
}

async fn a_violation_fails_both_ends_and_touches_nothing(rig: &Rig) {
    let (open, closed) = (rig.b.buffer(64), rig.b.buffer_with(64, Access::LOCAL_WRITE));
    let other_domain = rig.b.device.alloc_pd().unwrap();
    let foreign = rig
        .b
        .register(other_domain, open.span, EVERY_RIGHT)
        .unwrap();
    let revoked = rig.b.register(rig.b.pd, open.span, EVERY_RIGHT).unwrap();
    rig.b.device.dereg_mr(revoked.region.mr).unwrap();
    let local = rig.a.buffer(64).filled(1);
    let start = open.remote(0);
    for (what, remote) in [
        (
            "a wrong key",
            Remote {
                rkey: start.rkey ^ 0x55,
                ..start
            },
        ),
        ("past the end", open.remote(1)),
        (
            "before the start",
            Remote {
                addr: start.addr - 1,
                ..start
            },
        ),
        (
            "around the address space",
            Remote {
                addr: u64::MAX - 7,
                ..start
            },
        ),
        ("no right", closed.remote(0)),
        ("another domain", foreign.remote(0)),
        ("a revoked key", revoked.remote(0)),
    ] {
        for operation in [write(remote), read(remote)] {
            let (a, b) = rig.pair(QpType::Rc);
            assert_eq!(
                a.run(operation, &local.all()).await,
                Status::RemoteAccess,
                "{what}"
            );
            a.reaches(QpState::Error).await;
            b.reaches(QpState::Error).await;
            b.raises(EventKind::QpAccessError, rig).await;
            assert!(open.is_untouched() && closed.is_untouched(), "{what}");
            assert_eq!(local.bytes(), pattern(1, 64), "{what}");
        }
    }
}

async fn a_violation_with_immediate_data_fails_the_receive(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    let (source, closed) = (rig.a.buffer(8), rig.b.buffer_with(8, Access::LOCAL_WRITE));
    b.recv(1, &[]);
    let operation = Operation::Write {
        remote: closed.remote(0),
        imm: Some(1),
    };
    assert_eq!(a.run(operation, &source.all()).await, Status::RemoteAccess);
    let expected = match rig.departs(Departure::WriteViolationStatus) {
        false => Status::LocalAccess,
        true => Status::RemoteAccess,
    };
    assert_eq!(outcome(b.received().await), (1, expected));
}

async fn a_write_that_would_end_out_of_bounds_does_not_begin(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let length = 3 * rig.a.mtu();
    let (source, target) = (rig.a.buffer(length + 1).filled(1), rig.b.buffer(length));
    assert_eq!(
        a.run(write(target.remote(0)), &source.all()).await,
        Status::RemoteAccess
    );
    assert!(target.is_untouched());
}

async fn the_queue_pair_must_grant_the_right_too(rig: &Rig) {
    let (local, target) = (rig.a.buffer(8).filled(1), rig.b.buffer(8));
    let remote = target.remote(0);
    for (right, operation) in [
        (Access::REMOTE_WRITE, write(remote)),
        (Access::REMOTE_READ, read(remote)),
        (
            Access::REMOTE_ATOMIC,
            Operation::FetchAdd { remote, add: 1 },
        ),
    ] {
        let (a, b) = rig.pair_with(QpType::Rc, |attr| attr.access -= right);
        assert_eq!(
            a.run(operation, &local.all()).await,
            Status::RemoteInvalidRequest,
            "{right:?}"
        );
        b.reaches(QpState::Error).await;
        b.raises(EventKind::QpRequestError, rig).await;
        assert!(target.is_untouched());
    }
}

async fn a_read_needs_writable_local_memory(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let (target, source) = (
        rig.a.buffer_with(64, Access::empty()),
        rig.b.buffer(64).filled(1),
    );
    assert_eq!(
        a.run(read(source.remote(0)), &target.all()).await,
        Status::LocalProtection
    );
    assert!(target.is_untouched());
}

on_every_backend!(
    writes_of_every_size_land_exactly_and_complete_only_at_the_sender,
    a_write_with_immediate_consumes_a_receive_but_not_its_memory,
    reads_of_every_size_fetch_exactly,
    a_write_gathers_and_a_read_scatters,
    reads_past_the_outstanding_limit_wait_their_turn,
    a_read_sees_the_write_before_it_and_a_fenced_write_the_read,
    empty_work_needs_no_valid_key,
    a_violation_fails_both_ends_and_touches_nothing,
    a_violation_with_immediate_data_fails_the_receive,
    a_write_that_would_end_out_of_bounds_does_not_begin,
    the_queue_pair_must_grant_the_right_too,
    a_read_needs_writable_local_memory,
);
