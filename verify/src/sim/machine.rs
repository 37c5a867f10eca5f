//! One simulated host: its engine, its NIC, its clock, and the little of a kernel that an agent needs.

use std::collections::VecDeque;
use std::net::IpAddr;

use anyhow::{Context, Result};
use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use xroce_engine::link::Link;
use xroce_engine::{Engine, PortConfig};
use xroce_fabric::Case;
use xroce_fabric::sim::{Network, Port};
use xroce_nic::internal::Audit;
use xroce_transport::wire::lldp::Lldp;
use xroce_transport::{Counters, NEVER, Nanos, Path, PortId};
use xroce_workload::connect::{PathFinder, PathRequest};

use super::card::Installed;
use super::hardware::Hardware;
use super::nic::{ModelledNic, Physical};
use crate::agent::{Expiry, Host};
use crate::protocol::{Advertisement, HostInfo};
use crate::trial::Pauses;

/// An agent uses only its host's first plane.
pub const PLANE: usize = 0;
const PORT: PortId = PortId(PLANE as u8);

/// A stalling host stalls once in this many times the length of its stall.
const STALL_PERIODS: u64 = 10;
/// A physical host's clock starts from less than this, which is about 18 minutes.
const MOST_CLOCK_OFFSET: Nanos = 1 << 40;
/// A physical host's clock gains fewer parts in a million than this.
const MOST_CLOCK_GAIN_PPM: u64 = 100;
const MILLION: u64 = 1_000_000;

/// What kind of host one is.
#[derive(Clone, Copy, Debug, Default)]
#[expect(
    clippy::large_enum_variant,
    reason = "a run has one for each of a few hosts"
)]
pub enum Model {
    /// A host on a virtual link, where xroce itself obeys and sends pause frames.
    #[default]
    Virtual,
    /// A host on a virtual link that stalls for this long, once in every ten times that.
    Stalling(Nanos),
    /// A host with a physical NIC, and a clock of its own.
    Physical(Physical),
}

/// A host's clock. The default one shows the simulation's time.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    offset: Nanos,
    gain_ppm: u64,
}

impl Clock {
    fn random(rng: &mut ChaCha8Rng) -> Self {
        Self {
            offset: rng.random_range(0..MOST_CLOCK_OFFSET),
            gain_ppm: rng.random_range(0..MOST_CLOCK_GAIN_PPM),
        }
    }

    /// What the clock reads at a time of the simulation.
    fn reading_at(self, time: Nanos) -> Nanos {
        self.offset + time + time * self.gain_ppm / MILLION
    }

    /// The first time of the simulation at which the clock may show this reading.
    pub fn time_of(self, reading: Nanos) -> Nanos {
        if reading == NEVER {
            return NEVER;
        }
        let elapsed = u128::from(reading.saturating_sub(self.offset));
        (elapsed * u128::from(MILLION) / u128::from(MILLION + self.gain_ppm)) as Nanos
    }
}

/// Sets a port up for a model of host.
fn install(model: Model, case: &Case, config: &mut PortConfig) -> Installed {
    let info = match model {
        Model::Physical(Physical { card: Some(card), .. }) => return card.install(case, config),
        Model::Physical(ideal) => {
            config.software_pause = false;
            HostInfo {
                driver: "physical".into(),
                counts_pauses: Some(ideal.counts_pauses),
                counter_lag_ns: ideal.counter_lag,
                sends_pauses: Some(false),
                ..HostInfo::of_port(config)
            }
        }
        Model::Virtual | Model::Stalling(_) => {
            config.software_pause = true;
            HostInfo {
                driver: "virtual".into(),
                counts_pauses: Some(true),
                sends_pauses: Some(true),
                ..HostInfo::of_port(config)
            }
        }
    };
    Installed {
        hardware: Hardware::default(),
        info: HostInfo { datapath: "simulated".into(), ..info },
    }
}

/// One simulated host.
pub struct Machine {
    /// The host's index in its scenario.
    pub index: usize,
    model: Model,
    engine: Engine,
    /// The host's end of its cable.
    pub port: Port,
    /// What stands between the engine and the port, unless the link is virtual.
    nic: Option<ModelledNic>,
    pub clock: Clock,
    /// The simulation's time.
    now: Nanos,
    /// What the host has last heard by LLDP.
    neighbour: Option<Advertisement>,
    /// The reports of an expired TTL that the agent has not taken yet: who sent each, and the UDP
    /// source port of the packet that expired.
    expiries: VecDeque<Expiry>,
}

impl Machine {
    /// Makes the host with this index in a case. Returns it with what its agent would find out.
    pub fn new(
        case: &Case,
        network: &Network<'_>,
        index: usize,
        model: Model,
        rng: &mut ChaCha8Rng,
    ) -> (Self, HostInfo) {
        let mut engine = network.engine(index);
        let mut config = engine.port_config(PORT).clone();
        let Installed { hardware, info } = install(model, case, &mut config);
        let mut nic = None;
        let mut clock = Clock::default();
        if let Model::Physical(physical) = model {
            nic = Some(ModelledNic::new(physical, hardware, &config, rng.random()));
            clock = Clock::random(rng);
        }
        engine.configure_port(PORT, config);
        let machine = Self {
            index,
            model,
            engine,
            port: Port::new(case, index, PLANE),
            nic,
            clock,
            now: 0,
            neighbour: None,
            expiries: VecDeque::new(),
        };
        (machine, info)
    }

    /// Moves on to a time of the simulation.
    pub fn advance(&mut self, now: Nanos) {
        self.now = now;
        self.port.advance(now);
        if let Some(nic) = &mut self.nic {
            nic.advance(now, self.clock.reading_at(now));
        }
    }

    /// Takes a frame from the wire. LLDP and ICMP go to the kernel, and all else toward the engine.
    pub fn deliver(&mut self, frame: Vec<u8>) {
        if let Some(lldp) = Lldp::parse(&frame) {
            self.neighbour = Some(Advertisement::of_lldp(&lldp));
        } else if let Some(expiry) = expiry_in(&frame) {
            self.expiries.push_back(expiry);
        } else if let Some(nic) = &mut self.nic {
            nic.deliver(frame);
        } else {
            self.port.deliver(frame);
        }
    }

    /// When the host's present stall ends, if it is in one.
    pub fn stalled_until(&self) -> Option<Nanos> {
        let Model::Stalling(stall) = self.model else {
            return None;
        };
        let into_period = self.now.checked_rem(STALL_PERIODS * stall)?;
        (into_period < stall).then(|| self.now - into_period + stall)
    }

    /// Lets the NIC send. Returns when it or the port may next have something to do.
    pub fn serve_hardware(&mut self) -> Nanos {
        let nic_is_due = self.nic.as_mut().map_or(NEVER, |nic| nic.serve(&mut self.port));
        nic_is_due.min(self.port.deadline())
    }
}

/// Reads a frame without a VLAN tag, if it is an ICMP report of an expired TTL.
fn expiry_in(frame: &[u8]) -> Option<Expiry> {
    const ICMP: u8 = 1;
    const ICMPV6: u8 = 58;
    let (_macs, rest) = frame.split_at_checked(12)?;
    let (ether_type, ip) = rest.split_first_chunk()?;
    match u16::from_be_bytes(*ether_type) {
        // An IPv4 header has 20 bytes, with the protocol at 9 and the source at 12.
        0x0800 if *ip.get(9)? == ICMP => {
            let router = IpAddr::from(*ip.get(12..)?.first_chunk::<4>()?);
            Expiry::parse(router, ip.get(20..)?)
        }
        // An IPv6 header has 40 bytes, with the next header at 6 and the source at 8.
        0x86dd if *ip.get(6)? == ICMPV6 => {
            let router = IpAddr::from(*ip.get(8..)?.first_chunk::<16>()?);
            Expiry::parse(router, ip.get(40..)?)
        }
        _ => None,
    }
}

/// A machine in its network, as its agent sees it.
pub struct SimulatedHost<'a, 'case> {
    pub machine: &'a mut Machine,
    pub network: &'a Network<'case>,
}

impl PathFinder for SimulatedHost<'_, '_> {
    type Error = anyhow::Error;

    fn engine(&mut self) -> &mut Engine {
        &mut self.machine.engine
    }

    fn find_path(&mut self, request: &PathRequest) -> Result<Path> {
        self.network.find_path(request).context("no host has that address")
    }
}

impl Host for SimulatedHost<'_, '_> {
    fn now(&self) -> Nanos {
        self.machine.clock.reading_at(self.machine.now)
    }

    fn split(&mut self) -> (&mut Engine, &mut dyn Link) {
        let Machine { engine, port, nic, .. } = &mut *self.machine;
        match nic {
            Some(nic) => (engine, nic),
            None => (engine, port),
        }
    }

    /// A modelled NIC that can stamp frames always does.
    fn use_stamps(&mut self, _: bool) -> Result<()> {
        Ok(())
    }

    fn counters(&mut self) -> Counters {
        let (engine, link) = self.split();
        let mut counters = engine.counters();
        link.count_drops(&mut counters);
        counters
    }

    fn audit(&mut self) -> Audit {
        self.machine.nic.as_ref().map(ModelledNic::audit).unwrap_or_default()
    }

    fn pauses(&mut self) -> Option<Pauses> {
        self.machine.nic.as_ref()?.pauses()
    }

    fn expiry(&mut self) -> Option<Expiry> {
        self.machine.expiries.pop_front()
    }

    fn neighbour(&mut self) -> Option<Advertisement> {
        self.machine.neighbour.clone()
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}
