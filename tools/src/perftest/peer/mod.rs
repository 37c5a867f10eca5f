//! The handshake around a test, over TCP or over RDMA.

mod channel;
mod extension;
mod handshake;
mod lobby;
pub mod relay;
mod script;
mod tcp;

pub use channel::{Channel, GLANCE, check_patience};
pub use extension::{Farewell, Hello, LengthFlags, MrcHello, Notice, Trouble};
pub use handshake::{Opening, PATIENCE, exchange_reports, greet, open};
pub use lobby::Lobby;
pub use relay::{Port, next_event, request};
pub use script::{Script, Step};
pub use tcp::{SMALL_SEGMENTS, connect};
