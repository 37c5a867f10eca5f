//! The controller's side of a run: it carries trials out, and keeps the books.

mod congestion;
mod fit;
mod outcome;
mod surge;

use std::net::IpAddr;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use xroce_nic::{Nanos, Priorities, Rate};

pub use congestion::{Congestion, Honour, Idle, Method, Reach, Seen, Solo};
pub use fit::{Curve, Interval, Marks};
pub use outcome::{Outcome, percentile};
pub use surge::Survey;

use crate::plan::{Roce, USUAL_CNP_DSCP};
use crate::protocol::{Advertisement, Bench, HostInfo, Offer, Reply, Request, Setting};
use crate::report::{CheckReport, Finding, HostReport, Packets, rounded};
use crate::trial::{Stream, Time, Trial};
use crate::{Check, Observer, Options, Plan};

/// Clocks that drift by 100 parts in a million stay within 0.1 ms for this long.
const SYNC_EVERY: Nanos = 1_000_000_000;
/// A packet that has not come this long after the one before it is lost.
const PATIENCE: Nanos = 500_000_000;

/// What is known of the agents' clocks.
#[derive(Default)]
struct Clocks {
    /// How far each is ahead of the controller's, and the most by which any of those is wrong.
    offsets: Vec<Time>,
    error: Nanos,
    /// The longest round trip to an agent.
    round_trip: Nanos,
    until: Nanos,
}

/// Where a run stands. The last three are in trials' time.
pub struct Stage {
    pub check: Check,
    pub start: Nanos,
    pub before: f64,
    pub own: f64,
    pub all: f64,
}

/// Trials that several checks need, each run once.
#[derive(Default)]
struct Shared {
    reach: Option<Reach>,
    solo: Option<Rc<[Solo]>>,
    congestion: Option<Rc<Congestion>>,
    idle: Option<Idle>,
    honour: Option<Honour>,
    controlled: Option<Rc<Outcome>>,
    survey: Option<Rc<Survey>>,
}

pub struct Session<'a> {
    bench: &'a mut dyn Bench,
    observer: &'a mut dyn Observer,
    pub plan: &'a Plan,
    pub roce: Roce,
    /// The length of an ordinary trial.
    pub span: Nanos,
    may_pause: bool,
    capture: bool,
    pub hosts: Vec<HostReport>,
    pub addresses: Vec<IpAddr>,
    pub findings: Vec<Finding>,
    /// A host that paused its port of its own accord, in a trial that then lost lossless packets
    /// to it. The watchdog may have acted, and its effect outlasts that trial.
    pub storming: Option<usize>,
    /// A host whose link or rings were reset, in a trial that lost packets.
    pub reset: Option<usize>,
    /// Every DSCP under overload, once they have been tried.
    pub classes: Option<Rc<[Seen]>>,
    /// What the check that is running has gathered.
    pub evidence: CheckReport,
    pub epoch: Nanos,
    pub stage: Stage,
    clocks: Clocks,
    shared: Shared,
}

/// Each host's first address of a version that all have.
fn addresses(hosts: &[HostInfo], ipv6: bool) -> Result<Vec<IpAddr>> {
    let of_version = |ipv6: bool| {
        let first = |host: &HostInfo| {
            let own = host.addresses.iter().copied().filter(|it| it.is_ipv6() == ipv6);
            let is_link_local =
                |it: &IpAddr| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
            let version = if ipv6 { 6 } else { 4 };
            own.min_by_key(is_link_local).with_context(|| {
                format!("{} has no IPv{version} address: add one with `ip address add`", host.name)
            })
        };
        hosts.iter().map(first).collect::<Result<Vec<_>>>()
    };
    let chosen = of_version(ipv6).or_else(|error| of_version(true).map_err(|_| error))?;
    if let Some(twin) = (1..hosts.len()).find(|nth| chosen[..*nth].contains(&chosen[*nth])) {
        bail!(
            "{} has the address of another end, {}: each end needs a port of its own",
            hosts[twin].name,
            chosen[twin]
        );
    }
    Ok(chosen)
}

impl<'a> Session<'a> {
    pub fn new(
        bench: &'a mut dyn Bench,
        (plan, options): (&'a Plan, &Options),
        observer: &'a mut dyn Observer,
    ) -> Result<Self> {
        let infos = bench.hosts().to_vec();
        ensure!(infos.len() >= 2, "it takes a sender and a receiver");
        let host = |(index, info): (usize, &HostInfo)| HostReport {
            role: if index + 1 == infos.len() { "receiver" } else { "sender" }.into(),
            info: info.clone(),
            ..HostReport::default()
        };
        let mut this = Self {
            epoch: bench.now(),
            bench,
            observer,
            plan,
            roce: plan.roce(&infos[0]),
            span: options.trial,
            may_pause: options.may_pause,
            capture: options.capture,
            hosts: infos.iter().enumerate().map(host).collect(),
            addresses: addresses(&infos, options.ipv6)?,
            findings: Vec::new(),
            storming: None,
            reset: None,
            classes: None,
            evidence: CheckReport::default(),
            stage: Stage { check: Check::Path, start: 0, before: 0.0, own: 0.0, all: 1.0 },
            clocks: Clocks::default(),
            shared: Shared::default(),
        };
        for (host, info) in infos.iter().enumerate() {
            info.warnings.iter().for_each(|warning| this.find(host, warning));
        }
        Ok(this)
    }

    pub fn observer(&mut self) -> &mut dyn Observer {
        self.observer
    }

    pub fn now(&self) -> Nanos {
        self.bench.now()
    }

    pub fn receiver(&self) -> usize {
        self.hosts.len() - 1
    }

    pub fn senders(&self) -> std::ops::Range<usize> {
        0..self.receiver()
    }

    pub fn info(&self, host: usize) -> &HostInfo {
        &self.hosts[host].info
    }

    pub fn name(&self, host: usize) -> String {
        self.info(host).name.clone()
    }

    /// Notes something about a host, once.
    pub fn find(&mut self, host: usize, text: impl Into<String>) {
        let finding = Finding { host: self.name(host), text: text.into() };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Names the command that says how to set a host up for RoCE's class.
    pub fn doctor(&self, host: usize) -> String {
        let Roce { dscp, priority, cnp_dscp, .. } = self.roce;
        let pfc = self.plan.pfc.unwrap_or(Priorities::NONE) | Priorities::only(priority);
        let interface = self.info(host).name.rsplit_once(':').map_or("IF", |(_, name)| name);
        let mut command =
            format!("xroce doctor -d {interface} --dscp {dscp} --priority {priority} --pfc {pfc}");
        if cnp_dscp != USUAL_CNP_DSCP {
            command += &format!(" --cnp-dscp {cnp_dscp}");
        }
        format!("`{command}`, or doctor with the same plan, says how")
    }

    pub fn count(&mut self, name: &str, value: impl Into<Value>) {
        self.evidence.numbers.insert(name.into(), value.into());
    }

    pub fn measure(&mut self, name: &str, value: f64) {
        self.count(name, rounded(value));
    }

    /// RoCE's class from one host to another, in the longest packets that get through.
    pub fn stream(&self, ends: [usize; 2]) -> Stream {
        let mtu = self.hosts.iter().map(|host| host.info.mtu).fold(4096, usize::min);
        let size = self.shared.reach.and_then(|reach| reach.size).unwrap_or(mtu);
        Stream::new(ends, self.roce.class(self.roce.dscp), size)
    }

    /// The same in another class.
    pub fn stream_in(&self, dscp: u8, ends: [usize; 2]) -> Stream {
        Stream { dscp, pcp: self.roce.class(dscp).1, ..self.stream(ends) }
    }

    /// How far apart two hosts may act when they are told the same time.
    pub fn margin(&self) -> Nanos {
        2 * self.clocks.error + self.span / 100
    }

    fn ask_all(&mut self, request: impl Fn(usize) -> Request) -> Result<Vec<(Reply, Nanos)>> {
        let Stage { check, start, before, own, all } = self.stage;
        let done = before + own.min((self.now() - start) as f64 / self.span as f64);
        ensure!(self.observer.goes_on(check, done / all), "interrupted");
        let replies = self.bench.ask((0..self.hosts.len()).map(request).collect())?;
        for (host, (reply, _)) in self.hosts.iter().zip(&replies) {
            if let Reply::Failed(error) = reply {
                bail!("{}: {error}", host.info.name);
            }
        }
        Ok(replies)
    }

    /// Asks all, and has `read` take what it expects from each reply.
    fn ask<T>(
        &mut self,
        request: impl Fn(usize) -> Request,
        read: impl Fn(Reply) -> Option<T>,
    ) -> Result<Vec<T>> {
        let read = self.ask_all(request)?.into_iter().map(|(reply, _)| read(reply));
        read.collect::<Option<_>>().context("an agent gave the wrong reply")
    }

    /// What each host's switch port has advertised so far.
    pub fn neighbours(&mut self) -> Result<Vec<Option<Advertisement>>> {
        let heard = self.ask(
            |_| Request::Neighbour,
            |reply| if let Reply::Neighbour(it) = reply { Some(it) } else { None },
        )?;
        for (host, heard) in self.hosts.iter_mut().zip(&heard) {
            host.neighbour = heard.as_ref().map(|it| (it.system.clone(), it.port.clone()));
        }
        Ok(heard)
    }

    pub fn sleep(&mut self, time: Nanos) {
        self.bench.sleep(time);
    }

    /// Reads the agents' clocks, going by the quickest of some round trips.
    fn synchronise(&mut self) -> Result<()> {
        let (mut best, mut round_trip) = (vec![(Nanos::MAX, 0); self.hosts.len()], 0);
        for _ in 0..4 {
            let asked = self.now();
            for (best, (reply, answered)) in best.iter_mut().zip(self.ask_all(|_| Request::Clock)?)
            {
                let Reply::Clock(reading) = reply else { bail!("an agent gave the wrong reply") };
                let took = answered.saturating_sub(asked);
                *best = (took, reading as Time - asked.midpoint(answered) as Time).min(*best);
                round_trip = round_trip.max(took);
            }
        }
        self.clocks = Clocks {
            offsets: best.iter().map(|(_, offset)| *offset).collect(),
            error: best.iter().map(|(took, _)| took / 2).max().unwrap_or(0),
            round_trip,
            until: self.now() + SYNC_EVERY.min(20 * self.span),
        };
        Ok(())
    }

    /// Has the agents make a trial's QPs, and tells each its peers'.
    fn prepare(&mut self, trial: &Trial) -> Result<()> {
        let setting = Setting {
            me: 0,
            addresses: self.addresses.clone(),
            priority_map: self.roce.map.to_string(),
            priority: self.roce.priority,
            cnp_dscp: self.roce.cnp_dscp,
            capture: self.capture,
        };
        let mut own = self.ask(
            |me| Request::Prepare(Setting { me, ..setting.clone() }, trial.clone()),
            |reply| {
                if let Reply::Prepared(offers) = reply { Some(offers.into_iter()) } else { None }
            },
        )?;
        let mut peers = vec![Vec::<Offer>::new(); own.len()];
        for &Stream { from, to, .. } in &trial.streams {
            peers[from].extend(own[to].next());
            peers[to].extend(own[from].next());
        }
        self.ask_all(|host| Request::Connect(peers[host].clone())).map(drop)
    }

    pub fn run(&mut self, trial: Trial) -> Result<Outcome> {
        self.prepare(&trial)?;
        if self.now() >= self.clocks.until {
            self.synchronise()?;
        }
        let start = self.now() + 2 * self.clocks.round_trip + self.span / 100;
        let starts: Vec<_> =
            self.clocks.offsets.iter().map(|offset| start.saturating_add_signed(*offset)).collect();
        let sent = self.ask(
            |host| Request::Run(starts[host]),
            |reply| if let Reply::Sent(it) = reply { Some(it) } else { None },
        )?;
        let streams = trial.streams.iter().enumerate();
        let count = |(index, stream): (usize, &Stream)| {
            sent[stream.from].get(index).filter(|_| stream.is_to_arrive()).copied()
        };
        let expected: Vec<_> = streams.map(count).map(Option::unwrap_or_default).collect();
        // A wait of less than some frames would leave the queue to the next trial.
        let drain = self
            .shared
            .congestion
            .as_ref()
            .map_or(self.info(self.receiver()).link_bps, |it| it.capacity);
        let frames = self.stream([0, 0]).at(drain).gap.saturating_mul(8).min(PATIENCE);
        let patience = if trial.hasty { frames.max(self.span / 25) } else { PATIENCE };
        self.ask_all(|_| Request::Drain(expected.clone(), patience))?;
        // CNPs are still on their way, and some NICs' counters are late.
        let lag = self.hosts.iter().map(|host| host.info.counter_lag_ns).max().unwrap_or(0);
        self.sleep(lag.min(4 * PATIENCE) + if trial.hasty { 0 } else { self.margin() });
        let readings = self.ask(
            |_| Request::Finish,
            |reply| if let Reply::Finished(it) = reply { Some(*it) } else { None },
        )?;
        let mut outcome = Outcome { trial, readings };
        self.book(&mut outcome, start - self.epoch);
        Ok(outcome)
    }

    fn may_have_stormed(&self, outcome: &Outcome, host: usize) -> bool {
        let is_lossless = |index: &usize| {
            let stream = &outcome.trial.streams[*index];
            let priority = self.roce.priority_of(stream.dscp);
            stream.to == host
                && (priority == self.roce.priority || self.info(host).lossless().has(priority))
        };
        let packets = outcome.packets(outcome.all().filter(is_lossless));
        // A watchdog that forwards moves the loss to the host.
        outcome.readings[host].pushed_back > 0 && packets.uncounted() + packets.lost_at_receiver > 0
    }

    fn book(&mut self, outcome: &mut Outcome, start: Nanos) {
        self.storming = self
            .storming
            .or((0..self.hosts.len()).find(|host| self.may_have_stormed(outcome, *host)));
        let packets: Packets = outcome.packets(outcome.all());
        self.evidence.packets += packets;
        if packets.lost_unplaced > 0 {
            self.reset = self.reset.or(outcome.readings.iter().position(|it| it.reset().is_some()));
        }
        for (index, reading) in outcome.readings.iter_mut().enumerate() {
            let host = &mut self.hosts[index];
            let pauses = reading
                .pauses
                .pfc
                .into_iter()
                .enumerate()
                .map(|(priority, count)| (format!("rx_prio{priority}_pause"), count));
            let pauses = pauses.chain([("rx_link_pause".into(), reading.pauses.link_wide)]);
            for (name, rise) in std::mem::take(&mut reading.counters)
                .into_iter()
                .chain(pauses)
                .filter(|(_, rise)| *rise > 0)
            {
                *host.counters.entry(name).or_default() += rise;
            }
            let frames = reading.frames.drain(..);
            host.frames.extend(
                frames.map(|(time, len, head)| (start.saturating_add_signed(time), len, head)),
            );
            // Its own engine is the judge of whether a virtual link carries pauses.
            if reading.pauses.total() > 0 && host.info.counts_pauses.is_none() {
                host.info.counts_pauses = Some(true);
            }
            if reading.is_starved() && outcome.trial.stamped != Some(index) {
                self.find(index, "it does not keep up with what arrives, so its own drops are not counted against the switch. Give it an idle core, or use a slower port");
            }
            if reading.tx_dropped > 0 {
                self.find(index, "its kernel, driver or NIC refuses some frames or never sends them, which are not counted against the switch");
            }
        }
    }
}

/// A rate in words, to three digits.
pub fn show_rate(bps: f64) -> String {
    Rate::from_bps(three_digits(bps)).to_string()
}

pub fn show_time(time: f64) -> String {
    xroce_nic::units::show_time(three_digits(time) as Nanos)
}

pub fn show_size(bytes: f64) -> String {
    xroce_nic::units::show_size(three_digits(bytes) as u64)
}

pub fn three_digits(value: f64) -> f64 {
    format!("{value:.2e}").parse().unwrap_or(value)
}

/// `part` of `whole` as a percentage.
pub fn show_share(part: f64, whole: f64) -> String {
    format!("{}%", three_digits(100.0 * part / whole.max(f64::MIN_POSITIVE)))
}
