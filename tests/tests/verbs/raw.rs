//! Lists that are posted as C has them.

#![allow(unsafe_code)]

use uhca::{Mr, QpOptions, Quick, RawInline, RawSpan, RawSpans, Rc, Reason};
use uhca_tests::{contents, on_every_pair, pattern, post};

use crate::assert_refused;

fn part(region: &Mr, offset: u64, bytes: u32) -> RawSpan {
    RawSpan {
        address: region.remote().address + offset,
        bytes,
        lkey: region.remote().rkey,
    }
}

#[test]
fn raw_spans_gather_and_scatter() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.rc();
        let (from, to) = (pair.a.region_of(b"abcdef"), pair.b.region_of(b"........"));
        let gather = [part(&from, 4, 2), part(&from, 0, 0), part(&from, 0, 3)];
        let scatter = [part(&to, 7, 1), part(&to, 0, 4)];
        let (lone, too_many) = ([part(&to, 4, 2)], [gather[0]; 3]);
        // SAFETY: they name regions, which are only copied into and out of.
        let [gather, first, scatter, lone, too_many] =
            [&gather, &gather[..1], &scatter, &lone, &too_many]
                .map(|list| unsafe { RawSpans::new(list) });
        b.post_receive(scatter, 1).unwrap();
        b.post_receive(lone, 2).unwrap();
        post!(a.send(gather, 1));
        post!(a.send(first, 2));
        assert_eq!([1, 2].map(|id| pair.b.succeed(id).bytes), [5, 2]);
        assert_eq!(contents(&to), b"fabcef.e");
        let refused = a.batch().send(too_many, 3).unwrap_err();
        assert_eq!(refused.reason, Reason::TooManySges { most: 2 });
    });
}

#[test]
fn raw_inline_data_can_be_cut_anywhere() {
    on_every_pair(|pair| {
        // It spans three of mlx4's blocks.
        let (mut a, _b) = pair.connect::<Rc>(QpOptions::default().inline_bytes(101));
        let region = pair.b.region_of(&[0; 101]);
        let span = |piece: &[u8]| RawSpan {
            address: piece.as_ptr().expose_provenance() as u64,
            bytes: piece.len() as u32,
            lkey: 0,
        };
        for cut in 0..100 {
            let message = pattern(cut as u64, 101);
            let (first, second, third) =
                (&message[..cut], &message[cut..=cut], &message[cut + 1..]);
            let list = [span(first), RawSpan::default(), span(second), span(third)];
            // SAFETY: the pieces are of `message`.
            post!(a.write(unsafe { RawInline::new(&list) }, region.remote(), 1));
            pair.a.succeed(1);
            assert_eq!(contents(&region), message);
        }
        let twice = [span(&[0; 51]); 2];
        // SAFETY: the array is a constant.
        let refused = a.batch().send(unsafe { RawInline::new(&twice) }, 2);
        assert_refused(refused, Reason::InlineTooLong { most: 101 });
    });
}

#[test]
fn quick_data_is_posted_or_leaves_no_trace() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.connect::<Rc>(QpOptions::default().max_send_sge(3));
        let (from, to) = (pair.a.region_of(b"abcdef"), pair.b.region_of(b"......"));
        let usual = [part(&from, 4, 2), part(&from, 0, 1)];
        let unusual = [part(&from, 0, 2), part(&from, 0, 0), part(&from, 2, 1)];
        let (room, empty) = ([part(&to, 3, 3)], [part(&to, 0, 3), part(&to, 0, 0)]);
        // SAFETY: they name regions, which are only copied into and out of.
        let [usual, unusual, room, empty] =
            [&usual[..], &unusual, &room, &empty].map(|list| unsafe { RawSpans::new(list) });
        assert_refused(b.post_receive(Quick(empty), 0), Reason::NotQuick);
        b.post_receive(Quick(room), 1).unwrap();
        b.post_receive(empty, 2).unwrap();
        let mut batch = a.batch();
        batch.send(Quick(usual), 1).unwrap();
        assert_refused(batch.send(Quick(unusual), 0), Reason::NotQuick);
        batch.send(unusual, 2).unwrap();
        batch.submit();
        assert_eq!([1, 2].map(|id| pair.b.succeed(id).bytes), [3, 3]);
        assert_eq!(contents(&to), b"abcefa");
    });
}
