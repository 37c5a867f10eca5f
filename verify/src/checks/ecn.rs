//! `ecn-marking` and `ecn-before-pfc`.

use anyhow::Result;

use super::{Judgement, fail, loser, pass, unsure};
use crate::session::{Session, show_share, show_size};
use crate::trial::NOT_ECT;

const KMIN_ABOVE_XOFF: &str =
    "Kmin is above the sum of the senders' XOFF, so pauses keep the queue below it";
const NO_PROFILE: &str = "the queue has no ECN profile";

pub fn marking(session: &mut Session<'_>) -> Result<Judgement> {
    let (congestion, idle, senders) = (session.congestion()?, session.idle()?, session.senders());
    let outcome = &congestion.outcome;
    let (packets, marks, not_ect) = (
        outcome.packets(senders.clone()),
        outcome.marked(senders.clone()),
        outcome.got(senders.end),
    );
    for (name, count) in [
        ("idle_packets", idle.received),
        ("idle_marks", idle.marked),
        ("congested_packets", packets.received),
        ("congested_marks", marks),
        ("not_ect_packets", not_ect.packets),
        ("not_ect_marks", not_ect.marked),
        ("pauses", outcome.pauses().total()),
        ("lost_in_fabric", packets.lost_in_fabric),
    ] {
        session.count(name, count);
    }
    if not_ect.marked > 0 {
        let summary =
            format!("{} of {} Not-ECT packets arrived marked CE", not_ect.marked, not_ect.packets);
        return fail(
            summary,
            ["the switch marks without regard to ECT", "a policy sets the whole TOS byte"],
        );
    }
    if idle.marked > 0 {
        let summary = format!(
            "{} of {} packets were marked at a tenth of the port's rate",
            idle.marked, idle.received
        );
        return match 2 * idle.marked > idle.received && !outcome.readings[senders.end].is_starved()
        {
            true => fail(
                summary,
                [
                    "Kmax is no more than a packet",
                    "a policy or a policer sets CE",
                    "other traffic keeps the queue full",
                ],
            ),
            false => unsure(
                summary + ". Kmin may be only a few packets, or the port may have other traffic",
            ),
        };
    }
    if marks > 0 {
        let share = show_share(marks as f64, packets.received as f64);
        let rest = match not_ect.packets {
            0 => "Not-ECT packets dropped instead".into(),
            count => format!("none of {count} Not-ECT"),
        };
        return pass(format!(
            "{share} marked under congestion, none of {} when idle, {rest}",
            idle.received
        ));
    }
    if congestion.method.is_none() {
        return unsure(session.never_congested()?);
    }
    let is_cleared = senders
        .clone()
        .all(|stream| outcome.got(stream).classes.iter().all(|(class, _)| class & 3 == NOT_ECT));
    let (dscp, pauses) = (session.roce.dscp, outcome.pauses().total());
    let elsewhere = format!(
        "DSCP {dscp} lands in a queue without ECN: DSCP is not trusted, or is mapped elsewhere"
    );
    let (sign, causes) = match pauses {
        _ if is_cleared => {
            ("every packet arrived Not-ECT".into(), vec!["the ECN bits are cleared on the way"])
        }
        0 => (
            format!(
                "{} dropped {}",
                loser(&packets),
                show_share((packets.uncounted() + packets.trimmed) as f64, packets.sent as f64)
            ),
            vec![
                NO_PROFILE,
                "WRED drops instead of marking",
                "Kmin is above the depth at which the queue drops",
                &elsewhere,
            ],
        ),
        _ => (
            format!("the senders got {pauses} pauses"),
            vec![NO_PROFILE, KMIN_ABOVE_XOFF, &elsewhere],
        ),
    };
    let failure = fail(
        format!(
            "congested but unmarked: {sign}, and none of {} packets was marked",
            packets.received
        ),
        causes,
    )?;
    // Without pauses, only the loss shows that a queue was full.
    Ok(failure.unless(session, outcome.doubt(senders).filter(|_| pauses == 0 && !is_cleared)))
}

pub fn before_pfc(session: &mut Session<'_>) -> Result<Judgement> {
    let congestion = session.congestion()?;
    let (pauses, marks) =
        (congestion.outcome.pauses().total(), congestion.outcome.marked(session.senders()));
    session.count("overload_pauses", pauses);
    session.count("overload_marks", marks);
    if congestion.method.is_none() {
        return unsure(session.never_congested()?);
    }
    if pauses == 0 || session.blind_sender().is_some() {
        return unsure(
            "not every sender was seen to be paused, so it is not known where pauses begin: see pfc-lossless",
        );
    }
    let causes = [KMIN_ABOVE_XOFF, NO_PROFILE, "the marks are cleared on the way"];
    if marks == 0 {
        return fail(
            format!("the senders got {pauses} pauses before any packet was marked"),
            causes,
        );
    }
    let survey = session.survey()?;
    let ((packets, marks), deepest) = (survey.marks[1].totals(), survey.marks[1].deepest());
    session.count("unpaused_packets", packets);
    session.count("unpaused_marks", marks);
    session.measure("unpaused_depth_bytes", deepest);
    let depth = show_size(deepest);
    match marks {
        0 if survey.was_paused() && packets > 0 => fail(
            format!(
                "none of {packets} packets was marked in queues up to about {depth}, and a deeper one brings pauses"
            ),
            [KMIN_ABOVE_XOFF],
        ),
        0 => unsure(
            "these hosts could not fill the queue by degrees: add a sender, or use a slower port",
        ),
        _ => pass(format!("queues up to about {depth} brought {marks} marks and no pause")),
    }
}
