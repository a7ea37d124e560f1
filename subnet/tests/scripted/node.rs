//! A node's attributes, and its agent.

use std::collections::HashMap;
use std::time::Duration;

use uhca_ib_wire::mad::*;
use uhca_ib_wire::{Lid, Mtu};
use uhca_subnet::Manager;
use zerocopy::FromZeros;

type Tamper = dyn FnMut(&Mad, Mad) -> Option<Mad>;

pub struct Port {
    pub info: PortInfo,
    pub pkeys: PkeyTable,
    pub peer: Option<(usize, u8)>,
    pub reregistered: u32,
    /// The codes of the MTU and of the data VLs at each reset of its link.
    pub resets: Vec<(u8, u8)>,
}

pub struct Node {
    pub info: NodeInfo,
    pub ports: Vec<Port>,
    pub switch: Option<SwitchInfo>,
    pub unicast: HashMap<u32, LftBlock>,
    pub multicast: HashMap<u32, MftBlock>,
    /// On port 1, or a switch's port 0.
    pub manager: Option<Manager>,
    /// What another vendor's SM on it says of itself.
    pub foreign_sm: Option<SmInfo>,
    /// Sees each request and its answer, and may change or withhold the answer.
    pub tamper: Box<Tamper>,
    pub delay: Duration,
    /// Every request that has reached the agent.
    pub asked: Vec<Mad>,
}

impl Node {
    pub fn new(guid: u64, node_type: u8, ports: u8) -> Self {
        let mut info = NodeInfo::new_zeroed();
        (info.node_type, info.ports) = (node_type, ports);
        (info.node_guid, info.partitions) = (guid.into(), 32.into());
        let port = |_| {
            let mut info = PortInfo::new_zeroed();
            info.capabilities.set(capability::REREGISTER);
            info.width = PortInfo::WIDTH_4X;
            info.set_speed(4);
            info.set_max_mtu(Mtu::B4096.code());
            info.set_mtu(Mtu::B512.code());
            info.set_vl_cap(4);
            info.set_operational_vls(4);
            info.set_state(PortState::Down as u8);
            Port {
                info,
                pkeys: PkeyTable::new_zeroed(),
                peer: None,
                reregistered: 0,
                resets: Vec::new(),
            }
        };
        let mut ports: Vec<Port> = (0..=ports).map(port).collect();
        let switch = (node_type == NodeInfo::SWITCH).then(|| {
            ports[0].info.set_state(PortState::Active as u8);
            let mut switch = SwitchInfo::new_zeroed();
            switch.linear_capacity.set(0xc000);
            switch.multicast_capacity.set(64);
            switch
        });
        Self {
            info,
            ports,
            switch,
            unicast: HashMap::new(),
            multicast: HashMap::new(),
            manager: None,
            foreign_sm: None,
            tamper: Box::new(|_, answer| Some(answer)),
            delay: Duration::ZERO,
            asked: Vec::new(),
        }
    }

    /// The port that has the LID by which `port` is reached.
    pub fn addressed(&self, port: u8) -> u8 {
        if self.switch.is_some() { 0 } else { port }
    }

    pub fn port_guid(&self, port: u8) -> u64 {
        self.info.node_guid.get() + u64::from(self.addressed(port))
    }

    pub fn at(&self, port: u8) -> At {
        match self.switch {
            Some(_) => At::Switch {
                port,
                ports: self.info.ports,
            },
            None => At::Adapter { port },
        }
    }

    pub fn lft_port(&self, lid: Lid) -> Option<u8> {
        let block = self.unicast.get(&(u32::from(lid.0) / 64))?;
        let port = block.ports[usize::from(lid.0) % 64];
        (port != 0xff && lid.0 <= self.switch?.linear_top.get()).then_some(port)
    }

    pub fn mft_ports(&self, mlid: Lid) -> Vec<u8> {
        let index = u32::from(mlid.0 - 0xc000);
        let has = |&port: &u8| {
            let block = self
                .multicast
                .get(&((u32::from(port / 16) << 28) | (index / 32)));
            block.is_some_and(|b| b.masks[index as usize % 32].get() & (1 << (port % 16)) != 0)
        };
        (0..=self.info.ports).filter(has).collect()
    }

    pub fn go_silent(&mut self) {
        self.tamper = Box::new(|_, _| None);
    }

    pub fn recover(&mut self) {
        self.tamper = Box::new(|_, answer| Some(answer));
    }

    pub fn sets(&self) -> usize {
        self.asked
            .iter()
            .filter(|mad| mad.method == method::SET)
            .count()
    }

    pub fn answer(&mut self, port: u8, request: Mad) -> Option<Mad> {
        self.asked.push(request);
        let answer = self.honest_answer(port, request)?;
        (self.tamper)(&request, answer)
    }

    fn honest_answer(&mut self, port: u8, request: Mad) -> Option<Mad> {
        let (modifier, set) = (request.modifier.get(), request.method == method::SET);
        Some(match request.attribute.get() {
            NodeInfo::ID => {
                let mut info = self.info;
                (info.local_port, info.port_guid) = (port, self.port_guid(port).into());
                request.answered(&info)
            }
            NodeDescription::ID => request.answered(&NodeDescription::new(&format!(
                "node {:x}",
                self.port_guid(0)
            ))),
            PortInfo::ID => {
                let port = self.ports.get_mut(usize::from(modifier as u8))?;
                if set && !port.set(&request.value()) {
                    return Some(request.refused(status::INVALID_FIELD));
                }
                let mut shown = port.info;
                if set && request.value::<PortInfo>().state() == PortState::Down as u8 {
                    shown.set_state(PortState::Down as u8);
                }
                if modifier >> 31 == 0 {
                    shown.set_extended_speed(0);
                }
                request.answered(&shown)
            }
            PkeyTable::ID => {
                let index = usize::from(self.addressed(port));
                if set {
                    self.ports[index].pkeys = request.value();
                }
                request.answered(&self.ports[index].pkeys)
            }
            SwitchInfo::ID => {
                let switch = self.switch.as_mut()?;
                let wanted: SwitchInfo = request.value();
                if set {
                    switch.linear_top = wanted.linear_top;
                    switch.set_ports_changed(switch.ports_changed() && !wanted.ports_changed());
                }
                request.answered(switch)
            }
            LftBlock::ID => {
                self.unicast.insert(modifier, request.value());
                request.refused(0)
            }
            MftBlock::ID => {
                self.multicast.insert(modifier, request.value());
                request.refused(0)
            }
            SmInfo::ID => request.answered(&self.foreign_sm?),
            _ => request.refused(status::UNSUPPORTED),
        })
    }
}

impl Port {
    fn set(&mut self, wanted: &PortInfo) -> bool {
        let info = &mut self.info;
        if wanted.state() == PortState::Down as u8 {
            self.resets.push((wanted.mtu(), wanted.operational_vls()));
            info.set_state(PortState::Init as u8);
        } else if wanted.state() != 0 {
            if wanted.state() != info.state() + 1 || info.port_state() == PortState::Down {
                return false;
            }
            info.set_state(wanted.state());
        }
        (info.lid, info.sm_lid) = (wanted.lid, wanted.sm_lid);
        info.gid_prefix = wanted.gid_prefix;
        info.set_mtu(wanted.mtu());
        info.set_operational_vls(wanted.operational_vls());
        self.reregistered += u32::from(wanted.reregister());
        true
    }
}
