//! `pfc-lossless`, `pfc-honoured` and `pfc-isolation`.

use anyhow::Result;

use super::{Judgement, fail, loser, pass, skip, unsure};
use crate::session::{
    Honour, Method, Outcome, Session, percentile, show_rate, show_share, show_time,
};
use crate::trial::{Stream, Time};

const GLOBAL_PAUSE: [&str; 2] = [
    "the port uses global pause (802.3x) instead of PFC",
    "it pauses a priority that this NIC does not count apart",
];

fn named_senders(session: &Session<'_>) -> Vec<(usize, String)> {
    session.senders().map(|sender| (sender, session.name(sender))).collect()
}

/// A sender that was paused, and was not shown to stop for it.
fn unproven_sender(session: &mut Session<'_>, outcome: &Outcome) -> Result<Option<usize>> {
    let mut unproven = session.deaf_sender();
    for sender in session.senders().filter(|sender| outcome.readings[*sender].pauses.total() > 0) {
        let (rate, pauses) =
            (outcome.steady(outcome.sent(sender)), outcome.readings[sender].pauses.total());
        // xroce knows that it stops. Hardware shows it only by sending less than it can.
        if session.info(sender).hardware_pausing && rate > 0.85 * session.proven_speed(sender)? {
            let rate = show_rate(rate);
            session.find(sender, format!("it sent {rate} through {pauses} pauses, and was not seen to slow: its NIC may ignore them. See `dcb pfc show dev IF`"));
            unproven.get_or_insert(sender);
        }
    }
    Ok(unproven)
}

/// Judges loss that came in spite of pauses on the right priority.
fn loss_despite_pauses(
    session: &mut Session<'_>,
    outcome: &Outcome,
    summary: String,
) -> Result<Judgement> {
    if let Some(sender) = unproven_sender(session, outcome)?.or(session.blind_sender()) {
        return unsure(format!(
            "{summary}, but {} was not shown to stop when paused",
            session.name(sender)
        ));
    }
    let lost = outcome.packets(session.senders()).uncounted() * outcome.sent(0).frame_bytes();
    let overrun = |sender: usize| {
        outcome.readings[sender].pauses.total() * session.info(sender).overrun_bytes
    };
    let is_paused = |sender: usize| outcome.readings[sender].pauses.total() > 0;
    if lost <= session.senders().map(overrun).sum() && session.senders().all(is_paused) {
        return unsure(
            summary
                + ". Either the headroom is too small, or these senders stop too late for it: they pause in software, more slowly than a NIC",
        );
    }
    let failure = fail(
        summary,
        [
            "too little headroom for the cable's length and the MTU",
            "WRED drops in the lossless queue",
            "PFC is off on one port or link of the way",
            "a link damages frames",
        ],
    )?;
    // Its NIC may have paused without counting it. Counted pauses put every check in doubt.
    if outcome.readings[session.receiver()].is_starved() && session.storming.is_none() {
        return Ok(failure.or_host(
            "the receiver's NIC dropped more than it counted, or its pauses tripped the switch's PFC watchdog",
            "But the receiver did not keep up: give it an idle core, or use a slower port",
        ));
    }
    Ok(failure.unless(session, outcome.doubt(session.senders())))
}

/// Judges loss that came without any pause.
fn loss_without_pauses(
    session: &mut Session<'_>,
    outcome: &Outcome,
    loss: &str,
    misplaced: &str,
) -> Result<Judgement> {
    if let Some(sender) = session.blind_sender().or(session.deaf_sender()) {
        return unsure(format!(
            "{loss}, but {} could have been paused without showing it",
            session.name(sender)
        ));
    }
    let mut causes = vec![
        "PFC is off",
        "PFC is on the wrong priority",
        misplaced,
        "WRED drops in the lossless queue before XOFF is reached",
    ];
    causes.extend(session.unseen_global_pause());
    let failure = fail(format!("{loss}, and sent no pause"), causes)?;
    Ok(failure.unless(session, outcome.doubt(session.senders())))
}

pub fn lossless(session: &mut Session<'_>) -> Result<Judgement> {
    let (congestion, priority, dscp) =
        (session.congestion()?, session.roce.priority, session.roce.dscp);
    let outcome = &congestion.outcome;
    let (packets, pauses) = (outcome.packets(session.senders()), outcome.pauses());
    let in_hosts = packets.lost_at_sender + packets.lost_at_receiver;
    session.count("sent", packets.sent);
    session.count("lost_in_fabric", packets.lost_in_fabric);
    session.count("lost_in_hosts", in_hosts);
    if packets.lost_unplaced > 0 {
        session.count("lost_unplaced", packets.lost_unplaced);
    }
    if session.senders().any(|sender| session.info(sender).counts_pauses != Some(false)) {
        session.count("pauses", pauses.pfc[priority]);
        session.count(
            "pauses_on_other_priorities",
            pauses.pfc.iter().sum::<u64>() - pauses.pfc[priority],
        );
        session.count("link_pauses", pauses.link_wide);
    }
    let plots = [
        outcome.rates_plot("Rates without congestion control", named_senders(session)),
        outcome.pauses_plot("Pauses without congestion control", named_senders(session)),
    ];
    session.evidence.plots.extend(plots);
    if !session.is_pressed(outcome, session.senders()) {
        return unsure(session.never_congested()?);
    }
    if pauses.is_global() {
        return match session.deaf_sender() {
            Some(sender) => unsure(format!(
                "pauses came, but {} is not set to count them by priority",
                session.name(sender)
            )),
            None => fail(
                format!(
                    "the senders got {} pauses for the whole link, and none for priority {priority}",
                    pauses.link_wide
                ),
                GLOBAL_PAUSE,
            ),
        };
    }
    let dropped = packets.uncounted() + packets.trimmed;
    let loss = format!(
        "{} lost {dropped} of {} packets ({})",
        loser(&packets),
        packets.sent,
        show_share(dropped as f64, packets.sent as f64)
    );
    let misplaced = format!(
        "DSCP {dscp} lands in another priority: DSCP is not trusted, or is mapped elsewhere"
    );
    match pauses.priorities() {
        paused if paused.is_empty() => loss_without_pauses(session, outcome, &loss, &misplaced),
        paused if !paused.has(priority) => fail(
            format!("the senders were paused on priority {paused}, not {priority}"),
            ["PFC is on the wrong priority", &misplaced],
        ),
        _ if dropped > 0 => loss_despite_pauses(
            session,
            outcome,
            format!("{loss} in spite of {} pauses", pauses.pfc[priority]),
        ),
        _ if in_hosts > 0 => unsure(format!(
            "the senders were paused, but the hosts dropped {in_hosts} packets themselves, which could hide loss in the fabric"
        )),
        _ => pass(format!(
            "{} pauses on priority {priority}, and all {} packets arrived",
            pauses.pfc[priority], packets.sent
        )),
    }
}

pub fn honoured(session: &mut Session<'_>) -> Result<Judgement> {
    let (receiver, priority) = (session.receiver(), session.roce.priority);
    if let Some(reason) = session.cannot_pause(receiver) {
        return skip(reason);
    }
    let Honour { unbroken, tight, ignored, held, leaked, lost, resumed } = session.honour()?;
    for (name, count) in [
        ("unbroken_holds", unbroken),
        ("held_packets", held),
        ("leaked_packets", leaked),
        ("lost_in_fabric", lost),
    ] {
        session.count(name, count);
    }
    resumed.into_iter().for_each(|time| session.measure("resume_us", time as f64 / 1e3));
    if unbroken == 0 {
        session.find(receiver, "it cannot send pause frames steadily enough to keep a queue shut. Give it an idle core, or use a slower port");
        return unsure(
            "every hold had a gap in our own pause frames, or was too short for the hosts' clocks",
        );
    }
    if ignored == unbroken && unbroken > 1 {
        let summary =
            format!("{leaked} of {held} packets came through while priority {priority} was paused");
        return match session.info(receiver).sends_pauses {
            None => skip(
                summary
                    + ", but this NIC may drop the pause frames that software sends. The switch's PFC counters tell",
            ),
            _ => fail(
                summary,
                [
                    "received pauses are ignored",
                    "PFC is off, or on the wrong priority",
                    "the port obeys only global pause",
                    "the DSCP lands in another priority: DSCP is not trusted, or is mapped elsewhere",
                ],
            ),
        };
    }
    match resumed {
        _ if tight > 0 && 4 * lost > held => fail(
            format!("{lost} packets were dropped rather than held, or never resumed"),
            [
                "the watchdog's detection time is shorter than the hold",
                "the queue has no buffer",
                "the queue stays paused",
            ],
        ),
        Some(time) if 2 * tight >= unbroken => pass(format!(
            "priority {priority} stopped in {tight} of {unbroken} holds, and resumed within {}",
            show_time(time as f64)
        )),
        _ => unsure(format!(
            "{leaked} of {held} packets came through, and only {tight} of {unbroken} holds were tight: the hosts' timing may be too unsteady"
        )),
    }
}

/// The share of a bystander's packets that were sent in the second half of a hold, and came only
/// after it. `None` without such packets.
fn share_held(outcome: &Outcome, bystander: usize, receiver: usize) -> Option<f64> {
    let holds = outcome.readings[receiver].holds.iter().filter(|held| held.unbroken);
    let journeys = outcome.journeys(bystander);
    let waits = holds.flat_map(|held| {
        let quarter: Time = (held.until - held.from) / 4;
        let during = journeys
            .iter()
            .filter(move |(left, _)| (held.from + quarter..held.until - quarter).contains(left));
        during.map(|(_, arrival)| arrival.1 >= held.until)
    });
    let (count, waited) =
        waits.fold((0, 0), |(count, sum), waited| (count + 1, sum + u32::from(waited)));
    (count >= 8).then(|| f64::from(waited) / f64::from(count))
}

/// Without a hold, only marks and delay show whether a bystander is in the congested queue.
fn beside_the_queue(
    session: &mut Session<'_>,
    outcome: &Outcome,
    same_queue: String,
    flowed: String,
) -> Result<Judgement> {
    let (bystander, capacity) = (session.senders().end, session.congestion()?.capacity);
    // Its first packets met an empty queue.
    let least = outcome.delays(bystander, 0.0..1.0).into_iter().min();
    let Some((loaded, least)) = percentile(outcome.delays(bystander, 0.5..1.0), 0.5).zip(least)
    else {
        return unsure("the other priority's packets did not arrive");
    };
    let (added, got) = (loaded - least, outcome.got(bystander));
    session.measure("bystander_added_delay_us", added as f64 / 1e3);
    session.count("bystander_marks", got.marked);
    // A queue of its own still waits its turn, and the hosts' clocks jitter and drift.
    let turn = 8 * session.stream([0, 0]).at(capacity).gap;
    let waits = added > (turn + 25_000 + outcome.trial.length / 5000) as Time;
    // The marks that it would have got in RoCE's queue.
    let due = got.packets * outcome.marked(session.senders())
        / outcome.packets(session.senders()).received.max(1);
    let seen = format!(
        "the other priority waited {}, and {} of its {} packets were marked",
        show_time(added as f64),
        got.marked,
        got.packets
    );
    match waits {
        true if due >= 20 && 2 * got.marked > due => {
            fail(format!("{seen}, as in the congested queue"), [same_queue])
        }
        false if due >= 20 && got.marked == 0 => pass(flowed),
        _ => unsure(format!(
            "{seen}, which does not tell whether it has a queue of its own. That takes marks on RoCE's (see ecn-marking) and steady timing, or a receiver that can send pause frames"
        )),
    }
}

pub fn isolation(session: &mut Session<'_>) -> Result<Judgement> {
    let (congestion, receiver, roce) =
        (session.congestion()?, session.receiver(), session.roce.clone());
    let method = if session.honour()?.tight > 0 { Some(Method::Pause) } else { congestion.method };
    let Some(method) = method else { return unsure(session.never_congested()?) };
    let lossless = session.plan.pfc.unwrap_or_default();
    let mut others = (0..64).filter(|dscp| roce.priority_of(*dscp) != roce.priority);
    let Some(dscp) =
        others.clone().find(|dscp| !lossless.has(roce.priority_of(*dscp))).or(others.next())
    else {
        return skip("the priority map has no other priority");
    };
    let (mut trial, bystander) =
        (session.overload(roce.dscp, session.span, method), session.senders().end);
    let stream = Stream {
        size: 256,
        gap: session.span / 400,
        sampled: true,
        ..session.stream_in(dscp, [0, receiver])
    };
    trial.streams.push(stream);
    let outcome = session.run(trial)?;
    let (pauses, packets, other) =
        (outcome.pauses(), outcome.packets([bystander]), roce.priority_of(dscp));
    let held = share_held(&outcome, bystander, receiver);
    session.count("bystander_dscp", dscp);
    session.count("bystander_sent", packets.sent);
    session.count("bystander_received", packets.received);
    session.count("pauses", pauses.pfc[roce.priority]);
    session.count("link_pauses", pauses.link_wide);
    held.into_iter().for_each(|share| session.measure("bystander_held", share));

    let is_sound = session.deaf_sender().is_none();
    if pauses.is_global() && is_sound {
        return fail(
            format!(
                "congestion on priority {} brought {} pauses that stop every priority",
                roce.priority, pauses.link_wide
            ),
            GLOBAL_PAUSE,
        );
    }
    let same_queue =
        format!("DSCP {dscp} and DSCP {} share a queue or a priority group", roce.dscp);
    if pauses.pfc[roce.priority] == 0 || !is_sound {
        session.blind_sender();
        return unsure(format!(
            "the senders were not seen to stop on priority {}, so there was nothing to isolate: see pfc-lossless",
            roce.priority
        ));
    }
    if pauses.pfc[other] > 0 {
        return fail(
            format!(
                "a trickle on priority {other} was paused {} times, along with priority {}",
                pauses.pfc[other], roce.priority
            ),
            [same_queue],
        );
    }
    let (info, is_starved) = (session.info(0), outcome.readings[receiver].is_starved());
    if info.queues[other] == info.queues[roce.priority] || packets.sent < 300 {
        let advice = match info.hardware_pausing {
            true => format!("Each needs a transmit queue of its own. {}", session.doctor(0)),
            false => "Give it an idle core".into(),
        };
        session.find(
            0,
            format!(
                "priority {other} waits while {} is paused, or the host stalls. {advice}",
                roce.priority
            ),
        );
        return unsure("the sender itself held the other priority back");
    }
    let flowed = format!(
        "{} of {} packets on priority {other} flowed through {} pauses on {}",
        packets.received, packets.sent, pauses.pfc[roce.priority], roce.priority
    );
    match held {
        _ if is_starved => unsure("the receiver did not keep up, which delays every priority"),
        Some(share) if share > 0.9 => fail(
            format!("pausing priority {} also stopped priority {other}", roce.priority),
            [same_queue],
        ),
        _ if 10 * packets.uncounted() > packets.sent => Ok(fail(
            format!(
                "priority {other} lost {} of {} packets while {} was congested",
                packets.uncounted(),
                packets.sent,
                roce.priority
            ),
            [
                "the lossless class takes the whole shared buffer",
                "it is served with strict priority",
            ],
        )?
        .unless(session, outcome.doubt([bystander]))),
        Some(share) if share > 0.3 => unsure(format!(
            "{} of the other priority's packets were late: the hosts' timing may be too unsteady",
            show_share(share, 1.0)
        )),
        Some(_) => pass(flowed),
        None => beside_the_queue(session, &outcome, same_queue, flowed),
    }
}
