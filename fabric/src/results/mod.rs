//! What came of a case, in the simulator or in the lab. Times are in seconds, and rates are payload.

mod limits;
mod rates;
mod readings;
mod remarks;

use std::collections::BTreeMap;

pub(crate) use rates::gbps;
pub(crate) use readings::{Readings, SwitchReadings};
use serde::Serialize;
use xroce_transport::Nanos;
use xroce_workload::collective::Row;
use xroce_workload::path_report::PathReport;

/// Only this many flows list their paths, which would otherwise be most of a large run's memory.
pub const FLOWS_WITH_PATHS: usize = 256;

pub(crate) fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

/// One flow.
#[derive(Clone, Debug, Serialize)]
pub struct FlowResult {
    /// The name of the scenario's table that the flow comes from.
    pub name: String,
    /// The host that the data comes from.
    pub from: String,
    /// The host that the data goes to.
    pub to: String,
    /// The bytes that arrived, up to the flow's last message.
    pub bytes: u64,
    /// The bytes that arrived from the flow's start to its stop, over that time. If it has completed a
    /// count of messages, all its bytes over the time to the last.
    pub gbps: f64,
    /// The rate in the steady state, if the flow runs all through that.
    pub steady_gbps: Option<f64>,
    /// How long the flow's count of messages took, if they all completed.
    pub completion_time: Option<f64>,
    /// The packets that arrived marked.
    pub marks: u64,
    /// The CNPs that the receiver sent for marked packets.
    pub cnps_sent: u64,
    /// The CNPs that the sender acted on.
    pub cnps_handled: u64,
    /// The request packets that were sent again.
    pub retransmitted: u64,
    /// The packets that were sent again and had arrived already.
    pub spurious: u64,
    /// The packets that arrived trimmed.
    pub trimmed: u64,
    /// On MRC, the most packets by which one was overtaken.
    pub reorder_depth: Option<u64>,
    /// On MRC, the paths of the flow's first QP. See [`FLOWS_WITH_PATHS`].
    pub paths: Vec<PathReport>,
    /// How often the ACK timeout ran out.
    pub timeouts: u64,
    /// Why one of the flow's QPs failed, if one did.
    pub error: Option<String>,
    /// What held the flow back, if that was a bound on its packets in flight.
    pub limit: Option<Limit>,
    /// What else a reader needs in order to understand the rates.
    pub remarks: Vec<Remark>,
}

/// Why a flow's rate is not what its scenario suggests.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Remark {
    /// Messages that were held up before the steady state arrived in it, and lift it above the
    /// flow's limit.
    Backlog {
        /// The flow's own `rate`.
        limit_gbps: f64,
    },
    /// Much of the time that is measured had passed before any data could arrive.
    ShortRun {
        /// When the first data could arrive.
        first_arrival: f64,
    },
    /// The congestion control takes the delay that a fault adds for a queue.
    DelayAsQueue {
        /// What the fault adds to the round trip.
        added_delay: f64,
        /// The round trip without the fault.
        round_trip: f64,
    },
}

/// What bounds the packets in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitKind {
    /// The scenario's `nic.window`.
    Window,
    /// An MRC QP's PSN window, which a higher `nic.mrc.mpr` would widen enough.
    Mpr,
    /// An MRC QP's PSN window, where no `mpr` would be enough.
    PsnRange,
    /// The most READs, or other messages, that a QP can have outstanding.
    Messages,
}

/// A bound on the packets in flight that is too low for the path's round trip.
#[derive(Clone, Debug, Serialize)]
pub struct Limit {
    /// Which bound it is.
    pub kind: LimitKind,
    /// The packets that the bound allows in flight.
    pub packets: u64,
    /// The path's round trip without load.
    pub round_trip: f64,
    /// The rate that so many packets in each round trip give.
    pub gbps: f64,
    /// The value of the bound's setting that would fill the path, or else the number of QPs.
    pub needed: u64,
}

/// The flows of one table.
#[derive(Clone, Debug, Serialize)]
pub struct GroupResult {
    /// The table's name.
    pub name: String,
    /// The flows' steady rates added up, if all have one and not all have completed. Otherwise the bytes
    /// of their own rates, over the time from the first start to the last stop or completion.
    pub gbps: f64,
    /// The time from the first start to the last completion, if all flows have completed.
    pub completion_time: Option<f64>,
    /// Jain's index over the flows' rates, if there are several.
    pub fairness: Option<f64>,
}

/// One switch port.
#[derive(Clone, Debug, Serialize)]
pub struct PortResult {
    /// The name of the port's switch.
    pub switch: String,
    /// The name of the host or switch that the port leads to.
    pub port: String,
    /// The share of the steady state in which the port was sending.
    pub utilisation: f64,
    /// The bytes that the port sent in all.
    pub bytes: u64,
    /// The most bytes that one of the port's queues held.
    pub peak_queue: u64,
    /// The packets that the port marked.
    pub marked: u64,
    /// The packets that the port trimmed.
    pub trimmed: u64,
    /// The frames that the port dropped.
    pub dropped: u64,
    /// The dropped frames by their cause, which is the name of a [counter](crate::switch::Count).
    pub drops: BTreeMap<&'static str, u64>,
    /// The PFC frames with which the port paused its neighbour.
    pub pauses_sent: u64,
    /// The PFC frames with which the neighbour paused the port.
    pub pauses_received: u64,
}

/// The whole fabric, to its last message.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    /// Frames that switches dropped.
    pub dropped: u64,
    /// The dropped frames by their cause, which is the name of a [counter](crate::switch::Count).
    pub drops: BTreeMap<&'static str, u64>,
    /// In the simulator, frames that were still in switches or on their cables when the run ended.
    pub stranded: u64,
    /// Frames that faults lost.
    pub lost_to_faults: u64,
    /// Frames that hosts refused for their ICRC.
    pub bad_icrc: u64,
    /// Frames lost in the rings of hosts, or of live switches.
    pub lost_in_hosts: u64,
    /// Request packets sent again.
    pub retransmitted: u64,
    /// Packets that switches trimmed.
    pub trimmed: u64,
    /// Packets that switches marked.
    pub marked: u64,
    /// Marked packets that hosts received.
    pub marks_received: u64,
    /// CNPs that hosts sent.
    pub cnps_sent: u64,
    /// CNPs that switches sent.
    pub fast_cnps_sent: u64,
    /// CNPs that hosts acted on.
    pub cnps_handled: u64,
    /// CNPs that hosts without congestion control received.
    pub cnps_ignored: u64,
    /// PFC frames with which switches stopped a neighbour.
    pub pauses: u64,
    /// The PFC frames that switches sent in the steady state.
    pub steady_pauses: u64,
    /// Pause frames from hosts.
    pub host_pauses: u64,
    /// Storms that watchdogs found.
    pub storms: u64,
    /// The mean of a leaf's uplinks' bytes over the most, on all leaves: 1 is even.
    pub balance: Option<f64>,
    /// The share of data packets that came out of order: on MRC behind a later one, and on RC
    /// ahead of an earlier one.
    pub out_of_order: f64,
    /// When a switch first marked.
    pub first_mark: Option<f64>,
    /// When a switch first sent a pause frame.
    pub first_pause: Option<f64>,
}

/// One queue of a [`Deadlock`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PausedQueue {
    /// The name of the queue's switch.
    pub switch: String,
    /// The switch that the queue's port leads to, which pauses it.
    pub port: String,
    /// The queue's priority.
    pub priority: usize,
}

/// Queues that PFC keeps from ever sending again, since each waits for the next.
#[derive(Clone, Debug, Serialize)]
pub struct Deadlock {
    /// When the last of the queues was paused.
    pub time: f64,
    /// A time by which the deadlock was over, if a watchdog or a fault has broken it.
    pub ended: Option<f64>,
    /// The queues. The last waits for the first.
    pub cycle: Vec<PausedQueue>,
}

/// A case's collective.
#[derive(Clone, Debug, Serialize)]
pub struct CollectiveResult {
    /// Which collective it is, as in `all-reduce`.
    pub kind: &'static str,
    /// Each rank's host.
    pub hosts: Vec<String>,
    /// A row for each size that the collective got through.
    pub rows: Vec<Row>,
    /// Why the collective did not get through all its sizes, if it did not.
    pub error: Option<String>,
}

/// A search for a lossy link.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ProbingResult {
    /// The packets that the search sent, traceroute's included.
    pub probes: u64,
    /// When a probe was first lost.
    pub first_loss: Option<f64>,
    /// When only one link could explain the losses.
    pub located: Option<f64>,
    /// The name of the link that was located.
    pub link: Option<String>,
    /// Whether the link that was located does have a fault.
    pub is_right: bool,
    /// When every link between switches had carried a probe.
    pub covered: Option<f64>,
}

/// A rate or a backlog over time.
#[derive(Clone, Debug, Serialize)]
pub struct Series {
    /// A table of flows, or a switch and its port.
    pub name: String,
    /// Each time with its value.
    pub points: Vec<(f64, f64)>,
}

/// How a case went.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Timeline {
    /// Each table's rate, since the time before.
    pub gbps: Vec<Series>,
    /// The bytes that waited at the few ports where most did.
    pub queues: Vec<Series>,
}

/// One case.
#[derive(Clone, Debug, Serialize)]
pub struct CaseResult {
    /// The case's name.
    pub name: String,
    /// The case's seed.
    pub seed: u64,
    /// How long the flows posted.
    pub duration: f64,
    /// When the steady state began.
    pub settle: f64,
    /// Whether every message that was posted had completed when the counters were read.
    pub drained: bool,
    /// In the simulator, the PFC deadlock that held at the end, or else the first that there was.
    pub deadlock: Option<Deadlock>,
    /// What the whole fabric counted.
    pub totals: Totals,
    /// The case's tables of flows.
    pub groups: Vec<GroupResult>,
    /// The case's flows.
    pub flows: Vec<FlowResult>,
    /// The case's collective, if it has one.
    pub collective: Option<CollectiveResult>,
    /// The case's search for a lossy link, if it has one.
    pub probing: Option<ProbingResult>,
    /// The case's rates and queues over time, if that was asked for.
    #[serde(skip)]
    pub timeline: Timeline,
    /// The switch ports that carried or counted anything.
    pub ports: Vec<PortResult>,
    /// The case's trace as CSV, if it was asked for.
    #[serde(skip)]
    pub trace: String,
}
