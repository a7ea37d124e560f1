//! From a port to the QPs that a burst is for.

use uhca_fw_cmds::context::Service;
use uhca_ib_wire::{Lid, Qpn};

use super::Card;
use crate::transport::{Burst, Operation, Train};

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
            if !foreign {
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
        let found = number
            .and_then(|number| self.with_qp(number, |qp, chip| qp.receive(chip, port, bursts)));
        if found.is_none() && header.is_management() {
            self.chip.ports[port].counters.vl15_dropped += 1;
        }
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
                self.with_qp(member.qpn, |qp, chip| {
                    if qp.context.service == Service::UD {
                        qp.receive(chip, port, std::slice::from_ref(burst));
                    }
                });
            }
        }
    }
}
