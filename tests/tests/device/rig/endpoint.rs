//! A queue pair with its completion queues.
#![allow(unsafe_code, reason = "posts work")]

use softverbs_device::*;

use super::{Nic, Rig, eventually, settle};
use crate::departures::Departure;

pub(crate) const QKEY: u32 = 0x1111_2222;

pub(crate) const CAPS: QpCaps = QpCaps {
    max_send_wr: 64,
    max_recv_wr: 64,
    max_send_sge: 4,
    max_recv_sge: 4,
    max_inline_data: 64,
};

pub(crate) struct Endpoint<'a> {
    pub(crate) nic: &'a Nic,
    pub(crate) qp: Qp,
    pub(crate) number: u32,
    /// With the sizes that were granted.
    pub(crate) init: QpInit,
}

impl Nic {
    /// A queue pair in RESET.
    pub(crate) fn endpoint(&self, kind: QpType) -> Endpoint<'_> {
        self.endpoint_with(kind, |_| ())
    }

    pub(crate) fn endpoint_with(
        &self,
        kind: QpType,
        change: impl FnOnce(&mut QpInit),
    ) -> Endpoint<'_> {
        let mut init = QpInit::new(kind, self.cq(512), self.cq(512), CAPS);
        change(&mut init);
        let made = self.device.create_qp(self.pd, &init).unwrap();
        init.caps = made.caps;
        Endpoint {
            nic: self,
            qp: made.qp,
            number: made.number,
            init,
        }
    }
}

impl Endpoint<'_> {
    /// The attributes that lead to `peer`.
    pub(crate) fn towards(&self, peer: &Endpoint<'_>) -> QpAttr {
        let mtu = self.nic.port.active_mtu.min(peer.nic.port.active_mtu);
        let mut attr = QpAttr::towards(self.nic.address_of(peer.nic), peer.number, mtu);
        attr.qkey = QKEY;
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (4, 4);
        // Two seconds a try, so that a busy machine is not taken for a dead peer.
        attr.timeout = 19;
        attr
    }

    pub(crate) fn connect_with(&self, peer: &Endpoint<'_>, change: impl FnOnce(&mut QpAttr)) {
        let mut attr = self.towards(peer);
        change(&mut attr);
        attr.bring_up(&*self.nic.device, self.qp, self.init.kind)
            .unwrap();
    }

    /// Brings both to RTS.
    pub(crate) fn join(&self, peer: &Endpoint<'_>) {
        self.connect_with(peer, |_| ());
        peer.connect_with(self, |_| ());
    }

    pub(crate) fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        self.nic.device.modify_qp(self.qp, attr, mask)
    }

    /// Moves to `state`, with the attributes that the step up to it needs.
    pub(crate) fn step(&self, mut attr: QpAttr, state: QpState) -> Result<()> {
        attr.state = state;
        self.modify(&attr, QpMask::required(self.init.kind, state))
    }

    pub(crate) fn move_to(&self, state: QpState) -> Result<()> {
        self.modify(&QpAttr::state(state), QpMask::STATE)
    }

    pub(crate) fn attr(&self) -> QpAttr {
        self.nic.device.query_qp(self.qp).unwrap()
    }

    pub(crate) fn explain(&self) -> Option<String> {
        self.nic.device.explain(self.qp)
    }

    pub(crate) fn state(&self) -> QpState {
        self.attr().state
    }

    pub(crate) async fn reaches(&self, state: QpState) {
        eventually(state.name(), || (self.state() == state).then_some(())).await;
    }

    /// Where datagrams for `peer` go.
    pub(crate) fn destination(&self, peer: &Endpoint<'_>) -> UdDestination {
        let ah = self
            .nic
            .device
            .create_ah(self.nic.pd, &self.nic.address_of(peer.nic));
        UdDestination {
            ah: ah.unwrap(),
            qp_number: peer.number,
            qkey: QKEY,
        }
    }

    pub(crate) fn try_post(&self, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: registered memory outlives the device, and inline data the call.
        unsafe { self.nic.device.post_send(self.qp, requests) }
    }

    /// Posts a signalled request.
    pub(crate) fn post(&self, id: u64, operation: Operation, sges: &[Sge]) {
        self.try_post(&[SendRequest::new(id, operation, sges)])
            .unwrap();
    }

    /// Posts a signalled request, and waits for its end.
    pub(crate) async fn run(&self, operation: Operation, sges: &[Sge]) -> Status {
        self.submit(SendRequest::new(0, operation, sges)).await
    }

    pub(crate) async fn submit(&self, request: SendRequest<'_>) -> Status {
        self.try_post(&[request]).unwrap();
        let completion = self.sent().await;
        assert_eq!(
            (completion.id, completion.qp_number),
            (request.id, self.number)
        );
        completion.status
    }

    pub(crate) fn try_bind(&self, window: Window, id: u64, bind: WindowBind) -> Result<u32> {
        // SAFETY: registered memory outlives the device.
        unsafe {
            self.nic
                .device
                .bind_mw(self.qp, window.mw, id, SendFlags::SIGNALED, bind)
        }
    }

    pub(crate) fn try_recv(&self, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: registered memory outlives the device.
        unsafe { self.nic.device.post_recv(self.qp, requests) }
    }

    pub(crate) fn recv(&self, id: u64, sges: &[Sge]) {
        self.try_recv(&[RecvRequest { id, sges }]).unwrap();
    }

    /// The send queue's next completion.
    pub(crate) async fn sent(&self) -> Completion {
        self.nic.completion(self.init.send_cq).await
    }

    /// The receive queue's next completion.
    pub(crate) async fn received(&self) -> Completion {
        self.nic.completion(self.init.recv_cq).await
    }

    /// Waits for one of the events that a responder raises.
    pub(crate) async fn raises(&self, kind: EventKind, rig: &Rig) {
        match rig.departs(Departure::NoResponderEvents) {
            false => assert_eq!(self.nic.event(kind).await, EventSource::Qp(self.qp)),
            true => assert_eq!(self.nic.events(), []),
        }
    }

    pub(crate) async fn completes_nothing(&self) {
        settle().await;
        assert_eq!(self.nic.try_poll(self.init.send_cq), None);
        assert_eq!(self.nic.try_poll(self.init.recv_cq), None);
    }
}
