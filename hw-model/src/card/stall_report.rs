//! What each of a card's QPs is waiting for, in words.

use uhca_fw_cmds::context::{QpState, Service};
use uhca_fw_cmds::icm::Object;
use uhca_ib_wire::transport::RNR_RETRY_FOREVER;

use super::Card;
use super::resources::{Chip, Timer};
use super::seeded::Lateness;
use super::transport::{Qp, Wait};
use crate::fault::Fault;

impl Card {
    /// Whether each of its timers can only find, once more, that no receive has been posted.
    pub fn only_tries_again(&mut self) -> bool {
        let is_futile = |timer: Timer| {
            let Timer::Qp(number) = timer else {
                return timer == Timer::Sweep;
            };
            let qp = self.volatile.qps.get(&self.chip.index(Object::Qp, number));
            qp.is_none_or(|qp| match qp.requester.wait {
                Wait::Nothing => true,
                Wait::Ack(_) | Wait::Echo(_) => false,
                Wait::NotReady(_) => qp.context.rnr_retries == RNR_RETRY_FOREVER,
            })
        };
        let late = self
            .chip
            .lateness
            .as_ref()
            .and_then(Lateness::next_deadline);
        late.or(self.volatile.hcr.due).is_none()
            && self.chip.timers.iter().all(|(_, timer)| is_futile(*timer))
            && !self.sweep_would_flush()
    }

    pub fn survey(&mut self) -> Vec<String> {
        let (card, chip) = (format!("card {}", self.chip.number), &mut self.chip);
        for (fault, what) in [
            (Fault::FirmwareDies, "its firmware has died"),
            (Fault::LeavesTheBus, "it has left the bus"),
        ] {
            if chip.faults.has(fault) {
                return vec![format!("{card}: {what}")];
            }
        }
        let mut qps: Vec<&Qp> = self.volatile.qps.values().map(Box::as_ref).collect();
        qps.retain(|qp| qp.context.service != Service::MLX);
        qps.sort_by_key(|qp| qp.context.number);
        qps.into_iter()
            .map(|qp| format!("{card} {}", describe(chip, qp)))
            .collect()
    }
}

fn describe(chip: &mut Chip, qp: &Qp) -> String {
    let context = &qp.context;
    let (number, service, state) = (context.number, context.service, context.state);
    let peer = if service == Service::UD || state == QpState::INIT {
        String::new()
    } else {
        format!(", to QP {:#x} at LID {}", context.peer, context.route.dlid)
    };
    let sends = match (qp.requester.pending.len(), qp.requester.wait) {
        (0, _) => "no send is under way".into(),
        (count, Wait::NotReady(_)) => {
            format!("sends that wait for the peer to post a receive: {count}")
        }
        (count, _) => format!("sends that wait for the peer's answer: {count}"),
    };
    let receives = qp.receive.available(chip);
    format!("QP {number:#x} ({service:?} in {state:?}{peer}): {sends}; receives posted: {receives}")
}
