//! Finding a failing seed, and shrinking its faults.

use softverbs_emulator::{Counterexample, explore};

use super::*;

fn needed(found: &Counterexample) -> Vec<String> {
    found
        .scenario
        .faults()
        .iter()
        .map(ToString::to_string)
        .collect()
}

/// Writes through a QP that gives up after so many retries.
async fn impatient(simulation: Simulation, retries: u8) {
    let (a, b) = Cluster::Simulated(simulation).nics();
    let (from, to) = join((&a, &b), QpType::Rc, |attr| {
        (attr.timeout, attr.retry_cnt) = (10, retries);
    });
    for _ in 0..40 {
        assert_eq!(write(&from, &to, 8).await, Status::Success);
    }
}

#[test]
fn a_sound_body_passes_every_seed() {
    let mut runs = 0;
    let body = async |simulation| {
        runs += 1;
        impatient(simulation, 7).await;
    };
    explore(&scenario("lossy", &[]), 0..5, body).unwrap();
    assert_eq!(runs, 5);
}

#[test]
fn a_failure_shrinks_to_its_two_losses_and_replays_from_the_file() {
    let noisy = scenario(
        "two-hosts",
        &["drop probability=0.1", "delay by=1us probability=0.5"],
    );
    let body = async |simulation| impatient(simulation, 1).await;
    let found = explore(&noisy, 0..50, body).unwrap_err();
    assert!(
        found.faults_fired > 2 && found.message.contains("RetryExceeded"),
        "{found}"
    );
    let is_one_loss = |rule: &String| rule.starts_with("drop host=") && rule.contains("nth=");
    assert!(
        needed(&found).len() == 2 && needed(&found).iter().all(is_one_loss),
        "{found}"
    );
    let file = Scenario::parse(&found.to_string()).unwrap();
    assert_eq!(
        explore(&file, [found.seed], body).unwrap_err().scenario,
        file
    );
}

#[test]
fn a_change_by_the_clock_is_kept_if_it_is_needed() {
    let rules = ["duplicate probability=0.5", "port-down host=b at=5ms"];
    let body = async |simulation| impatient(simulation, 7).await;
    let found = explore(&scenario("two-hosts", &rules), [3], body).unwrap_err();
    assert_eq!((found.seed, needed(&found)), (3, vec![rules[1].to_owned()]));
}

#[test]
fn a_hang_and_a_panic_in_a_task_are_failures_that_need_no_fault() {
    let lossy = scenario("lossy", &[]);
    let hang = explore(&lossy, 0..1, async |_| std::future::pending::<()>().await);
    let task = explore(&lossy, 0..1, async |_| {
        let _ = tokio::spawn(async { panic!("unjoined") }).await;
    });
    for (found, words) in [(hang.unwrap_err(), "hung"), (task.unwrap_err(), "unjoined")] {
        assert!(
            found.message.contains(words) && needed(&found).is_empty(),
            "{found}"
        );
    }
}
