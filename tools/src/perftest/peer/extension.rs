//! What two xroce ends tell each other beyond perftest's handshake, as JSON. Unknown fields are
//! ignored and missing ones have defaults, so that releases can mix.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::console::Usage;
use crate::perftest::settings::Settings;

/// Follows the opening.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub version: String,
    /// What both ends must have alike, by flag.
    pub terms: BTreeMap<String, String>,
    pub tclass: Option<u8>,
    pub verify_data: bool,
    /// The packets that may be in flight to the sender of this.
    pub window: Option<u32>,
    /// Its address, unless the route to the other end changes that.
    pub address: Option<IpAddr>,
    /// The user chose that address.
    pub address_chosen: bool,
}

impl Hello {
    pub fn new(settings: &Settings, window: u32, address: IpAddr) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            terms: settings.terms().into_iter().map(|(flag, value)| (flag.into(), value)).collect(),
            tclass: settings.tclass,
            verify_data: settings.flags.verify_data,
            window: Some(window),
            address: Some(address),
            address_chosen: settings.flags.gid_index.is_some() || settings.flags.ipv6,
        }
    }

    /// Fails if the peer's flags differ from ours.
    pub fn check(&self, settings: &Settings) -> Result<(), Usage> {
        let differing = settings.terms().into_iter().filter_map(|(flag, ours)| {
            let theirs = self.terms.get(flag).filter(|theirs| **theirs != ours)?;
            Some(format!("{flag} is {ours} here and {} there", theirs.escape_debug()))
        });
        let mut differing: Vec<_> = differing.collect();
        // Different tools have different defaults, which would only distract.
        if self.terms.get("the tool") != Some(&settings.test.to_string()) {
            differing.truncate(1);
        }
        match differing[..] {
            [] => Ok(()),
            _ => Err(Usage(format!(
                "the two ends need the same flags, but {}",
                differing.join("; ")
            ))),
        }
    }
}

/// Why an end stopped early.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trouble {
    Interrupted,
    /// RoCE packets did not get through.
    Silence,
    Error(String),
}

/// An end's last message, however the test ends. It comes twice: when that end has stopped sending,
/// and with its counters when the frames that were on their way have landed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Farewell {
    pub trouble: Option<Trouble>,
    pub counters: Option<BTreeMap<String, u64>>,
    /// How to free UDP port 4791 at that end, if its NIC keeps it.
    pub roce_conflict: Option<String>,
}
