//! How large the rings of AF_XDP are made, and how many frames may be on their way to a NIC.

use xroce_transport::wire::MAX_FRAME;

use crate::host::Driver;

/// A long path does not enlarge an interface's receive rings beyond this many bytes in all.
pub const MOST_MEMORY: usize = 256 << 20;

/// The receive chunks for each queue: enough to fill the hardware's ring, and to ride out a pause
/// of 150 µs at line rate. A virtual link has no rate, and is fastest with few.
pub fn rx_chunks(driver: &Driver) -> u32 {
    let Some(ring) = driver.ring else { return 512 };
    let bytes = u64::from(driver.speed.unwrap_or(25_000)) * 150 / 8;
    let chunks = u64::from(ring) + bytes / 2048;
    (chunks.clamp(1024, 8192) as u32).next_power_of_two()
}

/// Few, since a queued frame can be neither paced nor paused, yet enough for 25 µs at 100 Gb/s. But ice
/// completes nothing until its own ring is empty, and the wire would idle until we had filled it again.
pub fn tx_chunks(driver: &Driver, zero_copy: bool) -> u32 {
    let completes_late = driver.facts().xdp.is_some_and(|xdp| xdp.completes_late);
    let ring = driver.tx_ring.filter(|_| zero_copy && completes_late);
    ring.map_or(256, |ring| (2 * ring).clamp(256, 4096).next_power_of_two())
}

/// How many frames of an interface's MTU the NIC's own receive ring holds, if it has one. A burst
/// must fit there too, since the kernel may be late to empty it.
pub fn frames_in_hardware(driver: &Driver, mtu: usize) -> Option<usize> {
    /// The largest buffer for which drivers commonly use one descriptor.
    const BUFFER: usize = 3072;
    Some(driver.ring? as usize / mtu.min(MAX_FRAME).div_ceil(BUFFER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn receive_rings_grow_with_the_hardware_ring_and_the_rate() {
        let chunks = |ring, speed| rx_chunks(&Driver { ring, speed, ..Driver::default() });
        assert_eq!(chunks(None, Some(10_000)), 512);
        assert_eq!(chunks(Some(512), Some(10_000)), 1024);
        assert_eq!(chunks(Some(1024), Some(100_000)), 2048);
        assert_eq!(chunks(Some(2048), Some(400_000)), 8192);
    }
}
