//! Routes to other switches, and the choice among equal ones.

use std::collections::HashMap;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use xroce_nic::{Gid, Nanos};

use super::headers::Ip;
use super::policy::{Balancing, Policy};
use super::port::Port;
use crate::Prefix;

const FLOWLETS: usize = 4096;

/// A network, and the ports that lead there.
pub type Route = (Prefix, Vec<usize>);

#[derive(Debug)]
pub struct Routes {
    /// For each mask, longest first, its networks.
    tables: Vec<(u128, HashMap<u128, Vec<usize>>)>,
    balancing: Balancing,
    /// Each switch hashes differently, or a second tier would get flows that all hash alike.
    seed: u64,
    /// Where its field of a structured EV starts, from the top bit, and its width.
    ev_field: (u8, u8),
    flowlet_gap: Nanos,
    /// By a flow's hash, when its flowlet ends and which of the paths it takes.
    flowlets: Vec<(Nanos, u64)>,
}

/// One step of SplitMix64.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let hash = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ hash >> 31
}

impl Routes {
    pub fn new(policy: &Policy, (seed, tier): (u64, usize)) -> Self {
        let flowlets =
            vec![(0, 0); if policy.balancing == Balancing::Flowlet { FLOWLETS } else { 0 }];
        Self {
            tables: Vec::new(),
            balancing: policy.balancing,
            seed,
            ev_field: (
                policy.ev_fields.iter().take(tier).sum(),
                *policy.ev_fields.get(tier).unwrap_or(&0),
            ),
            flowlet_gap: policy.flowlet_gap,
            flowlets,
        }
    }

    pub fn replace(&mut self, mut routes: Vec<Route>) {
        routes.sort_by_key(|(prefix, _)| !prefix.mask());
        let table = |alike: &[Route]| {
            (
                alike[0].0.mask(),
                alike.iter().map(|(prefix, ports)| (prefix.network(), ports.clone())).collect(),
            )
        };
        self.tables =
            routes.chunk_by(|one, other| one.0.mask() == other.0.mask()).map(table).collect();
    }

    #[inline]
    fn hash(&self, ip: &Ip) -> u64 {
        let extra = match self.balancing {
            Balancing::EcmpQp => ip.bth.map_or(0, |bth| bth.qp),
            Balancing::EcmpFlowLabel => ip.flow_label,
            _ => 0,
        };
        let fold = |Gid(bytes)| u128::from_be_bytes(bytes);
        let (source, destination) = (fold(ip.source), fold(ip.destination));
        let rest = u64::from(ip.ports) << 32 | u64::from(extra) << 8 | u64::from(ip.protocol);
        [source as u64, (source >> 64) as u64, destination as u64, (destination >> 64) as u64, rest]
            .into_iter()
            .fold(self.seed, mix)
    }

    /// The egress port for a packet of `priority` from port `ingress`, among those that are up.
    #[inline]
    pub fn choose(
        &mut self,
        now: Nanos,
        (ip, ingress, priority): (&Ip, usize, usize),
        ports: &[Port],
        rng: &mut ChaCha8Rng,
    ) -> Option<usize> {
        let destination = u128::from_be_bytes(ip.destination.0);
        let equal =
            self.tables.iter().find_map(|(mask, table)| table.get(&(destination & mask)))?;
        if self.balancing == Balancing::Structured {
            let (start, width) = self.ev_field;
            let field = (u64::from(ip.structured_ev()) << start & 0xffff_ffff) >> (32 - width);
            return equal.get((field as usize).checked_rem(equal.len())?).copied();
        }
        let up = || equal.iter().copied().filter(|port| ports[*port].is_up());
        let depth = |port: &usize| {
            if self.balancing == Balancing::Adaptive {
                ports[*port].queues[priority].bytes
            } else {
                0
            }
        };
        let least = up().map(|port| depth(&port)).min()?;
        let choice = match self.balancing {
            Balancing::Ecmp | Balancing::EcmpQp | Balancing::EcmpFlowLabel => self.hash(ip),
            Balancing::Pinned | Balancing::Structured => ingress as u64,
            Balancing::Spray | Balancing::Adaptive => rng.random(),
            Balancing::Flowlet => {
                let slot = self.hash(ip) as usize % FLOWLETS;
                let (ends, choice) = self.flowlets[slot];
                self.flowlets[slot] =
                    (now + self.flowlet_gap, if now < ends { choice } else { rng.random() });
                self.flowlets[slot].1
            }
        };
        let best = || up().filter(|port| depth(port) == least);
        best().nth((choice % best().count() as u64) as usize)
    }
}

#[cfg(test)]
mod tests {
    use xroce_nic::wire::{FrameMut, Headers, Network};
    use xroce_nic::{Path, PortId, Qpn};

    use super::*;

    #[test]
    fn each_hash_sees_its_own_fields_and_no_others() {
        let hash = |balancing, (source_port, qp, flow_label)| {
            let (gid, mut frame) = (Gid([1; 16]), [0; 256]);
            let network = Network {
                source: gid,
                destination: gid,
                source_port,
                flow_label,
                ..Network::default()
            };
            Path::new(PortId(0), network).unwrap().build_with(
                &mut FrameMut::from(&mut frame[..]),
                &Headers::cnp(Qpn::new(qp)),
                &[],
            );
            let ip = super::super::Headers::parse(&frame).unwrap().ip.unwrap();
            Routes::new(&Policy { balancing, ..Policy::default() }, (0, 0)).hash(&ip)
        };
        let sees = |balancing| {
            [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
                .map(|change| hash(balancing, change) != hash(balancing, (0, 0, 0)))
        };
        let expected = [[true, false, false], [true, true, false], [true, false, true]];
        assert_eq!(
            [Balancing::Ecmp, Balancing::EcmpQp, Balancing::EcmpFlowLabel].map(sees),
            expected
        );
    }
}
