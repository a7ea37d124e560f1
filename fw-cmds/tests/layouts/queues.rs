//! What the data path touches: WQEs, doorbells, records, CQEs and EQEs.

use uhca_fw_cmds::Family::{Mlx4, Mthca};
use uhca_fw_cmds::cqe::{Arrival, ConsumerRecord, Cqe, Failure, Outcome, Owner, Syndrome};
use uhca_fw_cmds::eqe::{
    CommandEqe, Eqe, EventKind, LaneMapEqe, PortInfoEqe, PortTableEqe, WarningEqe,
};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::mlx4::{self, ArmRecord, EqDoorbell, Extent, Ownership};
use uhca_fw_cmds::mthca::{self, Link, RecordKind, RecordTag};
use uhca_fw_cmds::uar::{self, ArmDoorbell, Trigger};
use uhca_fw_cmds::wqe::*;
use uhca_fw_cmds::{Family, Layout};
use zerocopy::IntoBytes;

use crate::{BOTH, MLX4, MTHCA, bytes, check, decode};

/// `struct mthca_next_seg` and `struct mlx4_wqe_ctrl_seg`.
#[test]
fn control_segment() {
    pin! { MTHCA Link[8] {
        0 "00012350" => next: 0x1_2340 / Link::OFFSET_UNIT, opcode: SendOpcode::READ;
        4 "0000009f" => rung: true, units: 31;
    }}
    pin! { MTHCA Link[8] { 7 "40" => fence: true; }}
    pin! { MTHCA SendFlags[8] {
        0 "00000009 deadbeef" => completion: 1, ordinary: true, immediate: 0xdead_beef;
    }}
    pin! { MLX4 Ownership[4] {
        0 "80 1234 0b" => odd_lap: true, count: 0x1234, opcode: SendOpcode::SEND_IMMEDIATE;
    }}
    pin! { MLX4 Extent[4] { 0 "410048 45" => qpn: 0x41_0048, fence: true, units: 5; }}
    pin! { MLX4 SendFlags[8] {
        0 "0000000c deadbeef" => completion: SendFlags::SIGNALLED, immediate: 0xdead_beef;
    }}
    pin! { BOTH SendFlags[8] { 3 "02" => solicited: true; }}
    // `struct mthca_mlx_seg` and `struct mlx4_wqe_mlx_seg`.
    pin! { MTHCA MlxFlags[8] {
        0 "00020508 1234" => management_lane: true, level: 5, completion: 1, dlid: 0x1234;
    }}
    pin! { MLX4 MlxFlags[8] {
        0 "0001000c ffff" => permissive: true, completion: SendFlags::SIGNALLED, dlid: 0xffff;
    }}

    // The bit below mthca's CQ_UPDATE asks for an event, and must stay clear.
    let signalled = SendFlags {
        completion: SendFlags::SIGNALLED,
        ..Default::default()
    };
    assert_eq!(signalled.encode_for(Mthca)[0], 0x08);
}

/// `MTHCA_OPCODE_*` and `MLX4_OPCODE_*`, which agree.
#[test]
fn send_opcodes() {
    let opcodes = [
        (SendOpcode::SEND_INVALIDATE, 0x01),
        (SendOpcode::WRITE, 0x08),
        (SendOpcode::WRITE_IMMEDIATE, 0x09),
        (SendOpcode::SEND, 0x0a),
        (SendOpcode::SEND_IMMEDIATE, 0x0b),
        (SendOpcode::READ, 0x10),
        (SendOpcode::COMPARE_SWAP, 0x11),
        (SendOpcode::FETCH_ADD, 0x12),
        (SendOpcode::BIND, 0x18),
        (SendOpcode::INVALIDATE, 0x1b),
    ];
    for (ours, theirs) in opcodes {
        assert_eq!(ours.0, theirs, "{ours:?}");
    }
}

/// The `raddr`, `atomic`, `data` and `inline` segments of both families.
#[test]
fn memory_segments() {
    pin! { BOTH RemoteSegment[16] {
        0 "00007f12 34567890 87654321" => address: 0x7f12_3456_7890, rkey: 0x8765_4321;
    }}
    pin! { BOTH AtomicSegment[16] {
        0 "01020304 05060708" => operand: 0x0102_0304_0506_0708;
        8 "11121314 15161718" => expected: 0x1112_1314_1516_1718;
    }}
    pin! { BOTH DataSegment[16] {
        0 "7fffffff 87654321" => bytes: DataSegment::MAX_BYTES, lkey: 0x8765_4321;
        8 "00007f12 34567890" => address: 0x7f12_3456_7890;
    }}
    check(BOTH, DataSegment::END, &bytes(16, &[(4, "00000100")]));
    pin! { BOTH InlineHeader[4] { 0 "8000002c" => inline: true, bytes: 44; }}
}

/// `struct mthca_arbel_ud_seg` with `struct mthca_av`, and their mlx4 twins.
#[test]
fn datagram_segment() {
    pin! { BOTH DatagramSegment[48] {
        0x00 "02 01cdef" => port: 2, pd: 0x1_cdef;
        0x05 "85 c001" => route.global: true, route.path_bits: 5, route.dlid: 0xc001;
        0x09 "21 00 40" => route.gid_index: 33, route.hop_limit: 64;
        0x0c "9abcdef1" => route.level: 9, route.traffic_class: 0xab, route.flow_label: 0xc_def1;
        0x10 "ff12401b ffff0000 00000000 ffffffff"
            => route.dgid: 0xff12_401b_ffff_0000_0000_0000_ffff_ffffu128.to_be_bytes();
        0x20 "00ffffff 00000b1b" => destination: 0xff_ffff, qkey: 0xb1b;
    }}
    pin! { MTHCA DatagramSegment[48] {
        0x0a "30" => message_size: DatagramSegment::MESSAGE_2K;
        0x1c "00000002" => route.dgid: mthca::LOCAL_DGID;
    }}
}

/// `mthca_arbel_post_srq_recv`, and `struct mlx4_wqe_srq_next_seg`.
#[test]
fn srq_link() {
    for (family, hex) in [(Mthca, "00012301"), (Mlx4, "00000123")] {
        let link = SrqLink::to(family, 0x123, 256);
        let expected = bytes(4, &[(0, hex)]);
        assert_eq!(link.encode_for(family).as_bytes(), expected);
        assert_eq!(
            decode::<SrqLink>(family, &expected).index(family, 256),
            0x123
        );
    }
}

/// `set_kernel_sq_size`: the queue with the larger stride comes first, and on a tie the send queue.
#[test]
fn mlx4_queue_order() {
    assert_eq!(mlx4::queue_offsets((128, 64), (16, 16)), (0, 8192));
    assert_eq!(mlx4::queue_offsets((128, 64), (16, 64)), (0, 8192));
    assert_eq!(mlx4::queue_offsets((128, 64), (16, 128)), (2048, 0));
}

/// `mthca_arbel_post_send`, `mthca_arbel_arm_cq` and `mthca_alloc_db`.
#[test]
fn doorbells_and_records_on_mthca() {
    use mthca::SendDoorbell;
    assert_eq!((mthca::SEND_DOORBELL_OFFSET, uar::ARM_OFFSET), (0x10, 0x20));
    pin! { MTHCA SendDoorbell[8] {
        0 "ff 1234 2a" => count: 255, first: 0x1234, fence: true, opcode: SendOpcode::SEND;
        4 "810404 1f" => qpn: 0x81_0404, units: 31;
    }}
    pin! { MTHCA ArmDoorbell[8] {
        0 "31 810080" => sequence: 3, trigger: Trigger::SOLICITED, cq: 0x81_0080;
        4 "fedcba98" => consumer: 0xfedc_ba98;
    }}
    pin! { MTHCA RecordTag[4] {
        0 "810080 5a" => queue: 0x81_0080, kind: RecordKind::CQ_ARM, sequence: 3, trigger: Trigger::ANY;
    }}
    pin! { MTHCA RecordTag[4] { 3 "20" => kind: RecordKind::CQ_CONSUMER; }}
    pin! { MTHCA RecordTag[4] { 3 "60" => kind: RecordKind::SEND; }}
    pin! { MTHCA RecordTag[4] { 3 "80" => kind: RecordKind::RECEIVE; }}
    pin! { MTHCA RecordTag[4] { 3 "a0" => kind: RecordKind::SRQ; }}
    pin! { MTHCA ConsumerRecord[4] { 0 "fedcba98" => index: 0xfedc_ba98; }}
    pin! { MTHCA PostedRecord[4] { 2 "fedc" => count: 0xfedc; }}

    let lower_group = (1..=5).filter(|&kind| RecordKind(kind).grows_upwards());
    assert_eq!(lower_group.collect::<Vec<u8>>(), [2, 3]);
}

/// `mlx4_post_send`, `mlx4_cq_arm`, `eq_set_ci` and `mlx4_get_eq_uar`.
#[test]
fn doorbells_and_records_on_mlx4() {
    use mlx4::SendDoorbell;
    assert_eq!(mlx4::SEND_DOORBELL_OFFSET, 0x14);
    pin! { MLX4 SendDoorbell[4] { 0 "410048" => qpn: 0x41_0048; }}
    pin! { MLX4 ArmDoorbell[8] {
        0 "12 810080" => sequence: ArmDoorbell::FIRST_SEQUENCE, trigger: Trigger::ANY, cq: 0x81_0080;
        4 "00dcba98" => consumer: 0xdc_ba98;
    }}
    pin! { MLX4 ArmRecord[4] {
        0 "31 dcba98" => sequence: 3, trigger: Trigger::SOLICITED, consumer: 0xdc_ba98;
    }}
    pin! { MLX4 EqDoorbell[4] { 0 "80 dcba98" => arm: true, consumer: 0xdc_ba98; }}
    pin! { MLX4 PostedRecord[4] { 2 "fedc" => count: 0xfedc; }}

    let past_24_bits = ConsumerRecord {
        index: 0xfedc_ba98,
        ..Default::default()
    };
    assert_eq!(past_24_bits.encode_for(Mlx4)[0], 0xdc_ba98);

    for (eq, offset) in [(0, 0x800), (3, 0x818), (28, 0x7800), (509, 0x7f808)] {
        assert_eq!(EqDoorbell::offset(eq), offset);
        assert_eq!(EqDoorbell::at(offset), Some(eq));
    }
    assert_eq!([0x7f8, 0x804, 0x820].map(EqDoorbell::at), [None; 3]);
}

/// `struct mthca_cqe`, `struct mlx4_cqe` and their `err` forms.
#[test]
fn completion() {
    pin! { MTHCA Cqe[32] {
        0x00 "00810404" => qpn: 0x81_0404;
        0x08 "00fedcba" => source_qpn: 0xfe_dcba;
        0x0c "90 85 bfff" => level: 9, global: true, path_bits: 5, slid: 0xbfff;
        0x10 "deadbeef 80000000" => immediate: 0xdead_beef, bytes: 1 << 31;
        0x18 "00012340 0a 80" => wqe: 0x1_2340, opcode: 0x0a, send: true;
    }}
    pin! { MLX4 Cqe[32] {
        0x00 "00410048 deadbeef" => qpn: 0x41_0048, immediate: 0xdead_beef;
        0x08 "85 fedcba" => global: true, path_bits: 5, source_qpn: 0xfe_dcba;
        0x0c "9000 bfff" => level: 9, slid: 0xbfff;
        0x14 "40000000 fedc" => bytes: 1 << 30, wqe: 0xfedc;
        0x1f "4a" => opcode: 0x0a, send: true;
    }}
    pin! { MTHCA Failure[32] {
        0x10 "15 81" => syndrome: Syndrome::RETRIES_EXCEEDED, vendor_syndrome: 0x81;
    }}
    pin! { MLX4 Failure[32] {
        0x1a "88 13" => vendor_syndrome: 0x88, syndrome: Syndrome::REMOTE_ACCESS;
    }}
    assert_eq!(Cqe::pkey_in_immediate(Mthca, 63), 0x003f_0000);
    assert_eq!(Cqe::pkey_in_immediate(Mlx4, 127), 0x7f);
}

/// `mthca_poll_one` and `mlx4_ib_poll_one`, by an entry's last word.
#[test]
fn outcomes() {
    use Arrival::{Send, SendImmediate, WriteImmediate};
    use Outcome::{Failed, Received, Sent};
    let cases: [(Family, &str, Outcome); 18] = [
        (Mthca, "10800000", Sent(SendOpcode::READ)),
        // A receive has the opcode of its last packet: RC, UC and UD differ in the top three bits.
        (Mthca, "02000000", Received(Send)),
        (Mthca, "04000000", Received(Send)),
        (Mthca, "64000000", Received(Send)),
        (Mthca, "03000000", Received(SendImmediate)),
        (Mthca, "65000000", Received(SendImmediate)),
        (Mthca, "09000000", Received(WriteImmediate)),
        (Mthca, "2b000000", Received(WriteImmediate)),
        (Mthca, "fe000000", Failed { send: false }),
        (Mthca, "ff000000", Failed { send: true }),
        (Mlx4, "00000048", Sent(SendOpcode::WRITE)),
        (Mlx4, "000000d2", Sent(SendOpcode::FETCH_ADD)),
        (Mlx4, "00000000", Received(WriteImmediate)),
        (Mlx4, "00000081", Received(Send)),
        (Mlx4, "00000002", Received(SendImmediate)),
        (Mlx4, "00000003", Received(Arrival::SendInvalidate)),
        (Mlx4, "0000001e", Failed { send: false }),
        (Mlx4, "0000005e", Failed { send: true }),
    ];
    for (family, last_word, outcome) in cases {
        let entry: Cqe = decode(family, &bytes(32, &[(0x1c, last_word)]));
        assert_eq!(entry.outcome(family), outcome, "{family:?} {last_word}");
        let made = Cqe::default().with_outcome(family, outcome);
        assert_eq!(made.outcome(family), outcome);
    }
}

/// `cqe_sw` and `get_sw_cqe`.
#[test]
fn entry_ownership() {
    check(BOTH, Owner::EMPTY, &[0, 0, 0, 0x80]);
    for (index, odd_lap) in [(0, false), (63, false), (64, true), (128, false)] {
        let (clear, set) = ([0; 4], [0, 0, 0, 0x80]);
        check(MTHCA, Owner::when_written(Mthca, index, 64), &clear);
        let expected = if odd_lap { set } else { clear };
        check(MLX4, Owner::when_written(Mlx4, index, 64), &expected);
    }
}

/// `struct mthca_eqe` and `struct mlx4_eqe`.
#[test]
fn event() {
    pin! { BOTH Eqe[32] {
        0x01 "09 00 04" => kind: EventKind::PORT_CHANGED, detail: Eqe::PORT_ACTIVE;
        0x0c "20" => port: 2;
    }}
    pin! { BOTH Eqe[32] {
        0x01 "04" => kind: EventKind::CQ_ERROR;
        0x04 "00810080" => object: 0x81_0080;
        0x0f "01" => syndrome: Eqe::CQ_OVERRUN;
    }}
    pin! { BOTH CommandEqe[32] {
        0x01 "0a" => kind: EventKind::COMMAND;
        0x06 "beef" => token: 0xbeef;
        0x0f "22" => status: Status::NO_ATTACHED_MEMORY;
        0x10 "01234567 89abcdef" => output: 0x0123_4567_89ab_cdef;
    }}
    assert_eq!(EventKind::COMMAND.mask(), 0x400);
}

/// `port_mgmt_change` and `warming` in `struct mlx4_eqe`, and `MLX4_EQ_PORT_INFO_*_MASK`.
#[test]
fn events_of_mlx4_alone() {
    pin! { MLX4 PortInfoEqe[32] {
        0x01 "1d 00 15" => kind: EventKind::PORT_MANAGEMENT, attribute: Eqe::PORT_INFO;
        0x07 "02 0123 0456" => port: 2, manager_lid: 0x123, lid: 0x456;
        0x13 "09 fec00000 00000001" => manager_level: 9, gid_prefix: 0xfec0 << 48 | 1;
    }}
    pin! { MLX4 PortInfoEqe[32] { 0x0f "01" => manager_lid_changed: true; }}
    pin! { MLX4 PortInfoEqe[32] { 0x0f "02" => gid_prefix_changed: true; }}
    pin! { MLX4 PortInfoEqe[32] { 0x0f "04" => lid_changed: true; }}
    pin! { MLX4 PortInfoEqe[32] { 0x0f "08" => reregister: true; }}
    pin! { MLX4 PortInfoEqe[32] { 0x0f "10" => manager_level_changed: true; }}
    pin! { MLX4 PortTableEqe[32] { 0x07 "01 00000003 80000001" => port: 1, block: 3, changed: 1 << 31 | 1; }}
    pin! { MLX4 LaneMapEqe[32] {
        0x03 "17" => attribute: Eqe::LANE_MAP;
        0x08 "01020304 05060708" => lanes: [1, 2, 3, 4, 5, 6, 7, 8];
    }}
    pin! { MLX4 WarningEqe[32] {
        0x01 "1b 00 00 006a 0069" => kind: EventKind::FATAL_WARNING, celsius: 106, threshold: 105;
    }}
}

/// `struct mlx4_wqe_bind_seg` and `struct mlx4_wqe_local_inval_seg`.
#[test]
fn window_segments() {
    use mlx4::{BindSegment, InvalidateSegment};
    pin! { MLX4 BindSegment[32] {
        0x00 "a0000000 80000000" => atomic: true, remote_read: true, type_2: true;
        0x08 "87654321 12345678" => rkey: 0x8765_4321, lkey: 0x1234_5678;
        0x10 "00007f12 34567890 00000001 00000002" => address: 0x7f12_3456_7890, bytes: 0x1_0000_0002;
    }}
    pin! { MLX4 BindSegment[32] {
        0x00 "60000000 40000000" => remote_write: true, remote_read: true, zero_based: true;
    }}
    pin! { MLX4 InvalidateSegment[32] { 0x08 "87654321" => key: 0x8765_4321; }}
    pin! { MLX4 SendFlags[8] { 3 "80" => in_order: true; }}
}
