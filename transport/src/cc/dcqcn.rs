//! DCQCN, which steers a QP's rate by CNPs.
//!
//! A CNP cuts the current rate by a share that follows alpha, the recent frequency of CNPs. Without
//! CNPs, a timer and a byte counter raise it again: first halfway to the target, which is the rate
//! before the cut, and then with the target rising too.
//!
//! In the paper a cut updates alpha, and always lowers the target. In NVIDIA's variant alpha runs on
//! its own period, cuts in a row keep the target, and hyper increase follows one additive step. Our
//! source for that variant is the HPCC simulator's `rdma-hw.cc`.

use super::algorithm::{
    Algorithm, CongestionState, ControllerStatus, Limits, Properties, Response, Scope,
};
use super::{DcqcnParams, DcqcnVariant, Setup, Signal};
use crate::{NEVER, Nanos, QpType, Rate};

/// A flow that was idle for longer than this many increases misses the rest.
const MAX_CATCH_UP: usize = 4096;
/// NVIDIA's parameters give alpha and its gain as fractions of this.
const FIXED_POINT: f64 = 1024.0;
/// The bytes in a unit of `rpg_byte_reset`.
const BYTE_RESET_UNIT: f64 = 64.0;
/// A flow has recovered at this share of its ceiling. Halving the gap would never close it.
const RECOVERED: f64 = 0.999;

/// The state of one flow. Whatever has come due happens when it is next told the time.
#[derive(Clone, Debug)]
pub(super) struct Dcqcn {
    params: DcqcnParams,
    /// The highest rate, in bits a second.
    ceiling: f64,
    /// The rate that the flow may send at, in bits a second.
    current: f64,
    /// The rate that the flow recovers toward, in bits a second.
    target: f64,
    /// Whether the flow has had a CNP, and is not yet back at its ceiling.
    is_recovering: bool,
    alpha: f64,
    /// When alpha's current period began, once there has been a CNP.
    alpha_period_start: Option<Nanos>,
    alpha_period_has_cnp: bool,
    /// When the next cut is allowed.
    cut_allowed_at: Nanos,
    /// Whether a CNP waits for the next cut to be allowed.
    is_cut_pending: bool,
    /// When the timer next raises the rate.
    next_increase: Nanos,
    /// The increases by the timer since the last cut.
    timer_stage: u32,
    /// The increases by the byte counter since the last cut.
    byte_stage: u32,
    /// The bytes sent since the last cut, or the last increase by the byte counter.
    bytes: u64,
}

/// Raises `base` to a whole power, with the same result on every platform.
fn power(mut base: f64, mut exponent: u64) -> f64 {
    let mut result = 1.0;
    while exponent > 0 {
        if exponent & 1 == 1 {
            result *= base;
        }
        base *= base;
        exponent >>= 1;
    }
    result
}

impl Algorithm for Dcqcn {
    const PROPERTIES: Properties = Properties {
        name: "dcqcn",
        // A CNP cannot find a UD sender.
        qp_types: &[QpType::Rc, QpType::Uc, QpType::Mrc],
        scope: Scope::Qp,
        needs_ecn: true,
        needs_acks: false,
        may_pace: true,
    };

    #[inline]
    fn handle(&mut self, now: Nanos, signal: &Signal) -> Response {
        match signal {
            Signal::Sent { frame_len } => self.count_bytes(now, *frame_len),
            Signal::Timer => self.advance(now),
            // Our choice: MRC sends no CNPs, so its marks and trims stand in for them.
            Signal::Cnp | Signal::Trim(_) => self.handle_cnp(now),
            Signal::Ack(ack) if ack.marked => self.handle_cnp(now),
            Signal::Ack(_) | Signal::BaseRtt(_) | Signal::Loss(_) => return Response::Ignored,
        }
        Response::Handled
    }

    #[inline]
    fn limits(&self) -> Limits {
        let is_limiting = self.current < self.params.link.bps();
        Limits {
            rate: is_limiting.then(|| Rate::from_bps(self.current)),
            window: None,
        }
    }

    #[inline]
    fn next_change(&self) -> Nanos {
        if self.is_cut_pending {
            self.cut_allowed_at.min(self.next_increase)
        } else {
            self.next_increase
        }
    }

    fn status(&self, now: Nanos) -> ControllerStatus {
        let mut flow = self.clone();
        flow.advance(now);
        let state = CongestionState {
            rate: Rate::from_bps(flow.current),
            alpha: flow.alpha,
        };
        ControllerStatus { rate: Some(state), ..ControllerStatus::default() }
    }
}

impl Dcqcn {
    /// A flow that starts at its highest rate.
    pub fn new(setup: &Setup) -> Self {
        let params = &setup.dcqcn;
        let ceiling = match params.rpg_max_rate.bps() {
            0.0 => params.link.bps(),
            max => max.min(params.link.bps()),
        };
        Self {
            params: params.clone(),
            ceiling,
            current: ceiling,
            target: ceiling,
            is_recovering: false,
            alpha: 0.0,
            alpha_period_start: None,
            alpha_period_has_cnp: false,
            cut_allowed_at: 0,
            is_cut_pending: false,
            next_increase: NEVER,
            timer_stage: 0,
            byte_stage: 0,
            bytes: 0,
        }
    }

    fn is_paper(&self) -> bool {
        self.params.variant == DcqcnVariant::Paper
    }

    /// The share of alpha that an update keeps.
    fn alpha_kept(&self) -> f64 {
        self.params.dce_tcp_g / FIXED_POINT
    }

    /// Brings the rate and alpha up to `now`.
    fn advance(&mut self, now: Nanos) {
        self.run_timers(now);
        self.update_alpha(now);
    }

    /// Makes the cuts and the increases that have come due, each at its own time.
    #[inline]
    fn run_timers(&mut self, now: Nanos) {
        for _ in 0..MAX_CATCH_UP {
            let due = self.next_change();
            if due > now {
                return;
            }
            if self.is_cut_pending && due == self.cut_allowed_at {
                self.cut(due);
            } else {
                self.next_increase = due + self.params.rpg_time_reset.nanos();
                self.increase();
                self.timer_stage = self.timer_stage.saturating_add(1);
            }
        }
        if self.is_recovering {
            self.next_increase = now + self.params.rpg_time_reset.nanos();
        }
    }

    /// Updates alpha for the periods that have ended. Only the first of them can have had a CNP.
    fn update_alpha(&mut self, now: Nanos) {
        let Some(start) = self.alpha_period_start else { return };
        let period = self.params.dce_tcp_rtt.nanos();
        let periods = now.saturating_sub(start) / period;
        if periods == 0 {
            return;
        }
        let kept = self.alpha_kept();
        let added = if self.alpha_period_has_cnp { 1.0 - kept } else { 0.0 };
        self.alpha = (kept * self.alpha + added) * power(kept, periods - 1);
        self.alpha_period_start = Some(start + periods * period);
        self.alpha_period_has_cnp = false;
    }

    fn handle_cnp(&mut self, now: Nanos) {
        self.advance(now);
        let is_first = !self.is_recovering;
        self.is_recovering = true;
        // A NIC forgets a flow that has recovered.
        if self.alpha_period_start.is_none() || (is_first && !self.is_paper()) {
            self.alpha = self.params.initial_alpha_value / FIXED_POINT;
            self.alpha_period_start = Some(now);
        } else {
            self.alpha_period_has_cnp = !self.is_paper();
        }
        // rdma-hw.cc, CheckRateDecreaseMlx: the CNPs of one period cause one cut.
        self.is_cut_pending = true;
        if now >= self.cut_allowed_at || is_first {
            self.cut(now);
        }
        if is_first && self.params.rate_to_set_on_first_cnp.bps() > 0.0 {
            self.current = self.params.rate_to_set_on_first_cnp.bps().min(self.ceiling);
            self.target = self.current;
        }
    }

    fn cut(&mut self, now: Nanos) {
        self.update_alpha(now);
        let params = &self.params;
        // rdma-hw.cc, CheckRateDecreaseMlx: unless it is clamped, the target follows the rate down
        // only if there has been an increase since the last cut.
        let timer_counts = params.clamp_tgt_rate_after_time_inc > 0.0 && self.timer_stage > 0;
        if params.clamp_tgt_rate > 0.0 || timer_counts || self.byte_stage > 0 {
            self.target = self.current;
        }
        let share_cut = self.alpha * FIXED_POINT / power(2.0, params.rpg_gd as u64);
        let share_left = (1.0 - share_cut).max(params.rpg_min_dec_fac / 100.0);
        self.current = (self.current * share_left)
            .max(params.rpg_min_rate.bps())
            .min(self.ceiling);
        if self.is_paper() {
            let kept = self.alpha_kept();
            self.alpha = kept * self.alpha + 1.0 - kept;
            self.alpha_period_start = Some(now);
        }
        self.timer_stage = 0;
        self.byte_stage = 0;
        self.bytes = 0;
        self.next_increase = now + params.rpg_time_reset.nanos();
        self.is_cut_pending = false;
        self.cut_allowed_at = now + params.rate_reduce_monitor_period.nanos();
    }

    /// rdma-hw.cc, RateIncEventMlx: fast recovery leaves the target alone, additive increase begins
    /// at the threshold, and hyper increase past it. Each takes the rate halfway to the target.
    fn increase(&mut self) {
        let threshold = self.params.rpg_threshold as u32;
        let is_additive;
        let is_hyper;
        match self.params.variant {
            DcqcnVariant::Paper => {
                is_additive = self.timer_stage.max(self.byte_stage) >= threshold;
                is_hyper = self.timer_stage.min(self.byte_stage) > threshold;
            }
            DcqcnVariant::Nvidia => {
                let stage = self.timer_stage.saturating_add(self.byte_stage);
                is_additive = stage >= threshold;
                is_hyper = stage > threshold;
            }
        }
        if is_hyper {
            self.target += self.params.rpg_hai_rate.bps();
        } else if is_additive {
            self.target += self.params.rpg_ai_rate.bps();
        }
        self.target = self.target.min(self.ceiling);
        self.current = (self.current + self.target) / 2.0;
        if self.current >= RECOVERED * self.ceiling && !self.is_cut_pending {
            self.current = self.ceiling;
            self.target = self.ceiling;
            self.is_recovering = false;
            self.next_increase = NEVER;
        }
    }

    /// Feeds the byte counter.
    #[inline]
    fn count_bytes(&mut self, now: Nanos, bytes: usize) {
        self.run_timers(now);
        self.bytes += bytes as u64;
        if self.is_recovering && self.bytes as f64 >= BYTE_RESET_UNIT * self.params.rpg_byte_reset {
            self.bytes = 0;
            self.increase();
            self.byte_stage = self.byte_stage.saturating_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DcqcnConfig;

    const US: Nanos = 1000;

    fn dcqcn(list: &str, gbps: f64) -> Dcqcn {
        let mut setup = Setup::for_tests(gbps);
        setup.dcqcn = list.parse::<DcqcnConfig>().unwrap().resolve(setup.rate);
        Dcqcn::new(&setup)
    }

    /// Gives a flow a CNP at each of these times in µs.
    fn notify(dcqcn: &mut Dcqcn, times: impl IntoIterator<Item = Nanos>) {
        for time in times {
            dcqcn.handle_cnp(time * US);
        }
    }

    /// The rate in Mb/s at each of these times in µs.
    fn rates<const N: usize>(dcqcn: &mut Dcqcn, times: [Nanos; N]) -> [u64; N] {
        times.map(|time| {
            dcqcn.advance(time * US);
            (dcqcn.current / 1e6).round() as u64
        })
    }

    #[test]
    fn the_paper_halves_recovers_five_times_and_then_adds() {
        let mut flow = dcqcn("paper", 40.0);
        notify(&mut flow, [0, 50]);
        let steps = [0, 1, 2, 3, 4, 5, 6, 7].map(|step| 50 + 55 * step);
        assert_eq!(
            rates(&mut flow, steps),
            [10000, 15000, 17500, 18750, 19375, 19688, 19864, 19972]
        );
        assert!((flow.alpha - (255.0f64 / 256.0).powi(7)).abs() < 1e-12);

        // Hyper increase needs the byte counter past the threshold too.
        for _ in 0..6 {
            flow.count_bytes(435 * US, 10_000_000);
        }
        let before = flow.target;
        flow.advance(490 * US);
        assert_eq!(flow.target - before, 400e6);
    }

    #[test]
    fn nvidia_keeps_its_target_through_cuts_in_a_row_and_limits_their_rate() {
        let mut flow = dcqcn("dce_tcp_g=1024,initial_alpha_value=1024", 25.0);
        notify(&mut flow, [0, 1, 2, 3]);
        assert_eq!(rates(&mut flow, [3, 4, 303, 304]), [12500, 6250, 6250, 15625]);

        // This cut follows an increase, so it lowers the target: then one recovery, 5 and 50 more.
        flow.handle_cnp(400 * US);
        let targets = [700, 1000, 1300, 1600].map(|time| {
            flow.advance(time * US);
            flow.target / 1e6
        });
        assert_eq!(targets, [15625.0, 15630.0, 15680.0, 15730.0]);
    }

    #[test]
    fn nvidias_alpha_settles_at_the_share_of_periods_with_a_cnp() {
        let mut flow = dcqcn("", 100.0);
        notify(&mut flow, (0..1000).map(|nth| nth * 4));
        assert!((flow.alpha - 0.25).abs() < 0.005, "{}", flow.alpha);
        assert_eq!(flow.current, 4e6, "the floor");
    }

    #[test]
    fn a_flow_returns_to_line_rate_and_stops_costing() {
        for variant in ["nvidia", "paper"] {
            let mut flow = dcqcn(variant, 100.0);
            assert_eq!(flow.limits().rate, None);
            notify(&mut flow, (0..100).map(|nth| nth * 55));
            assert!(flow.current < 10e9);
            flow.advance(1_000_000 * US);
            assert_eq!(flow.limits().rate, None);
            assert_eq!(flow.next_change(), NEVER);
        }
    }

    #[test]
    fn each_limit_on_a_cut_holds() {
        for (list, expected) in [
            ("rpg_gd=12", 75024),
            ("rpg_min_dec_fac=90", 90000),
            ("rpg_min_rate=80000", 80000),
            ("initial_alpha_value=256", 87500),
            ("rate_to_set_on_first_cnp=3000", 3000),
            ("rpg_max_rate=10000,initial_alpha_value=1024", 5000),
        ] {
            let mut flow = dcqcn(list, 100.0);
            flow.handle_cnp(0);
            assert_eq!(rates(&mut flow, [0]), [expected], "{list}");
        }
    }
}
