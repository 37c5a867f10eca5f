//! Draws which faults a fabric has.

use std::fmt;

use super::dice::Dice;
use super::fabric::Fabric;
use super::link_fault::{LinkFault, LinkKind};
use super::setting_fault::{SettingFault, SettingKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Link(LinkKind),
    Setting(SettingKind),
}

impl Kind {
    /// Every kind, with how often it is tried. A kind that few fabrics can have is tried more often.
    pub const WEIGHTED: [(u64, Self); 25] = [
        (12, Self::Link(LinkKind::Loss)),
        (6, Self::Link(LinkKind::Corruption)),
        (4, Self::Link(LinkKind::Duplication)),
        (4, Self::Link(LinkKind::Reordering)),
        (5, Self::Link(LinkKind::Policer)),
        (3, Self::Link(LinkKind::DscpRewritten)),
        (3, Self::Link(LinkKind::EcnRewritten)),
        (5, Self::Link(LinkKind::SlowLink)),
        (7, Self::Link(LinkKind::DeadPath)),
        (90, Self::Link(LinkKind::MissingPath)),
        (4, Self::Setting(SettingKind::NoEcn)),
        (4, Self::Setting(SettingKind::WrongKmin)),
        (4, Self::Setting(SettingKind::WrongKmax)),
        (4, Self::Setting(SettingKind::WrongPmax)),
        (3, Self::Setting(SettingKind::KminAboveXoff)),
        (2, Self::Setting(SettingKind::WredDrops)),
        (4, Self::Setting(SettingKind::PfcOff)),
        (3, Self::Setting(SettingKind::PfcOnWrongPriority)),
        (3, Self::Setting(SettingKind::GlobalPause)),
        (4, Self::Setting(SettingKind::LittleHeadroom)),
        (4, Self::Setting(SettingKind::PausesIgnored)),
        (3, Self::Setting(SettingKind::DscpUntrusted)),
        (3, Self::Setting(SettingKind::CnpsBehindData)),
        (3, Self::Setting(SettingKind::ShortRoceMtu)),
        (3, Self::Setting(SettingKind::StarvedWeight)),
    ];

    /// Whether a fault of this kind could undo or hide one of the other kind.
    fn clashes_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Setting(one), Self::Setting(other)) => one.key() == other.key(),
            _ => self == other,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Link(kind) => write!(f, "{kind:?}"),
            Self::Setting(kind) => write!(f, "{kind:?}"),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Fault {
    Link(LinkFault),
    Setting(SettingFault),
}

impl Fault {
    /// Draws none, one or two faults for a fabric.
    pub fn draw_all(dice: &mut Dice, fabric: &Fabric) -> Vec<Self> {
        let count = dice.weighted(&[(40, 0), (40, 1), (20, 2)]);
        let mut faults: Vec<Self> = Vec::new();
        while faults.len() < count {
            let kind = dice.weighted(&Kind::WEIGHTED);
            // A link that is down changes the paths by which the oracle judges other faults.
            let needs_to_be_alone = kind == Kind::Link(LinkKind::MissingPath);
            let clashes = faults.iter().any(|fault| fault.kind().clashes_with(kind));
            if clashes || (needs_to_be_alone && count > 1) {
                continue;
            }
            faults.extend(match kind {
                Kind::Link(kind) => LinkFault::draw(dice, kind, fabric).map(Self::Link),
                Kind::Setting(kind) => SettingFault::draw(dice, kind, fabric).map(Self::Setting),
            });
        }
        faults
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Link(fault) => Kind::Link(fault.kind),
            Self::Setting(fault) => Kind::Setting(fault.kind),
        }
    }

    /// The tables that add it to the fabric's scenario.
    pub fn toml(&self, fabric: &Fabric) -> String {
        match self {
            Self::Link(fault) => fault.toml(fabric),
            Self::Setting(fault) => fault.toml(fabric),
        }
    }

    /// A few words for the tally.
    pub fn describe(&self) -> String {
        match self {
            Self::Link(fault) => fault.describe(),
            Self::Setting(fault) => fault.describe(),
        }
    }
}
