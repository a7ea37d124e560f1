//! The changes that `bind` and `unbind` make to a host. Each shows as the command that would make it.

use std::fmt;
use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::quoted;
use crate::save;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub id: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Load(String),
    /// Writes a line to a file of sysfs, where the kernel acts on it before the write returns.
    Tell(PathBuf, String),
    Give(PathBuf, User),
    /// Replaces a file by one line.
    Save(PathBuf, String),
    Remove(PathBuf),
}

impl Action {
    pub fn take(&self) -> Result<()> {
        match self {
            Self::Load(module) => {
                let modprobe = Command::new("modprobe").args(["--", module]).output()?;
                let complaint = String::from_utf8_lossy(&modprobe.stderr);
                ensure!(modprobe.status.success(), "{}", complaint.trim());
            }
            Self::Tell(file, line) => {
                let mut file = OpenOptions::new().write(true).open(file)?;
                // In one write, as the kernel takes each for a whole request.
                file.write_all(format!("{line}\n").as_bytes())?;
            }
            Self::Give(file, user) => chown(file, Some(user.id), None)?,
            Self::Save(file, line) => {
                file.parent().map_or(Ok(()), fs::create_dir_all)?;
                save::replace(file, format!("{line}\n").as_bytes())?;
            }
            Self::Remove(file) => match fs::remove_file(file) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            },
        }
        Ok(())
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |file: &Path| quoted(&file.to_string_lossy());
        match self {
            Self::Load(module) => write!(f, "modprobe {}", quoted(module)),
            Self::Tell(file, line) if line.is_empty() => write!(f, "echo > {}", word(file)),
            Self::Tell(file, line) => write!(f, "echo {} > {}", quoted(line), word(file)),
            Self::Save(file, line) => {
                let folder = word(file.parent().unwrap_or(file));
                let (line, file) = (quoted(line), word(file));
                write!(f, "mkdir -p {folder} && echo {line} > {file}")
            }
            Self::Give(file, user) => write!(f, "chown {} {}", quoted(&user.name), word(file)),
            Self::Remove(file) => write!(f, "rm -f {}", word(file)),
        }
    }
}
