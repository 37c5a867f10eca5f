//! `nic.deny`, beyond what the generated scenarios of `physics` cover.

use xroce_fabric::scenario::Source;
use xroce_fabric::{PathProfile, Scenario};

use crate::fabrics::{run_source, share};

const TWO_PLANES: &str = "duration = '200 us'
    topology = { leaves = 2, spines = 2, hosts_per_leaf = 1, planes = 2 }
    switch.lldp = false
    nic = { routing = 'srv6', deny = ['plane1', 'spine1p2'] }
    flow = { from = 'h1', to = 'h2', type = 'mrc' }";

#[test]
fn mrc_keeps_to_the_one_way_that_is_left() {
    for routing in ["nic.routing=srv6", "nic.routing=srv6-planned"] {
        let result = run_source(Source::new("", TWO_PLANES), "1", &[routing]);
        let mut used = Vec::from_iter(result.ports.iter().map(|port| &*port.switch));
        used.dedup();
        assert_eq!(used, ["leaf1p2", "leaf2p2", "spine2p2"], "{routing}");
        assert!(share(&result, 0, 100.0) > 0.9, "{routing}: {:?}", result.groups);
    }
}

#[test]
fn a_flow_without_a_way_is_refused() {
    let error = Scenario::read(&Source::new("a.toml", TWO_PLANES.replace("'mrc'", "'rc'")));
    let error = error.unwrap_err().to_string();
    assert!(error.contains("line 4: nic.deny leaves no path from h1 to h2"), "{error}");
}

#[test]
fn the_profile_for_a_labs_host_has_the_denials() {
    let case = &Scenario::read(&Source::new("", TWO_PLANES)).unwrap().cases[0];
    let profile = PathProfile::read(&Source::new("", case.profile_text(0).unwrap())).unwrap();
    let evs = profile.evs(case.host("h2").unwrap().1, 2).unwrap();
    assert_eq!(Vec::from_iter(evs.iter().map(|ev| ev.denied)), [true, true, true, false]);
}
