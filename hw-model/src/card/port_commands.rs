//! SET_PORT, MAD_IFC to the firmware's SMA and PMA, and the events for a port's state.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::command::Bytes;
use uhca_fw_cmds::eqe::{Eqe, EventKind};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::port::PortSettings;
use uhca_ib_wire::Lid;
use uhca_ib_wire::mad::{MAD_BYTES, Mad, NodeInfo, Notice, PortState, class, method, status};
use zerocopy::transmute;

use super::Card;
use super::refusal::{Answer, Refusal, check_field};
use super::resources::Change;
use crate::fault::Fault;
use crate::link::Burst;
use crate::port::Agent;

impl Card {
    /// Whether a port has changed since [`Card::raise_port_events`].
    #[inline(always)]
    pub fn ports_changed(&mut self) -> bool {
        if self.res.faults.has(Fault::LeavesTheBus) {
            (self.res.ports.iter_mut()).for_each(|port| port.start(false));
        }
        self.res.ports.iter().any(|port| port.changed)
    }

    /// Tells the host of each port that has become active, or ceased to be. Other steps raise nothing.
    pub fn raise_port_events(&mut self) {
        for index in 0..self.res.ports.len() {
            let port = &mut self.res.ports[index];
            port.changed = false;
            let active = port.state() == PortState::Active;
            let was = std::mem::replace(&mut self.volatile.reported_active[index], active);
            let is_told = port.is_started() || self.res.quirks.reports_closed_port;
            if was != active && is_told && self.is_bus_master() {
                let event = Eqe {
                    kind: EventKind::PORT_CHANGED,
                    detail: if active {
                        Eqe::PORT_ACTIVE
                    } else {
                        Eqe::PORT_DOWN
                    },
                    port: index as u8 + 1,
                    ..Default::default()
                };
                self.res.raise(event.kind, event.encode());
            }
        }
    }

    pub(super) fn set_port(&mut self, number: u32, settings: PortSettings) -> Answer<()> {
        let port = self.res.named_port(number)?;
        if settings.change_lanes && settings.lanes > port.limits.lanes {
            return Err(Refusal::plain(Status::EXCEEDS_LIMIT));
        }
        if settings.change_mtu {
            check_field(port.set_max_mtu(settings.max_mtu), "max_mtu", &settings)?;
        }
        if settings.change_lanes {
            port.limit_vls(settings.lanes);
        }
        if settings.reset_qkey_violations {
            port.info.qkey_violations.set(0);
        }
        let old = std::mem::replace(&mut port.info.capabilities, settings.capabilities.into());
        if old != settings.capabilities
            && let Some(sm_lid) = port.sm_lid()
            && port.state() != PortState::Down
        {
            let lid = port.lid();
            let notice =
                Notice::port_changed(NodeInfo::CHANNEL_ADAPTER, lid, settings.capabilities);
            let mut trap = notice.trap();
            trap.transaction.set(self.res.counters.commands);
            let index = number as usize - 1;
            if self.res.spec.secure_host {
                self.send_smp_from_firmware(index, trap, sm_lid);
            } else {
                // The host forwards the trap, which it knows by the SLID 0.
                self.deliver_unicast(index, &[Burst::of_mad(&trap, Lid(0), lid)]);
            }
        }
        Ok(())
    }

    /// MAD_IFC. The host handles a directed route, and so the direction bit.
    pub(super) fn mad_ifc(
        &mut self,
        number: u8,
        Bytes(request): Bytes<MAD_BYTES>,
        checks_m_key: bool,
    ) -> Answer<Bytes<MAD_BYTES>> {
        self.res.named_port(number.into())?;
        let request: Mad = transmute!(request);
        if request.is_smp() && request.method == method::TRAP_REPRESS {
            return Ok(Bytes(transmute!(request)));
        }
        let response = self.ask_agent(number, request, checks_m_key);
        let response = response.ok_or(Refusal::plain(Status::BAD_PACKET))?;
        Ok(Bytes(transmute!(response)))
    }

    /// The answer of the SMA or PMA of port `number`, which exists, if it has one.
    pub(super) fn ask_agent(
        &mut self,
        number: u8,
        request: Mad,
        checks_m_key: bool,
    ) -> Option<Mad> {
        if request.is_response() || !(request.is_smp() || request.class == class::PERF_MGMT) {
            return None;
        }
        let res = &mut self.res;
        let mut agent = Agent {
            identity: &res.identity,
            description: res.description,
            is_switch: false,
            device_id: res.spec.device_id,
            revision: res.spec.pci.revision,
            extended_counters: res.quirks.extended_counters,
            ports: &mut res.ports,
            asked_on: number,
        };
        let mut ask =
            |mad, checks_m_key| agent.answer(mad, checks_m_key, |_| Err(status::UNSUPPORTED));
        let mut get = request;
        get.method = method::GET;
        let is_set = request.is_smp() && request.method == method::SET;
        let before = is_set.then(|| ask(get, false)).flatten();
        let mut response = ask(request, checks_m_key)?;
        response.status.set(response.outcome());
        if let Some(before) = before.filter(|_| response.outcome() == 0) {
            (self.volatile.qps.iter_mut()).for_each(|qp| qp.refresh_path(res));
            res.raise_change_event(&Change {
                port: number,
                request: &request,
                before: &before,
                after: &response,
            });
        }
        Some(response)
    }
}
