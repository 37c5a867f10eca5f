//! Catches a copy that meets a page which has gone without a call, as when a file is truncated.
//!
//! Any other fault goes to the program's own handler. `sigaction` keeps ours in front of that, and
//! shows the program only its own.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::{null, null_mut};
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize};

use libc::{SIG_DFL, SIG_IGN, SIGBUS, SIGSEGV, sighandler_t, siginfo_t, sigset_t};

use super::machine::set_signal_mask;
use super::stand_in;

/// One of libc's functions that this file replaces.
struct Original {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Original {
    const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    fn get(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            // SAFETY: the name is a C string.
            self.address
                .store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) }, Relaxed);
        }
        self.address.load(Relaxed)
    }
}

static SIGACTION: Original = Original::new(c"sigaction");
static SIGNAL: Original = Original::new(c"signal");
static SIGPROCMASK: Original = Original::new(c"sigprocmask");
static PTHREAD_SIGMASK: Original = Original::new(c"pthread_sigmask");

type SetAction = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;
type SetHandler = unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t;
type SetMask = unsafe extern "C-unwind" fn(c_int, *const sigset_t, *mut sigset_t) -> c_int;
/// A handler that takes only the signal ignores the rest. It may throw, or end its thread.
type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// Looks them up early, since that is not safe in a signal handler.
pub fn find_originals() {
    for original in [&SIGACTION, &SIGNAL, &SIGPROCMASK, &PTHREAD_SIGMASK] {
        original.get();
    }
}

fn original_sigaction() -> SetAction {
    // SAFETY: libc has that function, with that type.
    unsafe { transmute::<*mut c_void, SetAction>(SIGACTION.get()) }
}

/// What the program has asked for on a signal. The kernel keeps its mask.
struct Wish {
    handler: AtomicUsize,
    flags: AtomicI32,
}

static WISHES: [Wish; 2] =
    [const { Wish { handler: AtomicUsize::new(SIG_DFL), flags: AtomicI32::new(0) } }; 2];
static INSTALLED: Once = Once::new();

fn wish(signal: c_int) -> &'static Wish {
    &WISHES[usize::from(signal == SIGBUS)]
}

fn is_ours(signal: c_int) -> bool {
    matches!(signal, SIGSEGV | SIGBUS) && INSTALLED.is_completed()
}

/// Installs our handler in front of the program's `action`, with the same stack and mask.
fn front(signal: c_int, action: &libc::sigaction) {
    wish(signal).handler.store(action.sa_sigaction, SeqCst);
    wish(signal).flags.store(action.sa_flags, SeqCst);
    let mut ours = *action;
    ours.sa_sigaction = at_fault as Handler as usize;
    ours.sa_flags = action.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
    // SAFETY: the handler is sound at any time.
    unsafe { original_sigaction()(signal, &ours, null_mut()) };
}

fn kernels_action(signal: c_int) -> libc::sigaction {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: it only reads the action, into room for one. Zeros are valid too.
    unsafe {
        original_sigaction()(signal, null(), action.as_mut_ptr());
        action.assume_init()
    }
}

/// Installs the handlers, or does so again if the program has got past `sigaction`.
pub fn install() {
    for signal in [SIGSEGV, SIGBUS] {
        let action = kernels_action(signal);
        if action.sa_sigaction != at_fault as Handler as usize {
            front(signal, &action);
        }
    }
    INSTALLED.call_once(|| ());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    if !is_ours(signal) {
        // SAFETY: the program vouches for its call.
        return unsafe { original_sigaction()(signal, new, old) };
    }
    let mut before = kernels_action(signal);
    if before.sa_sigaction == at_fault as Handler as usize {
        before.sa_sigaction = wish(signal).handler.load(SeqCst);
        before.sa_flags = wish(signal).flags.load(SeqCst);
    }
    // SAFETY: each is the program's struct, or null.
    unsafe {
        if let Some(new) = new.as_ref() {
            front(signal, new);
        }
        if !old.is_null() {
            old.write(before);
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the program vouches for its call, libc has that function with that type, and zeros
    // are a valid action.
    unsafe {
        if !is_ours(signal) {
            return transmute::<*mut c_void, SetHandler>(SIGNAL.get())(signal, handler);
        }
        let mut new = MaybeUninit::<libc::sigaction>::zeroed().assume_init();
        let mut old = new;
        new.sa_sigaction = handler;
        new.sa_flags = libc::SA_RESTART;
        sigaction(signal, &new, &mut old);
        old.sa_sigaction
    }
}

/// Rises whenever some thread blocks the signals of a fault.
static BLOCKINGS: AtomicUsize = AtomicUsize::new(1);

/// Lets the signals of a fault reach this thread. While they are blocked, a fault ends the process.
#[inline]
pub fn unblock() {
    thread_local!(static SEEN: Cell<usize> = const { Cell::new(0) });
    let blockings = BLOCKINGS.load(Relaxed);
    if SEEN.replace(blockings) != blockings {
        set_signal_mask(libc::SIG_UNBLOCK, 1 << (SIGSEGV - 1) | 1 << (SIGBUS - 1));
    }
}

/// # Safety
/// As for `sigprocmask`, whose type `original` must have.
unsafe fn set_mask(
    original: &Original,
    how: c_int,
    new: *const sigset_t,
    old: *mut sigset_t,
) -> c_int {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        let has = |signal| !new.is_null() && libc::sigismember(new, signal) == 1;
        if how != libc::SIG_UNBLOCK && (has(SIGSEGV) || has(SIGBUS)) {
            BLOCKINGS.fetch_add(1, Relaxed);
        }
        transmute::<*mut c_void, SetMask>(original.get())(how, new, old)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sigprocmask(
    how: c_int,
    new: *const sigset_t,
    old: *mut sigset_t,
) -> c_int {
    // SAFETY: the program vouches for its call.
    unsafe { set_mask(&SIGPROCMASK, how, new, old) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_sigmask(
    how: c_int,
    new: *const sigset_t,
    old: *mut sigset_t,
) -> c_int {
    // SAFETY: the program vouches for its call.
    unsafe { set_mask(&PTHREAD_SIGMASK, how, new, old) }
}

unsafe extern "C-unwind" fn at_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel, or a handler that chains to this one, passes the signal's details.
    let address =
        unsafe { info.as_ref().filter(|it| it.si_code > 0).map(|it| it.si_addr().addr()) };
    if address.is_some_and(stand_in::cover) {
        return;
    }
    let wish = wish(signal);
    let handler = match wish.flags.load(SeqCst) & libc::SA_RESETHAND {
        0 => wish.handler.load(SeqCst),
        _ => wish.handler.swap(SIG_DFL, SeqCst),
    };
    match handler {
        SIG_IGN if address.is_none() => {}
        // SAFETY: both calls are safe in a handler, and zeros are the default action. A fault
        // comes again when this returns, and so keeps its details.
        SIG_DFL | SIG_IGN => unsafe {
            original_sigaction()(signal, MaybeUninit::zeroed().as_ptr(), null_mut());
            if address.is_none() {
                libc::raise(signal);
            }
        },
        // SAFETY: the program has given this as its handler.
        _ => unsafe { transmute::<usize, Handler>(handler)(signal, info, context) },
    }
}
