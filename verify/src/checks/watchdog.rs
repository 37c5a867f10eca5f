//! `pfc-watchdog`: a pause storm from the receiver.
//!
//! A burst fills the queue, so that the sender is paused too. It is released when the switch
//! detects the storm. Packets arrive again when the switch restores the queue.

use anyhow::Result;
use xroce_nic::Nanos;

use super::{Judgement, fail, pass, skip, unsure};
use crate::Plan;
use crate::report::Plot;
use crate::session::{Outcome, Session, show_time};
use crate::trial::{Hold, Sample, Stream, Time, Trial};

const TICK: Nanos = 2_000_000;
const LEAD: Nanos = 50_000_000;
/// What is assumed for a time that the plan does not give, which is above the usual defaults.
const UNPLANNED: Nanos = 700_000_000;

/// The latest that a timer may act: the switch polls, by default as often as the timer is long.
fn latest(plan: &Plan, timer: Option<Nanos>) -> Nanos {
    let timer = timer.unwrap_or(UNPLANNED);
    timer + plan.watchdog.poll.unwrap_or(timer) + LEAD
}

/// How long the storm lasts.
pub fn storm(plan: &Plan) -> Nanos {
    latest(plan, plan.watchdog.detection) + 2 * LEAD
}

fn plot(outcome: &Outcome) -> Plot {
    let mut plot = Plot::new("A trickle through the storm", "time, ms", "packets so far");
    for (name, tally) in [("sent", outcome.sent(0)), ("received", outcome.got(0))] {
        let counts = tally.samples.iter().enumerate();
        plot.add(
            name,
            counts.flat_map(|(nth, Sample(_, time, ..))| {
                [nth, nth + 1].map(|count| (*time as f64 / 1e6, count as f64))
            }),
        );
    }
    plot
}

pub fn check(session: &mut Session<'_>) -> Result<Judgement> {
    let (receiver, plan) = (session.receiver(), session.plan);
    if let Some(reason) = session.cannot_pause(receiver) {
        return skip(reason);
    }
    if session.honour()?.tight == 0 {
        if session.info(receiver).sends_pauses.is_none() {
            return skip(
                "it needs pause frames, and the receiver's NIC may drop those that software sends: see pfc-honoured",
            );
        }
        return unsure("pauses do not stop the queue, so there can be no storm: see pfc-honoured");
    }
    let (on, planned) = (storm(plan), &plan.watchdog);
    let length = 3 * LEAD + on + latest(plan, planned.restoration);
    let trickle = Stream { size: 64, gap: TICK, sampled: true, ..session.stream([0, receiver]) };
    let start = LEAD + session.margin();
    let burst = Stream {
        start,
        stop: start + session.longest_hold().min(session.span),
        ..session.stream([0, receiver])
    };
    let hold = Hold {
        host: receiver,
        priority: session.roce.priority,
        start: LEAD,
        on,
        period: length,
        rounds: 1,
    };
    let outcome =
        session.run(Trial { hold: Some(hold), ..Trial::new(length, [trickle, burst]) })?;
    session.evidence.plots.push(plot(&outcome));
    session.measure("storm_ms", on as f64 / 1e6);
    let Some(held) = outcome.readings[receiver].holds.first().filter(|held| held.unbroken) else {
        return unsure("the storm had a gap in our own pause frames");
    };

    let (journeys, lost) = (outcome.journeys(0), outcome.packets([0, 1]).uncounted());
    let during = || journeys.iter().filter(|(left, _)| *left > held.from + LEAD as Time / 2);
    let first_arrival = during().map(|(_, arrival)| arrival.1).min();
    let forwards = first_arrival.is_some_and(|time| time < held.until);
    let is_dropped = during().all(|(left, _)| *left > held.until - LEAD as Time) && lost > 0;
    if !forwards && !is_dropped {
        let summary =
            format!("the queue stayed paused through a storm of {}", show_time(on as f64));
        return fail(summary, ["the watchdog is off", "its detection time is longer than that"]);
    }
    let sends = outcome.sent(0).samples.windows(2).map(|pair| (pair[1].1 - pair[0].1, pair[1].1));
    let release = sends
        .filter(|(gap, end)| *gap > 10 * TICK as Time && *end < held.until)
        .max()
        .map(|(_, end)| end);
    let detection =
        if forwards { first_arrival } else { release.filter(|_| outcome.pauses().total() > 0) };
    let detection = detection.map(|time| time - held.from);
    let restoration = first_arrival.filter(|_| !forwards).map(|time| time - held.until);
    session.count("action", if forwards { "forward" } else { "drop" });
    let mut found = vec![if forwards {
        "it forwards in a storm".to_owned()
    } else {
        "it drops in a storm".into()
    }];
    let mut wrong = Vec::from_iter(
        planned
            .forward
            .filter(|planned| *planned != forwards)
            .map(|_| "the other action".to_owned()),
    );
    for (name, seen, timer) in [
        ("detection", detection, planned.detection),
        ("restoration", restoration, planned.restoration),
    ] {
        let Some(seen) = seen else { continue };
        session.measure(&format!("{name}_ms"), seen as f64 / 1e6);
        found.push(format!("{name} took {}", show_time(seen as f64)));
        let is_off = |timer: &Nanos| {
            !((timer * 3 / 4).saturating_sub(5 * TICK)..=latest(plan, Some(*timer)))
                .contains(&(seen as Nanos))
        };
        wrong.extend(
            timer.filter(is_off).map(|timer| format!("{name} {}", show_time(timer as f64))),
        );
    }
    match found.join(", ") {
        found if !wrong.is_empty() => fail(
            format!("{found}, where the plan has {}", wrong.join(" and ")),
            ["the watchdog has other settings than the plan"],
        ),
        found if first_arrival.is_none() => {
            let waited = show_time((length as Time - held.until) as f64);
            fail(
                format!("{found}, and the queue still dropped {waited} after it"),
                ["the restoration time is longer than that", "the queue is never restored"],
            )
        }
        found if detection.is_none() => unsure(format!(
            "{found}, but the sender was never paused, so the detection time does not show"
        )),
        found => pass(found),
    }
}
