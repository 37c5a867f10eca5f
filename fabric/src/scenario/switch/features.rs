//! The tables in `[switch]` that each turn a feature on. Their defaults are the switch model's.

use schemars::JsonSchema;
use serde::Deserialize;
use xroce_settings::values::{PositiveTime, Probability, Size, Time, Truth};
use xroce_settings::{As, Rules, Words};
use xroce_transport::{Class, Nanos, Priorities};

use super::units::{DscpMask, Factor};
use crate::scenario::units::{Dscp, PriorityList};
use crate::switch::{Ecn, FastCnp, Pfc, Rewrite, Thresholds, Trimming, Watchdog};

/// The priority that RoCE usually has.
const ROCE_PRIORITY: usize = 3;
/// The priority that CNPs usually have in a VLAN tag.
const CNP_PCP: u8 = 6;

#[derive(Clone, Copy, PartialEq)]
enum MarkingPoint {
    Dequeue,
    Enqueue,
}

impl Words for MarkingPoint {
    type Value = Self;

    const WORDS: &[(&str, Self)] = &[("dequeue", Self::Dequeue), ("enqueue", Self::Enqueue)];
}

#[derive(Clone, Copy, PartialEq)]
enum EcnAction {
    Mark,
    Drop,
}

impl Words for EcnAction {
    type Value = Self;

    const WORDS: &[(&str, Self)] = &[("mark", Self::Mark), ("drop", Self::Drop)];
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EcnKeys {
    /// The queue depth up to which nothing is marked. By default it is 100 KB for each 25 Gb/s of
    /// the port, and at least 20 KB. Give both `kmin` and `kmax`, or neither.
    #[serde(with = "As::<Size>")]
    pub kmin: Option<u64>,
    /// The queue depth above which every packet is marked. By default it is 400 KB for each 25 Gb/s
    /// of the port, and at least 80 KB.
    #[serde(with = "As::<Size>")]
    pub kmax: Option<u64>,
    /// The chance of a mark at `kmax`.
    #[serde(with = "As::<Probability>")]
    pmax: f64,
    /// The queues that mark.
    #[serde(with = "As::<PriorityList>")]
    priorities: Priorities,
    /// Whether a mark goes by the queue that a packet leaves behind, or by the one that it finds.
    #[serde(with = "As::<MarkingPoint>")]
    mark: MarkingPoint,
    /// With `drop`, a packet is dropped in place of being marked, even in a lossless queue.
    #[serde(with = "As::<EcnAction>")]
    action: EcnAction,
    /// Whether a lossy queue drops a Not-ECT packet that it would have marked.
    #[serde(with = "As::<Truth>")]
    drop_not_ect: bool,
    /// Whether the ports that lead to hosts mark too.
    #[serde(with = "As::<Truth>")]
    last_hop: bool,
}

impl Default for EcnKeys {
    fn default() -> Self {
        let ecn = Ecn::default();
        Self {
            kmin: None,
            kmax: None,
            pmax: ecn.pmax,
            priorities: ecn.priorities,
            mark: MarkingPoint::Dequeue,
            action: EcnAction::Mark,
            drop_not_ect: ecn.drop_not_ect,
            last_hop: ecn.last_hop,
        }
    }
}

impl EcnKeys {
    pub fn read(&self, rules: &mut Rules<'_>) -> Ecn {
        rules.require(
            self.kmin.is_some() == self.kmax.is_some(),
            &["kmin", "kmax"],
            "give both kmin and kmax, or neither",
        );
        let thresholds = self.kmin.zip(self.kmax).map(|(kmin, kmax)| Thresholds { kmin, kmax });
        rules.require(
            thresholds.is_none_or(|Thresholds { kmin, kmax }| kmin <= kmax),
            &["kmax", "kmin"],
            "kmax is below kmin: it must be at least as large",
        );
        Ecn {
            priorities: self.priorities,
            thresholds,
            pmax: self.pmax,
            on_enqueue: self.mark == MarkingPoint::Enqueue,
            drop_not_ect: self.drop_not_ect,
            drop: self.action == EcnAction::Drop,
            last_hop: self.last_hop,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PfcKeys {
    /// The lossless priorities.
    #[serde(with = "As::<PriorityList>")]
    pub priorities: Priorities,
    /// A priority of an ingress port is paused once it holds this much. By default that is `alpha`
    /// times the free buffer.
    #[serde(with = "As::<Size>")]
    xoff: Option<u64>,
    /// The factor of the default `xoff`.
    #[serde(with = "As::<Factor>")]
    alpha: f64,
    /// The priority is resumed once it is down to this much. By default that is two frames less than
    /// `xoff`.
    #[serde(with = "As::<Size>")]
    xon: Option<u64>,
    /// The room for what arrives after a pause, beside the shared buffer. By default it is enough
    /// for the link.
    #[serde(with = "As::<Size>")]
    headroom: Option<u64>,
    /// Whether the switch sends and obeys 802.3x, which stops a whole link, in place of PFC.
    #[serde(with = "As::<Truth>")]
    global: bool,
    /// Whether the switch stops sending when it is paused.
    #[serde(with = "As::<Truth>")]
    obey: bool,
}

impl Default for PfcKeys {
    fn default() -> Self {
        let Pfc { xoff, xon, headroom, alpha, global, obey } = Pfc::default();
        let priorities = Priorities::only(ROCE_PRIORITY);
        Self {
            priorities,
            xoff,
            alpha,
            xon,
            headroom,
            global,
            obey,
        }
    }
}

impl PfcKeys {
    pub fn read(&self, rules: &mut Rules<'_>) -> Pfc {
        let Self {
            xoff,
            alpha,
            xon,
            headroom,
            global,
            obey,
            priorities: _,
        } = *self;
        rules.require(
            xon.is_none_or(|xon| xoff.is_some_and(|xoff| xon <= xoff)),
            &["xon", "xoff"],
            "xon needs an xoff that is at least as large",
        );
        Pfc { xoff, xon, headroom, alpha, global, obey }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TrimmingKeys {
    /// The queue depth from which packets are trimmed. By default it is where the queue would drop.
    #[serde(with = "As::<Size>")]
    threshold: Option<u64>,
    /// The DSCPs that may be trimmed. By default those are 0 to 47.
    #[serde(with = "As::<DscpMask>")]
    trimmable: Option<u64>,
    /// What is left of a trimmed frame.
    #[serde(with = "As::<Size<usize, 62, 1024>>")]
    size: usize,
    /// The DSCP that a trimmed packet gets.
    #[serde(with = "As::<Dscp>")]
    dscp: u8,
    /// The DSCP that a packet gets if it is trimmed at a port that leads to a host.
    #[serde(with = "As::<Dscp>")]
    last_hop_dscp: u8,
    /// Whether the length in the outermost IP header is corrected.
    #[serde(with = "As::<Truth>")]
    correct_length: bool,
}

impl Default for TrimmingKeys {
    fn default() -> Self {
        let Trimming {
            threshold,
            size,
            dscp,
            last_hop_dscp,
            correct_length,
            ..
        } = Trimming::default();
        Self {
            threshold,
            trimmable: None,
            size,
            dscp,
            last_hop_dscp,
            correct_length,
        }
    }
}

impl TrimmingKeys {
    pub fn read(&self) -> Trimming {
        let Self {
            threshold,
            trimmable,
            size,
            dscp,
            last_hop_dscp,
            correct_length,
        } = *self;
        let trimmable = trimmable.unwrap_or(Trimming::default().trimmable);
        Trimming {
            trimmable,
            threshold,
            size,
            dscp,
            last_hop_dscp,
            correct_length,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum WatchdogAction {
    Drop,
    Forward,
}

impl Words for WatchdogAction {
    type Value = Self;

    const WORDS: &[(&str, Self)] = &[("drop", Self::Drop), ("forward", Self::Forward)];
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WatchdogKeys {
    /// A queue with frames that has been paused for this long is in a storm.
    #[serde(with = "As::<PositiveTime>")]
    detection: Nanos,
    /// The storm is over once no pause has come for this long.
    #[serde(with = "As::<PositiveTime>")]
    restoration: Nanos,
    /// Whether the queue drops its frames during a storm, or forwards them regardless.
    #[serde(with = "As::<WatchdogAction>")]
    action: WatchdogAction,
}

impl Default for WatchdogKeys {
    fn default() -> Self {
        let Watchdog { detection, restoration, .. } = Watchdog::default();
        Self {
            detection,
            restoration,
            action: WatchdogAction::Drop,
        }
    }
}

impl WatchdogKeys {
    pub fn read(&self) -> Watchdog {
        Watchdog {
            detection: self.detection,
            restoration: self.restoration,
            forward: self.action == WatchdogAction::Forward,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FastCnpKeys {
    /// The least time between two CNPs for one flow.
    #[serde(with = "As::<Time>")]
    gap: Nanos,
    /// The DSCP of the CNPs.
    #[serde(with = "As::<Dscp>")]
    dscp: u8,
}

impl Default for FastCnpKeys {
    fn default() -> Self {
        let FastCnp { gap, class } = FastCnp::default();
        Self { gap, dscp: class.dscp() }
    }
}

impl FastCnpKeys {
    pub fn read(&self) -> FastCnp {
        FastCnp {
            gap: self.gap,
            class: Class::ect0(self.dscp, CNP_PCP),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RewriteKeys {
    /// The queues that rewrite.
    #[serde(with = "As::<PriorityList>")]
    priorities: Priorities,
    /// The new DSCP. By default it is unchanged.
    #[serde(with = "As::<Dscp>")]
    dscp: Option<u8>,
    /// Whether packets become Not-ECT.
    #[serde(with = "As::<Truth>")]
    clear_ecn: bool,
}

impl Default for RewriteKeys {
    fn default() -> Self {
        Self {
            priorities: Priorities::ALL,
            dscp: None,
            clear_ecn: false,
        }
    }
}

impl RewriteKeys {
    pub fn read(&self) -> Rewrite {
        let Self { priorities, dscp, clear_ecn } = *self;
        Rewrite { priorities, dscp, clear_ecn }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClassMtuKeys {
    /// The queues that have this MTU.
    #[serde(with = "As::<PriorityList>")]
    pub priorities: Priorities,
    /// The longest IP packet that those queues take.
    #[serde(with = "As::<Size<usize, 68, 9216>>")]
    pub mtu: usize,
}

impl Default for ClassMtuKeys {
    fn default() -> Self {
        Self { priorities: Priorities::ALL, mtu: 1500 }
    }
}
