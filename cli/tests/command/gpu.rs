//! The command, where GPUs are concerned.

use std::process::Command;

use serde_json::Value;
use softverbs_tests::{output_of, softverbs, softverbs_run};

use crate::support::{compiled, ended};

const BENCH: [&str; 8] = [
    "bench",
    "--json",
    "--tensor-type",
    "cuda",
    "--tensor-size",
    "1,3MiB",
    "--round-trips",
    "2",
];

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(softverbs());
    command.args(arguments);
    command
}

#[test]
fn only_a_scenario_with_a_gpu_brings_a_libcuda() {
    let program = compiled("driver.c", &["-std=gnu17", "-ldl"]);
    assert_eq!(
        output_of(softverbs_run(&[]).arg(&program)),
        "no stand-in, and cuInit is free\n"
    );

    let run = ended(softverbs_run(&["--scenario", "gpu-one-host"]).arg(&program));
    let expected = "cuDeviceGetCount 3\ncuMemAlloc_v2 201\n2 GPUs, in order, callback 800\n\
                    destroyed, in order\ndestroyed, in order\ncuLaunchKernel 801\n";
    assert_eq!(run.stdout, expected, "{}", run.stderr);
    assert!(run.stderr.contains("runs no kernels"), "{}", run.stderr);

    let mut failing = softverbs_run(&["--scenario", "gpu", "--fault", "fail call=cuInit"]);
    assert!(output_of(failing.arg(&program)).ends_with("cuInit 100\n"));
}

#[test]
fn making_a_context_is_not_another_cu_init() {
    let program = compiled("driver.c", &["-std=gnu17", "-ldl"]);
    let mut run = softverbs_run(&["--scenario", "gpu", "--fault", "fail call=cuInit nth=2"]);
    assert!(output_of(run.arg(program)).contains("1 GPUs, in order"));
}

#[test]
fn bench_names_the_channel_that_each_world_leads_to() {
    let worlds = [
        ("gpu", None, "cuda-gdr"),
        ("gpu", Some("cuda-staged"), "cuda-staged"),
        ("gpu-one-host", None, "cuda-ipc"),
        ("gpu-one-host", Some("cuda-gdr"), "cuda-gdr"),
        ("gpu-no-peermem", None, "cuda-staged"),
        ("gpu-acs", None, "cuda-staged"),
        ("gpu-ipc-blocked", None, "cuda-staged"),
    ];
    for (world, demand, channel) in worlds {
        // On the emulator itself, and through cudarc and libibverbs.
        let (mut direct, mut through_c) = (
            command(&BENCH),
            softverbs_run(&["--strict", "--scenario", world]),
        );
        direct.args(["--scenario", world]);
        through_c.arg(softverbs()).args(BENCH);
        for mut bench in [direct, through_c] {
            let printed = output_of(bench.args(demand.iter().flat_map(|name| ["--channel", name])));
            assert_eq!(printed.lines().count(), 2, "{printed}");
            for line in printed.lines() {
                let row: Value = serde_json::from_str(line).unwrap();
                assert!(
                    row["channel"] == channel && row["verified"] == true,
                    "{bench:?}: {row}"
                );
            }
        }
    }
}

#[test]
fn bench_says_why_it_cannot_use_a_gpu() {
    let no_gpu = ended(command(&BENCH).args(["--scenario", "two-hosts"]));
    assert!(
        no_gpu.code == Some(1) && no_gpu.stderr.contains("gives host a no GPU"),
        "{no_gpu:?}"
    );
    let no_fallback =
        ended(command(&BENCH).args(["--scenario", "gpu-acs", "--channel", "cuda-gdr"]));
    assert!(
        no_fallback.code == Some(1) && no_fallback.stderr.contains("ACS"),
        "{no_fallback:?}"
    );
    assert_eq!(
        ended(&mut command(&["bench", "--channel", "cuda-ipc"])).code,
        Some(2)
    );
}

#[test]
fn doctor_warns_of_each_fast_path_that_does_not_work() {
    let worlds = [
        ("gpu", None),
        ("gpu-one-host", None),
        (
            "gpu-no-peermem",
            Some(("gpudirect", "nvidia_peermem is not loaded")),
        ),
        ("gpu-acs", Some(("gpudirect", "LOC_PROT_ERR"))),
        ("gpu-ipc-blocked", Some(("cuda-ipc", "separate containers"))),
    ];
    for (world, trouble) in worlds {
        let printed = output_of(&mut command(&["doctor", "--json", "--scenario", world]));
        let found: Value = serde_json::from_str(&printed).unwrap();
        for name in ["cuda", "gpu", "cuda-ipc", "gpudirect"] {
            let mut checks = found["checks"].as_array().unwrap().iter();
            let check = checks.find(|check| check["name"] == name).expect(name);
            let cause = trouble
                .filter(|(broken, _)| *broken == name)
                .map(|(_, cause)| cause);
            assert_eq!(
                check["verdict"],
                cause.map_or("pass", |_| "warn"),
                "{world}: {check}"
            );
            assert!(
                check["detail"]
                    .as_str()
                    .unwrap()
                    .contains(cause.unwrap_or("")),
                "{check}"
            );
        }
    }
}
