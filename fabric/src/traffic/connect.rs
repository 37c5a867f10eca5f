//! Connects a host's QPs to their peers.

use std::collections::HashMap;

use xroce_transport::wire::TrafficClass;
use xroce_transport::{Access, Class, EvProfile, Operation, PathDelay, Psn, QpType, RemoteAddress};
use xroce_workload::connect::{Connection, ConnectionInfo, PathFinder, QpInfo};
use xroce_workload::random::mix;

use super::Traffic;
use super::end::{EndId, FlowEnd};
use crate::scenario::{Case, Flow, Verb};

/// The description of every end of a run's flows. A run has them all in one process.
#[derive(Debug)]
pub struct EndInfos(HashMap<EndId, ConnectionInfo>);

impl EndInfos {
    /// Gathers the descriptions from all hosts that have flows.
    pub fn gather<'a, 'b: 'a>(hosts: impl IntoIterator<Item = &'a Traffic<'b>>) -> Self {
        let mut infos = HashMap::new();
        for traffic in hosts {
            infos.extend(traffic.ends.iter().map(|end| (end.id(), traffic.describe(end))));
        }
        Self(infos)
    }
}

/// The random bits from which both ends of a flow's `nth` QP draw its entropy and its PSNs.
fn draw(case: &Case, id: EndId, nth: usize) -> u64 {
    mix(case.seed_of(b'f', id.flow), nth as u64)
}

/// The EVs from the end `id` to its peer, unless switches hash whatever the NIC draws.
pub(super) fn profile(case: &Case, id: EndId) -> Option<EvProfile> {
    let flow = &case.flows[id.flow];
    case.profile([id.host(flow), id.peer().host(flow)], flow.planes.clone())
}

/// What the requester of `flow` posts. In a collective its rank decides that.
fn operation(flow: &Flow, peer_buffer: RemoteAddress) -> Option<Operation> {
    match flow.verb {
        Verb::Write => Some(Operation::Write { to: peer_buffer, immediate: None }),
        Verb::Read => Some(Operation::Read { from: peer_buffer }),
        Verb::Send => Some(Operation::SEND),
        Verb::Collective => None,
    }
}

impl Traffic<'_> {
    /// What one of the host's ends tells its peer. It names no window and makes no MRC offer, since
    /// both ends compute the same from the scenario.
    fn describe(&self, end: &FlowEnd) -> ConnectionInfo {
        let case = self.case;
        let id = end.id();
        let flow = &case.flows[id.flow];
        let qps = end.stream.qps().iter().enumerate().map(|(nth, &qpn)| {
            let bits = mix(draw(case, id, nth), id.receives.into());
            QpInfo { qpn, psn: Psn::new(bits as u32) }
        });
        let buffer = match &self.rank {
            Some(rank) if flow.verb == Verb::Collective => rank.buffer(),
            _ => self.region.remote(0),
        };
        ConnectionInfo {
            addresses: flow
                .planes
                .clone()
                .map(|plane| case.address(self.host, plane))
                .collect(),
            mtu: case.topology.shape.mtu,
            window: None,
            mrc: None,
            buffer,
            qps: qps.collect(),
        }
    }

    /// Connects all the host's QPs, and gets their flows ready to start.
    pub fn connect<F: PathFinder>(
        &mut self,
        infos: &EndInfos,
        nic: &mut F,
    ) -> Result<(), F::Error> {
        for place in 0..self.ends.len() {
            let id = self.ends[place].id();
            let flow = &self.case.flows[id.flow];
            let local = &infos.0[&id];
            let remote = &infos.0[&id.peer()];
            let evs = profile(self.case, id);
            for nth in 0..flow.qps {
                let mut connection = Connection::new(flow.qp_type, local, remote, nth)
                    .expect("both ends of a flow have its planes and its QPs");
                connection.evs = evs.clone();
                self.configure(&mut connection, id, nth);
                if id.is_requester(flow) {
                    connection.connect(nic, Access::all())?;
                } else {
                    connection.connect_responder(nic, Access::all())?;
                }
            }
            self.aim(place, remote.buffer);
        }
        Ok(self.begin_period(nic.engine())?)
    }

    /// Gives the `nth` QP of the end `id` the scenario's settings, and those that its path needs.
    fn configure(&self, connection: &mut Connection<'_>, id: EndId, nth: usize) {
        let case = self.case;
        let nic = &case.nic;
        let flow = &case.flows[id.flow];
        let widest = &self.context.paths[id.flow];
        let at_first = &self.context.periods[0].paths[id.flow];
        let class = TrafficClass(flow.class.traffic_class);

        let headers = &mut connection.headers;
        headers.flow = xroce_transport::Flow::from_label(draw(case, id, nth) as u32);
        headers.flow.source_port = nic.source_port.unwrap_or(headers.flow.source_port);
        headers.traffic_class = class;
        headers.tag_with(flow.class.pcp);
        connection.first_plane = flow.planes.start;
        connection.turn = id.flow * flow.qps + nth;

        if flow.qp_type == QpType::Mrc {
            let is_collective = flow.verb == Verb::Collective;
            let immediates = if is_collective {
                self.context.collective_depth
            } else {
                0
            };
            let base_rtt = self.defaults.base_rtt.map(|rtt| rtt + widest.lasting_delay);
            connection.mrc = widest.mrc(case, flow, immediates);
            connection.mrc.base_rtt = nic.mrc.base_rtt.or(base_rtt);
            connection.send.timeout = self.defaults.mrc_timeout;
        }

        let send = &mut connection.send;
        send.timeout = nic.timeout.unwrap_or(send.timeout.max(at_first.least_timeout(flow)));
        send.window = at_first.window(case, self.defaults.window);
        send.max_rd_atomic = widest.reads(flow);
        connection.receive.max_dest_rd_atomic = widest.reads(flow);
        connection.receive.delay = PathDelay {
            round_trip: Some(widest.shortest_round_trip),
            has_software_host: [flow.from, flow.to]
                .into_iter()
                .any(|host| self.context.is_software(host)),
            slowest_link: Some(self.context.slowest_link),
        };
        connection.receive.ack_class = nic.ack_dscp.map(|dscp| Class::new(dscp, class.ecn(), None));
    }

    /// Tells the end at `place`, or the rank that posts for it, where its peer's memory is.
    fn aim(&mut self, place: usize, peer_buffer: RemoteAddress) {
        let end = &mut self.ends[place];
        let flow = &self.case.flows[end.tally.flow];
        if end.id().is_requester(flow) {
            end.operation = operation(flow, peer_buffer);
        }
        if flow.verb == Verb::Collective
            && let Some(rank) = &mut self.rank
            && let Some(peer) =
                rank.peers_mut().iter_mut().find(|peer| peer.qps == end.stream.qps())
        {
            peer.buffer = peer_buffer;
        }
    }
}
