//! Ends a test: trades counters with the peer, and turns what went wrong into its cause.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use xroce_nic::{Audit, Counter, CounterKind, Counters, Nanos, Status};

use super::driver::Driver;
use super::peer::{Channel, Farewell, Trouble};
use super::report::{Ending, Flow, Report, Spraying};
use super::session::Party;
use super::settings::Settings;
use super::workload::Failed;
use crate::html::plain;

const PATIENCE: Duration = Duration::from_secs(2);
/// A frame that has not come this long after its sender has stopped is lost.
const LANDING: Duration = Duration::from_millis(200);

/// Why a test stopped before its end, as far as one end can see.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Stop {
    #[error("interrupted")]
    Interrupted,
    #[error("the peer has gone: it hung up before the test ended. See its output for the cause")]
    PeerClosed,
    #[error("the peer stopped")]
    PeerStopped(Trouble),
    #[error("RoCE packets do not get through")]
    Silence,
}

/// What to tell the peer of an error.
fn trouble(error: &anyhow::Error) -> Trouble {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Stop::Interrupted), _) => Trouble::Interrupted,
        (Some(Stop::Silence), _) | (_, Some(Failed { status: Status::RetryExceeded, .. })) => {
            Trouble::Silence
        }
        (Some(Stop::PeerStopped(trouble)), _) => trouble.clone(),
        _ => Trouble::Error(format!("{error:#}").chars().take(2000).collect()),
    }
}

fn by_name(counters: &Counters) -> BTreeMap<String, u64> {
    counters.iter().map(|(counter, value)| (counter.name().into(), value)).collect()
}

/// The peer that has gone or has complained, which is the one to ask.
fn culprit(channels: &[Channel]) -> Option<usize> {
    let gone = |channel: &Channel| channel.closed.is_some() && channel.farewell.is_none();
    let complained = |channel: &Channel| {
        channel.farewell.as_ref().is_some_and(|farewell| farewell.trouble.is_some())
    };
    channels.iter().position(gone).or_else(|| channels.iter().position(complained))
}

/// Our farewell to each peer. If one client has ended the test, the others learn which.
fn farewells(channels: &[Channel], parties: &[Party], ours: &Farewell) -> Vec<Farewell> {
    let mut all = vec![ours.clone(); channels.len()];
    let Some(index) = culprit(channels).filter(|_| ours.trouble.is_some()) else { return all };
    let name = parties.get(index).map_or((index + 1).to_string(), |party| party.name.clone());
    let what = match channels[index].farewell.as_ref().map(|farewell| &farewell.trouble) {
        None => "has gone",
        Some(Some(Trouble::Interrupted)) => "was interrupted",
        Some(_) => "has failed",
    };
    for (_, farewell) in all.iter_mut().enumerate().filter(|(other, _)| *other != index) {
        farewell.trouble = Some(Trouble::Error(format!("its other client, {name}, {what}")));
    }
    all
}

/// The frames that this end has sent to a peer.
fn sent_to(driver: &mut Driver, party: Option<&Party>) -> u64 {
    party.map_or(0, |party| party.qps.counters(driver)[Counter::TxPackets])
}

/// Trades farewells with the xroce peers, and returns our counters with their audit.
fn take_leave(
    driver: &mut Driver,
    (channels, parties): (&mut [Channel], &[Party]),
    ours: &Farewell,
) -> (Counters, Audit) {
    if ours.trouble.is_none() {
        // perftest may still need an ACK.
        driver.linger(channels, (PATIENCE, true), Channel::is_xroce);
    }
    // What does not leave now is counted as unsent.
    let _ = driver.flush();
    let mut farewells = farewells(channels, parties, ours);
    for (index, (channel, farewell)) in channels.iter_mut().zip(&mut farewells).enumerate() {
        if channel.is_xroce() {
            farewell.sent = sent_to(driver, parties.get(index));
            channel.send_farewell(farewell);
        }
    }
    driver.linger(channels, (PATIENCE, false), |channel| {
        !channel.is_xroce() || channel.farewell.is_some()
    });
    // A frame that is still on its way, or that a slow counter does not show yet, would count as lost
    // on the wire.
    let announced = channels.iter().filter_map(|channel| Some(channel.farewell.as_ref()?.sent));
    let patience = LANDING + Duration::from_nanos(driver.device.counter_lag());
    driver.await_frames(announced.fold(0, u64::saturating_add), patience);
    let (mut counters, audit) = (driver.counters(), driver.audit());
    counters.add(Counter::HostTxUnsent, audit.unsent);
    let several = channels.len() > 1;
    for (index, channel) in
        channels.iter_mut().enumerate().filter(|(_, channel)| channel.is_xroce())
    {
        let mut named = by_name(
            &parties
                .get(index)
                .filter(|_| several)
                .map_or(counters.clone(), |party| party.qps.counters(driver)),
        );
        // A ring does not say whose frames it dropped.
        for (counter, _) in counters.iter().filter(|(counter, value)| {
            several && *value > 0 && counter.kind() == CounterKind::HostDrop
        }) {
            named.remove(counter.name());
        }
        let spraying = parties.get(index).and_then(|party| Spraying::of(party, driver));
        let verified = parties.get(index).map_or(0, |party| party.verified);
        let reorder_depth = spraying.map(|spraying| spraying.reorder_depth);
        channel.send_farewell(&Farewell {
            counters: Some(named),
            audit: Some(audit.clone()),
            reorder_depth,
            verified,
            ..farewells[index].clone()
        });
    }
    let counted = |farewell: &Farewell| farewell.counters.is_some();
    driver.linger(channels, (PATIENCE, false), |channel| {
        channel.farewell.as_ref().is_none_or(counted)
    });
    (counters, audit)
}

/// What the peers' counters do not show, if all of them say.
fn their_audit(channels: &[Channel]) -> Option<Audit> {
    let mut all = channels.iter().map(|channel| channel.farewell.as_ref()?.audit.clone());
    all.try_fold(Audit::default(), |sum, more| Some(sum.and(more?)))
}

/// What the peers have counted, if all of them say.
fn sum(channels: &[Channel]) -> Option<BTreeMap<String, u64>> {
    let mut all = channels.iter().map(|channel| channel.farewell.as_ref()?.counters.clone());
    let first = all.next()??;
    all.try_fold(first, |sum, more| {
        let more = more?;
        Some(
            sum.into_iter()
                .filter_map(|(name, value)| {
                    more.get(&name).map(|more| (name, value.saturating_add(*more)))
                })
                .collect(),
        )
    })
}

pub fn conclude(
    driver: &mut Driver,
    (channels, parties): (&mut [Channel], &[Party]),
    outcome: Result<()>,
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    // A NAK that explains everything may be waiting to leave.
    driver.devices().for_each(|device| _ = device.progress());
    let series = driver.recorder.take().map(|recorder| recorder.finish(driver)).transpose();
    let outcome = outcome.map_err(|error| own_fault(&error, driver).unwrap_or(error));
    let mut ours = Farewell {
        trouble: outcome.as_ref().err().map(trouble),
        roce_conflict: driver.device.roce_conflict(),
        arp_conflict: driver.device.arp_conflict(),
        ..Farewell::default()
    };
    let first_culprit = culprit(channels);
    let (counters, audit) = take_leave(driver, (channels, parties), &ours);
    ours.counters = Some(by_name(&counters));
    let flow = |(channel, party): (&Channel, &Party)| Flow {
        name: party.name.clone(),
        ours: party.qps.counters(driver),
        theirs: sum(std::slice::from_ref(channel)),
        they_send: if party.settings.fetches() {
            party.settings.sends()
        } else {
            party.settings.is_target()
        },
        they_receive: if party.settings.fetches() {
            party.settings.is_target()
        } else {
            party.settings.sends()
        },
        they_request: party.settings.is_target(),
    };
    let flows = series
        .as_ref()
        .ok()
        .cloned()
        .flatten()
        .filter(|_| parties.len() > 1)
        .map(|series| (channels.iter().zip(parties).map(flow).collect(), series));
    let (priorities, capture) =
        (driver.priorities(), driver.device.set_capture(None).map(|capture| capture.finish()));
    let spraying = |(channel, party): (&Channel, &Party)| {
        let mut spraying = Spraying::of(party, driver)?;
        channel.farewell.iter().for_each(|farewell| spraying.hear(farewell));
        Some(spraying)
    };
    let spraying = channels.iter().zip(parties).filter_map(spraying).collect();
    let theirs = channels.iter().filter_map(|channel| Some(channel.farewell.as_ref()?.verified));
    let verified =
        parties.iter().map(|party| party.verified).chain(theirs).fold(0, u64::saturating_add);
    report.end(Ending {
        verified,
        ours: counters,
        theirs: sum(channels),
        our_audit: audit,
        their_audit: their_audit(channels),
        priorities,
        flows,
        spraying,
        capture,
    });

    let Err(error) = outcome else { return series.map(drop) };
    let index = first_culprit.or_else(|| culprit(channels));
    let verdict = explain(error, (&ours, &channels[index.unwrap_or(0)]), settings);
    match index
        .and_then(|index| parties.get(index))
        .filter(|_| channels.len() > 1 && !crate::console::interrupted())
    {
        Some(party) => verdict.map_err(|error| error.context(format!("client {}", party.name))),
        None => verdict,
    }
}

/// What on this host is behind an error, if anything is.
fn own_fault(error: &anyhow::Error, driver: &mut Driver) -> Option<anyhow::Error> {
    // That is its own cause. The change behind it may have reset the link as well.
    if matches!(error.downcast_ref(), Some(xroce_nic::Error::MtuLowered { .. })) {
        return None;
    }
    let is_silence = trouble(error) == Trouble::Silence;
    let cause = match is_silence || matches!(error.downcast_ref(), Some(Stop::PeerClosed)) {
        true => driver.device.diagnose().or_else(|| driver.flush().err()),
        false => driver.device.check().err(),
    };
    let stalled = |time: Nanos| {
        let seconds = time as f64 / 1e9;
        anyhow!(
            "this end was stopped, or had no CPU, for {seconds:.1} s, and the peer gave up: a larger -u there makes it wait longer"
        )
    };
    let has_given_up = matches!(error.downcast_ref(), Some(Stop::PeerStopped(Trouble::Silence)));
    cause.map(Into::into).or_else(|| driver.recent_stall().filter(|_| has_given_up).map(stalled))
}

/// Turns an error into its cause, with what the peer has said.
fn explain(
    error: anyhow::Error,
    (ours, channel): (&Farewell, &Channel),
    settings: &Settings,
) -> Result<()> {
    let theirs = channel.farewell.as_ref();
    let gone = channel.closed.is_some() && theirs.is_none();
    let their_trouble = theirs.and_then(|theirs| theirs.trouble.clone());
    let second_hand = error.is::<Failed>()
        || matches!(error.downcast_ref(), Some(Stop::PeerStopped(_) | Stop::Silence));
    let hung_up = matches!(error.downcast_ref(), Some(Stop::PeerClosed));
    match (ours.trouble.clone(), their_trouble) {
        // Ctrl-C is how an endless run is meant to end, and perftest then just hangs up.
        (Some(Trouble::Interrupted), _) if settings.flags.infinite => Ok(()),
        _ if hung_up && settings.flags.infinite && !channel.is_xroce() => Ok(()),
        (Some(Trouble::Interrupted), _) if second_hand => Err(anyhow!("the peer was interrupted")),
        (_, Some(Trouble::Error(cause))) if second_hand && !is_first_hand(&error, &cause) => {
            Err(anyhow!("the peer failed: {}", plain(&cause)))
        }
        (Some(Trouble::Silence), _) if gone => Err(Stop::PeerClosed.into()),
        (Some(Trouble::Silence), _) if channel.is_xroce() && theirs.is_none() => Err(anyhow!(
            "the peer has stopped answering{}: look for a link that went down, or a peer that was stopped",
            if settings.uses_cm() { "" } else { ", over TCP too" }
        )),
        (Some(Trouble::Silence), _) => Err(anyhow!(silence(ours, theirs, settings))),
        _ => Err(advise(error)),
    }
}

/// Whether the peer's `cause` is only the echo of our own error.
fn is_first_hand(error: &anyhow::Error, cause: &str) -> bool {
    format!("{error:#}") == cause
}

/// Adds the likely fix to a failed work request.
fn advise(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Failed {
            status: Status::RemoteAccess | Status::RemoteInvalidRequest | Status::LocalLength,
            ..
        }) => {
            anyhow!("{error}. Run the same tool at both ends, with the same -s, -a and -m")
        }
        _ => error,
    }
}

/// Says how far packets got, and where to look.
fn silence(ours: &Farewell, theirs: Option<&Farewell>, settings: &Settings) -> String {
    let count = |end: &Farewell, counter: Counter| {
        end.counters
            .as_ref()
            .and_then(|counters| counters.get(counter.name()).copied())
            .unwrap_or(0)
    };
    let (sent, seen) = (count(ours, Counter::TxPackets), count(ours, Counter::RxPackets));
    let counted = theirs.filter(|theirs| theirs.counters.is_some());
    let peer = counted
        .map(|theirs| (count(theirs, Counter::TxPackets), count(theirs, Counter::RxPackets)));
    let mut message = String::from(if theirs.is_some() && !settings.uses_cm() {
        "RoCE packets do not get through, though TCP does: "
    } else {
        "RoCE packets do not get through, though the handshake did: "
    });
    message += &match peer {
        Some((their_sent, their_seen)) => format!(
            "this end sent {sent} packets and the peer saw {their_seen}; the peer sent {their_sent} and this end saw {seen}."
        ),
        None => format!(
            "this end sent {sent} packets and saw {seen}; the peer does not say how many it saw."
        ),
    };
    let ends = [("This end", Some(ours)), ("The peer", theirs)];
    for (name, end) in ends.into_iter().filter_map(|(name, end)| Some((name, end?))) {
        let refused = Counter::ALL
            .iter()
            .filter(|counter| matches!(counter.kind(), CounterKind::Drop | CounterKind::HostDrop));
        let refused = refused.filter(|counter| {
            !matches!(counter, Counter::DropAfterGap | Counter::DropStaleResponse)
        });
        if let Some(worst) = refused
            .max_by_key(|counter| count(end, **counter))
            .filter(|worst| count(end, **worst) > 0)
        {
            message +=
                &format!(" {name} dropped {} itself ({}).", count(end, *worst), worst.name());
        }
        if let pauses @ 1.. = count(end, Counter::RxPauseFrames) {
            message += &format!(
                " {name} got {pauses} pause frames: if they do not stop, that is a pause storm."
            );
        }
        let arp_conflict =
            end.arp_conflict.as_ref().filter(|_| count(end, Counter::RxPackets) == 0);
        for conflict in end.roce_conflict.iter().chain(arp_conflict) {
            message += &format!(" At {}, {}.", name.to_lowercase(), plain(conflict));
        }
    }
    let blocked = peer.map_or(seen == 0, |(their_sent, their_seen)| {
        (sent > 0 && their_seen == 0) || (their_sent > 0 && seen == 0)
    });
    message += match (blocked, settings.is_reliable()) {
        (true, _) => {
            " Look for a firewall or an ACL that drops UDP port 4791, and for a link with a smaller MTU (try -m 1024)."
        }
        (false, true) => {
            " Look for a link that went down or has a smaller MTU (try -m 1024), or give a slow peer more time with -u."
        }
        (false, false) => {
            " UC and UD do not send again, so one lost packet ends a latency test: use -c RC."
        }
    };
    message
}
