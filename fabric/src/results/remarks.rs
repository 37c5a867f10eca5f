//! Finds the flows whose rates would mislead without a word on their cause.

use xroce_transport::{Congestion, Nanos};

use super::{FlowResult, Remark, seconds};
use crate::Case;
use crate::scenario::{Flow, Verb};
use crate::traffic::{FlowPath, RunContext};

/// A steady rate is above its flow's limit from this share of it on.
const ABOVE: f64 = 1.001;
/// A flow that has this share of what it could have needs no excuse.
const FULL: f64 = 0.9;

fn backlog(flow: &Flow, result: &FlowResult) -> Option<Remark> {
    let limit_gbps = flow.rate?.bps() / 1e9;
    (result.steady_gbps? > ABOVE * limit_gbps).then_some(Remark::Backlog { limit_gbps })
}

fn short_run(case: &Case, flow: &Flow, path: &FlowPath, result: &FlowResult) -> Option<Remark> {
    if flow.verb == Verb::Collective || result.completion_time.is_some() {
        return None;
    }
    // A READ's data leaves only when its request has crossed.
    let wait = if flow.verb == Verb::Read {
        path.shortest_round_trip
    } else {
        path.shortest_round_trip / 2
    };
    let first = flow.start + wait;
    let end = flow.stop.min(case.duration);
    let from = if result.steady_gbps.is_some() {
        case.settle
    } else {
        flow.start
    };
    let is_much =
        first.saturating_sub(from) as f64 > (1.0 - FULL) * end.saturating_sub(from) as f64;
    is_much.then(|| Remark::ShortRun { first_arrival: seconds(first) })
}

/// The most delay that faults add while a flow posts, beyond that which its hosts know of.
fn unknown_delay(context: &RunContext<'_>, index: usize) -> Nanos {
    let flow = &context.case.flows[index];
    let first = context.periods.partition_point(|period| period.from <= flow.start) - 1;
    let periods = context.periods[first..]
        .iter()
        .take_while(|period| period.from < flow.stop);
    let paths = periods.map(|period| &period.paths[index]);
    paths
        .map(|path| path.longest_round_trip.saturating_sub(path.shortest_round_trip))
        .max()
        .unwrap_or(0)
}

fn delay_as_queue(context: &RunContext<'_>, index: usize, result: &FlowResult) -> Option<Remark> {
    let case = context.case;
    let path = &context.paths[index];
    let flow = &case.flows[index];
    let keeps_to_least_round_trip = match case.nic.congestion.unwrap_or(flow.qp_type.congestion()) {
        Congestion::Nscc => !context.is_software(flow.from),
        Congestion::Swift(_) => true,
        Congestion::Dcqcn | Congestion::None => false,
    };
    let possible = path
        .payload_gbps()
        .min(flow.rate.map_or(f64::MAX, |rate| rate.bps() / 1e9));
    let is_slow = result.steady_gbps.unwrap_or(result.gbps) < FULL * possible;
    // NSCC's largest window is for one and a half round trips.
    let added = unknown_delay(context, index);
    (keeps_to_least_round_trip && is_slow && added > path.shortest_round_trip / 2).then(|| {
        Remark::DelayAsQueue {
            added_delay: seconds(added),
            round_trip: seconds(path.shortest_round_trip),
        }
    })
}

/// Sets each flow's [`remarks`](FlowResult::remarks).
pub fn find(context: &RunContext<'_>, results: &mut [FlowResult]) {
    for (index, (flow, result)) in context.case.flows.iter().zip(results).enumerate() {
        let remarks = [
            backlog(flow, result),
            short_run(context.case, flow, &context.paths[index], result),
            delay_as_queue(context, index, result),
        ];
        result.remarks = remarks.into_iter().flatten().collect();
    }
}
