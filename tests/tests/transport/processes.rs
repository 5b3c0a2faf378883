//! Pipes between real processes, each on the machine's own stack, under `softverbs run`.
//!
//! Each test runs this binary twice more, as the two ends. Both print what they chose.

use std::future::poll_fn;
use std::io::{BufRead, BufReader, Read};
use std::pin::pin;
use std::process::{Child, ChildStdout, Command, Stdio};

use softverbs_tests::{softverbs, unique_name};
use softverbs_transport::{Context, Error, Pipe, Result, SystemHost};
use tokio::time::sleep;

use crate::support::*;

/// `listen`, or the address to connect to.
const ROLE: &str = "SOFTVERBS_TEST_ROLE";
const SIZES: [usize; 5] = [0, 8, 20_000, 1 << 20, 8];

fn report(context: &Context, pipe: &Pipe) {
    println!("path {:#}\nlanes {}", pipe.path(), pipe.path().lanes.len());
    println!("warnings {:?}", context.warnings());
}

/// Sends back whatever comes, until the peer closes.
async fn echo(context: Context) -> Result<()> {
    let listener = context.listen("0.0.0.0:0").await?;
    let address = listener.advertised()?[0];
    println!("\naddress {address} {}", std::process::id());
    let pipe = listener.accept_or_fail().await?;
    report(&context, &pipe);
    loop {
        match pipe.recv().await {
            Err(Error::Closed) => return Ok(()),
            message => pipe.send(message?).await?,
        }
    }
}

async fn ping(context: Context, address: &str) -> Result<()> {
    let pipe = context.connect(address).await?;
    report(&context, &pipe);
    for (number, size) in SIZES.into_iter().chain([8; 200]).enumerate() {
        pipe.send(numbered(number, size)).await?;
        assert_eq!(pipe.recv().await?, numbered(number, size));
    }
    rests(&pipe).await;
    pipe.close().await
}

/// A pipe that waits for nothing in particular stops polling, and its background task stops too.
async fn rests(pipe: &Pipe) {
    let mut waiting = pin!(pipe.recv());
    let mut polls = 0;
    let counted = poll_fn(|cx| {
        polls += 1;
        waiting.as_mut().poll(cx)
    });
    let runtime = tokio::runtime::Handle::current().metrics();
    let parks = || {
        (0..runtime.num_workers())
            .map(|w| runtime.worker_park_count(w))
            .sum::<u64>()
    };
    let watching = async {
        sleep(20 * MS).await;
        let before = parks();
        sleep(100 * MS).await;
        parks() - before
    };
    tokio::select! {
        unasked = counted => panic!("{unasked:?}"),
        wakes = watching => assert!(wakes < 50, "{wakes} wake-ups"),
    }
    assert!(polls < 2000, "{polls} polls");
}

/// Run by the harness, with no role, it is both ends.
#[test]
fn one_end() {
    let Ok(role) = std::env::var(ROLE) else {
        return in_real_time(both_ends());
    };
    let outcome = in_real_time(async {
        let context = Context::new(SystemHost::detect())?;
        match role.as_str() {
            "listen" => echo(context).await,
            address => ping(context, address).await,
        }
    });
    match outcome {
        Ok(()) => println!("done"),
        Err(error) => println!("error {error}"),
    }
}

async fn both_ends() {
    let context = Context::builder().exclude("ibv", "a test must not use the machine's NIC");
    let context = context.build(SystemHost::detect()).unwrap();
    let pair = Pair::between([context.clone(), context], "127.0.0.1:0")
        .await
        .unwrap();
    pair.exchange(&SIZES).await;
    assert_eq!(pair.a.path().channel, "in-process");
}

struct End {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl End {
    fn start(world: &[&str], host: &str, role: &str, settings: &[(&str, &str)]) -> Self {
        let mut command = Command::new(softverbs());
        command.arg("run").args(world).args(["--host", host, "--"]);
        command.arg(std::env::current_exe().unwrap());
        command.args(["processes::one_end", "--exact", "--nocapture"]);
        command.env(ROLE, role).envs(settings.iter().copied());
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self { child, output }
    }

    /// The listener's address and process id.
    fn address(&mut self) -> (String, String) {
        let mut lines = self.output.by_ref().lines().map(Result::unwrap);
        let line = lines.find_map(|line| Some(line.strip_prefix("address ")?.to_owned()));
        let line = line.expect("the listener gave no address");
        let (address, process) = line.split_once(' ').unwrap();
        (address.to_owned(), process.to_owned())
    }

    fn finish(mut self) -> String {
        let mut printed = String::new();
        self.output.read_to_string(&mut printed).unwrap();
        assert!(self.child.wait().unwrap().success(), "{printed}");
        printed
    }
}

/// What the listener on `a` and its peer on `peer` print.
fn run(scenario: &str, peer: &str, settings: &[(&str, &str)]) -> [String; 2] {
    let fabric = unique_name();
    let world = ["--scenario", scenario, "--fabric", &fabric];
    let mut listener = End::start(&world, "a", "listen", settings);
    let dialer = End::start(&world, peer, &listener.address().0, settings);
    [dialer.finish(), listener.finish()]
}

#[track_caller]
fn both_say(scenario: &str, settings: &[(&str, &str)], words: &[&str]) {
    for printed in run(scenario, "b", settings) {
        assert_says(printed, words);
    }
}

const TCP: &str = "path tcp + basic";
const RDMA: &str = "path ibv + rdma";

#[test]
fn no_kernel_support() {
    both_say("no-kernel-support", &[], &[TCP, "host a", "ENOSYS", "done"]);
    both_say("no-kernel-support-old", &[], &[TCP, "-ENOSYS", "done"]);
}

#[test]
fn endpoint_einval() {
    both_say(
        "endpoint-einval",
        &[],
        &[TCP, "ibv_create_qp on softverbs0", "EINVAL", "done"],
    );
}

#[test]
fn container_enoent() {
    both_say("container-enoent", &[], &[TCP, "/dev/infiniband", "done"]);
}

#[test]
fn wrong_gid_index() {
    both_say("wrong-gid-index", &[], &[RDMA, "GID 3", "done"]);
    let forced = [("SOFTVERBS_GID_INDEX", "0")];
    both_say(
        "wrong-gid-index",
        &forced,
        &["error", "SOFTVERBS_GID_INDEX", "index 3"],
    );
}

#[test]
fn too_many_channels() {
    let words = [RDMA, "lanes 2", "2 of the 3 lanes", "max_qp is 2", "done"];
    both_say("too-many-channels", &[("SOFTVERBS_LANES", "3")], &words);
}

#[test]
fn one_node_without_rdma() {
    both_say("one-node-no-port", &[], &[TCP, "host b", "DOWN", "done"]);
    both_say(
        "one-node-no-driver",
        &[],
        &[TCP, "host b", "ENOSYS", "done"],
    );
    assert_says(&run("one-node-no-port", "c", &[])[0], &[RDMA, "done"]);
}

#[test]
fn unreachable_interface() {
    both_say("unreachable-interface", &[], &[TCP, "done"]);
    both_say(
        "unreachable-interface",
        &[("SOFTVERBS_SOCKET_IFNAME", "eth*")],
        &["done"],
    );
}

#[test]
fn lossy() {
    both_say(
        "lossy",
        &[("SOFTVERBS_DEVICE", "softverbs0")],
        &[RDMA, "done"],
    );
}

#[test]
fn two_processes_of_one_host_share_memory() {
    for printed in run("default", "a", &[]) {
        assert_says(&printed, &["path shm + basic", "done"]);
    }
}

#[test]
fn a_malformed_variable_is_named() {
    let world = ["--fabric", &unique_name()];
    let printed = End::start(&world, "a", "listen", &[("SOFTVERBS_LANES", "many")]).finish();
    assert_says(printed, &["error SOFTVERBS_LANES", "\"many\""]);
}

/// What a pipe over shared memory says once its peer has been sent this signal.
fn after_signal(signal: &str, deadline: std::time::Duration) -> Error {
    let fabric = unique_name();
    let mut listener = End::start(&["--fabric", &fabric], "a", "listen", &[]);
    let (address, process) = listener.address();
    let kill = |signal| {
        Command::new("sh")
            .args(["-c", "kill -s $0 $1", signal, &process])
            .status()
    };
    let mut options = softverbs_emulator::FabricOptions::default();
    (options.scenario, options.name) = (Some(builtin("default")), Some(fabric));
    let fabric = softverbs_emulator::Fabric::open(options).unwrap();
    let error = in_real_time(async {
        let settings = Context::builder().limits(limits(|limits| limits.deadline = deadline));
        let context = settings.transport("shm").build(fabric.host("a").unwrap());
        let pipe = context.unwrap().connect(address).await.unwrap();
        assert!(kill(signal).unwrap().success());
        pipe.recv().await.unwrap_err()
    });
    if signal != "KILL" {
        kill("KILL").unwrap();
    }
    listener.child.wait().unwrap();
    error
}

#[test]
fn a_killed_peer_is_reported_without_waiting_for_the_deadline() {
    let error = after_signal("KILL", 3600 * SECOND);
    assert!(matches!(error, Error::PeerLost { .. }), "{error}");
}

#[test]
fn a_stopped_peer_is_reported_at_the_deadline() {
    let error = after_signal("STOP", 2 * SECOND);
    assert!(matches!(error, Error::Deadline { .. }), "{error}");
}
