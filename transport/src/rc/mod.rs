//! The reliable connection: go-back-N, with the two directions of a QP kept apart.

mod requester;
mod responder;

pub(crate) use requester::Requester;
pub(crate) use responder::Responder;
