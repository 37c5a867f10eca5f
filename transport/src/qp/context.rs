//! The part of a QP that every service shares.

use crate::queue::SendQueue;
use crate::{Access, Completion, Counter, Counters, Host, Mtu, QpConfig, QpType, Qpn, Status};

/// The QP cannot go on. The completion or event that says why has been made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fatal;

#[derive(Debug)]
pub(crate) struct Context {
    pub qpn: Qpn,
    pub config: QpConfig,
    pub access: Access,
    pub qkey: u32,
    pub mtu: Mtu,
    pub sq: SendQueue,
    pub counters: Counters,
}

impl Context {
    pub fn new(qpn: Qpn, config: QpConfig) -> Self {
        let datagrams = config.qp_type == QpType::Ud;
        Self {
            qpn,
            config,
            access: Access::empty(),
            qkey: 0,
            mtu: Mtu::MIN,
            sq: SendQueue::new(config.send_depth, config.max_sge, config.max_inline, datagrams),
            counters: Counters::default(),
        }
    }

    /// Ends the oldest send request. False if there is none.
    #[inline]
    pub fn complete_send(&mut self, host: &mut impl Host, status: Status) -> bool {
        let Some(wqe) = self.sq.pop() else { return false };
        if status != Status::Success {
            self.count_send_error(status);
        } else if !wqe.signaled {
            return true;
        }
        let kind = wqe.operation.completion();
        host.complete(
            self.config.send_cq,
            Completion::new(wqe.id, status, kind, self.qpn, wqe.len),
        );
        true
    }

    /// Fails the oldest send request.
    pub fn fail_send(&mut self, host: &mut impl Host, status: Status) -> Fatal {
        self.complete_send(host, status);
        Fatal
    }

    pub fn flush_sends(&mut self, host: &mut impl Host) {
        while self.complete_send(host, Status::Flushed) {}
    }

    #[cold]
    fn count_send_error(&mut self, status: Status) {
        self.counters.bump(Counter::ReqCqeError);
        self.counters.bump(match status {
            Status::Flushed => Counter::ReqCqeFlushError,
            Status::RemoteAccess => Counter::ReqRemoteAccessErrors,
            Status::RemoteInvalidRequest => Counter::ReqRemoteInvalidRequest,
            Status::RetryExceeded => Counter::ReqTransportRetriesExceeded,
            Status::RnrRetryExceeded => Counter::ReqRnrRetriesExceeded,
            _ => return,
        });
    }
}
