//! Open devices: their protection domains, quotas and asynchronous events.

use std::collections::VecDeque;
use std::task::Waker;

use softverbs_device::{Ah, AsyncEvent, Channel, Cq, Dm, EventKind, EventSource, Pd, Srq};

use super::refusal::{Object, find};
use super::{Engine, Nic, Table, Verdict};
use crate::fabric::Quota;
use crate::scenario::{Features, Limits};
use crate::world::PortId;

/// A program that never reads its events must not make us grow without end.
const MOST_EVENTS: usize = 1 << 16;

/// One opening of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context {
    id: u64,
    pub port: PortId,
}

pub(super) struct OpenContext {
    owner: Context,
    /// Once its device is removed, a context can only be emptied and closed.
    defunct: bool,
    events: VecDeque<AsyncEvent>,
    waker: Option<Waker>,
}

pub(super) struct Domain {
    owner: Context,
    pub users: u32,
}

object!(OpenContext, "device context");
object!(Domain, "protection domain");

/// The handles of what `context` owns, oldest first.
fn owned_by<T: Object>(table: &Table<T>, context: Context) -> Vec<u64> {
    let owned = table.iter().filter(|(_, object)| object.owner() == context);
    let mut handles: Vec<u64> = owned.map(|(&handle, _)| handle).collect();
    handles.sort_unstable();
    handles
}

impl Nic {
    pub(super) fn limits(&self, context: Context) -> &Limits {
        &self.world.spec(context.port).limits
    }

    pub(super) fn require(&self, context: Context, feature: Features, name: &str) -> Verdict {
        if self.world.spec(context.port).missing.contains(feature) {
            refuse!(EOPNOTSUPP, "the device has no {name}");
        }
        Ok(())
    }

    pub(super) fn take(&self, context: Context, quota: Quota, amount: u32) -> Verdict {
        let attr = &self.limits(context).attr;
        let (name, limit) = match quota {
            Quota::Pd => ("max_pd", attr.max_pd),
            Quota::Mr => ("max_mr", attr.max_mr),
            Quota::Mw => ("max_mw", attr.max_mw),
            Quota::Cq => ("max_cq", attr.max_cq),
            Quota::Qp => ("max_qp", attr.max_qp),
            Quota::Srq => ("max_srq", attr.max_srq),
            Quota::Ah => ("max_ah", attr.max_ah),
            Quota::DmBytes => (
                "max_dm_size",
                attr.max_dm_size.try_into().unwrap_or(u32::MAX),
            ),
        };
        if !self.member.take(context.port, quota, amount, limit) {
            refuse!(
                ENOMEM,
                "the device's {name} of {limit}, which its processes share, is used up"
            );
        }
        Ok(())
    }

    pub(super) fn give_back(&self, context: Context, quota: Quota, amount: u32) {
        self.member.give_back(context.port, quota, amount);
    }

    pub(super) fn raise(&mut self, context: Context, kind: EventKind, source: EventSource) {
        self.recorder.trace(self.now, format_args!("event {kind}"));
        if let Some(open) = self.contexts.get_mut(&context.id)
            && open.events.len() < MOST_EVENTS
        {
            open.events.push_back(AsyncEvent { kind, source });
            self.wakers.extend(open.waker.take());
        }
    }

    /// Withdraws the unread events of an object that is being destroyed.
    pub(super) fn forget_events(&mut self, context: Context, source: EventSource) {
        if let Some(open) = self.contexts.get_mut(&context.id) {
            open.events.retain(|event| event.source != source);
        }
    }

    pub(crate) fn open(&mut self, port: PortId) -> Context {
        let owner = Context {
            id: self.new_handle(),
            port,
        };
        let open = OpenContext {
            owner,
            defunct: false,
            events: VecDeque::new(),
            waker: None,
        };
        self.contexts.insert(owner.id, open);
        owner
    }

    pub(crate) fn check_present(&self, context: Context) -> Verdict {
        if self
            .contexts
            .get(&context.id)
            .is_none_or(|open| open.defunct)
        {
            refuse!(
                EIO,
                "the device was removed; close it, and open it again when it is back"
            );
        }
        Ok(())
    }

    pub(crate) fn poll_event(
        &mut self,
        context: Context,
        waker: &Waker,
    ) -> Verdict<Option<AsyncEvent>> {
        let open = find(&mut self.contexts, context.id, context)?;
        let event = open.events.pop_front();
        if event.is_none() {
            open.waker = Some(waker.clone());
        }
        Ok(event)
    }

    pub(crate) fn alloc_pd(&mut self, owner: Context) -> Verdict<Pd> {
        self.take(owner, Quota::Pd, 1)?;
        let pd = Pd(self.new_handle());
        self.domains.insert(pd.0, Domain { owner, users: 0 });
        Ok(pd)
    }

    pub(crate) fn dealloc_pd(&mut self, context: Context, pd: Pd) -> Verdict {
        let users = find(&mut self.domains, pd.0, context)?.users;
        if users > 0 {
            refuse!(
                EBUSY,
                "{users} QPs, regions or other objects still use the protection domain"
            );
        }
        self.domains.remove(&pd.0);
        self.give_back(context, Quota::Pd, 1);
        Ok(())
    }

    /// Takes one of `quota` for a new object in `pd`.
    pub(super) fn enter_domain(&mut self, context: Context, pd: Pd, quota: Quota) -> Verdict {
        find(&mut self.domains, pd.0, context)?;
        self.take(context, quota, 1)?;
        find(&mut self.domains, pd.0, context)?.users += 1;
        Ok(())
    }

    pub(super) fn leave_domain(&mut self, context: Context, pd: Pd, quota: Quota) {
        self.give_back(context, quota, 1);
        self.domains
            .entry(pd.0)
            .and_modify(|domain| domain.users -= 1);
    }
}

impl Engine {
    fn qps_of(&self, context: Context) -> Vec<u32> {
        let owned = self.qps.values().filter(|qp| qp.owner == context);
        let mut numbers: Vec<u32> = owned.map(|qp| qp.number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Destroys all that a context still holds, users before what they use.
    pub(crate) fn close(&mut self, context: Context) {
        for number in self.qps_of(context) {
            self.remove_qp(number);
        }
        let nic = &mut self.nic;
        nic.remove_keys(context);
        // None can be refused, since nothing uses these any more.
        owned_by(&nic.address_handles, context)
            .iter()
            .for_each(|&it| _ = nic.destroy_ah(context, Ah(it)));
        owned_by(&nic.srqs, context)
            .iter()
            .for_each(|&it| _ = nic.destroy_srq(context, Srq(it)));
        owned_by(&nic.cqs, context)
            .iter()
            .for_each(|&it| _ = nic.destroy_cq(context, Cq(it)));
        owned_by(&nic.channels, context)
            .iter()
            .for_each(|&it| _ = nic.destroy_channel(context, Channel(it)));
        owned_by(&nic.device_memory, context)
            .iter()
            .for_each(|&it| _ = nic.free_dm(context, Dm(it)));
        owned_by(&nic.domains, context)
            .iter()
            .for_each(|&it| _ = nic.dealloc_pd(context, Pd(it)));
        let waker = nic.contexts.remove(&context.id).and_then(|open| open.waker);
        nic.wakers.extend(waker);
    }

    /// Tells the contexts on `port`, or on every port, what has befallen it.
    pub(crate) fn handle_port_event(&mut self, port: Option<PortId>, kind: EventKind) {
        let living = self
            .nic
            .contexts
            .values()
            .filter(|open| !open.defunct)
            .map(|open| open.owner);
        let mut contexts: Vec<_> = living
            .filter(|it| port.is_none_or(|port| it.port == port))
            .collect();
        contexts.sort_unstable_by_key(|context| context.id);
        for context in contexts {
            if kind != EventKind::DeviceFatal {
                self.nic.raise(context, kind, EventSource::Port(1));
                continue;
            }
            self.nic.raise(context, kind, EventSource::Device);
            self.nic
                .contexts
                .entry(context.id)
                .and_modify(|open| open.defunct = true);
            let cause = format!("{} was removed", self.nic.world.name(context.port));
            for number in self.qps_of(context) {
                if let Some(qp) = self.qps.get_mut(&number) {
                    qp.break_down(&mut self.nic, None, cause.clone());
                }
            }
        }
    }

    /// The objects that exist, counted by kind, or `None` if there are none.
    pub(crate) fn inventory(&self) -> Option<String> {
        let nic = &self.nic;
        let counts = [
            (self.qps.len(), "QP"),
            (nic.cqs.len(), "CQ"),
            (nic.srqs.len(), "SRQ"),
            (nic.keys.count(), "memory region or window"),
            (nic.address_handles.len(), "address handle"),
            (nic.channels.len(), "completion channel"),
            (nic.device_memory.len(), "device memory allocation"),
            (nic.domains.len(), "protection domain"),
        ];
        let parts = counts.iter().filter(|(count, _)| *count > 0);
        let parts: Vec<String> = parts
            .map(|(count, name)| format!("{name}: {count}"))
            .collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}
