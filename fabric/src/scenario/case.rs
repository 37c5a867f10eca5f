//! One case of a scenario, and the switches and routes that follow from it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use xroce_transport::{NEVER, Nanos, Qos, Rate};

use super::collective::Collective;
use super::nic::{Nic, Routing};
use super::overrides::Overrides;
use super::service::Flow;
use super::software_hosts::SoftwareHosts;
use super::sweep::SweptValue;
use crate::Topology;
use crate::cable::{Condition, Effect, Fault};
use crate::switch::{Policy, PortSpec, RouteTable, Switch, SwitchSpec};
use crate::topology::{Direction, Link, Node, link};
use xroce_workload::random::mix;

/// Everything that one run of a scenario needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// The case's name, with the values of any swept keys.
    pub name: String,
    /// The name of its `[[case]]`, which it shares with all that a sweep makes of that.
    pub family: String,
    /// The keys that are swept, each with its value here.
    pub swept: Vec<SweptValue>,
    /// The seed of all the run's randomness.
    pub seed: u64,
    /// How many seeds the case is to be run with, from `seed` on.
    pub seeds: u64,
    /// How long the flows post messages, or at most how long the collective or the probing takes.
    pub duration: Nanos,
    /// When the steady state is taken to begin.
    pub settle: Nanos,
    /// The hosts, switches and links.
    pub topology: Topology,
    /// The switches' settings, where no override changes them.
    pub policy: Policy,
    pub(super) overrides: Overrides,
    /// How long routing takes to learn of a link that went down or came up.
    pub(crate) convergence: Nanos,
    pub(crate) nic: Nic,
    pub(crate) software_hosts: Option<SoftwareHosts>,
    /// All flows, with those of the collective first.
    pub(crate) flows: Vec<Flow>,
    pub(crate) collective: Option<Collective>,
    /// The time between probes, if the hosts look for a lossy link.
    pub(crate) probing: Option<Nanos>,
    pub(super) faults: BTreeMap<Direction, Vec<Fault>>,
}

impl Case {
    /// Whether the case has any flow to run. A collective has some.
    pub fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    /// Whether the hosts look for a lossy link, in place of running flows.
    pub fn probes(&self) -> bool {
        self.probing.is_some()
    }

    /// Whether a fault starts after the run has.
    pub fn has_changes(&self) -> bool {
        self.faults.values().flatten().any(|fault| fault.from > 0)
    }

    /// Whether a fault lasts the whole run, so that the hosts may know of it.
    pub(crate) fn is_lasting(&self, fault: &Fault) -> bool {
        fault.from == 0 && fault.until >= self.duration
    }

    /// The rate of the slowest link, with the faults that last the whole run.
    pub(crate) fn slowest_link(&self) -> Rate {
        let shape = &self.topology.shape;
        let mut slowest = shape.rate;
        if shape.spines > 0 {
            slowest = slowest.min(shape.uplink_rate);
        }
        for fault in self.faults.values().flatten() {
            if let Effect::Rate(rate) = fault.effect
                && self.is_lasting(fault)
            {
                slowest = slowest.min(rate);
            }
        }
        slowest
    }

    /// The priorities that the hosts have.
    pub fn host_qos(&self) -> &Qos {
        &self.nic.port.qos
    }

    /// The host of this name, counted from 0, and the address that it uses on the first plane.
    pub fn host(&self, name: &str) -> Option<(usize, IpAddr)> {
        match self.topology.find(name)? {
            Node::Host(host) => Some((host, self.address(host, 0))),
            Node::Switch(_) => None,
        }
    }

    /// The address that a host uses on a plane, of the IP version that `[nic]` chooses.
    pub(crate) fn address(&self, host: usize, plane: usize) -> IpAddr {
        let [ipv4, ipv6] = self.topology.addresses(host, plane);
        if self.nic.ipv6 { ipv6.addr() } else { ipv4.addr() }
    }

    /// The seed for one part of the run. `kind` is a letter for the kind of part, such as `b's'` for
    /// a switch, and `index` tells those of one kind apart.
    pub(crate) fn seed_of(&self, kind: u8, index: usize) -> u64 {
        mix(mix(self.seed, kind.into()), index as u64)
    }

    /// The faults in one direction of a link.
    pub(crate) fn faults_along(&self, direction: Direction) -> &[Fault] {
        self.faults.get(&direction).map_or(&[], Vec::as_slice)
    }

    /// The faults in one direction of a link, and then those in the other.
    pub(crate) fn faults_on(&self, link: Link) -> impl Iterator<Item = &Fault> {
        Direction::both(link)
            .into_iter()
            .flat_map(|direction| self.faults_along(direction))
    }

    /// The switch with this index. `live` says whether it runs in real time.
    pub(crate) fn switch_spec(&self, index: usize, live: bool) -> SwitchSpec {
        let topology = &self.topology;
        let node = Node::Switch(index);
        let info = topology.info(node);
        let ports = (0..info.peers.len())
            .map(|port| self.port_spec(index, port))
            .collect();
        let policy = self.overrides.of_switch(index).unwrap_or(&self.policy).clone();
        SwitchSpec {
            gateways: topology.gateways(node).into_iter().flatten().collect(),
            loopbacks: topology.loopbacks(index).into(),
            usid: Some(info.usid),
            tier: info.tier,
            seed: self.seed_of(b's', index),
            live,
            ..SwitchSpec::new(&info.name, topology.mac(node.port(0)), ports, policy)
        }
    }

    fn port_spec(&self, switch: usize, port: usize) -> PortSpec {
        let topology = &self.topology;
        let near_end = Node::Switch(switch).port(port);
        let far_end = topology.peer(near_end);
        let neighbour = far_end.node;
        let leads_to_switch = neighbour.is_switch();
        PortSpec {
            faults: self.faults_along(topology.outward(near_end)).into(),
            inward_faults: self.faults_along(topology.outward(far_end)).into(),
            policy: self.overrides.of_port(switch, port).cloned(),
            usid: leads_to_switch.then(|| topology.info(neighbour).usid),
            router: leads_to_switch.then(|| topology.mac(far_end)),
            ..PortSpec::new(
                topology.port_name(near_end),
                topology.rate(near_end),
                topology.shape.delay,
            )
        }
    }

    /// A switch for the simulator, which knows its hosts but no routes yet.
    pub(crate) fn switch(&self, index: usize) -> Switch {
        let mut switch = Switch::new(&self.switch_spec(index, false));
        for (port, &peer) in self.topology.switches[index].peers.iter().enumerate() {
            if let Node::Host(host) = peer.node {
                switch.add_host(
                    port,
                    self.topology.mac(peer),
                    &self.topology.gids(host, peer.port),
                );
            }
        }
        switch
    }

    /// Every switch's routes at `time`, and when they may next change.
    pub(crate) fn routes(&self, time: Nanos) -> (Vec<RouteTable>, Nanos) {
        let mut down = BTreeSet::new();
        let mut next_change = NEVER;
        for (link, outage) in self.outages_that_routing_follows() {
            let as_routing_sees_it = Fault {
                from: outage.from + self.convergence,
                until: outage.until.saturating_add(self.convergence),
                ..*outage
            };
            let (condition, change) = Condition::at(&[as_routing_sees_it], time);
            if condition.down {
                down.insert(link);
            }
            next_change = next_change.min(change);
        }
        (self.topology.routes(|link| !down.contains(&link)), next_change)
    }

    /// The faults that take a link between two switches down, each with its link.
    fn outages_that_routing_follows(&self) -> Vec<(Link, &Fault)> {
        // Fewer routes would give a structured EV another uplink, perhaps one that is denied.
        if self.nic.routing == Routing::Structured && !self.nic.denied.is_empty() {
            return Vec::new();
        }
        let mut outages = Vec::new();
        for (direction, faults) in &self.faults {
            let link = link(direction.from, direction.to);
            let joins_switches = link.iter().all(|end| matches!(end, Node::Switch(_)));
            for fault in faults {
                if joins_switches && matches!(fault.effect, Effect::Down | Effect::Flapping(_)) {
                    outages.push((link, fault));
                }
            }
        }
        outages
    }
}
