//! Running programs, this test binary among them, on another stack.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use crate::unique_name;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The `softverbs` command, which `cargo test --workspace` builds beside the tests. If it is not
/// there, this builds it.
pub fn softverbs() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        let test = std::env::current_exe().unwrap();
        let profile = test.ancestors().nth(2).unwrap();
        let command = profile.join("softverbs");
        if !command.exists() {
            let mut build = Command::new(env!("CARGO"));
            build
                .current_dir(repository())
                .args(["build", "--package", "softverbs"]);
            output_of(build.args(profile.ends_with("release").then_some("--release")));
        }
        command
    })
}

/// `softverbs run OPTIONS --`, on a fabric of its own. Add the program.
pub fn softverbs_run(options: &[&str]) -> Command {
    let mut command = Command::new(softverbs());
    command
        .args(["run", "--fabric", &unique_name()])
        .args(options)
        .arg("--");
    command
}

/// Boots a QEMU guest whose device is the kernel's Soft-RoCE, `rxe0`. Add the program, or its
/// variables and then the program.
pub fn with_softroce() -> Command {
    let mut command = Command::new(repository().join("tools/with-softroce"));
    command
        .current_dir(repository())
        .args(["--timeout", "1200", "env"]);
    command.arg(format!("{}=rxe0", crate::DEVICE_VARIABLE));
    command
}

/// What a command that must succeed prints.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?}: {}\n{printed}\n{errors}",
        output.status
    );
    printed
}

/// Has `wrapper` run those of this binary's ignored tests that `arguments` select. There must be
/// some, and all must pass. Gives what they printed.
#[track_caller]
pub fn rerun(wrapper: &mut Command, arguments: &[&str]) -> String {
    wrapper
        .arg(std::env::current_exe().unwrap())
        .arg("--ignored")
        .args(arguments);
    let printed = output_of(wrapper);
    let summary = printed
        .lines()
        .rfind(|line| line.starts_with("test result: ok."));
    assert!(
        summary.is_some_and(|line| !line.contains(" 0 passed")),
        "no test ran:\n{printed}"
    );
    println!("{}", summary.unwrap_or_default());
    printed
}
