//! Unix sockets: taking a path over, and reading bytes that come with descriptors.

use std::fs;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SocketAddrUnix, SocketFlags, SocketType, recvmsg,
};

/// The most descriptors that one message may carry, which is also QEMU's ceiling.
pub const MAX_DESCRIPTORS: usize = 16;

/// Binds `path`, in place of a socket that a dead server left there.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    bind(path).map_err(|error| {
        let message = format!("cannot listen on {}: {error}", path.display());
        io::Error::new(error.kind(), message)
    })
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    let taken = |why| Err(io::Error::new(io::ErrorKind::AddrInUse, why));
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return taken("a file that is not a socket is there; move it or choose another path");
        }
        if is_live(path)? {
            return taken("another server is listening there; stop it or choose another path");
        }
        fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

fn is_live(path: &Path) -> io::Result<bool> {
    match connect_nonblocking(path) {
        Ok(_) | Err(Errno::AGAIN) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Connects without blocking, as a busy server's backlog may be full. The stream stays that way.
pub fn connect_nonblocking(path: &Path) -> Result<UnixStream, Errno> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// Like `read_exact`, but keeps the descriptors that arrive with the bytes.
pub fn fill(stream: &UnixStream, mut rest: &mut [u8], kept: &mut Vec<OwnedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    while !rest.is_empty() {
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(rest)];
            recvmsg(stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                kept.extend(descriptors);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) || kept.len() > MAX_DESCRIPTORS {
            return Err(Errno::TOOMANYREFS.into());
        }
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        rest = &mut rest[received.bytes..];
    }
    Ok(())
}
