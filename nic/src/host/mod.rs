//! What the kernel knows: interfaces, addresses, routes, neighbours and drivers. None of it is on
//! the packet path.

pub(crate) mod claims;
mod driver;
mod interface;
pub(crate) mod netlink;
pub(crate) mod privileges;
mod routes;

pub use driver::Driver;
pub use interface::{GidTable, Interface};
pub use routes::NextHop;
pub(crate) use routes::Routes;
