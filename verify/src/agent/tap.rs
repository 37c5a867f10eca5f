//! Counts every frame between the engine and its link, whatever the QPs then make of it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use xroce_nic::link::{Fill, Link, Stamp};
use xroce_nic::wire::{Datagram, Frame, Network, Opcode, Pause, ROCE_PORT, Verb};
use xroce_nic::{Counters, Gid, Nanos, Psn, Qpn, Rate};

use super::flows::first_psn;
use crate::protocol::Setting;
use crate::trial::{BINS, HOP_LIMIT, MAX_SAMPLES, Reading, Sample, Tally, Time, Trial};

/// A trial's capture has this many of its first frames, and as many marks, pauses and CNPs.
const CAPTURED: usize = 48;
const SNAP_LENGTH: usize = 160;
/// No path has more hops.
const MAX_HOPS: u8 = 30;

#[derive(Clone, Copy, Default)]
struct Watch {
    sends: bool,
    sampled: bool,
    source_port: u16,
    /// The PSN after the highest so far.
    expected: Psn,
}

#[derive(Default)]
pub struct Tap {
    pub reading: Reading,
    watches: Vec<Watch>,
    /// The stream of each of its own QPs, and of each of its peers'.
    own: BTreeMap<u32, usize>,
    peers: BTreeMap<(u32, [u8; 16]), usize>,
    length: Nanos,
    arrivals: u64,
    pub last_arrival: Time,
    /// If the link's stamps are wanted: the first, with the time that it stands for.
    stamps: Option<Option<(Stamp, Time)>>,
    /// The stream whose last sample is of the frame that came last.
    just_sampled: Option<usize>,
    /// The room in the capture for ordinary frames, and for others.
    room: [usize; 2],
}

impl Tap {
    pub fn new(trial: &Trial, setting: &Setting) -> Self {
        let watches = trial.streams.iter().map(|stream| Watch {
            sends: stream.from == setting.me,
            sampled: stream.sampled,
            ..Watch::default()
        });
        Self {
            watches: watches.collect(),
            length: trial.length,
            stamps: (trial.stamped == Some(setting.me)).then_some(None),
            room: [if setting.capture { CAPTURED } else { 0 }; 2],
            ..Self::default()
        }
    }

    /// Tells it a stream's QPs, and the headers of this end.
    pub fn follow(&mut self, index: usize, (own, peer): (Qpn, u32), network: &Network) {
        self.own.insert(own.get(), index);
        self.peers.insert((peer, network.destination.0), index);
        let watch = &mut self.watches[index];
        watch.source_port = network.source_port;
        watch.expected = first_psn(if watch.sends { Qpn::new(peer) } else { own });
        self.tally(index).bins = vec![0; BINS];
    }

    pub fn tally(&mut self, index: usize) -> &mut Tally {
        self.reading.tallies.entry(index).or_default()
    }

    /// The packets of a stream that have left or arrived.
    pub fn count(&self, index: usize) -> u64 {
        self.reading.tallies.get(&index).map_or(0, |tally| tally.packets + tally.all_trimmed())
    }

    pub fn expired(&mut self, router: IpAddr, port: u16) {
        if let Some(index) = self.watches.iter().position(|it| it.sends && it.source_port == port) {
            let routers = &mut self.tally(index).routers;
            routers.extend((routers.len() < 16).then_some(router));
        }
    }

    pub fn capture(&mut self, time: Time, frame: Frame<'_>, notable: bool) {
        let room = &mut self.room[usize::from(notable)];
        if *room > 0 {
            *room -= 1;
            let head = frame.slice(0..frame.len().min(SNAP_LENGTH)).to_vec();
            self.reading.frames.push((time, frame.len(), head));
        }
    }

    fn see(&mut self, time: Time, frame: Frame<'_>, leaving: bool) {
        if let Some(pause) = Pause::parse(frame.parts()[0]) {
            let (pauses, stops) = (&mut self.reading.pauses, pause.stops());
            match pause.link_wide {
                _ if leaving => {}
                true => pauses.link_wide += u64::from(!stops.is_empty()),
                false => stops.iter().for_each(|priority| pauses.pfc[priority] += 1),
            }
            return self.capture(time, frame, true);
        }
        let Ok(datagram) = Datagram::parse_head(frame, ROCE_PORT) else { return };
        let (qp, Gid(destination)) = (datagram.bth.dest_qp().get(), datagram.network.destination);
        let index = if leaving { self.peers.get(&(qp, destination)) } else { self.own.get(&qp) };
        let Some(&index) = index else { return };
        let is_cnp =
            Opcode::from_code(datagram.bth.opcode()).is_some_and(|it| it.verb == Verb::Cnp);
        self.capture(time, frame, is_cnp || datagram.network.congestion_experienced());
        if self.watches[index].sends == leaving && !is_cnp {
            self.see_data(time, index, (&datagram, frame.len()));
        } else if is_cnp {
            let (sampled, tally) = (self.watches[index].sampled, self.tally(index));
            if (HOP_LIMIT - MAX_HOPS..=HOP_LIMIT).contains(&datagram.network.hop_limit) {
                tally.cnps += 1;
                tally
                    .cnp_times
                    .extend((sampled && tally.cnp_times.len() < MAX_SAMPLES).then_some(time));
            } else {
                tally.switch_cnps += 1;
            }
        }
    }

    fn see_data(&mut self, time: Time, index: usize, (datagram, len): (&Datagram<'_>, usize)) {
        let (watch, network, psn) =
            (&mut self.watches[index], &datagram.network, datagram.bth.psn());
        let tally = self.reading.tallies.entry(index).or_default();
        if !watch.sends {
            (self.arrivals, self.last_arrival) = (self.arrivals + 1, time);
        }
        if !datagram.is_whole() || datagram.is_shortened() {
            *tally.trimmed.entry(network.traffic_class >> 2).or_default() += 1;
            tally.trimmed_length = tally.trimmed_length.max(len);
            return;
        }
        let (marked, class) = (network.congestion_experienced(), network.class());
        tally.first = if tally.packets == 0 { time } else { tally.first };
        (tally.packets, tally.bytes) = (tally.packets + 1, tally.bytes + len as u64);
        (tally.last, tally.hop_limit) = (time, network.hop_limit);
        tally.marked += u64::from(marked);
        match psn.since(watch.expected) {
            ..0 => tally.reordered += 1,
            _ => watch.expected = psn.plus(1),
        }
        if tally.classes.len() < 8 && !tally.classes.contains(&(class.traffic_class, class.pcp)) {
            tally.classes.push((class.traffic_class, class.pcp));
        }
        if let Some(bin) = tally.bins.get_mut(time.max(0) as usize * BINS / self.length as usize) {
            *bin += 8 * (len + Rate::FRAME_OVERHEAD) as u64;
        }
        if watch.sampled && tally.samples.len() < MAX_SAMPLES {
            tally.samples.push(Sample(psn.get(), time, self.arrivals, marked));
            self.just_sampled = Some(index);
        }
    }

    /// Gives the frame that came last its true time. One that another clock stamped is forgotten.
    fn restamp(&mut self, time: Time, stamp: Option<Stamp>) {
        let (Some(index), Some(stamp), Some(first)) = (self.just_sampled, stamp, &mut self.stamps)
        else {
            return;
        };
        let (first, origin) = *first.get_or_insert((stamp, time));
        self.reading.hardware_stamps = first.by_hardware;
        let samples = &mut self.tally(index).samples;
        if let Some(Sample(psn, _, place, marked)) =
            samples.pop().filter(|_| stamp.by_hardware == first.by_hardware)
        {
            samples.push(Sample(
                psn,
                origin + stamp.time.wrapping_sub(first.time) as Time,
                place,
                marked,
            ));
        }
    }
}

/// A link with a tap on it, at one moment.
pub struct Tapped<'a> {
    pub link: &'a mut dyn Link,
    pub tap: &'a mut Tap,
    pub time: Time,
}

impl Link for Tapped<'_> {
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize {
        let Self { link, tap, time } = self;
        let (step, mut count) = (if tap.stamps.is_some() { 1 } else { max }, 0);
        loop {
            tap.just_sampled = None;
            let taken = link.receive(step, &mut |frame| {
                tap.see(*time, frame, false);
                take(frame);
            });
            tap.restamp(*time, link.stamp());
            count += taken;
            if taken < step || count >= max {
                return count;
            }
        }
    }

    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize {
        self.link.transmit(&mut |priorities, frame| {
            let len = fill(priorities, frame)?;
            self.tap.see(self.time, frame.filled(len), true);
            Some(len)
        })
    }

    fn has_backlog(&self) -> bool {
        self.link.has_backlog()
    }

    fn patience(&self) -> Nanos {
        self.link.patience()
    }

    fn ready_at(&self) -> Nanos {
        self.link.ready_at()
    }

    fn capacity(&self) -> usize {
        self.link.capacity()
    }

    fn waiting(&mut self) -> usize {
        self.link.waiting()
    }

    fn count_drops(&mut self, counters: &mut Counters) {
        self.link.count_drops(counters);
    }
}
