//! The commands about ports, and the way to the firmware's agents.

use uhca_fw_cmds::command::Bytes;
use uhca_fw_cmds::eqe::{Eqe, EventKind};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::port::PortSettings;
use uhca_fw_cmds::{Family, Layout};
use uhca_ib_wire::Lid;
use uhca_ib_wire::mad::{MAD_BYTES, Mad, NodeInfo, Notice, PortState, class, method, status};
use zerocopy::transmute;

use super::Card;
use super::refusal::{Answer, Refusal};
use super::resources::Change;
use crate::fault::Fault;
use crate::link::Burst;
use crate::port::Agent;

impl Card {
    /// Whether a port has changed since [`Card::announce_ports`].
    #[inline]
    pub fn ports_changed(&mut self) -> bool {
        if self.chip.faults.has(Fault::LeavesTheBus) {
            (self.chip.ports.iter_mut()).for_each(|port| port.start(false));
        }
        self.chip.ports.iter().any(|port| port.changed)
    }

    /// Tells the host of each port that has become active, or ceased to be. Other steps raise nothing.
    pub fn announce_ports(&mut self) {
        for index in 0..self.chip.ports.len() {
            let port = &mut self.chip.ports[index];
            port.changed = false;
            let active = port.state() == PortState::Active;
            let was = std::mem::replace(&mut self.volatile.announced_active[index], active);
            if was != active && self.is_bus_master() {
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
                self.chip.raise(event.kind, event.encode());
            }
        }
    }

    pub(super) fn set_port(&mut self, number: u32, settings: PortSettings) -> Answer<()> {
        let port = self.chip.named_port(number)?;
        if settings.change_lanes && settings.lanes > port.limits.lanes {
            return Err(Refusal::plain(Status::EXCEEDS_LIMIT));
        }
        if settings.change_mtu {
            Refusal::unless_context(
                (1..=port.limits.max_mtu).contains(&settings.max_mtu),
                "max_mtu",
                &settings,
            )?;
            port.info.set_max_mtu(settings.max_mtu);
        }
        if settings.change_lanes {
            port.limit_lanes(settings.lanes);
        }
        if settings.reset_qkey_violations {
            port.info.qkey_violations.set(0);
        }
        let old = std::mem::replace(&mut port.info.capabilities, settings.capabilities.into());
        if old != settings.capabilities
            && let Some(manager) = port.sm_lid()
            && port.state() != PortState::Down
        {
            let lid = port.lid();
            let notice =
                Notice::port_changed(NodeInfo::CHANNEL_ADAPTER, lid, settings.capabilities);
            let mut trap = notice.trap();
            trap.transaction.set(self.chip.counters.commands);
            let index = number as usize - 1;
            if self.chip.spec.secure_host {
                self.send_smp_itself(index, trap, manager);
            } else {
                // The host sends it on, and knows it by the source LID 0.
                self.hand_to_qp(index, &[Burst::of_mad(&trap, Lid(0), lid)]);
            }
        }
        Ok(())
    }

    /// MAD_IFC. The host sees to a directed route, and so to the direction bit.
    pub(super) fn answer_mad(
        &mut self,
        number: u8,
        Bytes(request): Bytes<MAD_BYTES>,
        checks_key: bool,
    ) -> Answer<Bytes<MAD_BYTES>> {
        self.chip.named_port(number.into())?;
        let request: Mad = transmute!(request);
        if request.is_smp() && request.method == method::TRAP_REPRESS {
            return Ok(Bytes(transmute!(request)));
        }
        let response = self.ask_agent(number, request, checks_key);
        let response = response.ok_or(Refusal::plain(Status::BAD_PACKET))?;
        Ok(Bytes(transmute!(response)))
    }

    /// The answer of the agents on port `number`, which exists, if they have one.
    pub(super) fn ask_agent(&mut self, number: u8, request: Mad, checks_key: bool) -> Option<Mad> {
        if request.is_response() || !(request.is_smp() || request.class == class::PERFORMANCE) {
            return None;
        }
        let chip = &mut self.chip;
        let mut agent = Agent {
            identity: &chip.identity,
            description: chip.description,
            is_switch: false,
            device_id: chip.spec.device_id,
            revision: chip.spec.pci.revision,
            extended_counters: chip.family == Family::Mlx4,
            ports: &mut chip.ports,
            asked_on: number,
        };
        let mut ask = |mad, checks_key| agent.answer(mad, checks_key, |_| Err(status::UNSUPPORTED));
        let mut get = request;
        get.method = method::GET;
        let is_set = request.is_smp() && request.method == method::SET;
        let before = is_set.then(|| ask(get, false)).flatten();
        let mut response = ask(request, checks_key)?;
        response.status.set(response.outcome());
        if let Some(before) = before.filter(|_| response.outcome() == 0) {
            (self.volatile.qps.values_mut()).for_each(|qp| qp.readdress(chip));
            chip.announce_change(&Change {
                port: number,
                request: &request,
                before: &before,
                after: &response,
            });
        }
        Some(response)
    }
}
