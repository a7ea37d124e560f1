//! What the C libraries need beyond the usual verbs.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::mpsc;
use std::time::Duration;

use memmap2::MmapMut;
use uhca::{
    Access, Attributes, Error, Inline, Path, Qp, QpOptions, QpState, Rate, Rc, Reason, Request,
    Status, Trigger, Ud,
};
use uhca_tests::{MAX_WAIT, assert_err, connect, contents, on_every_pair, pattern, post, state_of};

use crate::assert_refused;

const PAGE: usize = 4096;

#[test]
fn a_region_can_have_any_address_that_lies_alike_in_its_page() {
    on_every_pair(|pair| {
        let (mut a, _b) = pair.rc();
        let mut map = MmapMut::map_anon(8 * PAGE).unwrap();
        let (offset, len) = (PAGE + 5, 5 * PAGE);
        for page in [0, 1, 7, 0x7_fff1_2345, 1 << 51] {
            let (address, message) = (page * PAGE as u64 + 5, pattern(page, len));
            let memory = NonNull::from(&mut map[offset..][..len]);
            // SAFETY: the map outlives the regions, and is not touched meanwhile.
            let register = |at| unsafe { pair.b.pd.register_at(memory, at, Access::all(), true) };
            for wrong in [address + 1, u64::MAX - PAGE as u64 + 6] {
                assert_err!(register(wrong), Error::OutOfRange { .. });
            }
            let region = register(address).unwrap();
            assert_eq!(region.remote().address, address);
            post!(a.write(pair.a.buffer_of(&message), region.remote(), 1));
            pair.a.succeed(1);
            drop(region);
            assert!(map[offset - 1..=offset + len] == [&[0], &message[..], &[0]].concat());
        }
    });
}

#[test]
fn the_card_never_writes_a_read_only_region() {
    static TEXT: [u8; 8] = *b"constant";
    on_every_pair(|pair| {
        let (mut a, _b) = pair.rc();
        let (memory, address) = (NonNull::from(&TEXT[..]), TEXT.as_ptr().addr() as u64);
        // SAFETY: it is there for good, and is not claimed to be writable.
        let register = |access| unsafe { pair.a.pd.register_at(memory, address, access, false) };
        for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
            assert_err!(register(access), Error::OutOfRange { .. });
        }
        let own = register(Access::REMOTE_READ).unwrap();
        let theirs = pair.b.region_of(&[0; 8]);
        post!(a.write(own.span(..).unwrap(), theirs.remote(), 1));
        post!(a.read(own.span(..).unwrap(), theirs.remote(), 2));
        pair.a.succeed(1);
        pair.a.expect(2, Status::LocalProtection);
        assert_eq!(contents(&theirs), TEXT);
    });
}

#[test]
fn a_qp_can_start_in_reset() {
    on_every_pair(|pair| {
        let (cq, options) = (&pair.a.cq, QpOptions::default().port(pair.a.port));
        let mut a: Qp = (pair.a.pd.create_qp_in_reset(cq, cq, None, &options)).unwrap();
        assert_eq!(state_of(&a), QpState::Reset);
        assert_refused(a.post_receive((), 1), Reason::NotReady);
        let mut b = pair.b.qp(QpOptions::default());
        connect(&mut a, &mut b, Attributes::default());
        b.post_receive((), 2).unwrap();
        post!(a.send((), 3));
        pair.b.succeed(2);
    });
}

#[test]
fn a_static_rate_is_taken_and_read_back() {
    for rate in [Rate::SLOWEST, Rate::GBPS_10] {
        takes_and_reads_back(rate);
    }
}

/// The model refuses a code that the firmware has not offered.
fn takes_and_reads_back(rate: Rate) {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.qps::<Rc>(QpOptions::default());
        let peer = b.endpoint().unwrap();
        let path = Path::to(peer.lid).rate(Some(rate));
        (a.connect_with(&peer, &Attributes::default().path(path))).unwrap();
        b.connect(&a.endpoint().unwrap()).unwrap();
        assert_eq!(a.query().unwrap().1.path, Some(path));
        b.post_receive((), 1).unwrap();
        post!(a.send((), 2));
        pair.b.succeed(1);
    });
}

#[test]
fn a_diverted_channel_keeps_nothing_and_a_reset_need_not_notify() {
    on_every_pair(|pair| {
        let channel = pair.a.device.create_channel().unwrap();
        let (to, diverted) = mpsc::channel();
        channel.divert(move |cq| to.send(cq).unwrap());
        for notifies in [true, false] {
            let mut cq = channel.create_cq(4).unwrap();
            let options = QpOptions::default().notify_on_reset(notifies);
            let mut qp: Qp = pair.a.pd.create_qp(&cq, &cq, &options).unwrap();
            qp.post_receive((), 1).unwrap();
            cq.arm(Trigger::Any);
            drop(qp);
            assert_eq!(channel.take(), None);
            assert_eq!(diverted.try_recv().ok(), notifies.then(|| cq.id()));
            assert_eq!(cq.poll().unwrap().unwrap().status, Status::Flushed);
        }
    });
}

#[test]
fn lingering_lets_unsignalled_sends_leave() {
    const SENDS: u64 = 100;
    on_every_pair(|pair| {
        let mut a: Qp<Ud> = pair.a.ud_qp(QpOptions::default());
        let to = pair.b.ud_qp(QpOptions::default());
        let to = to.endpoint().unwrap();
        let address = pair.a.ah(Path::to(to.lid));
        let (before, mut batch) = (pair.a.packets_sent(), a.batch());
        for id in 0..SENDS {
            let request = Request::new(id).signalled(false);
            (batch.send_to(Inline(b"last"), &address, to.qpn, 0, request)).unwrap();
        }
        batch.submit();
        let quiet = Duration::from_millis(2);
        pair.a.device.linger(quiet, MAX_WAIT).unwrap();
        assert_eq!(pair.a.packets_sent() - before, SENDS);
    });
}
