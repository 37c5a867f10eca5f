//! Lets a frame into an egress queue, or trims it, or drops it.

use xroce_transport::wire::Csig;
use xroce_transport::wire::Ecn::NotEct;
use xroce_transport::{Class, Nanos};

use super::Switch;
use super::places::{Origin, PriorityGroup, QueueId};
use super::policy::{ClassMtu, Trimming};
use super::port::QueuedFrame;
use crate::counters::Count;
use crate::frame::Headers;

impl Switch {
    /// Puts a frame in its priority's queue at `port`, or counts why it cannot.
    #[inline]
    pub(super) fn enqueue(&mut self, now: Nanos, origin: Origin, port: usize, mut frame: Vec<u8>) {
        let queue = QueueId { port, priority: origin.priority };
        let depth = self.ports[port].queues[queue.priority].bytes;
        let group = self.lossless_group(origin);
        let is_lossy = group.is_none();
        if let Some(reason) = self.refusal(queue, &frame) {
            self.count_at(queue, reason);
            return;
        }
        if self.drops_in_place_of_marks(port, is_lossy, &frame) && self.is_congested(queue, depth) {
            self.count_at(queue, Count::DropWred);
            return;
        }
        if is_lossy && let Some(class) = self.trim_if_full(port, depth, &mut frame) {
            self.count_at(queue, Count::Trimmed);
            let priority = self.trimmed_priority(port, class);
            self.enqueue(now, Origin { priority, ..origin }, port, frame);
            return;
        }
        if !self.take_room(origin, port, depth, frame.len() as u64) {
            return;
        }
        if self
            .port_policy(port)
            .ecn
            .is_some_and(|ecn| ecn.on_enqueue && !ecn.drop)
        {
            self.mark(now, queue, depth, &mut frame);
        }
        self.ports[port].push(queue.priority, QueuedFrame { frame, group, since: now });
        self.woken.push(port);
    }

    /// Why a queue refuses a frame however empty it is, if it does.
    #[inline]
    fn refusal(&self, queue: QueueId, frame: &[u8]) -> Option<Count> {
        if let Some(reason) = self.ports[queue.port].discards(queue.priority) {
            return Some(reason);
        }
        let ClassMtu { priorities, mtu } = self.port_policy(queue.port).class_mtu?;
        let is_too_long = priorities.has(queue.priority)
            && Headers::ip_of(frame).is_some_and(|ip| frame.len() - ip.start > mtu);
        is_too_long.then_some(Count::DropBadFrame)
    }

    /// Whether WRED at `port` drops this frame when it finds its queue congested.
    #[inline]
    fn drops_in_place_of_marks(&self, port: usize, is_lossy: bool, frame: &[u8]) -> bool {
        let Some(ecn) = &self.port_policy(port).ecn else {
            return false;
        };
        let is_not_ect = || Headers::ip_of(frame).is_none_or(|ip| ip.traffic_class.ecn() == NotEct);
        ecn.drop || (ecn.drop_not_ect && is_lossy && is_not_ect())
    }

    /// The priority group that a frame counts against, if it is lossless.
    #[inline]
    pub(super) fn lossless_group(&self, origin: Origin) -> Option<PriorityGroup> {
        let port = origin.port?;
        let is_lossless = self.ports[port].qos.pfc.has(origin.priority);
        is_lossless.then(|| PriorityGroup::new(port, origin.priority))
    }

    /// Takes room in the buffer for a frame of `len` bytes that joins `depth` bytes for `port`.
    /// Returns false, and counts the frame's drop, if there is none.
    #[inline]
    pub(super) fn take_room(&mut self, origin: Origin, port: usize, depth: u64, len: u64) -> bool {
        let priority = origin.priority;
        let Some(group) = self.lossless_group(origin) else {
            let is_admitted = self.buffer.admit_lossy(depth, len);
            if !is_admitted {
                self.count_at(QueueId { port, priority }, Count::DropQueueFull);
            }
            return is_admitted;
        };
        let is_admitted = if origin.was_resequenced {
            self.buffer.admit_resequenced(group, len);
            true
        } else {
            self.buffer.admit_lossless(group, len)
        };
        self.update_pauses(group.port());
        if !is_admitted {
            self.count_at(QueueId { port: group.port(), priority }, Count::DropHeadroom);
        }
        is_admitted
    }

    /// Gives back the room of a frame that leaves the switch or is dropped.
    #[inline]
    pub(super) fn release_room(&mut self, queued: &QueuedFrame) {
        let len = queued.frame.len() as u64;
        match queued.group {
            Some(group) => {
                self.buffer.release_lossless(group, len);
                self.update_pauses(group.port());
            }
            None => self.buffer.release_lossy(len),
        }
    }

    /// Has an ingress port pause just those priorities that the buffer holds too much of.
    #[inline]
    fn update_pauses(&mut self, port: usize) {
        let to_pause = self.buffer.past_xoff(port);
        let sender = &mut self.ports[port].pause_sender;
        if to_pause != sender.wanted() {
            sender.want(to_pause);
            self.woken.push(port);
        }
    }

    /// Trims a lossy frame that finds its queue at `port` full, if it may be trimmed, and returns
    /// its new class.
    #[inline]
    fn trim_if_full(&self, port: usize, depth: u64, frame: &mut Vec<u8>) -> Option<Class> {
        let trimming = self.port_policy(port).trimming.as_ref()?;
        let len = frame.len() as u64;
        let is_full = trimming.threshold.is_some_and(|most| depth + len > most)
            || !self.buffer.has_lossy_room(depth, len);
        if !is_full || frame.len() <= trimming.size {
            return None;
        }
        let is_last_hop = self.ports[port].is_bridged();
        let dscp = if is_last_hop {
            trimming.last_hop_dscp
        } else {
            trimming.dscp
        };
        trim(trimming, dscp, frame)
    }

    /// The priority of the queue at `port` that a trimmed packet of `class` joins.
    fn trimmed_priority(&self, port: usize, class: Class) -> usize {
        // A map that an override gives to one port is only for the frames that come in there.
        if self.port_policy(port).qos.map == self.policy.qos.map {
            self.ports[port].qos.map.priority(class)
        } else {
            self.policy.qos.map.priority(class)
        }
    }
}

/// Cuts a frame short and gives it `dscp`, if its own DSCP allows that. Returns its new class.
///
/// The size and the new DSCP are the switch's settings, as in SAI (`saiswitch.h`,
/// `SAI_SWITCH_ATTR_PACKET_TRIM_SIZE` and `_DSCP_VALUE`).
fn trim(trimming: &Trimming, dscp: u8, frame: &mut Vec<u8>) -> Option<Class> {
    let headers = Headers::parse(frame)?;
    let ip = headers.ip?;
    let is_trimmable = trimming.trimmable & (1 << ip.traffic_class.dscp()) != 0;
    if !is_trimmable || ip.end > trimming.size {
        return None;
    }
    let traffic_class = ip.traffic_class.with_dscp(dscp);
    frame.truncate(trimming.size);
    ip.set_traffic_class(frame, traffic_class);
    headers.update_csig(frame, |tag| Csig { frozen: true, ..tag });
    if trimming.correct_length {
        ip.fit_length(frame);
    }
    Some(Class {
        traffic_class: traffic_class.byte(),
        ..headers.class()
    })
}
