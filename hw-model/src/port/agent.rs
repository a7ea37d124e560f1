//! The SMA in a node's firmware, as far as cards and switches have it in common.

use uhca_ib_wire::mad::{
    Attribute, GuidInfo, Mad, MellanoxPortInfo, NodeDescription, NodeInfo, PkeyTable, PortInfo,
    SlToVlTable, VlArbitrationTable, class, method, status,
};

use super::port_info::Role;
use super::{Identity, Port, increment};

const MELLANOX_OUI: [u8; 3] = [0x00, 0x02, 0xc9];

/// A response, or the status of a refusal.
pub type Reply = Result<Mad, u16>;

/// A node's SMA and PMA, for the time of one request.
pub struct Agent<'a> {
    pub identity: &'a Identity,
    pub description: NodeDescription,
    pub is_switch: bool,
    pub device_id: u16,
    pub revision: u8,
    pub extended_counters: bool,
    /// The node's ports. A switch's start with its port 0.
    pub ports: &'a mut [Port],
    /// The port by which the request came, which exists.
    pub asked_on: u8,
}

impl Agent<'_> {
    /// The port with the address and keys that count for this request.
    fn base_port(&mut self) -> &mut Port {
        let index = if self.is_switch { 0 } else { self.asked_on - 1 };
        &mut self.ports[usize::from(index)]
    }

    /// The port that a request names. On a card, 0 is the one that it came by.
    pub(super) fn port(&mut self, number: u16) -> Result<&mut Port, u16> {
        if number == 0 {
            return Ok(self.base_port());
        }
        let index = usize::from(number) - usize::from(!self.is_switch);
        self.ports.get_mut(index).ok_or(status::INVALID_FIELD)
    }

    /// Answers a Get or Set of an SMP or of counters, unless it lacks the M_Key. `own` has the
    /// attributes that only this kind of node has.
    pub fn answer(
        &mut self,
        request: Mad,
        checks_m_key: bool,
        own: impl FnOnce(Mad) -> Reply,
    ) -> Option<Mad> {
        let reply = if !request.has_known_version() {
            Err(status::BAD_VERSION)
        } else if !matches!(request.method, method::GET | method::SET) {
            Err(status::UNSUPPORTED_METHOD)
        } else if request.class == class::PERF_MGMT {
            self.answer_counters(request)
        } else if checks_m_key && !self.admits(&request) {
            return None;
        } else {
            let hides_m_key = checks_m_key && !self.has_m_key(&request);
            self.answer_smp(request, hides_m_key, own)
        };
        Some(reply.unwrap_or_else(|status| request.refused(status)))
    }

    fn has_m_key(&mut self, request: &Mad) -> bool {
        let key = self.base_port().info.m_key;
        key == 0 || key == request.smp().m_key
    }

    /// Whether the SMP may be carried out. If not, that is counted.
    fn admits(&mut self, request: &Mad) -> bool {
        let has_m_key = self.has_m_key(request);
        let info = &mut self.base_port().info;
        let admitted = has_m_key || request.method == method::GET && info.protection() < 2;
        if !admitted {
            increment(&mut info.m_key_violations);
        }
        admitted
    }

    fn answer_smp(
        &mut self,
        request: Mad,
        hides_m_key: bool,
        own: impl FnOnce(Mad) -> Reply,
    ) -> Reply {
        let modifier = request.modifier.get();
        let (high, low) = ((modifier >> 16) as u16, modifier as u16);
        let [entry, exit] = low.to_be_bytes();
        // A card's tables are always those of the port asked.
        let is_switch = self.is_switch;
        let named = |number: u16| if is_switch { number } else { 0 };
        match (request.attribute.get(), request.method) {
            (NodeInfo::ID, method::GET) => Ok(request.answered(&self.node_info())),
            (NodeDescription::ID, method::GET) => Ok(request.answered(&self.description)),
            (PortInfo::ID, _) => self.answer_port_info(request, exit.into(), hides_m_key),
            (GuidInfo::ID, _) => self.base_port().tables.answer_guids(request),
            (PkeyTable::ID, _) => self.port(named(high))?.tables.answer_pkeys(request, low),
            (SlToVlTable::ID, _) => {
                let entry = named(entry.into());
                self.port(entry)?;
                let tables = &mut self.port(named(exit.into()))?.tables;
                tables.answer_sl_to_vl(request, entry as u8)
            }
            (VlArbitrationTable::ID, _) => {
                let tables = &mut self.port(named(low))?.tables;
                tables.answer_arbitration(request, high)
            }
            (MellanoxPortInfo::ID, _) => self.port(exit.into())?.answer_mellanox_info(request),
            _ => own(request),
        }
    }

    /// Answers for PortInfo. A refused Set gets the port as it stands, which opensm stores.
    fn answer_port_info(&mut self, request: Mad, number: u16, hides_m_key: bool) -> Reply {
        let role = match (self.is_switch, number) {
            (false, _) => Role::Card,
            (true, 0) => Role::Internal,
            (true, _) => Role::External,
        };
        let asked_on = self.asked_on;
        let port = self.port(number)?;
        let mut new: PortInfo = request.value();
        if request.modifier.get() & PortInfo::KNOWS_EXTENDED_SPEEDS == 0 {
            new.set_extended_speeds_enabled(0);
        }
        let taken = request.method == method::GET || port.set(&new, role);
        let mut shown = port.port_info(asked_on);
        if hides_m_key && shown.protection() > 0 {
            shown.m_key.set(0);
        }
        let status = if taken { 0 } else { status::INVALID_FIELD };
        Ok(request.carrying(&shown).refused(status))
    }

    fn node_info(&mut self) -> NodeInfo {
        let Port { guid, limits, .. } = *self.base_port();
        NodeInfo {
            base_version: Mad::BASE_VERSION,
            class_version: class::version(class::LID_ROUTED),
            node_type: if self.is_switch {
                NodeInfo::SWITCH
            } else {
                NodeInfo::CHANNEL_ADAPTER
            },
            ports: (self.ports.len() - usize::from(self.is_switch)) as u8,
            system_image_guid: self.identity.system.0.into(),
            node_guid: self.identity.node.0.into(),
            port_guid: guid.0.into(),
            partitions: (1 << limits.log_pkeys.min(15)).into(),
            device_id: self.device_id.into(),
            revision: u32::from(self.revision).into(),
            local_port: self.asked_on,
            vendor_id: MELLANOX_OUI,
        }
    }
}
