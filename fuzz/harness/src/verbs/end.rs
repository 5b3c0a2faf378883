//! One host's device beside its model, and the calls that concern that host alone.

use std::fmt::Debug;

use softverbs_device::{
    Access, Cq, Errno, Operation, Pd, QpCaps, QpInit, QpType, QueuePair, Region, Remote, Result,
    SendFlags, SendRequest, Sge, Status,
};
use softverbs_emulator::Simulation;

use super::model::{self, Buffer, Done, MEMORY, Side, Verb, Work};
use crate::arena::Arena;

pub(super) const MOST_QPS: usize = 4;
pub(super) const MOST_DEPTH: usize = 8;

/// The lists hold the handles of the model's objects, destroyed ones too.
pub(super) struct End {
    pub model: Side,
    pub arena: Arena,
    pub domains: Vec<Pd>,
    pub regions: Vec<Region>,
    pub qps: Vec<QueuePair>,
    cqs: [Cq; 2],
}

/// Checks that the device answered as the model did.
#[track_caller]
pub(super) fn agree<T: Debug>(found: Result<T>, expected: Result<(), Errno>) -> Option<T> {
    let errno = found.as_ref().map(drop).map_err(|error| error.errno());
    assert_eq!(errno, expected, "{found:?}");
    found.ok()
}

impl End {
    pub(super) fn new(simulation: &Simulation, host: &str) -> Self {
        let pattern = |index: usize| {
            if index < 64 {
                0
            } else {
                (index % 251) as u8 ^ host.as_bytes()[0]
            }
        };
        let memory: Vec<u8> = (0..MEMORY).map(pattern).collect();
        let arena = Arena::new(&simulation.host(host), &memory);
        let create_cq = |()| {
            arena
                .device
                .create_cq((MOST_QPS * MOST_DEPTH) as u32, None)
                .unwrap()
                .0
        };
        let mut end = Self {
            model: Side {
                memory,
                ..Side::default()
            },
            cqs: [(); 2].map(create_cq),
            arena,
            domains: Vec::new(),
            regions: Vec::new(),
            qps: Vec::new(),
        };
        end.alloc();
        end.register(model::Region {
            domain: 0,
            part: 0..MEMORY,
            access: Access::from_bits_retain(0xf),
        });
        end
    }

    pub(super) fn alloc(&mut self) {
        self.domains.push(self.arena.device.alloc_pd().unwrap());
        self.model.domains.push(Some(()));
    }

    pub(super) fn dealloc(&mut self, domain: usize) {
        agree(
            self.arena.device.dealloc_pd(self.domains[domain]),
            self.model.dealloc(domain),
        );
    }

    pub(super) fn register(&mut self, region: model::Region) {
        let found = self.arena.register(
            self.domains[region.domain],
            region.part.clone(),
            region.access,
        );
        self.regions
            .extend(agree(found, self.model.register(region)));
    }

    pub(super) fn deregister(&mut self, region: usize) {
        let expected = self.model.regions[region]
            .take()
            .map(drop)
            .ok_or(Errno::EINVAL);
        agree(
            self.arena.device.dereg_mr(self.regions[region].mr),
            expected,
        );
    }

    pub(super) fn create_qp(&mut self, domain: usize, depth: usize) {
        let slots = depth as u32;
        let caps = QpCaps {
            max_send_wr: slots,
            max_recv_wr: slots,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let init = QpInit::new(QpType::Rc, self.cqs[0], self.cqs[1], caps);
        self.qps.push(
            self.arena
                .device
                .create_qp(self.domains[domain], &init)
                .unwrap(),
        );
        self.model.qps.push(Some(model::Qp::new(domain, depth)));
    }

    pub(super) fn destroy(&mut self, qp: usize) {
        agree(
            self.arena.device.destroy_qp(self.qps[qp].qp),
            self.model.destroy(qp),
        );
    }

    fn sge(&self, Buffer { region, part }: &Buffer) -> Sge {
        Sge {
            addr: part.start as u64,
            length: part.len() as u32,
            lkey: self.regions[*region].lkey,
        }
    }

    pub(super) fn receive(&mut self, qp: usize, id: u64, buffer: Buffer) {
        let found = self
            .arena
            .receive(self.qps[qp].qp, None, id, &[self.sge(&buffer)]);
        agree(found, self.model.receive(qp, id, buffer));
    }

    /// Posts work to the device alone.
    pub(super) fn post(
        &self,
        peer: &Self,
        qp: usize,
        work: &Work,
        mut flags: SendFlags,
    ) -> Result<()> {
        let remote = Remote {
            addr: work.remote.part.start as u64,
            rkey: peer.regions[work.remote.region].rkey,
        };
        let operation = match work.verb {
            Verb::Send => Operation::Send { imm: None },
            Verb::Write => Operation::Write { remote, imm: None },
            Verb::Read => Operation::Read { remote },
            Verb::FetchAdd(add) => Operation::FetchAdd {
                remote,
                add: add.into(),
            },
            Verb::CompareSwap(compare, swap) => Operation::CompareSwap {
                remote,
                compare: compare.into(),
                swap: swap.into(),
            },
        };
        let whole = self.sge(&work.local);
        let first = Sge {
            length: whole.length / 3,
            ..whole
        };
        let rest = Sge {
            addr: whole.addr + u64::from(first.length),
            length: whole.length - first.length,
            ..whole
        };
        flags.set(SendFlags::SIGNALED, work.is_signalled);
        self.arena.send(
            self.qps[qp].qp,
            SendRequest::new(work.id, operation, &[first, rest]).flags(flags),
        )
    }

    pub(super) fn poll(&mut self, queue: usize, most: usize) {
        let expected: Vec<_> = std::iter::from_fn(|| self.model.poll(queue))
            .take(most)
            .collect();
        let found = self
            .arena
            .poll(self.cqs[queue], most)
            .into_iter()
            .map(|it| Done {
                qp: self
                    .qps
                    .iter()
                    .position(|qp| qp.number == it.qp_number)
                    .unwrap(),
                id: it.id,
                status: it.status,
                bytes: if it.status == Status::Success {
                    it.byte_len as usize
                } else {
                    0
                },
            });
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }

    pub(super) fn compare(&self) {
        assert!(self.arena.holds(&self.model.memory), "the memory differs");
        for (pair, expected) in self.qps.iter().zip(&self.model.qps) {
            if let Some(expected) = expected {
                assert_eq!(
                    self.arena.device.query_qp(pair.qp).unwrap().state,
                    expected.state
                );
            }
        }
    }
}
