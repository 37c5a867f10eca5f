//! `ecn-curve`: are Kmin, Kmax and Pmax of the receiver's port those of the plan?
//!
//! **Trials.** The session's marking survey. A WRED curve is fitted to it twice, for marking on
//! enqueue and on dequeue, and the likelier one counts.
//!
//! **Expectation.** The curve of sonic-mgmt, docs/testplan/ECN_test.md, which `wred` models.
//!
//! **Verdict.** FAIL if a planned value lies outside its measured interval by more than
//! [`TOLERANCE`]. PASS needs intervals that are narrow enough to have shown a wrong value. Whatever
//! the plan leaves out is only measured.

use anyhow::Result;

use super::judgement::{Judgement, fail, inconclusive, pass};
use super::marking_queue;
use super::obstacles::{cannot_tell_which_queue, never_congested};
use crate::plan::Plan;
use crate::report::Plot;
use crate::session::{Congestion, Session, Survey};
use crate::words::{show_percent, show_rate, show_size};
use crate::wred::{Curve, Interval, MarksByDepth};

/// The factor by which a planned value may lie outside its interval. A switch counts a queue in
/// cells, not bytes, and rounds its settings.
const TOLERANCE: f64 = 1.3;
/// A PASS rules out a Kmax or a Pmax that is off by this factor.
const SENSITIVITY: f64 = 2.0;
/// A PASS rules out a Kmin that is off by this share of Kmax. Few packets near Kmin are marked, so
/// it cannot be known to a share of itself.
const KMIN_SENSITIVITY: f64 = 0.2;
/// The hosts' timing may blur a depth by one part in this many of Kmax.
const MOST_BLUR_PARTS: f64 = 16.0;
/// Marks whose shares lie further than this from the best curve, on average, do not follow WRED.
const MOST_MISFIT: f64 = 0.03;
/// The plot pools the depths into this many dots.
const PLOTTED_BINS: usize = 64;

/// The curve that fits a survey best.
struct Fit<'a> {
    /// When the switch seems to mark: `enqueue` or `dequeue`.
    marks_on: &'static str,
    /// The survey's marks, by the depth at that moment.
    marks: &'a MarksByDepth,
    /// `None` if nothing was marked.
    curve: Option<Curve>,
}

impl<'a> Fit<'a> {
    fn of(survey: &'a Survey) -> Self {
        let depths = &survey.depths;
        let fit = |marks_on, marks: &'a MarksByDepth| Self {
            marks_on,
            marks,
            curve: marks.fit(depths.error()),
        };
        let enqueue = fit("enqueue", &depths.on_enqueue);
        let dequeue = fit("dequeue", &depths.on_dequeue);
        match (enqueue.curve, dequeue.curve) {
            (Some(on_enqueue), Some(on_dequeue))
                if on_enqueue.likelihood > on_dequeue.likelihood =>
            {
                enqueue
            }
            _ => dequeue,
        }
    }
}

pub fn check(session: &mut Session<'_>) -> Result<Judgement> {
    let congestion = session.congestion()?;
    if congestion.method.is_some() {
        if congestion.outcome.marked(session.nearest_senders()?) == 0 {
            return Ok(inconclusive(
                "nothing is marked at any depth, so there is no curve: see ecn-marking",
            ));
        }
        if marking_queue::objection(session)?.is_some() {
            return Ok(inconclusive(
                "the marks may be those of several queues, so they give no curve: see ecn-marking",
            ));
        }
    }
    let survey = session.survey()?;
    let fit = Fit::of(&survey);
    record(session, &survey, &fit);

    let Some(curve) = fit.curve else {
        return judge_without_marks(session, &congestion, &survey);
    };
    if let Some(why) = why_unreliable(session, &congestion, &survey, &curve) {
        return Ok(inconclusive(why));
    }
    judge_against_plan(session, &survey, &curve)
}

/// Says why a survey has no mark at all.
fn judge_without_marks(
    session: &mut Session<'_>,
    congestion: &Congestion,
    survey: &Survey,
) -> Result<Judgement> {
    if congestion.method.is_none() {
        return never_congested(session);
    }
    let deepest = survey.depths.on_dequeue.deepest();
    if deepest == 0.0 {
        return Ok(inconclusive(
            "these hosts could not fill the queue by degrees without a pause or a loss: add a \
             sender, or use a slower port",
        ));
    }
    Ok(inconclusive(format!(
        "nothing was marked up to {}, and a deeper queue cannot be measured: add a sender",
        show_size(deepest)
    )))
}

/// Why a curve may not be the port's, if it may not.
fn why_unreliable(
    session: &mut Session<'_>,
    congestion: &Congestion,
    survey: &Survey,
    curve: &Curve,
) -> Option<String> {
    if MOST_BLUR_PARTS * survey.depths.timing_error > curve.kmax.best {
        return Some(format!(
            "too coarse: at {} these hosts can tell the depth only to {}, and Kmax is near {}. \
             Use a slower port for the receiver, or a NIC there with hardware timestamps",
            show_rate(congestion.capacity),
            show_size(survey.depths.resolution()),
            show_size(curve.kmax.best),
        ));
    }
    // A pause that goes unseen would pass for a deep queue.
    if !survey.is_saturated() && session.find_sender_without_pause_counters().is_some() {
        return Some("Kmax was not reached, and a sender cannot show whether it was paused".into());
    }
    if curve.misfit > MOST_MISFIT {
        return Some(
            "the marks do not follow the queue's depth as WRED's do: the switch may average the \
             depth or use another scheme, or the hosts' timing is too unsteady"
                .into(),
        );
    }
    None
}

fn judge_against_plan(
    session: &mut Session<'_>,
    survey: &Survey,
    curve: &Curve,
) -> Result<Judgement> {
    let plan = session.plan;
    let found = show_curve(curve);
    if !curve.has_ramp() {
        session.leave_unjudged("ecn.pmax");
    }
    // From another switch, a queue that is deeper than the port's XOFF is partly that switch's.
    let is_kmax_as_shallow_as_planned = curve.kmax.is_bounded()
        && plan
            .ecn
            .kmax
            .is_some_and(|planned| curve.kmax.low <= TOLERANCE * planned as f64);
    let is_surely_one_queue = session.has_near_sender()? || is_kmax_as_shallow_as_planned;

    let contradicted = contradicted_values(plan, curve);
    if !contradicted.is_empty() {
        let summary = format!("{found}, where the plan has {}", contradicted.join(" and "));
        if !is_surely_one_queue {
            let why = cannot_tell_which_queue(session, "marked at that depth");
            return Ok(inconclusive(summary).doubted(&why));
        }
        let causes = [
            "the queue's WRED profile has other values than the plan",
            "the thresholds were given in another unit, such as cells or packets",
        ];
        return Ok(fail(summary, causes));
    }
    if !curve.kmax.is_bounded() {
        return Ok(inconclusive(format!(
            "{found}. A deeper queue brings pauses or loss, or is beyond these hosts: add a sender"
        )));
    }
    if !is_narrow_enough(plan, curve) {
        let or_slower = if survey.used_holds() {
            ""
        } else {
            ", or slow the receiver's port"
        };
        return Ok(inconclusive(format!(
            "{found}. That is too wide to vouch for the plan's values: give a longer --trial{or_slower}"
        )));
    }
    Ok(pass(found))
}

/// The plan's values that lie outside what was measured, each with its name.
fn contradicted_values(plan: &Plan, curve: &Curve) -> Vec<String> {
    let is_outside = |measured: Interval, planned: f64| {
        !(measured.low / TOLERANCE..=measured.high * TOLERANCE).contains(&planned)
    };
    let mut contradicted = Vec::new();
    if let Some(kmin) = plan.ecn.kmin
        && is_outside(curve.kmin, kmin as f64)
    {
        contradicted.push(format!("Kmin {}", show_size(kmin as f64)));
    }
    if let Some(kmax) = plan.ecn.kmax
        && is_outside(curve.kmax, kmax as f64)
    {
        contradicted.push(format!("Kmax {}", show_size(kmax as f64)));
    }
    if let Some(pmax) = plan.ecn.pmax
        && curve.has_ramp()
        && is_outside(curve.pmax, pmax)
    {
        contradicted.push(format!("Pmax {}", show_percent(pmax)));
    }
    contradicted
}

/// Whether the intervals are narrow enough to vouch for the plan's values.
fn is_narrow_enough(plan: &Plan, curve: &Curve) -> bool {
    let is_near = |measured: Interval, planned: f64| {
        measured.low > planned / SENSITIVITY && measured.high < planned * SENSITIVITY
    };
    let kmin_slack = KMIN_SENSITIVITY * plan.ecn.kmax.map_or(curve.kmax.best, |kmax| kmax as f64);
    let is_kmin_near =
        |kmin: f64| curve.kmin.low >= kmin - kmin_slack && curve.kmin.high <= kmin + kmin_slack;
    plan.ecn.kmin.is_none_or(|kmin| is_kmin_near(kmin as f64))
        && plan.ecn.kmax.is_none_or(|kmax| is_near(curve.kmax, kmax as f64))
        && plan
            .ecn
            .pmax
            .is_none_or(|pmax| !curve.has_ramp() || is_near(curve.pmax, pmax))
}

/// Writes a curve's values with their intervals. Pmax means nothing unless Kmax was reached.
fn show_curve(curve: &Curve) -> String {
    let kmin = show_interval(curve.kmin, show_size);
    let kmax = show_interval(curve.kmax, show_size);
    let mut text = format!("Kmin {kmin}, Kmax {kmax}");
    if curve.kmax.is_bounded() {
        text += &format!(", Pmax {}", show_interval(curve.pmax, show_percent));
    }
    text
}

fn show_interval(interval: Interval, show: fn(f64) -> String) -> String {
    if !interval.is_bounded() {
        return format!("above {}", show(interval.low));
    }
    format!("{} ({} to {})", show(interval.best), show(interval.low), show(interval.high))
}

fn record(session: &mut Session<'_>, survey: &Survey, fit: &Fit<'_>) {
    let depth_from = if survey.used_holds() {
        "a burst held by a pause"
    } else if survey.depths.has_hardware_stamps {
        "delay, with hardware timestamps"
    } else {
        "delay"
    };
    session.record("depth_from", depth_from);
    session.record("packets", fit.marks.total().packets);
    session.record("marks", fit.marks.total().marks);
    session.record_rounded("deepest_bytes", fit.marks.deepest());
    session.record_rounded("resolution_bytes", survey.depths.resolution());
    if let Some(curve) = fit.curve {
        record_interval(session, "kmin", "_bytes", curve.kmin);
        record_interval(session, "kmax", "_bytes", curve.kmax);
        record_interval(session, "pmax", "", curve.pmax);
        session.record("marks_on", fit.marks_on);
    }
    session.record_plot(plot(session.plan, fit));
}

/// Records an estimate and its limits. Of one without an upper limit, only the lower means anything.
fn record_interval(session: &mut Session<'_>, name: &str, unit: &str, interval: Interval) {
    if interval.is_bounded() {
        session.record_rounded(&format!("{name}{unit}"), interval.best);
    }
    session.record_rounded(&format!("{name}_low{unit}"), interval.low);
    if interval.is_bounded() {
        session.record_rounded(&format!("{name}_high{unit}"), interval.high);
    }
}

/// Plots the measured shares, with the fitted and the planned curve.
fn plot(plan: &Plan, fit: &Fit<'_>) -> Plot {
    let mut plot = Plot::new("The marking curve", "queue depth, KB", "marked, %");
    let bins = fit.marks.bins(PLOTTED_BINS);
    plot.add_dots(
        "measured",
        bins.iter()
            .map(|bin| (bin.depth / 1e3, 100.0 * bin.marks / bin.packets)),
    );

    let deepest = fit.marks.deepest();
    let mut add_curve = |name: &str, kmin: f64, kmax: f64, pmax: f64| {
        let mut corners = vec![(0.0, 0.0), (kmin / 1e3, 0.0), (kmax / 1e3, 100.0 * pmax)];
        if kmax < deepest {
            corners.extend([(kmax / 1e3, 100.0), (deepest / 1e3, 100.0)]);
        }
        plot.add_line(name, corners);
    };
    if let Some(curve) = fit.curve {
        add_curve("fitted", curve.kmin.best, curve.kmax.best, curve.pmax.best);
    }
    if let (Some(kmin), Some(kmax), Some(pmax)) = (plan.ecn.kmin, plan.ecn.kmax, plan.ecn.pmax) {
        add_curve("planned", kmin as f64, kmax as f64, pmax);
    }
    plot
}
