//! Takes out of a trace what two right drivers need not agree on: addresses, and objects' numbers.
//!
//! A number gives way to the place of its object among those of its class that the tour made, and
//! an address in a region to its offset there. So a field that names the wrong object still shows.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use uhca_fw_cmds::Family;
use uhca_fw_cmds::command::{Contents, Signature};
use uhca_fw_cmds::context::{Mpt, QpContext};
use uhca_fw_cmds::hcr::{Hcr, Opcode};
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::trace::Kind;
use uhca_ib_wire::Lid;

use super::raw::TraceItem;

/// A region of this size opens the tour and closes it.
const MARKER_BYTES: u64 = 0x5eed;
/// A region of this size is the first in a new domain, whose number may have been another's.
const NEW_PD: u64 = 0x5eee;
/// The most objects of a class that one call makes.
const NAMES_A_CALL: u64 = 8;
/// Stands for any object that a driver made for itself. The tour's are numbered from the next.
const OWN: u64 = 1;
/// What a driver sends whenever it sees fit, even about the tour's objects.
const UNPROMPTED: [Opcode; 7] = [
    Opcode::MGID_HASH,
    Opcode::READ_MGM,
    Opcode::WRITE_MGM,
    Opcode::MAP_ICM,
    Opcode::UNMAP_ICM,
    Opcode::MAD_IFC,
    Opcode::QUERY_QP,
];

/// Something that a card was given, normalised.
pub struct Entry {
    /// What it is, as `differences.txt` has it.
    pub title: String,
    pub phase: Phase,
    pub item: TraceItem,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    BringUp,
    /// A call of the tour caused it, so the other driver must have its counterpart at the same place.
    Tour,
    /// The driver's own business during the tour.
    DuringTour,
    Shutdown,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Class {
    Qp,
    Cq,
    Srq,
    Eq,
    Region,
    Pd,
    Uar,
    Lid,
}

/// What becomes of a field.
enum Treatment {
    Keep,
    /// Only these bits stay.
    Mask(u64),
    /// What stays is whether there is one, and so many low bits.
    Address(u32),
    Number(Class),
    Key,
    /// An address in the region that the same segment names.
    Offset,
}

#[derive(Clone, Default)]
pub struct Normaliser {
    is_touring: bool,
    names: HashMap<(Class, u64), u64>,
    made: HashMap<Class, u64>,
    last_domain_before_call: u64,
    /// Each region's key field and start, by its index.
    regions: HashMap<u64, (u32, u64)>,
    log_regions: u64,
    /// Which special QP each number is.
    special: HashMap<u64, u8>,
}

pub fn normalise(trace: &[TraceItem]) -> Result<Vec<Entry>> {
    let (mut normaliser, mut entries) = (Normaliser::default(), Vec::new());
    let (mut phase, mut marker_region) = (Phase::BringUp, None);
    for item in trace {
        let call = item.call().map(|call| (call.control.opcode, call.modifier));
        if let Some(index) = opens_tour(item) {
            (phase, marker_region) = (Phase::DuringTour, Some((Opcode::HW2SW_MPT, index)));
        }
        normaliser.is_touring = phase == Phase::DuringTour;
        entries.push(normaliser.take(item, phase));
        if call.is_some() && call == marker_region {
            phase = Phase::Shutdown;
        }
    }
    ensure!(phase == Phase::Shutdown, "the trace has no whole tour");
    Ok(entries)
}

/// The index of the region that opens a tour, if this makes one.
pub fn opens_tour(item: &TraceItem) -> Option<u32> {
    let call = (item.call()).filter(|call| call.control.opcode == Opcode::SW2HW_MPT)?;
    (item.field("Mpt.length") == Some(MARKER_BYTES)).then_some(call.modifier)
}

/// The class of the object that a command's modifier, or another item, is about.
fn class_of(item: &TraceItem) -> Option<Class> {
    let Some(call) = item.call() else {
        return Some(match item.kind {
            Kind::Record(RecordKind::CQ_ARM | RecordKind::CQ_CONSUMER) => Class::Cq,
            Kind::Record(RecordKind::SRQ) | Kind::SharedReceive => Class::Srq,
            Kind::EqDoorbell | Kind::EqArm => Class::Eq,
            Kind::ArmDoorbell => Class::Cq,
            _ => Class::Qp,
        });
    };
    match format!("{:?}", call.control.opcode).rsplit_once('_')? {
        ("CONF_SPECIAL", _) => None,
        (_, "QP") => Some(Class::Qp),
        (_, "CQ") => Some(Class::Cq),
        (_, "SRQ") => Some(Class::Srq),
        (_, "EQ") => Some(Class::Eq),
        (_, "MPT") => Some(Class::Region),
        _ => None,
    }
}

/// That object's number.
fn number_of(item: &TraceItem) -> u64 {
    let named = match item.kind {
        Kind::Command => item
            .call()
            .map(|call| QpContext::number(call.modifier).into()),
        Kind::SendDoorbell => item.field("SendDoorbell.qpn"),
        Kind::BlueFlame => item.field("Extent.qpn"),
        Kind::ArmDoorbell => item.field("ArmDoorbell.cq"),
        _ => None,
    };
    named.unwrap_or(item.object.into())
}

fn title_of(item: &TraceItem) -> String {
    match (item.call(), item.kind) {
        (Some(call), _) => format!("{:?}", call.control.opcode),
        (_, Kind::Send(service, opcode)) => format!("{service:?}-{opcode:?}"),
        (_, Kind::Record(kind)) => format!("{kind:?}-record"),
        (_, kind) => format!("{kind:?}"),
    }
}

impl Normaliser {
    /// One that knows the objects which a driver made for itself in `bring_up`.
    pub fn after(bring_up: &[TraceItem]) -> Self {
        let mut normaliser = Self::default();
        for item in bring_up {
            normaliser.learn(item, class_of(item), number_of(item));
        }
        normaliser
    }

    /// Begins a tour that makes QPs with these numbers, and may name them while they are in reset.
    pub fn begin_tour(&mut self, qpns: &[u64]) {
        self.is_touring = true;
        for &qpn in qpns {
            let name = self.next(Class::Qp);
            self.names.insert((Class::Qp, qpn), name);
        }
    }

    /// Names objects after this call, so that one which only one stack makes shifts no later name.
    pub fn begin_call(&mut self, number: usize) {
        self.last_domain_before_call = self.made.get(&Class::Pd).copied().unwrap_or(OWN);
        for class in [Class::Region, Class::Cq, Class::Srq] {
            self.made.insert(class, number as u64 * NAMES_A_CALL);
        }
    }

    /// Forgets the domains that this call was the first to name.
    pub fn forget_new_domains(&mut self) {
        let last = self.last_domain_before_call;
        (self.names).retain(|(class, _), name| *class != Class::Pd || *name <= last);
        self.made.insert(Class::Pd, last);
    }

    pub fn take(&mut self, item: &TraceItem, phase: Phase) -> Entry {
        let (class, number) = (class_of(item), number_of(item));
        let opcode = item.call().map(|call| call.control.opcode);
        self.learn(item, class, number);
        let name = class.and_then(|class| self.names.get(&(class, number)).copied());
        let is_tours = self.is_touring
            && name != Some(OWN)
            && class != Some(Class::Eq)
            && opcode.is_none_or(|opcode| !UNPROMPTED.contains(&opcode));

        let (mut result, fields) = (item.clone(), item.fields());
        for (field, bits) in &fields {
            let value = item.read(bits.clone());
            let value = match treatment(item, field, is_tours) {
                Treatment::Keep => continue,
                Treatment::Mask(mask) => value & mask,
                Treatment::Address(low) => (u64::from(value != 0) << low) | (value % (1 << low)),
                Treatment::Number(class) => self.name(class, value, is_tours),
                Treatment::Key if field == "Mpt.key" => self.key(value as u32),
                Treatment::Key => self.key(Mpt::key_field(value as u32)),
                Treatment::Offset => {
                    let is_key = |name: &str| name.ends_with("key") && name != "BindSegment.rkey";
                    let keys = fields.iter().filter(|(name, _)| is_key(name));
                    let nearest = keys.min_by_key(|(_, key)| key.start.abs_diff(bits.start));
                    let key = nearest.map_or(0, |(_, key)| item.read(key.clone()) as u32);
                    let region = self.regions.get(&self.index(Mpt::key_field(key)));
                    value.wrapping_sub(region.map_or(0, |region| region.1))
                }
            };
            result.write(bits.clone(), value);
        }
        result.object = name.map_or(0, |name| if is_tours { name } else { OWN }) as u32;

        let owner = match (self.special.get(&number), class) {
            (Some(special), Some(Class::Qp)) => format!("QP{special} "),
            (_, Some(Class::Cq | Class::Region)) if !is_tours => "own ".into(),
            _ => String::new(),
        };
        let variant = match item.call().map(|call| call.control.variant) {
            Some(variant @ 1..) if !is_tours => format!("/{variant}"),
            _ => String::new(),
        };
        Entry {
            title: owner + &title_of(item) + &variant,
            phase: if is_tours { Phase::Tour } else { phase },
            item: result,
        }
    }

    /// Notes the object that a command makes.
    fn learn(&mut self, item: &TraceItem, class: Option<Class>, number: u64) {
        let Some(Hcr { control, .. }) = item.call() else {
            return;
        };
        let field = |name: &str| item.field(name).unwrap_or(0);
        let is_new = match control.opcode {
            Opcode::INIT_HCA => return self.log_regions = field("InitHca.log_mpts"),
            Opcode::CONF_SPECIAL_QP if number != 0 => {
                let kinds: &[u8] = match item.family {
                    Family::Mthca => &[control.variant; 2],
                    Family::Mlx4 => &[0, 0, 1, 1],
                };
                return self.special.extend((number..).zip(kinds.iter().copied()));
            }
            Opcode::SW2HW_MPT => {
                let region = (field("Mpt.key") as u32, field("Mpt.start"));
                self.regions.insert(number, region);
                if field("Mpt.length") == NEW_PD {
                    self.names.remove(&(Class::Pd, field("Mpt.pd")));
                }
                true
            }
            Opcode::RST2INIT_QP => !self.names.contains_key(&(Class::Qp, number)),
            Opcode::SW2HW_CQ | Opcode::SW2HW_SRQ | Opcode::SW2HW_EQ => true,
            _ => false,
        };
        if let Some(class) = class.filter(|_| is_new) {
            let name = if self.is_touring {
                self.next(class)
            } else {
                OWN
            };
            self.names.insert((class, number), name);
        }
    }

    fn next(&mut self, class: Class) -> u64 {
        let last = self.made.entry(class).or_insert(OWN);
        *last += 1;
        *last
    }

    /// A number that stands for no object stays. No command makes a domain, UAR or LID, so those
    /// are numbered as they first appear.
    fn name(&mut self, class: Class, number: u64, is_tours: bool) -> u64 {
        let is_group = class == Class::Lid && number > Lid::LAST_UNICAST.0.into();
        if matches!(class, Class::Pd | Class::Uar | Class::Lid) && number != 0 && !is_group {
            if !is_tours {
                return OWN;
            }
            if !self.names.contains_key(&(class, number)) {
                let name = self.next(class);
                self.names.insert((class, number), name);
            }
        }
        self.names
            .get(&(class, number))
            .map_or(number, |name| *name)
    }

    fn index(&self, key_field: u32) -> u64 {
        u64::from(key_field) % (1 << self.log_regions)
    }

    /// The region's name, and above it how far a window's tag has moved on.
    fn key(&self, field: u32) -> u64 {
        let (index, key) = (self.index(field), Mpt::request_key(field));
        match self
            .regions
            .get(&index)
            .map(|region| Mpt::request_key(region.0))
        {
            Some(first) if (key ^ first) & !Mpt::MAX_TAG == 0 => {
                let moved = key.wrapping_sub(first) & Mpt::MAX_TAG;
                self.names[&(Class::Region, index)] | u64::from(moved) << 16
            }
            _ => key.into(),
        }
    }
}

fn treatment(item: &TraceItem, field: &str, is_tours: bool) -> Treatment {
    use Treatment::{Address, Keep, Key, Mask, Number, Offset};
    let (shape, _) = field.split_once('.').unwrap_or_default();
    let (_, last) = field.rsplit_once('.').unwrap_or_default();
    let is_mthca = item.family == Family::Mthca;
    match (shape, last) {
        ("Hcr", _) => item
            .call()
            .map_or(Keep, |call| of_register(item, call, last)),
        (_, "number" | "queue") => class_of(item).map_or(Keep, Number),
        (_, "qpn" | "peer" | "destination") => Number(Class::Qp),
        (_, "cq" | "send_cq" | "receive_cq") => Number(Class::Cq),
        (_, "srq") => Number(Class::Srq),
        ("CqContext", "eq" | "error_eq") => Number(Class::Eq),
        (_, "pd") => Number(Class::Pd),
        (_, "uar") => Number(Class::Uar),
        (_, "dlid" | "slid") => Number(Class::Lid),
        (_, "key" | "lkey" | "rkey") => Key,
        ("SendFlags", "immediate") if title_of(item).ends_with("SEND_INVALIDATE") => Key,
        (_, "address") if is_tours => Offset,

        // Where memory lies, and so the size of the pages that it can be cut into.
        (_, "address" | "start") => Address(0),
        (_, "translation") => Address(if is_mthca { 6 } else { 3 }),
        (_, "responder_entries") => Address(5),
        // Bit 14 tells the two ends of a UAR's records apart.
        _ if last.ends_with("record") && is_mthca => Mask(1 << 14),
        _ if last.ends_with("record") => Address(if shape == "CqContext" { 3 } else { 2 }),
        ("MapEntry", "icm_address") if title_of(item) == "MAP_ICM" => Mask(0xfff),
        (_, "page" | "log_page" | "log_pages") if shape != "StaticConfig" => Mask(0),
        ("InitHca", _) if last.ends_with("_base") => Mask(0),

        // How far a driver's own queues have come depends on when things happened.
        ("Link", _) if !is_tours && item.kind != Kind::Receive => Mask(0),
        ("Bth", "psn") | ("Mad", "received") => Mask(0),
        (_, "consumer" | "index" | "sequence" | "count" | "first" | "odd_lap" | "next")
            if !is_tours =>
        {
            Mask(0)
        }
        _ => Keep,
    }
}

fn of_register(item: &TraceItem, call: Hcr, field: &str) -> Treatment {
    let input = Signature::of(item.family, call.control).input;
    match (field, call.control.opcode, input) {
        ("token", ..) if call.control.event => Treatment::Mask(0),
        ("toggle", ..) if item.family == Family::Mlx4 => Treatment::Mask(0),
        ("input", Opcode::SET_ICM_SIZE | Opcode::UNMAP_ICM, _) => Treatment::Mask(0xfff),
        ("input", _, Contents::Immediate | Contents::Nothing) => Treatment::Keep,
        ("input" | "output", ..) => Treatment::Address(12),
        ("modifier", Opcode::UNMAP_ICM, _) | ("modifier", _, Contents::MapList) => {
            Treatment::Address(0)
        }
        ("modifier", Opcode::CONF_SPECIAL_QP, _) => Treatment::Address(1),
        // The number goes to the entry's `object`. The flags above it stay.
        ("modifier", ..) if class_of(item).is_some() => {
            Treatment::Mask((!QpContext::number(u32::MAX)).into())
        }
        _ => Treatment::Keep,
    }
}
