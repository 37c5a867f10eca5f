//! The checks. Each runs trials, or takes those that another has run, and judges them.

mod classification;
mod cnp;
mod commands;
mod curve;
mod dcbx;
mod doubt;
mod ecn;
mod fairness;
mod multipath;
mod path;
mod pfc;
mod trimming;
mod watchdog;

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use xroce_nic::Nanos;

use crate::Plan;
use crate::protocol::{Bench, VERSION};
use crate::report::{CheckReport, FORMAT_VERSION, Packets, Report, Verdict, rounded};
use crate::session::{Session, Stage, show_time};

macro_rules! checks {
    ($($variant:ident $name:literal $run:path, $meaning:literal,)*) => {
        /// One question about the switch.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Check {
            $(#[doc = $meaning] $variant,)*
        }

        impl Check {
            /// All of them, in a report's order.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its name on the command line and in reports.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// What it asks, in a line.
            pub const fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }

            fn judge(self, session: &mut Session<'_>) -> Result<Judgement> {
                match self { $(Self::$variant => $run(session),)* }
            }
        }
    };
}

checks! {
    Path "path" path::check, "Every class arrives at every size, with its DSCP, ECN and PCP unchanged",
    Dcbx "dcbx" dcbx::check, "What the switch ports advertise agrees with the hosts and the plan",
    Classification "classification" classification::check, "Which DSCPs are lossless, and which are marked",
    EcnMarking "ecn-marking" ecn::marking, "No marks when idle, marks under congestion, none on Not-ECT packets",
    EcnCurve "ecn-curve" curve::check, "Kmin, Kmax and Pmax, from marks against queue depth",
    Cnp "cnp" cnp::check, "Marks lead to CNPs, which get back under load and slow the sender",
    PfcLossless "pfc-lossless" pfc::lossless, "Without congestion control, senders are paused and nothing is lost",
    PfcHonoured "pfc-honoured" pfc::honoured, "The switch stops the priority when it is paused, and resumes",
    PfcIsolation "pfc-isolation" pfc::isolation, "Other priorities keep flowing meanwhile",
    EcnBeforePfc "ecn-before-pfc" ecn::before_pfc, "Marks begin at a shallower queue than pauses",
    PfcWatchdog "pfc-watchdog" watchdog::check, "A pause storm is detected, and the queue restored, in time",
    Fairness "fairness" fairness::check, "Incast shares, a victim flow, and latency under load",
    Ecmp "ecmp" multipath::ecmp, "QPs spread over the paths, and none is reordered",
    Trimming "trimming" trimming::check, "A full lossy queue trims packets rather than drops them",
    Srv6 "srv6" multipath::srv6, "Every uSID path delivers",
}

impl Check {
    /// Whether it cannot do without pause frames from the receiver.
    pub fn needs_pauses(self) -> bool {
        matches!(self, Self::PfcHonoured | Self::PfcWatchdog)
    }

    /// Whether it cannot do without counting the pauses that come to a sender.
    pub fn needs_pause_counters(self) -> bool {
        matches!(
            self,
            Self::Classification | Self::PfcLossless | Self::PfcIsolation | Self::EcnBeforePfc
        )
    }

    /// About how many trials' time it takes.
    fn weight(self) -> f64 {
        match self {
            Self::Classification => 25.0,
            Self::EcnCurve => 20.0,
            Self::Cnp => 6.0,
            _ => 1.0,
        }
    }

    fn congests(self) -> bool {
        !matches!(self, Self::Path | Self::Dcbx | Self::PfcHonoured | Self::Ecmp | Self::Srv6)
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Check {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase().replace('_', "-").replace("honored", "honoured");
        let names = || Self::ALL.iter().map(|check| check.name()).collect::<Vec<_>>().join(", ");
        Self::ALL
            .iter()
            .copied()
            .find(|check| check.name() == name)
            .ok_or_else(|| format!("the checks are {}", names()))
    }
}

/// What a check concludes.
struct Judgement {
    verdict: Verdict,
    summary: String,
    causes: Vec<String>,
}

impl Judgement {
    /// Takes back a FAIL that a host could have caused as well.
    fn or_host(mut self, cause: impl Into<String>, advice: &str) -> Self {
        self.causes.insert(0, cause.into());
        Self {
            verdict: Verdict::Inconclusive,
            summary: format!("{}. {advice}", self.summary),
            ..self
        }
    }

    /// Takes back a FAIL that rests on lost packets, if there is `doubt` about a host: one that may have
    /// lost them without counting, and why.
    fn unless(self, session: &mut Session<'_>, doubt: Option<(usize, &str)>) -> Self {
        let Some((host, why)) = doubt.filter(|_| self.verdict == Verdict::Fail) else {
            return self;
        };
        let name = session.name(host);
        session
            .find(host, format!("its counters cannot rule it out as the place of a loss: {why}"));
        self.or_host(
            format!("{name} lost them itself, without counting"),
            &format!("But xroce cannot tell the fabric's loss from that of {name}: the switch's drop counters can"),
        )
    }
}

/// Who has lost these packets, as far as is known.
fn loser(packets: &Packets) -> &'static str {
    if packets.is_in_doubt() { "the fabric or a host" } else { "the fabric" }
}

fn judged(verdict: Verdict, summary: impl Into<String>) -> Result<Judgement> {
    Ok(Judgement { verdict, summary: summary.into(), causes: Vec::new() })
}

fn pass(summary: impl Into<String>) -> Result<Judgement> {
    judged(Verdict::Pass, summary)
}

fn unsure(summary: impl Into<String>) -> Result<Judgement> {
    judged(Verdict::Inconclusive, summary)
}

/// It cannot run with these hosts or this plan.
fn skip(summary: impl Into<String>) -> Result<Judgement> {
    judged(Verdict::Skipped, summary)
}

fn fail(
    summary: impl Into<String>,
    causes: impl IntoIterator<Item = impl Into<String>>,
) -> Result<Judgement> {
    Ok(Judgement {
        verdict: Verdict::Fail,
        summary: summary.into(),
        causes: causes.into_iter().map(Into::into).collect(),
    })
}

/// Numbers in order, with runs as ranges: `0-7,26`.
fn ranges(numbers: impl IntoIterator<Item = u8>) -> String {
    let numbers: Vec<_> =
        numbers.into_iter().collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    let run = |run: &[u8]| {
        if let [first, .., last] = run { format!("{first}-{last}") } else { run[0].to_string() }
    };
    let runs: Vec<_> = numbers.chunk_by(|one, next| one + 1 == *next).map(run).collect();
    if runs.is_empty() { "none".into() } else { runs.join(",") }
}

/// How to run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The checks that the user has named. With none, all run but `pfc-watchdog`.
    pub named: Vec<Check>,
    /// Whether all the others run too, even `pfc-watchdog`.
    pub all: bool,
    /// The length of an ordinary trial. 500 ms by default.
    pub trial: Nanos,
    /// Whether hosts may send pause frames, as they may by default.
    pub may_pause: bool,
    /// Whether to use IPv6 where there is IPv4 too.
    pub ipv6: bool,
    /// Whether to keep some frames of each trial.
    pub capture: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            named: Vec::new(),
            all: false,
            trial: 500_000_000,
            may_pause: true,
            ipv6: false,
            capture: false,
        }
    }
}

impl Options {
    fn listed(&self) -> Vec<Check> {
        let is_listed =
            |check: &Check| self.all || self.named.is_empty() || self.named.contains(check);
        Check::ALL.iter().copied().filter(is_listed).collect()
    }

    fn allows(&self, check: Check) -> bool {
        check != Check::PfcWatchdog || self.all || self.named.contains(&check)
    }
}

/// Is told how a run goes.
pub trait Observer {
    /// What is about to happen to the network.
    fn announce(&mut self, _text: &str) {}

    /// Is told between the steps of trials which check is running and about what share of the run
    /// is done, and says whether to go on.
    fn goes_on(&mut self, _check: Check, _done: f64) -> bool {
        true
    }
}

/// Says nothing.
impl Observer for () {}

/// Says which ports will be congested and paused, and for how long.
fn announce(session: &mut Session<'_>, checks: &[Check]) {
    let (receiver, priority) = (session.name(session.receiver()), session.roce.priority);
    // A guessed class is put under load before a failure in it counts.
    let is_guessed = !session.plan.fixes_class() || !session.plan.fixes_priority(priority);
    let congests =
        checks.iter().any(|check| check.congests() || is_guessed && *check == Check::PfcHonoured);
    let mut texts = Vec::new();
    if congests {
        let longest = show_time(4.0 * session.span as f64);
        texts.push(format!(
            "Congesting the switch ports of these hosts, for up to {longest} at a time."
        ));
    }
    if session.cannot_pause(session.receiver()).is_none() {
        if congests || checks.contains(&Check::PfcHonoured) {
            let first = if checks.contains(&Check::Cnp) && session.senders().len() == 1 {
                format!(" and {}", session.name(0))
            } else {
                String::new()
            };
            let longest = show_time(session.longest_hold() as f64);
            texts.push(format!("Pausing the switch port of {receiver}{first}, for up to {longest} at a time. --no-pause forbids that."));
        }
        if checks.contains(&Check::PfcWatchdog) {
            let storm = show_time(watchdog::storm(session.plan) as f64);
            texts.push(format!("Provoking the watchdog with a storm of {storm} on priority {priority} of that port, which drops all its traffic."));
        }
    }
    texts.iter().for_each(|text| session.observer().announce(text));
}

/// Why a check does not apply, if the plan turns off what it tests.
fn unplanned(session: &Session<'_>, check: Check) -> Option<String> {
    use Check::*;
    let (plan, priority) = (session.plan, session.roce.priority);
    let needs_pfc =
        matches!(check, PfcLossless | PfcHonoured | PfcIsolation | EcnBeforePfc | PfcWatchdog);
    let needs_ecn = matches!(check, EcnMarking | EcnCurve | Cnp | EcnBeforePfc)
        || check == Fairness && plan.max_latency.is_none();
    if needs_pfc && plan.pfc.is_some_and(|pfc| pfc.is_empty()) {
        return Some("the plan has no lossless priority".into());
    }
    if check == PfcWatchdog && plan.watchdog.never_restores(priority) {
        return Some(
            "the plan's watchdog never restores a queue, so a storm would do lasting harm".into(),
        );
    }
    (needs_ecn && !plan.may_mark(priority))
        .then(|| format!("the plan has no ECN on priority {priority}"))
}

fn judge(session: &mut Session<'_>, check: Check, options: &Options) -> Result<Judgement> {
    if !options.allows(check) {
        return skip(
            "it provokes the watchdog, so it runs only on request: give --check all, or name it",
        );
    }
    if let Some(reason) = unplanned(session, check) {
        return skip(reason);
    }
    if !matches!(check, Check::Path | Check::Dcbx) && session.reach()?.size.is_none() {
        return unsure(format!(
            "DSCP {} does not get from every sender to the receiver: see path",
            session.roce.dscp
        ));
    }
    let mut judgement = check.judge(session)?;
    if judgement.verdict == Verdict::Fail {
        judgement = doubt::review(session, check, judgement)?;
    }
    let is_owed = judgement.verdict == Verdict::Skipped && options.named.contains(&check);
    if is_owed { unsure(judgement.summary) } else { Ok(judgement) }
}

/// Runs the checks. If an agent fails on the way, the report says so, and has what was found
/// until then.
pub fn run(
    bench: &mut dyn Bench,
    plan: &Plan,
    options: &Options,
    observer: &mut dyn Observer,
) -> Result<Report> {
    let mut session = Session::new(bench, (plan, options), observer)?;
    let (mut report, mut checks) = (
        Report { format_version: FORMAT_VERSION, xroce: VERSION.into(), ..Report::default() },
        options.listed(),
    );
    let will_run = |check: &Check| options.allows(*check) && unplanned(&session, *check).is_none();
    let running = Vec::from_iter(checks.iter().copied().filter(will_run));
    announce(&mut session, &running);
    // A switch may speak only every 30 s, and the others give it that time.
    checks.sort_by_key(|check| *check == Check::Dcbx);
    let mut results = Vec::new();
    for (nth, &check) in checks.iter().enumerate() {
        let (start, late) = (session.now(), || unsure("the run ended before this check did"));
        let weigh = |checks: &[Check]| checks.iter().map(|check| check.weight()).sum::<f64>();
        session.stage = Stage {
            check,
            start,
            before: weigh(&checks[..nth]),
            own: check.weight(),
            all: weigh(&checks),
        };
        let judgement =
            if report.error.is_some() { late() } else { judge(&mut session, check, options) };
        let Judgement { verdict, summary, causes } = judgement.or_else(|error| {
            report.error = Some(format!("{error:#}"));
            late()
        })?;
        let (evidence, seconds) =
            (std::mem::take(&mut session.evidence), rounded((session.now() - start) as f64 / 1e9));
        report.packets += evidence.packets;
        results.push((
            check,
            CheckReport {
                name: check.name().into(),
                verdict,
                summary,
                causes,
                seconds,
                ..evidence
            },
        ));
    }
    if report.error.is_none() {
        report.error = session.neighbours().err().map(|error| format!("{error:#}"));
    }
    results.sort_by_key(|(check, _)| *check);
    let heard = session.hosts[session.receiver()].neighbour.as_ref().map(|(_, port)| port);
    for (check, mut result) in results {
        result.confirm = commands::of(check, plan, heard);
        report.verdict = report.verdict.max(result.verdict);
        report.checks.push(result);
    }
    if report.verdict == Verdict::Skipped {
        report.verdict = Verdict::Inconclusive;
    }
    report.seconds = rounded((session.now() - session.epoch) as f64 / 1e9);
    (report.plan, report.congestion) =
        (plan.with(&session.roce).to_string(), session.method().map(|method| method.name().into()));
    (report.hosts, report.findings) = (session.hosts, session.findings);
    report.hosts.iter_mut().for_each(|host| host.info.profile = None);
    Ok(report)
}
