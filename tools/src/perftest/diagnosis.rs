//! Ends a test: trades counters with the peer, and turns what went wrong into its cause.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use xroce_nic::{Counter, CounterKind, Counters, Status};

use super::driver::Driver;
use super::peer::{Farewell, Trouble};
use super::report::Report;
use super::settings::{SECOND, Settings};
use super::workload::Failed;

/// Why a test stopped before its end, as far as one end can see.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Stop {
    #[error("interrupted")]
    Interrupted,
    #[error(
        "the peer has gone: its TCP connection ended before the test did. See its output for the cause"
    )]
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

pub fn conclude(
    driver: &mut Driver,
    outcome: Result<()>,
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    // A NAK that explains everything may be waiting to leave.
    driver.device.progress();
    let outcome = outcome.map_err(|error| driver.device.check().err().map_or(error, Into::into));
    let counters = driver.device.counters();
    let ours = Farewell {
        trouble: outcome.as_ref().err().map(trouble),
        counters: by_name(&counters),
        roce_conflict: driver.device.roce_conflict(),
    };
    if driver.channel.is_xroce() {
        driver.channel.send_farewell(&ours);
    }
    if driver.channel.is_xroce() || outcome.is_ok() {
        driver.linger(2 * SECOND);
    }
    driver.channel.poll();
    let theirs = driver.channel.farewell.take();
    let capture = driver.device.set_capture(None).map(|capture| capture.finish());
    report.end(counters, theirs.as_ref().map(|theirs| theirs.counters.clone()), capture);

    let Err(error) = outcome else { return Ok(()) };
    let gone = driver.channel.closed.is_some() && theirs.is_none();
    let their_trouble = theirs.as_ref().and_then(|theirs| theirs.trouble.clone());
    let second_hand = error.is::<Failed>()
        || matches!(error.downcast_ref(), Some(Stop::PeerStopped(_) | Stop::Silence));
    let hung_up = matches!(error.downcast_ref(), Some(Stop::PeerClosed));
    match (ours.trouble.clone(), their_trouble) {
        // Ctrl-C is how an endless run is meant to end, and perftest then just hangs up.
        (Some(Trouble::Interrupted), _) if settings.flags.infinite => Ok(()),
        _ if hung_up && settings.flags.infinite && !driver.channel.is_xroce() => Ok(()),
        (Some(Trouble::Interrupted), _) if second_hand => Err(anyhow!("the peer was interrupted")),
        (_, Some(Trouble::Error(cause))) if second_hand && !is_first_hand(&error, &cause) => {
            Err(anyhow!("the peer failed: {}", cause.replace(char::is_control, " ")))
        }
        (Some(Trouble::Silence), _) if gone => Err(Stop::PeerClosed.into()),
        (Some(Trouble::Silence), _) => Err(anyhow!(silence(&ours, theirs.as_ref(), settings))),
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
    let count =
        |end: &Farewell, counter: Counter| end.counters.get(counter.name()).copied().unwrap_or(0);
    let (sent, seen) = (count(ours, Counter::TxPackets), count(ours, Counter::RxPackets));
    let peer =
        theirs.map(|theirs| (count(theirs, Counter::TxPackets), count(theirs, Counter::RxPackets)));
    let mut message = String::from("RoCE packets do not get through, though TCP does: ");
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
        if let Some(conflict) = &end.roce_conflict {
            message += &format!(
                " At {}, {}.",
                name.to_lowercase(),
                conflict.replace(char::is_control, " ")
            );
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
