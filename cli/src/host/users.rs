//! Who is using a card. Only root sees other users' processes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use uhca::host::PciFunction;

use super::{Host, names_in, text_of};

/// `IFF_UP`, in a network interface's flags.
const UP: u32 = 1;

impl Host {
    /// What would be cut off if the card left its kernel driver, in words.
    pub(super) fn users_of(&self, card: &PciFunction) -> Vec<String> {
        let children = |class: &str| names_in(&card.folder.join(class));
        let files = [children("infiniband_verbs"), children("infiniband_mad")].concat();
        let files: Vec<_> = files
            .iter()
            .map(|name| format!("/dev/infiniband/{name}"))
            .collect();
        let mut users = self.holders(&files);

        let is_up = |name: &String| {
            let flags = text_of(&card.folder.join("net").join(name).join("flags"));
            u32::from_str_radix(flags.trim_start_matches("0x"), 16)
                .is_ok_and(|flags| flags & UP != 0)
        };
        let interfaces = children("net").into_iter().filter(is_up);
        users.extend(interfaces.map(|name| format!("the interface {name} is up")));
        if card.folder.join("virtfn0").is_symlink() {
            users.push("it has SR-IOV virtual functions".into());
        }
        users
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
        for id in names_in(&self.path("proc")).into_iter().filter(is_process) {
            let process = self.path("proc").join(&id);
            let open = fs::read_dir(process.join("fd"))
                .into_iter()
                .flatten()
                .flatten();
            let mut targets = open.filter_map(|entry| fs::read_link(entry.path()).ok());
            if let Some(file) =
                targets.find(|target| files.iter().any(|file| target == Path::new(file)))
            {
                let name = text_of(&process.join("comm"));
                holders.push(format!(
                    "{} (process {id}) has {} open",
                    name.escape_debug(),
                    file.display()
                ));
            }
        }
        holders
    }
}
