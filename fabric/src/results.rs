//! What came of a case, in the simulator or in the lab. Times are in seconds, and rates are payload.

use serde::Serialize;
use xroce_nic::stat::{Part, PathReport, Snapshot};
use xroce_nic::trace::fairness;
use xroce_nic::{Counter, CounterKind, Counters, Nanos, QpType, Rate};

use crate::Case;
use crate::switch::Count;
use crate::traffic::Tally;

/// One flow.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FlowResult {
    /// The name of its table.
    pub name: String,
    /// The host that the data comes from.
    pub from: String,
    /// The host that it goes to.
    pub to: String,
    /// The bytes that arrived, to its last message.
    pub bytes: u64,
    /// Its rate from its start to its stop, or to its last message if it has a count of them.
    pub gbps: f64,
    /// Its rate in the steady state, if it runs all through that.
    pub steady_gbps: Option<f64>,
    /// How long its count of messages took, if they all completed.
    pub completion_time: Option<f64>,
    /// Its packets that arrived marked.
    pub marks: u64,
    /// The CNPs sent for them.
    pub cnps_sent: u64,
    /// The CNPs that it acted on.
    pub cnps_handled: u64,
    /// Its request packets that were sent again.
    pub retransmitted: u64,
    /// Those of them that had arrived already.
    pub spurious: u64,
    /// Its packets that arrived trimmed.
    pub trimmed: u64,
    /// On MRC, the most packets by which one was overtaken.
    pub reorder_depth: Option<u64>,
    /// On MRC, the paths of its first QP.
    pub paths: Vec<PathReport>,
    /// Its ACK timeouts.
    pub timeouts: u64,
    /// Why a QP of it failed, if one did.
    pub error: Option<String>,
}

/// The flows of one table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupResult {
    /// Its name.
    pub name: String,
    /// Their rates added up: the steady ones, where they have them. If all have a count of messages
    /// and completed it, their bytes over the time of the slowest.
    pub gbps: f64,
    /// That time.
    pub completion_time: Option<f64>,
    /// Jain's index over those, if there are several.
    pub fairness: Option<f64>,
}

/// One switch port.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PortResult {
    /// Its switch.
    pub switch: String,
    /// What it leads to.
    pub port: String,
    /// The share of the steady state in which it was sending.
    pub utilisation: f64,
    /// The most bytes that one of its queues held.
    pub peak_queue: u64,
    /// The packets that it marked.
    pub marked: u64,
    /// The packets that it trimmed.
    pub trimmed: u64,
    /// The frames that it dropped.
    pub dropped: u64,
    /// The PFC frames with which it stopped its neighbour.
    pub pauses_sent: u64,
    /// Those with which it was stopped.
    pub pauses_received: u64,
}

/// The whole fabric, to its last message.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// Frames that switches dropped.
    pub dropped: u64,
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
    /// Those of them in the steady state.
    pub steady_pauses: u64,
    /// Pause frames from hosts.
    pub host_pauses: u64,
    /// Storms that watchdogs found.
    pub storms: u64,
    /// When a switch first marked.
    pub first_mark: Option<f64>,
    /// When one first paused.
    pub first_pause: Option<f64>,
}

/// One case.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// Its name.
    pub name: String,
    /// Its seed.
    pub seed: u64,
    /// How long its flows posted.
    pub duration: f64,
    /// When its steady state began.
    pub settle: f64,
    /// Whether every message that was posted had completed when the counters were read.
    pub drained: bool,
    /// Its totals.
    pub totals: Totals,
    /// Its tables of flows.
    pub groups: Vec<GroupResult>,
    /// Its flows.
    pub flows: Vec<FlowResult>,
    /// The switch ports that carried or counted anything.
    pub ports: Vec<PortResult>,
    /// Its trace as CSV, if it was asked for.
    #[serde(skip)]
    pub trace: String,
}

/// What a run has gathered.
#[derive(Debug, Default)]
pub(crate) struct Readings {
    pub tallies: Vec<Tally>,
    pub traces: Vec<Vec<u8>>,
    /// All hosts' counters, added up.
    pub hosts: Counters,
    /// Every switch when the steady state began, when the duration was over, and at the end.
    pub switches: [Vec<Snapshot>; 3],
    pub drained: bool,
}

fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

fn dropped(part: &Part) -> u64 {
    Count::ALL
        .iter()
        .map(|count| count.name())
        .filter(|name| name.starts_with("drop_"))
        .map(|name| part.count(name))
        .sum()
}

impl Readings {
    pub fn into_result(mut self, case: &Case) -> CaseResult {
        self.tallies.sort_by_key(|tally| (tally.flow, tally.receives));
        let flows: Vec<_> = self
            .tallies
            .chunks_exact(2)
            .map(|ends| flow_result(case, &ends[0], &ends[1]))
            .collect();
        let group = |flows: &[FlowResult]| {
            let rates: Vec<_> =
                flows.iter().map(|flow| flow.steady_gbps.unwrap_or(flow.gbps)).collect();
            let slowest =
                flows.iter().try_fold(0f64, |most, flow| Some(most.max(flow.completion_time?)));
            let bits = flows.iter().map(|flow| 8.0 * flow.bytes as f64).sum::<f64>();
            GroupResult {
                name: flows[0].name.clone(),
                gbps: slowest.map_or(rates.iter().sum(), |time| bits / time / 1e9),
                completion_time: slowest,
                fairness: fairness(&rates).filter(|_| rates.len() > 1),
            }
        };
        CaseResult {
            name: case.name.clone(),
            seed: case.seed,
            duration: seconds(case.duration),
            settle: seconds(case.settle),
            drained: self.drained,
            totals: self.totals(),
            groups: flows.chunk_by(|one, other| one.name == other.name).map(group).collect(),
            flows,
            ports: self.ports(),
            trace: self.trace(),
        }
    }

    fn totals(&self) -> Totals {
        let sum = |moment: usize, count: Count| {
            self.switches[moment]
                .iter()
                .map(|switch| switch.device.count(count.name()))
                .sum::<u64>()
        };
        let first = |name: &str| {
            self.switches[2]
                .iter()
                .filter_map(|switch| switch.device.gauges.get(name).copied())
                .reduce(f64::min)
        };
        let hosts = &self.hosts;
        Totals {
            dropped: self.switches[2].iter().map(|switch| dropped(&switch.device)).sum(),
            lost_to_faults: sum(2, Count::FaultLost),
            bad_icrc: hosts[Counter::RxIcrcEncapsulated],
            lost_in_hosts: hosts.total(CounterKind::HostDrop) + sum(2, Count::HostDropped),
            retransmitted: hosts[Counter::TxRetransmitted],
            trimmed: sum(2, Count::Trimmed),
            marked: sum(2, Count::Marked),
            marks_received: hosts[Counter::NpEcnMarkedRocePackets],
            cnps_sent: hosts[Counter::NpCnpSent],
            fast_cnps_sent: sum(2, Count::FastCnps),
            cnps_handled: hosts[Counter::RpCnpHandled],
            cnps_ignored: hosts[Counter::RpCnpIgnored],
            pauses: sum(2, Count::TxPause),
            steady_pauses: sum(1, Count::TxPause) - sum(0, Count::TxPause),
            host_pauses: hosts[Counter::TxPauseFrames],
            storms: sum(2, Count::Storms),
            first_mark: first("first_mark_seconds"),
            first_pause: first("first_pause_seconds"),
        }
    }

    fn ports(&self) -> Vec<PortResult> {
        let [before, after, last] = &self.switches;
        let bits = |port: &Part| {
            8 * (port.count(Count::TxBytes.name())
                + Rate::FRAME_OVERHEAD as u64 * port.count(Count::TxPackets.name()))
        };
        let mut results = Vec::new();
        for ((before, after), last) in before.iter().zip(after).zip(last) {
            for (index, port) in last.ports.iter().enumerate() {
                let gauge = |name: &str| port.gauges.get(name).copied().unwrap_or(0.0);
                let sent = (bits(&after.ports[index]) - bits(&before.ports[index])) as f64;
                let result = PortResult {
                    switch: last.name.clone(),
                    port: port.labels.get("port").cloned().unwrap_or_default(),
                    utilisation: sent
                        / gauge("rate_bps")
                        / (after.uptime - before.uptime).max(1e-9),
                    peak_queue: gauge("peak_queue_bytes") as u64,
                    marked: port.count(Count::Marked.name()),
                    trimmed: port.count(Count::Trimmed.name()),
                    dropped: dropped(port),
                    pauses_sent: port.count(Count::TxPause.name()),
                    pauses_received: port.count(Count::RxPause.name()),
                };
                let used =
                    bits(port) + result.dropped + result.pauses_sent + result.pauses_received > 0;
                results.extend(used.then_some(result));
            }
        }
        results
    }

    /// All hosts' rows under one header, in order of time.
    fn trace(&self) -> String {
        let texts: Vec<_> =
            self.traces.iter().map(|bytes| String::from_utf8_lossy(bytes)).collect();
        let mut rows: Vec<_> = texts.iter().flat_map(|text| text.lines().skip(1)).collect();
        // Times have equally many decimals, so a longer one is later.
        rows.sort_by_key(|row| row.split_once(',').map(|(time, _)| (time.len(), time)));
        texts
            .iter()
            .find_map(|text| text.lines().next())
            .into_iter()
            .chain(rows)
            .map(|line| format!("{line}\n"))
            .collect()
    }
}

fn flow_result(case: &Case, sender: &Tally, receiver: &Tally) -> FlowResult {
    let flow = &case.flows[sender.flow];
    let [at_settle, at_duration, bytes] =
        receiver.counters.each_ref().map(|counters| counters[Counter::RxDataBytes]);
    let both = |counter| sender.counters[2][counter] + receiver.counters[2][counter];
    let gbps = |bytes: u64, time: Nanos| bytes as f64 * 8.0 / time.max(1) as f64;
    let finished = sender.finished.or(receiver.finished);
    let throughout = flow.start <= case.settle
        && flow.stop == case.duration
        && finished.is_none_or(|time| time >= case.duration);
    FlowResult {
        name: flow.group.clone(),
        from: case.topology.hosts[flow.from].name.clone(),
        to: case.topology.hosts[flow.to].name.clone(),
        bytes,
        gbps: finished.map_or(gbps(at_duration, flow.stop - flow.start), |time| {
            gbps(bytes, time - flow.start)
        }),
        steady_gbps: throughout.then(|| gbps(at_duration - at_settle, case.duration - case.settle)),
        completion_time: finished.map(|time| seconds(time - flow.start)),
        marks: both(Counter::NpEcnMarkedRocePackets),
        cnps_sent: both(Counter::NpCnpSent),
        cnps_handled: both(Counter::RpCnpHandled),
        retransmitted: both(Counter::TxRetransmitted),
        spurious: both(Counter::DuplicateRequest),
        trimmed: both(Counter::RxTrimmed),
        reorder_depth: (flow.qp_type == QpType::Mrc).then_some(receiver.reorder_depth),
        paths: sender
            .evs
            .iter()
            .enumerate()
            .map(|(index, ev)| PathReport::new(index, ev))
            .collect(),
        timeouts: both(Counter::LocalAckTimeoutErr),
        error: sender.error.or(receiver.error).map(|status| status.to_string()),
    }
}
