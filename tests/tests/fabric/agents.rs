//! What an SM sets in a port really applies.

use uhca::model::{Manager, Topology};
use uhca::{Error, Gid, GlobalRoute, Guid, Lid, Mad, Path, QpOptions, Status};
use uhca_ib_wire::mad::{GuidInfo, NodeInfo, PkeyTable, PortInfo, SlToVlTable, VlArbitrationTable};
use uhca_tests::mad::{ask, ask_along, change, get};
use uhca_tests::{Node, Pair, SECOND, assert_err, on_every_pair};

use crate::{QKEY, pair_on, send};

/// Whether a datagram gets from `a` to `b` on the path that `prepare` returns. The QPs are older.
fn arrives(Pair { a, b, .. }: &mut Pair, prepare: impl FnOnce(&Node, &Node) -> Path) -> bool {
    let [mut from, mut to] = [&a, &b].map(|node| node.ud_qp(QpOptions::default().qkey(QKEY)));
    to.post_receive(b.buffer(44), 2).unwrap();
    let path = prepare(a, b);
    send(a, &mut from, path, to.qpn());
    // An earlier QP's receive may come back first, flushed.
    std::iter::from_fn(|| b.cq.wait(SECOND).ok()).any(|done| done.status == Status::Success)
}

#[test]
fn pkey_tables_decide_who_may_talk() {
    on_every_pair(|pair| {
        for (ours, theirs, admitted) in [
            (0x8001, 0x0001, true),
            (0x0001, 0x0001, false),
            (0x8001, 0x8002, false),
        ] {
            let arrived = arrives(pair, |a, b| {
                for (node, pkey) in [(a, ours), (b, theirs)] {
                    let edit = |table: &mut PkeyTable| table.pkeys[0].set(pkey);
                    assert_eq!(change(node, &[], 0, edit), 0);
                }
                Path::to(b.lid())
            });
            assert_eq!(arrived, admitted, "{ours:#x} to {theirs:#x}");
        }
        assert_eq!(get::<PortInfo>(&pair.b, &[], 0).pkey_violations, 2);
        let beyond = ask_along(&pair.b, &[], Mad::get::<PkeyTable>(4));
        assert_eq!(beyond.unwrap().outcome(), 0x1c);
    });
}

#[test]
fn a_port_answers_to_the_guids_that_it_is_given_and_keeps_its_own() {
    on_every_pair(|pair| {
        let alias = GlobalRoute::default().dgid(Gid::new(Gid::LINK_LOCAL_PREFIX, Guid(0xa11a5)));
        let path = Path::to(pair.b.lid()).global(Some(alias));
        assert!(!arrives(pair, |_, _| path));
        change(&pair.b, &[], 0, |block: &mut GuidInfo| {
            block.guids[..2].fill(0xa11a5.into())
        });
        assert!(arrives(pair, |_, _| path));
        let own = get::<NodeInfo>(&pair.b, &[], 0).port_guid;
        assert_eq!(get::<GuidInfo>(&pair.b, &[], 0).guids[0], own);
    });
}

#[test]
fn an_sl_that_maps_to_vl15_is_closed() {
    on_every_pair(|pair| {
        change(&pair.a, &[], 0, |map: &mut SlToVlTable| map.lanes[1] = 0x0f);
        let to = Path::to(pair.b.lid());
        assert_eq!(
            [2, 3].map(|sl| arrives(pair, |_, _| to.sl(sl))),
            [true, false]
        );
    });
}

#[test]
fn arbitration_tables_are_kept() {
    let Pair { a, .. } = &pair_on(&Topology::default(), Manager::None);
    let high = 3 << 16;
    change(a, &[], high, |table: &mut VlArbitrationTable| {
        table.entries.fill([1, 64])
    });
    let kept: VlArbitrationTable = get(a, &[], high);
    assert_eq!(kept.entries[7..9], [[1, 64], [0, 0]]);
    assert_eq!(
        get::<VlArbitrationTable>(a, &[], 1 << 16).entries[0],
        [0, 0]
    );
}

#[test]
fn a_port_with_an_m_key_ignores_those_without_it() {
    on_every_pair(|Pair { a, b, .. }| {
        let (to, read) = (b.lid(), Mad::get::<PortInfo>(0));
        let mut info = ask(a, to, read).unwrap().value::<PortInfo>().unchanged();
        info.m_key.set(0x5ec2e7);
        info.set_protection(1);
        ask(a, to, Mad::set(0, &info)).unwrap();

        let mut write = Mad::set(0, &info);
        assert_err!(ask(a, to, write), Error::Unanswered { .. });
        let shown: PortInfo = ask(a, to, read).unwrap().value();
        assert_eq!((shown.m_key.get(), shown.m_key_violations.get()), (0, 1));
        write.smp_mut().m_key.set(0x5ec2e7);
        let shown: PortInfo = ask(a, to, write).unwrap().value();
        assert_eq!(shown.m_key, 0x5ec2e7);
    });
}

#[test]
fn a_set_with_a_wrong_field_changes_nothing() {
    let Pair { a, .. } = &pair_on(&Topology::default(), Manager::None);
    let before: PortInfo = get(a, &[], 0);
    let mistakes: [fn(&mut PortInfo); 5] = [
        |info| info.lid.set(Lid::FIRST_MULTICAST.0),
        |info| info.set_mtu(5),
        |info| info.set_speeds_enabled(4),
        |info| info.set_physical_state(5),
        |info| info.set_state(2),
    ];
    for mistake in mistakes {
        let status = change(a, &[], 0, |info: &mut PortInfo| {
            *info = info.unchanged();
            info.sm_lid.set(9);
            mistake(info);
        });
        assert_eq!((status, get(a, &[], 0)), (0x1c, before));
    }
}
