//! Starting and stopping ports: INIT_PORT, which mthca calls INIT_IB, and CLOSE_PORT.

use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::port::PortStart;

use super::Chip;
use crate::card::refusal::{Answer, Refusal};
use crate::port::Port;
use crate::rules::Rule;

impl Chip {
    /// The port that a command names, counting from 1.
    pub fn named_port(&mut self, number: u32) -> Answer<&mut Port> {
        let port = self.ports.get_mut((number as usize).wrapping_sub(1));
        port.ok_or_else(|| {
            Refusal::broken(
                Status::BAD_PARAMETER,
                Rule::BadContext,
                format!("there is no port {number}"),
            )
        })
    }

    pub fn start_port(&mut self, number: u32, start: PortStart) -> Answer<()> {
        let port = self.named_port(number)?;
        Refusal::unless_context(
            (1..=port.limits.max_mtu).contains(&start.max_mtu),
            "max_mtu",
            &start,
        )?;
        port.info.set_max_mtu(start.max_mtu);
        port.limit_lanes(start.lanes);
        self.set_link(number, true)
    }

    pub fn set_link(&mut self, number: u32, up: bool) -> Answer<()> {
        let is_seeded = self.is_seeded();
        let port = self.named_port(number)?;
        // iPXE runs a port with one lane, and hides its first MTU, so no manager resets that link.
        port.needs_link_reset = is_seeded && port.info.vl_cap() > 1;
        port.start(up);
        Ok(())
    }
}
