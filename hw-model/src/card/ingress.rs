//! Delivery of packets from a port to the QPs that they are for.

use uhca_fw_cmds::context::Service;
use uhca_ib_wire::{Lid, Qpn};

use super::Card;
use crate::link::{Batch, Burst, Operation};

impl Card {
    /// Takes a batch that the port with this index has accepted.
    #[inline]
    pub fn receive(&mut self, port: usize, batch: &Batch) {
        let (header, own) = (batch.header, &self.res.ports[port]);
        let for_qp0 = header.dest_qpn == Qpn::QP0;
        if !self.is_bus_master() || for_qp0 != header.is_management() {
            return;
        }
        if own.has_lid(header.dlid) || for_qp0 && header.dlid == Lid::PERMISSIVE {
            let foreign = header.grh.is_some_and(|grh| {
                header.service == Service::UD && !own.has_gid(grh.destination())
            });
            self.res.counters.packets_received += batch.size.packets;
            if for_qp0 && self.res.spec.secure_host {
                self.answer_smp_in_firmware(port, &batch.bursts[0]);
            } else if !foreign {
                self.deliver_unicast(port, batch.bursts);
            }
        } else if header.dlid.is_multicast() {
            self.res.counters.packets_received += batch.size.packets;
            self.receive_multicast(port, &batch.bursts[0], false);
        }
    }

    #[inline]
    pub(super) fn deliver_unicast(&mut self, port: usize, bursts: &[Burst]) {
        let header = &bursts[0].header;
        let number = match header.dest_qpn {
            special @ (Qpn::QP0 | Qpn::QP1) => {
                self.volatile.special_qps[special.get() as usize].map(|first| first + port as u32)
            }
            ordinary => Some(ordinary.get()),
        };
        let found = number.and_then(|number| self.deliver(number, port, bursts, None));
        if found.is_none() && header.is_management() {
            self.res.ports[port].counters.vl15_dropped += 1;
        }
    }

    /// Gives bursts to a QP, unless it is not of the `only` service. `None` if there is no such QP.
    #[inline(always)]
    fn deliver(
        &mut self,
        number: u32,
        port: usize,
        bursts: &[Burst],
        only: Option<Service>,
    ) -> Option<()> {
        self.with_qp(number, |qp, res| {
            if only.is_none_or(|service| service == qp.context.service) {
                if res.tables.counters {
                    res.count_traffic(qp.context.counter, false, Batch::new(bursts).size);
                }
                qp.receive(res, port, bursts);
            }
        })
    }

    /// Gives a datagram to each QP that is attached to its MGID. A card that sends one takes a
    /// `looped` copy itself, as a switch sends none out of the port that it came by.
    pub fn receive_multicast(&mut self, port: usize, burst: &Burst, looped: bool) {
        let header = &burst.header;
        let (Operation::Datagram { source, .. }, Some(grh), Qpn::MULTICAST) =
            (header.operation, header.grh, header.dest_qpn)
        else {
            return;
        };
        let Some(members) = self.members_of(grh.destination()) else {
            return;
        };
        for member in members.iter() {
            if !(looped && member.blocks_loopback && member.qpn == source.get()) {
                self.deliver(
                    member.qpn,
                    port,
                    std::slice::from_ref(burst),
                    Some(Service::UD),
                );
            }
        }
    }
}
