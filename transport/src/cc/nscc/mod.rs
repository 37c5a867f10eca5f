//! NSCC, Ultra Ethernet's sender-based congestion control, which MRC 1.0 adopts in 8.2. It gives a
//! window, from the marks and the queueing delay that SACKs report.
//!
//! The [`published`] rules take all delay for a queue's. That holds in hardware, where `jitter` is
//! 0. A software host adds more delay than any switch can, and follows the [`software`] rules.

mod cwnd;
mod model;
mod published;
mod software;

use published::Published;
use software::Software;

use super::algorithm::{Algorithm, ControllerStatus, Limits, Properties, Response, Scope};
use super::{RoundTrip, Setup, Signal};
use crate::{Nanos, QpType};

/// The controller of one window, under one of the two sets of rules.
#[derive(Debug)]
pub(super) enum Nscc {
    Published(Published),
    Software(Software),
}

impl Nscc {
    pub fn new(setup: &Setup) -> Self {
        match setup.jitter() {
            0 => Self::Published(Published::new(setup)),
            _ => Self::Software(Software::new(setup)),
        }
    }
}

impl Algorithm for Nscc {
    const PROPERTIES: Properties = Properties {
        name: "nscc",
        // Only MRC's SACKs say which packets were marked.
        qp_types: &[QpType::Mrc],
        scope: Scope::Peer,
        needs_ecn: true,
        needs_acks: true,
        may_pace: false,
    };

    #[inline]
    fn handle(&mut self, now: Nanos, signal: &Signal) -> Response {
        let probe = |rtt: &Nanos| RoundTrip { rtt: *rtt, size: 0 };
        // MRC 1.0, table 8-2 has the events.
        match (self, signal) {
            (Self::Published(rules), Signal::Ack(ack)) => rules.handle_ack(now, ack),
            (Self::Published(rules), Signal::Trim(packet)) => rules.handle_trim(now, packet),
            (Self::Published(rules), Signal::Loss(packet)) => rules.handle_loss(packet.size),
            (Self::Published(rules), Signal::BaseRtt(rtt)) => rules.update_base(probe(rtt)),
            (Self::Software(rules), Signal::Ack(ack)) => rules.handle_ack(ack),
            (Self::Software(rules), Signal::Trim(packet)) => rules.handle_trim(packet),
            (Self::Software(rules), Signal::Loss(packet)) => rules.handle_loss(packet.size),
            (Self::Software(rules), Signal::BaseRtt(rtt)) => rules.update_base(probe(rtt)),
            (_, Signal::Sent { .. } | Signal::Cnp | Signal::Timer) => return Response::Ignored,
        }
        Response::Handled
    }

    #[inline]
    fn limits(&self) -> Limits {
        let bytes = match self {
            Self::Published(rules) => rules.cwnd.get(),
            Self::Software(rules) => rules.cwnd.get(),
        };
        // The signed conversion is one instruction.
        Limits { rate: None, window: Some(bytes as i64 as u64) }
    }

    fn status(&self, _now: Nanos) -> ControllerStatus {
        let base_rtt = match self {
            Self::Published(rules) => rules.path.base_rtt,
            Self::Software(rules) => rules.path.base_rtt,
        };
        ControllerStatus { rate: None, window: self.limits().window, base_rtt }
    }
}
