//! Congestion control.
//!
//! A transport turns what it sees into [`Signal`]s. A controller takes those, and gives a rate, a
//! window or both. It enforces nothing itself: each QP's reaction point paces to the rate, and the
//! [`PeerWindow`] holds all QPs to a peer to the window.
//!
//! To add a controller, write a module with its settings and a type that implements `Algorithm`,
//! and add its line to the table in `controller.rs`. Flags, scenarios and variables then take it by
//! its name, and the property test in `tests.rs` runs it.

mod algorithm;
mod controller;
mod dcqcn;
mod notification_point;
mod nscc;
mod pacer;
mod params;
mod reaction_point;
mod setup;
mod signal;
pub mod swift;
#[cfg(test)]
mod tests;
mod window;

pub(crate) use algorithm::Response;
pub use algorithm::{CongestionState, ControllerStatus};
pub use controller::{Congestion, CongestionError, UnsuitedController};
pub(crate) use notification_point::NotificationPoint;
pub use pacer::Pacer;
pub use params::{DcqcnConfig, DcqcnParams, DcqcnVariant, Mbps, Microseconds};
pub(crate) use reaction_point::ReactionPoint;
pub use setup::PathDelay;
pub(crate) use setup::{NsccConfig, Setup};
pub use signal::{Ack, Dropped, RoundTrip, Signal};
pub(crate) use window::Flight;
pub use window::{PeerWindow, PeerWindows, QueueId, Reservation, WindowId};
pub(crate) use window::{RESERVATION_TURN, WindowKey};
