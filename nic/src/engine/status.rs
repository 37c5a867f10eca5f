//! What the engine says of itself.

use xroce_transport::{CongestionState, Counters, DcqcnParams, Gid, Lane, Nanos, PortId, Qp};
use xroce_transport::{QpState, QpType, Qpn};

use super::{Engine, PortConfig, PriorityCounters, VerbsError};

/// One QP at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its number.
    pub qpn: Qpn,
    /// Its service.
    pub qp_type: QpType,
    /// Its state.
    pub state: QpState,
    /// Its peer's address, if it is connected.
    pub peer: Option<Gid>,
    /// The port and the priority of its data, if it is connected.
    pub queue: Option<(PortId, usize)>,
    /// Where its congestion controller stands, if it has one.
    pub congestion: Option<CongestionState>,
    /// What it has counted.
    pub counters: Counters,
}

impl Engine {
    /// What the engine and all its QPs have counted. This visits every QP.
    pub fn counters(&self) -> Counters {
        let mut total = self.counters.clone();
        self.slots.iter().flatten().for_each(|slot| total += slot.qp.counters());
        total
    }

    /// What each priority of a port has counted.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn priority_counters(&self, now: Nanos, port: PortId) -> [PriorityCounters; 8] {
        self.ports[usize::from(port.0)].counters(now)
    }

    /// A port's settings, and DCQCN's parameters at its rate.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn port(&self, port: PortId) -> (&PortConfig, &DcqcnParams) {
        let port = &self.ports[usize::from(port.0)];
        (&port.config, &port.dcqcn)
    }

    /// A QP's state.
    pub fn qp_state(&self, qpn: Qpn) -> Result<QpState, VerbsError> {
        self.qp(qpn).map(Qp::state)
    }

    /// What one QP has counted.
    #[inline]
    pub fn qp_counters(&self, qpn: Qpn) -> Result<&Counters, VerbsError> {
        self.qp(qpn).map(Qp::counters)
    }

    /// All there is to say of one QP.
    pub fn qp_status(&self, now: Nanos, qpn: Qpn) -> Result<QpStatus, VerbsError> {
        self.qp(qpn).map(|qp| self.describe(now, qp))
    }

    /// The same for every QP.
    pub fn qps(&self, now: Nanos) -> impl Iterator<Item = QpStatus> + '_ {
        self.slots.iter().flatten().map(move |slot| self.describe(now, &slot.qp))
    }

    fn describe(&self, now: Nanos, qp: &Qp) -> QpStatus {
        let peer = qp.path().map(|path| path.network().destination);
        QpStatus {
            qpn: qp.qpn(),
            qp_type: qp.config().qp_type,
            state: qp.state(),
            peer,
            queue: peer.and(self.scheduler.queue_of(qp, Lane::Request)),
            congestion: qp.congestion(now),
            counters: qp.counters().clone(),
        }
    }
}
