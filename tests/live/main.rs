//! End-to-end tests: the `xroce` binary between network namespaces, against Soft-RoCE, and against
//! other people's captures and decoders.

#[macro_use]
mod rig;

mod captures;
mod datapaths;
mod errors;
mod filter;
mod guest;
mod network;
mod soft_roce;
mod tools;
