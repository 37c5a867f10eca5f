//! Leads one end through a test, from meeting the peer to saying farewell.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use xroce_nic::Nanos;

use super::diagnosis::{self, Stop};
use super::driver::Driver;
use super::peer::{self, Script, Step};
use super::report::{Progress, Report, Row};
use super::settings::{Length, SECOND, Settings};
use super::setup;
use super::workload::{self, Endpoint, Outcome, State, Workload};

/// UC and UD messages may still be on their way for this long after the sender has finished.
const SETTLE: Nanos = 50_000_000;
/// Having waited this long for an unreliable message, we take it as lost.
const LOST: Nanos = 3 * SECOND;
/// perftest may hang up while its last ACK is on its way.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub fn run(mut settings: Settings, report: &mut Report) -> Result<()> {
    let (mut driver, version) = setup::meet(&settings, report.console)?;
    let outcome = converse(&mut driver, version, &mut settings, report);
    diagnosis::conclude(&mut driver, outcome, &settings, report)
}

fn converse(
    driver: &mut Driver,
    version: Option<String>,
    settings: &mut Settings,
    report: &mut Report,
) -> Result<()> {
    let mut agreement = setup::agree(driver, version, settings, report.console)?;
    let script = if driver.channel.is_xroce() {
        Script::with_xroce()
    } else {
        Script::with_perftest(settings)
    };
    let mut endpoint = setup::create_endpoint(driver, &agreement, settings)?;

    let first_keys = script.before.iter().position(|step| *step == Step::Keys).unwrap_or(0);
    endpoint.connections[0].local.gid = agreement.address.into();
    Session::new(driver, &endpoint, settings, report).follow(&script.before[..first_keys], 0)?;
    setup::connect(driver, &mut endpoint, &mut agreement, settings)?;
    report.begin(settings, &mut driver.device, &endpoint, &agreement)?;

    let mut session = Session::new(driver, &endpoint, settings, report);
    session.follow(&script.before[first_keys + 1..], 0)?;
    for size in settings.sizes() {
        let followed = session.follow(&script.each_size, size);
        session.print_row(followed.is_err())?;
        followed?;
        session.check_delivery()?;
    }
    session.follow(&script.after, 0)?;
    // A perftest client tells a server that saw no completions only its last row, and only now.
    if script.after.contains(&Step::Report) && !settings.sends() {
        session.print_row(false)?;
    }
    Ok(())
}

struct Session<'a> {
    driver: &'a mut Driver,
    endpoint: &'a Endpoint,
    settings: &'a Settings,
    report: &'a mut Report,
    /// What each end measured for the latest size.
    own: Outcome,
    theirs: Option<Outcome>,
    /// This end's traffic for that size ran to its end.
    finished: bool,
}

impl<'a> Session<'a> {
    fn new(
        driver: &'a mut Driver,
        endpoint: &'a Endpoint,
        settings: &'a Settings,
        report: &'a mut Report,
    ) -> Self {
        Self {
            driver,
            endpoint,
            settings,
            report,
            own: Outcome::default(),
            theirs: None,
            finished: false,
        }
    }

    fn follow(&mut self, steps: &[Step], size: usize) -> Result<()> {
        if steps.contains(&Step::Traffic) {
            (self.own, self.theirs, self.finished) = (Outcome::default(), None, false);
        }
        steps.iter().try_for_each(|step| self.take(*step, size))
    }

    fn take(&mut self, step: Step, size: usize) -> Result<()> {
        let mut keys =
            self.endpoint.connections.iter().map(|connection| peer::encode_key(&connection.local));
        let driver = &mut *self.driver;
        let mut trade = |key: Vec<u8>| peer::decode_key(&driver.exchange(&key)?).map(drop);
        match step {
            Step::Keys => keys.try_for_each(trade)?,
            Step::Barrier => keys.take(1).try_for_each(&mut trade)?,
            Step::Start => drop(self.driver.channel.exchange(&[], Duration::MAX)?),
            Step::Traffic => {
                let mut workload =
                    workload::start(self.settings, self.endpoint, size, &self.driver.device);
                let outcome = self.traffic(&mut *workload, size);
                self.own = workload.outcome(self.driver.now, &self.driver.device);
                self.finished = outcome.is_ok();
                outcome?;
            }
            Step::Report => {
                let (ours, gbits) = (self.own.sent.unwrap_or_default(), self.settings.flags.gbits);
                let sent =
                    peer::exchange_reports(ours, gbits, |number| self.driver.exchange(number))?;
                self.theirs = self
                    .settings
                    .is_target()
                    .then(|| Outcome { sent: Some(sent), ..Outcome::default() });
            }
            Step::Outcomes => {
                let theirs = self.driver.exchange(&serde_json::to_vec(&self.own)?)?;
                self.theirs = Some(
                    serde_json::from_slice(&theirs).context("the peer's results are damaged")?,
                );
            }
        }
        Ok(())
    }

    /// Runs a workload until both ends are through with it.
    fn traffic(&mut self, workload: &mut dyn Workload, size: usize) -> Result<()> {
        let mut progress = Progress::new(self.report.console, self.settings, size);
        let xroce = self.driver.channel.is_xroce();
        let mut told = false;
        self.report.start_row();
        self.driver.begin(self.settings);
        loop {
            let look = self.driver.turn(Some(workload))?;
            let (now, state) = (self.driver.now, workload.state(self.driver.now));
            match state {
                // perftest stops answering when its own time is up, so nothing may be left to drain.
                State::Done | State::Draining if !xroce => return Ok(()),
                // An empty message says that this end has sent all that it will.
                State::Done | State::Receiving if xroce && !std::mem::replace(&mut told, true) => {
                    self.driver.channel.send(&[]);
                }
                _ => {}
            }
            if !look {
                continue;
            }
            self.driver.channel.poll();
            self.driver.channel.check()?;
            if self.is_over(state, told, workload)? {
                return if xroce { self.driver.receive(0).map(drop) } else { Ok(()) };
            }
            if let Some(outcome) = workload.take_period(now) {
                Row::new(self.settings, &outcome, None)
                    .map(|row| self.report.row(row))
                    .transpose()?;
            }
            progress.update(now, || workload.progress(now));
            self.driver.rest(workload.deadline());
        }
    }

    /// Whether nothing more will come. Fails if something should have.
    fn is_over(&self, state: State, told: bool, workload: &dyn Workload) -> Result<bool, Stop> {
        let (channel, idle, reliable) =
            (&self.driver.channel, self.driver.idle(), self.settings.is_reliable());
        let peer_finished = channel.has_message();
        let over = match state {
            _ if channel.is_xroce() => told && peer_finished && (reliable || idle >= SETTLE),
            State::Receiving if peer_finished => idle >= 10 * SETTLE,
            // A perftest server never speaks first, and with -b both ends may be missing messages.
            State::Receiving if !reliable && !self.settings.flags.infinite => {
                idle >= LOST && workload.progress(self.driver.now).1 > 0
            }
            _ => false,
        };
        let patience = match state {
            State::Sending | State::Draining if reliable => {
                (10 * SECOND).max(2 * (4096 << self.settings.flags.qp_timeout))
            }
            State::Sending | State::Draining => LOST,
            State::Receiving if !channel.is_xroce() => 60 * SECOND,
            _ => Nanos::MAX,
        };
        match channel.closed {
            _ if over => Ok(true),
            Some(since) if channel.is_xroce() || since.elapsed() >= LAST_WORDS => {
                Err(Stop::PeerClosed)
            }
            _ if idle >= patience => Err(Stop::Silence),
            _ => Ok(false),
        }
    }

    /// Reports the latest size, if it has anything to show.
    fn print_row(&mut self, stopped: bool) -> Result<()> {
        let Some(mut row) = Row::new(self.settings, &self.own, self.theirs.as_ref()) else {
            return Ok(());
        };
        let both_ways = self.settings.flags.bidirectional && self.theirs.is_none();
        row.partial = stopped && (!self.finished || both_ways);
        row.delivery = self.delivery();
        if row.iterations() == 0 && row.partial { Ok(()) } else { self.report.row(row) }
    }

    /// How many SENDs and WRITEs were posted for the latest size, and how many of them arrived,
    /// as far as this end can know.
    fn delivery(&self) -> Option<(u64, u64)> {
        let own = &self.own;
        match (&self.theirs, self.settings.length) {
            _ if self.settings.fetches() || !self.finished => None,
            (Some(theirs), _) if self.driver.channel.is_xroce() => Some((
                own.posted.saturating_add(theirs.posted),
                own.landed.saturating_add(theirs.landed),
            )),
            (_, Length::Messages(count)) if self.settings.receives() => {
                Some((count * self.settings.qps() as u64, own.landed))
            }
            _ => None,
        }
    }

    /// Fails unless the latest size's messages arrived, as far as its service promises.
    fn check_delivery(&self) -> Result<()> {
        let silent =
            |sender: &Outcome, receiver: &Outcome| sender.posted > 0 && receiver.landed == 0;
        let one_way_dead = self.theirs.as_ref().is_some_and(|theirs| {
            self.driver.channel.is_xroce()
                && (silent(&self.own, theirs) || silent(theirs, &self.own))
        });
        let no_round_trip =
            self.settings.test.latency && self.settings.sends() && self.own.latency.is_none();
        match self.delivery() {
            _ if no_round_trip || (self.settings.receives() && self.own.landed == 0) => {
                bail!(Stop::Silence)
            }
            Some(_) if one_way_dead => bail!(Stop::Silence),
            Some((posted, landed)) if landed < posted && self.settings.is_reliable() => bail!(
                "the peer finished after {landed} of {posted} messages: give both ends the same -n and -q"
            ),
            _ => Ok(()),
        }
    }
}
