//! Bandwidth: the send queues are kept full.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use uhca::Request;

use super::timeline::Timeline;
use super::{Pass, Tally, Traffic, cut_short};
use crate::bench::end::verb::Verb;
use crate::bench::end::{End, Message, Queues, Wire};

/// How far one QP has come.
#[derive(Clone, Copy)]
struct Lane {
    /// Also the next message's number, so that every QP ends on the same message, even if stopped.
    left: u64,
    room: u32,
    /// The requests since the last signalled one.
    unsignalled: u32,
    is_ready: bool,
}

pub struct Stream<'a, T: Wire, V> {
    end: &'a mut End<T>,
    pass: &'a Pass<'a>,
    messages: [Message; 2],
    has_immediates: bool,
    lanes: Vec<Lane>,
    /// The lanes that may have room, so that no turn looks at the others.
    ready: VecDeque<usize>,
    posted: u64,
    completed: u64,
    /// The completions that are to come.
    awaited: usize,
    timeline: Timeline,
    /// The most messages that a turn takes.
    intake: u32,
    received: u64,
    /// From the first message to the last.
    arrivals: Range<Duration>,
    verb: PhantomData<V>,
}

impl<'a, T: Wire, V: Verb<T>> Stream<'a, T, V> {
    pub fn new(end: &'a mut End<T>, pass: &'a Pass<'a>) -> Result<Self> {
        let (plan, side) = (pass.plan, end.site.side);
        let lane = Lane {
            left: pass.quota(side),
            room: plan.send_depth,
            unsignalled: 0,
            is_ready: true,
        };
        let lanes = vec![lane; if lane.left > 0 { end.qps.len() } else { 0 }];
        let receives = pass.counts_arrivals() && plan.makes_requests(side.other());
        Ok(Self {
            messages: end.memory.messages(plan, pass.bytes)?,
            has_immediates: plan.counts_writes(),
            end,
            pass,
            ready: (0..lanes.len()).collect(),
            lanes,
            posted: 0,
            completed: 0,
            awaited: 0,
            timeline: Timeline::new(plan.has_peak),
            intake: if receives {
                plan.send_depth.max(plan.receive_depth)
            } else {
                0
            },
            received: 0,
            arrivals: Range::default(),
            verb: PhantomData,
        })
    }

    /// Fills the next QP that has room. A request's id says which, and how many it stands for.
    #[inline(always)]
    fn post(&mut self) -> Result<()> {
        let Some(index) = self.ready.pop_front() else {
            return Ok(());
        };
        let (plan, mut lane) = (self.pass.plan, self.lanes[index]);
        let (qp, route) = (&mut self.end.qps[index], &self.end.routes[index]);
        self.timeline.posting(self.posted, self.pass.clock);
        loop {
            let list = lane.left.min(plan.post_list.into()) as u32;
            if list == 0 || list > lane.room {
                break;
            }
            let mut batch = qp.batch();
            for _ in 0..list {
                lane.unsignalled += 1;
                let signalled = lane.unsignalled == plan.signal_every || lane.left == 1;
                let id = (index as u64) << u32::BITS | u64::from(lane.unsignalled);
                let message = &self.messages[lane.left as usize % 2];
                let mut request = Request::new(id).signalled(signalled);
                if self.has_immediates {
                    request = request.immediate(0);
                }
                V::stage(&mut batch, route, message, request)?;
                lane.left -= 1;
                if signalled {
                    lane.unsignalled = 0;
                    self.awaited += 1;
                }
            }
            batch.submit();
            lane.room -= list;
            self.posted += u64::from(list);
        }
        self.lanes[index] = Lane {
            is_ready: false,
            ..lane
        };
        Ok(())
    }

    #[inline(always)]
    fn complete(&mut self) -> Result<()> {
        let count = self.end.queues.poll_sends(
            self.awaited,
            #[inline(always)]
            |id| {
                let (index, requests) = ((id >> u32::BITS) as usize, id as u32);
                let lane = &mut self.lanes[index];
                lane.room += requests;
                if lane.left > 0 && !std::mem::replace(&mut lane.is_ready, true) {
                    self.ready.push_back(index);
                }
                self.completed += u64::from(requests);
            },
        )?;
        self.awaited -= count;
        if count > 0 {
            (self.timeline).completed(self.completed, !self.is_sending(), self.pass.clock);
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self) -> Result<()> {
        let before = self.received;
        for _ in 0..self.intake {
            let Some(done) = self.end.receive(self.pass.bytes)? else {
                break;
            };
            if self.received == 0 {
                self.arrivals.start = self.pass.clock.now();
            }
            self.end.post_receive(done.id)?;
            self.received += 1;
        }
        if self.received != before {
            self.arrivals.end = self.pass.clock.now();
        }
        Ok(())
    }
}

impl<T: Wire, V: Verb<T>> Traffic for Stream<'_, T, V> {
    fn turn(&mut self) -> Result<bool> {
        let before = (self.posted, self.completed, self.received);
        self.post()?;
        self.complete()?;
        self.receive()?;
        Ok((self.posted, self.completed, self.received) != before)
    }

    fn is_sending(&self) -> bool {
        self.awaited > 0 || !self.ready.is_empty()
    }

    fn sent(&self) -> u64 {
        self.completed
    }

    fn received(&self) -> u64 {
        self.received
    }

    fn stop(&mut self) {
        for lane in &mut self.lanes {
            lane.left = cut_short(lane.left);
        }
        // This is the end if no more complete.
        if self.is_sending() {
            (self.timeline).completed(self.completed, true, self.pass.clock);
        }
    }

    /// When its time is up, perftest posts no more receives for the sends that are under way.
    fn give_up(&mut self) -> Result<()> {
        let plan = self.pass.plan;
        if plan.against_perftest && plan.counts_arrivals() && self.completed > 0 {
            self.awaited = 0;
            self.ready.clear();
        }
        Ok(())
    }

    fn queues(&mut self) -> &mut Queues {
        &mut self.end.queues
    }

    fn tally(&self) -> Tally {
        Tally {
            sent: self.completed,
            sending: self.timeline.span(),
            peak: self.timeline.peak(),
            received: self.received,
            receiving: self.arrivals.clone(),
            ..Tally::default()
        }
    }
}
