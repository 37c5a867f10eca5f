//! The connection manager's port numbers, which the processes of a network namespace share.

use xroce_transport::cm::{Owner, PortSpace};

use super::claims::{self, Claim};
use crate::Error;

/// Linux's range for ports that nobody chose.
const EPHEMERAL: std::ops::Range<u16> = 32768..61000;

fn name(space: PortSpace, port: u16) -> String {
    format!("cm/{:x}/{port}", space as u16)
}

/// Keeps a port from other processes until it is dropped.
#[derive(Debug)]
pub struct CmPort {
    /// Its number.
    pub number: u16,
    _claim: Claim,
}

impl CmPort {
    /// Takes a port, or for 0 any that is free.
    pub fn claim(space: PortSpace, port: u16) -> Result<Self, Error> {
        let start = getrandom::u32().unwrap_or(0) as usize % EPHEMERAL.len();
        let any = EPHEMERAL.cycle().skip(start).take(EPHEMERAL.len());
        for number in any.filter(|_| port == 0).chain(Some(port).filter(|port| *port != 0)) {
            if let Some(_claim) = claims::claim(&name(space, number))? {
                return Ok(Self { number, _claim });
            }
        }
        Err(Error::PortInUse(port))
    }
}

/// Whether some process would answer for this owner.
pub(crate) fn exists(owner: Owner) -> bool {
    match owner {
        Owner::Port(space, port) => claims::is_listed(&listening(space, port)),
        Owner::Block(block) => claims::is_listed(&format!("qpn/{block}")),
        Owner::Nobody => false,
    }
}

fn listening(space: PortSpace, port: u16) -> String {
    name(space, port) + "/listening"
}

/// Tells other processes that a listener has a port, until it is dropped. Without this they refuse
/// its requests.
#[derive(Debug)]
pub struct Listening {
    _claim: Claim,
}

impl Listening {
    /// Says so for a port that this process has.
    pub fn announce(space: PortSpace, port: u16) -> Result<Self, Error> {
        claims::claim(&listening(space, port))?
            .map(|_claim| Self { _claim })
            .ok_or(Error::PortInUse(port))
    }
}
