//! A template: the fuzzer picks the faults under your code. Copy this file, and put your own
//! application and its invariants in `application`.

use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use softverbs_device::{Errno, Status};
use softverbs_emulator::{Rule, Scenario, Simulation};
use softverbs_transport::{Context, Message, Result};

#[derive(Arbitrary)]
struct Fault {
    action: u8,
    on_b: bool,
    after: u8,
    count: u8,
}

impl Fault {
    fn rule(&self) -> Rule {
        let span = Duration::from_millis(4 * u64::from(self.count) + 1);
        let rule = match self.action % 10 {
            0 => Rule::drop(),
            1 => Rule::duplicate(),
            2 => Rule::reorder(),
            3 => Rule::corrupt(),
            4 => Rule::delay(span),
            5 => Rule::complete(Status::RetryExceeded),
            6 => Rule::fail("ibv_reg_mr", Errno::ENOMEM),
            7 => Rule::fail("ibv_post_send", Errno::ENOMEM),
            8 => Rule::port_down().lasting(span),
            _ => Rule::device_remove().lasting(span),
        };
        let times = if self.action % 10 < 8 {
            1 + self.count % 16
        } else {
            1
        };
        rule.host(if self.on_b { "b" } else { "a" })
            .after(self.after.into())
            .count(times.into())
    }
}

/// Messages arrive once, whole and in order. TCP is there to fall back on, so none may fail.
async fn application(simulation: &Simulation) -> Result<()> {
    let message = |step: u8| Message::new().tensor(vec![step; 9 << (step * 2)]);
    let listener = Context::new(simulation.host("b"))?
        .listen("0.0.0.0:7000")
        .await?;
    let sender = Context::new(simulation.host("a"))?
        .connect("b:7000")
        .await?;
    let receiver = listener.accept().await?;
    for step in [0, 7, 3, 7, 5] {
        sender.send(message(step)).await?;
        assert!(receiver.recv().await? == message(step), "a wrong message");
    }
    sender.close().await
}

/// Runs the target.
pub fn run(input: &[u8]) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let simulation = Simulation::new(Scenario::builtin("two-hosts").unwrap(), 0).strict();
        let faults = Vec::<Fault>::arbitrary_take_rest(Unstructured::new(input)).unwrap();
        let rules: Vec<Rule> = faults.iter().take(6).map(Fault::rule).collect();
        for rule in &rules {
            simulation.inject(rule.clone()).unwrap();
        }
        // The time is virtual: a hang costs no real minutes.
        let outcome =
            tokio::time::timeout(Duration::from_secs(600), application(&simulation)).await;
        let (report, rules) = (
            simulation.report(),
            Vec::from_iter(rules.iter().map(Rule::to_string)),
        );
        let is_sound = matches!(outcome, Ok(Ok(()))) && !report.has_misuse();
        assert!(is_sound, "{outcome:?} under {rules:?}\n{report}");
    });
}
