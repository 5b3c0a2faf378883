//! Packets with valid ICRCs into a live queue pair, between the program's own calls.
//!
//! The peer changes no byte that it was not given, and learns none. Each work request completes
//! once and in order, and a failure has a cause.

mod forgery;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use arbitrary::Arbitrary;
use softverbs_device::{
    Access, Address, Ah, CompletionOpcode, Cq, Mtu, Operation, QpAttr, QpCaps, QpInit, QpMask,
    QpState, QpType, QueuePair, Region, Remote, SendFlags, SendRequest, Sge, Srq, SrqAttr, Status,
    UdDestination, Window, WindowBind, WindowType,
};
use softverbs_emulator::Simulation;
use softverbs_emulator::fuzzing::Wiretap;

use crate::arena::Arena;
use crate::{GID_INDEX, gid_of};
use forgery::{Forgery, Knowledge};

const MTU: u32 = 256;
const PEER_QP: u32 = 0x99;
const DEPTH: u32 = 4;
const ZONE: usize = 768;

/// Fills the memory that the peer may not read.
const SECRET: u8 = 0xee;

/// A part of the arena, with a key of its own. Secrets lie between the parts.
#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Zone {
    Open,
    ReadOnly,
    WriteOnly,
    OtherDomain,
    Deregistered,
    Windowed,
    Local,
}

impl Zone {
    const ALL: [Self; 7] = {
        use Zone::*;
        [
            Open,
            ReadOnly,
            WriteOnly,
            OtherDomain,
            Deregistered,
            Windowed,
            Local,
        ]
    };

    fn range(self) -> Range<usize> {
        let start = 64 + self as usize * (ZONE + 64);
        start..start + ZONE
    }

    fn access(self) -> Access {
        let everything = Access::LOCAL_WRITE
            | Access::REMOTE_WRITE
            | Access::REMOTE_READ
            | Access::REMOTE_ATOMIC;
        match self {
            Self::ReadOnly => Access::REMOTE_READ,
            Self::WriteOnly => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Self::Windowed => Access::LOCAL_WRITE | Access::MW_BIND,
            Self::Local => Access::LOCAL_WRITE,
            _ => everything,
        }
    }
}

#[derive(Arbitrary, Debug)]
struct Setup {
    kind: u8,
    shares_receives: bool,
    is_strict: bool,
    wraps: bool,
    read_depth: u8,
    retries: u8,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Forge(Forgery),
    Repeat(u8),
    Raw([u8; 32], u8),
    Receive {
        offset: u8,
        length: u16,
    },
    Send {
        operation: u8,
        offset: u8,
        length: u16,
        is_fenced: bool,
    },
    Poll,
    Wait(u8),
    Move(u8),
    CloseOpenZone,
}

struct Victim {
    simulation: Simulation,
    tap: Wiretap,
    arena: Arena,
    kind: QpType,
    attr: QpAttr,
    pair: QueuePair,
    srq: Option<Srq>,
    /// For sends, and for receives.
    cqs: [Cq; 2],
    ah: Ah,
    regions: Vec<Region>,
    window: Window,
    /// The ids and sizes of the work that has not completed, by completion queue.
    posted: [VecDeque<(u64, u32)>; 2],
    next_id: u64,
    /// The memory as it must be, apart from what is `writable`.
    expected: Vec<u8>,
    writable: Vec<Range<usize>>,
    last_sent: u32,
    forged: Vec<Vec<u8>>,
    /// Whether the peer has sent what looks like a secret, and so could read one back.
    knows_secret: bool,
}

impl Victim {
    fn new(setup: &Setup) -> Self {
        let simulation = crate::two_hosts();
        let simulation = if setup.is_strict {
            simulation.strict()
        } else {
            simulation
        };
        let host = simulation.host("a");
        let tap = Wiretap::attach(&host, gid_of(1), gid_of(0));
        let mut expected = vec![SECRET; Zone::Local.range().end + 64];
        for zone in [Zone::Open, Zone::ReadOnly, Zone::Windowed, Zone::Local] {
            expected[zone.range()].fill(0);
        }
        let arena = Arena::new(&host, &expected);
        let device = &*arena.device;
        let [pd, other_pd] = [(); 2].map(|()| device.alloc_pd().unwrap());
        let regions = Vec::from(Zone::ALL.map(|zone| {
            let pd = if zone == Zone::OtherDomain {
                other_pd
            } else {
                pd
            };
            arena.register(pd, zone.range(), zone.access()).unwrap()
        }));
        device
            .dereg_mr(regions[Zone::Deregistered as usize].mr)
            .unwrap();

        let kind = [QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud][usize::from(setup.kind % 4)];
        let cqs = [(); 2].map(|()| device.create_cq(DEPTH, None).unwrap().0);
        let caps = QpCaps {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: 0,
        };
        let shared = SrqAttr {
            max_wr: DEPTH,
            max_sge: 2,
            srq_limit: 0,
        };
        let mut init = QpInit::new(kind, cqs[0], cqs[1], caps);
        init.srq = setup
            .shares_receives
            .then(|| device.create_srq(pd, shared).unwrap().0);
        let pair = device.create_qp(pd, &init).unwrap();
        let address = Address::by_gid(1, GID_INDEX, gid_of(1));
        let mut attr = QpAttr::towards(address, PEER_QP, Mtu::B256);
        let psn = if setup.wraps { 0xff_fffe } else { 0 };
        (attr.rq_psn, attr.sq_psn, attr.timeout) = (psn, psn, 8);
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) =
            (setup.read_depth % 4, setup.read_depth / 4 % 4);
        (attr.retry_cnt, attr.rnr_retry) = (setup.retries % 8, setup.retries / 8 % 8);
        attr.bring_up(device, pair.qp, kind).unwrap();
        Self {
            ah: device.create_ah(pd, &address).unwrap(),
            window: device.alloc_mw(pd, WindowType::Two).unwrap(),
            srq: init.srq,
            posted: Default::default(),
            next_id: 0,
            writable: vec![Zone::Open.range(), Zone::WriteOnly.range()],
            last_sent: psn,
            forged: Vec::new(),
            knows_secret: false,
            simulation,
            tap,
            arena,
            kind,
            attr,
            pair,
            cqs,
            regions,
            expected,
        }
    }

    /// A buffer in the local zone, in two pieces.
    fn buffer(&self, offset: u8, length: u16) -> (Range<usize>, [Sge; 2]) {
        let start = Zone::Local.range().start + usize::from(offset);
        let end = (start + usize::from(length) % ZONE).min(Zone::Local.range().end);
        let (middle, lkey) = (
            start + (end - start) / 3,
            self.regions[Zone::Local as usize].lkey,
        );
        let sge = |part: Range<usize>| Sge {
            addr: part.start as u64,
            length: part.len() as u32,
            lkey,
        };
        (start..end, [sge(start..middle), sge(middle..end)])
    }

    fn send(&mut self, operation: u8, offset: u8, length: u16, is_fenced: bool) {
        let (remote, rkey) = (Remote::default(), self.window.rkey);
        let shown = Zone::Windowed.range().start + 8..Zone::Windowed.range().end - 8;
        let bind = WindowBind {
            mr: Some(self.regions[Zone::Windowed as usize].mr),
            addr: shown.start as u64,
            length: shown.len() as u64,
            access: Access::REMOTE_WRITE | Access::REMOTE_READ,
        };
        let (operation, length) = match operation % 6 {
            0 => (Operation::Send { imm: None }, length),
            1 => (
                Operation::Write {
                    remote,
                    imm: Some(1),
                },
                length,
            ),
            2 => (Operation::Read { remote }, length),
            3 => (Operation::FetchAdd { remote, add: 1 }, 8),
            4 => (
                Operation::BindWindow {
                    mw: self.window.mw,
                    rkey,
                    bind,
                },
                0,
            ),
            _ => (Operation::LocalInvalidate { rkey }, 0),
        };
        let (part, sges) = self.buffer(offset, length);
        let mut flags = SendFlags::SIGNALED;
        flags.set(SendFlags::FENCE, is_fenced);
        let to = UdDestination {
            ah: self.ah,
            qp_number: PEER_QP,
            qkey: 0,
        };
        let request = SendRequest::new(self.next_id, operation, &sges)
            .flags(flags)
            .to(to);
        if self.arena.send(self.pair.qp, request).is_ok() {
            self.posted[0].push_back((self.next_id, part.len() as u32));
            match operation {
                Operation::Read { .. } | Operation::FetchAdd { .. } => self.writable.push(part),
                Operation::BindWindow { .. } => self.writable.push(shown),
                _ => {}
            }
        }
    }

    fn state(&self) -> QpAttr {
        self.arena.device.query_qp(self.pair.qp).unwrap()
    }

    fn deliver(&mut self, packet: Vec<u8>) {
        self.knows_secret |= packet.contains(&SECRET);
        self.tap.inject(packet.clone());
        self.forged.push(packet);
    }

    fn step(&mut self, step: Step) {
        self.next_id += 1;
        match step {
            Step::Forge(forgery) => {
                let mut keys: Vec<_> = self.regions.iter().map(|region| region.rkey).collect();
                keys[Zone::Windowed as usize] = self.window.rkey;
                self.deliver(forgery.write(&Knowledge {
                    service: match self.kind {
                        QpType::Rc => 0,
                        QpType::Uc => 0x20,
                        _ => 0x60,
                    },
                    qp_number: self.pair.number,
                    expected: self.state().rq_psn,
                    last_sent: self.last_sent,
                    keys: &keys,
                }));
            }
            Step::Repeat(choice) => {
                if let Some(index) = crate::place_in(&self.forged, choice) {
                    self.deliver(self.forged[index].clone());
                }
            }
            Step::Raw(bytes, length) => {
                let mut packet = bytes.to_vec();
                packet.resize(length.into(), 0);
                self.deliver(packet);
            }
            Step::Receive { offset, length } => {
                let (part, sges) = self.buffer(offset, length);
                if self
                    .arena
                    .receive(self.pair.qp, self.srq, self.next_id, &sges)
                    .is_ok()
                {
                    self.posted[1].push_back((self.next_id, part.len() as u32));
                    self.writable.push(part);
                }
            }
            Step::Send {
                operation,
                offset,
                length,
                is_fenced,
            } => self.send(operation, offset, length, is_fenced),
            Step::Poll => self.poll(),
            Step::Wait(exponent) => self
                .simulation
                .advance(Duration::from_micros(4 << (exponent % 13))),
            Step::Move(choice) => {
                self.move_to([QpState::Sqd, QpState::Rts, QpState::Error][usize::from(choice % 3)])
            }
            Step::CloseOpenZone => {
                let open = Zone::Open.range();
                if self
                    .arena
                    .device
                    .dereg_mr(self.regions[Zone::Open as usize].mr)
                    .is_ok()
                {
                    self.expected[open.clone()].copy_from_slice(&self.arena.bytes()[open.clone()]);
                    self.writable.retain(|part| *part != open);
                }
            }
        }
        self.overhear();
    }

    fn move_to(&mut self, state: QpState) {
        self.attr.state = state;
        _ = self
            .arena
            .device
            .modify_qp(self.pair.qp, &self.attr, QpMask::STATE);
    }

    fn overhear(&mut self) {
        for sent in self.tap.take_sent() {
            if sent.is_request {
                self.last_sent = sent.psn;
            } else if !self.knows_secret {
                // One such byte may be the sum of an atomic.
                let mut pairs = sent.payload.windows(2);
                assert!(pairs.all(|it| it != [SECRET; 2]), "a secret got out");
            }
        }
    }

    fn poll(&mut self) {
        for (cq, posted) in self.cqs.iter().zip(&mut self.posted) {
            for completion in self.arena.poll(*cq, DEPTH as usize) {
                let (id, size) = posted.pop_front().expect("a completion of nothing");
                assert_eq!(completion.id, id, "{completion:?}");
                match completion.status {
                    Status::Success if completion.opcode == CompletionOpcode::RecvWriteImm => {}
                    Status::Success => assert!(completion.byte_len <= size, "{completion:?}"),
                    Status::Flushed => {}
                    _ => assert!(self.arena.device.explain(self.pair.qp).is_some()),
                }
            }
        }
    }

    fn finish(mut self) {
        self.move_to(QpState::Error);
        self.poll();
        self.overhear();
        assert_eq!(self.posted[0], [], "sends never completed");
        assert!(
            self.srq.is_some() || self.posted[1].is_empty(),
            "receives never completed"
        );
        let found = self.arena.bytes();
        for part in self.writable {
            self.expected[part.clone()].copy_from_slice(&found[part]);
        }
        assert!(found == self.expected, "the peer wrote where it may not");
    }
}

/// Runs the target.
pub fn run(input: &[u8]) {
    let (setup, steps) = crate::script(input, 64);
    let mut victim = Victim::new(&setup);
    steps.into_iter().for_each(|step| victim.step(step));
    victim.finish();
}
