//! The receive queue, which is a QP's own or is shared by several.

use super::ring::{Ring, Rows};
use crate::{PdId, PostError, Sge};

/// A receive that has left its queue and is being filled.
#[derive(Debug)]
pub struct Receive {
    pub(super) id: u64,
    /// The domain of the queue that the receive came from.
    pub(super) pd: PdId,
    pub(super) sges: Vec<Sge>,
    /// How many bytes the list holds.
    pub(super) capacity: u64,
}

impl Receive {
    /// An empty receive, with room for a list of `max_sge` pieces.
    pub(super) fn new(pd: PdId, max_sge: usize) -> Self {
        Self {
            id: 0,
            pd,
            sges: Vec::with_capacity(max_sge),
            capacity: 0,
        }
    }
}

/// A receive that waits in its queue.
#[derive(Clone, Copy, Debug, Default)]
struct Posted {
    id: u64,
    /// The length of the receive's list.
    sges: usize,
}

/// Posted receives: a QP's own, or a shared queue's.
#[derive(Debug)]
pub struct ReceiveQueue {
    pd: PdId,
    ring: Ring,
    entries: Vec<Posted>,
    sges: Rows<Sge>,
    /// A shared queue raises an event when it has fewer receives than this.
    pub limit: usize,
}

impl ReceiveQueue {
    /// A queue for `depth` receives into memory of `pd`, each of up to `max_sge` pieces.
    pub fn new(pd: PdId, depth: usize, max_sge: usize) -> Self {
        let ring = Ring::new(depth);
        Self {
            pd,
            entries: vec![Posted::default(); ring.rows()],
            sges: Rows::new(ring.rows(), max_sge),
            ring,
            limit: 0,
        }
    }

    /// How many receives the queue holds.
    #[inline]
    pub fn posted(&self) -> usize {
        self.ring.used()
    }

    /// The domain that the receives' memory must belong to.
    pub fn pd(&self) -> PdId {
        self.pd
    }

    /// Adds a receive.
    #[inline]
    pub fn post(&mut self, id: u64, sges: &[Sge]) -> Result<(), PostError> {
        if sges.len() > self.sges.width {
            return Err(PostError::TooManySges(self.sges.width));
        }
        let row = self.ring.push()?;
        self.entries[row] = Posted { id, sges: sges.len() };
        self.sges.set(row, sges);
        Ok(())
    }

    /// Moves the oldest receive to `into`. Returns false if there is none.
    #[inline]
    pub fn take(&mut self, into: &mut Receive) -> bool {
        let Some(row) = self.ring.pop() else { return false };
        let posted = self.entries[row];
        let sges = self.sges.get(row, posted.sges);
        into.id = posted.id;
        into.pd = self.pd;
        into.capacity = sges.iter().map(|sge| u64::from(sge.len)).sum();
        into.sges.clear();
        into.sges.extend_from_slice(sges);
        true
    }

    /// Forgets every receive.
    pub(super) fn clear(&mut self) {
        self.ring.clear();
    }
}
