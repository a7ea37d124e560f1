//! An open card.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use uhca_fw_cmds::eqe::EventKind;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::port::PortLimits;

use super::completion_eqs::CompletionEqs;
use super::event::routed_events;
use super::service::Service;
use crate::family::{self, Dialect};
use crate::firmware::{Eq, EqSet, Firmware, Undo};
use crate::mad::{self, MadPort};
use crate::pci::{COMMAND_VECTOR, EVENT_VECTOR, Pci};
use crate::trace::Stage;
use crate::{
    Channel, Cq, CqId, DeviceInfo, DeviceName, Error, Event, Inbox, Limits, Options, Pd, Port, Psn,
    Result,
};

/// An open card. Clones are handles to the same one.
///
/// It shuts down, in the reverse of its bring-up, when the last handle to it or to anything made
/// from it is dropped.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Hca>);

/// What every object of a device holds on to.
///
/// A device has two. The driver's own queues hold the first, and the user's objects the second,
/// which owns those queues. So only the user's keep the device open.
pub(crate) struct Hca {
    /// Tells this device's memory from another's.
    pub id: u32,
    pub info: DeviceInfo,
    pub firmware: Arc<Firmware>,
    pub dialect: Arc<dyn Dialect>,
    pub service: Arc<Service>,
    /// The domain of the buffers of EQs and CQs.
    pub own_pd: u32,
    /// As [`Options`] has it.
    pub strict: bool,
    /// Empty in the first.
    pub mad_ports: Vec<Arc<MadPort>>,
    /// How many first PSNs have been given out.
    psns: AtomicU32,
    /// Before `_undo`, so that a later EQ goes while the card runs.
    pub(super) eqs: Arc<CompletionEqs>,
    _undo: Undo,
}

impl Hca {
    /// A list for a new object, which keeps the device open until the list has run.
    pub fn undo(self: &Arc<Self>) -> Undo {
        let mut undo = self.firmware.undo();
        undo.keep(self.clone());
        undo
    }

    /// A first PSN: far from the last few, but the same in every run.
    pub fn next_psn(&self) -> Psn {
        let count = self.psns.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        Psn::new(count.wrapping_mul(0x9e37_79b1) >> 8)
    }

    pub fn port_limits(&self, port: u8) -> Result<&PortLimits> {
        let limits = self.firmware.ports.get(usize::from(port).wrapping_sub(1));
        let limits = limits.ok_or(Error::NoSuchPort {
            port,
            ports: self.info.ports,
        })?;
        if limits.runs_infiniband() {
            Ok(limits)
        } else {
            Err(Error::EthernetPort { port })
        }
    }

    pub fn mad_port(&self, port: u8) -> Result<&Arc<MadPort>> {
        self.port_limits(port)?;
        let found = self.mad_ports.iter().find(|found| found.number == port);
        found.ok_or(Error::EthernetPort { port })
    }

    pub fn require(&self, offered: bool, feature: &'static str) -> Result<()> {
        if offered {
            Ok(())
        } else {
            Err(Error::NotOffered {
                feature,
                firmware: self.info.firmware.clone(),
            })
        }
    }

    pub fn require_own(&self, other: &Self, what: &'static str) -> Result<()> {
        if self.id == other.id {
            Ok(())
        } else {
            Err(Error::OtherDevice { what })
        }
    }
}

impl Device {
    /// Resets the card that `name` stands for (see [`DeviceName`]), and brings it and its ports up.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name.parse()?, &Options::default())
    }

    /// As [`Device::open`], with options.
    pub fn open_with(name: DeviceName, options: &Options) -> Result<Self> {
        match name {
            DeviceName::Pci(address) => Self::bring_up(Pci::open_vfio(address)?, options),
            #[cfg(feature = "model")]
            DeviceName::Model(card) => {
                crate::model::open(&crate::model::Fabric::live().add_card(card.spec()), options)
            }
            #[cfg(feature = "model")]
            DeviceName::Fabric { dir, card } => {
                crate::model::open(&crate::model::join(&dir, card.spec())?, options)
            }
        }
    }

    pub(crate) fn bring_up(pci: Arc<Pci>, options: &Options) -> Result<Self> {
        static DEVICES: AtomicU32 = AtomicU32::new(1);
        pci.memory.place(options);
        let card = family::bring_up(pci, options)?;
        let (firmware, commands) = (&card.firmware, &card.firmware.commands);
        let mut undo = firmware.undo();
        undo.keep(firmware.clone());
        let own_pd = firmware.pds.take().map(|pd| (pd.index, undo.keep(pd)))?.0;

        let eqs = Arc::new(CompletionEqs::new(firmware));
        let events = Eq::new(
            firmware,
            &card.dialect,
            own_pd,
            eqs.first_events(),
            EVENT_VECTOR,
            &routed_events(firmware),
            &mut undo,
        )?;
        let command_events = Eq::new(
            firmware,
            &card.dialect,
            own_pd,
            1,
            COMMAND_VECTOR,
            &[EventKind::COMMAND],
            &mut undo,
        )?;
        commands.end_in(Some(EqSet::of(command_events)));
        undo.push(|commands| {
            commands.end_in(None);
            Ok(())
        });
        commands.test_interrupt()?;
        firmware.pci.tracer.enter(Stage::Ports);
        let service = Service::start(firmware, events, options, &mut undo)?;

        let own = Arc::new(Hca {
            id: DEVICES.fetch_add(1, Ordering::Relaxed),
            info: DeviceInfo::query(firmware)?,
            firmware: card.firmware,
            dialect: card.dialect,
            service,
            own_pd,
            strict: options.strict,
            mad_ports: Vec::new(),
            psns: AtomicU32::new(0),
            eqs,
            _undo: undo,
        });
        Self::start_ports(&own, options)
    }

    fn start_ports(own: &Arc<Hca>, options: &Options) -> Result<Self> {
        let (firmware, mut undo) = (&own.firmware, own.undo());
        let mad_ports = mad::start_ports(own, &mut undo)?;
        firmware.pds.leave(u32::MAX);
        firmware.numbers(Object::Cq).leave(options.cqs);
        firmware.numbers(Object::Mpt).leave(options.regions);
        Ok(Self(Arc::new(Hca {
            info: DeviceInfo {
                limits: Limits::of(firmware),
                ..own.info.clone()
            },
            firmware: firmware.clone(),
            dialect: own.dialect.clone(),
            service: own.service.clone(),
            mad_ports,
            psns: AtomicU32::new(0),
            eqs: own.eqs.clone(),
            _undo: undo,
            ..**own
        })))
    }

    /// What the card is, and what it can hold.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// A port as it is now. Ports are numbered from 1.
    pub fn port(&self, number: u8) -> Result<Port> {
        Port::query(&self.0, number)
    }

    /// Makes a protection domain.
    pub fn create_pd(&self) -> Result<Pd> {
        Pd::new(&self.0)
    }

    /// Makes a completion queue that holds at least `depth` completions.
    pub fn create_cq(&self, depth: u32) -> Result<Cq> {
        Cq::new(&self.0, depth, None)
    }

    /// As [`Channel::create_cq`], but each notification is a call of `notify`, so it takes no
    /// descriptor.
    ///
    /// `notify` runs on any thread, under the driver's locks: it must not block, nor call the driver.
    pub fn create_cq_notifying(
        &self,
        depth: u32,
        notify: impl Fn(CqId) + Send + Sync + 'static,
    ) -> Result<Cq> {
        Cq::new(&self.0, depth, Some(Box::new(notify)))
    }

    /// Makes a channel, through which armed CQs say that they have completions.
    pub fn create_channel(&self) -> Result<Channel> {
        Inbox::new(&self.0)
    }

    /// Starts to collect asynchronous events. Each inbox gets every event from now on.
    pub fn events(&self) -> Result<Inbox<Event>> {
        Inbox::new(&self.0).inspect(|inbox| self.0.service.subscribe(inbox))
    }

    /// Waits until the ports have sent nothing for `quiet`, but no longer than `timeout`.
    ///
    /// It is for a program about to end with requests posted whose completions it will not see.
    pub fn linger(&self, quiet: Duration, timeout: Duration) -> Result<()> {
        let Hca {
            service,
            firmware,
            mad_ports,
            ..
        } = &*self.0;
        let sent = || -> Result<Vec<u32>> {
            let ports = mad_ports.iter();
            ports
                .map(|port| firmware.commands.port_counters(port.number))
                .map(|counters| Ok(counters?.sent_packets.get()))
                .collect()
        };
        let (deadline, mut before) = (service.deadline(timeout), sent()?);
        while service.deadline(Duration::ZERO) < deadline {
            service.wait(service.deadline(quiet).min(deadline), || false)?;
            // A model card's own thread may have had no turn meanwhile.
            service.idle();
            if std::mem::replace(&mut before, sent()?) == before {
                break;
            }
        }
        Ok(())
    }

    /// Shuts the card down, and reports what dropping it would keep quiet about: a failure of the
    /// card at any time, the end of the fabric that it joined, or that other handles still keep it open.
    pub fn close(self) -> Result<()> {
        let pci = self.0.firmware.pci.clone();
        Arc::try_unwrap(self.0)
            .map(drop)
            .map_err(|hca| Error::StillInUse {
                handles: Arc::strong_count(&hca) - 1,
            })?;
        pci.check().and_then(|()| pci.function.check_cables())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(self.info()).finish()
    }
}
