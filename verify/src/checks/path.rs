//! `path`: a few packets of each class, size and ECN value, each way.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use xroce_nic::Mtu;

use super::{Judgement, fail, pass, ranges, unsure};
use crate::session::{Outcome, Session};
use crate::trial::{CE, ECT0, NOT_ECT, Stream, Trial};

const ROUNDS: u64 = 3;
const SMALL: usize = 64;
const ECN_NAMES: [&str; 4] = ["Not-ECT", "ECT(1)", "ECT(0)", "CE"];

/// What went wrong, each with its likely causes and the DSCPs that it happened to.
type Faults = BTreeMap<(String, &'static [&'static str]), BTreeSet<u8>>;

/// RoCE's DSCP, the CNPs', and one of each other priority.
fn classes(session: &Session<'_>) -> Vec<u8> {
    let (roce, mut dscps) = (&session.roce, vec![session.roce.dscp]);
    dscps.extend(Some(roce.cnp_dscp).filter(|cnp| *cnp != roce.dscp));
    for dscp in 0..64 {
        if dscps.iter().all(|other| roce.priority_of(*other) != roce.priority_of(dscp)) {
            dscps.push(dscp);
        }
    }
    dscps
}

fn trial(session: &Session<'_>, dscps: &[u8]) -> Trial {
    let (receiver, mtu) =
        (session.receiver(), session.hosts.iter().map(|host| host.info.mtu).min().unwrap_or(0));
    let sizes = Mtu::all().map(Mtu::bytes).filter(|size| *size <= mtu);
    let kinds: Vec<_> =
        (0..4).map(|ecn| (ecn, SMALL)).chain(sizes.map(|size| (ECT0, size))).collect();
    let mut streams = Vec::new();
    for ends in session.senders().flat_map(|sender| [[sender, receiver], [receiver, sender]]) {
        for &dscp in dscps {
            streams.extend(kinds.iter().map(|&(ecn, size)| Stream {
                ecn,
                size,
                ..session.stream_in(dscp, ends)
            }));
        }
    }
    // They take turns, so that no queue forms.
    let (period, count) =
        (session.span * session.senders().len().div_ceil(4) as u64 / 2, streams.len() as u64);
    for (nth, stream) in (0..).zip(&mut streams) {
        (stream.start, stream.stop, stream.gap) =
            (nth * period / count, (ROUNDS + 1) * period, period);
        stream.burst = Some((ROUNDS, (ROUNDS + 1) * period));
    }
    Trial::new((ROUNDS + 1) * period, streams)
}

/// Notes what became of a stream's headers. Says whether its tag was gone.
fn compare(outcome: &Outcome, index: usize, faults: &mut Faults) -> bool {
    let (stream, classes) = (&outcome.trial.streams[index], &outcome.got(index).classes);
    let mut note =
        |text: String, causes| faults.entry((text, causes)).or_default().insert(stream.dscp);
    for &(class, pcp) in classes {
        let (dscp, ecn) = (class >> 2, class & 3);
        if dscp != stream.dscp {
            note(
                format!("arrives as DSCP {dscp}"),
                &[
                    "the DSCP is rewritten, by a remarking policy or a TC-to-DSCP map",
                    "an ingress port does not trust DSCP, and resets it",
                ],
            );
        }
        // A mark is another check's business.
        if ecn == NOT_ECT && stream.ecn != NOT_ECT {
            note(
                "arrives with its ECN bits cleared".into(),
                &[
                    "the ECN bits are cleared, by a policy that rewrites the whole TOS byte or by a tunnel",
                ],
            );
        } else if ecn != stream.ecn && (ecn != CE || stream.ecn == NOT_ECT) {
            let [sent, got] = [stream.ecn, ecn].map(|ecn| ECN_NAMES[usize::from(ecn)]);
            note(
                format!("arrives {got} when sent {sent}"),
                &["the ECN bits are rewritten, by a policy that sets the whole TOS byte"],
            );
        }
        if let Some((_, pcp)) = stream.pcp.zip(pcp).filter(|(sent, got)| sent != got) {
            note(
                format!("arrives with PCP {pcp}"),
                &["the PCP is rewritten, by a TC-to-dot1p map or a routed hop"],
            );
        }
    }
    stream.pcp.is_some() && classes.iter().any(|(_, pcp)| pcp.is_none())
}

/// Notes what did not arrive, of a class's streams between two hosts. Returns the longest payload
/// that did.
fn find_missing(outcome: &Outcome, group: &[usize], faults: &mut Faults) -> Option<usize> {
    let streams = &outcome.trial.streams;
    let (arrived, missing): (Vec<usize>, Vec<usize>) =
        group.iter().partition(|index| outcome.got(**index).packets > 0);
    let longest = arrived.iter().map(|index| streams[*index].size).max();
    let is_lost = |index: &usize| outcome.packets([*index]).uncounted() >= ROUNDS;
    let Some(stream) = missing.into_iter().find(is_lost).map(|index| &streams[index]) else {
        return longest;
    };
    let fault: (_, &[_]) = match longest {
        None => (
            "does not arrive".into(),
            &["an ACL or a policer drops the class", "its queue is stuck, or has no buffer"],
        ),
        Some(longest) if stream.size > longest => (
            format!("is dropped above a RoCE MTU of {longest}"),
            &[
                "jumbo frames are dropped in that class: its MTU is too small",
                "a port on the way has a smaller MTU than the hosts",
            ],
        ),
        Some(_) => (
            format!(
                "is dropped when {} with {} bytes",
                ECN_NAMES[usize::from(stream.ecn)],
                stream.size
            ),
            &["an ACL or WRED drops it"],
        ),
    };
    faults.entry(fault).or_default().insert(stream.dscp);
    longest
}

pub fn check(session: &mut Session<'_>) -> Result<Judgement> {
    let dscps = classes(session);
    let outcome = session.run(trial(session, &dscps))?;
    let (streams, all, mut faults) =
        (&outcome.trial.streams, Vec::from_iter(outcome.all()), Faults::new());
    let key = |index: &usize| (streams[*index].from, streams[*index].to, streams[*index].dscp);
    for pair in all.chunk_by(|one, other| (key(one).0, key(one).1) == (key(other).0, key(other).1))
    {
        if pair.iter().all(|index| outcome.got(*index).packets == 0) {
            let (from, to) = (session.name(key(&pair[0]).0), session.name(key(&pair[0]).1));
            return unsure(format!(
                "no RoCE packet gets from {from} to {to}. The cause may be a NIC there that keeps UDP 4791 for itself (run `xroce doctor`), a missing route or VLAN, or an ACL"
            ));
        }
    }
    let mut mtus = BTreeMap::new();
    for group in all.chunk_by(|one, other| key(one) == key(other)) {
        let longest = find_missing(&outcome, group, &mut faults).unwrap_or(0);
        mtus.entry(key(&group[0]).2)
            .and_modify(|mtu: &mut usize| *mtu = longest.min(*mtu))
            .or_insert(longest);
    }
    let untagged: Vec<_> =
        outcome.all().filter(|index| compare(&outcome, *index, &mut faults)).collect();
    mtus.iter().for_each(|(dscp, mtu)| session.count(&format!("dscp{dscp}_mtu_bytes"), *mtu));
    let routers = session.reach()?.farthest.1;
    session.count("routers", routers);

    if !faults.is_empty() {
        let texts: Vec<_> = faults
            .iter()
            .map(|((text, _), dscps)| format!("DSCP {} {text}", ranges(dscps.iter().copied())))
            .collect();
        let causes: BTreeSet<_> =
            faults.keys().flat_map(|(_, causes)| causes.iter().copied()).collect();
        return fail(texts.join("; "), causes);
    }
    let (dscps, mtu) = (ranges(dscps), mtus.values().min().copied().unwrap_or(0));
    if outcome.all().any(|index| outcome.got(index).packets == 0) {
        return unsure(
            "some probes never arrived, and hosts dropped or failed to send enough to explain that",
        );
    }
    if let Some(stream) = untagged.first().map(|index| &streams[*index]) {
        return unsure(format!(
            "DSCP {dscps} and ECN arrive unchanged up to MTU {mtu}, but the PCP cannot be seen: frames reach {} without a tag. Either its port is untagged, or its NIC strips tags, which `ethtool -K IF rxvlan off` ends",
            session.name(stream.to)
        ));
    }
    let fields = if session.roce.pcp.is_some() { "DSCP, ECN and PCP" } else { "DSCP and ECN" };
    pass(format!("DSCP {dscps} arrive both ways up to RoCE MTU {mtu}, with {fields} unchanged"))
}
