//! `cm_peer DEVICE`: a node that plays the other end of rdma-core's `ucmatose` and `udaddy`.
//!
//! Once its port is active it prints `NODE_GUID PORT_GUID LID GID`. Then it takes one command a
//! line, and ends each with a line that begins with `done` or `failed`:
//!
//! | Command | Plays |
//! |---|---|
//! | `accept`, `answer` | the server of `ucmatose`, `udaddy`. It first prints `listening` |
//! | `connect`, `look-up` and `GID SOURCE_IP DESTINATION_IP` | their clients |
//!
//! Those programs look at no data, but one end of each sends back the buffer that it received in.

use std::io::stdin;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use uhca::cm::{Connection, Event, Incoming, IpHeader, ServiceId, Terms};
use uhca::{
    Ah, Buffer, Completion, Cq, Device, Gid, Operation, PathQuery, PathRecord, Pd, Qp, QpOptions,
    Qpn, Request, Transport, Ud,
};
use uhca_tests::pattern;

const UCMATOSE: ServiceId = ServiceId::tcp(7471);
const UDADDY: ServiceId = ServiceId::udp(7174);
/// rdma_cm's, for its UDP ports.
const QKEY: u32 = 0x0123_4567;
const MESSAGES: u64 = 10;
/// What `ucmatose` must be given as `-S`.
const MESSAGE_BYTES: usize = 10_000;
const DATAGRAM_BYTES: usize = 100;
const GRH_BYTES: usize = 40;
const MAX_WAIT: Duration = Duration::from_secs(60);

struct CmPeer {
    device: Device,
    pd: Pd,
    sends: Cq,
    receives: Cq,
}

impl CmPeer {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            pd: device.create_pd()?,
            sends: device.create_cq(64)?,
            receives: device.create_cq(64)?,
        })
    }

    /// A QP with a receive for each message.
    fn qp<T: Transport>(&self, bytes: usize) -> Result<Qp<T>> {
        let options = QpOptions::default().qkey(QKEY);
        let mut qp = self.pd.create_qp(&self.sends, &self.receives, &options)?;
        for id in 0..MESSAGES {
            qp.post_receive(self.pd.buffer(bytes)?, id)?;
        }
        Ok(qp)
    }

    fn message(&self, id: u64, bytes: usize) -> Result<Buffer> {
        let mut buffer = self.pd.buffer(bytes)?;
        buffer.copy_from_slice(&pattern(id, bytes));
        Ok(buffer)
    }

    fn send(&mut self, qp: &mut Qp) -> Result<()> {
        let mut batch = qp.batch();
        for id in 0..MESSAGES {
            batch.send(self.message(id, MESSAGE_BYTES)?, id)?;
        }
        batch.submit();
        complete(&mut self.sends).map(drop)
    }

    /// `udaddy` learns our QP from the immediate.
    fn send_to(&mut self, qp: &mut Qp<Ud>, ah: &Ah, qpn: Qpn, qkey: u32) -> Result<()> {
        let request = Request::from(0).immediate(qp.qpn().get());
        let mut batch = qp.batch();
        for _ in 0..MESSAGES {
            batch.send_to(self.message(0, DATAGRAM_BYTES)?, ah, qpn, qkey, request)?;
        }
        batch.submit();
        complete(&mut self.sends).map(drop)
    }

    fn receive(&mut self, bytes: usize) -> Result<Vec<Completion>> {
        let all = complete(&mut self.receives)?;
        let fits = |done: &Completion| {
            (done.operation, done.bytes as usize) == (Operation::Receive, bytes)
        };
        ensure!(all.iter().all(fits), "not all of {bytes} bytes: {all:?}");
        Ok(all)
    }

    /// The next request for `service`, and the addresses in it.
    fn listen(&self, service: ServiceId) -> Result<(Incoming, String)> {
        let listener = self.device.listen(1, service, 1)?;
        println!("listening");
        let incoming = listener.wait(MAX_WAIT)?;
        let addresses = match IpHeader::split(&incoming.offer().private_data) {
            Some((header, _)) => format!("{} {}", header.source.ip(), header.destination),
            None => incoming.offer().gid.to_string(),
        };
        Ok((incoming, addresses))
    }

    /// The path and private data for `GID SOURCE_IP DESTINATION_IP`.
    fn address(&self, words: &[&str]) -> Result<(PathRecord, Vec<u8>)> {
        let [gid, source, destination] = words else {
            bail!("{words:?} is not a GID and two IP addresses");
        };
        let gid = Gid(gid.parse::<std::net::Ipv6Addr>()?.octets());
        let header = IpHeader {
            source: SocketAddr::new(source.parse()?, 40_000),
            destination: destination.parse()?,
        };
        let path = self.device.find_path(1, &PathQuery::to(gid))?;
        Ok((path, header.before(&[])))
    }

    fn accept(&mut self) -> Result<String> {
        let (incoming, addresses) = self.listen(UCMATOSE)?;
        let mut qp = self.qp(MESSAGE_BYTES)?;
        let connection = incoming.accept(&mut qp, &[], &Terms::default())?;
        connection.establish(&mut qp, MAX_WAIT)?;
        self.send(&mut qp)?;
        let last = pattern(MESSAGES - 1, MESSAGE_BYTES);
        for echo in self.receive(MESSAGE_BYTES)? {
            ensure!(echo.buffer.as_deref() == Some(&last), "an echo differs");
        }
        connection.disconnect(&mut qp, &[])?;
        disconnected(&connection)?;
        Ok(addresses)
    }

    fn connect(&mut self, words: &[&str]) -> Result<String> {
        let (path, header) = self.address(words)?;
        let mut qp = self.qp(MESSAGE_BYTES)?;
        let connection = (self.device).connect(&path, UCMATOSE, &qp, &header, &Terms::default())?;
        connection.establish(&mut qp, MAX_WAIT)?;
        self.receive(MESSAGE_BYTES)?;
        self.send(&mut qp)?;
        disconnected(&connection)?;
        connection.disconnect(&mut qp, &[])?;
        Ok(String::new())
    }

    fn answer(&mut self) -> Result<String> {
        let (incoming, addresses) = self.listen(UDADDY)?;
        let mut qp = self.qp(GRH_BYTES + DATAGRAM_BYTES)?;
        qp.activate()?;
        let ah = self.pd.create_ah(1, &incoming.offer().path)?;
        incoming.answer(qp.qpn(), QKEY, &[])?;
        let sender = self.receive(GRH_BYTES + DATAGRAM_BYTES)?[0].sender;
        self.send_to(&mut qp, &ah, sender.qpn, QKEY)?;
        Ok(addresses)
    }

    fn look_up(&mut self, words: &[&str]) -> Result<String> {
        let (path, header) = self.address(words)?;
        let mut qp = self.qp(GRH_BYTES + DATAGRAM_BYTES)?;
        qp.activate()?;
        let lookup = (self.device).look_up(&path, UDADDY, &header, &Terms::default())?;
        let found = lookup.wait(MAX_WAIT)?;
        let ah = self.pd.create_ah(1, &found.path)?;
        self.send_to(&mut qp, &ah, found.qpn, found.qkey)?;
        // Its buffer begins with room for a GRH, and so does ours.
        let start = pattern(0, DATAGRAM_BYTES - GRH_BYTES);
        for echo in self.receive(GRH_BYTES + DATAGRAM_BYTES)? {
            let is_ours = echo.buffer.is_some_and(|echo| echo.ends_with(&start));
            ensure!(is_ours, "an echo differs");
        }
        Ok(String::new())
    }
}

fn complete(cq: &mut Cq) -> Result<Vec<Completion>> {
    let next = |count| {
        Ok(cq
            .wait(MAX_WAIT)
            .with_context(|| format!("after {count} completions"))?
            .ok()?)
    };
    (0..MESSAGES).map(next).collect()
}

fn disconnected(connection: &Connection) -> Result<()> {
    match connection.wait(MAX_WAIT)? {
        Event::Disconnected(_) => Ok(()),
        other => bail!("{other:?} in place of a disconnection"),
    }
}

fn main() -> Result<()> {
    let device = Device::open(&std::env::args().nth(1).context("give a device")?)?;
    let port = device.wait_until_active(1, MAX_WAIT)?;
    let node_guid = device.info().node_guid;
    println!(
        "{:#018x} {:#018x} {} {}",
        node_guid.0, port.guid.0, port.lid, port.gid
    );

    for line in stdin().lines() {
        let (line, mut node) = (line?, CmPeer::new(&device)?);
        let outcome = match line.split(' ').collect::<Vec<_>>()[..] {
            ["accept"] => node.accept(),
            ["answer"] => node.answer(),
            ["connect", ref words @ ..] => node.connect(words),
            ["look-up", ref words @ ..] => node.look_up(words),
            _ => bail!("`{line}` is no command"),
        };
        match outcome {
            Ok(addresses) => println!("done {addresses}"),
            Err(error) => println!("failed: {error:#}"),
        }
    }
    Ok(device.close()?)
}
