//! The connection manager's messages against the offsets of Linux's `ibta_vol1_c12.h` and
//! `cma_hdr`.

use uhca_ib_wire::cm::*;
use uhca_ib_wire::mad::Mad;
use uhca_ib_wire::{Gid, Guid, Lid, Pkey, Psn, Qpn};
use zerocopy::IntoBytes;

/// A MAD of the connection manager's, with the transaction id `LONG`.
fn mad_bytes(attribute: u16) -> [u8; 256] {
    let mut bytes = [0; 256];
    bytes[..4].copy_from_slice(&[1, 0x07, 2, 0x03]);
    bytes[8..16].copy_from_slice(&counting::<8>());
    bytes[16..18].copy_from_slice(&attribute.to_be_bytes());
    bytes
}

fn parse(bytes: &[u8]) -> Option<Message> {
    Message::from_mad(&Mad::parse(bytes)?)
}

/// Checks that a message with one field set is zeros but for `bytes` at `offset`, in both
/// directions.
macro_rules! layout {
    ($name:ident = $attribute:literal: $($offset:literal $bytes:expr => $field:ident: $value:expr,)*) => {
        // Names every field, so that none can be left out.
        let _ = $name { $($field: $value,)* };
        $(
            let message = Message::from($name { $field: $value, ..Default::default() });
            let mut bytes = mad_bytes($attribute);
            bytes[24 + $offset..][..$bytes.len()].copy_from_slice(&$bytes);
            assert_eq!(message.to_mad(LONG).as_bytes(), bytes, stringify!($field));
            assert_eq!(parse(&bytes), Some(message));
        )*
    };
}

fn counting<const N: usize>() -> [u8; N] {
    std::array::from_fn(|index| index as u8 + 1)
}

const ID: u32 = 0x0102_0304;
const LONG: u64 = 0x0102_0304_0506_0708;

#[test]
fn req_has_linuxs_layout() {
    layout! { Req = 0x10:
        0 counting::<4>() => local_id: ID,
        8 counting::<8>() => service: ServiceId(LONG),
        16 counting::<8>() => guid: Guid(LONG),
        32 [1, 2, 3] => qpn: Qpn::new(0x01_0203),
        35 [0x81] => responder_resources: 0x81,
        39 [0x81] => initiator_depth: 0x81,
        43 [0xf8] => remote_response_time: 31,
        43 [0x02] => transport: TransportCode::UC,
        43 [0x01] => flow_control: true,
        44 [0x81, 2, 3] => psn: Psn::new(0x81_0203),
        47 [0xf8] => local_response_time: 31,
        47 [0x07] => retries: 7,
        48 [0x80, 1] => pkey: Pkey(0x8001),
        50 [0xf0] => mtu: 15,
        50 [0x07] => rnr_retries: 7,
        51 [0xf0] => message_retries: 15,
        51 [0x08] => srq: true,
        51 [0x07] => extended_transport: 7,
        52 [1, 2] => local_lid: Lid(0x0102),
        54 [1, 2] => remote_lid: Lid(0x0102),
        56 counting::<16>() => local_gid: Gid(counting()),
        72 counting::<16>() => remote_gid: Gid(counting()),
        88 [0x81, 0x23, 0x50] => flow_label: 0x8_1235,
        91 [0x3f] => rate: 63,
        92 [0x81] => traffic_class: 0x81,
        93 [0x81] => hop_limit: 0x81,
        94 [0xf0] => sl: 15,
        94 [0x08] => subnet_local: true,
        95 [0xf8] => ack_timeout: 31,
        140 counting::<92>() => private_data: counting(),
    }
}

#[test]
fn mra_rej_rep_and_rtu_have_linuxs_layouts() {
    layout! { Mra = 0x11:
        0 counting::<4>() => local_id: ID,
        4 counting::<4>() => remote_id: ID,
        8 [0x40] => subject: MessageCode::REPLY,
        9 [0xf8] => service_time: 31,
    }
    layout! { Rej = 0x12:
        0 counting::<4>() => local_id: ID,
        4 counting::<4>() => remote_id: ID,
        8 [0x80] => subject: MessageCode::OTHER,
        9 [0xfe] => detail_bytes: 127,
        10 [0, 28] => reason: RejectReason::BY_CONSUMER,
        12 counting::<72>() => detail: counting(),
        84 counting::<148>() => private_data: counting(),
    }
    layout! { Rep = 0x13:
        0 counting::<4>() => local_id: ID,
        4 counting::<4>() => remote_id: ID,
        12 [1, 2, 3] => qpn: Qpn::new(0x01_0203),
        20 [0x81, 2, 3] => psn: Psn::new(0x81_0203),
        24 [0x81] => responder_resources: 0x81,
        25 [0x81] => initiator_depth: 0x81,
        26 [0xf8] => ack_delay: 31,
        26 [0x06] => failover: 3,
        26 [0x01] => flow_control: true,
        27 [0xe0] => rnr_retries: 7,
        27 [0x10] => srq: true,
        28 counting::<8>() => guid: Guid(LONG),
        36 counting::<196>() => private_data: counting(),
    }
    layout! { Rtu = 0x14:
        0 counting::<4>() => local_id: ID,
        4 counting::<4>() => remote_id: ID,
        8 counting::<224>() => private_data: counting(),
    }
}

#[test]
fn dreq_and_drep_have_linuxs_layouts() {
    layout! { Dreq = 0x15:
        0 counting::<4>() => local_id: ID,
        4 counting::<4>() => remote_id: ID,
        8 [1, 2, 3] => remote_qpn: Qpn::new(0x01_0203),
        12 counting::<220>() => private_data: counting(),
    }
    layout! { Drep = 0x16:
        0 counting::<4>() => local_id: ID,
        4 counting::<4>() => remote_id: ID,
        8 counting::<224>() => private_data: counting(),
    }
}

#[test]
fn sidr_req_and_rep_have_linuxs_layouts() {
    layout! { SidrReq = 0x17:
        0 counting::<4>() => id: ID,
        4 [0x80, 1] => pkey: Pkey(0x8001),
        8 counting::<8>() => service: ServiceId(LONG),
        16 counting::<216>() => private_data: counting(),
    }
    layout! { SidrRep = 0x18:
        0 counting::<4>() => id: ID,
        4 [2] => status: SidrStatus::BY_CONSUMER,
        8 [1, 2, 3] => qpn: Qpn::new(0x01_0203),
        12 counting::<8>() => service: ServiceId(LONG),
        20 counting::<4>() => qkey: ID,
        96 counting::<136>() => private_data: counting(),
    }
}

#[test]
fn a_value_that_is_too_wide_spares_its_neighbours() {
    let wide = Req {
        retries: u8::MAX,
        ..Default::default()
    };
    assert_eq!(Message::from(wide).to_mad(0).body[46..49], [0, 7, 0]);
}

#[test]
fn only_known_headers_are_of_messages() {
    let known = (0..=u16::MAX).filter(|&id| parse(&mad_bytes(id)).is_some());
    assert!(known.eq(0x10..=0x18));
    for wrong in 0..4 {
        let mut bytes = mad_bytes(0x10);
        bytes[wrong] ^= 0x02;
        assert_eq!(parse(&bytes), None, "byte {wrong}");
    }
}

#[test]
fn services_are_rdma_cms_port_spaces() {
    for (service, id, words) in [
        (ServiceId::tcp(7471), 0x0106_1d2f, "TCP port 7471"),
        (ServiceId::udp(7174), 0x0111_1c06, "UDP port 7174"),
        (ServiceId::ib(1), 0x013f_0001, "IB port 1"),
        (ServiceId(LONG), LONG, "service 0x0102030405060708"),
    ] {
        assert_eq!((service.0, service.to_string().as_str()), (id, words));
    }
}

fn header(source: &str, destination: &str) -> IpHeader {
    IpHeader {
        source: source.parse().unwrap(),
        destination: destination.parse().unwrap(),
    }
}

#[test]
fn an_ip_header_has_linuxs_layout() {
    let mut expected = [0; 38];
    expected[..4].copy_from_slice(&[0, 0x40, 0x12, 0x34]);
    expected[16..20].copy_from_slice(&[10, 0, 0, 1]);
    expected[32..].copy_from_slice(&[10, 0, 0, 2, b'h', b'i']);
    let v4 = header("10.0.0.1:4660", "10.0.0.2");
    assert_eq!(v4.before(b"hi"), expected);
    assert_eq!(IpHeader::split(&expected), Some((v4, &b"hi"[..])));

    (expected[1], expected[4], expected[20]) = (0x60, 0xfd, 0xfc);
    let v6 = header("[fd00::a00:1]:4660", "fc00::a00:2");
    assert_eq!(v6.before(b"hi"), expected);
    assert_eq!(IpHeader::split(&expected), Some((v6, &b"hi"[..])));
}

#[test]
fn an_ipv4_address_beside_an_ipv6_one_is_mapped() {
    let mixed = header("10.0.0.1:1", "fd00::2").before(&[]);
    assert_eq!(mixed, header("[::ffff:10.0.0.1]:1", "fd00::2").before(&[]));
}

#[test]
fn other_private_data_has_no_ip_header() {
    let mut data = header("10.0.0.1:1", "10.0.0.2").before(&[]);
    assert_eq!(IpHeader::split(&data[..35]), None);
    assert_eq!(IpHeader::split(&[0; 92]), None);
    data[0] = 0x10;
    assert_eq!(IpHeader::split(&data), None);
}
