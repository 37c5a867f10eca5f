//! A physical NIC's pause counters, under one naming.

use std::collections::HashMap;

use super::ethtool;
use crate::PriorityCounters;

/// A driver's names for what it received and sent. `#` stands for the priority.
struct Names {
    driver: &'static str,
    pfc: [&'static str; 2],
    duration: [&'static str; 2],
    link_wide: [&'static str; 2],
}

const NAMES: [Names; 5] = [
    Names {
        driver: "mlx5_core",
        pfc: ["rx_prio#_pause", "tx_prio#_pause"],
        duration: ["rx_prio#_pause_duration", "tx_prio#_pause_duration"],
        link_wide: ["rx_pause_ctrl_phy", "tx_pause_ctrl_phy"],
    },
    Names {
        driver: "ice",
        pfc: ["rx_priority_#_xoff.nic", "tx_priority_#_xoff.nic"],
        duration: [""; 2],
        link_wide: ["link_xoff_rx.nic", "link_xoff_tx.nic"],
    },
    Names {
        driver: "i40e",
        pfc: ["port.rx_priority_#_xoff_rx", "port.tx_priority_#_xoff_tx"],
        duration: [""; 2],
        link_wide: ["port.link_xoff_rx", "port.link_xoff_tx"],
    },
    Names {
        driver: "ixgbe",
        pfc: ["rx_pb_#_pxoff", "tx_pb_#_pxoff"],
        duration: [""; 2],
        link_wide: ["rx_flow_control_xoff", "tx_flow_control_xoff"],
    },
    Names {
        driver: "bnxt_en",
        pfc: ["rx_pfc_ena_frames_pri#", "tx_pfc_ena_frames_pri#"],
        duration: ["pfc_pri#_rx_duration_us", "pfc_pri#_tx_duration_us"],
        link_wide: ["rx_pause_frames", "tx_pause_frames"],
    },
];

/// A NIC's pause counters. One that its driver lacks is `None`, not 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HardwarePauses {
    /// Each priority's. Only the pause counters are filled in.
    pub priorities: [PriorityCounters; 8],
    /// The 802.3x frames received and sent.
    pub link_wide: [Option<u64>; 2],
}

impl HardwarePauses {
    /// Reads them, as counted since the driver was loaded.
    pub fn of(interface: &str, driver: &str) -> Self {
        Self::named(driver, || ethtool::statistics(interface).unwrap_or_default())
    }

    fn named(driver: &str, read: impl FnOnce() -> HashMap<String, u64>) -> Self {
        let Some(names) = NAMES.iter().find(|names| names.driver == driver) else {
            return Self::default();
        };
        let statistics = read();
        let priorities = std::array::from_fn(|priority| {
            let find =
                |name: &str| statistics.get(&name.replace('#', &priority.to_string())).copied();
            let mut counters = PriorityCounters::default();
            [counters.rx.pause, counters.tx.pause] = names.pfc.map(find);
            [counters.rx.pause_duration, counters.tx.pause_duration] = names.duration.map(find);
            counters
        });
        Self { priorities, link_wide: names.link_wide.map(|name| statistics.get(name).copied()) }
    }

    /// Puts what has been counted since `start` in place of the pause counters of `counters`.
    pub(crate) fn fill_in(&self, start: &Self, counters: &mut [PriorityCounters; 8]) {
        let rise =
            |now: Option<u64>, start: Option<u64>| Some(now?.saturating_sub(start.unwrap_or(0)));
        for ((counters, now), start) in
            counters.iter_mut().zip(self.priorities).zip(start.priorities)
        {
            for (direction, now, start) in
                [(&mut counters.rx, now.rx, start.rx), (&mut counters.tx, now.tx, start.tx)]
            {
                direction.pause = rise(now.pause, start.pause);
                direction.pause_duration = rise(now.pause_duration, start.pause_duration);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_drivers_counter_gets_the_common_name_and_a_missing_one_is_not_zero() {
        for (driver, name) in [
            ("mlx5_core", "rx_prio3_pause"),
            ("ice", "rx_priority_3_xoff.nic"),
            ("i40e", "port.rx_priority_3_xoff_rx"),
            ("ixgbe", "rx_pb_3_pxoff"),
            ("bnxt_en", "rx_pfc_ena_frames_pri3"),
        ] {
            let read =
                |value| HardwarePauses::named(driver, || HashMap::from([(name.into(), value)]));
            let mut counters = [PriorityCounters::default(); 8];
            counters[4].rx.pause = Some(0);
            read(50).fill_in(&read(8), &mut counters);
            assert_eq!(
                [counters[3].rx.pause, counters[3].tx.pause, counters[4].rx.pause],
                [Some(42), None, None],
                "{driver}"
            );
        }
    }
}
