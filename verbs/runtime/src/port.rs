//! The device's one port: the NIC, its addresses, and the paths that lead from it to peers.

use std::fs::File;
use std::net::IpAddr;
use std::{io, path};

use xroce_engine::{Capture, Engine};
use xroce_nic::host::Interface;
use xroce_transport::{Counter, Flow, Gid, Mtu, Path, Qpn, Rate};
use xroce_workload::connect::{HeaderFields, PathFinder, PathRequest};
use xroce_workload::files;
use xroce_workload::files::Readers;

use crate::error::{Errno, Result, require, warn};
use crate::settings::Settings;

/// The number of entries that the GID table is said to have. Most are empty.
pub const GID_TABLE_LEN: usize = 64;
/// The TTL or hop limit of the address vectors that the runtime makes itself.
pub const DEFAULT_HOP_LIMIT: u8 = 64;

const FLOW_LABEL_MASK: u32 = (1 << 20) - 1;
const PCP_MASK: u8 = 0b111;

/// How to reach a peer: the fields of verbs' address vector that mean something on RoCE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressVector {
    /// The peer's address.
    pub destination: Gid,
    /// The index of the local address in the GID table.
    pub source_index: u8,
    /// The flow label, which also decides the UDP source port. With 0 the QP numbers decide.
    pub flow_label: u32,
    /// The TTL or hop limit.
    pub hop_limit: u8,
    /// The TOS byte that the program asks for. The settings may overrule it.
    pub traffic_class: u8,
    /// The service level, whose low three bits are the priority in a VLAN tag.
    pub service_level: u8,
}

/// The IP addresses at the two ends of an [`AddressVector`].
pub(crate) struct Addresses {
    pub source: IpAddr,
    pub destination: IpAddr,
}

/// What `ibv_query_port` reports that is not fixed.
#[derive(Clone, Copy, Debug)]
pub struct PortStatus {
    /// Whether the interface can carry traffic.
    pub is_up: bool,
    /// The link's rate.
    pub rate: Rate,
    /// The largest path MTU that QPs may use.
    pub mtu: Mtu,
    /// How many UD packets were dropped for a wrong Q_Key.
    pub qkey_violations: u64,
}

/// An open NIC, and the settings that it was opened with.
pub struct Port {
    pub(crate) nic: xroce_nic::Device,
    pub(crate) settings: Settings,
}

impl Port {
    pub(crate) fn open(settings: Settings) -> Result<Self> {
        let mut nic = xroce_nic::Device::open(&settings.device)?;
        if let Some(path) = &settings.pcap {
            let started =
                open_capture_file(path).and_then(|file| Capture::start(file, nic.epoch()));
            let capture = started.map_err(|cause| {
                Errno::IO.because(format!("cannot write the capture {}: {cause}", path.display()))
            })?;
            nic.set_capture(Some(capture));
        }
        if let Some(conflict) = nic.roce_conflict() {
            warn(conflict);
        }
        Ok(Self { nic, settings })
    }

    /// The network interface that the port is on.
    pub fn interface(&self) -> &Interface {
        self.nic.interface()
    }

    /// The port's present state.
    pub fn status(&mut self) -> PortStatus {
        PortStatus {
            is_up: self.is_up(),
            rate: self.nic.settings().rate,
            mtu: self.nic.mtu(),
            qkey_violations: Engine::counters(&self.nic)[Counter::DropBadQkey],
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.nic.check().is_ok()
    }

    /// The address at an index of the GID table. An empty entry fails with `ENODATA`.
    pub fn address_at(&self, index: usize) -> Result<IpAddr> {
        match self.nic.gids().get(roce_v2_index(index)) {
            Ok(address) => Ok(address),
            Err(_) if index < GID_TABLE_LEN => Err(Errno(libc::ENODATA)),
            Err(_) => Err(Errno::INVALID),
        }
    }

    /// Whether `address` is one of the port's own.
    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.nic.gids().index_of(address).is_some()
    }

    /// An address vector from `source`, which must be one of the port's addresses.
    pub fn address_vector(
        &self,
        source: IpAddr,
        destination: IpAddr,
        traffic_class: u8,
    ) -> Result<AddressVector> {
        let source_index = self.nic.gids().index_of(source).ok_or(Errno(libc::EADDRNOTAVAIL))?;
        Ok(AddressVector {
            destination: destination.into(),
            source_index: source_index as u8,
            flow_label: 0,
            hop_limit: DEFAULT_HOP_LIMIT,
            traffic_class,
            service_level: 0,
        })
    }

    /// The two addresses of `vector`, if a packet can go from the one to the other.
    pub(crate) fn addresses(&self, vector: &AddressVector) -> Result<Addresses> {
        let source = self.nic.gids().get(roce_v2_index(vector.source_index.into()))?;
        let destination = vector.destination.ip();
        require(!destination.is_multicast(), Errno::UNSUPPORTED)?;
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(xroce_nic::Error::MixedVersions(source, destination).into());
        }
        Ok(Addresses { source, destination })
    }

    /// The path along `vector` from the QP `local` to the QP `remote`.
    pub(crate) fn path(&mut self, vector: &AddressVector, local: Qpn, remote: Qpn) -> Result<Path> {
        let Addresses { source, destination } = self.addresses(vector)?;
        let flow = match vector.flow_label {
            0 => Flow::between(local, remote),
            label => Flow::from_label(label & FLOW_LABEL_MASK),
        };
        let mut headers = HeaderFields::new(flow);
        headers.traffic_class = self.settings.traffic_class(vector.traffic_class);
        headers.pcp = self.settings.flags.pcp.unwrap_or(vector.service_level & PCP_MASK);
        // Our own choice: programs written for InfiniBand ask for one hop, which no router passes.
        if vector.hop_limit > 1 {
            headers.hop_limit = vector.hop_limit;
        }
        let request = PathRequest {
            plane: 0,
            source,
            destination,
            route: None,
            headers,
        };
        Ok(self.nic.find_path(&request).map_err(xroce_nic::Error::from)?)
    }

    /// Sends whatever is due, such as ACKs that are owed.
    #[inline]
    pub(crate) fn transmit(&mut self) {
        self.nic.transmit_batch(self.nic.now());
    }

    /// Does what a kernel does for a process that ends: its ACKs leave, and its peers are told.
    /// Then it completes the capture.
    pub(crate) fn shut_down(&mut self) {
        self.transmit();
        self.nic.hang_up();
        let Some(report) = self.nic.set_capture(None).map(Capture::finish) else {
            return;
        };
        if let Some(error) = report.error {
            warn(format!("the capture is cut short: {error}"));
        } else if report.missed > 0 {
            warn(format!("the capture lacks {} frames: the disk was too slow", report.missed));
        }
    }
}

/// Hardware lists each address twice: for RoCEv1 at an even index, and for RoCEv2 at the odd one
/// after it. xroce has no RoCEv1, so an even index stands for that odd one.
fn roce_v2_index(index: usize) -> usize {
    index | 1
}

/// Opens the capture file. If another process of the program has it already, this one gets a file
/// of its own, with its process id at the end of the name.
fn open_capture_file(path: &path::Path) -> io::Result<File> {
    let file = files::open(path, Readers::Owner, 0)?;
    if file.try_lock().is_err() {
        let own_path = path.with_added_extension(std::process::id().to_string());
        return files::create(&own_path, Readers::Owner);
    }
    files::empty(file)
}
