//! Showing bytes that make no sense.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::context::Service;
use uhca_fw_cmds::mthca::RecordKind;
use uhca_fw_cmds::trace::{Item, Kind};
use uhca_fw_cmds::wqe::SendOpcode;

#[test]
fn any_bytes_make_one_line_and_fields_inside_them() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let kinds = [
            Kind::Command,
            Kind::Answer,
            Kind::Send(Service(random.u8(..8)), SendOpcode(random.u8(..32))),
            Kind::Receive,
            Kind::SharedReceive,
            Kind::SendDoorbell,
            Kind::BlueFlame,
            Kind::ArmDoorbell,
            Kind::EqDoorbell,
            Kind::EqArm,
            Kind::Record(RecordKind(random.u8(..8))),
            Kind::Cqe,
            Kind::Eqe,
        ];
        let byte = |_| [0, 0, 0x80, 0xff, random.u8(..0x40)][random.usize(..5)];
        let bytes: Vec<u8> = (0..320).map(byte).collect();
        let item = Item {
            family: [Family::Mthca, Family::Mlx4][random.usize(..2)],
            kind: kinds[random.usize(..kinds.len())],
            object: random.u32(..),
            bytes: &bytes[..random.usize(..=bytes.len())],
        };
        assert!(!format!("{item} {}", item.raw()).contains('\n'));
        item.fields(&mut |_, bits| assert!(bits.end <= item.bytes.len() * 8));
    }
}
