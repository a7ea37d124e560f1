//! What firmware answers. The values are real cards', changed where two fields would look alike.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::port::PortLimits;
use uhca_fw_cmds::query::{
    Adapter, DeviceLimits, Features, Firmware, FunctionLimits, Version, WindowFeatures,
};

use crate::{bytes, decode};

/// `mthca_QUERY_FW` and `mlx4_QUERY_FW`. The third part of the version comes before the second.
#[test]
fn firmware() {
    pin! { MTHCA Firmware[0x100] {
        0x00 "0504 0001 0000 0002" => area_pages: 1284, version: Version::new(1, 2, 0);
        0x0f "04" => log_commands: 4;
        0x20 "0000000c 900f00d8" => clear_interrupt: 0xc_900f_00d8;
        0x30 "0000000c 90082a50 00000010" => error_buffer: 0xc_9008_2a50, error_buffer_words: 16;
        0x40 "0000000c 90061748" => eq_arm: 0xc_9006_1748;
        0x48 "0000000c 90072000" => eq_consumers: 0xc_9007_2000;
    }}
    pin! { MLX4 Firmware[0x100] {
        0x00 "0606 0002 01f4 000b" => area_pages: 1542, version: Version::new(2, 11, 500);
        0x0a "0003" => interface_revision: 3;
        0x0f "04" => log_commands: 4;
        0x20 "00000000 000f0058" => clear_interrupt: 0xf_0058;
        0x30 "00000000 0001f020 00000010" => error_buffer: 0x1_f020, error_buffer_words: 16;
        0x3c "40" => error_buffer_bar_pair: 1;
    }}
}

#[test]
fn versions_are_ordered_by_number_and_not_as_they_are_stored() {
    let ascending = [(1, 0, 800), (1, 2, 0), (2, 9, 1000), (2, 11, 500)];
    let ascending = ascending.map(|(major, minor, patch)| Version::new(major, minor, patch));
    for (i, a) in ascending.iter().enumerate() {
        for (j, b) in ascending.iter().enumerate() {
            assert_eq!(a.is_older_than(*b), i < j, "{a} and {b}");
        }
    }
    assert_eq!(ascending[3].to_string(), "2.11.500");
}

/// `mthca_QUERY_DEV_LIM`.
#[test]
fn limits_on_mthca() {
    pin! { MTHCA DeviceLimits[0x100] {
        0x10 "0d 0e 0a 18" => log_srq_depth: 13, log_qp_depth: 14, log_reserved_qps: 10, log_qps: 24;
        0x14 "60 0a" => log_reserved_srqs: 6, log_srqs: 10;
        0x19 "11 07 17" => log_cq_depth: 17, log_reserved_cqs: 7, log_cqs: 23;
        0x1d "16 01 06" => log_mpts: 22, reserved_eqs: 1, log_eqs: 6;
        0x20 "30 00 04" => log_reserved_mtts: 3, log_reserved_mpts: 4;
        0x29 "07 00 05" => log_requester_depth: 7, log_responder_depth: 5;
        0x35 "0f 43 82" => ack_delay: 15, max_mtu: 4, widths: 3, lanes: 8, ports: 2;
        0x3b "05" => log_gids: 5;
        0x3f "06" => log_pkeys: 6;
        0x48 "10 03 00 0c" => reserved_uars: 1, log_uar_mib: 3, log_min_page_bytes: 12;
        0x51 "1e 01f0" => send_segments: 30, send_wqe_bytes: 496;
        0x55 "1b 01c0" => receive_segments: 27, receive_wqe_bytes: 448;
        0x64 "40 17" => reserved_pds: 4, log_pds: 23;
        0x82 "0100 0000 0080" => qp_entry_bytes: 256, qp_extension_entry_bytes: 128;
        0x88 "0200 0040" => eq_entry_bytes: 512, cq_entry_bytes: 64;
        0x8c "0020 0010" => srq_entry_bytes: 32, uar_entry_bytes: 16;
        0x90 "0008 0400" => mtt_entry_bytes: 8, mpt_entry_bytes: 1024;
        0xa0 "0000007f c0000000" => max_icm_bytes: 523_264 << 20;
    }}
}

/// `mlx4_QUERY_DEV_CAP`.
#[test]
fn limits_on_mlx4() {
    pin! { MLX4 DeviceLimits[0x100] {
        0x10 "0d 0e 06 18" => log_srq_depth: 13, log_qp_depth: 14, log_reserved_qps: 6, log_qps: 24;
        0x14 "50 17" => log_reserved_srqs: 5, log_srqs: 23;
        0x19 "16 07 15" => log_cq_depth: 22, log_reserved_cqs: 7, log_cqs: 21;
        0x1d "14 03 09" => log_mpts: 20, log_reserved_eqs: 3, log_eqs: 9;
        0x20 "50 00 08" => log_reserved_mtts: 5, log_reserved_mpts: 8;
        0x26 "0400" => system_eqs: 1024;
        0x29 "07 00 04" => log_requester_depth: 7, log_responder_depth: 4;
        0x35 "0f 00 02 1e" => ack_delay: 15, ports: 2, log_message_bytes: 30;
        0x48 "70 02 00 09" => reserved_uars: 7, log_uar_mib: 2, log_min_page_bytes: 9;
        0x4c "80 09 03" => blueflame: true, log_blueflame_bytes: 9, log_blueflame_registers: 3;
        0x51 "3e 03f0" => send_segments: 62, send_wqe_bytes: 1008;
        0x55 "20 0200" => receive_segments: 32, receive_wqe_bytes: 512;
        0x64 "40 11 20" => reserved_pds: 4, log_pds: 17, reserved_xrc_domains: 2;
        0x80 "0020 0100" => responder_entry_bytes: 32, qp_entry_bytes: 256;
        0x84 "0001 0040" => qp_auxiliary_entry_bytes: 1, qp_extension_entry_bytes: 64;
        0x88 "0200 0080" => eq_entry_bytes: 512, cq_entry_bytes: 128;
        0x8c "0010 0400" => srq_entry_bytes: 16, control_mpt_entry_bytes: 1024;
        0x90 "0008 0800" => mtt_entry_bytes: 8, mpt_entry_bytes: 2048;
        0x94 "000002c2" => windows: WindowFeatures::ALL;
        0xa0 "00100000 00000000" => max_icm_bytes: 1 << 52;
    }}
}

/// Linux masks three bits of the byte on mthca, and four on mlx4.
#[test]
fn the_count_of_eqs_is_as_wide_as_linux_takes_it() {
    let answer = bytes(0x100, &[(0x1f, "ff")]);
    let most = |family: Family| decode::<DeviceLimits>(family, &answer).most(Object::Eq);
    assert_eq!((most(Family::Mthca), most(Family::Mlx4)), (128, 32768));
}

/// `DEV_LIM_FLAG_*` and `MLX4_DEV_CAP_FLAG_*`.
#[test]
fn feature_bits() {
    pin! { BOTH DeviceLimits[0x100] { 0x44 "00000001" => features.rc: true; }}
    pin! { BOTH Features[8] { 4 "00000002" => uc: true; }}
    pin! { BOTH Features[8] { 4 "00000004" => ud: true; }}
    pin! { BOTH Features[8] { 4 "00000040" => srq: true; }}
    pin! { BOTH Features[8] { 4 "00000100" => counts_bad_pkeys: true; }}
    pin! { BOTH Features[8] { 4 "00000200" => counts_bad_qkeys: true; }}
    pin! { MLX4 Features[8] { 4 "00001000" => dual_protocol: true; }}
    pin! { BOTH Features[8] { 4 "00040000" => atomics: true; }}
    pin! { BOTH Features[8] { 4 "00100000" => checks_address_port: true; }}
    pin! { MLX4 Features[8] { 0 "20000000" => wide_eqes: true; }}
    pin! { MLX4 Features[8] { 0 "40000000" => wide_cqes: true; }}
}

#[test]
fn the_flags_of_real_cards() {
    let sinai: Features = decode(Family::Mthca, &0x0037_0347u64.to_be_bytes());
    let pro: Features = decode(Family::Mlx4, &0xeeff_1f9d_f677_fbefu64.to_be_bytes());
    for card in [sinai, pro] {
        assert!(card.rc && card.uc && card.ud && card.srq && card.atomics);
    }
    assert!(pro.wide_cqes && pro.wide_eqes && !sinai.wide_cqes);
}

/// `mlx4_QUERY_FUNC` and `mlx4_QUERY_PORT`.
#[test]
fn function_and_port() {
    pin! { MLX4 FunctionLimits[0x100] {
        0x04 "001c 009c" => reserved_eqs: 28, eqs: 156;
        0x0b "07" => reserved_uars: 7;
    }}
    pin! { MLX4 PortLimits[0x100] {
        0x00 "01 05" => infiniband: true, max_mtu: 5;
        0x06 "03 76" => widths: 3, log_gids: 7, log_pkeys: 6;
        0x0a "54 08" => log_vlans: 5, log_macs: 4, lanes: 8;
    }}
    pin! { MLX4 PortLimits[0x100] { 0x00 "0a" => ethernet: true, prefers_ethernet: true; }}
}

/// `mlx4_dev_cap`: the driver chooses the type of a port that can be either, whatever its hint.
#[test]
fn a_ports_type() {
    let runs_infiniband = |hex: &str| {
        decode::<PortLimits>(Family::Mlx4, &bytes(0x100, &[(0, hex)])).runs_infiniband()
    };
    assert_eq!(["01", "03", "09", "0b"].map(runs_infiniband), [true; 4]);
    assert_eq!(["00", "02", "0a"].map(runs_infiniband), [false; 3]);
}

/// `mthca_QUERY_ADAPTER` and `get_board_id`.
#[test]
fn adapter() {
    pin! { BOTH Adapter[0x100] {
        0x10 "3d" => interrupt_bit: 61;
        0xf0 "305f544d 31303432 30303034 00000031"
            => board_id: Adapter::reverse_words(*b"MT_0240140001\0\0\0");
    }}
}
