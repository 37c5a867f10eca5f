//! How the checks write numbers and lists.

use xroce_nic::{Nanos, Rate};

/// A list names at most this many items, and counts the rest.
const LISTED: usize = 6;

/// A rate in words, to three digits.
pub fn show_rate(bps: f64) -> String {
    Rate::from_bps(three_digits(bps)).to_string()
}

pub fn show_time(time: f64) -> String {
    xroce_nic::units::show_time(three_digits(time) as Nanos)
}

pub fn show_size(bytes: f64) -> String {
    xroce_nic::units::show_size(three_digits(bytes) as u64)
}

fn three_digits(value: f64) -> f64 {
    format!("{value:.2e}").parse().unwrap_or(value)
}

/// `part` of `whole` as a percentage.
pub fn show_share(part: f64, whole: f64) -> String {
    format!("{}%", three_digits(100.0 * part / whole.max(f64::MIN_POSITIVE)))
}

/// Items as a sentence has them: `a, b and c`.
pub fn show_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > LISTED + 1 {
        let rest = items.split_off(LISTED);
        items.push(format!("{} more", rest.len()));
    }
    match items.split_last() {
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
        None => String::new(),
    }
}
