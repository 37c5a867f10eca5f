//! Says in sentences what a run's figures do not show by themselves: a deadlock, QPs that failed,
//! and reasons why a rate is not the fabric's.

use xroce_fabric::results::{CaseResult, Deadlock, FlowResult, Limit, LimitKind, Remark};

use super::units::{gbps, time};

fn describe_deadlock(deadlock: &Deadlock) -> String {
    let mut ports = Vec::new();
    let mut priorities = Vec::new();
    for queue in &deadlock.cycle {
        ports.push(format!("{} to {}", queue.switch, queue.port));
        priorities.push(queue.priority.to_string());
    }
    priorities.sort();
    priorities.dedup();
    let outcome = match deadlock.ended {
        Some(ended) => format!("It had been broken by {}", time(ended)),
        None => "It never ended. Keep paths from turning back up, or set switch.watchdog".into(),
    };
    format!(
        "PFC deadlock at {} on priority {}, in a cycle of {} ports that each wait for the next: \
         {}. {outcome}",
        time(deadlock.time),
        priorities.join(" and "),
        ports.len(),
        ports.join(", ")
    )
}

fn describe_limit(limit: &Limit) -> String {
    let needed = limit.needed;
    let cause = match limit.kind {
        LimitKind::Window => "nic.window",
        LimitKind::Mpr => "nic.mrc.mpr",
        LimitKind::PsnRange => "MRC's PSN window",
        LimitKind::Messages => "a QP's most outstanding messages",
    };
    let fix = match limit.kind {
        LimitKind::Window => format!("Leave it out, or raise it to {needed}"),
        LimitKind::Mpr => format!("Raise it to {needed}"),
        LimitKind::PsnRange => format!("Set qps = {needed}"),
        LimitKind::Messages => format!("Set qps = {needed}, or a larger size"),
    };
    format!(
        "{cause} is the limit, not the fabric: {} packets in each round trip of {} are {} Gb/s. \
         {fix}",
        limit.packets,
        time(limit.round_trip),
        gbps(limit.gbps)
    )
}

fn describe_remark(remark: &Remark) -> String {
    match *remark {
        Remark::Backlog { limit_gbps } => format!(
            "it posted no more than its rate of {} Gb/s. Its steady rate is higher since messages \
             that were held up before the steady state arrived in it. Set a later settle",
            gbps(limit_gbps)
        ),
        Remark::ShortRun { first_arrival } => format!(
            "the run is too short for its path: no data can arrive before {}, and that wait \
             counts in its rate. Set a later duration, settle or stop",
            time(first_arrival)
        ),
        Remark::DelayAsQueue { added_delay, round_trip } => format!(
            "its congestion control keeps to the least round trip, of {}, and takes the {} that a \
             fault adds for a queue. For a long path, give the fault no start or stop, and put it on \
             every way",
            time(round_trip),
            time(added_delay)
        ),
    }
}

/// Names the first flow for which `describe` has a sentence, counts the others for which it has
/// one, and gives that first sentence.
fn about_flows(
    flows: &[FlowResult],
    describe: impl Fn(&FlowResult) -> Option<String>,
) -> Option<String> {
    let mut described = flows.iter().filter_map(|flow| Some((flow, describe(flow)?)));
    let (FlowResult { name, from, to, .. }, sentence) = described.next()?;
    let others = match described.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!("{name} from {from} to {to}{others}: {sentence}"))
}

/// One sentence each for a deadlock, failed QPs, a window that is too small, and each kind of
/// remark, as far as the run had them.
pub fn findings(result: &CaseResult) -> Vec<String> {
    let flows = &result.flows;
    let about_remarks = |is_of_kind: fn(&&Remark) -> bool| {
        about_flows(flows, |flow| flow.remarks.iter().find(is_of_kind).map(describe_remark))
    };
    let findings = [
        result.deadlock.as_ref().map(describe_deadlock),
        about_flows(flows, |flow| Some(format!("a QP failed: {}", flow.error.as_ref()?))),
        about_flows(flows, |flow| flow.limit.as_ref().map(describe_limit)),
        about_remarks(|remark| matches!(remark, Remark::Backlog { .. })),
        about_remarks(|remark| matches!(remark, Remark::ShortRun { .. })),
        about_remarks(|remark| matches!(remark, Remark::DelayAsQueue { .. })),
    ];
    findings.into_iter().flatten().collect()
}
