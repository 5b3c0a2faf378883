//! `softverbs completions`.

use std::process::Command;

use softverbs_tests::{output_of, softverbs};

#[test]
fn the_script_knows_the_subcommands_and_their_options() {
    let script = output_of(Command::new(softverbs()).args(["completions", "bash"]));
    for word in ["sweep", "doctor", "--scenario", "--tensor-size"] {
        assert!(script.contains(word), "no {word} in:\n{script}");
    }
}
