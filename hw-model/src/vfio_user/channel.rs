//! Cuts a socket's bytes and descriptors into requests, and sends the replies.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::protocol::{Header, MAX_BODY};
use crate::socket::fill;

/// The body of a reply, or why the request was refused.
pub type Reply = Result<Vec<u8>, Errno>;

/// One whole message from the client.
pub struct Request {
    pub header: Header,
    pub descriptors: Vec<OwnedFd>,
    body: Vec<u8>,
}

impl Request {
    /// Reads the next request. After an error the stream is out of step, and must be closed.
    pub fn receive(stream: &UnixStream) -> io::Result<Self> {
        let mut descriptors = Vec::new();
        let mut header = Header::new_zeroed();
        fill(stream, header.as_mut_bytes(), &mut descriptors)?;
        if header.flags & Header::TYPE != Header::TYPE_COMMAND {
            return Err(Errno::PROTO.into());
        }
        let len = (header.size as usize)
            .checked_sub(size_of::<Header>())
            .filter(|&len| len <= MAX_BODY)
            .ok_or(Errno::MSGSIZE)?;
        let mut body = vec![0; len];
        fill(stream, &mut body, &mut descriptors)?;
        Ok(Self {
            header,
            descriptors,
            body,
        })
    }

    /// The fixed part of the body, and the bytes after it.
    pub fn parse<T: FromBytes>(&self) -> Result<(T, &[u8]), Errno> {
        T::read_from_prefix(&self.body).map_err(|_| Errno::INVAL)
    }

    /// Sends `reply`, unless the request was posted: then not even a failure is answered.
    pub fn answer(self, mut stream: &UnixStream, reply: Reply) -> io::Result<()> {
        if self.header.flags & Header::NO_REPLY != 0 {
            return Ok(());
        }
        let (flags, errno, body) = match reply {
            Ok(body) => (0, 0, body),
            Err(errno) => (Header::ERROR, errno.raw_os_error() as u32, Vec::new()),
        };
        let header = Header {
            size: (size_of::<Header>() + body.len()) as u32,
            flags: Header::TYPE_REPLY | flags,
            errno,
            ..self.header
        };
        stream.write_all(&[header.as_bytes(), &body].concat())
    }
}
