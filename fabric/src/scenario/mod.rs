//! Scenario files: a topology, its settings, its flows and its faults, in one or more cases.

mod events;
mod paths;
mod profile;
mod settings;
pub mod tree;

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;

use xroce_nic::units::parse_time;
use xroce_nic::{NEVER, Nanos};

pub(crate) use events::{Flow, Verb};
pub use profile::PathProfile;
pub use tree::ScenarioError;

use crate::Topology;
use crate::cable::{Condition, Fault};
use crate::switch::{Policy, PortSpec, Route, Switch, SwitchSpec, mix};
use crate::topology::{Jack, Node as Member};
use events::LinkFault;
use settings::{Nic, span};
use tree::{Node, Place, Result, Table, number};

/// The version of the file format.
pub const FORMAT_VERSION: u32 = 1;

/// The largest scenario that is accepted.
pub mod limits {
    /// Bytes in its file.
    pub const FILE: u64 = 1 << 20;
    /// Cases.
    pub const CASES: usize = 64;
    /// Hosts.
    pub const HOSTS: usize = 4096;
    /// Hosts on a leaf.
    pub const HOSTS_PER_LEAF: usize = 250;
    /// Switches.
    pub const SWITCHES: usize = 1024;
    /// Ports on a switch.
    pub const PORTS: usize = 512;
    /// Planes.
    pub const PLANES: usize = 8;
    /// Connections, over all flows.
    pub const QPS: usize = 1 << 15;
    /// Hosts times the longest message, in bytes.
    pub const MEMORY: usize = 1 << 32;
    /// A link's delay, in nanoseconds.
    pub const DELAY: u64 = 1_000_000_000;
}

macro_rules! built_in {
    ($($name:literal),*) => {
        /// The names and texts of the scenarios that are built in.
        pub const BUILT_IN: &[(&str, &str)] = &[$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),*];
    };
}

built_in!(
    "single-switch",
    "incast",
    "incast-live",
    "fast-cnp",
    "load-balancing",
    "pfc-storm",
    "link-faults",
    "switch-faults",
    "three-tier",
    "mrc-fat-tree",
    "mrc-live",
    "mrc-planes"
);

/// A scenario as it was given: enough to read it again.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Source {
    /// Its file, or its built-in name.
    pub name: String,
    /// Its text.
    pub text: String,
    /// Changes to every case, each as `KEY=VALUE`.
    pub settings: Vec<String>,
    /// The name or number of the only case to read, if not all. The changes need suit only that.
    pub case: Option<String>,
}

impl Source {
    /// A scenario with this text.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), ..Self::default() }
    }

    /// The built-in scenario of this name, or else the file.
    pub fn open(name: &str) -> Result<Self> {
        if let Some((name, text)) =
            BUILT_IN.iter().find(|(other, _)| other.eq_ignore_ascii_case(name))
        {
            return Ok(Self::new(*name, *text));
        }
        let names: Vec<_> = BUILT_IN.iter().map(|(name, _)| *name).collect();
        Self::from_file(name, &format!("Give a file, or one of {}", names.join(", ")))
    }

    /// The file of this name. `advice` says what to give if it cannot be read.
    pub fn from_file(name: &str, advice: &str) -> Result<Self> {
        Self::from_long_file(name, limits::FILE, advice)
    }

    /// The same for a file of up to `limit` bytes.
    pub fn from_long_file(name: &str, limit: u64, advice: &str) -> Result<Self> {
        let (place, mut bytes) = (Place(name.into(), None), Vec::new());
        File::open(name)
            .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
            .map_err(|error| place.error(format!("cannot read it: {error}. {advice}")))?;
        if bytes.len() as u64 > limit {
            return Err(place.error(format!("it is larger than the limit of {} MiB", limit >> 20)));
        }
        Ok(Self::new(name, decode_text(&bytes)))
    }
}

/// A file's text. Windows saves "Unicode" as UTF-16. In any other encoding, only comments can differ.
pub fn decode_text(bytes: &[u8]) -> String {
    let units = |unit: fn([u8; 2]) -> u16| {
        bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()
    };
    match bytes {
        [0xff, 0xfe, ..] => String::from_utf16_lossy(&units(u16::from_le_bytes)),
        [0xfe, 0xff, ..] => String::from_utf16_lossy(&units(u16::from_be_bytes)),
        _ => String::from_utf8(bytes.into())
            .unwrap_or_else(|_| bytes.iter().copied().map(char::from).collect()),
    }
}

/// Checks a file's `format_version`, if it has one.
pub fn read_version(top: &mut Table) -> Result<()> {
    let newer =
        |_| format!("this xroce reads version {FORMAT_VERSION}: a later one needs a newer xroce");
    top.read("format_version", |text| number(1, FORMAT_VERSION)(text).map_err(newer)).map(drop)
}

/// A scenario that has been read and checked.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scenario {
    /// What it shows.
    pub description: String,
    /// Its cases. A file without any is one case.
    pub cases: Vec<Case>,
}

impl Scenario {
    /// Reads a scenario.
    pub fn read(source: &Source) -> Result<Self> {
        let mut base = Node::from_file(&source.name, &source.text)?;
        let mut top = base.clone().into_table("")?;
        read_version(&mut top)?;
        let description =
            top.get::<String>("description")?.unwrap_or_default().replace(char::is_control, " ");
        let overlays = base.remove("case").map_or(Vec::new(), Node::items);
        top.require(
            overlays.len() <= limits::CASES,
            &["case"],
            format!("the limit is {} cases", limits::CASES),
        )?;
        let name = |nth: usize| {
            let mut table = overlays.get(nth).unwrap_or(&base).clone().into_table("case")?;
            Case::read_name(&mut table, nth)
        };
        let (mut cases, mut wanted) = (Vec::<Case>::new(), 0..overlays.len().max(1));
        if let Some(case) = &source.case {
            let nth = Self::find(&wanted.map(name).collect::<Result<Vec<_>>>()?, case)?;
            wanted = nth..nth + 1;
        }
        for nth in wanted {
            let mut merged = base.clone();
            overlays.get(nth).into_iter().for_each(|overlay| merged.overlay(overlay.clone()));
            for setting in &source.settings {
                merged.overlay(Node::from_setting(setting)?);
            }
            let mut table = merged.into_table("")?;
            let case = Case::read(&mut table, nth)?;
            table.require(
                cases.iter().all(|other| !other.name.eq_ignore_ascii_case(&case.name)),
                &["name"],
                "another case has this name: change one",
            )?;
            cases.push(case);
        }
        Ok(Self { description, cases })
    }

    /// The place among `names` of the case with this name or number.
    fn find(names: &[String], wanted: &str) -> Result<usize> {
        let by_number =
            || wanted.parse::<usize>().ok()?.checked_sub(1).filter(|index| *index < names.len());
        let index =
            names.iter().position(|name| name.eq_ignore_ascii_case(wanted)).or_else(by_number);
        index.ok_or_else(|| {
            let names = names.join(", ");
            Place(format!("--case {wanted}"), None).error(format!("the cases are {names}"))
        })
    }
}

/// One run's worth of a scenario.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// Its name.
    pub name: String,
    /// The seed of all its randomness.
    pub seed: u64,
    /// How long its flows post messages.
    pub duration: Nanos,
    /// When its steady state is taken to begin.
    pub settle: Nanos,
    /// Its hosts, switches and links.
    pub topology: Topology,
    /// Its switches' settings.
    pub policy: Policy,
    /// How long routing takes to learn of a link that went down or came up.
    convergence: Nanos,
    pub(crate) nic: Nic,
    pub(crate) flows: Vec<Flow>,
    faults: Vec<LinkFault>,
}

impl Case {
    fn read_name(table: &mut Table, nth: usize) -> Result<String> {
        let name = table.get::<String>("name")?;
        Ok(name.map_or(format!("case{}", nth + 1), |name| name.replace(char::is_control, " ")))
    }

    fn read(table: &mut Table, nth: usize) -> Result<Self> {
        for key in ["format_version", "description", "case"] {
            table.node(key);
        }
        let name = Self::read_name(table, nth)?;
        let seed = table.read("seed", number(0, u64::MAX))?.unwrap_or(1);
        let duration = table.read("duration", span)?.unwrap_or(10_000_000);
        let settle = table.read("settle", parse_time)?.unwrap_or(duration / 2);
        let (shape, mut switch, nic) = (
            table.table_or_empty("topology")?,
            table.table_or_empty("switch")?,
            table.table_or_empty("nic")?,
        );
        let (flow_tables, fault_tables) = (table.tables("flow")?, table.tables("fault")?);
        table.finish()?;
        table.require(
            settle < duration,
            &["settle"],
            "settle leaves no steady state: it must be less than duration",
        )?;

        let topology = Topology::new(settings::shape(shape)?);
        let policy = settings::policy(&mut switch)?;
        let convergence = switch.read("convergence", parse_time)?.unwrap_or(10_000_000);
        switch.finish()?;
        let nic = settings::nic(nic, &topology.shape, &policy)?;
        let (mut flows, mut faults) = (Vec::new(), Vec::new());
        for (nth, table) in (1..).zip(flow_tables) {
            events::flows(table, nth, (&topology, &nic, duration), &mut flows)?;
        }
        // A lab without flows runs until it is taken down.
        let end = if flows.is_empty() { NEVER } else { duration };
        for table in fault_tables {
            faults.extend(events::faults(table, (&topology, end))?);
        }
        Ok(Self { name, seed, duration, settle, topology, policy, convergence, nic, flows, faults })
    }

    /// Whether it has any flow to run.
    pub fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    /// The host of this name, counted from 0, and the address that it uses on the first plane.
    pub fn host(&self, name: &str) -> Option<(usize, IpAddr)> {
        let Member::Host(host) = self.topology.find(name)? else { return None };
        Some((host, self.topology.addresses(host, 0)[usize::from(self.nic.ipv6)].address))
    }

    /// The seed of one thing's randomness.
    pub(crate) fn seed_of(&self, kind: u8, index: usize) -> u64 {
        mix(mix(self.seed, kind.into()), index as u64)
    }

    pub(crate) fn faults_at(&self, jack: Jack) -> Vec<Fault> {
        let (one, other) = (jack.0, self.topology.peer(jack).0);
        self.faults
            .iter()
            .filter(|(link, _)| *link == [one.min(other), one.max(other)])
            .map(|(_, fault)| *fault)
            .collect()
    }

    pub(crate) fn switch_spec(&self, index: usize, live: bool) -> SwitchSpec {
        let (topology, node) = (&self.topology, Member::Switch(index));
        let port = |(port, peer): (usize, &Jack)| PortSpec {
            faults: self.faults_at((node, port)),
            usid: matches!(peer.0, Member::Switch(_)).then(|| topology.member(peer.0).usid),
            router: matches!(peer.0, Member::Switch(_)).then(|| topology.mac(*peer)),
            ..PortSpec::new(
                topology.port_name((node, port)),
                topology.rate((node, port)),
                topology.shape.delay,
            )
        };
        let member = topology.member(node);
        SwitchSpec {
            gateways: topology.gateways(node).into_iter().flatten().collect(),
            loopbacks: topology.loopbacks(index).into(),
            usid: Some(member.usid),
            tier: member.tier,
            seed: self.seed_of(b's', index),
            live,
            ..SwitchSpec::new(
                &member.name,
                topology.mac((node, 0)),
                member.peers.iter().enumerate().map(port).collect(),
                self.policy.clone(),
            )
        }
    }

    /// A switch that knows its hosts, but no routes yet.
    pub(crate) fn switch(&self, index: usize) -> Switch {
        let mut switch = Switch::new(&self.switch_spec(index, false));
        for (port, &peer) in self.topology.switches[index].peers.iter().enumerate() {
            if let (Member::Host(host), plane) = peer {
                switch.add_host(port, self.topology.mac(peer), &self.topology.gids(host, plane));
            }
        }
        switch
    }

    /// Every switch's routes at `time`, and when they may next change.
    pub(crate) fn routes(&self, time: Nanos) -> (Vec<Vec<Route>>, Nanos) {
        use crate::Effect::{Down, Flapping};
        let outages = self.faults.iter().filter(|(link, fault)| {
            matches!((link[0], fault.effect), (Member::Switch(_), Down | Flapping(_)))
        });
        let (mut down, mut next) = (Vec::new(), NEVER);
        for (link, fault) in outages {
            let late = Fault {
                from: fault.from + self.convergence,
                until: fault.until.saturating_add(self.convergence),
                ..*fault
            };
            let (condition, change) = Condition::at(&[late], time);
            down.extend(condition.down.then_some(*link));
            next = next.min(change);
        }
        let up = |jack: Jack| {
            let other = self.topology.peer(jack).0;
            !down.contains(&[jack.0.min(other), jack.0.max(other)])
        };
        (self.topology.routes(up), next)
    }
}
