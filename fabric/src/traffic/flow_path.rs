//! Each flow's path, and how much the flow must have in flight to fill it.
//!
//! A scenario's hosts know their fabric, so their windows, queue depths and timeouts are computed
//! here from its rates and delays, and not measured. All these rules are our own.

use std::collections::HashMap;

use xroce_transport::limits::{MAX_DEPTH, MAX_RD_ATOMIC, MAX_WINDOW};
use xroce_transport::wire::PACKET_OVERHEAD;
use xroce_transport::{MAX_EVS, MrcConfig, Nanos, QpType, Rate};
use xroce_workload::defaults::{MAX_WIMM, WIDEST_MPR};
use xroce_workload::long_path::{LONG_ROUND_TRIP, timeout_lasting};

use crate::cable::{Effect, Fault};
use crate::scenario::{Case, Flow, Verb};
use crate::topology::{Direction, Node};

/// The packets in a unit of MRC's PSN window.
pub const MPR_UNIT: u32 = 128;
/// The packets that may have arrived and not yet have been acknowledged.
const UNACKNOWLEDGED: u64 = 32;
/// On a short path, this many outstanding requests are enough for short messages to fill a link.
const USUAL_DEPTH: usize = 256;
/// The READs that a QP may have outstanding, unless its path needs more.
const USUAL_READS: u8 = 64;

/// What runs a scenario.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// The simulator, in virtual time.
    Simulator,
    /// A lab of network namespaces, in real time.
    Lab,
}

/// One flow's path, during one [period](super::DelayPeriod) or at its widest.
#[derive(Clone, Copy, Debug)]
pub struct FlowPath {
    /// The round trip without load on the quickest route, with only the delays that always last.
    pub shortest_round_trip: Nanos,
    /// The round trip without load on the slowest route, with the delays that are in force.
    pub longest_round_trip: Nanos,
    /// The part of the shortest round trip that faults add.
    pub lasting_delay: Nanos,
    /// The most that the path's links carry, headers included.
    pub rate: Rate,
    /// The mean payload of the flow's packets, in bytes.
    pub payload: f64,
    /// The packets in flight that fill the path, for this flow and those that share its window.
    pub capacity: u32,
    /// The capacity when the flow starts, for what cannot change once its QPs are connected.
    first_capacity: u32,
    /// The time for which the flow can send before it stops, up to a round trip. What it posted for
    /// any longer would only drain afterwards.
    sending_time: Nanos,
    /// How many flows of its table the same host posts, this one included. They share its links.
    siblings: usize,
}

/// What the flows that share a window have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowKey {
    requester: usize,
    responder: usize,
    is_mrc: bool,
}

impl WindowKey {
    /// The key of the window that `flow` sends in.
    pub fn of(flow: &Flow) -> Self {
        let is_mrc = flow.qp_type == QpType::Mrc;
        match flow.verb {
            Verb::Read => Self { requester: flow.to, responder: flow.from, is_mrc },
            Verb::Write | Verb::Send | Verb::Collective => {
                Self { requester: flow.from, responder: flow.to, is_mrc }
            }
        }
    }
}

/// What the flows have in common that one host posts for one table of a scenario.
#[derive(PartialEq, Eq, Hash)]
struct SiblingKey<'a> {
    table: &'a str,
    start: Nanos,
    requester: usize,
}

impl<'a> SiblingKey<'a> {
    fn of(flow: &'a Flow) -> Self {
        Self {
            table: &flow.group,
            start: flow.start,
            requester: WindowKey::of(flow).requester,
        }
    }
}

/// The time that a fault adds to each frame. It is 0 unless the fault is a delay.
pub fn added_delay(fault: &Fault) -> Nanos {
    if let Effect::Delay(delay) = fault.effect {
        delay
    } else {
        0
    }
}

/// What faults add to a flow's round trip.
#[derive(Clone, Copy, Default)]
struct AddedDelays {
    /// On its quickest route, for the whole run.
    lasting: Nanos,
    /// On its slowest route, at one moment.
    most: Nanos,
}

impl AddedDelays {
    fn at(time: Nanos, case: &Case, flow: &Flow) -> Self {
        let lasts = |fault: &&Fault| case.is_lasting(fault);
        let is_in_force = |fault: &&Fault| (fault.from..fault.until).contains(&time);
        let mut lasting: Option<Nanos> = None;
        let mut most = 0;
        for plane in flow.planes.clone() {
            for switches in case.topology.switch_paths([flow.from, flow.to], plane, MAX_EVS) {
                let nodes =
                    [&[Node::Host(flow.from)], &switches[..], &[Node::Host(flow.to)]].concat();
                let directions = nodes.array_windows().flat_map(|ends| Direction::both(*ends));
                let faults = directions.flat_map(|direction| case.faults_along(direction));
                let on_route = faults.clone().filter(lasts).map(added_delay).sum();
                lasting = Some(lasting.map_or(on_route, |least| least.min(on_route)));
                most = most.max(faults.filter(is_in_force).map(added_delay).sum());
            }
        }
        Self { lasting: lasting.unwrap_or(0), most }
    }
}

/// The window in packets that keeps a path of `rate` full for `time`.
fn window_filling(time: Nanos, rate: Rate, payload: f64) -> u32 {
    let packets = (rate.bytes_in(time) as f64 / (payload + PACKET_OVERHEAD as f64)) as u64;
    // A quarter more lets a little queueing pass without slowing the flow.
    (packets + packets / 4 + UNACKNOWLEDGED).min(MAX_WINDOW.into()) as u32
}

impl FlowPath {
    /// The paths of a case's flows, in their order, with the delays that are in force at `time`.
    /// Without a time, no fault adds any delay.
    pub(super) fn of_flows(case: &Case, time: Option<Nanos>, platform: Platform) -> Vec<Self> {
        let mut capacities = HashMap::<_, u32>::new();
        let mut siblings = HashMap::<_, usize>::new();
        let mut paths = Vec::new();
        for flow in &case.flows {
            let added =
                time.map_or_else(AddedDelays::default, |time| AddedDelays::at(time, case, flow));
            let path = Self::new(case, flow, added);
            // In a lab, a short path holds less than the hosts' rings do.
            let delay = 2 * case.topology.shape.delay + added.most / 2;
            let is_negligible = platform == Platform::Lab && delay < LONG_ROUND_TRIP;
            let shared = capacities.entry(WindowKey::of(flow)).or_default();
            if !is_negligible {
                *shared = path.capacity.max(*shared);
            }
            *siblings.entry(SiblingKey::of(flow)).or_default() += 1;
            paths.push(path);
        }
        for (path, flow) in paths.iter_mut().zip(&case.flows) {
            path.capacity = capacities[&WindowKey::of(flow)];
            path.siblings = siblings[&SiblingKey::of(flow)];
        }
        paths
    }

    fn new(case: &Case, flow: &Flow, added: AddedDelays) -> Self {
        let shape = &case.topology.shape;
        let tiers = shape.tiers_between(flow.from, flow.to);
        let uplinks = shape.spines as f64 * shape.uplink_rate.bps();
        let on_a_plane = if tiers > 1 {
            shape.rate.bps().min(uplinks)
        } else {
            shape.rate.bps()
        };
        let rate = Rate::from_bps(on_a_plane * flow.planes.len() as f64);
        let payload = if flow.verb == Verb::Collective {
            shape.mtu.bytes() as f64
        } else {
            flow.size as f64 / f64::from(shape.mtu.packets(flow.size as u32))
        };
        let round_trip = shape.round_trip(tiers);
        let capacity = window_filling(round_trip + added.most, rate, payload);
        Self {
            shortest_round_trip: round_trip + added.lasting,
            longest_round_trip: round_trip + added.most,
            lasting_delay: added.lasting,
            rate,
            payload,
            capacity,
            first_capacity: capacity,
            sending_time: 0,
            siblings: 1,
        }
    }

    /// Makes this the flow's path from `time` on. `before` is its path until then, if it had started.
    pub(super) fn begin(&mut self, flow: &Flow, time: Nanos, before: Option<&Self>) {
        self.first_capacity = before.map_or(self.capacity, |before| before.first_capacity);
        let left = flow.stop.saturating_sub(time.max(flow.start));
        let in_flight = before.map_or(0, |before| before.sending_time);
        self.sending_time = self.longest_round_trip.min(left.saturating_add(in_flight));
    }

    /// Makes this path's figures enough for a later period too.
    pub(super) fn widen(&mut self, later: &Self) {
        self.longest_round_trip = self.longest_round_trip.max(later.longest_round_trip);
        self.capacity = self.capacity.max(later.capacity);
        self.first_capacity = later.first_capacity;
        self.sending_time = self.sending_time.max(later.sending_time);
    }

    /// The most payload that the path carries, in Gb/s.
    pub fn payload_gbps(&self) -> f64 {
        self.rate.bps() / 1e9 * self.payload / (self.payload + PACKET_OVERHEAD as f64)
    }

    /// The packets that may be in flight to the peer. `least` is the default on a short path.
    pub fn window(&self, case: &Case, least: u32) -> u32 {
        case.nic.window.unwrap_or(least.max(self.capacity))
    }

    /// The part of `capacity` that each of a flow's QPs needs in flight. Twice an even share among
    /// siblings is room enough, and keeps the QPs of an all-to-all small.
    fn share_of(&self, capacity: u32, flow: &Flow) -> usize {
        (capacity as usize).div_ceil(flow.qps * self.siblings.div_ceil(2))
    }

    /// The messages that each of a flow's QPs may have outstanding. Twice the window keeps a QP
    /// busy, and soon drains when its flow stops. `least` is the default window on a short path.
    pub fn depth(&self, case: &Case, flow: &Flow, least: u32) -> usize {
        let usable = self
            .capacity
            .min(window_filling(self.sending_time, self.rate, self.payload));
        let window = case.nic.window.unwrap_or(least.max(usable)) as usize;
        let packets_each = case.topology.shape.mtu.packets(flow.size as u32) as usize;
        let needed = self.share_of(usable, flow).div_ceil(packets_each) + 1;
        let most = needed.clamp(USUAL_DEPTH, MAX_DEPTH);
        let mut depth = (2 * window).div_ceil(packets_each).clamp(2, most);
        if flow.verb == Verb::Read {
            depth = depth.min(self.reads(flow).into());
        }
        if let Some(messages) = flow.messages {
            depth = depth.min(messages as usize);
        }
        depth
    }

    /// The READs that each of a flow's QPs may have outstanding.
    pub fn reads(&self, flow: &Flow) -> u8 {
        let bytes = self.share_of(self.capacity, flow) as f64 * self.payload;
        let needed = bytes / flow.size.max(1) as f64;
        if flow.verb == Verb::Read && needed > USUAL_READS.into() {
            MAX_RD_ATOMIC
        } else {
            USUAL_READS
        }
    }

    /// The settings of a flow's MRC QPs, which may have `immediates` WRITEs with immediate
    /// outstanding. [`xroce_workload::defaults`] says why they are not the tools' defaults.
    pub fn mrc(&self, case: &Case, flow: &Flow, immediates: usize) -> MrcConfig {
        let mut config = case.nic.mrc;
        if !case.nic.sets_mpr {
            // While a packet is sent again, another round trip's worth passes it.
            let packets = 2 * self.share_of(self.first_capacity, flow);
            let units = packets.div_ceil(MPR_UNIT as usize).min(WIDEST_MPR.into());
            config.mpr = config.mpr.max(units as u8);
        }
        if !case.nic.sets_max_wimm {
            config.max_wimm = config.max_wimm.max(immediates.min(MAX_WIMM.into()) as u16);
        }
        config
    }

    /// The least exponent with which the ACK timeout of a flow's QPs outlasts two round trips.
    pub fn least_timeout(&self, flow: &Flow) -> u8 {
        timeout_lasting(flow.qp_type, 2 * self.longest_round_trip, 0)
    }
}
