//! Management packets against the offsets of Linux's `ib_smp`, `ib_node_info` and `ib_port_info`.

use uhca_ib_wire::mad::*;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// A value in which each byte holds its own offset.
fn numbered<T: FromBytes>() -> T {
    let bytes: Vec<u8> = (0..=u8::MAX).collect();
    T::read_from_prefix(&bytes).unwrap().0
}

#[test]
fn a_get_has_its_header_and_nothing_else() {
    let mut expected = [0; 256];
    expected[..4].copy_from_slice(&[1, 0x01, 1, 0x01]);
    expected[16..24].copy_from_slice(&[0x00, 0x15, 0, 0, 0x01, 0x02, 0x03, 0x04]);
    assert_eq!(Mad::get::<PortInfo>(0x0102_0304).as_bytes(), expected);
}

#[test]
fn a_response_changes_only_the_method_status_and_data() {
    let mut request: Mad = numbered();
    (request.class, request.method) = (class::LID_ROUTED, method::GET);
    let mut expected = request.as_bytes().to_vec();
    expected[3..6].copy_from_slice(&[0x81, 0x00, 0x1c]);
    assert_eq!(request.refused(status::INVALID_FIELD).as_bytes(), expected);

    expected[5] = 0;
    expected[64..72].fill(0xee);
    expected[72..128].fill(0);
    let response = request.answered(&SlToVlTable { lanes: [0xee; 8] });
    assert_eq!(response.as_bytes(), expected);
    assert_eq!(response.value::<SlToVlTable>().lanes, [0xee; 8]);
}

#[test]
fn attributes_have_their_numbers_and_sizes() {
    fn facts<A: Attribute>() -> (u16, usize) {
        (A::ID, size_of::<A>())
    }
    assert_eq!(facts::<NodeDescription>(), (0x10, 64));
    assert_eq!(facts::<NodeInfo>(), (0x11, 40));
    assert_eq!(facts::<GuidInfo>(), (0x14, 64));
    assert_eq!(facts::<PortInfo>(), (0x15, 64));
    assert_eq!(facts::<PkeyTable>(), (0x16, 64));
    assert_eq!(facts::<SlToVlTable>(), (0x17, 8));
    assert_eq!(facts::<MellanoxPortInfo>(), (0xff90, 64));
}

#[test]
fn node_info_offsets() {
    let node: NodeInfo = numbered();
    assert_eq!((node.base_version, node.class_version), (0, 1));
    assert_eq!((node.node_type, node.ports), (2, 3));
    assert_eq!(node.system_image_guid, 0x0405_0607_0809_0a0b);
    assert_eq!(node.node_guid, 0x0c0d_0e0f_1011_1213);
    assert_eq!(node.port_guid, 0x1415_1617_1819_1a1b);
    assert_eq!(node.partitions, 0x1c1d);
    assert_eq!(node.device_id, 0x1e1f);
    assert_eq!(node.revision, 0x2021_2223);
    assert_eq!((node.local_port, node.vendor_id), (36, [37, 38, 39]));
}

#[test]
fn port_info_offsets() {
    let port: PortInfo = numbered();
    assert_eq!(port.gid_prefix, 0x0809_0a0b_0c0d_0e0f);
    assert_eq!((port.lid.get(), port.sm_lid.get()), (0x1011, 0x1213));
    assert_eq!(port.capabilities, 0x1415_1617);
    assert_eq!((port.local_port, port.widths_enabled), (28, 29));
    assert_eq!((port.widths_supported, port.width), (30, 31));
    assert_eq!(port.m_key_violations, 0x2c2d);
    assert_eq!(port.pkey_violations, 0x2e2f);
    assert_eq!(port.qkey_violations, 0x3031);
    assert_eq!(port.guids, 50);
}

#[test]
fn port_info_fields_narrower_than_a_byte() {
    type Field = (fn(&PortInfo) -> u8, fn(&mut PortInfo, u8), usize, u8);
    let fields: [Field; 9] = [
        (
            PortInfo::speeds_supported,
            PortInfo::set_speeds_supported,
            32,
            0xf0,
        ),
        (PortInfo::state, PortInfo::set_state, 32, 0x0f),
        (
            PortInfo::physical_state,
            PortInfo::set_physical_state,
            33,
            0xf0,
        ),
        (PortInfo::lmc, PortInfo::set_lmc, 34, 0x07),
        (PortInfo::speed, PortInfo::set_speed, 35, 0xf0),
        (
            PortInfo::speeds_enabled,
            PortInfo::set_speeds_enabled,
            35,
            0x0f,
        ),
        (PortInfo::mtu, PortInfo::set_mtu, 36, 0xf0),
        (PortInfo::vl_cap, PortInfo::set_vl_cap, 37, 0xf0),
        (PortInfo::max_mtu, PortInfo::set_max_mtu, 41, 0x0f),
    ];
    for (get, set, offset, mask) in fields {
        let mut expected = [0; 64];
        expected[offset] = mask;
        let mut port = PortInfo::new_zeroed();
        set(&mut port, u8::MAX);
        assert_eq!(port.as_bytes(), expected);
        assert_eq!(get(&port), mask >> mask.trailing_zeros());
    }
}

#[test]
fn link_codes() {
    let mut port = PortInfo::new_zeroed();
    for (code, lanes) in [(1, 1), (2, 4), (4, 8), (8, 12), (3, 0)] {
        port.width = code;
        assert_eq!(port.link_lanes(), lanes);
    }
    for (code, mbps) in [(1, 2_500), (2, 5_000), (4, 10_000)] {
        port.set_speed(code);
        assert_eq!(port.lane_mbps(), mbps);
    }
    let states = [0, 1, 2, 3, 4, 15].map(|code| PortState::from_code(code).to_string());
    assert_eq!(states, ["DOWN", "DOWN", "INIT", "ARMED", "ACTIVE", "DOWN"]);
}
