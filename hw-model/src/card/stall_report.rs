//! Whether a card is stalled, and what each of its QPs is waiting for.

use uhca_fw_cmds::context::{QpState, Service};
use uhca_fw_cmds::icm::Object;
use uhca_ib_wire::transport::RNR_RETRY_FOREVER;

use super::Card;
use super::resources::{Resources, Timer};
use super::seeded::DelayQueue;
use super::transport::{Qp, Wait};
use crate::fault::Fault;

impl Card {
    /// Whether each of its timers can only find, once more, that no receive has been posted.
    pub fn only_tries_again(&mut self) -> bool {
        let is_futile = |timer: Timer| {
            let Timer::Qp(number) = timer else {
                return timer == Timer::FlushPoll;
            };
            let qp = self.volatile.qps.get(self.res.index(Object::Qp, number));
            qp.is_none_or(|qp| match qp.requester.wait {
                _ if qp.is_paused() => false,
                Wait::Nothing => true,
                Wait::Ack(_) | Wait::Echo(_) => false,
                Wait::Rnr(_) => qp.context.rnr_retries == RNR_RETRY_FOREVER,
            })
        };
        let is_idle =
            |delays: &DelayQueue| (delays.next_deadline().or(delays.command_due)).is_none();
        self.res.delays.as_ref().is_none_or(is_idle)
            && self.res.landed_at().is_none()
            && self.res.timers.purposes().all(is_futile)
            && !self.has_receives_to_flush()
    }

    pub fn stall_report(&mut self) -> Vec<String> {
        let (card, res) = (format!("card {}", self.res.number), &mut self.res);
        for (fault, what) in [
            (Fault::FirmwareDies, "its firmware has died"),
            (Fault::LeavesTheBus, "it has left the bus"),
        ] {
            if res.faults.has(fault) {
                return vec![format!("{card}: {what}")];
            }
        }
        let mut qps: Vec<&Qp> = self.volatile.qps.iter().collect();
        qps.retain(|qp| qp.context.service != Service::MLX);
        qps.sort_by_key(|qp| qp.context.number);
        qps.into_iter()
            .map(|qp| format!("{card} {}", describe(res, qp)))
            .collect()
    }
}

fn describe(res: &mut Resources, qp: &Qp) -> String {
    let context = &qp.context;
    let (number, service, state) = (context.number, context.service, context.state);
    let peer = if service == Service::UD || state == QpState::INIT {
        String::new()
    } else {
        format!(", to QP {:#x} at LID {}", context.peer, context.route.dlid)
    };
    let sends = match (qp.requester.pending.len(), qp.requester.wait) {
        (0, _) => "no send is under way".into(),
        (count, Wait::Rnr(_)) => {
            format!("sends that wait for the peer to post a receive: {count}")
        }
        (count, _) => format!("sends that wait for the peer's answer: {count}"),
    };
    let receives = qp.receive.available(res);
    format!("QP {number:#x} ({service:?} in {state:?}{peer}): {sends}; receives posted: {receives}")
}
