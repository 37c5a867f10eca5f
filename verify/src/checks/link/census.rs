//! Adds up what the trials of `link` met in each direction, and says which packets suffered.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use xroce_nic::Nanos;

use super::causes_of;
use super::rate::Flood;
use super::sweep::SHORT;
use crate::checks::{Judgement, fail, unsure};
use crate::report::Packets;
use crate::session::{Harm, Outcome, Session, show_list, show_share};
use crate::trial::{Traffic, Verb};

/// A loss rate at which this many packets are due to be lost goes unseen once in 1000 runs.
const SURELY_SEEN: f64 = 7.0;
/// Fewer lost or late packets than this may be an accident.
const ENOUGH_TO_FAIL: u64 = 3;
/// Harm is said to keep to some packets if chance would do that less often than this.
const CHANCE: f64 = 1e-3;
/// A summary describes this many ways, and only names the rest.
const DESCRIBED: usize = 2;

/// What `link` looks for, worst first. Each may bring those after it along.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Symptom {
    Damage,
    WrongData,
    Duplication,
    Loss,
    Reordering,
}

impl Symptom {
    const ALL: [Self; 5] =
        [Self::Damage, Self::WrongData, Self::Duplication, Self::Loss, Self::Reordering];

    fn words(self) -> &'static str {
        match self {
            Self::Damage => "had a bad ICRC",
            Self::WrongData => "brought wrong data under a right ICRC",
            Self::Duplication => "arrived twice",
            Self::Loss => "were lost",
            Self::Reordering => "were overtaken within their QP",
        }
    }

    fn number(self) -> &'static str {
        match self {
            Self::Damage => "bad_icrcs",
            Self::WrongData => "wrong_messages",
            Self::Duplication => "duplicates",
            Self::Loss => "lost",
            Self::Reordering => "reordered",
        }
    }

    fn causes(self) -> &'static [&'static str] {
        match self {
            Self::Damage => causes_of(Harm::Damage),
            Self::WrongData => &["a device on the way changes payloads, and makes their ICRC anew"],
            Self::Duplication => causes_of(Harm::Duplication),
            Self::Loss => causes_of(Harm::Loss),
            Self::Reordering => &[
                "a switch sprays or adapts per packet, which RC takes for loss: set ecmp.spraying if that is meant",
                "a LAG or a bond sends a QP's packets over several links",
            ],
        }
    }

    /// How many it takes to fail.
    fn threshold(self) -> u64 {
        if matches!(self, Self::Loss | Self::Reordering) { ENOUGH_TO_FAIL } else { 1 }
    }
}

/// The packets of one QP in one direction.
struct Lot {
    /// What they are, in the plural.
    kind: &'static str,
    is_long: bool,
    port: u16,
    sent: u64,
    /// By [`Symptom`]. Loss here includes what hosts dropped.
    harmed: [u64; Symptom::ALL.len()],
}

/// All that went from one host to another.
#[derive(Default)]
struct Direction {
    lots: Vec<Lot>,
    packets: Packets,
    /// The frames with a bad ICRC, even those whose QP could not be told.
    damaged: u64,
    /// What floods have added to the lots' reordering, and out of how many packets.
    flood_reordered: u64,
    flood_packets: u64,
    /// A host that may have lost packets without counting them, and why.
    doubt: Option<(usize, String)>,
}

impl Direction {
    fn count(&self, symptom: Symptom) -> u64 {
        let in_lots = self.lots.iter().map(|lot| lot.harmed[symptom as usize]).sum::<u64>();
        match symptom {
            Symptom::Damage => self.damaged,
            Symptom::Loss => self.packets.uncounted(),
            Symptom::Reordering => in_lots + self.flood_reordered,
            Symptom::WrongData | Symptom::Duplication => in_lots,
        }
    }
}

/// The values of a property, such as the source port, to which harm keeps.
struct Confinement<T> {
    values: Vec<T>,
    /// How many values there are.
    of: usize,
}

/// Finds whether a symptom keeps to lots with some values of a property, beyond chance.
fn confinement<T: Ord + Copy>(
    lots: &[&Lot],
    symptom: Symptom,
    property: impl Fn(&Lot) -> T,
) -> Option<Confinement<T>> {
    let all: BTreeSet<_> = lots.iter().map(|lot| property(lot)).collect();
    let harmed = || lots.iter().filter(|lot| lot.harmed[symptom as usize] > 0);
    let hit: BTreeSet<_> = harmed().map(|lot| property(lot)).collect();
    let events: u64 = harmed().map(|lot| lot.harmed[symptom as usize]).sum();
    let sent = |values: &BTreeSet<T>| {
        let own = lots.iter().filter(|lot| values.contains(&property(lot)));
        own.map(|lot| lot.sent).sum::<u64>() as f64
    };
    // The chance that even harm keeps to these values, times the ways to choose as many values.
    let choices = (0..hit.len()).map(|nth| ((all.len() - nth) as f64 / (nth + 1) as f64).ln());
    let chance = choices.sum::<f64>() + events as f64 * (sent(&hit) / sent(&all)).ln();
    (events > 0 && chance < CHANCE.ln())
        .then(|| Confinement { values: hit.into_iter().collect(), of: all.len() })
}

/// What happened on one way.
struct Description {
    text: String,
    ports: Vec<u16>,
    /// The causes that the pattern points to.
    causes: Vec<String>,
}

fn describe(direction: &Direction, symptom: Symptom, way: &str) -> Description {
    let mut lots: Vec<_> = direction.lots.iter().collect();
    let (mut what, mut causes) = ("packets".to_owned(), Vec::new());
    if let Some(long) = confinement(&lots, symptom, |lot| lot.is_long).filter(|it| it.values[0]) {
        lots.retain(|lot| long.values.contains(&lot.is_long));
        what = "long packets".into();
        causes.extend((symptom == Symptom::Loss).then(|| "a link has too small an MTU".into()));
    }
    if let Some(kinds) = confinement(&lots, symptom, |lot| lot.kind) {
        lots.retain(|lot| kinds.values.contains(&lot.kind));
        what = show_list(&kinds.values);
        causes.extend((symptom == Symptom::Loss).then(|| causes_of(Harm::LostAcks)[0].into()));
    }
    // With nearly all ports hit, the others were only lucky.
    let ports =
        confinement(&lots, symptom, |lot| lot.port).filter(|it| 4 * it.values.len() <= 3 * it.of);
    let mut place = String::new();
    if let Some(Confinement { values, of }) = &ports {
        lots.retain(|lot| values.contains(&lot.port));
        let paths = (*of as f64 / values.len() as f64).round().max(2.0);
        place = format!(
            " on about one of {paths} paths: {} of {of} source ports ({})",
            values.len(),
            show_list(values)
        );
        causes.insert(0, "one ECMP path or LAG member is at fault".into());
    }
    if direction.packets.received + direction.flood_packets == 0 {
        causes.insert(0, "an ACL, a missing route or VLAN, or a dead link blocks that way".into());
    }
    let mut sent: u64 = lots.iter().map(|lot| lot.sent).sum();
    if symptom == Symptom::Reordering {
        sent += direction.flood_packets;
    }
    let count = direction.count(symptom);
    let (share, words) = (show_share(count as f64, sent as f64), symptom.words());
    Description {
        text: format!("{count} of {sent} {what} ({share}) {words} {way}{place}"),
        ports: ports.map(|ports| ports.values).unwrap_or_default(),
        causes,
    }
}

#[derive(Default)]
pub struct Census {
    directions: BTreeMap<[usize; 2], Direction>,
    /// The messages whose data was compared.
    checked: u64,
    /// By the way of their data: the QPs that completed no message, and the quickest message.
    stalled: BTreeMap<[usize; 2], usize>,
    quickest: BTreeMap<[usize; 2], Nanos>,
}

impl Census {
    pub fn add_flood(&mut self, flood: &Flood) {
        let direction = self.directions.entry(flood.way).or_default();
        direction.flood_reordered += flood.reordered;
        direction.flood_packets += flood.received;
    }

    pub fn add_sweep(&mut self, outcome: &Outcome) {
        let way = outcome.trial.streams[0].ends();
        let back = [way[1], way[0]];
        for (way, packets) in
            [(way, outcome.packets(outcome.all())), (back, outcome.replies(outcome.all()))]
        {
            let direction = self.directions.entry(way).or_default();
            direction.packets += packets;
            direction.damaged += outcome.readings[way[1]].damaged.get(&way[0]).unwrap_or(&0);
            if let Some((host, why)) = outcome.doubt_on(way).filter(|_| packets.is_in_doubt()) {
                direction.doubt = Some((host, why.into()));
            }
        }
        for index in outcome.all() {
            self.add_stream(outcome, index);
        }
    }

    fn add_stream(&mut self, outcome: &Outcome, index: usize) {
        let (stream, got) = (&outcome.trial.streams[index], outcome.got(index));
        let (data_kind, reply_kind) = match stream.traffic {
            Traffic::Checked { verb: Verb::Read, .. } => ("READ responses", "READ requests"),
            Traffic::Checked { verb: Verb::Send, .. } => ("SEND packets", "ACKs"),
            _ => ("WRITE packets", "ACKs"),
        };
        let lot = |kind, packets: Packets| {
            let lost = packets.sent - packets.received;
            let harmed = [packets.damaged, 0, packets.duplicated, lost, 0];
            Lot { kind, is_long: false, port: got.source_port, sent: packets.sent, harmed }
        };
        let mut data = lot(data_kind, outcome.packets([index]));
        data.is_long = stream.size > SHORT;
        data.harmed[Symptom::WrongData as usize] = got.messages.wrong;
        // A packet that is sent again after a loss looks as if it had been overtaken.
        if data.harmed[Symptom::Loss as usize] + got.damaged == 0 {
            data.harmed[Symptom::Reordering as usize] = got.reordered;
        }
        let replies = lot(reply_kind, outcome.replies([index]));
        self.directions.entry(stream.ends()).or_default().lots.push(data);
        self.directions.entry([stream.to, stream.from]).or_default().lots.push(replies);

        self.checked += got.messages.checked;
        let requester = if stream.requester() == stream.to { got } else { outcome.sent(index) };
        match requester.messages.quickest {
            Some(time) => {
                let quickest = self.quickest.entry(stream.ends()).or_insert(time);
                *quickest = time.min(*quickest);
            }
            None => *self.stalled.entry(stream.ends()).or_default() += 1,
        }
    }

    /// Whether any packet has arrived at this host.
    pub fn has_reached(&self, host: usize) -> bool {
        let mut inward = self.directions.iter().filter(|([_, to], _)| *to == host);
        inward.any(|(_, direction)| direction.packets.received + direction.flood_packets > 0)
    }

    /// Leaves these ways unjudged.
    pub fn set_aside(&mut self, ways: &[[usize; 2]]) {
        self.directions.retain(|way, _| !ways.contains(way));
    }

    pub fn checked(&self) -> u64 {
        self.checked
    }

    /// The least time in which a message on this way completed.
    pub fn round_trip(&self, way: [usize; 2]) -> Option<Nanos> {
        self.quickest.get(&way).copied()
    }

    /// The most source ports that any way had.
    pub fn ports(&self) -> usize {
        let ports = |it: &Direction| it.lots.iter().map(|lot| lot.port).collect::<BTreeSet<_>>();
        self.directions.values().map(|it| ports(it).len()).max().unwrap_or(0)
    }

    /// The least share of any direction's packets whose loss would surely have shown.
    pub fn sensitivity(&self) -> f64 {
        let swept = self.directions.values().filter(|it| !it.lots.is_empty());
        let fewest = swept.map(|direction| direction.packets.sent).min().unwrap_or(0);
        (SURELY_SEEN / fewest as f64).min(1.0)
    }

    fn count(&self, symptom: Symptom) -> u64 {
        self.directions.values().map(|direction| direction.count(symptom)).sum()
    }

    fn ways_with(&self, symptom: Symptom) -> Vec<[usize; 2]> {
        let harmed = self.directions.iter().filter(|(_, it)| it.count(symptom) > 0);
        harmed.map(|(way, _)| *way).collect()
    }

    /// The symptoms that were seen and that the plan does not allow, worst first.
    fn symptoms(&self, session: &Session<'_>) -> Vec<Symptom> {
        let mut seen = Symptom::ALL.to_vec();
        seen.retain(|it| self.count(*it) > 0);
        seen.retain(|it| *it != Symptom::Reordering || !session.plan.sprays());
        seen
    }

    /// The ways that have shown harm, if none of it is enough to fail.
    pub fn hinted(&self, session: &Session<'_>) -> Vec<[usize; 2]> {
        let symptoms = self.symptoms(session);
        if symptoms.iter().any(|it| self.count(*it) >= it.threshold()) {
            return Vec::new();
        }
        let ways = symptoms.into_iter().flat_map(|symptom| self.ways_with(symptom));
        ways.flat_map(|[from, to]| [[from, to], [to, from]]).collect()
    }

    pub fn record(&self, session: &mut Session<'_>) {
        session.count("packets", self.directions.values().map(|it| it.packets.sent).sum::<u64>());
        session.count("source_ports", self.ports());
        session.count("checked_messages", self.checked);
        session.count("stalled_qps", self.stalled.values().sum::<usize>());
        for symptom in Symptom::ALL {
            session.count(symptom.number(), self.count(symptom));
        }
        session.measure("loss_sensitivity", self.sensitivity());
    }

    /// The host whose link all these ways take, if that singles one out.
    fn shared_host(session: &Session<'_>, ways: &[[usize; 2]]) -> Option<usize> {
        let senders: BTreeSet<_> = ways.iter().map(|[from, to]| *from.min(to)).collect();
        match senders.len() {
            _ if session.senders().len() == 1 => None,
            1 => senders.first().copied(),
            _ => Some(session.receiver()),
        }
    }

    fn report(&self, session: &mut Session<'_>, symptom: Symptom) -> Result<Judgement> {
        let mut ways = self.ways_with(symptom);
        ways.sort_by_key(|way| std::cmp::Reverse(self.directions[way].count(symptom)));
        let describe =
            |way: &[usize; 2]| describe(&self.directions[way], symptom, &session.way_name(*way));
        let descriptions: Vec<_> = ways.iter().map(describe).collect();
        let mut texts: Vec<_> =
            descriptions.iter().take(DESCRIBED).map(|it| it.text.clone()).collect();
        if let Some(rest) = ways.get(DESCRIBED..).filter(|rest| !rest.is_empty()) {
            texts.push(format!("likewise {}", session.ways_name(rest)));
        }
        let stalled: usize = self.stalled.values().sum();
        if stalled > 0 {
            texts.push(format!("{stalled} QPs completed no message"));
        }
        let mut summary = texts.join("; ");
        let is_on_all_ports = descriptions.iter().all(|it| it.ports.is_empty());
        let is_plain = self.count(symptom) >= 4 * ENOUGH_TO_FAIL && is_on_all_ports;
        if let Some(host) = Self::shared_host(session, &ways).filter(|_| is_plain) {
            summary += &format!(". Look first at the links toward {}", session.name(host));
        }
        let pointed = descriptions.iter().flat_map(|it| it.causes.iter().cloned());
        let mut failure =
            fail(summary, pointed.chain(symptom.causes().iter().map(|it| it.to_string())))?;
        for (way, description) in ways.iter().zip(&descriptions) {
            failure.add_way(session, *way, &description.ports);
        }
        if symptom != Symptom::Loss {
            return Ok(failure);
        }
        let sure = self.directions.values().map(|it| it.packets.lost_in_fabric).sum::<u64>();
        let doubt = self.directions.values().find_map(|it| it.doubt.as_ref());
        let doubt = doubt.filter(|_| sure < ENOUGH_TO_FAIL).map(|(host, why)| (*host, &**why));
        Ok(failure.unless(session, doubt))
    }

    /// `None` if all went well.
    pub fn judge(&self, session: &mut Session<'_>) -> Result<Option<Judgement>> {
        let symptoms = self.symptoms(session);
        if let Some(symptom) = symptoms.iter().find(|it| self.count(**it) >= it.threshold()) {
            return self.report(session, *symptom).map(Some);
        }
        if let Some(symptom) = symptoms.first() {
            let why = "That is too rare to tell a fault from an accident: give a longer --trial";
            return Ok(Some(self.report(session, *symptom)?.doubted(why)));
        }
        let stalled: Vec<_> = self.stalled.keys().copied().collect();
        if stalled.is_empty() {
            return Ok(None);
        }
        let summary = format!(
            "{} QPs completed no message {}, though the fabric lost nothing: a host stalls or drops packets, or the path is too long for this --trial",
            self.stalled.values().sum::<usize>(),
            session.ways_name(&stalled)
        );
        Ok(Some(unsure(summary)?.on(session, stalled)))
    }
}
