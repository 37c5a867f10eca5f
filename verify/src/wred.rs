//! Estimates WRED's Kmin, Kmax and Pmax from the packets that were marked at each queue depth.
//!
//! The model is that of sonic-mgmt, docs/testplan/ECN_test.md, "Overview": no packet is marked below
//! Kmin, the chance rises in a straight line to Pmax at Kmax, and every packet is marked above that.
//! The method is our own choice. It tries each pair of thresholds on a grid. The intervals span all
//! the curves that could explain the marks, given how far each depth may be off. The estimate is the
//! likeliest of those. Depths are in bytes.

use std::collections::BTreeMap;
use std::ops::AddAssign;

/// The depths are pooled into this many bins, and each threshold is tried at as many places.
const STEPS: usize = 160;
/// A curve whose log-likelihood is within this of the best is not ruled out at 99.9%. This is half
/// of 10.8, that quantile of chi-squared with one degree of freedom.
const PLAUSIBLE: f64 = 5.4;
/// The share of packets below Kmin that may be marked, because they were given the wrong depth.
const STRAY_MARKED: f64 = 2e-4;
/// The share of packets above Kmax that may be unmarked. It is larger than [`STRAY_MARKED`], since
/// a queue is more often emptier than it seems than fuller.
const STRAY_UNMARKED: f64 = 2e-2;
/// A ramp whose marks make for a Pmax below this has none but strays.
const NEGLIGIBLE_PMAX: f64 = 2e-3;
/// Such a ramp is tried with the least Pmax that switches take. With 0, any Kmin would fit a step.
const LEAST_PMAX: f64 = 0.01;
/// Chance explains a count of marks that is this many standard deviations from a curve.
const CHANCE_DEVIATIONS: f64 = 2.0;

/// In the search for saturation, an unmarked packet cancels this many marked ones.
const UNMARKED_COST: i64 = 4;
/// Saturation takes at least this many marks that no unmarked packet cancels.
const LEAST_SATURATION_SCORE: i64 = 12;
/// Saturation counts only if it begins below this share of the deepest queue.
const DEEPEST_SATURATION: f64 = 0.87;

/// Some packets, and how many of them were marked.
#[derive(Clone, Copy, Debug, Default)]
pub struct MarkCount {
    pub packets: u64,
    pub marks: u64,
}

impl AddAssign for MarkCount {
    fn add_assign(&mut self, more: Self) {
        self.packets += more.packets;
        self.marks += more.marks;
    }
}

/// The packets that met a range of depths.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bin {
    /// The mean depth that they met.
    pub depth: f64,
    pub packets: f64,
    pub marks: f64,
}

impl Bin {
    /// The logarithm of the marks' likelihood, if each packet has this chance of one.
    fn log_likelihood(&self, chance: f64) -> f64 {
        self.marks * chance.ln() + (self.packets - self.marks) * (1.0 - chance).ln()
    }
}

/// How many bytes the depths may be off.
#[derive(Clone, Copy, Debug)]
pub struct DepthError {
    /// The error of most packets.
    pub usual: f64,
    /// The error that next to no packet exceeds.
    pub largest: f64,
}

/// An estimate, and the range that the data allow. Without an upper limit, `high` is infinite.
#[derive(Clone, Copy, Debug)]
pub struct Interval {
    pub low: f64,
    pub best: f64,
    pub high: f64,
}

impl Interval {
    /// Whether the data give an upper limit.
    pub fn is_bounded(&self) -> bool {
        self.high.is_finite()
    }
}

/// The WRED curve that fits some marks best.
#[derive(Clone, Copy, Debug)]
pub struct Curve {
    pub kmin: Interval,
    pub kmax: Interval,
    /// The chance of a mark just below Kmax, from 0 to 1.
    pub pmax: Interval,
    /// The logarithm of the marks' likelihood under this curve.
    pub likelihood: f64,
    /// How far the marked shares lie from the curve on average, beyond what chance explains.
    pub misfit: f64,
}

impl Curve {
    /// Whether a slope was seen between Kmin and Kmax, and its end too. Otherwise Pmax does not show.
    pub fn has_ramp(&self) -> bool {
        self.kmax.is_bounded() && self.kmax.low > self.kmin.high
    }
}

/// One WRED curve, as it looks when the depths are off by `error`.
#[derive(Clone, Copy)]
struct Model {
    kmin: f64,
    kmax: f64,
    pmax: f64,
    error: DepthError,
}

impl Model {
    /// How far a depth is from Kmin to Kmax, from 0 to 1.
    fn ramp(&self, depth: f64) -> f64 {
        ((depth - self.kmin) / (self.kmax - self.kmin).max(1.0)).clamp(0.0, 1.0)
    }

    /// The chance that a packet at this depth is marked.
    fn chance(&self, depth: f64) -> f64 {
        // The errors turn the jump at Kmax into a smooth step.
        let into_step = ((depth - self.kmax) / (2.0 * self.error.usual) + 0.5).clamp(0.0, 1.0);
        let past_kmax = into_step * into_step * (3.0 - 2.0 * into_step);
        let chance = self.pmax * self.ramp(depth) * (1.0 - past_kmax) + past_kmax;
        chance.clamp(STRAY_MARKED, 1.0 - STRAY_UNMARKED)
    }

    /// The chance that a packet is marked if this is its true depth.
    fn exact_chance(&self, depth: f64) -> f64 {
        let chance = if depth > self.kmax {
            1.0
        } else {
            self.pmax * self.ramp(depth)
        };
        chance.clamp(STRAY_MARKED, 1.0 - STRAY_UNMARKED)
    }

    fn log_likelihood(&self, bins: &[Bin]) -> f64 {
        bins.iter()
            .map(|bin| bin.log_likelihood(self.chance(bin.depth)))
            .sum()
    }

    /// The log-likelihood if each bin's depth is off in the way that suits this curve best.
    ///
    /// How the errors are spread is not known. If we assumed a spread, the many packets
    /// near Kmax would bend Kmin and Pmax to make up for it.
    fn lenient_log_likelihood(&self, bins: &[Bin]) -> f64 {
        let of_bin = |bin: &Bin| {
            let least = self.exact_chance(bin.depth - self.error.largest);
            let most = self.exact_chance(bin.depth + self.error.largest);
            bin.log_likelihood((bin.marks / bin.packets).clamp(least, most))
        };
        bins.iter().map(of_bin).sum()
    }

    /// How far the bins' marked shares lie from this curve on average, beyond what chance explains.
    fn misfit(&self, bins: &[Bin]) -> f64 {
        let of_bin = |bin: &Bin| {
            let chance = self.chance(bin.depth);
            let expected = bin.packets * chance;
            let deviation = (expected * (1.0 - chance)).sqrt();
            let unexplained = (bin.marks - expected).abs() - CHANCE_DEVIATIONS * deviation;
            unexplained.max(0.0) / bin.packets
        };
        bins.iter().map(of_bin).sum::<f64>() / bins.len() as f64
    }
}

/// A pair of thresholds that has been tried.
struct Candidate {
    model: Model,
    lenient_likelihood: f64,
    /// The marks between the thresholds, on which its Pmax rests.
    marks_on_ramp: f64,
}

impl Candidate {
    /// Tries these thresholds, with the Pmax that expects as many marks between them as there were.
    fn new(kmin: f64, kmax: f64, error: DepthError, bins: &[Bin]) -> Self {
        let mut model = Model { kmin, kmax, pmax: 1.0, error };
        let mut expected_at_full_pmax = 0.0;
        let mut marks_on_ramp = 0.0;
        let clear_of_step = kmin..=kmax - error.largest;
        for bin in bins.iter().filter(|bin| clear_of_step.contains(&bin.depth)) {
            expected_at_full_pmax += bin.packets * model.ramp(bin.depth);
            marks_on_ramp += bin.marks;
        }
        if expected_at_full_pmax > 0.0 {
            let pmax = marks_on_ramp / expected_at_full_pmax;
            model.pmax = if pmax < NEGLIGIBLE_PMAX {
                LEAST_PMAX
            } else {
                pmax.min(1.0)
            };
        }
        Self {
            model,
            lenient_likelihood: model.lenient_log_likelihood(bins),
            marks_on_ramp,
        }
    }
}

/// How many packets met each queue depth, and how many of those were marked.
#[derive(Clone, Debug, Default)]
pub struct MarksByDepth(BTreeMap<u64, MarkCount>);

impl MarksByDepth {
    /// Counts one packet that met this depth.
    pub fn add(&mut self, depth: u64, marked: bool) {
        let count = self.0.entry(depth).or_default();
        count.packets += 1;
        if marked {
            count.marks += 1;
        }
    }

    /// Adds the counts of another trial.
    pub fn merge(&mut self, more: &Self) {
        for (depth, count) in &more.0 {
            *self.0.entry(*depth).or_default() += *count;
        }
    }

    /// The packets and the marks at all depths together.
    pub fn total(&self) -> MarkCount {
        let mut total = MarkCount::default();
        for count in self.0.values() {
            total += *count;
        }
        total
    }

    /// The marks at depths where most packets have none. These are what shows Pmax.
    pub fn marks_on_ramp(&self) -> u64 {
        let on_ramp = self.0.values().filter(|count| 2 * count.marks < count.packets);
        on_ramp.map(|count| count.marks).sum()
    }

    /// The least depth at which a packet was marked.
    pub fn first_mark(&self) -> Option<f64> {
        let (depth, _) = self.0.iter().find(|(_, count)| count.marks > 0)?;
        Some(*depth as f64)
    }

    /// The greatest depth that a packet met, or 0 without packets.
    pub fn deepest(&self) -> f64 {
        self.0.last_key_value().map_or(0.0, |(depth, _)| *depth as f64)
    }

    /// The depth from which on nearly every packet was marked, if that is well below the deepest.
    ///
    /// It walks up from the deepest queue, keeps a score of marks against unmarked packets, and
    /// takes the depth with the highest score.
    pub fn saturation(&self) -> Option<f64> {
        let mut packets = 0;
        let mut score = 0;
        let mut best_score = 0;
        let mut best_depth = None;
        for (depth, count) in self.0.iter().rev() {
            packets += count.packets as i64;
            score += count.marks as i64 - UNMARKED_COST * (count.packets - count.marks) as i64;
            let is_saturated = score >= LEAST_SATURATION_SCORE && 2 * score >= packets;
            if is_saturated && score > best_score {
                best_score = score;
                best_depth = Some(*depth as f64);
            }
        }
        best_depth.filter(|depth| *depth < DEEPEST_SATURATION * self.deepest())
    }

    /// Pools the depths into this many bins of one width, and returns those that have packets.
    pub fn bins(&self, bin_count: usize) -> Vec<Bin> {
        let width = (self.deepest() + 1.0) / bin_count as f64;
        let mut bins = vec![Bin::default(); bin_count];
        for (&depth, count) in &self.0 {
            let index = ((depth as f64 / width) as usize).min(bin_count - 1);
            // This is a sum of depths until it is divided below.
            bins[index].depth += (depth * count.packets) as f64;
            bins[index].packets += count.packets as f64;
            bins[index].marks += count.marks as f64;
        }
        bins.retain(|bin| bin.packets > 0.0);
        for bin in &mut bins {
            bin.depth /= bin.packets;
        }
        bins
    }

    /// The curve that fits best, if there are marks.
    pub fn fit(&self, error: DepthError) -> Option<Curve> {
        if self.total().marks == 0 {
            return None;
        }
        let bins = self.bins(STEPS);
        let deepest = self.deepest();
        let step = deepest / STEPS as f64;
        // A bin pools the depths of one step.
        let usual = error.usual.max(step).max(1.0);
        let error = DepthError { usual, largest: error.largest.max(usual) };
        let plausible = plausible_candidates(&bins, deepest, error);
        let (best, likelihood) = plausible
            .iter()
            .map(|candidate| (candidate, candidate.model.log_likelihood(&bins)))
            .max_by(|(_, one), (_, other)| one.total_cmp(other))?;

        // One parameter's best value, and its range over the curves that are not ruled out.
        let interval = |parameter: fn(&Model) -> f64| {
            let values = plausible.iter().map(|candidate| parameter(&candidate.model));
            Interval {
                low: values.clone().fold(f64::MAX, f64::min),
                best: parameter(&best.model),
                high: values.fold(0.0, f64::max),
            }
        };
        let kmin = widened(interval(|model| model.kmin), step, usual);
        let mut kmax = widened(interval(|model| model.kmax), step, usual);
        let mut pmax = with_counting_error(interval(|model| model.pmax), best.marks_on_ramp);
        if kmax.high > deepest {
            kmax.high = f64::INFINITY;
            pmax.high = 1.0;
        }
        Some(Curve {
            kmin,
            kmax,
            pmax,
            likelihood,
            misfit: best.model.misfit(&bins),
        })
    }
}

/// Tries every Kmin on a grid up to the deepest queue, with every Kmax that is no lower. Returns those
/// that are not ruled out.
fn plausible_candidates(bins: &[Bin], deepest: f64, error: DepthError) -> Vec<Candidate> {
    let step = deepest / STEPS as f64;
    let mut grid: Vec<_> = (0..=STEPS).map(|nth| nth as f64 * step).collect();
    // One more Kmax stands for any that was not reached.
    grid.push(deepest + error.largest);
    let mut candidates = Vec::new();
    for nth in 0..=STEPS {
        for &kmax in &grid[nth..] {
            candidates.push(Candidate::new(grid[nth], kmax, error, bins));
        }
    }
    let likelihoods = candidates.iter().map(|candidate| candidate.lenient_likelihood);
    let highest = likelihoods.fold(f64::MIN, f64::max);
    candidates.retain(|candidate| candidate.lenient_likelihood >= highest - PLAUSIBLE);
    candidates
}

/// Widens a threshold's interval by the grid's `step`, since the truth may lie between two places, and
/// to at least the `usual_error` on each side.
fn widened(threshold: Interval, step: f64, usual_error: f64) -> Interval {
    let Interval { low, best, high } = threshold;
    Interval {
        low: (low - step).min(best - usual_error).max(0.0),
        best,
        high: (high + step).max(best + usual_error),
    }
}

/// Widens Pmax's interval to the error of a count of this many marks.
fn with_counting_error(pmax: Interval, marks: f64) -> Interval {
    let relative_error = (2.0 * PLAUSIBLE / marks.max(1.0)).sqrt();
    Interval {
        low: pmax.low.min(pmax.best * (1.0 - relative_error)).max(0.0),
        best: pmax.best,
        high: pmax.high.max(pmax.best * (1.0 + relative_error)).min(1.0),
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const KMIN: f64 = 100e3;
    const KMAX: f64 = 400e3;
    const PMAX: f64 = 0.05;
    const FRAME: f64 = 2000.0;
    const ONE_FRAME: DepthError = DepthError { usual: FRAME, largest: FRAME };

    /// Fills a queue to `deepest` 200 times, and marks each packet with the `chance` of its depth.
    fn marks(deepest: u64, seed: u64, chance: impl Fn(f64) -> f64) -> MarksByDepth {
        let mut marks = MarksByDepth::default();
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        for _ in 0..200 {
            for depth in (0..deepest).step_by(FRAME as usize) {
                marks.add(depth, rng.random_bool(chance(depth as f64)));
            }
        }
        marks
    }

    fn wred(depth: f64) -> f64 {
        if depth > KMAX {
            1.0
        } else {
            (PMAX * (depth - KMIN) / (KMAX - KMIN)).max(0.0)
        }
    }

    #[test]
    fn the_intervals_hold_the_true_curve() {
        for seed in 0..10 {
            let marks = marks(520_000, seed, wred);
            let curve = marks.fit(ONE_FRAME).unwrap();
            for (interval, truth) in [(curve.kmin, KMIN), (curve.kmax, KMAX), (curve.pmax, PMAX)] {
                assert!((interval.low..interval.high).contains(&truth), "{curve:?}");
                assert!(interval.high - interval.low < 0.7 * truth, "{curve:?}");
            }
            assert!(curve.misfit < 0.01, "{curve:?}");
            assert_eq!(marks.saturation(), Some(KMAX + FRAME));
        }
    }

    #[test]
    fn what_is_not_reached_or_not_wred_is_said_to_be_so() {
        let below_kmax = marks(300_000, 1, wred);
        assert_eq!(below_kmax.fit(ONE_FRAME).unwrap().kmax.high, f64::INFINITY);
        assert_eq!(below_kmax.saturation(), None);

        let below_kmin = marks(90_000, 1, wred);
        assert!(below_kmin.fit(ONE_FRAME).is_none());

        let hump = |depth| if (100e3..200e3).contains(&depth) { 0.9 } else { 0.1 };
        assert!(marks(400_000, 1, hump).fit(ONE_FRAME).unwrap().misfit > 0.1);
    }
}
