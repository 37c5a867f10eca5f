//! Opens the best link that an interface allows, and says why it is not a better one.
//!
//! A [`LinkRequest`] tries zero-copy, native and generic AF_XDP in turn, and then a packet socket.

mod kernel;
mod refusal;
pub(crate) mod rings;
mod xdp;

use std::io;

use xdp::Choice;
pub(crate) use xdp::Steering;
use xroce_ebpf::Selector;
use xroce_transport::wire::MAX_FRAME;
use xroce_transport::{Gid, Mtu, Priorities};

use crate::drivers::{Lanes, NicState};
use crate::host::privileges::{NET_RAW, explain};
use crate::host::{Driver, Interface};
use crate::link::SocketLink;
use crate::link::interface::{Detour, InterfaceLink};
use crate::link::packet::PacketLink;
use crate::{Datapath, Error};

/// How many frames the receive ring of a packet socket on an interface holds at least.
const PACKET_RING: usize = 1024;

/// A datapath that was tried and did not work.
#[derive(Clone, Debug)]
pub struct RejectedDatapath {
    /// Which one it was.
    pub datapath: Datapath,
    /// Why it failed.
    pub reason: String,
}

/// The datapath that a device got, and what it had to settle for.
#[derive(Clone, Debug)]
pub struct DatapathInfo {
    /// The datapath that is in use.
    pub datapath: Datapath,
    /// The better datapaths that were tried.
    pub rejected: Vec<RejectedDatapath>,
    /// The largest RoCE MTU that the interface and the datapath carry.
    pub mtu: Mtu,
    /// Why `mtu` is less than the interface alone would allow, if it is.
    pub mtu_lowered: Option<String>,
    /// The first transmit queue of the class in which each priority leaves, if the interface has
    /// several classes.
    pub class_queues: Option<[u32; 8]>,
    /// The priorities that go by packet sockets, since the datapath cannot reach their class.
    pub detoured: Priorities,
    /// The priorities that reach their class by no socket, and leave in the class of priority 0.
    pub unreached: Priorities,
    /// The bytes of buffers that the kernel has locked.
    pub locked_memory: usize,
}

/// What a [`LinkRequest`] has opened.
pub(crate) struct Opened {
    /// A link for each thread.
    pub links: Vec<InterfaceLink>,
    /// The XDP filter, unless the datapath is a packet socket.
    pub steering: Option<Steering>,
    pub info: DatapathInfo,
}

/// The interface on which links are wanted, and what they must carry.
pub(crate) struct LinkRequest<'a> {
    /// The interface that carries the frames: for a VLAN device, its parent.
    pub port: &'a Interface,
    pub driver: &'a Driver,
    /// The frames that the first thread takes.
    pub selector: Selector,
    /// The top byte of the QP numbers of each further thread.
    pub more_blocks: &'a [u8],
    pub busy_poll: bool,
    /// The frames that each receive ring should hold, where that is more than usual.
    pub receive_frames: usize,
    /// The addresses whose packets are taken.
    pub gids: &'a [Gid],
    /// The largest RoCE MTU that the interface's own MTU allows.
    pub mtu: Mtu,
    /// What the interface's NIC is set to.
    pub state: &'a NicState,
}

/// `selector`, changed to take the QP numbers whose top byte is `block`.
pub(crate) fn for_block(mut selector: Selector, block: u8) -> Selector {
    if let Selector::Roce { qpn_block, .. } = &mut selector {
        *qpn_block = block;
    }
    selector
}

/// A function for `map_err` that says why a packet socket on `interface` could not be opened.
pub(crate) fn packet_error(interface: &Interface) -> impl Fn(io::Error) -> Error {
    |error| Error::Datapath {
        interface: interface.name.clone(),
        datapath: Datapath::Packet,
        reason: explain(&error, &[NET_RAW]),
    }
}

impl LinkRequest<'_> {
    /// Opens `wanted`, or else the first that works.
    pub fn open(&self, wanted: Option<Datapath>) -> Result<Opened, Error> {
        let mut rejected = Vec::new();
        if wanted != Some(Datapath::Packet) {
            let mut steering = self.prepare();
            for datapath in [Datapath::ZeroCopy, Datapath::Native, Datapath::Generic] {
                let choice = match wanted {
                    None => Choice::Automatic,
                    Some(wanted) if wanted == datapath => Choice::ByUser,
                    Some(_) => continue,
                };
                let attempt = match &mut steering {
                    Ok(steering) => self.open_xdp(datapath, choice, &mut steering.filter),
                    Err(reason) => Err(reason.clone()),
                };
                match attempt {
                    Ok(links) => return self.complete(links, steering.ok(), datapath, rejected),
                    Err(reason) if choice == Choice::Automatic => {
                        rejected.push(RejectedDatapath { datapath, reason })
                    }
                    Err(reason) => {
                        let interface = self.port.name.clone();
                        return Err(Error::Datapath { interface, datapath, reason });
                    }
                }
            }
        }
        let links = self.open_packet_sockets().map_err(packet_error(self.port))?;
        self.complete(links, None, Datapath::Packet, rejected)
    }

    fn threads(&self) -> usize {
        1 + self.more_blocks.len()
    }

    /// Opens a packet socket for each thread.
    fn open_packet_sockets(&self) -> io::Result<Vec<PacketLink>> {
        let most_frames = rings::MOST_MEMORY / MAX_FRAME / self.threads();
        let frames = self.receive_frames.min(most_frames).max(PACKET_RING);
        let mut links = vec![PacketLink::open(self.port.index, self.selector, frames)?];
        for block in self.more_blocks {
            links.push(PacketLink::open(
                self.port.index,
                for_block(self.selector, *block),
                frames,
            )?);
        }
        Ok(links)
    }

    /// How each priority leaves, if the interface has several classes. A switch has its own queues.
    fn lanes(&self, datapath: Datapath) -> Option<Lanes> {
        match self.selector {
            Selector::Roce { .. } => self.state.lanes(datapath),
            Selector::Everything => None,
        }
    }

    /// Adds to each of `links` the sockets for the priorities that it cannot send.
    fn complete(
        &self,
        links: Vec<impl SocketLink + 'static>,
        steering: Option<Steering>,
        datapath: Datapath,
        rejected: Vec<RejectedDatapath>,
    ) -> Result<Opened, Error> {
        let info = self.describe(datapath, rejected, links[0].max_frame());
        let mut completed = Vec::new();
        for data in links {
            let mut detours = Vec::new();
            for priority in info.detoured.iter() {
                let link = PacketLink::for_priority(self.port.index, priority)
                    .map_err(packet_error(self.port))?;
                detours.push(Detour { priority, link });
            }
            completed.push(InterfaceLink { data: Box::new(data), shared: Vec::new(), detours });
        }
        Ok(Opened { links: completed, steering, info })
    }

    fn describe(
        &self,
        datapath: Datapath,
        rejected: Vec<RejectedDatapath>,
        max_frame: usize,
    ) -> DatapathInfo {
        let overhead = MAX_FRAME - Mtu::MAX.bytes();
        let fits = |mtu: &Mtu| mtu.bytes() + overhead <= max_frame;
        let mtu = Mtu::all().filter(fits).last().unwrap_or(Mtu::MIN).min(self.mtu);
        let mtu_lowered = (mtu < self.mtu).then(|| {
            format!("a packet of MTU {} takes multi-buffer AF_XDP, which needs Linux 6.6", self.mtu)
        });
        let lanes = self.lanes(datapath);
        DatapathInfo {
            datapath,
            rejected,
            mtu,
            mtu_lowered,
            class_queues: lanes.map(|lanes| lanes.queues()),
            detoured: lanes.map_or(Priorities::NONE, |lanes| lanes.detoured()),
            unreached: lanes.map_or(Priorities::NONE, |lanes| lanes.unreached),
            locked_memory: match datapath {
                Datapath::Packet => 0,
                Datapath::ZeroCopy | Datapath::Native | Datapath::Generic => {
                    self.options(datapath).memory()
                }
            },
        }
    }
}
