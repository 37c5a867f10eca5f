//! The main loop: it runs the device and a workload, and listens to the peer.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use xroce_nic::link::BATCH;
use xroce_nic::{Device, NEVER, Nanos};

use super::peer::{Channel, GLANCE};
use super::settings::Settings;
use super::workload::Workload;

/// Without traffic for this long, the loop starts to make system calls, and lets others have its
/// core: the peer may be one of them.
const SPIN: Nanos = 100_000;
/// Without traffic for this long, it sleeps. Waking would add to the latency of a shorter trip.
const SLEEP: Nanos = 20_000_000;

pub struct Driver {
    pub device: Device,
    pub channel: Channel,
    /// The most frames between two steps of the workload.
    batch: usize,
    /// It sleeps as soon as it is idle.
    sleepy: bool,
    pub now: Nanos,
    /// When a frame last moved.
    active: Nanos,
    /// When it last looked up from the traffic.
    looked: Nanos,
}

impl Driver {
    pub fn new(device: Device, channel: Channel) -> Self {
        let now = device.now();
        Self { device, channel, batch: BATCH, sleepy: false, now, active: now, looked: now }
    }

    /// Gets ready for a size's traffic.
    pub fn begin(&mut self, settings: &Settings) {
        self.batch = if settings.flags.verify_data { 1 } else { BATCH };
        self.sleepy = settings.flags.events;
        self.now = self.device.now();
        self.active = self.now;
    }

    /// How long no frame has moved.
    pub fn idle(&self) -> Nanos {
        self.now - self.active
    }

    /// Receives, steps and transmits, so that an answer leaves with the ACK for its question.
    /// Returns true when it is time to look at anything else.
    #[inline]
    pub fn turn(&mut self, mut workload: Option<&mut (dyn Workload + '_)>) -> Result<bool> {
        let before = self.device.now();
        let mut received = 0;
        loop {
            let frames = self.device.receive(before, self.batch);
            self.now = if frames > 0 || received > 0 { self.device.now() } else { before };
            if let Some(workload) = &mut workload {
                workload.step(self.now, (frames > 0).then_some(before), &mut self.device)?;
            }
            received += frames;
            if frames < self.batch || received >= BATCH {
                break;
            }
        }
        if received + self.device.transmit(self.now) > 0 {
            self.active = self.now;
        }
        let spin = if self.sleepy { 1 } else { SPIN };
        let look = self.idle() >= spin || self.now - self.looked >= GLANCE.as_nanos() as Nanos;
        if look {
            self.looked = self.now;
        }
        Ok(look)
    }

    /// Gives up the core if there is no traffic, until `deadline` at the latest.
    pub fn rest(&mut self, deadline: Nanos) {
        // A sleep may last this much longer than it was asked to.
        let left = deadline.saturating_sub(self.now + 2 * SPIN);
        if left > 0 && (self.idle() >= SLEEP || (self.sleepy && self.idle() > 0)) {
            self.device.wait(Duration::from_nanos(left).min(GLANCE), self.channel.descriptor());
        } else if self.idle() >= SPIN {
            thread::yield_now();
        }
    }

    /// Waits for the peer's next message, and answers its packets meanwhile.
    pub fn receive(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut look = true;
        loop {
            if look {
                if let Some(message) = self.channel.take(len)? {
                    return Ok(message);
                }
                self.rest(NEVER);
            }
            look = self.turn(None)?;
        }
    }

    /// One step of the handshake: the client speaks first.
    pub fn exchange(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        if self.channel.is_client {
            self.channel.send(message);
        }
        let answer = self.receive(message.len())?;
        if !self.channel.is_client {
            self.channel.send(message);
        }
        Ok(answer)
    }

    /// Answers the peer's packets until it has said farewell or hung up, or for `patience`.
    pub fn linger(&mut self, patience: Nanos) {
        let end = self.device.now() + patience;
        while self.channel.farewell.is_none() && self.channel.closed.is_none() && self.now < end {
            if self.turn(None).unwrap_or(true) {
                self.rest(end);
                self.channel.poll();
            }
        }
    }
}
