//! Cuts SENDs and WRITEs into packets. Any packet can be built at any time from its work request,
//! so nothing is kept for retransmission.

use crate::host::gather;
use crate::qp::Context;
use crate::queue::Wqe;
use crate::wire::{FrameMut, Headers, Opcode, Position, Reth, Verb};
use crate::{Access, Data, Flow, Host, MemoryFault, Operation, Path, PdId, Psn, Qpn, Sge, Span};

/// The headers of the `index`th packet of a SEND or WRITE, or `None` for any other request.
#[inline(always)]
pub(crate) fn headers(context: &Context, wqe: &Wqe, index: u32, to: Qpn) -> Option<Headers> {
    let (verb, immediate, reth) = match wqe.operation {
        Operation::Send { immediate } => (Verb::Send, immediate, Reth::default()),
        Operation::Write { to, immediate } => {
            (Verb::Write, immediate, Reth::new(to.addr, to.rkey, wqe.len))
        }
        _ => return None,
    };
    let position = Position { first: index == 0, last: index + 1 == wqe.packets };
    let service = context.config.qp_type.service();
    let opcode = Opcode::data(service, verb, position, immediate.is_some())?;
    let mut headers = Headers::new(opcode, to, Psn::new(wqe.first as u32).plus(index));
    headers.reth = reth;
    headers.immediate = immediate.unwrap_or(0).into();
    let completes_a_receive = position.last && (verb == Verb::Send || immediate.is_some());
    if wqe.solicited && completes_a_receive {
        headers.bth.set_solicited();
    }
    Some(headers)
}

/// Builds the `index`th packet of the request of `len` bytes at `position` in the send queue.
#[inline(always)]
pub(crate) fn build(
    context: &Context,
    (position, len, index): (u64, u32, u32),
    (path, flow, headers): (&Path, Option<Flow>, &Headers),
    frame: &mut FrameMut<'_>,
    host: &mut impl Host,
) -> Result<usize, MemoryFault> {
    let (start, len) = (context.mtu.offset(index) as usize, context.mtu.payload(len, index));
    let pd = context.config.pd;
    let data = context.sq.data(position);
    let span = match data {
        // A request is as long as its list.
        Data::List([only]) if len > 0 => {
            let addr = only.addr.checked_add(start as u64).ok_or(MemoryFault)?;
            Some(Span { key: only.lkey, addr, len })
        }
        Data::List(sges) if len > 0 => {
            return build_gathered((path, flow, *headers), (pd, sges), (start, len), frame, host);
        }
        _ => None,
    };
    path.build(
        frame,
        (flow, headers),
        len,
        #[inline(always)]
        |out| match (span, data) {
            (Some(span), _) => host.read_memory(
                pd,
                Access::empty(),
                span,
                #[inline(always)]
                |memory| out.append(memory),
            ),
            (None, Data::Inline(bytes)) => {
                out.append(&bytes[start..start + len]);
                Ok(())
            }
            (None, Data::List(_)) => Ok(()),
        },
    )
}

#[inline(never)]
fn build_gathered(
    (path, flow, headers): (&Path, Option<Flow>, Headers),
    list: (PdId, &[Sge]),
    range: (usize, usize),
    frame: &mut FrameMut<'_>,
    host: &mut impl Host,
) -> Result<usize, MemoryFault> {
    path.build(frame, (flow, &headers), range.1, |out| gather(host, list, range, out))
}
