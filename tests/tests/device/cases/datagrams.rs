//! Unreliable datagrams, and multicast.

use std::net::IpAddr;

use softverbs_device::*;

use super::{SEND, outcome, refusal, write};
use crate::departures::Departure;
use crate::rig::{Endpoint, Nic, QKEY, Rig};

/// The room for the network header, at the front of every receive.
const GRH: usize = 40;

async fn send(from: &Endpoint<'_>, to: UdDestination, imm: u32, sges: &[Sge]) -> Status {
    from.submit(SendRequest::new(0, Operation::Send { imm: Some(imm) }, sges).to(to))
        .await
}

async fn a_datagram_lands_behind_the_header_and_names_its_sender(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Ud);
    for length in [1, rig.a.mtu()] {
        let (source, target) = (rig.a.buffer(length).filled(1), rig.b.buffer(GRH + length));
        b.recv(1, &[target.sge(0..30), target.sge(30..GRH + length)]);
        assert_eq!(
            send(&a, a.destination(&b), 7, &source.all()).await,
            Status::Success
        );

        let received = b.received().await;
        assert_eq!(
            (outcome(received), received.opcode),
            ((1, Status::Success), CompletionOpcode::Recv)
        );
        assert_eq!(
            (received.byte_len as usize, received.imm),
            (GRH + length, 7)
        );
        assert_eq!((received.src_qp, received.slid), (a.number, rig.a.port.lid));
        assert_eq!(
            received.flags.contains(CompletionFlags::GRH),
            rig.b.is_roce()
        );
        assert!(target.bytes()[GRH..] == source.bytes());
    }
}

async fn the_header_holds_both_addresses(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Ud);
    let (from, to) = (&rig.a.gid, &rig.b.gid);
    let ah = rig
        .a
        .device
        .create_ah(rig.a.pd, &rig.a.global_address(to.gid, rig.b.port.lid))
        .unwrap();
    let target = rig.b.buffer(GRH);
    b.recv(1, &target.all());
    assert_eq!(
        send(
            &a,
            UdDestination {
                ah,
                ..a.destination(&b)
            },
            0,
            &[]
        )
        .await,
        Status::Success
    );
    let (received, header) = (b.received().await, target.bytes());
    assert!(received.flags.contains(CompletionFlags::GRH));

    let packet_kind = match (from.kind, from.gid.ip(), to.gid.ip()) {
        (GidType::RoceV2, IpAddr::V4(from), IpAddr::V4(to)) => {
            assert_eq!((header[20], header[29]), (0x45, 17), "IPv4 and UDP");
            assert_eq!(header[32..], [from.octets(), to.octets()].concat());
            2
        }
        (kind, ..) => {
            assert_eq!(header[0] >> 4, 6);
            assert_eq!(header[8..], [from.gid.0, to.gid.0].concat());
            u8::from(kind == GidType::RoceV2)
        }
    };
    assert_eq!(
        received.sl & 7 != packet_kind,
        rig.departs(Departure::NoPacketKind)
    );
}

async fn a_datagram_with_another_qkey_is_dropped(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Ud);
    let right = a.destination(&b);
    b.recv(1, &rig.b.buffer(GRH).all());
    assert_eq!(
        send(
            &a,
            UdDestination {
                qkey: QKEY + 1,
                ..right
            },
            1,
            &[]
        )
        .await,
        Status::Success
    );
    // With its top bit set, a key stands for the sender's own.
    assert_eq!(
        send(
            &a,
            UdDestination {
                qkey: 1 << 31,
                ..right
            },
            2,
            &[]
        )
        .await,
        Status::Success
    );
    match rig.departs(Departure::NoOwnQkey) {
        false => assert_eq!(b.received().await.imm, 2),
        true => b.completes_nothing().await,
    }
}

async fn a_datagram_that_nobody_takes_is_lost_without_harm(rig: &Rig) {
    let ((a, b), (_, witness)) = (rig.pair(QpType::Ud), rig.pair(QpType::Ud));
    let (_, connected) = rig.pair(QpType::Rc);
    let target = rig.b.buffer(GRH).all();
    connected.recv(1, &target);
    witness.recv(1, &target);
    for peer in [&b, &connected, &witness] {
        assert_eq!(send(&a, a.destination(peer), 1, &[]).await, Status::Success);
    }
    witness.received().await;
    connected.completes_nothing().await;

    b.recv(1, &target);
    assert_eq!(send(&a, a.destination(&b), 2, &[]).await, Status::Success);
    assert_eq!(b.received().await.imm, 2);
}

async fn a_datagram_above_the_mtu_stops_the_send_queue_alone(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Ud);
    let (source, target) = (rig.a.buffer(rig.a.mtu() + 1), rig.b.buffer(2 * rig.a.mtu()));
    b.recv(1, &target.all());
    let status = send(&a, a.destination(&b), 1, &source.all()).await;
    if rig.departs(Departure::OversizeDatagram) {
        assert_eq!(status, Status::Success);
    } else {
        assert_eq!((status, a.state()), (Status::LocalLength, QpState::Sqe));
        assert_eq!(send(&a, a.destination(&b), 2, &[]).await, Status::Flushed);
        a.recv(1, &source.all());
        assert_eq!(send(&b, b.destination(&a), 3, &[]).await, Status::Success);
        assert_eq!(outcome(a.received().await), (1, Status::Success));
        a.move_to(QpState::Rts).unwrap();
    }
    assert_eq!(send(&a, a.destination(&b), 4, &[]).await, Status::Success);
    assert_eq!(b.received().await.imm, 4);
}

async fn a_receive_must_have_room_for_the_header(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Ud);
    let (source, target) = (rig.a.buffer(64).filled(1), rig.b.buffer(256));
    b.recv(1, &[target.sge(0..64)]);
    assert_eq!(
        send(&a, a.destination(&b), 1, &source.all()).await,
        Status::Success
    );
    let expected = match rig.departs(Departure::ShortReceiveStatus) {
        false => Status::LocalLength,
        true => Status::LocalQpOperation,
    };
    assert_eq!(outcome(b.received().await), (1, expected));
    assert_eq!(target.bytes()[64], 0);
}

async fn a_datagram_is_a_send_with_a_live_destination(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Ud);
    let (live, dead) = (a.destination(&b), a.destination(&b));
    rig.a.device.destroy_ah(dead.ah).unwrap();
    let request = |operation| SendRequest::new(1, operation, &[]);
    for request in [
        request(SEND),
        request(SEND).to(dead),
        request(write(Remote::default())).to(live),
    ] {
        assert_eq!(
            refusal(a.try_post(&[request])),
            Errno::EINVAL,
            "{request:?}"
        );
    }
}

/// A multicast group of the NIC's address family, and its LID.
fn group(nic: &Nic, number: u8) -> (Gid, u16) {
    let address = match nic.gid.gid.ip() {
        IpAddr::V4(_) => IpAddr::from([239, 1, 2, number]),
        IpAddr::V6(_) => IpAddr::from([0xff12, 0, 0, 0, 0, 0, 0, number.into()]),
    };
    (
        address.into(),
        if nic.is_roce() {
            0
        } else {
            0xc000 + u16::from(number)
        },
    )
}

async fn a_multicast_reaches_each_attached_queue_pair_once(rig: &Rig) {
    let ((a, stays), (_, leaves)) = (rig.pair(QpType::Ud), rig.pair(QpType::Ud));
    let (device, (gid, lid)) = (&rig.b.device, group(&rig.b, 1));
    for member in [&stays, &stays, &leaves] {
        device.attach_mcast(member.qp, gid, lid).unwrap();
        (0..2).for_each(|id| member.recv(id, &rig.b.buffer(GRH).all()));
    }
    let ah = rig
        .a
        .device
        .create_ah(rig.a.pd, &rig.a.global_address(gid, lid))
        .unwrap();
    let everyone = UdDestination {
        ah,
        qp_number: 0xff_ffff,
        qkey: QKEY,
    };
    assert_eq!(send(&a, everyone, 1, &[]).await, Status::Success);
    if rig.departs(Departure::NoMulticastLoopback) && rig.a.gid == rig.b.gid {
        return stays.completes_nothing().await;
    }
    assert_eq!(
        (stays.received().await.imm, leaves.received().await.imm),
        (1, 1)
    );

    device.detach_mcast(leaves.qp, gid, lid).unwrap();
    assert_eq!(send(&a, everyone, 2, &[]).await, Status::Success);
    assert_eq!(stays.received().await.imm, 2);
    leaves.completes_nothing().await;
}

async fn only_datagram_queue_pairs_attach_and_only_to_groups(rig: &Rig) {
    let (device, (gid, lid)) = (&rig.a.device, group(&rig.a, 2));
    let (member, connected) = (rig.pair(QpType::Ud).0.qp, rig.pair(QpType::Rc).0.qp);
    assert_eq!(
        refusal(device.attach_mcast(connected, gid, lid)),
        Errno::EINVAL
    );
    assert_eq!(
        refusal(device.attach_mcast(member, rig.b.gid.gid, lid)),
        Errno::EINVAL
    );
    assert_eq!(
        refusal(device.detach_mcast(member, gid, lid)),
        Errno::EINVAL
    );

    device.attach_mcast(member, gid, lid).unwrap();
    assert_eq!(refusal(device.destroy_qp(member)), Errno::EBUSY);
    device.detach_mcast(member, gid, lid).unwrap();
    device.destroy_qp(member).unwrap();
}

on_every_backend!(
    a_datagram_lands_behind_the_header_and_names_its_sender,
    the_header_holds_both_addresses,
    a_datagram_with_another_qkey_is_dropped,
    a_datagram_that_nobody_takes_is_lost_without_harm,
    a_datagram_above_the_mtu_stops_the_send_queue_alone,
    a_receive_must_have_room_for_the_header,
    a_datagram_is_a_send_with_a_live_destination,
    a_multicast_reaches_each_attached_queue_pair_once,
    only_datagram_queue_pairs_attach_and_only_to_groups,
);
