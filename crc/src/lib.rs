//! A copy and its CRC-32 in one pass. It is a crate of its own so that the transport needs no
//! `unsafe`.

#[cfg(target_arch = "x86_64")]
mod avx2;

/// Continues zlib's CRC-32 `crc` over `bytes`.
#[inline]
pub fn update(crc: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

/// Copies `from` to `to`, and continues `crc` over what it wrote.
///
/// # Panics
/// If the lengths differ.
#[inline]
pub fn copy(crc: u32, to: &mut [u8], from: &[u8]) -> u32 {
    assert_eq!(to.len(), from.len());
    #[cfg(target_arch = "x86_64")]
    if from.len() >= avx2::WORTHWHILE && avx2::is_available() {
        // SAFETY: the CPU has the features that the function is compiled for.
        return unsafe { avx2::copy(crc, to, from) };
    }
    to.copy_from_slice(from);
    update(crc, to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pass_equals_a_copy_and_then_a_crc() {
        let source: Vec<_> =
            (0..4300u32).map(|index| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
        for len in 0..4200 {
            let (from, start) = (&source[len % 67..][..len], len as u32 * 0x1_0001);
            let mut to = vec![0; len];
            assert_eq!((copy(start, &mut to, from), &to[..]), (update(start, from), from));
        }
    }
}
