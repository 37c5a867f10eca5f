//! Widens a window by what a long path holds.
//!
//! A fixed window is sent once in each round trip, so on a long path it sets the rate. One as large
//! as the link's rate calls for would pile up before any slower link on the way. So the window is
//! its usual size plus twice what the path has lately delivered in one round trip. The second half
//! keeps the path full while a host stalls, and otherwise waits in a queue. It is given up at the first
//! loss, and no more then waits in queues than on a short path.

use xroce_transport::{Counter, NEVER, Nanos, Qpn};

use super::verbs::NO_QP;
use super::{Engine, VerbsError};

/// The window goes by the best of this many round trips, so that a host's stall does not shrink it.
const ROUNDS: usize = 8;
/// Each of these makes an RC requester go back.
const SETBACKS: [Counter; 4] = [
    Counter::PacketSeqErr,
    Counter::ImpliedNakSeqErr,
    Counter::LocalAckTimeoutErr,
    Counter::RnrNakRetryErr,
];

/// A path's round trip, and the bounds of the window on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LongPath {
    /// The round trip without any queue. One that is too long puts more packets in queues.
    pub round_trip: Nanos,
    /// The window in packets that a short path would have.
    pub least: u32,
    /// The largest window.
    pub most: u32,
}

/// Running totals of the QPs that share a window.
#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    /// The packets that are no longer in flight.
    retired: u64,
    /// How often a requester has gone back, which retires packets that have not arrived.
    setbacks: u64,
    resent: u64,
}

#[derive(Debug)]
struct Followed {
    path: LongPath,
    qps: Vec<Qpn>,
    round_start: Nanos,
    at_round_start: Totals,
    /// The packets delivered in each of the latest round trips, the newest first.
    delivered: [u32; ROUNDS],
    has_lost: bool,
}

impl Followed {
    fn round_end(&self) -> Nanos {
        self.round_start.saturating_add(self.path.round_trip)
    }

    /// Ends a round, and returns the window for the next.
    fn end_round(&mut self, now: Nanos, totals: Totals) -> u32 {
        let before = std::mem::replace(&mut self.at_round_start, totals);
        let elapsed = now - std::mem::replace(&mut self.round_start, now);
        let packets = totals.retired.saturating_sub(before.retired);
        self.delivered.rotate_right(1);
        self.delivered[0] = (packets as f64 * self.path.round_trip as f64 / elapsed as f64) as u32;
        // A requester that goes back sends its whole window at once, which would overflow a queue again.
        if totals.setbacks != before.setbacks {
            self.delivered = [0; ROUNDS];
        }
        let on_the_path = self.delivered.into_iter().max().unwrap_or(0);
        self.has_lost |= totals.resent != before.resent;
        let more = on_the_path.saturating_mul(if self.has_lost { 1 } else { 2 });
        self.path.least.saturating_add(more).min(self.path.most).max(1)
    }
}

#[derive(Debug)]
pub(super) struct LongPaths {
    followed: Vec<Followed>,
    /// When the next round ends. The engine need not wake for it.
    pub due: Nanos,
}

impl Default for LongPaths {
    fn default() -> Self {
        Self { followed: Vec::new(), due: NEVER }
    }
}

impl Engine {
    /// Has the window of `qps` cover a path's round trip, for as long as the first of them exists.
    /// They are connected RC or MRC QPs to one peer, and of one class, so that they share a window.
    #[doc(hidden)]
    pub fn cover_round_trip(&mut self, qps: &[Qpn], path: LongPath) -> Result<(), VerbsError> {
        qps.iter().try_for_each(|qpn| self.qp(*qpn).map(drop))?;
        let Some(first) = qps.first() else { return Ok(()) };
        self.resize_window(*first, path.least.max(1));
        self.long_paths.followed.push(Followed {
            path: LongPath { round_trip: path.round_trip.max(1), ..path },
            qps: qps.to_vec(),
            round_start: 0,
            at_round_start: self.totals(qps).unwrap_or_default(),
            delivered: [0; ROUNDS],
            has_lost: false,
        });
        self.long_paths.due = 0;
        Ok(())
    }

    /// Ends the rounds that are due.
    #[cold]
    pub(super) fn follow_long_paths(&mut self, now: Nanos) {
        let mut all = std::mem::take(&mut self.long_paths.followed);
        all.retain_mut(|followed| {
            if followed.round_end() > now {
                return true;
            }
            let Some(totals) = self.totals(&followed.qps) else { return false };
            self.resize_window(followed.qps[0], followed.end_round(now, totals));
            true
        });
        self.long_paths.due = all.iter().map(Followed::round_end).min().unwrap_or(NEVER);
        self.long_paths.followed = all;
    }

    /// `None` if the first QP has no window any more.
    fn totals(&self, qps: &[Qpn]) -> Option<Totals> {
        let slot = self.slots[usize::from(self.index(qps[0])?)].as_ref()?;
        let sum = |names: &[Counter]| {
            let counters = qps.iter().flat_map(|qpn| self.qp_counters(*qpn));
            counters.flat_map(|counters| names.iter().map(|name| counters[*name])).sum()
        };
        let (retired, setbacks) = match slot.window {
            Some(window) => (self.resources.windows[window.0].retired(), 0),
            None => (self.scheduler.retired(&slot.ticket)?, sum(&SETBACKS)),
        };
        Some(Totals { retired, setbacks, resent: sum(&[Counter::TxRetransmitted]) })
    }

    /// Raises the exponent of a connected QP's ACK timeout, for a path that has grown longer.
    #[doc(hidden)]
    pub fn lengthen_timeout(&mut self, qpn: Qpn, exponent: u8) -> Result<(), VerbsError> {
        let index = self.index(qpn).ok_or(NO_QP)?;
        self.slots[usize::from(index)].as_mut().ok_or(NO_QP)?.qp.lengthen_timeout(exponent);
        Ok(())
    }

    /// Sets the window that a QP shares with the others to its peer, if it has one.
    #[doc(hidden)]
    pub fn resize_window(&mut self, qpn: Qpn, packets: u32) {
        let slot = self.index(qpn).and_then(|index| self.slots[usize::from(index)].as_ref());
        let Some(slot) = slot else { return };
        match slot.window {
            Some(window) => {
                self.resources.windows[window.0].resize(packets);
                self.give_turns(window);
            }
            None => self.scheduler.resize(&slot.ticket, packets),
        }
    }
}
