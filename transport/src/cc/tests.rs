//! What must hold for every congestion controller. The tests go through [`Congestion::ALL`], so a
//! new controller joins them with its line in the table.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::algorithm::Scope;
use super::controller::Controller;
use super::{Ack, Congestion, Dropped, PathDelay, RoundTrip, Setup, Signal};
use crate::{Nanos, QpType};

const FULL_PACKET: u64 = 4000;
/// The round trip of the tests' path without load.
const BASE_RTT: Nanos = 10_000;
/// A round trip that any controller must take for a long queue's.
const CONGESTED_RTT: Nanos = 20_000_000;

/// A controller at work, and its clock.
struct Flow {
    choice: Congestion,
    setup: Setup,
    controller: Controller,
    now: Nanos,
}

impl Flow {
    /// A flow under each controller, which has seen the path without load once.
    fn under_each_controller(setup: &Setup) -> impl Iterator<Item = Self> {
        Congestion::ALL.iter().filter_map(|choice| {
            let controller = Controller::new(*choice, setup)?;
            let mut flow = Self {
                choice: *choice,
                setup: setup.clone(),
                controller,
                now: 0,
            };
            flow.uncongested_round_trip();
            Some(flow)
        })
    }

    /// Gives the controller a signal, and checks that its limits are within their bounds.
    fn signal(&mut self, after: Nanos, signal: Signal) {
        self.now += after;
        self.controller.handle(self.now, &signal);
        let choice = self.choice;
        let limits = self.controller.limits();
        if let Some(rate) = limits.rate {
            assert!(rate.bps() >= 1.0 && rate <= self.setup.rate, "{choice}: {limits:?}");
            assert!(choice.properties().may_pace, "{choice} gives a rate");
        }
        if let Some(window) = limits.window {
            assert!((FULL_PACKET..1 << 40).contains(&window), "{choice}: {limits:?}");
            assert_eq!(choice.properties().scope, Scope::Peer, "only a peer's window is enforced");
        }
        assert_eq!(self.controller.status(self.now).window.is_some(), limits.window.is_some());
    }

    /// The bytes that the controller lets through in a base round trip, up to what the link carries.
    fn allowance(&self) -> f64 {
        let limits = self.controller.limits();
        let rate = limits.rate.unwrap_or(self.setup.rate);
        let by_rate = rate.bps() / 8e9 * BASE_RTT as f64;
        limits.window.map_or(by_rate, |window| by_rate.min(window as f64))
    }

    /// The ACK for all that a sender has in flight, if it keeps to its allowance.
    fn ack(&self, rtt: Nanos) -> Ack {
        let packets = (self.allowance() / FULL_PACKET as f64).ceil() as u32;
        let bytes = u64::from(packets) * FULL_PACKET;
        Ack {
            bytes,
            packets,
            in_flight: bytes,
            round_trip: Some(RoundTrip { rtt, size: FULL_PACKET }),
            ..Ack::default()
        }
    }

    fn uncongested_round_trip(&mut self) {
        self.signal(0, Signal::Sent { frame_len: FULL_PACKET as usize });
        self.signal(BASE_RTT, Signal::Ack(self.ack(BASE_RTT)));
        self.signal(0, Signal::Timer);
    }

    /// A packet with only the sign of congestion that the controller says it goes by: a mark if
    /// it needs ECN, and delay if it needs ACKs.
    fn congested_packet(&mut self) {
        let properties = self.choice.properties();
        let rtt = if properties.needs_acks { CONGESTED_RTT } else { BASE_RTT };
        let ack = Ack {
            bytes: FULL_PACKET,
            packets: 1,
            marked: properties.needs_ecn,
            ..self.ack(rtt)
        };
        self.signal(rtt, Signal::Ack(ack));
    }

    /// Runs with congestion until the flow's allowance has halved, and says whether it got there.
    fn backs_off(&mut self) -> bool {
        // A window has a floor of a packet or two, which on a slow link is the whole allowance.
        let most = (self.allowance() / 2.0).max(2.0 * FULL_PACKET as f64);
        // A controller may give up half a packet for each mark, from a window of ten thousand.
        for _ in 0..50_000 {
            self.congested_packet();
            if self.allowance() <= most {
                return true;
            }
        }
        false
    }

    /// Runs without congestion until the flow may use 90% of its link, and says whether it got there.
    fn recovers(&mut self) -> bool {
        let enough = 0.9 * self.setup.rate.bytes_in(BASE_RTT) as f64;
        for _ in 0..20_000 {
            if self.allowance() >= enough {
                return true;
            }
            self.uncongested_round_trip();
            // A controller that recovers by the clock needs more time than those round trips take.
            self.signal(100 * BASE_RTT, Signal::Timer);
        }
        false
    }
}

/// Links from 1 to 400 Gb/s, in hardware, where the base round trip is given, and in software.
fn any_setup() -> impl Strategy<Value = Setup> {
    let speeds = prop::sample::select(vec![1.0, 10.0, 25.0, 100.0, 400.0]);
    (speeds, any::<bool>()).prop_map(|(gbps, is_hardware)| {
        let mut setup = Setup::for_tests(gbps);
        setup.nscc.base_rtt = is_hardware.then_some(BASE_RTT);
        setup.delay = PathDelay {
            round_trip: setup.nscc.base_rtt,
            has_software_host: !is_hardware,
            slowest_link: None,
        };
        setup
    })
}

/// Any signal whose round trip is at least `least_rtt`, with sizes up to what a peer could claim.
fn any_signal(least_rtt: Nanos) -> impl Strategy<Value = Signal> {
    let bytes = || prop_oneof![0..20_000u64, 0..1u64 << 32];
    let rtt = move || prop_oneof![Just(least_rtt), least_rtt..100_000, least_rtt..100_000_000_000];
    // The sender counts this itself. After a cut, NSCC ignores marks until that much has left flight.
    let in_flight = || 0..1000 * FULL_PACKET;
    let size = || 0..=FULL_PACKET;
    let round_trip = (rtt(), size()).prop_map(|(rtt, size)| RoundTrip { rtt, size });
    let penalty = prop_oneof![3 => Just(0), 1 => 0..128u8];
    let ack = (
        bytes(),
        in_flight(),
        prop::option::of(round_trip),
        any::<bool>(),
        penalty,
        any::<bool>(),
    )
        .prop_map(|(bytes, in_flight, round_trip, marked, penalty, restore)| Ack {
            bytes,
            packets: bytes.div_ceil(FULL_PACKET) as u32,
            in_flight,
            round_trip,
            marked,
            telemetry: None,
            penalty,
            restore,
        });
    let dropped =
        || (size(), in_flight()).prop_map(|(size, in_flight)| Dropped { size, in_flight });
    prop_oneof![
        4 => ack.prop_map(Signal::Ack),
        1 => (0..5000usize).prop_map(|frame_len| Signal::Sent { frame_len }),
        1 => rtt().prop_map(Signal::BaseRtt),
        2 => Just(Signal::Cnp),
        1 => dropped().prop_map(Signal::Trim),
        2 => dropped().prop_map(Signal::Loss),
        1 => Just(Signal::Timer),
    ]
}

/// Signals, each with the time since the one before it.
fn any_history(least_rtt: Nanos) -> impl Strategy<Value = Vec<(Nanos, Signal)>> {
    let gap = prop_oneof![5 => 0..100_000u64, 1 => 0..10_000_000_000u64];
    prop::collection::vec((gap, any_signal(least_rtt)), 0..200)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn limits_stay_within_bounds_whatever_the_signals(
        setup in any_setup(),
        history in any_history(0),
    ) {
        for mut flow in Flow::under_each_controller(&setup) {
            for (gap, signal) in &history {
                flow.signal(*gap, *signal);
            }
        }
    }

    #[test]
    fn after_any_history_a_controller_recovers_yields_to_congestion_and_recovers_again(
        setup in any_setup(),
        history in any_history(BASE_RTT),
    ) {
        for mut flow in Flow::under_each_controller(&setup) {
            for (gap, signal) in &history {
                flow.signal(*gap, *signal);
            }
            prop_assert!(flow.recovers(), "{} stays at {}", flow.choice, flow.allowance());

            prop_assert!(flow.backs_off(), "{} keeps {}", flow.choice, flow.allowance());
            prop_assert!(flow.recovers(), "{} stays at {}", flow.choice, flow.allowance());
        }
    }
}

#[test]
fn every_choice_is_in_the_help_and_is_read_back_in_either_case() {
    for choice in Congestion::ALL {
        assert!(Congestion::help().contains(choice.name()));
        assert_eq!(choice.to_string().to_uppercase().parse(), Ok(*choice));
    }
    let error = |text: &str| text.parse::<Congestion>().unwrap_err().to_string();
    assert!(error("cubic").starts_with("use dcqcn, nscc"));
    assert_eq!(error("none:x=1"), r#"none takes no settings after its name: leave out ":x=1""#);
}

#[test]
fn a_controller_that_does_not_suit_a_qp_names_the_types_that_it_does() {
    let error = Congestion::Dcqcn.check(QpType::Ud).unwrap_err().to_string();
    assert!(error.starts_with("dcqcn needs RC, UC or MRC, not UD"), "{error}");
    assert!(Congestion::Nscc.check(QpType::Rc).is_err());
    for qp_type in [QpType::Rc, QpType::Uc, QpType::Ud, QpType::Mrc] {
        assert_eq!(qp_type.congestion().check(qp_type), Ok(()));
    }
}
