//! Starting and stopping ports: INIT_PORT, which mthca calls INIT_IB, and CLOSE_PORT.

use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::port::PortStart;

use super::Resources;
use crate::card::refusal::{Answer, Refusal, check_field};
use crate::port::Port;
use crate::rules::Rule;

impl Resources {
    /// The port that a command names, counting from 1.
    pub fn named_port(&mut self, number: u32) -> Answer<&mut Port> {
        let port = self.ports.get_mut((number as usize).wrapping_sub(1));
        let detail = || format!("there is no port {number}");
        port.ok_or_else(|| Refusal::broken(Status::BAD_PARAMETER, Rule::BadContext, detail()))
    }

    pub fn init_ib(&mut self, number: u32, start: PortStart) -> Answer<()> {
        let port = self.named_port(number)?;
        check_field(port.set_max_mtu(start.max_mtu), "max_mtu", &start)?;
        port.limit_vls(start.lanes);
        self.enable_port(number, true)
    }

    pub fn enable_port(&mut self, number: u32, up: bool) -> Answer<()> {
        let is_seeded = self.is_seeded();
        let port = self.named_port(number)?;
        // iPXE runs a port with one VL, and hides its first MTU, so no SM resets that link.
        port.needs_link_reset = is_seeded && port.info.vl_cap() > 1;
        port.start(up);
        Ok(())
    }
}
