//! A lock that is safe inside `malloc` and in signal handlers.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::machine;

/// The process that has made the leases, or 0 before the first.
pub static PROCESS: AtomicU32 = AtomicU32::new(0);

pub struct SpinLock {
    /// The thread that has it, or 0.
    holder: AtomicUsize,
}

#[inline]
fn this_thread() -> usize {
    // SAFETY: it only reads the thread's own pointer.
    unsafe { libc::pthread_self() as usize }
}

impl SpinLock {
    pub const fn new() -> Self {
        Self { holder: AtomicUsize::new(0) }
    }

    pub fn is_held_here(&self) -> bool {
        self.holder.load(Relaxed) == this_thread()
    }

    /// It fails only in a child that was forked while another thread had the lock.
    #[inline]
    pub fn acquire(&self) -> bool {
        self.try_acquire() || self.wait()
    }

    #[inline]
    pub fn release(&self) {
        self.holder.store(0, Release);
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        self.holder.compare_exchange(0, this_thread(), Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn wait(&self) -> bool {
        /// About as long as a copy takes.
        const SPINS: u32 = 200;
        loop {
            for _ in 0..SPINS {
                if self.holder.load(Relaxed) == 0 && self.try_acquire() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if PROCESS.load(Relaxed) != std::process::id() {
                return false;
            }
            machine::nap();
        }
    }
}
