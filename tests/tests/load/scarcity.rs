//! A process that runs out of descriptors, at each point where it needs one.

use std::error::Error;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use softverbs_emulator::{Fabric, FabricOptions};
use softverbs_transport::TRANSPORTS;

use crate::pipes::{connect, demanding, runtime, stream};
use crate::process::alone;
use crate::usage::descriptors;

async fn from_nothing_to_messages(transport: &str) -> Result<(), Box<dyn Error>> {
    let mut options = FabricOptions::default();
    options.name = Some(softverbs_tests::unique_name());
    let fabric = Fabric::open(options)?;
    let [dialer, acceptor] = [fabric.host(fabric.home())?, fabric.host(fabric.home())?];
    let contexts = [
        demanding(transport).build(dialer)?,
        demanding(transport).build(acceptor)?,
    ];
    // A listener that cannot accept warns, and tries again.
    let warning = async {
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
            if let Some(warning) = contexts[1]
                .warnings()
                .into_iter()
                .find(|it| it.contains("cannot accept"))
            {
                return warning;
            }
        }
    };
    tokio::select! {
        pipes = connect(&contexts) => Ok(stream(&pipes?, 7).await?),
        warning = warning => Err(warning.into()),
    }
}

#[test]
#[ignore = "load"]
fn a_low_descriptor_limit_gives_clear_errors_and_leaks_nothing() {
    alone(&[], || {
        let (usual, at_start) = (getrlimit(Resource::Nofile), descriptors().len());
        for transport in TRANSPORTS {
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
                    message.contains("Too many open files"),
                    "{transport}, {spare} spare: {message}"
                );
                false
            };
            let needed = (0..40).find(suffices).expect("40 descriptors are too few");
            println!("a fabric, two hosts and a pipe over {transport}: {needed} descriptors");
        }
    });
}
