//! A switch's settings.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use xroce_transport::wire::{self, TrafficClass, UsidBlock};
use xroce_transport::{Class, Mac, Nanos, Priorities, Qos, Rate};

use crate::Fault;
use ipnet::IpNet;

/// How long a live neighbour may take to obey a pause, since it may have to wait for a core.
const LIVE_RESPONSE_TIME: Nanos = 100_000_000;

/// The queue depths in bytes between which the probability of a mark rises.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    /// Up to this depth nothing is marked.
    pub kmin: u64,
    /// Beyond this depth everything is marked.
    pub kmax: u64,
}

/// Queues with an MTU of their own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClassMtu {
    /// The queues.
    pub priorities: Priorities,
    /// They drop IP packets of more than this many bytes.
    pub mtu: usize,
}

/// WRED with ECN: how likely a queue is to mark a packet, by its depth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ecn {
    /// The queues that mark.
    pub priorities: Priorities,
    /// By default these are 100 and 400 KB for each 25 Gb/s of the port, as in HPCC, and at least
    /// 20 and 80 KB.
    pub thresholds: Option<Thresholds>,
    /// The probability at Kmax. Above that, it is 1.
    pub pmax: f64,
    /// Whether marks go by the queue that a packet finds, rather than the one that it leaves.
    pub on_enqueue: bool,
    /// Whether a lossy queue drops a Not-ECT packet that it would have marked.
    pub drop_not_ect: bool,
    /// Whether every queue, even a lossless one, drops each packet that it would have marked.
    pub drop: bool,
    /// Whether ports that lead to hosts mark too. Spraying cannot avoid the congestion there.
    pub last_hop: bool,
}

impl Default for Ecn {
    fn default() -> Self {
        Self {
            priorities: Priorities::ALL,
            thresholds: None,
            pmax: 0.2,
            on_enqueue: false,
            drop_not_ect: false,
            drop: false,
            last_hop: true,
        }
    }
}

impl Ecn {
    /// The probability of a mark at a queue of `depth` bytes on a port of this rate.
    #[inline]
    pub(super) fn probability(&self, depth: u64, rate: Rate) -> f64 {
        let Thresholds { kmin, kmax } = self.thresholds.unwrap_or_else(|| {
            let kmin = ((rate.bps() / 25e9 * 100e3) as u64).max(20_000);
            Thresholds { kmin, kmax: 4 * kmin }
        });
        if depth <= kmin {
            0.0
        } else if depth <= kmax {
            self.pmax * (depth - kmin) as f64 / (kmax - kmin) as f64
        } else {
            1.0
        }
    }
}

/// When a lossless priority of an ingress port is paused. Which are lossless is in the [`Qos`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pfc {
    /// The bytes at which the priority is paused. By default, `alpha` times the free buffer.
    pub xoff: Option<u64>,
    /// The bytes at which the priority is resumed. By default, two frames below XOFF.
    pub xon: Option<u64>,
    /// The room for what arrives after XOFF, beside the shared buffer. By default, enough.
    pub headroom: Option<u64>,
    /// The factor of the dynamic XOFF threshold.
    pub alpha: f64,
    /// Whether the port sends and obeys 802.3x, which stops a whole link, in place of PFC.
    pub global: bool,
    /// Whether the port stops when its neighbour pauses it.
    pub obey: bool,
}

impl Default for Pfc {
    fn default() -> Self {
        Self {
            xoff: None,
            xon: None,
            headroom: None,
            alpha: 0.125,
            global: false,
            obey: true,
        }
    }
}

/// Frees a queue that has been paused for too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchdog {
    /// An unbroken pause of this length is a storm.
    pub detection: Nanos,
    /// The storm is over after this long without a pause frame.
    pub restoration: Nanos,
    /// Whether the queue forwards during a storm, rather than drops.
    pub forward: bool,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self {
            detection: 200_000_000,
            restoration: 200_000_000,
            forward: false,
        }
    }
}

/// CNPs from the switch itself, for the packets that it marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FastCnp {
    /// The least time between a flow's CNPs.
    pub gap: Nanos,
    /// The DSCP and PCP of the CNPs.
    pub class: Class,
}

impl Default for FastCnp {
    fn default() -> Self {
        Self { gap: 4000, class: Class::ect0(48, 6) }
    }
}

/// A packet that finds its lossy queue full loses its payload, and goes on in another class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trimming {
    /// The DSCPs that may be trimmed: bit n is DSCP n. By default, those below 48.
    pub trimmable: u64,
    /// The depth at which a queue is full for trimmable packets. By default, where it would drop.
    pub threshold: Option<u64>,
    /// The bytes that are left of a frame.
    pub size: usize,
    /// The DSCP that a trimmed packet gets.
    pub dscp: u8,
    /// The DSCP that a trimmed packet gets at a port that leads to a host.
    pub last_hop_dscp: u8,
    /// Whether the outermost IP header's length is corrected.
    pub correct_length: bool,
}

impl Default for Trimming {
    fn default() -> Self {
        Self {
            trimmable: (1 << 48) - 1,
            threshold: None,
            size: 160,
            dscp: 49,
            last_hop_dscp: 50,
            correct_length: true,
        }
    }
}

/// What becomes of a packet's DSCP and ECN as it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rewrite {
    /// The queues that rewrite.
    pub priorities: Priorities,
    /// A packet's new DSCP, if it gets one.
    pub dscp: Option<u8>,
    /// Whether a packet becomes Not-ECT.
    pub clear_ecn: bool,
}

impl Rewrite {
    /// The DSCP and ECN bits with which a packet that has `class` leaves.
    pub(super) fn apply(&self, class: TrafficClass) -> TrafficClass {
        let ecn = if self.clear_ecn { wire::Ecn::NotEct } else { class.ecn() };
        TrafficClass::new(self.dscp.unwrap_or(class.dscp()), ecn)
    }
}

/// How a switch chooses among equal paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Balancing {
    /// By a hash of the five-tuple.
    #[default]
    Ecmp,
    /// By a hash of the five-tuple and the destination QP.
    EcmpQp,
    /// By a hash of the five-tuple and IPv6's flow label.
    EcmpFlowLabel,
    /// Each ingress port has its own egress port, in turn.
    Pinned,
    /// A flow moves to a random path whenever it has paused for the flowlet gap.
    Flowlet,
    /// Each packet takes a random path.
    Spray,
    /// Each packet takes the path with the shortest queue.
    Adaptive,
    /// A field of the packet's structured EV names the path, even one that is down.
    Structured,
    /// Scheduled Ethernet: a frame waits at its first leaf for a grant from its last, is sprayed
    /// by the shortest queue, and is put back in order there.
    Scheduled,
}

impl Balancing {
    const ALL: [Self; 9] = [
        Self::Ecmp,
        Self::EcmpQp,
        Self::EcmpFlowLabel,
        Self::Pinned,
        Self::Flowlet,
        Self::Spray,
        Self::Adaptive,
        Self::Scheduled,
        Self::Structured,
    ];

    /// The scheme's name in scenarios.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ecmp => "ecmp",
            Self::EcmpQp => "ecmp-qp",
            Self::EcmpFlowLabel => "ecmp-flow-label",
            Self::Pinned => "pinned",
            Self::Flowlet => "flowlet",
            Self::Spray => "spray",
            Self::Adaptive => "adaptive",
            Self::Scheduled => "scheduled",
            Self::Structured => "structured",
        }
    }
}

impl fmt::Display for Balancing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Balancing {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.to_lowercase().replace(['_', ' '], "-");
        Self::ALL
            .into_iter()
            .find(|balancing| balancing.name() == word)
            .ok_or_else(|| {
                let [others @ .., last] = Self::ALL.map(Self::name);
                format!("use {} or {last}", others.join(", "))
            })
    }
}

/// The settings of a switch, and of those of its ports that have none of their own.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// The priority map, the lossless priorities and the queues' weights.
    pub qos: Qos,
    /// The shared buffer, in bytes.
    pub buffer: u64,
    /// A lossy queue may grow to this factor of the free buffer.
    pub alpha: f64,
    /// How the switch marks, if it does.
    pub ecn: Option<Ecn>,
    /// When the switch pauses its neighbours.
    pub pfc: Pfc,
    /// The PFC watchdog, if the switch has one.
    pub watchdog: Option<Watchdog>,
    /// The switch's own CNPs, if it sends any.
    pub fast_cnp: Option<FastCnp>,
    /// How the switch trims, if it does.
    pub trimming: Option<Trimming>,
    /// Whether the switch fills in the CSIG tags that packets have.
    pub csig: bool,
    /// What the switch rewrites in the packets that leave, if anything.
    pub rewrite: Option<Rewrite>,
    /// The queues that drop long packets, if any do.
    pub class_mtu: Option<ClassMtu>,
    /// The block of the uSIDs.
    pub usid_block: UsidBlock,
    /// The widths of the fields of a structured EV: the leaves', then the spines'.
    pub ev_fields: [u8; 2],
    /// How the switch chooses among equal paths.
    pub balancing: Balancing,
    /// The silence that ends a flowlet.
    pub flowlet_gap: Nanos,
    /// How often the switch advertises by LLDP, if it does.
    pub lldp: Option<Nanos>,
    /// Whether a port takes its neighbour's DCB settings.
    pub willing: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            qos: Qos::default(),
            buffer: 16_000_000,
            alpha: 1.0,
            ecn: None,
            pfc: Pfc::default(),
            watchdog: None,
            fast_cnp: None,
            trimming: None,
            csig: true,
            rewrite: None,
            class_mtu: None,
            usid_block: UsidBlock::default(),
            ev_fields: [8, 8],
            balancing: Balancing::default(),
            flowlet_gap: 50_000,
            lldp: Some(1_000_000_000),
            willing: false,
        }
    }
}

/// One port, with its link.
#[derive(Clone, Debug)]
pub struct PortSpec {
    /// The port's name.
    pub name: String,
    /// The link's rate.
    pub rate: Rate,
    /// The link's delay, one way.
    pub delay: Nanos,
    /// What goes wrong with the frames that the port sends.
    pub faults: Vec<Fault>,
    /// What goes wrong with the frames that a host sends to the port. Only a live switch acts on these.
    pub inward_faults: Vec<Fault>,
    /// The port's own settings, if it has any. Those of a whole switch are ignored in them.
    pub policy: Option<Policy>,
    /// The router at the far end. A port without one is bridged.
    pub router: Option<Mac>,
    /// The uN of the router at the far end.
    pub usid: Option<u16>,
}

impl PortSpec {
    /// A bridged port on a faultless link.
    pub fn new(name: impl Into<String>, rate: Rate, delay: Nanos) -> Self {
        Self {
            name: name.into(),
            rate,
            delay,
            faults: Vec::new(),
            inward_faults: Vec::new(),
            policy: None,
            router: None,
            usid: None,
        }
    }
}

/// All that a [`Switch`](super::Switch) is made from.
#[derive(Clone, Debug)]
pub struct SwitchSpec {
    /// The switch's name.
    pub name: String,
    /// The Ethernet address of every port.
    pub mac: Mac,
    /// The switch's addresses as a gateway on the bridged ports.
    pub gateways: Vec<IpNet>,
    /// The addresses from which the switch reports an expired TTL, where it has none nearer.
    pub loopbacks: Vec<IpAddr>,
    /// The ports, in the order of their numbers.
    pub ports: Vec<PortSpec>,
    /// The switch's settings.
    pub policy: Policy,
    /// The switch's uN, if it forwards SRv6.
    pub usid: Option<u16>,
    /// The switch's tier: 0 for a leaf, 1 for a spine and 2 for a core.
    pub tier: usize,
    /// The seed of the switch's hashes and random choices.
    pub seed: u64,
    /// Whether the switch runs in real time, where it and its neighbours may be milliseconds late.
    pub live: bool,
}

impl SwitchSpec {
    /// A switch that only bridges, in virtual time.
    pub fn new(name: impl Into<String>, mac: Mac, ports: Vec<PortSpec>, policy: Policy) -> Self {
        Self {
            name: name.into(),
            mac,
            gateways: Vec::new(),
            loopbacks: Vec::new(),
            ports,
            policy,
            usid: None,
            tier: 0,
            seed: 0,
            live: false,
        }
    }

    /// How much later than in virtual time a neighbour may react.
    pub(super) fn response_time(&self) -> Nanos {
        if self.live { LIVE_RESPONSE_TIME } else { 0 }
    }

    /// The settings of one port: its own, or else the switch's.
    pub(super) fn port_policy(&self, port: usize) -> &Policy {
        self.ports[port].policy.as_ref().unwrap_or(&self.policy)
    }
}
