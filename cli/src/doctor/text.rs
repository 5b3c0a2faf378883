//! A diagnosis, for people. Colour is used only on a terminal, and not under `NO_COLOR`.

use std::collections::BTreeMap;

use console::{StyledObject, style};
use softverbs_transport::diagnosis::{Between, Check, Cluster, Machine, Reach, Trial, Verdict};

const EMULATOR: &str = "To run RDMA programs here without a NIC: softverbs run -- PROGRAM";

pub(super) fn machine(found: &Machine, emulated: bool) -> String {
    let mut lines = vec![heading(&format!("Host {}", found.host), emulated)];
    lines.extend(found.checks.iter().map(check));
    lines.push(conclusion(found.usable, "on this host"));
    lines.extend((!found.usable).then(|| EMULATOR.to_owned()));
    lines.join("\n") + "\n"
}

pub(super) fn between(found: &Between, emulated: bool) -> String {
    let [a, b] = found.machines.each_ref().map(|machine| &machine.host);
    let mut lines = Vec::new();
    for machine in &found.machines {
        lines.push(heading(&format!("Host {}", machine.host), emulated));
        let passed = machine.checks.len() - troubles(machine).count();
        lines.push(format!("  {}  {passed} checks", verdict(Verdict::Pass)));
        lines.extend(troubles(machine).map(check));
    }
    lines.push(heading(&format!("From {a} to {b}"), false));
    lines.extend(found.pairs.iter().map(trial));
    lines.extend(found.checks.iter().map(check));
    lines.push(conclusion(found.usable, &format!("between {a} and {b}")));
    lines.join("\n") + "\n"
}

pub(super) fn cluster(found: &Cluster, emulated: bool) -> String {
    let (ranks, hosts) = (found.ranks.concat().len(), found.machines.len());
    let title = format!("{ranks} rank(s) on {hosts} host(s)");
    let mut lines = vec![heading(&title, emulated)];
    lines.extend(matrix(found));
    lines.push("  (the path MTU; fail: no way was found; -: a host is unusable)".to_owned());

    // Hosts tend to be alike, so each warning is given once.
    let mut warnings = BTreeMap::<_, Vec<_>>::new();
    for machine in found.machines.iter().filter(|machine| machine.usable) {
        for warning in troubles(machine) {
            let hosts = warnings.entry(check(warning)).or_default();
            hosts.push(machine.host.as_str());
        }
    }
    for (warning, hosts) in warnings {
        lines.extend([heading(&format!("On {}", hosts.join(", ")), false), warning]);
    }
    if !found.odd.is_empty() {
        let title = match found.odd.len() {
            1 if hosts > 1 => "The odd host out",
            _ => "Hosts in trouble",
        };
        lines.push(heading(title, false));
        let odd = found.odd.iter();
        lines.extend(odd.map(|odd| format!("  host {}: {}", odd.host, odd.reason)));
    }
    lines.push(format!("Decision: {}", found.decision));
    lines.push(conclusion(found.usable, "for the whole job"));
    lines.join("\n") + "\n"
}

/// Columns are numbered, since hosts' names are long.
fn matrix(found: &Cluster) -> Vec<String> {
    let names = found
        .machines
        .iter()
        .map(|machine| machine.host.chars().count());
    let width = names.max().unwrap_or(0);
    let numbers: String = (0..found.matrix.len())
        .map(|n| format!(" {n:>4}"))
        .collect();
    let mut lines = vec![format!("{:5} {:width$}{numbers}", "", "")];
    for (number, (machine, row)) in found.machines.iter().zip(&found.matrix).enumerate() {
        let cell = |reach: &Reach| match reach {
            Reach::Local => "   ok".to_owned(),
            Reach::Works { mtu, .. } => format!(" {mtu:>4}"),
            Reach::Fails { .. } => format!(" {}", verdict(Verdict::Fail)),
            _ => "    -".to_owned(),
        };
        let cells: String = row.iter().map(cell).collect();
        lines.push(format!("{number:>5} {:width$}{cells}", machine.host));
    }
    lines
}

fn troubles(machine: &Machine) -> impl Iterator<Item = &Check> {
    (machine.checks.iter()).filter(|check| check.verdict != Verdict::Pass)
}

fn heading(title: &str, emulated: bool) -> String {
    let emulated = if emulated { " (emulated)" } else { "" };
    format!("{}{emulated}", style(title).bold())
}

fn verdict(verdict: Verdict) -> StyledObject<Verdict> {
    match verdict {
        Verdict::Pass => style(verdict).green(),
        Verdict::Warn => style(verdict).yellow(),
        _ => style(verdict).red(),
    }
}

fn check(check: &Check) -> String {
    let Check { name, detail, .. } = check;
    let line = format!("  {}  {name:<11}  {detail}", verdict(check.verdict));
    match &check.remedy {
        Some(remedy) => format!("{line}\n        {:<11}  {remedy}", "remedy"),
        None => line,
    }
}

fn trial(trial: &Trial) -> String {
    let [a, b] = trial.ends.each_ref().map(|end| {
        let (device, port) = (&end.device, end.port);
        format!("{device}:{port} GID {} ({})", end.gid_index, end.gid)
    });
    let outcome = match trial.error {
        None => verdict(Verdict::Pass),
        Some(_) => verdict(Verdict::Fail),
    };
    format!("  {outcome}  {:<11}  {a} to {b}", trial.protocol)
}

fn conclusion(usable: bool, place: &str) -> String {
    let not = if usable { "" } else { " not" };
    format!("RDMA is{not} usable {place}.")
}
