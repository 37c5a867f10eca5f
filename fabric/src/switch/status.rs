//! What a switch says of itself.

use std::time::Duration;

use xroce_nic::Nanos;
use xroce_nic::stat::{Part, Snapshot};

use super::Switch;
use super::counters::{Count, Counts};

impl Switch {
    /// One counter of one priority of a port.
    ///
    /// # Panics
    /// If there is no such port or priority.
    pub fn count(&self, now: Nanos, (port, priority): (usize, usize), count: Count) -> u64 {
        self.ports[port].counts(now, priority)[count]
    }

    /// All its counters, as `xroce stat` shows them. Queues that have counted nothing are left out.
    pub fn snapshot(&self, now: Nanos) -> Snapshot {
        let (mut ports, mut queues, mut total) = (Vec::new(), Vec::new(), Counts::default());
        for port in &self.ports {
            let mut sum = Counts::default();
            for (priority, queue) in port.queues.iter().enumerate() {
                let counts = port.counts(now, priority);
                sum = sum.plus(&counts);
                if counts != Counts::default() || queue.bytes > 0 {
                    let mut part = Part::new(
                        &[("port", port.name.clone()), ("priority", priority.to_string())],
                        counts.named(),
                    );
                    part.gauges.extend([
                        ("queue_bytes".into(), queue.bytes as f64),
                        ("peak_queue_bytes".into(), queue.peak as f64),
                    ]);
                    queues.push(part);
                }
            }
            let mut part = Part::new(&[("port", port.name.clone())], sum.named());
            let peak = port.queues.iter().map(|queue| queue.peak).max().unwrap_or(0);
            let gauges = [
                ("rate_bps", port.cable.rate.bps()),
                ("up", port.is_up().into()),
                ("peak_queue_bytes", peak as f64),
            ];
            part.gauges.extend(gauges.map(|(name, value)| (name.into(), value)));
            ports.push(part);
            total = total.plus(&sum);
        }
        let mut device = Part::new(&[("pfc", self.policy.qos.pfc.to_string())], total.named());
        device.gauges.insert("buffer_bytes".into(), self.buffer.used as f64);
        for (name, time) in
            [("first_mark_seconds", self.first_mark), ("first_pause_seconds", self.first_pause)]
        {
            device.gauges.extend(
                time.map(|time| (name.into(), time.saturating_sub(self.epoch) as f64 / 1e9)),
            );
        }
        let mut snapshot = Snapshot::new("switch", &self.name, Duration::from_nanos(now), device);
        (snapshot.ports, snapshot.priorities) = (ports, queues);
        snapshot
    }
}
