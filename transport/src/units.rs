//! Rates, times, sizes and probabilities as people write them. Letter case carries no meaning, and
//! what could mean two things is refused.

use std::fmt;
use std::str::FromStr;

use crate::Nanos;

/// Why a quantity cannot be read, with what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{text}\" {problem}")]
pub struct UnitError {
    text: String,
    problem: &'static str,
}

fn refuse<T>(text: &str, problem: &'static str) -> Result<T, UnitError> {
    Err(UnitError { text: text.escape_debug().to_string(), problem })
}

/// The number at the start of `text`, and the unit after it in lower case.
fn split(text: &str) -> Result<(f64, String), UnitError> {
    let trimmed = text.trim();
    let digits = |c: char| c.is_ascii_digit() || c == '.' || c == '_';
    let mut end = trimmed.find(|c| !digits(c)).unwrap_or(trimmed.len());
    if let Some(exponent) = trimmed[end..].strip_prefix(['e', 'E']) {
        end = trimmed.len()
            - exponent.trim_start_matches(|c| digits(c) || c == '-' || c == '+').len();
    }
    let (number, unit) = trimmed.split_at(end);
    match number.replace('_', "").parse::<f64>() {
        _ if unit.starts_with(',') => {
            refuse(text, "has a comma, which could mean two things: write 1.5 or 1500")
        }
        Ok(number) if number.is_finite() => {
            Ok((number, unit.split_whitespace().collect::<String>().to_lowercase()))
        }
        _ => refuse(text, "does not start with a number from 0 up"),
    }
}

/// A bit rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rate(u64);

impl Rate {
    /// 1 kb/s.
    pub const MIN: Self = Self(1000);
    /// 10 Tb/s.
    pub const MAX: Self = Self(10_000_000_000_000);
    /// The preamble, the FCS and the gap that Ethernet adds to each frame.
    pub const FRAME_OVERHEAD: usize = 24;

    /// This many bits a second, brought within [`MIN`](Self::MIN) and [`MAX`](Self::MAX).
    pub fn from_bps(bits: f64) -> Self {
        Self((bits.round() as u64).clamp(Self::MIN.0, Self::MAX.0))
    }

    /// This many Gb/s.
    pub fn from_gbps(gigabits: f64) -> Self {
        Self::from_bps(gigabits * 1e9)
    }

    /// Bits a second.
    pub const fn bps(self) -> f64 {
        self.0 as f64
    }

    /// How long `bytes` take.
    pub fn time_for(self, bytes: u64) -> Nanos {
        (bytes as f64 * 8e9 / self.bps()).ceil() as Nanos
    }

    /// How many bytes pass in `time`.
    pub fn bytes_in(self, time: Nanos) -> u64 {
        (time as f64 * self.bps() / 8e9) as u64
    }
}

/// Reads `100G`, `100 Gbps`, `100gbit`, `2.5 Gb/s`, `100GbE` and the like.
impl FromStr for Rate {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let (number, unit) = split(text)?;
        if text.contains("Bps") || text.contains("B/s") || unit.contains("byte") {
            return refuse(text, "looks like bytes a second: give bits, as in \"100 Gb/s\"");
        }
        let prefix = unit.chars().next().and_then(|first| "kmgt".find(first));
        let bits = match &unit[usize::from(prefix.is_some())..] {
            "" if prefix.is_none() => {
                return refuse(text, "needs a unit, as in \"100G\" or \"500M\"");
            }
            "b" => return refuse(text, "could be bits or bytes: write it as in \"100 Gb/s\""),
            "" | "bps" | "b/s" | "b/sec" | "bit" | "bits" | "bit/s" | "bits/s" | "bits/sec"
            | "be" | "e" => number * prefix.map_or(1.0, |power| 1e3f64.powi(power as i32 + 1)),
            _ => return refuse(text, "is not a rate: write it as in \"100G\" or \"500 Mb/s\""),
        };
        match (Self::MIN.bps()..=Self::MAX.bps()).contains(&bits) {
            true => Ok(Self::from_bps(bits)),
            false => refuse(text, "is not between 1 kb/s and 10 Tb/s"),
        }
    }
}

/// Writes `value` with the largest of `units` that fits, each being 1000 of the one before.
fn scaled(value: f64, units: &[&str]) -> String {
    let step = (0..units.len()).rfind(|step| value >= 1e3f64.powi(*step as i32)).unwrap_or(0);
    format!("{} {}", (value / 1e3f64.powi(step as i32) * 1e3).round() / 1e3, units[step])
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&scaled(self.bps(), &["b/s", "kb/s", "Mb/s", "Gb/s", "Tb/s"]))
    }
}

/// Writes a time with its unit.
pub fn show_time(time: Nanos) -> String {
    scaled(time as f64, &["ns", "us", "ms", "s"])
}

/// Writes a size with its unit.
pub fn show_size(bytes: u64) -> String {
    scaled(bytes as f64, &["B", "KB", "MB", "GB"])
}

/// Reads `1.5 ms`, `300us`, `2 s` and the like, up to a day.
pub fn parse_time(text: &str) -> Result<Nanos, UnitError> {
    let (number, unit) = split(text)?;
    let nanos = match &*unit {
        "" if number == 0.0 => 0.0,
        "ns" | "nsec" => 1.0,
        "us" | "usec" | "\u{b5}s" | "\u{3bc}s" => 1e3,
        "ms" | "msec" => 1e6,
        "s" | "sec" | "second" | "seconds" => 1e9,
        "min" => 60e9,
        "h" => 3600e9,
        "" => return refuse(text, "needs a unit: ns, us, ms or s"),
        "m" => return refuse(text, "could be minutes or milliseconds: write min or ms"),
        _ => return refuse(text, "is not a time: write it as in \"1.5 ms\", with ns, us, ms or s"),
    };
    match (number * nanos).round() {
        time @ ..=86_400e9 => Ok(time as Nanos),
        _ => refuse(text, "is longer than the limit of a day"),
    }
}

/// Reads `150KB` (powers of 1000), `1 MiB` (powers of 1024) or a number of bytes, up to 4 GiB.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let (number, unit) = split(text)?;
    let prefix = unit.chars().next().and_then(|first| "kmgt".find(first));
    let base = match &unit[usize::from(prefix.is_some())..] {
        "" if prefix.is_some() => {
            return refuse(
                text,
                "could be decimal or binary: write KB and MB for powers of 1000, or KiB and MiB for powers of 1024",
            );
        }
        "" | "b" | "byte" | "bytes" => 1000f64,
        "ib" if prefix.is_some() => 1024.0,
        _ => return refuse(text, "is not a size: write it as in \"150 KB\" or \"1 MiB\""),
    };
    match (number * base.powi(prefix.map_or(0, |power| power as i32 + 1))).round() {
        bytes @ ..=4_294_967_296.0 => Ok(bytes as u64),
        _ => refuse(text, "is larger than the limit of 4 GiB"),
    }
}

/// Reads `1%` or `0.01`.
pub fn parse_probability(text: &str) -> Result<f64, UnitError> {
    match split(text)? {
        (percent @ ..=100.0, unit) if unit == "%" => Ok(percent / 100.0),
        (fraction @ ..1.0, unit) if unit.is_empty() => Ok(fraction),
        (1.0..=100.0, unit) if unit.is_empty() => {
            refuse(text, "could be a percentage or a fraction: write it as in \"1%\" or \"100%\"")
        }
        _ => refuse(text, "is not a probability: write it as in \"1%\" or 0.01"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_quantity_agree() {
        for text in [
            "100G",
            "100 Gbps",
            "100gbit",
            "100 GBPS",
            "100 Gb/s",
            "100GbE",
            "0.1T",
            "1e11 bps",
            " 100_000\u{a0}m ",
        ] {
            assert_eq!(text.parse(), Ok(Rate::from_gbps(100.0)), "{text}");
        }
        for text in ["1.5 ms", "1.5MS", "1500us", "1500 µs", "0.0015s"] {
            assert_eq!(parse_time(text), Ok(1_500_000), "{text}");
        }
        for text in ["150KB", "150 kb", "0.15MB", "150000", "150000 bytes"] {
            assert_eq!(parse_size(text), Ok(150_000), "{text}");
        }
        assert_eq!(parse_size("1.5 mib"), Ok(3 << 19));
        assert_eq!(["1 %", "0.01", "1e-2"].map(parse_probability), [Ok(0.01), Ok(0.01), Ok(0.01)]);
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        let rate = |text: &str| text.parse::<Rate>().unwrap_err();
        for (error, expected) in [
            (rate("100"), "needs a unit"),
            (rate("100 GB/s"), "bytes a second"),
            (rate("100GB"), "bits or bytes"),
            (rate("0G"), "not between"),
            (rate("-1G"), "from 0 up"),
            (rate("1e999G"), "from 0 up"),
            (parse_time("5m").unwrap_err(), "minutes or milliseconds"),
            (parse_time("1,5 ms").unwrap_err(), "comma"),
            (parse_time("25 h").unwrap_err(), "limit of a day"),
            (parse_size("150K").unwrap_err(), "decimal or binary"),
            (parse_size("5GB").unwrap_err(), "limit of 4 GiB"),
            (parse_probability("1").unwrap_err(), "percentage or a fraction"),
        ] {
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn quantities_print_in_their_natural_unit() {
        let shown = [Rate::from_gbps(2.5).to_string(), show_time(1_500_000), show_size(999)];
        assert_eq!(shown, ["2.5 Gb/s", "1.5 ms", "999 B"]);
    }
}
