//! Making and ending connections, and asking for datagram services.

use std::ffi::c_uint;
use std::sync::Arc;

use uhca::cm::{IpHeader, Kind, QpInfo, Terms};
use uhca::{Device, Qpn};

use super::abi::*;
use super::id::{Id, Link, Phase, Stage, State};
use super::resolving::USUAL_TIMEOUT;
use crate::boundary::{Errno, Result};
use crate::verbs::abi::{IBV_QPT_UC, IBV_QPT_UD};
use crate::{address, process};

const MOST_RETRIES: u8 = 7;

/// What a program gives to `rdma_connect` or `rdma_accept`.
#[derive(Clone, Copy, Default)]
pub struct Parameters<'a> {
    pub c: Option<&'a rdma_conn_param>,
    pub private_data: &'a [u8],
}

impl Parameters<'_> {
    fn terms(&self, usual: Terms, device: &Device) -> Result<Terms> {
        let (Some(given), limits) = (self.c, &device.info().limits) else {
            return Ok(usual);
        };
        let fits = |depth: u8, most: u32| depth == RDMA_MAX_RESP_RES || u32::from(depth) <= most;
        Errno::INVAL.unless(fits(given.responder_resources, limits.responder_depth))?;
        Errno::INVAL.unless(fits(given.initiator_depth, limits.requester_depth))?;
        Ok(usual
            .responder_depth(given.responder_resources)
            .requester_depth(given.initiator_depth)
            .retries(given.retry_count.min(MOST_RETRIES))
            .rnr_retries(given.rnr_retry_count.min(MOST_RETRIES)))
    }
}

fn kind(qp_type: c_uint) -> Kind {
    match qp_type {
        IBV_QPT_UD => Kind::Ud,
        IBV_QPT_UC => Kind::Uc,
        _ => Kind::Rc,
    }
}

impl Id {
    /// The id's QP, or else the one that the program keeps to itself.
    fn offered_qp(&self, given: &Parameters) -> Result<QpInfo> {
        let (qpn, qp_type, uses_srq) = match (self.qp(), given.c) {
            (Some(qp), _) => (qp.qp_num, qp.qp_type, !qp.srq.is_null()),
            (None, Some(given)) => (given.qp_num, self.view().qp_type, given.srq != 0),
            (None, None) => return Err(Errno::INVAL),
        };
        let info = QpInfo::default().qpn(Qpn::new(qpn));
        Ok(info.kind(kind(qp_type)).uses_srq(uses_srq))
    }

    pub fn connect(self: &Arc<Self>, given: Parameters) -> Result {
        let (mut state, device) = (self.state(), process::device()?);
        let (&Stage::Routed(peer, route), Some(own)) = (&state.stage, state.own) else {
            return Err(Errno::INVAL);
        };
        let route = address::refresh(&device, route, peer.socket, self.space, USUAL_TIMEOUT)?;
        self.show_route(&route);
        let header = IpHeader {
            source: own.socket,
            destination: peer.socket.ip(),
        };
        let data = match peer.is_native {
            true => given.private_data.to_vec(),
            false => header.before(given.private_data),
        };
        let (path, service) = (&route.path, (self.space)(peer.socket.port()));
        if self.is_datagram() {
            let lookup = device.look_up(path, service, &data, &state.terms)?;
            lookup.set_waker(self.waker());
            state.stage = Stage::LookingUp(lookup);
        } else {
            let (qp, terms) = (self.offered_qp(&given)?, given.terms(state.terms, &device)?);
            let connection = device.connect(path, service, qp, &data, &terms)?;
            connection.set_waker(self.waker());
            state.terms = terms;
            state.stage = Stage::Connected(Link {
                connection,
                is_passive: false,
                phase: Phase::Starting,
            });
        }
        drop(state);
        self.complete()
    }

    pub fn accept(self: &Arc<Self>, given: Parameters) -> Result {
        let mut state = self.state();
        match &state.stage {
            Stage::Requested(_) => {}
            // Before `rdma_establish`, this was how a client with a QP of its own went ahead.
            Stage::Connected(link) if !link.is_passive => return self.establish(&mut state),
            _ => return Err(Errno::INVAL),
        }
        let qp = self.offered_qp(&given)?;
        if self.is_datagram() {
            let qkey = self.qkey()?;
            return Ok(take_request(&mut state)?.answer(qp.qpn, qkey, given.private_data)?);
        }
        state.terms = given.terms(state.terms, &process::device()?)?;
        self.make_qp_ready(&state)?;
        let reply = take_request(&mut state)?.reply(qp, given.private_data, &state.terms);
        let connection = reply.inspect_err(|_| self.fail_qp())?;
        connection.set_waker(self.waker());
        state.stage = Stage::Connected(Link {
            connection,
            is_passive: true,
            phase: Phase::Starting,
        });
        drop(state);
        self.complete()
    }

    /// Answers a reply, once the QP is ready.
    pub fn establish(&self, state: &mut State) -> Result {
        let ready = self.make_qp_ready(state);
        match &mut state.stage {
            Stage::Connected(link) if !link.is_passive && link.phase == Phase::Starting => {
                ready?;
                link.connection.confirm(&[])?;
                link.phase = Phase::Established;
                Ok(())
            }
            _ => Err(Errno::INVAL),
        }
    }

    /// The program has seen a packet before the client's confirmation.
    pub fn notify(&self) -> Result {
        match &self.state().stage {
            Stage::Connected(link) if link.phase == Phase::Established => Err(Errno(libc::EISCONN)),
            Stage::Connected(link) if link.is_passive => Ok(link.connection.confirm(&[])?),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn reject(&self, private_data: &[u8]) -> Result {
        let mut state = self.state();
        match &state.stage {
            Stage::Connected(link) if link.phase == Phase::Starting => {
                Ok(link.connection.hang_up(private_data)?)
            }
            _ => Ok(take_request(&mut state)?.reject(private_data)?),
        }
    }

    pub fn disconnect(&self) -> Result {
        let mut state = self.state();
        self.fail_qp();
        let link = match &mut state.stage {
            Stage::Connected(link) => link,
            Stage::Requested(_) | Stage::LookingUp(_) | Stage::Done => return Ok(()),
            _ => return Err(Errno::INVAL),
        };
        link.connection.hang_up(&[])?;
        if link.phase != Phase::Established {
            return Ok(());
        }
        link.phase = Phase::Ending;
        drop(state);
        self.complete()
    }
}

fn take_request(state: &mut State) -> Result<uhca::cm::Incoming> {
    match std::mem::replace(&mut state.stage, Stage::Done) {
        Stage::Requested(request) => Ok(request),
        other => {
            state.stage = other;
            Err(Errno::INVAL)
        }
    }
}
