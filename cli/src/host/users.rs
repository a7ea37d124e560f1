//! Who is using a card. Only root sees other users' processes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use uhca::PciAddress;

use super::{Host, list_dir, read_trimmed};

/// `IFF_UP`, in a network interface's flags.
const UP: u32 = 1;

impl Host {
    /// What would be cut off if the card left its kernel driver, in words.
    pub(super) fn users_of(&self, card: PciAddress) -> Vec<String> {
        let dir = self.card_dir(card);
        let mut users = self.verbs_programs(card);
        users.extend(self.programs(card, "infiniband_mad"));

        let is_up = |name: &String| {
            let flags = read_trimmed(&dir.join("net").join(name).join("flags"));
            u32::from_str_radix(flags.trim_start_matches("0x"), 16)
                .is_ok_and(|flags| flags & UP != 0)
        };
        let interfaces = list_dir(&dir.join("net")).into_iter().filter(is_up);
        users.extend(interfaces.map(|name| format!("the interface {name} is up")));
        // SRP makes each of its targets a SCSI host under the card.
        let is_scsi = |name: &String| dir.join(name).join("scsi_host").is_dir();
        let storage = list_dir(&dir).into_iter().filter(is_scsi);
        users.extend(storage.map(|name| format!("the disks of SCSI {name} are behind it")));
        if dir.join("virtfn0").is_symlink() {
            users.push("it has SR-IOV virtual functions".into());
        }
        users
    }

    pub(super) fn verbs_programs(&self, card: PciAddress) -> Vec<String> {
        self.programs(card, "infiniband_verbs")
    }

    /// The programs that have one of the card's device files of this class open.
    fn programs(&self, card: PciAddress, class: &str) -> Vec<String> {
        let names = list_dir(&self.card_dir(card).join(class));
        let files = names.iter().map(|name| format!("/dev/infiniband/{name}"));
        self.holders(&Vec::from_iter(files))
    }

    /// Who has an IOMMU group open through VFIO, if anybody has.
    pub(super) fn owner_of(&self, group: u32) -> Option<String> {
        let name = format!("/dev/vfio/{group}");
        // This finds an owner whom /proc hides. Opening a group does not touch its devices.
        let is_busy = || {
            File::open(self.group_file(group))
                .is_err_and(|error| error.kind() == ErrorKind::ResourceBusy)
        };
        let seen = self.holders(std::slice::from_ref(&name)).into_iter().next();
        seen.or_else(|| is_busy().then(|| format!("another process has {name} open")))
    }

    fn holders(&self, files: &[String]) -> Vec<String> {
        let mut holders = Vec::new();
        let is_process = |name: &String| name.parse::<u32>().is_ok();
        for id in list_dir(&self.path("proc")).into_iter().filter(is_process) {
            let process = self.path("proc").join(&id);
            let fds = fs::read_dir(process.join("fd")).into_iter().flatten();
            let mut open = fds.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
            if let Some(file) = open.find(|open| files.iter().any(|file| open == Path::new(file))) {
                let name = read_trimmed(&process.join("comm"));
                let (name, file) = (name.escape_debug(), file.display());
                holders.push(format!("{name} (process {id}) has {file} open"));
            }
        }
        holders
    }
}
