//! MADs at a switch's port 0: directed routes, its SMA and PMA, and its traps.

use std::time::Duration;

use uhca_ib_wire::mad::{At, Hop, Mad, QP1_QKEY, class, method, status};
use uhca_ib_wire::{Lid, Qpn};
use uhca_ib_wire::{MadAddress, Path};

use super::cables::NodeId;
use super::forward::Origin;
use super::network::Network;
use super::timers::Alarm;
use crate::link::{Batch, Burst, Operation, WireSize};

/// How long a switch waits for its trap to be repressed.
pub(super) const TRAP_INTERVAL: Duration = Duration::from_secs(1);

/// A MAD that waits for a switch's processor.
pub struct SwitchMad {
    switch: usize,
    entry: u8,
    from: MadAddress,
    mad: Mad,
}

impl Network {
    /// Takes a burst that has reached port 0 by way of `entry`. Anything but a MAD is dropped.
    #[cold]
    pub(super) fn receive_at_port_0(
        &mut self,
        switch: usize,
        entry: u8,
        burst: &Burst,
        size: WireSize,
    ) {
        let (header, port) = (&burst.header, &mut self.switches[switch].ports[0]);
        if header.damaged {
            port.counters.receive_errors += size.packets;
            return;
        }
        let Operation::Datagram { qkey, source } = header.operation else {
            return;
        };
        let Some(mad) = Mad::parse(&burst.payload.to_vec()) else {
            return;
        };
        let pkey_index = match (header.dest_qpn, header.is_management(), mad.is_smp()) {
            (Qpn::QP0, true, true) => Some(0),
            (Qpn::QP1, false, false) if qkey == QP1_QKEY => port.tables.pkey_index(header.pkey),
            _ => None,
        };
        if let Some(pkey_index) = pkey_index.filter(|_| port.may_receive(header, size)) {
            let path = Path::to(header.slid).sl(header.sl);
            let from = MadAddress::default()
                .path(path)
                .qpn(source)
                .pkey_index(pkey_index);
            self.switch_mads.push_back(SwitchMad {
                switch,
                entry,
                from,
                mad,
            });
        }
    }

    fn at(&self, switch: usize, port: u8) -> At {
        let ports = self.switches[switch].size();
        At::Switch { port, ports }
    }

    pub(super) fn handle_switch_mad(&mut self, mut queued: SwitchMad) {
        match queued.mad.arrive(self.at(queued.switch, queued.entry)) {
            Hop::Local => self.serve(queued),
            hop => self.forward_mad(queued.switch, hop, queued.mad, queued.from),
        }
    }

    /// Deals with a MAD that is for the switch itself.
    fn serve(&mut self, queued: SwitchMad) {
        let SwitchMad {
            switch,
            entry,
            from,
            mad,
        } = queued;
        if mad.is_smp() && mad.method == method::TRAP_REPRESS {
            if self.switches[switch].is_repressed_by(&mad) {
                self.timers.set(Alarm::Trap(switch), None);
            }
            return;
        }
        if self.offer_to_sm(switch, &mad, from) {
            return;
        }
        if mad.class == class::PERF_MGMT {
            self.with_ipc(|endpoint, network| endpoint.count_direct_traffic(network));
        }
        let response = if !matches!(mad.method, method::GET | method::SET) {
            None
        } else if mad.is_smp() || mad.class == class::PERF_MGMT {
            self.switches[switch].answer(entry, mad)
        } else {
            Some(mad.refused(status::UNSUPPORTED))
        };
        if mad.method == method::SET {
            self.ipc.changes += 1;
            for number in 1..=self.switches[switch].size() {
                let port = &mut self.switches[switch].ports[usize::from(number)];
                if std::mem::take(&mut port.changed) {
                    self.retrain(NodeId::Switch(switch).port(number));
                }
            }
        }
        if let Some(response) = response {
            self.send_switch_mad(switch, response, from);
        }
    }

    /// Sends a MAD that a switch has made.
    pub(super) fn send_switch_mad(&mut self, switch: usize, mut mad: Mad, to: MadAddress) {
        let hop = mad.depart(self.at(switch, 0));
        self.forward_mad(switch, hop, mad, to);
    }

    fn forward_mad(&mut self, switch: usize, hop: Hop, mad: Mad, peer: MadAddress) {
        let own = self.switches[switch].ports[0].lid();
        let (slid, dlid) = match hop {
            Hop::Drop => return,
            Hop::Local | Hop::Out(_) => (Lid::PERMISSIVE, Lid::PERMISSIVE),
            Hop::ToLid(lid) => (own, lid),
            Hop::AsAddressed => (own, peer.path.dlid),
        };
        let mut burst = Burst::of_mad(&mad, slid, dlid);
        if !mad.is_smp() {
            let pkey = self.switches[switch].ports[0].tables.pkey(peer.pkey_index);
            let header = &mut burst.header;
            (header.dest_qpn, header.sl, header.pkey) = (peer.qpn, peer.path.sl, pkey);
        }
        let (batch, port_0) = (Batch::of(&burst), NodeId::Switch(switch).port(0));
        (self.switches[switch].ports[0].counters).count_sent(batch.header, batch.size);
        let first = match hop {
            Hop::Out(exit) => self.leave(switch, 0, exit, &batch, Origin::Switch),
            _ => Some(port_0),
        };
        if let Some(first) = first {
            self.arrive(first, &batch, Origin::Switch);
        }
    }

    pub(super) fn send_trap(&mut self, switch: usize) {
        if let Some((trap, sm_lid)) = self.switches[switch].next_trap() {
            (self.timers).set(Alarm::Trap(switch), Some(self.now + TRAP_INTERVAL));
            self.send_switch_mad(switch, trap, MadAddress::to(sm_lid).qpn(Qpn::QP0));
        }
    }
}
