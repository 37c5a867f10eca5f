//! What a device says of itself.

use std::time::Duration;

use xroce_transport::{Counter, Counters, DcqcnParams};

use super::{Device, Pausing, WIRE};
use crate::host::{HardwarePauses, Interface, LldpPort};
use crate::link::Link;
use crate::stat::{Part, Snapshot};
use crate::{PortConfig, PriorityCounters, QpStatus};

fn named(counters: &Counters) -> impl Iterator<Item = (&'static str, Option<u64>)> {
    counters.iter().map(|(counter, value)| (counter.name(), Some(value)))
}

fn qp_part(qp: QpStatus) -> Part {
    let mut labels = vec![("qp", qp.qpn.to_string()), ("type", qp.qp_type.to_string())];
    labels.extend(qp.peer.map(|peer| ("peer", peer.to_string())));
    labels.extend(qp.queue.map(|(_, priority)| ("priority", priority.to_string())));
    let mut part = Part::new(&labels, named(&qp.counters));
    if let Some(state) = qp.congestion {
        part.gauges
            .extend([("rate_limit_bps".into(), state.rate.bps()), ("alpha".into(), state.alpha)]);
    }
    part
}

impl Device {
    /// The engine's counters, and the frames that this host lost before the engine saw them.
    pub fn counters(&mut self) -> Counters {
        let mut counters = self.engine.counters();
        self.links.iter_mut().for_each(|link| link.count_drops(&mut counters));
        if let Ok(port) = Interface::with_index(self.port.index) {
            counters.add(Counter::HostRxNicMissed, port.missed.saturating_sub(self.port.missed));
        }
        counters
    }

    /// What each priority has counted. Where the hardware pauses, the pause counters are the
    /// NIC's since the device was opened, and cover all of its traffic.
    pub fn priorities(&self) -> [PriorityCounters; 8] {
        let mut counters = self.engine.priority_counters(self.now(), WIRE);
        if self.pausing() == Pausing::Hardware {
            HardwarePauses::of(&self.port.name, &self.driver.name)
                .fill_in(&self.pauses_at_start, &mut counters);
        }
        counters
    }

    /// The settings of its port, and DCQCN's parameters at that rate.
    pub fn settings(&self) -> (&PortConfig, &DcqcnParams) {
        self.engine.port(WIRE)
    }

    /// Who obeys and sends pause frames.
    pub fn pausing(&self) -> Pausing {
        if self.settings().0.software_pause { Pausing::Software } else { Pausing::Hardware }
    }

    /// Its LLDP agent, if it has one.
    pub fn lldp(&self) -> Option<&LldpPort> {
        self.lldp.as_ref()
    }

    /// All its counters, as `xroce stat` shows them.
    pub fn snapshot(&mut self) -> Snapshot {
        let (counters, now, (config, _)) = (self.counters(), self.now(), self.settings());
        let settings = [
            ("datapath", self.info.datapath.name().into()),
            ("link_rate", config.rate.to_string()),
            ("pausing", self.pausing().to_string()),
            ("pfc", config.qos.pfc.to_string()),
        ];
        let mut snapshot = Snapshot::new(
            "nic",
            &self.interface.name,
            Duration::from_nanos(now),
            Part::new(&settings, named(&counters)),
        );
        let part = |(priority, counters): (usize, &PriorityCounters)| {
            Part::new(&[("priority", priority.to_string())], counters.named())
        };
        snapshot.priorities = self.priorities().iter().enumerate().map(part).collect();
        snapshot.qps = self.engine.qps(now).map(qp_part).collect();
        snapshot
    }
}
