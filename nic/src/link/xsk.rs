//! AF_XDP: a socket on every receive queue, all sharing one UMEM. Only this module knows xsk-rs.
//!
//! Every chunk has one owner. A receive chunk goes from its queue's fill ring to the kernel, to
//! the receive ring, to the engine, and back. A transmit chunk goes from the free list to the
//! engine, to the transmit ring, to the completion ring, and back.

use std::error::Error;
use std::ffi::CString;
use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use xroce_transport::wire::{Frame, FrameMut};
use xroce_transport::{Counter, Counters, Priorities};
use xsk_rs::config::{BindFlags, Interface, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, RxQueue, Socket, TxQueue, Umem};

use super::{BATCH, Fill, Link, enlarge_send_buffer};

/// A chunk is a page.
const CHUNK: usize = 4096;
/// What is left of a chunk after the headroom that the kernel keeps for XDP.
pub const CHUNK_ROOM: usize = CHUNK - 256;
/// The kernel splits a frame into no more descriptors than this.
const MAX_PIECES: usize = 18;
/// A descriptor's option that says that its frame goes on in the next.
const CONTINUED: u32 = 1;
/// Few, since a queued frame can be neither paced nor paused, yet enough for 25 µs at 100 Gb/s.
const TX_CHUNKS: usize = 256;

/// How to open the sockets.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub queues: u32,
    /// The receive chunks of each queue: a power of two.
    pub rx_chunks: u32,
    pub zero_copy: bool,
    /// Whether a frame may take several chunks, which needs Linux 6.6.
    pub multi_buffer: bool,
    /// The queue that each priority is sent on.
    pub tx_queues: [u32; 8],
}

impl Options {
    /// The queues that send, each with its priorities.
    fn senders(&self) -> impl Iterator<Item = (usize, Priorities)> {
        let priorities =
            |queue| (0..8).filter(|priority| self.tx_queues[*priority] == queue).collect();
        let all = (0..self.queues).rev().map(move |queue| (queue as usize, priorities(queue)));
        all.filter(|(_, priorities): &(_, Priorities)| !priorities.is_empty())
    }

    fn chunks(&self) -> usize {
        self.senders().count() * TX_CHUNKS + self.queues as usize * self.rx_chunks as usize
    }

    /// The bytes that the kernel locks.
    pub fn memory(&self) -> usize {
        self.chunks() * CHUNK
    }
}

#[derive(Debug)]
struct Queue {
    rx: RxQueue,
    fill: FillQueue,
    tx: TxQueue,
    completions: CompQueue,
    /// Its receive chunks, which go round in this order, and the one that is filled next.
    chunks: Vec<FrameDesc>,
    next: usize,
}

/// One traffic class's transmit ring. It has chunks of its own, so that the hardware can pause it
/// alone.
#[derive(Debug)]
struct Sender {
    queue: usize,
    priorities: Priorities,
    /// Its idle chunks. The last one freed is the first one used, so it is in the cache.
    free: Vec<FrameDesc>,
    /// The kernel has not yet taken all of the ring.
    backlog: bool,
}

#[derive(Debug)]
pub struct XskLink {
    options: Options,
    queues: Vec<Queue>,
    senders: Vec<Sender>,
    /// The queue that is read first next time.
    next_queue: usize,
    umem: Umem,
    /// Where the UMEM starts, only to prefetch from.
    base: usize,
    descs: [FrameDesc; 2 * BATCH + MAX_PIECES],
    /// For a frame in more than two pieces.
    joined: Vec<u8>,
    refused: u64,
}

/// The operating system's error behind one of xsk-rs's.
fn os_error(error: impl Error) -> io::Error {
    let code = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
}

#[inline]
fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address));
    }
    let _ = address;
}

impl XskLink {
    /// Binds a socket to each queue. Frames arrive once a filter steers them there.
    pub fn open(interface: &str, options: Options) -> io::Result<Self> {
        let rx_size = QueueSize::new(options.rx_chunks).map_err(os_error)?;
        let tx_size = QueueSize::new(TX_CHUNKS as u32).map_err(os_error)?;
        let config =
            UmemConfig::builder().fill_queue_size(rx_size).comp_queue_size(tx_size).build();
        let chunks = NonZeroU32::try_from(options.chunks() as u32).map_err(os_error)?;
        let (umem, mut free) =
            Umem::new(config.map_err(os_error)?, chunks, false).map_err(os_error)?;

        // SAFETY: no ring has the chunk yet.
        let base = unsafe { umem.data(&free[0]) }.contents().as_ptr().addr() - free[0].addr();

        let mut flags = BindFlags::XDP_USE_NEED_WAKEUP;
        flags |= if options.zero_copy { BindFlags::XDP_ZEROCOPY } else { BindFlags::XDP_COPY };
        flags.set(BindFlags::XDP_USE_SG, options.multi_buffer);
        let config = SocketConfig::builder()
            .rx_queue_size(rx_size)
            .tx_queue_size(tx_size)
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags)
            .build();
        let interface = Interface::new(CString::new(interface)?);
        let sender = |(queue, priorities)| Sender {
            queue,
            priorities,
            free: free.drain(..TX_CHUNKS).collect(),
            backlog: false,
        };
        let senders = options.senders().map(sender).collect();
        let mut queues = Vec::new();
        for (id, chunks) in (0..).zip(free.chunks(options.rx_chunks as usize)) {
            // SAFETY: each queue is bound once, and libxdp loads no program to detach twice.
            let socket = unsafe { Socket::new(config, &umem, &interface, id) };
            let (tx, rx, rings) = socket.map_err(os_error)?;
            let (mut fill, completions) = rings.ok_or(io::ErrorKind::ResourceBusy)?;
            // SAFETY: these chunks are this UMEM's, and no other ring or list has them.
            unsafe { fill.produce(chunks) };
            queues.push(Queue { rx, fill, tx, completions, chunks: chunks.into(), next: 0 });
        }
        options.senders().for_each(|(queue, _)| enlarge_send_buffer(queues[queue].tx.fd()));
        let descs = [FrameDesc::default(); _];
        let joined = Vec::with_capacity(MAX_PIECES * CHUNK);
        Ok(Self { options, queues, next_queue: 0, umem, base, senders, descs, joined, refused: 0 })
    }

    /// The sockets, by queue.
    pub fn sockets(&self) -> impl Iterator<Item = RawFd> {
        self.queues.iter().map(|queue| queue.rx.fd().as_raw_fd())
    }

    fn receive_from(&mut self, queue: usize, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize {
        let Queue { rx, fill, chunks, next, .. } = &mut self.queues[queue];
        // Another core writes a frame a little before its descriptor, so the two misses overlap.
        prefetch(self.base.wrapping_add(chunks[*next].addr()));
        // SAFETY: the descriptors are only overwritten, with chunks of this UMEM.
        let mut count = unsafe { rx.consume(&mut self.descs[..max.min(2 * BATCH)]) };
        // The kernel publishes whole frames, so the rest of the last one is there.
        while count > 0 && count < self.descs.len() && self.descs[count - 1].has_more_frames() {
            // SAFETY: as above.
            match unsafe { rx.consume_one(&mut self.descs[count]) } {
                0 => break,
                _ => count += 1,
            }
        }
        *next = (*next + count) & (chunks.len() - 1);
        let (descs, mut frames) = (&self.descs[..count], 0);
        // SAFETY: the kernel has handed these chunks over, and they go back only further down.
        let bytes = |desc| unsafe { self.umem.data(desc) }.contents();
        for pieces in descs.split_inclusive(|desc| !desc.has_more_frames()) {
            match pieces {
                [whole] => take(Frame::from(bytes(whole))),
                [head, tail] => take(Frame::new(bytes(head), bytes(tail))),
                _ => {
                    self.joined.clear();
                    pieces.iter().for_each(|piece| self.joined.extend_from_slice(bytes(piece)));
                    take(Frame::from(&self.joined[..]));
                }
            }
            frames += 1;
        }
        if count > 0 {
            // SAFETY: nothing refers to these chunks any more. The ring has room for all of its own.
            unsafe { fill.produce(descs) };
        }
        if fill.needs_wakeup() {
            // SAFETY: an empty read touches no memory. It only restarts a zero-copy driver.
            unsafe { libc::recv(rx.fd().as_raw_fd(), std::ptr::null_mut(), 0, libc::MSG_DONTWAIT) };
        }
        frames
    }

    /// Takes back the chunks that have been sent.
    fn reclaim(&mut self, sender: usize) {
        let Sender { queue, free, .. } = &mut self.senders[sender];
        loop {
            // SAFETY: the descriptors are only overwritten, with chunks of this UMEM.
            let count = unsafe { self.queues[*queue].completions.consume(&mut self.descs) };
            free.extend_from_slice(&self.descs[..count]);
            if count < self.descs.len() {
                break;
            }
        }
    }

    /// Has `fill` build one frame, and adds its descriptors to the `count` in `descs`.
    fn build(&mut self, sender: usize, count: usize, fill: &mut Fill<'_>) -> Option<usize> {
        let Sender { priorities, free, .. } = &mut self.senders[sender];
        let [.., tail, head] = &mut free[..] else { return None };
        // SAFETY: these are two different chunks from the free list, so no one else uses them.
        let (mut first, mut second) =
            unsafe { (self.umem.data_mut(head), self.umem.data_mut(tail)) };
        first.cursor().set_pos(CHUNK_ROOM);
        second.cursor().set_pos(CHUNK_ROOM);
        let len =
            fill(*priorities, &mut FrameMut::new(first.contents_mut(), second.contents_mut()))?;
        first.cursor().set_pos(len.min(CHUNK_ROOM));
        second.cursor().set_pos(len.saturating_sub(CHUNK_ROOM));
        let pieces = len.div_ceil(CHUNK_ROOM);
        head.set_options(if pieces > 1 { CONTINUED } else { 0 });
        for desc in &mut self.descs[count..count + pieces] {
            *desc = free.pop()?;
        }
        Some(count + pieces)
    }

    /// Has the kernel work off the transmit ring. In copy mode a call sends a batch at most, and
    /// stops when the driver is full.
    fn kick(&mut self, sender: usize) {
        let tx = &mut self.queues[self.senders[sender].queue].tx;
        let mut room = tx.nb_free_exact();
        while tx.needs_wakeup() {
            // SAFETY: an empty write touches no memory.
            let sent =
                unsafe { libc::send(tx.fd().as_raw_fd(), std::ptr::null(), 0, libc::MSG_DONTWAIT) };
            // xsk-rs's own call hides this error, which says that the driver dropped a frame.
            if sent < 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EBUSY) {
                self.refused += 1;
            }
            let before = std::mem::replace(&mut room, tx.nb_free_exact());
            if room == before || room as usize == TX_CHUNKS {
                break;
            }
        }
        self.senders[sender].backlog = (room as usize) < TX_CHUNKS;
    }
}

impl Link for XskLink {
    fn receive(&mut self, max: usize, take: &mut dyn FnMut(Frame<'_>)) -> usize {
        let mut frames = 0;
        for _ in 0..self.queues.len() {
            if frames >= max {
                break;
            }
            let queue = self.next_queue;
            self.next_queue = if queue + 1 == self.queues.len() { 0 } else { queue + 1 };
            frames += self.receive_from(queue, max - frames, take);
        }
        frames
    }

    fn transmit(&mut self, fill: &mut Fill<'_>) -> usize {
        let mut frames = 0;
        for sender in 0..self.senders.len() {
            self.reclaim(sender);
            let mut count = 0;
            while count < BATCH
                && let Some(more) = self.build(sender, count, fill)
            {
                (frames, count) = (frames + 1, more);
            }
            // SAFETY: these chunks have left the free list. The ring has room for all of that list.
            unsafe { self.queues[self.senders[sender].queue].tx.produce(&self.descs[..count]) };
            if count > 0 || self.senders[sender].backlog {
                self.kick(sender);
            }
        }
        frames
    }

    fn has_backlog(&self) -> bool {
        self.senders.iter().any(|sender| sender.backlog)
    }

    fn waiting(&mut self) -> usize {
        self.queues
            .iter_mut()
            .map(|queue| queue.rx.nb_avail_exact() as usize / 2)
            .max()
            .unwrap_or(0)
    }

    fn max_frame(&self) -> usize {
        if self.options.multi_buffer { 2 * CHUNK_ROOM } else { CHUNK_ROOM }
    }

    fn capacity(&self) -> usize {
        self.options.rx_chunks as usize / 2
    }

    fn count_drops(&mut self, counters: &mut Counters) {
        counters.add(Counter::HostTxDropped, self.refused);
        for stats in self.queues.iter().filter_map(|queue| queue.rx.fd().xdp_statistics().ok()) {
            counters.add(Counter::HostRxRingFull, stats.rx_ring_full());
            counters.add(Counter::HostRxNoBuffer, stats.rx_dropped());
            counters.add(Counter::HostTxDropped, stats.tx_invalid_descs());
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        // SAFETY: the sockets stay open for as long as `self` is borrowed.
        self.sockets().map(|socket| unsafe { BorrowedFd::borrow_raw(socket) }).collect()
    }
}
