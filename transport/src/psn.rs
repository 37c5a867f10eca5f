//! Packet sequence numbers.

use std::fmt;

/// A 24-bit packet sequence number. It wraps, so it has no order, only a distance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & 0xff_ffff)
    }

    /// The number itself.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The PSN `packets` after this one.
    pub const fn plus(self, packets: u32) -> Self {
        Self::new(self.0.wrapping_add(packets))
    }

    /// The PSN before this one.
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How far this PSN is ahead of `other`; negative if it is behind.
    pub const fn since(self, other: Self) -> i32 {
        ((self.0.wrapping_sub(other.0) << 8) as i32) >> 8
    }

    /// How many packets lead from `other` to this PSN, going forward.
    pub const fn offset_from(self, other: Self) -> u32 {
        Self::new(self.0.wrapping_sub(other.0)).0
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_hold_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last.plus(3), Psn::new(2));
        assert_eq!(Psn::new(0).previous(), last);
        assert_eq!(Psn::new(2).since(last), 3);
        assert_eq!(last.since(Psn::new(2)), -3);
        assert_eq!(Psn::new(0x80_0000).since(Psn::new(0)), -0x80_0000);
        assert_eq!(Psn::new(0x80_0000).offset_from(Psn::new(0)), 0x80_0000);
    }
}
