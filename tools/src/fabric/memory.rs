//! Keeps runs within the memory that this process can get.

use anyhow::{Result, ensure};
use xroce_fabric::{Case, Scenario};

use crate::console::Usage;

/// What a run needs, with a share for its queues and its results.
fn needed(case: &Case) -> u64 {
    let bytes = case.memory();
    bytes + bytes / 8
}

/// Whether the kernel grants this much: it checks `ulimit -v`, and the machine's memory and swap.
fn is_granted(bytes: u64) -> bool {
    let mut room = Vec::<u8>::new();
    let granted = usize::try_from(bytes).is_ok_and(|bytes| room.try_reserve_exact(bytes).is_ok());
    // An allocation that is never used could be optimised away.
    std::hint::black_box(room);
    granted
}

/// Fails if a case cannot run even alone.
pub fn check(case: &Case) -> Result<()> {
    let bytes = needed(case);
    let for_mrc = if case.has_mrc() { ", a lower nic.mrc.mpr or nic.mrc.evs" } else { "" };
    ensure!(
        is_granted(bytes),
        Usage(format!(
            "case {} needs about {:.1} GB for its {} connections and its data, which is more memory than this process can get: use fewer flows or qps{for_mrc}, a lower nic.window or a collective's check = false",
            case.name,
            bytes as f64 / 1e9,
            case.connections()
        ))
    );
    Ok(())
}

/// How many of a scenario's runs fit at once, from 1 to `wanted`.
pub fn jobs(scenario: &Scenario, wanted: usize) -> usize {
    let largest = scenario.cases.iter().map(needed).max().unwrap_or(0);
    (2..=wanted).rev().find(|jobs| is_granted(largest.saturating_mul(*jobs as u64))).unwrap_or(1)
}
