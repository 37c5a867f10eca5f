//! What the fabric has done to the packets of some classes, and on which ways.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Judgement, fail, ranges};
use crate::session::{Outcome, Session, show_list};
use crate::trial::{CE, Classes, ECN_NAMES, NOT_ECT, Stream};

/// What happens to a packet, and the likely causes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Fault {
    text: String,
    causes: &'static [&'static str],
}

impl Fault {
    pub fn new(text: impl Into<String>, causes: &'static [&'static str]) -> Self {
        Self { text: text.into(), causes }
    }
}

/// The packets that met a fault.
#[derive(Default)]
struct Victims {
    dscps: BTreeSet<u8>,
    /// By way, the source ports of those that came from a known set of ports.
    ports: BTreeMap<[usize; 2], BTreeSet<u16>>,
}

#[derive(Default)]
pub struct Faults {
    victims: BTreeMap<Fault, Victims>,
    /// Those known ports of each way.
    ports: BTreeMap<[usize; 2], BTreeSet<u16>>,
}

/// How the headers of a stream's packets have changed, given the `classes` that they arrived with.
fn changes(stream: &Stream, classes: &Classes) -> Vec<Fault> {
    let mut faults = Vec::new();
    for &(class, pcp) in classes {
        let (dscp, ecn) = (class >> 2, class & 3);
        if dscp != stream.dscp {
            let causes = &[
                "the DSCP is rewritten, by a remarking policy or a TC-to-DSCP map",
                "an ingress port does not trust DSCP, and resets it",
            ];
            faults.push(Fault::new(format!("arrives as DSCP {dscp}"), causes));
        }
        // A mark is another check's business.
        if ecn == NOT_ECT && stream.ecn != NOT_ECT {
            let causes = &[
                "the ECN bits are cleared, by a policy that rewrites the whole TOS byte or by a tunnel",
            ];
            faults.push(Fault::new("arrives with its ECN bits cleared", causes));
        } else if ecn != stream.ecn && (ecn != CE || stream.ecn == NOT_ECT) {
            let [sent, got] = [stream.ecn, ecn].map(|ecn| ECN_NAMES[usize::from(ecn)]);
            let causes = &["the ECN bits are rewritten, by a policy that sets the whole TOS byte"];
            faults.push(Fault::new(format!("arrives {got} when sent {sent}"), causes));
        }
        if let Some((_, pcp)) = stream.pcp.zip(pcp).filter(|(sent, got)| sent != got) {
            let causes = &["the PCP is rewritten, by a TC-to-dot1p map or a routed hop"];
            faults.push(Fault::new(format!("arrives with PCP {pcp}"), causes));
        }
    }
    faults
}

impl Faults {
    /// Notes a fault of a class on a way, and returns the source ports that it is known to hit.
    pub fn note(&mut self, fault: Fault, dscp: u8, way: [usize; 2]) -> &mut BTreeSet<u16> {
        let victims = self.victims.entry(fault).or_default();
        victims.dscps.insert(dscp);
        victims.ports.entry(way).or_default()
    }

    /// Notes what became of the headers of a trial's packets, in both directions.
    pub fn compare(&mut self, outcome: &Outcome) {
        for (index, stream) in outcome.trial.streams.iter().enumerate() {
            let port = stream.flow_label.map(|_| outcome.got(index).source_port);
            self.ports.entry(stream.ends()).or_default().extend(port);
            for fault in changes(stream, &outcome.got(index).classes) {
                self.note(fault, stream.dscp, stream.ends()).extend(port);
            }
            // An ACK's ECN field is the engine's choice, and nothing reacts to it.
            let replies = outcome.sent(index).replies.classes.iter();
            let replies = replies.map(|(class, pcp)| (class & !3 | stream.ecn, *pcp)).collect();
            for fault in changes(stream, &replies) {
                self.note(fault, stream.dscp, [stream.to, stream.from]).extend(port);
            }
        }
    }

    /// Whether any of them happened to this DSCP.
    pub fn touch(&self, dscp: u8) -> bool {
        self.victims.values().any(|victims| victims.dscps.contains(&dscp))
    }

    /// The source ports that a fault hits on a way, if clearly not all.
    fn some_ports(&self, way: &[usize; 2], hit: &BTreeSet<u16>) -> Vec<u16> {
        let all = self.ports.get(way).map_or(0, BTreeSet::len);
        hit.iter().copied().filter(|_| 4 * hit.len() <= 3 * all).collect()
    }

    /// A FAIL, if there are any.
    pub fn judge(&self, session: &Session<'_>) -> Result<Option<Judgement>> {
        let mut failure = fail("", self.victims.keys().flat_map(|it| it.causes.iter().copied()))?;
        let mut texts = Vec::new();
        for (fault, victims) in &self.victims {
            let ways: Vec<_> = victims.ports.keys().copied().collect();
            let dscps = ranges(victims.dscps.iter().copied());
            let mut text = format!("DSCP {dscps} {} {}", fault.text, session.ways_name(&ways));
            let mut ports = BTreeSet::new();
            for (way, hit) in &victims.ports {
                let some = self.some_ports(way, hit);
                failure.add_way(session, *way, &some);
                ports.extend(some);
            }
            if !ports.is_empty() {
                text += &format!(", on some source ports ({})", show_list(ports));
            }
            texts.push(text);
        }
        failure.summary = texts.join("; ");
        Ok(Some(failure).filter(|_| !texts.is_empty()))
    }
}
