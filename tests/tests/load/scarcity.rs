//! A process that runs out of descriptors, at each point where it needs one.

use std::error::Error;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use softverbs_emulator::{Fabric, FabricOptions};
use softverbs_transport::TRANSPORTS;

use crate::pipes::{connect, demanding, runtime, stream};
use crate::process::alone;
use crate::usage::descriptors;

const RUN_OUT: &str = "Too many open files";

async fn from_nothing_to_messages(transport: &str) -> Result<(), Box<dyn Error>> {
    let mut options = FabricOptions::default();
    options.name = Some(softverbs_tests::unique_name());
    let fabric = Fabric::open(options)?;
    let [dialer, acceptor] = [fabric.host(fabric.home())?, fabric.host(fabric.home())?];
    let contexts = [
        demanding(transport).build(dialer)?,
        demanding(transport).build(acceptor)?,
    ];
    // A listener that runs out warns, and its peer may see only silence or a reset.
    let warning = async {
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let mut warnings = contexts[1].warnings().into_iter();
            if let Some(warning) = warnings.find(|it| it.contains(RUN_OUT)) {
                return warning;
            }
        }
    };
    let listener = contexts[1].listen("127.0.0.1:0").await?;
    let dialling = async {
        let outcome = async { stream(&connect(&contexts[0], &listener).await?, 7).await }.await;
        if outcome
            .as_ref()
            .is_err_and(|error| !error.to_string().contains(RUN_OUT))
        {
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
        outcome
    };
    tokio::select! {
        outcome = dialling => Ok(outcome?),
        warning = warning => Err(warning.into()),
    }
}

#[test]
#[ignore = "load"]
fn a_low_descriptor_limit_gives_clear_errors_and_leaks_nothing() {
    alone(&[], || {
        let (usual, at_start) = (getrlimit(Resource::Nofile), descriptors().len());
        for &transport in TRANSPORTS {
            let suffices = |&spare: &usize| {
                let runtime = runtime();
                let current = Some((descriptors().len() + spare) as u64);
                setrlimit(Resource::Nofile, Rlimit { current, ..usual }).unwrap();
                let outcome = runtime.block_on(from_nothing_to_messages(transport));
                setrlimit(Resource::Nofile, usual).unwrap();
                drop(runtime);
                // The devices' threads close theirs as they end.
                while descriptors().len() > at_start {
                    std::thread::sleep(Duration::from_millis(5));
                }
                let Err(error) = outcome else { return true };
                let message = error.to_string();
                assert!(
                    message.contains(RUN_OUT),
                    "{transport}, {spare} spare: {message}"
                );
                false
            };
            let needed = (0..40).find(suffices).expect("40 descriptors are too few");
            println!("a fabric, two hosts and a pipe over {transport}: {needed} descriptors");
        }
    });
}
