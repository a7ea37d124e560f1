//! Port management events, by which firmware tells its host what an SM has set.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::{EventKind, LaneMapEqe, PortInfoEqe, PortTableEqe};
use uhca_ib_wire::mad::{Attribute, GuidInfo, Mad, PkeyTable, PortInfo, SlToVlTable};

use super::Resources;

const KIND: EventKind = EventKind::PORT_MANAGEMENT;

/// A Set that has been carried out, and the attribute as it was and is.
pub struct Change<'a> {
    pub port: u8,
    pub request: &'a Mad,
    pub before: &'a Mad,
    pub after: &'a Mad,
}

impl Resources {
    /// Raises the event for a change, if the firmware has one. That a Set which changes nothing
    /// raises none is a guess.
    pub fn raise_change_event(&mut self, change: &Change) {
        let limits = &self.spec.limits;
        let event = match change.request.attribute.get() {
            _ if !limits.features.port_management_events => None,
            PortInfo::ID => change.of_port_info(),
            PkeyTable::ID => change.of_table(|table: PkeyTable| table.pkeys),
            GuidInfo::ID => change.of_table(|table: GuidInfo| table.guids),
            SlToVlTable::ID if limits.lane_map_events => change.of_sl_to_vl(),
            _ => None,
        };
        if let Some(event) = event {
            self.raise(KIND, event);
        }
    }
}

impl Change<'_> {
    fn of_port_info(&self) -> Option<RawEntry> {
        let (old, new): (PortInfo, PortInfo) = (self.before.value(), self.after.value());
        let quiet = PortInfoEqe {
            kind: KIND,
            attribute: PortInfo::ID as u8,
            // A Set may name the card's other port.
            port: match self.request.modifier.get() as u8 {
                0 => self.port,
                named => named,
            },
            manager_lid: new.sm_lid.get(),
            lid: new.lid.get(),
            manager_level: new.sm_sl(),
            gid_prefix: new.gid_prefix.get(),
            ..Default::default()
        };
        let event = PortInfoEqe {
            manager_level_changed: old.sm_sl() != new.sm_sl(),
            reregister: self.request.value::<PortInfo>().reregister(),
            lid_changed: (old.lid, old.lmc()) != (new.lid, new.lmc()),
            gid_prefix_changed: old.gid_prefix != new.gid_prefix,
            manager_lid_changed: old.sm_lid != new.sm_lid,
            ..quiet
        };
        (event != quiet).then(|| event.encode())
    }

    fn of_table<A: Attribute, T: PartialEq, const N: usize>(
        &self,
        entries: fn(A) -> [T; N],
    ) -> Option<RawEntry> {
        const IN_A_MASK: u32 = u32::BITS;
        let [old, new] = [self.before, self.after].map(|mad| entries(mad.value()));
        let first = u32::from(self.request.modifier.get() as u16) * N as u32;
        let changed = (first..).zip(old.iter().zip(&new));
        let changed = changed.filter(|(_, (old, new))| old != new);
        let event = PortTableEqe {
            kind: KIND,
            attribute: A::ID as u8,
            port: self.port,
            block: first / IN_A_MASK,
            changed: changed.map(|(index, _)| 1 << (index % IN_A_MASK)).sum(),
            ..Default::default()
        };
        (event.changed != 0).then(|| event.encode())
    }

    fn of_sl_to_vl(&self) -> Option<RawEntry> {
        let (old, new): (SlToVlTable, SlToVlTable) = (self.before.value(), self.after.value());
        let event = LaneMapEqe {
            kind: KIND,
            attribute: SlToVlTable::ID as u8,
            port: self.port,
            lanes: new.lanes,
            ..Default::default()
        };
        (old != new).then(|| event.encode())
    }
}
