//! NSCC's window: its bounds, and the receiver's penalty.

use super::Signal;

/// A window in bytes, from one packet up to a ceiling.
#[derive(Debug)]
pub(super) struct Window {
    bytes: f64,
    floor: f64,
    ceiling: f64,
    /// What it was before the receiver's penalty, while that lasts.
    before_penalty: Option<f64>,
}

impl Window {
    pub fn new(bytes: f64, floor: f64, ceiling: f64) -> Self {
        let mut window = Self { bytes, floor, ceiling, before_penalty: None };
        window.set_ceiling(ceiling);
        window
    }

    #[inline]
    pub fn get(&self) -> f64 {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: f64) {
        self.bytes = bytes.clamp(self.floor, self.ceiling);
    }

    /// Changes it by `bytes`, which may be negative.
    #[inline]
    pub fn add(&mut self, bytes: f64) {
        self.set(self.bytes + bytes);
    }

    pub fn ceiling(&self) -> f64 {
        self.ceiling
    }

    pub fn set_ceiling(&mut self, ceiling: f64) {
        self.ceiling = ceiling.max(self.floor);
        self.set(self.bytes);
    }

    /// Shrinks while a SACK carries a penalty, and is restored afterwards if the receiver says so.
    #[inline]
    pub fn follow_penalty(&mut self, signal: &Signal, in_flight: u64) {
        if signal.penalty > 0 {
            self.before_penalty.get_or_insert(self.bytes);
            let cut = f64::from(signal.penalty) * signal.bytes as f64 / 128.0;
            self.set(self.bytes.min(in_flight as f64) - cut);
        } else if let Some(before) = self.before_penalty.take()
            && signal.restore
        {
            self.set(before);
        }
    }
}
