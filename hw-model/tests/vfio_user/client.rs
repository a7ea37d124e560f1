//! A served card, and a client that takes its numbers from the specification.

use std::fs::File;
use std::io::{ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tempfile::TempDir;
use uhca_fw_cmds::Layout;
use uhca_fw_cmds::hcr::{self, Control, Hcr, Opcode, Status};
use uhca_hw_model::{CardSpec, Fabric, Slot, VfioUserServer};
use zerocopy::IntoBytes;

pub const VERSION: u16 = 1;
pub const DMA_MAP: u16 = 2;
pub const DMA_UNMAP: u16 = 3;
pub const GET_INFO: u16 = 4;
pub const GET_REGION_INFO: u16 = 5;
pub const GET_IRQ_INFO: u16 = 7;
pub const SET_IRQS: u16 = 8;
pub const READ: u16 = 9;
pub const WRITE: u16 = 10;
pub const RESET: u16 = 13;

pub const NO_REPLY: u32 = 0x10;
pub const READ_ONLY: u32 = 1;
pub const READ_WRITE: u32 = 3;
pub const CONFIG: u32 = 7;
pub const MSIX: u32 = 2;
pub const ASSIGN: u32 = 0x24;
pub const TRIGGER: u32 = 0x21;

pub const PCI_COMMAND: u64 = 4;
pub const MEMORY_AND_MASTER: [u8; 2] = [6, 0];
pub const PAGE: u64 = 4096;

pub type Reply = Result<Vec<u8>, Errno>;

/// A served card.
pub struct Host {
    pub server: VfioUserServer,
    pub slot: Slot,
    pub path: PathBuf,
    pub dir: TempDir,
}

impl Host {
    pub fn new() -> Self {
        Self::on(&Fabric::live(), CardSpec::named("sinai").unwrap())
    }

    pub fn on(fabric: &Fabric, spec: CardSpec) -> Self {
        let dir = TempDir::new().unwrap();
        let path = dir.path().join("card0.sock");
        let slot = fabric.add_card(spec);
        Self {
            server: VfioUserServer::listen(slot.clone(), &path).unwrap(),
            slot,
            path,
            dir,
        }
    }

    pub fn connect(&self) -> Guest {
        let stream = UnixStream::connect(&self.path).unwrap();
        // Only so that a hung server fails the test instead of hanging it.
        let timeout = Duration::from_secs(60);
        stream.set_read_timeout(Some(timeout)).unwrap();
        Guest(stream)
    }

    pub fn attach(&self) -> Guest {
        let guest = self.connect();
        guest.call(VERSION, b"\0\0\0\0{}\0", &[]).unwrap();
        guest
    }
}

pub struct Guest(pub UnixStream);

impl Guest {
    pub fn send(&self, command: u16, flags: u32, body: &[u8], descriptors: &[BorrowedFd]) {
        let header = header(command, 16 + body.len() as u32, flags);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)));
        let parts = [IoSlice::new(&header), IoSlice::new(body)];
        sendmsg(&self.0, &parts, &mut control, SendFlags::NOSIGNAL).unwrap();
    }

    pub fn call(&self, command: u16, body: &[u8], descriptors: &[BorrowedFd]) -> Reply {
        self.send(command, 0, body, descriptors);
        let mut reply = [0; 16];
        (&self.0).read_exact(&mut reply).unwrap();
        assert_eq!(reply[..4], header(command, 0, 0)[..4], "id and command");
        let word = |at: usize| u32::from_ne_bytes(reply[at..at + 4].try_into().unwrap());
        let mut body = vec![0; word(4) as usize - 16];
        (&self.0).read_exact(&mut body).unwrap();
        match word(8) {
            0x01 => Ok(body),
            0x21 => Err(Errno::from_raw_os_error(word(12) as i32)),
            flags => panic!("a reply with flags {flags:#x}"),
        }
    }

    pub fn read(&self, region: u32, offset: u64, count: u32) -> Reply {
        let request = access(region, offset, count, &[]);
        let reply = self.call(READ, &request, &[])?;
        Ok(reply.strip_prefix(&request[..]).unwrap().to_vec())
    }

    pub fn write(&self, region: u32, offset: u64, data: &[u8]) -> Reply {
        self.call(WRITE, &access(region, offset, data.len() as u32, data), &[])
    }

    pub fn map(&self, file: &File, offset: u64, iova: u64, size: u64) -> Result<(), Errno> {
        self.map_as(READ_WRITE, file, offset, iova, size)
    }

    pub fn map_as(
        &self,
        flags: u32,
        file: &File,
        offset: u64,
        iova: u64,
        size: u64,
    ) -> Result<(), Errno> {
        let body = [words(&[32, flags]), longs(&[offset, iova, size])].concat();
        self.call(DMA_MAP, &body, &[file.as_fd()]).map(drop)
    }

    pub fn unmap(&self, flags: u32, iova: u64, size: u64) {
        let body = [words(&[24, flags]), longs(&[iova, size])].concat();
        assert_eq!(self.call(DMA_UNMAP, &body, &[]), Ok(body));
    }

    pub fn set_msix(&self, flags: u32, start: u32, count: u32, eventfds: &[BorrowedFd]) -> Reply {
        self.call(SET_IRQS, &words(&[20, flags, MSIX, start, count]), eventfds)
    }

    /// Runs a firmware command with one mailbox for both ways, and returns its status.
    pub fn command(&self, opcode: Opcode, toggle: bool, modifier: u32, mailbox: u64) -> Status {
        let control = Control {
            opcode,
            toggle,
            go: true,
            ..Default::default()
        };
        let call = Hcr {
            input: mailbox,
            modifier,
            output: mailbox,
            control,
            ..Default::default()
        };
        self.write(0, hcr::OFFSET as u64, call.encode().as_bytes())
            .unwrap();
        let control = self.read(0, hcr::CONTROL_OFFSET as u64, 4).unwrap();
        Control::split_from(&control).unwrap().0.status
    }

    /// Reads until the server hangs up.
    pub fn expect_close(mut self) {
        if let Err(error) = self.0.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
    }
}

pub fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|it| it.to_ne_bytes()).collect()
}

pub fn longs(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|it| it.to_ne_bytes()).collect()
}

pub fn header(command: u16, size: u32, flags: u32) -> Vec<u8> {
    let start = [0x1234, command].map(u16::to_ne_bytes).concat();
    [start, words(&[size, flags, 0])].concat()
}

pub fn access(region: u32, offset: u64, count: u32, data: &[u8]) -> Vec<u8> {
    [longs(&[offset]), words(&[region, count]), data.to_vec()].concat()
}

/// Sealed against shrinking, as QEMU's is.
pub fn memory(name: &str, size: u64) -> File {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags).unwrap());
    file.set_len(size).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    file
}

pub fn new_eventfd() -> OwnedFd {
    eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).unwrap()
}
