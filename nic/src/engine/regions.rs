//! Memory regions, and the table that checks every access to them.

use std::ops::Range;

use rand::Rng;
use xroce_transport::{Access, MemoryFault, PdId, RemoteAddress, Sge};

use super::VerbsError;

const PAGE: usize = 4096;

/// Registered memory. The engine holds the bytes: reach them with
/// [`Engine::memory`](super::Engine::memory).
#[derive(Debug, PartialEq, Eq)]
pub struct Region {
    key: u32,
    addr: u64,
    size: usize,
}

impl Region {
    /// The key, for local and remote use alike. All its 32 bits are random.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// The address of its first byte. It is random, and tells a peer nothing about the process.
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// A scatter/gather entry for the bytes at `range`. A range outside the region fails the work
    /// request that uses it.
    #[inline]
    pub fn sge(&self, range: Range<usize>) -> Sge {
        let len = u32::try_from(range.len()).unwrap_or(u32::MAX);
        Sge { addr: self.remote(range.start).addr, len, lkey: self.key }
    }

    /// What a peer needs in order to reach the byte at `offset`.
    #[inline]
    pub fn remote(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { addr: self.addr, rkey: self.key }.offset(offset as u64)
    }
}

#[derive(Debug)]
struct Entry {
    key: u32,
    pd: PdId,
    access: Access,
    addr: u64,
    /// The region is the end of this, from `start`, which is aligned to a page.
    storage: Vec<u8>,
    start: usize,
}

/// A table indexed by a key's low bits. Keys are drawn until one lands on a free slot, so a lookup
/// is one probe, and keys stay apart when the table doubles.
#[derive(Debug)]
pub(super) struct Regions {
    slots: Vec<Option<Entry>>,
    used: usize,
}

impl Default for Regions {
    fn default() -> Self {
        Self { slots: vec![None], used: 0 }
    }
}

impl Regions {
    pub fn insert(
        &mut self,
        (pd, size, access): (PdId, usize, Access),
        rng: &mut impl Rng,
    ) -> Result<Region, VerbsError> {
        let mut storage = Vec::<u8>::new();
        let room = size.saturating_add(PAGE);
        storage.try_reserve_exact(room).map_err(|_| VerbsError::OutOfMemory(size))?;
        let start = storage.as_ptr().addr().wrapping_neg() % PAGE;
        // Writing every page now keeps page faults off the packet path.
        storage.resize(start + size, 0);
        if 2 * (self.used + 1) > self.slots.len() {
            self.grow();
        }
        // Key 0 is what a forgotten field holds.
        let key = loop {
            let key = rng.next_u32();
            if key != 0 && self.slots[self.slot(key)].is_none() {
                break key;
            }
        };
        let addr = (rng.next_u64() >> 18) & !(PAGE as u64 - 1);
        let slot = self.slot(key);
        self.slots[slot] = Some(Entry { key, pd, access, addr, storage, start });
        self.used += 1;
        Ok(Region { key, addr, size })
    }

    fn grow(&mut self) {
        let larger = (0..2 * self.slots.len()).map(|_| None).collect();
        for entry in std::mem::replace(&mut self.slots, larger).into_iter().flatten() {
            let slot = self.slot(entry.key);
            self.slots[slot] = Some(entry);
        }
    }

    #[inline]
    fn slot(&self, key: u32) -> usize {
        key as usize & (self.slots.len() - 1)
    }

    /// Frees a region, and says which domain it was in.
    pub fn remove(&mut self, region: &Region) -> Option<PdId> {
        let slot = self.slot(region.key);
        let entry = self.slots[slot].take_if(|entry| entry.key == region.key)?;
        self.used -= 1;
        Some(entry.pd)
    }

    #[inline]
    pub fn bytes(&self, region: &Region) -> Option<&[u8]> {
        let entry = self.slots[self.slot(region.key)].as_ref()?;
        (entry.key == region.key).then(|| &entry.storage[entry.start..])
    }

    #[inline]
    pub fn bytes_mut(&mut self, region: &Region) -> Option<&mut [u8]> {
        self.entry(region.key).map(|entry| &mut entry.storage[entry.start..])
    }

    #[inline]
    fn entry(&mut self, key: u32) -> Option<&mut Entry> {
        let slot = self.slot(key);
        self.slots[slot].as_mut().filter(|entry| entry.key == key)
    }

    /// Checks key, domain, rights and range, and only then lends the bytes.
    #[inline]
    pub fn access(
        &mut self,
        (pd, access): (PdId, Access),
        key: u32,
        addr: u64,
        len: usize,
    ) -> Result<&mut [u8], MemoryFault> {
        let entry = self.entry(key).filter(|entry| entry.pd == pd && entry.access.contains(access));
        let entry = entry.ok_or(MemoryFault)?;
        let offset = usize::try_from(addr.wrapping_sub(entry.addr)).map_err(|_| MemoryFault)?;
        let rest = entry.storage[entry.start..].get_mut(offset..).ok_or(MemoryFault)?;
        rest.get_mut(..len).ok_or(MemoryFault)
    }
}
