//! What the model reports, against `lspci` dumps and driver logs of real cards.

use uhca_fw_cmds::command::{QueryDevLim, QueryFw, SetIcmSize};
use uhca_fw_cmds::icm::Object;

use crate::host::{Host, MIB, hosts};

const POWER: u8 = 0x01;
const VPD: u8 = 0x03;
const MSI: u8 = 0x05;
const EXPRESS: u8 = 0x10;
const MSIX: u8 = 0x11;

fn config(host: &Host, offset: u16) -> u32 {
    let mut bytes = [0; 4];
    host.slot.read_config(offset, &mut bytes);
    u32::from_le_bytes(bytes)
}

/// Each capability's offset and id, in the chain's order.
fn capabilities(host: &Host) -> Vec<(u8, u8)> {
    let byte = |offset: u8| config(host, offset.into()) as u8;
    let chain = std::iter::successors(Some(byte(0x34)), |at| Some(byte(at + 1)));
    let chain = chain.take_while(|&at| at != 0).take(48);
    chain.map(|at| (at, byte(at))).collect()
}

#[test]
fn identity() {
    assert_eq!(config(&Host::named("arbel"), 0x00), 0x6282_15b3);
    for (name, ids, class_and_revision) in [
        ("sinai", 0x6274_15b3, 0x0c06_0020),
        ("connectx2", 0x673c_15b3, 0x0c06_00b0),
        ("connectx3", 0x1003_15b3, 0x0207_0000),
    ] {
        let host = Host::named(name);
        host.slot.write_config(0x00, &[0xff; 4]);
        host.slot.write_config(0x08, &[0xff; 4]);
        assert_eq!(
            [0x00, 0x08].map(|at| config(&host, at)),
            [ids, class_and_revision]
        );
    }
    assert_eq!(config(&Host::named("connectx2"), 0x2c), 0x0022_15b3);
    assert_eq!(config(&Host::named("connectx3"), 0x2c), 0x0050_15b3);
}

/// 1 MiB and a prefetchable 8 MiB, both of 64 bits, and no on-card memory.
#[test]
fn bars_size_themselves() {
    for host in hosts() {
        host.slot.write_config(0x10, &[0xff; 24]);
        let bars = [0x10, 0x14, 0x18, 0x1c, 0x20, 0x24].map(|at| config(&host, at));
        assert_eq!(bars, [0xfff0_0004, !0, 0xff80_000c, !0, 0, 0]);
        assert_eq!(
            [0, 2, 4].map(|bar| host.slot.bar_size(bar)),
            [MIB, 8 * MIB, 0]
        );
    }
}

#[test]
fn capability_chains() {
    for name in ["sinai", "arbel"] {
        let chain = [
            (0x40, POWER),
            (0x48, VPD),
            (0x90, MSI),
            (0x84, MSIX),
            (0x60, EXPRESS),
        ];
        assert_eq!(capabilities(&Host::named(name)), chain);
    }
    // A real ConnectX-3 goes on to a vendor's capability, which the model lacks.
    for name in ["connectx2", "connectx3"] {
        let chain = [(0x40, POWER), (0x48, VPD), (0x9c, MSIX), (0x60, EXPRESS)];
        assert_eq!(capabilities(&Host::named(name)), chain);
    }
}

#[test]
fn msix_and_the_link() {
    for (name, at, vectors, table, pending, generation, payload) in [
        ("sinai", 0x84, 32, 0x8_2000, 0x8_2200, 1, 128),
        ("connectx2", 0x9c, 256, 0x7_c000, 0x7_d000, 2, 256),
        ("connectx3", 0x9c, 128, 0x7_c000, 0x7_d000, 3, 512),
    ] {
        let host = Host::named(name);
        assert_eq!((config(&host, at) >> 16) + 1, vectors);
        assert_eq!(
            [4, 8].map(|ahead| config(&host, at + ahead)),
            [table, pending]
        );
        assert_eq!(128 << (config(&host, 0x64) & 7), payload);
        assert_eq!(config(&host, 0x6c) & 0x3ff, 8 << 4 | generation);
    }
    let host = Host::named("connectx2");
    assert_eq!(
        [0x64, 0x6c].map(|at| config(&host, at)),
        [0x8e01, 0x0803_f482]
    );
    assert_eq!(config(&host, 0x3c) >> 8, 1, "interrupt pin A");
}

#[test]
fn firmware() {
    const BAR: u64 = 0xc_9000_0000;
    // InfiniHost gives bus addresses, and ConnectX offsets.
    for (name, version, area_kib, error_buffer, clear_interrupt) in [
        ("sinai", "1.2.0", 5136, BAR + 0x8_2a50, BAR + 0xf_00d8),
        ("connectx2", "2.6.818", 6168, 0x1_f020, 0xf_0058),
        ("connectx3", "2.11.500", 6168, 0x1_f020, 0xf_0058),
    ] {
        let mut host = Host::named(name);
        host.slot.write_config(0x10, &BAR.to_le_bytes());
        let firmware = host.try_run::<QueryFw>(0, &()).unwrap();
        assert_eq!(firmware.version.to_string(), version);
        assert_eq!(
            (4 * firmware.area_pages, 1 << firmware.log_commands),
            (area_kib, 16)
        );
        assert_eq!(
            (firmware.error_buffer, firmware.error_buffer_words),
            (error_buffer, 16)
        );
        assert_eq!(firmware.clear_interrupt, clear_interrupt);
        let start = (error_buffer % MIB) as usize;
        assert!((0..16).all(|word| host.register(start + 4 * word) == 0));
    }
}

#[test]
fn limits() {
    const M: u32 = 1 << 24;
    // Most, reserved and entry bytes of QPs, SRQs and CQs; EQs and their entry bytes; PDs; UARs.
    for (name, queues, eqs, pds, reserved_mpts_and_uars) in [
        (
            "sinai",
            [(M, 1024, 256), (1024, 64, 32), (M, 128, 64)],
            (64, 64),
            1 << 23,
            (16, 1),
        ),
        (
            "connectx2",
            [(M, 64, 256), (M, 64, 128), (M, 128, 128)],
            (512, 128),
            1 << 23,
            (16, 1),
        ),
        (
            "connectx3",
            [(M, 64, 256), (M, 64, 128), (M, 128, 128)],
            (32, 128),
            1 << 17,
            (256, 7),
        ),
    ] {
        let mut host = Host::named(name);
        host.start_firmware();
        let limits = host.try_run::<QueryDevLim>(0, &()).unwrap();
        let row =
            |object: Object, bytes: u16| (limits.most(object), limits.reserved(object), bytes);
        let rows = [
            row(Object::Qp, limits.qp_entry_bytes),
            row(Object::Srq, limits.srq_entry_bytes),
            row(Object::Cq, limits.cq_entry_bytes),
        ];
        assert_eq!(rows, queues);
        assert_eq!((limits.most(Object::Eq), limits.eq_entry_bytes), eqs);
        assert_eq!((1 << limits.log_pds, limits.reserved_pds), (pds, 4));
        assert_eq!(
            (limits.reserved(Object::Mpt), limits.reserved_uars),
            reserved_mpts_and_uars
        );
    }
}

#[test]
fn auxiliary_memory_is_what_real_cards_asked_for() {
    for (name, icm_kib, auxiliary_kib) in [
        ("sinai", 629_104, 1240),
        ("connectx2", 4_393_092, 8620),
        ("connectx3", 4_596_096, 9068),
    ] {
        let mut host = Host::named(name);
        host.start_firmware();
        let pages = host.try_run::<SetIcmSize>(0, &(icm_kib << 10));
        assert_eq!(pages, Ok(auxiliary_kib / 4));
    }
}
