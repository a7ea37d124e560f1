//! Discovery and sweeps: which Gets to send next, and what the responses add to the topology.

use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use uhca_ib_wire::mad::{
    Attribute, DirectedRoute, LftBlock, Mad, NodeDescription, NodeInfo, Notice, PkeyTable,
    PortInfo, PortState, SmInfo, SwitchInfo, capability, status,
};
use uhca_ib_wire::{Guid, Lid};

use crate::manager::Timer;
use crate::smp_queue::{Priority, Smp};
use crate::topology::PortId;
use crate::{Cause, MAX_NODES, MAX_SWITCHES, Manager, SmState, configure};

impl Manager {
    pub(crate) fn discover_local_node(&mut self) {
        self.smps.push(Smp {
            about: PortId::default(),
            route: DirectedRoute::LOCAL,
            mad: Mad::get::<NodeInfo>(0),
            priority: Priority::Blocking,
        });
    }

    pub(crate) fn sweep(&mut self) {
        if self.over_limits && self.role == SmState::Discovering {
            return self.rediscover(Duration::ZERO);
        }
        for switch in self.topo.switches.values_mut() {
            switch.unread = true;
        }
        for (&id, port) in &mut self.topo.ports {
            if port.backoff.not_before > self.now {
                port.backoff.not_before = self.now;
                self.topo.to_read.insert(id);
            }
        }
        self.topo.read_again(self.topo.sm_port);
    }

    pub(crate) fn heavy_sweep(&mut self) {
        self.sweep();
        for (&id, port) in &mut self.topo.ports {
            (port.unread.info, port.unread.description) = (true, port.guid.is_some());
            self.topo.to_read.insert(id);
        }
    }

    /// Rereads the node that a trap is about, or sweeps if that node is unknown.
    pub(crate) fn on_trap(&mut self, notice: &Notice, from: Lid) {
        let Some(id) = self.lids.port(from) else {
            return self.sweep();
        };
        match (notice.is_generic(), notice.number.get()) {
            (true, Notice::LINK_CHANGED) => {
                if let Some(switch) = self.topo.switches.get_mut(&id.node) {
                    switch.ports_changed = true;
                }
            }
            (true, Notice::PORT_CHANGED) => {
                if let Some(port) = self.topo.mark(id) {
                    (port.unread.info, port.unread.description) = (true, true);
                }
            }
            _ => {}
        }
    }

    /// Asks for what is not known, or may have changed.
    pub(crate) fn read(&mut self) {
        let switches = self.topo.switches.iter_mut();
        let mads = switches.filter_map(|(&node, switch)| Some((node, switch.next_switch_info()?)));
        for (node, mad) in mads.collect::<Vec<(Guid, Mad)>>() {
            self.send_smp(PortId::of_switch(node), mad, Priority::Blocking);
        }
        for id in mem::take(&mut self.topo.to_read) {
            self.read_port(id);
        }
    }

    fn read_port(&mut self, id: PortId) {
        if id.port != 0 && self.topo.is_switch(id) && self.topo.capabilities(id).is_none() {
            // The modifier depends on what port 0 is about to say.
            self.topo.to_read.insert(id);
            return;
        }
        let (mut priority, modifier) = (self.priority_of_read(id), self.topo.modifier(id));
        let port = self.topo.ports.get_mut(&id);
        let Some(port) = port.filter(|port| !port.smp_pending) else {
            return;
        };
        let mad = if mem::take(&mut port.unread.info) {
            Mad::get::<PortInfo>(modifier)
        } else if mem::take(&mut port.unread.sm_info) {
            // An SM that has only just been found may be running the subnet.
            priority = match port.configured {
                true => Priority::Background,
                false => Priority::Blocking,
            };
            Mad::get::<SmInfo>(0)
        } else if mem::take(&mut port.unread.description) {
            Mad::get::<NodeDescription>(0)
        } else if mem::take(&mut port.unread.pkeys) {
            Mad::get::<PkeyTable>(0)
        } else {
            if port.peer.is_none() && id.port != 0 && self.topo.forwards(id) {
                self.probe(id);
            }
            return;
        };
        self.send_smp(id, mad, priority);
    }

    /// A read is blocking on a switch, and on a card that another SM brought up, which may host it.
    fn priority_of_read(&self, id: PortId) -> Priority {
        let inherited = self.topo.peer(id).is_some_and(|near| {
            !near.configured && near.backoff.failures == 0 && configure::is_past_init(near.state())
        });
        match inherited || self.topo.forwards(id) {
            true => Priority::Blocking,
            false => Priority::Background,
        }
    }

    /// Asks who is at the far end of the cable in `id`.
    fn probe(&mut self, id: PortId) {
        let Some(port) = self.topo.ports.get_mut(&id) else {
            return;
        };
        let backing_off = port.backoff.not_before > self.now;
        let priority = match port.state() {
            PortState::Down => return,
            _ if port.probing || backing_off => return,
            _ if port.backoff.failures > 0 => Priority::Background,
            PortState::Init => Priority::Eager,
            PortState::Armed | PortState::Active => Priority::Blocking,
        };
        let Some(route) = port.route.then(id.port) else {
            return self.leave_out(id, Cause::TooLarge);
        };
        port.probing = true;
        self.smps.push(Smp {
            about: id,
            route,
            mad: Mad::get::<NodeInfo>(0),
            priority,
        });
    }

    /// Handles the response to an SMP, or its timeout.
    pub(crate) fn on_smp_done(&mut self, smp: &Smp, response: Option<&Mad>) {
        if let Some(port) = self.topo.mark(smp.about) {
            match smp.is_probe() {
                true => port.probing = false,
                false => port.smp_pending = false,
            }
            if smp.about == self.topo.sm_port && !smp.is_probe() {
                self.set_link_timer();
            }
        }
        let attribute = smp.mad.attribute.get();
        if let Some(switch) = self.topo.switches.get_mut(&smp.about.node) {
            switch.info_pending &= attribute != SwitchInfo::ID;
        }
        let answer = match response.map(|response| (response, response.outcome())) {
            Some((response, 0)) => Ok(response),
            Some((_, status)) => Err(Cause::Refused { attribute, status }),
            None => Err(Cause::Silent),
        };
        if attribute == SmInfo::ID {
            self.on_sm_info(smp, answer.ok().map(Mad::value));
        } else if let Err(cause) = answer.and_then(|answer| self.on_response(smp, answer)) {
            self.on_smp_failed(smp, cause);
        }
    }

    fn on_response(&mut self, smp: &Smp, answer: &Mad) -> Result<(), Cause> {
        let id = smp.about;
        match answer.attribute.get() {
            NodeInfo::ID => return self.on_node_info(smp, answer.value()),
            PortInfo::ID if smp.is_write() => {
                return self.on_port_info_set(id, &smp.mad.value(), answer.value());
            }
            PortInfo::ID => {
                self.on_port_info(id, answer.value());
                // A port may hide its extended speed from a modifier without the bit for that.
                if self.topo.modifier(id) > smp.mad.modifier.get() {
                    self.topo.read_again(id);
                }
            }
            SwitchInfo::ID => return self.on_switch_info(smp, answer.value()),
            NodeDescription::ID => {
                if let Some(node) = self.topo.nodes.get_mut(&id.node) {
                    node.description = answer.value();
                }
            }
            PkeyTable::ID if !smp.is_write() => self.on_pkey_table(id, answer.value()),
            PkeyTable::ID => {
                if let Some(port) = self.topo.ports.get_mut(&id) {
                    port.pkeys_to_write = None;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn on_node_info(&mut self, smp: &Smp, info: NodeInfo) -> Result<(), Cause> {
        let is_local = smp.route == DirectedRoute::LOCAL;
        let is_switch = info.node_type == NodeInfo::SWITCH;
        let first_port = u8::from(!(is_local && is_switch));
        let has_port = (first_port..=info.ports).contains(&info.local_port);
        if !has_port || info.ports == u8::MAX || info.node_guid == 0 || info.port_guid == 0 {
            return Err(Cause::Inconsistent);
        }
        if is_local {
            let reached = self.topo.add(info, DirectedRoute::LOCAL);
            self.topo.sm_port = match is_switch {
                true => PortId::of_switch(reached.node),
                false => reached,
            };
            self.guid = Guid(info.port_guid.get());
            self.set_sweep_timer();
            return Ok(());
        }
        self.check_new_node(smp.about, &info)?;
        let far = self.topo.add(info, smp.route);
        self.topo.connect(smp.about, far);
        if is_switch {
            // What is known of a switch dates from before this cable, perhaps from before a reset.
            self.topo.read_again(far);
            self.topo.read_again(PortId::of_switch(far.node));
            self.reroute();
        }
        Ok(())
    }

    /// Fails if the node that answered through `near` is past the limits, or has another's GUID.
    fn check_new_node(&mut self, near: PortId, info: &NodeInfo) -> Result<(), Cause> {
        let far = PortId {
            node: Guid(info.node_guid.get()),
            port: info.local_port,
        };
        let Some(known) = self.topo.nodes.get(&far.node) else {
            let full = self.topo.nodes.len() == MAX_NODES
                || (info.node_type == NodeInfo::SWITCH && self.topo.switches.len() == MAX_SWITCHES);
            return if full { Err(Cause::TooLarge) } else { Ok(()) };
        };
        let same_kind = (known.info.node_type, known.info.ports) == (info.node_type, info.ports);
        let other_peer = self.topo.ports.get(&far).and_then(|port| port.peer);
        if same_kind && far != near && far != self.topo.sm_port && other_peer.is_none() {
            return Ok(());
        }
        // Or else a cable has been moved, and the news from its old place is still to come.
        if let Some(other) = other_peer {
            self.topo.read_again(other);
        }
        Err(Cause::DuplicateGuid(far.node))
    }

    fn on_switch_info(&mut self, smp: &Smp, info: SwitchInfo) -> Result<(), Cause> {
        if info.linear_capacity == 0 {
            let (attribute, status) = (LftBlock::ID, status::UNSUPPORTED);
            return Err(Cause::Refused { attribute, status });
        }
        let node = smp.about.node;
        let cleared = smp.is_write() && smp.mad.value::<SwitchInfo>().ports_changed();
        if let Some(switch) = self.topo.switches.get_mut(&node) {
            switch.info.get_or_insert(info);
            switch.ports_changed |= info.ports_changed() && !smp.is_write();
        }
        // The ports are read after the bit is cleared, so that no change can fall between the two.
        if cleared {
            self.topo.read_all_again(node);
        }
        Ok(())
    }

    fn on_port_info(&mut self, id: PortId, info: PortInfo) {
        let is_sm_port = id == self.topo.sm_port;
        let sm_lid = self.lids.of(self.guid);
        let Some(port) = self.topo.ports.get_mut(&id) else {
            return;
        };
        let (before, state) = (port.state(), info.port_state());
        port.info = Some(info);
        port.backoff.write_retried &= state as u8 <= before as u8;
        port.unread.sm_info |= port.guid.is_some() && !is_sm_port && info.offers(capability::IS_SM);
        let restarted = state == PortState::Init && configure::is_past_init(before);
        if id.port != 0 && (state == PortState::Down || restarted) {
            return self.on_link_lost(id, before);
        }
        let master = Lid(info.sm_lid.get());
        let addresses = (Some(Lid(info.lid.get())), Some(master));
        if port.configured && port.guid.is_some() && addresses != (port.lid, sm_lid) {
            if master.is_unicast() && Some(master) != sm_lid {
                // Another SM has been here.
                return self.rediscover(Duration::ZERO);
            }
            port.configured = false;
            if let Some(switch) = self.topo.switches.get_mut(&id.node) {
                switch.invalidate();
            }
        } else if port.configured && before == PortState::Armed {
            // An armed port goes active by itself when data reaches it.
            self.report_if_active(id);
        }
    }

    pub(crate) fn rediscover(&mut self, after: Duration) {
        self.restart(SmState::Discovering);
        self.set_timer(after, Timer::Start);
    }
}
