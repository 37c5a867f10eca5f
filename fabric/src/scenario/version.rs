//! The key `format_version`, which scenarios, plans and path profiles share.

use serde::Serialize;
use xroce_settings::values::Whole;
use xroce_settings::{Node, Result, Unit};

/// The version of the formats of scenarios, plans and path profiles.
pub const FORMAT_VERSION: u32 = 1;

type KnownVersion = Whole<u32, 1, { FORMAT_VERSION as u64 }>;

/// The unit of the key `format_version`.
pub struct FormatVersion;

impl Unit for FormatVersion {
    type Value = u32;

    fn parse(text: &str) -> Result<u32, String> {
        KnownVersion::parse(text).map_err(|_| {
            if text.parse().is_ok_and(|version: u32| version > FORMAT_VERSION) {
                format!(
                    "this xroce reads version {FORMAT_VERSION}: a later one needs a newer xroce"
                )
            } else {
                format!("there is no such version: write {FORMAT_VERSION}")
            }
        })
    }

    fn show(version: &u32) -> impl Serialize {
        version
    }

    fn describe() -> String {
        format!("Up to {FORMAT_VERSION}")
    }
}

/// Checks a file's `format_version` before all else, since a newer file's other mistakes would
/// mean nothing.
pub fn check_version(file: &Node) -> Result<()> {
    let Some(version) = file.get("format_version") else {
        return Ok(());
    };
    match FormatVersion::parse(&version.text().unwrap_or_default()) {
        Ok(_) => Ok(()),
        Err(problem) => Err(version.place().error(format!("format_version: {problem}"))),
    }
}
