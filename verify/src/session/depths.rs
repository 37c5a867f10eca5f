//! Works out, from the hosts' side alone, how deep the queue was that each packet of a surge met.
//!
//! A switch may mark a packet as it joins the queue or as it leaves (sonic-mgmt,
//! docs/testplan/ECN_test.md, "Overview"). So each packet is counted at both depths.

use crate::outcome::{FIRST_HALF, Journey, Outcome, SECOND_HALF, percentile};
use crate::trial::{Held, Time};
use crate::wred::{DepthError, MarksByDepth};

/// The queue is empty for more than half of the time, so this percentile of a trickle's delays is
/// in the middle of those that met no queue.
const EMPTY_QUEUE_PERCENTILE: f64 = 0.25;
/// The delays that met no queue lie between these two percentiles, but for outliers.
const EMPTY_QUEUE_LOW: f64 = 0.02;
const EMPTY_QUEUE_HIGH: f64 = 0.48;
/// The bytes that the port sent while a packet waited may differ from those ahead of it by this share,
/// since the port's capacity is itself measured.
const WAIT_TOLERANCE: f64 = 0.25;
/// They may also differ by this many times the resolution of a depth.
const WAIT_RESOLUTIONS: f64 = 2.0;
/// The largest errors of the hosts' timing are about this many times the usual one.
const TIMING_TAIL: f64 = 2.0;
/// A busy period of the queue counts only if this share of its packets waited as long as they should.
const LEAST_PLAUSIBLE: f64 = 0.95;

/// What a packet's queue depth is worked out from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DepthMethod {
    /// The depth follows from the packet's place in a burst that waited behind a hold, as in "ECN
    /// marking accuracy" of sonic-mgmt's test plan.
    Order,
    /// The depth follows from the packet's one-way delay. This is our own method, for a receiver
    /// that cannot pause its port.
    Delay,
}

/// The marks at each queue depth, from one or more trials.
#[derive(Debug, Default)]
pub struct Depths {
    /// The marks by the depth that each packet found ahead of it.
    pub on_enqueue: MarksByDepth,
    /// The marks by the depth that each packet left behind it.
    pub on_dequeue: MarksByDepth,
    /// How many bytes a depth may be off because it is counted in whole frames.
    frame_error: f64,
    /// How many bytes a depth may be off because of the hosts' timing.
    pub timing_error: f64,
    /// Whether the arrival times of the last trial came from the NIC.
    pub has_hardware_stamps: bool,
}

impl Depths {
    /// How many bytes a depth may be off.
    pub fn resolution(&self) -> f64 {
        self.frame_error.max(self.timing_error)
    }

    /// How far a depth is usually off, and how far at worst.
    pub fn error(&self) -> DepthError {
        DepthError {
            usual: self.resolution(),
            largest: self.frame_error + TIMING_TAIL * self.timing_error,
        }
    }

    /// The least depth from which on nearly every packet was marked, if the queue got well past one.
    pub(super) fn saturation(&self) -> Option<f64> {
        let both = [self.on_enqueue.saturation(), self.on_dequeue.saturation()];
        both.into_iter().flatten().reduce(f64::min)
    }

    /// Adds the marks of a later trial.
    pub(super) fn merge(&mut self, more: &Self) {
        // Each weighs by its packets, since the first, short surges say little about the timing.
        let own = self.on_enqueue.total().packets as f64;
        let added = more.on_enqueue.total().packets as f64;
        self.timing_error =
            (own * self.timing_error + added * more.timing_error) / (own + added).max(1.0);
        self.frame_error = self.frame_error.max(more.frame_error);
        self.on_enqueue.merge(&more.on_enqueue);
        self.on_dequeue.merge(&more.on_dequeue);
        self.has_hardware_stamps = more.has_hardware_stamps;
    }

    /// Reads a trial of held surges, in which the order of arrival is the order in the queue. The
    /// hosts' clocks may differ by `margin`.
    pub(super) fn by_order(outcome: &Outcome, margin: Time) -> Self {
        let frame = outcome.destination(0).frame_bytes();
        let bursts = HeldBursts {
            journeys: outcome.streams().map(|stream| outcome.journeys(stream)).collect(),
            packets_each: outcome.stream(0).burst.map_or(1, |burst| burst.packets as usize),
            margin,
        };
        let mut depths = Self { frame_error: frame as f64, ..Self::default() };
        for (round, held) in outcome.holds().iter().enumerate() {
            let Some(queue) = bursts.queue_of(round, held) else {
                continue;
            };
            for (ahead, packet) in queue.iter().enumerate() {
                let behind = queue.len() - 1 - ahead;
                depths.on_enqueue.add(ahead as u64 * frame, packet.marked);
                depths.on_dequeue.add(behind as u64 * frame, packet.marked);
            }
        }
        depths
    }

    /// Reads a trial of timed surges, through a port of `capacity` bits a second. The depth at any
    /// moment is what has reached the queue by then, less what has left it. `None` if the trickles
    /// were too short to show the delay through an empty queue.
    pub(super) fn by_delay(outcome: &Outcome, capacity: f64) -> Option<Self> {
        // The second half of the streams are the trickles, in the same order of senders.
        let senders = outcome.streams().len() / 2;
        let trickles = senders..2 * senders;
        let bases: Vec<_> = trickles
            .map(|trickle| BaseDelay::of(outcome, trickle))
            .collect::<Option<_>>()?;

        let mut stays = Vec::new();
        for stream in outcome.streams() {
            let base = &bases[stream % senders];
            stays.extend(outcome.journeys(stream).into_iter().map(|journey| Stay {
                entered: journey.left + base.at(journey.left),
                left: journey.arrived,
                marked: journey.marked,
            }));
        }
        let entries = SortedTimes::new(stays.iter().map(|stay| stay.entered));
        let exits = SortedTimes::new(stays.iter().map(|stay| stay.left));
        let queued_at =
            |time: Time| entries.count_until(time).saturating_sub(exits.count_until(time));

        let frame = outcome.destination(0).frame_bytes();
        let jitter = bases.iter().map(|base| base.jitter).max().unwrap_or(0);
        let mut depths = Self {
            // A packet may also have waited for a frame on its sender's link.
            frame_error: 2.0 * frame as f64,
            timing_error: jitter as f64 * capacity / 8e9,
            ..Self::default()
        };
        let slack = WAIT_RESOLUTIONS * depths.resolution();
        let ahead_of = |stay: &Stay| queued_at(stay.entered).saturating_sub(1) * frame;
        let is_plausible = |stay: &&Stay| {
            let ahead = ahead_of(stay) as f64;
            let drained = (stay.left - stay.entered) as f64 * capacity / 8e9;
            (drained - ahead).abs() <= WAIT_TOLERANCE * ahead + slack
        };
        stays.sort_by_key(|stay| stay.entered);
        for period in busy_periods(&stays) {
            // A packet waits as long as the queue ahead of it takes to drain. Where many seem not to, a
            // host has stalled or the switch has, and those that still seem to do so by chance.
            let plausible: Vec<_> = period.iter().filter(is_plausible).collect();
            if (plausible.len() as f64) < LEAST_PLAUSIBLE * period.len() as f64 {
                continue;
            }
            for stay in plausible {
                depths.on_enqueue.add(ahead_of(stay), stay.marked);
                depths.on_dequeue.add(queued_at(stay.left) * frame, stay.marked);
            }
        }
        Some(depths)
    }
}

/// The packets of a trial of held surges.
struct HeldBursts {
    /// Each sender's packets that arrived, round after round.
    journeys: Vec<Vec<Journey>>,
    /// The packets that each sender sent in a round.
    packets_each: usize,
    /// How far the hosts' clocks may differ.
    margin: Time,
}

impl HeldBursts {
    /// One round's packets in their order in the queue. `None` unless all of them were sent while
    /// the queue was shut, none came before it opened, and they had the queue to themselves.
    fn queue_of(&self, round: usize, held: &Held) -> Option<Vec<Journey>> {
        let first = round * self.packets_each;
        let next_first = first + self.packets_each;
        let mut queue = Vec::new();
        for of_sender in &self.journeys {
            queue.extend_from_slice(of_sender.get(first..next_first)?);
        }

        let surely_shut = held.from + self.margin / 4..held.until - self.margin;
        let has_waited =
            |packet: &Journey| surely_shut.contains(&packet.left) && packet.arrived >= held.until;
        if !held.unbroken || !queue.iter().all(has_waited) {
            return None;
        }

        // The round before must have gone. And a hold that ends late lets the next round in behind
        // this one, which deepens the queue.
        let drained = queue.iter().map(|packet| packet.arrived).max().unwrap_or(0);
        for of_sender in &self.journeys {
            let previous = of_sender[..first].last();
            let next = of_sender.get(next_first);
            if previous.is_some_and(|packet| packet.arrived >= held.from)
                || next.is_some_and(|packet| packet.left <= drained + self.margin / 4)
            {
                return None;
            }
        }
        queue.sort_by_key(|packet| packet.place);
        Some(queue)
    }
}

/// One sender's delay through an empty queue, with the offset between the two clocks in it. The
/// clocks differ in rate too, so it is a straight line through the trial's two halves.
struct BaseDelay {
    /// The delay in the middle of the trial's first half.
    early: Time,
    /// The delay in the middle of the trial's second half.
    late: Time,
    half_length: f64,
    /// How far a single delay may be from the line.
    jitter: Time,
}

impl BaseDelay {
    /// Fits the line to a sender's trickle. `None` if either half of that is missing.
    fn of(outcome: &Outcome, trickle: usize) -> Option<Self> {
        let mut base = Self {
            early: percentile(&outcome.delays(trickle, FIRST_HALF), EMPTY_QUEUE_PERCENTILE)?,
            late: percentile(&outcome.delays(trickle, SECOND_HALF), EMPTY_QUEUE_PERCENTILE)?,
            half_length: outcome.trial.length as f64 / 2.0,
            jitter: 0,
        };
        let journeys = outcome.journeys(trickle);
        let excess: Vec<_> = journeys
            .iter()
            .map(|packet| packet.delay() - base.at(packet.left))
            .collect();
        let spread = percentile(&excess, EMPTY_QUEUE_HIGH)? - percentile(&excess, EMPTY_QUEUE_LOW)?;
        base.jitter = spread / 2;
        Some(base)
    }

    /// The delay of a packet that leaves at this time and meets no queue.
    fn at(&self, time: Time) -> Time {
        let halves_since_early = time as f64 / self.half_length - 0.5;
        self.early + ((self.late - self.early) as f64 * halves_since_early) as Time
    }
}

/// A packet's time in the queue, by the receiver's clock.
struct Stay {
    entered: Time,
    left: Time,
    marked: bool,
}

/// Splits stays, which are in their order of entry, wherever the queue was empty.
fn busy_periods(stays: &[Stay]) -> impl Iterator<Item = &[Stay]> {
    let mut busy_until = Time::MIN;
    stays.chunk_by(move |earlier, next| {
        busy_until = busy_until.max(earlier.left);
        next.entered < busy_until
    })
}

struct SortedTimes(Vec<Time>);

impl SortedTimes {
    fn new(times: impl Iterator<Item = Time>) -> Self {
        let mut times: Vec<_> = times.collect();
        times.sort_unstable();
        Self(times)
    }

    /// How many of the times are no later than `limit`.
    fn count_until(&self, limit: Time) -> u64 {
        self.0.partition_point(|time| *time <= limit) as u64
    }
}
