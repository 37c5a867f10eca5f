//! What a host measures of its flows: readings at the moments that bound their rates, and a trace.

use std::ops::Range;

use xroce_engine::{Engine, VerbsError};
use xroce_transport::{NEVER, Nanos};
use xroce_workload::trace::Trace;

use super::Traffic;
use super::end::{Delivered, FlowEnd, Tally};
use crate::results::FLOWS_WITH_PATHS;

const IN_MEMORY: &str = "writing to memory cannot fail";

/// A host's links, as far as its measurements need them.
///
/// A counter jumps by a whole packet. So the bytes that it shows at `now` are those that had crossed
/// the links by a slightly different time, and rates go by that one.
pub trait HostLinks {
    /// The time by which the bytes that count as received at `now` had crossed these planes' links.
    fn received_until(&self, now: Nanos, planes: Range<usize>) -> f64;

    /// The time by which the bytes that count as sent at `now` have crossed these planes' links.
    fn sent_until(&self, now: Nanos, planes: Range<usize>) -> f64;
}

/// Where a run stands between the two moments that bound its steady state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Settling,
    Steady,
    Over,
}

/// A host's trace, while it is being written.
#[derive(Debug)]
pub(super) struct Tracer {
    trace: Trace<Vec<u8>>,
    interval: Nanos,
    /// When the next rows are due.
    due: Nanos,
}

impl Tracer {
    pub fn new(interval: Nanos) -> Self {
        Self {
            trace: Trace::new(Vec::new()).expect(IN_MEMORY),
            interval,
            due: 0,
        }
    }
}

/// All that a host has measured in a run.
#[derive(Debug)]
pub struct HostReadings {
    /// A tally for each of the host's ends.
    pub tallies: Vec<Tally>,
    /// The host's trace as CSV with a header line, or nothing if there was no trace.
    pub trace: Vec<u8>,
}

impl Traffic<'_> {
    fn phase_end(&self) -> Nanos {
        match self.phase {
            Phase::Settling => self.case.settle,
            Phase::Steady => self.end,
            Phase::Over => NEVER,
        }
    }

    /// When a reading or the trace's next rows are due.
    pub(super) fn next_reading(&self) -> Nanos {
        let rows = self.tracer.as_ref().map_or(NEVER, |tracer| tracer.due);
        self.phase_end().min(self.stop_timers.next()).min(rows)
    }

    /// Takes the readings that are due at `time`.
    pub(super) fn take_readings(&mut self, time: Nanos, engine: &Engine, links: &impl HostLinks) {
        let flows = &self.case.flows;
        let read = |end: &FlowEnd| Delivered {
            bytes: end.bytes(engine),
            time,
            up_to: links.received_until(time, flows[end.tally.flow].planes.clone()),
        };
        while let Some(place) = self.stop_timers.pop_due(time) {
            let end = &mut self.ends[place];
            end.tally.at_stop = Some(read(end));
        }
        if self.phase == Phase::Settling && self.phase_end() <= time {
            for end in self.ends.iter_mut().filter(|end| end.tally.receives) {
                end.tally.at_settle = read(end);
            }
            self.phase = Phase::Steady;
        }
        if self.phase == Phase::Steady && self.phase_end() <= time {
            for end in self.ends.iter_mut().filter(|end| end.tally.receives) {
                end.tally.at_end = read(end);
            }
            self.phase = Phase::Over;
            self.stop_timers = Default::default();
        }
    }

    /// Writes a row for each QP, if they are due at `time`. `now` is the engine's clock.
    pub(super) fn write_trace(
        &mut self,
        time: Nanos,
        now: Nanos,
        engine: &Engine,
        links: &impl HostLinks,
    ) -> Result<(), VerbsError> {
        let Some(tracer) = self.tracer.as_mut().filter(|tracer| tracer.due <= time) else {
            return Ok(());
        };
        let next = (time / tracer.interval + 1) * tracer.interval;
        tracer.due = if next <= self.end { next } else { NEVER };
        for end in &self.ends {
            let flow = &self.case.flows[end.tally.flow];
            let label = format!(
                "{}/h{}>h{}@h{}",
                self.case.name,
                flow.from + 1,
                flow.to + 1,
                self.host + 1
            );
            let counted_at = if end.tally.receives {
                links.received_until(time, flow.planes.clone())
            } else {
                links.sent_until(time, flow.planes.clone())
            };
            for &qp in end.stream.qps() {
                let status = engine.qp_status(now, qp)?;
                let of_priority = status
                    .queue
                    .map(|queue| engine.priority_counters(now, queue.port)[queue.priority]);
                tracer
                    .trace
                    .record_counted_at(time, counted_at, &label, &status, of_priority.as_ref())
                    .expect(IN_MEMORY);
            }
        }
        Ok(())
    }

    /// For each flow whose data comes to this host, its place in the case and its bytes so far.
    pub fn delivered<'b>(&'b self, engine: &'b Engine) -> impl Iterator<Item = (usize, u64)> + 'b {
        let receiving = self.ends.iter().filter(|end| end.tally.receives);
        receiving.map(|end| (end.tally.flow, end.bytes(engine)))
    }

    /// Ends the host's run, and reads its QPs' counters.
    pub fn finish(self, engine: &Engine) -> HostReadings {
        HostReadings {
            tallies: self.ends.into_iter().map(|end| final_tally(end, engine)).collect(),
            trace: self.tracer.map_or(Vec::new(), |tracer| tracer.trace.into_inner()),
        }
    }
}

fn final_tally(end: FlowEnd, engine: &Engine) -> Tally {
    let mut tally = end.tally;
    for (nth, &qp) in end.stream.qps().iter().enumerate() {
        if let Ok(counters) = engine.qp_counters(qp) {
            tally.counters += counters;
        }
        if let Ok(Some(status)) = engine.mrc_status(qp) {
            tally.reorder_depth = tally.reorder_depth.max(status.reorder_depth);
            if nth == 0 && tally.flow < FLOWS_WITH_PATHS {
                tally.evs = status.evs;
            }
        }
    }
    tally
}
