//! The firmware's answers, against the maker's lists of their fields: `MT25218_PRM.h`,
//! `MT25408_PRM.h` and `hermon.h`, which come with iPXE.

use uhca_fw_cmds::icm::Object;
use uhca_fw_cmds::port::PortLimits;
use uhca_fw_cmds::query::{DeviceLimits, Firmware, FunctionLimits};
use uhca_fw_cmds::{Family, Layout};
use zerocopy::IntoBytes;

use crate::{bytes, decode};

/// Each of these bits belongs to a field, so it comes through decoding and encoding.
#[track_caller]
fn assert_named<L: Layout>(family: Family, listed: &[(usize, &str)]) {
    let listed = bytes(L::BYTES, listed);
    let named = decode::<L>(family, &listed).encode_for(family);
    for (offset, (named, listed)) in named.as_bytes().iter().zip(listed).enumerate() {
        assert_eq!(*named, listed, "byte {offset:#x}");
    }
}

#[test]
fn every_listed_bit_has_a_name_on_mthca() {
    let firmware = [
        (0x00, "ffffffff ffffffff c000ffff 800000ff"),
        (0x10, "00000001"),
        (0x20, "ffffffff ffffffff"),
        (0x30, "ffffffff ffffffff ffffffff"),
        (0x40, "ffffffff ffffffff ffffffff ffffffff"),
        (0x50, "ffffffff ffffffff ffffffff ffffffff"),
        (0x60, "ffffffff ffffffff"),
    ];
    let limits = [
        (0x10, "ffff0f1f f01f0f1f 00ff0f1f ff3f0f07"),
        (0x20, "f0ff0f3f 00000000 003f003f f000003f"),
        (0x30, "00000001 001fffff 0000000f ffff000f"),
        (0x40, "00000000 033f03ff f03f00ff"),
        (0x50, "00ffffff 00ffffff"),
        (0x60, "00ff0fff f03ff03f"),
        (0x80, "ffffffff ffffffff ffffffff ffffffff"),
        (0x90, "ffffffff 00003f3f ffffffff 00000001"),
        (0xa0, "ffffffff ffffffff"),
    ];
    assert_named::<Firmware>(Family::Mthca, &firmware);
    assert_named::<DeviceLimits>(Family::Mthca, &limits);
}

#[test]
fn every_listed_bit_has_a_name_on_mlx4() {
    let firmware = [
        (0x00, "ffffffff ffffffff 0000ffff 800000ff"),
        (0x10, "ffffff02 ffffffff"),
        (0x20, "ffffffff ffffffff c0000000"),
        (0x30, "ffffffff ffffffff ffffffff c0000000"),
    ];
    let limits = [
        (0x10, "ffff0f1f f01f3f0f ffff0f1f ff3f0f0f"),
        (0x20, "f07f0f3f 00000000 003f003f 0000003f"),
        (0x30, "00000001 61ffff0f 1fff0f0f ffff000f"),
        (0x40, "00000700 033fffff f03f00ff 801f3f3f"),
        (0x50, "00ffffff 00ffffff fffffffe"),
        (0x60, "00ff0fff f01ff00f"),
        (0x80, "ffffffff ffffffff ffffffff ffffffff"),
        (0x90, "ffffffff 0000003f ffffffff"),
        (0xa0, "ffffffff ffffffff"),
    ];
    let port = [
        (0x00, "830fffff 0f0f0fff 0000ff0f"),
        (0x10, "0000ffff ffffffff ffffffff ffff0000"),
        (0x20, "ffffffff ffffffff"),
    ];
    assert_named::<Firmware>(Family::Mlx4, &firmware);
    assert_named::<DeviceLimits>(Family::Mlx4, &limits);
    assert_named::<PortLimits>(Family::Mlx4, &port);
}

/// The numbers that Linux has no use for.
#[test]
fn the_other_limits_on_mthca() {
    pin! { MTHCA DeviceLimits[0x100] {
        0x16 "02 13" => log_reserved_eecs: 2, log_eecs: 19;
        0x1c "11 00 03" => log_eq_depth: 17, reserved_eqs: 3;
        0x21 "40 00 23" => log_region_bytes: 64, log_mtts: 35;
        0x2c "50 00 00 1f" => log_reserved_responder_entries: 5, log_responder_entries: 31;
        0x61 "09 01 17" => log_group_members: 9, reserved_groups: 1, log_groups: 23;
        0x66 "60 0c" => reserved_rd_domains: 6, log_rd_domains: 12;
        0x80 "0100 0000 0020" => eec_entry_bytes: 256, eec_extension_entry_bytes: 32;
    }}
}

/// Words of a ConnectX-3 Pro's answer, with what Linux's formulas make of them.
#[test]
fn the_other_limits_of_a_real_mlx4_card() {
    pin! { MLX4 DeviceLimits[0x100] {
        0x16 "05 08" => reserved_schedule_queues: 5, log_schedule_queues: 8;
        0x18 "08" => reserved_eqs: 8;
        0x1c "16" => log_eq_depth: 22;
        0x21 "40 00 23" => log_region_bytes: 64, log_mtts: 35;
        0x2d "11" => offloads.log_lso_bytes: 17;
        0x2e "38" => offloads.rss_xor: true, offloads.rss_toeplitz: true, offloads.log_rss_entries: 8;
        0x2f "1f" => log_responder_entries: 31;
        0x34 "80 20 01" => beacon: true, ethernet.ports: 1, functions: 1;
        0x3e "80" => timestamps: true;
        0x4f "10" => log_blueflame_pages: 16;
        0x61 "09 00 17" => log_group_members: 9, log_groups: 23;
        0x67 "10" => log_xrc_domains: 16;
        0x77 "f4" => offloads.qps_per_flow: 244;
        0xa8 "00000040 000000fe" => offloads.first_fast_qp: 64, offloads.fast_qps: 254;
        0xcc "0400" => offloads.rate_limits: 1024;
        0xd0 "c028" => offloads.highest_rate_unit: 3, offloads.highest_rate: 40;
        0xd2 "4200" => offloads.lowest_rate_unit: 1, offloads.lowest_rate: 512;
        0xe4 "00001000" => health_buffer: 0x1000;
    }}
}

/// `mlx4_QUERY_FW`, `mlx4_QUERY_FUNC` and `mlx4_QUERY_PORT`.
#[test]
fn the_rest_of_the_other_mlx4_answers() {
    pin! { MLX4 Firmware[0x100] {
        0x09 "01" => function: 1;
        0x10 "12345600 20170905" => build_time: 0x12_3456, build_date: 0x2017_0905;
        0x44 "00000800 40" => channel: 0x800, channel_bar_pair: 1;
        0x54 "00078f50 80" => clock: 0x7_8f50, clock_bar_pair: 2;
    }}
    pin! { MLX4 FunctionLimits[0x100] {
        0x00 "05 0a 00 03" => bus: 5, device: 1, function: 2, physical_function: 3;
    }}
    pin! { MLX4 PortLimits[0x100] {
        0x00 "a0 00 26ac" => link_up: true, fast_steering: true, ethernet_mtu: 9900;
        0x04 "07 40" => speeds: 7, ethernet_speed: 0x40;
        0x12 "0002c9 010203" => mac: 0x0002_c901_0203;
    }}
}

/// A count where there is one, else a logarithm. Linux never uses mthca's EQ 0.
#[test]
fn reserved_eqs() {
    let reserved = |family: Family, offset: usize, hex: &str| {
        decode::<DeviceLimits>(family, &bytes(0x100, &[(offset, hex)])).reserved(Object::Eq)
    };
    assert_eq!(reserved(Family::Mthca, 0x1e, "00"), 1);
    assert_eq!(reserved(Family::Mthca, 0x1e, "02"), 2);
    assert_eq!(reserved(Family::Mlx4, 0x1e, "02"), 4);
    assert_eq!(reserved(Family::Mlx4, 0x18, "1c000000 00000200"), 28);
}
