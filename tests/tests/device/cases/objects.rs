//! Listing, querying, making and destroying.

use softverbs_device::*;

use super::{SEND, refusal};
use crate::departures::Departure;
use crate::rig::{CAPS, EVERY_RIGHT, Nic, Rig};

async fn a_listed_device_opens_and_describes_itself(rig: &Rig) {
    let Nic {
        host,
        device,
        attr,
        port,
        ..
    } = &rig.a;
    let listed = host.devices().unwrap();
    let listed = listed
        .iter()
        .find(|info| info.name == device.name())
        .unwrap();
    assert_eq!(listed.guid, attr.node_guid);
    assert_ne!(attr.node_guid, 0);
    assert!(attr.phys_port_cnt >= 1 && attr.max_qp >= 2 && attr.max_sge >= CAPS.max_send_sge);
    assert!(port.active_mtu <= port.max_mtu);
    assert_eq!(port.lid == 0, rig.a.is_roce());
}

async fn an_unknown_device_or_port_is_refused(rig: &Rig) {
    assert_eq!(refusal(rig.a.host.open("no_such_nic")), Errno::ENODEV);
    for port in [0, rig.a.attr.phys_port_cnt + 1] {
        assert_eq!(refusal(rig.a.device.query_port(port)), Errno::EINVAL);
        assert_eq!(refusal(rig.a.device.query_gids(port)), Errno::EINVAL);
        assert_eq!(refusal(rig.a.device.query_pkeys(port)), Errno::EINVAL);
    }
}

async fn the_gid_table_lists_filled_entries_in_order(rig: &Rig) {
    let gids = rig.a.device.query_gids(1).unwrap();
    assert!(gids.is_sorted_by(|first, second| first.index < second.index));
    for entry in gids {
        assert!(u32::from(entry.index) < rig.a.port.gid_tbl_len);
        assert_ne!(entry.gid, Gid::default());
        assert_eq!(entry.kind != GidType::InfiniBand, rig.a.is_roce());
        assert!(entry.interface.is_some() || !rig.a.is_roce(), "{entry:?}");
    }
}

async fn the_pkey_table_holds_the_default_partition(rig: &Rig) {
    let pkeys = rig.a.device.query_pkeys(1).unwrap();
    assert_eq!(pkeys.len(), usize::from(rig.a.port.pkey_tbl_len));
    assert!(
        pkeys.iter().any(|pkey| pkey & 0x7fff == 0x7fff),
        "{pkeys:x?}"
    );
}

async fn a_domain_in_use_cannot_be_destroyed(rig: &Rig) {
    let (nic, device) = (&rig.a, &rig.a.device);
    let is_busy = || assert_eq!(refusal(device.dealloc_pd(nic.pd)), Errno::EBUSY);

    let region = nic.buffer(64).region;
    is_busy();
    device.dereg_mr(region.mr).unwrap();
    let qp = nic.endpoint(QpType::Rc).qp;
    is_busy();
    device.destroy_qp(qp).unwrap();
    let (srq, _) = nic.srq(4);
    is_busy();
    device.destroy_srq(srq).unwrap();
    let ah = device.create_ah(nic.pd, &nic.address_of(&rig.b)).unwrap();
    is_busy();
    device.destroy_ah(ah).unwrap();
    device.dealloc_pd(nic.pd).unwrap();
}

async fn a_queue_or_channel_in_use_cannot_be_destroyed(rig: &Rig) {
    let device = &rig.a.device;
    let channel = device.create_channel().unwrap();
    let (cq, _) = device.create_cq(4, Some(channel)).unwrap();
    let (srq, _) = rig.a.srq(4);
    let user = rig.a.endpoint_with(QpType::Rc, |init| {
        (init.recv_cq, init.srq) = (cq, Some(srq))
    });

    assert_eq!(refusal(device.destroy_cq(user.init.send_cq)), Errno::EBUSY);
    assert_eq!(refusal(device.destroy_cq(cq)), Errno::EBUSY);
    assert_eq!(refusal(device.destroy_srq(srq)), Errno::EBUSY);
    device.destroy_qp(user.qp).unwrap();
    assert_eq!(refusal(device.destroy_channel(channel)), Errno::EBUSY);
    device.destroy_srq(srq).unwrap();
    device.destroy_cq(cq).unwrap();
    device.destroy_channel(channel).unwrap();
}

async fn a_destroyed_object_is_refused_even_once_replaced(rig: &Rig) {
    let (nic, device) = (&rig.a, &rig.a.device);
    let (old, pd) = (nic.endpoint(QpType::Rc), device.alloc_pd().unwrap());
    let (mr, (srq, _)) = (nic.buffer(64).region.mr, nic.srq(4));
    device.destroy_qp(old.qp).unwrap();
    device.destroy_cq(old.init.send_cq).unwrap();
    device.dereg_mr(mr).unwrap();
    device.destroy_srq(srq).unwrap();
    device.dealloc_pd(pd).unwrap();
    let _replacements = (
        nic.endpoint(QpType::Rc),
        device.alloc_pd(),
        nic.buffer(64),
        nic.srq(4),
    );

    let refusals = [
        refusal(old.move_to(QpState::Error)),
        refusal(old.try_post(&[SendRequest::new(1, SEND, &[])])),
        refusal(old.try_recv(&[RecvRequest { id: 1, sges: &[] }])),
        refusal(device.destroy_qp(old.qp)),
        refusal(device.poll_cq(old.init.send_cq, &mut [Completion::default()])),
        refusal(device.create_qp(nic.pd, &old.init)),
        refusal(device.dereg_mr(mr)),
        refusal(nic.try_share_recv(srq, 1, &[])),
        refusal(nic.register(pd, nic.allocate(64), EVERY_RIGHT)),
    ];
    assert_eq!(refusals, [Errno::EINVAL; 9]);
}

async fn sizes_past_the_limits_are_refused(rig: &Rig) {
    let Nic {
        device, attr, pd, ..
    } = &rig.a;
    assert_eq!(refusal(device.create_cq(0, None)), Errno::EINVAL);
    assert_eq!(
        refusal(device.create_cq(attr.max_cqe + 1, None)),
        Errno::EINVAL
    );

    let cq = rig.a.cq(4);
    for caps in [
        QpCaps {
            max_send_wr: attr.max_qp_wr + 1,
            ..CAPS
        },
        QpCaps {
            max_recv_wr: attr.max_qp_wr + 1,
            ..CAPS
        },
        QpCaps {
            max_send_sge: 1 << 10,
            ..CAPS
        },
        QpCaps {
            max_recv_sge: 1 << 10,
            ..CAPS
        },
        QpCaps {
            max_inline_data: 1 << 20,
            ..CAPS
        },
    ] {
        let init = QpInit::new(QpType::Rc, cq, cq, caps);
        assert_eq!(
            refusal(device.create_qp(*pd, &init)),
            Errno::EINVAL,
            "{caps:?}"
        );
    }
    for (max_wr, max_sge) in [(attr.max_srq_wr + 1, 1), (4, 1 << 10)] {
        let size = SrqAttr {
            max_wr,
            max_sge,
            srq_limit: 0,
        };
        assert_eq!(
            refusal(device.create_srq(*pd, size)),
            Errno::EINVAL,
            "{size:?}"
        );
    }
}

async fn a_queue_pair_gets_a_number_of_its_own_and_the_sizes_asked_for(rig: &Rig) {
    let mut numbers = Vec::new();
    for kind in QpType::ALL {
        let made = rig.a.endpoint(*kind);
        let caps = made.init.caps;
        assert!(caps.max_send_wr >= CAPS.max_send_wr && caps.max_recv_wr >= CAPS.max_recv_wr);
        assert!(caps.max_send_sge >= CAPS.max_send_sge && caps.max_recv_sge >= CAPS.max_recv_sge);
        assert!(caps.max_inline_data >= CAPS.max_inline_data);
        assert_eq!(made.state(), QpState::Reset);
        assert_eq!(
            made.attr().caps != caps,
            rig.departs(Departure::RoundedQueues)
        );
        assert!((2..0xff_ffff).contains(&made.number) && !numbers.contains(&made.number));
        numbers.push(made.number);
    }
}

async fn an_address_must_fit_the_port(rig: &Rig) {
    let Nic {
        device, pd, attr, ..
    } = &rig.a;
    let mut address = rig.a.address_of(&rig.b);
    address.port = attr.phys_port_cnt + 1;
    assert_eq!(refusal(device.create_ah(*pd, &address)), Errno::EINVAL);

    let filled = device.query_gids(1).unwrap();
    let hole = Address::by_gid(1, filled.last().unwrap().index + 1, rig.b.gid.gid);
    assert!(device.create_ah(*pd, &hole).is_err());

    // RoCE has no LIDs.
    assert_eq!(
        device.create_ah(*pd, &Address::by_lid(1, 1)).is_err(),
        rig.a.is_roce()
    );
}

on_every_backend!(
    a_listed_device_opens_and_describes_itself,
    an_unknown_device_or_port_is_refused,
    the_gid_table_lists_filled_entries_in_order,
    the_pkey_table_holds_the_default_partition,
    a_domain_in_use_cannot_be_destroyed,
    a_queue_or_channel_in_use_cannot_be_destroyed,
    a_destroyed_object_is_refused_even_once_replaced,
    sizes_past_the_limits_are_refused,
    a_queue_pair_gets_a_number_of_its_own_and_the_sizes_asked_for,
    an_address_must_fit_the_port,
);
