//! Writing the subnet: LIDs, tables, and each port's way from INIT to ACTIVE.

use alloc::vec::Vec;
use core::mem;

use uhca_ib_wire::mad::{Mad, PkeyTable, PortInfo, PortState, capability};
use uhca_ib_wire::{Gid, Guid, Lid, Mtu, Pkey};

use crate::map::{End, Port, Unread};
use crate::requests::Urgency;
use crate::routing::Graph;
use crate::switch::Switch;
use crate::{Cause, Event, Manager, PACKET_LIFE};

/// A switch gives up on a lane after this many packets in a row have timed out on it.
const STALL_COUNT: u8 = 7;
/// A reset may be lost, or undone by a reboot. A card that needs more than this many forgets its
/// settings at each, and is given them without one.
const MOST_RESETS: u8 = 3;

/// Whether some manager has been at a port in this state.
pub fn is_past_init(state: PortState) -> bool {
    matches!(state, PortState::Armed | PortState::Active)
}

/// The MTU and the data lanes, on which the two ends of a cable must agree.
fn limits(info: &PortInfo) -> (u8, u8) {
    (info.mtu(), info.operational_vls())
}

/// What a port needs next.
enum Need {
    /// Something that can be written at any time.
    Now(Mad),
    /// Something that makes its users send, and so waits until the switches are ready for that.
    WhenRouted(Mad),
    /// A Set that resets the link of the card with this LID.
    Reset(Lid, Mad),
}

impl Manager {
    /// Gives LIDs to the ports that have none, and works out the tables.
    pub(crate) fn plan(&mut self) {
        let mut lids = self.give_lids();
        if mem::take(&mut self.map.rewired) {
            self.graph = Graph::of(&self.map);
            for switch in self.map.switches.values_mut() {
                switch.load.fill(0);
                switch.unheard = true;
            }
            lids = self.lids.all().map(|(lid, _)| lid).collect();
            self.admin.groups.respan_all();
        }
        for lid in lids {
            if let Some(end) = self.lids.port(lid) {
                self.graph.route(&mut self.map, lid, end);
            }
        }
        while let Some((mlid, members)) = self.admin.groups.next_to_span(&self.lids) {
            self.graph.span(&mut self.map, mlid, &members);
        }
    }

    fn give_lids(&mut self) -> Vec<Lid> {
        let newcomer = |&end: &End| {
            let port = self.map.ports.get(&end).filter(|port| port.lid.is_none())?;
            Some((end, port.guid?, port.info?))
        };
        let mut newcomers: Vec<_> = self.map.to_write.iter().filter_map(newcomer).collect();
        let capacities = self.map.switches.values().map(Switch::lid_capacity);
        let capacity = capacities.min().unwrap_or(Lid::FIRST_MULTICAST.0);
        // LIDs that are in use are kept before those that are merely set, and both before any is chosen.
        newcomers.sort_by_key(|(end, _, info)| {
            let has_one = self.lids.is_free(Lid(info.lid.get()), capacity);
            (
                !has_one,
                !is_past_init(info.port_state()),
                *end != self.map.home,
            )
        });
        let mut given = Vec::new();
        for may_choose in [false, true] {
            for &(end, guid, info) in &newcomers {
                let kept =
                    Some(Lid(info.lid.get())).filter(|&lid| self.lids.is_free(lid, capacity));
                if kept.is_some() || may_choose {
                    let lid = kept.or_else(|| self.lids.choose(guid, capacity));
                    given.extend(self.give_lid(end, guid, lid));
                }
            }
        }
        given
    }

    fn give_lid(&mut self, end: End, guid: Guid, lid: Option<Lid>) -> Option<Lid> {
        let port = (self.map.ports.get_mut(&end)).filter(|port| port.lid.is_none())?;
        let cause = match lid {
            _ if self.lids.of(guid).is_some() => Cause::DuplicateGuid(guid),
            None => Cause::TooLarge,
            Some(lid) => {
                port.lid = Some(lid);
                self.lids.give(lid, guid, end);
                return Some(lid);
            }
        };
        let route = port.route;
        self.leave_out(*self.map.exits(&route).last()?, cause);
        None
    }

    /// Sends the Sets that are due. `routed` says that the switches have all of theirs.
    pub(crate) fn write(&mut self, routed: bool) {
        let Some(our_lid) = self.lids.of(self.guid) else {
            return;
        };
        for end in mem::take(&mut self.map.to_write) {
            let urgency = match self.map.forwards(end) {
                true => Urgency::Blocking,
                false => Urgency::Background,
            };
            match self.need(end, our_lid) {
                Some(Need::WhenRouted(_)) if !routed => _ = self.map.to_write.insert(end),
                Some(Need::Now(mad) | Need::WhenRouted(mad)) => self.ask(end, mad, urgency),
                Some(Need::Reset(lid, mad)) => {
                    *self.resets.entry(lid).or_default() += 1;
                    self.ask(end, mad, urgency);
                }
                None => {}
            }
        }
        let mut writes: Vec<(Guid, Mad)> = Vec::new();
        let mut unheard = false;
        for (&node, switch) in &mut self.map.switches {
            writes.extend(switch.writes().into_iter().map(|mad| (node, mad)));
            switch.unread |= routed && mem::take(&mut switch.unheard);
            unheard |= routed && switch.unread;
        }
        for (node, mad) in writes {
            self.ask(End::of_switch(node), mad, Urgency::Blocking);
        }
        if unheard {
            self.stir();
        }
    }

    fn need(&self, end: End, our_lid: Lid) -> Option<Need> {
        let port = self.map.ports.get(&end)?;
        if port.asking || port.unread != Unread::default() {
            return None;
        }
        let mut settings = self.settings(end, port, our_lid)?;
        if let Some(pkeys) = &port.pkeys_to_write {
            return Some(Need::Now(Mad::set(0, pkeys)));
        }
        let set = |settings: &PortInfo| Mad::set(self.map.modifier(end), settings);
        let on_card = !self.map.is_switch(end);
        if !port.configured {
            // As opensm does: a card may take up new limits only when its link starts anew
            // (IBA 7.2.7).
            if on_card
                && limits(&settings) != limits(&port.info?)
                && self.resets.get(&port.lid?) < Some(&MOST_RESETS)
            {
                settings.set_state(PortState::Down as u8);
                return Some(Need::Reset(port.lid?, set(&settings)));
            }
            // The port's users are in groups that only an earlier manager knew of.
            if on_card && port.state() == PortState::Active {
                settings.set_reregister(settings.offers(capability::REREGISTER));
                return Some(Need::WhenRouted(set(&settings)));
            }
            return Some(Need::Now(set(&settings)));
        }
        let next = self.next_state(end, port)?;
        settings.set_state(next as u8);
        Some(match on_card && next == PortState::Active {
            true => Need::WhenRouted(set(&settings)),
            false => Need::Now(set(&settings)),
        })
    }

    /// The state that a configured port may go to now. Both ends of a cable are armed first.
    fn next_state(&self, end: End, port: &Port) -> Option<PortState> {
        let (ready_to_arm, ready_to_activate) = match self.map.peer(end) {
            Some(peer) => (peer.configured && !peer.asking, is_past_init(peer.state())),
            None => {
                let has_states = self.map.switches.get(&end.node)?.info?.enhanced_port_0();
                (has_states, has_states)
            }
        };
        match port.state() {
            PortState::Init if ready_to_arm => Some(PortState::Armed),
            PortState::Armed if ready_to_activate => Some(PortState::Active),
            _ => None,
        }
    }

    /// What a port should be set to, once that can be said.
    fn settings(&self, end: End, port: &Port, our_lid: Lid) -> Option<PortInfo> {
        let mut info = port.info?.unchanged();
        info.m_key.set(0);
        if port.guid.is_some() {
            info.lid.set(port.lid?.0);
            info.set_lmc(0);
            info.gid_prefix.set(Gid::LINK_LOCAL_PREFIX);
            info.sm_lid.set(our_lid.0);
            info.set_sm_sl(0);
            info.set_subnet_timeout(PACKET_LIFE);
        }
        let far = match end.port {
            0 => info,
            _ => self.map.peer(end)?.info?,
        };
        let mtu = Mtu::from_code(info.max_mtu().min(far.max_mtu()));
        info.set_mtu(mtu.unwrap_or(Mtu::B256).code());
        // A link that carries data cannot change its number of lanes, but a card's is reset first.
        let is_reset_first = !self.map.is_switch(end) && !port.configured;
        if end.port != 0 && (port.state() == PortState::Init || is_reset_first) {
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

    pub(crate) fn port_written(
        &mut self,
        end: End,
        asked: &PortInfo,
        info: PortInfo,
    ) -> Result<(), Cause> {
        let Some(port) = self.map.ports.get_mut(&end) else {
            return Ok(());
        };
        let (before, is_reset) = (port.state(), asked.state() == PortState::Down as u8);
        let state_holds = info.state() >= asked.state().max(before as u8)
            && (info.port_state() != PortState::Down || before == PortState::Down);
        if !(state_holds || is_reset) || (port.guid.is_some() && info.lid != asked.lid) {
            return Err(Cause::Inconsistent);
        }
        let is_new = !mem::replace(&mut port.configured, end.port == 0 || port.peer.is_some());
        port.info = Some(info);
        match port.guid.zip(port.lid) {
            _ if is_reset => self.link_reset(end),
            Some((guid, lid)) if end.port == 0 && is_new => {
                self.tell(Event::SwitchFound(guid, lid))
            }
            _ => self.tell_if_active(end),
        }
        Ok(())
    }

    /// Takes both ends of a link that has been reset to be in INIT, so that finding them there
    /// counts as no loss, and reads them again.
    fn link_reset(&mut self, card: End) {
        let peer = self.map.ports.get(&card).and_then(|port| port.peer);
        for end in [Some(card), peer].into_iter().flatten() {
            if let Some(port) = self.map.touch(end) {
                // The far end may have been left its number of lanes.
                port.configured &= end == card || !is_past_init(port.state());
                port.unread.info = true;
                if let Some(info) = &mut port.info {
                    info.set_state(PortState::Init as u8);
                }
            }
        }
    }

    pub(crate) fn tell_if_active(&mut self, end: End) {
        if let Some(port) = self.map.ports.get(&end)
            && let Some((guid, lid)) = port.guid.zip(port.lid)
            && end.port != 0
            && port.state() == PortState::Active
        {
            self.resets.remove(&lid);
            self.tell(Event::PortActive(guid, lid));
        }
    }

    /// Makes the port a full member of the default partition, and leaves its other keys alone.
    pub(crate) fn pkeys_read(&mut self, end: End, mut table: PkeyTable) {
        let (Some(node), Some(port)) =
            (self.map.nodes.get(&end.node), self.map.ports.get_mut(&end))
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
