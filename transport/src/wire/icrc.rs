//! The invariant CRC: zlib's CRC-32 over the packet from its IP header on, with every field
//! that a router may change taken as all ones.

use super::Frame;
use super::headers::BTH_LEN;
use super::net::{IPV4_LEN, IPV6_LEN, UDP_LEN};

pub(crate) const LEN: usize = 4;

/// The CRC after the eight bytes of 0xff that stand in for InfiniBand's local route header.
const AFTER_LRH: u32 = 0x2144_df1c;

/// The ICRC of a packet, given its bytes from the IP header through the BTH, and all that follows
/// up to the ICRC. It goes on the wire little-endian.
#[inline]
pub(crate) fn compute(headers: &[u8], rest: Frame<'_>) -> u32 {
    let mut masked = [0; IPV6_LEN + UDP_LEN + BTH_LEN];
    let masked = &mut masked[..headers.len()];
    masked.copy_from_slice(headers);
    let udp = headers.len() - UDP_LEN - BTH_LEN;
    if udp == IPV4_LEN {
        for tos_ttl_checksum in [1, 8, 10, 11] {
            masked[tos_ttl_checksum] = 0xff;
        }
    } else {
        masked[0] |= 0x0f;
        for class_label_hop_limit in [1, 2, 3, 7] {
            masked[class_label_hop_limit] = 0xff;
        }
    }
    for checksum_and_ecn_bits in [6, 7, UDP_LEN + 4] {
        masked[udp + checksum_and_ecn_bits] = 0xff;
    }
    let mut crc = crc32fast::Hasher::new_with_initial(AFTER_LRH);
    crc.update(masked);
    for part in rest.parts() {
        if !part.is_empty() {
            crc.update(part);
        }
    }
    crc.finalize()
}
