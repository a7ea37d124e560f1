//! What sysfs says of PCI functions, and so why VFIO refuses one.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use vfio_ioctls::VfioError;

use super::{HostError, PciAddress};

/// The base class and subclass of a PCI-to-PCI bridge.
const BRIDGE_CLASS: u32 = 0x0604;

/// What a PCI function is, and which driver has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PciIdentity {
    pub vendor: u16,
    pub device: u16,
    pub driver: Option<String>,
}

pub(super) struct Sysfs {
    devices: PathBuf,
}

impl Sysfs {
    pub fn host() -> Self {
        Self {
            devices: "/sys/bus/pci/devices".into(),
        }
    }

    pub fn folder(&self, address: PciAddress) -> PathBuf {
        self.devices.join(address.to_string())
    }

    pub fn identify(&self, address: PciAddress) -> Result<PciIdentity, HostError> {
        let folder = self.folder(address);
        let id = |name| {
            let id = read_hex(&folder.join(name)).and_then(|id| id.try_into().ok());
            id.ok_or(HostError::NoDevice { address })
        };
        Ok(PciIdentity {
            vendor: id("vendor")?,
            device: id("device")?,
            driver: link_name(&folder.join("driver")),
        })
    }

    pub fn list(&self) -> Vec<(PciAddress, PciIdentity)> {
        let mut functions: Vec<_> = entries(&self.devices)
            .filter_map(|name| name.parse().ok())
            .filter_map(|address| Some((address, self.identify(address).ok()?)))
            .collect();
        functions.sort_by_key(|&(address, _)| address);
        functions
    }

    /// The IOMMU group of a function that is ready for VFIO.
    pub fn vfio_group(&self, address: PciAddress) -> Result<u32, HostError> {
        let PciIdentity { driver, .. } = self.identify(address)?;
        // The IOMMU comes first, as advice to bind would fail without one.
        let link = self.folder(address).join("iommu_group");
        let is_pretend =
            fs::read_to_string(link.join("name")).is_ok_and(|name| name.trim() == "vfio-noiommu");
        let group = link_name(&link)
            .and_then(|number| number.parse().ok())
            .filter(|_| !is_pretend)
            .ok_or(HostError::NoIommu { address })?;
        match driver.as_deref() {
            Some("vfio-pci") => Ok(group),
            _ => Err(HostError::NotBound { address, driver }),
        }
    }

    /// Turns VFIO's refusal to open a function into its cause.
    pub fn explain(&self, address: PciAddress, group: u32, refusal: VfioError) -> HostError {
        let unopened = |path: String, cause| match Errno::from_io_error(&cause) {
            Some(Errno::NOENT | Errno::NODEV) => HostError::VfioMissing { missing: path },
            Some(Errno::ACCESS) => HostError::PermissionDenied { path },
            Some(Errno::BUSY) => HostError::GroupBusy { group },
            _ => HostError::system(format!("open {path}"), cause),
        };
        match refusal {
            VfioError::OpenContainer(cause) => unopened("/dev/vfio/vfio".into(), cause),
            VfioError::OpenGroup(cause, _) => unopened(format!("/dev/vfio/{group}"), cause),
            VfioError::VfioExtension => HostError::VfioMissing {
                missing: "the module vfio_iommu_type1".into(),
            },
            VfioError::GroupViable => HostError::GroupNotViable {
                group,
                blockers: self.blockers(address),
            },
            VfioError::ContainerSetIOMMU(cause) if cause.errno() == Errno::PERM.raw_os_error() => {
                HostError::NoInterruptRemapping { group }
            }
            other => HostError::vfio(format!("open {address} through VFIO"), other),
        }
    }

    /// The devices in `address`'s group whose drivers may do DMA, each with that driver.
    fn blockers(&self, address: PciAddress) -> Vec<(String, String)> {
        let members = self.folder(address).join("iommu_group/devices");
        let blocker = |name: String| {
            let folder = members.join(&name);
            let driver = link_name(&folder.join("driver"))?;
            let class = read_hex(&folder.join("class"));
            let is_bridge = class.is_some_and(|class| class >> 8 == BRIDGE_CLASS);
            // Variants of vfio-pci have names like mlx5_vfio_pci.
            let harmless = is_bridge || driver == "pci-stub" || driver.contains("vfio");
            (!harmless).then_some((name, driver))
        };
        let mut blockers: Vec<_> = entries(&members).filter_map(blocker).collect();
        blockers.sort();
        blockers
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

fn read_hex(file: &Path) -> Option<u32> {
    let text = fs::read_to_string(file).ok()?;
    u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}

/// The last part of a symbolic link's target.
fn link_name(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    const CARD: &str = "0000:03:00.0";
    const INFINIBAND: u32 = 0x0c0600;

    /// A fake sysfs, with one IOMMU group.
    struct Tree {
        root: TempDir,
        sysfs: Sysfs,
    }

    impl Tree {
        fn new() -> Self {
            let root = TempDir::new().unwrap();
            fs::create_dir_all(root.path().join("7/devices")).unwrap();
            let devices = root.path().join("devices");
            let sysfs = Sysfs { devices };
            Self { root, sysfs }
        }

        fn add(&self, name: &str, class: u32, driver: Option<&str>) -> PciAddress {
            let folder = self.sysfs.devices.join(name);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("vendor"), "0x15b3\n").unwrap();
            fs::write(folder.join("device"), "0x6274\n").unwrap();
            fs::write(folder.join("class"), format!("{class:#08x}\n")).unwrap();
            if let Some(driver) = driver {
                symlink(format!("../../drivers/{driver}"), folder.join("driver")).unwrap();
            }
            name.parse().unwrap()
        }

        fn add_to_group(&self, name: &str, class: u32, driver: Option<&str>) -> PciAddress {
            let address = self.add(name, class, driver);
            let (folder, group) = (self.sysfs.folder(address), self.root.path().join("7"));
            symlink(&group, folder.join("iommu_group")).unwrap();
            symlink(&folder, group.join("devices").join(name)).unwrap();
            address
        }

        fn refusal(&self, address: PciAddress) -> String {
            self.sysfs.vfio_group(address).unwrap_err().to_string()
        }
    }

    #[track_caller]
    fn assert_says(message: &str, phrases: &[&str]) {
        for phrase in phrases {
            assert!(message.contains(phrase), "no {phrase:?} in: {message}");
        }
    }

    #[test]
    fn functions_are_listed_in_order_of_address() {
        let tree = Tree::new();
        assert_eq!(tree.sysfs.list(), []);
        let last = tree.add("10000:00:00.0", INFINIBAND, None);
        let first = tree.add(CARD, INFINIBAND, Some("ib_mthca"));
        let middle = tree.add("2000:00:00.0", INFINIBAND, None);
        let sinai = |driver: Option<&str>| PciIdentity {
            vendor: 0x15b3,
            device: 0x6274,
            driver: driver.map(String::from),
        };
        let expected = [(first, Some("ib_mthca")), (middle, None), (last, None)];
        assert_eq!(tree.sysfs.list(), expected.map(|(at, by)| (at, sinai(by))));
    }

    #[test]
    fn a_missing_function_is_named() {
        let message = Tree::new().refusal(CARD.parse().unwrap());
        assert_says(&message, &["no PCI device", CARD, "lspci"]);
    }

    #[test]
    fn a_missing_iommu_is_reported_before_the_binding() {
        let tree = Tree::new();
        let card = tree.add(CARD, INFINIBAND, Some("ib_mthca"));
        assert_says(&tree.refusal(card), &["no IOMMU", "intel_iommu=on"]);
    }

    #[test]
    fn the_group_of_no_iommu_mode_does_not_count() {
        let tree = Tree::new();
        let card = tree.add_to_group(CARD, INFINIBAND, Some("vfio-pci"));
        assert_eq!(tree.sysfs.vfio_group(card).unwrap(), 7);
        fs::write(tree.root.path().join("7/name"), "vfio-noiommu\n").unwrap();
        assert_says(&tree.refusal(card), &["no IOMMU"]);
    }

    #[test]
    fn a_card_on_another_driver_gets_the_commands_to_bind_it() {
        let tree = Tree::new();
        let card = tree.add_to_group(CARD, INFINIBAND, Some("ib_mthca"));
        let expected = "\
0000:03:00.0 is bound to ib_mthca, not to vfio-pci; to bind it, run as root:
  modprobe vfio-pci
  echo vfio-pci > /sys/bus/pci/devices/0000:03:00.0/driver_override
  echo 0000:03:00.0 > /sys/bus/pci/devices/0000:03:00.0/driver/unbind
  echo 0000:03:00.0 > /sys/bus/pci/drivers_probe";
        assert_eq!(tree.refusal(card), expected);

        let unbound = tree.refusal(tree.add_to_group("0000:04:00.0", INFINIBAND, None));
        assert_says(&unbound, &["no driver", "drivers_probe"]);
        assert!(!unbound.contains("unbind"), "{unbound}");
    }

    #[test]
    fn only_devices_on_kernel_drivers_block_a_group() {
        let tree = Tree::new();
        let card = tree.add_to_group(CARD, INFINIBAND, Some("vfio-pci"));
        tree.add_to_group("0000:00:01.0", 0x060400, Some("pcieport"));
        tree.add_to_group("0000:03:01.0", 0x020000, None);
        tree.add_to_group("0000:03:02.0", 0x020000, Some("pci-stub"));
        let explain = || {
            tree.sysfs
                .explain(card, 7, VfioError::GroupViable)
                .to_string()
        };
        assert_says(&explain(), &["not viable", "iommu_groups/7/devices"]);

        tree.add_to_group("0000:03:04.0", 0x010601, Some("ahci"));
        tree.add_to_group("0000:03:03.0", 0x020000, Some("e1000"));
        let phrases = [
            "group 7 is not viable",
            "with 0000:03:03.0 (e1000), 0000:03:04.0 (ahci);",
            "0000:03:03.0/driver/unbind",
            "0000:03:04.0/driver/unbind",
        ];
        assert_says(&explain(), &phrases);
    }

    #[test]
    fn each_refusal_by_vfio_gets_its_remedy() {
        let group = |errno: Errno| VfioError::OpenGroup(errno.into(), "7".into());
        let container = VfioError::OpenContainer(Errno::NOENT.into());
        let iommu = VfioError::ContainerSetIOMMU(std::io::Error::from(Errno::PERM).into());
        for (refusal, phrases) in [
            (container, ["/dev/vfio/vfio is missing", "modprobe"]),
            (VfioError::VfioExtension, ["type1 is missing", "modprobe"]),
            (group(Errno::ACCESS), ["denied on /dev/vfio/7", "chown"]),
            (group(Errno::BUSY), ["another process", "-v /dev/vfio/7"]),
            (group(Errno::MFILE), ["open /dev/vfio/7", "os error 24"]),
            (iommu, ["no interrupt remapping", "allow_unsafe_interrupts"]),
        ] {
            let error = Tree::new().sysfs.explain(CARD.parse().unwrap(), 7, refusal);
            assert_says(&error.to_string(), &phrases);
        }
    }
}
