//! What a congestion controller must supply.

use super::Signal;
use crate::{NEVER, Nanos, QpType, Rate};

/// Whose traffic one instance of a controller governs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// One QP's. Such a controller gives only a rate.
    Qp,
    /// The traffic of all QPs that share a window. Such a controller may give a window for them together,
    /// and a rate for each.
    Peer,
}

/// What the rest of the NIC needs to know of a kind of controller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Properties {
    /// The name on the command line and in files.
    pub name: &'static str,
    /// The types of QP that give the controller the signals that it needs.
    pub qp_types: &'static [QpType],
    pub scope: Scope,
    /// Whether the controller depends on switches that mark packets.
    pub needs_ecn: bool,
    /// Whether the controller goes by ACKs. RC then asks for an ACK with every packet and times each,
    /// which it spares other QPs.
    pub needs_acks: bool,
    /// Whether its limits may have a rate.
    pub may_pace: bool,
}

/// What a controller allows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Limits {
    /// The rate to pace at, or `None` for the link's.
    pub rate: Option<Rate>,
    /// The bytes that may be in flight, which are never fewer than one full packet.
    pub window: Option<u64>,
}

/// Whether a signal meant anything to a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Response {
    /// The controller has taken the signal, and its limits may have changed.
    Handled,
    /// The controller has no use for such a signal.
    Ignored,
}

/// Where a controller that steers by rate stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CongestionState {
    /// The rate that the controller allows.
    pub rate: Rate,
    /// The controller's estimate of how congested the path is, from 0 to 1.
    pub alpha: f64,
}

/// What a controller shows in reports. What it does not have is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ControllerStatus {
    /// The controller's rate and alpha.
    pub rate: Option<CongestionState>,
    /// The controller's window in bytes.
    pub window: Option<u64>,
    /// The round trip without load that the controller goes by, in nanoseconds.
    pub base_rtt: Option<Nanos>,
}

/// A congestion controller. It has no clock or timer: it learns the time from its signals.
///
/// Each also has a function `new`, which takes a [`Setup`](super::Setup), and then the settings that
/// its variant of [`Congestion`](super::Congestion) carries, if that has any.
pub(crate) trait Algorithm {
    const PROPERTIES: Properties;

    /// Takes a signal.
    fn handle(&mut self, now: Nanos, signal: &Signal) -> Response;

    /// What the controller allows after its latest signal.
    fn limits(&self) -> Limits;

    /// When the rate will next change by itself. A QP that waits for its pacer sends a
    /// [`Signal::Timer`] then.
    fn next_change(&self) -> Nanos {
        NEVER
    }

    /// What the controller shows in reports.
    fn status(&self, now: Nanos) -> ControllerStatus;
}
