//! Runs a case in virtual time: the NIC's own engine, real frames, and the switch model.
//!
//! Events are taken in order of time, and then in the order that they were made, so one seed gives
//! one result.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use xroce_nic::link::{Fill, Link};
use xroce_nic::wire::{Frame, FrameMut, MAX_FRAME, Network, Tunnel};
use xroce_nic::{
    Counter, Counters, Engine, NEVER, Nanos, Pacer, Path, PortId, Priorities, VerbsError,
};

use crate::Case;
use crate::cable::Cable;
use crate::results::{CaseResult, Readings};
use crate::switch::{Count, Switch};
use crate::topology::{Jack, Node};
use crate::traffic::{Defaults, Traffic, Way, flows_by_host};

/// Hardware has no window, and this is wide enough to behave like it.
const WINDOW: u32 = 512;
/// 262 µs, as in the specification's example.
const MRC_TIMEOUT: u8 = 8;
/// The frames that a host's receive ring holds.
const RING: usize = 512;
/// How long the messages that are outstanding at the end may take: many ACK timeouts.
const DRAIN: Nanos = 2_000_000_000;
/// The events between two reports of progress.
const REPORT_EVERY: u64 = 1 << 14;

/// Why a simulation did not reach its end.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SimError {
    /// Its observer said to stop.
    #[error("interrupted")]
    Interrupted,
    /// A host could not be set up.
    #[error(transparent)]
    Verbs(#[from] VerbsError),
}

/// A host's end of a link.
struct Port {
    cable: Cable,
    now: Nanos,
    ring: VecDeque<Vec<u8>>,
    /// Holds a slow host to its receive rate.
    intake: Option<Pacer>,
    overflowed: u64,
    room: Box<[u8; MAX_FRAME]>,
    sent: Option<(Nanos, Vec<u8>)>,
}

impl Port {
    fn has_frame(&self) -> bool {
        !self.ring.is_empty()
            && self.intake.as_ref().is_none_or(|pacer| pacer.ready_at() <= self.now)
    }
}

impl Link for Port {
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize {
        let ready = max > 0 && self.has_frame();
        let Some(frame) = self.ring.pop_front_if(|_| ready) else { return 0 };
        self.intake.iter_mut().for_each(|pacer| pacer.charge(self.now, frame.len()));
        take(Frame::from(&frame[..]));
        1
    }

    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize {
        let free = self.cable.ready_at() <= self.now;
        let Some(len) =
            free.then(|| fill(Priorities::ALL, &mut FrameMut::from(&mut self.room[..]))).flatten()
        else {
            return 0;
        };
        let mut frame = self.room[..len].to_vec();
        self.sent = self.cable.send(self.now, &mut frame).map(|arrival| (arrival, frame));
        1
    }

    fn ready_at(&self) -> Nanos {
        self.cable.ready_at()
    }

    fn capacity(&self) -> usize {
        RING
    }

    fn waiting(&mut self) -> usize {
        self.ring.len()
    }

    fn count_drops(&mut self, counters: &mut Counters) {
        counters.add(Counter::HostRxRingFull, self.overflowed);
    }
}

struct Host<'a> {
    engine: Engine,
    ports: Vec<Port>,
    traffic: Traffic<'a>,
}

impl<'a> Host<'a> {
    fn new(
        case: &'a Case,
        (index, flows): (usize, &[usize]),
        interval: Option<Nanos>,
    ) -> Result<Self, VerbsError> {
        let (topology, mut seed) = (&case.topology, [0; 32]);
        seed[..8].copy_from_slice(&case.seed_of(b'h', index).to_le_bytes());
        let mut engine = Engine::new(1 + (index % 254) as u8, seed);
        let port = |plane| {
            let jack = (Node::Host(index), plane);
            let id = engine.add_port(topology.mac(jack), &topology.gids(index, plane));
            engine.configure_port(id, case.nic.port.clone());
            let link = (topology.rate(jack), topology.shape.delay, case.faults_at(jack));
            let mut cable = Cable::new(link, 0, case.seed_of(plane as u8, index));
            cable.start_schedule(0);
            let intake = case.nic.receive_rate.map(|rate| Pacer::new(rate, 1));
            Port {
                cable,
                now: 0,
                ring: VecDeque::new(),
                intake,
                overflowed: 0,
                room: Box::new([0; _]),
                sent: None,
            }
        };
        let ports = (0..topology.shape.planes).map(port).collect();
        let defaults = Defaults {
            window: WINDOW,
            base_rtt: Some(topology.base_rtt()),
            mrc_timeout: MRC_TIMEOUT,
        };
        let traffic = Traffic::new(case, (index, flows), (defaults, interval), &mut engine)?;
        Ok(Self { engine, ports, traffic })
    }

    /// The way to each of its peers: straight there on its own leaf, and else to that leaf.
    fn paths(
        &self,
        case: &Case,
        index: usize,
        macs: &HashMap<std::net::IpAddr, Jack>,
    ) -> Vec<Path> {
        let topology = &case.topology;
        let path = |Way { plane, source, destination, route }| {
            let (own, peer) = ((Node::Host(index), plane), macs[&destination]);
            let next_hop = if topology.peer(own).0 == topology.peer(peer).0 && route.is_none() {
                peer
            } else {
                topology.peer(own)
            };
            let network = Network {
                source_mac: topology.mac(own),
                destination_mac: topology.mac(next_hop),
                source: source.into(),
                destination: destination.into(),
                hop_limit: 64,
                ..Network::default()
            };
            let (path, [_, source]) =
                (Path::new(PortId(plane as u8), network)?, topology.gids(index, plane));
            Some(route.map_or(path, |route| path.with_tunnel(Tunnel { source, route })))
        };
        self.traffic.ways().into_iter().filter_map(path).collect()
    }

    /// Does all that is due, and says when it is next due.
    fn step(&mut self, now: Nanos) -> Result<Nanos, VerbsError> {
        for (id, port) in (0..).map(PortId).zip(&mut self.ports) {
            port.now = now;
            port.cable.update(now);
            self.engine.set_port_up(now, id, !port.cable.condition.down);
        }
        while self.ports.iter().any(Port::has_frame) {
            self.engine.receive(now, &mut self.ports, 1);
        }
        self.traffic.step((now, now), &mut self.engine)?;
        self.engine.transmit(now, &mut self.ports);
        // A timeout may have failed some work.
        self.traffic.step((now, now), &mut self.engine)?;
        let intakes = self
            .ports
            .iter()
            .filter(|port| !port.ring.is_empty())
            .flat_map(|port| &port.intake)
            .map(Pacer::ready_at)
            .chain(self.ports.iter().map(|port| port.cable.next_change));
        Ok(intakes
            .fold(self.engine.deadline(now, &self.ports).min(self.traffic.deadline()), Nanos::min))
    }
}

/// An event's time, its serial number, where it happens, and the frame that arrives there, if any.
type Event = Reverse<(Nanos, u64, Jack, Option<Vec<u8>>)>;

struct Sim<'a> {
    case: &'a Case,
    hosts: Vec<Host<'a>>,
    switches: Vec<Switch>,
    events: BinaryHeap<Event>,
    serial: u64,
    /// The earliest wake-up that waits for each host, and for each port of each switch.
    alarms: (Vec<Nanos>, Vec<Vec<Nanos>>),
    in_flight: usize,
    busy_hosts: usize,
    reroute: Nanos,
}

impl<'a> Sim<'a> {
    fn new(case: &'a Case, interval: Option<Nanos>) -> Result<Self, VerbsError> {
        let (topology, flows) = (&case.topology, flows_by_host(case));
        let hosts = flows
            .iter()
            .enumerate()
            .map(|(index, flows)| Host::new(case, (index, flows), interval));
        let mut hosts = hosts.collect::<Result<Vec<_>, _>>()?;
        let offers: HashMap<_, _> = hosts.iter().flat_map(|host| host.traffic.offers()).collect();
        let jacks = (0..hosts.len())
            .flat_map(|host| (0..topology.shape.planes).map(move |plane| (host, plane)));
        let jacks = jacks
            .flat_map(|(host, plane)| {
                topology
                    .addresses(host, plane)
                    .map(|prefix| (prefix.address, (Node::Host(host), plane)))
            })
            .collect();
        for (index, host) in hosts.iter_mut().enumerate() {
            let paths = host.paths(case, index, &jacks);
            host.traffic.connect(&paths, |end| &offers[&end], &mut host.engine)?;
        }
        let mut sim = Self {
            case,
            switches: (0..topology.switches.len()).map(|index| case.switch(index)).collect(),
            events: BinaryHeap::new(),
            serial: 0,
            alarms: (
                vec![NEVER; hosts.len()],
                topology.switches.iter().map(|switch| vec![NEVER; switch.peers.len()]).collect(),
            ),
            hosts,
            in_flight: 0,
            busy_hosts: 0,
            reroute: 0,
        };
        for index in 0..sim.switches.len() {
            sim.switches[index].start_schedule(0);
            sim.serve_switch(0, index);
        }
        (0..sim.hosts.len()).for_each(|index| sim.wake(0, (Node::Host(index), 0)));
        Ok(sim)
    }

    fn push(&mut self, time: Nanos, jack: Jack, frame: Option<Vec<u8>>) {
        self.serial += 1;
        self.in_flight += usize::from(frame.is_some());
        self.events.push(Reverse((time, self.serial, jack, frame)));
    }

    fn alarm(&mut self, jack: Jack) -> &mut Nanos {
        match jack {
            (Node::Host(index), _) => &mut self.alarms.0[index],
            (Node::Switch(index), port) => &mut self.alarms.1[index][port],
        }
    }

    fn wake(&mut self, time: Nanos, jack: Jack) {
        if time < *self.alarm(jack) {
            *self.alarm(jack) = time;
            self.push(time, jack, None);
        }
    }

    fn serve_port(&mut self, now: Nanos, index: usize, port: usize) {
        let (jack, mut sent) = ((Node::Switch(index), port), Vec::new());
        let deadline =
            self.switches[index].service(now, port, |arrival, frame| sent.push((arrival, frame)));
        sent.into_iter().for_each(|(arrival, frame)| {
            self.push(arrival, self.case.topology.peer(jack), Some(frame))
        });
        self.wake(deadline.max(now + 1), jack);
    }

    fn serve_switch(&mut self, now: Nanos, index: usize) {
        while let Some(port) = self.switches[index].next_woken() {
            self.serve_port(now, index, port);
        }
    }

    fn serve_host(&mut self, now: Nanos, index: usize) -> Result<(), VerbsError> {
        let host = &mut self.hosts[index];
        self.busy_hosts -= usize::from(host.traffic.is_busy());
        let deadline = host.step(now)?;
        self.busy_hosts += usize::from(host.traffic.is_busy());
        for plane in 0..host.ports.len() {
            if let Some((arrival, frame)) = self.hosts[index].ports[plane].sent.take() {
                self.push(
                    arrival,
                    self.case.topology.peer((Node::Host(index), plane)),
                    Some(frame),
                );
            }
        }
        self.wake(deadline.max(now + 1), (Node::Host(index), 0));
        Ok(())
    }

    /// Takes the next event, if there is one by `limit`, and returns its time.
    fn step(&mut self, limit: Nanos) -> Result<Option<Nanos>, VerbsError> {
        if self.events.peek().is_none_or(|Reverse((time, ..))| *time > limit) {
            return Ok(None);
        }
        let Some(Reverse((now, _, jack, frame))) = self.events.pop() else { return Ok(None) };
        if now >= self.reroute {
            let routes;
            (routes, self.reroute) = self.case.routes(now);
            self.switches
                .iter_mut()
                .zip(routes)
                .for_each(|(switch, routes)| switch.set_routes(routes));
        }
        self.in_flight -= usize::from(frame.is_some());
        match frame {
            // An earlier wake-up has overtaken this one.
            None if *self.alarm(jack) != now => return Ok(Some(now)),
            None => *self.alarm(jack) = NEVER,
            Some(_) => {}
        }
        match (jack, frame) {
            ((Node::Switch(index), port), frame) => {
                match frame {
                    Some(frame) => self.switches[index].receive(now, port, frame),
                    None => self.serve_port(now, index, port),
                }
                self.serve_switch(now, index);
            }
            ((Node::Host(index), plane), frame) => {
                let port = &mut self.hosts[index].ports[plane];
                match frame {
                    // LLDP goes to a host's kernel, not to its NIC.
                    Some(frame)
                        if frame[12..14]
                            == xroce_nic::wire::lldp::Lldp::ETHERTYPE.to_be_bytes() => {}
                    Some(_) if port.ring.len() == RING => port.overflowed += 1,
                    frame => port.ring.extend(frame),
                }
                self.serve_host(now, index)?;
            }
        }
        Ok(Some(now))
    }

    /// Counts what faults did to hosts' frames at their switches' ports, where the lab counts it.
    fn count_host_faults(&mut self) {
        for (host, member) in self.hosts.iter().zip(&self.case.topology.hosts) {
            for (port, &peer) in host.ports.iter().zip(&member.peers) {
                if let (Node::Switch(index), number) = peer {
                    self.switches[index].add_count(number, Count::FaultLost, port.cable.lost);
                    self.switches[index].add_count(
                        number,
                        Count::FaultCorrupted,
                        port.cable.corrupted,
                    );
                }
            }
        }
    }

    /// Whether every message has completed, and no frame is on its way.
    fn is_quiet(&self) -> bool {
        self.busy_hosts == 0
            && self.in_flight == 0
            && self.hosts.iter().flat_map(|host| &host.ports).all(|port| port.ring.is_empty())
    }
}

/// Runs a case, with a trace row every `interval` if there is one. `observe` is told now and then
/// how far it is, from 0 to 1, and says whether to go on.
pub fn run(
    case: &Case,
    interval: Option<Nanos>,
    mut observe: impl FnMut(f64) -> bool,
) -> Result<CaseResult, SimError> {
    let (mut sim, mut readings, mut events, mut now) =
        (Sim::new(case, interval)?, Readings::default(), 0u64, 0);
    for (moment, limit) in
        [case.settle, case.duration, case.duration + DRAIN].into_iter().enumerate()
    {
        while !(moment == 2 && sim.is_quiet())
            && let Some(time) = sim.step(limit)?
        {
            (now, events) = (time, events + 1);
            if events.is_multiple_of(REPORT_EVERY)
                && !observe((now as f64 / case.duration as f64).min(1.0))
            {
                return Err(SimError::Interrupted);
            }
        }
        now = if moment == 2 { now } else { limit };
        if moment == 2 {
            sim.count_host_faults();
        }
        readings.switches[moment] =
            sim.switches.iter().map(|switch| switch.snapshot(now)).collect();
    }
    readings.drained = sim.busy_hosts == 0;
    for mut host in sim.hosts {
        readings.hosts += &host.engine.counters();
        host.ports.iter_mut().for_each(|port| port.count_drops(&mut readings.hosts));
        let (tallies, trace) = host.traffic.finish(&host.engine);
        readings.tallies.extend(tallies);
        readings.traces.push(trace);
    }
    Ok(readings.into_result(case))
}
