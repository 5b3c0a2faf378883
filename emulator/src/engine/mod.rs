//! The NICs of one process, as a state machine with no sockets, clock or threads.
//!
//! Verbs, packets and the time go in; packets, completions, events and the next deadline come out.

#[macro_use]
mod refusal;

mod completer;
mod completion_queue;
mod context;
mod datagram;
mod device_memory;
mod keys;
mod management;
mod multicast;
mod path;
mod queue_pair;
mod receive_queue;
mod regions;
mod replies;
mod requester;
mod responder;
mod scheduler;
mod send_queue;
mod shared_queue;
mod strict;
mod transition;
mod windows;

use std::sync::Arc;
use std::task::Waker;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use softverbs_device::{QpState, QpType};

pub(crate) use context::Context;
pub(crate) use management::Mad;
pub(crate) use refusal::{Refusal, Verdict};

use crate::fabric::Member;
use crate::fault::Injector;
use crate::link::Hop;
use crate::report::{FindingKind, Recorder, Tally};
use crate::time::Time;
use crate::wire::{MULTICAST_QP, Packet};
use crate::world::{PortId, World};
use completion_queue::{Channel, CompletionQueue};
use context::{Domain, OpenContext};
use datagram::AddressHandle;
use device_memory::DeviceMemory;
use keys::Keys;
use management::MANAGEMENT_QP;
use queue_pair::QueuePair;
use scheduler::Scheduler;
use shared_queue::SharedQueue;

/// Objects by handle. Handles are never reused.
type Table<T> = FxHashMap<u64, T>;

pub(crate) struct Engine {
    /// By number.
    qps: FxHashMap<u32, Box<QueuePair>>,
    scheduler: Scheduler,
    pub nic: Nic,
}

/// All that queue pairs work with, kept apart from them so that both can be borrowed at once.
pub(crate) struct Nic {
    pub now: Time,
    pub world: World,
    pub injector: Injector,
    pub strict: bool,
    pub tally: Tally,
    /// To be woken once the engine's lock is released.
    pub wakers: SmallVec<[Waker; 2]>,
    /// Datagrams that arrived for the connection manager.
    pub management: Vec<Mad>,
    /// How many completion queues have a program waiting for their event.
    pub armed_queues: usize,
    /// Counts the packets of operations that the program is not told about.
    pub one_sided_packets: u64,
    /// The last packet carried out did not end its message.
    pub is_mid_message: bool,
    /// Counts the writes and completions from which the program could learn of a peer's progress.
    arrivals: u64,
    /// How many requests the program has posted to send queues.
    sends_posted: u64,
    member: Arc<Member>,
    pub recorder: Arc<Recorder>,
    last_handle: u64,
    memlock_left: Option<u64>,
    keys: Keys,
    contexts: Table<OpenContext>,
    domains: Table<Domain>,
    device_memory: Table<DeviceMemory>,
    channels: Table<Channel>,
    cqs: Table<CompletionQueue>,
    srqs: Table<SharedQueue>,
    address_handles: Table<AddressHandle>,
    /// The QPs attached to each group on each port.
    groups: std::collections::BTreeMap<(softverbs_device::Gid, PortId), Vec<u32>>,
}

impl Engine {
    pub(crate) fn new(
        world: World,
        host: usize,
        member: Arc<Member>,
        recorder: Arc<Recorder>,
        injector: Injector,
        first_key: u32,
    ) -> Self {
        let nic = Nic {
            now: 0,
            memlock_left: world.scenario.hosts[host].memlock,
            world,
            injector,
            strict: false,
            tally: Tally::default(),
            wakers: SmallVec::new(),
            management: Vec::new(),
            armed_queues: 0,
            one_sided_packets: 0,
            is_mid_message: false,
            arrivals: 0,
            sends_posted: 0,
            member,
            recorder,
            last_handle: 0,
            keys: Keys::new(first_key),
            contexts: Table::default(),
            domains: Table::default(),
            device_memory: Table::default(),
            channels: Table::default(),
            cqs: Table::default(),
            srqs: Table::default(),
            address_handles: Table::default(),
            groups: Default::default(),
        };
        Self {
            qps: FxHashMap::default(),
            scheduler: Scheduler::default(),
            nic,
        }
    }

    /// Takes in one packet. Any answer waits for [`Engine::transmit`], so that answers coalesce.
    pub(crate) fn handle_packet(&mut self, hop: &Hop, bytes: Result<&[u8], &'static str>) {
        let packet = match bytes.and_then(Packet::decode) {
            Ok(packet) => packet,
            Err(cause) => {
                let message = format!(
                    "a packet from {} was discarded: {cause}",
                    hop.network.source
                );
                return self.nic.recorder.note(FindingKind::PacketLost, &message);
            }
        };
        let number = packet.header.dest_qp;
        let outcome = match number {
            MANAGEMENT_QP => self.nic.receive_management(hop, &packet),
            MULTICAST_QP => return self.receive_multicast(hop, &packet),
            _ => self.deliver(number, hop, &packet),
        };
        if let Err(cause) = outcome {
            self.nic.discard(number, &cause);
        }
    }

    fn deliver(&mut self, number: u32, hop: &Hop, packet: &Packet<'_>) -> Result<(), String> {
        let nic = &mut self.nic;
        let Some(qp) = self
            .qps
            .get_mut(&number)
            .filter(|qp| qp.owner.port == hop.to)
        else {
            return Err(format!("{} has no QP {number:#x}", nic.world.name(hop.to)));
        };
        if let (QpState::Error, Some(cause)) = (qp.attr.state, &qp.cause) {
            // The failure is reported already, and is what the sender needs to hear of.
            let cause = format!("it is in ERR, since {cause}");
            nic.member.board.remark(number, &cause, nic.now);
            return Ok(());
        }
        if matches!(
            qp.attr.state,
            QpState::Reset | QpState::Init | QpState::Error
        ) {
            let (port, state) = (nic.world.name(hop.to), qp.attr.state);
            return Err(format!("QP {number:#x} on {port} is in {state}"));
        }
        qp.check_arrival(nic, hop, packet)?;
        let outcome = match qp.kind {
            QpType::Ud => qp.receive_datagram(nic, hop, packet),
            _ if packet.header.opcode.is_response() => qp.handle_response(nic, packet),
            _ => qp.handle_request(nic, packet),
        };
        self.scheduler.attend(qp);
        self.owe_answer();
        outcome
    }
}

impl Nic {
    fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    /// Says why a packet for QP `number` came to nothing.
    fn discard(&self, number: u32, cause: &str) {
        let message = format!("a packet for QP {number:#x} was discarded: {cause}");
        self.recorder.note(FindingKind::PacketLost, &message);
        self.member.board.remark(number, cause, self.now);
    }
}
