//! Which QP sends next.

use std::collections::VecDeque;

use uhca_fw_cmds::icm::Object;

use super::{Card, Volatile};
use crate::link::{Jam, Siding, Train};

/// One side of a QP, which may have something to send.
#[derive(Clone, Copy)]
struct Turn {
    number: u32,
    replying: bool,
}

/// The QPs that may have something to send.
#[derive(Default)]
pub struct Turns {
    /// By number. These go first, so that a busy card's peers do not time out.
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

    pub fn has_work(&self) -> bool {
        let turns = &self.volatile.turns;
        let is_resumed = |port: &PortTurns| !port.paused && !port.waiting.is_empty();
        let own = &self.volatile.smp_firewall.outbox;
        let is_idle = turns.responding.is_empty() && turns.requesting.is_empty() && own.is_empty();
        (!is_idle || turns.is_paced && turns.ports.iter().any(is_resumed)) && self.is_bus_master()
    }

    /// The next that any QP has to send, and the index of its port.
    #[inline]
    pub fn transmit<'a>(
        &mut self,
        siding: &'a mut Siding,
        replies_only: bool,
        jam: Option<&Jam>,
    ) -> Option<(usize, Train<'a>)> {
        while self.is_bus_master() {
            if let Some((port, smp)) = self.volatile.smp_firewall.outbox.pop_front() {
                self.chip.counters.packets_sent += 1;
                siding[0] = smp;
                return Some((port, Train::of(&siding[0])));
            }
            self.catch_up_if_overfull();
            let Turn { number, replying } = match self.volatile.turns.is_paced {
                false => self.next_turn(replies_only, jam)?,
                true => self.next_paced_turn(replies_only, jam)?,
            };
            let sent = self.with_qp(number, |qp, chip| {
                let bursts = if replying {
                    qp.responder.in_line = false;
                    qp.respond(chip, &mut siding[0]).into()
                } else {
                    qp.requester.in_line = false;
                    qp.request(chip, siding)
                };
                (bursts, qp.port, qp.context.counter)
            });
            if let Some((bursts @ 1.., port, counter)) = sent
                && !(self.chip.spec.secure_host && siding[0].header.is_management())
            {
                let train = Train::new(&siding[..bursts]);
                self.chip.counters.packets_sent += train.load.packets;
                if self.chip.tables.counters {
                    self.chip.count_traffic(counter, true, train.load);
                }
                return Some((port, train));
            }
        }
        None
    }

    #[inline(always)]
    fn next_turn(&mut self, replies_only: bool, jam: Option<&Jam>) -> Option<Turn> {
        match self.next_in_line(true, jam) {
            None if !replies_only => self.next_in_line(false, jam),
            turn => turn,
        }
    }

    /// Puts the QPs that have data behind those who wait for their port, so that each is looked at
    /// once for a packet, however many wait.
    #[cold]
    fn next_paced_turn(&mut self, replies_only: bool, jam: Option<&Jam>) -> Option<Turn> {
        while let Some(turn) = self.next_turn(replies_only, jam) {
            let Volatile { turns, qps, .. } = &mut self.volatile;
            match qps.get(&self.chip.index(Object::Qp, turn.number)) {
                Some(qp) if qp.needs_credit(turn.replying) => {
                    turns.ports[qp.port].waiting.push_back(turn);
                }
                _ => return Some(turn),
            }
        }
        let Volatile { turns, qps, .. } = &mut self.volatile;
        turns.is_paced = (turns.ports.iter()).any(|port| port.paused || !port.waiting.is_empty());
        let can_go = |turn: &Turn| {
            let qp = qps.get(&self.chip.index(Object::Qp, turn.number));
            (qp.zip(jam)).is_none_or(|(qp, jam)| !qp.is_stopped_by(jam, turn.replying))
        };
        let mut resumed = (turns.ports.iter_mut()).filter(|port| !port.paused && !replies_only);
        resumed.find_map(|port| port.waiting.remove(port.waiting.iter().position(can_go)?))
    }

    /// Takes the first QP that can go out of the line of those who reply, or of those who request.
    #[inline(always)]
    fn next_in_line(&mut self, replying: bool, jam: Option<&Jam>) -> Option<Turn> {
        let Volatile { turns, qps, .. } = &mut self.volatile;
        let line = if replying {
            &mut turns.responding
        } else {
            &mut turns.requesting
        };
        let turn = |number: u32| Turn { number, replying };
        let Some(jam) = jam else {
            return line.pop_front().map(turn);
        };
        std::hint::cold_path();
        let can_go = |&number: &u32| {
            let qp = qps.get(&self.chip.index(Object::Qp, number));
            qp.is_none_or(|qp| !qp.is_stopped_by(jam, replying))
        };
        line.remove(line.iter().position(can_go)?).map(turn)
    }
}
