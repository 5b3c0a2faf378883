//! What the tests of `bench` and `doctor` share.

use std::io::Read;
use std::process::{Child, Command, Stdio};

use softverbs_tests::softverbs;

use crate::support::Ended;

/// `softverbs NAME ARGUMENTS`, split at spaces.
pub(crate) fn subcommand(name: &str, arguments: &str) -> Command {
    let mut command = Command::new(softverbs());
    command.arg(name).args(arguments.split_whitespace());
    command
}

#[track_caller]
pub(crate) fn assert_says(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

/// A process that is ended if its test fails first.
pub(crate) struct Background(Option<Child>);

impl Background {
    pub(crate) fn start(mut command: Command) -> Self {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(Some(command.spawn().unwrap()))
    }

    /// Starts a command with `--listen`, and gives the address that it announces.
    pub(crate) fn listening(command: Command) -> (Self, String) {
        let mut started = Self::start(command);
        let stderr = started.0.as_mut().unwrap().stderr.as_mut().unwrap();
        let (mut line, mut byte) = (String::new(), [0]);
        while stderr.read_exact(&mut byte).is_ok() && byte != *b"\n" {
            line.push(byte[0].into());
        }
        let address = line.strip_prefix("softverbs: listening on ");
        (started, address.expect(&line).to_owned())
    }

    pub(crate) fn finish(mut self) -> Ended {
        self.0.take().unwrap().wait_with_output().unwrap().into()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            // `run` passes this signal on.
            let pid = rustix::process::Pid::from_child(child);
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
            let _ = child.wait();
        }
    }
}
