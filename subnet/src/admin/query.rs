//! A record of which only some fields count.

use uhca_ib_wire::Mtu;
use uhca_ib_wire::mad::{Attribute, Mad, PortInfo, Rate, sa, selector};

use super::Answer;

#[derive(Clone, Copy)]
pub struct Query<A> {
    pub record: A,
    mask: u64,
}

impl<A: Attribute> Query<A> {
    pub fn of(request: &Mad) -> Self {
        Self {
            record: request.value(),
            mask: request.sa().mask.get(),
        }
    }

    /// Whether all of `fields` count.
    pub fn names(&self, fields: u64) -> bool {
        self.mask & fields == fields
    }

    /// Refuses a query by any field but these, rather than answer it wrongly.
    pub fn only_by(self, fields: u64) -> Answer<Self> {
        match self.mask & !fields {
            0 => Ok(self),
            _ => Err(sa::status::INVALID_REQUEST),
        }
    }

    /// The value of `field`, if it counts.
    pub fn wants<T>(&self, field: u64, get: impl Fn(&A) -> T) -> Option<T> {
        self.names(field).then(|| get(&self.record))
    }

    /// Whether `other` has the same value in `field`, or that does not count.
    pub fn agrees<T: PartialEq>(&self, other: &A, field: u64, get: impl Fn(&A) -> T) -> bool {
        !self.names(field) || get(&self.record) == get(other)
    }
}

/// What a query asks of an MTU, a rate or a packet's life.
#[derive(Clone, Copy)]
pub struct Bound<T>(Option<(u8, T)>);

impl<T: Ord + Copy> Bound<T> {
    /// From the selector and the value, each if it counts. A value alone is meant exactly.
    pub fn new(selector: Option<u8>, value: Option<Option<T>>) -> Answer<Self> {
        match (selector.unwrap_or(selector::EXACTLY), value) {
            (selector::BEST, _) | (_, None) => Ok(Self(None)),
            (selector, Some(Some(value))) => Ok(Self(Some((selector, value)))),
            (_, Some(None)) => Err(sa::status::INVALID_REQUEST),
        }
    }

    pub fn admits(self, value: T) -> bool {
        match self.0 {
            None => true,
            Some((selector::GREATER, bound)) => value > bound,
            Some((selector::LESS, bound)) => value < bound,
            Some((_, bound)) => value == bound,
        }
    }

    /// The largest of `values` that it admits, up to `limit`.
    pub fn largest(self, values: impl IntoIterator<Item = T>, limit: T) -> Option<T> {
        let possible = values.into_iter().filter(|&value| value <= limit);
        possible.filter(|&value| self.admits(value)).max()
    }
}

/// What a port, a path or a group can carry.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub mtu: Mtu,
    pub rate: Rate,
}

impl Capacity {
    pub fn of(port: PortInfo) -> Self {
        Self {
            mtu: Mtu::from_code(port.mtu()).unwrap_or(Mtu::B256),
            rate: port.rate(),
        }
    }

    /// What both can carry.
    pub fn shared_with(self, other: Self) -> Self {
        Self {
            mtu: self.mtu.min(other.mtu),
            rate: self.rate.min(other.rate),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.mtu >= other.mtu && self.rate >= other.rate
    }
}

/// What a query asks of a [`Capacity`].
#[derive(Clone, Copy)]
pub struct Demand {
    pub mtu: Bound<Mtu>,
    pub rate: Bound<Rate>,
}

impl Demand {
    pub fn admits(self, capacity: Capacity) -> bool {
        self.mtu.admits(capacity.mtu) && self.rate.admits(capacity.rate)
    }

    /// The most that meets it: within `usual` where that can be, and always within `limit`.
    pub fn best(self, usual: Capacity, limit: Capacity) -> Option<Capacity> {
        let within = [usual, limit];
        Some(Capacity {
            mtu: (within.iter()).find_map(|most| self.mtu.largest(Mtu::ALL, most.mtu))?,
            rate: (within.iter()).find_map(|most| self.rate.largest(Rate::all(), most.rate))?,
        })
    }
}

/// Paths and groups have the same fields for their capacity and life, in different places.
macro_rules! carriers {
    ($($record:ident)*) => {$(
        impl Query<uhca_ib_wire::mad::$record> {
            pub fn demand(&self) -> Answer<Demand> {
                use uhca_ib_wire::mad::$record as Record;
                Ok(Demand {
                    mtu: Bound::new(
                        self.wants(Record::BY_MTU_SELECTOR, Record::mtu_selector),
                        self.wants(Record::BY_MTU, |record| Mtu::from_code(record.mtu())),
                    )?,
                    rate: Bound::new(
                        self.wants(Record::BY_RATE_SELECTOR, Record::rate_selector),
                        self.wants(Record::BY_RATE, |record| Rate::from_code(record.rate())),
                    )?,
                })
            }
        }

        impl Carrier for uhca_ib_wire::mad::$record {
            fn state_exactly(&mut self, capacity: Capacity, life: u8) {
                self.set_mtu_selector(selector::EXACTLY);
                self.set_mtu(capacity.mtu.code());
                self.set_rate_selector(selector::EXACTLY);
                self.set_rate(capacity.rate.code());
                self.set_life_selector(selector::EXACTLY);
                self.set_life(life);
            }
        }
    )*};
}

/// A record that says what can be carried, and for how long.
pub trait Carrier {
    fn state_exactly(&mut self, capacity: Capacity, life: u8);
}

carriers!(PathRecord McMemberRecord);
