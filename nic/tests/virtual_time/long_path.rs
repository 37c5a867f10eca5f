//! A window that covers a long path: it fills the path, and bounds its queue.

use std::cell::Cell;
use std::rc::Rc;

use xroce_nic::*;

use crate::rig::{Net, SECOND, write};

const MILLISECOND: Nanos = 1_000_000;
const MESSAGE: usize = 1 << 16;
const LEAST: u32 = 128;

/// A path with one slow link.
#[derive(Clone, Copy, Debug)]
struct Line {
    round_trip: Nanos,
    /// The frames that the link sends in a round trip, and those that may wait for it.
    frames: u64,
    queue: u64,
}

/// What the last 30 of 60 round trips were like.
#[derive(Debug)]
struct Steady {
    /// Of the link's rate.
    share: f64,
    longest_queue: u64,
    resent: u64,
}

fn fill(qp_type: QpType, qps: usize, line: Line) -> Steady {
    let (round_trip, frame_time) = (line.round_trip, line.round_trip / line.frames);
    let (mut net, half) = (Net::new(0, false), 30 * round_trip);
    let (mut busy_until, longest) = (0, Rc::new(Cell::new(0)));
    let observed = longest.clone();
    net.ports[0].fabric = Box::new(move |now, _| {
        let waiting = Nanos::saturating_sub(busy_until, now) / frame_time;
        if now > half {
            observed.set(observed.get().max(waiting));
        }
        (waiting < line.queue).then(|| {
            busy_until = now.max(busy_until) + frame_time;
            busy_until - now + round_trip / 2
        })
    });
    net.ports[1].fabric = Box::new(move |_, _| Some(round_trip / 2));
    // As in the tools: the default, or three round trips.
    net.params[0].timeout = (14..).find(|power| 4096 << power >= 3 * round_trip).unwrap();
    net.mrc.config.mpr = 32;
    let (source, target) = (net.hosts[0].region(MESSAGE), net.hosts[1].region(MESSAGE));
    let qps = Vec::from_iter((0..qps).map(|_| net.connect(qp_type)[0]));
    let path = LongPath { round_trip, least: LEAST, most: 100_000 };
    net.hosts[0].engine.cover_round_trip(&qps, path).unwrap();

    let (mut messages, mut resent_before) = (0, 0);
    while net.now < 2 * half {
        for qp in &qps {
            while net.hosts[0].engine.send_room(*qp).unwrap() > 0 {
                net.hosts[0].post(*qp, 0, write(target.remote(0)), &[source.sge(0..MESSAGE)]);
            }
        }
        net.step();
        let statuses = net.hosts[0].statuses();
        assert!(statuses.iter().all(|(_, status)| *status == Status::Success));
        if net.now > half {
            messages += statuses.len() as u64;
        } else if !statuses.is_empty() {
            resent_before = net.hosts[0].count(Counter::TxRetransmitted);
        }
    }
    let packets = messages * (MESSAGE / net.mtu.bytes()) as u64;
    Steady {
        share: (packets * frame_time) as f64 / half as f64,
        longest_queue: longest.get(),
        resent: net.hosts[0].count(Counter::TxRetransmitted) - resent_before,
    }
}

#[test]
fn a_long_path_is_filled_with_one_round_trip_in_its_queue() {
    for (qp_type, qps) in [(QpType::Rc, 1), (QpType::Rc, 5), (QpType::Mrc, 1)] {
        for (round_trip, frames) in [(10 * MILLISECOND, 700), (SECOND / 20, 300)] {
            let line = Line { round_trip, frames, queue: u64::MAX };
            let steady = fill(qp_type, qps, line);
            let case = format!("{qps} of {qp_type}, {line:?}: {steady:?}");
            assert!((0.97..1.01).contains(&steady.share) && steady.resent == 0, "{case}");
            assert!(steady.longest_queue <= frames + u64::from(LEAST + LEAST / 2), "{case}");
        }
    }
}

#[test]
fn after_a_loss_its_queue_is_no_longer_than_a_short_paths() {
    for (round_trip, frames) in [(10 * MILLISECOND, 700), (SECOND / 20, 300)] {
        let line = Line { round_trip, frames, queue: u64::from(LEAST + LEAST / 2) };
        let steady = fill(QpType::Rc, 1, line);
        assert!(steady.share > 0.97 && steady.resent == 0, "{line:?}: {steady:?}");
    }
}
