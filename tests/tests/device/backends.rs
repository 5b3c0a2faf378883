//! The real backend, on the two stacks that need no NIC.

use softverbs_tests::{DEVICE_VARIABLE, rerun, softverbs_run, with_softroce};

#[test]
fn the_real_backend_passes_against_the_drop_in() {
    let device = format!("{DEVICE_VARIABLE}=softverbs0");
    rerun(softverbs_run(&[]).args(["env", &device]), &["hardware::"]);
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
