//! Saving a file whole or not at all.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

/// Fails now if [`replace`] is sure to.
pub fn check(path: &Path) -> io::Result<()> {
    draft(path).map(drop)
}

/// Puts `bytes` in the file. An older one stays as it is until they are all on the disk.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (mut draft, path) = draft(path)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}

/// An empty file beside the one that `path` leads to, and that one's name.
fn draft(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    // Renaming would put a plain file in the place of a device such as /dev/null.
    let is_plain = path.is_file() || !path.exists() && !path.to_string_lossy().ends_with('/');
    let folder = path.parent().filter(|_| is_plain);
    let folder = folder.ok_or(io::Error::other("it is not a plain file"))?;
    let draft = Builder::new().make_in(folder, |name| File::create_new(name))?;
    if path.exists() {
        // Nor does renaming ask whether the older file may be written, or keep it private.
        let older = OpenOptions::new().write(true).open(&path)?.metadata()?;
        draft.as_file().set_permissions(older.permissions())?;
    }
    Ok((draft, path))
}
