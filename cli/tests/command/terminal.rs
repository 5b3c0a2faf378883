//! Every subcommand, when nobody reads what it writes.

use std::io::{PipeWriter, pipe};
use std::process::Command;

use softverbs_tests::unique_name;

use crate::support::{compiled, ended};
use crate::tools::subcommand;

fn unread() -> PipeWriter {
    pipe().unwrap().1
}

/// Of a program with three calls to fail, which always succeeds.
fn sweep(options: &str) -> Command {
    let mut command = subcommand("sweep", &format!("--fabric {} {options} --", unique_name()));
    command.args(["sh", "-c", r#""$0" libibverbs.so.1 twice; true"#]);
    command.arg(compiled("loads.c", &["-ldl"]));
    command
}

#[test]
fn a_reader_that_has_gone_does_not_change_the_status() {
    let cases = [
        (subcommand("--help", ""), 0),
        (subcommand("--nonsense", ""), 2),
        (subcommand("scenario", "list"), 0),
        (subcommand("scenario", "show nowhere"), 2),
        (subcommand("completions", "bash"), 0),
        (subcommand("run", "-- /nowhere"), 127),
        (subcommand("run", "--report /nowhere/report -- true"), 2),
        (subcommand("doctor", "--scenario no-library"), 1),
        (
            subcommand("bench", "--scenario no-library --transport ibv"),
            1,
        ),
        (sweep(""), 0),
    ];
    for (mut command, code) in cases {
        let ended = ended(command.stdout(unread()).stderr(unread()));
        assert_eq!(ended.code, Some(code), "{command:?}");
    }
}

#[test]
fn a_sweep_stops_once_its_objects_are_not_read() {
    let runs = |command: &mut Command| ended(command).stderr.lines().count();
    assert!(runs(&mut sweep("--json")) > 1);
    assert_eq!(runs(sweep("--json").stdout(unread())), 1);
}
