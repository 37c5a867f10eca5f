//! A shared-buffer, output-queued switch, as a step function.
//!
//! Frames go in through [`Switch::receive`]. Each port is then [`serviced`](Switch::service) when
//! it has been [`woken`](Switch::next_woken), and again by the deadline that this returns.
//!
//! A frame passes three stages, each in a file of its own:
//!
//! 1. `forwarding` finds its egress port. Ports to hosts are bridged, in one domain that learns
//!    addresses and carries any VLAN. Frames for the switch's own Ethernet address are routed.
//! 2. `admission` finds it room in the buffer, or trims or drops it.
//! 3. `egress` takes it from its queue, marks it and puts it on the cable.
//!
//! Under scheduled Ethernet, `ingress_leaf` and `egress_leaf` come between the first two.

mod admission;
mod buffer;
mod egress;
mod egress_leaf;
mod fast_cnp;
mod forwarding;
mod gateway;
mod ingress_leaf;
mod load;
mod places;
mod policy;
mod port;
mod routes;
mod scheduled;
mod srv6;
mod stalls;
mod status;

use foldhash::HashMap;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use xroce_transport::wire::lldp::Lldp;
use xroce_transport::{Gid, Mac, Nanos};

pub use crate::counters::Count;
pub(crate) use places::QueueId;
pub use policy::{
    Balancing, ClassMtu, Ecn, FastCnp, Pfc, Policy, PortSpec, Rewrite, SwitchSpec, Thresholds,
    Trimming, Watchdog,
};
pub(crate) use routes::{Networks, RouteTable};
pub use srv6::{ADJACENCY, DECAPSULATE};
pub(crate) use status::{PortReading, Reading};

use crate::counters::Counts;
use buffer::Buffer;
use fast_cnp::FastCnpFlows;
use gateway::Gateway;
use port::Port;
use routes::Router;
use scheduled::Scheduler;
use srv6::Srv6;
use xroce_workload::random::mix;

/// An Ethernet address within a VLAN: the key of the bridge's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Station {
    /// The VLAN, or 0 for untagged frames.
    vlan: u16,
    mac: Mac,
}

impl Station {
    #[inline]
    fn untagged(mac: Mac) -> Self {
        Self { vlan: 0, mac }
    }
}

/// A switch without a clock or a socket.
#[derive(Debug)]
pub struct Switch {
    name: String,
    mac: Mac,
    policy: Policy,
    ports: Vec<Port>,
    buffer: Buffer,
    /// The port at which the bridge has last heard each station.
    stations: HashMap<Station, usize>,
    gateway: Gateway,
    router: Router,
    srv6: Option<Srv6>,
    fast_cnp: Option<FastCnpFlows>,
    /// Present on a leaf of a scheduled fabric.
    scheduler: Option<Box<Scheduler>>,
    /// The number that names this switch in CSIG tags.
    csig_locator: u16,
    /// Until a CSIG tag has come, frames are not parsed for one as they leave.
    has_seen_csig: bool,
    /// The priority of the last long frame. The next will probably have it too, so its queue is
    /// the one to prefetch.
    usual_priority: usize,
    /// The ports that need service now, whatever their deadlines were.
    woken: Vec<usize>,
    rng: ChaCha8Rng,
    /// When the schedule of faults started.
    epoch: Nanos,
    first_mark: Option<Nanos>,
    first_pause: Option<Nanos>,
}

impl Switch {
    /// A switch with empty tables. Its faults wait for [`start_schedule`](Self::start_schedule).
    pub fn new(spec: &SwitchSpec) -> Self {
        let port = |index| Port::new(spec, index, mix(spec.seed, index as u64));
        Self {
            name: spec.name.clone(),
            mac: spec.mac,
            policy: spec.policy.clone(),
            ports: (0..spec.ports.len()).map(port).collect(),
            buffer: Buffer::new(spec),
            stations: HashMap::default(),
            gateway: Gateway::new(spec.mac, spec.gateways.clone(), spec.loopbacks.clone()),
            router: Router::new(&spec.policy, spec.seed, spec.tier),
            srv6: Srv6::new(spec),
            fast_cnp: spec.policy.fast_cnp.map(FastCnpFlows::new),
            scheduler: Scheduler::new(spec).map(Box::new),
            // A tag has 15 bits for it.
            csig_locator: spec.usid.map_or(1, |usid| usid & 0x7fff),
            has_seen_csig: false,
            usual_priority: 0,
            woken: (0..spec.ports.len()).collect(),
            rng: ChaCha8Rng::seed_from_u64(spec.seed),
            epoch: 0,
            first_mark: None,
            first_pause: None,
        }
    }

    /// Starts the links' faults, whose times count from `epoch`.
    pub fn start_schedule(&mut self, epoch: Nanos) {
        self.epoch = epoch;
        self.woken = (0..self.ports.len()).collect();
        for port in &mut self.ports {
            port.cable.start_schedule(epoch);
        }
    }

    /// Replaces the routes to other switches.
    pub(crate) fn set_routes(&mut self, table: RouteTable) {
        self.router.table = table;
    }

    /// Teaches the switch a host's port and addresses, which saves flooding and ARP.
    pub fn add_host(&mut self, port: usize, mac: Mac, addresses: &[Gid]) {
        self.stations.insert(Station::untagged(mac), port);
        self.ports[port].host = Some(mac);
        for address in addresses {
            self.gateway.learn(0, *address, mac);
        }
    }

    /// Says whether a port's real interface has a link.
    pub fn set_carrier(&mut self, port: usize, carrier: bool) {
        self.ports[port].carrier = carrier;
        self.woken.push(port);
    }

    /// Counts frames that were lost around a port, outside the model.
    #[cfg(feature = "live")]
    pub(crate) fn add_count(&mut self, port: usize, count: Count, amount: u64) {
        self.ports[port].count_on_link(count, amount as usize);
    }

    /// Counts what faults did to the frames that a host sent to a port.
    pub(crate) fn add_counts(&mut self, port: usize, more: &Counts) {
        self.ports[port].add_link_counts(more);
    }

    /// What a port's neighbour advertises by LLDP.
    pub fn neighbour(&self, port: usize) -> Option<&Lldp> {
        self.ports[port].lldp.neighbour()
    }

    /// Takes a port that needs service now, whatever its deadline was.
    #[inline]
    pub fn next_woken(&mut self) -> Option<usize> {
        self.woken.pop()
    }

    /// Brings a port into the cache, for an event that is about to come.
    #[inline]
    pub(crate) fn prefetch(&self, port: usize) {
        self.ports[port].prefetch(self.usual_priority);
    }

    /// The settings of one port: its own, or else the switch's.
    #[inline]
    fn port_policy(&self, port: usize) -> &Policy {
        self.ports[port].own_policy.as_deref().unwrap_or(&self.policy)
    }

    /// Adds one to a counter of a queue.
    #[inline]
    fn count_at(&mut self, queue: QueueId, count: Count) {
        self.ports[queue.port].count(queue.priority, count, 1);
    }
}
