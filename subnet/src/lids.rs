//! LID assignment, which remembers each LID's last holder.

use alloc::collections::BTreeMap;

use uhca_ib_wire::{Guid, Lid};

use crate::topology::PortId;

#[derive(Default)]
pub struct Lids {
    /// Each LID's last holder, which gets it back if it returns.
    holders: BTreeMap<Lid, Guid>,
    by_guid: BTreeMap<Guid, Lid>,
    present: BTreeMap<Lid, PortId>,
}

impl Lids {
    pub fn port(&self, lid: Lid) -> Option<PortId> {
        self.present.get(&lid).copied()
    }

    /// The LID of a port that is there now.
    pub fn of(&self, guid: Guid) -> Option<Lid> {
        let lid = *self.by_guid.get(&guid)?;
        self.present.contains_key(&lid).then_some(lid)
    }

    pub fn all(&self) -> impl Iterator<Item = (Lid, PortId)> {
        self.present.iter().map(|(&lid, &id)| (lid, id))
    }

    /// Whether a port can have `lid`, on a subnet whose switches hold `capacity` LIDs.
    pub fn is_free(&self, lid: Lid, capacity: u16) -> bool {
        lid.is_unicast() && lid.0 < capacity && !self.present.contains_key(&lid)
    }

    /// The LID that the port had before, or else one that nobody has had, or else any that is free.
    pub fn choose(&self, guid: Guid, capacity: u16) -> Option<Lid> {
        let all = || (1..capacity).map(Lid);
        let unused = all().filter(|lid| !self.holders.contains_key(lid));
        let former = self.by_guid.get(&guid).copied();
        (former.into_iter().chain(unused).chain(all())).find(|&lid| self.is_free(lid, capacity))
    }

    pub fn assign(&mut self, lid: Lid, guid: Guid, id: PortId) {
        if let Some(former) = self.by_guid.remove(&guid) {
            self.holders.remove(&former);
        }
        if let Some(former) = self.holders.insert(lid, guid) {
            self.by_guid.remove(&former);
        }
        self.by_guid.insert(guid, lid);
        self.present.insert(lid, id);
    }

    pub fn release(&mut self, lid: Lid) {
        self.present.remove(&lid);
    }

    pub fn release_all(&mut self) {
        self.present.clear();
    }
}
