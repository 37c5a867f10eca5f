//! Hosts with faults of their own, or with less to offer, on a correct switch.

use xroce_transport::Rate;
use xroce_verify::report::Verdict::{Fail, Inconclusive, Pass, Skipped};
use xroce_verify::sim::Model;

use crate::rig::{MILLISECOND, Run, correct, ideal_nic, physical};

/// The checks that can judge only if the senders fill a queue.
const CONGESTING_CHECKS: &str = "classification ecn-marking ecn-curve cnp pfc-lossless \
                                 pfc-isolation ecn-before-pfc fairness trimming";

/// The correct switch, between hosts with ideal NICs.
fn sound() -> Run {
    Run::new("correct", ideal_nic())
}

#[test]
fn a_slow_receiver_gets_the_blame_for_its_own_drops() {
    let slow = physical(|nic| nic.receive_rate = Some(Rate::from_gbps(5.0)));
    let found = sound().with_host("h3", slow).go();
    found
        .blames("h3", "does not keep up")
        .has("pfc-lossless", Inconclusive, "hosts dropped");
    let packets = found.check("ecn-marking").packets;
    assert!(packets.lost_in_fabric == 0 && found.packets.lost_at_receiver > 0, "{found}");
    Run::new("correct", slow).go().blames("h1", "does not keep up");
}

#[test]
fn a_slow_receiver_that_pauses_is_no_fault_of_the_switch_either() {
    correct()
        .set("nic.receive_rate=5G")
        .go()
        .blames("h3", "does not keep up");
}

#[test]
fn senders_too_slow_to_congest_prove_nothing_even_of_a_broken_switch() {
    for case in ["correct", "no-ecn", "pfc-off"] {
        let slow = physical(|nic| nic.send_rate = Some(Rate::from_gbps(8.0)));
        let run = Run::new(case, slow).only(CONGESTING_CHECKS);
        let found = run.go();
        found
            .blames("h1", "too slow to congest")
            .has("ecn-marking", Inconclusive, "Add a sender");
        assert_eq!(found.with_verdict(Inconclusive).len(), 9, "{found}");
    }
}

#[test]
fn a_sender_that_ignores_pauses_is_named() {
    let found = sound().with_host("h2", physical(|nic| nic.obeys_pauses = false)).go();
    found.blames("h2", "may ignore them").has(
        "pfc-lossless",
        Inconclusive,
        "h2 was not shown to stop",
    );
    assert!(found.number("pfc-lossless", "lost_in_fabric") > 0.0);
}

#[test]
fn a_nic_without_pause_counters_passes_and_fails_nothing_about_pfc() {
    let uncounting = physical(|nic| nic.counts_pauses = false);
    let found = Run::new("correct", uncounting).go();
    found.blames("h1", "no pause counters").has("ecn-marking", Pass, "");
    for check in ["classification", "pfc-lossless", "pfc-isolation", "ecn-before-pfc"] {
        found.has(check, Inconclusive, "");
    }
    assert!(
        !found.check("pfc-lossless").numbers.contains_key("pauses"),
        "a missing counter is not 0"
    );
    Run::new("pfc-off", uncounting)
        .only("pfc-lossless classification")
        .go()
        .blames("h2", "no pause counters");
}

#[test]
fn a_nic_without_pfc_on_the_priority_is_told_how_to_turn_it_on() {
    let found = sound().set("nic.pfc=[4]").go();
    found
        .blames("h1", "prio-pfc 3:on")
        .has("dcbx", Inconclusive, "the host is set wrongly");
    sound()
        .set("nic.priority_map=sonic")
        .only("pfc-lossless")
        .go()
        .blames("h1", "dscp-prio 26:3");
}

#[test]
fn counters_that_lag_are_waited_for() {
    let run = Run::new("correct", physical(|nic| nic.counter_lag = 1_000_000_000));
    run.only("pfc-lossless").go().has("pfc-lossless", Pass, "");
}

#[test]
fn a_gap_in_our_own_pauses_is_inconclusive() {
    let run = Run::new("pauses-ignored", Model::Virtual)
        .set("topology.rate=400G")
        .only("pfc-honoured");
    let found = run
        .with_host("h3", Model::Stalling(MILLISECOND / 10))
        .trial_ms(20)
        .go();
    found.blames("h3", "steadily").has(
        "pfc-honoured",
        Inconclusive,
        "a gap in our own pause frames",
    );
}

#[test]
fn one_sender_congests_by_a_pause_or_a_slower_port_or_not_at_all() {
    let alone = |case, model| Run::new(case, model).with_one_sender();
    let found = alone("correct", Model::Virtual)
        .only("ecn-marking ecn-curve cnp pfc-lossless pfc-isolation classification")
        .go();
    assert_eq!(found.passes().congestion.as_deref(), Some("pause"), "{found}");
    alone("no-ecn", Model::Virtual).only("ecn-marking").go().has(
        "ecn-marking",
        Fail,
        "congested but unmarked",
    );
    alone("cnp-behind-data", Model::Virtual)
        .only("cnp")
        .go()
        .has("cnp", Fail, "reverse traffic");

    let shaped = r#"fault=[{link="h3-leaf1",rate="10G"}]"#;
    let found = alone("correct", ideal_nic())
        .set(shaped)
        .only("ecn-marking pfc-lossless")
        .go();
    assert_eq!(found.passes().congestion.as_deref(), Some("slower port"), "{found}");

    let found = alone("no-ecn", ideal_nic()).go();
    found.has("ecn-marking", Inconclusive, "never congested").has(
        "fairness",
        Skipped,
        "two senders",
    );
    assert_eq!(found.congestion, None);
    assert_eq!(found.verdict, Inconclusive);
}

#[test]
fn a_check_that_cannot_run_is_skipped_unless_it_was_named() {
    sound()
        .only("path pfc-honoured")
        .go()
        .has("pfc-honoured", Inconclusive, "cannot send any");
    let run = correct().set("switch.lldp=false").without_plan();
    let found = run
        .with(|run| {
            run.options.all = false;
            run.options.may_pause = false;
        })
        .go();
    found.has("pfc-watchdog", Skipped, "only on request").has(
        "pfc-honoured",
        Skipped,
        "--no-pause",
    );
    found.has("dcbx", Skipped, "no LLDP");
    assert_eq!(found.verdict, Pass, "{found}");
}

#[test]
fn a_receiver_whose_pauses_trip_the_watchdog_fails_no_check() {
    for rate in ["20M", "10M", "5M"] {
        let run = || correct().slow(500).set(&format!("nic.receive_rate={rate}"));
        run()
            .only("pfc-lossless")
            .go()
            .has("pfc-lossless", Inconclusive, "PFC watchdog");
        run().go().blames("h3", "does not keep up");
    }
}

#[test]
fn a_receiver_that_ends_its_holds_late_does_not_bend_the_curve() {
    for stall in [10, 20, 40, 80] {
        let run = correct().slow(100).only("ecn-curve ecn-before-pfc");
        let found = run.with_host("h3", Model::Stalling(stall * MILLISECOND)).go();
        found.has("ecn-curve", Pass, "").has("ecn-before-pfc", Pass, "");
        for (name, truth) in [("kmin", 50e3), ("kmax", 200e3)] {
            let [low, high] = ["low", "high"]
                .map(|end| found.number("ecn-curve", &format!("{name}_{end}_bytes")));
            assert!((low..=high).contains(&truth), "{found}");
        }
    }
}

#[test]
fn a_receiver_that_stalls_does_not_bend_a_curve_that_is_read_from_delays() {
    let verdict = |stall: u64| {
        let run = correct().slow(100).only("ecn-curve");
        let run = run.with(|run| run.options.may_pause = false);
        let found = run.with_host("h3", Model::Stalling(stall * MILLISECOND)).go();
        found.check("ecn-curve").verdict
    };
    for stall in [20, 30, 40] {
        assert_eq!(verdict(stall), Pass, "{stall} ms");
    }
    // These are as long as whole surges.
    for stall in [46, 48, 52, 54, 78, 96] {
        assert_ne!(verdict(stall), Fail, "{stall} ms");
    }
}

#[test]
fn a_sender_that_gets_no_roce_packets_fails_nothing_on_the_way_back() {
    for (sender, words) in [("h1", "from h3 to h1"), ("h2", "from h3 to h2")] {
        let found = sound().with_host(sender, physical(|nic| nic.keeps_roce = true)).go();
        for check in ["path", "cnp", "fairness"] {
            found.has(check, Inconclusive, words);
        }
        assert_eq!(found.verdict, Inconclusive, "{found}");
    }
}

#[test]
fn senders_that_a_slower_port_pauses_even_alone_are_still_shown_to_stop() {
    for hosts in [&["h1", "h3"][..], &["h1", "h2", "h3"]] {
        let run = |case, model| {
            let run = Run::new(case, model).between(hosts).slow(500);
            run.fault("link='h3', rate='25M'").only("pfc-lossless").go()
        };
        let found = run("little-headroom", ideal_nic());
        found.has("pfc-lossless", Fail, "too little headroom");
        assert!(found.findings.is_empty(), "{found}");
        run("correct", physical(|nic| nic.obeys_pauses = false)).blames("h1", "may ignore them");
    }
}

#[test]
fn a_class_that_only_a_host_names_fails_no_switch_that_is_set_for_another() {
    for (settings, check, advice) in [
        ("nic.pfc=[4]", "pfc-lossless", "--dscp 26"),
        (
            "nic.pfc=[4] nic.priority_map='shift,26:4'",
            "pfc-lossless",
            "on priority 3, where h1 has it in 4",
        ),
        (
            "switch.priority_map=sonic nic.pfc=none switch.lldp=false",
            "ecn-marking",
            "--dscp 3",
        ),
    ] {
        let run = || sound().without_plan().set(settings);
        let found = run().go();
        found.has("classification", Inconclusive, advice);
        assert_eq!(found.verdict, Inconclusive, "{found}");
        run().only(check).go().has(check, Inconclusive, advice);
    }
    // Half a plan leaves the rest to the host.
    for (plan, settings) in [
        ("pfc=[3]", "switch.priority_map=sonic"),
        ("priority_map=shift", "nic.pfc=[4]"),
        ("dscp=26", "nic.pfc=[4] nic.priority_map='shift,26:4'"),
    ] {
        let found = sound().without_plan().plan(plan).set(settings).go();
        assert_eq!(found.verdict, Inconclusive, "{found}");
    }
}

#[test]
fn a_switch_with_no_better_class_fails_without_a_plan_too() {
    for (case, check) in [
        ("no-ecn", "ecn-marking"),
        ("pfc-off", "pfc-lossless"),
        ("little-headroom", "pfc-lossless"),
    ] {
        Run::new(case, ideal_nic())
            .without_plan()
            .only(check)
            .go()
            .has(check, Fail, "");
    }
}
