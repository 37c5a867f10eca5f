//! RoCEv2 frames: Ethernet, an optional VLAN tag, IP, UDP, the BTH and its extension headers,
//! payload, pad and ICRC.
//!
//! Parsing never panics and takes two steps, so that a corrupted packet counts as a bad ICRC
//! rather than as whatever its damaged opcode suggests: [`Datagram::parse`] finds the packet's
//! bounds, and [`Datagram::packet`] reads what the opcode promises. [`Path`](crate::Path) builds
//! frames.
//!
//! [`Pause`] and [`lldp`] are the link's own frames.

mod frame;
mod headers;
pub(crate) mod icrc;
pub mod lldp;
pub(crate) mod net;
mod opcode;
mod packet;
mod pause;

pub use frame::{Frame, FrameMut};
pub use headers::{Aeth, AtomicEth, Bth, Deth, Headers, Nak, Reth, Syndrome, rnr_delay};
pub use net::{Network, ROCE_PORT, Vlan};
pub use opcode::{Extensions, Opcode, Position, Service, Verb};
pub use packet::{Datagram, Packet, ParseError};
pub use pause::Pause;

/// The longest frame that a QP builds: a tagged IPv6 WRITE with immediate at MTU 4096.
pub const MAX_FRAME: usize = net::MAX_LEN + headers::BTH_LEN + 20 + 4096 + icrc::LEN;

/// All headers lie within this many bytes of a frame's start, and so within its first slice.
pub const MAX_HEADERS: usize = net::MAX_LEN + headers::MAX_LEN;
