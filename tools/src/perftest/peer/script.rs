//! The order of the handshake's steps after the opening, which differs for each of perftest's
//! tools.

use crate::perftest::Verb;
use crate::perftest::settings::{Length, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Exchanges every QP's key. The first time, that connects them.
    Keys,
    /// Exchanges the first QP's key, to keep the ends in step.
    Barrier,
    /// The same, but frames wait in the ring meanwhile, so that none slips past the workload.
    Start,
    /// Runs one size.
    Traffic,
    /// Exchanges perftest's five numbers.
    Report,
    /// Exchanges all that two xroce ends measured.
    Outcomes,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Script {
    pub before: Vec<Step>,
    pub each_size: Vec<Step>,
    pub after: Vec<Step>,
}

impl Script {
    pub fn with_xroce() -> Self {
        let each_size = vec![Step::Start, Step::Traffic, Step::Outcomes];
        Self { before: vec![Step::Keys], each_size, after: vec![Step::Barrier] }
    }

    pub fn with_perftest(settings: &Settings) -> Self {
        use Step::{Barrier as S, Keys as A, Report as R, Traffic as T};
        let flags = &settings.flags;
        let (all, both, immediate) = (flags.all, flags.bidirectional, flags.write_with_imm);
        let counted = matches!(settings.length, Length::Messages(_));
        let when = |condition: bool, step| condition.then_some(step);
        let steps = |steps: &[Option<Step>]| steps.iter().flatten().copied().collect();
        let (before, each_size, after) = match (settings.test.verb, settings.test.latency) {
            (Verb::Send, true) => (vec![A, S, A], vec![S, T], vec![S]),
            (Verb::Write, true) => {
                (vec![S, A, A, S], steps(&[when(immediate, S), Some(T)]), vec![])
            }
            (_, true) => (vec![S, A, A, S], vec![T], vec![S]),
            (Verb::Send, _) => (
                vec![A, S, A],
                steps(&[Some(S), Some(T), when(both && counted, R), when(all, S)]),
                vec![S],
            ),
            _ if immediate => (
                vec![A, A, S],
                steps(&[Some(S), Some(T), when(all, S), when(both && counted, R)]),
                vec![S],
            ),
            _ if both && !flags.infinite => {
                (vec![A, A, S], steps(&[Some(S), Some(T), when(all, S), Some(R)]), vec![S])
            }
            _ => (vec![A, A, S], vec![T], vec![S, R, S]),
        };
        Self { before, each_size, after }
    }
}
