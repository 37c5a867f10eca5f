//! The `xroce` command.

mod console;
mod decode;
mod demo;
mod perftest;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{ArgMatches, Args, Command, FromArgMatches};

use console::{Console, Usage};
use perftest::Test;

fn command() -> Command {
    let demo = Command::new("demo").about("Two hosts on a veth pair: bandwidth and latency");
    let decode = decode::Flags::augment_args(Command::new("decode"));
    Command::new("xroce")
        .about("A software RDMA NIC: RoCEv2 benchmarks on ordinary Ethernet interfaces")
        .version(env!("CARGO_PKG_VERSION"))
        .propagate_version(true)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(demo)
        .subcommands(Test::ALL.map(Test::command))
        .subcommand(decode)
}

/// The command line, with a symlink's name such as `ib_write_bw` as the subcommand.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|path| Path::new(path).file_name()?.to_str());
    if let Some(test) = name.and_then(Test::named) {
        arguments.splice(..1, ["xroce".into(), test.to_string().into()]);
    }
    arguments
}

fn run(name: &str, matches: &ArgMatches) -> anyhow::Result<()> {
    match Test::named(name) {
        Some(test) => perftest::run(test.settings(matches)?, Console::Terminal),
        None if name == "decode" => decode::run(&decode::Flags::from_arg_matches(matches)?),
        None => demo::run(),
    }
}

fn main() -> ExitCode {
    let matches = command().get_matches_from(arguments());
    let Some(Err(error)) = matches.subcommand().map(|(name, matches)| run(name, matches)) else {
        return ExitCode::SUCCESS;
    };
    Console::Terminal.note(format_args!("error: {error:#}"));
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_command_line_is_consistent() {
        super::command().debug_assert();
    }
}
