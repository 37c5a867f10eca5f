//! DCQCN's notification point: it answers marked packets with CNPs, but not too often.

use super::{DcqcnParam, DcqcnParams, DcqcnVariant};
use crate::wire::{FrameMut, Headers};
use crate::{Class, Flow, NEVER, Nanos, Remote};

#[derive(Debug)]
pub(crate) struct Notifier {
    pub class: Class,
    gap: Nanos,
    /// A mark inside the gap gets its CNP when the gap ends, as in the paper, rather than none.
    defers: bool,
    quiet_until: Nanos,
    deferred: bool,
    owed: bool,
}

impl Notifier {
    pub fn new(params: &DcqcnParams) -> Self {
        Self {
            class: params.cnp_class(),
            gap: params.time(DcqcnParam::MinTimeBetweenCnps),
            defers: params.variant == DcqcnVariant::Paper,
            quiet_until: 0,
            deferred: false,
            owed: false,
        }
    }

    pub fn handle_mark(&mut self, now: Nanos) {
        self.owed |= now >= self.quiet_until;
        self.deferred = self.defers && !self.owed;
    }

    #[inline]
    pub fn has_cnp(&self) -> bool {
        self.owed
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        if self.deferred { self.quiet_until } else { NEVER }
    }

    pub fn handle_timeout(&mut self, now: Nanos) {
        if self.deferred {
            self.handle_mark(now);
        }
    }

    /// Builds the CNP that is owed. A ConnectX sends them from UDP port 0. On a path that an EV
    /// has chosen it keeps the port, since another may lead onto a path that is denied.
    pub fn emit(&mut self, now: Nanos, remote: &Remote, frame: &mut FrameMut<'_>) -> usize {
        (self.owed, self.quiet_until) = (false, now + self.gap);
        let mut path = remote.path.with_class(self.class);
        if !path.is_steered() {
            path = path.with_flow(Flow { label: path.network().flow_label, source_port: 0 });
        }
        path.build_with(frame, &Headers::cnp(remote.qpn), &Headers::CNP_PAYLOAD)
    }
}
