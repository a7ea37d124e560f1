//! The command register, and the mailboxes that start a card and its ports.

use uhca_fw_cmds::command::*;
use uhca_fw_cmds::hcr::{self, Hcr, Opcode, Status};
use uhca_fw_cmds::icm::{InitHca, MapEntry, MttEntry, Object};
use uhca_fw_cmds::mlx4::{self, MadDemux, StaticConfig, TrafficCounts};
use uhca_fw_cmds::pci;
use uhca_fw_cmds::port::{MadOrigin, PortSettings, PortStart};

#[test]
fn fixed_registers() {
    assert_eq!((hcr::OFFSET, hcr::CONTROL_OFFSET), (0x80680, 0x80698));
    assert_eq!((pci::RESET_OFFSET, pci::RESET_VALUE), (0xf0010, 1));
    assert_eq!(mlx4::OWNERSHIP_OFFSET, 0x8069c);
    assert_eq!(mlx4::FLASH_SEMAPHORE_OFFSET, 0xf03fc);
}

/// `mthca_cmd_post_hcr` and `mlx4_cmd_post`.
#[test]
fn command_register() {
    pin! { BOTH Hcr[0x1c] {
        0x00 "01234567 89abcdef" => input: 0x0123_4567_89ab_cdef;
        0x08 "80000011" => modifier: 0x8000_0011;
        0x0c "fedcba98 76543210" => output: 0xfedc_ba98_7654_3210;
        0x14 "beef" => token: 0xbeef;
        0x18 "00c0 3024" => control.go: true, control.event: true, control.variant: 3,
            control.opcode: Opcode::MAD_IFC;
    }}
    pin! { MLX4 Hcr[0x1c] {
        0x18 "10a0 0ffa" => control.status: Status::BAD_QP_STATE, control.go: true,
            control.toggle: true, control.opcode: Opcode::MAP_ICM;
    }}
}

/// What a real ConnectX-3 held there after a reset.
#[test]
fn junk_in_the_register_after_a_reset_reads_as_free() {
    let word = 0x2645_1463u32.to_be_bytes();
    let control: hcr::Control = crate::decode(uhca_fw_cmds::Family::Mlx4, &word);
    assert!(!control.go && !control.toggle);
}

/// The calls in `mthca_cmd.c` and across `mlx4_core`.
#[test]
fn opcodes_and_their_modifiers() {
    macro_rules! commands {
        ($($command:ident $opcode:literal / $variant:literal),* $(,)?) => {$(
            assert_eq!(($command::OPCODE.0, $command::VARIANT), ($opcode, $variant), "{:?}", $command);
        )*};
    }
    commands! {
        DisableLam 0x2 / 0, QueryDevLim 0x3 / 0, QueryFw 0x4 / 0, QueryAdapter 0x6 / 0,
        StartHca 0x7 / 0, CloseHca 0x8 / 0, QueryHca 0xb / 0, Nop 0x31 / 0,
        SetStaticConfig 0x34 / 0, QueryPortConfig 0x34 / 2, QueryErrorCounts 0x30 / 2,
        QueryMadDemux 0x203 / 2, ConfigureMadDemux 0x203 / 0, QueryTraffic 0x54 / 0,
        Sw2HwClearedCq 0x16 / 1, QueryPort 0x43 / 0, QueryFunc 0x56 / 0, SetNode 0x5a / 0,
        RunFw 0xff6 / 0, EnableLam 0xff8 / 0, UnmapIcm 0xff9 / 0, MapIcm 0xffa / 0,
        UnmapIcmAux 0xffb / 0, MapIcmAux 0xffc / 0, SetIcmSize 0xffd / 0,
        UnmapFa 0xffe / 0, MapFa 0xfff / 0,
        InitIb 0x9 / 0, InitPort 0x9 / 0, ClosePort 0xa / 0, SetPort 0xc / 0,
        ConfSpecialQp 0x23 / 0, ConfGeneralQp 0x23 / 1, MadIfc 0x24 / 3,
        Sw2HwMpt 0xd / 0, Hw2SwMpt 0xf / 1, SyncTpt 0x2f / 0,
        MapEq 0x12 / 0, Sw2HwEq 0x13 / 0, Hw2SwEq 0x14 / 0,
        Sw2HwCq 0x16 / 0, Hw2SwCq 0x17 / 0,
        ResizeMthcaCq 0x2c / 1, ResizeMlx4Cq 0x2c / 0, ModerateCq 0x2c / 1,
        Sw2HwSrq 0x35 / 0, Hw2SwSrq 0x36 / 0, QuerySrq 0x37 / 0, ArmSrq 0x40 / 0,
        Rst2Init 0x19 / 0, Init2Rtr 0x1a / 0, Rtr2Rts 0x1b / 0, Rts2Rts 0x1c / 0,
        Sqe2Rts 0x1d / 0, ToError 0x1e / 0, Rts2Sqd 0x1f / 0, Sqd2Rts 0x20 / 0,
        ResetMthcaQp 0x21 / 2, ResetMlx4Qp 0x21 / 2, QueryQp 0x22 / 0,
        Init2Init 0x2d / 0, Sqd2Sqd 0x38 / 0,
    }
}

/// `mthca_map_cmd`, and `mlx4_write_mtt_chunk`.
#[test]
fn blocks_and_translations() {
    pin! { BOTH MapEntry[0x10] {
        0x00 "00000001 00040000" => icm_address: 0x1_0004_0000;
        0x08 "00007fab cdec0006" => page: 0x7fab_cdec_0000 >> 12, log_pages: 6;
    }}
    pin! { BOTH MttEntry[0x08] {
        0x00 "00007fab cdef1001" => address: 0x7fab_cdef_1000 / MttEntry::ADDRESS_UNIT, present: true;
    }}
    assert_eq!(MapList::CAPACITY, 256);
}

const fn base(icm_address: u64) -> u64 {
    icm_address / InitHca::BASE_UNIT
}

/// `mthca_INIT_HCA`.
#[test]
fn init_hca_on_mthca() {
    pin! { MTHCA InitHca[0x200] {
        0x00c "00000001" => sinai_keys: true;
        0x014 "00000001" => check_address_port: true;
        0x030 "00000001 24000010" => qp_base: base(0x1_2400_0000), log_qps: 16;
        0x040 "00000000 2665f000" => eec_base: base(0x2665_f000);
        0x048 "00000000 2664000a" => srq_base: base(0x2664_0000), log_srqs: 10;
        0x050 "00000000 25c0000f" => cq_base: base(0x25c0_0000), log_cqs: 15;
        0x060 "00000000 26000000" => qp_extension_base: base(0x2600_0000);
        0x070 "00000000 2665e000" => qp_auxiliary_base: base(0x2665_e000);
        0x080 "00000000 2665d005" => eq_base: base(0x2665_d000), log_eqs: 5;
        0x090 "00000000 25000000" => responder_base: base(0x2500_0000);
        0x0c0 "00000000 26400000" => multicast_base: base(0x2640_0000);
        0x0d2 "0008" => log_multicast_entry_bytes: 8;
        0x0d6 "1000" => multicast_hashed: 4096;
        0x0db "0d" => log_multicast_entries: 13;
        0x0f0 "00000000 25800000" => mpt_base: base(0x2580_0000);
        0x0fb "11" => log_mpts: 17;
        0x100 "00000000 20000000" => mtt_base: base(0x2000_0000);
        0x129 "06 0b 04" => log_record_pages: 6, log_uars: 11, log_uar_pages: 4;
        0x130 "00000000 26600000" => uar_base: base(0x2660_0000);
        0x138 "00000002 00000000" => record_base: base(0x2_0000_0000);
    }}
}

/// `mlx4_INIT_HCA`.
#[test]
fn init_hca_on_mlx4() {
    pin! { MLX4 InitHca[0x200] {
        0x000 "02" => version: mlx4::INIT_HCA_VERSION;
        0x00e "50" => cache_line: 2, cache_line_given: true;
        0x014 "00000002" => big_endian_host: true;
        0x030 "00000001 10000011" => qp_base: base(0x1_1000_0000), log_qps: 17;
        0x048 "00000001 16000010" => srq_base: base(0x1_1600_0000), log_srqs: 16;
        0x050 "00000001 1680000f" => cq_base: base(0x1_1680_0000), log_cqs: 15;
        0x058 "40" => wide_cqes: true;
        0x060 "00000001 17000000" => qp_extension_base: base(0x1_1700_0000);
        0x070 "00000001 18800000" => qp_auxiliary_base: base(0x1_1880_0000);
        0x080 "00000001 1882001f" => eq_base: base(0x1_1882_0000), log_eqs: mlx4::LOG_EQS_FROM_SYSTEM;
        0x08a "0400" => system_eqs: 1024;
        0x090 "00000001 0c000004" => responder_base: base(0x1_0c00_0000), log_responder_depth: 4;
        0x0c0 "00000001 18000000" => multicast_base: base(0x1_1800_0000);
        0x0d3 "0a" => log_multicast_entry_bytes: 10;
        0x0d7 "0c" => log_multicast_hashed: 12;
        0x0db "0d" => log_multicast_entries: 13;
        0x0f0 "00000001 12000000" => mpt_base: base(0x1_1200_0000);
        0x0f8 "80" => windows: true;
        0x0fb "13" => log_mpts: 19;
        0x100 "00000001 00000000" => mtt_base: base(0x1_0000_0000);
        0x108 "00000002 00000000" => control_mpt_base: base(0x2_0000_0000);
        0x12a "0a" => log_uars: 10;
    }}
    pin! { MLX4 InitHca[0x200] { 0x058 "20" => wide_eqes: true; }}
}

/// `MLX4_CMPT_TYPE_*`, each shifted by `MLX4_CMPT_SHIFT`.
#[test]
fn control_mpt_quarters() {
    let starts = [Object::Qp, Object::Srq, Object::Cq, Object::Eq].map(mlx4::control_mpt_start);
    assert_eq!(starts, [0, 0x100_0000, 0x200_0000, 0x300_0000].map(Some));
}

/// `mthca_INIT_IB`, `mthca_SET_IB`, `mlx4_SET_PORT` and `mlx4_MOD_STAT_CFG`.
#[test]
fn port_mailboxes() {
    pin! { MTHCA PortStart[56] {
        0x00 "00004380" => max_mtu: 4, widths: 3, lanes: 8;
        0x06 "0020" => gids: 32;
        0x0a "0040" => pkeys: 64;
    }}
    pin! { MTHCA PortSettings[0x40] {
        0x00 "00000001 02510a6a" => reset_qkey_violations: true, capabilities: 0x0251_0a6a;
    }}
    pin! { MLX4 PortSettings[0x40] {
        0x00 "00405000 02510868" => change_mtu: true, max_mtu: 5, capabilities: 0x0251_0868;
    }}
    pin! { MLX4 PortSettings[0x40] { 0x00 "00200080" => change_lanes: true, lanes: 8; }}
    pin! { MLX4 StaticConfig[0x100] { 0x02 "01 04" => change_page_size: true, log_pages: 4; }}
}

/// `mthca_MAD_IFC` and `mlx4_MAD_IFC`, whose offsets count from 0x100 earlier.
#[test]
fn mad_origin() {
    pin! { BOTH MadOrigin[0x100] {
        0x00 "00000001" => qpn: 1;
        0x08 "00123456 5083" => source_qpn: 0x12_3456, level: 5, global: true, path_bits: 3;
        0x12 "0007" => pkey_index: 7;
        0x40 "6161616161616161616161616161616161616161" => grh_start: [0x61; 20];
        0x54 "6262626262626262626262626262626262626262" => grh_end: [0x62; 20];
    }}
    pin! { MTHCA MadOrigin[0x100] { 0x0e "abcd" => slid: 0xabcd; }}
}

/// `mlx4_check_smp_firewall_active` and `struct mlx4_counter`.
#[test]
fn mad_demux_and_counters() {
    pin! { MLX4 MadDemux[0x100] {
        0x13 "01" => sets: 1;
        0x23 "02" => responses: 2;
        0x43 "03" => traps: 3;
        0x73 "04" => trap_represses: 4;
    }}
    pin! { MLX4 TrafficCounts[0x30] {
        0x17 "01" => received_packets: 1;
        0x1f "02" => received_bytes: 2;
        0x27 "03" => sent_packets: 3;
        0x2f "04" => sent_bytes: 4;
    }}
}
