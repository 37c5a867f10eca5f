//! Swift on RC, against what its paper promises: short queues, full links and fair shares, without any
//! help from the switches.

use xroce_fabric::results::{CaseResult, Remark};
use xroce_fabric::scenario::Source;

use crate::fabrics::{assert_lossless, run_source, share};

/// The bytes that a link of 100 Gb/s carries in a microsecond.
const BYTES_PER_US: u64 = 12_500;

/// Runs `flows` on one switch of 100 Gb/s that does not mark, with h1 as the receiver.
fn run(cc: &str, hosts: usize, flows: &str, settings: &[&str]) -> CaseResult {
    let text = format!(
        "format_version = 1
         duration = '6 ms'
         topology = {{ leaves = 1, spines = 0, hosts_per_leaf = {hosts}, rate = '100G' }}
         switch = {{ buffer = '4 MB', ecn = false, pfc = {{ priorities = [3] }} }}
         nic.cc = '{cc}'
         {flows}"
    );
    run_source(Source::new("swift.toml", &text), "1", settings)
}

fn incast(cc: &str, senders: usize, settings: &[&str]) -> CaseResult {
    let hosts = senders + 1;
    run(cc, hosts, &format!("flow = [{{ from = 'h2-h{hosts}', to = 'h1' }}]"), settings)
}

fn peak_queue(result: &CaseResult) -> u64 {
    result.ports.iter().map(|port| port.peak_queue).max().unwrap()
}

/// Checks that the flows fill the receiver's link with no loss and no pause, and that Jain's index of
/// their shares is above `fairness`.
#[track_caller]
fn assert_full_and_quiet(result: &CaseResult, fairness: f64) {
    assert_lossless(result);
    let summary = format!("{:?} {:?}", result.groups, result.totals);
    assert!(share(result, 0, 100.0) > 0.95, "{summary}");
    assert!(result.groups[0].fairness.unwrap() > fairness, "{summary}");
    assert_eq!(result.totals.pauses, 0, "{summary}");
}

#[test]
fn an_incast_has_a_short_queue_where_without_control_it_pauses_or_drops() {
    let swift = incast("swift", 16, &[]);
    assert_full_and_quiet(&swift, 0.95);

    let paused = incast("none", 16, &[]);
    assert!(paused.totals.steady_pauses > 100, "{:?}", paused.totals);
    let queues = [&swift, &paused].map(peak_queue);
    // Swift's longest queue is its senders' first windows.
    assert!(queues[0] < 70 * BYTES_PER_US && queues[0] < queues[1] / 2, "{queues:?}");

    let no_pfc = ["switch.pfc=false"];
    assert_full_and_quiet(&incast("swift", 16, &no_pfc), 0.95);
    assert!(incast("none", 16, &no_pfc).totals.dropped > 1000);
}

#[test]
fn the_queue_follows_the_target() {
    let queues = [20, 60].map(|target| {
        let result = incast(&format!("swift:target={target}us,fs_range=0us"), 4, &[]);
        assert_full_and_quiet(&result, 0.95);
        peak_queue(&result) / BYTES_PER_US
    });
    assert!(
        (17..=27).contains(&queues[0]) && (57..=67).contains(&queues[1]),
        "{queues:?} µs"
    );
}

#[test]
fn windows_below_one_packet_keep_an_incast_full_and_fair() {
    // 8 µs of the link are 24 packets, so most of these senders must be paced.
    let result = incast("swift:target=8us,fs_range=8us", 48, &["switch.buffer=16MB"]);
    // One ACK can triple a window of half a packet, so shares are coarser here: the index is 0.93.
    assert_full_and_quiet(&result, 0.9);
}

#[test]
fn below_one_packet_a_host_with_many_qps_gets_no_more_than_one_with_one() {
    let flows = "flow = [{ from = 'h2-h25', to = 'h1' }, { from = 'h26-h49', to = 'h1', qps = 8 }]";
    let result = run("swift:target=2us,fs_range=4us", 49, flows, &["switch.buffer=16MB"]);
    assert_lossless(&result);
    let [one, eight] = [0, 1].map(|group| share(&result, group, 100.0));
    assert!((0.85..1.15).contains(&(eight / one)) && one + eight > 0.9, "{one} {eight}");
}

#[test]
fn a_flow_that_starts_late_gets_its_share_and_no_more() {
    let flows =
        "flow = [{ from = 'h2-h4', to = 'h1' }, { from = 'h5', to = 'h1', start = '1 ms' }]";
    let result = run("swift", 5, flows, &["duration=10ms"]);
    assert_lossless(&result);
    let rates: Vec<_> = result.flows.iter().map(|flow| flow.steady_gbps.unwrap()).collect();
    assert!(rates.iter().all(|gbps| (20.0..30.0).contains(gbps)), "{rates:?}");
}

#[test]
fn with_default_settings_one_flow_fills_a_path_of_any_length() {
    for delay in ["1us", "10us", "25us", "50us", "100us", "250us"] {
        for hosts in ["software_hosts=false", "software_hosts=true"] {
            let delay = format!("topology.delay={delay}");
            let result = incast("swift", 1, &[&delay, hosts, "duration=60ms"]);
            assert_lossless(&result);
            // Software hosts stall for 6% of the time.
            let least = if hosts.ends_with("true") { 0.9 } else { 0.97 };
            assert!(share(&result, 0, 100.0) > least, "{delay} {hosts}: {:?}", result.groups);
        }
    }
}

#[test]
fn an_incast_on_a_long_path_needs_no_pfc() {
    for delay in ["3us", "4us", "10us", "25us", "100us"] {
        let delay = format!("topology.delay={delay}");
        let result = incast("swift", 16, &[&delay, "switch.pfc=false", "duration=20ms"]);
        assert_full_and_quiet(&result, 0.95);
    }
}

#[test]
fn a_small_window_holds_back_no_read_data_and_read_data_no_requests() {
    // The delay takes the window of h2's WRITEs to its smallest, and h2 then answers h1's READs.
    let delay = "fault = [{ link = 'h2', delay = '200us', start = '1ms', stop = '10ms' }]";
    let read = "{ from = 'h2', to = 'h1', operation = 'read', start = '8ms' }";
    for write_stops in ["3ms", "60ms"] {
        let write = format!("{{ from = 'h2', to = 'h1', size = '4KiB', stop = '{write_stops}' }}");
        let result = run(
            "swift",
            2,
            &format!(
                "{delay}
flow = [{write}, {read}]"
            ),
            &["duration=60ms"],
        );
        assert_lossless(&result);
        let [written, read] = [0, 1].map(|group| share(&result, group, 100.0));
        let fair = if write_stops == "3ms" { 1.0 } else { 0.5 };
        assert!((read - fair).abs() < 0.05 && written > 0.95 - fair, "{written} {read}");
    }
}

#[test]
fn a_delay_that_starts_during_the_run_is_named() {
    let result = incast("swift", 1, &["fault={link='h2', delay='50us', start='1us'}"]);
    let remarks = &result.flows[0].remarks;
    assert!(matches!(remarks[..], [Remark::DelayAsQueue { .. }]), "{remarks:?}");
}

#[test]
fn long_reads_share_a_link_without_loss() {
    let flows = "flow = [{ from = 'h2-h5', to = 'h1', operation = 'read', size = '1 MiB' }]";
    let settings = ["topology.rate=10G", "switch.buffer=1MB", "switch.pfc=false", "duration=60ms"];
    let result = run("swift", 5, flows, &settings);
    assert_lossless(&result);
    assert!(share(&result, 0, 10.0) > 0.95, "{:?}", result.groups);
    assert!(result.groups[0].fairness.unwrap() > 0.9, "{:?}", result.groups);
}

#[test]
fn on_a_slow_link_the_queue_stays_within_the_ack_timeout() {
    for senders in [4, 16] {
        let result = incast("swift", senders, &["topology.rate=10M", "duration=5s"]);
        assert!(share(&result, 0, 0.01) > 0.9, "{:?}", result.groups);
        assert!(result.flows.iter().all(|flow| flow.error.is_none()), "{senders} senders");
    }
}

#[test]
fn short_packets_and_long_reads_fill_a_long_path_too() {
    for (flow, least_gbps) in [
        ("size = 1024", 88.0),
        ("size = 4097", 92.0),
        ("size = '1MiB', operation = 'read'", 94.0),
    ] {
        let flows = format!("flow = [{{ from = 'h2', to = 'h1', {flow} }}]");
        let result = run("swift", 2, &flows, &["topology.delay=100us", "duration=40ms"]);
        assert_lossless(&result);
        assert!(result.flows[0].steady_gbps.unwrap() > least_gbps, "{flow}: {:?}", result.groups);
    }
}

#[test]
fn an_outage_silences_no_sender_for_long() {
    // The second outage is long enough to take the window to its smallest.
    for stop in ["1100ms", "1400ms"] {
        let flows = format!(
            "flow = [{{ from = 'h2', to = 'h1', qps = 8 }}]
             fault = [{{ link = 'h1', down = true, start = '1s', stop = '{stop}' }}]"
        );
        let settings = ["topology.rate=1G", "topology.delay=5ms", "settle=2500ms", "duration=3s"];
        let result = run("swift", 2, &flows, &settings);
        assert!(share(&result, 0, 1.0) > 0.95, "{stop}: {:?}", result.groups);
    }
}

#[test]
fn a_link_that_is_far_slower_than_the_hosts_is_full_and_shared_fairly() {
    let slow_port = incast("swift", 1, &["fault={link='h1', rate='100M'}", "duration=500ms"]);
    assert!(share(&slow_port, 0, 0.1) > 0.95, "{:?}", slow_port.groups);

    let pairs = "flow = [{ from = 'h1-h4', to = 'h5-h8', pattern = 'pairs' }]";
    let uplink = [
        "topology.leaves=2",
        "topology.spines=1",
        "topology.uplink_rate=100M",
        "duration=1s",
    ];
    let slow_uplink = run("swift", 4, pairs, &uplink);
    assert!(share(&slow_uplink, 0, 0.1) > 0.95, "{:?}", slow_uplink.groups);
    assert!(slow_uplink.groups[0].fairness.unwrap() > 0.95, "{:?}", slow_uplink.groups);
}
