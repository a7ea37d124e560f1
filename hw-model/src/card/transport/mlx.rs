//! The MLX transport of QP0 and QP1, on which the host builds each packet's headers itself.

use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::cqe::Syndrome;
use uhca_fw_cmds::wqe::MlxFlags;
use uhca_ib_wire::packet::{Envelope, Extension, Packet, VL15};
use uhca_ib_wire::{Lid, Qpn};

use super::Qp;
use crate::card::resources::Resources;
use crate::link::{Burst, Header, Operation};
use crate::rules::{Named, Rule};

impl Qp {
    /// Turns a payload that is a whole packet into a header and a payload. Where the control
    /// segment's `flags` and the packet disagree, the card goes by the flags.
    pub(super) fn parse_mlx_packet(
        &self,
        res: &mut Resources,
        flags: MlxFlags,
        burst: &mut Burst,
    ) -> Result<u32, Syndrome> {
        let (bytes, object) = (burst.payload.to_vec(), Named("QP", self.context.number));
        let mut refuse = |detail: &dyn std::fmt::Display| {
            res.rules.broke(Rule::MlxHeader, object, detail);
            Syndrome::LOCAL_QP_OPERATION
        };
        let packet = Packet::parse_unsealed(&bytes).map_err(|error| refuse(&error))?;
        let [Some(Extension::Deth { qkey, source }), last] = packet.extensions else {
            return Err(refuse(&"its packet is not a datagram"));
        };
        let envelope = packet.envelope;
        if let Some(error) = self.header_error(&flags, &envelope, source) {
            let detail = format_args!("{error}: {flags:x?} before {envelope:x?}");
            res.rules.broke(Rule::MlxHeader, object, detail);
        }
        if packet.payload.len() > self.path.mtu.bytes() as usize {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        burst.header = Header {
            vl: if flags.management_lane { VL15 } else { 0 },
            // The host gives only the path bits of the source LID.
            slid: if flags.permissive {
                Lid::PERMISSIVE
            } else {
                res.ports[self.port].source_lid(envelope.slid.0)
            },
            dlid: Lid(flags.dlid),
            sl: flags.level,
            grh: envelope.grh,
            pkey: envelope.pkey,
            dest_qpn: envelope.destination,
            psn: envelope.psn,
            operation: Operation::Datagram { qkey, source },
            solicited: envelope.solicited,
            immediate: match last {
                Some(Extension::ImmDtOrIeth(immediate)) => Some(immediate),
                _ => None,
            },
            service: Service::UD,
            ..self.path
        };
        burst.payload.set_owned(packet.payload);
        Ok(1)
    }

    fn header_error(
        &self,
        flags: &MlxFlags,
        envelope: &Envelope,
        source: Qpn,
    ) -> Option<&'static str> {
        let is_qp0 = self.wire_qpn == Qpn::QP0;
        let on_vl15 = [flags.management_lane, envelope.vl == VL15];
        let errors = [
            (on_vl15 != [is_qp0; 2], "VL15 is for QP0, and for it alone"),
            (source != self.wire_qpn, "on the wire its number is 0 or 1"),
            (
                (Lid(flags.dlid), flags.level) != (envelope.dlid, envelope.sl),
                "the control segment has another DLID or SL than the LRH",
            ),
            (
                flags.permissive != (envelope.slid == Lid::PERMISSIVE),
                "the SLR bit goes with a permissive SLID",
            ),
        ];
        (errors.into_iter()).find_map(|(found, error)| found.then_some(error))
    }
}
