//! Commands that Linux takes care never to send.

use uhca_fw_cmds::Family;
use uhca_fw_cmds::command::*;
use uhca_fw_cmds::context::{QpTransition, Service};
use uhca_fw_cmds::hcr::Status;
use uhca_fw_cmds::wqe::SrqLink;
use uhca_hw_model::Rule;

use crate::host::{Host, hosts, hosts_of, refused};
use crate::queues::{CQ, QP, REGION, Ring, SRQ, STRIDE, whole_memory};

#[track_caller]
fn is_a_bad_context<T>(field: &str, attempt: impl Fn(&mut Host) -> Result<T, Status>) {
    let detail = format!("wrong {field}");
    refused(Rule::BadContext, Status::BAD_PARAMETER, &detail, attempt);
}

#[test]
fn a_qp_in_reset_takes_only_rst2init() {
    type Attempt = fn(&mut Host) -> Result<(), Status>;
    let attempts: [Attempt; 3] = [
        |host| match host.family {
            Family::Mthca => host.try_run::<ResetMthcaQp>(QP, &()).map(drop),
            Family::Mlx4 => host.try_run::<ResetMlx4Qp>(QP, &()),
        },
        |host| host.try_run::<ToError>(QP, &QpTransition::default()),
        |host| host.try_run::<QueryQp>(QP, &()).map(drop),
    ];
    for attempt in attempts {
        refused(
            Rule::ObjectState,
            Status::BAD_QP_STATE,
            "in reset",
            |host| {
                host.prepare();
                attempt(host)
            },
        );
    }
}

#[test]
fn a_qp_that_is_ready_to_send_keeps_its_path_and_partition() {
    let mistakes: [fn(&mut QpTransition); 3] = [
        |transition| transition.changes.route = true,
        |transition| transition.changes.pkey_index = true,
        |transition| transition.changes.retries = true,
    ];
    for mistake in mistakes {
        is_a_bad_context("changes", |host| {
            host.connect();
            let mut transition = host.try_run::<QueryQp>(QP, &())?;
            mistake(&mut transition);
            host.try_run::<Rts2Rts>(QP, &transition)
        });
    }
}

/// On mlx4 the field has no room for an index beyond the table.
#[test]
fn a_path_names_a_gid_in_the_table() {
    for mut host in hosts_of(Family::Mthca) {
        host.prepare();
        let mut transition = host.transition(Service::RC);
        host.run::<Rst2Init>(QP, &transition);
        let route = &mut transition.context.route;
        (route.global, route.gid_index, transition.changes.route) = (true, 32, true);
        let refusal = host.try_run::<Init2Rtr>(QP, &transition);
        assert_eq!(refusal, Err(Status::BAD_PARAMETER));
        host.assert_broke(Rule::BadContext, "wrong gid_index");
    }
}

#[test]
fn a_peer_may_write_only_what_the_card_may() {
    is_a_bad_context("rights", |host| {
        host.start();
        let mut mpt = whole_memory();
        mpt.rights.local_write = false;
        host.try_run::<Sw2HwMpt>(REGION, &mpt)
    });
}

#[test]
fn a_resize_changes_the_size() {
    is_a_bad_context("log_entries", |host| {
        host.prepare();
        let context = host.cq_context();
        match host.family {
            Family::Mthca => host.try_run::<ResizeMthcaCq>(CQ, &context),
            Family::Mlx4 => host.try_run::<ResizeMlx4Cq>(CQ, &context),
        }
    });
}

#[test]
fn an_srqs_limit_is_below_its_size() {
    is_a_bad_context("limit", |host| {
        host.prepare();
        host.run::<ArmSrq>(SRQ, &15);
        host.try_run::<ArmSrq>(SRQ, &16)
    });
}

#[test]
fn an_srq_is_linked_before_it_is_handed_over() {
    for mut host in hosts() {
        host.prepare();
        host.run::<Hw2SwSrq>(SRQ, &());
        let context = host.srq_context();
        let third = Ring::Shared.address() + 2 * STRIDE as u64;
        host.store(third, SrqLink::default());
        host.run::<Sw2HwSrq>(SRQ, &context);
        host.assert_broke(Rule::SrqList, "through 3 of its 16 WQEs");
    }
}
