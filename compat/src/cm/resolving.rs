//! An id's addresses: binding, listening, and finding the way to a peer.

use std::ffi::c_int;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use uhca::cm::{Incoming, IpHeader, Kind, Terms};
use uhca::{Device, Gid, Path, Port, QpState};

use super::abi::*;
use super::channel::News;
use super::id::{Id, Stage, State};
use super::name::Name;
use super::queues::Shared;
use crate::address::{self, Binding, Route};
use crate::boundary::{Errno, Result};
use crate::process;

/// What the real library's endpoint calls allow.
pub const USUAL_TIMEOUT: Duration = Duration::from_secs(2);
/// Linux's limit, which is also its default.
const LONGEST_BACKLOG: u32 = 1024;
/// The selector of a path record's field that holds the value itself.
const EXACTLY: u8 = 2;

impl Id {
    pub fn bind(&self, name: Name) -> Result {
        let mut state = self.state();
        Errno::INVAL.unless(state.own.is_none())?;
        self.take_address(&mut state, &process::device()?, name)
    }

    fn take_address(&self, state: &mut State, device: &Device, name: Name) -> Result {
        let binding = Binding::new(device, self.space, name.socket)?;
        if let Some(port) = binding.port() {
            self.settle_on(device, &device.port(port)?)?;
        }
        let socket = binding.address();
        self.set_own(state, Name { socket, ..name });
        state.binding = Some(binding);
        Ok(())
    }

    fn set_own(&self, state: &mut State, name: Name) {
        state.own = Some(name);
        self.edit(|c| c.addr.src_storage = name.write(self.space).0);
    }

    /// Gives the program the context, and tells it which port the id is on.
    fn settle_on(&self, device: &Device, port: &Port) -> Result {
        let (shared, pkey) = (Shared::get()?, device.pkeys(port.number)?[0]);
        self.edit(|c| {
            (c.verbs, c.port_num) = (shared.context, port.number);
            (c.addr.sgid, c.addr.pkey) = (port.gid.0, pkey.0.to_be());
            if c.pd.is_null() {
                c.pd = shared.pd;
            }
        });
        Ok(())
    }

    pub fn listen(self: &Arc<Self>, backlog: c_int) -> Result {
        let (mut state, device) = (self.state(), process::device()?);
        match state.stage {
            Stage::Idle => {}
            _ => return Err(Errno::INVAL),
        }
        if state.own.is_none() {
            let any = Name::ip((Ipv4Addr::UNSPECIFIED, 0).into());
            self.take_address(&mut state, &device, any)?;
        }
        let backlog = u32::try_from(backlog).ok().filter(|&backlog| backlog > 0);
        let backlog = backlog.unwrap_or(u32::MAX).min(LONGEST_BACKLOG);
        let binding = state.binding.as_ref().ok_or(Errno::INVAL)?;
        let listeners = binding.listen(&device, backlog)?;
        listeners.set_waker(&self.waker());
        state.stage = Stage::Listening(listeners);
        Ok(())
    }

    /// A wrong source fails the call, and a wrong destination gives an event.
    pub fn resolve_address(
        self: &Arc<Self>,
        source: Option<Name>,
        peer: Name,
        timeout: Duration,
    ) -> Result {
        let (mut state, device) = (self.state(), process::device()?);
        Errno::INVAL.unless(matches!(state.stage, Stage::Idle))?;
        let own = state.own.or(source);
        Errno::INVAL.unless(own.is_none_or(|own| own.has_family_of(peer)))?;
        if let (Some(source), None) = (source, state.own) {
            self.take_address(&mut state, &device, source)?;
        }
        self.edit(|c| c.addr.dst_storage = peer.write(self.space).0);
        let news = match self.find_route(&mut state, &device, peer, timeout) {
            Ok(route) => {
                state.stage = Stage::Resolved(peer, route);
                News::Plain(RDMA_CM_EVENT_ADDR_RESOLVED, 0)
            }
            Err(Errno(code)) => News::Plain(RDMA_CM_EVENT_ADDR_ERROR, -code),
        };
        drop(state);
        self.report(news);
        self.complete()
    }

    fn find_route(
        &self,
        state: &mut State,
        device: &Device,
        peer: Name,
        timeout: Duration,
    ) -> Result<Route> {
        let source = state.own.map(|own| own.socket.ip());
        let route = address::resolve(device, source, peer.socket, self.space, timeout)?;
        let at = |port| Name {
            socket: SocketAddr::new(route.source, port),
            ..peer
        };
        match state.own {
            Some(own) => self.set_own(state, at(own.socket.port())),
            None => self.take_address(state, device, at(0))?,
        }
        self.settle_on(device, &device.port(route.port)?)?;
        self.edit(|c| c.addr.dgid = route.path.route.dgid.0);
        Ok(route)
    }

    /// The administrator gave the path when it vouched for the address.
    pub fn resolve_route(self: &Arc<Self>) -> Result {
        let mut state = self.state();
        let Stage::Resolved(peer, route) = state.stage else {
            return Err(Errno::INVAL);
        };
        self.show_route(&route);
        state.stage = Stage::Routed(peer, route);
        drop(state);
        self.report(News::Plain(RDMA_CM_EVENT_ROUTE_RESOLVED, 0));
        self.complete()
    }

    pub fn show_route(&self, Route { path: record, .. }: &Route) {
        let path = record.path.global(Some(record.route));
        self.show_path(ibv_sa_path_rec {
            sgid: record.sgid.0,
            slid: record.slid.0.to_be(),
            pkey: record.pkey.0.to_be(),
            mtu: record.mtu.code(),
            rate: record.rate.map_or(0, |rate| rate.code()),
            packet_life_time: record.packet_life,
            ..path_to(record.route.dgid, &path)
        });
    }

    fn show_path(&self, record: ibv_sa_path_rec) {
        self.path.edit(|shown| *shown = record);
        self.edit(|c| {
            (c.path_rec, c.num_paths) = (self.path.c(), 1);
            (c.addr.dgid, c.addr.pkey) = (record.dgid, record.pkey);
        });
    }

    /// Makes the id for a request that a listener has taken on `port`. Returns it with the private
    /// data that is for the program.
    pub fn adopt(
        &self,
        listener: &State,
        port: u8,
        request: Incoming,
    ) -> Result<(Arc<Self>, Vec<u8>)> {
        let (c, device, offer) = (self.view(), process::device()?, request.offer());
        Errno::INVAL.unless(self.is_datagram() == (offer.qp.kind == Kind::Ud))?;
        let (bound, port) = (listener.own.ok_or(Errno::INVAL)?, device.port(port)?);
        let number = bound.socket.port();
        let (own, peer, data) = if bound.is_native {
            let (own, peer) = (Name::native(port.gid, number), Name::native(offer.gid, 0));
            (own, peer, &offer.private_data[..])
        } else {
            let (header, data) = IpHeader::split(&offer.private_data).ok_or(Errno::INVAL)?;
            let own = Name::ip((header.destination, number).into());
            (own, Name::ip(header.source), data)
        };
        let data = data.to_vec();

        let asked = |state| request.attributes(state, &Terms::default());
        let pkeys = device.pkeys(port.number)?;
        let pkey = pkeys.get(usize::from(asked(QpState::Init).pkey_index.unwrap_or(0)));
        let timeout = asked(QpState::ReadyToSend).timeout;
        let record = ibv_sa_path_rec {
            sgid: port.gid.0,
            slid: (port.lid.0 | u16::from(offer.path.path_bits)).to_be(),
            pkey: pkey.ok_or(Errno::INVAL)?.0.to_be(),
            mtu: (asked(QpState::ReadyToReceive).mtu.unwrap_or(port.mtu)).code(),
            // The time-out is of the way there and back, and each step of its code doubles it.
            packet_life_time: timeout.unwrap_or(0).saturating_sub(1),
            ..path_to(offer.gid, &offer.path)
        };

        let channel = (!listener.is_synchronous).then(|| self.channel());
        let id = Self::open(channel, c.context, c.ps, c.qp_type)?;
        (id.settle_on(&device, &port)).inspect_err(|_| id.dispose())?;
        id.show_path(record);
        id.edit(|c| c.addr.dst_storage = peer.write(self.space).0);
        let mut state = id.state();
        id.set_own(&mut state, own);
        (state.terms, state.stage) = (listener.terms, Stage::Requested(request));
        drop(state);
        Ok((id, data))
    }
}

/// The far half of a path's record.
fn path_to(gid: Gid, path: &Path) -> ibv_sa_path_rec {
    let route = path.global;
    ibv_sa_path_rec {
        dgid: gid.0,
        dlid: path.dlid.0.to_be(),
        sl: path.level,
        flow_label: route.map_or(0, |route| route.flow_label.to_be()),
        hop_limit: route.map_or(0, |route| route.hop_limit),
        traffic_class: route.map_or(0, |route| route.traffic_class),
        reversible: 1,
        numb_path: 1,
        mtu_selector: EXACTLY,
        rate_selector: EXACTLY,
        packet_life_time_selector: EXACTLY,
        ..Default::default()
    }
}
