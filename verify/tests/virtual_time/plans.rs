//! Plan files, and SONiC's `config_db.json`.

use xroce_fabric::scenario::Source;
use xroce_verify::report::Verdict::{Fail, Pass, Skipped};
use xroce_verify::sim::Model;
use xroce_verify::{Plan, PlanSource};

use crate::rig::Run;

const CONFIG_DB: &str = include_str!("config_db.json");

fn of_file(text: &str) -> Result<String, String> {
    let mut source = PlanSource::default();
    source.file = Some(Source::new("plan.toml", text));
    Plan::read(&source).map(|plan| plan.to_string()).map_err(|error| format!("{error:#}"))
}

fn of_config_db(text: &str, port: Option<&str>) -> Result<String, String> {
    let mut source = PlanSource::default();
    source.config_db = Some((Source::new("config_db.json", text), port.map(String::from)));
    Plan::read(&source).map(|plan| plan.to_string()).map_err(|error| format!("{error:#}"))
}

#[test]
fn a_ports_tables_become_a_plan_in_either_style() {
    let new = of_config_db(CONFIG_DB, Some("ETP3")).unwrap();
    let common = "pfc = \"3,4\"\necn.priorities = \"3,4\"\necn.kmin = \"50 KB\"\necn.kmax = \"200 KB\"\necn.pmax = \"20%\"\n";
    let rest = "watchdog.detection = \"200 ms\"\nwatchdog.restoration = \"200 ms\"\nwatchdog.poll = \"100 ms\"\n\
        watchdog.action = \"drop\"\ntrimming.enabled = true\ntrimming.trimmable = 10\ntrimming.dscp = \"48\"\ntrimming.size = 160\n";
    assert!(
        new.contains("port = \"Ethernet8\"") && new.ends_with(&format!("{common}{rest}")),
        "{new}"
    );
    let old = of_config_db(CONFIG_DB, Some("Ethernet4")).unwrap();
    assert!(old.ends_with(common) && old.lines().nth(2) == new.lines().nth(2), "{old}");
    assert_eq!(of_file(&new), Ok(new));
}

#[test]
fn a_switch_is_held_against_its_config_db() {
    let plan = of_config_db(CONFIG_DB, Some("Ethernet8"))
        .unwrap()
        .replace(" = ", "=")
        .replace("0 ", "0")
        .replace('\n', " ");
    let map = plan.split(' ').find(|it| it.starts_with("priority_map")).unwrap();
    let switch = format!(
        "switch.{map} nic.{map} switch.pfc.priorities=3,4 nic.pfc=3,4 switch.ecn.priorities=3,4 switch.trimming.last_hop_dscp=48"
    );
    let run = || Run::new("correct", Model::Virtual).without_plan().plan(plan.trim()).set(&switch);
    let found = run().go();
    assert_eq!((found.0.verdict, found.with_verdict(Skipped)), (Pass, vec!["ecmp"]), "{found}");
    assert!(found.0.plan.contains("dscp = 3\n"), "{}", found.0.plan);
    assert_eq!(found.check("ecn-marking").confirm.nxos[1], "show queuing interface Ethernet8");
    run().set("switch.ecn.priorities=3").only("classification").go().has(
        "classification",
        Fail,
        "DSCP 4 should be marked",
    );
}

#[test]
fn a_wrong_plan_is_refused_with_its_place_and_the_fix() {
    for (text, problem) in [
        ("dscp = 64", "plan.toml, line 1: dscp: use a number from 0 up to the limit of 63"),
        ("\n[ecn]\nkmn = 1", "line 3: ecn.kmn is not a known key"),
        ("ecn = { kmin = '2 MB', kmax = '1 MB' }", "kmax is below kmin"),
        ("dscp = 26\npriority_map = 'sonic'\npfc = [3, 4]", "RoCE would have priority 1"),
        ("dscp = 26\npriority = 4\npriority_map = 'shift'", "in priority 3, not 4"),
        ("watchdog.detection = '1 h'", "watchdog.detection"),
        ("srv6.paths = ['10.0.0.1']", "a uSID path is an IPv6 address"),
        ("mtu = 92160", "line 1: mtu: use a number from 68"),
        ("mtu = { 8 = 1500 }", "mtu.8 is not a known key"),
        ("weights = [1, 2]", "weights: give eight weights"),
        ("format_version = 2", "needs a newer xroce"),
    ] {
        let error = of_file(text).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
    for (text, port, problem) in [
        (
            CONFIG_DB,
            None,
            "--port. Those with QoS settings include Ethernet0, Ethernet4, Ethernet8",
        ),
        (CONFIG_DB, Some("Ethernet12"), "--port"),
        ("{}", None, "config qos reload"),
        ("PORT:", None, "is not JSON"),
        (
            &CONFIG_DB.replace("\"LAB_LOSSLESS\": {", "\"X\": {"),
            Some("etp3"),
            "which WRED_PROFILE lacks",
        ),
        (&CONFIG_DB.replace("50000", "many"), Some("etp3"), "config_db.json: ecn.kmin"),
    ] {
        let error = of_config_db(text, port).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn what_the_plan_turns_off_is_skipped() {
    for (case, plan, skipped) in [
        (
            "pfc-off",
            "pfc=none",
            "pfc-lossless pfc-honoured pfc-isolation ecn-before-pfc pfc-watchdog ecmp",
        ),
        ("no-ecn", "ecn.priorities=none", "ecn-marking ecn-curve cnp ecn-before-pfc fairness ecmp"),
    ] {
        let found = Run::new(case, Model::Virtual).plan(plan).go();
        assert_eq!(found.with_verdict(Skipped).join(" "), skipped, "{found}");
        assert!(found.with_verdict(Fail).is_empty(), "{found}");
        let run = Run::new("correct", Model::Virtual).plan(plan).only("classification");
        run.go().has("classification", Fail, "should");
    }
}

#[test]
fn mtus_and_weights_read_back() {
    let text =
        "mtu = { default = 1500, 3 = 9216 }\nweights = [1, 1, 1, 4, 1, 1, 'strict', 'strict']";
    let written = of_file(text).unwrap();
    let lines = "weights = \"1,1,1,4,1,1,strict,strict\"\nmtu.default = 1500\nmtu.3 = 9216\n";
    assert!(written.ends_with(lines), "{written}");
    assert_eq!(of_file(&written), Ok(written));
}
