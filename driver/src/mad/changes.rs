//! How a port learns what its manager has changed, and who is told.
//!
//! Most firmware leaves every Set to pass through us. From ConnectX-3 on it also reports each in an
//! event, and in secure-host mode the event is all that we get.

use uhca_fw_cmds::Layout;
use uhca_fw_cmds::cqe::RawEntry;
use uhca_fw_cmds::eqe::{Eqe, EventKind, PortInfoEqe};

use super::MadPort;
use super::settings::PortSettings;
use crate::{Event, Mad, Result, lock};

/// What the management of ports, and of their connections, must hear of.
#[derive(Clone, Copy)]
pub(crate) enum News {
    Event(Event),
    /// A subnet manager has set something on a port.
    Set {
        port: u8,
        reregister: bool,
    },
}

impl News {
    /// What an entry of the event queue tells it, if anything.
    pub fn of(entry: &RawEntry) -> Option<Self> {
        // Every port management event starts as this one does.
        let set = PortInfoEqe::decode(entry);
        if set.kind == EventKind::PORT_MANAGEMENT {
            return Some(Self::Set {
                port: set.port,
                reregister: set.attribute == Eqe::PORT_INFO && set.reregister,
            });
        }
        match Event::of(entry)? {
            event @ (Event::PortActive(_) | Event::PortDown(_) | Event::Established(_)) => {
                Some(Self::Event(event))
            }
            _ => None,
        }
    }

    pub(super) fn event(&self) -> Option<Event> {
        match *self {
            Self::Event(event) => Some(event),
            Self::Set { .. } => None,
        }
    }
}

impl MadPort {
    /// Takes up a Set that we have passed to the firmware.
    pub(super) fn follow(&self, request: &Mad, response: &Mad) {
        let reregister = self.edit_settings(|settings| settings.follow(request, response));
        self.announce(reregister && !self.has_events);
    }

    /// Reads the settings again if the card's events say that they may have changed.
    pub(super) fn catch_up(&self, news: &[News]) {
        let (mut is_stale, mut reregisters) = (false, false);
        for &item in news {
            match item {
                News::Event(event) => is_stale |= event == Event::PortActive(self.number),
                News::Set { port, reregister } if port == self.number => {
                    (is_stale, reregisters) = (true, reregisters || reregister);
                }
                News::Set { .. } => {}
            }
        }
        if is_stale {
            // If this fails, `query` tries again for whoever next needs the port, and tells them.
            let _ = self.refresh();
        }
        self.announce(reregisters);
    }

    /// Any thread may call this. The next step announces what it finds.
    pub(super) fn refresh(&self) -> Result<()> {
        // Holding the card keeps a Set from falling between the reading and the storing.
        self.with_card(|open| {
            let fresh = self.settings().refreshed(&open.hca)?;
            self.edit_settings(|settings| *settings = fresh);
            Ok(())
        })
    }

    /// Queues an event for each setting that `edit` changes.
    fn edit_settings<T>(&self, edit: impl FnOnce(&mut PortSettings) -> T) -> T {
        let mut settings = lock(&self.settings);
        let before = settings.clone();
        let result = edit(&mut settings);
        lock(&self.unannounced).extend(settings.changes_since(&before));
        result
    }

    fn announce(&self, reregister: bool) {
        let changes = std::mem::take(&mut *lock(&self.unannounced));
        let reregister = reregister.then_some(Event::Reregister(self.number));
        for event in changes.into_iter().chain(reregister) {
            self.service.publish(event);
            self.tell_handlers(event);
        }
    }
}
