//! One host's part in a trial, from its preparation to its end.

use anyhow::{Result, ensure};
use xroce_engine::link::BATCH;
use xroce_engine::{Engine, PortConfig};
use xroce_transport::{Counter, Counters, NEVER, Nanos, PortId};
use xroce_workload::connect::ConnectionInfo;
use xroce_workload::run;

use super::hold::Holder;
use super::host::Host;
use super::streams::Streams;
use super::tap::Tap;
use super::tapped::TappedHost;
use crate::protocol::{Reply, RunSettings};
use crate::trial::{Count, MAX_LENGTH, PauseTotal, Pauses, Reading, Time, Trial};

/// A host's one port.
const PORT: PortId = PortId(0);
/// How often in a trial a sender reads its pause counters and DCQCN's rates.
const POLLS: u64 = 20;
/// The most ICMP reports that are taken at once, so that a flood cannot hold the agent up.
const MOST_EXPIRIES: usize = 4096;

/// What the reply to the latest request waits for.
enum Awaited {
    /// The end of the trial's length.
    End,
    /// The `expected` packets of each stream, or a silence of `patience` after `since`.
    Packets { expected: Vec<Count>, patience: Nanos, since: Time },
}

/// What a host had counted when a trial was prepared.
struct Baseline {
    counters: Counters,
    pauses: Option<Pauses>,
    resets: u64,
}

/// One host's part in a trial. A `time` counts from the trial's start, and `now` is the host's clock.
pub struct TrialRun {
    trial: Trial,
    streams: Streams,
    tap: Tap,
    holder: Option<Holder>,
    baseline: Baseline,
    /// When the trial starts by the host's clock, once the controller has said.
    start: Option<Nanos>,
    /// The time at which to next read what is too slow for every step.
    next_poll: Nanos,
    awaited: Option<Awaited>,
}

/// Gives the host's port the priorities and the CNP class that the checks expect of it.
fn configure_port(engine: &mut Engine, settings: &RunSettings) -> Result<PortConfig> {
    let mut port = engine.port_config(PORT).clone();
    port.dcqcn.set_named("cnp_dscp", &settings.cnp_dscp.to_string())?;
    // A NIC that pauses in hardware keeps its own priorities.
    if port.software_pause {
        port.qos.map = settings.priority_map.parse()?;
        port.qos.pfc.set(settings.priority & 7, true);
    }
    engine.configure_port(PORT, port.clone());
    Ok(port)
}

impl TrialRun {
    /// Sets the host's port up for a trial, and makes its QPs.
    pub fn prepare(host: &mut impl Host, settings: &RunSettings, trial: Trial) -> Result<Self> {
        ensure!((1..=MAX_LENGTH).contains(&trial.length), "a trial lasts at most 30 s");
        host.use_stamps(trial.stamped == Some(settings.me))?;
        let baseline = Baseline {
            counters: host.counters(),
            pauses: host.pauses(),
            resets: host.audit().resets,
        };
        let (engine, _) = host.split();
        let port = configure_port(engine, settings)?;
        let own_hold = trial.hold.filter(|hold| hold.host == settings.me);
        Ok(Self {
            streams: Streams::new(engine, &trial, settings)?,
            tap: Tap::new(&trial, settings),
            holder: own_hold.map(|hold| Holder::new(hold, trial.length, port.rate)),
            trial,
            baseline,
            start: None,
            next_poll: 0,
            awaited: None,
        })
    }

    /// What the peers must know of each of the host's ends, in the order of the streams.
    pub fn connection_infos(&self) -> Vec<ConnectionInfo> {
        self.streams.connection_infos()
    }

    /// Connects each of the host's ends to the one of `peers` at the same place.
    pub fn connect(&mut self, host: &mut impl Host, peers: Vec<ConnectionInfo>) -> Result<()> {
        ensure!(peers.len() == self.streams.len(), "the other ends do not match");
        for (nth, peer) in peers.into_iter().enumerate() {
            let connected = self.streams.connect(host, nth, peer)?;
            self.tap.follow(&connected);
            if let Some(holder) = &mut self.holder {
                holder.source = connected.network.source_mac;
            }
        }
        Ok(())
    }

    /// Whether the trial has been given its start.
    pub fn is_scheduled(&self) -> bool {
        self.start.is_some()
    }

    /// Has the trial begin when the host's clock reads `start`. The reply comes at its end.
    pub fn schedule(&mut self, start: Nanos, now: Nanos) -> Result<()> {
        ensure!(start < now + MAX_LENGTH, "the trial starts too late");
        self.start = Some(start);
        self.awaited = Some(Awaited::End);
        Ok(())
    }

    /// Has the reply come once the `expected` packets have, or none has for `patience`.
    pub fn drain(&mut self, expected: Vec<Count>, patience: Nanos, now: Nanos) {
        let patience = patience.min(MAX_LENGTH);
        self.awaited = Some(Awaited::Packets { expected, patience, since: self.time(now) });
    }

    /// The trial's time when the host's clock reads `now`. It is below 0 until the start.
    fn time(&self, now: Nanos) -> Time {
        self.start.map_or(-1, |start| now as Time - start as Time)
    }

    /// Does what is due. Returns when, by the host's clock, it is next due unless a frame comes.
    pub fn step(&mut self, host: &mut impl Host, now: Nanos) -> Nanos {
        let time = self.time(now);
        let start = self.start.unwrap_or(NEVER);
        let elapsed = Nanos::try_from(time).ok();
        let mut due = NEVER;
        let mut nic = TappedHost { host: &mut *host, tap: &mut self.tap, now, time };
        // A hold ends only after receiving. What it lets through would else be given this step's time,
        // and seem to have come while the hold was on.
        let Ok(turn) = run::turn(&mut nic, BATCH, |_, _, nic| {
            if let (Some(holder), Some(elapsed)) = (&mut self.holder, elapsed) {
                due = holder.step(nic.host, start, elapsed, nic.tap);
            }
            self.streams.step(nic.host.engine(), time);
            Ok::<(), std::convert::Infallible>(())
        });
        // An unreliable message completes as it leaves, which makes room for the next.
        due = due.min(self.streams.step(nic.host.engine(), time));
        let of_engine = if turn.received > 0 { now } else { nic.deadline() };
        if let Some(elapsed) = elapsed.filter(|elapsed| *elapsed >= self.next_poll) {
            self.poll_host(host, elapsed);
        }
        of_engine.min(start.saturating_add(due.min(self.next_poll)))
    }

    /// Reads what is too slow for every step: a sender's pause counters, rates and ICMP reports.
    fn poll_host(&mut self, host: &mut impl Host, time: Nanos) {
        let now = host.now();
        let length = self.trial.length;
        self.next_poll = if time < length {
            (time + length.div_ceil(POLLS)).min(length)
        } else {
            NEVER
        };
        if !self.streams.has_source() {
            return;
        }
        let total = self.pauses(host).total();
        self.tap
            .reading
            .pause_history
            .push(PauseTotal { time: time as Time, total });
        for end in self.streams.ends() {
            if let Some(rate) = end.allowed_rate(host.engine(), now) {
                let lowest = &mut self.tap.tally(end.index).lowest_rate;
                *lowest = Some(lowest.map_or(rate, |lowest| lowest.min(rate)));
            }
        }
        self.take_expiries(host);
    }

    fn take_expiries(&mut self, host: &mut impl Host) {
        if self.trial.streams.iter().all(|stream| stream.is_to_arrive()) {
            return;
        }
        for expiry in std::iter::from_fn(|| host.expiry()).take(MOST_EXPIRIES) {
            self.tap.note_expiry(expiry);
        }
    }

    /// The pauses since the trial was prepared: as the NIC has counted them, or else as the tap has.
    fn pauses(&self, host: &mut impl Host) -> Pauses {
        match (host.pauses(), self.baseline.pauses) {
            (Some(now), Some(before)) => now.zip(before, u64::saturating_sub),
            _ => self.tap.reading.pauses,
        }
    }

    /// The time at which the awaited reply is due, as things stand at `time`.
    fn reply_time(&self, time: Time) -> Option<Time> {
        Some(match self.awaited.as_ref()? {
            Awaited::End => self.trial.length as Time,
            Awaited::Packets { expected, .. } if self.tap.has_received(expected) => time,
            Awaited::Packets { patience, since, .. } => {
                // A peer that sends without end is no reason to wait without end.
                let silent_since = self.tap.last_arrival.clamp(*since, since + MAX_LENGTH as Time);
                silent_since + *patience as Time
            }
        })
    }

    /// Takes the reply to the latest request, if what it waited for has come by `now`.
    pub fn take_reply(&mut self, now: Nanos) -> Option<Reply> {
        let time = self.time(now);
        if time < self.reply_time(time)? {
            return None;
        }
        self.awaited = None;
        Some(Reply::Sent(self.tap.sent()))
    }

    /// When, by the host's clock, a reply will be due unless more frames come.
    pub fn reply_due(&self, now: Nanos) -> Nanos {
        match (self.start, self.reply_time(self.time(now))) {
            (Some(start), Some(time)) => start.saturating_add_signed(time),
            _ => NEVER,
        }
    }

    /// Ends any hold, destroys the QPs, and returns all that the host saw.
    pub fn finish(mut self, host: &mut impl Host) -> Reading {
        if let Some(holder) = &mut self.holder {
            holder.release(host, self.start.unwrap_or(0), &mut self.tap);
        }
        self.take_expiries(host);
        let pauses = self.pauses(host);
        let counters = host.counters();
        let mut audit = host.audit();
        audit.resets = audit.resets.saturating_sub(self.baseline.resets);
        for end in self.streams.ends() {
            self.tap.tally(end.index).messages = end.messages;
        }
        self.streams.destroy(host.engine());

        let rise =
            |counter: Counter| counters[counter].saturating_sub(self.baseline.counters[counter]);
        let risen = Counter::ALL.iter().copied().filter(|counter| rise(*counter) > 0);
        // A NIC may count the pause frames of a hold as its own.
        let paused_by_nic = if self.holder.is_none() { pauses.sent } else { 0 };
        Reading {
            tx_dropped: rise(Counter::HostTxDropped)
                + rise(Counter::HostTxNicDropped)
                + audit.unsent,
            rx_dropped: rise(Counter::HostRxRingFull)
                + rise(Counter::HostRxNoBuffer)
                + rise(Counter::HostRxNicMissed),
            audit,
            pushed_back: rise(Counter::TxPauseFrames) + paused_by_nic,
            pauses,
            holds: self.holder.map_or(Vec::new(), |holder| holder.rounds),
            counters: risen.map(|counter| (counter.name().into(), rise(counter))).collect(),
            ..self.tap.reading
        }
    }
}
