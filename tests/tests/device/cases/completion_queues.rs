//! Completion queues and their channels.

use std::future::poll_fn;
use std::task::{Context, Waker};

use softverbs_device::*;

use super::{SEND, outcome, refusal};
use crate::rig::{Endpoint, Nic, Rig, eventually, settle, within_patience};

/// A connection whose receiver's completions raise events.
struct Watched<'a> {
    sender: Endpoint<'a>,
    receiver: Endpoint<'a>,
    channel: Channel,
}

impl<'a> Watched<'a> {
    fn new(rig: &'a Rig, channel: Channel) -> Self {
        let (cq, _) = rig.b.device.create_cq(16, Some(channel)).unwrap();
        let sender = rig.a.endpoint(QpType::Rc);
        let receiver = rig.b.endpoint_with(QpType::Rc, |init| init.recv_cq = cq);
        sender.join(&receiver);
        (0..8).for_each(|id| receiver.recv(id, &[]));
        Self {
            sender,
            receiver,
            channel,
        }
    }

    fn arm(&self, solicited_only: bool) {
        self.receiver
            .nic
            .device
            .req_notify_cq(self.receiver.init.recv_cq, solicited_only)
            .unwrap();
    }

    async fn send(&self, flags: SendFlags) {
        let request = SendRequest::new(0, SEND, &[]).flags(flags | SendFlags::SIGNALED);
        assert_eq!(self.sender.submit(request).await, Status::Success);
    }

    async fn is_notified(&self) {
        let event = poll_fn(|cx| self.receiver.nic.device.poll_cq_event(self.channel, cx));
        assert_eq!(
            within_patience("an event", event).await,
            Ok(self.receiver.init.recv_cq)
        );
    }

    async fn is_not_notified(&self) {
        settle().await;
        let mut cx = Context::from_waker(Waker::noop());
        assert!(
            self.receiver
                .nic
                .device
                .poll_cq_event(self.channel, &mut cx)
                .is_pending()
        );
    }
}

fn watched(rig: &Rig) -> Watched<'_> {
    Watched::new(rig, rig.b.device.create_channel().unwrap())
}

async fn an_event_wakes_a_sleeping_task(rig: &Rig) {
    let watched = watched(rig);
    for _ in 0..3 {
        watched.arm(false);
        // Nothing but the event wakes a task of its own.
        let (device, channel) = (rig.b.device.clone(), watched.channel);
        let sleeper = tokio::spawn(poll_fn(move |cx| device.poll_cq_event(channel, cx)));
        tokio::task::yield_now().await;
        watched.sender.post(0, SEND, &[]);
        let event = within_patience("an event", sleeper).await.unwrap();
        assert_eq!(event, Ok(watched.receiver.init.recv_cq));
        assert!(rig.b.try_poll(watched.receiver.init.recv_cq).is_some());
    }
}

async fn arming_asks_for_one_event_about_later_completions(rig: &Rig) {
    let watched = watched(rig);
    watched.send(SendFlags::empty()).await;
    watched.receiver.received().await;
    watched.is_not_notified().await;
    watched.arm(false);
    watched.is_not_notified().await;

    watched.send(SendFlags::empty()).await;
    watched.send(SendFlags::empty()).await;
    watched.is_notified().await;
    watched.is_not_notified().await;
}

async fn solicited_only_waits_for_the_flag_or_a_failure(rig: &Rig) {
    let watched = watched(rig);
    watched.arm(true);
    watched.send(SendFlags::empty()).await;
    watched.is_not_notified().await;
    watched.send(SendFlags::SOLICITED).await;
    watched.is_notified().await;

    watched.arm(true);
    watched.receiver.move_to(QpState::Error).unwrap();
    watched.is_notified().await;
}

async fn one_channel_tells_its_queues_apart(rig: &Rig) {
    let first = watched(rig);
    let second = Watched::new(rig, first.channel);
    first.arm(false);
    second.arm(false);
    for watched in [second, first] {
        watched.send(SendFlags::empty()).await;
        watched.is_notified().await;
    }
}

async fn an_event_that_was_never_taken_goes_with_its_queue(rig: &Rig) {
    let watched = watched(rig);
    watched.arm(false);
    watched.send(SendFlags::empty()).await;
    watched.receiver.received().await;
    rig.b.device.destroy_qp(watched.receiver.qp).unwrap();
    rig.b
        .device
        .destroy_cq(watched.receiver.init.recv_cq)
        .unwrap();
    watched.is_not_notified().await;
}

/// Adds flushed receives with these ids to `cq`.
fn flush_into(nic: &Nic, cq: Cq, ids: std::ops::Range<u64>) {
    let source = nic.endpoint_with(QpType::Rc, |init| init.recv_cq = cq);
    source.connect_with(&source, |_| ());
    ids.for_each(|id| source.recv(id, &[]));
    source.move_to(QpState::Error).unwrap();
}

async fn a_poll_takes_no_more_than_it_has_room_for(rig: &Rig) {
    let cq = rig.a.cq(64);
    flush_into(&rig.a, cq, 0..50);
    assert_eq!(rig.a.device.poll_cq(cq, &mut []), Ok(0));
    let (mut ids, mut room) = (Vec::new(), [Completion::default(); 40]);
    eventually("50 completions", || {
        let polled = rig.a.device.poll_cq(cq, &mut room).unwrap();
        ids.extend(room[..polled].iter().map(|completion| completion.id));
        (ids.len() >= 50).then_some(())
    })
    .await;
    assert_eq!(ids, Vec::from_iter(0..50));
}

async fn an_overrun_raises_an_event(rig: &Rig) {
    let (cq, granted) = rig.a.device.create_cq(4, None).unwrap();
    assert!(granted >= 4);
    flush_into(&rig.a, cq, 0..2 * u64::from(granted) + 2);
    assert_eq!(rig.a.event(EventKind::CqError).await, EventSource::Cq(cq));
}

async fn a_resize_keeps_what_the_queue_holds(rig: &Rig) {
    let cq = rig.a.cq(8);
    flush_into(&rig.a, cq, 0..8);
    assert_eq!(rig.a.completion(cq).await.id, 0);
    assert!(rig.a.device.resize_cq(cq, 100).unwrap() >= 100);
    for id in 1..8 {
        assert_eq!(rig.a.completion(cq).await.id, id);
    }
    flush_into(&rig.a, cq, 8..60);
    for id in 8..60 {
        assert_eq!(rig.a.completion(cq).await.id, id);
    }
    assert_eq!(
        refusal(rig.a.device.resize_cq(cq, rig.a.attr.max_cqe + 1)),
        Errno::EINVAL
    );
    assert_eq!(rig.a.events(), []);
}

async fn a_queue_cannot_shrink_below_what_it_holds(rig: &Rig) {
    let (a, b) = rig.pair(QpType::Rc);
    for id in 0..20 {
        b.recv(id, &[]);
        assert_eq!(a.run(SEND, &[]).await, Status::Success);
    }
    assert_eq!(
        refusal(rig.b.device.resize_cq(b.init.recv_cq, 2)),
        Errno::EINVAL
    );
    assert_eq!(outcome(b.received().await), (0, Status::Success));
}

on_every_backend!(
    an_event_wakes_a_sleeping_task,
    arming_asks_for_one_event_about_later_completions,
    solicited_only_waits_for_the_flag_or_a_failure,
    one_channel_tells_its_queues_apart,
    an_event_that_was_never_taken_goes_with_its_queue,
    a_poll_takes_no_more_than_it_has_room_for,
    an_overrun_raises_an_event,
    a_resize_keeps_what_the_queue_holds,
    a_queue_cannot_shrink_below_what_it_holds,
);
