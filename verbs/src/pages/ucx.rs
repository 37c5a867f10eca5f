//! UCX replaces `brk` with a system call instruction of its own, which `calls` cannot see. But it
//! tells its subscribers before the heap shrinks (`ucm_sbrk` in UCX's src/ucm/event/event.c).

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Once;

use super::ledger::Locked;
use super::{GONE, page_size, patch};

const VM_UNMAPPED: c_int = 1 << 17;

#[repr(C)]
struct Unmapped {
    address: usize,
    size: usize,
}

type Callback = extern "C" fn(c_int, &Unmapped, *mut c_void);
/// It takes the events, a priority, the callback and its argument.
type Subscribe = unsafe extern "C" fn(c_int, c_int, Callback, *mut c_void) -> c_int;

/// Subscribes, once UCX has taken over. This takes UCX's lock and the dynamic linker's, so the
/// caller must not have the device's.
pub fn follow() {
    static SUBSCRIBED: Once = Once::new();
    if SUBSCRIBED.is_completed() || !patch::has_lost_brk() {
        return;
    }
    // SAFETY: the name is a C string, and UCX's function of that name has that type.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, c"ucm_set_event_handler".as_ptr());
        if let Some(subscribe) = std::mem::transmute::<*mut c_void, Option<Subscribe>>(function) {
            SUBSCRIBED.call_once(|| _ = subscribe(VM_UNMAPPED, 0, before_unmapping, null_mut()));
        }
    }
}

/// Only what ends at the break is the heap's. UCX's other calls go through `syscall`.
extern "C" fn before_unmapping(_: c_int, event: &Unmapped, _: *mut c_void) {
    let end = event.address.saturating_add(event.size);
    if end != patch::current_break() {
        return;
    }
    let pages = event.address.next_multiple_of(page_size())..end.next_multiple_of(page_size());
    if let Some(locked) = Locked::if_leased(&[&pages]) {
        locked.mark(&pages, GONE);
    }
}
