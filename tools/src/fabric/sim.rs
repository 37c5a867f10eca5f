//! `xroce sim`.

use anyhow::Result;
use xroce_fabric::scenario::{BUILT_IN, Source};
use xroce_fabric::{Scenario, sim};

use super::{Choice, Outputs};
use crate::console::Console;
use crate::table::Table;

/// Run a scenario in virtual time, with the real engine and real frames
#[derive(Debug, clap::Args)]
pub struct Flags {
    /// A built-in scenario or a TOML file. Without one, lists those that are built in
    scenario: Option<String>,
    /// Print the scenario's file instead, to start your own from
    #[arg(long, requires = "scenario", conflicts_with_all = ["case", "settings", "seed", "json", "trace"])]
    show: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    outputs: Outputs,
}

pub fn run(flags: &Flags) -> Result<()> {
    let Some(name) = &flags.scenario else {
        let mut table = Table::new(2, ["scenario", "what it shows"]);
        for (name, text) in BUILT_IN {
            table.row([*name, &Scenario::read(&Source::new(*name, *text))?.description]);
        }
        return Ok(Console::Terminal.result(table)?);
    };
    let (source, scenario) = flags.choice.read(Source::open(name))?;
    if flags.show {
        return Ok(Console::Terminal.result(source.text.trim_end())?);
    }
    flags.outputs.report(("sim", &source, &scenario), |case, interval, observe| {
        Ok(sim::run(case, interval, observe)?)
    })
}
