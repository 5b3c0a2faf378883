//! The `softverbs` command.

mod bench;
mod doctor;
mod machine;
mod run;
mod scenario;
mod sweep;
mod world;

use std::process::ExitCode;

use clap::Parser;

/// The status for a bad scenario, bad usage, or anything else that stops us from starting.
const USAGE: u8 = 2;

/// Run, test and break RDMA programs with no NIC, root or kernel module.
#[derive(Debug, Parser)]
#[command(version)]
enum Command {
    Run(run::Args),
    Sweep(sweep::Args),
    Bench(bench::Args),
    Doctor(doctor::Args),
    Scenario(scenario::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
        Command::Sweep(args) => sweep::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Scenario(args) => scenario::main(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("softverbs: {error}");
        error
            .chain()
            .skip(1)
            .for_each(|cause| eprintln!("  because {cause}"));
        if let Some(help) = error.help() {
            eprintln!("  {help}");
        }
        ExitCode::from(USAGE)
    })
}
