//! Sequences of verbs calls on two hosts, mistakes and packet faults included, against a model.
//!
//! Error numbers, completions, QP states and memory must be the model's.

mod end;
mod model;

use std::time::Duration;

use arbitrary::Arbitrary;
use softverbs_device::{Access, Address, Mtu, QpAttr, QpMask, QpState, QpType, SendFlags, Status};
use softverbs_emulator::{Rule, Simulation};

use crate::{GID_INDEX, gid_of, place_in};
use end::{End, MOST_DEPTH, MOST_QPS, agree};
use model::{Buffer, MEMORY, RECEIVES, SENDS, Verb, Work};

/// Longer than all of a QP's retries.
const SETTLING: Duration = Duration::from_millis(50);

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Place {
    region: u8,
    start: u16,
}

impl Place {
    fn on(self, end: &End, length: usize) -> Buffer {
        let start = usize::from(self.start) % MEMORY;
        Buffer {
            region: usize::from(self.region) % end.regions.len(),
            part: start..start + length,
        }
    }
}

#[derive(Arbitrary, Debug)]
struct Request {
    verb: Verb,
    length: u16,
    local: Place,
    remote: Place,
    is_signalled: bool,
}

/// Something that befalls one packet, and that a reliable connection must hide.
#[derive(Arbitrary, Debug)]
struct Fault {
    action: u8,
    nth: u8,
}

impl Fault {
    fn rule(&self) -> Rule {
        let rule = match self.action % 5 {
            0 => Rule::drop(),
            1 => Rule::duplicate(),
            2 => Rule::reorder(),
            3 => Rule::corrupt(),
            _ => Rule::delay(Duration::from_micros(u64::from(self.action) * 6)),
        };
        let host = if self.nth < 128 { "a" } else { "b" };
        rule.host(host)
            .nth(1 + u64::from(self.nth % 16))
            .lasting(SETTLING / 2)
    }
}

#[derive(Arbitrary, Debug)]
enum Call {
    Alloc,
    Dealloc,
    Register { start: u16, end: u16, access: u8 },
    Deregister,
    Connect { depth: u8 },
    Modify(u8),
    Destroy,
    Receive(Place, u16),
    Send(Vec<Request>, [Option<Fault>; 3]),
    Poll(u8),
}

#[derive(Arbitrary, Debug)]
struct Step {
    side: bool,
    /// Picks the domain, region, QP or CQ that the call is on.
    object: u8,
    call: Call,
}

struct Rig {
    simulation: Simulation,
    ends: [End; 2],
    first_psn: u32,
    last_id: u64,
}

impl Rig {
    fn connect(&mut self, domain: u8, depth: u8) {
        let living = |end: &End| {
            place_in(&end.domains, domain).filter(|&it| end.model.domains[it].is_some())
        };
        let (qp @ ..MOST_QPS, [Some(a), Some(b)]) =
            (self.ends[0].qps.len(), self.ends.each_ref().map(living))
        else {
            return;
        };
        for (end, domain) in self.ends.iter_mut().zip([a, b]) {
            end.create_qp(domain, MOST_DEPTH - usize::from(depth) % MOST_DEPTH);
        }
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            (0..2).for_each(|side| self.modify(side, qp, state));
        }
    }

    fn modify(&mut self, side: usize, qp: usize, state: QpState) {
        let peer = &self.ends[1 - side];
        let address = Address::by_gid(1, GID_INDEX, gid_of(1 - side));
        let mut attr = QpAttr::towards(address, peer.qps[qp].number, Mtu::B256);
        let theirs = peer
            .arena
            .device
            .query_qp(peer.qps[qp].qp)
            .unwrap_or_default();
        attr.rq_psn = if theirs.state == QpState::Rts {
            theirs.sq_psn
        } else {
            self.first_psn
        };
        (attr.state, attr.sq_psn, attr.timeout, attr.rnr_retry) = (state, theirs.rq_psn, 8, 1);
        (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (2, 2);
        let end = &mut self.ends[side];
        let found =
            end.arena
                .device
                .modify_qp(end.qps[qp].qp, &attr, QpMask::required(QpType::Rc, state));
        agree(found, end.model.modify(qp, state));
    }

    fn send(&mut self, side: usize, qp: usize, requests: &[Request], faults: &[Option<Fault>]) {
        let [end, peer] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let mut plan = Vec::new();
        for request in requests.iter().take(MOST_DEPTH + 1) {
            let length = match request.verb {
                Verb::FetchAdd(_) | Verb::CompareSwap(..) => 8,
                _ => usize::from(request.length) % (MEMORY / 2),
            };
            self.last_id += 1;
            let work = Work {
                id: self.last_id,
                verb: request.verb,
                local: request.local.on(end, length),
                remote: request.remote.on(peer, length),
                is_signalled: request.is_signalled,
            };
            plan.push((end.model.send(&mut peer.model, qp, &work), work));
        }
        // How a failure shows depends on what else is under way, so work that fails goes alone.
        let is_smooth = plan
            .iter()
            .all(|(outcome, _)| matches!(outcome, Ok(Status::Success) | Err(_)));
        for fault in faults.iter().flatten().filter(|_| is_smooth) {
            self.simulation.inject(fault.rule()).unwrap();
        }
        let mut has_fetched = false;
        for (outcome, work) in plan {
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::FENCE, has_fetched && work.verb != Verb::Read);
            has_fetched |= work.verb.fetches();
            agree(end.post(peer, qp, &work, flags), outcome.map(drop));
            if !is_smooth {
                self.simulation.advance(SETTLING);
            }
        }
        self.simulation.advance(SETTLING);
        self.ends.iter().for_each(End::compare);
    }

    fn step(&mut self, Step { side, object, call }: Step) {
        let side = usize::from(side);
        let end = &mut self.ends[side];
        let among = |count: usize| usize::from(object) % count;
        let (domain, region, qp) = (
            among(end.domains.len()),
            among(end.regions.len()),
            among(end.qps.len()),
        );
        match call {
            Call::Alloc => end.alloc(),
            Call::Dealloc => end.dealloc(domain),
            Call::Register {
                start,
                end: last,
                access,
            } => {
                let [start, last] = [start, last].map(|it| usize::from(it) % MEMORY);
                let access = Access::from_bits_retain((access % 16).into());
                end.register(model::Region {
                    domain,
                    part: start..last,
                    access,
                });
            }
            Call::Deregister => end.deregister(region),
            Call::Connect { depth } => self.connect(object, depth),
            Call::Modify(state) => {
                use QpState::*;
                self.modify(
                    side,
                    qp,
                    [Reset, Init, Rtr, Rts, Error][usize::from(state % 5)],
                );
            }
            Call::Destroy => end.destroy(qp),
            Call::Receive(place, length) => {
                self.last_id += 1;
                end.receive(
                    qp,
                    self.last_id,
                    place.on(end, usize::from(length) % MEMORY),
                );
            }
            Call::Send(requests, faults) => self.send(side, qp, &requests, &faults),
            Call::Poll(most) => end.poll(among(2), (most % 8).into()),
        }
    }
}

/// Runs the target.
pub fn run(input: &[u8]) {
    let (before_wrap, steps): (u8, _) = crate::script(input, 48);
    let simulation = crate::two_hosts();
    let mut rig = Rig {
        ends: ["a", "b"].map(|host| End::new(&simulation, host)),
        simulation,
        first_psn: 0xff_ffff - u32::from(before_wrap),
        last_id: 0,
    };
    rig.connect(0, 0);
    steps.into_iter().for_each(|step| rig.step(step));
    for end in &mut rig.ends {
        end.compare();
        end.poll(SENDS, MOST_QPS * MOST_DEPTH);
        end.poll(RECEIVES, MOST_QPS * MOST_DEPTH);
    }
}
