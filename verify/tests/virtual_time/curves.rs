//! `ecn-curve` on correct switches whose curves are hard to read from delays.

use xroce_verify::report::Verdict::{Fail, Pass};
use xroce_verify::sim::Model;

use crate::rig::{Found, Run, ideal_nic};

/// A WRED curve, with its thresholds in bytes.
#[derive(Clone, Copy)]
struct Wred {
    kmin: f64,
    kmax: f64,
    pmax: f64,
}

/// `ecn-curve` without holds at 10 Gb/s, on a switch that has the planned curve.
fn from_delays(Wred { kmin, kmax, pmax }: Wred, model: Model) -> Run {
    Run::new("correct", model)
        .set("topology.rate=10G switch.buffer=16MB")
        .set(&format!("switch.ecn.kmin={kmin} switch.ecn.kmax={kmax} switch.ecn.pmax={pmax}"))
        .plan(&format!("ecn.kmin={kmin} ecn.kmax={kmax} ecn.pmax={pmax}"))
        .only("ecn-curve")
        .trial_ms(10)
        .with(|run| run.options.may_pause = false)
}

#[track_caller]
fn assert_intervals_hold(found: &Found, truth: Wred) {
    let values = [
        ("kmin", "_bytes", truth.kmin),
        ("kmax", "_bytes", truth.kmax),
        ("pmax", "", truth.pmax),
    ];
    for (name, unit, value) in values {
        let low = found.number("ecn-curve", &format!("{name}_low{unit}"));
        // An interval may have no upper limit.
        let high = found.check("ecn-curve").numbers.get(&format!("{name}_high{unit}"));
        let high = high.map_or(f64::INFINITY, |high| high.as_f64().unwrap());
        assert!((low..=high).contains(&value), "{name}: {found}");
    }
}

#[test]
fn many_senders_read_the_same_curve_as_two() {
    let truth = Wred { kmin: 50e3, kmax: 200e3, pmax: 0.2 };
    let hosts = ["h1", "h2", "h3", "h4", "h5", "h6", "h7", "h8", "h9"];
    for senders in [2, 4, 8] {
        let run = from_delays(truth, Model::Virtual).set("topology.hosts_per_leaf=9");
        let found = run.between(&hosts[..=senders]).go();
        found.has("ecn-curve", Pass, "");
        assert!(found.findings.is_empty(), "{found}");
        assert_intervals_hold(&found, truth);
        let error = found.number("ecn-curve", "kmax_bytes") - truth.kmax;
        assert!(error.abs() < found.number("ecn-curve", "resolution_bytes"), "{found}");
    }
}

#[test]
fn the_step_at_kmax_does_not_pass_for_a_shallow_or_narrow_ramp() {
    for (truth, marks_on) in [
        (Wred { kmin: 10e3, kmax: 40e3, pmax: 0.02 }, "dequeue"),
        (Wred { kmin: 72e3, kmax: 132e3, pmax: 0.01 }, "enqueue"),
        (Wred { kmin: 135e3, kmax: 150e3, pmax: 0.2 }, "enqueue"),
        (Wred { kmin: 135e3, kmax: 150e3, pmax: 0.2 }, "dequeue"),
    ] {
        for model in [Model::Virtual, ideal_nic()] {
            let found = from_delays(truth, model)
                .set(&format!("switch.ecn.mark={marks_on}"))
                .go();
            assert_ne!(found.check("ecn-curve").verdict, Fail, "{found}");
            assert_intervals_hold(&found, truth);
        }
    }
}
