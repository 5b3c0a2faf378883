//! What the tests of the command share.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Mutex;

use softverbs_tests::output_of;

/// How a command ended.
#[derive(Debug)]
pub(crate) struct Ended {
    /// `None` if a signal killed it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ended {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

/// Runs a command to its end, whatever that is.
pub(crate) fn ended(command: &mut Command) -> Ended {
    command.stdin(Stdio::null()).output().unwrap().into()
}

/// A path below the repository's root.
pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Builds `programs/SOURCE` with these further arguments, once, and gives the program's path.
pub(crate) fn compiled(source: &str, arguments: &[&str]) -> PathBuf {
    static BUILT: Mutex<Option<HashMap<String, PathBuf>>> = Mutex::new(None);
    let name = format!("{source}{}", arguments.concat()).replace(['.', '/'], "-");
    let mut built = BUILT.lock().unwrap_or_else(|poison| poison.into_inner());
    let program = built.get_or_insert_default().entry(name.clone());
    let program = program.or_insert_with(|| {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        // Another test process may be running the one that is there.
        let draft = program.with_extension(std::process::id().to_string());
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o"]);
        cc.arg(&draft)
            .arg(in_repository("cli/tests/command/programs").join(source));
        output_of(cc.args(arguments));
        std::fs::rename(draft, &program).unwrap();
        program
    });
    program.clone()
}

/// `command`, in a network namespace with only loopback, where no fixed port is taken and nothing
/// can leave the machine.
pub(crate) fn isolated(command: &Command) -> Command {
    let mut outer = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        outer.arg("--map-root-user");
    }
    outer.args([
        "--net",
        "sh",
        "-c",
        r#"ip link set lo up && exec "$@""#,
        "sh",
    ]);
    outer.arg(command.get_program()).args(command.get_args());
    outer
}
