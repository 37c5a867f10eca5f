//! The table of congestion controllers, and how flags, files and variables name them.
//!
//! The table makes two enums. [`Congestion`] is a user's choice, and [`Controller`] is one at work.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::algorithm::{Algorithm, ControllerStatus, Limits, Properties, Response, Scope};
use super::{Setup, Signal};
use crate::{Nanos, QpType};

/// Makes both enums from lines of the form `Variant => Type`, or `Variant(name: Settings) => Type`.
///
/// The type implements [`Algorithm`]. The settings have a constant `DEFAULT`, and implement `FromStr`
/// and `Display` for the text after the colon in `name:key=value,...`.
macro_rules! controllers {
    ($($(#[$doc:meta])* $variant:ident $(($settings:ident: $config:ty))? => $algorithm:ty,)*) => {
        /// How a QP reacts to congestion.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Congestion {
            $($(#[$doc])* $variant $(($config))?,)*
            /// The QP ignores congestion.
            None,
        }

        impl Congestion {
            /// Every choice, with its default settings.
            pub const ALL: &[Self] = &[$(Self::$variant $((<$config>::DEFAULT))?,)* Self::None];

            pub(crate) const fn properties(self) -> Properties {
                match self {
                    $(Self::$variant { .. } => <$algorithm>::PROPERTIES,)*
                    Self::None => NO_CONTROLLER,
                }
            }

            /// This choice of controller with the settings in `list`.
            fn with_settings(self, list: &str) -> Result<Self, CongestionError> {
                match self {
                    $($(Self::$variant(_) => match list.parse::<$config>() {
                        Ok($settings) => Ok(Self::$variant($settings)),
                        Err(error) => Err(CongestionError(format!("{}: {error}", self.name()))),
                    },)?)*
                    _ => Err(CongestionError::takes_no_settings(self, list)),
                }
            }

            /// The settings as a list of `key=value`, if they are not the default ones.
            fn changed_settings(self) -> Option<String> {
                match self {
                    $($(Self::$variant($settings) if $settings != <$config>::DEFAULT => {
                        Some($settings.to_string())
                    })?)*
                    _ => None,
                }
            }
        }

        /// A congestion controller at work. [`Algorithm`] describes its methods.
        #[derive(Debug)]
        pub(super) enum Controller {
            $($variant($algorithm),)*
        }

        impl Controller {
            /// The chosen controller, or `None` if the choice is to have none.
            pub fn new(choice: Congestion, setup: &Setup) -> Option<Self> {
                match choice {
                    $(Congestion::$variant $(($settings))? => {
                        Some(Self::$variant(<$algorithm>::new(setup $(, $settings)?)))
                    })*
                    Congestion::None => None,
                }
            }

            #[inline]
            pub fn handle(&mut self, now: Nanos, signal: &Signal) -> Response {
                match self { $(Self::$variant(algorithm) => algorithm.handle(now, signal),)* }
            }

            #[inline]
            pub fn limits(&self) -> Limits {
                match self { $(Self::$variant(algorithm) => algorithm.limits(),)* }
            }

            #[inline]
            pub fn next_change(&self) -> Nanos {
                match self { $(Self::$variant(algorithm) => algorithm.next_change(),)* }
            }

            pub fn status(&self, now: Nanos) -> ControllerStatus {
                match self { $(Self::$variant(algorithm) => algorithm.status(now),)* }
            }
        }
    };
}

controllers! {
    /// DCQCN, with the parameters of the QP's port. On MRC, a mark or a trim counts as a CNP.
    Dcqcn => super::dcqcn::Dcqcn,
    /// NSCC, with the settings that it has among MRC's.
    Nscc => super::nscc::Nscc,
    /// Swift, which goes by round trips alone.
    Swift(config: super::swift::SwiftConfig) => super::swift::Swift,
}

/// The properties of [`Congestion::None`].
const NO_CONTROLLER: Properties = Properties {
    name: "none",
    qp_types: &[QpType::Rc, QpType::Uc, QpType::Ud, QpType::Mrc],
    scope: Scope::Qp,
    needs_ecn: false,
    needs_acks: false,
    may_pace: false,
};

/// Why a text does not name a congestion controller and its settings.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CongestionError(String);

impl CongestionError {
    fn takes_no_settings(choice: Congestion, list: &str) -> Self {
        Self(format!(
            "{choice} takes no settings after its name: leave out {:?}",
            format!(":{list}")
        ))
    }
}

/// A congestion controller needs signals that a type of QP does not give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{name} needs {}, not {given}: change the type of QP or the congestion control",
    alternatives(*needed)
)]
pub struct UnsuitedController {
    name: &'static str,
    needed: &'static [QpType],
    given: QpType,
}

/// Joins words as in "a, b or c".
fn alternatives(words: impl IntoIterator<Item = impl ToString>) -> String {
    let words: Vec<_> = words.into_iter().map(|word| word.to_string()).collect();
    match words.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => words.concat(),
    }
}

impl QpType {
    /// The congestion control that such a QP has by default.
    pub const fn congestion(self) -> Congestion {
        match self {
            Self::Rc => Congestion::Dcqcn,
            Self::Mrc => Congestion::Nscc,
            Self::Uc | Self::Ud => Congestion::None,
        }
    }
}

impl Congestion {
    /// The controller's name, without its settings.
    pub fn name(self) -> &'static str {
        self.properties().name
    }

    /// The help text of a flag that chooses a controller.
    pub fn help() -> String {
        let names = alternatives(Self::ALL);
        let on_rc = QpType::Rc.congestion();
        let on_mrc = QpType::Mrc.congestion();
        format!("Congestion control: {names} [default: {on_rc} on RC, {on_mrc} on MRC]")
    }

    /// Whether the controller depends on switches that mark packets.
    pub fn needs_ecn(self) -> bool {
        self.properties().needs_ecn
    }

    /// Checks that a QP of this type gives the controller the signals that it needs.
    pub fn check(self, qp_type: QpType) -> Result<(), UnsuitedController> {
        let Properties { name, qp_types, .. } = self.properties();
        if qp_types.contains(&qp_type) {
            Ok(())
        } else {
            Err(UnsuitedController { name, needed: qp_types, given: qp_type })
        }
    }
}

/// Reads a controller's name in either case, which a colon and its settings may follow.
impl FromStr for Congestion {
    type Err = CongestionError;

    fn from_str(text: &str) -> Result<Self, CongestionError> {
        let (name, list) = text.split_once(':').unwrap_or((text, ""));
        let is_named = |choice: &&Self| choice.name().eq_ignore_ascii_case(name.trim());
        let Some(choice) = Self::ALL.iter().find(is_named) else {
            return Err(CongestionError(format!("use {}", alternatives(Self::ALL))));
        };
        if list.trim().is_empty() {
            Ok(*choice)
        } else {
            choice.with_settings(list)
        }
    }
}

/// Writes the text that [`FromStr`] reads.
impl fmt::Display for Congestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.changed_settings() {
            Some(list) => f.pad(&format!("{}:{list}", self.name())),
            None => f.pad(self.name()),
        }
    }
}

impl Serialize for Congestion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Congestion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}
