//! The real backend, on the two stacks that need no NIC.

use softverbs_tests::{DEVICE_VARIABLE, rerun, softverbs, softverbs_run, with_softroce};

#[test]
fn the_real_backend_passes_against_the_drop_in() {
    let device = format!("{DEVICE_VARIABLE}=softverbs0");
    rerun(softverbs_run(&[]).args(["env", &device]), &["hardware::"]);
}

#[test]
fn the_cases_pass_between_two_processes_on_two_hosts() {
    let device = format!("{DEVICE_VARIABLE}=softverbs0");
    // A nested `run` stands in for `ssh`.
    let mut run = softverbs_run(&["--scenario", "two-hosts"]);
    run.env("SOFTVERBS", softverbs())
        .env(crate::rig::PEER, r#""$SOFTVERBS" run --host b --"#);
    rerun(run.args(["env", &device]), &["hardware::"]);
}

#[test]
#[ignore = "boots a QEMU guest"]
fn the_real_backend_passes_on_soft_roce_and_the_emulator_agrees_with_it() {
    let mut guest = with_softroce();
    for variable in [
        crate::differential::PROGRAMS,
        crate::differential::FIRST_SEED,
    ] {
        guest.args(std::env::var(variable).map(|value| format!("{variable}={value}")));
    }
    rerun(&mut guest, &["hardware::", "in_guest"]);
}
