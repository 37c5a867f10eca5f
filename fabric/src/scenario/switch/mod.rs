//! The `[switch]` table, which makes a switch's [`Policy`].

mod features;
mod units;

use schemars::JsonSchema;
use serde::Deserialize;
use xroce_settings::values::{PositiveTime, Text, Time, Truth};
use xroce_settings::{As, Feature, Rules};
use xroce_transport::wire::UsidBlock;
use xroce_transport::{Nanos, PriorityMap, Qos, Weights};

use self::features::{
    ClassMtuKeys, EcnKeys, FastCnpKeys, PfcKeys, RewriteKeys, TrimmingKeys, WatchdogKeys,
};
use self::units::{BufferSize, EvFields, Factor, LldpInterval};
use crate::switch::{Balancing, ClassMtu, Policy};

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SwitchKeys {
    /// The shared buffer.
    #[serde(with = "As::<BufferSize>")]
    buffer: u64,
    /// A lossy queue may hold this factor of the free buffer, and then drops.
    #[serde(with = "As::<Factor>")]
    alpha: f64,
    /// Which priority each DSCP or PCP has, as `--priority-map`: `shift`, `sonic` or `pcp`, with any
    /// changes, as in `sonic,26:3`.
    #[serde(with = "As::<Text<PriorityMap>>")]
    priority_map: PriorityMap,
    /// The weights of queues 0 to 7, each a number or `strict`.
    #[serde(with = "As::<Text<Weights>>")]
    weights: Weights,
    /// How a switch chooses among equal paths: `ecmp`, `ecmp-qp`, `ecmp-flow-label`, `pinned`,
    /// `flowlet`, `spray`, `adaptive`, `scheduled` or `structured`.
    #[serde(with = "As::<Text<Balancing>>")]
    load_balancing: Balancing,
    /// Under `flowlet`, a flow may move to another path after a silence of this length.
    #[serde(with = "As::<PositiveTime>")]
    flowlet_gap: Nanos,
    /// How many bits of a structured EV the leaves read, and then how many the spines do.
    #[serde(with = "As::<EvFields>")]
    ev_fields: [u8; 2],
    /// The block of the SRv6 uSIDs. A /32 gives the F3216 format, and a /16 gives F1616.
    #[serde(with = "As::<Text<UsidBlock>>")]
    usid_block: UsidBlock,
    /// How long routes take to follow a link that goes down or comes up.
    #[serde(with = "As::<Time>")]
    pub convergence: Nanos,
    /// Whether a switch fills in the CSIG tags that packets carry.
    #[serde(with = "As::<Truth>")]
    csig: bool,
    /// How often a switch advertises its settings by LLDP, at most once a millisecond.
    #[serde(with = "As::<LldpInterval>")]
    lldp: Option<Nanos>,
    /// Whether a port takes its neighbour's DCB settings.
    #[serde(with = "As::<Truth>")]
    willing: bool,
    /// ECN marking. The chance of a mark is 0 up to `kmin`, rises to `pmax` at `kmax`, and is 1 above.
    ecn: Option<Feature<EcnKeys>>,
    /// Priority flow control.
    pfc: Option<Feature<PfcKeys>>,
    /// A packet that finds its lossy queue full loses its payload, and goes on with another DSCP.
    trimming: Option<Feature<TrimmingKeys>>,
    /// The PFC watchdog, which frees a queue that has been paused for too long.
    watchdog: Option<Feature<WatchdogKeys>>,
    /// The switch itself answers its marks with CNPs. It needs `[switch.ecn]`.
    fast_cnp: Option<Feature<FastCnpKeys>>,
    /// The switch changes the DSCP or the ECN bits that packets leave with.
    rewrite: Option<Feature<RewriteKeys>>,
    /// Some queues drop long IP packets.
    class_mtu: Option<Feature<ClassMtuKeys>>,
}

impl Default for SwitchKeys {
    fn default() -> Self {
        let policy = Policy::default();
        Self {
            buffer: policy.buffer,
            alpha: policy.alpha,
            priority_map: policy.qos.map,
            weights: policy.qos.weights,
            load_balancing: policy.balancing,
            flowlet_gap: policy.flowlet_gap,
            ev_fields: policy.ev_fields,
            usid_block: policy.usid_block,
            convergence: 10_000_000,
            csig: policy.csig,
            lldp: policy.lldp,
            willing: policy.willing,
            ecn: None,
            pfc: None,
            trimming: None,
            watchdog: None,
            fast_cnp: None,
            rewrite: None,
            class_mtu: None,
        }
    }
}

impl SwitchKeys {
    /// Checks the table's rules, but for [`check_fast_cnp`], and makes the policy.
    pub fn policy(&self, rules: &mut Rules<'_>) -> Policy {
        let lossless = if_on(&self.pfc, |keys| keys.priorities);
        let policy = Policy {
            qos: Qos {
                map: self.priority_map.clone(),
                pfc: lossless.unwrap_or_default(),
                weights: self.weights,
            },
            buffer: self.buffer,
            alpha: self.alpha,
            ecn: if_on(&self.ecn, |keys| keys.read(&mut rules.table("ecn"))),
            pfc: if_on(&self.pfc, |keys| keys.read(&mut rules.table("pfc"))).unwrap_or_default(),
            watchdog: if_on(&self.watchdog, WatchdogKeys::read),
            fast_cnp: if_on(&self.fast_cnp, FastCnpKeys::read),
            trimming: if_on(&self.trimming, TrimmingKeys::read),
            csig: self.csig,
            rewrite: if_on(&self.rewrite, RewriteKeys::read),
            class_mtu: if_on(&self.class_mtu, |keys| ClassMtu {
                priorities: keys.priorities,
                mtu: keys.mtu,
            }),
            usid_block: self.usid_block,
            ev_fields: self.ev_fields,
            balancing: self.load_balancing,
            flowlet_gap: self.flowlet_gap,
            lldp: self.lldp,
            willing: self.willing,
        };
        let kmin = if_on(&self.ecn, |keys| keys.kmax.and(keys.kmin)).flatten();
        rules.require(
            kmin.is_none_or(|kmin| kmin < self.buffer),
            &["ecn", "buffer"],
            "no queue can reach kmin: make it less than the buffer",
        );
        rules.require(
            policy.pfc.xoff.is_none_or(|xoff| xoff < self.buffer),
            &["pfc", "buffer"],
            "no port can reach xoff: make it less than the buffer",
        );
        policy
    }
}

/// What `read` makes of a feature's keys, if the feature is given and is on.
fn if_on<T, R>(feature: &Option<Feature<T>>, read: impl FnOnce(&T) -> R) -> Option<R> {
    feature.as_ref()?.read(read)
}

/// Refuses a policy that has Fast CNPs but never marks.
pub fn check_fast_cnp(policy: &Policy, rules: &mut Rules<'_>) {
    rules.require(
        policy.fast_cnp.is_none() || policy.ecn.is_some(),
        &["fast_cnp", "ecn"],
        "a Fast CNP takes the place of a mark: set ecn too",
    );
}
