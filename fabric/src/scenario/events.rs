//! Reads the `[[flow]]` and `[[fault]]` tables.

use xroce_nic::units::{parse_probability, parse_size, parse_time};
use xroce_nic::{Class, Congestion, NEVER, Nanos, QpType, Rate};

use super::limits;
use super::settings::{Nic, span};
use super::tree::{Result, Table, number, truth, word};
use crate::topology::Node;
use crate::{Effect, Fault, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Write,
    Send,
    Read,
}

/// Data from one host to another.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Flow {
    /// The name of its table, which its siblings share.
    pub group: String,
    pub from: usize,
    pub to: usize,
    pub planes: std::ops::Range<usize>,
    pub qp_type: QpType,
    pub verb: Verb,
    pub size: usize,
    pub qps: usize,
    pub class: Class,
    pub start: Nanos,
    pub stop: Nanos,
    /// How many messages it has, if it does not go on until it stops.
    pub messages: Option<u64>,
    /// The payload that it offers, if not all that it can.
    pub rate: Option<Rate>,
}

/// Reads `h1`, `h1-h8`, `all`, or a list of them.
fn hosts(text: &str, count: usize) -> std::result::Result<Vec<usize>, String> {
    let host = |name: &str| {
        let number = name
            .trim()
            .trim_start_matches(['h', 'H'])
            .parse()
            .ok()
            .filter(|number| (1..=count).contains(number));
        number.map(|number: usize| number - 1).ok_or(format!(
            "there is no host \"{}\": this topology has h1 to h{count}",
            name.trim().escape_debug()
        ))
    };
    let mut all = Vec::new();
    for item in text.replace("..", "-").split(',') {
        let (first, last) = match item.split_once('-') {
            _ if item.trim().eq_ignore_ascii_case("all") => (0, count - 1),
            Some((first, last)) => (host(first)?, host(last)?),
            None => (host(item)?, host(item)?),
        };
        if first > last || all.len() > limits::QPS {
            return Err(format!(
                "a range goes upwards, as in \"h1-h8\", and the limit is {} hosts in all",
                limits::QPS
            ));
        }
        all.extend(first..=last);
    }
    Ok(all)
}

/// Adds the flows of the `nth` table.
pub fn flows(
    mut table: Table,
    nth: usize,
    (topology, nic, duration): (&Topology, &Nic, Nanos),
    all: &mut Vec<Flow>,
) -> Result<()> {
    let shape = &topology.shape;
    let (from, to) = (
        table.read("from", |text| hosts(text, shape.hosts()))?,
        table.read("to", |text| hosts(text, shape.hosts()))?,
    );
    let pairs = table.read("pattern", word([("all", false), ("pairs", true)]))?.unwrap_or(false);
    let dscp = table.read("dscp", number(0u8, 63))?.unwrap_or(26);
    let ect = table.read("ecn", truth)?.unwrap_or(true);
    let qp_type =
        table.read("type", word([("rc", QpType::Rc), ("mrc", QpType::Mrc)]))?.unwrap_or(QpType::Rc);
    let sprays = qp_type == QpType::Mrc;
    let plane = table.read("plane", number(1, shape.planes))?;
    let flow = Flow {
        group: table
            .get::<String>("name")?
            .map_or(format!("flow{nth}"), |name| name.replace(char::is_control, " ")),
        from: 0,
        to: 0,
        planes: plane.map_or(0..if sprays { shape.planes } else { 1 }, |plane| plane - 1..plane),
        qp_type,
        verb: table
            .read(
                "operation",
                word([("write", Verb::Write), ("send", Verb::Send), ("read", Verb::Read)]),
            )?
            .unwrap_or(Verb::Write),
        size: table.read("size", parse_size)?.unwrap_or(65536) as usize,
        qps: table.read("qps", number(1, 1024))?.unwrap_or(1),
        class: Class {
            traffic_class: dscp << 2 | if ect { 2 } else { 0 },
            pcp: table.read("pcp", number(0, 7))?,
        },
        start: table.read("start", parse_time)?.unwrap_or(0),
        stop: table.read("stop", parse_time)?.unwrap_or(duration).min(duration),
        messages: table.read("messages", number(1, 1 << 40))?,
        rate: table.get("rate")?,
    };
    table.finish()?;
    let (from, to) = from.zip(to).ok_or_else(|| {
        table.place.error("a flow needs from and to, as in from = \"h1-h8\" and to = \"h9\"")
    })?;
    table.require(
        flow.start < flow.stop,
        &["start", "stop"],
        "the flow must start before it stops, and before the scenario's duration is over",
    )?;
    table.require(
        !sprays || flow.verb == Verb::Write,
        &["operation"],
        "MRC can only write: use type = \"rc\"",
    )?;
    table.require(
        sprays || nic.congestion != Some(Congestion::Nscc),
        &["type"],
        "nic.cc is nscc, which needs type = \"mrc\"",
    )?;
    table.require(
        !sprays || nic.timeout <= Some(24),
        &["type"],
        "MRC's limit for nic.qp_timeout is 24",
    )?;
    if sprays {
        nic.mrc.check_classes(dscp).map_err(|error| table.place_of(&["dscp"]).error(error))?;
    }
    let most = limits::MEMORY / shape.hosts();
    table.require(
        (1..=most).contains(&flow.size),
        &["size"],
        format!("with this many hosts, a message has from 1 byte up to the limit of {most}"),
    )?;
    table.require(
        !pairs || from.len() == to.len(),
        &["pattern"],
        "pairs need as many hosts in from as in to",
    )?;
    let qps = flow.qps * if pairs { from.len() } else { from.len() * to.len() }
        + all.iter().map(|flow| flow.qps).sum::<usize>();
    table.require(
        qps <= limits::QPS,
        &["qps", "from"],
        format!("this makes {qps} connections, and the limit is {}", limits::QPS),
    )?;
    let ends = from.iter().enumerate().flat_map(|(nth, from)| {
        (if pairs { &to[nth..=nth] } else { &to[..] }).iter().map(|to| (*from, *to))
    });
    let before = all.len();
    all.extend(ends.filter(|(from, to)| from != to).map(|(from, to)| Flow {
        from,
        to,
        ..flow.clone()
    }));
    table.require(all.len() > before, &["to"], "a host cannot send to itself: name another")
}

/// A fault, and the two ends of its link.
pub(crate) type LinkFault = ([Node; 2], Fault);

/// Reads `leaf1-spine1`, or a node's name for all its links.
fn links(text: &str, topology: &Topology) -> std::result::Result<Vec<[Node; 2]>, String> {
    let node = |name: &str| {
        let example = topology.port_name((Node::Switch(0), 0)) + "-" + &topology.switches[0].name;
        topology.find(name.trim()).ok_or(format!(
            "there is no \"{}\": name both ends, as in \"{example}\", or one for all its links",
            name.trim().escape_debug()
        ))
    };
    let (one, other) = match text.split_once(['-', ',']) {
        Some((one, other)) => (node(one)?, Some(node(other)?)),
        None => (node(text)?, None),
    };
    let peers = topology
        .member(one)
        .peers
        .iter()
        .map(|(peer, _)| *peer)
        .filter(|peer| other.is_none_or(|other| other == *peer));
    let links: Vec<_> = peers.map(|peer| [one.min(peer), one.max(peer)]).collect();
    if links.is_empty() { Err("no cable joins these two".into()) } else { Ok(links) }
}

pub fn faults(mut table: Table, (topology, end): (&Topology, Nanos)) -> Result<Vec<LinkFault>> {
    let links = table.read("link", |text| links(text, topology))?;
    let (from, until) = (
        table.read("start", parse_time)?.unwrap_or(0),
        table.read("stop", parse_time)?.unwrap_or(NEVER),
    );
    let effects = [
        table.read("loss", parse_probability)?.map(Effect::Loss),
        table.read("corruption", parse_probability)?.map(Effect::Corruption),
        table.read("delay", parse_time)?.map(Effect::Delay),
        table.read("down", truth)?.filter(|down| *down).map(|_| Effect::Down),
        table.read("flap", span)?.map(Effect::Flapping),
        table.get("rate")?.map(Effect::Rate),
        table.get("storm")?.map(Effect::Storm),
    ];
    table.finish()?;
    let links = links
        .ok_or_else(|| table.place.error("a fault needs a link, as in link = \"h1-leaf1\""))?;
    table.require(from < until, &["stop"], "the fault must start before it stops")?;
    table.require(from < end, &["start"], "the fault must start before the duration is over")?;
    let fastest = topology.shape.rate.bps().max(topology.shape.uplink_rate.bps());
    table.require(
        !effects
            .iter()
            .any(|effect| matches!(effect, Some(Effect::Rate(rate)) if rate.bps() > fastest)),
        &["rate"],
        "a fault can only slow a link: give less than the topology's rate",
    )?;
    table.require(
        !effects.iter().any(|effect| matches!(effect, Some(Effect::Flapping(..100_000)))),
        &["flap"],
        "the limit is one flap in 100 us",
    )?;
    table.require(
        effects.iter().any(Option::is_some),
        &[],
        "a fault needs an effect: loss, corruption, delay, down, flap, rate or storm",
    )?;
    let faults = effects.into_iter().flatten().map(|effect| Fault { from, until, effect });
    Ok(faults.flat_map(|fault| links.iter().map(move |link| (*link, fault))).collect())
}
