//! The packet parser.

use uhca_ib_wire::header::{Grh, ICRC_BYTES};
use uhca_ib_wire::packet::{Envelope, Packet, VCRC_BYTES, icrc, vcrc};
use uhca_ib_wire::{Gid, Lid, Psn};

use crate::input::FuzzInput;

/// Parses `input` as it is, and as the recipe of a packet whose CRCs are right. Whatever is
/// accepted must be the same after sealing and parsing again.
///
/// Returns the opcode of the second, if it was accepted.
pub fn packet(input: &[u8]) -> Option<u8> {
    for packet in [Packet::parse(input), Packet::parse_unsealed(input)]
        .into_iter()
        .flatten()
    {
        assert_round_trip(packet);
    }

    let fuzz = FuzzInput::new(input);
    let mut envelope = Envelope::default();
    (envelope.opcode, envelope.vl) = (fuzz.byte() & 0x7f, fuzz.byte());
    (envelope.dlid, envelope.psn) = (Lid(fuzz.byte().into()), Psn::new(fuzz.byte().into()));
    envelope.grh = fuzz
        .one_in(2)
        .then(|| Grh::new(Gid([1; 16]), Gid([2; 16]), 3, 4, 5));
    // The parser takes the extension headers off the front of this.
    let mut body = fuzz.bytes(fuzz.pick(&[0, 4, 12, 16, 28, 33, 34, 35]));
    if fuzz.one_in(8) {
        body.resize(fuzz.below(4200), 0);
    }
    let mut bytes = envelope.seal([], &body);
    bytes.truncate(bytes.len() - ICRC_BYTES - VCRC_BYTES);
    if fuzz.one_in(2) {
        fuzz.damage(&mut bytes);
    }
    bytes.extend(icrc(&bytes).unwrap_or_default());
    bytes.extend(vcrc(&bytes));

    let packet = Packet::parse(&bytes).ok()?;
    assert_round_trip(packet);
    assert_eq!(packet.seal().len(), bytes.len());
    Some(packet.envelope.opcode)
}

fn assert_round_trip(packet: Packet) {
    assert_eq!(Packet::parse(&packet.seal()), Ok(packet));
}
