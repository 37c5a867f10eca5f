//! NSCC's rules for a host whose own delay hides the queue's. They are ours, and not published.
//!
//! A switch marks after a few microseconds of queue, and a software host adds tens or hundreds to a
//! round trip. So a long round trip proves nothing here, and never cuts the window. Marks do, each
//! by a little, so that the cut goes with the share of packets that are marked, as in DCTCP. The
//! increases go with the link's rate and not with its BDP: each host measures another base round
//! trip, and increases that followed it would give each another share.
//!
//! A round is the time until what was in flight at its start has arrived or is lost.

use super::window::Window;
use super::{REFERENCE_DELAY, Sample, Signal, Way};
use crate::Nanos;

/// The first window, in packets. All senders of an incast put that much into one queue.
const INITIAL_PACKETS: f64 = 8.0;
/// A marked packet takes this share of its size off the window.
const MARK_CUT: f64 = 0.5;
/// A window of unmarked bytes adds what the link carries in this time: two packets of 4 KiB at
/// 100 Gb/s. That is about the published fair increase on a way through one switch.
const FAIR_TIME: Nanos = 670;
/// But it adds at least this many packets.
const MIN_FAIR_PACKETS: f64 = 0.5;
/// Any window of bytes, marked or not, adds this many packets.
const ETA_PACKETS: f64 = 0.25;
/// After this many rounds without congestion, the window begins to grow by a share of itself.
const ROUNDS_BEFORE_FAST: u32 = 8;
/// That share rises by this much with each further round, up to the most.
const FAST_STEP: f64 = 0.02;
const MAX_FAST: f64 = 0.5;
/// A window is in use up to this many times what has lately been in flight. A host that takes its
/// SACKs in batches needs the headroom, although it seldom fills it.
const HEADROOM: f64 = 1.5;
/// What a round leaves of the peak of bytes in flight. One short round trip must not erase it.
const PEAK_DECAY: f64 = 0.95;
/// While the queue is known to be short, marks do not cut a window below what the link carries in
/// this time: ten packets of 4 KiB at 100 Gb/s.
const SPARED_TIME: Nanos = 3_300;
/// For this many rounds a short round trip, or a loss, is taken to show the state of the queue.
const EVIDENCE_ROUNDS: u32 = 16;

/// The rounds that have ended since each kind of event. It is `u32::MAX` before the first.
#[derive(Debug)]
struct RoundsSince {
    /// A mark, a trim or a loss.
    congestion: u32,
    /// A trim or a loss.
    loss: u32,
    /// A round trip with less delay than the target.
    short_delay: u32,
}

#[derive(Debug)]
pub(crate) struct Software {
    pub(super) way: Way,
    pub(super) window: Window,
    jitter: Nanos,
    target: f64,
    /// The bytes that a window of unmarked bytes adds.
    fair: f64,
    /// The bytes that have yet to arrive, or be lost, in this round.
    round_left: u64,
    rounds_since: RoundsSince,
    /// The most bytes that have lately been in flight.
    peak: f64,
}

impl Software {
    pub(super) fn new(way: Way, jitter: Nanos) -> Self {
        let max_window = way.max_window(way.base() + jitter);
        Self {
            window: Window::new(INITIAL_PACKETS * way.mtu, way.mtu, max_window),
            target: target(&way),
            fair: way.bdp(FAIR_TIME).max(MIN_FAIR_PACKETS * way.mtu),
            way,
            jitter,
            round_left: 0,
            rounds_since: RoundsSince {
                congestion: u32::MAX,
                loss: u32::MAX,
                short_delay: u32::MAX,
            },
            peak: 0.0,
        }
    }

    /// Takes a round trip, and returns the delay in it: the queues' and the hosts' together.
    #[inline]
    pub(super) fn measure(&mut self, sample: Sample) -> f64 {
        if self.way.lowers_base(sample) {
            self.target = target(&self.way);
            self.window.set_ceiling(self.way.max_window(sample.rtt + self.jitter));
        }
        sample.rtt.saturating_sub(self.way.base()) as f64
    }

    #[inline]
    pub(super) fn handle_sack(&mut self, signal: &Signal, in_flight: u64) {
        self.window.follow_penalty(signal, in_flight);
        self.peak = self.peak.max((in_flight + signal.bytes) as f64);
        if let Some(sample) = signal.sample
            && self.measure(sample) < self.target
        {
            self.rounds_since.short_delay = 0;
        }
        let bytes = signal.bytes as f64;
        let mut unmarked = bytes;
        if signal.marked {
            // Each marked packet brings a SACK at once (MRC 1.0, 7.5.2), so only the trigger was.
            let size = signal.sample.map_or(self.way.mtu, |sample| sample.size as f64);
            unmarked = (bytes - size).max(0.0);
            self.drop_unused();
            if !self.is_spared() {
                self.window.add(-MARK_CUT * size);
            }
            self.rounds_since.congestion = 0;
        }
        if signal.penalty == 0 {
            self.increase(bytes, unmarked);
        }
        self.advance_round(signal.bytes, in_flight);
    }

    pub(super) fn handle_trim(&mut self, size: u64, in_flight: u64) {
        self.peak = self.peak.max((in_flight + size) as f64);
        self.drop_unused();
        self.handle_loss(size);
    }

    /// After a round of these the window is what got through, so there is no quick adapt.
    pub(super) fn handle_loss(&mut self, size: u64) {
        self.window.add(-(size as f64));
        self.round_left = self.round_left.saturating_sub(size);
        self.rounds_since.congestion = 0;
        self.rounds_since.loss = 0;
    }

    /// Gives up the part of the window that is not in use. Cuts to that would slow nothing.
    fn drop_unused(&mut self) {
        self.window.set(self.window.get().min(HEADROOM * self.peak));
    }

    /// Whether a mark is to leave the window alone.
    ///
    /// The published rules ignore marks below the target, so a hardware NIC may hold a queue in
    /// which nearly every packet is marked. A sender that gave way to all those would be left with
    /// one packet. Hosts only ever add delay, so one short round trip does prove a short queue.
    fn is_spared(&self) -> bool {
        self.window.get() < self.way.bdp(SPARED_TIME)
            && self.rounds_since.short_delay < EVIDENCE_ROUNDS
            && self.rounds_since.loss >= EVIDENCE_ROUNDS
    }

    /// Grows the window for `bytes` that have arrived, of which some are `unmarked`.
    #[inline]
    fn increase(&mut self, bytes: f64, unmarked: f64) {
        let window = self.window.get();
        // Below the SACK threshold every packet asks for a SACK, which slows short messages.
        if window >= HEADROOM * self.peak && window >= self.way.config.sack_threshold as f64 {
            return;
        }
        // Each step is a share of the bytes. A small window may at most double in a round.
        let fair = (self.fair / window).min(1.0);
        let eta = ETA_PACKETS * self.way.mtu / window;
        let fast_rounds = self.rounds_since.congestion.saturating_sub(ROUNDS_BEFORE_FAST);
        let fast = (FAST_STEP * f64::from(fast_rounds)).min(MAX_FAST);
        self.window.add(unmarked * fair.max(fast) + bytes * eta);
    }

    #[inline]
    fn advance_round(&mut self, bytes: u64, in_flight: u64) {
        if let Some(left) = self.round_left.checked_sub(bytes) {
            self.round_left = left;
            return;
        }
        self.round_left = in_flight;
        self.peak *= PEAK_DECAY;
        let RoundsSince { congestion, loss, short_delay } = &mut self.rounds_since;
        for rounds in [congestion, loss, short_delay] {
            *rounds = rounds.saturating_add(1);
        }
    }
}

/// The delay below which a queue counts as short. A measured base round trip is mostly the hosts'
/// own, so it may not raise that past the published reference.
fn target(way: &Way) -> f64 {
    match way.config.target_delay {
        Some(_) => way.target(),
        None => way.target().min(REFERENCE_DELAY),
    }
}

#[cfg(test)]
mod tests;
