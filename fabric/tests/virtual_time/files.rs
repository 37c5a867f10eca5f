//! Scenario files as people type them.

use xroce_fabric::Scenario;
use xroce_fabric::scenario::{BUILT_IN, PathProfile, Source};
use xroce_fabric::switch::Thresholds;

const PLAIN: &str = r#"duration = "1.5 ms"
[topology]
hosts_per_leaf = 3
rate = "100G"
[switch]
load_balancing = "ecmp-qp" # don't hash the "label
ecn = { kmin = "150KB", kmax = "1 MiB", pmax = "5%", last_hop = false }
[nic.dcqcn]
rpg_ai_rate = 10
[[flow]]
from = "h1-h2"
to = "h3"
"#;

fn read(text: &str) -> Result<Scenario, String> {
    Scenario::read(&Source::new("a.toml", text)).map_err(|error| error.to_string())
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(ToString::to_string).collect()
}

#[test]
fn every_way_of_typing_it_gives_the_same_scenario() {
    let plain = read(PLAIN).unwrap();
    assert_eq!(plain.cases[0].duration, 1_500_000);
    assert_eq!(
        plain.cases[0].policy.ecn.unwrap().thresholds,
        Some(Thresholds { kmin: 150_000, kmax: 1 << 20 })
    );
    let changes = [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("duration", "\u{feff}duration"),
        ("100G", "100 Gbps"),
        ("100G", "100gbit"),
        ("\"150KB\"", "150_000"),
        ("1.5 ms", "1500us"),
        ("\"5%\"", "0.05"),
        ("\"h1-h2\"", "['h1', 'h2']"),
        ("= 3", "= '3'"),
        ("= 3", "= '0x3'"),
        ("= 3", "= 0X3"),
        ("= false", "= 0"),
        ("= false", "= 'Off'"),
        ("[[flow]]", "[flow]"),
        ("hosts_per_leaf", "hosts-per-leaf"),
    ];
    let changed = changes.map(|(from, to)| PLAIN.replace(from, to));
    for text in changed
        .into_iter()
        .chain([PLAIN.to_uppercase(), PLAIN.to_lowercase()])
    {
        assert_eq!(read(&text).as_ref(), Ok(&plain), "{text}");
    }
}

#[test]
fn a_mistake_gets_its_line_and_its_cause() {
    for (from, to, expected) in [
        (
            "rate =",
            "speed =",
            "line 4: topology.speed is not a known key: here there are cores, delay,",
        ),
        ("kmin", "k_min", "line 7: switch.ecn.k_min is not a known key"),
        ("[switch]", "[swich]", "line 5: swich is not a known key"),
        ("kmin", "k_min", "Did you mean kmin?"),
        (
            "rpg_ai_rate = 10",
            "rpg_min_rate = 9\nrpg_max_rate = 8",
            "line 10: rpg_min_rate is above",
        ),
        ("rpg_ai_rate", "ai", "line 9: DCQCN has no parameter \"ai\""),
        ("\"100G\"", "100G", "needs straight quotes"),
        ("rate = ", "rate =\u{a0}", "It has a no-break space"),
        ("\"100G\"", "100", "line 4: topology.rate: \"100\" needs a unit"),
        ("100G", "100 GB/s", "line 4: topology.rate: \"100 GB/s\" looks like bytes"),
        ("150KB", "150.000", "line 7: switch.ecn.kmin: \"150.000\" could mean two things"),
        ("1 MiB", "1 KB", "line 7: kmax is below kmin"),
        ("= 3", "= 3\nleaves = 2", "line 4: these leaves have nothing to join them"),
        (
            "= 3",
            "= 3\nspines = 2\npods = 2\ncores = 3",
            "line 6: 3 cores cannot be shared out",
        ),
        (
            "= 3",
            "= 99999999999999999999",
            "line 3: topology.hosts_per_leaf: use a number from 1 up to the limit of 250",
        ),
        (
            "= 3",
            "= 250\nleaves = 500\nspines = 1",
            "line 4: this makes 125000 hosts, and the limit is 8192",
        ),
        ("\"h3\"", "\"h4\"", "line 12: flow.to: there is no host \"h4\""),
        (
            "\"h3\"",
            "\"h3\"\n[[fault]]\nlink = \"h1-h2\"\ndown = true",
            "line 14: fault.link: no cable joins these two",
        ),
        (
            "duration",
            "format_version = 2\nduration",
            "line 1: format_version: this xroce reads version 1",
        ),
        (
            "\"h3\"",
            "\"h3\"\n[[fault]]\nlink = 'h1'\nrate = '400G'",
            "line 15: a fault can only slow",
        ),
        (
            "\"h3\"",
            "\"h3\"\n[[fault]]\nlink = 'h1'\nloss = '1%'\nstart = '5s'",
            "line 16: the fault must start before the duration",
        ),
        ("ecn = {", "buffer = '100KB'\necn = {", "no queue can reach kmin"),
        ("ecn = {", "pfc.xoff = '1GB'\necn = {", "no port can reach xoff"),
        (
            "ecn = {",
            "fast_cnp = true\n# {",
            "line 7: a Fast CNP takes the place of a mark",
        ),
        ("rate", "RATE = '1G'\nrate", "line 5: rate is given twice"),
    ] {
        let error = read(&PLAIN.replacen(from, to, 1).replace('\n', "\r\n")).unwrap_err();
        assert!(error.starts_with("a.toml, line ") && error.contains(expected), "{error}");
    }
}

/// The number of each line that an error names, in its order.
fn lines_of(error: &str) -> Vec<usize> {
    let number = |line: &str| line.strip_prefix("a.toml, line ")?.split(':').next()?.parse().ok();
    error
        .lines()
        .map(|line| number(line).unwrap_or_else(|| panic!("{error}")))
        .collect()
}

/// A valid scenario with its tables out of the usual order. Beside some lines is a wrong one that
/// could stand there.
const RIGHT_AND_WRONG: [(&str, Option<&str>); 34] = [
    ("duration = '50 ms'", Some("duration = '50'")),
    ("seeds = 2", Some("seeds = 0")),
    ("[[fault]]", None),
    ("link = 'h3-leaf1'", Some("link = 'h3-h1'")),
    ("start = '30 ms'", Some("start = '30 m'")),
    ("rate = '200G'", Some("rate = '25 GB/S'")),
    ("[[flow]]", None),
    ("to = 'h3'", Some("to = 'h4'")),
    ("from = 'h1'", Some("from = 'one'")),
    ("start = '20 ms'", Some("start = 'soon'")),
    ("size = '64K'", Some("size = '3 GiB'")),
    ("[[flow]]", None),
    ("from = 'h2'", None),
    ("to = 'h3'", Some("too = 'h3'")),
    ("[[override]]", None),
    ("switch = 'leaf1'", Some("switch = 'leaf9'")),
    ("alpha = 2", Some("alpha = 0")),
    ("[nic]", None),
    ("routing = 'structured'", Some("routing = 'best'")),
    ("dcqcn.rpg_ai_rate = '1G'", Some("dcqcn.rpg_ai_rate = '1 ms'")),
    ("dcqcn.rpg_gd = 11", Some("dcqcn.gd = 11")),
    ("mrc.mpr = 4", Some("mrc.mpr = 0")),
    ("[switch]", None),
    ("load_balancing = 'structured'", Some("load_balancing = 'structure'")),
    ("buffer = '100 MB'", Some("buffer = '100.000'")),
    ("pfc.xoff = '50 MB'", Some("pfc.xoff = 'much'")),
    ("pfc.xon = '40 MB'", None),
    ("[switch.ecn]", None),
    ("pmax = '5%'", Some("pmax = 5")),
    ("kmin = '100 KB'", None),
    ("kmax = '1 MB'", Some("kmax = '1 KB'")),
    ("[topology]", None),
    ("rate = '400G'", Some("rate = 400")),
    ("hosts_per_leaf = 3", None),
];

#[test]
fn any_mistakes_come_all_at_once_in_the_order_of_their_lines() {
    let with_wrong = |wrong: &[usize]| {
        let mut text = String::new();
        for (number, (right, mistake)) in (1..).zip(RIGHT_AND_WRONG) {
            text += mistake.filter(|_| wrong.contains(&number)).unwrap_or(right);
            text += "\n";
        }
        // What the cases share is said once.
        read(&(text + "[[case]]\n[[case]]"))
    };
    with_wrong(&[]).unwrap();
    let numbered = (1..).zip(RIGHT_AND_WRONG);
    let all: Vec<usize> = numbered
        .filter_map(|(number, (_, wrong))| wrong.map(|_| number))
        .collect();
    // All the mistakes together, each alone, and each pair.
    let mut sets = vec![all.clone()];
    for (nth, first) in all.iter().enumerate() {
        sets.push(vec![*first]);
        sets.extend(all[nth + 1..].iter().map(|second| vec![*first, *second]));
    }
    for wrong in sets {
        let error = with_wrong(&wrong).unwrap_err();
        assert_eq!(lines_of(&error), wrong, "{error}");
    }
}

#[test]
fn a_wrong_layout_is_not_blamed_on_the_tables_that_name_its_hosts() {
    for wrong in ["hosts_per_leaf = 'x'", "host_per_leaf = 3", "hosts_per_leaf = 251"] {
        let text = PLAIN.replace("hosts_per_leaf = 3", wrong) + "qps = 0";
        assert_eq!(lines_of(&read(&text).unwrap_err()), [3, 13], "{wrong}");
    }
}

#[test]
fn every_line_that_is_not_toml_is_named() {
    let text = PLAIN
        .replace("\"1.5 ms\"", "1.5 ms")
        .replace("\"100G\"", "100G")
        .replace("\"h3\"", "h3");
    assert_eq!(lines_of(&read(&text).unwrap_err()), [1, 4, 12]);
    let unclosed = PLAIN.replace("= 3", "= [3");
    assert_eq!(lines_of(&read(&unclosed).unwrap_err()), [4]);
}

#[test]
fn a_path_profiles_mistakes_come_all_at_once_too() {
    let text = "mode = 'ecmp'\ncolour = 1\n\
                [[path]]\nports = [1, 'x']\nplane = 0\n\
                [[path]]\n\
                [mrc]\nmpr = 0";
    let error = PathProfile::read(&Source::new("a.toml", text)).unwrap_err();
    assert_eq!(lines_of(&error.to_string()), [2, 4, 5, 6, 8], "{error}");
}

#[test]
fn a_long_list_of_mistakes_says_that_it_is_cut() {
    let error = read(&String::from_iter((0..80).map(|nth| format!("key{nth} = 1\n")))).unwrap_err();
    let (listed, last) = error.rsplit_once('\n').unwrap();
    assert_eq!(lines_of(listed), Vec::from_iter(1..=50));
    assert_eq!(last, "These are only the first 50 mistakes");
}

#[test]
fn an_error_spells_out_the_escapes_in_names() {
    let mut source = Source::new("\x1b[2J\n.toml", PLAIN);
    source.case = Some("\x1b[H".into());
    let errors = [Source::open(&source.name).err(), Scenario::read(&source).err()];
    let [file, case] = errors.map(|error| error.unwrap().to_string());
    assert!(file.starts_with(r"\u{1b}[2J\n.toml: cannot read it"), "{file:?}");
    assert!(case.starts_with(r"--case \u{1b}[H: "), "{case:?}");
}

#[test]
fn a_sweep_skips_only_the_combinations_that_cannot_run() {
    let sweep = |sweeps: &[&str]| {
        let mut source = Source::new("a.toml", PLAIN);
        source.sweeps = strings(sweeps);
        Scenario::read(&source).map_err(|error| error.to_string())
    };
    let marking = sweep(&["switch.ecn.kmin=10KB,400KB", "switch.ecn.kmax=200KB,1MB"]).unwrap();
    assert_eq!(
        Vec::from_iter(marking.cases.iter().map(|case| &case.name)),
        ["kmin=10KB, kmax=200KB", "kmin=10KB, kmax=1MB", "kmin=400KB, kmax=1MB"]
    );
    assert_eq!(
        Vec::from_iter(marking.skipped.iter().map(ToString::to_string)),
        ["skipped kmin=400KB, kmax=200KB: kmax is below kmin: it must be at least as large"]
    );
    let hosts = sweep(&["topology.hosts_per_leaf=3,4", "flow.to=h3,h4"]).unwrap();
    assert_eq!(hosts.cases.len(), 3);
    assert_eq!(hosts.skipped[0].name, "hosts_per_leaf=3, to=h4");
    assert!(sweep(&["flow.to=h3,h4"]).unwrap_err().contains("no host \"h4\""));
    let all_impossible = sweep(&["switch.ecn.kmin=2MB,3MB"]).unwrap_err();
    assert!(all_impossible.contains("kmax is below kmin"));
    for mistyped in ["nic.mrc.mpr=8,x", "nic.dcqcn.rpg_gd=11,x", "switch.pfc=true,x"] {
        assert!(sweep(&[mistyped]).unwrap_err().starts_with("--sweep"), "{mistyped}");
    }
}

#[test]
fn cases_and_settings_change_only_what_they_name() {
    let mut source = Source::new(
        "a.toml",
        format!("{PLAIN}[[case]]\n[[case]]\nname = 'Two'\nswitch.ecn.kmin = '1 KB'"),
    );
    source.settings = vec!["switch.ecn.pmax=50%".into()];
    let scenario = Scenario::read(&source).unwrap();
    let marking = |scenario: &Scenario| {
        let ecns = scenario.cases.iter().flat_map(|case| case.policy.ecn);
        let kmin_and_pmax = ecns.map(|ecn| (ecn.thresholds.unwrap().kmin, ecn.pmax));
        kmin_and_pmax.collect::<Vec<_>>()
    };
    assert_eq!(marking(&scenario), [(150_000, 0.5), (1000, 0.5)]);
    // This Kmax is below the first case's Kmin, which is no reason to refuse the second.
    source.settings.push("switch.ecn.kmax=2KB".into());
    assert!(Scenario::read(&source).is_err());
    source.case = Some("two".into());
    assert_eq!(marking(&Scenario::read(&source).unwrap()), [(1000, 0.5)]);
}

#[test]
fn the_built_in_scenarios_and_the_manuals_example_are_valid() {
    let (_, from_example_on) = include_str!("../../../docs/scenarios.md")
        .split_once("```toml")
        .unwrap();
    let (example, _) = from_example_on.split_once("```").unwrap();
    for text in BUILT_IN.iter().map(|(_, text)| *text).chain([example]) {
        let cases = read(text).unwrap().cases;
        assert!(cases.iter().all(|case| case.has_flows() || case.probes()));
    }
}

#[test]
fn a_sweep_makes_a_case_of_each_combination_unless_its_key_is_set() {
    let text = format!(
        "{PLAIN}[sweep]\nflow.qps = [1, 2]\n[[case]]\nname = 'a'\nsweep.topology.rate = ['25G', '50G']"
    );
    let names = |settings: &[&str], sweeps: &[&str]| {
        let mut source = Source::new("a.toml", &text);
        source.settings = strings(settings);
        source.sweeps = strings(sweeps);
        match Scenario::read(&source) {
            Ok(scenario) => {
                Vec::from_iter(scenario.cases.into_iter().map(|case| case.name)).join("; ")
            }
            Err(error) => error.to_string(),
        }
    };
    assert_eq!(
        names(&[], &[]),
        "a, rate=25G, qps=1; a, rate=25G, qps=2; a, rate=50G, qps=1; a, rate=50G, qps=2"
    );
    assert_eq!(names(&["topology.rate=10G"], &["flow.qps=3,4"]), "a, qps=3; a, qps=4");
    assert!(names(&[], &["flow.qps=1,2", "flow.qps=4"]).contains("swept twice"));
    let sizes: Vec<_> = (1..100).map(|size| size.to_string()).collect();
    let many = format!("flow.size={}", sizes.join(","));
    for (sweep, error) in [
        ("seed=1,2", "set seeds"),
        ("flow.qps=1,x", "flow.qps"),
        ("flow.qbs=1,2", "not a known key"),
        (&many, "limit of 256"),
    ] {
        let found = names(&[], &[sweep]);
        assert!(found.starts_with("--sweep") || found.starts_with("a.toml, line"), "{found}");
        assert!(found.contains(error), "{found}");
    }
}
