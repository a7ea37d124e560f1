//! One end of a connection, and a second process that holds the other.

use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Child, ChildStderr, Command, Stdio};

use nix::sys::signal::{Signal, raise};
use uhca::cm::{ServiceId, Terms};
use uhca::{
    Access, Attributes, Completion, Connected, Cq, Device, Endpoint, Lid, Mr, Mtu, Pd, Psn, Qp,
    QpOptions, Qpn, Rc, Remote, Status, Uc,
};

use super::Subnet;
use crate::HUNG;
use crate::fabric::signal;

/// Several times what a link holds.
pub const REGION: usize = 5 << 20;
/// An acknowledgement time-out of a second, which no busy host reaches.
pub const PATIENT: u8 = 18;
/// One of 4 ms, for a peer that will never answer.
pub const HASTY: u8 = 10;
pub const SERVICE: ServiceId = ServiceId::tcp(7471);

pub struct End {
    pub device: Device,
    pub pd: Pd,
    pub cq: Cq,
    pub region: Mr,
}

impl End {
    pub fn open(name: &str) -> Self {
        let device = Device::open(name).unwrap();
        let pd = device.create_pd().unwrap();
        Self {
            cq: device.create_cq(256).unwrap(),
            region: pd.region(REGION, Access::all()).unwrap(),
            pd,
            device,
        }
    }

    pub fn qp<T: uhca::Transport>(&self) -> Qp<T> {
        let options = QpOptions::default();
        self.pd.create_qp(&self.cq, &self.cq, &options).unwrap()
    }

    pub fn next(&mut self) -> Completion {
        self.cq.wait(HUNG).unwrap()
    }

    /// Writes the first `bytes` of the region, and returns how that went.
    pub fn write<T: Connected>(&mut self, qp: &mut Qp<T>, to: Remote, bytes: usize) -> Status {
        self.post_write(qp, to, bytes);
        self.next().status
    }

    pub fn post_write<T: Connected>(&self, qp: &mut Qp<T>, to: Remote, bytes: usize) {
        let mut batch = qp.batch();
        (batch.write(self.region.span(..bytes).unwrap(), to, 0)).unwrap();
        batch.submit();
    }

    pub fn contents(&self, bytes: usize) -> Vec<u8> {
        let mut contents = vec![0; bytes];
        self.region.read(0, &mut contents).unwrap();
        contents
    }

    fn describe<T: Connected>(&self, qp: &Qp<T>) -> String {
        let (own, Remote { address, rkey }) = (qp.endpoint().unwrap(), self.region.remote());
        let (lid, qpn, psn) = (own.lid, own.qpn.get(), own.psn.get());
        format!("{lid} {qpn} {psn} {rkey} {address}")
    }
}

/// Connects to the QP that `described` names, and returns its region.
fn connect<T: Connected>(qp: &mut Qp<T>, described: &str, attributes: Attributes) -> Remote {
    let numbers = described.split_whitespace().map(|word| word.parse().ok());
    let numbers: Option<Vec<u64>> = numbers.collect();
    let Some(&[lid, qpn, psn, rkey, address]) = numbers.as_deref() else {
        panic!("the other process said: {described}");
    };
    let peer = Endpoint::default()
        .lid(Lid(lid as u16))
        .qpn(Qpn::new(qpn as u32))
        .psn(Psn::new(psn as u32))
        .mtu(Mtu::B2048)
        .max_dest_rd_atomic(1);
    qp.connect_with(&peer, &attributes).unwrap();
    let rkey = rkey as u32;
    Remote { address, rkey }
}

/// A process with a card. It waits for orders on a pipe, and so never polls unless told to.
pub struct Member {
    child: Child,
    replies: BufReader<ChildStderr>,
}

impl Member {
    pub fn start(subnet: &Subnet, card: &str) -> Self {
        Self::with(&subnet.device(card))
    }

    pub fn with(device: &str) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", "processes::member::obey"])
            .env("UHCA_TEST_MEMBER", device)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stderr.take().unwrap());
        Self { child, replies }
    }

    /// Gives an order, and returns the answer.
    pub fn ask(&mut self, order: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{order}").unwrap();
        let mut reply = String::new();
        self.replies.read_line(&mut reply).unwrap();
        reply.trim().into()
    }

    pub fn reliable(&mut self, end: &End, timeout: u8) -> (Qp<Rc>, Remote) {
        self.connect(end, "rc", Attributes::default().timeout(timeout))
    }

    pub fn unreliable(&mut self, end: &End) -> (Qp<Uc>, Remote) {
        self.connect(end, "uc", Attributes::default())
    }

    pub fn connect<T: Connected>(
        &mut self,
        end: &End,
        kind: &str,
        set: Attributes,
    ) -> (Qp<T>, Remote) {
        let mut qp = end.qp();
        let theirs = self.ask(&format!("{kind} {}", end.describe(&qp)));
        let region = connect(&mut qp, &theirs, set);
        (qp, region)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, which: Signal) {
        signal(&self.child, which);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
#[ignore = "the other process of the tests here, which start it"]
fn obey() {
    let Ok(name) = std::env::var("UHCA_TEST_MEMBER") else {
        return;
    };
    let mut end = End::open(&name);
    let (mut reliable, mut unreliable): (Vec<Qp<Rc>>, Vec<Qp<Uc>>) = Default::default();
    let (mut listener, mut connections) = (None, Vec::new());
    for order in stdin().lines().map(Result::unwrap) {
        match order.split_once(' ').unwrap_or((&order, "")) {
            ("rc", peer) => {
                let mut qp = end.qp();
                connect(&mut qp, peer, Attributes::default().timeout(PATIENT));
                eprintln!("{}", end.describe(&qp));
                reliable.push(qp);
            }
            ("uc", peer) => {
                let mut qp = end.qp();
                connect(&mut qp, peer, Attributes::default());
                eprintln!("{}", end.describe(&qp));
                unreliable.push(qp);
            }
            ("destroy", _) => {
                drop(reliable.pop());
                eprintln!("destroyed");
            }
            ("listen", _) => {
                listener = Some(end.device.listen(1, SERVICE, 1).unwrap());
                eprintln!("{}", end.device.port(1).unwrap().gid);
            }
            ("accept", _) => {
                let request = listener.as_ref().unwrap().wait(HUNG).unwrap();
                let qp = reliable.push_mut(end.qp());
                connections.push(request.accept(qp, &[], &Terms::default()).unwrap());
                eprintln!("accepted");
            }
            ("lid", _) => eprintln!("{}", end.device.port(1).unwrap().lid),
            ("state", _) => eprintln!("{:?}", end.device.port(1).unwrap().state),
            // Polls while the first byte is 0, and then only watches it until it is 2.
            ("watch", _) => {
                eprintln!("watching");
                while end.contents(1) == [0] {
                    end.cq.poll().unwrap();
                }
                while end.contents(1) != [2] {
                    std::hint::spin_loop();
                }
            }
            ("die-at-receive", _) => {
                let sink = end.region.span(..).unwrap();
                reliable.last_mut().unwrap().post_receive(sink, 0).unwrap();
                eprintln!("ready");
                while end.cq.poll().unwrap().is_none() {}
                raise(Signal::SIGKILL).unwrap();
            }
            _ => panic!("no such order: {order}"),
        }
    }
}
