//! What each system call does to registered pages.

use std::ffi::{c_int, c_long};
use std::mem::MaybeUninit;
use std::ops::Range;

use super::ledger::Locked;
use super::machine::system_call;
use super::patch::current_break;
use super::{GONE, UNREADABLE, UNWRITABLE, maps, overlap, page_size, pages_around};

const MADV_GUARD_INSTALL: c_int = 102;
const NOTHING: Range<usize> = 0..0;

type Outcome = Result<usize, i32>;

/// A system call that has yet to be made.
struct Call {
    number: c_long,
    arguments: [usize; 6],
}

/// Makes any system call, and keeps the leases up to date with it.
///
/// # Safety
/// As for that system call.
#[inline]
pub unsafe fn make(number: c_long, arguments: [usize; 6]) -> Outcome {
    let call = Call { number, arguments };
    match number {
        libc::SYS_mmap => call.map(),
        libc::SYS_munmap | libc::SYS_remap_file_pages => call.unmap(),
        libc::SYS_mremap => call.remap(),
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => call.protect(),
        libc::SYS_madvise => call.advise(),
        libc::SYS_brk => call.move_break(),
        libc::SYS_shmat => call.attach(),
        libc::SYS_shmdt => call.detach(),
        _ => call.run(),
    }
}

/// Notes that these addresses have new memory. A lease that still counts on them has lost its
/// pages to this call, or earlier to one that did not pass through libc.
fn note_new(locked: Option<Locked>, pages: &Range<usize>) {
    if let Some(locked) = locked.or_else(|| Locked::if_leased(&[pages])) {
        locked.mark(pages, GONE);
    }
}

/// Marks the leased pages that have no mapping, after a change that was not seen.
pub fn note_unmapped() {
    let Some(locked) = Locked::if_leased(&[&(0..usize::MAX)]) else { return };
    let mut end = 0;
    let _ = maps::for_each(|mapping| {
        locked.mark(&(end..mapping.pages.start), GONE);
        end = mapping.pages.end;
    });
}

impl Call {
    #[inline]
    fn run(&self) -> Outcome {
        // SAFETY: the caller of `make` vouches for it.
        unsafe { system_call(self.number, &self.arguments) }
    }

    /// The pages that its first two arguments name.
    fn pages(&self) -> Range<usize> {
        pages_around(self.arguments[0], self.arguments[1])
    }

    fn has_flag(&self, argument: usize, flag: c_int) -> bool {
        self.arguments[argument] as c_int & flag != 0
    }

    fn map(&self) -> Outcome {
        let replaced = if self.has_flag(3, libc::MAP_FIXED) { self.pages() } else { NOTHING };
        let locked = Locked::if_leased(&[&replaced]);
        let start = self.run()?;
        note_new(locked, &pages_around(start, self.arguments[1]));
        Ok(start)
    }

    fn unmap(&self) -> Outcome {
        let locked = Locked::if_leased(&[&self.pages()]);
        let result = self.run()?;
        if let Some(locked) = locked {
            locked.mark(&self.pages(), GONE);
        }
        Ok(result)
    }

    fn remap(&self) -> Outcome {
        let [_, _, new_len, _, wanted, _] = self.arguments;
        let is_fixed = self.has_flag(3, libc::MREMAP_FIXED);
        let replaced = if is_fixed { pages_around(wanted, new_len) } else { NOTHING };
        let old = self.pages();
        let locked = Locked::if_leased(&[&old, &replaced]);
        let start = self.run()?;
        let new = pages_around(start, new_len);
        let kept = if start == old.start { old.len().min(new.len()) } else { 0 };
        if let Some(locked) = &locked {
            locked.mark(&(old.start + kept..old.end), GONE);
        }
        note_new(locked, &(new.start + kept..new.end));
        Ok(start)
    }

    fn protect(&self) -> Outcome {
        let locked = Locked::if_leased(&[&self.pages()]);
        let result = self.run()?;
        let state = match (self.has_flag(2, libc::PROT_READ), self.has_flag(2, libc::PROT_WRITE)) {
            (_, true) => 0,
            (true, false) => UNWRITABLE,
            (false, false) => UNREADABLE | UNWRITABLE,
        };
        if let Some(locked) = locked {
            locked.mark(&self.pages(), state);
        }
        Ok(result)
    }

    fn advise(&self) -> Outcome {
        let advice = self.arguments[2] as c_int;
        // After these, a shared mapping finds the same pages again.
        let spares_shared = matches!(advice, libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED);
        let discards = spares_shared
            || matches!(advice, libc::MADV_FREE | libc::MADV_REMOVE | MADV_GUARD_INSTALL);
        let pages = if discards { self.pages() } else { NOTHING };
        let Some(locked) = Locked::if_leased(&[&pages]) else { return self.run() };
        if advice == libc::MADV_FREE {
            // It only allows the kernel to take the pages some day, and pinned ones would stay.
            return Ok(0);
        }
        let outcome = self.run();
        // A range with a gap is an error, but the advice has been taken for the rest of it.
        if matches!(outcome, Ok(_) | Err(libc::ENOMEM)) {
            let mark_private = |mapping: maps::Mapping| {
                if !mapping.is_shared {
                    locked.mark(&overlap(&mapping.pages, &pages), GONE);
                }
            };
            if !spares_shared || maps::for_each(mark_private).is_err() {
                locked.mark(&pages, GONE);
            }
        }
        outcome
    }

    fn move_break(&self) -> Outcome {
        let heap_end =
            |address: usize| address.saturating_add(page_size() - 1) & !(page_size() - 1);
        if self.arguments[0] == 0 {
            return self.run();
        }
        let old = heap_end(current_break());
        let locked = Locked::if_leased(&[&(heap_end(self.arguments[0])..old)]);
        let result = self.run()?;
        if let Some(locked) = &locked {
            locked.mark(&(heap_end(result)..old), GONE);
        }
        note_new(locked, &(old..heap_end(result)));
        Ok(result)
    }

    fn attach(&self) -> Outcome {
        let [segment, wanted, ..] = self.arguments;
        let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
        let query = [segment, libc::IPC_STAT as usize, status.as_mut_ptr().expose_provenance()];
        // SAFETY: the kernel fills in at most `status`, for which zeros are valid too. If it
        // refuses, it refuses to attach the segment as well.
        let len = unsafe {
            let _ = system_call(libc::SYS_shmctl, &query);
            status.assume_init().shm_segsz
        };
        let replaces = self.has_flag(2, libc::SHM_REMAP);
        let locked =
            Locked::if_leased(&[&if replaces { pages_around(wanted, len) } else { NOTHING }]);
        let start = self.run()?;
        note_new(locked, &pages_around(start, len));
        Ok(start)
    }

    /// The call names no length. The segment's pieces are the shared mappings of one file that lie
    /// as far from its address as they are into that file.
    fn detach(&self) -> Outcome {
        let start = self.arguments[0];
        let Some(locked) = Locked::if_leased(&[&(start..usize::MAX)]) else { return self.run() };
        let mut segment = None;
        let mut pieces = NOTHING;
        let _ = maps::for_each(|mapping| {
            if mapping.is_shared
                && mapping.pages.start.checked_sub(start) == Some(mapping.offset)
                && *segment.get_or_insert(mapping.inode) == mapping.inode
            {
                pieces = start..mapping.pages.end;
            }
        });
        let result = self.run()?;
        locked.mark(&pieces, GONE);
        Ok(result)
    }
}
