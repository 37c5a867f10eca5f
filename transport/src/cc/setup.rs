//! What a transport tells a congestion controller when it makes one.

use super::DcqcnParams;
use crate::{Nanos, Rate};

/// A batch of frames and a wake-up at each end take up to about this long in software.
const SOFTWARE_JITTER: Nanos = 500_000;
/// On a slow link, the default jitter covers the time of this many full packets.
const JITTER_PACKETS: u64 = 8;

/// The path that a new controller will govern, and the settings that do not come with its name.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    /// The most that the path can carry: the lower of the two ends' rates, as far as they are known.
    pub rate: Rate,
    /// The size of a full packet in bytes, as the transport counts it.
    pub full_packet: u64,
    /// What is known of the path's delay.
    pub delay: PathDelay,
    /// DCQCN's parameters, which belong to the QP's port.
    pub dcqcn: DcqcnParams,
    /// NSCC's settings, which users give among MRC's.
    pub nscc: NsccConfig,
}

/// What is known of a path's delay. A controller that steers by delay needs it to tell distance from
/// a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathDelay {
    /// The round trip without load in nanoseconds, or `None` if the QP's own traffic must show it.
    pub round_trip: Option<Nanos>,
    /// Whether an end runs in software, which delays packets even on an idle path.
    pub has_software_host: bool,
    /// The rate of the fabric's slowest link, if it is known. It is not only this path's, since flows
    /// share a link fairly only if they allow for the same delay.
    pub slowest_link: Option<Rate>,
}

impl PathDelay {
    /// A path of unknown length, as a real device has until someone measures it.
    pub const UNKNOWN: Self = Self {
        round_trip: None,
        has_software_host: true,
        slowest_link: None,
    };
}

/// NSCC's settings. Times are in nanoseconds. What is `None` follows from the link and the round trip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NsccConfig {
    /// The round trip of a full packet without load. By default it is measured.
    pub base_rtt: Option<Nanos>,
    /// What software may add to a round trip. At 0, NSCC is as published.
    pub jitter: Option<Nanos>,
    /// The queueing delay to aim for.
    pub target_delay: Option<Nanos>,
    /// Whether the fabric trims, which allows a lower target.
    pub trimming: bool,
    /// The largest window in bytes.
    pub max_cwnd: Option<u64>,
    /// How hard delay above the target cuts the window, from 0 to 1.
    pub gamma: f64,
    /// The least share of the window that a cut leaves.
    pub max_md_jump: f64,
    /// Whether heavy congestion cuts the window to what got through.
    pub quick_adapt: bool,
    /// Quick adapt acts only if less than the largest window over 2 to this power got through.
    pub qa_gate: u8,
    /// The delay above which congestion counts as heavy.
    pub qa_threshold: Option<Nanos>,
    /// Below this many bytes, a window grows even while it is not filled.
    pub small_window: u64,
}

impl Default for NsccConfig {
    fn default() -> Self {
        Self {
            base_rtt: None,
            jitter: None,
            target_delay: None,
            trimming: false,
            max_cwnd: None,
            gamma: 0.8,
            max_md_jump: 0.5,
            quick_adapt: true,
            qa_gate: 3,
            qa_threshold: None,
            small_window: 16384,
        }
    }
}

impl Setup {
    /// What software may add to a round trip, in nanoseconds. By default that is nothing if the base
    /// round trip is given, as it is in a simulation.
    pub fn jitter(&self) -> Nanos {
        match (self.nscc.jitter, self.nscc.base_rtt) {
            (Some(jitter), _) => jitter,
            (None, Some(_)) => 0,
            (None, None) => {
                SOFTWARE_JITTER.max(self.rate.time_for(JITTER_PACKETS * self.full_packet))
            }
        }
    }
}

#[cfg(test)]
impl Setup {
    /// A path of this speed, with packets of 4000 bytes and the default settings.
    pub fn for_tests(gbps: f64) -> Self {
        let rate = Rate::from_gbps(gbps);
        Self {
            rate,
            full_packet: 4000,
            delay: PathDelay::UNKNOWN,
            dcqcn: super::DcqcnConfig::default().resolve(rate),
            nscc: NsccConfig::default(),
        }
    }
}
