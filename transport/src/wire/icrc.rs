//! The invariant CRC: zlib's CRC-32 over the packet from its IP header on, with every field
//! that a router may change taken as all ones.

use super::Frame;
use super::headers::BTH_LEN;
use super::net::{IPV4_LEN, IPV6_LEN, UDP_LEN};

pub(crate) const LEN: usize = 4;

/// Eight bytes of ones stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;
const IPV4_HEADERS: usize = IPV4_LEN + UDP_LEN + BTH_LEN;
const IPV6_HEADERS: usize = IPV6_LEN + UDP_LEN + BTH_LEN;
/// A packet with no more than this behind its BTH takes one pass, which halves its cost.
pub(crate) const SHORT: usize = 48;

/// Ones at the given bytes of an IP header, at the UDP checksum and at the BTH's ECN bits.
const fn mask<const N: usize>(first: u8, ip: [usize; 4]) -> [u8; N] {
    let (mut mask, udp) = ([0; N], N - UDP_LEN - BTH_LEN);
    let ones = [ip[0], ip[1], ip[2], ip[3], udp + 6, udp + 7, udp + UDP_LEN + 4];
    let mut index = 0;
    while index < ones.len() {
        mask[ones[index]] = 0xff;
        index += 1;
    }
    mask[0] = first;
    mask
}

/// TOS, TTL and checksum.
const IPV4_MASK: [u8; IPV4_HEADERS] = mask(0, [1, 8, 10, 11]);
/// Traffic class, flow label and hop limit.
const IPV6_MASK: [u8; IPV6_HEADERS] = mask(0x0f, [1, 2, 3, 7]);

/// The ICRC of a packet, given its bytes from the IP header through the BTH, and all that follows
/// up to the ICRC. It goes on the wire little-endian.
#[inline]
pub(crate) fn compute(headers: &[u8], rest: Frame<'_>) -> u32 {
    match headers.len() {
        IPV4_HEADERS => compute_masked(headers, &IPV4_MASK, rest),
        _ => compute_masked(headers, &IPV6_MASK, rest),
    }
}

#[inline]
fn compute_masked<const N: usize>(headers: &[u8], mask: &[u8; N], rest: Frame<'_>) -> u32 {
    let mut start = [0xff; LRH_LEN + IPV6_HEADERS + SHORT];
    let (headers, end) = (&headers[..N], LRH_LEN + N);
    start[LRH_LEN..end].copy_from_slice(&std::array::from_fn::<_, N, _>(|i| headers[i] | mask[i]));
    if rest.len() <= SHORT {
        rest.copy_to(&mut start[end..end + rest.len()]);
        return xroce_crc::update(0, &start[..end + rest.len()]);
    }
    let parts = rest.parts().into_iter().filter(|part| !part.is_empty());
    parts.fold(xroce_crc::update(0, &start[..end]), xroce_crc::update)
}
