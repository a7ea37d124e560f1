//! PortInfo: what a port shows an SM, and what an SM may set.

use uhca_fw_cmds::port::PortLimits;
use uhca_ib_wire::mad::{PortInfo, PortState};
use uhca_ib_wire::{Gid, Lid};
use zerocopy::FromZeros;

use super::Port;
use super::tables::ARBITRATION_ENTRIES;

/// In the fields that are commands: leave it as it is.
const UNCHANGED: u8 = 0;
const ALL_WIDTHS: u8 = 0xff;
const ALL_SPEEDS: u8 = 0xf;
/// The agent answers within a quarter of a second.
const RESPONSE_TIME: u8 = 16;

/// What a port is to its node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Card,
    /// A switch's port 0, which has an address and no link.
    Internal,
    /// A switch's other ports, which have links and no address.
    External,
}

/// PortInfo's VLCap for so many data VLs.
fn vl_cap(vls: u8) -> u8 {
    vls.max(1).ilog2() as u8 + 1
}

pub fn first_info(limits: &PortLimits, capabilities: u32) -> PortInfo {
    let mut info = PortInfo::new_zeroed();
    info.gid_prefix.set(Gid::LINK_LOCAL_PREFIX);
    info.capabilities.set(capabilities);
    (info.widths_supported, info.widths_enabled) = (limits.widths, limits.widths);
    info.width = PortInfo::WIDTH_4X;
    info.set_link_down_state(PortInfo::POLLING);
    info.set_max_mtu(limits.max_mtu);
    info.set_mtu(Port::FIRST_MTU.code());
    info.set_vl_cap(vl_cap(limits.lanes));
    info.set_operational_vls(info.vl_cap());
    info.set_high_entries(ARBITRATION_ENTRIES);
    info.set_low_entries(ARBITRATION_ENTRIES);
    info.set_response_time(RESPONSE_TIME);
    info.guids = 1 << limits.log_gids.min(7);
    info
}

impl Port {
    /// Takes its host's MTUCap, and returns whether the port can have that.
    pub fn set_max_mtu(&mut self, code: u8) -> bool {
        let is_possible = (1..=self.limits.max_mtu).contains(&code);
        if is_possible {
            self.info.set_max_mtu(code);
        }
        is_possible
    }

    /// Offers no more data VLs than its host asks for.
    pub fn limit_vls(&mut self, vls: u8) {
        let (code, info) = (vl_cap(vls.min(self.limits.lanes)), &mut self.info);
        info.set_vl_cap(code);
        info.set_operational_vls(info.operational_vls().min(code));
    }

    pub(super) fn port_info(&self, asked_on: u8) -> PortInfo {
        let mut info = self.info;
        info.local_port = asked_on;
        info.set_state(self.state as u8);
        info.set_physical_state(match self.state {
            PortState::Down if self.disabled => PortInfo::DISABLED,
            PortState::Down => PortInfo::POLLING,
            _ => PortInfo::LINK_UP,
        });
        info.set_lmc(self.path_mask.count_ones() as u8);
        info.set_enforces_inbound(self.enforces_inbound);
        info.set_enforces_outbound(self.enforces_outbound);
        info
    }

    /// Takes all of an SM's Set or, if any field is wrong, none of it. Returns which.
    pub(super) fn set(&mut self, new: &PortInfo, role: Role) -> bool {
        let (has_address, has_link) = (role != Role::External, role != Role::Internal);
        let unusable = |lid: u16| lid > Lid::LAST_UNICAST.0;
        if has_address && (unusable(new.lid.get()) || unusable(new.sm_lid.get()))
            || has_link && !self.is_possible(new)
        {
            return false;
        }
        if has_address {
            self.set_address(new);
        }
        if has_link {
            self.set_link_limits(new);
            self.set_states(new);
        }
        if role == Role::External {
            (self.enforces_inbound, self.enforces_outbound) =
                (new.enforces_inbound(), new.enforces_outbound());
        }
        true
    }

    fn is_possible(&self, new: &PortInfo) -> bool {
        use PortState::*;
        let within = |mask: u8, all: u8, supported: u8| mask == all || mask & !supported == 0;
        let step_exists = match (self.state, new.state()) {
            (_, UNCHANGED) => true,
            (_, to) if to == Down as u8 => true,
            (Init | Armed, to) if to == Armed as u8 => true,
            (from, to) => from == Armed && to == Active as u8,
        };
        step_exists
            && new.physical_state() <= PortInfo::DISABLED
            && within(new.widths_enabled, ALL_WIDTHS, self.info.widths_supported)
            && within(
                new.speeds_enabled(),
                ALL_SPEEDS,
                self.info.speeds_supported(),
            )
            && self.has_extended_speeds(new)
            && (1..=self.info.max_mtu()).contains(&new.mtu())
            && new.operational_vls() <= self.info.vl_cap()
    }

    fn set_address(&mut self, new: &PortInfo) {
        let info = &mut self.info;
        (info.lid, info.gid_prefix) = (new.lid, new.gid_prefix);
        self.path_mask = (1 << new.lmc()) - 1;
        info.sm_lid = new.sm_lid;
        info.set_sm_sl(new.sm_sl());
        info.set_subnet_timeout(new.subnet_timeout());
        info.m_key = new.m_key;
        info.m_key_lease = new.m_key_lease;
        info.set_protection(new.protection());
        info.m_key_violations = new.m_key_violations;
        (info.pkey_violations, info.qkey_violations) = (new.pkey_violations, new.qkey_violations);
    }

    /// Sets the link's limits. Widths and speeds count from the next training.
    fn set_link_limits(&mut self, new: &PortInfo) {
        let info = &mut self.info;
        if new.widths_enabled != UNCHANGED {
            info.widths_enabled = new.widths_enabled & info.widths_supported;
        }
        if new.speeds_enabled() != UNCHANGED {
            info.set_speeds_enabled(new.speeds_enabled() & info.speeds_supported());
        }
        if new.extended_speeds_enabled() != UNCHANGED {
            let enabled = new.extended_speeds_enabled() & info.extended_speeds_supported();
            info.set_extended_speeds_enabled(enabled);
        }
        if new.operational_vls() != UNCHANGED {
            self.has_credits &= new.operational_vls() == info.operational_vls();
            info.set_operational_vls(new.operational_vls());
        }
        info.set_high_limit(new.high_limit());
        info.set_stall_count(new.stall_count());
        info.set_head_of_queue_life(new.head_of_queue_life());
        info.error_thresholds = new.error_thresholds;
        info.set_mtu(new.mtu());
        if !self.needs_link_reset || new.state() == PortState::Down as u8 {
            self.apply_limits();
        }
    }

    fn set_states(&mut self, new: &PortInfo) {
        self.changed = true;
        if new.physical_state() != UNCHANGED {
            self.disabled = new.physical_state() == PortInfo::DISABLED;
            return self.lose_link();
        }
        match (self.state, new.port_state()) {
            _ if new.state() == UNCHANGED => {}
            (PortState::Down | PortState::Init, PortState::Down) => {}
            // The cable stays up, so both ends fall back to Init. opensm does this to change an MTU.
            (_, PortState::Down) => (self.state, self.linked) = (PortState::Init, false),
            (_, state) => self.state = state,
        }
    }
}
