//! The send arbiter: which QP sends next.

use std::collections::VecDeque;

use uhca_fw_cmds::icm::Object;

use super::{Card, Volatile};
use crate::link::{Batch, BatchBuffer, FullLinks};

/// A QP's responder or requester, which may have something to send.
#[derive(Clone, Copy)]
struct Turn {
    number: u32,
    replying: bool,
}

/// The QPs that may have something to send.
#[derive(Default)]
pub struct Turns {
    /// The QPNs of responders. They go first, so that a busy card's peers do not time out.
    pub(super) responding: VecDeque<u32>,
    pub(super) requesting: VecDeque<u32>,
    /// Whether any port is paused, or has QPs that wait.
    is_paced: bool,
    ports: [PortTurns; 2],
}

/// The QPs that have data for a port whose cable takes time. Responses and requests take turns.
#[derive(Default)]
struct PortTurns {
    paused: bool,
    waiting: VecDeque<Turn>,
}

impl Card {
    /// Stops or resumes the data of the port with this index. ACKs and MADs are never stopped.
    pub fn pause(&mut self, port: usize, paused: bool) {
        let turns = &mut self.volatile.turns;
        if let Some(port) = turns.ports.get_mut(port) {
            port.paused = paused;
            turns.is_paced |= paused;
        }
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        let turns = &self.volatile.turns;
        let is_resumed = |port: &PortTurns| !port.paused && !port.waiting.is_empty();
        let own = &self.volatile.smp_firewall.outbox;
        let is_idle = turns.responding.is_empty() && turns.requesting.is_empty() && own.is_empty();
        (!is_idle || turns.is_paced && turns.ports.iter().any(is_resumed)) && self.is_bus_master()
    }

    /// The next batch that any QP has to send, and the index of its port.
    #[inline]
    pub fn transmit<'a>(
        &mut self,
        buffer: &'a mut BatchBuffer,
        replies_only: bool,
        full: Option<&FullLinks>,
    ) -> Option<(usize, Batch<'a>)> {
        while self.is_bus_master() {
            if let Some((port, smp)) = self.volatile.smp_firewall.outbox.pop_front() {
                self.res.counters.packets_sent += 1;
                buffer[0] = smp;
                return Some((port, Batch::of(&buffer[0])));
            }
            self.run_delayed_if_overfull();
            let Turn { number, replying } = match self.volatile.turns.is_paced {
                false => self.next_turn(replies_only, full)?,
                true => self.next_paced_turn(replies_only, full)?,
            };
            let sent = self.with_qp(number, |qp, res| {
                let bursts = if replying {
                    qp.responder.is_queued = false;
                    qp.respond(res, &mut buffer[0]).into()
                } else {
                    qp.requester.is_queued = false;
                    qp.request(res, buffer)
                };
                (bursts, qp.port, qp.context.counter)
            });
            if let Some((bursts @ 1.., port, counter)) = sent
                && !(self.res.spec.secure_host && buffer[0].header.is_management())
            {
                let batch = Batch::new(&buffer[..bursts]);
                self.res.counters.packets_sent += batch.size.packets;
                if self.res.tables.counters {
                    self.res.count_traffic(counter, true, batch.size);
                }
                return Some((port, batch));
            }
        }
        None
    }

    #[inline(always)]
    fn next_turn(&mut self, replies_only: bool, full: Option<&FullLinks>) -> Option<Turn> {
        match self.pop_ready(true, full) {
            None if !replies_only => self.pop_ready(false, full),
            turn => turn,
        }
    }

    /// The next turn while a port is paced. QPs with data queue at their port, so that each is
    /// looked at once for a packet, however many wait.
    #[cold]
    fn next_paced_turn(&mut self, replies_only: bool, full: Option<&FullLinks>) -> Option<Turn> {
        while let Some(turn) = self.next_turn(replies_only, full) {
            let Volatile { turns, qps, .. } = &mut self.volatile;
            match qps.get(self.res.index(Object::Qp, turn.number)) {
                Some(qp) if qp.needs_credit(turn.replying) => {
                    turns.ports[qp.port].waiting.push_back(turn);
                }
                _ => return Some(turn),
            }
        }
        let Volatile { turns, qps, .. } = &mut self.volatile;
        turns.is_paced = (turns.ports.iter()).any(|port| port.paused || !port.waiting.is_empty());
        let can_go = |turn: &Turn| {
            let qp = qps.get(self.res.index(Object::Qp, turn.number));
            (qp.zip(full)).is_none_or(|(qp, full)| !qp.is_blocked_by(full, turn.replying))
        };
        let mut resumed = (turns.ports.iter_mut()).filter(|port| !port.paused && !replies_only);
        resumed.find_map(|port| port.waiting.remove(port.waiting.iter().position(can_go)?))
    }

    /// Takes the first QP that `full` does not block from the responders' queue, or the requesters'.
    #[inline(always)]
    fn pop_ready(&mut self, replying: bool, full: Option<&FullLinks>) -> Option<Turn> {
        let Volatile { turns, qps, .. } = &mut self.volatile;
        let queue = if replying {
            &mut turns.responding
        } else {
            &mut turns.requesting
        };
        let turn = |number: u32| Turn { number, replying };
        let Some(full) = full else {
            return queue.pop_front().map(turn);
        };
        std::hint::cold_path();
        let can_go = |&number: &u32| {
            let qp = qps.get(self.res.index(Object::Qp, number));
            qp.is_none_or(|qp| !qp.is_blocked_by(full, replying))
        };
        queue.remove(queue.iter().position(can_go)?).map(turn)
    }
}
