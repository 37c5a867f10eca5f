//! Collects the threads' samples. They give each peer's rate over time, and the rows of `--trace`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter};
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};
use xroce_engine::PriorityCounters;
use xroce_transport::{Counter, Nanos};
use xroce_workload::trace::Trace;

use super::peer::Peer;
use super::threads::{Pollers, Sample, SampleTime, SampledQp, Sampler, Schedule};

/// With more points than this, a series drops every other one, and gets new ones half as often.
const MAX_POINTS: usize = 2048;
const CANNOT_WRITE: &str = "cannot write the trace";

/// How far all peers had got at one time.
#[derive(Clone, Debug)]
pub struct Point {
    /// The time since the traffic began.
    pub time: Nanos,
    /// The bytes of payload that each peer's QPs had moved, in either direction.
    pub bytes: Vec<u64>,
}

/// The peers' progress over time. Its methods name a point by its index.
#[derive(Clone, Debug, Default)]
pub struct Series {
    pub points: Vec<Point>,
}

impl Series {
    /// Each peer's rate in Gb/s between two points.
    pub fn rates(&self, from: usize, to: usize) -> Vec<f64> {
        let first = &self.points[from];
        let last = &self.points[to];
        let nanoseconds = (last.time - first.time).max(1) as f64;
        let counts = first.bytes.iter().zip(&last.bytes);
        counts
            .map(|(before, after)| (after - before) as f64 * 8.0 / nanoseconds)
            .collect()
    }

    /// The last point after which every peer still had something to move, unless that is the first.
    /// Until then, all of them ran together.
    pub fn together_until(&self) -> Option<usize> {
        let (end, earlier) = self.points.split_last()?;
        let are_all_running = |point: &Point| {
            let mut counts = point.bytes.iter().zip(&end.bytes);
            counts.all(|(so_far, total)| so_far < total || *total == 0)
        };
        earlier.iter().rposition(are_all_running).filter(|index| *index > 0)
    }
}

/// Takes the samples of all threads, on the main one.
pub struct Recorder {
    peer_names: Vec<String>,
    trace: Option<Trace<BufWriter<File>>>,
    start: Nanos,
    samples: Receiver<Sample>,
    /// For each thread, the priorities' counters at its latest sample.
    priorities: Vec<[PriorityCounters; 8]>,
    /// The samples of the times at which not all threads have sampled yet.
    incomplete: BTreeMap<SampleTime, Vec<Sample>>,
    /// The number of intervals between two points of the series.
    stride: u64,
    series: Series,
}

impl Recorder {
    /// Gives each thread a sampler for its QPs to `peers`, and takes the first samples.
    pub fn start(
        pollers: &mut Pollers,
        peers: &[Peer],
        trace: Option<File>,
        interval: Nanos,
    ) -> Result<Self> {
        let trace = trace.map(|file| Trace::new(BufWriter::new(file)));
        let trace = trace.transpose().context(CANNOT_WRITE)?;
        let start = pollers.main.device.now();
        let (sender, samples) = mpsc::channel();
        for (thread, poller) in pollers.iter_mut().enumerate() {
            let sampler = poller.sampler.insert(Sampler {
                thread,
                qps: qps_on_thread(peers, thread),
                reads_priorities: trace.is_some(),
                schedule: Schedule { start, interval },
                intervals: 0,
                recorder: sender.clone(),
            });
            sampler.sample(start, &poller.device);
        }
        let mut recorder = Self {
            peer_names: peers.iter().map(|peer| peer.name.clone()).collect(),
            trace,
            start,
            samples,
            priorities: vec![Default::default(); pollers.main.device.threads()],
            incomplete: BTreeMap::new(),
            stride: 1,
            series: Series::default(),
        };
        recorder.collect()?;
        Ok(recorder)
    }

    /// Takes the samples that have come.
    #[cold]
    pub fn collect(&mut self) -> Result<()> {
        while let Ok(sample) = self.samples.try_recv() {
            self.trace(&sample).context(CANNOT_WRITE)?;
            self.add(sample);
        }
        Ok(())
    }

    /// Takes the last samples, and returns the series. No worker may be running.
    pub fn finish(mut self, pollers: &Pollers) -> Result<Series> {
        for poller in pollers.iter() {
            if let Some(sampler) = &poller.sampler {
                sampler.sample_end(&poller.device);
            }
        }
        self.collect()?;
        Ok(self.series)
    }

    /// Writes a row of the trace for each QP in `sample`.
    fn trace(&mut self, sample: &Sample) -> io::Result<()> {
        let Some(trace) = &mut self.trace else { return Ok(()) };
        self.priorities[sample.thread] = sample.priorities;
        let of_all_threads = self.priorities.iter().copied().reduce(PriorityCounters::add_all);
        let of_all_threads = of_all_threads.unwrap_or_default();
        for qp in &sample.qps {
            let of_priority = qp.status.queue.map(|queue| &of_all_threads[queue.priority]);
            let time = sample.now - self.start;
            trace.record(time, &self.peer_names[qp.peer], &qp.status, of_priority)?;
        }
        trace.flush()
    }

    /// Keeps `sample` until all threads have sent theirs of that time, and then adds a point.
    fn add(&mut self, sample: Sample) {
        let time = sample.time;
        let mut of_time = self.incomplete.remove(&time).unwrap_or_default();
        of_time.push(sample);
        let threads = self.priorities.len();
        if of_time.len() < threads {
            self.incomplete.insert(time, of_time);
            return;
        }
        // A thread that was held up has skipped the earlier times, so they will never be complete.
        self.incomplete.retain(|other, _| *other > time);
        let is_kept = match time {
            SampleTime::After(intervals) => intervals.is_multiple_of(self.stride),
            SampleTime::End => true,
        };
        if is_kept {
            self.add_point(&of_time);
        }
    }

    /// Adds a point to the series, from one sample of each thread.
    fn add_point(&mut self, samples: &[Sample]) {
        let mut point = Point { time: 0, bytes: vec![0; self.peer_names.len()] };
        for sample in samples {
            point.time = point.time.max(sample.now - self.start);
            for qp in &sample.qps {
                let counters = &qp.status.counters;
                point.bytes[qp.peer] +=
                    counters[Counter::TxDataBytes] + counters[Counter::RxDataBytes];
            }
        }
        let points = &mut self.series.points;
        points.push(point);
        if points.len() > MAX_POINTS {
            *points = points.drain(..).step_by(2).collect();
            self.stride *= 2;
        }
    }
}

/// The QPs to any of `peers` that `thread` has.
fn qps_on_thread(peers: &[Peer], thread: usize) -> Vec<SampledQp> {
    let mut qps = Vec::new();
    for (index, peer) in peers.iter().enumerate() {
        for share in peer.qps.shares().iter().filter(|share| share.thread == thread) {
            qps.extend(share.endpoint.qpns().map(|qpn| SampledQp { peer: index, qpn }));
        }
    }
    qps
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A series of two peers' bytes, with a point every 800 ns.
    fn series(bytes: &[[u64; 2]]) -> Series {
        let points = (0..)
            .zip(bytes)
            .map(|(nth, bytes)| Point { time: nth * 800, bytes: bytes.to_vec() });
        Series { points: points.collect() }
    }

    #[test]
    fn flows_are_compared_only_while_all_of_them_run() {
        let long = series(&[[0, 0], [300, 100], [600, 200], [650, 400], [650, 650]]);
        assert_eq!(long.together_until(), Some(2));
        assert_eq!(long.rates(0, 2), [3.0, 1.0]);
        assert_eq!(series(&[[0, 0], [5, 9]]).together_until(), None);
    }
}
