//! From a port to the QPs that a burst is for.

use uhca_fw_cmds::context::Service;
use uhca_ib_wire::{Lid, Qpn};

use super::Card;
use crate::link::{Burst, Operation, Train};

impl Card {
    /// Takes a train that the port with this index has let in.
    #[inline]
    pub fn receive(&mut self, port: usize, train: &Train) {
        let (header, own) = (train.header, &self.chip.ports[port]);
        let for_qp0 = header.destination == Qpn::SUBNET_MANAGEMENT;
        if !self.is_bus_master() || for_qp0 != header.is_management() {
            return;
        }
        if own.has_lid(header.dlid) || for_qp0 && header.dlid == Lid::PERMISSIVE {
            let foreign = header.grh.is_some_and(|grh| {
                header.service == Service::UD && !own.has_gid(grh.destination())
            });
            self.chip.counters.packets_received += train.load.packets;
            if for_qp0 && self.chip.spec.secure_host {
                self.answer_smp_itself(port, &train.bursts[0]);
            } else if !foreign {
                self.hand_to_qp(port, train.bursts);
            }
        } else if header.dlid.is_multicast() {
            self.chip.counters.packets_received += train.load.packets;
            self.receive_multicast(port, &train.bursts[0], false);
        }
    }

    #[inline]
    pub(super) fn hand_to_qp(&mut self, port: usize, bursts: &[Burst]) {
        let header = &bursts[0].header;
        let number = match header.destination {
            special @ (Qpn::SUBNET_MANAGEMENT | Qpn::GENERAL_SERVICES) => {
                self.volatile.special_qps[special.get() as usize].map(|first| first + port as u32)
            }
            ordinary => Some(ordinary.get()),
        };
        let found = number.and_then(|number| self.deliver(number, port, bursts, None));
        if found.is_none() && header.is_management() {
            self.chip.ports[port].counters.vl15_dropped += 1;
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
        self.with_qp(number, |qp, chip| {
            if only.is_none_or(|service| service == qp.context.service) {
                if chip.tables.counters {
                    chip.count_traffic(qp.context.counter, false, Train::new(bursts).load);
                }
                qp.receive(chip, port, bursts);
            }
        })
    }

    /// Gives a datagram to each QP that the multicast table has for its group. A card that sends
    /// one takes a copy itself, `looped` back: a switch sends none out of the port it came by.
    pub fn receive_multicast(&mut self, port: usize, burst: &Burst, looped: bool) {
        let header = &burst.header;
        let (Operation::Datagram { source, .. }, Some(grh), Qpn::MULTICAST) =
            (header.operation, header.grh, header.destination)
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
