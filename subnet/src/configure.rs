//! Configuration: the Sets that assign LIDs, write tables, and take each port from INIT to ACTIVE.

use alloc::vec::Vec;
use core::mem;

use uhca_ib_wire::mad::{Mad, PkeyTable, PortInfo, PortState, capability};
use uhca_ib_wire::{Gid, Guid, Lid, Mtu, Pkey};

use crate::routing::Graph;
use crate::smp_queue::Priority;
use crate::switch::Switch;
use crate::topology::{Port, PortId, Unread};
use crate::{Cause, Manager, PACKET_LIFE, SmEvent};

/// A switch gives up on a VL after this many packets in a row have timed out on it.
const STALL_COUNT: u8 = 7;
/// A reset may be lost, or undone by a reboot. A card that needs more than this many forgets its
/// settings at each, and is given them without one.
const MAX_RESETS: u8 = 3;

/// Whether some SM has been at a port in this state.
pub fn is_past_init(state: PortState) -> bool {
    matches!(state, PortState::Armed | PortState::Active)
}

/// The MTU and the data VLs, on which the two ends of a cable must agree.
fn limits(info: &PortInfo) -> (u8, u8) {
    (info.mtu(), info.operational_vls())
}

/// The next Set that a port needs.
enum NextSet {
    /// A Set that can go at any time.
    Now(Mad),
    /// A Set that makes the port's users send, and so waits until the switches have their tables.
    WhenRouted(Mad),
    /// A Set that resets the link of the card with this LID.
    Reset(Lid, Mad),
}

impl Manager {
    /// Assigns LIDs to the ports that have none, and computes the forwarding tables.
    pub(crate) fn plan(&mut self) {
        let mut lids = self.assign_lids();
        if mem::take(&mut self.topo.changed) {
            self.graph = Graph::of(&self.topo);
            for switch in self.topo.switches.values_mut() {
                switch.load.fill(0);
                switch.may_miss_traps = true;
            }
            lids = self.lids.all().map(|(lid, _)| lid).collect();
            self.sa.groups.reroute_all();
        }
        for lid in lids {
            if let Some(id) = self.lids.port(lid) {
                self.graph.route(&mut self.topo, lid, id);
            }
        }
        while let Some((mlid, members)) = self.sa.groups.next_to_route(&self.lids) {
            self.graph.route_multicast(&mut self.topo, mlid, &members);
        }
    }

    fn assign_lids(&mut self) -> Vec<Lid> {
        let without_lid = |&id: &PortId| {
            let port = self.topo.ports.get(&id).filter(|port| port.lid.is_none())?;
            Some((id, port.guid?, port.info?))
        };
        let mut ports: Vec<_> = self.topo.to_write.iter().filter_map(without_lid).collect();
        let capacities = self.topo.switches.values().map(Switch::lft_capacity);
        let capacity = capacities.min().unwrap_or(Lid::FIRST_MULTICAST.0);
        // LIDs that are in use are kept before those that are merely set, and both before any is
        // chosen.
        ports.sort_by_key(|(id, _, info)| {
            let has_one = self.lids.is_free(Lid(info.lid.get()), capacity);
            (
                !has_one,
                !is_past_init(info.port_state()),
                *id != self.topo.sm_port,
            )
        });
        let mut given = Vec::new();
        for may_choose in [false, true] {
            for &(id, guid, info) in &ports {
                let kept =
                    Some(Lid(info.lid.get())).filter(|&lid| self.lids.is_free(lid, capacity));
                if kept.is_some() || may_choose {
                    let lid = kept.or_else(|| self.lids.choose(guid, capacity));
                    given.extend(self.assign_lid(id, guid, lid));
                }
            }
        }
        given
    }

    fn assign_lid(&mut self, id: PortId, guid: Guid, lid: Option<Lid>) -> Option<Lid> {
        let port = (self.topo.ports.get_mut(&id)).filter(|port| port.lid.is_none())?;
        let cause = match lid {
            _ if self.lids.of(guid).is_some() => Cause::DuplicateGuid(guid),
            None => Cause::TooLarge,
            Some(lid) => {
                port.lid = Some(lid);
                self.lids.assign(lid, guid, id);
                return Some(lid);
            }
        };
        let route = port.route;
        self.leave_out(*self.topo.exits(&route).last()?, cause);
        None
    }

    /// Sends the Sets that are due. `routed` says that the switches have all of theirs.
    pub(crate) fn write(&mut self, routed: bool) {
        let Some(sm_lid) = self.lids.of(self.guid) else {
            return;
        };
        for id in mem::take(&mut self.topo.to_write) {
            let priority = match self.topo.forwards(id) {
                true => Priority::Blocking,
                false => Priority::Background,
            };
            match self.next_set(id, sm_lid) {
                Some(NextSet::WhenRouted(_)) if !routed => _ = self.topo.to_write.insert(id),
                Some(NextSet::Now(mad) | NextSet::WhenRouted(mad)) => {
                    self.send_smp(id, mad, priority)
                }
                Some(NextSet::Reset(lid, mad)) => {
                    *self.resets.entry(lid).or_default() += 1;
                    self.send_smp(id, mad, priority);
                }
                None => {}
            }
        }
        let mut writes: Vec<(Guid, Mad)> = Vec::new();
        let mut may_miss_traps = false;
        for (&node, switch) in &mut self.topo.switches {
            writes.extend(switch.writes().into_iter().map(|mad| (node, mad)));
            switch.unread |= routed && mem::take(&mut switch.may_miss_traps);
            may_miss_traps |= routed && switch.unread;
        }
        for (node, mad) in writes {
            self.send_smp(PortId::of_switch(node), mad, Priority::Blocking);
        }
        if may_miss_traps {
            self.mark_dirty();
        }
    }

    fn next_set(&self, id: PortId, sm_lid: Lid) -> Option<NextSet> {
        let port = self.topo.ports.get(&id)?;
        if port.smp_pending || port.unread != Unread::default() {
            return None;
        }
        let mut settings = self.settings(id, port, sm_lid)?;
        if let Some(pkeys) = &port.pkeys_to_write {
            return Some(NextSet::Now(Mad::set(0, pkeys)));
        }
        let set = |settings: &PortInfo| Mad::set(self.topo.modifier(id), settings);
        let on_card = !self.topo.is_switch(id);
        if !port.configured {
            // As opensm does: a card may take up new limits only when its link starts anew
            // (IBA 7.2.7).
            if on_card
                && limits(&settings) != limits(&port.info?)
                && self.resets.get(&port.lid?) < Some(&MAX_RESETS)
            {
                settings.set_state(PortState::Down as u8);
                return Some(NextSet::Reset(port.lid?, set(&settings)));
            }
            // The port's users are in groups that only an earlier SM knew of.
            if on_card && port.state() == PortState::Active {
                settings.set_reregister(settings.offers(capability::REREGISTER));
                return Some(NextSet::WhenRouted(set(&settings)));
            }
            return Some(NextSet::Now(set(&settings)));
        }
        let next = self.next_state(id, port)?;
        settings.set_state(next as u8);
        Some(match on_card && next == PortState::Active {
            true => NextSet::WhenRouted(set(&settings)),
            false => NextSet::Now(set(&settings)),
        })
    }

    /// The state that a configured port may go to now. Both ends of a cable are armed first.
    fn next_state(&self, id: PortId, port: &Port) -> Option<PortState> {
        let (ready_to_arm, ready_to_activate) = match self.topo.peer(id) {
            Some(peer) => (
                peer.configured && !peer.smp_pending,
                is_past_init(peer.state()),
            ),
            None => {
                let has_states = self.topo.switches.get(&id.node)?.info?.enhanced_port_0();
                (has_states, has_states)
            }
        };
        match port.state() {
            PortState::Init if ready_to_arm => Some(PortState::Armed),
            PortState::Armed if ready_to_activate => Some(PortState::Active),
            _ => None,
        }
    }

    /// The PortInfo that a port should have, once both ends of its cable have been read.
    fn settings(&self, id: PortId, port: &Port, sm_lid: Lid) -> Option<PortInfo> {
        let mut info = port.info?.unchanged();
        info.m_key.set(0);
        if port.guid.is_some() {
            info.lid.set(port.lid?.0);
            info.set_lmc(0);
            info.gid_prefix.set(Gid::LINK_LOCAL_PREFIX);
            info.sm_lid.set(sm_lid.0);
            info.set_sm_sl(0);
            info.set_subnet_timeout(PACKET_LIFE);
        }
        let far = match id.port {
            0 => info,
            _ => self.topo.peer(id)?.info?,
        };
        let mtu = Mtu::from_code(info.max_mtu().min(far.max_mtu()));
        info.set_mtu(mtu.unwrap_or(Mtu::B256).code());
        // A link that carries data cannot change its number of VLs, but a card's is reset first.
        let is_reset_first = !self.topo.is_switch(id) && !port.configured;
        if id.port != 0 && (port.state() == PortState::Init || is_reset_first) {
            info.set_operational_vls(info.vl_cap().min(far.vl_cap()).max(1));
        }
        if port.guid.is_none() {
            info.set_head_of_queue_life(PACKET_LIFE);
            info.set_stall_count(STALL_COUNT);
            info.set_enforces_inbound(false);
            info.set_enforces_outbound(false);
        }
        Some(info)
    }

    pub(crate) fn on_port_info_set(
        &mut self,
        id: PortId,
        asked: &PortInfo,
        info: PortInfo,
    ) -> Result<(), Cause> {
        let Some(port) = self.topo.ports.get_mut(&id) else {
            return Ok(());
        };
        let (before, is_reset) = (port.state(), asked.state() == PortState::Down as u8);
        let state_holds = info.state() >= asked.state().max(before as u8)
            && (info.port_state() != PortState::Down || before == PortState::Down);
        if !(state_holds || is_reset) || (port.guid.is_some() && info.lid != asked.lid) {
            return Err(Cause::Inconsistent);
        }
        let is_new = !mem::replace(&mut port.configured, id.port == 0 || port.peer.is_some());
        port.info = Some(info);
        match port.guid.zip(port.lid) {
            _ if is_reset => self.on_link_reset(id),
            Some((guid, lid)) if id.port == 0 && is_new => {
                self.report(SmEvent::SwitchFound(guid, lid))
            }
            _ => self.report_if_active(id),
        }
        Ok(())
    }

    /// Takes both ends of a link that has been reset to be in INIT, so that finding them there
    /// counts as no loss, and reads them again.
    fn on_link_reset(&mut self, card: PortId) {
        let peer = self.topo.ports.get(&card).and_then(|port| port.peer);
        for id in [Some(card), peer].into_iter().flatten() {
            if let Some(port) = self.topo.mark(id) {
                // The far end may have been left its number of VLs.
                port.configured &= id == card || !is_past_init(port.state());
                port.unread.info = true;
                if let Some(info) = &mut port.info {
                    info.set_state(PortState::Init as u8);
                }
            }
        }
    }

    pub(crate) fn report_if_active(&mut self, id: PortId) {
        if let Some(port) = self.topo.ports.get(&id)
            && let Some((guid, lid)) = port.guid.zip(port.lid)
            && id.port != 0
            && port.state() == PortState::Active
        {
            self.resets.remove(&lid);
            self.report(SmEvent::PortActive(guid, lid));
        }
    }

    /// Makes the port a full member of the default partition, and leaves its other keys alone.
    pub(crate) fn on_pkey_table(&mut self, id: PortId, mut table: PkeyTable) {
        let (Some(node), Some(port)) =
            (self.topo.nodes.get(&id.node), self.topo.ports.get_mut(&id))
        else {
            return;
        };
        let entries = usize::from(node.info.partitions.get()).clamp(1, table.pkeys.len());
        let keys = || table.pkeys[..entries].iter().map(|key| Pkey(key.get()));
        if keys().all(|key| key != Pkey::DEFAULT) {
            let limited = keys().position(|key| key.full() == Pkey::DEFAULT);
            let index = limited.or_else(|| keys().position(|key| !key.is_valid()));
            table.pkeys[index.unwrap_or(0)].set(Pkey::DEFAULT.0);
            port.pkeys_to_write = Some(table);
        }
    }
}
