//! UC and UD.

use uhca::{
    Attributes, Error, GlobalRoute, Inline, Lid, Mtu, Path, QpOptions, QpState, Reason, Request,
    Status, Uc,
};
use uhca_tests::{Node, assert_err, contents, move_to, on_every_pair, pattern, post, state_of};

use crate::assert_refused;

const QKEY: u32 = 0x1111_1111;

fn address_of(from: &Node, to: &Node) -> uhca::Ah {
    from.ah(Path::to(to.lid()))
}

#[test]
fn uc_sends_and_writes_without_acknowledgements() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.connect::<Uc>(QpOptions::default());
        let (message, region) = (pattern(1, 600_000), pair.b.region_of(&vec![0; 600_000]));
        b.post_receive(pair.b.buffer(600_000), 1).unwrap();
        b.post_receive((), 2).unwrap();
        post!(a.send(pair.a.buffer_of(&message), 1));
        post!(a.write(
            pair.a.buffer_of(&message),
            region.remote(),
            Request::new(2).immediate(5)
        ));
        assert!(*pair.b.succeed(1).buffer.unwrap() == message);
        assert_eq!(pair.b.succeed(2).immediate, Some(5));
        assert!(contents(&region) == message);
        pair.a.succeed(1);
        pair.a.succeed(2);
        assert_eq!(pair.b.packets_sent(), 0);
    });
}

#[test]
fn uc_drops_what_it_cannot_take_and_goes_on() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.connect::<Uc>(QpOptions::default());
        post!(a.send(Inline(b"lost"), 1));
        post!(a.write(
            Inline(b"lost"),
            uhca::Remote {
                address: 0,
                rkey: 1
            },
            2
        ));
        pair.a.settle();
        b.post_receive(pair.b.buffer(4), 3).unwrap();
        post!(a.send(Inline(b"kept"), 3));
        (1..=3).for_each(|id| drop(pair.a.succeed(id)));
        assert_eq!(*pair.b.succeed(3).buffer.unwrap(), *b"kept");
    });
}

#[test]
fn uc_delivers_a_message_whole_or_not_at_all() {
    on_every_pair(|pair| {
        let (mut a, mut b) =
            pair.connect_with::<Uc>(QpOptions::default(), Attributes::default().mtu(Mtu::B256));
        pair.fabric.set_faults(|link| link.drop = 0.1);
        (0..)
            .zip(pair.b.pd.buffers(100, 1500).unwrap())
            .for_each(|(id, buffer)| b.post_receive(buffer, id).unwrap());
        for id in 0..100 {
            post!(a.send(
                pair.a.buffer_of(&pattern(id, 1500)),
                Request::new(id).immediate(id as u32)
            ));
            pair.a.succeed(id);
        }
        let arrived: Vec<_> = std::iter::from_fn(|| pair.b.cq.poll().unwrap()).collect();
        // Six packets each: 0.9^6 of them, or 53.
        assert!((35..=70).contains(&arrived.len()), "{}", arrived.len());
        for (place, done) in (0..).zip(arrived) {
            assert_eq!((done.id, done.status), (place, Status::Success));
            assert_eq!(
                *done.buffer.unwrap(),
                pattern(done.immediate.unwrap().into(), 1500)
            );
        }
    });
}

#[test]
fn a_datagram_says_who_sent_it_and_can_be_answered() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.ud_qps(QpOptions::default());
        let (ours, theirs) = (a.endpoint().unwrap(), b.endpoint().unwrap());
        let message = pattern(1, ours.mtu.min(theirs.mtu).bytes() as usize);
        b.post_receive(pair.b.buffer_of(&vec![0xee; 40 + message.len()]), 1)
            .unwrap();
        let address = pair.a.ah(Path::to(theirs.lid).sl(5));
        post!(a.send_to(
            pair.a.buffer_of(&message),
            &address,
            theirs.qpn,
            QKEY,
            Request::new(2).immediate(77)
        ));
        pair.a.succeed(2);

        let done = pair.b.succeed(1);
        let sender = done.sender;
        assert_eq!(
            (sender.qpn, sender.lid, sender.sl, sender.has_grh),
            (ours.qpn, ours.lid, 5, false)
        );
        assert_eq!(
            (done.bytes as usize, done.immediate),
            (40 + message.len(), Some(77))
        );
        assert_eq!(done.buffer.unwrap()[40..], message);

        a.post_receive(pair.a.buffer(44), 3).unwrap();
        let back = pair.b.ah(Path::to(sender.lid));
        // A Q_Key with the top bit set stands for the sender's own.
        post!(b.send_to(Inline(b"pong"), &back, sender.qpn, 0x8000_0000, 4));
        assert_eq!(pair.a.succeed(3).buffer.unwrap()[40..], *b"pong");
    });
}

#[test]
fn a_global_route_header_lands_before_the_datagram() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.ud_qps(QpOptions::default());
        let (from, to) = (pair.a.query_port(), pair.b.query_port());
        let route = GlobalRoute::default()
            .hop_limit(9)
            .traffic_class(0xab)
            .flow_label(0x1_2345);
        b.post_receive(pair.b.buffer(45), 1).unwrap();
        for (dgid, message) in [(from.gid, b"wrong"), (to.gid, b"right")] {
            let address = pair.a.ah(Path::to(to.lid).global(Some(route.dgid(dgid))));
            post!(a.send_to(Inline(message), &address, b.qpn(), QKEY, 2));
        }
        let done = pair.b.succeed(1);
        assert!(done.sender.has_grh);
        // Version 6; then BTH 12, DETH 8, a padded payload of 8 and the ICRC; then "a BTH follows".
        let start = [0x6a, 0xb1, 0x23, 0x45, 0, 32, 0x1b, 9];
        assert_eq!(
            *done.buffer.unwrap(),
            [&start[..], &from.gid.0, &to.gid.0, b"right"].concat()
        );
    });
}

#[test]
fn a_datagram_with_the_wrong_key_or_nowhere_to_go_is_dropped() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.ud_qps(QpOptions::default());
        let (address, nowhere) = (address_of(&pair.a, &pair.b), pair.a.ah(Path::to(Lid(999))));
        post!(a.send_to((), &address, b.qpn(), QKEY, 1));
        pair.a.settle();
        b.post_receive(pair.b.buffer(40), 9).unwrap();
        post!(a.send_to((), &address, b.qpn(), QKEY + 1, 2));
        post!(a.send_to((), &nowhere, b.qpn(), QKEY, 3));
        (1..=3).for_each(|id| drop(pair.a.succeed(id)));
        pair.b.expect_silence();
        assert_eq!(pair.b.query_port().qkey_violations, 1);
    });
}

#[test]
fn a_datagram_past_the_mtu_stops_only_the_send_queue_until_it_is_restarted() {
    on_every_pair(|pair| {
        let (mut a, mut b) = pair.ud_qps(QpOptions::default());
        let (there, back) = (address_of(&pair.a, &pair.b), address_of(&pair.b, &pair.a));
        let too_long = pair
            .a
            .buffer(a.endpoint().unwrap().mtu.bytes() as usize + 1);
        post!(a.send_to(too_long, &there, b.qpn(), QKEY, 1));
        post!(a.send_to((), &there, b.qpn(), QKEY, 2));
        pair.a.expect(1, Status::LocalLength);
        pair.a.expect(2, Status::Flushed);
        assert_eq!(state_of(&a), QpState::SendError);

        a.post_receive(pair.a.buffer(40), 3).unwrap();
        post!(b.send_to((), &back, a.qpn(), QKEY, 4));
        pair.a.succeed(3);
        pair.b.succeed(4);

        move_to(&mut a, QpState::ReadyToSend);
        // This receive has no room for the 40 bytes before the message.
        b.post_receive(pair.b.buffer(39), 5).unwrap();
        post!(a.send_to((), &there, b.qpn(), QKEY, 6));
        pair.a.succeed(6);
        pair.b.expect(5, Status::LocalLength);
    });
}

#[test]
fn an_address_must_be_valid_and_of_the_same_device_and_domain() {
    on_every_pair(|pair| {
        let mut a = pair.a.ud_qp(QpOptions::default());
        let path = Path::to(Lid(2));
        for wrong in [
            Path::to(Lid(0)),
            path.sl(16),
            path.global(Some(GlobalRoute::default().gid_index(200))),
        ] {
            assert_err!(pair.a.pd.create_ah(1, &wrong), Error::OutOfRange { .. });
        }
        assert_err!(pair.a.pd.create_ah(3, &path), Error::NoSuchPort { .. });
        let (qpn, foreign) = (a.qpn(), address_of(&pair.b, &pair.a));
        assert_refused(
            a.batch().send_to((), &foreign, qpn, QKEY, 1),
            Reason::OtherDevice,
        );
        let other_pd = pair.a.device.create_pd().unwrap();
        let other_domain = other_pd.create_ah(pair.a.port, &path).unwrap();
        post!(a.send_to((), &other_domain, qpn, QKEY, 2));
        pair.a.expect(2, Status::LocalQpOperation);
    });
}
