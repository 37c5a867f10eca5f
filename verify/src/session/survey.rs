//! The marking survey: how many packets the receiver's port marks at each queue depth.
//!
//! It first finds how deep the queue can be filled without a pause or a loss, by doubling the depth
//! and then bisecting. It then repeats surges to that depth until it has enough marks for a curve.
//! `surges` builds the trials, and `depths` reads them.

use std::rc::Rc;

use anyhow::Result;
use xroce_transport::Nanos;

use super::Session;
use super::congestion::Method;
use super::depths::{DepthMethod, Depths};
use super::log::{Load, Purpose};
use super::surges::SurgeSetup;
use crate::outcome::Outcome;
use crate::trial::Time;

const SURGES: Purpose = Purpose::new("surges to a known depth", Load::Overload);

/// The bytes of the first surge, which is less than any switch's XOFF.
const SHALLOWEST: f64 = 16e3;
/// No switch lets one queue have more bytes than this.
const DEEPEST: f64 = 128e6;
/// Once a surge has been too deep, the range below it is halved this often.
const BISECTIONS: usize = 3;
/// From another switch, a step far past Kmax could back up beyond the receiver's port. So one step
/// ends at this many times the plan's Kmax.
const PAST_PLANNED_KMAX: f64 = 1.25;
/// The curve needs surges only to this many times the depth from which every packet is marked.
const PAST_SATURATION: f64 = 1.3;
/// How often a trial is tried while the hosts' timing spoils it.
const ATTEMPTS: usize = 3;
/// A surge's marks count only if the hosts' timing blurs no more than this share of its depth.
const MOST_BLUR: f64 = 0.5;

/// With this many marks below Kmax, Pmax is known to a few percent.
const ENOUGH_MARKS: u64 = 4000;
/// The gathering of marks ends after this many lengths of an ordinary trial.
const GATHERING_TRIALS: u64 = 16;
/// Each trial that gathers marks lasts this many ordinary ones.
const TRIALS_A_GATHERING: u64 = 4;
/// After a pause or a loss while gathering, the depth is cut to this share.
const BACK_OFF: f64 = 0.9;

/// Why a survey went no deeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Limit {
    /// Every packet was marked, so the whole curve has been seen.
    Saturated,
    /// A deeper queue paused a sender.
    Paused,
    /// A deeper queue lost or trimmed packets.
    Lost,
    /// The hosts cannot make a deeper queue, or dropped packets themselves.
    Hosts,
    /// The hosts did not keep time, so it is not known how deep the queue was.
    Timing,
}

/// What came of a trial of surges.
enum Surged {
    /// There was no pause and no loss, so each packet's depth is known.
    Cleanly(Depths),
    RanInto(Limit),
}

/// The marks at each depth, from all the trials without a pause or a loss.
#[derive(Debug)]
pub struct Survey {
    pub depths: Depths,
    method: DepthMethod,
    limit: Limit,
}

impl Survey {
    /// Whether the bursts waited behind holds. Otherwise the depths follow from delays.
    pub fn used_holds(&self) -> bool {
        self.method == DepthMethod::Order
    }

    /// Whether the queue got so deep that every packet was marked.
    pub fn is_saturated(&self) -> bool {
        self.limit == Limit::Saturated
    }

    /// Whether the survey went no deeper because that brought pauses.
    pub fn ended_in_pauses(&self) -> bool {
        self.limit == Limit::Paused
    }
}

/// Whether a hold ended so late that two rounds may have been in the queue at once.
fn has_late_hold(outcome: &Outcome, margin: Nanos) -> bool {
    let Some(hold) = outcome.trial.hold else { return false };
    let latest_end = |round: u64| (round * hold.period + hold.on + margin) as Time;
    (0..)
        .zip(outcome.holds())
        .any(|(round, held)| held.until > latest_end(round))
}

impl Session<'_> {
    /// Surveys the marks of the receiver's queue, as deep as these hosts can fill it cleanly.
    pub fn survey(&mut self) -> Result<Rc<Survey>> {
        if let Some(survey) = self.cache.survey.clone() {
            self.reuse(SURGES);
            return Ok(survey);
        }
        let congestion = self.congestion()?;
        let holds = self.hold_response()?;
        let holds_are_sound = holds.tight > 0 && holds.lost_packets == 0;
        let method = if holds_are_sound || congestion.method == Some(Method::Pause) {
            DepthMethod::Order
        } else {
            DepthMethod::Delay
        };
        let mut setup = self.surge_setup(method, congestion.capacity)?;
        let mut survey = Survey {
            depths: Depths::default(),
            method,
            limit: Limit::Hosts,
        };

        let depth = self.find_clean_depth(&mut setup, &mut survey)?;
        if survey.limit == Limit::Timing {
            let finding = match method {
                DepthMethod::Order => {
                    "it or a sender stalls, so bursts miss the holds that are to measure them. Give \
                     each an idle core, or try --no-pause"
                }
                DepthMethod::Delay => {
                    "it or a sender stalls, so delays do not tell the queue's depth. Give each an \
                     idle core"
                }
            };
            self.add_finding(self.receiver(), finding);
        }
        self.gather_marks(&mut setup, &mut survey.depths, depth)?;
        Ok(self.cache.survey.insert(Rc::new(survey)).clone())
    }

    /// The deepest queue in bytes that is clean and worth surveying, or 0 if none is. The marks that
    /// the search meets, and its limit, go into `survey`.
    fn find_clean_depth(&mut self, setup: &mut SurgeSetup, survey: &mut Survey) -> Result<f64> {
        let are_all_far = !self.has_near_sender()?;
        let planned_kmax = self.plan.ecn.kmax.filter(|_| are_all_far);
        let waypoint = planned_kmax.map(|kmax| PAST_PLANNED_KMAX * kmax as f64);

        let mut clean: f64 = 0.0;
        let mut too_deep: Option<f64> = None;
        let mut bisections = 0;
        while bisections < BISECTIONS && !survey.is_saturated() {
            let mut depth = (2.0 * clean).max(SHALLOWEST);
            if let Some(too_deep) = too_deep {
                depth = too_deep.midpoint(clean);
                bisections += 1;
            }
            if let Some(waypoint) = waypoint.filter(|waypoint| *waypoint > clean) {
                depth = depth.min(waypoint);
            }
            match self.surge(setup, depth, 0)? {
                Surged::RanInto(limit) => {
                    too_deep = Some(depth);
                    survey.limit = limit;
                }
                Surged::Cleanly(depths) => {
                    clean = depth;
                    if let Some(saturation) = depths.saturation() {
                        clean = depth.min(PAST_SATURATION * saturation + 2.0 * depths.resolution());
                        survey.limit = Limit::Saturated;
                    }
                    // A surge that was deeper than needed may have backed up into another switch,
                    // which marks too.
                    if clean == depth || !are_all_far {
                        survey.depths.merge(&depths);
                    }
                }
            }
        }
        Ok(clean)
    }

    /// Repeats surges to `depth` bytes until there are enough marks, or the time is up.
    fn gather_marks(
        &mut self,
        setup: &mut SurgeSetup,
        gathered: &mut Depths,
        mut depth: f64,
    ) -> Result<()> {
        let deadline = self.now() + GATHERING_TRIALS * self.trial_length;
        while depth > 0.0
            && self.now() < deadline
            && gathered.on_dequeue.marks_on_ramp() < ENOUGH_MARKS
        {
            match self.surge(setup, depth, TRIALS_A_GATHERING * self.trial_length)? {
                Surged::Cleanly(more) => gathered.merge(&more),
                Surged::RanInto(Limit::Hosts | Limit::Timing) => break,
                Surged::RanInto(Limit::Paused | Limit::Lost | Limit::Saturated) => {
                    depth *= BACK_OFF
                }
            }
        }
        Ok(())
    }

    /// Surges to `depth` bytes for about `time`, or as briefly as possible if that is 0.
    fn surge(&mut self, setup: &mut SurgeSetup, depth: f64, time: Nanos) -> Result<Surged> {
        if depth > DEEPEST {
            return Ok(Surged::RanInto(Limit::Hosts));
        }
        for _ in 0..ATTEMPTS {
            let surged = self.try_surge(setup, depth, time)?;
            if !matches!(surged, Surged::RanInto(Limit::Timing)) {
                return Ok(surged);
            }
        }
        Ok(Surged::RanInto(Limit::Timing))
    }

    fn try_surge(&mut self, setup: &mut SurgeSetup, depth: f64, time: Nanos) -> Result<Surged> {
        let Some(trial) = self.surge_trial(setup, depth, time) else {
            return Ok(Surged::RanInto(Limit::Hosts));
        };
        let outcome = self.run_for(SURGES, trial)?;
        // The socket that has timestamps is the slower one, so the receiver may do without.
        if outcome.fell_behind(self.receiver()) && setup.uses_timestamps {
            setup.uses_timestamps = false;
            return self.try_surge(setup, depth, time);
        }
        if let Some(limit) = self.limit_met(&outcome) {
            return Ok(Surged::RanInto(limit));
        }
        let depths = match setup.method {
            DepthMethod::Order => Some(Depths::by_order(&outcome, self.margin() as Time)),
            DepthMethod::Delay => Depths::by_delay(&outcome, setup.capacity),
        };
        // The surge was clean, but too short to read. A deeper one takes longer.
        let Some(mut depths) = depths else {
            return Ok(Surged::Cleanly(Depths::default()));
        };
        // Stalls have spoilt every surge.
        if depths.on_dequeue.total().packets == 0 {
            return Ok(Surged::RanInto(Limit::Timing));
        }
        // Such a surge was clean, but its depths are mostly noise. A deeper one may do.
        if depths.timing_error > MOST_BLUR * depth {
            depths = Depths::default();
        }
        depths.has_hardware_stamps = outcome.readings[self.receiver()].hardware_stamps;
        Ok(Surged::Cleanly(depths))
    }

    /// What a trial of surges ran into, if it had a pause or a loss.
    fn limit_met(&self, outcome: &Outcome) -> Option<Limit> {
        let packets = outcome.all_packets();
        if outcome.fell_behind(self.receiver()) || packets.lost_at_sender > 0 {
            Some(Limit::Hosts)
        } else if !outcome.was_paused() && packets.lost_or_trimmed() == 0 {
            None
        } else if has_late_hold(outcome, self.margin()) {
            Some(Limit::Timing)
        } else if outcome.was_paused() {
            Some(Limit::Paused)
        } else {
            Some(Limit::Lost)
        }
    }
}
