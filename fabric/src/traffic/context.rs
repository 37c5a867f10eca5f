//! What all hosts of a run share, and what each assumes where its scenario is silent.

use xroce_transport::{Nanos, Rate};

use super::barrier::Barrier;
use super::flow_path::{FlowPath, Platform};
use super::periods::{DelayPeriod, collective_depth};
use crate::planner::{self, Plan};
use crate::scenario::Case;

/// The window of a simulated host, in packets. Hardware has no window, and on a short path this is
/// wide enough to behave like it.
pub const SIMULATED_WINDOW: u32 = 512;

/// The settings of a host's NIC that differ between virtual time and real time.
#[derive(Clone, Copy, Debug)]
pub struct NicDefaults {
    /// The packets that may be in flight to a peer, on a short path.
    pub window: u32,
    /// NSCC's base round trip, unless it is to be measured.
    pub base_rtt: Option<Nanos>,
    /// The exponent of MRC's ACK timeout, on a short path.
    pub mrc_timeout: u8,
}

/// What all hosts of one run of a case have in common.
#[derive(Debug)]
pub struct RunContext<'a> {
    pub case: &'a Case,
    pub platform: Platform,
    /// For each host, the indexes of the flows that it takes part in.
    pub flows_of_host: Vec<Vec<usize>>,
    pub periods: Vec<DelayPeriod>,
    /// Each flow's path at its widest.
    pub paths: Vec<FlowPath>,
    /// The barrier of the case's collective, if it has one.
    pub barrier: Option<Barrier<'a>>,
    /// The most WRITEs that each QP of the collective may ever have outstanding.
    pub(super) collective_depth: usize,
    /// The rate of the fabric's slowest link, with the faults that last the whole run.
    pub(super) slowest_link: Rate,
    pub(super) plans: Vec<Plan>,
    /// The time between a trace's rows, if there is a trace.
    pub(super) trace_interval: Option<Nanos>,
}

impl<'a> RunContext<'a> {
    /// Sizes and places the flows of `case`.
    pub fn new(case: &'a Case, trace_interval: Option<Nanos>, platform: Platform) -> Self {
        let mut flows_of_host = vec![Vec::new(); case.topology.hosts.len()];
        for (index, flow) in case.flows.iter().enumerate() {
            flows_of_host[flow.from].push(index);
            flows_of_host[flow.to].push(index);
        }
        let periods = DelayPeriod::all(case, platform);
        let paths = DelayPeriod::widest(&periods);
        Self {
            case,
            platform,
            flows_of_host,
            periods,
            collective_depth: collective_depth(case, &paths),
            paths,
            barrier: Barrier::new(case),
            slowest_link: case.slowest_link(),
            plans: planner::plans(case),
            trace_interval,
        }
    }

    /// Whether a host runs in software, or is simulated as if it did.
    pub fn is_software(&self, host: usize) -> bool {
        let simulated = self.case.software_hosts.as_ref();
        self.platform == Platform::Lab
            || simulated.is_some_and(|software| software.hosts.contains(&host))
    }

    /// How much longer the last messages may take for the length of their paths.
    pub fn time_to_empty_paths(&self) -> Nanos {
        const ROUND_TRIPS: Nanos = 16;
        let longest = self.paths.iter().map(|path| path.longest_round_trip).max();
        ROUND_TRIPS * longest.unwrap_or(0)
    }

    /// Whether the case has a collective that has ended, and with it the run.
    #[cfg(feature = "live")]
    pub fn is_over(&self) -> bool {
        self.barrier.as_ref().is_some_and(Barrier::is_over)
    }
}
