//! A shared-buffer, output-queued switch, as a step function.
//!
//! Frames go in through [`Switch::receive`]. Each port is then [`serviced`](Switch::service) when
//! it has been [`woken`](Switch::next_woken), and again by the deadline that this returns.
//!
//! Ports are bridged, in one domain that learns addresses and carries any VLAN, or routed to
//! another switch. Frames for the switch's own Ethernet address are routed.

mod buffer;
mod counters;
mod fast_cnp;
mod gateway;
mod headers;
mod policy;
mod port;
mod routes;
mod srv6;
mod status;

use std::collections::HashMap;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use xroce_nic::wire::Pause;
use xroce_nic::wire::lldp::Lldp;
use xroce_nic::{Class, Gid, Mac, Nanos};

pub use counters::Count;
pub(crate) use headers::complete_checksum;
pub use policy::{Balancing, Ecn, FastCnp, Pfc, Policy, PortSpec, Rewrite, SwitchSpec};
pub use policy::{Trimming, Watchdog};
pub use routes::Route;
pub(crate) use routes::mix;
pub use srv6::{ADJACENCY, DECAPSULATE};

use buffer::Buffer;
use fast_cnp::Sessions;
use gateway::Gateway;
use headers::{Headers, Ip};
use port::{Entry, Port};
use routes::Routes;
use srv6::{Srv6, Step};

const MAX_STATIONS: usize = 1 << 16;
/// How long a live neighbour may take to obey a pause, since it may have to wait for a core.
const LIVE_RESPONSE: Nanos = 100_000_000;

/// Where a frame came from, and the priority that it was given there.
#[derive(Clone, Copy, Debug)]
struct Origin {
    /// `None` for the switch's own frames.
    port: Option<usize>,
    priority: usize,
}

/// A switch.
#[derive(Debug)]
pub struct Switch {
    name: String,
    mac: Mac,
    policy: Policy,
    ports: Vec<Port>,
    buffer: Buffer,
    /// The port of each VLAN's Ethernet addresses.
    stations: HashMap<(u16, Mac), usize>,
    gateway: Gateway,
    routes: Routes,
    srv6: Option<Srv6>,
    sessions: Option<Sessions>,
    woken: Vec<usize>,
    rng: ChaCha8Rng,
    epoch: Nanos,
    first_mark: Option<Nanos>,
    first_pause: Option<Nanos>,
}

impl Switch {
    /// A switch with empty tables. Its faults wait for [`start_schedule`](Self::start_schedule).
    pub fn new(spec: &SwitchSpec) -> Self {
        let response = if spec.live { LIVE_RESPONSE } else { 0 };
        let in_flight = spec.ports.iter().map(|port| port.rate.bytes_in(2 * port.delay + response));
        Self {
            name: spec.name.clone(),
            mac: spec.mac,
            policy: spec.policy.clone(),
            ports: (0..spec.ports.len())
                .map(|index| Port::new(spec, index, mix(spec.seed, index as u64)))
                .collect(),
            buffer: Buffer::new(&spec.policy, in_flight),
            stations: HashMap::new(),
            gateway: Gateway::new(spec.mac, spec.gateways.clone(), spec.loopbacks.clone()),
            routes: Routes::new(&spec.policy, (spec.seed, spec.tier)),
            srv6: Srv6::new(spec),
            sessions: spec.policy.fast_cnp.map(Sessions::new),
            woken: (0..spec.ports.len()).collect(),
            rng: ChaCha8Rng::seed_from_u64(spec.seed),
            epoch: 0,
            first_mark: None,
            first_pause: None,
        }
    }

    /// Has its links' faults count their times from `epoch`.
    pub fn start_schedule(&mut self, epoch: Nanos) {
        (self.epoch, self.woken) = (epoch, (0..self.ports.len()).collect());
        self.ports.iter_mut().for_each(|port| port.cable.start_schedule(epoch));
    }

    /// Replaces its routes to other switches.
    pub fn set_routes(&mut self, routes: Vec<Route>) {
        self.routes.replace(routes);
    }

    /// Teaches it a host, which saves flooding and ARP.
    pub fn add_host(&mut self, port: usize, mac: Mac, addresses: &[Gid]) {
        self.stations.insert((0, mac), port);
        self.ports[port].host = Some(mac);
        addresses.iter().for_each(|address| self.gateway.learn(0, *address, mac));
    }

    /// Tells it whether a port's real interface has a link.
    pub fn set_carrier(&mut self, port: usize, carrier: bool) {
        self.ports[port].carrier = carrier;
        self.woken.push(port);
    }

    /// Counts frames that were lost around a port, outside the model.
    pub(crate) fn add_count(&mut self, port: usize, count: Count, amount: u64) {
        self.ports[port].count(0, count, amount as usize);
    }

    /// What a port's neighbour advertises.
    pub fn neighbour(&self, port: usize) -> Option<&Lldp> {
        self.ports[port].lldp.neighbour()
    }

    /// A port that needs service now, whatever its deadline was.
    #[inline]
    pub fn next_woken(&mut self) -> Option<usize> {
        self.woken.pop()
    }

    /// Takes a frame that has arrived whole on a port.
    pub fn receive(&mut self, now: Nanos, index: usize, frame: Vec<u8>) {
        let port = &mut self.ports[index];
        let Some(headers) = Headers::parse(&frame) else {
            return port.count(0, Count::DropBadFrame, 1);
        };
        // The link's own protocols end here.
        if let Some(pause) = Pause::parse(&frame) {
            port.handle_pause(now, &pause);
            return self.woken.push(index);
        } else if let [0x01, 0x80, 0xc2, 0, 0, 0..0x10] = headers.destination.0 {
            Lldp::parse(&frame).into_iter().for_each(|lldp| port.lldp.handle(now, lldp));
            port.follow_lldp();
            return self.woken.push(index);
        }
        let origin = Origin { port: Some(index), priority: port.qos.map.priority(headers.class()) };
        port.count(origin.priority, Count::RxPackets, 1);
        port.count(origin.priority, Count::RxBytes, frame.len());
        if port.router.is_none() && headers.source.0[0] & 1 == 0 {
            port.host = Some(headers.source);
            if self.stations.len() >= MAX_STATIONS {
                self.stations.clear();
            }
            self.stations.insert((headers.vlan(), headers.source), index);
        }
        if let (Some(sessions), Some(ip)) = (&mut self.sessions, &headers.ip) {
            sessions.observe(ip);
        }
        self.forward(now, origin, &headers, frame);
        while let Some(frame) = self.gateway.outbox.pop() {
            self.originate(now, frame);
        }
    }

    /// Sends a frame of the switch's own.
    fn originate(&mut self, now: Nanos, frame: Vec<u8>) {
        let Some(headers) = Headers::parse(&frame) else { return };
        let origin = Origin { port: None, priority: self.policy.qos.map.priority(headers.class()) };
        self.forward(now, origin, &headers, frame);
    }

    #[inline]
    fn forward(&mut self, now: Nanos, origin: Origin, headers: &Headers, frame: Vec<u8>) {
        let bridged = origin.port.is_none_or(|port| self.ports[port].router.is_none());
        let (ours, group) = (headers.destination == self.mac, headers.destination.0[0] & 1 == 1);
        match headers.ip {
            Some(ip) if ours && !self.gateway.owns(ip.destination) => {
                self.route(now, origin, &ip, frame)
            }
            _ if ours => self.gateway.handle(now, headers, &frame),
            _ if bridged => {
                if group && origin.port.is_some() {
                    self.gateway.handle(now, headers, &frame);
                }
                self.bridge(now, origin, (headers.vlan(), headers.destination), frame);
            }
            _ => self.drop_unroutable(origin),
        }
    }

    fn drop_unroutable(&mut self, origin: Origin) {
        self.ports[origin.port.unwrap_or(0)].count(origin.priority, Count::DropNoRoute, 1);
    }

    #[inline]
    fn route(&mut self, now: Nanos, origin: Origin, ip: &Ip, mut frame: Vec<u8>) {
        if !ip.hop(&mut frame) {
            self.gateway.report_expiry(ip, &frame);
            return self.drop_unroutable(origin);
        }
        frame[6..12].copy_from_slice(&self.mac.0);
        let step =
            self.srv6.as_ref().map_or(Some(Step::Route(*ip)), |srv6| srv6.step(*ip, &mut frame));
        let far_end = |port: usize| self.ports[port].router.or(self.ports[port].host);
        match step {
            Some(Step::Route(ip)) => self.route_by_address(now, origin, &ip, frame),
            Some(Step::Port(port)) if let Some(mac) = far_end(port) => {
                frame[..6].copy_from_slice(&mac.0);
                self.enqueue(now, origin, port, frame);
            }
            _ => self.drop_unroutable(origin),
        }
    }

    #[inline]
    fn route_by_address(&mut self, now: Nanos, origin: Origin, ip: &Ip, mut frame: Vec<u8>) {
        // A routed frame may go back out by the bridged port that it came from.
        if let Some(mac) = self.gateway.neighbour(ip.destination) {
            frame[..6].copy_from_slice(&mac.0);
            match self.stations.get(&(0, mac)) {
                Some(&port) => self.enqueue(now, origin, port, frame),
                None => self.bridge(now, origin, (0, mac), frame),
            }
        } else if self.gateway.facing(ip.destination).is_some() {
            if !self.gateway.resolve(now, ip.destination, frame) {
                self.drop_unroutable(origin);
            }
        } else {
            let packet = (ip, origin.port.unwrap_or(0), origin.priority);
            let Some(port) = self.routes.choose(now, packet, &self.ports, &mut self.rng) else {
                return self.drop_unroutable(origin);
            };
            frame[..6].copy_from_slice(&self.ports[port].router.unwrap_or_default().0);
            self.enqueue(now, origin, port, frame);
        }
    }

    #[inline]
    fn bridge(&mut self, now: Nanos, origin: Origin, station: (u16, Mac), frame: Vec<u8>) {
        // The switch's own answer may be for a host behind another switch.
        let far_router = || self.ports.iter().position(|port| port.router == Some(station.1));
        match self
            .stations
            .get(&station)
            .copied()
            .or_else(|| origin.port.is_none().then(far_router)?)
        {
            Some(port) if Some(port) == origin.port => {}
            Some(port) => self.enqueue(now, origin, port, frame),
            None => {
                for port in (0..self.ports.len()).filter(|port| Some(*port) != origin.port) {
                    if self.ports[port].router.is_none() && self.ports[port].is_up() {
                        self.enqueue(now, origin, port, frame.clone());
                    }
                }
            }
        }
    }

    #[inline]
    fn enqueue(&mut self, now: Nanos, origin: Origin, index: usize, mut frame: Vec<u8>) {
        let Origin { port: ingress, priority } = origin;
        let (len, depth) = (frame.len() as u64, self.ports[index].queues[priority].bytes);
        let lossless = ingress
            .filter(|port| self.ports[*port].qos.pfc.has(priority))
            .map(|port| (port, priority));
        if let Some(reason) = self.ports[index].discards(priority) {
            return self.ports[index].count(priority, reason, 1);
        }
        let ip = || Headers::parse(&frame)?.ip;
        if let Some((priorities, mtu)) = self.policy.class_mtu
            && priorities.has(priority)
            && ip().is_some_and(|ip| frame.len() - ip.start > mtu)
        {
            return self.ports[index].count(priority, Count::DropBadFrame, 1);
        }
        let not_ect = || ip().is_none_or(|ip| ip.traffic_class & 3 == 0);
        let drops = |ecn: Ecn| ecn.drop || (ecn.drop_not_ect && lossless.is_none() && not_ect());
        if self.policy.ecn.is_some_and(drops) && self.is_congested((index, priority), depth) {
            return self.ports[index].count(priority, Count::DropWred, 1);
        }
        let trimming = self
            .policy
            .trimming
            .filter(|trimming| lossless.is_none() && frame.len() > trimming.size);
        if let Some(trimming) = trimming
            && (trimming.threshold.is_some_and(|most| depth + len > most)
                || !self.buffer.has_room(depth, len))
            && let Some(class) = self.trim(&trimming, index, &mut frame)
        {
            self.ports[index].count(priority, Count::Trimmed, 1);
            let priority = self.ports[index].qos.map.priority(class);
            return self.enqueue(now, Origin { priority, ..origin }, index, frame);
        }
        match lossless {
            Some(group @ (port, _)) => {
                let admitted = self.buffer.admit_lossless(group, len);
                self.follow_buffer(port);
                if !admitted {
                    return self.ports[port].count(priority, Count::DropHeadroom, 1);
                }
            }
            None if self.buffer.admit_lossy(depth, len) => {}
            None => return self.ports[index].count(priority, Count::DropQueueFull, 1),
        }
        if self.policy.ecn.is_some_and(|ecn| ecn.on_enqueue && !ecn.drop) {
            self.mark(now, (index, priority), depth, &mut frame);
        }
        self.ports[index].push(priority, Entry { frame, lossless });
        self.woken.push(index);
    }

    /// Cuts a frame for a port short if it may be, and returns its new class.
    fn trim(&self, trimming: &Trimming, port: usize, frame: &mut Vec<u8>) -> Option<Class> {
        let headers = Headers::parse(frame)?;
        let ip = headers.ip.filter(|ip| {
            trimming.trimmable >> (ip.traffic_class >> 2) & 1 == 1 && ip.end <= trimming.size
        })?;
        let dscp =
            if self.ports[port].router.is_some() { trimming.dscp } else { trimming.last_hop_dscp };
        let traffic_class = dscp << 2 | ip.traffic_class & 3;
        frame.truncate(trimming.size);
        ip.set_traffic_class(frame, traffic_class);
        if trimming.correct_length {
            ip.fit_length(frame);
        }
        Some(Class { traffic_class, ..headers.class() })
    }

    /// Has an ingress port pause what the buffer holds too much of.
    #[inline]
    fn follow_buffer(&mut self, port: usize) {
        let (held, holding) = (self.buffer.held(port), &mut self.ports[port].holding);
        if held != holding.wanted() {
            holding.want(held);
            self.woken.push(port);
        }
    }

    /// Throws WRED's dice for a queue of `depth` bytes.
    #[inline]
    fn is_congested(&mut self, (port, priority): (usize, usize), depth: u64) -> bool {
        let ecn = self.policy.ecn.filter(|ecn| {
            ecn.priorities.has(priority) && (ecn.last_hop || self.ports[port].router.is_some())
        });
        let chance = ecn.map_or(0.0, |ecn| ecn.probability(depth, self.ports[port].cable.rate));
        chance > 0.0 && self.rng.random::<f64>() < chance
    }

    #[inline]
    fn mark(&mut self, now: Nanos, (port, priority): (usize, usize), depth: u64, frame: &mut [u8]) {
        if !self.is_congested((port, priority), depth) {
            return;
        }
        let Some(ip) = Headers::parse(frame).and_then(|headers| headers.ip) else { return };
        if matches!(ip.traffic_class & 3, 1 | 2) {
            ip.mark(frame);
            self.ports[port].count(priority, Count::Marked, 1);
            self.first_mark.get_or_insert(now);
            if let Some(cnp) =
                self.sessions.as_mut().and_then(|sessions| sessions.notify(now, frame))
            {
                self.ports[port].count(priority, Count::FastCnps, 1);
                self.originate(now, cnp);
            }
        }
    }

    #[inline]
    fn release(&mut self, entry: &Entry) {
        self.buffer.release(entry.lossless, entry.frame.len() as u64);
        entry.lossless.into_iter().for_each(|(port, _)| self.follow_buffer(port));
    }

    /// The next frame for a port's cable: a pause frame, LLDP, or the queues' turn.
    #[inline]
    fn next_frame(&mut self, now: Nanos, index: usize) -> Option<Vec<u8>> {
        let port = &mut self.ports[index];
        if let Some(pause) = port.poll_pause(now) {
            self.first_pause.get_or_insert(now);
            return Some(pause.to_frame(self.mac).into());
        }
        if port.lldp.deadline() <= now {
            let frame = port.lldp.poll(now);
            port.follow_lldp();
            if frame.is_some() {
                return frame;
            }
        }
        let (priority, mut entry) = port.pop_next()?;
        let depth = port.queues[priority].bytes;
        self.release(&entry);
        if self.policy.ecn.is_some_and(|ecn| !ecn.on_enqueue && !ecn.drop) {
            self.mark(now, (index, priority), depth, &mut entry.frame);
        }
        if let Some(rewrite) = self.policy.rewrite.filter(|it| it.priorities.has(priority))
            && let Some(ip) = Headers::parse(&entry.frame).and_then(|headers| headers.ip)
        {
            ip.set_traffic_class(&mut entry.frame, rewrite.apply(ip.traffic_class));
        }
        Some(entry.frame)
    }

    /// Sends what a port may send by now, each frame with the time at which it arrives at the far
    /// end. Returns when the port is next due.
    pub fn service(
        &mut self,
        now: Nanos,
        index: usize,
        mut emit: impl FnMut(Nanos, Vec<u8>),
    ) -> Nanos {
        self.ports[index].update(now);
        while let Some(entry) = self.ports[index].pop_discarded() {
            self.release(&entry);
        }
        while self.ports[index].is_up()
            && self.ports[index].cable.ready_at() <= now
            && let Some(mut frame) = self.next_frame(now, index)
        {
            if let Some(arrival) = self.ports[index].cable.send(now, &mut frame) {
                emit(arrival, frame);
            }
        }
        self.ports[index].deadline()
    }
}
