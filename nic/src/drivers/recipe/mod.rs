//! The commands that set a NIC up for RoCE, in an order that its driver accepts.

mod ets;

use std::fmt;

use xroce_transport::wire::lldp::{App, Ets, Selector};
use xroce_transport::{Mtu, Priorities, PriorityMap};

use super::{ClassQueues, DscpEntries, Mqprio, NicState, RoceSwitch, SocketQueue};
use crate::host::Dcb;

/// Room for a RoCE MTU of 4096, and a round number.
const USUAL_MTU: usize = 4200;

/// What a NIC should be set up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Goal {
    /// RoCE's DSCP.
    pub dscp: u8,
    /// Its priority.
    pub priority: usize,
    /// The CNPs' DSCP.
    pub cnp_dscp: u8,
    /// Their priority.
    pub cnp_priority: usize,
    /// The priority of each DSCP, where it is known. With none at all, the VLAN tag decides.
    pub dscps: [Option<u8>; 64],
    /// The lossless priorities.
    pub pfc: Priorities,
    /// The interface's MTU. By default it is raised until it fits the largest RoCE MTU.
    pub mtu: Option<usize>,
}

impl Goal {
    /// The same as a map, in which the DSCPs that it leaves open have DSCP >> 3.
    pub fn priority_map(&self) -> PriorityMap {
        if self.dscps == [None; 64] {
            return PriorityMap::pcp();
        }
        PriorityMap::Dscp(std::array::from_fn(|dscp| self.dscps[dscp].unwrap_or(dscp as u8 >> 3)))
    }
}

/// One command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// The program and its arguments.
    pub words: Vec<String>,
    /// Why it is needed.
    pub reason: &'static str,
}

/// The way from a NIC's state to a goal.
#[derive(Clone, Debug)]
pub struct Recipe {
    /// What to run, in this order.
    pub steps: Vec<Step>,
    /// What no command can give this NIC, each with what would help.
    pub obstacles: Vec<String>,
    /// The state after the steps, as far as the host decides it. The driver lays the queues out.
    pub result: NicState,
    /// Whether a step has left the NIC's classes and PFC at the driver's defaults.
    was_reset: bool,
}

/// Prints the command as a shell takes it.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = shlex::try_join(self.words.iter().map(String::as_str));
        f.pad(&line.map_err(|_| fmt::Error)?)
    }
}

/// Words such as `3:1`, as `dcb` takes its maps.
fn pairs<T: fmt::Display>(items: impl IntoIterator<Item = (usize, T)>) -> String {
    let words: Vec<_> = items.into_iter().map(|(key, value)| format!("{key}:{value}")).collect();
    words.join(" ")
}

fn dscp_pairs(entries: &[App]) -> String {
    pairs(entries.iter().map(|app| (app.protocol.into(), app.priority)))
}

impl Recipe {
    /// Finds the steps that a NIC still needs. `rebuild` has those that put the interface's addresses
    /// and routes back, in case a step makes it anew.
    pub fn new(state: &NicState, goal: &Goal, rebuild: &[Step]) -> Self {
        let mut recipe = Self {
            steps: Vec::new(),
            obstacles: Vec::new(),
            result: state.clone(),
            was_reset: false,
        };
        recipe.free_roce_port(rebuild);
        recipe.set_mtu(goal);
        recipe.keep_tags();
        if !state.facts.is_virtual() {
            recipe.set_up_dcb(goal);
        }
        recipe
    }

    /// Adds a command whose words are separated by spaces. No interface's name has one.
    fn run(&mut self, command: &str, reason: &'static str) {
        let words = command.split(' ').filter(|word| !word.is_empty()).map(String::from).collect();
        self.steps.push(Step { words, reason });
    }

    fn change_dcb(&mut self, change: impl FnOnce(&mut Dcb)) {
        if let Some(dcb) = &mut self.result.dcb {
            change(dcb);
        }
    }

    fn forget_dcb(&mut self) {
        self.change_dcb(|dcb| dcb.own = NicState::default_dcb());
        self.was_reset = true;
    }

    /// This comes first, since a reload undoes all else.
    fn free_roce_port(&mut self, rebuild: &[Step]) {
        let device = format!("pci/{}", self.result.bus);
        let turn_off = format!("devlink dev param set {device} name enable_roce value false cmode");
        match self.result.facts.roce {
            _ if !self.result.own_roce => return,
            RoceSwitch::Unknown => return,
            RoceSwitch::AtRuntime => self.run(
                &format!("{turn_off} runtime"),
                "The NIC's own RoCE engine may keep UDP 4791, and forbids `ethtool -L`",
            ),
            RoceSwitch::AfterReload => {
                self.run(
                    &format!("{turn_off} driverinit"),
                    "The NIC's own RoCE engine keeps UDP 4791",
                );
                self.run(
                    &format!("devlink dev reload {device}"),
                    "That takes a reload, which makes the interface anew",
                );
                self.steps.extend_from_slice(rebuild);
                self.forget_dcb();
                self.change_dcb(|dcb| dcb.host_sets_ieee = false);
                self.result.mqprio = None;
                self.result.link_pause = true;
                self.result.strips_tags = true;
            }
        }
        self.result.own_roce = false;
    }

    fn set_mtu(&mut self, goal: &Goal) {
        const REASON: &str =
            "The RoCE MTU is the largest power of two, up to 4096, that leaves 96 bytes";
        let NicState { name, max_mtu, .. } = self.result.clone();
        if let Some(wanted) = goal.mtu.filter(|wanted| *wanted > max_mtu) {
            return self.obstacles.push(format!(
                "{name} cannot have an MTU of {wanted}: give --mtu {max_mtu} or less"
            ));
        }
        let wanted = |present: usize| match goal.mtu {
            Some(wanted) => wanted,
            None if Mtu::fitting(present) >= Mtu::fitting(max_mtu) => present,
            None => USUAL_MTU.min(max_mtu),
        };
        // A VLAN device's parent may have other traffic, so its MTU is only ever raised.
        let port_mtu = match &self.result.vlan {
            Some(vlan) => wanted(vlan.mtu).max(self.result.mtu),
            None => wanted(self.result.mtu),
        };
        if port_mtu != self.result.mtu {
            self.run(&format!("ip link set dev {name} mtu {port_mtu}"), REASON);
            self.result.mtu = port_mtu;
        }
        if let Some(mut vlan) = self.result.vlan.clone().filter(|vlan| wanted(vlan.mtu) != vlan.mtu)
        {
            vlan.mtu = wanted(vlan.mtu);
            self.run(&format!("ip link set dev {} mtu {}", vlan.name, vlan.mtu), REASON);
            self.result.vlan = Some(vlan);
        }
    }

    fn keep_tags(&mut self) {
        if self.result.vlan.is_some() && self.result.strips_tags {
            self.run(
                &format!("ethtool -K {} rxvlan off", self.result.name),
                "A tag that the NIC strips takes its priority with it",
            );
            self.result.strips_tags = false;
        }
    }

    fn set_up_dcb(&mut self, goal: &Goal) {
        let name = self.result.name.clone();
        if self.result.dcb.is_none() {
            if !goal.pfc.is_empty() {
                self.obstacles.push(format!(
                    "{name} has no DCB, so it can neither obey nor count PFC. Use another NIC, or \
                     the physical function if this is a virtual one; for RoCE without PFC give --pfc none"
                ));
            }
            return;
        }
        if self.has_dcb_for(goal) || !self.take_dcb_from_firmware() {
            return;
        }
        if self.result.link_pause && !goal.pfc.is_empty() {
            self.run(
                &format!("ethtool -A {name} rx off tx off"),
                "A port has either PFC or link-wide pauses",
            );
            self.result.link_pause = false;
        }
        if self.result.mqprio.take().is_some() {
            self.run(
                &format!("tc qdisc del dev {name} root"),
                "The present mqprio would overrule the new classes",
            );
            // On some drivers the classes go with it.
            self.was_reset = true;
        }
        self.map_dscps(goal);
        self.set_classes(goal);
        self.set_pfc(goal);
        self.add_mqprio();
    }

    /// Whether the NIC's DCB is right as it is, whoever has set it.
    fn has_dcb_for(&self, goal: &Goal) -> bool {
        let state = &self.result;
        let (stale, missing) = self.dscp_changes(goal);
        let wanted_mqprio = self.wanted_mqprio();
        let has_mqprio = match (&state.mqprio, &wanted_mqprio) {
            (Some(present), Some(wanted)) => {
                present.is_offloaded
                    && present.classes == wanted.classes
                    && present.queues.len() == wanted.queues.len()
            }
            (present, wanted) => present.is_none() && wanted.is_none(),
        };
        !self.was_reset
            && stale.is_empty()
            && missing.is_empty()
            && state.pfc() == goal.pfc
            && state.ets().is_some_and(|present| ets::serves(&present, goal, self.most_classes()))
            && has_mqprio
    }

    /// Says whether the host decides the DCB settings afterwards.
    fn take_dcb_from_firmware(&mut self) -> bool {
        let name = self.result.name.clone();
        let flag = self.result.dcb_facts().firmware_lldp.filter(|_| self.result.firmware_lldp);
        if let Some(flag) = flag {
            self.run(
                &flag.command(&name).join(" "),
                "While the firmware runs LLDP, the driver refuses DCB settings",
            );
            self.result.firmware_lldp = false;
            self.change_dcb(|dcb| dcb.firmware_managed = false);
            self.forget_dcb();
        }
        if self.result.dcb.as_ref().is_some_and(|dcb| dcb.firmware_managed) {
            self.obstacles.push(format!(
                "the firmware of {name} decides its DCB settings, and they differ from these. Have \
                 the switch advertise them, or turn DCBX and LLDP off in the NIC's firmware setup"
            ));
            return false;
        }
        if self.result.dcb.as_ref().is_some_and(|dcb| !dcb.host_sets_ieee) {
            self.run(
                &format!("dcb dcbx set dev {name} host ieee"),
                "The host is to decide, in IEEE's terms",
            );
            self.change_dcb(|dcb| dcb.host_sets_ieee = true);
            self.was_reset = true;
        }
        true
    }

    fn most_classes(&self) -> usize {
        match self.result.dcb.as_ref().map_or(0, |dcb| dcb.most_classes) {
            // A driver that does not say.
            0 => 8,
            count => count.into(),
        }
    }

    /// The DSCP entries that the goal needs, the most important first: RoCE's and the CNPs', every
    /// lossless DSCP's, and one for each lossy DSCP that would otherwise have a lossless priority.
    fn wanted_dscps(&self, goal: &Goal) -> Vec<App> {
        let (present, unlisted) = (self.result.dscp_entries(), self.result.unlisted_dscps());
        let entry = |dscp: u8| {
            let priority = goal.dscps[usize::from(dscp)]?;
            let listed = present.iter().filter(|app| app.protocol == u16::from(dscp));
            let mut priorities = listed
                .map(|app| app.priority)
                .chain([priority, unlisted.table()[usize::from(dscp)]]);
            let matters = [goal.dscp, goal.cnp_dscp].contains(&dscp)
                || priorities.any(|priority| goal.pfc.has(usize::from(priority & 7)));
            matters.then_some(App { selector: Selector::Dscp, protocol: dscp.into(), priority })
        };
        let mut entries: Vec<_> = (0..64).filter_map(entry).collect();
        entries.sort_by_key(|app| {
            let is_named = [goal.dscp, goal.cnp_dscp].contains(&(app.protocol as u8));
            (!is_named, !goal.pfc.has(app.priority.into()))
        });
        entries
    }

    /// The DSCP entries to delete, and those to add.
    fn dscp_changes(&self, goal: &Goal) -> (Vec<App>, Vec<App>) {
        let (present, wanted) = (self.result.dscp_entries(), self.wanted_dscps(goal));
        let goes_by_tag = wanted.is_empty();
        let is_overruled = |old: &App| {
            wanted.iter().any(|new| new.protocol == old.protocol && new.priority != old.priority)
        };
        let stale =
            present.iter().copied().filter(|old| goes_by_tag || is_overruled(old)).collect();
        let missing = wanted.iter().copied().filter(|new| !present.contains(new)).collect();
        (stale, missing)
    }

    fn map_dscps(&mut self, goal: &Goal) {
        let (name, facts) = (self.result.name.clone(), self.result.dcb_facts());
        let (stale, mut missing) = self.dscp_changes(goal);
        if facts.dscp == DscpEntries::FixClasses {
            self.drop_entries_without_class(&mut missing);
        }
        // `dcb app replace` adds before it deletes, which ice refuses.
        if !stale.is_empty() {
            self.run(
                &format!("dcb app del dev {name} dscp-prio {}", dscp_pairs(&stale)),
                "These DSCPs have other priorities now",
            );
            self.change_dcb(|dcb| dcb.own.apps.retain(|app| !stale.contains(app)));
        }
        let in_use = self.result.dcb.as_ref().map_or(0, |dcb| dcb.own.apps.len());
        let room = facts.most_apps.saturating_sub(in_use);
        if missing.len() > room {
            let left_out = dscp_pairs(&missing.split_off(room));
            self.obstacles.push(format!(
                "{name} holds only {} entries of `dcb app`, so these are left out: {left_out}. \
                 Delete some, or name only RoCE's class with --dscp and --pfc",
                facts.most_apps
            ));
        }
        missing.sort_by_key(|app| app.protocol);
        if !missing.is_empty() {
            self.run(
                &format!("dcb app add dev {name} dscp-prio {}", dscp_pairs(&missing)),
                "Each DSCP gets the priority that the switch gives it",
            );
            self.change_dcb(|dcb| dcb.own.apps.extend(&missing));
        }
        let has_changed = !stale.is_empty() || !missing.is_empty();
        self.was_reset |= has_changed && facts.dscp == DscpEntries::FixClasses;
    }

    /// Where priority N is class N, a NIC with few classes has few priorities.
    fn drop_entries_without_class(&mut self, entries: &mut Vec<App>) {
        let most = self.most_classes();
        let beyond: Vec<_> =
            entries.extract_if(.., |app| usize::from(app.priority) >= most).collect();
        if !beyond.is_empty() {
            self.obstacles.push(format!(
                "{} has only priorities 0 to {} for DSCPs, so these are left out: {}. Use a VLAN, \
                 with --priority-map pcp",
                self.result.name,
                most - 1,
                dscp_pairs(&beyond)
            ));
        }
    }

    fn set_classes(&mut self, goal: &Goal) {
        let (facts, most) = (self.result.dcb_facts(), self.most_classes());
        if !self.was_reset && self.result.ets().is_some_and(|it| ets::serves(&it, goal, most)) {
            return;
        }
        let has_fixed_classes =
            facts.dscp == DscpEntries::FixClasses && !self.result.dscp_entries().is_empty();
        let wanted = if has_fixed_classes {
            ets::class_for_each_priority(goal, most)
        } else {
            ets::few_classes(goal, most, facts.few_lossless_classes)
        };
        self.run(
            &format!("dcb ets set dev {} {}", self.result.name, ets::arguments(&wanted)),
            "The NIC pauses whole classes, so lossless traffic and CNPs get their own",
        );
        self.change_dcb(|dcb| dcb.own.ets = Some(wanted));
        // Some drivers turn the lossless priorities into classes when they are set.
        self.was_reset = true;
    }

    fn set_pfc(&mut self, goal: &Goal) {
        if !self.was_reset && self.result.pfc() == goal.pfc {
            return;
        }
        let enabled = pairs(goal.pfc.iter().map(|priority| (priority, "on")));
        self.run(
            &format!("dcb pfc set dev {} prio-pfc all:off {enabled}", self.result.name),
            "The NIC obeys and counts pauses only on these priorities",
        );
        self.change_dcb(|dcb| dcb.own.pfc.get_or_insert_default().enabled = goal.pfc);
    }

    /// The `mqprio` without which this driver's classes have no queues, or the kernel cannot reach them.
    fn wanted_mqprio(&self) -> Option<Mqprio> {
        let (facts, channels) = (self.result.facts.dcb?, self.result.channels);
        if facts.queues == ClassQueues::EightByMqprio {
            let classes = std::array::from_fn(|priority| priority as u8);
            return Some(Mqprio { classes, queues: vec![0..channels; 8], is_offloaded: true });
        }
        let Ets { classes, .. } = self.result.ets()?;
        let count = u32::from(classes.into_iter().max()?) + 1;
        let queues = (0..count).map(|class| class * channels..(class + 1) * channels).collect();
        (facts.socket == SocketQueue::ByMqprio && count > 1).then_some(Mqprio {
            classes,
            queues,
            is_offloaded: true,
        })
    }

    fn add_mqprio(&mut self) {
        let Some(mqprio) = self.wanted_mqprio() else { return };
        let map = mqprio.classes.map(|class| class.to_string()).join(" ");
        self.run(
            &format!(
                "tc qdisc replace dev {} root mqprio num_tc {} map {map} hw 1",
                self.result.name,
                mqprio.queues.len()
            ),
            "Without this, the driver sends all priorities by the same queues",
        );
        self.result.mqprio = Some(mqprio);
    }
}
