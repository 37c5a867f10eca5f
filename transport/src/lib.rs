//! RoCEv2's wire formats and protocol state, with no I/O, clock, thread or `unsafe`.
//!
//! The layers, from the bottom:
//!
//! - [`wire`] parses and builds frames, and computes their ICRC.
//! - [`Path`] is a port plus the prebuilt Ethernet, IP and UDP headers of one flow.
//! - [`Qp`] is a queue pair. Packets go in through [`Qp::handle_packet`], come out through
//!   [`Qp::poll_transmit`], and its one timer is [`Qp::deadline`].
//! - [`Host`] is what a QP needs from the NIC around it: memory and completion queues.

#![forbid(unsafe_code)]

mod counters;
mod host;
mod path;
mod placement;
mod psn;
mod qp;
mod queue;
mod rc;
mod segment;
mod types;
mod unreliable;
pub mod wire;
mod work;

pub use counters::{Counter, CounterKind, Counters};
pub use host::{Access, CqId, Event, Host, MemoryFault, PdId, SrqId};
pub use path::{Flow, Path, PortId};
pub use psn::Psn;
pub use qp::{
    Lane, Qp, QpConfig, QpError, QpState, QpType, ReceiveParams, Remote, SendParams, Transition,
    limits,
};
pub use queue::{Receive, ReceiveQueue};
pub use types::{Gid, Mac, Mtu, NEVER, Nanos, Qpn};
pub use work::{
    Completion, CompletionKind, Data, Operation, PostError, RemoteAddress, SendRequest, Sge,
    Status, UdDestination,
};
