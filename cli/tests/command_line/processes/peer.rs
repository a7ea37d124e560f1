//! One end of a connection, and a second process that holds the other.

use std::io::{Write, stdin};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::raise;
use uhca::cm::{ServiceId, Terms};
use uhca::{
    Access, Attributes, Completion, Connected, Endpoint, Lid, Mr, Mtu, Options, Psn, Qp, QpOptions,
    Qpn, Rc, Remote, Status, Uc,
};
use uhca_tests::child::{HUNG, Signal};
use uhca_tests::{Node, card_spec, post};

use super::Subnet;
use crate::running::Running;

/// Several times what a link holds.
pub const REGION: usize = 5 << 20;
/// An acknowledgement time-out of a second, which no busy host reaches.
pub const LONG_TIMEOUT: u8 = 18;
/// One of 4 ms, for a peer that will never answer.
pub const SHORT_TIMEOUT: u8 = 10;
pub const SERVICE: ServiceId = ServiceId::tcp(7471);

/// A node on a fabric of several processes, with one large region.
pub struct End {
    pub node: Node,
    pub region: Mr,
}

impl End {
    /// Puts a new `card` on the fabric in `dir`.
    pub fn join(dir: &Path, card: &str) -> Self {
        let slot = uhca::model::join(dir, card_spec(card)).unwrap();
        let node = Node::open(slot, &Options::default());
        let region = node.pd.region(REGION, Access::all()).unwrap();
        Self { node, region }
    }

    pub fn qp<T: uhca::Transport>(&self) -> Qp<T> {
        self.node.qp(QpOptions::default())
    }

    pub fn next(&mut self) -> Completion {
        self.node.cq.wait(HUNG).unwrap()
    }

    /// Writes the first `bytes` of the region, and returns how that went.
    pub fn write<T: Connected>(&mut self, qp: &mut Qp<T>, to: Remote, bytes: usize) -> Status {
        self.post_write(qp, to, bytes);
        self.next().status
    }

    pub fn post_write<T: Connected>(&self, qp: &mut Qp<T>, to: Remote, bytes: usize) {
        post!(qp.write(self.region.span(..bytes).unwrap(), to, 0));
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
fn connect_to<T: Connected>(qp: &mut Qp<T>, described: &str, attributes: Attributes) -> Remote {
    let numbers = described.split_whitespace().map(|word| word.parse().ok());
    let numbers: Option<Vec<u64>> = numbers.collect();
    let Some(&[lid, qpn, psn, rkey, address]) = numbers.as_deref() else {
        panic!("the other process said: {described}");
    };
    let remote = Endpoint::default()
        .lid(Lid(lid as u16))
        .qpn(Qpn::new(qpn as u32))
        .psn(Psn::new(psn as u32))
        .mtu(Mtu::B2048)
        .max_dest_rd_atomic(1);
    qp.connect_with(&remote, &attributes).unwrap();
    let rkey = rkey as u32;
    Remote { address, rkey }
}

/// A process with a card. It waits for requests on a pipe, and so never polls unless told to.
pub struct Peer(Running);

impl Peer {
    pub fn start(subnet: &Subnet, card: &str) -> Self {
        Self::join(&subnet.dir, card)
    }

    pub fn join(dir: &Path, card: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--nocapture", "peer::serve_requests"]);
        command
            .env("UHCA_TEST_FABRIC", dir)
            .env("UHCA_TEST_CARD", card);
        command.stdin(Stdio::piped());
        Self(Running::start(command))
    }

    /// Sends a request, and returns the answer.
    pub fn ask(&mut self, request: &str) -> String {
        writeln!(self.0.child.stdin.as_ref().unwrap(), "{request}").unwrap();
        self.0.stderr.line().trim().into()
    }

    pub fn connect_rc(&mut self, end: &End, timeout: u8) -> (Qp<Rc>, Remote) {
        self.connect(end, "rc", Attributes::default().timeout(timeout))
    }

    pub fn connect_uc(&mut self, end: &End) -> (Qp<Uc>, Remote) {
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
        let region = connect_to(&mut qp, &theirs, set);
        (qp, region)
    }

    pub fn id(&self) -> u32 {
        self.0.child.id()
    }

    pub fn signal(&self, which: Signal) {
        self.0.signal(which);
    }
}

#[test]
#[ignore = "the other process of the tests here, which start it"]
fn serve_requests() {
    let [Ok(dir), Ok(card)] = ["UHCA_TEST_FABRIC", "UHCA_TEST_CARD"].map(std::env::var) else {
        return;
    };
    let mut end = End::join(dir.as_ref(), &card);
    let (mut reliable, mut unreliable): (Vec<Qp<Rc>>, Vec<Qp<Uc>>) = Default::default();
    let (mut listener, mut connections) = (None, Vec::new());
    for request in stdin().lines().map(Result::unwrap) {
        match request.split_once(' ').unwrap_or((&request, "")) {
            ("rc", remote) => {
                let mut qp = end.qp();
                connect_to(&mut qp, remote, Attributes::default().timeout(LONG_TIMEOUT));
                eprintln!("{}", end.describe(&qp));
                reliable.push(qp);
            }
            ("uc", remote) => {
                let mut qp = end.qp();
                connect_to(&mut qp, remote, Attributes::default());
                eprintln!("{}", end.describe(&qp));
                unreliable.push(qp);
            }
            ("destroy", _) => {
                drop(reliable.pop());
                eprintln!("destroyed");
            }
            ("listen", _) => {
                listener = Some(end.node.device.listen(1, SERVICE, 1).unwrap());
                eprintln!("{}", end.node.query_port().gid);
            }
            ("accept", _) => {
                let request = listener.as_ref().unwrap().wait(HUNG).unwrap();
                let qp = reliable.push_mut(end.qp());
                connections.push(request.accept(qp, &[], &Terms::default()).unwrap());
                eprintln!("accepted");
            }
            ("lid", _) => eprintln!("{}", end.node.query_port().lid),
            ("state", _) => eprintln!("{:?}", end.node.query_port().state),
            // Polls while the first byte is 0, and then only watches it until it is 2.
            ("watch", _) => {
                eprintln!("watching");
                while end.contents(1) == [0] {
                    end.node.cq.poll().unwrap();
                }
                while end.contents(1) != [2] {
                    std::hint::spin_loop();
                }
            }
            ("die-at-receive", _) => {
                let sink = end.region.span(..).unwrap();
                reliable.last_mut().unwrap().post_receive(sink, 0).unwrap();
                eprintln!("ready");
                while end.node.cq.poll().unwrap().is_none() {}
                raise(Signal::SIGKILL).unwrap();
            }
            _ => panic!("no such request: {request}"),
        }
    }
}
