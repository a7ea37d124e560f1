//! Traffic, saved for Wireshark: pcap of ERF records, which is how it reads InfiniBand.

use std::io::{self, Write};
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriteError, PcapWriter};
use pcap_file::{DataLink, Endianness};
use zerocopy::{Immutable, IntoBytes, big_endian, little_endian};

use crate::link::Burst;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ErfHeader {
    /// Seconds, with 32 bits after the point.
    time: little_endian::U64,
    kind: u8,
    flags: u8,
    record_bytes: big_endian::U16,
    lost: big_endian::U16,
    wire_bytes: big_endian::U16,
}

const INFINIBAND: u8 = 21;
const VARYING_LENGTH: u8 = 1 << 2;

/// Writes until the first error, which it keeps for the end.
pub struct Capture(io::Result<PcapWriter<Box<dyn Write + Send>>>);

impl Capture {
    pub fn new(out: Box<dyn Write + Send>) -> Self {
        let header = PcapHeader {
            datalink: DataLink::ERF,
            ts_resolution: PcapTsResolution::NanoSecond,
            endianness: Endianness::Little,
            ..Default::default()
        };
        Self(PcapWriter::with_header(out, header).map_err(cause))
    }

    #[cold]
    pub fn record(&mut self, burst: &Burst, now: Duration) {
        if let Ok(writer) = &mut self.0
            && let Err(error) = burst
                .on_the_wire()
                .try_for_each(|packet| write(writer, &packet, now))
        {
            self.0 = Err(error);
        }
    }

    pub fn finish(self) -> io::Result<()> {
        self.0?.into_inner().flush()
    }
}

fn write(writer: &mut PcapWriter<impl Write>, packet: &[u8], now: Duration) -> io::Result<()> {
    let record_bytes = size_of::<ErfHeader>() + packet.len();
    let header = ErfHeader {
        time: (((now.as_nanos() << 32) / Duration::from_secs(1).as_nanos()) as u64).into(),
        kind: INFINIBAND,
        flags: VARYING_LENGTH,
        record_bytes: (record_bytes as u16).into(),
        lost: 0.into(),
        wire_bytes: (packet.len() as u16).into(),
    };
    let record = PcapPacket::new(
        now,
        record_bytes as u32,
        [header.as_bytes(), packet].concat(),
    );
    writer
        .write_packet(&record.map_err(io::Error::other)?)
        .map(drop)
        .map_err(cause)
}

fn cause(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::Io(error) | PcapWriteError::FieldWriteFailed(_, error) => error,
        other => io::Error::other(other),
    }
}
