//! One thread's device with its run loop, and what a benchmark watches beside each turn of that loop.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use xroce_engine::link::BATCH;
use xroce_nic::Device;
use xroce_transport::{NEVER, Nanos};
use xroce_workload::run::{IdlePolicy, RunLoop};

use super::load::Load;
use super::sampler::Sampler;
use crate::perftest::handshake::POLL_INTERVAL;
use crate::perftest::measurement::Measurement;

/// Without traffic for this long, the loop starts to make system calls, and lets others have its
/// CPU: the peer may be one of them.
const SPIN: Nanos = 100_000;
/// How a loop idles by default. It sleeps only after 20 ms, since waking would add to the latency of
/// any shorter round trip.
const POLLING: IdlePolicy = IdlePolicy {
    yield_after: SPIN,
    sleep_after: 20_000_000,
    wake_early: 2 * SPIN,
    look_every: POLL_INTERVAL.as_nanos() as Nanos,
};
/// How a loop idles that sleeps as soon as a turn has moved no frame.
const SLEEPING: IdlePolicy = IdlePolicy { sleep_after: 1, ..POLLING };
/// A port that is held to this many bits a second or fewer stays full although its host sleeps
/// between frames, and in a lab others need the CPU.
const SLOW_LINK: f64 = 2e9;
/// The longest sleep where there are several threads, which do not wake each other.
const MAX_SLEEP_WITH_THREADS: Duration = Duration::from_millis(2);
/// A gap this long between two turns is a stall, since the loop never sleeps for as long.
const MIN_STALL: Nanos = 300_000_000;
/// A peer that gives up because of a stall has said so by this long after it.
const STALL_MEMORY: Nanos = 3_000_000_000;

/// What a size's traffic asks of the loop.
#[derive(Clone, Copy, Debug)]
pub struct PollMode {
    /// Whether the workload must be stepped after every frame, as when it checks data.
    pub steps_each_frame: bool,
    /// Whether the user has asked for sleeping in place of polling.
    pub sleeps_when_idle: bool,
    /// Whether latency is measured, to which waking would add.
    pub measures_latency: bool,
}

/// What is to be done after a turn.
#[derive(Clone, Copy, Debug)]
pub struct AfterTurn {
    /// Whether it is time to attend to the peers and the user, and then to [`rest`](Poller::rest).
    pub is_time_to_look: bool,
    /// Whether the sampler has sent a sample.
    pub has_sampled: bool,
}

/// A device, and the loop that runs it.
pub struct Poller {
    pub device: Device,
    /// The CPU of the poller's thread, if that is pinned.
    pub cpu: Option<usize>,
    pub sampler: Option<Sampler>,
    run_loop: RunLoop,
    load: Load,
    /// The latest long gap between two turns.
    stall: Option<Range<Nanos>>,
}

impl Poller {
    pub fn new(device: Device, cpu: Option<usize>) -> Self {
        Self {
            run_loop: RunLoop::new(device.now(), POLLING),
            device,
            cpu,
            sampler: None,
            load: Load::default(),
            stall: None,
        }
    }

    /// Gets ready for a size's traffic.
    pub fn prepare(&mut self, mode: PollMode) {
        let port = self.device.settings();
        let is_slow = port.paced && port.rate.bps() <= SLOW_LINK;
        let sleeps = mode.sleeps_when_idle || (is_slow && !mode.measures_latency);
        self.run_loop.idle = if sleeps { SLEEPING } else { POLLING };
        self.run_loop.frames_per_step = if mode.steps_each_frame { 1 } else { BATCH };
        self.run_loop.expect_traffic(self.device.now());
        self.stall = None;
        self.watch_this_thread();
    }

    /// Starts anew to follow the load, as that of the calling thread.
    pub fn watch_this_thread(&mut self) {
        self.load = Load::of_this_thread(self.now());
    }

    /// Adds to `measurement` how busy the calling thread has been.
    pub fn add_load(&self, measurement: Measurement) -> Measurement {
        measurement.with_load(self.load.cpu_load(), self.load.has_shared_cpu(self.now()))
    }

    /// The time of the latest step.
    #[inline]
    pub fn now(&self) -> Nanos {
        self.run_loop.now()
    }

    /// When this thread last moved a frame.
    #[inline]
    pub fn last_traffic(&self) -> Nanos {
        self.run_loop.last_traffic()
    }

    /// Receives a batch, calls `step` as a workload is stepped, and transmits a batch.
    #[inline]
    pub fn turn<E>(
        &mut self,
        step: impl FnMut(Nanos, Option<Nanos>, &mut Device) -> Result<(), E>,
    ) -> Result<AfterTurn, E> {
        let previous_step = self.now();
        let turn = self.run_loop.turn_with(&mut self.device, step)?;
        self.note_gap(previous_step..turn.start);
        self.load.on_turn(turn.start, turn.moved());
        let now = self.now();
        let mut has_sampled = false;
        if let Some(sampler) = &mut self.sampler
            && sampler.due() <= now
        {
            sampler.sample(now, &self.device);
            has_sampled = true;
        }
        Ok(AfterTurn {
            is_time_to_look: self.run_loop.is_time_to_look(),
            has_sampled,
        })
    }

    /// Like [`turn`](Self::turn), with a `step` that cannot fail.
    #[inline]
    pub fn infallible_turn(
        &mut self,
        mut step: impl FnMut(Nanos, Option<Nanos>, &mut Device),
    ) -> AfterTurn {
        let Ok(after) = self.turn(|now, arrived, device| {
            step(now, arrived, device);
            Ok::<(), std::convert::Infallible>(())
        });
        after
    }

    /// Gives up the CPU if there is no traffic, until `deadline` at the latest, or until one of `also`
    /// is readable.
    pub fn rest<'a>(&mut self, deadline: Nanos, also: impl IntoIterator<Item = BorrowedFd<'a>>) {
        let next_sample = self.sampler.as_ref().map_or(NEVER, Sampler::due);
        let until_sample = Duration::from_nanos(next_sample.saturating_sub(self.now()));
        let longest = if self.device.threads() > 1 {
            MAX_SLEEP_WITH_THREADS
        } else {
            POLL_INTERVAL
        };
        self.run_loop
            .rest(&mut self.device, deadline, longest.min(until_sample), also);
    }

    #[inline]
    fn note_gap(&mut self, gap: Range<Nanos>) {
        if gap.end - gap.start >= MIN_STALL {
            self.stall = Some(gap);
        }
    }

    /// For how long this thread did not run, if that was just now.
    pub fn recent_stall(&mut self) -> Option<Nanos> {
        let now = self.device.now();
        self.note_gap(self.now()..now);
        let stall = self.stall.as_ref()?;
        (now - stall.end < STALL_MEMORY).then_some(stall.end - stall.start)
    }
}
