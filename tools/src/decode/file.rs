//! Reads pcap and pcapng files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapReader, PcapTsResolution};
use pcap_file::pcapng::{Block, PcapNgReader};

/// One captured frame.
pub struct Record<'a> {
    /// Since 1970.
    pub time: Duration,
    /// Its length on the wire.
    pub len: u32,
    pub bytes: &'a [u8],
}

const DAMAGED: &str = "the file is cut off or damaged";

/// Calls `visit` with each frame, until that returns false.
pub fn for_each_record(path: &Path, visit: impl FnMut(Record<'_>) -> bool) -> Result<()> {
    let mut source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut magic = Vec::new();
    source.by_ref().take(4).read_to_end(&mut magic)?;
    let source = magic.as_slice().chain(source);
    match magic[..] {
        [0x0a, 0x0d, 0x0d, 0x0a] => read_pcapng(source, visit),
        [0xa1, 0xb2, _, _] | [_, _, 0xb2, 0xa1] => read_pcap(source, visit),
        [0x1f, 0x8b, ..] => bail!("it is compressed: use `zcat FILE | xroce decode -`"),
        [] => bail!("it is empty"),
        _ => bail!("it is neither pcap nor pcapng: save it as one of them"),
    }
}

fn require_ethernet(link: DataLink) -> Result<()> {
    ensure!(
        link == DataLink::ETHERNET,
        "its link type is {link:?}, not Ethernet: capture on the interface itself, not on `any`"
    );
    Ok(())
}

fn read_pcap(source: impl Read, mut visit: impl FnMut(Record<'_>) -> bool) -> Result<()> {
    let mut reader = PcapReader::new(source).context(DAMAGED)?;
    require_ethernet(reader.header().datalink)?;
    let nanoseconds = reader.header().ts_resolution == PcapTsResolution::NanoSecond;
    // Raw records, since real files break the rules that the checked ones enforce.
    while let Some(packet) = reader.next_raw_packet() {
        let packet = packet.context(DAMAGED)?;
        let fraction = u64::from(packet.ts_frac) * if nanoseconds { 1 } else { 1000 };
        let time = Duration::from_secs(packet.ts_sec.into()) + Duration::from_nanos(fraction);
        if !visit(Record { time, len: packet.orig_len, bytes: &packet.data }) {
            break;
        }
    }
    Ok(())
}

fn read_pcapng(source: impl Read, mut visit: impl FnMut(Record<'_>) -> bool) -> Result<()> {
    let mut reader = PcapNgReader::new(source).context(DAMAGED)?;
    while let Some(block) = reader.next_block() {
        let (block, state) = block.context(DAMAGED)?;
        let (interface, record) = match &block {
            Block::EnhancedPacket(packet) => {
                let record = Record {
                    time: packet.timestamp,
                    len: packet.original_len,
                    bytes: &packet.data,
                };
                (packet.interface_id as usize, record)
            }
            Block::SimplePacket(packet) => {
                (0, Record { time: Duration::ZERO, len: packet.original_len, bytes: &packet.data })
            }
            _ => continue,
        };
        require_ethernet(state.interfaces().get(interface).context(DAMAGED)?.linktype)?;
        if !visit(record) {
            break;
        }
    }
    Ok(())
}
