//! Seeded noise from the other end of a link or of the socket. These tests play that end, which no
//! public interface does.

mod handshakes;
mod links;

use fastrand::Rng;
use uhca_fw_cmds::context::Service;
use uhca_ib_wire::header::Grh;
use uhca_ib_wire::transport::AethSyndrome;
use uhca_ib_wire::{Gid, Lid, Mtu, Pkey, Psn, Qpn};

use crate::link::{Burst, Header, MAX_BURST_BYTES, Operation, RemoteRange};

fn bytes(random: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// Any burst that a card could send.
fn burst(random: &mut Rng) -> Burst {
    let mtu = random.choice(Mtu::ALL).unwrap();
    let target = RemoteRange {
        address: random.u64(..),
        rkey: random.u32(..),
        bytes: 8,
    };
    let aeths = [
        AethSyndrome::Ack,
        AethSyndrome::RnrNak(random.u8(..32)),
        AethSyndrome::PsnSequenceError,
        AethSyndrome::InvalidRequest,
        AethSyndrome::AccessError,
        AethSyndrome::OperationError,
    ];
    let atomic = Operation::Atomic {
        target,
        operand: random.u64(..),
        expected: random.bool().then(|| random.u64(..)),
    };
    let datagram = Operation::Datagram {
        qkey: random.u32(..),
        source: Qpn::new(random.u32(..)),
    };
    let aeth = Operation::Acknowledge(random.choice(aeths).unwrap());
    let choices = [
        (Operation::Send, Service::UC, MAX_BURST_BYTES),
        (Operation::Write(target), Service::RC, MAX_BURST_BYTES),
        (Operation::ReadResponse, Service::RC, MAX_BURST_BYTES),
        (datagram, Service::UD, mtu.bytes()),
        (Operation::Read(target), Service::RC, 0),
        (atomic, Service::RC, 0),
        (Operation::AtomicResponse(random.u64(..)), Service::RC, 0),
        (aeth, Service::RC, 0),
    ];
    let (operation, service, most) = random.choice(choices).unwrap();
    let len = random.u32(..=most) >> random.u32(..12);
    let is_part = most == MAX_BURST_BYTES && len > mtu.bytes() && random.bool();
    let gid = Gid(random.u128(..).to_be_bytes());
    let mut burst = Burst {
        header: Header {
            slid: Lid(random.u16(..)),
            dlid: Lid(random.u16(..) >> random.u16(..16)),
            sl: random.u8(..16),
            vl: random.choice([0, 15]).unwrap(),
            grh: random.bool().then(|| Grh::new(gid, gid, 1, 2, 3)),
            pkey: Pkey(random.u16(..)),
            service,
            dest_qpn: Qpn::new(random.u32(..) >> random.u32(..32)),
            psn: Psn::new(random.u32(..)),
            mtu,
            operation,
            msn: random.u32(..),
            first: !is_part || random.bool(),
            last: !is_part,
            solicited: random.bool(),
            immediate: random.bool().then(|| random.u32(..)),
            invalidate: random.bool().then(|| random.u32(..)),
            damaged: random.bool(),
        },
        ..Burst::default()
    };
    let len = len - if is_part { len % mtu.bytes() } else { 0 };
    burst.payload.set_owned(&bytes(random, len as usize));
    burst
}
