//! Reading the subnet: what to ask next, and what the answers add to the map.

use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use uhca_ib_wire::mad::{
    Attribute, LinearTable, Mad, NodeDescription, NodeInfo, Notice, PkeyTable, PortInfo, PortState,
    Route, SmInfo, SwitchInfo, capability, status,
};
use uhca_ib_wire::{Guid, Lid};

use crate::manager::Timer;
use crate::map::End;
use crate::requests::{Request, Urgency};
use crate::{Cause, MAX_NODES, MAX_SWITCHES, Manager, Role, setup};

impl Manager {
    pub(crate) fn identify(&mut self) {
        self.requests.push(Request {
            about: End::default(),
            route: Route::LOCAL,
            mad: Mad::get::<NodeInfo>(0),
            urgency: Urgency::Blocking,
        });
    }

    pub(crate) fn sweep(&mut self) {
        if self.overwhelmed && self.role == Role::Discovering {
            return self.rediscover(Duration::ZERO);
        }
        for switch in self.map.switches.values_mut() {
            switch.unread = true;
        }
        for (&end, port) in &mut self.map.ports {
            if port.record.not_before > self.now {
                port.record.not_before = self.now;
                self.map.to_read.insert(end);
            }
        }
        self.map.read_again(self.map.home);
    }

    pub(crate) fn sweep_thoroughly(&mut self) {
        self.sweep();
        for (&end, port) in &mut self.map.ports {
            (port.unread.info, port.unread.description) = (true, port.guid.is_some());
            self.map.to_read.insert(end);
        }
    }

    /// Looks at the one node that a trap is about, if that is known.
    pub(crate) fn heed(&mut self, notice: &Notice, from: Lid) {
        let Some(end) = self.lids.port(from) else {
            return self.sweep();
        };
        match (notice.is_generic(), notice.number.get()) {
            (true, Notice::LINK_CHANGED) => {
                if let Some(switch) = self.map.switches.get_mut(&end.node) {
                    switch.ports_changed = true;
                }
            }
            (true, Notice::PORT_CHANGED) => {
                if let Some(port) = self.map.touch(end) {
                    (port.unread.info, port.unread.description) = (true, true);
                }
            }
            _ => {}
        }
    }

    /// Asks for what is not known, or may have changed.
    pub(crate) fn read(&mut self) {
        let switches = self.map.switches.iter_mut();
        let inquiries = switches.filter_map(|(&node, switch)| Some((node, switch.inquiry()?)));
        for (node, mad) in inquiries.collect::<Vec<(Guid, Mad)>>() {
            self.ask(End::of_switch(node), mad, Urgency::Blocking);
        }
        for end in mem::take(&mut self.map.to_read) {
            self.read_port(end);
        }
    }

    fn read_port(&mut self, end: End) {
        if end.port != 0 && self.map.is_switch(end) && self.map.capabilities(end).is_none() {
            // The modifier depends on what port 0 is about to say.
            self.map.to_read.insert(end);
            return;
        }
        let (mut urgency, modifier) = (self.urgency_of_read(end), self.map.modifier(end));
        let Some(port) = self.map.ports.get_mut(&end).filter(|port| !port.asking) else {
            return;
        };
        let mad = if mem::take(&mut port.unread.info) {
            Mad::get::<PortInfo>(modifier)
        } else if mem::take(&mut port.unread.manager) {
            // A manager that has only just been found may be running the subnet.
            urgency = match port.configured {
                true => Urgency::Background,
                false => Urgency::Blocking,
            };
            Mad::get::<SmInfo>(0)
        } else if mem::take(&mut port.unread.description) {
            Mad::get::<NodeDescription>(0)
        } else if mem::take(&mut port.unread.pkeys) {
            Mad::get::<PkeyTable>(0)
        } else {
            if port.peer.is_none() && end.port != 0 && self.map.forwards(end) {
                self.probe(end);
            }
            return;
        };
        self.ask(end, mad, urgency);
    }

    /// All waits for switches, and for cards that another manager brought up: one may be that manager.
    fn urgency_of_read(&self, end: End) -> Urgency {
        let inherited = self.map.peer(end).is_some_and(|near| {
            !near.configured && near.record.failures == 0 && setup::is_past_init(near.state())
        });
        match inherited || self.map.forwards(end) {
            true => Urgency::Blocking,
            false => Urgency::Background,
        }
    }

    /// Asks who is at the far end of the cable in `end`.
    fn probe(&mut self, end: End) {
        let Some(port) = self.map.ports.get_mut(&end) else {
            return;
        };
        let resting = port.record.not_before > self.now;
        let urgency = match port.state() {
            PortState::Down => return,
            _ if port.probing || resting => return,
            _ if port.record.failures > 0 => Urgency::Background,
            PortState::Init => Urgency::Eager,
            PortState::Armed | PortState::Active => Urgency::Blocking,
        };
        let Some(route) = port.route.then(end.port) else {
            return self.leave_out(end, Cause::TooLarge);
        };
        port.probing = true;
        self.requests.push(Request {
            about: end,
            route,
            mad: Mad::get::<NodeInfo>(0),
            urgency,
        });
    }

    /// Takes in the answer to a request, or its lack.
    pub(crate) fn ended(&mut self, request: &Request, response: Option<&Mad>) {
        if let Some(port) = self.map.touch(request.about) {
            match request.is_probe() {
                true => port.probing = false,
                false => port.asking = false,
            }
            if request.about == self.map.home && !request.is_probe() {
                self.set_link_timer();
            }
        }
        let attribute = request.mad.attribute.get();
        if let Some(switch) = self.map.switches.get_mut(&request.about.node) {
            switch.inquiring &= attribute != SwitchInfo::ID;
        }
        let answer = match response.map(|response| (response, response.outcome())) {
            Some((response, 0)) => Ok(response),
            Some((_, status)) => Err(Cause::Refused { attribute, status }),
            None => Err(Cause::Silent),
        };
        if attribute == SmInfo::ID {
            self.met(request, answer.ok().map(Mad::value));
        } else if let Err(cause) = answer.and_then(|answer| self.learn(request, answer)) {
            self.failed(request, cause);
        }
    }

    fn learn(&mut self, request: &Request, answer: &Mad) -> Result<(), Cause> {
        let end = request.about;
        match answer.attribute.get() {
            NodeInfo::ID => return self.found(request, answer.value()),
            PortInfo::ID if request.is_write() => {
                return self.port_written(end, &request.mad.value(), answer.value());
            }
            PortInfo::ID => {
                self.port_read(end, answer.value());
                // A port may hide its extended speed from a modifier without the bit for that.
                if self.map.modifier(end) > request.mad.modifier.get() {
                    self.map.read_again(end);
                }
            }
            SwitchInfo::ID => return self.switch_answered(request, answer.value()),
            NodeDescription::ID => {
                if let Some(node) = self.map.nodes.get_mut(&end.node) {
                    node.description = answer.value();
                }
            }
            PkeyTable::ID if !request.is_write() => self.pkeys_read(end, answer.value()),
            PkeyTable::ID => {
                if let Some(port) = self.map.ports.get_mut(&end) {
                    port.pkeys_to_write = None;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn found(&mut self, request: &Request, info: NodeInfo) -> Result<(), Cause> {
        let at_home = request.route == Route::LOCAL;
        let is_switch = info.node_type == NodeInfo::SWITCH;
        let first_port = u8::from(!(at_home && is_switch));
        let has_port = (first_port..=info.ports).contains(&info.local_port);
        if !has_port || info.ports == u8::MAX || info.node_guid == 0 || info.port_guid == 0 {
            return Err(Cause::Inconsistent);
        }
        if at_home {
            let reached = self.map.add(info, Route::LOCAL);
            self.map.home = match is_switch {
                true => End::of_switch(reached.node),
                false => reached,
            };
            self.guid = Guid(info.port_guid.get());
            self.set_sweep_timer();
            return Ok(());
        }
        self.admit(request.about, &info)?;
        let far = self.map.add(info, request.route);
        self.map.connect(request.about, far);
        if is_switch {
            // What is known of a switch dates from before this cable, perhaps from before a reset.
            self.map.read_again(far);
            self.map.read_again(End::of_switch(far.node));
            self.redirect();
        }
        Ok(())
    }

    /// Whether the map has a place for the node that answered through `near`.
    fn admit(&mut self, near: End, info: &NodeInfo) -> Result<(), Cause> {
        let far = End {
            node: Guid(info.node_guid.get()),
            port: info.local_port,
        };
        let Some(known) = self.map.nodes.get(&far.node) else {
            let full = self.map.nodes.len() == MAX_NODES
                || (info.node_type == NodeInfo::SWITCH && self.map.switches.len() == MAX_SWITCHES);
            return if full { Err(Cause::TooLarge) } else { Ok(()) };
        };
        let same_kind = (known.info.node_type, known.info.ports) == (info.node_type, info.ports);
        let other_peer = self.map.ports.get(&far).and_then(|port| port.peer);
        if same_kind && far != near && far != self.map.home && other_peer.is_none() {
            return Ok(());
        }
        // Or else a cable has been moved, and the news from its old place is still to come.
        if let Some(other) = other_peer {
            self.map.read_again(other);
        }
        Err(Cause::DuplicateGuid(far.node))
    }

    fn switch_answered(&mut self, request: &Request, info: SwitchInfo) -> Result<(), Cause> {
        if info.linear_capacity == 0 {
            let (attribute, status) = (LinearTable::ID, status::UNSUPPORTED);
            return Err(Cause::Refused { attribute, status });
        }
        let node = request.about.node;
        let cleared = request.is_write() && request.mad.value::<SwitchInfo>().ports_changed();
        if let Some(switch) = self.map.switches.get_mut(&node) {
            switch.info.get_or_insert(info);
            switch.ports_changed |= info.ports_changed() && !request.is_write();
        }
        // The ports are read after the bit is cleared, so that no change can fall between the two.
        if cleared {
            self.map.read_all_again(node);
        }
        Ok(())
    }

    fn port_read(&mut self, end: End, info: PortInfo) {
        let is_home = end == self.map.home;
        let our_lid = self.lids.of(self.guid);
        let Some(port) = self.map.ports.get_mut(&end) else {
            return;
        };
        let (before, state) = (port.state(), info.port_state());
        port.info = Some(info);
        port.record.excused &= state as u8 <= before as u8;
        port.unread.manager |= port.guid.is_some() && !is_home && info.offers(capability::IS_SM);
        let restarted = state == PortState::Init && setup::is_past_init(before);
        if end.port != 0 && (state == PortState::Down || restarted) {
            return self.link_lost(end, before);
        }
        let manager = Lid(info.sm_lid.get());
        let addresses = (Some(Lid(info.lid.get())), Some(manager));
        if port.configured && port.guid.is_some() && addresses != (port.lid, our_lid) {
            if manager.is_unicast() && Some(manager) != our_lid {
                // Another manager has been here.
                return self.rediscover(Duration::ZERO);
            }
            port.configured = false;
            if let Some(switch) = self.map.switches.get_mut(&end.node) {
                switch.distrust();
            }
        } else if port.configured && before == PortState::Armed {
            // An armed port goes active by itself when data reaches it.
            self.tell_if_active(end);
        }
    }

    pub(crate) fn rediscover(&mut self, after: Duration) {
        self.start_over(Role::Discovering);
        self.set_timer(after, Timer::Start);
    }
}
