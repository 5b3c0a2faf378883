//! The liberties that strict mode takes, and the misuse that it finds.

use softverbs_device::*;
use softverbs_emulator::FindingKind::{BufferChanged, RegionDeregistered};

use super::*;
use crate::rig::settle;

fn strict() -> Cluster {
    Cluster::Simulated(Simulation::new(scenario("two-hosts", &[]), 1).strict())
}

#[tokio::test(start_paused = true)]
async fn a_send_is_read_late() {
    let cluster = strict();
    let (a, b) = cluster.nics();
    let (from, to) = reliable(&a, &b, PATIENT);
    let (source, target) = (a.buffer(8).filled(1), b.buffer(8));
    to.recv(1, &target.all());
    from.post(0x77, SEND, &source.all());
    source.filled(2);
    to.received().await;
    assert_eq!(target.bytes(), pattern(2, 8));
    cluster.explains(BufferChanged, &format!("0x77 of QP {:#x}", from.number));
}

#[tokio::test(start_paused = true)]
async fn a_buffer_is_the_devices_until_its_completion_is_polled() {
    let cluster = strict();
    let a = cluster.nic("a");
    // Within one process, as a test program would have it.
    let (from, to) = reliable(&a, &a, PATIENT);
    let (source, target) = (a.buffer(8).filled(1), a.buffer(8));
    to.recv(1, &target.all());
    from.post(2, SEND, &source.all());
    settle().await;
    assert!(target.is_untouched());
    source.filled(2);
    from.sent().await;
    to.received().await;
    assert_eq!(target.bytes(), pattern(1, 8));
    cluster.explains(BufferChanged, "before its completion was polled");
}

#[tokio::test(start_paused = true)]
async fn a_reply_completes_before_the_send_and_frees_its_buffer() {
    let cluster = strict();
    let (a, b) = cluster.nics();
    let from = a.endpoint_with(QpType::Rc, |init| init.recv_cq = init.send_cq);
    let to = b.endpoint(QpType::Rc);
    from.join(&to);
    let request = a.buffer(8);
    from.recv(1, &a.buffer(8).all());
    to.recv(2, &b.buffer(8).all());
    from.post(3, SEND, &request.all());
    to.post(4, SEND, &b.buffer(8).all());
    assert_eq!(from.received().await.id, 1);
    request.filled(1);
    assert_eq!(from.sent().await.id, 3);
    assert_eq!(cluster.report().findings, []);
}

#[tokio::test(start_paused = true)]
async fn a_failed_completion_holds_garbage() {
    let cluster = strict();
    let (a, b) = cluster.nics();
    let (from, _to) = reliable(&a, &b, PATIENT);
    from.recv(7, &a.buffer(8).all());
    from.move_to(QpState::Error).unwrap();
    let flushed = from.received().await;
    assert_eq!(
        (flushed.id, flushed.status, flushed.qp_number),
        (7, Status::Flushed, from.number)
    );
    assert!(flushed.opcode != CompletionOpcode::Recv && flushed.byte_len > 8);
}

#[tokio::test(start_paused = true)]
async fn posted_work_owns_its_region_until_its_qp_stops() {
    for (queue, is_stopped) in [("send", false), ("receive", false), ("receive", true)] {
        let cluster = strict();
        let (a, b) = cluster.nics();
        let (from, _to) = reliable(&a, &b, PATIENT);
        let buffer = a.buffer(8);
        match queue {
            "send" => from.post(0x77, SEND, &buffer.all()),
            _ => from.recv(0x77, &buffer.all()),
        }
        if is_stopped {
            from.move_to(QpState::Error).unwrap();
        }
        a.device.dereg_mr(buffer.region.mr).unwrap();
        assert_eq!(cluster.report().has_misuse(), !is_stopped);
        if !is_stopped {
            cluster.explains(RegionDeregistered, &format!("{queue} work request 0x77"));
        }
    }
}
