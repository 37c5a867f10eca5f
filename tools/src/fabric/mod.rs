//! `xroce sim`, `xroce lab` and `xroce switch`.

pub mod lab;
mod report;
pub mod sim;
pub mod switch;

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use xroce_fabric::results::CaseResult;
use xroce_fabric::scenario::Source;
use xroce_fabric::{Case, Scenario};
use xroce_nic::Nanos;

use crate::console::{self, Console, FORMAT_VERSION, Usage};
use crate::output::OutputFile;
use crate::progress::Progress;

/// A trace has no more intervals than this.
const MAX_INTERVALS: u64 = 100_000;

/// Which scenario, and what to change in it.
#[derive(Clone, Debug, clap::Args)]
pub struct Choice {
    /// Only the case with this name or number
    #[arg(long, value_name = "NAME")]
    case: Option<String>,
    /// Change a key of the scenario, as in switch.ecn.pmax=5%
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// The same as --set seed=N
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Choice {
    fn read(
        &self,
        source: Result<Source, xroce_fabric::scenario::ScenarioError>,
    ) -> Result<(Source, Scenario), Usage> {
        let read = source.and_then(|mut source| {
            source.settings = self
                .settings
                .iter()
                .cloned()
                .chain(self.seed.map(|seed| format!("seed={seed}")))
                .collect();
            source.case = self.case.clone();
            Scenario::read(&source).map(|scenario| (source, scenario))
        });
        read.map_err(|error| Usage(error.to_string()))
    }
}

/// What to make of a scenario's results.
#[derive(Clone, Debug, clap::Args)]
pub struct Outputs {
    /// Print one JSON document instead of the tables
    #[arg(long)]
    json: bool,
    /// Write each QP's rate, alpha, marks and pauses over time to a CSV file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The time between the trace's rows [default: a hundredth of the duration]
    #[arg(long, value_name = "TIME", requires = "trace", value_parser = xroce_nic::units::parse_time)]
    interval: Option<Nanos>,
}

type Observer<'a> = &'a mut dyn FnMut(f64) -> bool;

impl Outputs {
    /// Has `run` run each case, and reports them. `mode` says where that is.
    fn report(
        &self,
        (mode, source, scenario): (&str, &Source, &Scenario),
        mut run: impl FnMut(&Case, Option<Nanos>, Observer<'_>) -> Result<CaseResult>,
    ) -> Result<()> {
        let (console, mut results) = (Console::Terminal, Vec::new());
        console::interrupted();
        for case in &scenario.cases {
            ensure!(
                case.has_flows(),
                Usage(format!(
                    "{} has nothing to run: add a [[flow]] with from and to",
                    source.name
                ))
            );
            let too_fine = self
                .interval
                .is_some_and(|interval| interval < (case.duration / MAX_INTERVALS).max(1000));
            ensure!(
                !too_fine,
                Usage(format!(
                    "the limits of a trace are {MAX_INTERVALS} intervals of 1 us or more: use a longer --interval"
                ))
            );
        }
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let target = self.trace.as_deref().and_then(identity);
        ensure!(
            target.is_none() || target != identity(source.name.as_ref()),
            Usage(format!("the trace would overwrite {}: name another file", source.name))
        );
        let file = self
            .trace
            .as_ref()
            .map(|path| OutputFile::open(path, "the trace", console))
            .transpose()?;
        let print = |text: String| if self.json { Ok(()) } else { console.result(text) };
        print(report::heading(&source.name, scenario))?;
        let outcome = scenario.cases.iter().try_for_each(|case| {
            let mut progress = Progress::new(console);
            let mut observe = |fraction| {
                progress.update(|| (fraction, format!("case {}", case.name)));
                !console::interrupted()
            };
            let result = run(
                case,
                file.as_ref().map(|_| self.interval.unwrap_or((case.duration / 100).max(1000))),
                &mut observe,
            )?;
            drop(progress);
            print(report::case(&result))?;
            results.push(result);
            anyhow::Ok(())
        });
        if results.len() > 1 {
            print(report::comparison(&results))?;
        }
        if self.json {
            let status = if outcome.is_ok() {
                "complete"
            } else if console::interrupted() {
                "interrupted"
            } else {
                "failed"
            };
            let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
            let document = json!({ "format_version": FORMAT_VERSION, "mode": mode, "status": status, "error": error, "cases": results });
            console.result(format_args!("{document:#}"))?;
        }
        if let Some(file) = file.filter(|_| !results.is_empty()) {
            let rows = results
                .iter()
                .enumerate()
                .flat_map(|(nth, result)| result.trace.split_inclusive('\n').skip(nth.min(1)));
            file.begin()?
                .write_all(rows.collect::<String>().as_bytes())
                .context("cannot write the trace")?;
        }
        outcome
    }
}
