//! The words that name a device.

use std::fmt;
#[cfg(feature = "model")]
use std::path::PathBuf;
use std::str::FromStr;

use crate::host::{PciFunction, Sysfs};
use crate::{Error, PciAddress, Result};

/// A device, as `-d`, `UHCA_DEVICE` and [`Device::open`](crate::Device::open) name it.
///
/// Surrounding blanks do not matter, nor does letter case outside a directory's name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceName {
    /// `0000:03:00.0` or `03:00.0`: a card that is bound to `vfio-pci`.
    Pci(PciAddress),
    /// `model:CARD`, or `model` for a ConnectX-3: a card on a new, private model fabric.
    #[cfg(feature = "model")]
    Model(ModelCard),
    /// `fabric:DIR:CARD`, or `fabric:DIR` for a ConnectX-3: a model card in this process, cabled to
    /// `uhca fabric --dir DIR`. DIR may hold colons: only a card's name at the end is taken as one.
    #[cfg(feature = "model")]
    Fabric {
        /// The fabric's directory.
        dir: PathBuf,
        /// The card.
        card: ModelCard,
    },
}

/// The name of a card that there is a model of: `sinai`, `arbel`, `connectx2` or, by default,
/// `connectx3`.
#[cfg(feature = "model")]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelCard(&'static str);

#[cfg(feature = "model")]
impl ModelCard {
    /// The card with this name, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        crate::model::CardSpec::named(name).map(|card| Self(card.name))
    }

    /// Its name, in lower case.
    pub fn name(&self) -> &'static str {
        self.0
    }

    /// What it is made of.
    pub fn spec(&self) -> crate::model::CardSpec {
        crate::model::CardSpec::named(self.0).expect("it was made from a card's name")
    }
}

#[cfg(feature = "model")]
impl Default for ModelCard {
    fn default() -> Self {
        Self("connectx3")
    }
}

impl DeviceName {
    /// The device to use when none is given: the one supported card that is bound to `vfio-pci`,
    /// or `model` if the host has no supported card at all, and no other Mellanox card is bound.
    pub fn choose() -> Result<Self> {
        let (cards, others): (Vec<_>, Vec<_>) =
            (Sysfs::host().mellanox().into_iter()).partition(|function| function.card().is_ok());
        let bound: Vec<&PciFunction> = cards.iter().filter(|card| card.is_bound()).collect();
        let why = match bound[..] {
            [only] => return Ok(Self::Pci(only.address)),
            [] if cards.is_empty() => {
                // Whoever bound it meant to use it, and opening it says why they cannot.
                let near_miss = others.iter().find(|other| other.is_bound());
                return near_miss
                    .map_or_else(|| "model".parse(), |other| Ok(Self::Pci(other.address)));
            }
            [] => "no card is bound to vfio-pci",
            _ => "several cards are bound to vfio-pci",
        };
        let describe = |card: &PciFunction| {
            let driver = card.driver.as_deref().unwrap_or("no driver");
            format!("{} (on {driver})", card.address)
        };
        let model = cfg!(feature = "model").then(|| "model".into());
        Err(Error::NoDefaultDevice {
            why,
            choices: cards.iter().map(describe).chain(model).collect(),
        })
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        #[cfg(feature = "model")]
        if let Some(name) = model_name(given) {
            return Ok(name);
        }
        given
            .parse()
            .map(Self::Pci)
            .map_err(|_| Error::UnknownDevice {
                given: given.into(),
            })
    }
}

#[cfg(feature = "model")]
fn model_name(given: &str) -> Option<DeviceName> {
    let (kind, rest) = match given.split_once(':') {
        Some((kind, rest)) => (kind, Some(rest)),
        None => (given, None),
    };
    match (kind.trim().to_ascii_lowercase().as_str(), rest) {
        ("model", None) => Some(DeviceName::Model(ModelCard::default())),
        ("model", Some(card)) => ModelCard::named(card).map(DeviceName::Model),
        ("fabric", Some(rest)) => {
            let named = (rest.rsplit_once(':'))
                .and_then(|(dir, card)| Some((dir, ModelCard::named(card)?)));
            let (dir, card) = named.unwrap_or((rest, ModelCard::default()));
            let dir = Some(dir.trim()).filter(|dir| !dir.is_empty())?.into();
            Some(DeviceName::Fabric { dir, card })
        }
        _ => None,
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(address) => address.fmt(f),
            #[cfg(feature = "model")]
            Self::Model(card) => write!(f, "model:{}", card.name()),
            #[cfg(feature = "model")]
            Self::Fabric { dir, card } => write!(f, "fabric:{}:{}", dir.display(), card.name()),
        }
    }
}

/// The rest of the advice for a word that names no device.
pub(crate) fn model_hint() -> String {
    #[cfg(feature = "model")]
    {
        let cards: Vec<&str> = crate::model::CardSpec::all()
            .map(|card| card.name)
            .collect();
        format!(
            ", `model`, `model:CARD`, `fabric:DIR` or `fabric:DIR:CARD`, where CARD is one of {}",
            cards.join(", ")
        )
    }
    #[cfg(not(feature = "model"))]
    " (model cards need the feature `model`)".into()
}
