//! The contexts of regions and queues.

use uhca_fw_cmds::context::*;
use uhca_fw_cmds::{Family, mthca};

const GID: [u8; 16] = 0xfe80_0000_0000_0000_0002_c903_0001_2345u128.to_be_bytes();

/// `struct mthca_mpt_entry` and `struct mlx4_mpt_entry`.
#[test]
fn region() {
    pin! { MTHCA Mpt[0x40] {
        0x00 "f0020d00" => owner: Mpt::SOFTWARE_OWNS, host_memory: true, region: true,
            rights.local_read: true, rights.local_write: true;
        0x04 "00000009" => log_page: 21 - Mpt::page_bias(Family::Mthca);
        0x08 "00820029 00abcdef" => key: 0x82_0029, pd: 0xab_cdef;
        0x10 "00007f12 34567890" => start: 0x7f12_3456_7890;
        0x18 "00000001 00000002" => length: 0x1_0000_0002;
        0x2c "00000003 20000040" => translation: 0x3_2000_0040;
    }}
    pin! { MLX4 Mpt[0x40] {
        0x00 "f0020300" => owner: Mpt::SOFTWARE_OWNS, host_memory: true, physical: true, region: true;
        0x08 "77000100" => key: 0x7700_0100;
        0x0c "0301cdef" => invalidation: Mpt::MAY_INVALIDATE, pd: 0x1_cdef;
        0x10 "00007f12 34567890" => start: 0x7f12_3456_7890;
        0x18 "ffffffff ffffffff" => length: u64::MAX;
        0x2c "00000001 00000208" => translation: 0x1_0000_0208;
        0x38 "00000015" => log_page: 21 - Mpt::page_bias(Family::Mlx4);
    }}
    pin! { BOTH Rights[4] { 2 "04" => local_read: true; }}
    pin! { BOTH Rights[4] { 2 "08" => local_write: true; }}
    pin! { BOTH Rights[4] { 2 "10" => remote_read: true; }}
    pin! { BOTH Rights[4] { 2 "20" => remote_write: true; }}
    pin! { BOTH Rights[4] { 2 "40" => atomic: true; }}
    pin! { BOTH Rights[4] { 2 "80" => bind: true; }}
    pin! { MLX4 Mpt[0x40] { 0x00 "30000000 00000080" => owner: Mpt::FREE, tied_to_qp: true; }}
}

/// `arbel_hw_index_to_key` and `adjust_key`.
#[test]
fn keys() {
    assert_eq!(Mpt::request_key(0x1234_5678), 0x3456_7812);
    assert_eq!(Mpt::key_field(0x3456_7812), 0x1234_5678);
    assert_eq!(mthca::sinai_key(0xff12_3458), 0x0092_3458);
    assert_eq!(mthca::sinai_key(0xff92_3457), 0x0012_3457);
}

/// `struct mthca_eq_context` and `struct mlx4_eq_context`.
#[test]
fn event_queue() {
    pin! { MTHCA EqContext[0x40] {
        0x00 "01040900" => hardware_owns: true, translated: true, state: EqContext::ARMED;
        0x0c "11" => log_entries: 17;
        0x17 "82" => interrupt: 2 + EqContext::vector_bias(Family::Mthca);
        0x18 "00abcdef 12345678" => pd: 0xab_cdef, lkey: 0x1234_5678;
    }}
    pin! { MLX4 EqContext[0x40] {
        0x00 "00000900" => state: EqContext::ARMED;
        0x0c "11" => log_entries: 17;
        0x17 "02" => interrupt: 2 + EqContext::vector_bias(Family::Mlx4);
        0x18 "09 0000 12 34567898" => pages.log_pages: 9, pages.translation: 0x12_3456_7898;
    }}
}

/// `struct mthca_cq_context` and `struct mlx4_cq_context`.
#[test]
fn completion_queue() {
    pin! { MTHCA CqContext[0x40] {
        0x00 "00040000" => translated: true;
        0x0c "11 0007ff" => log_entries: 17, uar: 0x7ff;
        0x10 "00000002 00000003" => error_eq: 2, eq: 3;
        0x18 "00abcdef 12345678" => pd: 0xab_cdef, lkey: 0x1234_5678;
        0x30 "00810080" => number: 0x81_0080;
        0x34 "00007fff 00000004" => consumer_record: 0x7fff, arm_record: 4;
    }}
    pin! { MLX4 CqContext[0x40] {
        0x0c "16 000080" => log_entries: 22, uar: 128;
        0x10 "0010 0020" => moderation_micros: 16, moderation_count: 32;
        0x17 "1d" => eq: 29;
        0x18 "09 0000 12 34567898" => pages.log_pages: 9, pages.translation: 0x12_3456_7898;
        0x38 "00007f12 34567890" => consumer_record: 0x7f12_3456_7890;
    }}
}

/// `struct mthca_arbel_srq_context` and `struct mlx4_srq_context`.
#[test]
fn shared_receive_queue() {
    pin! { MTHCA SrqContext[0x30] {
        0x00 "0e 810040" => log_entries: 14, number: 0x81_0040;
        0x04 "12345678 00007ffe" => lkey: 0x1234_5678, record: 0x7ffe;
        0x0c "a00007ff" => log_stride: 5, uar: 0x7ff;
        0x18 "01 abcdef 0123" => eq: 1, pd: 0xab_cdef, limit: 0x123;
    }}
    pin! { MLX4 SrqContext[0x30] {
        0x00 "0e 810040 05" => log_entries: 14, number: 0x81_0040, log_stride: 5;
        0x06 "0002" => xrc_domain: 2;
        0x10 "09 0000 12 34567898" => pages.log_pages: 9, pages.translation: 0x12_3456_7898;
        0x18 "0001cdef 0123" => pd: 0x1_cdef, limit: 0x123;
        0x28 "00007f12 34567890" => record: 0x7f12_3456_7890;
    }}
}

/// `struct mthca_qp_context`.
#[test]
fn queue_pair_on_mthca() {
    pin! { MTHCA QpContext[0xf8] {
        0x00 "30011900" => state: QpState::RTS, service: Service::UC,
            migration: QpContext::MIGRATED, descriptor_events: true;
        0x08 "9f 4b" => mtu: 4, log_message_bytes: 31, log_receive_entries: 9, log_receive_stride: 3;
        0x0a "3c 02" => log_send_entries: 7, log_send_stride: 4, schedule_queue: 2;
        0x0c "000007ff 00810404 00fedcba" => uar: 0x7ff, number: 0x81_0404, peer: 0xfe_dcba;
        0x20 "0200003f" => port: 2, pkey_index: 63;
        0x24 "c0 85 bfff" => rnr_retries: 6, route.global: true, route.path_bits: 5, route.dlid: 0xbfff;
        0x28 "70 1f 00 40" => timeout: 14, route.gid_index: 31, route.hop_limit: 64;
        0x2c "9abcdef1" => route.level: 9, route.traffic_class: 0xab, route.flow_label: 0xc_def1;
        0x30 "fe800000 00000000 0002c903 00012345" => route.dgid: GID;
        0x44 "a0" => alternate_rnr_retries: 5;
        0x64 "00abcdef 00000000 12345678" => pd: 0xab_cdef, lkey: 0x1234_5678;
        0x70 "a9e5c008" => log_ack_interval: 10, log_flight: 9, log_requester_depth: 7, retries: 5,
            may_request.read: true, may_request.write: true, signal_all_sends: true;
        0x78 "00123456 00810080" => send_psn: 0x12_3456, send_cq: 0x81_0080;
        0x80 "00010000 00000005" => send_offset: 0x1_0000, send_record: 5;
        0x90 "00406008" => log_responder_depth: 2, serves.write: true, serves.atomic: true,
            signal_all_receives: true;
        0x94 "0c 654321" => rnr_delay: 12, receive_psn: 0x65_4321;
        0x98 "25020200 00820081" => responder_entries: 0x2502_0200, receive_cq: 0x82_0081;
        0xa4 "00007ffd 80010000" => receive_record: 0x7ffd, qkey: 0x8001_0000;
        0xac "01 830040" => uses_srq: true, srq: 0x83_0040;
    }}
}

/// `struct mlx4_qp_context`.
#[test]
fn queue_pair_on_mlx4() {
    pin! { MLX4 QpContext[0xf8] {
        0x00 "20031800" => state: QpState::RTR, service: Service::UD, migration: QpContext::MIGRATED;
        0x04 "0001cdef" => pd: 0x1_cdef;
        0x08 "be 4b" => mtu: 5, log_message_bytes: 30, log_receive_entries: 9, log_receive_stride: 3;
        0x0a "3c" => log_send_entries: 7, log_send_stride: 4;
        0x0c "00000080 00410048 00fedcba" => uar: 128, number: 0x41_0048, peer: 0xfe_dcba;
        0x1b "7f ff" => pkey_index: 127, counter: QpContext::NO_COUNTER;
        0x1d "85 bfff" => route.global: true, route.path_bits: 5, route.dlid: 0xbfff;
        0x20 "70 7f 00 40" => timeout: 14, route.gid_index: 127, route.hop_limit: 64;
        0x24 "0abcdef1" => route.traffic_class: 0xab, route.flow_label: 0xc_def1;
        0x28 "fe800000 00000000 0002c903 00012345" => route.dgid: GID;
        0x38 "e7" => schedule.data: true, schedule.second_port: true, schedule.level: 9,
            schedule.policy: Schedule::POLICY;
        0x70 "80e5c000" => log_ack_interval: 8, log_requester_depth: 7, retries: 5, rnr_retries: 6;
        0x78 "00123456 00810080" => send_psn: 0x12_3456, send_cq: 0x81_0080;
        0x90 "0080a010" => log_responder_depth: 4, serves.read: true, serves.atomic: true,
            no_credits: true;
        0x94 "0c 654321" => rnr_delay: 12, receive_psn: 0x65_4321;
        0x9c "00820081 00007f12 34567890" => receive_cq: 0x82_0081, receive_record: 0x7f12_3456_7890;
        0xa8 "80010000 01 830040" => qkey: 0x8001_0000, uses_srq: true, srq: 0x83_0040;
        0xc8 "09 0000 12 34567898" => pages.log_pages: 9, pages.translation: 0x12_3456_7898;
    }}
}

/// `struct mthca_qp_param`, `MTHCA_QP_OPTPAR_*` and `MLX4_QP_OPTPAR_*`.
#[test]
fn transition() {
    pin! { BOTH QpTransition[0x100] {
        0x00 "00010000" => changes.schedule: true;
        0x08 "60070000" => context.state: QpState::ERROR, context.service: Service::MLX;
    }}
    pin! { BOTH OptParamMask[4] { 2 "0002" => serves_read: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0004" => serves_atomic: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0008" => serves_write: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0010" => pkey_index: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0020" => qkey: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0040" => rnr_delay: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0080" => route: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0100" => requester_depth: true; }}
    pin! { BOTH OptParamMask[4] { 2 "0200" => responder_depth: true; }}
    pin! { MTHCA OptParamMask[4] { 2 "0800" => port: true; }}
    pin! { BOTH OptParamMask[4] { 2 "1000" => retries: true; }}
    pin! { MTHCA OptParamMask[4] { 2 "2000" => alternate_rnr_retries: true; }}
    pin! { MLX4 OptParamMask[4] { 2 "2000" => rnr_retries: true; }}
    pin! { BOTH OptParamMask[4] { 2 "4000" => timeout: true; }}
    pin! { MTHCA OptParamMask[4] { 2 "8000" => rnr_retries: true; }}
}

/// Where iPXE's queues start, from `MT25218_PRM.h` and `MT25408_PRM.h`. Linux leaves all of these
/// 0.
#[test]
fn buffers_that_start_anywhere() {
    pin! { MTHCA EqContext[0x40] { 0x04 "00000001 00234560" => start: 0x1_0023_4560; }}
    pin! { MTHCA CqContext[0x40] { 0x04 "00000001 00234560" => start: 0x1_0023_4560; }}
    pin! { MLX4 EqContext[0x40] {
        0x00 "00020000" => ignores_overrun: true;
        0x08 "00000fe0" => page_offset: 127;
    }}
    pin! { MLX4 CqContext[0x40] { 0x08 "00000fe0" => page_offset: 127; }}
    pin! { MTHCA QpContext[0xf8] {
        0x68 "00000001" => start_high: 1;
        0xa0 "00234540" => receive_offset: 0x23_4540;
    }}
    pin! { MLX4 QpContext[0xf8] { 0x90 "00000fc0" => page_offset: 63; }}
    pin! { MLX4 Mpt[0x40] { 0x28 "00400000" => whole: true; }}
}
