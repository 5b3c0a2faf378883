//! A device with one completion queue and one region.
#![allow(unsafe_code, reason = "lends memory to a device")]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use softverbs_device::{
    Access, Address, Completion, Cq, Device, Gid, Host, Mtu, Operation, Pd, QpAttr, QpCaps, QpInit,
    QpType, QueuePair, RecvRequest, Region, Remote, SendRequest, Sge, Span, Status,
};

/// The entry of the default GID table that is RoCE v2 over IPv4.
const GID_INDEX: u8 = 3;

pub(crate) const DEPTH: usize = 16;

/// Work names the memory by offset.
pub(crate) struct Nic {
    /// Dropped before `memory`.
    pub device: Arc<dyn Device>,
    pub gid: Gid,
    pub region: Region,
    /// The exponent of new connections' ACK timeout.
    pub timeout: u8,
    pd: Pd,
    cq: Cq,
    memory: Vec<u8>,
}

impl Nic {
    pub(crate) fn new(host: &dyn Host, mut memory: Vec<u8>) -> Self {
        let device = host.open("softverbs0").unwrap();
        let (pd, cq) = (
            device.alloc_pd().unwrap(),
            device.create_cq(1 << 16, None).unwrap().0,
        );
        let span = Span {
            iova: 0,
            ..Span::new(memory.as_mut_ptr(), memory.len())
        };
        let access = Access::LOCAL_WRITE
            | Access::REMOTE_WRITE
            | Access::REMOTE_READ
            | Access::REMOTE_ATOMIC;
        // SAFETY: the memory outlives the device, and is read only once its work is over.
        let region = unsafe { device.reg_mr(pd, span, access) }.unwrap();
        let gid = device.query_gids(1).unwrap()[usize::from(GID_INDEX)].gid;
        Self {
            device,
            gid,
            region,
            timeout: 14,
            pd,
            cq,
            memory,
        }
    }

    pub(crate) fn create_qp(&self) -> QueuePair {
        let slots = DEPTH as u32;
        let caps = QpCaps {
            max_send_wr: slots,
            max_recv_wr: slots,
            ..QpCaps::default()
        };
        let init = QpInit::new(QpType::Rc, self.cq, self.cq, caps);
        self.device.create_qp(self.pd, &init).unwrap()
    }

    pub(crate) fn connect(&self, ours: QueuePair, gid: Gid, theirs: u32) {
        let mut attr = QpAttr::towards(Address::by_gid(1, GID_INDEX, gid), theirs, Mtu::B4096);
        attr.timeout = self.timeout;
        attr.bring_up(&*self.device, ours.qp, QpType::Rc).unwrap();
    }

    /// Connects a new QP here to a new one at `peer`.
    pub(crate) fn pair_with(&self, peer: &Self) -> [QueuePair; 2] {
        let (ours, theirs) = (self.create_qp(), peer.create_qp());
        self.connect(ours, peer.gid, theirs.number);
        peer.connect(theirs, self.gid, ours.number);
        [ours, theirs]
    }

    /// A place in the memory, as a peer names it.
    pub(crate) fn at(&self, offset: usize) -> Remote {
        Remote {
            addr: offset as u64,
            rkey: self.region.rkey,
        }
    }

    fn sge(&self, part: Range<usize>) -> [Sge; 1] {
        [Sge {
            addr: part.start as u64,
            length: part.len() as u32,
            lkey: self.region.lkey,
        }]
    }

    /// The work's id is the start of `part`.
    pub(crate) fn post(&self, pair: QueuePair, operation: Operation, part: Range<usize>) {
        let (id, sges) = (part.start as u64, self.sge(part));
        // SAFETY: the key reaches only the region.
        unsafe {
            self.device
                .post_send(pair.qp, &[SendRequest::new(id, operation, &sges)])
        }
        .unwrap();
    }

    pub(crate) fn receive(&self, pair: QueuePair, part: Range<usize>) {
        let (id, sges) = (part.start as u64, &self.sge(part));
        // SAFETY: the key reaches only the region.
        unsafe { self.device.post_recv(pair.qp, &[RecvRequest { id, sges }]) }.unwrap();
    }

    /// Takes some completions, which must be successes. With none, it naps rather than spins.
    pub(crate) fn poll(&self) -> Vec<Completion> {
        let mut completions = vec![Completion::default(); DEPTH];
        let count = self.device.poll_cq(self.cq, &mut completions).unwrap();
        completions.truncate(count);
        completions
            .iter()
            .for_each(|it| assert_eq!(it.status, Status::Success, "{it:?}"));
        if count == 0 {
            std::thread::sleep(Duration::from_millis(2));
        }
        completions
    }

    pub(crate) fn complete(&self, mut count: usize) {
        while count > 0 {
            count = count
                .checked_sub(self.poll().len())
                .expect("too many completions");
        }
    }

    /// Closes the device, and gives the memory back.
    pub(crate) fn into_memory(self) -> Vec<u8> {
        self.memory
    }
}
