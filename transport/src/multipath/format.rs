//! EV formats, which say how a few bits become a whole EV. They are how a controller describes a
//! fabric's paths without listing them (MRC 1.0, 9.4.3).

use std::ops::RangeInclusive;

use super::{Ev, EvError};
use crate::Gid;
use crate::wire::{Srh, UsidPath};

/// The bytes of the longest EV: an SRv6 address and an SRH's segment.
const EV_BYTES: usize = 32;

/// What an expanded EV is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvMode {
    /// The EV's first 16 bits are the UDP source port and the flow label.
    Ecmp,
    /// The EV's first 32 bits name an uplink at each tier.
    Structured,
    /// The EV's first 128 bits are the outer destination, and the rest the SRH's segment.
    Srv6,
}

/// One field of an expanded EV.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EvField {
    /// The width in bits, up to 32.
    pub width: u8,
    /// The field's value, apart from the bits of the mask.
    pub init: u32,
    /// The bits that vary. Without any, the field is a constant.
    pub mask: u32,
    /// The least value that is generated for the bits of the mask.
    pub min: u32,
    /// The largest value that is generated for the bits of the mask. 0 is all that they hold.
    pub max: u32,
}

impl EvField {
    /// The field's value with `bits` in the places of its mask, from the lowest up.
    fn deposit(&self, mut bits: u32) -> u32 {
        let mut value = self.init & !self.mask;
        for place in (0..u32::BITS).filter(|place| self.mask >> place & 1 == 1) {
            value |= (bits & 1) << place;
            bits >>= 1;
        }
        value
    }

    /// The values that are generated for the bits of the mask.
    fn range(&self) -> RangeInclusive<u64> {
        let max = match self.max {
            0 => (1 << self.mask.count_ones()) - 1,
            max => max.into(),
        };
        self.min.into()..=max
    }

    /// How many values are generated for the bits of the mask.
    fn choices(&self) -> u64 {
        self.range().end() - self.range().start() + 1
    }

    /// Checks the `nth` field of a format, counting from 1.
    fn check(&self, nth: usize) -> Result<(), EvError> {
        let used = u64::from(self.init | self.mask);
        if !(1..=32).contains(&self.width) || used >> self.width != 0 {
            return Err(EvError(format!(
                "field {nth} needs a width of 1 to 32 bits that holds its init and its mask"
            )));
        }
        if self.range().is_empty() || self.range().end() >> self.mask.count_ones() != 0 {
            return Err(EvError(format!(
                "field {nth} needs min at most max, and a mask with bits enough for max"
            )));
        }
        Ok(())
    }
}

/// How a few bits become a whole EV.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EvFormat {
    mode: EvMode,
    fields: Vec<EvField>,
}

impl EvFormat {
    /// A format of these fields, from the top bit down.
    pub fn new(mode: EvMode, fields: Vec<EvField>) -> Result<Self, EvError> {
        for (nth, field) in (1..).zip(&fields) {
            field.check(nth)?;
        }
        let bits: usize = fields.iter().map(|field| usize::from(field.width)).sum();
        // MRC 1.0, 9.4.3.
        let most = match mode {
            EvMode::Ecmp => 16,
            EvMode::Structured => 32,
            EvMode::Srv6 => 256,
        };
        if !(1..=most).contains(&bits) {
            return Err(EvError(format!(
                "the fields have {bits} bits, and in this mode an EV has 1 to {most}"
            )));
        }
        Ok(Self { mode, fields })
    }

    /// Deals the bits of a compact EV, from its front, to the fields' masks.
    pub fn expand(&self, compact: &[u8; EV_BYTES]) -> [u8; EV_BYTES] {
        let mut bits =
            (0..8 * EV_BYTES).map(|bit| u32::from(compact[bit / 8] >> (7 - bit % 8) & 1));
        self.pack(|field| {
            let of_field = bits.by_ref().take(field.mask.count_ones() as usize);
            of_field.fold(0, |value, bit| value << 1 | bit)
        })
    }

    /// Lays the fields end to end, each with the bits that `varying` gives for its mask.
    fn pack(&self, mut varying: impl FnMut(&EvField) -> u32) -> [u8; EV_BYTES] {
        let mut bytes = [0; EV_BYTES];
        let mut bit = 0;
        for field in &self.fields {
            let value = field.deposit(varying(field));
            for place in (0..field.width).rev() {
                bytes[bit / 8] |= ((value >> place & 1) as u8) << (7 - bit % 8);
                bit += 1;
            }
        }
        bytes
    }

    /// The EV that expanded bits stand for.
    pub fn ev(&self, bytes: &[u8; EV_BYTES]) -> Ev {
        let address_at = |start: usize| Gid(std::array::from_fn(|index| bytes[start + index]));
        let [a, b, c, d, ..] = *bytes;
        match self.mode {
            EvMode::Ecmp => Ev::ecmp(u16::from_be_bytes([a, b])),
            EvMode::Structured => Ev::structured(u32::from_be_bytes([a, b, c, d])),
            EvMode::Srv6 => {
                let segment = address_at(size_of::<Gid>());
                let srh = (segment != Gid::default()).then_some(Srh { segment, is_left: true });
                Ev::srv6(UsidPath { destination: address_at(0), srh })
            }
        }
    }

    /// Up to `count` different EVs. The first field varies fastest, and where not all combinations
    /// are taken, each field still goes through its values evenly.
    pub fn generate(&self, count: usize) -> Vec<Ev> {
        let combinations = self.fields.iter().map(EvField::choices).fold(1, u64::saturating_mul);
        (0..combinations.min(count as u64))
            .map(|nth| self.combination(nth))
            .collect()
    }

    /// The `nth` EV. Each field takes one digit of `nth`, plus the digits of the fields before it, so
    /// that the later fields vary among the first few EVs too.
    fn combination(&self, nth: u64) -> Ev {
        let mut rest = nth;
        let mut digit_sum = 0;
        self.ev(&self.pack(|field| {
            digit_sum += rest % field.choices();
            rest /= field.choices();
            (field.range().start() + digit_sum % field.choices()) as u32
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn generated_evs_differ_and_spread_over_every_field() {
        let field = |min, max| EvField { width: 8, init: 0x40, mask: 0x0f, min, max };
        let format = EvFormat::new(EvMode::Structured, vec![field(1, 4), field(2, 4)]).unwrap();
        let values =
            |count| BTreeSet::from_iter(format.generate(count).iter().map(|ev| ev.value >> 16));
        assert_eq!(Vec::from_iter(values(4)), [0x4142, 0x4243, 0x4344, 0x4442]);
        assert_eq!(values(256).len(), 12);
    }
}
