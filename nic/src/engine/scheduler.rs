//! Chooses which QP fills a port's next frame.
//!
//! ACKs go first. Everything else is served round-robin at two levels: groups take turns on a
//! port, and QPs take turns in a group. The RC requesters toward one peer form a group, which
//! stops while its window is full. Responses, UC and UD form one more, which never stops.

use std::collections::{HashMap, VecDeque};

use xroce_transport::{Gid, Lane, PortId, Qp};

/// The packets that a QP may send in a row. The last asks for an ACK.
const TURN: u32 = 16;

#[derive(Debug)]
struct Group {
    port: PortId,
    peer: Option<Gid>,
    members: usize,
    window: u32,
    in_flight: u32,
    ready: VecDeque<(u16, Lane)>,
    /// It is in its port's queue.
    listed: bool,
}

impl Group {
    fn new(port: PortId, peer: Option<Gid>) -> Self {
        let ready = VecDeque::new();
        Self { port, peer, members: 0, window: u32::MAX, in_flight: 0, ready, listed: false }
    }

    #[inline]
    fn can_send(&self) -> bool {
        !self.ready.is_empty() && self.in_flight < self.window
    }
}

#[derive(Debug)]
struct Port {
    acks: VecDeque<u16>,
    groups: VecDeque<usize>,
    /// The group without a window.
    unmetered: usize,
    /// What is left of the current turn.
    turn: u32,
}

/// The scheduler's record of one QP.
#[derive(Debug, Default)]
pub(super) struct Ticket {
    group: Option<usize>,
    /// What its group counts for it.
    in_flight: u32,
    /// Whether each lane is waiting in a queue.
    queued: [bool; 3],
}

/// The right to send one packet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    pub index: u16,
    pub lane: Lane,
    /// The QP's turn ends with this packet.
    pub last: bool,
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    ports: Vec<Port>,
    groups: Vec<Group>,
    by_peer: HashMap<(PortId, Gid), usize>,
    free_groups: Vec<usize>,
}

impl Scheduler {
    pub fn add_port(&mut self, id: PortId) {
        let (acks, groups) = (VecDeque::new(), VecDeque::new());
        self.ports.push(Port { acks, groups, unmetered: self.groups.len(), turn: TURN });
        self.groups.push(Group::new(id, None));
    }

    /// Puts a requester in its peer's group, whose window is the least that any member gave.
    pub fn join(&mut self, ticket: &mut Ticket, (port, peer): (PortId, Gid), window: u32) {
        let id = *self.by_peer.entry((port, peer)).or_insert_with(|| {
            let group = Group::new(port, Some(peer));
            let id = self.free_groups.pop().unwrap_or(self.groups.len());
            match self.groups.get_mut(id) {
                Some(free) => *free = group,
                None => self.groups.push(group),
            }
            id
        });
        let group = &mut self.groups[id];
        group.members += 1;
        group.window = group.window.min(window);
        ticket.group = Some(id);
    }

    /// Forgets a QP.
    pub fn leave(&mut self, index: u16, ticket: &mut Ticket) {
        let Ticket { group, in_flight, queued } = std::mem::take(ticket);
        if queued.contains(&true) {
            self.ports.iter_mut().for_each(|port| port.acks.retain(|other| *other != index));
            for id in self.ports.iter().map(|port| port.unmetered).chain(group) {
                self.groups[id].ready.retain(|(other, _)| *other != index);
            }
        }
        let Some(id) = group else { return };
        let group = &mut self.groups[id];
        group.in_flight -= in_flight;
        group.members -= 1;
        if let (0, Some(peer)) = (group.members, group.peer) {
            self.by_peer.remove(&(group.port, peer));
            self.ports[usize::from(group.port.0)].groups.retain(|other| *other != id);
            self.free_groups.push(id);
        }
        self.list(id);
    }

    /// Catches up with whatever just happened to a QP.
    #[inline]
    pub fn update(&mut self, index: u16, ticket: &mut Ticket, qp: &Qp) {
        for lane in [Lane::Ack, Lane::Response, Lane::Request] {
            if !ticket.queued[lane as usize]
                && let Some(port) = qp.wants(lane)
            {
                ticket.queued[lane as usize] = true;
                let port = &mut self.ports[usize::from(port.0)];
                let id = match lane {
                    Lane::Ack => {
                        port.acks.push_back(index);
                        continue;
                    }
                    Lane::Response => port.unmetered,
                    Lane::Request => ticket.group.unwrap_or(port.unmetered),
                };
                self.groups[id].ready.push_back((index, lane));
                self.list(id);
            }
        }
        if let Some(id) = ticket.group {
            let before = std::mem::replace(&mut ticket.in_flight, qp.in_flight());
            let group = &mut self.groups[id];
            group.in_flight = group.in_flight - before + ticket.in_flight;
            self.list(id);
        }
    }

    #[inline]
    fn list(&mut self, id: usize) {
        let group = &mut self.groups[id];
        if !group.listed && group.can_send() {
            group.listed = true;
            self.ports[usize::from(group.port.0)].groups.push_back(id);
        }
    }

    /// Who sends next on `port`. Follow a grant with [`served`](Self::served).
    #[inline]
    pub fn next(&mut self, port: PortId) -> Option<Grant> {
        let port = &mut self.ports[usize::from(port.0)];
        if let Some(&index) = port.acks.front() {
            return Some(Grant { index, lane: Lane::Ack, last: true });
        }
        loop {
            let group = &mut self.groups[*port.groups.front()?];
            if let Some(&(index, lane)) = group.ready.front().filter(|_| group.can_send()) {
                let last = port.turn == 1 || group.in_flight + 1 == group.window;
                return Some(Grant { index, lane, last });
            }
            group.listed = false;
            port.groups.pop_front();
        }
    }

    /// Ends a grant. `more` says whether the lane has another packet for this port.
    #[inline]
    pub fn served(&mut self, port: PortId, grant: Grant, ticket: &mut Ticket, more: bool) {
        let port = &mut self.ports[usize::from(port.0)];
        if grant.lane == Lane::Ack {
            port.acks.pop_front();
        } else if more && !grant.last {
            port.turn -= 1;
            return;
        } else if let Some(id) = port.groups.pop_front() {
            port.turn = TURN;
            self.groups[id].ready.pop_front();
            self.groups[id].listed = false;
            self.list(id);
        }
        ticket.queued[grant.lane as usize] = false;
    }

    /// Whether any port may have something to send.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.ports.iter().any(|port| !port.acks.is_empty() || !port.groups.is_empty())
    }
}
