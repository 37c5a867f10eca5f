//! One host's share of a scenario's flows, as a step function. The simulator and the lab run the
//! same.

use std::collections::BTreeSet;
use std::net::IpAddr;

use xroce_nic::trace::Trace;
use xroce_nic::wire::{Network, UsidPath, Vlan};
use xroce_nic::{
    Access, Class, Counters, CqId, Data, Engine, NEVER, Nanos, Operation, Path, PortId,
};
use xroce_nic::{
    EvProfile, EvStatus, MrcParams, Psn, QpConfig, QpType, Qpn, ReceiveParams, Region, Remote,
    RemoteAddress,
};
use xroce_nic::{SendParams, SendRequest, Status, Transition, VerbsError};

use crate::scenario::{Case, Flow, Verb};
use crate::switch::mix;

const RECEIVES: usize = 64;
/// Enough for short messages to fill a link.
const MAX_DEPTH: usize = 256;

/// What differs between virtual time and real time.
#[derive(Clone, Copy, Debug)]
pub struct Defaults {
    /// The packets in flight to a peer.
    pub window: u32,
    /// The base round trip, unless it is to be measured.
    pub base_rtt: Option<Nanos>,
    pub mrc_timeout: u8,
}

/// A way that an end needs to its peer.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub plane: usize,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub route: Option<UsidPath>,
}

/// What one end of a flow tells the other.
#[derive(Clone, Debug)]
pub struct Offer {
    qps: Vec<Qpn>,
    buffer: RemoteAddress,
}

/// What one end of a flow has counted, over its QPs.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub flow: usize,
    /// Whether the data comes to this end.
    pub receives: bool,
    /// When the steady state began, when the duration was over, and after the last message.
    pub counters: [Counters; 3],
    /// When its last message completed, if it has a count of them.
    pub finished: Option<Nanos>,
    pub error: Option<Status>,
    /// On MRC, its first QP's EVs at the end, and the deepest reordering over all.
    pub evs: Vec<EvStatus>,
    pub reorder_depth: u64,
}

#[derive(Debug)]
struct End {
    tally: Tally,
    qps: Vec<Qpn>,
    /// Set if it posts the requests.
    operation: Option<Operation>,
    /// The QPs with room for a request, once for each.
    free: std::collections::VecDeque<usize>,
    posted: u64,
    completed: u64,
}

#[derive(Debug)]
pub struct Traffic<'a> {
    case: &'a Case,
    host: usize,
    cq: CqId,
    region: Region,
    defaults: Defaults,
    ends: Vec<End>,
    /// When ends may next post, if no completion comes first.
    timers: BTreeSet<(Nanos, usize)>,
    outstanding: u64,
    /// How many of the tallies' moments have passed.
    moments: usize,
    /// The trace, its interval, and when its next rows are due.
    trace: Option<(Trace<Vec<u8>>, Nanos, Nanos)>,
}

/// The indexes of the flows that each host takes part in.
pub fn flows_by_host(case: &Case) -> Vec<Vec<usize>> {
    let mut hosts = vec![Vec::new(); case.topology.hosts.len()];
    for (index, flow) in case.flows.iter().enumerate() {
        [flow.from, flow.to].into_iter().for_each(|host| hosts[host].push(index));
    }
    hosts
}

impl<'a> Traffic<'a> {
    /// Makes a host's QPs for `flows`. `defaults` apply where the scenario is silent.
    pub fn new(
        case: &'a Case,
        (host, flows): (usize, &[usize]),
        (defaults, interval): (Defaults, Option<Nanos>),
        engine: &mut Engine,
    ) -> Result<Self, VerbsError> {
        let window = case.nic.window.unwrap_or(defaults.window);
        // Twice the window keeps a QP busy, and soon drains when its flow stops.
        let depth = |flow: &Flow| {
            (2 * window as usize)
                .div_ceil(case.topology.shape.mtu.packets(flow.size as u32) as usize)
                .clamp(2, MAX_DEPTH)
        };
        let all = || flows.iter().map(|index| &case.flows[*index]);
        let pd = engine.create_pd();
        let cq = engine.create_cq(
            all()
                .map(|flow| flow.qps * depth(flow).max(RECEIVES))
                .sum::<usize>()
                .min(xroce_nic::MAX_CQ_DEPTH),
        )?;
        let region =
            engine.register(pd, all().map(|flow| flow.size).max().unwrap_or(0), Access::all())?;
        let trace = interval.and_then(|interval| Some((Trace::new(Vec::new()).ok()?, interval, 0)));
        let mut this = Self {
            case,
            host,
            cq,
            region,
            defaults: Defaults { window, ..defaults },
            ends: Vec::new(),
            timers: BTreeSet::new(),
            outstanding: 0,
            moments: 0,
            trace,
        };
        for (&index, flow) in flows.iter().zip(all()) {
            let tally = Tally { flow: index, receives: flow.to == host, ..Tally::default() };
            let mut config = QpConfig::new(flow.qp_type, pd, cq);
            config.send_depth =
                if tally.receives == (flow.verb == Verb::Read) { depth(flow) } else { 0 };
            config.receive_depth =
                if tally.receives && flow.verb == Verb::Send { RECEIVES } else { 0 };
            config.congestion = case.nic.congestion.unwrap_or(config.congestion);
            let qps =
                (0..flow.qps).map(|_| engine.create_qp(config)).collect::<Result<Vec<_>, _>>()?;
            for (nth, qp) in qps.iter().enumerate() {
                engine.modify_qp(*qp, Transition::Init { access: Access::all(), qkey: 0 })?;
                let (id, list) = (Self::id(this.ends.len(), nth), [this.region.sge(0..flow.size)]);
                (0..config.receive_depth).try_for_each(|_| engine.post_receive(*qp, id, &list))?;
            }
            let free = (0..config.send_depth * flow.qps).map(|slot| slot % flow.qps).collect();
            this.ends.push(End { tally, qps, operation: None, free, posted: 0, completed: 0 });
        }
        Ok(this)
    }

    fn id(end: usize, qp: usize) -> u64 {
        (end << 16 | qp) as u64
    }

    /// What its ends tell their peers, each with its flow and whether it is the receiving end.
    pub fn offers(&self) -> impl Iterator<Item = ((usize, bool), Offer)> + '_ {
        self.ends.iter().map(|end| {
            (
                (end.tally.flow, end.tally.receives),
                Offer { qps: end.qps.clone(), buffer: self.region.remote(0) },
            )
        })
    }

    fn hosts(&self, flow: &Flow) -> [usize; 2] {
        [self.host, flow.from + flow.to - self.host]
    }

    /// The ways that its ends need, one for each plane of each.
    pub fn ways(&self) -> Vec<Way> {
        let case = self.case;
        let of_flow = |flow: &Flow| {
            let (hosts, planes) = (self.hosts(flow), flow.planes.clone());
            let profile = case.profile(hosts, planes.clone());
            (0..).zip(planes).map(move |(index, plane)| {
                let [source, destination] = hosts.map(|host| {
                    case.topology.addresses(host, plane)[usize::from(case.nic.ipv6)].address
                });
                Way {
                    plane,
                    source,
                    destination,
                    route: profile.as_ref().and_then(|profile| profile.route_back(index, 0)),
                }
            })
        };
        self.ends.iter().flat_map(|end| of_flow(&case.flows[end.tally.flow])).collect()
    }

    /// Connects an end's `nth` QP, given a path on each of its planes.
    fn connect_qp(
        &self,
        (end, nth): (&End, usize),
        (planes, profile): (&[Path], Option<&EvProfile>),
        peer: Qpn,
        engine: &mut Engine,
    ) -> Result<(), VerbsError> {
        let (case, nic, qp) = (self.case, &self.case.nic, end.qps[nth]);
        let (flow, receives) = (&case.flows[end.tally.flow], end.tally.receives);
        // Both ends draw the same entropy and PSNs from the seed.
        let random = mix(case.seed_of(b'f', end.tally.flow), nth as u64);
        let psn = |receives: bool| Psn::new(mix(random, receives.into()) as u32);
        let dress = |way: &Path| {
            let vlan = flow.class.pcp.map(|pcp| Vlan { id: 0, pcp });
            let network =
                Network { vlan, traffic_class: flow.class.traffic_class, ..*way.network() };
            let path = Path::new(way.port(), network)
                .unwrap_or(*way)
                .with_flow(xroce_nic::Flow::from_label(random as u32));
            way.tunnel().map_or(path, |tunnel| path.with_tunnel(*tunnel))
        };
        let (mut path, mut send) = (dress(&planes[0]), SendParams::new(psn(receives)));
        if flow.qp_type == QpType::Mrc {
            let mut params = MrcParams::default();
            (params.config, params.profile) = (nic.mrc, profile.cloned());
            params.config.base_rtt = nic.mrc.base_rtt.or(self.defaults.base_rtt);
            params.more_planes = planes[1..].iter().map(dress).collect();
            engine.set_mrc(qp, params)?;
            send.timeout = self.defaults.mrc_timeout;
        } else if let Some(evs) = profile.map(EvProfile::evs) {
            // RC QPs are pinned to the paths in turn.
            path = evs[(end.tally.flow * flow.qps + nth) % evs.len()].steer(&path);
        }
        let mut receive = ReceiveParams::new(
            case.topology.shape.mtu,
            Some(Remote { path, qpn: peer, psn: psn(!receives) }),
        );
        receive.ack_class = nic.ack_dscp.map(|dscp| Class {
            traffic_class: dscp << 2 | flow.class.traffic_class & 3,
            pcp: None,
        });
        (receive.max_dest_rd_atomic, send.max_rd_atomic) = (64, 64);
        (send.window, send.timeout) = (self.defaults.window, nic.timeout.unwrap_or(send.timeout));
        engine.connect(qp, Access::all(), receive, send)
    }

    /// Connects its QPs. `paths` has one for each of its [`ways`](Self::ways).
    pub fn connect<'b>(
        &mut self,
        mut paths: &[Path],
        offer: impl Fn((usize, bool)) -> &'b Offer,
        engine: &mut Engine,
    ) -> Result<(), VerbsError> {
        for index in 0..self.ends.len() {
            let end = &self.ends[index];
            let (flow, theirs) =
                (&self.case.flows[end.tally.flow], offer((end.tally.flow, !end.tally.receives)));
            let planes = paths.split_off(..flow.planes.len()).ok_or(VerbsError::Unknown("path"))?;
            let profile = self.case.profile(self.hosts(flow), flow.planes.clone());
            for (nth, peer) in theirs.qps.iter().enumerate() {
                self.connect_qp((end, nth), (planes, profile.as_ref()), *peer, engine)?;
            }
            let end = &mut self.ends[index];
            if !end.free.is_empty() {
                self.timers.insert((flow.start, index));
                end.operation = Some(match flow.verb {
                    Verb::Write => Operation::Write { to: theirs.buffer, immediate: None },
                    Verb::Read => Operation::Read { from: theirs.buffer },
                    Verb::Send => Operation::SEND,
                });
            }
        }
        Ok(())
    }

    /// Takes completions, posts messages and takes samples. `time` counts from the case's start,
    /// and `now` is the engine's clock.
    pub fn step(
        &mut self,
        (time, now): (Nanos, Nanos),
        engine: &mut Engine,
    ) -> Result<(), VerbsError> {
        while let Some(completion) = engine.poll_cq(self.cq)? {
            let (index, nth) = ((completion.id >> 16) as usize, completion.id as u16);
            let end = &mut self.ends[index];
            let flow = &self.case.flows[end.tally.flow];
            if completion.status != Status::Success {
                end.tally.error.get_or_insert(completion.status);
            }
            if !completion.kind.is_receive() {
                (end.completed, self.outstanding) = (end.completed + 1, self.outstanding - 1);
                end.tally.finished = (Some(end.completed) == flow.messages
                    && end.tally.error.is_none())
                .then_some(time);
                end.free.push_back(nth.into());
                self.post(time, index, engine)?;
            } else if end.tally.error.is_none() {
                engine.post_receive(
                    completion.qpn,
                    completion.id,
                    &[self.region.sge(0..flow.size)],
                )?;
            }
        }
        while self.timers.first().is_some_and(|(due, _)| *due <= time)
            && let Some((_, index)) = self.timers.pop_first()
        {
            self.post(time, index, engine)?;
        }
        while self.next_moment() <= time {
            self.sample(self.moments, engine);
            self.moments += 1;
        }
        self.write_trace((time, now), engine)
    }

    fn post(&mut self, time: Nanos, index: usize, engine: &mut Engine) -> Result<(), VerbsError> {
        let end = &mut self.ends[index];
        let flow = &self.case.flows[end.tally.flow];
        let Some(operation) =
            end.operation.filter(|_| time < flow.stop && end.tally.error.is_none())
        else {
            return Ok(());
        };
        while Some(end.posted) != flow.messages
            && let Some(&nth) = end.free.front()
        {
            let due = flow.start
                + flow.rate.map_or(0, |rate| rate.time_for(end.posted * flow.size as u64));
            if due > time {
                self.timers.extend((due < flow.stop).then_some((due, index)));
                break;
            }
            let list = [self.region.sge(0..flow.size)];
            engine.post_send(
                end.qps[nth],
                &SendRequest::new(Self::id(index, nth), operation, Data::List(&list)),
            )?;
            end.free.pop_front();
            (end.posted, self.outstanding) = (end.posted + 1, self.outstanding + 1);
        }
        Ok(())
    }

    fn next_moment(&self) -> Nanos {
        [self.case.settle, self.case.duration].get(self.moments).copied().unwrap_or(NEVER)
    }

    fn sample(&mut self, moment: usize, engine: &Engine) {
        for end in &mut self.ends {
            end.qps
                .iter()
                .flat_map(|qp| engine.qp_counters(*qp))
                .for_each(|counters| end.tally.counters[moment] += counters);
        }
    }

    fn write_trace(
        &mut self,
        (time, now): (Nanos, Nanos),
        engine: &Engine,
    ) -> Result<(), VerbsError> {
        let Some((trace, interval, due)) = self.trace.as_mut().filter(|(.., due)| *due <= time)
        else {
            return Ok(());
        };
        *due = Some((time / *interval + 1) * *interval)
            .filter(|due| *due <= self.case.duration)
            .unwrap_or(NEVER);
        for end in &self.ends {
            let flow = &self.case.flows[end.tally.flow];
            let label = format!(
                "{}/h{}>h{}@h{}",
                self.case.name,
                flow.from + 1,
                flow.to + 1,
                self.host + 1
            );
            for qp in &end.qps {
                let status = engine.qp_status(now, *qp)?;
                let priority = status.queue.map(|(port, priority): (PortId, usize)| {
                    engine.priority_counters(now, port)[priority]
                });
                // Writing to memory cannot fail.
                let _ = trace.record(time, &label, &status, priority.as_ref());
            }
        }
        Ok(())
    }

    /// When it must next be stepped, even if no frame comes.
    pub fn deadline(&self) -> Nanos {
        let timer = self.timers.first().map_or(NEVER, |(due, _)| *due);
        timer.min(self.next_moment()).min(self.trace.as_ref().map_or(NEVER, |(.., due)| *due))
    }

    /// Whether it waits for completions.
    pub fn is_busy(&self) -> bool {
        self.outstanding > 0
    }

    /// Returns its tallies, and its trace with a header line.
    pub fn finish(mut self, engine: &Engine) -> (Vec<Tally>, Vec<u8>) {
        self.sample(2, engine);
        for End { qps, tally, .. } in &mut self.ends {
            for status in qps.iter().rev().filter_map(|qp| engine.mrc_status(*qp).ok()?) {
                (tally.evs, tally.reorder_depth) =
                    (status.evs, tally.reorder_depth.max(status.reorder_depth));
            }
        }
        (
            self.ends.into_iter().map(|end| end.tally).collect(),
            self.trace.map_or(Vec::new(), |(trace, ..)| trace.into_inner()),
        )
    }
}
