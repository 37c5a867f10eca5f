//! Reads the `[[override]]` tables: the settings of one switch, or of one port.

use std::collections::BTreeMap;

use super::settings;
use super::tree::{Node, Result, Table};
use crate::Topology;
use crate::switch::{Balancing, Policy};
use crate::topology::Node as Member;

/// The keys of `[switch]` that a port can have of its own.
const PORT_KEYS: [&str; 10] = [
    "class_mtu",
    "ecn",
    "lldp",
    "pfc",
    "priority_map",
    "rewrite",
    "trimming",
    "watchdog",
    "weights",
    "willing",
];
/// The keys of `[switch]` on which all switches, and the hosts' paths, must agree.
const FABRIC_KEYS: [&str; 3] = ["convergence", "ev_fields", "usid_block"];

/// A switch, or one of its ports. A switch sorts before its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    switch: usize,
    port: Option<usize>,
}

impl Target {
    fn read(table: &mut Table, topology: &Topology) -> Result<Self> {
        let first = &topology.switches[0].name;
        let switch = table.read("switch", |name| match topology.find(name) {
            Some(Member::Switch(index)) => Ok(index),
            _ => Err(format!(
                "there is no switch \"{}\": name one, as in \"{first}\"",
                name.escape_debug()
            )),
        })?;
        let Some(switch) = switch else {
            let problem = format!("an override needs a switch, as in switch = \"{first}\"");
            return Err(table.place.error(problem));
        };
        let member = &topology.switches[switch];
        let port_name = |port: usize| topology.port_name((Member::Switch(switch), port));
        let port = table.read("port", |name| {
            let mut ports = 0..member.peers.len();
            ports.find(|port| port_name(*port).eq_ignore_ascii_case(name)).ok_or_else(|| {
                format!(
                    "{} has no port \"{}\": a port is named for what it leads to, as in \"{}\"",
                    member.name,
                    name.escape_debug(),
                    port_name(0)
                )
            })
        })?;
        Ok(Self { switch, port })
    }

    fn name(self, topology: &Topology) -> String {
        let switch = &topology.switches[self.switch].name;
        match self.port {
            Some(port) => {
                let port = topology.port_name((Member::Switch(self.switch), port));
                format!("port {port} of {switch}")
            }
            None => switch.clone(),
        }
    }

    /// Fails if `table` has a key that this target cannot have of its own.
    fn check_keys(self, table: &Table) -> Result<()> {
        for key in table.keys().filter(|key| !["switch", "port"].contains(key)) {
            let name = key.escape_debug();
            table.require(
                !FABRIC_KEYS.contains(&key),
                &[key],
                format!("override.{name} must be the same on every switch: set it in [switch]"),
            )?;
            table.require(
                self.port.is_none() || PORT_KEYS.contains(&key),
                &[key],
                format!(
                    "override.{name} is not a setting of one port: leave out port, or use {}",
                    PORT_KEYS.join(", ")
                ),
            )?;
        }
        Ok(())
    }
}

/// The settings of the switches and ports that differ from `[switch]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Overrides(BTreeMap<Target, Policy>);

impl Overrides {
    /// Reads `tables`. `common` is the `[switch]` table, and `common_policy` is what that says.
    pub fn read(
        tables: Vec<Table>,
        common: Table,
        common_policy: &Policy,
        topology: &Topology,
    ) -> Result<Self> {
        let mut changes = BTreeMap::<Target, Vec<Node>>::new();
        for mut table in tables {
            let target = Target::read(&mut table, topology)?;
            target.check_keys(&table)?;
            let mut change = table.into_node();
            change.remove("switch");
            change.remove("port");
            changes.entry(target).or_default().push(change);
        }
        let mut common = common.into_node();
        common.remove("convergence");
        let mut policies = BTreeMap::new();
        for (target, own) in &changes {
            let inherited =
                target.port.and_then(|_| changes.get(&Target { port: None, ..*target }));
            let mut merged = common.clone();
            for change in inherited.into_iter().flatten().chain(own) {
                merged.overlay(change.clone());
            }
            let policy = read_policy(merged, common_policy)
                .map_err(|error| error.within(format!("for {}", target.name(topology))))?;
            policies.insert(*target, policy);
        }
        Ok(Self(policies))
    }

    /// A switch's settings, if it has its own.
    pub fn of_switch(&self, switch: usize) -> Option<&Policy> {
        self.0.get(&Target { switch, port: None })
    }

    /// A port's settings, if it has its own.
    pub fn of_port(&self, switch: usize, port: usize) -> Option<&Policy> {
        self.0.get(&Target { switch, port: Some(port) })
    }
}

/// Reads the `[switch]` table with one target's overrides merged into it.
fn read_policy(merged: Node, common: &Policy) -> Result<Policy> {
    let mut table = merged.into_table("override")?;
    let policy = settings::policy(&mut table)?;
    table.finish()?;
    // Fast CNPs that come from `[switch]` simply end where marking is turned off.
    if common.fast_cnp.is_none() {
        settings::check_fast_cnp(&table, &policy)?;
    }
    let is_fabric_wide =
        |policy: &Policy| matches!(policy.balancing, Balancing::Scheduled | Balancing::Structured);
    table.require(
        policy.balancing == common.balancing || !(is_fabric_wide(&policy) || is_fabric_wide(common)),
        &["load_balancing"],
        "scheduled and structured load balancing need every switch: set load_balancing only in [switch]",
    )?;
    Ok(policy)
}
