//! The `Device` trait over a node's engine.
#![allow(
    unsafe_code,
    reason = "takes the memory that the trait's unsafe methods lend"
)]

use std::fmt;
use std::sync::Arc;
use std::task::{self, Poll};

use softverbs_device::{
    Access, Address, Ah, AsyncEvent, Backing, Channel, Completion, Cq, Device, DeviceAttr, Dm,
    Errno, Gid, GidEntry, Mr, Mw, Pd, PortAttr, PostError, Qp, QpAttr, QpInit, QpMask, QueuePair,
    RecvRequest, Region, RegionChange, Result, SendFlags, SendRequest, Sge, Span, Srq, SrqAttr,
    Window, WindowBind, WindowType,
};

use super::call::Subject;
use super::{Node, State, quietly};
use crate::engine::{Context, Engine, Refusal, Verdict};
use crate::memory::Lent;
use crate::wire::MASK_24;
use crate::world::{PortId, World};

pub(super) struct EmulatedDevice {
    pub node: Arc<Node>,
    pub context: Context,
    pub name: String,
}

impl EmulatedDevice {
    fn subject(&self, call: &'static str, qp: Option<Qp>) -> Subject<'_> {
        let qp_number = qp.map(|qp| qp.0 as u32 & MASK_24);
        Subject {
            call,
            device: &self.name,
            port: Some(self.context.port),
            qp_number,
        }
    }

    /// A call that needs the device to be there.
    fn call_on<T>(
        &self,
        call: &'static str,
        qp: Option<Qp>,
        work: impl FnOnce(&mut State) -> Verdict<T>,
    ) -> Result<T> {
        self.node.call(self.subject(call, qp), |state| {
            state.engine.nic.check_present(self.context)?;
            work(state)
        })
    }

    fn call<T>(
        &self,
        call: &'static str,
        work: impl FnOnce(&mut Engine, Context) -> Verdict<T>,
    ) -> Result<T> {
        self.call_on(call, None, |state| work(&mut state.engine, self.context))
    }

    /// A call that still works once the device is removed, so that the program can clean up.
    fn release(
        &self,
        call: &'static str,
        qp: Option<Qp>,
        work: impl FnOnce(&mut Engine, Context) -> Verdict,
    ) -> Result<()> {
        self.node.call(self.subject(call, qp), |state| {
            work(&mut state.engine, self.context)
        })
    }

    fn query<T>(
        &self,
        call: &'static str,
        port: u8,
        read: impl FnOnce(&World, PortId) -> T,
    ) -> Result<T> {
        self.call(call, |engine, context| match port {
            1 => Ok(read(&engine.nic.world, context.port)),
            _ => Err(Refusal::new(
                Errno::EINVAL,
                format!("the device has no port {port}"),
            )),
        })
    }

    fn post<R>(
        &self,
        subject: Subject<'_>,
        requests: &[R],
        mut post_one: impl FnMut(&mut Engine, &R) -> Verdict,
    ) -> Result<(), PostError> {
        let mut posted = 0;
        let outcome = self.node.call_uncounted(subject, |state| {
            requests
                .iter()
                .try_for_each(|request| post_one(&mut state.engine, request).map(|()| posted += 1))
        });
        outcome.map_err(|error| PostError { posted, error })
    }

    /// Looks for an event. With none, the node must be driven while the program sleeps.
    fn wait<T>(
        &self,
        call: &'static str,
        poll: impl FnOnce(&mut Engine) -> Verdict<Option<T>>,
    ) -> Poll<Result<T>> {
        let event = quietly(|| {
            self.node.call_uncounted(self.subject(call, None), |state| {
                // A real interface's one port is not for a program that only looks at the device.
                if !state.engine.nic.world.real_network {
                    state.connect(&self.node)?;
                }
                poll(&mut state.engine)
            })
        });
        event.transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for EmulatedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EmulatedDevice").field(&self.name).finish()
    }
}

impl Drop for EmulatedDevice {
    fn drop(&mut self) {
        if let Some(mut state) = self.node.enter() {
            state.engine.close(self.context);
        }
    }
}

/// # Safety
///
/// As for [`Device::reg_mr`].
unsafe fn lend(span: Span) -> (Lent, u64) {
    // SAFETY: the caller lends the memory for as long as its region lasts.
    (unsafe { Lent::new(span.addr, span.length) }, span.iova)
}

// SAFETY: the engine reaches memory only through keys, under the lock that every call takes.
unsafe impl Device for EmulatedDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn query_device(&self) -> Result<DeviceAttr> {
        self.query("ibv_query_device", 1, World::device_attr)
    }

    fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.query("ibv_query_port", port, World::port_attr)
    }

    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.query("ibv_query_gid", port, World::gid_entries)
    }

    fn query_pkeys(&self, port: u8) -> Result<Vec<u16>> {
        self.query("ibv_query_pkey", port, |world, port| {
            world.spec(port).pkeys.clone()
        })
    }

    fn poll_async_event(&self, cx: &mut task::Context<'_>) -> Poll<Result<AsyncEvent>> {
        self.wait("ibv_get_async_event", |engine| {
            engine.nic.poll_event(self.context, cx.waker())
        })
    }

    fn alloc_pd(&self) -> Result<Pd> {
        self.call("ibv_alloc_pd", |engine, context| {
            engine.nic.alloc_pd(context)
        })
    }

    fn dealloc_pd(&self, pd: Pd) -> Result<()> {
        self.release("ibv_dealloc_pd", None, |engine, context| {
            engine.nic.dealloc_pd(context, pd)
        })
    }

    unsafe fn reg_mr(&self, pd: Pd, span: Span, access: Access) -> Result<Region> {
        // SAFETY: our caller makes the same promise.
        let memory = unsafe { lend(span) };
        self.call_on("ibv_reg_mr", None, |state| {
            let (nic, place) = (&mut state.engine.nic, (self.context, pd));
            match state.gpus.space.peer_memory(span) {
                Some(aperture) => nic.reg_gpu_mr(place, (aperture?, span.iova), access),
                None => nic.reg_mr(self.context, pd, memory, access),
            }
        })
    }

    unsafe fn reg_dmabuf_mr(&self, pd: Pd, fd: i32, span: Span, access: Access) -> Result<Region> {
        // SAFETY: our caller keeps it open during the call.
        let fd = (fd >= 0).then(|| unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) });
        self.call_on("ibv_reg_dmabuf_mr", None, |state| {
            let memory = (state.gpus.space.dma_buf(fd, span)?, span.iova);
            state
                .engine
                .nic
                .reg_gpu_mr((self.context, pd), memory, access)
        })
    }

    unsafe fn rereg_mr(&self, mr: Mr, change: RegionChange) -> Result<Region> {
        // SAFETY: our caller makes the same promise.
        let memory = change.span.map(|span| unsafe { lend(span) });
        self.call("ibv_rereg_mr", |engine, context| {
            engine
                .nic
                .rereg_mr(context, mr, memory, change.pd, change.access)
        })
    }

    fn dereg_mr(&self, mr: Mr) -> Result<()> {
        self.release("ibv_dereg_mr", None, |engine, context| {
            engine.dereg_mr(context, mr)
        })
    }

    fn alloc_mw(&self, pd: Pd, kind: WindowType) -> Result<Window> {
        self.call("ibv_alloc_mw", |engine, context| {
            engine.nic.alloc_mw(context, pd, kind)
        })
    }

    unsafe fn bind_mw(
        &self,
        qp: Qp,
        mw: Mw,
        id: u64,
        flags: SendFlags,
        bind: WindowBind,
    ) -> Result<u32> {
        self.call_on("ibv_bind_mw", Some(qp), |state| {
            state
                .engine
                .bind_mw((self.context, qp), mw, (id, flags), bind)
        })
    }

    fn dealloc_mw(&self, mw: Mw) -> Result<()> {
        self.release("ibv_dealloc_mw", None, |engine, context| {
            engine.nic.dealloc_mw(context, mw)
        })
    }

    fn alloc_dm(&self, length: usize) -> Result<Dm> {
        self.call("ibv_alloc_dm", |engine, context| {
            engine.nic.alloc_dm(context, length)
        })
    }

    fn write_dm(&self, dm: Dm, offset: u64, data: &[u8]) -> Result<()> {
        self.call("ibv_memcpy_to_dm", |engine, context| {
            Ok(engine
                .nic
                .dm_to_copy(context, dm, offset, data.len())?
                .write(data)?)
        })
    }

    fn read_dm(&self, dm: Dm, offset: u64, data: &mut [u8]) -> Result<()> {
        self.call("ibv_memcpy_from_dm", |engine, context| {
            Ok(engine
                .nic
                .dm_to_copy(context, dm, offset, data.len())?
                .read(data)?)
        })
    }

    fn reg_dm_mr(
        &self,
        pd: Pd,
        dm: Dm,
        offset: u64,
        length: u64,
        access: Access,
    ) -> Result<Region> {
        self.call("ibv_reg_dm_mr", |engine, context| {
            engine
                .nic
                .reg_dm_mr((context, pd), dm, (offset, length), access)
        })
    }

    fn free_dm(&self, dm: Dm) -> Result<()> {
        self.release("ibv_free_dm", None, |engine, context| {
            engine.nic.free_dm(context, dm)
        })
    }

    fn create_channel(&self) -> Result<Channel> {
        self.call("ibv_create_comp_channel", |engine, context| {
            engine.nic.create_channel(context)
        })
    }

    fn poll_cq_event(&self, channel: Channel, cx: &mut task::Context<'_>) -> Poll<Result<Cq>> {
        self.wait("ibv_get_cq_event", |engine| {
            engine.nic.poll_channel(self.context, channel, cx.waker())
        })
    }

    fn destroy_channel(&self, channel: Channel) -> Result<()> {
        self.release("ibv_destroy_comp_channel", None, |engine, context| {
            engine.nic.destroy_channel(context, channel)
        })
    }

    fn create_cq(&self, entries: u32, channel: Option<Channel>) -> Result<(Cq, u32)> {
        self.call("ibv_create_cq", |engine, context| {
            Ok((engine.nic.create_cq(context, entries, channel)?, entries))
        })
    }

    fn resize_cq(&self, cq: Cq, entries: u32) -> Result<u32> {
        self.call("ibv_resize_cq", |engine, context| {
            engine.nic.resize_cq(context, cq, entries).map(|()| entries)
        })
    }

    fn poll_cq(&self, cq: Cq, completions: &mut [Completion]) -> Result<usize> {
        self.node.site.will_poll();
        let mut has_driven = false;
        let count = self
            .node
            .call_uncounted(self.subject("ibv_poll_cq", None), |state| {
                if !state.engine.has_completions(cq) {
                    has_driven = true;
                    self.node.site.poll_drives();
                    state.drive();
                    state.engine.transmit(&mut state.link);
                }
                state.engine.poll_cq(self.context, cq, completions)
            });
        if has_driven {
            self.node.site.polled(count == Ok(0));
        }
        count
    }

    fn req_notify_cq(&self, cq: Cq, solicited_only: bool) -> Result<()> {
        self.node
            .call_uncounted(self.subject("ibv_req_notify_cq", None), |state| {
                state.engine.nic.arm_cq(self.context, cq, solicited_only)?;
                // A simulation is there to force such races.
                if self.node.site.backing() != Backing::Simulated {
                    state.engine.nic.close_arming_gap(cq);
                }
                Ok(())
            })
    }

    fn destroy_cq(&self, cq: Cq) -> Result<()> {
        self.release("ibv_destroy_cq", None, |engine, context| {
            engine.nic.destroy_cq(context, cq)
        })
    }

    fn create_qp(&self, pd: Pd, init: &QpInit) -> Result<QueuePair> {
        self.call_on("ibv_create_qp", None, |state| {
            state.connect(&self.node)?;
            state.engine.create_qp(self.context, pd, init)
        })
    }

    fn modify_qp(&self, qp: Qp, attr: &QpAttr, mask: QpMask) -> Result<()> {
        self.call_on("ibv_modify_qp", Some(qp), |state| {
            state.catch_up();
            state.engine.modify_qp(self.context, qp, attr, mask)
        })
    }

    fn query_qp(&self, qp: Qp) -> Result<QpAttr> {
        self.call_on("ibv_query_qp", Some(qp), |state| {
            state.catch_up();
            state.engine.query_qp(self.context, qp)
        })
    }

    fn explain(&self, qp: Qp) -> Option<String> {
        self.node.enter()?.engine.explain(self.context, qp)
    }

    fn destroy_qp(&self, qp: Qp) -> Result<()> {
        self.node
            .call(self.subject("ibv_destroy_qp", Some(qp)), |state| {
                state.catch_up();
                state.engine.destroy_qp(self.context, qp)
            })
    }

    unsafe fn post_send(&self, qp: Qp, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: our caller promises that inline data can be read during the call.
        let inline = |sge: &Sge| unsafe { Lent::new(sge.addr, sge.length.into()) };
        let (subject, mut outcome) = (self.subject("ibv_post_send", Some(qp)), Ok(()));
        self.node.site.between_polls(&mut || {
            outcome = self.post(subject, requests, |engine, request| {
                engine.post_send(self.context, qp, request, inline)
            });
        });
        outcome
    }

    unsafe fn post_recv(&self, qp: Qp, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        self.post(
            self.subject("ibv_post_recv", Some(qp)),
            requests,
            |engine, request| engine.post_recv(self.context, qp, request),
        )
    }

    fn create_srq(&self, pd: Pd, attr: SrqAttr) -> Result<(Srq, SrqAttr)> {
        self.call("ibv_create_srq", |engine, context| {
            engine.nic.create_srq(context, pd, attr)
        })
    }

    fn modify_srq(&self, srq: Srq, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.call("ibv_modify_srq", |engine, context| {
            engine.nic.modify_srq(context, srq, max_wr, limit)
        })
    }

    fn query_srq(&self, srq: Srq) -> Result<SrqAttr> {
        self.call("ibv_query_srq", |engine, context| {
            engine.nic.query_srq(context, srq)
        })
    }

    unsafe fn post_srq_recv(
        &self,
        srq: Srq,
        requests: &[RecvRequest<'_>],
    ) -> Result<(), PostError> {
        self.post(
            self.subject("ibv_post_srq_recv", None),
            requests,
            |engine, request| engine.nic.post_srq_recv(self.context, srq, request),
        )
    }

    fn destroy_srq(&self, srq: Srq) -> Result<()> {
        self.release("ibv_destroy_srq", None, |engine, context| {
            engine.nic.destroy_srq(context, srq)
        })
    }

    fn create_ah(&self, pd: Pd, address: &Address) -> Result<Ah> {
        self.call("ibv_create_ah", |engine, context| {
            engine.nic.create_ah(context, pd, address)
        })
    }

    fn destroy_ah(&self, ah: Ah) -> Result<()> {
        self.release("ibv_destroy_ah", None, |engine, context| {
            engine.nic.destroy_ah(context, ah)
        })
    }

    fn attach_mcast(&self, qp: Qp, group: Gid, _lid: u16) -> Result<()> {
        self.call_on("ibv_attach_mcast", Some(qp), |state| {
            state.engine.attach_mcast(self.context, qp, group)
        })
    }

    fn detach_mcast(&self, qp: Qp, group: Gid, _lid: u16) -> Result<()> {
        self.release("ibv_detach_mcast", Some(qp), |engine, context| {
            engine.detach_mcast(context, qp, group)
        })
    }
}
