//! Swift, which steers a window by delay alone and needs nothing of the switches.
//!
//! It comes from Kumar et al., "Swift: Delay is Simple and Effective for Congestion Control in the
//! Datacenter" (SIGCOMM 2020). We checked the rules against the htsim simulator's `sim/swift.cpp`, and
//! take that file's constants.
//!
//! While round trips are below a target, the window grows by a packet in each. Above the target it is
//! cut in proportion to the excess, once in a round trip. The target rises as the window shrinks, which
//! is called flow scaling: many flows need a longer queue, and a flow with less than its share then
//! grows while the others are cut. A window below one packet becomes a rate.
//!
//! RoCE's ACKs carry no timestamps or hop counts. So where the paper's target has a term for each
//! hop, ours has the path's round trip without load, and the hosts' delay counts as the fabric's.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xroce_settings::units::SECOND;
use xroce_settings::values::{Fraction, PositiveTime, Time, Whole};
use xroce_settings::{As, SettingsError, list};

use super::algorithm::{Algorithm, ControllerStatus, Limits, Properties, Response, Scope};
use super::{Ack, Setup, Signal};
use crate::wire::PACKET_OVERHEAD;
use crate::{Nanos, QpType, Rate};

/// The default target on a link of [`REFERENCE_BPS`] or more, in nanoseconds.
const DEFAULT_TARGET: f64 = 20_000.0;
/// On a link that is slower than this, the default target is longer in proportion. That is our choice.
const REFERENCE_BPS: f64 = 100e9;
/// The least default target if a host runs in software, in nanoseconds. We chose it in the simulator,
/// at 100 Gb/s: with half of it one flow loses a tenth to its hosts' stalls, and with twice as much an
/// incast of 16 brings pauses.
const SOFTWARE_TARGET: f64 = 100_000.0;
/// The default target is at least the time of this many full packets on the fabric's slowest link.
/// With fewer, one packet's own time there would pass for a queue.
const LEAST_TARGET_PACKETS: u64 = 8;
/// The longest default target, in nanoseconds. With all of flow scaling, a round trip then stays well
/// below the usual ACK timeout of 67 ms.
const LONGEST_DEFAULT_TARGET: f64 = 8e6;
/// The default range of flow scaling, in targets.
const DEFAULT_SCALING_RANGE: f64 = 5.0;
/// Flow scaling adds its whole range to the target at this window, in packets.
const FULLY_SCALED_CWND: f64 = 0.1;
/// Flow scaling adds nothing to the target from this window on, in packets.
const UNSCALED_CWND: f64 = 100.0;
/// The first window, in packets.
const INITIAL_CWND: f64 = 12.0;
/// Our own rule: the first window takes no longer than this to send, in nanoseconds. On a slow link,
/// the first windows of an incast would otherwise outlast all of a QP's retries.
const LONGEST_INITIAL_WINDOW: Nanos = 5_000_000;
/// Our own rule, after NSCC's fast increase: once a whole window has met no queue, each round trip adds
/// this share of the window. One packet for each would take seconds to fill a long path.
const FAST_INCREASE: f64 = 0.25;
/// A packet has met no queue if its delay is less than this share of the target.
const NO_QUEUE: f64 = 0.5;
/// The smallest window, in packets.
const MIN_CWND: f64 = 0.01;
/// Our own rule: a sender waits no longer than this between packets, in nanoseconds. On a long or slow
/// path, the smallest window would silence it for seconds.
const LONGEST_GAP: f64 = 100e6;
/// A slow link has longer gaps than that, so that this many senders can still share it.
const MOST_SENDERS: f64 = 256.0;
/// Our own rule: a window grows only while it is less than this many times what is in flight. Cuts to
/// a window that is not used would slow nothing.
const HEADROOM: f64 = 2.0;
/// This many round trips with losses, and without an ACK between them, take the window to its smallest.
const LOSSES_BEFORE_RESET: u8 = 5;

/// Swift's settings, which follow its name as in `swift:target=20us,beta=0.8`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("unknown" = "there is no setting"))]
pub struct SwiftConfig {
    /// The delay that flows with large windows aim for, beyond the path's round trip without load. By
    /// default it is 20 µs, and longer in proportion on a link below 100 Gb/s, up to 8 ms. With a host
    /// in software it is at least 100 µs. In a scenario it covers 8 packets on the slowest link.
    #[serde(with = "As::<PositiveTime<SECOND>>")]
    pub target: Option<Nanos>,
    /// The most that flow scaling adds to `target` for flows with small windows. By default it is 5
    /// times `target`.
    #[serde(with = "As::<Time<0, SECOND>>")]
    pub fs_range: Option<Nanos>,
    /// The packets that a round trip below the target adds to the window.
    #[serde(with = "As::<Whole<u8, 1, 100>>")]
    pub ai: u8,
    /// How hard a round trip above the target cuts the window.
    #[serde(with = "As::<Fraction>")]
    pub beta: f64,
    /// The largest share of the window that one cut takes. A loss takes this much.
    #[serde(with = "As::<Fraction>")]
    pub max_mdf: f64,
}

impl SwiftConfig {
    /// The default settings.
    pub const DEFAULT: Self = Self {
        target: None,
        fs_range: None,
        ai: 1,
        beta: 0.8,
        max_mdf: 0.5,
    };
}

impl Default for SwiftConfig {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl FromStr for SwiftConfig {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        list::parse(text)
    }
}

impl fmt::Display for SwiftConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&list::show(self))
    }
}

/// The controller of one window.
#[derive(Debug)]
pub(super) struct Swift {
    config: SwiftConfig,
    link: Rate,
    /// The size of a full packet in bytes.
    full_packet: u64,
    /// The delay to aim for before flow scaling, in nanoseconds.
    base_target: f64,
    /// The most that flow scaling adds, in nanoseconds.
    scaling_range: f64,
    /// The congestion window in packets.
    cwnd: f64,
    /// The latest round trip, or the target until there is one.
    rtt: Nanos,
    /// The path's round trip without load, once that is known.
    base_rtt: Option<Nanos>,
    /// Whether `base_rtt` is the least round trip so far. That is the last resort, since a flow that
    /// starts late has the others' queue in it, and then takes more than its share.
    measures_base_rtt: bool,
    last_decrease: Option<Nanos>,
    /// The cuts for a loss since the last ACK.
    losses: u8,
    unqueued: Unqueued,
}

/// The latest packets in a row that have met no queue.
#[derive(Debug, Default)]
struct Unqueued {
    packets: f64,
    /// Their bytes on the wire.
    bytes: f64,
}

/// The default of [`SwiftConfig::target`], in nanoseconds.
fn default_target(setup: &Setup) -> f64 {
    let least = if setup.delay.has_software_host {
        SOFTWARE_TARGET
    } else {
        DEFAULT_TARGET
    };
    let scaled = DEFAULT_TARGET * REFERENCE_BPS / setup.rate.bps();
    let slowest_link = setup.delay.slowest_link.unwrap_or(setup.rate);
    let few_packets = slowest_link.time_for(LEAST_TARGET_PACKETS * setup.full_packet) as f64;
    scaled.max(few_packets).clamp(least, LONGEST_DEFAULT_TARGET)
}

impl Swift {
    pub fn new(setup: &Setup, config: SwiftConfig) -> Self {
        let base_target = config.target.map_or(default_target(setup), |target| target as f64);
        let default_range = DEFAULT_SCALING_RANGE * base_target;
        let known_rtt = setup.delay.round_trip;
        let most_at_first = setup.rate.bytes_in(LONGEST_INITIAL_WINDOW) / setup.full_packet;
        Self {
            config,
            link: setup.rate,
            full_packet: setup.full_packet,
            base_target,
            scaling_range: config.fs_range.map_or(default_range, |range| range as f64),
            cwnd: (most_at_first as f64).clamp(1.0, INITIAL_CWND),
            rtt: known_rtt.unwrap_or(0) + base_target as Nanos,
            base_rtt: known_rtt,
            measures_base_rtt: known_rtt.is_none(),
            last_decrease: None,
            losses: 0,
            unqueued: Unqueued::default(),
        }
    }

    /// The round trip to aim for at the current window, in nanoseconds. swift.cpp, targetDelay: flow
    /// scaling goes with one over the window's square root, as the queue that many flows build does.
    fn target(&self) -> f64 {
        let scale = |cwnd: f64| 1.0 / cwnd.sqrt() - 1.0 / UNSCALED_CWND.sqrt();
        let share = (scale(self.cwnd) / scale(FULLY_SCALED_CWND)).clamp(0.0, 1.0);
        self.base_rtt.unwrap_or(0) as f64 + self.base_target + share * self.scaling_range
    }

    /// swift.cpp, adjust_cwnd. An ACK that brings no round trip is judged by the latest one.
    fn handle_ack(&mut self, now: Nanos, ack: &Ack) {
        self.losses = 0;
        if let Some(sample) = ack.round_trip {
            self.rtt = sample.rtt.max(1);
            if self.measures_base_rtt {
                self.base_rtt = Some(self.base_rtt.map_or(self.rtt, |least| least.min(self.rtt)));
            }
        }
        let rtt = self.rtt as f64;
        let excess = rtt - self.target();
        let packets = f64::from(ack.packets);
        let used = ack.in_flight as f64 / self.full_packet as f64 + packets;
        let delay = rtt - self.base_rtt.unwrap_or(0) as f64;
        if delay < NO_QUEUE * self.base_target {
            self.unqueued.packets += packets;
            self.unqueued.bytes += ack.bytes as f64 + packets * PACKET_OVERHEAD as f64;
        } else {
            self.unqueued = Unqueued::default();
        }
        if excess >= 0.0 {
            self.decrease(now, (self.config.beta * excess / rtt).min(self.config.max_mdf));
        } else if self.cwnd < HEADROOM * used {
            self.cwnd += f64::from(self.config.ai) * packets / self.cwnd.max(1.0);
            if self.unqueued.packets > self.cwnd.max(INITIAL_CWND) && !self.fills_path() {
                self.cwnd += FAST_INCREASE * packets;
            }
        }
    }

    /// Whether the window is as much as the link carries in the latest round trip. Short messages make
    /// short packets, of which that takes more.
    fn fills_path(&self) -> bool {
        let mean_packet = self.unqueued.bytes / self.unqueued.packets;
        self.cwnd * mean_packet >= self.link.bytes_in(self.rtt) as f64
    }

    /// swift.cpp, doNextEvent.
    fn handle_loss(&mut self, now: Nanos) {
        self.unqueued = Unqueued::default();
        // Each QP of the window reports the same outage.
        if !self.may_decrease(now) {
            return;
        }
        self.losses = self.losses.saturating_add(1);
        self.decrease(now, self.config.max_mdf);
        if self.losses >= LOSSES_BEFORE_RESET {
            self.cwnd = MIN_CWND;
        }
    }

    /// Whether the last cut has had a round trip to take effect.
    fn may_decrease(&self, now: Nanos) -> bool {
        self.last_decrease
            .is_none_or(|last| now.saturating_sub(last) >= self.rtt)
    }

    /// Takes a `share` off the window, if it may be cut.
    fn decrease(&mut self, now: Nanos, share: f64) {
        if self.may_decrease(now) {
            self.cwnd = (self.cwnd * (1.0 - share)).max(MIN_CWND);
            self.last_decrease = Some(now);
        }
    }

    /// The rate for a window below one packet. swift.cpp, applySwiftLimits: the window is sent once
    /// in a round trip.
    fn paced_rate(&self) -> Rate {
        let one_packet_in = |gap: f64| 8e9 * self.full_packet as f64 / gap;
        let least = one_packet_in(LONGEST_GAP).min(self.link.bps() / MOST_SENDERS);
        let wanted = one_packet_in(self.rtt as f64 / self.cwnd);
        Rate::from_bps(wanted.clamp(least, self.link.bps()))
    }
}

impl Algorithm for Swift {
    const PROPERTIES: Properties = Properties {
        name: "swift",
        qp_types: &[QpType::Rc],
        scope: Scope::Peer,
        needs_ecn: false,
        needs_acks: true,
        may_pace: true,
    };

    fn handle(&mut self, now: Nanos, signal: &Signal) -> Response {
        match signal {
            Signal::Ack(ack) => self.handle_ack(now, ack),
            Signal::Loss(_) | Signal::Trim(_) => self.handle_loss(now),
            Signal::Sent { .. } | Signal::BaseRtt(_) | Signal::Cnp | Signal::Timer => {
                return Response::Ignored;
            }
        }
        Response::Handled
    }

    fn limits(&self) -> Limits {
        Limits {
            rate: (self.cwnd < 1.0).then(|| self.paced_rate()),
            window: Some(self.cwnd.ceil() as u64 * self.full_packet),
        }
    }

    fn status(&self, _now: Nanos) -> ControllerStatus {
        ControllerStatus {
            rate: None,
            window: self.limits().window,
            base_rtt: self.base_rtt,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Congestion;
    use crate::cc::{Dropped, PathDelay, RoundTrip};

    const US: Nanos = 1000;
    const PACKET: u64 = 4000;

    /// Swift at 100 Gb/s between hardware NICs, on a path with this round trip.
    fn on_path(round_trip: Option<Nanos>) -> Swift {
        let delay = PathDelay {
            round_trip,
            has_software_host: false,
            slowest_link: None,
        };
        Swift::new(&Setup { delay, ..Setup::for_tests(100.0) }, SwiftConfig::DEFAULT)
    }

    /// Swift with a window of this many packets, on a path of no length.
    fn swift(cwnd: f64) -> Swift {
        Swift { cwnd, ..on_path(Some(0)) }
    }

    fn ack(packets: u32, rtt: Nanos) -> Signal {
        let round_trip = Some(RoundTrip { rtt, size: PACKET });
        Signal::Ack(Ack {
            packets,
            bytes: u64::from(packets) * PACKET,
            round_trip,
            ..Ack::default()
        })
    }

    #[test]
    fn a_window_of_acks_adds_a_packet_and_delay_cuts_once_in_a_round_trip() {
        let mut flow = swift(199.0);
        flow.handle(0, &ack(199, 19 * US));
        assert_eq!(flow.cwnd, 200.0);
        // Half of this round trip is excess, and beta is 0.8.
        for now in [0, 39 * US] {
            flow.handle(now, &ack(1, 40 * US));
            assert_eq!(flow.cwnd, 120.0);
        }
        flow.handle(1000 * US, &ack(1, 1000 * US));
        assert_eq!(flow.cwnd, 60.0, "max_mdf");
    }

    #[test]
    fn the_target_rises_by_its_range_as_the_window_shrinks() {
        let targets =
            [400.0, 100.0, 1.0, 0.1, 0.01].map(|cwnd| (swift(cwnd).target() / 1e3).round());
        assert_eq!(targets, [20.0, 20.0, 49.0, 120.0, 120.0]);
    }

    #[test]
    fn the_paths_round_trip_is_no_queue_whether_it_is_given_or_measured() {
        for round_trip in [Some(400 * US), None] {
            let mut flow = on_path(round_trip);
            flow.handle(0, &ack(12, 400 * US));
            assert_eq!(flow.cwnd, 13.0, "{round_trip:?}");
            flow.cwnd = 1000.0;
            assert_eq!(flow.target(), 420e3, "{round_trip:?}");
            flow.handle(0, &ack(1, 840 * US));
            assert_eq!(flow.cwnd, 600.0, "{round_trip:?}");
        }
    }

    #[test]
    fn a_window_that_meets_no_queue_grows_quickly_until_it_fills_the_path() {
        let after_30_round_trips = |rtt: Nanos| {
            let mut flow = on_path(Some(400 * US));
            for _ in 0..30 {
                flow.handle(0, &ack(flow.cwnd as u32, rtt));
            }
            flow.cwnd
        };
        // The path holds 1250 packets.
        assert!((1250.0..1.25 * 1250.0).contains(&after_30_round_trips(400 * US)));
        assert!(after_30_round_trips(415 * US) < 43.0);
    }

    #[test]
    fn a_window_below_one_packet_is_a_rate_and_endless_losses_leave_the_smallest() {
        let mut flow = Swift { rtt: 100 * US, ..swift(0.5) };
        let limits = Limits {
            rate: Some(Rate::from_bps(160e6)),
            window: Some(PACKET),
        };
        assert_eq!(flow.limits(), limits);
        let loss = Signal::Loss(Dropped { size: PACKET, in_flight: 0 });
        for _qp in 0..LOSSES_BEFORE_RESET {
            flow.handle(0, &loss);
        }
        assert_eq!(flow.cwnd, 0.25, "one outage is one loss");
        for round_trip in 1..LOSSES_BEFORE_RESET {
            flow.handle(Nanos::from(round_trip) * flow.rtt, &loss);
        }
        assert_eq!(flow.cwnd, MIN_CWND);
    }

    #[test]
    fn settings_follow_the_name_and_are_written_back() {
        let choice: Congestion = "Swift:target=20us, beta=0.5".parse().unwrap();
        let config = SwiftConfig {
            target: Some(20 * US),
            beta: 0.5,
            ..SwiftConfig::DEFAULT
        };
        assert_eq!(choice, Congestion::Swift(config));
        assert_eq!(choice.to_string().parse(), Ok(choice));
        for (text, named) in [("swift:beta=2", "beta"), ("swift:gain=1", "max_mdf")] {
            let error = text.parse::<Congestion>().unwrap_err().to_string();
            assert!(error.starts_with("swift: ") && error.contains(named), "{error}");
        }
    }
}
