//! What a real device can do for a verdict, and what is in its way.

use std::fs::File;
use std::io::Read;

use anyhow::Result;
use xroce_fabric::scenario::limits;
use xroce_nic::Device;
use xroce_nic::drivers::NicState;
use xroce_nic::host::{Features, HardwarePauses, Interface};
use xroce_nic::internal::LinkHints;

use crate::protocol::HostInfo;

/// Describes the host that `device` is on. The caller gives it its name.
pub fn describe(device: &Device) -> Result<HostInfo> {
    let interface = device.interface();
    let driver = device.driver();
    let port = interface.port()?;
    let hints = LinkHints::parse(&port.alias);
    let nic = NicState::read(interface, &port, driver);
    let tx_ring = driver.tx_ring.unwrap_or(0) as usize;
    let mut info = HostInfo::of_nic(device.settings(), &nic, device.datapath().datapath, tx_ring);

    // A virtual function, or old firmware, lacks counters that its driver otherwise has.
    let counters = HardwarePauses::of(&port.name, driver).priorities;
    let has_counters = counters.iter().any(|priority| priority.rx.pause.is_some());
    if !has_counters && !nic.counted_priorities().is_empty() {
        info.counts_pauses = Some(false);
    }
    Ok(HostInfo {
        driver: driver.name.clone(),
        mtu: device.mtu().bytes(),
        addresses: device.gids().entries().iter().map(|(_, address)| *address).collect(),
        tagged: interface.vlan.is_some(),
        configured: !driver.is_virtual() || hints.pfc.is_some(),
        warnings: warnings(device, &port),
        profile: hints.profile.as_deref().and_then(read_profile),
        ..info
    })
}

/// What may get in the way of the checks, each with its fix. `port` carries the device's frames.
fn warnings(device: &Device, port: &Interface) -> Vec<String> {
    let name = &port.name;
    let mut warnings = Vec::new();
    warnings.extend(device.roce_conflict());
    warnings.extend(device.arp_conflict());
    if device.interface().vlan.is_some() && Features::of(name, device.driver()).strips_tags {
        warnings.push(format!(
            "its NIC strips VLAN tags, so the PCP cannot be seen. End that with `ethtool -K {name} \
             rxvlan off`"
        ));
    }
    if device.driver().name == "bonding" {
        warnings.push(format!(
            "{name} is a bond, whose traffic and pauses are spread over its members. Test one \
             member, taken out of the bond"
        ));
    }
    warnings
}

/// The text of the path profile that a lab has left for this host, if it can be read.
fn read_profile(file: &str) -> Option<String> {
    let mut text = String::new();
    File::open(file)
        .ok()?
        .take(limits::FILE)
        .read_to_string(&mut text)
        .ok()?;
    Some(text)
}
