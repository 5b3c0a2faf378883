//! One random program. It makes no call whose result is a matter of timing, or one of
//! Soft-RoCE's [departures](crate::departures).

use std::fmt::Write as _;

use softverbs_device::*;

use super::dice::Dice;
use super::transcript::{Disagreement, Transcript};
use crate::rig::{Buffer, EVERY_RIGHT, Endpoint, Nic, QKEY, Rig};

const STEPS: usize = 30;
const REGION_SIZE: usize = 4096;
/// The largest datagram that both kinds of device carry.
const DATAGRAM: usize = 1024;

/// The smallest MTU.
const ONE_PACKET: usize = 256;

type Agreement = Result<(), Disagreement>;

struct Side<'a> {
    end: Endpoint<'a>,
    /// Two with every right; then one with some, one of another domain, and one deregistered.
    regions: [Buffer<'a>; 5],
    /// Takes the headers of datagrams, which hold addresses and so differ.
    header: Buffer<'a>,
    receives: u32,
}

impl<'a> Side<'a> {
    fn new(nic: &'a Nic, kind: QpType, dice: &mut Dice) -> Self {
        let rights = dice.pick(&[
            Access::empty(),
            Access::LOCAL_WRITE,
            Access::REMOTE_READ,
            Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            Access::LOCAL_WRITE | Access::REMOTE_ATOMIC,
        ]);
        let elsewhere = nic.device.alloc_pd().unwrap();
        let regions = [
            nic.buffer(REGION_SIZE),
            nic.buffer(REGION_SIZE),
            nic.buffer_with(REGION_SIZE, rights),
            nic.register(elsewhere, nic.allocate(REGION_SIZE), EVERY_RIGHT)
                .unwrap(),
            nic.buffer(REGION_SIZE),
        ];
        let header = nic.buffer(40);
        nic.device.dereg_mr(regions[4].region.mr).unwrap();
        let signal_all = dice.one_in(4);
        let end = nic.endpoint_with(kind, |init| init.signal_all = signal_all);
        Self {
            end,
            regions,
            header,
            receives: 0,
        }
    }

    /// A range of one of its regions. If it is `risky`, then now and then one that may not be used.
    fn place(
        &self,
        dice: &mut Dice,
        length: usize,
        risky: bool,
        text: &mut String,
    ) -> (Sge, Remote) {
        let region = if risky && dice.one_in(16) {
            2 + dice.below(3)
        } else {
            dice.below(2)
        };
        let offset = match risky && dice.one_in(50) {
            true => (REGION_SIZE - length + 8) & !7,
            false => dice.below(REGION_SIZE - length + 1) & if length == 8 { !7 } else { !0 },
        };
        write!(text, " {region}:{offset}+{length}").unwrap();
        (
            self.regions[region].sge(offset..offset + length),
            self.regions[region].remote(offset),
        )
    }

    /// A list of up to three pieces, none of them empty, with `length` bytes in all.
    fn list(&self, dice: &mut Dice, mut length: usize, risky: bool, text: &mut String) -> Vec<Sge> {
        let mut list = Vec::new();
        while length > 0 {
            let piece = if list.len() < 2 && dice.one_in(3) {
                1 + dice.below(length)
            } else {
                length
            };
            list.push(self.place(dice, piece, risky, text).0);
            length -= piece;
        }
        list
    }

    fn refill(&self, seed: u64) {
        (seed..)
            .zip(self.regions)
            .for_each(|(seed, region)| _ = region.filled(seed));
    }
}

struct Program<'a> {
    dice: Dice,
    transcript: &'a mut Transcript,
    kind: QpType,
    sides: [Side<'a>; 2],
    /// Goes through random changes of state, and carries nothing.
    spare: Endpoint<'a>,
    next_id: u64,
}

pub(super) async fn run(rig: &Rig, seed: u64, transcript: &mut Transcript) -> Agreement {
    let mut dice = Dice::new(seed);
    let kind = dice.pick(&[QpType::Rc, QpType::Rc, QpType::Rc, QpType::Uc, QpType::Ud]);
    let sides = [&rig.a, &rig.b].map(|nic| Side::new(nic, kind, &mut dice));
    let spare = rig.a.endpoint(dice.pick(QpType::ALL));
    let mut program = Program {
        dice,
        transcript,
        kind,
        sides,
        spare,
        next_id: 0,
    };
    program.connect()?;
    for _ in 0..STEPS {
        program.step().await?;
    }
    program.transcript.note("the end".to_owned())
}

impl Program<'_> {
    async fn step(&mut self) -> Agreement {
        let side = self.dice.below(2);
        let is_broken = |side: &Side<'_>| side.end.state() != QpState::Rts;
        let broken = self.sides.iter().any(is_broken);
        if broken && !self.dice.one_in(4) {
            self.connect()?;
        }
        match self.dice.below(40) {
            0 => {
                self.transcript.note(format!("{side}: to ERR"))?;
                self.sides[side].end.move_to(QpState::Error).unwrap();
            }
            1..14 => return self.modify_spare(),
            _ => {
                while !is_broken(&self.sides[1 - side])
                    && self.sides[1 - side].receives < 3
                    && !self.dice.one_in(8)
                {
                    self.receive(1 - side)?;
                }
                self.send(side)?;
            }
        }
        self.observe().await
    }

    fn connect(&mut self) -> Agreement {
        let dice = &mut self.dice;
        let (mtu, psn) = (
            dice.pick(&[Mtu::B256, Mtu::B512, Mtu::B1024]),
            dice.pick(&[0, 0x80_0000, 0xff_fffa]),
        );
        let withheld = match dice.one_in(8) {
            true => dice.pick(&[
                Access::REMOTE_WRITE,
                Access::REMOTE_READ,
                Access::REMOTE_ATOMIC,
            ]),
            false => Access::empty(),
        };
        let (depth, rnr_retry) = (dice.pick(&[1, 2, 4]), dice.pick(&[0, 1]));
        for (index, side) in (0..).zip(&mut self.sides) {
            side.end.move_to(QpState::Reset).unwrap();
            side.receives = 0;
            side.refill(index * 10);
        }
        for side in 0..2 {
            self.sides[side]
                .end
                .connect_with(&self.sides[1 - side].end, |attr| {
                    (attr.path_mtu, attr.sq_psn, attr.rq_psn) = (mtu, psn, psn);
                    (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (depth, depth);
                    (attr.timeout, attr.retry_cnt, attr.rnr_retry) = (13, 1, rnr_retry);
                    attr.access -= withheld;
                });
        }
        let kind = self.kind;
        self.transcript.note(format!(
            "connect {kind}, MTU {mtu}, PSN {psn:#x}, without {withheld:?}"
        ))
    }

    fn modify_spare(&mut self) -> Agreement {
        use QpState::*;

        let (from, kind) = (self.spare.state(), self.spare.init.kind);
        let mut attr = self.spare.towards(&self.sides[1].end);
        attr.cur_state = from;
        attr.state = match (from, self.dice.one_in(3)) {
            (Reset, false) => Init,
            (Init, false) => Rtr,
            (Rtr, false) => Rts,
            (Error, false) => Reset,
            _ => self.dice.pick(&[Reset, Init, Rtr, Rts, Rts, Sqe, Error]),
        };
        let mut mask = if attr.state == from {
            QpMask::STATE
        } else {
            QpMask::required(kind, attr.state)
        };
        if self.dice.one_in(2) {
            let flags = QpMask::all().iter_names().map(|(_, flag)| flag);
            // The emulator has no alternate paths.
            let unsupported = QpMask::ALT_PATH | QpMask::PATH_MIG_STATE;
            mask ^= self.dice.pick(&Vec::from_iter(
                flags.filter(|flag| !unsupported.contains(*flag)),
            ));
        }
        let result = self
            .spare
            .modify(&attr, mask)
            .map_err(|error| error.errno());
        let (to, now) = (attr.state, self.spare.state());
        self.transcript.note(format!(
            "spare {kind}: {from} to {to} with {mask:?}: {result:?}, {now}"
        ))
    }

    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn receive(&mut self, side: usize) -> Agreement {
        let id = self.id();
        let (dice, own) = (&mut self.dice, &mut self.sides[side]);
        let mut text = format!("{side}: receive {id}");
        let length = if dice.one_in(12) {
            dice.below(600)
        } else {
            3000
        };
        let mut sges = own.list(dice, length, true, &mut text);
        if self.kind == QpType::Ud {
            sges.insert(0, own.header.all()[0]);
        }
        own.receives += 1;
        let result = own.end.try_recv(&[RecvRequest { id, sges: &sges }]);
        self.transcript.note(format!(
            "{text}: {:?}",
            result.map_err(|refused| refused.error.errno())
        ))
    }

    /// An operation for `side` to post, and its local memory.
    fn operation(&mut self, side: usize, risky: bool, text: &mut String) -> (Operation, Vec<Sge>) {
        let (dice, own, peer) = (&mut self.dice, &self.sides[side], &self.sides[1 - side]);
        let (choices, longest) = match self.kind {
            QpType::Rc => (8, 3000),
            QpType::Uc => (4, 3000),
            _ => (2, DATAGRAM),
        };
        let choice = dice.below(choices);
        let lengths = [
            0,
            1,
            8,
            256,
            512,
            1024,
            dice.below(64),
            dice.below(longest),
            dice.below(longest),
        ];
        let length = if choice >= 6 { 8 } else { dice.pick(&lengths) };
        // Departure::UcLosesNextMessage
        let may_have_imm = self.kind != QpType::Uc || choice < 2 || length <= ONE_PACKET;
        let imm = (may_have_imm && dice.one_in(2)).then(|| dice.below(1 << 30) as u32);
        let name = [
            "SEND", "SEND", "WRITE", "WRITE", "READ", "READ", "ADD", "SWAP",
        ][choice];
        write!(text, " {name} imm={imm:?}").unwrap();
        let mut remote = || peer.place(dice, length, true, text).1;
        let operation = match name {
            "SEND" => Operation::Send { imm },
            "WRITE" => Operation::Write {
                remote: remote(),
                imm,
            },
            "READ" => Operation::Read { remote: remote() },
            "ADD" => Operation::FetchAdd {
                remote: remote(),
                add: imm.map_or(u64::MAX, u64::from),
            },
            _ => {
                // With immediate data chosen, it compares with what the word holds.
                let remote = remote();
                let region = peer
                    .regions
                    .iter()
                    .find(|region| region.region.rkey == remote.rkey)
                    .unwrap();
                let index = (remote.addr - region.span.iova) as usize / 8;
                let compare = imm.map_or(0, |_| region.word(index.min(REGION_SIZE / 8 - 1)));
                Operation::CompareSwap {
                    remote,
                    compare,
                    swap: 0x0102_0304,
                }
            }
        };
        text.push_str(" local");
        // A device may check local keys before a message or as it goes, and only for one packet
        // that it sends does this come to the same.
        let sges = match choice >= 6 {
            true => vec![own.place(dice, 8, false, text).0],
            false => own.list(
                dice,
                length,
                risky && choice < 4 && length <= ONE_PACKET,
                text,
            ),
        };
        (operation, sges)
    }

    fn send(&mut self, side: usize) -> Agreement {
        let mut text = format!("{side}: post");
        let (mut work, mut follows_fetch) = (Vec::new(), false);
        for _ in 0..self.dice.pick(&[1, 1, 2, 3]) {
            let id = self.id();
            write!(text, "\n     {id}").unwrap();
            let inline = self.dice.one_in(8);
            // Departure::NoRetryBeforeLocalError
            let (operation, mut sges) = self.operation(side, work.is_empty() && !inline, &mut text);
            let fetches = !matches!(operation, Operation::Send { .. } | Operation::Write { .. });
            // Without the fence, a READ would race with the work after it.
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::FENCE, follows_fetch);
            flags.set(SendFlags::INLINE, inline && !fetches);
            flags.set(SendFlags::SIGNALED, !self.dice.one_in(4));
            if self.dice.one_in(60) && !sges.is_empty() {
                sges = vec![
                    Sge {
                        length: 8,
                        ..sges[0]
                    };
                    40
                ];
            }
            let qkey = if self.dice.one_in(10) { QKEY + 1 } else { QKEY };
            write!(text, " in {} pieces, {flags:?}, Q_Key {qkey:x}", sges.len()).unwrap();
            work.push((id, operation, sges, flags, qkey));
            if follows_fetch {
                break; // Departure::FenceDeadlock
            }
            follows_fetch = fetches;
        }
        let (own, peer) = (&self.sides[side].end, &self.sides[1 - side].end);
        let destination = (self.kind == QpType::Ud).then(|| own.destination(peer));
        let requests = work.iter().map(|(id, operation, sges, flags, qkey)| {
            let mut request = SendRequest::new(*id, *operation, sges).flags(*flags);
            request.destination = destination.map(|to| UdDestination { qkey: *qkey, ..to });
            request
        });
        let result = own.try_post(&Vec::from_iter(requests));
        let result = result.map_err(|refused| (refused.posted, refused.error.errno()));
        self.transcript.note(format!("{text}: {result:?}"))
    }

    async fn observe(&mut self) -> Agreement {
        let mut queues: [[Vec<Completion>; 2]; 2] = Default::default();
        let sides = &self.sides;
        let look = || {
            let mut text = String::new();
            for (Side { end, .. }, queues) in sides.iter().zip(&mut queues) {
                // Departure::NoSendQueueError
                if end.state() == QpState::Sqe {
                    end.move_to(QpState::Error).unwrap();
                }
                for (cq, queue) in [end.init.send_cq, end.init.recv_cq].into_iter().zip(queues) {
                    queue.extend(std::iter::from_fn(|| end.nic.try_poll(cq)));
                    write!(
                        text,
                        "[{}] ",
                        Vec::from_iter(queue.iter().map(describe)).join(", ")
                    )
                    .unwrap();
                }
                write!(text, "{}; ", end.state()).unwrap();
            }
            if !queues
                .iter()
                .flatten()
                .flatten()
                .any(leaves_memory_undefined)
            {
                let mut memory = crc32fast::Hasher::new();
                sides
                    .iter()
                    .flat_map(|side| side.regions)
                    .for_each(|region| memory.update(&region.bytes()));
                write!(text, "memory {:x}", memory.finalize()).unwrap();
            }
            text
        };
        self.transcript.observe(look).await?;
        let undefined = queues
            .iter()
            .flatten()
            .flatten()
            .any(leaves_memory_undefined);
        for (side, [_, received]) in self.sides.iter_mut().zip(queues) {
            side.receives -= received.len() as u32;
            if undefined {
                side.refill(self.next_id);
            }
        }
        Ok(())
    }
}

/// Work that fails part of the way may have moved any part of its data.
fn leaves_memory_undefined(completion: &Completion) -> bool {
    !matches!(
        completion.status,
        Status::Success | Status::Flushed | Status::RemoteAccess | Status::LocalAccess
    )
}

/// The parts of a completion that are defined.
fn describe(completion: &Completion) -> String {
    use CompletionOpcode::*;

    let Completion {
        id,
        status,
        opcode,
        byte_len,
        ..
    } = *completion;
    let imm = completion
        .flags
        .contains(CompletionFlags::WITH_IMM)
        .then_some(completion.imm);
    match (status, opcode) {
        (Status::Success, Send | Write) => format!("{id} {opcode}"),
        (Status::Success, Recv | RecvWriteImm) => format!("{id} {opcode} {byte_len} {imm:?}"),
        (Status::Success, _) => format!("{id} {opcode} {byte_len}"),
        // Departure::ShortReceiveStatus and Departure::LocalKeyStatus blur these.
        (Status::LocalLength | Status::LocalProtection | Status::LocalQpOperation, _) => {
            format!("{id} local error")
        }
        (Status::RemoteInvalidRequest | Status::RemoteOperation, _) => format!("{id} remote error"),
        // Departure::WriteViolationStatus
        (Status::LocalAccess | Status::RemoteAccess, _) => format!("{id} access error"),
        _ => format!("{id} {status}"),
    }
}
