//! Links move frames between an engine's port and a wire.

mod classic;
mod memory;
pub(crate) mod packet;
mod queue_order;
mod refusals;
pub(crate) mod wire;
pub(crate) mod xsk;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::SockRef;
use xroce_transport::wire::{Frame, FrameMut, MAX_FRAME};
use xroce_transport::{Counters, Nanos, Priorities};

pub use memory::MemoryLink;

/// The most frames that move in one go. One kick of an AF_XDP socket sends no more.
pub const BATCH: usize = 32;

/// How long to wait for a driver that is full. It does not wake us.
const WHILE_FULL: Nanos = 20_000;

/// Builds a frame of one of the given priorities in the room that it is lent, and returns its
/// length; `None` if there is nothing to send. A link with a ring for each traffic class asks for
/// each apart.
pub type Fill<'a> = dyn FnMut(Priorities, &mut FrameMut<'_>) -> Option<usize> + 'a;

/// When a frame arrived, by a clock that is not the engine's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// That clock's reading.
    pub time: Nanos,
    /// Whether it is the NIC's clock, rather than the kernel's.
    pub by_hardware: bool,
}

/// The frames that a link has taken and that have not been seen to leave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// Those that wait for room in the driver.
    pub waiting: u64,
    /// Those that the driver has, at most. Some of them may have left.
    pub in_driver: u64,
}

impl std::iter::Sum for Held {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, more| Self {
            waiting: sum.waiting + more.waiting,
            in_driver: sum.in_driver + more.in_driver,
        })
    }
}

/// A source and sink of Ethernet frames. It lends its own buffers, and never blocks.
pub trait Link {
    /// Lends up to `max` received frames to `take`, and says how many.
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize;

    /// When the frame that it lent last had arrived, if it knows. Only a packet socket does.
    fn stamp(&self) -> Option<Stamp> {
        None
    }

    /// Has `fill` build frames while there is room, up to a [`BATCH`], then sends them and says
    /// how many.
    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize;

    /// Whether frames wait for another call of [`transmit`](Self::transmit).
    fn has_backlog(&self) -> bool {
        false
    }

    /// How long that call can wait, because the last one found the driver full.
    fn patience(&self) -> Nanos {
        0
    }

    /// The frames that it has not got rid of. Asking may take a system call.
    fn held(&mut self) -> Held {
        Held::default()
    }

    /// When it next has room, if it is a simulated wire that is busy.
    fn ready_at(&self) -> Nanos {
        0
    }

    /// How many frames of the largest size can arrive before any must be taken.
    fn capacity(&self) -> usize;

    /// How much of that capacity is in use.
    fn waiting(&mut self) -> usize;

    /// The longest frame that it can send.
    fn max_frame(&self) -> usize {
        MAX_FRAME
    }

    /// Adds the frames that were lost inside this link since it was opened.
    fn count_drops(&mut self, counters: &mut Counters);

    /// The descriptors that become readable when a frame arrives.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

/// Sets a socket option that neither std nor socket2 knows.
pub(crate) fn set_option<T: Copy>(
    socket: &impl AsRawFd,
    (level, name): (libc::c_int, libc::c_int),
    value: T,
) -> io::Result<()> {
    let (pointer, len) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes at `pointer`, which is exactly `value`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Reads such an option.
pub(crate) fn get_option<const N: usize>(
    socket: &impl AsRawFd,
    (level, name): (libc::c_int, libc::c_int),
) -> io::Result<[u8; N]> {
    let (mut bytes, mut len) = ([0; N], N as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, which is exactly `bytes`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, bytes.as_mut_ptr().cast(), &mut len)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(bytes) }
}

/// Lets a socket have a transmit ring's worth of frames in the driver. The default allows about
/// 25 full frames. Without the privilege, the system's limit has to do.
fn enlarge_send_buffer(socket: &impl AsRawFd) {
    let bytes: libc::c_int = 1 << 20;
    let _ = set_option(socket, (libc::SOL_SOCKET, libc::SO_SNDBUFFORCE), bytes)
        .or_else(|_| set_option(socket, (libc::SOL_SOCKET, libc::SO_SNDBUF), bytes));
}

/// Sleeps until one of the descriptors of `links` or `others` is readable, a signal arrives or
/// `timeout` has passed. Says which of `others` are readable.
#[doc(hidden)]
pub fn sleep_on<'a>(
    links: impl IntoIterator<Item = BorrowedFd<'a>>,
    others: &[BorrowedFd<'a>],
    timeout: Duration,
) -> Vec<bool> {
    let all = others.iter().copied().chain(links).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    let mut all = Vec::from_iter(all);
    // However it ends, the caller looks again.
    let _ = ppoll(&mut all, Some(timeout.into()), None);
    let (others, links) = all.split_at(others.len());
    // An interface that goes down leaves an error, which ends every sleep until it is taken.
    for link in
        links.iter().filter(|it| it.revents().is_some_and(|it| it.contains(PollFlags::POLLERR)))
    {
        let _ = SockRef::from(link).take_error();
    }
    others.iter().map(|other| other.any() == Some(true)).collect()
}

/// Starts to bring up to the first `bytes` of a value into the cache.
#[doc(hidden)]
#[inline]
pub fn prefetch<T: ?Sized>(value: &T, bytes: usize) {
    let start = std::ptr::from_ref(value).addr();
    (0..bytes.min(size_of_val(value))).step_by(64).for_each(|at| prefetch_at(start + at));
}

#[inline]
fn prefetch_at(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch is only a hint, which cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
    }
    let _ = address;
}
