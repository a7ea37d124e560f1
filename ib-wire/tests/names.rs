//! Sequence numbers, MTUs, partition keys, addresses and timers.

use std::time::Duration;

use uhca_ib_wire::transport::{ack_timeout, rnr_timer};
use uhca_ib_wire::{Gid, Guid, Mtu, Pkey, Psn, Qpn};

#[test]
fn psns_wrap_at_24_bits() {
    let last = Psn::new(0xff_ffff);
    assert_eq!(Psn::new(0xabff_ffff), last);
    assert_eq!(last.after(1).get(), 0);
    assert_eq!(last.after(u32::MAX).get(), 0xff_fffe);
    assert_eq!(Psn::new(0).previous(), last);
    assert_eq!(Psn::new(2).ahead_of(last), 3);
    assert_eq!(last.ahead_of(Psn::new(2)), -3);
}

#[test]
fn half_of_all_psns_are_behind() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..10_000 {
        let (start, packets) = (Psn::new(rng.u32(..)), rng.u32(..Psn::WINDOW));
        let later = start.after(packets);
        assert_eq!(later.get(), (start.get() + packets) % 16_777_216);
        assert_eq!(later.ahead_of(start), packets as i32);
        assert_eq!(start.ahead_of(later), -(packets as i32));
        assert_eq!(start.after(8_388_607).ahead_of(start), 8_388_607);
        assert_eq!(start.after(8_388_608).ahead_of(start), -8_388_608);
    }
}

#[test]
fn mtu_codes_are_the_specifications() {
    let sizes = (0..=u8::MAX).filter_map(|code| Some((code, Mtu::from_code(code)?.bytes())));
    assert_eq!(
        sizes.collect::<Vec<(u8, u32)>>(),
        [(1, 256), (2, 512), (3, 1024), (4, 2048), (5, 4096)]
    );
    assert!(Mtu::ALL.is_sorted());
}

#[test]
fn a_message_takes_whole_packets_and_at_least_one() {
    for mtu in Mtu::ALL {
        let size = mtu.bytes();
        let counts = [0, 1, size, size + 1, 3 * size].map(|bytes| mtu.packets(bytes));
        assert_eq!(counts, [1, 1, 1, 2, 3]);
    }
    assert_eq!(Mtu::B256.packets(1 << 31), 1 << 23);
    assert_eq!(Mtu::B4096.packets(u32::MAX), 1 << 20);
}

#[test]
fn partitions_admit_all_but_two_limited_members() {
    let cases: [(u16, u16, bool); 8] = [
        (0xffff, 0xffff, true),
        (0xffff, 0x7fff, true),
        (0x8001, 0x0001, true),
        (0x7fff, 0x7fff, false),
        (0xffff, 0x8001, false),
        // Partition 0 marks an entry that is not assigned.
        (0x8000, 0x8000, false),
        (0x8000, 0x0000, false),
        (0x0000, 0x0000, false),
    ];
    for (a, b, admitted) in cases {
        assert_eq!(Pkey(a).admits(Pkey(b)), admitted, "{a:#x} and {b:#x}");
        assert_eq!(Pkey(b).admits(Pkey(a)), admitted, "{b:#x} and {a:#x}");
    }
}

#[test]
fn names_print_as_in_rdma_cores_tools() {
    let guid = Guid(0x0002_c903_0000_abcd);
    assert_eq!(guid.to_string(), "0002:c903:0000:abcd");
    let gid = Gid::new(Gid::LINK_LOCAL_PREFIX, guid);
    assert_eq!(gid.to_string(), "fe80::2:c903:0:abcd");
    assert_eq!(Qpn::new(0xff00_0404).to_string(), "0x000404");
}

/// Linux's `enum ib_rnr_timeout`, in microseconds.
#[test]
fn rnr_delays_are_the_specifications() {
    let micros: [u64; 32] = [
        655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1_280, 1_920, 2_560,
        3_840, 5_120, 7_680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880,
        163_840, 245_760, 327_680, 491_520,
    ];
    for (code, micros) in (0..).zip(micros) {
        assert_eq!(rnr_timer(code), Duration::from_micros(micros), "{code}");
    }
    assert_eq!(rnr_timer(u8::MAX), rnr_timer(31));
}

#[test]
fn ack_timeouts_double_from_8_microseconds() {
    assert_eq!(ack_timeout(0), None);
    for (code, nanos) in [(1, 8_192), (14, 67_108_864), (31, 8_796_093_022_208)] {
        assert_eq!(ack_timeout(code), Some(Duration::from_nanos(nanos)));
    }
    assert_eq!(ack_timeout(u8::MAX), ack_timeout(31));
}
