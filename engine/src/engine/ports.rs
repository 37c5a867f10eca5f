//! Adding and configuring ports.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use xroce_transport::{DcqcnParams, Gid, Mac, PortId};

use super::Engine;
use crate::port::{Port, SharedPauses};
use crate::{NextHop, PortConfig};

impl Engine {
    /// Adds a port that accepts frames for these addresses, with the default [`PortConfig`].
    ///
    /// # Panics
    /// If there are 256 ports already.
    pub fn add_port(&mut self, mac: Mac, gids: &[Gid]) -> PortId {
        let port = self.resources.ports.push(Port::new(mac, gids));
        self.qps.add_port(port, &self.resources);
        port
    }

    /// Changes a port's settings. QPs that are connected keep their DCQCN parameters.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn configure_port(&mut self, port: PortId, config: PortConfig) {
        self.resources.ports[port].configure(config);
        self.qps.follow_priorities(port, &mut self.resources);
    }

    /// A port's settings.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn port_config(&self, port: PortId) -> &PortConfig {
        &self.resources.ports[port].config
    }

    /// DCQCN's parameters at a port's rate.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn port_dcqcn(&self, port: PortId) -> &DcqcnParams {
        &self.resources.ports[port].dcqcn
    }

    /// Makes a port the `own`th of those that send pause frames on one link. `all` has a byte for each.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn share_pauses(&mut self, port: PortId, own: usize, all: Arc<[AtomicU8]>) {
        self.resources.ports[port].shared_pauses = Some(SharedPauses { own, all });
    }

    /// Changes the addresses that a port accepts.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn set_addresses(&mut self, port: PortId, mac: Mac, gids: &[Gid]) {
        let port = &mut self.resources.ports[port];
        port.mac = mac;
        port.gids = gids.to_vec();
    }

    /// Says which VLAN a port's answers belong in, when what they answer has lost its tag.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn set_vlan(&mut self, port: PortId, vlan: Option<u16>) {
        self.resources.ports[port].vlan = vlan;
    }

    /// Gives some of a port's traffic new Ethernet addresses: that of the QPs that are connected, and
    /// that on any path that the program gives later.
    pub fn change_next_hop(&mut self, hop: NextHop) {
        self.resources.ports.set_next_hop(hop);
        self.qps.update_all(&mut self.resources, |qp, _| {
            for path in qp.planes_mut() {
                hop.apply_to(path);
            }
        });
    }
}
