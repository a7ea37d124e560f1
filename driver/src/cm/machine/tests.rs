//! Scripts: what comes in at what time, and all that goes out.

mod accepting;
mod ending;
mod lookups;
mod noise;
mod requesting;

use std::ops::{Deref, DerefMut};

use uhca_ib_wire::cm::*;

use super::*;
use crate::cm::{Kind, QpInfo};
use crate::{Error, GlobalRoute, Path, Pkey, Psn, QpState, Rate};

const SERVICE: ServiceId = ServiceId::tcp(7471);
const OWN: (Guid, Lid, Qpn) = (Guid(0xa), Lid(1), Qpn::new(0xaa));
const PEER: (Guid, Lid, Qpn) = (Guid(0xb), Lid(2), Qpn::new(0xbb));
const PEER_ID: u32 = 0xb1d;
const PEER_TRANSACTION: u64 = 0xb7;
/// The timer codes 20, 24 and 19.
const INTERVAL: Duration = Duration::from_nanos(4096 << 20);
const SERVICE_TIME: Duration = Duration::from_nanos(4096 << 24);
const TIME_WAIT: Duration = Duration::from_nanos(4096 << 19);
const INSTANT: Duration = Duration::from_nanos(1);

fn gid(guid: Guid) -> Gid {
    Gid::new(Gid::LINK_LOCAL_PREFIX, guid)
}

fn field<const N: usize>(text: &str) -> [u8; N] {
    padded(text.as_bytes()).unwrap()
}

fn qp() -> QpInfo {
    QpInfo::default().qpn(OWN.2)
}

fn record() -> PathRecord {
    PathRecord {
        path: Path::to(PEER.1).sl(3),
        route: GlobalRoute::default().dgid(gid(PEER.0)).hop_limit(0),
        slid: OWN.1,
        sgid: gid(OWN.0),
        mtu: Mtu::B2048,
        rate: Some(Rate::GBPS_10),
        pkey: Pkey(0x8001),
        pkey_index: 2,
        packet_life: 18,
    }
}

/// The peer's request, as rdma_cm would send it.
fn request() -> Req {
    Req {
        local_id: PEER_ID,
        service: SERVICE,
        guid: PEER.0,
        qpn: PEER.2,
        responder_resources: 3,
        initiator_depth: 100,
        remote_response_time: 20,
        psn: Psn::new(0xb5),
        local_response_time: 20,
        retries: 5,
        pkey: Pkey(0x8001),
        mtu: 3,
        rnr_retries: 6,
        message_retries: 15,
        local_lid: PEER.1,
        remote_lid: OWN.1,
        local_gid: gid(PEER.0),
        remote_gid: gid(OWN.0),
        sl: 3,
        subnet_local: true,
        ack_timeout: 19,
        private_data: field("request"),
        ..Default::default()
    }
}

/// The peer's reply to our request `id`.
fn reply(id: Id) -> Rep {
    Rep {
        local_id: PEER_ID,
        remote_id: id,
        qpn: PEER.2,
        psn: Psn::new(0xb5),
        responder_resources: 3,
        initiator_depth: 1,
        ack_delay: 15,
        rnr_retries: 6,
        guid: PEER.0,
        private_data: field("reply"),
        ..Default::default()
    }
}

/// A message of the peer's, or of ours, about the exchange `id`.
macro_rules! said {
    (theirs $name:ident, $id:expr $(, $field:ident: $value:expr)*) => {
        $name { $($field: $value,)* ..$name { local_id: PEER_ID, remote_id: $id, ..Default::default() } }
    };
    (ours $name:ident, $id:expr $(, $field:ident: $value:expr)*) => {
        $name { $($field: $value,)* ..$name { local_id: $id, remote_id: PEER_ID, ..Default::default() } }
    };
}
use said;

fn refusal(id: Id, subject: Subject, reason: RejectReason) -> Rej {
    said!(ours Rej, id, subject: subject, reason: reason)
}

#[track_caller]
fn failure<T: std::fmt::Debug>(result: Result<T>) -> Failure {
    match result {
        Err(Error::Connection(failure)) => failure,
        other => panic!("{other:?}"),
    }
}

/// A machine that fails the test if it says anything that the script does not.
struct Script(Machine);

impl Script {
    fn new() -> Self {
        let card = Card {
            guid: OWN.0,
            port: 2,
            ack_delay: 15,
            max_mtu: Mtu::B2048,
            responder_resources: 16,
            initiator_depth: 128,
        };
        Self(Machine::new(card, 1))
    }

    fn listening() -> Self {
        let mut script = Self::new();
        script.listen(SERVICE, 2).unwrap();
        script
    }

    /// With our request sent.
    fn requesting() -> (Self, Id, Req) {
        let mut script = Self::new();
        let id = script.connect(&record(), SERVICE, qp(), b"hi", &Terms::default());
        let Message::Req(request) = script.next().message else {
            panic!("no request");
        };
        (script, id.unwrap(), request)
    }

    /// With the peer's request taken.
    fn requested() -> (Self, Id) {
        let mut script = Self::listening();
        script.gets(request());
        let id = script.takes();
        (script, id)
    }

    /// With our reply sent.
    fn replied() -> (Self, Id, Rep) {
        let (mut script, id) = Self::requested();
        script.reply(id, qp(), b"yes", &Terms::default()).unwrap();
        let Message::Rep(reply) = script.next().message else {
            panic!("no reply");
        };
        (script, id, reply)
    }

    fn established() -> (Self, Id) {
        let (mut script, id, _) = Self::replied();
        script.gets(said!(theirs Rtu, id, private_data: field("go")));
        script.reports(id, [Event::Established(field::<224>("go").into())]);
        (script, id)
    }

    #[track_caller]
    fn gets(&mut self, message: impl Into<Message>) {
        self.is_silent();
        let letter = Letter {
            peer: manager_at(&record()),
            transaction: PEER_TRANSACTION,
            message: message.into(),
        };
        self.receive(&letter, gid(OWN.0));
    }

    #[track_caller]
    fn takes(&mut self) -> Id {
        self.backlog(SERVICE).waiting.pop_front().unwrap()
    }

    #[track_caller]
    fn next(&mut self) -> Letter {
        assert!(!self.outbox.is_empty(), "it said nothing");
        let letter = self.outbox.remove(0);
        assert_eq!(letter.peer, manager_at(&record()));
        letter
    }

    /// Returns the transaction id.
    #[track_caller]
    fn says(&mut self, message: impl Into<Message>) -> u64 {
        let letter = self.next();
        assert_eq!(letter.message, message.into());
        letter.transaction
    }

    #[track_caller]
    fn answers(&mut self, message: impl Into<Message>) {
        assert_eq!(self.says(message), PEER_TRANSACTION);
    }

    #[track_caller]
    fn is_silent(&self) {
        assert_eq!(self.outbox, []);
    }

    /// Lets `time` pass, until the end of which nothing may be due.
    #[track_caller]
    fn after(&mut self, time: Duration) {
        self.now += time - INSTANT;
        let due = self.run_timers();
        self.is_silent();
        self.now += INSTANT;
        assert_eq!(due, Some(self.now));
        self.run_timers();
    }

    #[track_caller]
    fn reports<const N: usize>(&mut self, id: Id, events: [Event; N]) {
        assert_eq!(std::mem::take(&mut self.exchange(id).events), events);
    }

    /// Checks that, given time, nothing is left of any exchange.
    #[track_caller]
    fn forgets(&mut self) {
        while let Some(due) = self.run_timers() {
            self.now = due;
        }
        let left = (self.exchanges.len(), self.index.len(), self.remembered);
        assert_eq!(left, (0, 0, 0));
    }
}

impl Deref for Script {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl DerefMut for Script {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.0
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.is_silent();
        }
    }
}
