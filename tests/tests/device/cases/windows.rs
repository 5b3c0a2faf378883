//! Memory windows and invalidation.

use softverbs_device::*;

use super::{outcome, read, refusal, write};
use crate::departures::Departure;
use crate::rig::{Buffer, Endpoint, Nic, Rig, pattern};

/// A region that peers reach only through a window.
fn private(nic: &Nic) -> Buffer<'_> {
    nic.buffer_with(256, Access::LOCAL_WRITE | Access::MW_BIND)
}

/// Lets peers write bytes 64 to 128.
fn second_quarter(buffer: Buffer<'_>) -> WindowBind {
    WindowBind {
        mr: Some(buffer.region.mr),
        addr: buffer.span.iova + 64,
        length: 64,
        access: Access::REMOTE_WRITE,
    }
}

/// Binds through `owner`, and gives the window's first byte.
async fn bind(
    owner: &Endpoint<'_>,
    window: Window,
    kind: WindowType,
    bind: WindowBind,
) -> (Status, Remote) {
    let rkey = if kind == WindowType::One {
        owner.try_bind(window, 5, bind).unwrap()
    } else {
        let rkey = window.rkey ^ 0x21;
        owner.post(
            5,
            Operation::BindWindow {
                mw: window.mw,
                rkey,
                bind,
            },
            &[],
        );
        rkey
    };
    let done = owner.sent().await;
    assert_eq!(done.id, 5);
    assert!(done.status != Status::Success || done.opcode == CompletionOpcode::BindWindow);
    (
        done.status,
        Remote {
            addr: bind.addr,
            rkey,
        },
    )
}

/// A connection, and a window that its second end has bound.
struct Bound<'a> {
    a: Endpoint<'a>,
    b: Endpoint<'a>,
    window: Window,
    target: Buffer<'a>,
    start: Remote,
}

impl<'a> Bound<'a> {
    async fn new(rig: &'a Rig, kind: WindowType) -> Self {
        let (a, b) = rig.pair(QpType::Rc);
        let (target, window) = (
            private(&rig.b),
            rig.b.device.alloc_mw(rig.b.pd, kind).unwrap(),
        );
        let (status, start) = bind(&b, window, kind, second_quarter(target)).await;
        assert_eq!(status, Status::Success);
        Self {
            a,
            b,
            window,
            target,
            start,
        }
    }
}

async fn fill(from: &Endpoint<'_>, remote: Remote) -> Status {
    from.run(write(remote), &from.nic.buffer(64).filled(1).all())
        .await
}

async fn a_window_opens_only_its_range_and_rights(rig: &Rig) {
    for kind in WindowType::ALL {
        let Bound {
            a, target, start, ..
        } = Bound::new(rig, *kind).await;
        assert_eq!(fill(&a, start).await, Status::Success);
        assert_eq!(
            target.bytes(),
            [vec![0; 64], pattern(1, 64), vec![0; 128]].concat()
        );
        let past_the_end = fill(
            &a,
            Remote {
                addr: start.addr + 1,
                ..start
            },
        )
        .await;
        match rig.departs(Departure::UncheckedWindowRange) {
            false => assert_eq!(
                (past_the_end, target.bytes()[128]),
                (Status::RemoteAccess, 0)
            ),
            true => assert_eq!(past_the_end, Status::Success),
        }

        let Bound { a, start, .. } = Bound::new(rig, *kind).await;
        assert_eq!(
            a.run(read(start), &rig.a.buffer(8).all()).await,
            Status::RemoteAccess
        );
    }
}

async fn an_unbound_or_destroyed_window_opens_nothing(rig: &Rig) {
    for kind in WindowType::ALL {
        let Bound {
            a, window, start, ..
        } = Bound::new(rig, *kind).await;
        rig.b.device.dealloc_mw(window.mw).unwrap();
        assert_eq!(fill(&a, start).await, Status::RemoteAccess);

        let (a, _b) = rig.pair(QpType::Rc);
        let unbound = rig.b.device.alloc_mw(rig.b.pd, *kind).unwrap();
        assert_eq!(
            fill(
                &a,
                Remote {
                    rkey: unbound.rkey,
                    ..start
                }
            )
            .await,
            Status::RemoteAccess
        );
    }
}

async fn only_a_type_1_window_serves_other_queue_pairs(rig: &Rig) {
    for (kind, status) in [
        (WindowType::One, Status::Success),
        (WindowType::Two, Status::RemoteAccess),
    ] {
        let bound = Bound::new(rig, kind).await;
        assert_eq!(
            fill(&rig.pair(QpType::Rc).0, bound.start).await,
            status,
            "{kind}"
        );
    }
}

async fn binding_a_type_1_window_again_revokes_its_old_key(rig: &Rig) {
    let Bound {
        a,
        b,
        window,
        target,
        start,
    } = Bound::new(rig, WindowType::One).await;
    let (status, new) = bind(&b, window, WindowType::One, second_quarter(target)).await;
    assert_eq!((status, new.rkey >> 8), (Status::Success, start.rkey >> 8));
    assert_eq!(fill(&a, new).await, Status::Success);
    assert_eq!(fill(&a, start).await, Status::RemoteAccess);
}

async fn an_empty_bind_closes_a_type_1_window(rig: &Rig) {
    let Bound {
        a,
        b,
        window,
        target,
        ..
    } = Bound::new(rig, WindowType::One).await;
    let (status, new) = bind(
        &b,
        window,
        WindowType::One,
        WindowBind {
            length: 0,
            ..second_quarter(target)
        },
    )
    .await;
    assert_eq!(status, Status::Success);
    assert_eq!(fill(&a, new).await, Status::RemoteAccess);
    rig.b.device.dereg_mr(target.region.mr).unwrap();
}

async fn a_type_2_window_is_bound_again_only_after_invalidation(rig: &Rig) {
    let Bound {
        a,
        b,
        mut window,
        target,
        start,
    } = Bound::new(rig, WindowType::Two).await;
    b.post(1, Operation::LocalInvalidate { rkey: start.rkey }, &[]);
    let done = b.sent().await;
    assert_eq!(
        (outcome(done), done.opcode),
        ((1, Status::Success), CompletionOpcode::LocalInvalidate)
    );

    window.rkey += 1;
    let (status, new) = bind(&b, window, WindowType::Two, second_quarter(target)).await;
    assert_eq!(
        (status, fill(&a, new).await),
        (Status::Success, Status::Success)
    );
    window.rkey -= 1;
    assert_eq!(
        bind(&b, window, WindowType::Two, second_quarter(target))
            .await
            .0,
        Status::WindowBind
    );
}

async fn local_invalidation_revokes_the_key(rig: &Rig) {
    let Bound { a, b, start, .. } = Bound::new(rig, WindowType::Two).await;
    assert_eq!(
        b.run(Operation::LocalInvalidate { rkey: start.rkey }, &[])
            .await,
        Status::Success
    );
    assert_eq!(fill(&a, start).await, Status::RemoteAccess);
}

async fn a_send_with_invalidate_revokes_the_key_and_says_which(rig: &Rig) {
    let Bound { a, b, start, .. } = Bound::new(rig, WindowType::Two).await;
    b.recv(1, &rig.b.buffer(8).all());
    let operation = Operation::SendInvalidate { rkey: start.rkey };
    assert_eq!(
        a.run(operation, &rig.a.buffer(8).all()).await,
        Status::Success
    );
    let received = b.received().await;
    assert_eq!(outcome(received), (1, Status::Success));
    let reported = received
        .flags
        .contains(CompletionFlags::WITH_INV)
        .then_some(received.imm);
    assert_eq!(
        reported,
        (!rig.departs(Departure::InvalidateFlag)).then_some(start.rkey)
    );
    assert_eq!(fill(&a, start).await, Status::RemoteAccess);
}

async fn a_bind_past_what_the_region_allows_fails(rig: &Rig) {
    let unbindable = second_quarter(rig.b.buffer_with(256, Access::LOCAL_WRITE));
    let unwritable = second_quarter(rig.b.buffer_with(256, Access::MW_BIND));
    let too_long = WindowBind {
        length: 193,
        ..second_quarter(private(&rig.b))
    };
    for kind in WindowType::ALL {
        for request in [unbindable, unwritable, too_long] {
            let (_a, b) = rig.pair(QpType::Rc);
            let window = rig.b.device.alloc_mw(rig.b.pd, *kind).unwrap();
            assert_eq!(
                bind(&b, window, *kind, request).await.0,
                Status::WindowBind,
                "{request:?}"
            );
            b.reaches(QpState::Error).await;
        }
    }
}

async fn the_bind_verb_takes_only_type_1_windows_of_the_regions_domain(rig: &Rig) {
    let (_a, b) = rig.pair(QpType::Rc);
    let (device, request) = (&rig.b.device, second_quarter(private(&rig.b)));
    let second_type = device.alloc_mw(rig.b.pd, WindowType::Two).unwrap();
    assert_eq!(refusal(b.try_bind(second_type, 1, request)), Errno::EINVAL);
    let foreign = device
        .alloc_mw(device.alloc_pd().unwrap(), WindowType::One)
        .unwrap();
    assert_eq!(refusal(b.try_bind(foreign, 1, request)), Errno::EPERM);
}

async fn a_region_with_a_window_cannot_be_deregistered(rig: &Rig) {
    let Bound { window, target, .. } = Bound::new(rig, WindowType::One).await;
    let busy = if rig.departs(Departure::BoundRegionErrno) {
        Errno::EINVAL
    } else {
        Errno::EBUSY
    };
    assert_eq!(refusal(rig.b.device.dereg_mr(target.region.mr)), busy);
    rig.b.device.dealloc_mw(window.mw).unwrap();
    rig.b.device.dereg_mr(target.region.mr).unwrap();
}

on_every_backend!(
    a_window_opens_only_its_range_and_rights,
    an_unbound_or_destroyed_window_opens_nothing,
    only_a_type_1_window_serves_other_queue_pairs,
    binding_a_type_1_window_again_revokes_its_old_key,
    an_empty_bind_closes_a_type_1_window,
    a_type_2_window_is_bound_again_only_after_invalidation,
    local_invalidation_revokes_the_key,
    a_send_with_invalidate_revokes_the_key_and_says_which,
    a_bind_past_what_the_region_allows_fails,
    the_bind_verb_takes_only_type_1_windows_of_the_regions_domain,
    a_region_with_a_window_cannot_be_deregistered,
);
