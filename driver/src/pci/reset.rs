//! The reset through the register BAR, which wipes configuration space behind the host's back.

use std::time::Duration;

use uhca_fw_cmds::Word;
use uhca_fw_cmds::pci::{self, capability, config};

use super::Pci;
use crate::{Error, Result};

/// How long after [`pci::RESET_TIME`] a card may take to answer again.
const RETURN_TIME: Duration = Duration::from_secs(10);

impl Pci {
    /// Resets the card, and puts its configuration back, as far as the host allows.
    pub fn reset(&self) -> Result<()> {
        // Only what a reset loses is read: on these cards, reading some other words has effects.
        let mut offsets: Vec<(u16, usize)> = Vec::new();
        let express = self.find_capability(capability::EXPRESS)?;
        if let Some(express) = express {
            offsets.extend(
                [capability::DEVICE_CONTROL, capability::LINK_CONTROL]
                    .map(|at| (express + at, size_of::<u16>())),
            );
        }
        offsets.extend(
            (config::CACHE_LINE..config::HEADER_BYTES)
                .step_by(4)
                .map(|at| (at, size_of::<u32>())),
        );
        // Last, since this write is what makes vfio-pci restore the real BARs.
        offsets.push((config::COMMAND, size_of::<u16>()));
        let save = |(offset, len): (u16, usize)| {
            let mut bytes = vec![0; len];
            self.function
                .read_config(offset, &mut bytes)
                .map(|()| (offset, bytes))
        };
        let saved: Vec<(u16, Vec<u8>)> = offsets.into_iter().map(save).collect::<Result<_>>()?;

        self.registers
            .write(pci::RESET_OFFSET, [Word::new(pci::RESET_VALUE)]);
        self.function.sleep(pci::RESET_TIME);
        // vfio-pci answers for the ids itself, so they say nothing of the card; the class does.
        let answers = || {
            Ok(
                (u32::from_le_bytes(self.config(config::REVISION_AND_CLASS)?) != pci::ALL_ONES)
                    .then_some(()),
            )
        };
        self.poll(RETURN_TIME, answers)?.ok_or(Error::CardGone)?;
        for (offset, bytes) in saved {
            self.function.write_config(offset, &bytes)?;
        }
        match express {
            Some(express) if self.address.is_some() => {
                self.fit_reads_to_payload(express + capability::DEVICE_CONTROL)
            }
            _ => Ok(()),
        }
    }

    /// `vfio-pci` keeps the payload size from the card, so the reset has left it at the least. If
    /// the host's is larger, only short reads keep its answers within the card's.
    fn fit_reads_to_payload(&self, offset: u16) -> Result<()> {
        let control = u16::from_le_bytes(self.config(offset)?);
        let shortest = control & !capability::READ_SIZE;
        let wanted = if control & capability::PAYLOAD_SIZE == 0 {
            control
        } else {
            shortest
        };
        // It passes a read size on only when that changes.
        let other = if wanted == shortest {
            shortest | capability::READ_SIZE_256
        } else {
            shortest
        };
        [other, wanted]
            .iter()
            .try_for_each(|control| self.function.write_config(offset, &control.to_le_bytes()))
    }

    pub(super) fn find_capability(&self, wanted: u8) -> Result<Option<u16>> {
        pci::find_capability(wanted, |at| self.config(at).map(|[byte]| byte))
    }
}
