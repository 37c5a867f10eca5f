//! Each peer's rate over time, from this end's own counters, and the trace.

use std::fs::File;
use std::io::BufWriter;

use anyhow::{Context, Result};
use xroce_nic::trace::Trace;
use xroce_nic::{Counter, Device, Nanos, Qpn};

use super::session::Party;

/// At this many samples, every other one is dropped, and they are taken half as often.
const MAX_SAMPLES: usize = 2048;
const CANNOT_WRITE: &str = "cannot write the trace";

/// The payload that each flow had moved at some times since their start.
#[derive(Clone, Debug, Default)]
pub struct Series(pub Vec<(Nanos, Vec<u64>)>);

impl Series {
    /// Each flow's Gb/s between two samples.
    pub fn rates(&self, from: usize, to: usize) -> Vec<f64> {
        let ((start, before), (end, after)) = (&self.0[from], &self.0[to]);
        before
            .iter()
            .zip(after)
            .map(|(before, after)| (after - before) as f64 * 8.0 / (end - start).max(1) as f64)
            .collect()
    }

    /// The last sample after which every flow still had something to move, if that is not the
    /// first: until then, all of them ran together.
    pub fn together_until(&self) -> Option<usize> {
        let (_, totals) = self.0.last()?;
        let running = |(_, bytes): &(Nanos, Vec<u64>)| {
            bytes.iter().zip(totals).all(|(bytes, total)| bytes < total || *total == 0)
        };
        self.0[..self.0.len() - 1].iter().rposition(running).filter(|sample| *sample > 0)
    }
}

pub struct Recorder {
    flows: Vec<(String, Vec<Qpn>)>,
    trace: Option<Trace<BufWriter<File>>>,
    start: Nanos,
    interval: Nanos,
    /// How many intervals have ended, and how many of them a sample of the series spans.
    intervals: u64,
    stride: u64,
    series: Series,
}

impl Recorder {
    pub fn start(parties: &[Party], trace: Option<File>, device: &Device) -> Result<Self> {
        let mut this = Self {
            flows: parties
                .iter()
                .map(|party| (party.name.clone(), party.endpoint.qps().collect()))
                .collect(),
            trace: trace
                .map(|file| Trace::new(BufWriter::new(file)))
                .transpose()
                .context(CANNOT_WRITE)?,
            start: device.now(),
            interval: parties[0].settings.flags.interval,
            intervals: 0,
            stride: 1,
            series: Series::default(),
        };
        this.sample(this.start, device).map(|()| this)
    }

    #[inline]
    pub fn due(&self) -> Nanos {
        self.start + (self.intervals + 1) * self.interval
    }

    #[cold]
    pub fn sample(&mut self, now: Nanos, device: &Device) -> Result<()> {
        self.intervals = (now - self.start) / self.interval;
        self.record(now, self.intervals.is_multiple_of(self.stride), device)
    }

    fn record(&mut self, now: Nanos, keep: bool, device: &Device) -> Result<()> {
        let (time, mut moved) = (now - self.start, Vec::new());
        let priorities = self.trace.as_ref().map(|_| device.priorities());
        for (name, qps) in &self.flows {
            let mut bytes = 0;
            for qp in qps {
                let status = device.qp_status(now, *qp)?;
                bytes +=
                    status.counters[Counter::TxDataBytes] + status.counters[Counter::RxDataBytes];
                if let Some((trace, priorities)) = self.trace.as_mut().zip(priorities.as_ref()) {
                    trace
                        .record(
                            time,
                            name,
                            &status,
                            status.queue.map(|(_, priority)| &priorities[priority]),
                        )
                        .context(CANNOT_WRITE)?;
                }
            }
            moved.push(bytes);
        }
        self.series.0.extend(keep.then_some((time, moved)));
        if self.series.0.len() > MAX_SAMPLES {
            (self.series.0, self.stride) =
                (self.series.0.iter().step_by(2).cloned().collect(), 2 * self.stride);
        }
        self.trace.as_mut().map_or(Ok(()), Trace::flush).context(CANNOT_WRITE)
    }

    /// Takes the last sample.
    pub fn finish(mut self, device: &Device) -> Result<Series> {
        self.record(device.now(), true, device).map(|()| self.series)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_are_compared_only_while_all_of_them_run() {
        let series = Series(
            [[0, 0], [300, 100], [600, 200], [650, 400], [650, 650]]
                .into_iter()
                .zip(0..)
                .map(|(bytes, step)| (step * 800, bytes.into()))
                .collect(),
        );
        assert_eq!(series.together_until(), Some(2));
        assert_eq!(series.rates(0, 2), [3.0, 1.0]);
        assert_eq!(Series(vec![(0, vec![0, 0]), (800, vec![5, 9])]).together_until(), None);
    }
}
