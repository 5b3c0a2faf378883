//! Registration, and the NIC's own memory.

use softverbs_device::*;

use super::{read, refusal, write};
use crate::departures::Departure;
use crate::rig::{Buffer, EVERY_RIGHT, Nic, Rig, pattern};

async fn remote_changes_need_local_write(rig: &Rig) {
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        assert_eq!(
            refusal(rig.a.register(rig.a.pd, rig.a.allocate(64), access)),
            Errno::EINVAL
        );
    }
}

async fn unmapped_memory_is_refused(rig: &Rig) {
    let second_page = Span::new(std::ptr::without_provenance(4096), 4096);
    assert_eq!(
        refusal(rig.a.register(rig.a.pd, second_page, Access::LOCAL_WRITE)),
        Errno::EFAULT
    );
}

async fn read_only_memory_can_be_sent_but_not_made_writable(rig: &Rig) {
    static TEXT: [u8; 9] = *b"read only";
    let span = Span::new(TEXT.as_ptr(), TEXT.len());
    assert_eq!(
        refusal(rig.a.register(rig.a.pd, span, Access::LOCAL_WRITE)),
        Errno::EFAULT
    );

    let (a, _b) = rig.pair(QpType::Rc);
    let (source, target) = (
        rig.a.register(rig.a.pd, span, Access::empty()).unwrap(),
        rig.b.buffer(9),
    );
    assert_eq!(
        a.run(write(target.remote(0)), &source.all()).await,
        Status::Success
    );
    assert_eq!(target.bytes(), TEXT);
}

async fn regions_may_overlap_and_each_has_its_own_keys(rig: &Rig) {
    let (a, _b) = rig.pair(QpType::Rc);
    let first = rig.b.buffer(64);
    let second = rig
        .b
        .register(rig.b.pd, first.span, EVERY_RIGHT | Access::RELAXED_ORDERING)
        .unwrap();
    assert!(first.region.lkey != second.region.lkey && first.region.rkey != second.region.rkey);
    rig.b.device.dereg_mr(first.region.mr).unwrap();

    let source = rig.a.buffer(64).filled(1);
    assert_eq!(
        a.run(write(second.remote(0)), &source.all()).await,
        Status::Success
    );
    assert_eq!(second.bytes(), source.bytes());
}

async fn a_region_is_addressed_by_its_iova_alone(rig: &Rig) {
    fn at(nic: &Nic, iova: u64) -> Buffer<'_> {
        nic.register(
            nic.pd,
            Span {
                iova,
                ..nic.allocate(9000)
            },
            EVERY_RIGHT,
        )
        .unwrap()
    }
    let (a, _b) = rig.pair(QpType::Rc);
    let (source, target) = (at(&rig.a, 0x7000_0000).filled(1), at(&rig.b, 0));
    assert_eq!(
        a.run(write(target.remote(1000)), &[source.sge(10..8010)])
            .await,
        Status::Success
    );
    assert!(target.bytes()[1000..] == source.bytes()[10..8010]);

    let by_address = Remote {
        addr: target.span.addr,
        ..target.remote(0)
    };
    assert_eq!(
        a.run(write(by_address), &source.all()).await,
        Status::RemoteAccess
    );
}

async fn reregistration_changes_the_memory_the_rights_or_the_domain(rig: &Rig) {
    let (source, mut target) = (rig.a.buffer(64).filled(1), rig.b.buffer(64));
    let first = target;
    let (mut moved, mut closed, mut opened, mut foreign) =
        <(RegionChange, RegionChange, RegionChange, RegionChange)>::default();
    moved.span = Some(rig.b.allocate(64));
    closed.access = Some(Access::LOCAL_WRITE);
    opened.access = Some(EVERY_RIGHT);
    foreign.pd = Some(rig.b.device.alloc_pd().unwrap());
    if rig.departs(Departure::NoReregistration) {
        return assert_eq!(
            refusal(rig.b.reregister(&mut target, moved)),
            Errno::EOPNOTSUPP
        );
    }
    for (change, status) in [
        (moved, Status::Success),
        (closed, Status::RemoteAccess),
        (opened, Status::Success),
        (foreign, Status::RemoteAccess),
    ] {
        rig.b.reregister(&mut target, change).unwrap();
        let (a, _b) = rig.pair(QpType::Rc);
        assert_eq!(
            a.run(write(target.remote(0)), &source.all()).await,
            status,
            "{change:?}"
        );
    }
    assert!(first.is_untouched() && target.bytes() == source.bytes());
    assert_eq!(
        refusal(rig.b.device.dealloc_pd(foreign.pd.unwrap())),
        Errno::EBUSY
    );
}

async fn device_memory_is_as_advertised_and_a_peer_reaches_it_by_offset(rig: &Rig) {
    let device = &rig.b.device;
    assert!(
        device
            .alloc_dm(rig.b.attr.max_dm_size as usize + 64)
            .is_err()
    );
    if rig.b.attr.max_dm_size == 0 {
        return;
    }
    let dm = device.alloc_dm(256).unwrap();
    device.write_dm(dm, 0, &pattern(1, 256)).unwrap();
    assert!(device.write_dm(dm, 252, &[0; 8]).is_err());
    assert!(device.read_dm(dm, u64::MAX - 3, &mut [0; 8]).is_err());

    let rights = EVERY_RIGHT - Access::MW_BIND;
    assert_eq!(
        refusal(device.reg_dm_mr(rig.b.pd, dm, 64, 128, rights)),
        Errno::EINVAL
    );
    let region = device
        .reg_dm_mr(rig.b.pd, dm, 64, 128, rights | Access::ZERO_BASED)
        .unwrap();
    let (a, _b) = rig.pair(QpType::Rc);
    let (local, at) = (rig.a.buffer(64), |addr| Remote {
        addr,
        rkey: region.rkey,
    });
    assert_eq!(a.run(read(at(0)), &local.all()).await, Status::Success);
    assert_eq!(a.run(write(at(64)), &local.all()).await, Status::Success);
    assert_eq!(
        a.run(write(at(65)), &local.all()).await,
        Status::RemoteAccess
    );
    let mut copy = [0; 64];
    device.read_dm(dm, 128, &mut copy).unwrap();
    assert_eq!(copy, pattern(1, 256)[64..128]);

    assert_eq!(refusal(device.free_dm(dm)), Errno::EBUSY);
    device.dereg_mr(region.mr).unwrap();
    device.free_dm(dm).unwrap();
}

on_every_backend!(
    remote_changes_need_local_write,
    unmapped_memory_is_refused,
    read_only_memory_can_be_sent_but_not_made_writable,
    regions_may_overlap_and_each_has_its_own_keys,
    a_region_is_addressed_by_its_iova_alone,
    reregistration_changes_the_memory_the_rights_or_the_domain,
    device_memory_is_as_advertised_and_a_peer_reaches_it_by_offset,
);
