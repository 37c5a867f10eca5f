//! The pass with 256-bit carry-less multiplication. The multiplier is the bottleneck, so the
//! stores cost nothing.

use std::arch::x86_64::*;

const BLOCK: usize = 128;
/// A shorter copy does not repay the last step.
pub const WORTHWHILE: usize = 4 * BLOCK;

/// x^`power` modulo the CRC's polynomial, as a factor for its bit-reflected order.
const fn factor(power: usize) -> i64 {
    let (mut remainder, mut step) = (1u32 << 31, 0);
    while step < power {
        remainder = remainder >> 1 ^ if remainder & 1 == 1 { 0xedb8_8320 } else { 0 };
        step += 1;
    }
    (remainder as i64) << 1
}

#[inline]
pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq")
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(block: &[u8; BLOCK]) -> [__m256i; 4] {
    // SAFETY: the sizes are equal, and any bytes are a valid vector.
    unsafe { std::mem::transmute(*block) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(vectors: [__m256i; 4]) -> [u8; BLOCK] {
    // SAFETY: the sizes are equal, and a vector has no padding.
    unsafe { std::mem::transmute(vectors) }
}

/// Folds each block onto the next, which leaves one block with the CRC of them all. The slices are
/// equally long, and hold a block at least.
#[target_feature(enable = "avx2,vpclmulqdq")]
pub fn copy(crc: u32, to: &mut [u8], from: &[u8]) -> u32 {
    let (low, high) = const { (factor(8 * BLOCK + 32), factor(8 * BLOCK - 32)) };
    let factors = _mm256_set_epi64x(high, low, high, low);
    let ((to, to_rest), (from, from_rest)) = (to.as_chunks_mut(), from.as_chunks());
    let mut folded = load(&from[0]);
    to[0] = store(folded);
    folded[0] = _mm256_xor_si256(folded[0], _mm256_set_epi64x(0, 0, 0, (!crc).into()));
    for (to, from) in to[1..].iter_mut().zip(&from[1..]) {
        let block = load(from);
        *to = store(block);
        for (folded, next) in folded.iter_mut().zip(block) {
            let low = _mm256_clmulepi64_epi128::<0x00>(*folded, factors);
            let high = _mm256_clmulepi64_epi128::<0x11>(*folded, factors);
            *folded = _mm256_xor_si256(_mm256_xor_si256(low, high), next);
        }
    }
    let mut last = [store(folded), [0; BLOCK]];
    last[1][..from_rest.len()].copy_from_slice(from_rest);
    to_rest.copy_from_slice(&last[1][..from_rest.len()]);
    crate::update(!0, &last.as_flattened()[..BLOCK + from_rest.len()])
}
