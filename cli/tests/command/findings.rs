//! Each kind of finding, from a small program with that bug, and not from its fixed twin.

use std::fs;

use softverbs_emulator::Report;
use softverbs_tests::softverbs_run;

use crate::support::{Ended, compiled, ended, in_repository};

fn run_strictly(kind: &str, variant: &str) -> (Ended, Report) {
    let program = compiled(&format!("findings/{kind}.c"), &["-libverbs", "-lrdmacm"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = softverbs_run(&["--strict", "--report", file.path().to_str().unwrap()]);
    let run = ended(command.args(["timeout", "60"]).arg(program).arg(variant));
    (
        run,
        serde_json::from_slice(&fs::read(file).unwrap()).unwrap(),
    )
}

/// `words` must be in the finding's message.
fn check(kind: &str, words: &str) {
    let (run, report) = run_strictly(kind, "buggy");
    let mut alike = report.findings.iter().filter(|it| it.kind.name() == kind);
    let finding = alike.find(|finding| finding.message.contains(words));
    let finding = finding.unwrap_or_else(|| panic!("{run:?} {report:#?}"));
    assert!(run.stderr.contains(&finding.message), "{run:?}");
    assert_eq!(run.code, Some(finding.kind.is_misuse().into()), "{run:?}");

    let (run, report) = run_strictly(kind, "fixed");
    assert_eq!((run.code, &*run.stderr), (Some(0), ""));
    assert_eq!(report.findings, []);

    let manual = fs::read_to_string(in_repository("docs/findings.md")).unwrap();
    assert!(manual.contains(&format!("| `{kind}` |")));
}

macro_rules! kinds {
    ($($kind:ident: $words:literal,)+) => {$(
        #[test]
        #[ignore = "needs libibverbs-dev and librdmacm-dev"]
        fn $kind() {
            check(&stringify!($kind).replace('_', "-"), $words);
        }
    )+};
}

kinds! {
    buffer_changed: "work request 0x77 of QP",
    region_deregistered: "work request 0x77 of QP",
    region_unmapped: "work request 0x77 of QP",
    unsignalled_overflow: "work request 0x77 found all 8 send slots of QP",
    cq_overrun: "work request 0x51 of QP",
    destroyed_handle: "work request 0x51 was given a queue pair (QP 0x",
    inherited_handle: "work request 0x51 was given a queue pair (QP 0x",
    completion_failed: "does not fit the receive buffer of 2048 bytes",
    qp_failed: "rkey",
    connection_failed: "7471",
    call_refused: "LOCAL_WRITE",
    packet_lost: "no receive",
    objects_leaked: "alive at exit",
}
