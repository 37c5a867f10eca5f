//! Which transmit queues belong to which priority. A NIC pauses by queue, whatever a frame's DSCP.

use std::fs;

use super::netlink::{self, attributes};
use super::{Dcb, Interface};

/// For each priority, the first transmit queue of its traffic class. `None` if the interface has
/// only one class.
pub(crate) fn queues(interface: &Interface, dcb: Option<&Dcb>) -> Option<[u32; 8]> {
    from_mqprio(interface.index)
        .or_else(|| from_driver(interface, dcb?))
        .filter(|queues| *queues != [0; 8])
}

fn from_mqprio(interface: u32) -> Option<[u32; 8]> {
    const TCA_KIND: u16 = 1;
    const TCA_OPTIONS: u16 = 2;
    const HEADER: usize = 20;
    let qdiscs =
        netlink::ask_raw(libc::RTM_GETQDISC, libc::NLM_F_DUMP as u16, &[0; HEADER]).ok()?;
    qdiscs.iter().find_map(|qdisc| {
        let (header, rest) = qdisc.split_at_checked(HEADER)?;
        let find =
            |wanted| attributes(rest).find(|(kind, _)| *kind == wanted).map(|(_, body)| body);
        let options = find(TCA_OPTIONS).filter(|_| {
            header[4..8] == interface.to_ne_bytes() && find(TCA_KIND) == Some(b"mqprio\0")
        })?;
        // The class count, 16 classes, a flag, 16 queue counts and 16 offsets.
        let (classes, offsets) = (options.get(1..9)?, options.get(50..82)?.as_chunks().0);
        Some(std::array::from_fn(|priority| {
            u16::from_ne_bytes(offsets[usize::from(classes[priority] & 15)]).into()
        }))
    })
}

/// With DCB on, a driver divides its queues itself, and only sysfs says how.
fn from_driver(interface: &Interface, dcb: &Dcb) -> Option<[u32; 8]> {
    let number = |file: &str| {
        fs::read_to_string(format!("/sys/class/net/{}/{file}", interface.name))
            .ok()?
            .trim()
            .parse::<u32>()
            .ok()
    };
    // sysfs may be another namespace's.
    number("ifindex").filter(|index| *index == interface.index)?;
    let classes: Vec<_> =
        (0..).map_while(|queue| number(&format!("queues/tx-{queue}/traffic_class"))).collect();
    let first =
        |class: u8| classes.iter().position(|other| *other == u32::from(class)).unwrap_or(0) as u32;
    Some(dcb.own.ets?.classes.map(first))
}
