//! The file of `--out_json`, which has perftest's shape.

use serde_json::{Value, json};

use crate::perftest::flags::Output;
use crate::perftest::settings::Settings;

/// In version 1, `results` was the list of rows, as it is in `--json`.
const FORMAT_VERSION: u32 = 2;

/// The document of `--json` with the last row as `results`, all rows as `rows`, and the rest of
/// perftest's keys.
pub fn from_document(document: &Value, settings: &Settings) -> Value {
    let (mut file, flags) = (document.clone(), &settings.flags);
    file["format_version"] = json!(FORMAT_VERSION);
    file["rows"] = file["results"].take();
    let last = file["rows"].as_array().and_then(|rows| rows.last());
    let mut results = last.cloned().unwrap_or_else(|| json!({}));
    // Under --output, perftest has other names.
    let renamed = flags.output.map(|output| match output {
        Output::Bandwidth => ("bw_avg", "BW_average"),
        Output::MessageRate => ("msgRate_avg", "MsgRate"),
        Output::Latency => ("avg_lat", "t_avg"),
    });
    if let Some((name, column)) = renamed.filter(|_| last.is_some()) {
        results[name] = results[column].clone();
    }
    file["results"] = results;

    if let Some(info) = file["test_info"].as_object_mut() {
        info.insert("PCIe_relax_order".into(), json!("Unsupported"));
        for key in ["ibv_wr_API", "Use_ROCm_memory", "Use_MUSA_memory"] {
            info.insert(key.into(), json!("OFF"));
        }
        if flags.events {
            let device = info.get("Device").and_then(Value::as_str).unwrap_or_default();
            info.insert("Test with events".into(), json!(format!("Using_{device}_comp0")));
        }
        info.extend(flags.tos.map(|tos| ("TOS".into(), json!(tos))));
    }
    file
}
