//! QP0 and QP1, whose packets the host builds itself.

use uhca_fw_cmds::command::{ConfGeneralQp, ConfSpecialQp};
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::wqe::{MlxFlags, SendOpcode};
use uhca_fw_cmds::{Family, Layout};
use uhca_hw_model::Rule;
use uhca_ib_wire::packet::{Envelope, Extension};
use uhca_ib_wire::{Lid, Pkey, Qpn};
use zerocopy::IntoBytes;

use crate::host::{DATA, Host, hosts, hosts_of};
use crate::queues::{LID, QP, data};

/// A packet from QP0 to its own port, and what else the card is told of it.
struct Smp {
    flags: MlxFlags,
    envelope: Envelope,
    source: Qpn,
    /// The bytes left off the end: those of the VCRC.
    cut: usize,
}

impl Smp {
    fn new() -> Self {
        let mut envelope = Envelope::default();
        (envelope.vl, envelope.dlid, envelope.opcode) = (15, Lid(LID), 0x64);
        envelope.pkey = Pkey::DEFAULT;
        Self {
            flags: MlxFlags {
                management_lane: true,
                dlid: LID,
                ..Default::default()
            },
            envelope,
            source: Qpn::new(0),
            cut: 2,
        }
    }

    /// Sends it, and says whether it arrived.
    fn send(&self, host: &mut Host, as_qp1: bool) -> bool {
        host.prepare();
        match as_qp1 {
            true => host.run::<ConfGeneralQp>(QP, &()),
            false => host.run::<ConfSpecialQp>(QP, &()),
        }
        host.connect_with(&host.transition(Service::MLX));
        let deth = Extension::Deth {
            qkey: 0,
            source: self.source,
        };
        let packet = self.envelope.seal([deth], &[7; 256]);
        host.write(DATA, &packet);
        host.post_receive(0, data(DATA + 1024, 296));
        let segment = data(DATA, (packet.len() - self.cut) as u32).encode();
        host.post_with(0, SendOpcode::SEND, self.flags, segment.as_bytes());
        host.read(DATA + 1024 + 40) == [7; 256]
    }
}

#[test]
fn qp0_receives_what_it_sends_to_its_own_lid() {
    for mut host in hosts() {
        assert!(Smp::new().send(&mut host, false));
        host.assert_broke_no_rule();
    }
}

#[test]
fn mlx_header() {
    type Mistake = fn(&mut Smp);
    let mistakes: [(Mistake, &str, bool); 7] = [
        (|smp| smp.flags.management_lane = false, "VL15", false),
        (|smp| smp.envelope.vl = 0, "VL15", true),
        (
            |smp| smp.source = Qpn::new(QP),
            "its number is 0 or 1",
            true,
        ),
        (|smp| smp.flags.dlid = 0x99, "another DLID or SL", false),
        (|smp| smp.envelope.sl = 3, "another DLID or SL", true),
        (|smp| smp.envelope.slid = Lid::PERMISSIVE, "SLR", true),
        (
            |smp| smp.cut += 4,
            "counts 288 bytes, and there are 284",
            false,
        ),
    ];
    for (mistake, detail, arrives) in mistakes {
        for mut host in hosts() {
            let mut smp = Smp::new();
            mistake(&mut smp);
            assert_eq!(smp.send(&mut host, false), arrives, "{detail}");
            host.assert_broke(Rule::MlxHeader, detail);
        }
    }
    for mut host in hosts_of(Family::Mthca) {
        assert!(!Smp::new().send(&mut host, true));
        host.assert_broke(Rule::MlxHeader, "VL15 is for QP0");
    }
}
