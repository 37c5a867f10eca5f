//! Path profile files.

use xroce_fabric::PathProfile;
use xroce_fabric::scenario::Source;
use xroce_workload::path_report::describe_ev;

fn read(text: &str) -> Result<PathProfile, String> {
    PathProfile::read(&Source::new("p.toml", text)).map_err(|error| error.to_string())
}

/// The first profile in the manual.
fn example() -> &'static str {
    let (_, from_example_on) =
        include_str!("../../../docs/paths.md").split_once("```toml").unwrap();
    let (example, _) = from_example_on.split_once("```").unwrap();
    example
}

/// A profile's EVs to a peer, each as `EV@PLANE`.
fn paths(text: &str, peer: &str, planes: usize) -> Result<Vec<String>, String> {
    let evs = read(text)?
        .evs(peer.parse().unwrap(), planes)
        .map_err(|error| error.to_string())?;
    Ok(evs
        .iter()
        .map(|ev| format!("{}@{}", describe_ev(ev), ev.plane))
        .collect())
}

#[test]
fn the_manuals_example_gives_each_peer_its_paths_however_it_is_typed() {
    let windows = format!("\u{feff}{}", example().to_uppercase().replace('\n', "\r\n"));
    for text in [example(), &windows] {
        assert_eq!(
            paths(text, "10.0.2.7", 2).unwrap(),
            ["5f00:0:100:500:200:e001::@0", "5f00:0:100:600:200:e001::@0"]
        );
        let generated = paths(text, "10.0.3.1", 2).unwrap();
        assert_eq!(
            [&generated[0], &generated[7]],
            ["5f00:0:100:501:300:e001::@0", "5f00:0:100:504:300:e001::@1"]
        );
        assert!(
            paths(text, "10.0.4.1", 1)
                .unwrap_err()
                .contains("no path to 10.0.4.1")
        );
    }
}

#[test]
fn a_mistake_gets_its_line_and_its_cause() {
    for (text, expected) in [
        ("[[path]]\nports = [1]", "a profile needs a mode"),
        (
            "mode = 'ecmp'\n[[path]]\nusids = '5f00::'",
            "line 3: path.usids is not a known key",
        ),
        ("mode = 'ecmp'\n[[path]]\nports = [70000]", "line 3: path.ports: use a number"),
        (
            "mode = 'srv6'\n[[path]]\nusids = '10.0.0.1'",
            "line 3: path.usids: a uSID path is an IPv6 address",
        ),
        ("mode = 'srv6'\n[[path]]\nplane = 2", "needs either usids, or [[path.field]]"),
        (
            "mode = 'structured'\n[[path]]\nfield = [{ width = 4, mask = 0xff }]",
            "line 3: field 1 needs a width",
        ),
        (
            "mode = 'ecmp'\n[[path]]\nfield = [{ width = 17, mask = 1 }]",
            "an EV has 1 to 16",
        ),
        ("mode = 'srv6'\nblock = '5f00::/24'", "line 2: block: a uSID block is a /32"),
        ("mode = 'srv6'\nmrc.mpr = 99", "line 2: mpr: use a number from 1 to 32"),
        ("mode = 'ecmp'\nsrh = true", "line 2: an SRH needs uSID paths"),
        (
            "mode = 'ecmp'\n[[path]]\nports = [1]\ncount = 1",
            "line 4: count is for paths that are generated",
        ),
        (
            "mode = 'srv6'\nblock = '5f00:1::/32'\n[[path]]\nusids = '5f00:2:1::'",
            "line 2: the path 5f00:2:1:: is not in",
        ),
        ("format_version = 2", "needs a newer xroce"),
        ("format_version = 0", "there is no such version: write 1"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.starts_with("p.toml") && error.contains(expected), "{error}");
    }
}

#[test]
fn a_denial_holds_for_a_path_that_another_table_lists() {
    let profile =
        read("mode = 'ecmp'\n[[path]]\nports = [1, 2, 3]\n[[path]]\nports = [2]\ndenied = true");
    let evs = profile.unwrap().evs([10, 0, 0, 1].into(), 1).unwrap();
    assert_eq!(Vec::from_iter(evs.iter().map(|ev| ev.denied)), [false, true, false]);
}

#[test]
fn networks_come_with_the_most_specific_first() {
    let tables = ["", "to = '10.0.0.0/8'", "to = ['10.1.0.0/16', '10.1.2.3']", "to = '10.0.0.0/8'"];
    let text: String = tables.map(|to| format!("[[path]]\nports = [1]\n{to}\n")).concat();
    let networks = read(&format!("mode = 'ecmp'\n{text}")).unwrap().networks();
    let expected = ["10.1.2.3/32", "10.1.0.0/16", "10.0.0.0/8", "all"];
    assert_eq!(networks, expected.map(|network| network.parse().ok()));
}
