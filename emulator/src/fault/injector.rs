//! Decides, for one process, which rules fire.

use std::sync::Arc;

use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};
use softverbs_device::{CompletionOpcode, Errno, Status};

use super::{Action, Held, Rule};
use crate::link::{Frame, Slot};
use crate::report::Recorder;
use crate::time::{NEVER, Time, after};
use crate::wire::Opcode;
use crate::world::{ANY_PORT, Change, ChangeKind, PortId, World};

/// A rule as a run or a simulation brought it.
#[derive(Clone, Debug)]
pub(crate) struct Brought {
    pub rule: Rule,
    /// What `at` is measured from.
    pub since: Time,
    /// The run whose end undoes the rule's changes; `None` for the scenario's own.
    pub owner: Option<Slot>,
}

impl Brought {
    fn start(&self) -> Time {
        after(self.since, self.rule.at.unwrap_or_default())
    }

    fn counts_packets(&self) -> bool {
        let rule = &self.rule;
        rule.after > 0 || rule.count.is_some() || rule.probability.is_some()
    }

    fn selects(&self, world: &World, port: PortId) -> bool {
        allows(&self.rule.host, &world.host(port).name)
            && allows(&self.rule.device, &world.spec(port).name)
    }

    /// The changes to ports that go by the clock alone, and so are known from the start.
    pub(crate) fn scheduled(&self, world: &World) -> Vec<(Change, Option<Slot>)> {
        let ports = world.ports().map(|(port, _)| port);
        let ports = ports.filter(|&port| !self.counts_packets() && self.selects(world, port));
        let changes = ports.filter_map(|port| Change::new(world, &self.rule, port, self.start()));
        changes.map(|change| (change, self.owner)).collect()
    }
}

fn allows(selector: &Option<String>, name: &str) -> bool {
    selector.as_ref().is_none_or(|wanted| wanted == name)
}

/// Whether `name` has the words of `pattern`, in a row.
fn has_words(name: &str, pattern: &Option<String>) -> bool {
    pattern
        .as_ref()
        .is_none_or(|words| format!("_{name}_").contains(&format!("_{words}_")))
}

/// A rule that fired.
#[derive(Debug)]
pub(crate) struct Strike {
    pub action: Action,
    pub random: u64,
    pub changes: Vec<(Change, Option<Slot>)>,
    rule: Arc<str>,
}

impl Strike {
    pub(crate) fn blame(&self, deed: &str) -> String {
        format!("the rule '{}' {deed}", self.rule)
    }
}

struct Armed {
    brought: Brought,
    text: Arc<str>,
    /// One bit for each packet opcode that the rule selects.
    opcodes: u128,
    matches: u64,
    fired: u64,
    /// Its own, so that its decisions do not depend on other rules.
    chance: Xoshiro256PlusPlus,
}

impl Armed {
    /// Counts a match, and says whether the rule fires on it.
    fn try_fire(&mut self, host: &str, recorder: &Recorder, now: Time) -> Option<Strike> {
        let (rule, start) = (&self.brought.rule, self.brought.start());
        let changes_world = ChangeKind::of(&rule.action).is_some();
        let end = rule
            .lasting
            .filter(|_| !changes_world)
            .map_or(NEVER, |span| after(start, span));
        if !(start..end).contains(&now) {
            return None;
        }
        self.matches += 1;
        let most = rule
            .count
            .unwrap_or(if changes_world { 1 } else { u64::MAX });
        if self.matches <= rule.after || self.fired >= most {
            return None;
        }
        let draw = (self.chance.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
        if rule
            .probability
            .is_some_and(|probability| draw >= probability)
        {
            return None;
        }
        self.fired += 1;
        recorder.count_fault(|| Rule {
            host: Some(host.to_owned()),
            after: self.matches - 1,
            count: Some(1),
            probability: None,
            at: (start > 0).then(|| std::time::Duration::from_nanos(start)),
            ..rule.clone()
        });
        // From the count, so that the replaying rule flips the same bit.
        let random = Xoshiro256PlusPlus::seed_from_u64(self.matches).next_u64();
        let (action, rule) = (rule.action.clone(), self.text.clone());
        Some(Strike {
            action,
            random,
            changes: Vec::new(),
            rule,
        })
    }
}

pub(crate) struct Injector {
    /// For the names of hosts and devices, which never change.
    world: World,
    host: usize,
    seed: u64,
    recorder: Arc<Recorder>,
    added: u64,
    rules: Vec<Armed>,
}

impl Injector {
    pub(crate) fn new(world: World, host: usize, seed: u64, recorder: Arc<Recorder>) -> Self {
        Self {
            world,
            host,
            seed,
            recorder,
            added: 0,
            rules: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, brought: &Brought) {
        self.added += 1;
        let rule = &brought.rule;
        let is_scheduled = ChangeKind::of(&rule.action).is_some() && !brought.counts_packets();
        if is_scheduled || !allows(&rule.host, &self.world.scenario.hosts[self.host].name) {
            return;
        }
        let selected = |raw: &u8| {
            let named = |opcode: Opcode| has_words(&opcode.to_string(), &rule.opcode);
            rule.opcode.is_none() || Opcode::from_raw(*raw).is_some_and(named)
        };
        let stream = (self.added << 16 | self.host as u64).wrapping_mul(0xd134_2543_de82_ef95);
        self.rules.push(Armed {
            brought: brought.clone(),
            text: rule.to_string().into(),
            opcodes: (0..128)
                .filter(selected)
                .fold(0, |bits, raw| bits | 1 << raw),
            matches: 0,
            fired: 0,
            chance: Xoshiro256PlusPlus::seed_from_u64(self.seed ^ stream),
        });
    }

    /// Offers an event to every rule that selects its device and QP and that `concerns` it.
    fn offer(
        &mut self,
        port: Option<PortId>,
        qp_number: Option<u32>,
        now: Time,
        concerns: impl Fn(&Armed, &World) -> bool,
    ) -> Vec<Strike> {
        let mut strikes = Vec::new();
        for armed in &mut self.rules {
            let (rule, world) = (&armed.brought.rule, &self.world);
            let on_device = |port| armed.brought.selects(world, port);
            if concerns(armed, world)
                && port.map_or(rule.device.is_none(), on_device)
                && rule.qp.is_none_or(|wanted| qp_number == Some(wanted))
                && let Some(mut strike) =
                    armed.try_fire(&world.scenario.hosts[self.host].name, &self.recorder, now)
            {
                let change = port.and_then(|it| Change::new(world, &armed.brought.rule, it, now));
                strike
                    .changes
                    .extend(change.map(|change| (change, armed.brought.owner)));
                strikes.push(strike);
            }
        }
        strikes
    }

    pub(crate) fn on_packet(&mut self, frame: &Frame<'_>, now: Time) -> Vec<Strike> {
        let hop = &frame.hop;
        self.offer(
            Some(hop.from),
            Some(frame.qp_number),
            now,
            |armed, world| {
                let rule = &armed.brought.rule;
                let is_for_others = matches!(
                    rule.action,
                    Action::Fail { .. }
                        | Action::Complete(_)
                        | Action::DelayReceive(_)
                        | Action::Hold(Held::Completion | Held::Handshake)
                );
                !is_for_others
                    && armed.opcodes >> frame.header.opcode.raw() & 1 == 1
                    && (rule.to.is_none()
                        || hop.to != ANY_PORT && allows(&rule.to, &world.host(hop.to).name))
            },
        )
    }

    /// The error that a call is to give, and the cause.
    pub(crate) fn on_call(
        &mut self,
        name: &str,
        port: Option<PortId>,
        qp_number: Option<u32>,
        now: Time,
    ) -> Option<(Errno, String)> {
        let strikes = self.offer(port, qp_number, now, |armed, _| {
            matches!(armed.brought.rule.action, Action::Fail { call, .. } if call == name)
        });
        strikes.iter().find_map(|strike| match strike.action {
            Action::Fail { errno, .. } => Some((errno, strike.blame("fails it"))),
            _ => None,
        })
    }

    /// The status that successful work is to have instead, and the cause.
    pub(crate) fn on_success(
        &mut self,
        port: PortId,
        qp_number: u32,
        opcode: CompletionOpcode,
        now: Time,
    ) -> Option<(Status, String)> {
        let strikes = self.offer(Some(port), Some(qp_number), now, |armed, _| {
            let rule = &armed.brought.rule;
            let Action::Complete(status) = rule.action else {
                return false;
            };
            let is_plausible = opcode < CompletionOpcode::Recv || !is_for_sends(status);
            has_words(opcode.name(), &rule.opcode) && (is_plausible || rule.opcode.is_some())
        });
        strikes.iter().find_map(|strike| match strike.action {
            Action::Complete(status) => Some((status, strike.blame("forces it"))),
            _ => None,
        })
    }

    pub(crate) fn holds_completion(
        &mut self,
        port: PortId,
        qp_number: u32,
        opcode: CompletionOpcode,
        now: Time,
    ) -> bool {
        let strikes = self.offer(Some(port), Some(qp_number), now, |armed, _| {
            let rule = &armed.brought.rule;
            rule.action == Action::Hold(Held::Completion) && has_words(opcode.name(), &rule.opcode)
        });
        !strikes.is_empty()
    }

    /// When a receive that is posted now becomes visible to the responder.
    pub(crate) fn on_receive(&mut self, port: PortId, qp_number: Option<u32>, now: Time) -> Time {
        let strikes = self.offer(Some(port), qp_number, now, |armed, _| {
            matches!(armed.brought.rule.action, Action::DelayReceive(_))
        });
        strikes
            .iter()
            .fold(now, |visible, strike| match strike.action {
                Action::DelayReceive(by) => after(visible, by),
                _ => visible,
            })
    }

    pub(crate) fn holds_handshake(&mut self, to: usize, now: Time) -> bool {
        let strikes = self.offer(None, None, now, |armed, world| {
            let rule = &armed.brought.rule;
            rule.action == Action::Hold(Held::Handshake)
                && allows(&rule.to, &world.scenario.hosts[to].name)
        });
        !strikes.is_empty()
    }
}

/// Whether hardware gives this status to send requests only.
fn is_for_sends(status: Status) -> bool {
    use Status::*;
    matches!(
        status,
        WindowBind
            | BadResponse
            | RemoteInvalidRequest
            | RemoteAccess
            | RemoteOperation
            | RetryExceeded
            | RnrRetryExceeded
    )
}
