//! Runs a case in virtual time: the NIC's own engine, real frames, and the switch model.

mod network;
mod port;

use std::collections::HashMap;

use xroce_nic::link::Link;
use xroce_nic::wire::lldp::Lldp;
use xroce_nic::{Engine, Nanos, PortId, VerbsError};

pub use network::{Network, Turn};
pub use port::Port;

use crate::Case;
use crate::results::{CaseResult, Readings};
use crate::switch::Count;
use crate::topology::Node;
use crate::traffic::{Defaults, Traffic, Way, flows_by_host};

/// Hardware has no window, and this is wide enough to behave like it.
const WINDOW: u32 = 512;
/// 262 µs, as in the specification's example.
const MRC_TIMEOUT: u8 = 8;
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

struct Host<'a> {
    engine: Engine,
    ports: Vec<Port>,
    traffic: Traffic<'a>,
}

impl<'a> Host<'a> {
    fn new(
        (case, network): (&'a Case, &Network<'_>),
        (index, flows): (usize, &[usize]),
        interval: Option<Nanos>,
    ) -> Result<Self, VerbsError> {
        let (topology, mut engine) = (&case.topology, network.engine(index));
        let ports = (0..topology.shape.planes).map(|plane| Port::new(case, index, plane)).collect();
        let defaults = Defaults {
            window: WINDOW,
            base_rtt: Some(topology.base_rtt()),
            mrc_timeout: MRC_TIMEOUT,
        };
        let traffic = Traffic::new(case, (index, flows), (defaults, interval), &mut engine)?;
        Ok(Self { engine, ports, traffic })
    }

    /// Does all that is due, and says when it is next due.
    fn step(&mut self, now: Nanos) -> Result<Nanos, VerbsError> {
        for (id, port) in (0..).map(PortId).zip(&mut self.ports) {
            self.engine.set_port_up(now, id, port.advance(now));
        }
        while self.ports.iter().any(Port::has_frame) {
            self.engine.receive(now, &mut self.ports, 1);
        }
        self.traffic.step((now, now), &mut self.engine)?;
        self.engine.transmit(now, &mut self.ports);
        // A timeout may have failed some work.
        self.traffic.step((now, now), &mut self.engine)?;
        let own = self.engine.deadline(now, &self.ports).min(self.traffic.deadline());
        Ok(self.ports.iter().map(Port::deadline).fold(own, Nanos::min))
    }
}

struct Sim<'a> {
    case: &'a Case,
    network: Network<'a>,
    hosts: Vec<Host<'a>>,
    busy_hosts: usize,
}

impl<'a> Sim<'a> {
    fn new(case: &'a Case, interval: Option<Nanos>) -> Result<Self, VerbsError> {
        let (mut network, flows) = (Network::new(case), flows_by_host(case));
        let hosts = flows
            .iter()
            .enumerate()
            .map(|(index, flows)| Host::new((case, &network), (index, flows), interval));
        let mut hosts = hosts.collect::<Result<Vec<_>, _>>()?;
        let offers: HashMap<_, _> = hosts.iter().flat_map(|host| host.traffic.offers()).collect();
        for (index, host) in hosts.iter_mut().enumerate() {
            let path = |way: Way| network.path([way.source, way.destination], way.route);
            let paths: Vec<_> = host.traffic.ways().into_iter().filter_map(path).collect();
            host.traffic.connect(&paths, |end| &offers[&end], &mut host.engine)?;
            network.wake_host(0, index);
        }
        Ok(Self { case, network, hosts, busy_hosts: 0 })
    }

    /// Takes the next event, if there is one by `limit`, and returns its time.
    fn step(&mut self, limit: Nanos) -> Result<Option<Nanos>, VerbsError> {
        let Some((now, turn)) = self.network.step(limit) else { return Ok(None) };
        let Some(Turn { host: index, frame }) = turn else { return Ok(Some(now)) };
        let host = &mut self.hosts[index];
        // LLDP goes to a host's kernel, not to its NIC.
        if let Some((plane, frame)) = frame
            && frame[12..14] != Lldp::ETHERTYPE.to_be_bytes()
        {
            host.ports[plane].deliver(frame);
        }
        self.busy_hosts -= usize::from(host.traffic.is_busy());
        let deadline = host.step(now)?;
        self.busy_hosts += usize::from(host.traffic.is_busy());
        host.ports.iter_mut().for_each(|port| self.network.collect(port));
        self.network.wake_host(deadline.max(now + 1), index);
        Ok(Some(now))
    }

    /// Counts what faults did to hosts' frames at their switches' ports, where the lab counts it.
    fn count_host_faults(&mut self) {
        for (host, member) in self.hosts.iter().zip(&self.case.topology.hosts) {
            for (port, &peer) in host.ports.iter().zip(&member.peers) {
                if let (Node::Switch(index), number) = peer {
                    self.network.switches[index].add_count(
                        number,
                        Count::FaultLost,
                        port.cable.lost,
                    );
                    self.network.switches[index].add_count(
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
            && self.network.in_flight == 0
            && self.hosts.iter().flat_map(|host| &host.ports).all(Port::is_empty)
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
            sim.network.switches.iter().map(|switch| switch.snapshot(now)).collect();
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
