//! From a report to a model card that answers as the reported one did.

use std::path::Path;

use uhca_fw_cmds::hcr::Opcode;
use uhca_fw_cmds::pci::{self, Link, capability, config};
use uhca_fw_cmds::query::{DeviceLimits, Firmware};
use uhca_fw_cmds::{Family, Layout, Word};
use uhca_hw_model::CardSpec;
use zerocopy::FromBytes;

use super::report::ReportError::{self, Damaged};
use super::report::ReportFile;
use crate::cards;
use crate::error::{Error, Result};

/// log2 of the MiB in the model's doorbell BAR. Cards that are set up for SR-IOV have more.
const LOG_DOORBELL_MIB: u8 = 3;

/// The card of the report in this file.
pub(crate) fn reported_spec(path: &Path) -> Result<CardSpec> {
    let spec = ReportFile::read(path).and_then(|report| report.spec_from_report());
    spec.map_err(|refusal| Error::BadReport {
        path: path.into(),
        why: refusal.to_string(),
    })
}

impl ReportFile {
    fn spec_from_report(&self) -> Result<CardSpec, ReportError> {
        let raw_limits = self.required::<DeviceLimits>(Opcode::QUERY_DEV_LIM)?;
        let mut spec = self.spec_from_config_space()?;
        let family = spec.family;
        spec.firmware = Firmware::decode_for(family, &self.required::<Firmware>(Opcode::QUERY_FW)?);
        let firmware = &mut spec.firmware;
        for address in [
            &mut firmware.clear_interrupt,
            &mut firmware.error_buffer,
            &mut firmware.eq_arm,
            &mut firmware.eq_consumers,
        ] {
            *address %= pci::REGISTER_BAR_BYTES as u64;
        }

        let mut limits = DeviceLimits::decode_for(family, &raw_limits);
        let named = limits.encode_for(family);
        let unnamed = std::iter::zip(&raw_limits, named).map(|(&raw, named)| (raw & !named).get());
        spec.empty_claims = (0..).step_by(size_of::<Word>()).zip(unnamed).collect();
        limits.log_uar_mib =
            (limits.log_uar_mib).min(LOG_DOORBELL_MIB - u8::from(limits.blueflame));
        if !(1..=spec.ports.len()).contains(&limits.ports.into()) {
            return Err(Damaged(format!("its card has {} ports", limits.ports)));
        }
        spec.limits = limits;

        // A self-test that stopped early has not asked these.
        for (number, port) in (1..).zip(&mut spec.ports) {
            self.adopt(port, family, Opcode::QUERY_PORT, number)?;
        }
        self.adopt(&mut spec.function, family, Opcode::QUERY_FUNC, 0)?;
        Ok(spec)
    }

    /// The catalogue's card, with the ids and link in the report's configuration space.
    fn spec_from_config_space(&self) -> Result<CardSpec, ReportError> {
        let bytes = &self.config_space.0;
        if bytes.len() != usize::from(config::BYTES) {
            let (len, whole) = (bytes.len(), config::BYTES);
            let how = format!("its `config_space` has {len} bytes, not {whole}");
            return Err(Damaged(how));
        }
        let byte = |at: u16| {
            let byte = bytes.get(usize::from(at)).copied();
            byte.ok_or_else(|| Damaged("a capability leaves its `config_space`".into()))
        };
        let half = |at: u16| Ok::<_, ReportError>(u16::from_le_bytes([byte(at)?, byte(at + 1)?]));

        let (vendor, device) = (half(config::VENDOR)?, half(config::DEVICE)?);
        let card = cards::identify(vendor, device).ok();
        let mut spec = (card.and_then(|card| CardSpec::named(card.name)))
            .ok_or_else(|| Damaged(format!("there is no model of {vendor:04x}:{device:04x}")))?;
        (spec.vendor_id, spec.device_id) = (vendor, device);
        if let Some(express) = pci::find_capability(capability::EXPRESS, byte)? {
            spec.possible_link = Link::from_bits(half(express + capability::LINK_FEATURES)?);
            spec.negotiated_link = Link::from_bits(half(express + capability::LINK_STATUS)?);
        }
        Ok(spec)
    }

    fn answer<L: Layout>(
        &self,
        command: Opcode,
        modifier: u32,
    ) -> Result<Option<L::Raw>, ReportError> {
        let command = format!("{command:?}");
        let mut answers = self.answers.iter();
        let answer =
            answers.find(|answer| answer.command == command && answer.modifier == modifier);
        let whole = |bytes: &[u8]| {
            let (len, whole) = (bytes.len(), L::BYTES);
            let how = format!("its answer to {command} has {len} bytes, not {whole}");
            L::Raw::read_from_bytes(bytes).map_err(|_| Damaged(how))
        };
        answer.map(|answer| whole(&answer.bytes.0)).transpose()
    }

    fn required<L: Layout>(&self, command: Opcode) -> Result<L::Raw, ReportError> {
        (self.answer::<L>(command, 0)?).ok_or_else(|| ReportError::NoAnswer(format!("{command:?}")))
    }

    fn adopt<L: Layout>(
        &self,
        into: &mut L,
        family: Family,
        command: Opcode,
        modifier: u32,
    ) -> Result<(), ReportError> {
        if let Some(raw) = self.answer::<L>(command, modifier)? {
            *into = L::decode_for(family, &raw);
        }
        Ok(())
    }
}
