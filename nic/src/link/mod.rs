//! Links move frames between an engine's port and a wire.

mod memory;
pub(crate) mod packet;
pub(crate) mod xsk;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use xroce_transport::Counters;
use xroce_transport::wire::{Frame, FrameMut};

pub use memory::MemoryLink;

/// The most frames that move in one go. One kick of an AF_XDP socket sends no more.
pub const BATCH: usize = 32;

/// Builds a frame in the room that it is lent, and returns its length; `None` if there is nothing
/// to send.
pub type Fill<'a> = dyn FnMut(&mut FrameMut<'_>) -> Option<usize> + 'a;

/// A source and sink of Ethernet frames. It lends its own buffers, and never blocks.
pub trait Link {
    /// Lends up to `max` received frames to `take`, and says how many.
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize;

    /// Has `fill` build frames while there is room, up to a [`BATCH`], then sends them and says
    /// how many.
    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize;

    /// Whether frames wait for another call of [`transmit`](Self::transmit).
    fn has_backlog(&self) -> bool {
        false
    }

    /// How many frames of the largest size can arrive before any must be taken.
    fn capacity(&self) -> usize;

    /// Adds the frames that were lost inside this link since it was opened.
    fn count_drops(&mut self, counters: &mut Counters);

    /// The descriptors that become readable when a frame arrives.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

impl<L: Link + ?Sized> Link for Box<L> {
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize {
        (**self).receive(max, take)
    }

    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize {
        (**self).transmit(fill)
    }

    fn has_backlog(&self) -> bool {
        (**self).has_backlog()
    }

    fn capacity(&self) -> usize {
        (**self).capacity()
    }

    fn count_drops(&mut self, counters: &mut Counters) {
        (**self).count_drops(counters);
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        (**self).descriptors()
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

/// Lets a socket have a transmit ring's worth of frames in the driver. The default allows about
/// 25 full frames. Without the privilege, the system's limit has to do.
fn enlarge_send_buffer(socket: &impl AsRawFd) {
    let bytes: libc::c_int = 1 << 20;
    let _ = set_option(socket, (libc::SOL_SOCKET, libc::SO_SNDBUFFORCE), bytes)
        .or_else(|_| set_option(socket, (libc::SOL_SOCKET, libc::SO_SNDBUF), bytes));
}
