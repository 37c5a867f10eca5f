//! Both ends' counters.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use xroce_nic::{Counter, CounterKind, Counters, PriorityCounters};

use crate::table::or_unavailable;

type Named = BTreeMap<String, u64>;

/// Frames that one end handed to its link, and that the other's host neither took nor dropped.
///
/// Unknown if the NIC dropped any, since that count includes other traffic. CNPs are left out, since
/// a switch may add its own.
fn lost_on_wire(
    from: impl Fn(Counter) -> Option<u64>,
    to: impl Fn(Counter) -> Option<u64>,
) -> Option<u64> {
    to(Counter::HostRxNicMissed).filter(|missed| *missed == 0)?;
    let accounted = [
        from(Counter::HostTxDropped)?,
        from(Counter::NpCnpSent)?,
        to(Counter::RxPackets)?
            .saturating_sub(to(Counter::RpCnpHandled)?.saturating_add(to(Counter::RpCnpIgnored)?)),
        to(Counter::HostRxRingFull)?,
        to(Counter::HostRxNoBuffer)?,
    ];
    Some(accounted.into_iter().fold(from(Counter::TxPackets)?, u64::saturating_sub))
}

/// The losses on the way to this end, and to the peer.
fn wire_losses(ours: &Counters, theirs: &Named) -> [Option<u64>; 2] {
    let (here, there) =
        (|counter| Some(ours[counter]), |counter: Counter| theirs.get(counter.name()).copied());
    [lost_on_wire(there, here), lost_on_wire(here, there)]
}

/// The counters that are not zero, side by side.
pub fn table(
    ours: &Counters,
    theirs: Option<&Named>,
    priorities: &[PriorityCounters; 8],
) -> String {
    let shown = or_unavailable;
    let line = |name: &str, ours: String, theirs_too: String| {
        format!(" {name:<32}{ours:>16}{:>16}", theirs.map_or(String::new(), |_| theirs_too))
            .trim_end()
            .to_owned()
    };
    let mut lines = vec![line("Counters", "this end".into(), "peer".into())];
    for (counter, value) in ours.iter() {
        let peer = theirs.and_then(|theirs| theirs.get(counter.name()).copied());
        if value > 0 || peer > Some(0) || matches!(counter, Counter::TxPackets | Counter::RxPackets)
        {
            lines.push(line(counter.name(), value.to_string(), shown(peer)));
        }
    }
    for (priority, counters) in priorities.iter().enumerate() {
        // What hardware does not count is worth saying only of a priority that was used.
        let notable = |value: Option<u64>| value.map_or(counters.tx.packets > 0, |value| value > 0);
        for (name, value) in counters
            .named()
            .into_iter()
            .filter(|(name, value)| name.contains("pause") && notable(*value))
        {
            lines.push(line(
                &name.replacen('_', &format!("_prio{priority}_"), 1),
                shown(value),
                String::new(),
            ));
        }
    }
    let mut host_drops =
        Counter::ALL.iter().filter(|counter| counter.kind() == CounterKind::HostDrop);
    let peer_drops = theirs.and_then(|theirs| {
        host_drops
            .try_fold(0, |sum: u64, counter| Some(sum.saturating_add(*theirs.get(counter.name())?)))
    });
    lines.push(line(
        "lost inside the host",
        ours.total(CounterKind::HostDrop).to_string(),
        shown(peer_drops),
    ));
    if let Some([here, there]) = theirs.map(|theirs| wire_losses(ours, theirs)) {
        lines.push(line("lost on the wire, inbound", shown(here), shown(there)));
    }
    lines.join("\n")
}

pub fn json(ours: &Counters, theirs: Option<&Named>, priorities: &[PriorityCounters; 8]) -> Value {
    let named = |counters: PriorityCounters| Value::from_iter(counters.named());
    let local: Map<_, _> =
        ours.iter().map(|(counter, value)| (counter.name().into(), json!(value))).collect();
    let [to_local, to_remote] = theirs.map_or([None; 2], |theirs| wire_losses(ours, theirs));
    json!({
        "local": local,
        "remote": theirs,
        "priorities": priorities.map(named),
        "lost_on_wire": { "to_local": to_local, "to_remote": to_remote },
    })
}
