//! The TCP side of a test.

mod channel;
mod extension;
mod handshake;
mod script;
mod tcp;

pub use channel::{Channel, GLANCE};
pub use extension::{Farewell, Hello, MrcHello, Trouble};
pub use handshake::{Opening, PATIENCE, decode_key, encode_key, exchange_reports, greet, open};
pub use script::{Script, Step};
pub use tcp::{Listener, connect};
