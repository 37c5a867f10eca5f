//! Turns one port's tables in a SONiC `config_db.json` into a plan's settings.

use anyhow::{Context, Result, bail};
use serde_json::Value;
use xroce_fabric::scenario::Source;
use xroce_nic::Priorities;

/// SAI's default for a profile's probability, in percent.
const DEFAULT_PROBABILITY: &str = "100";

/// A field. All are strings, but people also write numbers.
fn field(entry: &Value, name: &str) -> Option<String> {
    let value = entry.get(name)?;
    value
        .as_str()
        .map(|text| text.trim().into())
        .or_else(|| value.as_number().map(|it| it.to_string()))
}

struct Database<'a> {
    tables: &'a Value,
    port: &'a str,
}

impl<'a> Database<'a> {
    /// A table's entries for the port, each with what follows `|` in its key. A key may list
    /// several ports.
    fn entries(&self, table: &str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let all = self.tables[table].as_object().into_iter().flatten();
        all.filter_map(|(key, entry)| {
            let (ports, rest) = key.split_once('|').unwrap_or((key, ""));
            ports.split(',').any(|port| port.trim() == self.port).then_some((rest, entry))
        })
    }

    fn entry(&self, table: &str) -> &'a Value {
        self.entries(table).next().map_or(&Value::Null, |(_, entry)| entry)
    }

    /// The entry of `table` that a field names, as `NAME` or in older releases `[TABLE|NAME]`.
    fn follow(&self, entry: &Value, name: &str, table: &str) -> Result<Option<&'a Value>> {
        let Some(reference) = field(entry, name).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let key = reference.trim_matches(['[', ']']).rsplit('|').next().unwrap_or_default();
        let target = self.tables[table].get(key);
        target
            .map(Some)
            .with_context(|| format!("{name} is {key:?}, which {table} lacks: give the whole file"))
    }

    /// The entry of `profiles` that each of the port's queues has in `table`.
    fn by_queue(&self, table: &str, name: &str, profiles: &str) -> Result<[Option<&'a Value>; 8]> {
        let mut queues = [None; 8];
        for (range, entry) in self.entries(table) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let range = first.parse::<usize>().ok().zip(last.parse::<usize>().ok());
            let (first, last) = range.with_context(|| {
                format!("a key of {table} names no queue: write it as in Ethernet0|3-4")
            })?;
            let profile = self.follow(entry, name, profiles)?;
            queues
                .iter_mut()
                .take(last.saturating_add(1))
                .skip(first)
                .for_each(|queue| *queue = profile.or(*queue));
        }
        Ok(queues)
    }

    /// The queue of each DSCP, which is taken as its priority.
    fn queues(&self) -> Result<Option<Vec<usize>>> {
        let (qos, global) = (self.entry("PORT_QOS_MAP"), &self.tables["PORT_QOS_MAP"]["global"]);
        let classes = |entry| self.follow(entry, "dscp_to_tc_map", "DSCP_TO_TC_MAP");
        let Some(classes) = classes(qos)?.or(classes(global)?) else { return Ok(None) };
        let queues = self.follow(qos, "tc_to_queue_map", "TC_TO_QUEUE_MAP")?;
        let queue = |dscp: u8| {
            let class = field(classes, &dscp.to_string()).unwrap_or("0".into());
            let queue = queues.and_then(|queues| field(queues, &class)).unwrap_or(class);
            let number = queue.parse().ok().filter(|queue| *queue < 8);
            number.with_context(|| {
                format!("DSCP {dscp} goes to queue {queue:?}: xroce knows queues 0 to 7")
            })
        };
        (0..64).map(queue).collect::<Result<_>>().map(Some)
    }

    fn ecn(&self, pfc: Priorities) -> Result<Vec<(&'static str, Option<String>)>> {
        let profiles = self.by_queue("QUEUE", "wred_profile", "WRED_PROFILE")?;
        let marks = |profile: &Value| {
            field(profile, "ecn").is_some_and(|it| it == "ecn_all" || it.contains("green"))
        };
        let marking: Priorities =
            (0..8).filter(|queue| profiles[*queue].is_some_and(marks)).collect();
        let first = (marking & pfc).iter().chain(marking.iter()).next();
        let Some(profile) = first.and_then(|queue| profiles[queue]) else { return Ok(Vec::new()) };
        // Which queue is under test is not settled yet, so thresholds count only if they agree.
        let common = |name| {
            let mut others = (marking & pfc).iter().filter_map(|queue| profiles[queue]);
            others
                .all(|other| field(other, name) == field(profile, name))
                .then(|| field(profile, name))
        };
        let pmax =
            common("green_drop_probability").map(|it| it.unwrap_or(DEFAULT_PROBABILITY.into()));
        Ok(vec![
            ("ecn.priorities", Some(marking.to_string())),
            ("ecn.kmin", common("green_min_threshold").flatten().map(|bytes| bytes + " B")),
            ("ecn.kmax", common("green_max_threshold").flatten().map(|bytes| bytes + " B")),
            ("ecn.pmax", pmax.map(|percent| percent + "%")),
        ])
    }

    fn settings(&self) -> Result<Vec<String>> {
        let (queues, pfc) = (self.queues()?, field(self.entry("PORT_QOS_MAP"), "pfc_enable"));
        let map = queues.as_ref().map(|queues| {
            queues
                .iter()
                .enumerate()
                .fold("shift".into(), |text, (dscp, queue)| format!("{text},{dscp}:{queue}"))
        });
        let (watchdog, time) =
            (self.entry("PFC_WD"), |text: Option<String>| text.map(|it| it + " ms"));
        let poll = field(&self.tables["PFC_WD"]["GLOBAL"], "POLL_INTERVAL")
            .filter(|_| !watchdog.is_null());
        let mut settings = vec![
            ("port", Some(self.port.into())),
            ("priority_map", map),
            ("pfc", pfc.clone()),
            ("watchdog.detection", time(field(watchdog, "detection_time"))),
            ("watchdog.restoration", time(field(watchdog, "restoration_time"))),
            ("watchdog.poll", time(poll)),
            (
                "watchdog.action",
                field(watchdog, "action").map(|action| action.replace("alert", "forward")),
            ),
        ];
        settings.extend(self.ecn(pfc.and_then(|pfc| pfc.parse().ok()).unwrap_or_default())?);
        let buffers = self.by_queue("BUFFER_QUEUE", "profile", "BUFFER_PROFILE")?;
        let trims = |queue: &usize| {
            buffers[*queue]
                .and_then(|it| field(it, "packet_discard_action"))
                .is_some_and(|it| it == "trim")
        };
        if let Some(dscp) = queues.iter().flatten().position(trims) {
            let global = &self.tables["SWITCH_TRIMMING"]["GLOBAL"];
            settings.extend([
                ("trimming.trimmable", Some(dscp.to_string())),
                ("trimming.dscp", field(global, "dscp_value").filter(|value| value != "from-tc")),
                ("trimming.size", field(global, "size")),
            ]);
        }
        let line =
            |(key, value): (&str, Option<String>)| Some(format!("{key}={}", Value::from(value?)));
        Ok(settings.into_iter().filter_map(line).collect())
    }
}

/// The settings of the port with this name or alias, each as `KEY=VALUE`.
pub fn settings(file: &Source, port: Option<&str>) -> Result<Vec<String>> {
    let name = &file.name;
    let tables: Value = serde_json::from_str(file.text.trim_start_matches('\u{feff}'))
        .with_context(|| {
            format!("{name} is not JSON, as `show runningconfiguration all` prints it")
        })?;
    let keys = tables["PORT_QOS_MAP"].as_object().into_iter().flatten().map(|(key, _)| key);
    let ports: Vec<_> =
        keys.flat_map(|key| key.split(',')).map(str::trim).filter(|it| *it != "global").collect();
    let is_wanted = |own: &&str| {
        let alias = field(&tables["PORT"][own], "alias").unwrap_or_default();
        port.map_or(ports.len() == 1, |port| {
            [*own, &alias].iter().any(|it| it.eq_ignore_ascii_case(port))
        })
    };
    let Some(port) = ports.iter().copied().find(is_wanted) else {
        if ports.is_empty() {
            bail!(
                "{name} has no port in PORT_QOS_MAP: run `config qos reload` on the switch, and save it again"
            );
        }
        let some = ports
            .iter()
            .take(8)
            .map(|port| port.escape_debug().to_string())
            .collect::<Vec<_>>()
            .join(", ");
        bail!(
            "{name}: give the receiver's port with --port. Those with QoS settings include {some}"
        );
    };
    Database { tables: &tables, port }.settings().context(name.clone())
}
