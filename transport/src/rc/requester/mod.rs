//! The RC requester. This file has its state and builds its packets. `responses` takes the answers,
//! and goes back when one is missing.

mod meter;
mod responses;

use std::ops::Range;

use meter::{AckMeter, Timed};

use crate::queue::segment::{self, Segment};
use crate::queue::{Context, Fatal, SendQueue, Wqe};
use crate::single_path::SinglePath;
use crate::wire::{AtomicEth, FrameMut, Headers, Opcode, Reth};
use crate::{
    Counter, Host, NEVER, Nanos, Operation, Opportunity, Psn, QpType, Qpn, RemoteAddress,
    SendParams, Status,
};

/// At least one packet in this many asks for an ACK.
const ACK_INTERVAL: u8 = 16;
/// A long READ is asked for in pieces, of which this many fit the window.
const READ_PIECES: u32 = 4;
/// The packets in such a piece if a controller steers the window, which may be far smaller. A long
/// path needs more.
const STEERED_READ_PIECE: u32 = 8;

/// The sending half of an RC QP.
///
/// Packets are named by sequence numbers, which are PSNs that never wrap. Their order is always
/// `oldest_unacked <= next <= furthest_end`.
#[derive(Debug)]
pub(super) struct Requester {
    params: SendParams,
    /// The oldest unacknowledged packet, which belongs to the oldest request.
    oldest_unacked: u64,
    /// The next packet to send.
    next: u64,
    /// The send queue position of the request that `next` belongs to.
    wqe_cursor: u64,
    /// The packet after the latest that asked for an answer. The timeout runs only for such packets,
    /// since a pacer or a pause may hold back the next one for longer than the timeout.
    asked_end: u64,
    /// The packet after the furthest ever sent.
    furthest_end: u64,
    /// At least one packet in this many asks for an ACK.
    ack_interval: u8,
    /// The most packets that one READ request asks for.
    read_piece: u32,
    /// The READ and atomic request packets between `oldest_unacked` and `next`.
    rd_atomics: u8,
    retries_left: u8,
    rnr_retries_left: u8,
    /// Whether the requester has gone back, and has had no progress since. The answers to what it sent
    /// before are still arriving, and each would otherwise look like a new gap.
    is_recovering: bool,
    /// Whether `deadline` ends the wait after an RNR NAK, and not the wait for an ACK.
    is_in_rnr_wait: bool,
    deadline: Nanos,
    /// The one packet that is timed for `least_round_trip`. It is never one that has been sent twice,
    /// since its answer may be to either time.
    timed: Option<Timed>,
    least_round_trip: Nanos,
    pub ack_meter: Option<Box<AckMeter>>,
}

/// A request packet that has been built.
struct Built {
    frame_len: usize,
    /// The bytes of data in the packet.
    payload: usize,
    /// The sequence numbers that the packet takes. A READ takes one for each response.
    packets: u32,
    asks_for_answer: bool,
}

/// The ACK timeout with this exponent, in nanoseconds.
#[inline]
fn timeout(exponent: u8) -> Nanos {
    QpType::Rc.timeout_unit() << exponent
}

/// The most packets that one READ request asks for, on a path that holds `path_packets`.
fn read_piece(params: &SendParams, is_steered: bool, path_packets: u32) -> u32 {
    let most = (params.window / READ_PIECES).max(1);
    if !is_steered {
        return most;
    }
    // The READs that may be outstanding must fill the path, with a quarter to spare.
    let needed = path_packets.saturating_add(path_packets / 4);
    let filling = needed.div_ceil(params.max_rd_atomic.max(1).into());
    filling.max(STEERED_READ_PIECE).min(most)
}

impl Requester {
    /// `path_packets` is how many full packets the path holds, or 0 if that is not known.
    pub fn new(context: &Context, params: SendParams, path_packets: u32) -> Self {
        let start = params.psn.get().into();
        // A controller that steers by ACKs gets one for every packet.
        let is_metered = context.config.congestion.properties().needs_acks;
        Self {
            params,
            oldest_unacked: start,
            next: start,
            wqe_cursor: context.sq.head(),
            asked_end: start,
            furthest_end: start,
            ack_interval: if is_metered { 1 } else { ACK_INTERVAL },
            read_piece: read_piece(&params, is_metered, path_packets),
            rd_atomics: 0,
            retries_left: params.retry_count,
            rnr_retries_left: params.rnr_retry,
            is_recovering: false,
            is_in_rnr_wait: false,
            deadline: NEVER,
            timed: None,
            least_round_trip: NEVER,
            ack_meter: is_metered.then(|| Box::new(AckMeter::new())),
        }
    }

    #[inline]
    pub fn params(&self) -> &SendParams {
        &self.params
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        (self.next - self.oldest_unacked) as u32
    }

    /// Whether a packet in flight has asked for an answer.
    #[inline]
    pub fn awaits_answer(&self) -> bool {
        self.asked_end > self.oldest_unacked
    }

    pub fn packets_delivered(&self) -> u64 {
        self.oldest_unacked
    }

    pub fn least_round_trip(&self) -> Option<Nanos> {
        (self.least_round_trip != NEVER).then_some(self.least_round_trip)
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.deadline
    }

    /// Raises the exponent of the ACK timeout, also for the packets that are in flight.
    pub fn lengthen_timeout(&mut self, exponent: u8) {
        // An exponent of 0 is no timeout at all.
        if self.params.timeout == 0 || self.params.timeout >= exponent {
            return;
        }
        if !self.is_in_rnr_wait {
            let longer_by = timeout(exponent) - timeout(self.params.timeout);
            self.deadline = self.deadline.saturating_add(longer_by);
        }
        self.params.timeout = exponent;
    }

    /// Whether there is a request packet that may be sent, if the window and the pacer allow.
    #[inline]
    pub fn is_ready(&self, sq: &SendQueue) -> bool {
        let Some(wqe) = sq.get(self.wqe_cursor).filter(|_| !self.is_in_rnr_wait) else {
            return false;
        };
        if wqe.fault.is_some() {
            // The request fails when it is asked for a packet, which must be in its turn.
            return self.wqe_cursor == sq.head();
        }
        let is_fenced = wqe.fence && self.next == wqe.first && self.rd_atomics > 0;
        // rxe_req.c, check_init_depth.
        let is_too_deep =
            wqe.operation.is_rd_atomic() && self.rd_atomics >= self.params.max_rd_atomic;
        !is_fenced && !is_too_deep
    }

    /// The index after the last packet of the READ request that covers packet `index` of `wqe`.
    ///
    /// A responder sends all that is asked for at once, so we ask for a long READ in pieces that fit
    /// the window. Their bounds are fixed, since a retry must lie within its original (rxe_resp.c,
    /// duplicate_request).
    #[inline]
    fn piece_end(&self, wqe: &Wqe, index: u32) -> u32 {
        ((index / self.read_piece + 1) * self.read_piece).min(wqe.packets)
    }

    /// Builds the next request packet, and returns its length. Returns `None` if the request's memory
    /// has gone, which fails the request in its turn.
    #[inline]
    pub fn emit(
        &mut self,
        opportunity: Opportunity,
        peer: &SinglePath,
        frame: &mut FrameMut<'_>,
        context: &mut Context,
        host: &mut impl Host,
    ) -> Result<Option<usize>, Fatal> {
        let now = opportunity.now;
        let Some(wqe) = context.sq.get(self.wqe_cursor) else {
            return Ok(None);
        };
        if let Some(status) = wqe.fault {
            return Err(context.fail_send(host, status));
        }
        let index = (self.next - wqe.first) as u32;
        let request_end = wqe.end();
        // Only SENDs and WRITEs are cut into segments. The other branch is for READs and atomics.
        let built = if let Some(mut headers) = segment::headers(context, wqe, index, peer.qpn) {
            let asks_for_answer =
                opportunity.fills_window || self.needs_ack(wqe, &headers, &context.sq);
            if asks_for_answer {
                headers.bth.set_ack_request();
            }
            let segment = Segment::new(context, self.wqe_cursor, wqe, index);
            let Ok(frame_len) = segment.build(&peer.path, None, &headers, frame, context, host)
            else {
                context.sq.set_fault(self.wqe_cursor, Status::LocalProtection);
                // No later packet will ask for the ACK that the earlier ones need.
                self.await_answer(now);
                return Ok(None);
            };
            Built {
                frame_len,
                payload: segment.len,
                packets: 1,
                asks_for_answer,
            }
        } else {
            let piece = index..self.piece_end(wqe, index);
            let packets = piece.end - piece.start;
            let headers = rd_atomic_headers(context, wqe, piece, peer.qpn);
            self.rd_atomics += 1;
            let frame_len = peer.path.build_with(frame, &headers, &[]);
            Built {
                frame_len,
                payload: 0,
                packets,
                asks_for_answer: true,
            }
        };
        self.record(now, &built, request_end, context);
        Ok(Some(built.frame_len))
    }

    /// Whether the next packet, of a SEND or a WRITE, must ask for an ACK.
    #[inline(always)]
    fn needs_ack(&self, wqe: &Wqe, headers: &Headers, sq: &SendQueue) -> bool {
        let is_due = self.next + 1 >= self.asked_end + u64::from(self.ack_interval);
        // rxe_req.c asks at the end of every message. We leave that to the next message if nobody
        // waits for this one, and the next can go at once.
        let can_go =
            |next: &Wqe| !next.operation.is_rd_atomic() && !next.fence && next.fault.is_none();
        is_due
            || (headers.opcode.position.last
                && (wqe.signaled || !sq.get(self.wqe_cursor + 1).is_some_and(can_go)))
    }

    /// Accounts for a packet that is being sent. Its request's packets end before `request_end`.
    #[inline(always)]
    fn record(&mut self, now: Nanos, built: &Built, request_end: u64, context: &mut Context) {
        if self.next < self.furthest_end {
            context.counters.bump(Counter::TxRetransmitted);
        } else {
            context.counters.add(Counter::TxDataBytes, built.payload as u64);
            if built.asks_for_answer {
                let timed = Timed { sequence: self.next, sent: now };
                self.timed.get_or_insert(timed);
                if let Some(meter) = &mut self.ack_meter {
                    meter.sent(timed);
                }
            }
        }
        self.next += u64::from(built.packets);
        self.furthest_end = self.furthest_end.max(self.next);
        if self.next == request_end {
            self.wqe_cursor += 1;
        }
        if built.asks_for_answer {
            self.await_answer(now);
        }
    }

    /// Has the timeout run until all that has been sent is answered.
    #[inline]
    fn await_answer(&mut self, now: Nanos) {
        let was_waiting = self.awaits_answer();
        self.asked_end = self.next;
        if !was_waiting {
            self.restart_timer(now);
        }
    }

    #[inline]
    fn restart_timer(&mut self, now: Nanos) {
        if !self.is_in_rnr_wait {
            let is_running = self.awaits_answer() && self.params.timeout > 0;
            self.deadline = if is_running {
                now + timeout(self.params.timeout)
            } else {
                NEVER
            };
        }
    }
}

/// The headers of the request for an atomic, or for these `packets` of a READ.
#[inline]
fn rd_atomic_headers(context: &Context, wqe: &Wqe, packets: Range<u32>, to: Qpn) -> Headers {
    let psn = Psn::new(wqe.first as u32).plus(packets.start);
    let atomic = |opcode, at: RemoteAddress, swap_add: u64, compare: u64| Headers {
        atomic: AtomicEth {
            va: at.addr.into(),
            rkey: at.rkey.into(),
            swap_add: swap_add.into(),
            compare: compare.into(),
        },
        ..Headers::new(opcode, to, psn)
    };
    let mut headers = match wqe.operation {
        Operation::FetchAdd { at, add } => atomic(Opcode::FETCH_ADD, at, add, 0),
        Operation::CompareSwap { at, compare, swap } => {
            atomic(Opcode::COMPARE_SWAP, at, swap, compare)
        }
        Operation::Read { from } => {
            let start = context.mtu.offset(packets.start);
            let len = context.mtu.offset(packets.end).min(wqe.len) - start;
            let reth = Reth::new(from.offset(start.into()).addr, from.rkey, len);
            Headers { reth, ..Headers::new(Opcode::READ, to, psn) }
        }
        Operation::Send { .. } | Operation::Write { .. } => {
            unreachable!("segment::headers takes SENDs and WRITEs")
        }
    };
    headers.bth.set_ack_request();
    headers
}
