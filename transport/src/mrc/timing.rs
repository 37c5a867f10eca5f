//! A requester's sense of time: its round trip, how far packets overtake each other, and when
//! silence calls for a probe or a retry.
//!
//! A packet is lost once another has arrived that was sent more than the reordering window after it.
//! That compares two times of sending, so a host that stalls sees no loss in it.

use crate::{MrcConfig, Nanos, SendParams};

/// The longest timeout is 1.024 µs × 2 to this power.
pub(crate) const MAX_TIMEOUT: u8 = 24;
/// The count of exponential retries that never runs out.
const FOR_EVER: u8 = 25;
/// The reordering that has been seen is halved after this many round trips.
const MEMORY: Nanos = 256;

#[derive(Debug)]
pub(super) struct Timing {
    timeout: Nanos,
    linear: u8,
    limit: Option<u8>,
    jitter: Nanos,
    /// The least and the smoothed round trip, or what is configured until there is a sample.
    least: Nanos,
    smoothed: Nanos,
    has_sample: bool,
    /// When the latest packet that is known to have arrived was sent.
    delivered: Nanos,
    /// By how much a packet has been overtaken lately, and when that last changed.
    overtaken: (Nanos, Nanos),
    /// The last progress or retry, and the retries since the last progress.
    retried: (Nanos, u8),
    /// The last sign of life from either end, and the probes since the last progress.
    probed: (Nanos, u8),
}

impl Timing {
    pub fn new(params: &SendParams, config: &MrcConfig, jitter: Nanos) -> Self {
        let (rtt, exponential) = (config.base_rtt.unwrap_or(0), config.exponential_retries);
        Self {
            timeout: 1024 << params.timeout,
            linear: params.retry_count,
            limit: (exponential < FOR_EVER).then(|| params.retry_count + exponential),
            jitter,
            least: rtt,
            smoothed: rtt,
            has_sample: false,
            delivered: 0,
            overtaken: (0, 0),
            retried: (0, 0),
            probed: (0, 0),
        }
    }

    pub fn lengthen_timeout(&mut self, exponent: u8) {
        self.timeout = self.timeout.max(1024 << exponent.min(MAX_TIMEOUT));
    }

    #[inline]
    pub fn has_sample(&self) -> bool {
        self.has_sample
    }

    #[inline]
    pub fn measure(&mut self, now: Nanos, rtt: Nanos) {
        if !std::mem::replace(&mut self.has_sample, true) {
            (self.least, self.smoothed) = (rtt, rtt);
        }
        (self.least, self.smoothed) = (self.least.min(rtt), (7 * self.smoothed + rtt) / 8);
        if now > self.overtaken.1 + MEMORY * self.rtt() {
            self.overtaken = (self.overtaken.0 / 2, now);
        }
    }

    /// The round trip without load. With the jitter added, no path would seem slow beside it.
    #[inline]
    pub fn least(&self) -> Nanos {
        self.least
    }

    /// The time in which an answer is to be expected.
    #[inline]
    pub fn rtt(&self) -> Nanos {
        (self.smoothed + self.jitter).max(1000)
    }

    #[inline]
    fn reordering_window(&self) -> Nanos {
        self.rtt().max(2 * self.overtaken.0)
    }

    #[inline]
    pub fn delivered(&self) -> Nanos {
        self.delivered
    }

    /// Notes the arrival of what was `sent` then, when something from `latest` was there before it.
    #[inline]
    pub fn arrived(&mut self, now: Nanos, sent: Nanos, latest: Nanos) {
        self.delivered = self.delivered.max(sent);
        if latest > sent + self.overtaken.0 {
            self.overtaken = ((latest - sent).min(self.timeout), now);
        }
    }

    /// Doubles the reordering window after a needless retransmission, once in each such window.
    pub fn was_too_hasty(&mut self, now: Nanos) {
        let window = self.reordering_window();
        if now > self.overtaken.1 + window {
            self.overtaken = (window.min(self.timeout), now);
        }
    }

    /// Whether a packet that was sent then should have arrived by what has arrived since.
    #[inline]
    pub fn is_overdue(&self, sent: Nanos) -> bool {
        sent + self.reordering_window() < self.delivered
    }

    /// Notes that something new has been acknowledged, or that there was nothing to wait for.
    #[inline]
    pub fn restart(&mut self, now: Nanos) {
        (self.retried, self.probed) = ((now, 0), (now, 0));
    }

    /// Notes a packet sent, which may bring the answer that a probe would.
    #[inline]
    pub fn sent(&mut self, now: Nanos) {
        self.probed.0 = now;
    }

    /// When silence calls for a probe. The first few come soon, since each may take a dead path.
    #[inline]
    pub fn probe_due(&self) -> Nanos {
        let wait = self.rtt() + self.reordering_window();
        self.probed.0 + (wait << self.probed.1.saturating_sub(3).min(20))
    }

    pub fn probed(&mut self, now: Nanos) {
        self.probed = (now, self.probed.1.saturating_add(1));
    }

    /// When the timer of a packet that was sent then runs out. While later packets arrive, it is
    /// that packet's own. In silence there is one for the whole QP, which backs off.
    #[inline]
    pub fn retry_due(&self, sent: Nanos) -> Nanos {
        // A timeout that is set too short for the path would only repeat what is on its way.
        let timeout = self.timeout.max(2 * self.rtt() + self.reordering_window());
        if self.is_overdue(sent) {
            return sent + timeout;
        }
        let doublings = self.retried.1.saturating_add(1).saturating_sub(self.linear);
        let longest = timeout.max(1024 << MAX_TIMEOUT);
        sent.max(self.retried.0)
            + timeout.saturating_mul(1 << doublings.min(MAX_TIMEOUT)).min(longest)
    }

    /// Notes a timeout in silence, which `counts` unless the last retry has not even left. False if
    /// no retry is left.
    pub fn retry(&mut self, now: Nanos, counts: bool) -> bool {
        let allowed = !counts || self.allows(self.retried.1);
        self.retried = (now, self.retried.1.saturating_add(counts.into()));
        allowed
    }

    /// Whether another retry may follow this many.
    pub fn allows(&self, retries: u8) -> bool {
        self.limit.is_none_or(|limit| retries < limit)
    }
}
