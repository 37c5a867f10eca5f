//! A window that covers a long path: it fills the path, and keeps its queue short.

use std::cell::Cell;
use std::rc::Rc;

use xroce_nic::*;

use crate::rig::{Net, SECOND, write};

const MILLISECOND: Nanos = 1_000_000;
const MESSAGE: usize = 1 << 16;
const LEAST: u32 = 128;

/// Sends for 60 round trips through a link that takes `frame_time` over each frame. Returns the share
/// of the link that the last 30 of them filled, and the most frames that waited for it.
fn fill(qp_type: QpType, qps: usize, round_trip: Nanos, frame_time: Nanos) -> (f64, u64) {
    let mut net = Net::new(0, false);
    let (mut busy_until, longest) = (0, Rc::new(Cell::new(0)));
    let queue = longest.clone();
    net.ports[0].fabric = Box::new(move |now, _| {
        busy_until = now.max(busy_until) + frame_time;
        queue.set(queue.get().max((busy_until - now) / frame_time));
        Some(busy_until - now + round_trip / 2)
    });
    net.ports[1].fabric = Box::new(move |_, _| Some(round_trip / 2));
    net.params[0].timeout = 17;
    net.mrc.config.mpr = 32;
    let (source, target) = (net.hosts[0].region(MESSAGE), net.hosts[1].region(MESSAGE));
    let qps = Vec::from_iter((0..qps).map(|_| net.connect(qp_type)[0]));
    let path = LongPath { round_trip, least: LEAST, most: 100_000 };
    net.hosts[0].engine.cover_round_trip(&qps, path).unwrap();

    let (half, mut messages) = (30 * round_trip, 0);
    while net.now < 2 * half {
        for qp in &qps {
            while net.hosts[0].engine.send_room(*qp).unwrap() > 0 {
                net.hosts[0].post(*qp, 0, write(target.remote(0)), &[source.sge(0..MESSAGE)]);
            }
        }
        net.step();
        let statuses = net.hosts[0].statuses();
        assert!(statuses.iter().all(|(_, status)| *status == Status::Success));
        messages += if net.now > half { statuses.len() as u64 } else { 0 };
    }
    assert_eq!(net.hosts[0].count(Counter::TxRetransmitted), 0);
    let packets = messages * (MESSAGE / net.mtu.bytes()) as u64;
    ((packets * frame_time) as f64 / half as f64, longest.get())
}

#[test]
fn a_long_path_is_filled_with_no_more_in_its_queue_than_a_short_one_has() {
    for (qp_type, qps) in [(QpType::Rc, 1), (QpType::Rc, 5), (QpType::Mrc, 1)] {
        for (round_trip, frames_on_the_path) in [(10 * MILLISECOND, 700), (SECOND / 20, 300)] {
            let (share, queue) = fill(qp_type, qps, round_trip, round_trip / frames_on_the_path);
            let case = format!("{qps} of {qp_type} at {round_trip} ns: {share}, {queue} frames");
            assert!((0.97..1.01).contains(&share), "{case}");
            assert!(queue <= u64::from(LEAST + LEAST / 2), "{case}");
        }
    }
}
