//! The QPs of one host's streams, and the WRITEs that it posts on them.

use anyhow::{Context, Result, ensure};
use xroce_nic::wire::{Network, Vlan};
use xroce_nic::{Access, CqId, Data, Engine, Flow, Mtu, NEVER, Nanos, Operation, Path, PdId, Psn};
use xroce_nic::{QpConfig, QpType, Qpn, ReceiveParams, Region, Remote, RemoteAddress};
use xroce_nic::{SendParams, SendRequest, Status, Transition};

use super::Host;
use crate::protocol::{Offer, Setting};
use crate::trial::{Stream, Time, Trial};

/// The packets of a message, on a stream that is neither paced nor counted.
const MESSAGE: usize = 16;
const MAX_ENDS: usize = 4096;
/// The most messages that a QP has outstanding.
const DEPTH: usize = 64;

struct End {
    index: usize,
    stream: Stream,
    qp: Qpn,
    /// Set while it has packets to send.
    target: Option<RemoteAddress>,
    posted: u64,
    outstanding: usize,
    /// When its pace allows the next packet.
    next: Nanos,
}

pub struct Flows {
    me: usize,
    length: Nanos,
    pd: PdId,
    cq: CqId,
    region: Region,
    ends: Vec<End>,
    /// When an end may next post, if no completion comes first.
    due: Nanos,
}

/// The first PSN of the stream that a QP receives. A switch that makes CNPs tells flows by their PSNs.
pub fn first_psn(receiver: Qpn) -> Psn {
    Psn::new(receiver.get().wrapping_mul(0x9e_3779))
}

impl End {
    fn is_greedy(&self) -> bool {
        self.stream.gap == 0 && self.stream.burst.is_none()
    }

    /// When its next message is due.
    fn due(&self) -> Nanos {
        let Stream { start, stop, burst, dcqcn, .. } = self.stream;
        // UC completes as it sends, so a few messages keep it busy, and soon drain at its stop.
        let depth = if self.is_greedy() && !dcqcn { 4 } else { DEPTH };
        let round = burst
            .map_or(0, |(packets, period)| (self.posted / packets.max(1)).saturating_mul(period));
        let due = start.saturating_add(round).max(self.next);
        if self.target.is_some() && self.outstanding < depth && due < stop { due } else { NEVER }
    }

    fn post(&mut self, engine: &mut Engine, (id, region): (u64, &Region), time: Nanos) {
        let (gap, size) = (self.stream.gap, self.stream.size);
        // A host that was late catches up a little, but not in a burst that would fill a queue.
        let credit = gap.saturating_mul(16).clamp(100_000, 2_000_000);
        while self.due() <= time
            && let Some(to) = self.target.filter(|_| time < self.stream.stop)
        {
            let list = [region.sge(0..if self.is_greedy() { MESSAGE * size } else { size })];
            let request =
                SendRequest::new(id, Operation::Write { to, immediate: None }, Data::List(&list));
            self.next = self.due().max(time.saturating_sub(credit)).saturating_add(gap);
            self.target = engine.post_send(self.qp, &request).ok().map(|()| to);
            (self.posted, self.outstanding) = (self.posted + 1, self.outstanding + 1);
        }
        self.target.take_if(|_| time >= self.stream.stop);
    }
}

impl Flows {
    pub fn new(engine: &mut Engine, trial: &Trial, me: usize) -> Result<Self> {
        let streams = trial.streams.iter().enumerate();
        let ours: Vec<_> = streams.filter(|(_, it)| [it.from, it.to].contains(&me)).collect();
        ensure!(ours.len() <= MAX_ENDS, "a host has at most {MAX_ENDS} streams in a trial");
        let pd = engine.create_pd();
        let cq = engine.create_cq((ours.len() + 1) * DEPTH)?;
        let region = engine.register(
            pd,
            MESSAGE * Mtu::MAX.bytes(),
            Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        )?;
        let end = |(index, stream): (usize, &Stream)| {
            let mut config =
                QpConfig::new(if stream.dcqcn { QpType::Rc } else { QpType::Uc }, pd, cq);
            (config.send_depth, config.receive_depth) = (DEPTH, 0);
            let (qp, stream) = (engine.create_qp(config)?, stream.clone());
            Ok(End { index, stream, qp, target: None, posted: 0, outstanding: 0, next: 0 })
        };
        let ends = ours.into_iter().map(end).collect::<Result<_>>()?;
        Ok(Self { me, length: trial.length, pd, cq, region, ends, due: 0 })
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn sends(&self) -> bool {
        self.ends.iter().any(|end| end.stream.from == self.me)
    }

    pub fn offers(&self) -> Vec<Offer> {
        let RemoteAddress { addr: address, rkey: key } = self.region.remote(0);
        self.ends.iter().map(|end| Offer { qp: end.qp.get(), address, key }).collect()
    }

    /// Connects its `nth` end. Returns that stream's index, its QP and its path.
    pub fn connect(
        &mut self,
        host: &mut impl Host,
        (nth, peer): (usize, &Offer),
        setting: &Setting,
    ) -> Result<(usize, Qpn, Path)> {
        let End { index, stream, qp, target, .. } = &mut self.ends[nth];
        let (sends, qpn) = (stream.from == self.me, Qpn::new(peer.qp));
        let address = |host: usize| setting.addresses.get(host).copied().context("no such host");
        let ends = [address(self.me)?, address(if sends { stream.to } else { stream.from })?];
        let route = stream.route.as_deref().filter(|_| sends).map(str::parse).transpose();
        let way = host.path(ends, route.map_err(anyhow::Error::msg)?)?;
        let id = way.network().vlan.map(|vlan| vlan.id).or(stream.pcp.map(|_| 0));
        let network = Network {
            vlan: id.map(|id| Vlan { id, pcp: stream.pcp.unwrap_or(0) }),
            traffic_class: stream.dscp << 2 | stream.ecn & 3,
            hop_limit: stream.hop_limit,
            ..*way.network()
        };
        let flow = stream.flow_label.map_or(Flow::between(*qp, qpn), Flow::from_label);
        let path = Path::new(way.port(), network).unwrap_or(way).with_flow(flow);
        let path = way.tunnel().map_or(path, |tunnel| path.with_tunnel(*tunnel));

        let mtu = Mtu::all()
            .find(|mtu| mtu.bytes() >= stream.size)
            .context("the packets are too long")?;
        let (engine, link) = host.split();
        let psn = first_psn(if sends { qpn } else { *qp });
        let mut send = SendParams::new(psn);
        // A lost tail costs at most a quarter of the trial.
        send.timeout = (self.length / 4 / 4096).max(2).ilog2() as u8;
        send.window = (link.capacity() as u32 / 2).max(1);
        let receive = ReceiveParams::new(mtu, Some(Remote { path, qpn, psn }));
        engine.connect(*qp, Access::REMOTE_WRITE, receive, send)?;
        *target = sends.then_some(RemoteAddress { addr: peer.address, rkey: peer.key });
        Ok((*index, *qp, path))
    }

    /// Takes completions and posts what is due. Returns the time at which it is next due.
    pub fn step(&mut self, engine: &mut Engine, time: Time) -> Nanos {
        let Ok(time) = Nanos::try_from(time) else { return 0 };
        while let Ok(Some(completion)) = engine.poll_cq(self.cq) {
            let end = &mut self.ends[completion.id as usize];
            end.outstanding -= 1;
            end.target.take_if(|_| completion.status != Status::Success);
            self.due = self.due.min(end.due());
        }
        if time >= self.length && self.due != NEVER {
            for end in self.ends.iter_mut().filter(|end| end.stream.from == self.me) {
                // Any state may go to the error state, which drops what has not been sent.
                let _ = engine.modify_qp(end.qp, Transition::Error);
                end.target = None;
            }
            self.due = NEVER;
        } else if time >= self.due {
            (0..)
                .zip(&mut self.ends)
                .for_each(|(id, end)| end.post(engine, (id, &self.region), time));
            self.due = self.ends.iter().map(End::due).fold(self.length, Nanos::min);
        }
        self.due
    }

    /// The rate that DCQCN allows each stream that it sends with that.
    pub fn rates(&self, engine: &Engine, now: Nanos) -> Vec<(usize, f64)> {
        let rate = |end: &End| {
            Some((end.index, engine.qp_status(now, end.qp).ok()?.congestion?.rate.bps()))
        };
        self.ends.iter().filter(|end| end.stream.from == self.me).filter_map(rate).collect()
    }

    pub fn destroy(self, engine: &mut Engine) {
        // Each fails only if it is in use, and nothing else uses them.
        for end in &self.ends {
            let _ = engine.destroy_qp(end.qp);
        }
        let _ = (
            engine.deregister(self.region),
            engine.destroy_cq(self.cq),
            engine.destroy_pd(self.pd),
        );
    }
}
