//! The manager's messages that have yet to leave.
//!
//! QP 1 has no flow control, and its receive queue is short: a burst of thousands would mostly be
//! lost, and each loss costs a timeout of seconds. So a peer gets a window of messages. A place in
//! it is free again when the peer says anything about that connection, or after a short time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Body, MAX_IDS, Message};
use crate::{Gid, NEVER, Nanos, Path};

/// The messages that a peer may have in its queue.
const WINDOW: usize = 64;
/// A peer that has not answered by now is taken to have read the message, or to have lost it.
const HOLD: Nanos = 20_000_000;

#[derive(Debug, Default)]
struct Peer {
    waiting: VecDeque<(Path, Message)>,
    /// The window's places that are taken: until when, and by which of our connections.
    held: VecDeque<(Nanos, u32)>,
    /// Its entry in `Outbox::turns`.
    turn: Nanos,
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Answers, which the peer's own messages pace.
    answers: VecDeque<(Path, Message)>,
    peers: BTreeMap<[u8; 16], Peer>,
    /// When each peer can next be sent to, or forgotten.
    turns: BTreeSet<(Nanos, [u8; 16])>,
    len: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// When [`pop`](Self::pop) next has something to do.
    pub fn deadline(&self) -> Nanos {
        let turn = self.turns.first().map_or(NEVER, |(time, _)| *time);
        if self.answers.is_empty() { turn } else { 0 }
    }

    /// Adds the answer to a message that has just come. What finds no room is lost like any other.
    pub fn push_answer(&mut self, path: Path, message: Message) {
        if self.len < MAX_IDS {
            self.len += 1;
            self.answers.push_back((path, message));
        }
    }

    /// Adds a message of this end's own accord.
    pub fn push(&mut self, path: Path, message: Message) {
        // An RTU or a SIDR REP is never answered, so it would hold its place for the whole time.
        if matches!(message.body, Body::Ready | Body::Resolved(..)) {
            return self.push_answer(path, message);
        }
        if self.len < MAX_IDS {
            let address = path.network().destination.0;
            self.len += 1;
            self.peers.entry(address).or_default().waiting.push_back((path, message));
            self.schedule(address);
        }
    }

    /// Notes that a peer has spoken about one of our connections.
    pub fn note_heard(&mut self, from: Gid, connection: u32) {
        if let Some(peer) = self.peers.get_mut(&from.0) {
            peer.held.retain(|(_, holder)| *holder != connection);
            self.schedule(from.0);
        }
    }

    /// Takes the next message that may leave.
    pub fn pop(&mut self, now: Nanos) -> Option<(Path, Message)> {
        let mut next = self.answers.pop_front();
        while next.is_none() {
            let &(_, address) = self.turns.first().filter(|(time, _)| *time <= now)?;
            let peer = self.peers.get_mut(&address)?;
            while peer.held.pop_front_if(|(until, _)| *until <= now).is_some() {}
            if peer.held.len() < WINDOW {
                next = peer.waiting.pop_front();
                peer.held.extend(next.as_ref().map(|(_, message)| (now + HOLD, message.local)));
            }
            self.schedule(address);
        }
        self.len -= 1;
        next
    }

    fn schedule(&mut self, address: [u8; 16]) {
        let Some(peer) = self.peers.get_mut(&address) else { return };
        self.turns.remove(&(peer.turn, address));
        let turn = match peer.waiting.is_empty() {
            true => peer.held.back().map(|(until, _)| *until),
            false if peer.held.len() < WINDOW => Some(0),
            false => peer.held.front().map(|(until, _)| *until),
        };
        match turn {
            Some(turn) => {
                peer.turn = turn;
                self.turns.insert((turn, address));
            }
            None => drop(self.peers.remove(&address)),
        }
    }
}
