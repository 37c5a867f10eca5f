//! The attributes that a QP is made with, and those that come with each change of its state.

use super::{Access, CqId, PdId, QpError, QpState, SrqId, limits};
use crate::{Class, Congestion, Mtu, Path, PathDelay, Psn, QpType, Qpn};

/// What is fixed when a QP is made.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    /// The QP's transport service.
    pub qp_type: QpType,
    /// The domain whose regions the QP reaches.
    pub pd: PdId,
    /// Where the QP's sends complete.
    pub send_cq: CqId,
    /// Where the QP's receives complete.
    pub receive_cq: CqId,
    /// Where the QP's receives come from, if not from a queue of its own.
    pub srq: Option<SrqId>,
    /// How many sends may be outstanding. 128 by default.
    pub send_depth: usize,
    /// How many receives may be posted. 128 by default.
    pub receive_depth: usize,
    /// The longest scatter/gather list. 1 by default.
    pub max_sge: usize,
    /// The most inline data in a request. 0 by default.
    pub max_inline: usize,
    /// How the QP reacts to congestion. By default RC uses DCQCN, MRC NSCC, and UC
    /// nothing.
    pub congestion: Congestion,
}

impl QpConfig {
    /// The default settings, with one CQ for sends and receives.
    pub fn new(qp_type: QpType, pd: PdId, cq: CqId) -> Self {
        Self {
            qp_type,
            pd,
            send_cq: cq,
            receive_cq: cq,
            srq: None,
            send_depth: 128,
            receive_depth: 128,
            max_sge: 1,
            max_inline: 0,
            congestion: qp_type.congestion(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), QpError> {
        self.congestion.check(self.qp_type)?;
        QpError::at_most("send_depth", self.send_depth, limits::MAX_DEPTH)?;
        QpError::at_most("receive_depth", self.receive_depth, limits::MAX_DEPTH)?;
        QpError::at_most("max_sge", self.max_sge, limits::MAX_SGE)?;
        QpError::at_most("max_inline", self.max_inline, limits::MAX_INLINE)
    }
}

/// The other end of a connected QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The path to the peer. Only packets between its two addresses are accepted.
    pub path: Path,
    /// The peer's QP.
    pub qpn: Qpn,
    /// The PSN of the first packet that the peer will send.
    pub psn: Psn,
}

/// What a QP needs in order to receive.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveParams {
    /// The path MTU, the same at both ends.
    pub mtu: Mtu,
    /// The peer; `None` on UD.
    pub remote: Option<Remote>,
    /// How many of the peer's READs and atomics the QP serves at once. 16 by default.
    pub max_dest_rd_atomic: u8,
    /// The code of the wait that the QP's RNR NAKs ask for. 12 (0.64 ms) by default.
    pub min_rnr_timer: u8,
    /// The class of the QP's ACKs and NAKs. By default they have the path's.
    pub ack_class: Option<Class>,
    /// What an RC QP's congestion control is told of the path. By default its length is unknown.
    pub delay: PathDelay,
}

impl ReceiveParams {
    /// The default settings.
    pub fn new(mtu: Mtu, remote: Option<Remote>) -> Self {
        Self {
            mtu,
            remote,
            max_dest_rd_atomic: 16,
            min_rnr_timer: 12,
            ack_class: None,
            delay: PathDelay::UNKNOWN,
        }
    }

    pub(crate) fn check(&self, qp_type: QpType) -> Result<(), QpError> {
        if self.remote.is_some() != qp_type.is_connected() {
            return Err(QpError::Remote);
        }
        QpError::at_most("max_dest_rd_atomic", self.max_dest_rd_atomic, limits::MAX_RD_ATOMIC)?;
        QpError::at_most("min_rnr_timer", self.min_rnr_timer, limits::MAX_RNR_TIMER)
    }
}

/// What a QP needs in order to send. UC and UD use only the PSN.
#[derive(Clone, Copy, Debug)]
pub struct SendParams {
    /// The PSN of the QP's first packet.
    pub psn: Psn,
    /// The ACK timeout is 4.096 µs × 2^`timeout`, and 0 means none. 14 (67 ms) by default.
    /// On MRC it is 1.024 µs × 2^`timeout`, up to 24.
    pub timeout: u8,
    /// How often the QP sends again without progress before it fails. 7 by default. On MRC these are
    /// the linear retries, which exponential ones follow.
    pub retry_count: u8,
    /// How often the QP sends again after an RNR NAK before it fails. 7, the default, means for ever.
    pub rnr_retry: u8,
    /// How many READs and atomics the QP has outstanding. 16 by default.
    pub max_rd_atomic: u8,
    /// How many packets may be in flight to the peer's address, over all QPs: what the
    /// receive rings at both ends can hold. 128 by default.
    pub window: u32,
}

impl SendParams {
    /// The default settings.
    pub fn new(psn: Psn) -> Self {
        Self {
            psn,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            max_rd_atomic: 16,
            window: 128,
        }
    }

    pub(crate) fn check(&self) -> Result<(), QpError> {
        if self.window == 0 {
            return Err(QpError::ZeroWindow);
        }
        QpError::at_most("timeout", self.timeout, limits::MAX_TIMEOUT)?;
        QpError::at_most("retry_count", self.retry_count, limits::MAX_RETRIES)?;
        QpError::at_most("rnr_retry", self.rnr_retry, limits::MAX_RETRIES)?;
        QpError::at_most("max_rd_atomic", self.max_rd_atomic, limits::MAX_RD_ATOMIC)?;
        QpError::at_most("window", self.window as usize, limits::MAX_WINDOW as usize)
    }
}

/// A change of state, with the attributes that it needs.
#[derive(Clone, Copy, Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "a transition is passed once and never stored"
)]
pub enum Transition {
    /// From any state. Outstanding work is forgotten, without completions.
    Reset,
    /// From RESET or INIT.
    Init {
        /// What peers may do through this QP, where a region allows it too.
        access: Access,
        /// The key that UD packets must carry.
        qkey: u32,
    },
    /// From INIT.
    ReadyToReceive(ReceiveParams),
    /// From RTR, or from SQE.
    ReadyToSend(SendParams),
    /// From any state. Outstanding work is flushed.
    Error,
}

impl Transition {
    /// The state that the transition leads to.
    pub fn target(&self) -> QpState {
        match self {
            Self::Reset => QpState::Reset,
            Self::Init { .. } => QpState::Init,
            Self::ReadyToReceive(_) => QpState::Rtr,
            Self::ReadyToSend(_) => QpState::Rts,
            Self::Error => QpState::Error,
        }
    }
}

/// What may change without a change of state. `None` leaves a setting as it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Adjustment {
    /// What peers may do.
    pub access: Option<Access>,
    /// UD's key.
    pub qkey: Option<u32>,
    /// The code of the wait that RNR NAKs ask for, from RTR on.
    pub min_rnr_timer: Option<u8>,
    /// Whether the peer's next packet raises [`Event::QpFirstPacket`](crate::Event::QpFirstPacket).
    pub reports_first_packet: Option<bool>,
}
