//! A model of a physical NIC, between a host's engine and its simulated port.
//!
//! It has a transmit ring for each priority, obeys pauses itself and shows them only as counters.
//! It sends none. Frames take a random time through it, each way.

use std::collections::VecDeque;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use xroce_fabric::sim::Port;
use xroce_nic::link::{Fill, Link, Stamp};
use xroce_nic::wire::{Frame, FrameMut, MAX_FRAME, Pause};
use xroce_nic::{Arbiter, Counter, Counters, NEVER, Nanos, Pacer, PauseReceiver, PortConfig};
use xroce_nic::{Priorities, Rate};

use crate::trial::Pauses;

const TX_RING: usize = 128;
const RX_RING: usize = 1024;

/// How a modelled NIC and its host behave. By default they are sound.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Physical {
    /// The most by which a received frame is late. 20 µs by default.
    pub rx_jitter: Nanos,
    /// The same for one that is sent. 2 µs by default.
    pub tx_jitter: Nanos,
    /// Whether it stamps frames as they arrive. Not by default.
    pub stamps: bool,
    /// Whether it has pause counters.
    pub counts_pauses: bool,
    /// How often those are brought up to date. By default, whenever they are read.
    pub counter_lag: Nanos,
    /// Whether it stops when it is paused.
    pub obeys_pauses: bool,
    /// Whether it keeps RoCE packets from its host, as a ConnectX may. Not by default.
    pub keeps_roce: bool,
    /// The most that its host can send.
    pub send_rate: Option<Rate>,
    /// The most that its host can receive.
    pub receive_rate: Option<Rate>,
}

impl Default for Physical {
    fn default() -> Self {
        Self {
            rx_jitter: 20_000,
            tx_jitter: 2_000,
            stamps: false,
            counts_pauses: true,
            counter_lag: 0,
            obeys_pauses: true,
            keeps_roce: false,
            send_rate: None,
            receive_rate: None,
        }
    }
}

/// A frame, and when it is through.
type Ring = VecDeque<(Nanos, Vec<u8>)>;

pub struct Nic {
    model: Physical,
    config: PortConfig,
    now: Nanos,
    /// What its host's clock reads then.
    local: Nanos,
    tx: [Ring; 8],
    rx: Ring,
    /// When each frame of `rx` arrived, and the one that was taken last.
    arrivals: (VecDeque<Nanos>, Nanos),
    arbiter: Arbiter,
    paused: PauseReceiver,
    /// The pauses so far, those that the counters show, and when they were last brought up to date.
    counted: (Pauses, Pauses, Nanos),
    /// What holds the host to its rates: sending, then receiving.
    limits: [Option<Pacer>; 2],
    /// The priorities for which the engine had nothing when it was last asked.
    idle: Priorities,
    overflowed: u64,
    room: Box<[u8; MAX_FRAME]>,
    rng: ChaCha8Rng,
}

impl Nic {
    pub fn new(model: Physical, config: &PortConfig, seed: u64) -> Self {
        Self {
            model,
            config: config.clone(),
            now: 0,
            local: 0,
            tx: Default::default(),
            rx: Ring::new(),
            arrivals: Default::default(),
            arbiter: Arbiter::new(config.qos.weights),
            paused: PauseReceiver::default(),
            counted: Default::default(),
            limits: [model.send_rate, model.receive_rate].map(|rate| Some(Pacer::new(rate?, 1))),
            idle: Priorities::ALL,
            overflowed: 0,
            room: Box::new([0; _]),
            rng: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    pub fn advance(&mut self, now: Nanos, local: Nanos) {
        let ((total, shown, since), lag) = (&mut self.counted, self.model.counter_lag);
        if now >= *since + lag {
            (*shown, *since) = (*total, now - now.checked_rem(lag).unwrap_or(0));
        }
        (self.now, self.local) = (now, local);
    }

    pub fn pauses(&self) -> Pauses {
        Some(self.counted.1).filter(|_| self.model.counts_pauses).unwrap_or_default()
    }

    pub fn deliver(&mut self, frame: Vec<u8>) {
        let Some(pause) = Pause::parse(&frame) else {
            if self.model.keeps_roce {
                return;
            }
            if self.rx.len() == RX_RING {
                return self.overflowed += 1;
            }
            // As under interrupt moderation, a frame that finds others waiting shares their wait.
            let waiting = self.rx.back().map(|(due, _)| *due).filter(|due| *due > self.now);
            let due = waiting.unwrap_or(self.now + self.rng.random_range(0..=self.model.rx_jitter));
            self.rx.push_back((due, frame));
            return self.arrivals.0.push_back(self.now);
        };
        let (stops, total) = (pause.stops(), &mut self.counted.0);
        match pause.link_wide {
            true => total.link_wide += u64::from(!stops.is_empty()),
            false => stops.iter().for_each(|priority| total.pfc[priority] += 1),
        }
        let obeyed = if pause.link_wide { Priorities::ALL } else { self.config.qos.pfc };
        if self.model.obeys_pauses {
            self.paused.handle(self.now, &pause, obeyed, self.config.rate);
        }
    }

    fn limit(&self, direction: usize) -> Nanos {
        self.limits[direction].as_ref().map_or(0, Pacer::ready_at)
    }

    /// Gives the port a frame if it can take one, and says when there may be more to do.
    pub fn serve(&mut self, port: &mut Port) -> Nanos {
        let (now, paused) = (self.now, self.paused.expire(self.now));
        let due =
            |tx: &[Ring; 8], priority: usize| tx[priority].front().map_or(NEVER, |(due, _)| *due);
        port.transmit(&mut |_, room| {
            let ready =
                (!paused).iter().filter(|priority| due(&self.tx, *priority) <= now).collect();
            let priority = self.arbiter.pick(ready)?;
            let (_, frame) = self.tx[priority].pop_front()?;
            self.arbiter.charge(priority, frame.len());
            room.write(0, &frame);
            Some(frame.len())
        });
        let sending = (!paused).iter().map(|priority| due(&self.tx, priority));
        let sending = sending.fold(self.paused.deadline(Priorities::ALL), Nanos::min);
        let receiving = self.rx.front().map_or(NEVER, |(due, _)| self.limit(1).max(*due));
        sending.max(port.ready_at()).min(receiving)
    }
}

impl Link for Nic {
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize {
        let mut count = 0;
        while count < max
            && self.limit(1) <= self.now
            && let Some((_, frame)) = self.rx.pop_front_if(|(due, _)| *due <= self.now)
        {
            self.limits[1].iter_mut().for_each(|pacer| pacer.charge(self.now, frame.len()));
            self.arrivals.1 = self.arrivals.0.pop_front().unwrap_or(self.now);
            take(Frame::from(&frame[..]));
            count += 1;
        }
        count
    }

    fn stamp(&self) -> Option<Stamp> {
        self.model.stamps.then_some(Stamp { time: self.arrivals.1, by_hardware: true })
    }

    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize {
        let mut count = 0;
        self.idle = Priorities::NONE;
        for priority in (0..8).rev() {
            while self.tx[priority].len() < TX_RING && self.limit(0) <= self.now {
                let Some(len) =
                    fill(Priorities::only(priority), &mut FrameMut::from(&mut self.room[..]))
                else {
                    self.idle.set(priority, true);
                    break;
                };
                self.limits[0].iter_mut().for_each(|pacer| pacer.charge(self.now, len));
                let due = self.now + self.rng.random_range(0..=self.model.tx_jitter);
                let frame = self.room[..len].to_vec();
                self.tx[priority].extend(Pause::parse(&frame).is_none().then_some((due, frame)));
                count += 1;
            }
        }
        count
    }

    /// While a ring is full, the engine looks again every few frames.
    fn ready_at(&self) -> Nanos {
        let is_full = (!self.idle).iter().any(|priority| self.tx[priority].len() == TX_RING);
        let patience = self.config.rate.time_for(8 * MAX_FRAME as u64);
        self.local + self.limit(0).saturating_sub(self.now).max(if is_full { patience } else { 0 })
    }

    fn capacity(&self) -> usize {
        RX_RING
    }

    fn waiting(&mut self) -> usize {
        self.rx.len()
    }

    fn count_drops(&mut self, counters: &mut Counters) {
        counters.add(Counter::HostRxRingFull, self.overflowed);
    }
}
