//! All the memberships of one port, and their dealings with the administrator.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uhca_ib_wire::mad::{ClassPortInfo, McMemberRecord};

use super::join::leave_request;
use super::roll::{Flight, Member, Need, Roll, is_link_trouble};
use super::{Callback, Group, JoinOptions, JoinState};
use crate::mad::transaction::Then;
use crate::mad::{Handler, MadPort};
use crate::{Error, Event, Gid, Mad, Patience, Result, lock};

/// A group's MGID. Until the administrator has chosen that: zero, and the id of its one member.
type Key = (Gid, u64);

#[derive(Default)]
pub(in crate::mad) struct Register {
    book: Mutex<Book>,
    has_rolls: AtomicBool,
}

#[derive(Default)]
struct Book {
    rolls: BTreeMap<Key, Roll>,
    /// By member.
    keys: BTreeMap<u64, Key>,
    ids_given: u64,
    /// The rolls to look at, and when.
    agenda: BTreeSet<(Duration, Key)>,
    /// The members whose callbacks are owed a call.
    news: VecDeque<u64>,
    /// Whether this administrator is known to have send-only full members.
    has_send_only_full: bool,
}

impl Register {
    pub(super) fn add(&self, member: Member) -> u64 {
        let mut book = lock(&self.book);
        book.ids_given += 1;
        let (id, mgid) = (book.ids_given, member.options.mgid);
        book.enrol((mgid, if mgid.is_multicast() { 0 } else { id }), id, member);
        self.has_rolls.store(true, Ordering::Release);
        id
    }

    pub(super) fn set_callback(&self, id: u64, callback: Callback) {
        let mut book = lock(&self.book);
        let Some(member) = book.member(id) else {
            return;
        };
        let _former = member.callback.replace(callback);
        if lock(&member.standing).is_some() && !book.news.contains(&id) {
            book.news.push_back(id);
        }
        // What a callback owns may be a membership, whose drop takes this lock.
        drop(book);
    }

    pub(super) fn remove(&self, port: &MadPort, id: u64, then: Option<Then<()>>) {
        let mut book = lock(&self.book);
        let Some(key) = book.keys.remove(&id) else {
            return;
        };
        let roll = book.touch(key);
        let _former = roll.members.remove(&id);
        roll.leavers.extend(then);
        // Its answer is still awaited: that says what there is to leave.
        if let Some(flight) = &mut roll.in_flight
            && let Some(options) = &flight.join
            && !(roll.members.values()).any(|member| member.is_joining_with(options))
        {
            flight.abandon(port);
        }
        drop(book);
        port.rouse();
    }

    fn next_call(&self) -> Option<(Callback, Result<Group>)> {
        let mut book = lock(&self.book);
        loop {
            let id = book.news.pop_front()?;
            if let Some(Member {
                callback: Some(callback),
                standing,
                ..
            }) = book.member(id)
            {
                return Some((callback.clone(), super::outcome(standing)?));
            }
        }
    }
}

impl Handler for Register {
    /// After any of these the administrator may have forgotten the port.
    fn changed(&self, port: &MadPort, event: Event) {
        if matches!(event, Event::PortDown(_) | Event::Established(_)) {
            return;
        }
        let book = &mut *lock(&self.book);
        book.has_send_only_full = false;
        for (&key, roll) in &mut book.rolls {
            roll.members.values_mut().for_each(Member::rejoin);
            if let Some(flight @ Flight { join: Some(_), .. }) = &mut roll.in_flight {
                flight.abandon(port);
            }
            book.agenda.insert((Duration::ZERO, key));
        }
    }

    fn step(&self, port: &MadPort, now: Duration) -> Option<Duration> {
        if !self.has_rolls.load(Ordering::Acquire) {
            return None;
        }
        let mut book = lock(&self.book);
        while let Some(&(time, key)) = book.agenda.first().filter(|(time, _)| *time <= now) {
            book.agenda.remove(&(time, key));
            book.advance(port, key, now);
        }
        self.has_rolls
            .store(!book.rolls.is_empty(), Ordering::Release);
        drop(book);
        while let Some((callback, outcome)) = self.next_call() {
            callback(outcome);
        }
        lock(&self.book).agenda.first().map(|(time, _)| *time)
    }

    fn is_settled(&self) -> bool {
        !self.has_rolls.load(Ordering::Acquire)
    }
}

impl Book {
    /// A roll that the next step will look at.
    fn touch(&mut self, key: Key) -> &mut Roll {
        self.agenda.insert((Duration::ZERO, key));
        self.rolls.entry(key).or_default()
    }

    fn enrol(&mut self, key: Key, id: u64, member: Member) {
        self.keys.insert(id, key);
        self.touch(key).members.insert(id, member);
    }

    fn member(&mut self, id: u64) -> Option<&mut Member> {
        self.rolls
            .get_mut(self.keys.get(&id)?)?
            .members
            .get_mut(&id)
    }

    fn advance(&mut self, port: &MadPort, key: Key, now: Duration) {
        let Some(roll) = self
            .rolls
            .get_mut(&key)
            .filter(|roll| roll.in_flight.is_none())
        else {
            return;
        };
        match roll.need(key.0, now) {
            Need::Share(options, group) => self.conclude(port, key, &options, Ok(group)),
            Need::Join(options) => match ask_to_join(port, key, options, self.has_send_only_full) {
                Ok(transaction) => roll.in_flight = Some(Flight::new(transaction, Some(options))),
                Err(error) => self.conclude(port, key, &options, Err(error)),
            },
            Need::Leave(state) => {
                roll.held &= !state;
                match ask_to_leave(port, key, state) {
                    Ok(transaction) => roll.in_flight = Some(Flight::new(transaction, None)),
                    Err(error) => self.left(key, Err(error)),
                }
            }
            Need::Rest(until) => {
                let mut failure = roll.leave_failure.take();
                (roll.leavers.drain(..))
                    .for_each(|then| then(port, failure.take().map_or(Ok(()), Err)));
                self.agenda.extend(until.map(|until| (until, key)));
                if roll.members.is_empty() {
                    self.rolls.remove(&key);
                }
            }
        }
    }

    /// Ends a roll's request, and says whether its answer counts.
    fn land(&mut self, key: Key) -> bool {
        self.touch(key)
            .in_flight
            .take()
            .is_some_and(|flight| !flight.is_stale)
    }

    fn learn_offer(
        &mut self,
        port: &MadPort,
        key: Key,
        options: &JoinOptions,
        answer: Result<ClassPortInfo>,
    ) {
        let offers = |info: &ClassPortInfo| {
            info.more_capabilities() & ClassPortInfo::SEND_ONLY_FULL_MEMBERS != 0
        };
        match answer {
            _ if !self.land(key) => {}
            Ok(info) if offers(&info) => self.has_send_only_full = true,
            Ok(_) | Err(Error::AdministratorRefused { .. }) => {
                self.conclude(port, key, options, Err(Error::NoSendOnlyFullMembers));
            }
            Err(error) => self.conclude(port, key, options, Err(error)),
        }
    }

    fn joined(
        &mut self,
        port: &MadPort,
        mut key: Key,
        options: &JoinOptions,
        answer: Result<McMemberRecord>,
    ) {
        let mut counts = self.land(key);
        let answer = answer.and_then(|record| Group::read(&record, options.mgid));
        if let Ok(group) = &answer
            && !key.0.is_multicast()
        {
            // To ask again would be to make another group.
            let (unnamed, named) = (self.rolls.remove(&key).unwrap_or_default(), (group.mgid, 0));
            (unnamed.members.into_iter()).for_each(|(id, member)| self.enrol(named, id, member));
            self.touch(named).leavers.extend(unnamed.leavers);
            (key, counts) = (named, true);
        }
        // Silence may mean only that the answer was lost.
        if !matches!(answer, Err(Error::AdministratorRefused { .. })) {
            self.touch(key).held |= options.state.bit();
        }
        if counts {
            self.conclude(port, key, options, answer);
        }
    }

    /// Ends the join of every member that has `options`.
    fn conclude(
        &mut self,
        port: &MadPort,
        key: Key,
        options: &JoinOptions,
        outcome: Result<Group>,
    ) {
        let (outcome, now) = (outcome.map_err(Arc::new), port.now());
        let members = self.touch(key).members.iter_mut();
        let told: Vec<u64> = members
            .filter(|(_, member)| member.is_joining_with(options))
            .filter_map(|(&id, member)| member.conclude(&outcome, now).then_some(id))
            .collect();
        self.news.extend(told);
    }

    /// An administrator that refuses, or whose link to us is gone, has no such member any more.
    fn left(&mut self, key: Key, answer: Result<()>) {
        self.land(key);
        let matters = |error: &Error| {
            !is_link_trouble(error) && !matches!(error, Error::AdministratorRefused { .. })
        };
        if let Some(error) = answer.err().filter(matters) {
            self.touch(key).leave_failure = Some(error);
        }
    }
}

/// Sends the join, or first the question whether its state is offered.
fn ask_to_join(
    port: &MadPort,
    key: Key,
    options: JoinOptions,
    has_send_only_full: bool,
) -> Result<u64> {
    port.require_active()?;
    if options.state == JoinState::SendOnlyFull && !has_send_only_full {
        let then = move |port: &MadPort, answer| {
            lock(&port.multicast.book).learn_offer(port, key, &options, answer)
        };
        return port.ask_administrator(
            Mad::get::<ClassPortInfo>(0),
            options.patience,
            |_| None,
            then,
        );
    }
    let request = options.request(&port.settings())?;
    let then = move |port: &MadPort, answer| {
        lock(&port.multicast.book).joined(port, key, &options, answer)
    };
    port.ask_administrator(
        request,
        options.patience,
        move |status| options.explain(status),
        then,
    )
}

fn ask_to_leave(port: &MadPort, key: Key, state: u8) -> Result<u64> {
    port.require_active()?;
    let then = move |port: &MadPort, answer: Result<McMemberRecord>| {
        lock(&port.multicast.book).left(key, answer.map(drop))
    };
    let request = leave_request(key.0, state, &port.settings());
    port.ask_administrator(request, Patience::default(), |_| None, then)
}
