//! `--interface`: bare RoCEv2, between emulators and against the Linux kernel.

use std::process::Command;

use softverbs_tests::{output_of, softverbs, softverbs_run, with_softroce};

use crate::support::{ended, in_repository, isolated};

/// How many of the pairs in `tools/wire-pairs` work, which must be all.
fn pairs(wrapper: &mut Command, near_end: &str) -> usize {
    wrapper.arg(in_repository("tools/wire-pairs"));
    let printed = output_of(wrapper.arg(softverbs()).arg(near_end));
    printed
        .lines()
        .filter(|line| line.starts_with("ok "))
        .count()
}

#[test]
#[ignore = "needs QEMU, ibverbs-utils, perftest and rdmacm-utils"]
fn the_kernel_is_a_peer_in_both_roles() {
    assert_eq!(pairs(&mut with_softroce(), "kernel"), 24);
}

#[test]
#[ignore = "needs network namespaces, ibverbs-utils, perftest and rdmacm-utils"]
fn two_emulators_meet_across_a_veth_pair() {
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--mount"]);
    assert_eq!(pairs(&mut unshare, "emulator"), 12);
}

#[test]
fn an_unknown_interface_is_refused_by_name() {
    let run = ended(softverbs_run(&["--interface", "nonesuch0"]).arg("true"));
    assert_eq!(run.code, Some(2), "{run:?}");
    assert!(
        run.stderr.contains("no interface named \"nonesuch0\""),
        "{run:?}"
    );
}

#[test]
#[ignore = "needs network namespaces and rdmacm-utils"]
fn a_taken_port_is_refused_at_the_start_or_at_first_use() {
    let script = r#"
        "$0" run --interface lo -- timeout 60 rping -s & server=$!
        trap 'kill $server' EXIT
        until [ -n "$(ss -Hlun)" ]; do kill -0 $server || exit; sleep 0.05; done
        "$0" run --interface lo -- true; echo "second run: $?"
        rping -s; echo "second process: $?""#;
    let mut command = softverbs_run(&["--interface", "lo"]);
    let run = ended(&mut isolated(
        command.args(["sh", "-c", script]).arg(softverbs()),
    ));
    assert!(
        run.stdout.contains("second run: 2") && !run.stdout.contains("process: 0"),
        "{run:?}"
    );
    assert_eq!(run.stderr.matches("UDP port 4791 of").count(), 2, "{run:?}");
}

#[test]
#[ignore = "needs network namespaces and ibverbs-utils"]
fn the_gid_table_and_mtu_follow_the_interface() {
    let script = r#"
        ip link set lo mtu 1500 && ip address add 192.0.2.9/24 dev lo &&
        exec "$0" run --interface lo -- ibv_devinfo -v"#;
    let printed = output_of(&mut isolated(
        Command::new("sh").args(["-c", script]).arg(softverbs()),
    ));
    let has = |words: [&str; 2]| {
        printed
            .lines()
            .any(|line| words.iter().all(|word| line.contains(word)))
    };
    assert!(
        has(["active_mtu", "1024"]) && has(["192.0.2.9", "RoCE v2"]),
        "{printed}"
    );
}
