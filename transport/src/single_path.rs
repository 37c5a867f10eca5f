//! The far end of a connection that keeps to one path, as RC and UC do.

use crate::cc::{NotificationPoint, NsccConfig, PathDelay, Setup};
use crate::queue::Context;
use crate::wire::{FrameMut, Network};
use crate::{Counter, Host, Nanos, Path, Qpn, Remote};

/// A connected QP's peer, the path to it, and the CNPs that it is owed.
#[derive(Debug)]
pub(crate) struct SinglePath {
    pub path: Path,
    /// The peer's QP.
    pub qpn: Qpn,
    pub notification: NotificationPoint,
}

/// Describes a path to a congestion controller.
pub(crate) fn controller_setup(
    path: &Path,
    delay: PathDelay,
    context: &Context,
    host: &impl Host,
) -> Setup {
    let port = host.port_info(path.port());
    Setup {
        rate: port.rate,
        full_packet: context.mtu.bytes() as u64,
        delay,
        dcqcn: port.dcqcn.resolve(port.rate),
        nscc: NsccConfig::default(),
    }
}

impl SinglePath {
    pub fn new(remote: &Remote, setup: &Setup) -> Self {
        Self {
            path: remote.path,
            qpn: remote.qpn,
            notification: NotificationPoint::new(&setup.dcqcn),
        }
    }

    /// Checks that a packet is from the peer's address and for ours, as rxe_recv.c's `check_addr` does.
    #[inline(always)]
    pub fn check_addresses(&self, network: &Network) -> Result<(), Counter> {
        let ours = self.path.network();
        if network.source != ours.destination {
            Err(Counter::DropWrongSource)
        } else if network.destination != ours.source {
            Err(Counter::DropWrongDestination)
        } else {
            Ok(())
        }
    }

    /// Builds the CNP that is owed, and returns its length.
    pub fn emit_cnp(
        &mut self,
        now: Nanos,
        frame: &mut FrameMut<'_>,
        context: &mut Context,
    ) -> usize {
        context.counters.bump(Counter::NpCnpSent);
        self.notification.emit(now, &self.path, self.qpn, frame)
    }
}
