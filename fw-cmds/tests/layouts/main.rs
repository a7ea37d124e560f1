//! Every layout, pinned to bytes.
//!
//! Driver and model share these layouts, so a wrong offset would fool both alike. The bytes here
//! were worked out from the definitions in Linux 6.12 and rdma-core that each test names, and where
//! a real card's answer is on record, from that.

use std::fmt::Debug;

use uhca_fw_cmds::{Family, Layout};
use zerocopy::{FromBytes, IntoBytes};

const MTHCA: &[Family] = &[Family::Mthca];
const MLX4: &[Family] = &[Family::Mlx4];
const BOTH: &[Family] = &[Family::Mthca, Family::Mlx4];

/// Checks a layout both ways. Each row has an offset, the bytes there in hex, and the fields that
/// they hold. All other bytes and fields are zero.
macro_rules! pin {
    ($families:ident $layout:ident[$bytes:literal] {
        $($offset:literal $hex:literal => $($($field:ident).+: $value:expr),+;)+
    }) => {{
        let mut layout = $layout::default();
        $($(layout.$($field).+ = $value;)+)+
        crate::check(crate::$families, layout, &crate::bytes($bytes, &[$(($offset, $hex)),+]));
    }};
}

mod answers;
mod commands;
mod contexts;
mod multicast;
mod queries;
mod queues;

/// `len` bytes, with each run of hex digits at its offset.
fn bytes(len: usize, runs: &[(usize, &str)]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (offset, hex) in runs {
        let digits = hex.replace(' ', "");
        for (at, pair) in (*offset..).zip(digits.as_bytes().chunks(2)) {
            bytes[at] = u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
        }
    }
    bytes
}

fn decode<L: Layout>(family: Family, bytes: &[u8]) -> L {
    L::decode_for(family, &L::Raw::read_from_bytes(bytes).unwrap())
}

#[track_caller]
fn check<L: Layout + PartialEq + Debug>(families: &[Family], layout: L, expected: &[u8]) {
    assert_eq!(L::BYTES, expected.len());
    for &family in families {
        let encoded = layout.encode_for(family);
        let words = encoded.as_bytes().chunks(4).zip(expected.chunks(4));
        for (offset, (ours, theirs)) in (0..).step_by(4).zip(words) {
            assert!(
                ours == theirs,
                "{family:?} at {offset:#x}: {ours:02x?}, not {theirs:02x?}"
            );
        }
        assert_eq!(decode::<L>(family, expected), layout, "{family:?}");
    }
}
