//! Builds the trials of the marking survey.
//!
//! A *surge* fills the receiver's queue to a chosen depth and lets it drain again. A trial has many.
//! There are two ways to make one: a burst into a queue that the receiver holds shut, or a burst on
//! top of a steady load.

use anyhow::Result;
use xroce_transport::{Nanos, Rate};

use super::Session;
use super::depths::DepthMethod;
use crate::trial::{Hold, MAX_SAMPLES, Stream, Trial};

/// A trial has at least this many surges, if the agents can record that many packets.
const LEAST_ROUNDS: u64 = 3;
/// No trial of surges lasts longer than this many ordinary ones.
const LONGEST_TRIALS: u64 = 12;
/// A paced sender is asked for at most this share of what it can do, so that it keeps its pace.
const SUSTAINABLE_SHARE: f64 = 0.9;
/// Short packets measure a depth more finely. Surges use this payload where they can.
const FINE_PAYLOAD: usize = 1024;

/// A held surge is given this many times as long to fill, and to drain, as it should need.
const HELD_SLACK: f64 = 1.1;

/// The steady load under a timed surge takes at most this share of the port.
const BASE_LOAD: f64 = 0.6;
/// The steady load and the burst together offer at most this many times the port's capacity.
const PEAK_LOAD: f64 = 1.6;
/// A timed surge must exceed the capacity by more than this share of it, for a sure depth.
const LEAST_EXCESS: f64 = 0.1;
/// The trickles that show the delay through an empty queue take this share of the port together.
/// It must be no simple fraction of [`BASE_LOAD`], or each of their packets could meet one of the load.
const TRICKLE_LOAD: f64 = 0.0293;
/// Each trickle needs about this many packets, for some in each half of a trial to meet no queue.
const TRICKLE_PACKETS: f64 = 16.0;
/// The packets a second that any receiver can take.
const MOST_PACKETS_A_SECOND: f64 = 500e3;
/// One timed surge lasts no longer than this many ordinary trials.
const LONGEST_PERIOD_TRIALS: u64 = 2;

/// A sender that takes part in surges.
struct SurgeSender {
    host: usize,
    /// The bits a second that it can send.
    speed: f64,
    /// Whether it must keep to `speed`, since its packets would otherwise queue in an earlier switch.
    is_paced: bool,
}

/// How these hosts make surges.
pub(super) struct SurgeSetup {
    pub method: DepthMethod,
    /// Whether the receiver takes arrival times from its NIC or its kernel.
    pub uses_timestamps: bool,
    /// The bits a second at which the queue drains.
    pub capacity: f64,
    senders: Vec<SurgeSender>,
}

fn time_for(bytes: f64, bps: f64) -> Nanos {
    Rate::from_bps(bps).time_for(bytes as u64)
}

/// Spreads the starts of paced streams over one gap. In step, they would always queue behind each other.
fn staggered(streams: impl ExactSizeIterator<Item = Stream>) -> Vec<Stream> {
    let count = streams.len() as u64;
    let mut spread = Vec::new();
    for (nth, stream) in (0..).zip(streams) {
        let start = nth * stream.gap / count;
        spread.push(Stream { start, ..stream });
    }
    spread
}

impl Session<'_> {
    /// Chooses the senders, so that as far as possible only the receiver's port has a queue. Those
    /// on other switches come first.
    pub(super) fn surge_setup(&mut self, method: DepthMethod, capacity: f64) -> Result<SurgeSetup> {
        let near = self.near_senders()?;
        let mut far: Vec<_> = self.senders().filter(|sender| !near.contains(sender)).collect();
        // Two far senders could meet in an earlier switch. But without a hold or a near sender, it
        // takes them all to fill the queue.
        let one_far_is_enough = method == DepthMethod::Order || !near.is_empty();
        if one_far_is_enough {
            far.truncate(1);
        }
        let mut senders = Vec::new();
        for host in far {
            let speed = if one_far_is_enough {
                SUSTAINABLE_SHARE * self.delivered_alone(host)?
            } else {
                self.top_speed(host)?
            };
            senders.push(SurgeSender {
                host,
                speed: speed.max(1.0),
                is_paced: one_far_is_enough,
            });
        }
        for host in near {
            senders.push(SurgeSender {
                host,
                speed: self.top_speed(host)?,
                is_paced: false,
            });
        }
        Ok(SurgeSetup {
            method,
            uses_timestamps: method == DepthMethod::Delay,
            capacity,
            senders,
        })
    }

    /// A trial of surges to `depth` bytes that lasts about `time`. `None` if these hosts cannot fill
    /// the queue that far.
    pub(super) fn surge_trial(&self, setup: &SurgeSetup, depth: f64, time: Nanos) -> Option<Trial> {
        let trial = match setup.method {
            DepthMethod::Order => self.held_surges(setup, depth, time),
            DepthMethod::Delay => self.timed_surges(setup, depth, time),
        };
        trial.filter(|trial| trial.length <= LONGEST_TRIALS * self.trial_length)
    }

    /// Every sender sends its share of the depth into a queue that the receiver holds shut.
    fn held_surges(&self, setup: &SurgeSetup, depth: f64, time: Nanos) -> Option<Trial> {
        let margin = self.margin();
        let size = self.full_payload().min(FINE_PAYLOAD);
        let wire_bytes = Stream::wire_bytes(size) as f64;
        let packets_each = (depth / wire_bytes / setup.senders.len() as f64).ceil();
        let slowest = setup
            .senders
            .iter()
            .map(|sender| sender.speed)
            .fold(f64::MAX, f64::min);
        let on = 3 * margin + time_for(HELD_SLACK * packets_each * wire_bytes, slowest);
        let period = on + margin + time_for(HELD_SLACK * depth, setup.capacity);
        let recordable_rounds = MAX_SAMPLES as u64 / packets_each as u64;
        let rounds = (time / period).max(LEAST_ROUNDS).min(recordable_rounds);
        if on > self.longest_hold() || rounds == 0 {
            return None;
        }

        let mut bursts = Vec::new();
        for sender in &setup.senders {
            let stream = Stream {
                size,
                start: margin,
                sampled: true,
                ..self.stream_from(sender.host)
            };
            let burst = stream.in_bursts(packets_each as u64, period);
            bursts.push(if sender.is_paced { burst.at(sender.speed) } else { burst });
        }
        let hold = Hold { rounds, ..self.single_hold(on, period) };
        Some(Trial::new(rounds * period, bursts).with_hold(hold))
    }

    /// The last sender bursts on top of a steady load from the others, so that the hosts need not
    /// agree on the time. First comes each sender's load or burst, and then each one's trickle.
    fn timed_surges(&self, setup: &SurgeSetup, depth: f64, time: Nanos) -> Option<Trial> {
        let capacity = setup.capacity;
        let (burster, loaders) = setup.senders.split_last()?;
        let share_of_base = BASE_LOAD * capacity / loaders.len() as f64;
        let load_rate =
            |sender: &SurgeSender| (SUSTAINABLE_SHARE * sender.speed).min(share_of_base);
        let base_rate: f64 = loaders.iter().map(load_rate).sum();
        let burst_rate = (SUSTAINABLE_SHARE * burster.speed).min(PEAK_LOAD * capacity - base_rate);
        let excess = base_rate + burst_rate - capacity;
        if excess <= LEAST_EXCESS * capacity {
            return None;
        }
        let fill_time = time_for(depth, excess);
        let drain_time = time_for(depth, capacity - base_rate);
        // The queue is empty for more than half of the time, which the trickles need.
        let period = 5 * (fill_time + drain_time) / 2;

        let least_payload = (capacity / 8.0 / MOST_PACKETS_A_SECOND) as usize;
        let size = least_payload
            .next_power_of_two()
            .max(FINE_PAYLOAD)
            .min(self.full_payload());
        let packet_time = Rate::from_bps(capacity).time_for(Stream::wire_bytes(size)).max(1);
        let trickle_rate = TRICKLE_LOAD * capacity / setup.senders.len() as f64;
        let trickle_time =
            time_for(TRICKLE_PACKETS * Stream::wire_bytes(size) as f64, trickle_rate);
        let time = time.max(trickle_time.min(self.trial_length));
        let recordable_rounds = MAX_SAMPLES as u64 * packet_time / period;
        let rounds = (time / period).max(LEAST_ROUNDS).min(recordable_rounds);
        if rounds == 0 || period > LONGEST_PERIOD_TRIALS * self.trial_length {
            return None;
        }

        let paced = |sender: &SurgeSender, rate: f64| {
            Stream {
                size,
                sampled: true,
                ..self.stream_from(sender.host)
            }
            .at(rate)
        };
        let mut streams = staggered(loaders.iter().map(|sender| paced(sender, load_rate(sender))));
        let burst = Stream { start: period / 4, ..paced(burster, burst_rate) };
        let burst_packets = fill_time.div_ceil(burst.gap.max(1));
        streams.push(burst.in_bursts(burst_packets, period));
        streams.extend(staggered(setup.senders.iter().map(|sender| paced(sender, trickle_rate))));
        Some(Trial {
            stamped: setup.uses_timestamps.then_some(self.receiver()),
            ..Trial::new(rounds * period, streams)
        })
    }
}
