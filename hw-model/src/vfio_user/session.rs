//! One guest's connection, from the handshake to the card's reset.

use std::fs::File;
use std::io;
use std::mem;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::channel::{Reply, Request};
use super::interrupts::Interrupts;
use super::memory::GuestMemory;
use super::protocol::{
    DeviceInfo, DmaMap, DmaUnmap, IrqInfo, MAX_TRANSFER, RegionAccess, RegionInfo, SetIrqs,
    Version, capabilities, command, irq, region,
};
use crate::fabric::Slot;
use crate::host::MapError;

/// Serves `slot` until the connection ends or its messages can no longer be told apart.
pub fn serve(slot: &Slot, stream: &UnixStream) -> io::Result<()> {
    // Until the handshake is done the card is untouched, so a mere connection is harmless.
    let request = Request::receive(stream)?;
    let reply = handshake(&request);
    let refusal = reply.as_ref().err().copied();
    request.answer(stream, reply)?;
    if let Some(errno) = refusal {
        return Err(errno.into());
    }

    let mut session = Session::attach(slot);
    loop {
        let mut request = Request::receive(stream)?;
        let reply = session.handle(&mut request);
        request.answer(stream, reply)?;
    }
}

/// Answers VERSION. The client's capabilities limit only a server's requests, and we send none.
fn handshake(request: &Request) -> Reply {
    if request.header.command != command::VERSION {
        return Err(Errno::PROTO);
    }
    let (theirs, _capabilities) = request.parse::<Version>()?;
    if theirs.major != Version::OURS.major {
        return Err(Errno::NOTSUP);
    }
    Ok([Version::OURS.as_bytes(), capabilities().as_bytes()].concat())
}

/// Where a region access lands.
enum Target {
    Config { offset: u16 },
    Bar { bar: u8, offset: u64 },
}

struct Session<'a> {
    slot: &'a Slot,
    memory: GuestMemory,
    interrupts: Interrupts,
}

impl<'a> Session<'a> {
    fn attach(slot: &'a Slot) -> Self {
        let interrupts = Interrupts::new(slot.msix_vectors());
        let shared = interrupts.clone();
        slot.on_interrupt(move |vector| shared.raise(vector));
        Self {
            slot,
            memory: GuestMemory::default(),
            interrupts,
        }
    }

    fn handle(&mut self, request: &mut Request) -> Reply {
        match request.header.command {
            command::DEVICE_GET_INFO => Ok(device_info()),
            command::DEVICE_GET_REGION_INFO => self.region_info(request),
            command::DEVICE_GET_IRQ_INFO => self.irq_info(request),
            command::DEVICE_SET_IRQS => self.set_irqs(request),
            command::DMA_MAP => self.map_dma(request),
            command::DMA_UNMAP => self.unmap_dma(request),
            command::REGION_READ => self.read(request),
            command::REGION_WRITE => self.write(request),
            command::DEVICE_RESET => {
                self.slot.reset();
                Ok(Vec::new())
            }
            _ => Err(Errno::NOTSUP),
        }
    }

    fn region_info(&self, request: &Request) -> Reply {
        let (RegionInfo { index, .. }, _) = request.parse()?;
        let size = self.region_size(index)?;
        let info = RegionInfo {
            argsz: size_of::<RegionInfo>() as u32,
            flags: match size {
                0 => 0,
                _ => RegionInfo::READ | RegionInfo::WRITE,
            },
            index,
            capability_offset: 0,
            size,
            mmap_offset: 0,
        };
        Ok(info.as_bytes().into())
    }

    fn region_size(&self, index: u32) -> Result<u64, Errno> {
        match index {
            region::BAR0..=region::BAR5 => Ok(self.slot.bar_size(index as u8)),
            region::CONFIG => Ok(Slot::CONFIG_SIZE as u64),
            region::COUNT.. => Err(Errno::INVAL),
            _ => Ok(0),
        }
    }

    fn irq_info(&self, request: &Request) -> Reply {
        let (IrqInfo { index, .. }, _) = request.parse()?;
        let info = IrqInfo {
            argsz: size_of::<IrqInfo>() as u32,
            flags: IrqInfo::EVENTFD,
            index,
            count: match index {
                irq::INTX | irq::ERROR => 1,
                irq::MSIX => self.slot.msix_vectors().into(),
                irq::COUNT.. => return Err(Errno::INVAL),
                _ => 0,
            },
        };
        Ok(info.as_bytes().into())
    }

    fn set_irqs(&self, request: &mut Request) -> Reply {
        let eventfds = mem::take(&mut request.descriptors);
        let (set, _) = request.parse::<SetIrqs>()?;
        match set.index {
            irq::MSIX => self.interrupts.set(&set, eventfds)?,
            // The card raises neither, but QEMU wires both for a PCIe device with an interrupt pin.
            irq::INTX | irq::ERROR => {}
            _ => return Err(Errno::INVAL),
        }
        Ok(Vec::new())
    }

    fn map_dma(&mut self, request: &mut Request) -> Reply {
        let (map, _) = request.parse::<DmaMap>()?;
        // QEMU also announces memory that it cannot share, such as the BIOS. DMA there faults.
        let Some(file) = request.descriptors.pop().map(File::from) else {
            return Ok(Vec::new());
        };
        if !request.descriptors.is_empty() || map.iova.checked_add(map.size).is_none() {
            return Err(Errno::INVAL);
        }
        let mut memory = self.memory.slice(&file, map.offset, map.size)?;
        if map.flags & DmaMap::WRITE == 0 {
            memory = memory.read_only();
        }
        match self.slot.map_dma(map.iova, memory) {
            Ok(()) => Ok(Vec::new()),
            Err(MapError::Overlap) => Err(Errno::EXIST),
            Err(MapError::Misaligned) => Err(Errno::INVAL),
            Err(_) => Err(Errno::NOSPC),
        }
    }

    fn unmap_dma(&self, request: &Request) -> Reply {
        let (unmap, _) = request.parse::<DmaUnmap>()?;
        match unmap.flags {
            DmaUnmap::ALL => self.slot.unmap_all_dma(),
            DmaUnmap::RANGE => {
                let room = u64::MAX - unmap.iova;
                self.slot.unmap_dma(unmap.iova, unmap.size.min(room));
            }
            _ => return Err(Errno::NOTSUP),
        }
        Ok(unmap.as_bytes().into())
    }

    fn read(&self, request: &Request) -> Reply {
        let (access, _) = request.parse::<RegionAccess>()?;
        let target = self.locate(&access)?;
        let mut data = vec![0; access.count as usize];
        match target {
            Target::Config { offset } => self.slot.read_config(offset, &mut data),
            Target::Bar { bar, offset } => self.slot.read_bar(bar, offset, &mut data),
        }
        Ok([access.as_bytes(), &data].concat())
    }

    fn write(&self, request: &Request) -> Reply {
        let (access, data) = request.parse::<RegionAccess>()?;
        if data.len() != access.count as usize {
            return Err(Errno::INVAL);
        }
        match self.locate(&access)? {
            Target::Config { offset } => self.slot.write_config(offset, data),
            Target::Bar { bar, offset } => self.slot.write_bar(bar, offset, data),
        }
        Ok(access.as_bytes().into())
    }

    fn locate(&self, access: &RegionAccess) -> Result<Target, Errno> {
        let room = self.region_size(access.region)?.checked_sub(access.offset);
        let most = room.unwrap_or(0).min(MAX_TRANSFER as u64);
        if !(1..=most).contains(&access.count.into()) {
            return Err(Errno::INVAL);
        }
        Ok(match access.region {
            region::CONFIG => Target::Config {
                offset: access.offset as u16,
            },
            bar => Target::Bar {
                bar: bar as u8,
                offset: access.offset,
            },
        })
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // The reset comes first, so that a running card does not fault on memory that has gone.
        self.slot.reset();
        self.slot.unmap_all_dma();
        self.slot.on_interrupt(|_| {});
    }
}

fn device_info() -> Vec<u8> {
    let info = DeviceInfo {
        argsz: size_of::<DeviceInfo>() as u32,
        flags: DeviceInfo::PCI | DeviceInfo::RESET,
        regions: region::COUNT,
        irqs: irq::COUNT,
    };
    info.as_bytes().into()
}
