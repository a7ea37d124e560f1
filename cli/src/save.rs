//! Atomic replacement of a file.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

/// Fails now if [`replace`] is sure to.
pub fn check(path: &Path) -> io::Result<()> {
    temporary(path).map(drop)
}

/// Puts `bytes` in the file. An older one stays as it is until they are all on the disk.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (mut temporary, path) = temporary(path)?;
    temporary.write_all(bytes)?;
    temporary.as_file().sync_all()?;
    temporary.persist(path)?;
    Ok(())
}

/// An empty temporary file beside the one that `path` resolves to, and that resolved path.
fn temporary(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    // Renaming would put a plain file in the place of a device such as /dev/null.
    let is_plain = path.is_file() || !path.exists() && !path.to_string_lossy().ends_with('/');
    let dir = path.parent().filter(|_| is_plain);
    let dir = dir.ok_or(io::Error::other("it is not a plain file"))?;
    let temporary = Builder::new().make_in(dir, |name| File::create_new(name))?;
    if path.exists() {
        // Nor does renaming ask whether the older file may be written, or keep it private.
        let older = OpenOptions::new().write(true).open(&path)?.metadata()?;
        temporary.as_file().set_permissions(older.permissions())?;
    }
    Ok((temporary, path))
}
