//! Requests that reach a responder again, long after it has answered them.

use softverbs_device::{QpState, QpType, Status};
use softverbs_emulator::{Scenario, Simulation};

use crate::cases::{SEND, read};
use crate::rig::Rig;

#[tokio::test(start_paused = true)]
async fn a_late_copy_of_a_read_whose_key_is_revoked_does_no_harm() {
    let late = "delay by=500ms host=a nth=1".parse().unwrap();
    let scenario = Scenario::builtin("two-hosts").unwrap().with_fault(late);
    let rig = Rig::within(&Simulation::new(scenario.unwrap(), 1));
    let (a, b) = rig.pair_with(QpType::Rc, |attr| attr.timeout = 14);
    let (target, source) = (rig.a.buffer(64), rig.b.buffer(64));
    assert_eq!(
        a.run(read(source.remote(0)), &target.all()).await,
        Status::Success
    );
    rig.b.device.dereg_mr(source.region.mr).unwrap();

    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(b.state(), QpState::Rts, "{:?}", b.explain());
    b.recv(1, &[]);
    assert_eq!(a.run(SEND, &[]).await, Status::Success);
}
