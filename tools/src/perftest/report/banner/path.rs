//! The banner's lines on the way to the peer: its route, how much it can carry, and its window.

use anyhow::Result;
use serde::Serialize;
use xroce_nic::Device;
use xroce_transport::wire::{Ecn, TrafficClass};
use xroce_transport::{Path, Rate};
use xroce_workload::live;

use super::lines::Lines;
use crate::perftest::handshake::{Agreement, PeerSoftware, Window};
use crate::perftest::settings::Settings;

/// Where the packets go, in which class, and who answers them.
#[derive(Serialize)]
pub struct RouteInfo {
    #[serde(rename = "Next_hop")]
    next_hop: String,
    #[serde(rename = "VLAN", skip_serializing_if = "Option::is_none")]
    vlan: Option<u16>,
    /// The priority in the VLAN tag, if there is a tag.
    #[serde(rename = "PCP", skip_serializing_if = "Option::is_none")]
    pcp: Option<u8>,
    /// The TOS byte of the data.
    #[serde(rename = "Traffic_class")]
    traffic_class: u8,
    /// What the peer's choice of a TOS byte has to do with ours, as the end of a line.
    #[serde(skip)]
    class_remark: String,
    /// The peer's program and its version.
    #[serde(rename = "Peer")]
    peer: String,
}

impl RouteInfo {
    pub fn new(
        device: &mut Device,
        path: &Path,
        agreement: &Agreement,
        settings: &Settings,
    ) -> Result<Self> {
        let vlan = device.interface().vlan;
        let their_class = agreement.peer.hello().and_then(|hello| hello.tclass);
        let class_remark = match (settings.network.traffic_class, their_class) {
            (None, Some(_)) => ", the peer's choice".into(),
            (Some(ours), Some(theirs)) if ours.byte() != theirs => {
                format!("; the peer uses {theirs}")
            }
            _ => String::new(),
        };
        Ok(Self {
            next_hop: device.next_hop(path)?.to_string(),
            vlan,
            pcp: vlan.is_some().then_some(agreement.pcp),
            traffic_class: agreement.traffic_class.byte(),
            class_remark,
            peer: match &agreement.peer {
                PeerSoftware::Perftest(version) => format!("perftest {version}"),
                PeerSoftware::Xroce(hello) => format!("xroce {}", hello.version.escape_debug()),
            },
        })
    }

    pub fn add_lines(&self, lines: &mut Lines) {
        let class = TrafficClass(self.traffic_class);
        let ecn = match class.ecn() {
            Ecn::NotEct => "Not-ECT",
            Ecn::Ect1 => "ECT(1)",
            Ecn::Ect0 => "ECT(0)",
            Ecn::Ce => "CE",
        };
        lines.add("Next hop", &self.next_hop);
        lines.add_if_any("VLAN", self.vlan);
        lines.add_if_any("VLAN priority", self.pcp);
        lines.add(
            "Traffic class",
            format_args!("{} (DSCP {}, {ecn}){}", class.byte(), class.dscp(), self.class_remark),
        );
        lines.add("Peer", &self.peer);
    }
}

/// The link's rate, and the most payload that it can carry.
#[derive(Serialize)]
pub struct RateInfo {
    /// The bits a second of the first plane.
    #[serde(rename = "Link_rate")]
    link_bps: f64,
    /// Whether xroce holds the port to that rate.
    #[serde(rename = "Paced")]
    is_paced: bool,
    /// The bits a second of payload that all planes carry at the most, in one direction.
    #[serde(rename = "Ceiling")]
    ceiling: f64,
    /// Under which conditions the ceiling holds, as the end of a line.
    #[serde(skip)]
    conditions: String,
}

impl RateInfo {
    pub fn new(device: &Device, path: &Path, agreement: &Agreement) -> Self {
        let port = device.settings();
        let plan = &agreement.plan;
        let mtu = agreement.mtu.bytes();
        let is_below_mtu = !plan.traffic.runs_all_sizes && plan.size < mtu;
        let payload = if is_below_mtu { plan.size } else { mtu };
        // A payload is padded to four bytes.
        let frame = payload.next_multiple_of(4) + path.overhead(plan.traffic.qp_type);
        let on_the_wire = frame + Rate::FRAME_OVERHEAD;
        let ceiling = live::link_rate(device).bps() * payload as f64 / on_the_wire as f64;

        let mut conditions = String::new();
        if plan.traffic.is_bidirectional {
            conditions += " each way";
        }
        conditions += if is_below_mtu { " at this size" } else { " at this MTU" };
        if !port.paced && device.driver().is_virtual() {
            conditions += ", if the virtual link kept to its rate";
        }
        Self {
            link_bps: port.rate.bps(),
            is_paced: port.paced,
            ceiling: ceiling.round(),
            conditions,
        }
    }

    pub fn add_lines(&self, lines: &mut Lines) {
        let paced = if self.is_paced { ", paced" } else { "" };
        lines.add("Link rate", format_args!("{}{paced}", Rate::from_bps(self.link_bps)));
        lines.add(
            "Ceiling",
            format_args!("{:.3} Gb/s of payload{}", self.ceiling / 1e9, self.conditions),
        );
    }
}

/// How many packets may be in flight.
#[derive(Serialize)]
pub struct WindowInfo {
    #[serde(rename = "Window")]
    least: u32,
    #[serde(rename = "Window_max")]
    most: u32,
    /// The round trip in seconds, or `null` if that is unknown.
    #[serde(rename = "Round_trip")]
    round_trip: Option<f64>,
    #[serde(skip)]
    window: Window,
}

impl WindowInfo {
    pub fn new(window: Window) -> Self {
        Self {
            least: window.least,
            most: window.most,
            round_trip: (window.round_trip > 0).then_some(window.round_trip as f64 / 1e9),
            window,
        }
    }

    pub fn add_lines(&self, lines: &mut Lines) {
        let milliseconds = self.window.round_trip as f64 / 1e6;
        let mut text = format!("{} packets", self.least);
        if self.window.grows() {
            text +=
                &format!(", and up to {} to fill a round trip of {milliseconds:.1} ms", self.most);
        } else if self.window.is_long() {
            text += &format!(", on a round trip of {milliseconds:.1} ms");
        }
        lines.add("Window", text);
    }
}
