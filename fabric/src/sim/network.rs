//! A case's switches and cables in virtual time. Its hosts are the caller's.
//!
//! Events are taken in order of time, and then in the order that they were made, so one seed gives
//! one result.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::net::IpAddr;

use xroce_nic::wire::{self, Tunnel, UsidPath};
use xroce_nic::{Engine, NEVER, Nanos, Path, PortId};

use super::Port;
use crate::Case;
use crate::switch::Switch;
use crate::topology::{Jack, Node};

/// An event's time, its serial number, where it happens, and the frame that arrives there, if any.
type Event = Reverse<(Nanos, u64, Jack, Option<Vec<u8>>)>;

/// A host's turn to run.
#[derive(Debug)]
#[non_exhaustive]
pub struct Turn {
    /// Which host, counted from 0.
    pub host: usize,
    /// The frame that has arrived and its plane, unless the host asked to be woken.
    pub frame: Option<(usize, Vec<u8>)>,
}

/// Everything between the hosts.
#[derive(Debug)]
pub struct Network<'a> {
    case: &'a Case,
    pub(super) switches: Vec<Switch>,
    jacks: HashMap<IpAddr, Jack>,
    events: BinaryHeap<Event>,
    serial: u64,
    /// The earliest wake-up that waits for each host, and for each port of each switch.
    alarms: (Vec<Nanos>, Vec<Vec<Nanos>>),
    pub(super) in_flight: usize,
    reroute: Nanos,
}

impl<'a> Network<'a> {
    /// The network at time 0.
    pub fn new(case: &'a Case) -> Self {
        let topology = &case.topology;
        let ports = (0..topology.hosts.len())
            .flat_map(|host| (0..topology.shape.planes).map(move |plane| (host, plane)));
        let jacks = ports.flat_map(|(host, plane)| {
            let jack = (Node::Host(host), plane);
            topology.addresses(host, plane).map(|prefix| (prefix.address, jack))
        });
        let mut this = Self {
            case,
            switches: (0..topology.switches.len()).map(|index| case.switch(index)).collect(),
            jacks: jacks.collect(),
            events: BinaryHeap::new(),
            serial: 0,
            alarms: (
                vec![NEVER; topology.hosts.len()],
                topology.switches.iter().map(|switch| vec![NEVER; switch.peers.len()]).collect(),
            ),
            in_flight: 0,
            reroute: 0,
        };
        for index in 0..this.switches.len() {
            this.switches[index].start_schedule(0);
            this.serve_switch(0, index);
        }
        this
    }

    /// A host's engine, with a port for each plane.
    pub fn engine(&self, host: usize) -> Engine {
        let (case, mut seed) = (self.case, [0; 32]);
        seed[..8].copy_from_slice(&case.seed_of(b'h', host).to_le_bytes());
        let mut engine = Engine::new(1 + (host % 254) as u8, seed);
        for plane in 0..case.topology.shape.planes {
            let mac = case.topology.mac((Node::Host(host), plane));
            let id = engine.add_port(mac, &case.topology.gids(host, plane));
            engine.configure_port(id, case.nic.port.clone());
        }
        engine
    }

    /// The way between two hosts' addresses: straight there on one leaf, and else to the leaf.
    pub fn path(&self, [from, to]: [IpAddr; 2], route: Option<UsidPath>) -> Option<Path> {
        let (topology, &own, &peer) =
            (&self.case.topology, self.jacks.get(&from)?, self.jacks.get(&to)?);
        let (Node::Host(host), plane) = own else { return None };
        let is_neighbour = topology.peer(own).0 == topology.peer(peer).0 && route.is_none();
        let network = wire::Network {
            source_mac: topology.mac(own),
            destination_mac: topology.mac(if is_neighbour { peer } else { topology.peer(own) }),
            source: from.into(),
            destination: to.into(),
            hop_limit: 64,
            ..wire::Network::default()
        };
        let (path, [_, source]) =
            (Path::new(PortId(plane as u8), network)?, topology.gids(host, plane));
        Some(route.map_or(path, |route| path.with_tunnel(Tunnel { source, route })))
    }

    /// Takes the frame that a host has given to a port, if any.
    pub fn collect(&mut self, port: &mut Port) {
        if let Some((arrival, frame)) = port.sent.take() {
            self.push(arrival, self.case.topology.peer(port.jack), Some(frame));
        }
    }

    /// Gives a host a turn by `time`. After each turn it must ask again.
    pub fn wake_host(&mut self, time: Nanos, host: usize) {
        self.wake(time, (Node::Host(host), 0));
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

    /// Takes the next event, if there is one by `limit`. Returns its time, and whose turn it is if
    /// it is a host's.
    pub fn step(&mut self, limit: Nanos) -> Option<(Nanos, Option<Turn>)> {
        self.events.peek().filter(|Reverse((time, ..))| *time <= limit)?;
        let Reverse((now, _, jack, frame)) = self.events.pop()?;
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
            None if *self.alarm(jack) != now => return Some((now, None)),
            None => *self.alarm(jack) = NEVER,
            Some(_) => {}
        }
        match jack {
            (Node::Host(host), plane) => {
                Some((now, Some(Turn { host, frame: frame.map(|frame| (plane, frame)) })))
            }
            (Node::Switch(index), port) => {
                match frame {
                    Some(frame) => self.switches[index].receive(now, port, frame),
                    None => self.serve_port(now, index, port),
                }
                self.serve_switch(now, index);
                Some((now, None))
            }
        }
    }
}
