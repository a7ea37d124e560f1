//! A fabric's directory. Whoever can enter it gets a card on the fabric, so it is its owner's alone.

use std::fs::{DirBuilder, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, unlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::handshake::SILENT;
use crate::catalog::CardSpec;
use crate::socket;

const SOCKET: &str = "fabric.sock";
/// What `sockaddr_un` holds, less the closing zero.
const MAX_SOCKET_PATH: usize = 107;
const OWNER_ONLY: u32 = 0o700;

/// A directory that this process's fabric has taken, until this is dropped.
pub struct Directory {
    pub socket: PathBuf,
    /// Holds the lock, which the kernel lets go however the process ends.
    directory: File,
}

impl Directory {
    /// Makes `dir` if it is missing, and listens there.
    pub fn take(dir: &Path) -> io::Result<(Self, UnixListener)> {
        let socket = socket_in(dir)?;
        let made = DirBuilder::new()
            .recursive(true)
            .mode(OWNER_ONLY)
            .create(dir);
        let directory = made.and_then(|()| File::open(dir)).map_err(|error| {
            let advice = format!("{error}; give --dir a place that you can write");
            io::Error::new(error.kind(), advice)
        })?;
        check_private(dir, &directory.metadata()?, geteuid().as_raw())?;
        directory.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::new(
                ErrorKind::AddrInUse,
                "another fabric is running there; join it, stop it, or choose another directory",
            ),
            TryLockError::Error(error) => error,
        })?;
        let listener = socket::listen(&socket)?;
        Ok((Self { socket, directory }, listener))
    }
}

impl Drop for Directory {
    /// Removes the socket, but not by its path: that may be another fabric's, in a new directory.
    fn drop(&mut self) {
        let _ = unlinkat(&self.directory, SOCKET, AtFlags::empty());
    }
}

/// Connects to the fabric in `dir`.
pub fn enter(dir: &Path) -> io::Result<UnixStream> {
    let socket = socket_in(dir)?;
    let start = format!("`uhca fabric --dir {}`", quoted(dir));
    let metadata = dir.metadata().map_err(|error| match error.kind() {
        ErrorKind::NotFound => io::Error::new(error.kind(), missing(dir, &start)),
        _ => error,
    })?;
    check_private(dir, &metadata, geteuid().as_raw())?;
    socket::connect_nonblocking(&socket).map_err(|errno| {
        let why = match errno {
            Errno::NOENT => format!("no fabric is running there; start one with {start}"),
            Errno::CONNREFUSED => {
                format!("the fabric has died and left its socket; start it again with {start}")
            }
            Errno::AGAIN => SILENT.into(),
            _ => return errno.into(),
        };
        io::Error::new(errno.kind(), why)
    })
}

/// Why `dir` may be missing.
fn missing(dir: &Path, start: &str) -> String {
    let advice = if dir.starts_with("~") {
        "a shell does not expand ~ after a colon, so write $HOME".into()
    } else {
        format!("start a fabric with {start}")
    };
    let name = dir.file_name().unwrap_or_default().to_string_lossy();
    let other_reading = name.rsplit_once(':').map(|(_, word)| {
        let cards: Vec<&str> = CardSpec::all().map(|card| card.name).collect();
        let cards = cards.join(", ");
        format!(". If {word:?} was meant as a card, choose one of {cards}")
    });
    let other_reading = other_reading.unwrap_or_default();
    format!("there is no such directory; {advice}{other_reading}")
}

fn socket_in(dir: &Path) -> io::Result<PathBuf> {
    let socket = dir.join(SOCKET);
    let bytes = socket.as_os_str().len();
    if bytes > MAX_SOCKET_PATH {
        let why = format!(
            "the path of its socket would have {bytes} bytes, and the most is {MAX_SOCKET_PATH}; \
             choose a shorter path, or a relative one"
        );
        return Err(io::Error::new(ErrorKind::InvalidFilename, why));
    }
    Ok(socket)
}

fn check_private(dir: &Path, metadata: &Metadata, user: u32) -> io::Result<()> {
    let (owner, mode) = (metadata.uid(), metadata.mode() & 0o777);
    let why = if !metadata.is_dir() {
        let why = "it is not a directory; give the fabric's directory, not a file in it";
        return Err(io::Error::new(ErrorKind::NotADirectory, why));
    } else if owner != user {
        format!(
            "the directory belongs to user {owner}, and this is user {user}; \
             run as its owner, or choose a directory of your own"
        )
    } else if mode & !OWNER_ONLY != 0 {
        format!(
            "the directory is open to other users (mode {mode:03o}); \
             run `chmod 700 {}`, or choose a new one",
            quoted(dir)
        )
    } else {
        return Ok(());
    };
    Err(io::Error::new(ErrorKind::PermissionDenied, why))
}

/// `dir` as one word of a command that may be pasted into a shell.
fn quoted(dir: &Path) -> String {
    let text = dir.to_string_lossy();
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-:".contains(letter);
    if text.chars().all(is_plain) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only root could make such a directory for a test of the command.
    #[test]
    fn another_users_directory_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let metadata = dir.path().metadata().unwrap();
        let refusal = check_private(dir.path(), &metadata, metadata.uid() + 1).unwrap_err();
        let owner = format!("belongs to user {}", metadata.uid());
        assert!(refusal.to_string().contains(&owner), "{refusal}");
    }
}
