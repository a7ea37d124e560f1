//! The reset through the register BAR, which wipes configuration space behind the host's back.

use std::time::Duration;

use uhca_fw_cmds::Word;
use uhca_fw_cmds::pci::{self, config};

use super::{Pci, express};
use crate::error::{Error, Result};

/// How long after [`pci::RESET_TIME`] a card may take to answer again.
const RETURN_TIME: Duration = Duration::from_secs(10);

impl Pci {
    /// Resets the card, and puts its configuration back, as far as the host allows.
    pub fn reset(&self) -> Result<()> {
        // Only what a reset loses is read: on these cards, reading some other words has effects.
        let header = (config::CACHE_LINE..config::HEADER_BYTES).step_by(4);
        let header = header.map(|at| (at, size_of::<u32>()));
        // Last, since this write is what makes vfio-pci restore the real BARs.
        let offsets = header.chain([(config::COMMAND, size_of::<u16>())]);
        let save = |(offset, len): (u16, usize)| {
            let mut bytes = vec![0; len];
            self.function.read_config(offset, &mut bytes)?;
            Ok((offset, bytes))
        };
        let saved: Vec<(u16, Vec<u8>)> = offsets.map(save).collect::<Result<_>>()?;
        let express = express::Saved::take(self)?;

        self.registers
            .write(pci::RESET_OFFSET, [Word::new(pci::RESET_VALUE)]);
        self.runtime.sleep(pci::RESET_TIME);
        // vfio-pci answers for the ids itself, so they say nothing of the card; the class does.
        let answers = || {
            let class = u32::from_le_bytes(self.config(config::REVISION_AND_CLASS)?);
            Ok((class != pci::ALL_ONES).then_some(()))
        };
        self.poll(RETURN_TIME, answers)?.ok_or(Error::CardGone)?;
        if let Some(express) = express {
            let sizes = express.restore()?;
            self.sizes.get_or_init(|| sizes);
        }
        (saved.iter()).try_for_each(|(offset, bytes)| self.function.write_config(*offset, bytes))
    }

    pub(super) fn find_capability(&self, wanted: u8) -> Result<Option<u16>> {
        pci::find_capability(wanted, |at| self.config(at).map(|[byte]| byte))
    }
}
