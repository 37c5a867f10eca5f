//! An engine on a real interface, with the real clock.

mod lossless;
mod status;

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant, SystemTime};

use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::Socket;
use xroce_ebpf::Selector;
use xroce_transport::wire::{Network, Vlan};
use xroce_transport::{Completion, CqId, DcqcnConfig, Flow, Gid, Mac, Mtu, Nanos};
use xroce_transport::{Path, PortId, Priorities, PriorityMap, Qpn, Rate};

pub use lossless::{LinkHints, Pausing};

use crate::datapath::{Opened, Steering, Target, packet_error};
use crate::host::claims::{self, Claim};
use crate::host::netlink::Monitor;
use crate::host::{Dcb, Dcbx, Driver, GidTable, HardwarePauses, Interface, LldpPort, NextHop};
use crate::host::{Routes, classes};
use crate::link::packet::PacketLink;
use crate::link::wire::Wire;
use crate::link::{BATCH, Link};
use crate::stat::Publisher;
use crate::{Datapath, DatapathInfo, Engine, Error, PortConfig};

const WIRE: PortId = PortId(0);
const LOOPBACK: PortId = PortId(1);
const LOOPBACK_INDEX: u32 = 1;
const LOOPBACK_RING: usize = 256;
/// Not lo's own address, so the kernel ignores our frames there, and we ignore its own.
const LOOPBACK_MAC: Mac = Mac(*b"\x02xroce");
/// How often a busy device looks for changed routes and neighbours, for LLDP and for `xroce stat`.
const WATCH_INTERVAL: Nanos = 20_000_000;
/// Attaching XDP resets the link of some NICs.
const CARRIER_TIMEOUT: Duration = Duration::from_secs(15);
/// A switch answers a new LLDP neighbour within a second or two.
const DCBX_TIMEOUT: Duration = Duration::from_secs(4);

/// How to open a [`Device`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceConfig {
    /// An Ethernet interface, or a VLAN device on one.
    pub interface: String,
    /// The datapath to insist on. By default, the best that works.
    pub datapath: Option<Datapath>,
    /// A rate to hold the port to. By default it has the interface's speed, and is not paced.
    pub link_rate: Option<Rate>,
    /// Which priority each frame has. By default the NIC's own map, or else DSCP >> 3.
    pub priority_map: Option<PriorityMap>,
    /// The priorities with PFC on a virtual link; by default all. A physical NIC keeps its own.
    pub pfc: Option<Priorities>,
    /// DCQCN's variant and parameters.
    pub dcqcn: DcqcnConfig,
    /// Whether it runs LLDP, and what it says. This never changes the host's settings.
    pub dcbx: Option<Dcbx>,
}

impl DeviceConfig {
    /// The default settings for an interface.
    pub fn new(interface: impl Into<String>) -> Self {
        Self {
            interface: interface.into(),
            datapath: None,
            link_rate: None,
            priority_map: None,
            pfc: None,
            dcqcn: DcqcnConfig::default(),
            dcbx: None,
        }
    }
}

/// What to ask of a [`Path`]: verbs' address vector.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PathConfig {
    /// The peer's address.
    pub destination: IpAddr,
    /// Our address. By default the route decides.
    pub source: Option<IpAddr>,
    /// The flow label and the UDP source port.
    pub flow: Flow,
    /// The DSCP in the upper six bits, and ECN in the lower two. DSCP 0 and ECT(0) by default.
    pub traffic_class: u8,
    /// The priority in the VLAN tag, on a VLAN device. 0 by default.
    pub pcp: u8,
    /// The TTL or hop limit. 64 by default.
    pub hop_limit: u8,
}

impl PathConfig {
    /// The default settings for traffic from QP `local` to QP `remote` at `destination`.
    pub fn between(local: Qpn, remote: Qpn, destination: IpAddr) -> Self {
        let flow = Flow::between(local, remote);
        Self { destination, source: None, flow, traffic_class: 2, pcp: 0, hop_limit: 64 }
    }
}

/// An RDMA device on an Ethernet interface. It dereferences to its [`Engine`], which has the
/// verbs. Dropping it leaves nothing attached to the interface.
pub struct Device {
    engine: Engine,
    // Before the links, so that the filter stops steering before its sockets close.
    steering: Option<Steering>,
    links: [Wire; 2],
    info: DatapathInfo,
    interface: Interface,
    /// The interface that carries the frames, as it was when the device was opened.
    port: Interface,
    driver: Driver,
    gids: GidTable,
    /// The next hop of every source and destination that has had a path.
    hops: HashMap<(IpAddr, IpAddr), NextHop>,
    monitor: Monitor,
    lldp: Option<LldpPort>,
    publisher: Option<Publisher>,
    pauses_at_start: HardwarePauses,
    next_watch: Nanos,
    epoch: Instant,
    _held: (Claim, Vec<Socket>),
}

impl Device {
    /// Attaches to an interface. The kernel keeps all of its other traffic.
    pub fn open(config: &DeviceConfig) -> Result<Self, Error> {
        let monitor = Monitor::open().map_err(Error::os("watch the routes"))?;
        let interface = Interface::named(&config.interface)?;
        let port = interface.port()?;
        [&port, &interface].into_iter().try_for_each(Interface::check)?;
        let gids = interface.gids()?;
        gids.first(false).or_else(|no_ipv4| gids.first(true).map_err(|_| no_ipv4))?;
        let mtu = Mtu::fitting(interface.mtu)
            .ok_or_else(|| Error::MtuTooSmall(interface.name.clone()))?;

        let mut random = [0; 33];
        getrandom::fill(&mut random)
            .map_err(|error| Error::os("get random numbers")(error.into()))?;
        let [start, seed @ ..] = random;
        let (qpn_block, claim) = claims::qpn_block(start)?;
        // A VLAN device whose parent is in another namespace adds and removes its tag itself.
        let selector = Selector::Roce {
            vlan: interface.vlan.filter(|_| port.index != interface.index),
            qpn_block,
        };
        let (driver, dcb, own) = (Driver::of(&port.name), Dcb::of(&port.name), gids.gids());
        let queues = classes::queues(&port, dcb.as_ref());
        let target = Target { port: &port, driver: &driver, selector, gids: &own, mtu, queues };
        let Opened { mut link, steering, info } = target.open(config.datapath)?;
        let pauses = driver.is_virtual().then(|| PacketLink::for_pauses(port.index));
        link.pauses = pauses.transpose().map_err(packet_error(&port))?;
        let loopback = PacketLink::open(LOOPBACK_INDEX, selector, LOOPBACK_RING)
            .map_err(packet_error(&port))?;

        let mut engine = Engine::new(qpn_block, seed);
        engine.add_port(interface.mac, &own);
        engine.add_port(LOOPBACK_MAC, &own);
        let settings = config.port_config(&port, &driver, dcb.as_ref());
        engine.configure_port(LOOPBACK, PortConfig { software_pause: false, ..settings.clone() });
        engine.configure_port(WIRE, settings);
        let mut device = Self {
            engine,
            steering,
            links: [link, Wire { data: Box::new(loopback), pauses: None, detours: Vec::new() }],
            info,
            interface,
            pauses_at_start: HardwarePauses::of(&port.name, &driver.name),
            port,
            driver,
            gids,
            hops: HashMap::new(),
            monitor,
            lldp: None,
            publisher: None,
            next_watch: 0,
            epoch: Instant::now(),
            _held: (claim, claims::hold_roce_port()),
        };
        device.start(config.dcbx).map(|()| device)
    }

    /// Waits for the link, and starts to talk to the switch and to `xroce stat`.
    fn start(&mut self, dcbx: Option<Dcbx>) -> Result<(), Error> {
        while matches!(self.check(), Err(Error::NoCarrier(_)))
            && self.epoch.elapsed() < CARRIER_TIMEOUT
        {
            std::thread::sleep(Duration::from_millis(50));
        }
        self.check()?;
        if let Some(mode) = dcbx {
            let lldp = self.lldp.insert(LldpPort::open(
                &self.port,
                mode,
                self.engine.port(WIRE).0.qos.clone(),
            )?);
            lldp.await_neighbour(if mode == Dcbx::Willing { DCBX_TIMEOUT } else { Duration::ZERO });
            self.follow_switch();
        }
        self.publisher =
            Some(Publisher::start(self.snapshot()).map_err(Error::os("serve `xroce stat`"))?);
        Ok(())
    }

    /// Runs LLDP, and takes the settings that it yields.
    fn follow_switch(&mut self) {
        let Some(lldp) = &mut self.lldp else { return };
        lldp.poll();
        let (mut qos, (settings, _)) = (lldp.agent().qos(), self.engine.port(WIRE));
        if !settings.software_pause {
            qos.pfc = settings.qos.pfc;
        }
        if qos != settings.qos {
            self.engine.configure_port(WIRE, PortConfig { qos, ..settings.clone() });
        }
    }

    /// Does what is not on the packet path.
    #[cold]
    fn look_around(&mut self) {
        self.watch();
        self.follow_switch();
        if let Some(publisher) = self.publisher.take_if(|publisher| publisher.is_asked()) {
            publisher.publish(self.snapshot());
            self.publisher = Some(publisher);
        }
    }

    /// The interface that it was opened on.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The driver of the interface that carries its frames.
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The datapath that it got, and why not a better one.
    pub fn datapath(&self) -> &DatapathInfo {
        &self.info
    }

    /// The largest path MTU that its QPs may use.
    pub fn mtu(&self) -> Mtu {
        self.info.mtu
    }

    /// Its addresses.
    pub fn gids(&self) -> &GidTable {
        &self.gids
    }

    /// How many packets may be in flight to or from a peer without overflowing this device's
    /// receive ring: a value for [`SendParams::window`](crate::SendParams::window) at both ends.
    /// With a path, it holds for the port that the path uses.
    pub fn window(&self, path: Option<&Path>) -> u32 {
        // The other half is for ACKs, and for the READ that may overshoot a window.
        (self.links[usize::from(path.map_or(WIRE, Path::port).0)].capacity() / 2) as u32
    }

    /// Says how to free UDP port 4791, if the NIC's own RoCE engine keeps it.
    pub fn roce_conflict(&self) -> Option<String> {
        self.driver.roce_conflict(&self.port.name)
    }

    /// Fails, with the cause, if the interface can no longer carry traffic.
    pub fn check(&self) -> Result<(), Error> {
        [&self.port, &self.interface].into_iter().try_for_each(|before| {
            Interface::with_index(before.index)
                .map_err(|_| Error::Removed(before.name.clone()))?
                .check()
        })
    }

    /// The address that the kernel would use toward `destination` on this interface.
    pub fn source_for(&self, destination: IpAddr) -> Result<IpAddr, Error> {
        Routes(&self.interface).source(destination)
    }

    /// Finds the way to a peer, waiting up to five seconds for its next hop to answer. If the
    /// next hop changes later, QPs and UD sends that use the path follow it.
    pub fn path(&mut self, config: &PathConfig) -> Result<Path, Error> {
        let destination = config.destination.to_canonical();
        let source = config.source.map_or_else(|| self.source_for(destination), Ok)?;
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(Error::MixedVersions(source, destination));
        }
        let hop = self.next_hop(source, destination)?;
        let (source_mac, destination_mac) = self.macs(hop);
        let tagged = hop != NextHop::Loopback && self.port.index != self.interface.index;
        let network = Network {
            source_mac,
            destination_mac,
            vlan: self.interface.vlan.filter(|_| tagged).map(|id| Vlan { id, pcp: config.pcp }),
            source: source.into(),
            destination: destination.into(),
            traffic_class: config.traffic_class,
            hop_limit: config.hop_limit,
            flow_label: config.flow.label,
            source_port: config.flow.source_port,
        };
        let port = if hop == NextHop::Loopback { LOOPBACK } else { WIRE };
        Path::new(port, network).ok_or(Error::MixedVersions(source, destination))
    }

    /// Where frames from `source` to `destination` go first.
    pub fn next_hop(&mut self, source: IpAddr, destination: IpAddr) -> Result<NextHop, Error> {
        self.watch();
        if let Some(hop) = self.hops.get(&(source, destination)) {
            return Ok(*hop);
        }
        if self.gids.index_of(source).is_none() {
            return Err(Error::ForeignSource {
                interface: self.interface.name.clone(),
                address: source,
            });
        }
        let hop = Routes(&self.interface).resolve(source, destination)?;
        if hop == NextHop::Loopback && !Interface::with_index(LOOPBACK_INDEX).is_ok_and(|lo| lo.up)
        {
            return Err(Error::Down("lo".into()));
        }
        self.hops.insert((source, destination), hop);
        Ok(hop)
    }

    /// A frame's source and destination.
    fn macs(&self, hop: NextHop) -> (Mac, Mac) {
        match hop {
            NextHop::Direct(mac) | NextHop::Gateway(_, mac) => (self.interface.mac, mac),
            NextHop::Loopback => (LOOPBACK_MAC, LOOPBACK_MAC),
        }
    }

    /// Follows the kernel's changes. What cannot be read now stays as it was.
    #[cold]
    fn watch(&mut self) {
        if !self.monitor.changed([self.interface.index, self.port.index]) {
            return;
        }
        let Ok(interface) = Interface::with_index(self.interface.index) else { return };
        let new_mac = std::mem::replace(&mut self.interface, interface).mac != self.interface.mac;
        self.gids = self.interface.gids().unwrap_or_else(|_| self.gids.clone());
        let own = self.gids.gids();
        self.engine.set_addresses(WIRE, self.interface.mac, &own);
        self.engine.set_addresses(LOOPBACK, LOOPBACK_MAC, &own);
        if let Some(steering) = &mut self.steering {
            // Past the filter's 255 addresses, the old ones keep working.
            let _ = steering.filter.set_addresses(&own.iter().map(|gid| gid.0).collect::<Vec<_>>());
        }
        for ((source, destination), old) in self.hops.clone() {
            let hop = Routes(&self.interface).next_hop(source, destination).unwrap_or(old);
            // A path keeps its port.
            let on_the_wire = old != NextHop::Loopback && hop != NextHop::Loopback;
            if on_the_wire && (hop != old || new_mac) {
                self.hops.insert((source, destination), hop);
                self.engine
                    .set_next_hop((Gid::from(source), Gid::from(destination)), self.macs(hop));
            }
        }
    }

    /// The engine's clock: nanoseconds since the device was opened.
    #[inline]
    pub fn now(&self) -> Nanos {
        self.epoch.elapsed().as_nanos() as Nanos
    }

    /// The time since 1970 at which that clock read 0, for a [`Capture`](crate::Capture).
    pub fn epoch(&self) -> Duration {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        now.saturating_sub(self.epoch.elapsed())
    }

    /// Moves a batch of frames each way, and says how many. Call it often: the peer's ACK timeout
    /// runs while this side does not.
    pub fn progress(&mut self) -> usize {
        let now = self.now();
        self.receive(now, BATCH) + self.transmit(now)
    }

    /// The first half of [`progress`](Self::progress): see [`Engine::receive`].
    #[inline]
    pub fn receive(&mut self, now: Nanos, max: usize) -> usize {
        if now >= self.next_watch {
            self.next_watch = now + WATCH_INTERVAL;
            self.look_around();
        }
        self.engine.receive(now, &mut self.links, max)
    }

    /// The second half of [`progress`](Self::progress).
    #[inline]
    pub fn transmit(&mut self, now: Nanos) -> usize {
        self.engine.transmit(now, &mut self.links)
    }

    /// Sleeps until there is something for [`progress`](Self::progress) to do, one of `also` becomes
    /// readable, a signal arrives or `timeout` has passed.
    pub fn wait<'a>(&mut self, timeout: Duration, also: impl IntoIterator<Item = BorrowedFd<'a>>) {
        let now = self.now();
        let timeout =
            timeout.min(Duration::from_nanos(self.engine.deadline(now, &self.links) - now));
        let links = self.links.iter().flat_map(|link| link.descriptors());
        let descriptors = [self.monitor.as_fd()]
            .into_iter()
            .chain(links)
            .chain(also.into_iter().map(|fd| fd as BorrowedFd<'_>));
        let mut descriptors: Vec<_> =
            descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // However it ends, the caller looks again.
        let _ = ppoll(&mut descriptors, Some(timeout.into()), None);
        if descriptors[0].any() == Some(true) {
            self.next_watch = 0;
        }
    }

    /// Makes progress, sleeping when idle, until `cq` has a completion. This waits for ever for a
    /// receive that no peer fills.
    pub fn wait_for_completion(&mut self, cq: CqId) -> Result<Completion, Error> {
        loop {
            let moved = self.progress();
            if let Some(completion) = self.engine.poll_cq(cq)? {
                return Ok(completion);
            }
            if moved == 0 {
                self.wait(Duration::from_millis(100), []);
            }
        }
    }
}

impl Deref for Device {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for Device {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Device")
            .field("interface", &self.interface.name)
            .field("datapath", &self.info)
            .finish_non_exhaustive()
    }
}
