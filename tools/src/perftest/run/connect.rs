//! Trades the key of each QP with the peer, and connects the QP to what the peer's key says.

use anyhow::{Context, Result, ensure};
use xroce_engine::Engine;
use xroce_nic::Device;
use xroce_transport::wire::TrafficClass;
use xroce_transport::{Class, Mtu, UdDestination};
use xroce_workload::connect::{self, ConnectionInfo, Paths, QpInfo};
use xroce_workload::live;

use super::endpoint::Endpoint;
use super::qps::{PeerQps, QpPlace};
use super::threads::Pollers;
use super::waiting;
use crate::perftest::handshake::{Agreement, Channel, QpKey};
use crate::perftest::settings::{QpSettings, Settings};

/// Trades the keys of all `qps`, and connects those that the connection manager has not.
pub fn connect_qps(
    pollers: &mut Pollers,
    channel: &mut Channel,
    qps: &mut PeerQps,
    agreement: &mut Agreement,
    settings: &Settings,
) -> Result<()> {
    for nth in 0..agreement.plan.traffic.qps {
        let QpPlace { thread, endpoint, index } = qps.place_of(nth);
        let connection = &mut endpoint.connections[index];
        let theirs = trade_keys(pollers, channel, &mut connection.local, agreement, settings)?;
        if let Some(destination) = &mut connection.destination {
            // The connection manager has connected the QP, but tells a UD server of no peer's QP.
            destination.qpn = theirs.qpn;
            connection.remote = QpKey {
                psn: connection.remote.psn,
                gid: connection.remote.gid,
                ..theirs
            };
        } else {
            connection.remote = theirs;
            connect_qp(pollers.device_mut(thread), endpoint, index, agreement, settings)?;
        }
    }
    if let Some(bounds) = agreement.window.long_path() {
        for share in qps.shares() {
            let qpns: Vec<_> = share.endpoint.qpns().collect();
            pollers.device_mut(share.thread).cover_round_trip(&qpns, bounds)?;
        }
    }
    Ok(())
}

/// Gives `ours` our address and sends it, and returns the peer's key.
fn trade_keys(
    pollers: &mut Pollers,
    channel: &mut Channel,
    ours: &mut QpKey,
    agreement: &mut Agreement,
    settings: &Settings,
) -> Result<QpKey> {
    let format = agreement.key_format;
    ours.gid = agreement.address.into();
    let message = format.encode(ours);
    if channel.is_client() {
        channel.send(&message);
    }
    let answer = waiting::receive(pollers, channel, message.len(), channel.setup_timeout())?;
    let theirs = format.decode(&answer)?;
    // With -R the addresses are the connection manager's, and a key's GID does not matter.
    ensure!(
        settings.handshake.cm_connects_qps() || !theirs.gid.ip().is_unspecified(),
        "the peer's GID is empty: give it a RoCEv2 GID with -x"
    );
    if agreement.is_address_open {
        agreement.is_address_open = false;
        let routed = pollers.main.device.source_for(theirs.gid.ip());
        agreement.address = routed.unwrap_or(agreement.address);
        ours.gid = agreement.address.into();
    }
    if !channel.is_client() {
        channel.send(&format.encode(ours));
    }
    Ok(theirs)
}

/// What a QP's key says, in the form that a connection is made from.
pub fn info_of(key: &QpKey, mtu: Mtu) -> ConnectionInfo {
    ConnectionInfo::of_qp(QpInfo { qpn: key.qpn, psn: key.psn }, key.gid.ip(), mtu)
}

/// Connects the endpoint's QP at `index` to the key in its `remote`.
pub fn connect_qp(
    device: &mut Device,
    endpoint: &mut Endpoint,
    index: usize,
    agreement: &mut Agreement,
    settings: &Settings,
) -> Result<()> {
    let own_key = endpoint.connections[index].local;
    let peer_key = endpoint.connections[index].remote;
    let nth = endpoint.number_in_test(index);
    let flow = settings.network.flow(nth, own_key.qpn, peer_key.qpn);
    let peer_address = peer_key.gid.ip();
    // All QPs to a peer share one set of EVs, whose random ones are drawn by the first QP's flow.
    if agreement.evs.is_none() && (agreement.mrc.is_some() || agreement.paths.is_explicit()) {
        agreement.evs = Some(agreement.paths.evs(peer_address, flow.source_port)?);
    }

    let mut local = info_of(&own_key, agreement.mtu);
    let mut remote = info_of(&peer_key, agreement.mtu);
    if let Some(mrc) = agreement.peer.hello().and_then(|hello| hello.mrc.as_ref()) {
        let addresses = mrc.addresses(peer_address);
        remote.addresses = addresses
            .filter(|addresses| addresses.len() == settings.device.planes)
            .context("each of the peer's planes needs an address of the first one's IP version")?;
        remote.mrc = Some(mrc.offer);
        local.addresses = live::addresses(device, agreement.address)?;
    }
    let mut connection = connect::Connection::new(settings.traffic.qp_type, &local, &remote, 0)?;
    connection.headers.flow = flow;
    connection.headers.traffic_class = agreement.traffic_class;
    connection.headers.pcp = agreement.pcp;
    connection.headers.hop_limit = settings.network.hop_limit;
    connection.evs = agreement.evs.clone();
    connection.turn = nth;
    if let Some(config) = agreement.mrc {
        connection.mrc = config;
    }
    let paths = connection.find_paths(device)?;

    // The way to a peer on this host has a ring of its own.
    agreement.window.shrink_to(device.window(Some(&paths.first)));
    connection.send.window = agreement.window.for_connecting();
    connection.send.timeout = agreement.ack_timeout;
    connection.send.retry_count = settings.qp.retry_count;
    connection.receive.ack_class = ack_class(&settings.qp, agreement.traffic_class);
    let round_trip = agreement.window.round_trip;
    connection.receive.delay.round_trip = (round_trip > 0).then_some(round_trip);
    make_ready(device, endpoint, index, connection, paths)
}

/// The class of ACKs and NAKs, if it is not that of the `data`.
fn ack_class(settings: &QpSettings, data: TrafficClass) -> Option<Class> {
    let dscp = settings.ack_dscp.unwrap_or(data.dscp());
    settings
        .has_ack_class()
        .then(|| Class::new(dscp, data.ecn(), settings.ack_pcp))
}

/// Takes the endpoint's QP at `index` to RTS, as `connection` says and on `paths`.
pub fn make_ready(
    engine: &mut Engine,
    endpoint: &mut Endpoint,
    index: usize,
    mut connection: connect::Connection<'_>,
    paths: Paths,
) -> Result<()> {
    let own_reads = endpoint.connections[index].local.out_reads as u8;
    let peer_key = endpoint.connections[index].remote;
    connection.receive.max_dest_rd_atomic = if endpoint.access.is_empty() { 0 } else { own_reads };
    // perftest_resources.c, ctx_modify_qp_to_rts: a QP asks for no more than its peer serves.
    connection.send.max_rd_atomic = peer_key.out_reads.clamp(1, own_reads.into()) as u8;
    let destination = UdDestination {
        path: paths.first,
        qpn: peer_key.qpn,
        qkey: endpoint.qkey,
    };
    endpoint.connections[index].destination = Some(destination);
    connection.ready_to_receive(engine, paths)?;
    Ok(connection.ready_to_send(engine)?)
}
