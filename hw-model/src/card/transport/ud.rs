//! Unreliable datagrams.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::cqe::Syndrome;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::transport::QKEY_FROM_QP;
use uhca_ib_wire::{Gid, Psn, Qpn};
use zerocopy::IntoBytes;

use super::Qp;
use super::responder::Rejection;
use crate::card::resources::Chip;
use crate::host::Payload;
use crate::link::{Burst, Header, Operation};
use crate::port::tally;

impl Qp {
    /// Builds the one packet of the request in turn.
    #[inline(never)]
    pub(super) fn build_datagram(
        &self,
        chip: &mut Chip,
        burst: &mut Burst,
    ) -> Result<u32, Syndrome> {
        let request = &self.requester.in_turn().request;
        let Some(address) = &request.destination else {
            self.load(chip, request, 0..request.bytes, &mut burst.payload)?;
            return self.take_apart(chip, request.mlx, burst);
        };
        let wrong_port =
            chip.tables.check_address_port && usize::from(address.port) != self.port + 1;
        if wrong_port || address.pd != self.context.pd {
            return Err(Syndrome::LOCAL_QP_OPERATION);
        }
        if request.bytes > self.path.mtu.bytes() {
            return Err(Syndrome::LOCAL_LENGTH);
        }
        let qkey = if address.qkey & QKEY_FROM_QP == 0 {
            address.qkey
        } else {
            self.context.qkey
        };
        let mut header = self.header_for(chip, &address.route);
        let route = &address.route;
        // An mthca address vector counts GIDs across both ports, so 0 is always port 1's.
        if chip.family == Family::Mthca && route.global && route.gid_index == 0 {
            let (source, destination) = (chip.ports[0].gid(0), Gid(route.dgid));
            header.grh = Some(Grh::new(
                source,
                destination,
                route.traffic_class,
                route.flow_label,
                route.hop_limit,
            ));
        }
        burst.header = Header {
            destination: Qpn::new(address.destination),
            psn: Psn::new(self.requester.next as u32),
            operation: Operation::Datagram {
                qkey,
                source: Qpn::new(self.context.number),
            },
            grh: header
                .grh
                .map(|grh| grh.before_datagram(request.bytes as u16, request.immediate.is_some())),
            solicited: request.solicited,
            immediate: request.immediate,
            ..header
        };
        self.load(chip, request, 0..request.bytes, &mut burst.payload)
            .map(|()| 1)
    }

    #[inline(never)]
    pub(super) fn receive_datagram(
        &mut self,
        chip: &mut Chip,
        burst: &Burst,
        qkey: u32,
        source: Qpn,
    ) {
        let header = &burst.header;
        if header.destination != Qpn::SUBNET_MANAGEMENT && qkey != self.context.qkey {
            return tally(&mut chip.ports[self.port].info.qkey_violations);
        }
        if burst.payload.len() > self.path.mtu.bytes() {
            return;
        }
        let mut stored = self.store_in_receive(chip, Grh::BYTES as u32, &burst.payload, true);
        if let (Ok(()), Some(grh)) = (&stored, header.grh) {
            let mut route = Payload::default();
            route.set_owned(grh.as_bytes());
            stored = self.store_in_receive(chip, 0, &route, true);
        }
        match stored {
            Ok(()) => {
                self.complete_receive(
                    chip,
                    header,
                    header.arrival(),
                    Grh::BYTES as u32 + burst.payload.len(),
                    source.get(),
                );
            }
            Err(Rejection::Receive(syndrome)) => self.fail_receive(chip, syndrome),
            Err(_) if header.is_management() => chip.ports[self.port].counters.vl15_dropped += 1,
            Err(_) => chip.ports[self.port].counters.datagrams_dropped += 1,
        }
    }
}
