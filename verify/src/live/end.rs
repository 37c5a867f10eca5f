//! Where an agent runs, as the user writes it.

use std::fmt;
use std::str::FromStr;

/// How to get to a host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Here,
    Namespace(String),
    /// ssh's destination.
    Remote(String),
}

/// An interface of a host: `[USER@]HOST:IF`, `netns/NAME:IF` or `:IF`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct End {
    pub(super) place: Place,
    pub(super) interface: String,
}

impl End {
    /// The host's part, as it was written.
    pub fn host(&self) -> String {
        match &self.place {
            Place::Here => String::new(),
            Place::Namespace(name) => format!("netns/{name}"),
            Place::Remote(destination) => destination.clone(),
        }
    }
}

impl FromStr for End {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "write it as HOST:IF or USER@HOST:IF for ssh, netns/NAME:IF, or :IF for this host";
        let (host, interface) = text
            .rsplit_once(':')
            .filter(|(_, it)| !it.is_empty() && !it.ends_with(']'))
            .ok_or(FORM)?;
        if text.contains(char::is_control) {
            return Err("it has a control character");
        }
        let place = match host.strip_prefix("netns/") {
            _ if host.is_empty() => Place::Here,
            Some(name) if matches!(name, "" | "." | "..") || name.contains('/') => {
                return Err(FORM);
            }
            Some(name) => Place::Namespace(name.into()),
            None => {
                let destination = host.replace(['[', ']'], "");
                // A ProxyCommand would hand anything else to a shell.
                let is_plain = |part: &str| {
                    !part.is_empty()
                        && !part.starts_with('-')
                        && part.chars().all(|c| c.is_alphanumeric() || "._-:%".contains(c))
                };
                if !destination.split('@').all(is_plain) {
                    return Err(
                        "a user or host name has only letters, digits and . _ - : %, and does not start with -",
                    );
                }
                Place::Remote(destination)
            }
        };
        Ok(Self { place, interface: interface.into() })
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.host(), self.interface))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ends_are_read_and_no_option_or_shell_text_passes_for_a_host() {
        let place = |text: &str| text.parse::<End>().map(|end| (end.place, end.interface));
        assert_eq!(place(":eth1.100"), Ok((Place::Here, "eth1.100".into())));
        assert_eq!(place("netns/a b:$(x)"), Ok((Place::Namespace("a b".into()), "$(x)".into())));
        assert_eq!(
            place("me@[fd00::1]:eth1"),
            Ok((Place::Remote("me@fd00::1".into()), "eth1".into()))
        );
        for bad in [
            "eth1",
            "a:",
            "[fd00::1]",
            "-oProxyCommand=x:eth1",
            "a@-b:eth1",
            "a;b:eth1",
            "@a:eth1",
            "netns/../a:eth1",
            "netns/:eth1",
        ] {
            assert!(place(bad).is_err(), "{bad}");
        }
    }
}
