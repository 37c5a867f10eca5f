//! The list of all leases, and the lock that keeps copies apart from changes to their pages.
//!
//! `free` comes here while it has the heap's lock. So nothing may allocate or free under ours.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::lock::{PROCESS, SpinLock};
use super::machine::set_signal_mask;
use super::{Lease, overlap};
use crate::abi::{Fault, Result};

/// Held for each copy, for each call that affects a lease, and to add a lease.
pub static PAGES: SpinLock = SpinLock::new();

/// A lease, with a copy of its range so that a search reads only one array.
#[derive(Clone)]
struct Entry {
    pages: Range<usize>,
    lease: *const Lease,
}

/// It has a lock of its own, so that calls about other memory neither wait for a copy nor delay one.
struct List {
    lock: SpinLock,
    entries: UnsafeCell<Vec<Entry>>,
}

// SAFETY: only the lock's holder reaches the entries, and a lease takes its own out before it goes.
unsafe impl Sync for List {}

static LIST: List = List { lock: SpinLock::new(), entries: UnsafeCell::new(Vec::new()) };

/// Runs `body` on the list, unless there has never been a lease. Signals wait meanwhile, since a
/// handler may need the list too, or stop this thread for a garbage collector that does.
fn with_list<T>(body: impl FnOnce(&mut Vec<Entry>) -> T) -> Option<T> {
    if PROCESS.load(Relaxed) == 0 {
        return None;
    }
    let mask = set_signal_mask(libc::SIG_BLOCK, u64::MAX);
    let result = LIST.lock.acquire().then(|| {
        // SAFETY: this thread has the lock, and runs nothing else meanwhile.
        let result = body(unsafe { &mut *LIST.entries.get() });
        LIST.lock.release();
        result
    });
    set_signal_mask(libc::SIG_SETMASK, mask);
    result
}

/// Starts afresh in a forked child, which has none of its parent's regions or other threads.
pub fn forget() {
    PROCESS.store(0, Relaxed);
    // SAFETY: a child has one thread. The old list may be half changed, so it is not dropped.
    unsafe { LIST.entries.get().write(Vec::new()) };
    LIST.lock.release();
    PAGES.release();
}

pub fn add(lease: &Lease) -> Result {
    PROCESS.store(std::process::id(), Relaxed);
    let entry = Entry { pages: lease.pages.clone(), lease };
    // A larger list is allocated, and the old one is freed, without the locks.
    let mut spare = Vec::new();
    loop {
        let push = |entries: &mut Vec<Entry>| {
            if spare.capacity() > entries.capacity() {
                spare.append(entries);
                std::mem::swap(entries, &mut spare);
            }
            if entries.len() == entries.capacity() {
                return Some(2 * entries.len() + 1);
            }
            entries.push(entry.clone());
            None
        };
        let lacking = Locked::take().and_then(|_locked| with_list(push)).ok_or(Fault(libc::EIO))?;
        let Some(capacity) = lacking else { return Ok(()) };
        spare = Vec::with_capacity(capacity);
    }
}

pub fn remove(lease: &Lease) {
    with_list(|entries| {
        if let Some(index) = entries.iter().rposition(|it| std::ptr::eq(it.lease, lease)) {
            entries.swap_remove(index);
        }
    });
}

/// [`PAGES`], held: the engine touches no registered memory meanwhile.
pub struct Locked {
    /// This is a signal handler, and the code that it has interrupted has the lock.
    is_nested: bool,
}

impl Locked {
    pub fn take() -> Option<Self> {
        let is_nested = PAGES.is_held_here();
        (is_nested || PAGES.acquire()).then(|| Self { is_nested })
    }

    /// Takes the lock if a lease has any of these pages.
    ///
    /// Pages that a call gives up may be marked only if the lock was taken before the call. Without
    /// it, another thread may already have mapped and registered them anew.
    pub fn if_leased(ranges: &[&Range<usize>]) -> Option<Self> {
        let is_leased = |range: &Range<usize>| {
            let is_touched = |entry: &Entry| !overlap(&entry.pages, range).is_empty();
            !range.is_empty() && with_list(|entries| entries.iter().any(is_touched)) == Some(true)
        };
        ranges.iter().any(|range| is_leased(range)).then(Self::take).flatten()
    }

    /// Gives the pages in `range` a new state, in every lease that has them.
    pub fn mark(&self, range: &Range<usize>, state: u8) {
        if range.is_empty() {
            return;
        }
        with_list(|entries| {
            for entry in entries.iter().filter(|entry| !overlap(&entry.pages, range).is_empty()) {
                // SAFETY: a lease takes its entry out before it goes.
                unsafe { &*entry.lease }.mark(range, state);
            }
        });
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        if !self.is_nested {
            PAGES.release();
        }
    }
}
