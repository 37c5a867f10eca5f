//! Tells a transmit queue that is full or paused from a driver that will never take a frame. A packet
//! socket gets `ENOBUFS` for both.
//!
//! A queue that the driver has stopped counts nothing, and its frame is held for as long as it takes. A
//! driver that drops the frame counts that in the interface's `tx_dropped`. It may be full for a
//! moment, as veth, or have no link or a far end with a smaller MTU. So it gets a short time.

use std::time::{Duration, Instant};

use crate::host::Interface;

/// For how long a frame is tried before the interface is asked, and then before it is asked again.
const PERIOD: Duration = Duration::from_millis(25);

/// One frame that is being refused.
#[derive(Debug)]
struct Episode {
    /// When this period began, and the interface's `tx_dropped` then, from the second on.
    since: Instant,
    dropped_before: Option<u64>,
    /// The refusals in this period.
    refusals: u64,
}

#[derive(Debug)]
pub struct Refusals {
    interface: u32,
    episode: Option<Episode>,
    /// The driver has kept dropping a frame of this length, and has taken none as long since.
    hopeless_from: Option<usize>,
}

impl Refusals {
    pub fn new(interface: u32) -> Self {
        Self { interface, episode: None, hopeless_from: None }
    }

    /// Notes that the driver has taken frames of these lengths.
    #[inline]
    pub fn note_accepted(&mut self, lengths: &[usize]) {
        self.episode = None;
        self.hopeless_from.take_if(|hopeless| lengths.iter().any(|len| len >= hopeless));
    }

    /// Notes that it has refused a frame of this length, and says whether to keep that.
    #[cold]
    pub fn should_retry(&mut self, len: usize) -> bool {
        if self.hopeless_from.is_some_and(|hopeless| len >= hopeless) {
            return false;
        }
        let now = Instant::now();
        let episode =
            self.episode.get_or_insert(Episode { since: now, dropped_before: None, refusals: 0 });
        episode.refusals += 1;
        if now - episode.since < PERIOD {
            return true;
        }
        let dropped = Interface::with_index(self.interface).ok().map(|it| it.statistics.tx_dropped);
        let rise =
            dropped.zip(episode.dropped_before).map(|(now, before)| now.saturating_sub(before));
        if rise.is_some_and(|rise| rise >= episode.refusals) {
            self.episode = None;
            self.hopeless_from = Some(len);
            return false;
        }
        *episode = Episode { since: now, dropped_before: dropped, refusals: 0 };
        true
    }
}
