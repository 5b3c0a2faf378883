//! The options that choose the emulated world, which every subcommand that runs in one shares.

use std::ffi::OsString;
use std::path::PathBuf;

use softverbs_emulator::{FabricOptions, Scenario};

use crate::scenario::diagnostic;

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "World")]
pub(crate) struct World {
    /// A built-in scenario (see `softverbs scenario list`), or a scenario file
    #[arg(long, value_name = "NAME|FILE")]
    pub scenario: Option<PathBuf>,

    /// The scenario's host to run on [default: the first]
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,

    /// A fault, such as 'drop probability=0.01'; may be repeated
    #[arg(long = "fault", value_name = "RULE")]
    pub faults: Vec<String>,

    /// Fixes the decisions of the rules that have a probability [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,

    /// Keeps this network apart from other runs of the same scenario
    #[arg(long, value_name = "NAME")]
    pub fabric: Option<String>,

    /// Sends real RoCEv2 packets on this network interface
    #[arg(long, value_name = "NAME")]
    pub interface: Option<String>,
}

impl World {
    /// The same options, for another run of the command.
    pub(crate) fn arguments(&self) -> Vec<OsString> {
        let single = [
            ("--scenario", self.scenario.clone().map(OsString::from)),
            ("--host", self.host.clone().map(OsString::from)),
            ("--seed", self.seed.map(|seed| seed.to_string().into())),
            ("--fabric", self.fabric.clone().map(OsString::from)),
            ("--interface", self.interface.clone().map(OsString::from)),
        ];
        let faults = self
            .faults
            .iter()
            .map(|rule| ("--fault", Some(rule.into())));
        let given = single.into_iter().chain(faults);
        let pairs = given.filter_map(|(name, value)| Some([name.into(), value?]));
        pairs.flatten().collect()
    }

    pub(crate) fn options(&self) -> miette::Result<FabricOptions> {
        let mut options = FabricOptions::default();
        options.scenario = self
            .scenario
            .as_ref()
            .map(Scenario::load)
            .transpose()
            .map_err(diagnostic)?;
        options.faults = self
            .faults
            .iter()
            .map(|rule| rule.parse())
            .collect::<Result<_, _>>()
            .map_err(diagnostic)?;
        options.host.clone_from(&self.host);
        options.seed = self.seed;
        options.name.clone_from(&self.fabric);
        options.interface.clone_from(&self.interface);
        Ok(options)
    }
}
