//! perftest's flags that xroce refuses, each by name and with its reason.

use clap::{Arg, ArgAction, ArgMatches};

use crate::console::Usage;

/// The flags, by the reason that they are refused. A short form comes before a `|`.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("use --verify-data, with xroce at both ends", &["data_validation"]),
    ("every run ends with its counters. Leave it out", &["W|report-counters"]),
    ("xroce has no multicast", &["g|mcg", "M|MGID"]),
    (
        "an interface has one port, and it is Ethernet. Leave it out",
        &["O|dualport", "report-per-port", "force-link", "dlid", "pkey_index"],
    ),
    ("perftest's peers fail without the version exchange. Leave it out", &["dont_xchg_versions"]),
    ("use taskset or numactl", &["pin_cores", "numa_node", "disable_numa"]),
    (
        "xroce's buffers are ordinary host memory. Leave it out",
        &[
            "use_cuda",
            "use_cuda_bus_id",
            "use_cuda_dmabuf",
            "use_rocm",
            "use_rocm_dmabuf",
            "use_neuron",
            "use_neuron_dmabuf",
            "use_hl",
            "use_mlu",
            "use_musa",
            "use_opencl",
            "mmap",
            "mmap-offset",
            "odp",
            "use_hugepages",
            "use-null-mr",
            "mr_per_qp",
            "payload_file_path",
        ],
    ),
    (
        "it tunes a hardware NIC or its driver. Leave it out",
        &[
            "v|vector",
            "no_lock",
            "use_old_post_send",
            "disable_pcie_relaxed",
            "use_ooo",
            "no_enhanced_reorder",
            "congest_type",
            "aes_xts",
            "cqe_poll",
            "typical_pkt_size",
        ],
    ),
    (
        "xroce does not have it. Leave it out",
        &[
            "send_with_imm",
            "recv_post_list",
            "latency_gap",
            "perform_warm_up",
            "wait_destroy",
            "flows",
            "flows_burst",
        ],
    ),
];

/// Each such flag's short form, long form and reason.
fn flags() -> impl Iterator<Item = (Option<char>, &'static str, &'static str)> {
    UNSUPPORTED.iter().flat_map(|(reason, flags)| {
        flags.iter().map(|flag| match flag.split_once('|') {
            Some((short, long)) => (short.chars().next(), long, *reason),
            None => (None, *flag, *reason),
        })
    })
}

/// Hidden arguments that parse, so that they can be refused by name.
pub fn arguments() -> impl Iterator<Item = Arg> {
    flags().map(|(short, long, _)| {
        Arg::new(long).short(short).long(long).hide(true).num_args(0..=1).action(ArgAction::Append)
    })
}

pub fn refuse(matches: &ArgMatches) -> Result<(), Usage> {
    let Some((short, long, reason)) = flags().find(|(_, long, _)| matches.contains_id(long)) else {
        return Ok(());
    };
    let name = short.map_or(format!("--{long}"), |short| format!("-{short} (--{long})"));
    Err(Usage(format!("{name} is not supported: {reason}")))
}
