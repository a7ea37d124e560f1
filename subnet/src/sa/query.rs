//! An SA query: a record, a component mask that says which fields count, and selectors.

use uhca_ib_wire::Mtu;
use uhca_ib_wire::mad::{Attribute, Mad, PortInfo, Rate, sa, selector};

use super::SaResult;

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
    pub fn has(&self, fields: u64) -> bool {
        self.mask & fields == fields
    }

    /// Refuses a query by any field but these, rather than answer it wrongly.
    pub fn allow_only(self, fields: u64) -> SaResult<Self> {
        match self.mask & !fields {
            0 => Ok(self),
            _ => Err(sa::status::INVALID_REQUEST),
        }
    }

    /// The value of `field`, if it counts.
    pub fn get<T>(&self, field: u64, get: impl Fn(&A) -> T) -> Option<T> {
        self.has(field).then(|| get(&self.record))
    }

    /// Whether `other` has the same value in `field`, or that does not count.
    pub fn matches<T: PartialEq>(&self, other: &A, field: u64, get: impl Fn(&A) -> T) -> bool {
        !self.has(field) || get(&self.record) == get(other)
    }
}

/// A query's selector and value for an MTU, a rate or a packet lifetime.
#[derive(Clone, Copy)]
pub struct Selector<T>(Option<(u8, T)>);

impl<T: Ord + Copy> Selector<T> {
    /// From the selector and the value, each if it counts. A value alone is meant exactly.
    pub fn new(selector: Option<u8>, value: Option<Option<T>>) -> SaResult<Self> {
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

/// The MTU and rate of a port, a path or a group.
#[derive(Clone, Copy)]
pub struct MtuRate {
    pub mtu: Mtu,
    pub rate: Rate,
}

impl MtuRate {
    pub fn of(port: PortInfo) -> Self {
        Self {
            mtu: Mtu::from_code(port.mtu()).unwrap_or(Mtu::B256),
            rate: port.rate(),
        }
    }

    pub fn min(self, other: Self) -> Self {
        Self {
            mtu: self.mtu.min(other.mtu),
            rate: self.rate.min(other.rate),
        }
    }

    pub fn covers(self, other: Self) -> bool {
        self.mtu >= other.mtu && self.rate >= other.rate
    }
}

/// What a query asks of a [`MtuRate`].
#[derive(Clone, Copy)]
pub struct MtuRateSelector {
    pub mtu: Selector<Mtu>,
    pub rate: Selector<Rate>,
}

impl MtuRateSelector {
    pub fn admits(self, mtu_rate: MtuRate) -> bool {
        self.mtu.admits(mtu_rate.mtu) && self.rate.admits(mtu_rate.rate)
    }

    /// The largest MTU and rate that it admits: within `usual` where that can be, and always within
    /// `limit`.
    pub fn best(self, usual: MtuRate, limit: MtuRate) -> Option<MtuRate> {
        let within = [usual, limit];
        Some(MtuRate {
            mtu: (within.iter()).find_map(|most| self.mtu.largest(Mtu::ALL, most.mtu))?,
            rate: (within.iter()).find_map(|most| self.rate.largest(Rate::all(), most.rate))?,
        })
    }
}

/// Paths and groups have the same fields for MTU, rate and lifetime, in different places.
macro_rules! has_mtu_rate {
    ($($record:ident)*) => {$(
        impl Query<uhca_ib_wire::mad::$record> {
            pub fn selector(&self) -> SaResult<MtuRateSelector> {
                use uhca_ib_wire::mad::$record as Record;
                Ok(MtuRateSelector {
                    mtu: Selector::new(
                        self.get(Record::BY_MTU_SELECTOR, Record::mtu_selector),
                        self.get(Record::BY_MTU, |record| Mtu::from_code(record.mtu())),
                    )?,
                    rate: Selector::new(
                        self.get(Record::BY_RATE_SELECTOR, Record::rate_selector),
                        self.get(Record::BY_RATE, |record| Rate::from_code(record.rate())),
                    )?,
                })
            }
        }

        impl HasMtuRate for uhca_ib_wire::mad::$record {
            fn set_exactly(&mut self, mtu_rate: MtuRate, life: u8) {
                self.set_mtu_selector(selector::EXACTLY);
                self.set_mtu(mtu_rate.mtu.code());
                self.set_rate_selector(selector::EXACTLY);
                self.set_rate(mtu_rate.rate.code());
                self.set_life_selector(selector::EXACTLY);
                self.set_life(life);
            }
        }
    )*};
}

/// A record with an MTU, a rate and a packet lifetime.
pub trait HasMtuRate {
    fn set_exactly(&mut self, mtu_rate: MtuRate, life: u8);
}

has_mtu_rate!(PathRecord McMemberRecord);
