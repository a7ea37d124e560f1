//! Moving a card to `vfio-pci`, and back to where it was.
//!
//! Where it was is noted under `/run`, which a reboot clears along with the binding itself. The note
//! is written first and removed last, so `unbind` also mends a run that was killed half-way.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use uhca::PciAddress;
use uhca::host::PciFunction;

use super::action::{Action, User};
use super::{Host, MAPPINGS, VFIO, text_of};
use crate::output::remark;

/// It cannot take a card from a verbs program, so unbinding it waits, beyond the reach of any signal.
const PATIENT_DRIVER: &str = "ib_mthca";

/// How a card was before it was bound.
#[derive(Serialize, Deserialize)]
struct Former {
    driver: Option<String>,
    /// The one driver that the kernel was told to give it, if any.
    driver_override: Option<String>,
}

pub struct Handover<'a> {
    pub host: &'a Host,
    pub address: PciAddress,
    /// Takes an action, or in a dry run only notes it.
    pub act: &'a mut dyn FnMut(&Action) -> Result<()>,
}

impl Handover<'_> {
    pub fn bind(&mut self, user: Option<&User>, force: bool) -> Result<()> {
        let card = self.card()?;
        card.card()?;
        card.check_platform()?;
        let file = self.host.group_file(card.viable_group()?);
        let gift = user.cloned().map(|user| Action::Give(file, user));
        if card.is_bound() {
            return self.equip(gift);
        }
        self.check_unused(&card, force)?;

        let former = match self.recall()? {
            // A run that was cut short has left it without the driver that it had.
            Some(former) if card.driver.is_none() => former,
            _ => Former {
                driver: card.driver.clone(),
                driver_override: self.driver_override().filter(|driver| driver != VFIO),
            },
        };
        let address = self.address;
        let Err(error) = self.move_to_vfio(&card, &former, gift) else {
            return Ok(());
        };
        match self.put_back(&former) {
            Ok(()) => bail!("{error:#}; {address} is as it was, and `dmesg` may say more"),
            Err(again) => bail!(
                "{error:#}; putting the card back failed too: {again:#}; `uhca unbind {address}` \
                 tries again"
            ),
        }
    }

    pub fn unbind(&mut self) -> Result<()> {
        let (card, address) = (self.card()?, self.address);
        if card.is_bound() {
            // A guest's disk or network may be what another maker's device is bound for.
            ensure!(
                self.host.sysfs().mellanox().contains(&card),
                "{address} is no Mellanox card; `uhca list` shows those"
            );
            // The kernel would make us wait, beyond the reach of any signal, until it is closed.
            if let Ok(group) = card.iommu_group()
                && let Some(owner) = self.host.owner_of(group)
            {
                bail!("{address} is in use: {owner}; stop that first");
            }
        }
        match self.recall()? {
            Some(former) => self.put_back(&former).map_err(|error| {
                anyhow!("{error:#}; `dmesg` may say why, and `uhca unbind {address}` tries again")
            }),
            // Somebody else bound it, so the kernel chooses as it does at boot.
            None if card.is_bound() => {
                self.set_override("")?;
                self.detach(VFIO)?;
                self.tell(self.host.path("sys/bus/pci/drivers_probe"))
            }
            None => Ok(()),
        }
    }

    fn check_unused(&self, card: &PciFunction, force: bool) -> Result<()> {
        let address = self.address;
        if card.driver.as_deref() == Some(PATIENT_DRIVER) {
            let programs = self.host.verbs_programs(address).join(", ");
            ensure!(
                programs.is_empty(),
                "{address} is in use: {programs}; stop that, as {PATIENT_DRIVER} would wait for it \
                 to end, even with --force"
            );
        }
        let users = self.host.users_of(address).join(", ");
        ensure!(
            force || users.is_empty(),
            "{address} is in use: {users}; stop that, or give --force to cut it off"
        );
        Ok(())
    }

    fn move_to_vfio(
        &mut self,
        card: &PciFunction,
        former: &Former,
        gift: Option<Action>,
    ) -> Result<()> {
        self.take(Action::Save(self.note(), serde_json::to_string(former)?))?;
        self.load(VFIO)?;
        self.set_override(VFIO)?;
        if let Some(driver) = &card.driver {
            self.detach(driver)?;
        }
        self.attach(VFIO)?;
        self.equip(gift)
    }

    /// Goes by how the card is now, so it can start from any point of a bind or an unbind.
    fn put_back(&mut self, former: &Former) -> Result<()> {
        let card = self.card()?;
        let mut now = self.driver_override();
        // If it is on another driver, it has not left or somebody has put it there.
        if card.is_bound() || card.driver.is_none() {
            if now.take().is_some() {
                self.set_override("")?;
            }
            if card.is_bound() {
                self.detach(VFIO)?;
            }
            if let Some(driver) = &former.driver {
                self.load(driver)?;
                self.attach(driver)?;
            }
        }
        if now != former.driver_override {
            self.set_override(former.driver_override.as_deref().unwrap_or_default())?;
        }
        self.take(Action::Remove(self.note()))
    }

    fn card(&self) -> Result<PciFunction> {
        Ok(self.host.sysfs().function(self.address)?)
    }

    fn note(&self) -> PathBuf {
        self.host.path(&format!("run/uhca/{}.json", self.address))
    }

    fn recall(&self) -> Result<Option<Former>> {
        let former = match fs::read(self.note()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        former.map(Some).map_err(|cause| {
            anyhow!(
                "cannot read {}, which says what driver the card had: {cause}; remove it, and the \
                 kernel will choose one",
                self.note().display()
            )
        })
    }

    fn take(&mut self, action: Action) -> Result<()> {
        (self.act)(&action).with_context(|| format!("`{action}` failed"))
    }

    fn load(&mut self, driver: &str) -> Result<()> {
        if self.host.driver_folder(driver).exists() {
            return Ok(());
        }
        self.take(Action::Load(driver.into()))
    }

    /// Gives a bound card to its user, and raises VFIO's limit of 65,535 mappings, of which each region
    /// of a program's own memory takes one. That comes last, as nothing takes it back.
    fn equip(&mut self, gift: Option<Action>) -> Result<()> {
        gift.map_or(Ok(()), |gift| self.take(gift))?;
        let Some((file, limit)) = self.host.low_mapping_limit() else {
            return Ok(());
        };
        if let Err(error) = self.take(Action::Tell(file, MAPPINGS.to_string())) {
            remark(&format!(
                "{error:#}; the card is bound, but a program can register only {limit} regions"
            ));
        }
        Ok(())
    }

    fn override_file(&self) -> PathBuf {
        self.host.card_folder(self.address).join("driver_override")
    }

    fn driver_override(&self) -> Option<String> {
        Some(text_of(&self.override_file())).filter(|text| !["", "(null)"].contains(&text.as_str()))
    }

    /// An empty line clears it.
    fn set_override(&mut self, driver: &str) -> Result<()> {
        self.take(Action::Tell(self.override_file(), driver.into()))
    }

    /// Writes the card's address to `file`.
    fn tell(&mut self, file: PathBuf) -> Result<()> {
        self.take(Action::Tell(file, self.address.to_string()))
    }

    fn detach(&mut self, driver: &str) -> Result<()> {
        self.tell(self.host.driver_folder(driver).join("unbind"))
    }

    fn attach(&mut self, driver: &str) -> Result<()> {
        // A driver that has just been loaded takes the free cards that it knows.
        if self.card()?.driver.as_deref() == Some(driver) {
            return Ok(());
        }
        self.tell(self.host.driver_folder(driver).join("bind"))
    }
}

#[cfg(test)]
mod tests;
