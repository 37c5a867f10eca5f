//! What the switch is expected to be set to.

mod goal;
mod mtu;
mod sonic;

use std::fmt::{self, Display};

use xroce_fabric::scenario::tree::{Node, Result, Table, number, truth, word};
use xroce_fabric::scenario::{Source, read_version};
use xroce_nic::units::{parse_probability, parse_size, parse_time, show_size, show_time};
use xroce_nic::wire::UsidPath;
use xroce_nic::{Class, Nanos, Priorities, PriorityMap, Weights};

use self::mtu::ClassMtus;
use crate::HostInfo;

/// The habit of NVIDIA's guides.
pub(crate) const USUAL_DSCP: u8 = 26;
pub(crate) const USUAL_CNP_DSCP: u8 = 48;
const USUAL_PRIORITY: usize = 3;

/// Where a plan comes from. Each part overrules those before it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PlanSource {
    /// A SONiC `config_db.json`, and the port of it that leads to the receiver.
    pub config_db: Option<(Source, Option<String>)>,
    /// A plan file.
    pub file: Option<Source>,
    /// Single keys: what errors are to call each, and `KEY=VALUE`.
    pub settings: Vec<(String, String)>,
}

impl PlanSource {
    /// Its parts, in the order in which they overrule each other.
    fn parts(&self) -> anyhow::Result<Vec<Node>> {
        let mut parts = Vec::new();
        if let Some((file, port)) = &self.config_db {
            for setting in sonic::settings(file, port.as_deref())? {
                parts.push(Node::from_setting_in(&file.name, &setting)?);
            }
        }
        if let Some(file) = &self.file {
            parts.push(Node::from_file(&file.name, &file.text)?);
        }
        for (name, setting) in &self.settings {
            parts.push(Node::from_setting_in(name, setting)?);
        }
        Ok(parts)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ecn {
    pub priorities: Option<Priorities>,
    pub kmin: Option<u64>,
    pub kmax: Option<u64>,
    pub pmax: Option<f64>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Watchdog {
    pub detection: Option<Nanos>,
    pub restoration: Option<Nanos>,
    /// How often the switch looks, by which both may be late.
    pub poll: Option<Nanos>,
    pub forward: Option<bool>,
}

#[derive(Clone, Debug)]
pub(crate) struct Ecmp {
    pub paths: Option<usize>,
    pub spraying: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Trimming {
    /// A DSCP that is trimmed, and those that its packets may then have.
    pub trimmable: Option<u8>,
    pub dscps: Vec<u8>,
    pub size: Option<usize>,
}

/// The settings that a switch should have. What it does not say is measured, and not judged.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub(crate) port: Option<String>,
    dscp: Option<u8>,
    priority: Option<usize>,
    pcp: Option<u8>,
    cnp_dscp: Option<u8>,
    pub(crate) map: Option<PriorityMap>,
    pub(crate) pfc: Option<Priorities>,
    mtus: ClassMtus,
    /// How a port shares its link among the eight queues.
    pub(crate) weights: Option<Weights>,
    pub(crate) max_latency: Option<Nanos>,
    pub(crate) ecn: Ecn,
    pub(crate) watchdog: Watchdog,
    pub(crate) ecmp: Option<Ecmp>,
    pub(crate) trimming: Option<Trimming>,
    pub(crate) usid_paths: Vec<UsidPath>,
}

/// The class under test: the plan's, filled in from a host.
#[derive(Clone, Debug)]
pub(crate) struct Roce {
    pub dscp: u8,
    pub priority: usize,
    pub cnp_dscp: u8,
    pub map: PriorityMap,
    /// Its PCP, if frames are tagged.
    pub pcp: Option<u8>,
}

impl Roce {
    /// A DSCP, with the PCP that goes with it.
    pub fn class(&self, dscp: u8) -> (u8, Option<u8>) {
        let by_dscp = match &self.map {
            PriorityMap::Dscp(table) => table[usize::from(dscp)],
            _ => dscp >> 3,
        };
        (dscp, self.pcp.map(|pcp| if dscp == self.dscp { pcp } else { by_dscp }))
    }

    pub fn priority_under(&self, map: &PriorityMap, dscp: u8) -> usize {
        map.priority(Class { traffic_class: dscp << 2, pcp: self.class(dscp).1 })
    }

    pub fn priority_of(&self, dscp: u8) -> usize {
        if dscp == self.dscp { self.priority } else { self.priority_under(&self.map, dscp) }
    }
}

fn list<T, E>(
    text: &str,
    parse: impl Fn(&str) -> std::result::Result<T, E>,
) -> std::result::Result<Vec<T>, E> {
    text.split(',').map(|item| parse(item.trim())).collect()
}

/// A time from 1 ms to 5 s.
fn timer(text: &str) -> std::result::Result<Nanos, String> {
    let time = parse_time(text).map_err(|error| error.to_string())?;
    Some(time)
        .filter(|time| (1_000_000..=5_000_000_000).contains(time))
        .ok_or("use 1 ms to 5 s".into())
}

impl Plan {
    /// Reads a plan.
    pub fn read(source: &PlanSource) -> anyhow::Result<Self> {
        let mut merged = Node::from_file("the plan", "")?;
        let mut mtus = ClassMtus::default();
        for part in source.parts()? {
            mtus.overlay(&mut part.clone().into_table("")?)?;
            merged.overlay(part);
        }
        Ok(Self::from_table(&mut merged.into_table("")?, mtus)?)
    }

    fn from_table(top: &mut Table, mtus: ClassMtus) -> Result<Self> {
        // `mtu` has been read part by part. Asking for it makes it a known key.
        top.node("mtu");
        read_version(top)?;
        let plan = Self {
            port: top.get::<String>("port")?.map(|port| port.replace(char::is_control, " ")),
            dscp: top.read("dscp", number(0, 63))?,
            priority: top.read("priority", number(0, 7))?,
            pcp: top.read("pcp", number(0, 7))?,
            cnp_dscp: top.read("cnp_dscp", number(0, 63))?,
            map: top.get("priority_map")?,
            pfc: top.get("pfc")?,
            mtus,
            weights: top.get("weights")?,
            max_latency: top.read("max_latency", parse_time)?,
            ecn: top.feature("ecn", Self::read_ecn)?.unwrap_or_default(),
            watchdog: top
                .feature("watchdog", |table| {
                    Ok(Watchdog {
                        detection: table.read("detection", timer)?,
                        restoration: table.read("restoration", timer)?,
                        poll: table.read("poll", timer)?,
                        forward: table
                            .read("action", word([("drop", false), ("forward", true)]))?,
                    })
                })?
                .unwrap_or_default(),
            ecmp: top.feature("ecmp", |table| {
                let spraying = table.read("spraying", truth)?.unwrap_or(false);
                Ok(Ecmp { paths: table.read("paths", number(1, 64))?, spraying })
            })?,
            trimming: top.feature("trimming", |table| {
                Ok(Trimming {
                    trimmable: table.read("trimmable", number(0, 63))?,
                    dscps: table
                        .read("dscp", |text| list(text, |it| number(0, 63)(it)))?
                        .unwrap_or_default(),
                    size: table.read("size", number(62, 1024))?,
                })
            })?,
            usid_paths: top
                .feature("srv6", |table| table.read("paths", |text| list(text, str::parse)))?
                .flatten()
                .unwrap_or_default(),
        };
        top.finish()?;
        top.require(plan.usid_paths.len() <= 256, &["srv6"], "the limit is 256 paths")?;
        let mapped = plan.map.as_ref().zip(plan.dscp).filter(|(map, _)| map.table().len() == 64);
        let mapped = mapped.map(|(map, dscp)| usize::from(map.table()[usize::from(dscp)]));
        if let Some((mapped, given)) = mapped.zip(plan.priority) {
            let problem = format!(
                "the priority map puts that DSCP in priority {mapped}, not {given}: change one"
            );
            top.require(mapped == given, &["priority"], problem)?;
        }
        if let Some((priority, pfc)) = plan.priority.or(mapped).zip(plan.pfc) {
            let problem = format!(
                "RoCE would have priority {priority}, and pfc is {pfc}: give a lossless DSCP"
            );
            top.require(pfc.is_empty() || pfc.has(priority), &["priority", "dscp"], problem)?;
        }
        Ok(plan)
    }

    fn read_ecn(table: &mut Table) -> Result<Ecn> {
        let ecn = Ecn {
            priorities: table.get("priorities")?,
            kmin: table.read("kmin", parse_size)?,
            kmax: table.read("kmax", parse_size)?,
            pmax: table.read("pmax", parse_probability)?,
        };
        let in_order = ecn.kmin.zip(ecn.kmax).is_none_or(|(kmin, kmax)| kmin <= kmax);
        table
            .require(in_order, &["kmax"], "kmax is below kmin: it must be at least as large")
            .map(|()| ecn)
    }

    /// Whether it says which priority RoCE has, and so what a switch must advertise.
    pub(crate) fn names_priority(&self) -> bool {
        self.priority.is_some() || self.pfc.is_some() || self.map.is_some()
    }

    /// Whether RoCE's class follows from it alone, and not from a host or a default.
    pub(crate) fn fixes_class(&self) -> bool {
        self.dscp.is_some()
            || self.pcp.is_some()
            || self.map.is_some() && (self.priority.is_some() || self.pfc.is_some())
    }

    /// The same for the priority that was chosen.
    pub(crate) fn fixes_priority(&self, priority: usize) -> bool {
        self.priority.is_some()
            || self.map.is_some() && self.fixes_class()
            || self.pfc == Some(Priorities::only(priority))
    }

    /// The IP MTU that the class of this priority should have.
    #[allow(dead_code)]
    pub(crate) fn mtu_of(&self, priority: usize) -> Option<usize> {
        self.mtus.of(priority)
    }

    pub(crate) fn may_mark(&self, priority: usize) -> bool {
        self.ecn.priorities.is_none_or(|marked| marked.has(priority))
    }

    pub(crate) fn roce(&self, host: &HostInfo) -> Roce {
        let tagged = host.tagged || self.pcp.is_some();
        let mut map = self.map.clone().unwrap_or_else(|| host.map());
        // Without a tag, a map of PCPs says nothing.
        if map.table().len() == 8 && !tagged {
            map = PriorityMap::shift();
        }
        let pfc = self.pfc.unwrap_or(host.lossless());
        let usual = Some(USUAL_PRIORITY).filter(|usual| pfc.has(*usual));
        let wanted = self.priority.or(usual).or(pfc.iter().next()).unwrap_or(USUAL_PRIORITY);
        let pcp = tagged.then(|| self.pcp.unwrap_or(wanted as u8));
        let priority_of = |dscp: u8| map.priority(Class { traffic_class: dscp << 2, pcp });
        let fitting =
            [USUAL_DSCP].into_iter().chain(0..64).find(|dscp| priority_of(*dscp) == wanted);
        let dscp = self.dscp.or(fitting).unwrap_or(USUAL_DSCP);
        // xroce's default map is only a guess, which yields to the plan's lossless priorities.
        let is_guess = self.map.is_none() && !host.configured;
        let is_lossy = self.pfc.is_some_and(|pfc| !pfc.is_empty() && !pfc.has(priority_of(dscp)));
        let mapped =
            if is_guess && is_lossy { self.habitual_priority(dscp) } else { priority_of(dscp) };
        let priority = self.priority.unwrap_or(mapped);
        if let PriorityMap::Dscp(table) = &mut map {
            table[usize::from(dscp)] = priority as u8;
        }
        let pcp =
            pcp.map(
                |pcp| {
                    if map.table().len() == 64 { self.pcp.unwrap_or(priority as u8) } else { pcp }
                },
            );
        Roce { dscp, priority, cnp_dscp: self.cnp_dscp.unwrap_or(USUAL_CNP_DSCP), map, pcp }
    }

    /// The same with the class that was tested.
    pub(crate) fn with(&self, roce: &Roce) -> Self {
        let Roce { dscp, priority, cnp_dscp, pcp, .. } = *roce;
        Self {
            dscp: Some(dscp),
            priority: Some(priority),
            cnp_dscp: Some(cnp_dscp),
            pcp,
            ..self.clone()
        }
    }
}

/// Writes it as a plan file.
impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn bare(value: Option<impl Display>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        fn quoted(value: Option<impl Display>) -> Option<String> {
            bare(value).map(|text| serde_json::Value::from(text).to_string())
        }
        fn joined(items: &[impl Display]) -> Option<String> {
            let items: Vec<_> = items.iter().map(|item| item.to_string()).collect();
            quoted((!items.is_empty()).then(|| items.join(",")))
        }
        let (time, size) = (
            |it: Option<Nanos>| quoted(it.map(show_time)),
            |it: Option<u64>| quoted(it.map(show_size)),
        );
        let (ecn, watchdog, ecmp, trimming) =
            (&self.ecn, &self.watchdog, self.ecmp.as_ref(), self.trimming.as_ref());
        let lines = [
            ("format_version", bare(Some(xroce_fabric::scenario::FORMAT_VERSION))),
            ("port", quoted(self.port.as_ref())),
            ("dscp", bare(self.dscp)),
            ("priority", bare(self.priority)),
            ("pcp", bare(self.pcp)),
            ("cnp_dscp", bare(self.cnp_dscp)),
            ("priority_map", quoted(self.map.as_ref())),
            ("pfc", quoted(self.pfc)),
            ("weights", quoted(self.weights)),
            ("max_latency", time(self.max_latency)),
            ("ecn.priorities", quoted(ecn.priorities)),
            ("ecn.kmin", size(ecn.kmin)),
            ("ecn.kmax", size(ecn.kmax)),
            (
                "ecn.pmax",
                quoted(ecn.pmax.map(|pmax| format!("{}%", crate::report::rounded(100.0 * pmax)))),
            ),
            ("watchdog.detection", time(watchdog.detection)),
            ("watchdog.restoration", time(watchdog.restoration)),
            ("watchdog.poll", time(watchdog.poll)),
            (
                "watchdog.action",
                quoted(watchdog.forward.map(|forward| if forward { "forward" } else { "drop" })),
            ),
            ("ecmp.paths", bare(ecmp.and_then(|ecmp| ecmp.paths))),
            ("ecmp.spraying", bare(ecmp.map(|ecmp| ecmp.spraying))),
            ("trimming.enabled", bare(trimming.map(|_| true))),
            ("trimming.trimmable", bare(trimming.and_then(|it| it.trimmable))),
            ("trimming.dscp", trimming.and_then(|it| joined(&it.dscps))),
            ("trimming.size", bare(trimming.and_then(|it| it.size))),
            ("srv6.paths", joined(&self.usid_paths)),
        ];
        lines.into_iter().try_for_each(|(key, value)| {
            value.map_or(Ok(()), |value| writeln!(f, "{key} = {value}"))
        })?;
        self.mtus.lines().iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
