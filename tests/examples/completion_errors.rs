//! `completion_errors CARD CASE...`: what `verbs-check errors` does, through our driver.
//!
//! It provokes completion errors between two model cards, and prints what both ends saw.
//! `tests/lab/errors.txt` has the cases, their words and the expected lines.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use uhca::model::Fabric;
use uhca::{
    Access, Ah, Attributes, Batch, Connected, Cq, Device, Endpoint, Event, EventChannel, Mr, Mtu,
    Mw, Path, Pd, Qp, QpOptions, QpState, Rc, Remote, Request, Span, Transport, Uc, Ud,
};

const REQUESTS: u64 = 2;
const LENGTH: usize = 512;
const LONG_READ: usize = 512 << 10;
const BEYOND_ANY_MTU: usize = 4097;
const SHORT_TIMEOUT: u8 = 11;
/// In virtual time: every case is over long before.
const SETTLING: Duration = Duration::from_secs(1);

/// `enum ibv_wc_status`, whose numbers `Status` promises.
const STATUSES: [&str; 14] = [
    "SUCCESS",
    "LOC_LEN_ERR",
    "LOC_QP_OP_ERR",
    "LOC_EEC_OP_ERR",
    "LOC_PROT_ERR",
    "WR_FLUSH_ERR",
    "MW_BIND_ERR",
    "BAD_RESP_ERR",
    "LOC_ACCESS_ERR",
    "REM_INV_REQ_ERR",
    "REM_ACCESS_ERR",
    "REM_OP_ERR",
    "RETRY_EXC_ERR",
    "RNR_RETRY_EXC_ERR",
];

/// One end, and how it will be connected.
struct Side<T: Transport> {
    qp: Qp<T>,
    cq: Cq,
    events: EventChannel<Event>,
    pd: Pd,
    other_pd: Pd,
    regions: Vec<Mr>,
    attributes: Attributes,
}

impl<T: Transport> Side<T> {
    fn new(device: &Device) -> Result<Self> {
        let (pd, cq) = (device.create_pd()?, device.create_cq(16)?);
        Ok(Self {
            qp: pd.create_qp(&cq, &cq, &QpOptions::default())?,
            cq,
            events: device.events()?,
            pd,
            other_pd: device.create_pd()?,
            regions: Vec::new(),
            attributes: Attributes::default().mtu(Mtu::B1024),
        })
    }

    fn memory(&mut self, bytes: usize, access: Access) -> Result<Place> {
        self.regions.push(self.pd.region(bytes, access)?);
        self.newest()
    }

    fn foreign_memory(&mut self, bytes: usize) -> Result<Place> {
        let region = self.other_pd.region(bytes, Access::all())?;
        self.regions.push(region);
        self.newest()
    }

    fn stale_memory(&mut self, bytes: usize) -> Result<Place> {
        Place::of(&self.pd.region(bytes, Access::all())?)
    }

    fn newest(&self) -> Result<Place> {
        Place::of(self.regions.last().context("no region")?)
    }

    /// Its completions, state and events, in the words of libibverbs.
    fn report(&mut self) -> Result<String> {
        let mut words = Vec::new();
        while let Some(done) = self.cq.poll()? {
            ensure!(done.id == words.len() as u64, "out of order: {done:?}");
            let name = STATUSES.get(done.status as usize).copied();
            words.push(name.with_context(|| format!("unexpected: {done:?}"))?);
        }
        words.push(match self.qp.query()?.0 {
            QpState::Init => "INIT",
            QpState::ReadyToSend => "RTS",
            QpState::SendError => "SQE",
            QpState::Error => "ERR",
            state => bail!("unexpected: {state:?}"),
        });
        let own = self.qp.qpn();
        while let Some(event) = self.events.take() {
            words.push(match event {
                Event::QpFatal(qpn) if qpn == own => "QP_FATAL",
                Event::InvalidRequest(qpn) if qpn == own => "QP_REQ_ERR",
                Event::AccessViolation(qpn) if qpn == own => "QP_ACCESS_ERR",
                Event::PortActive(_) => continue,
                _ => bail!("unexpected: {event:?}"),
            });
        }
        Ok(words.join(" "))
    }
}

/// A whole region, as its own card and as a peer names it.
struct Place {
    span: Span,
    remote: Remote,
}

impl Place {
    fn of(region: &Mr) -> Result<Self> {
        Ok(Self {
            span: region.span(..)?,
            remote: region.remote(),
        })
    }
}

/// An exchange that works, until `apply_fault` has changed it.
struct Plan<T: Transport> {
    near: Side<T>,
    far: Side<T>,
    local: Place,
    remote: Place,
    address_pd: Pd,
    /// What a bind opens, and how wide.
    window: Option<(Mw, usize)>,
    requester_fails: bool,
    responder_connects: bool,
    posts_receives: bool,
    fenced: bool,
}

impl<T: Requests> Plan<T> {
    fn new([near, far]: &[Device; 2], bytes: usize) -> Result<Self> {
        let (mut near, mut far) = (Side::new(near)?, Side::new(far)?);
        Ok(Self {
            local: near.memory(bytes, Access::all())?,
            remote: far.memory(bytes, Access::all())?,
            address_pd: near.pd.clone(),
            window: None,
            near,
            far,
            requester_fails: false,
            responder_connects: true,
            posts_receives: true,
            fenced: true,
        })
    }

    fn apply_fault(&mut self, fault: &str, right: Access) -> Result<()> {
        let (near, far, all) = (&mut self.near, &mut self.far, Access::all());
        let bytes = self.local.span.bytes() as usize;
        match fault {
            "no-fault" => {}
            "short-receive" => self.remote = far.memory(bytes - 1, all)?,
            "beyond-mtu" => self.local = near.memory(BEYOND_ANY_MTU, all)?,
            "foreign-address" => self.address_pd = near.other_pd.clone(),
            "foreign-lkey" => self.local = near.foreign_memory(bytes)?,
            "stale-lkey" => self.local = near.stale_memory(bytes)?,
            "foreign-receive" | "foreign-rkey" => self.remote = far.foreign_memory(bytes)?,
            "wide-window" => {
                let window = near.pd.region(bytes, all)?.create_window()?;
                self.window = Some((window, bytes + 1));
            }
            "failed-qp" => self.requester_fails = true,
            "qp-forbids" => far.attributes.access = Some(all - right),
            "misaligned" => self.remote.remote = far.memory(2 * bytes, all)?.remote.offset(4),
            "too-many" => {
                far.attributes.max_dest_rd_atomic = Some(1);
                self.local = near.memory(LONG_READ, all)?;
                self.remote = far.memory(LONG_READ, all)?;
                self.fenced = false;
            }
            "smaller-mtu" => far.attributes.mtu = Some(Mtu::B256),
            "stale-rkey" => self.remote.remote = far.stale_memory(bytes)?.remote,
            "past-region" => self.remote.remote = self.remote.remote.offset(8),
            "region-forbids" => self.remote = far.memory(bytes, all - right)?,
            "silent-peer" => {
                self.responder_connects = false;
                near.attributes.timeout = Some(SHORT_TIMEOUT);
                near.attributes.retries = Some(2);
            }
            "no-receive" => {
                self.posts_receives = false;
                near.attributes.rnr_retries = Some(2);
            }
            _ => bail!("a case has the unknown word {fault}"),
        }
        Ok(())
    }

    fn carry_out(&mut self, operation: &str) -> Result<()> {
        let (near, far) = (self.near.qp.endpoint()?, self.far.qp.endpoint()?);
        T::connect(&mut self.near, &far)?;
        if self.responder_connects {
            T::connect(&mut self.far, &near)?;
        }
        if self.requester_fails {
            (self.near.qp).modify(QpState::Error, &Attributes::default())?;
        }
        for id in (0..REQUESTS).filter(|_| self.posts_receives) {
            self.far.qp.post_receive(self.remote.span, id)?;
        }

        let mut target = Target {
            operation,
            peer: far,
            address: self.address_pd.create_ah(1, &Path::to(far.lid))?,
            remote: self.remote.remote,
            window: self.window.as_mut(),
        };
        let mut batch = self.near.qp.batch();
        for request in (0..REQUESTS).map(Request::new) {
            let request = if self.fenced {
                request.fenced()
            } else {
                request
            };
            T::add(&mut batch, self.local.span, &mut target, request)?;
        }
        batch.submit();
        Ok(())
    }
}

/// What a request does, and where, for any transport.
struct Target<'a> {
    operation: &'a str,
    peer: Endpoint,
    address: Ah,
    remote: Remote,
    window: Option<&'a mut (Mw, usize)>,
}

/// What differs between the transports.
trait Requests: Transport + Sized {
    fn connect(side: &mut Side<Self>, peer: &Endpoint) -> Result<()>;
    fn add(batch: &mut Batch<Self>, local: Span, to: &mut Target, request: Request) -> Result<()>;
}

impl Requests for Rc {
    fn connect(side: &mut Side<Self>, peer: &Endpoint) -> Result<()> {
        Ok(side.qp.connect_with(peer, &side.attributes)?)
    }

    fn add(batch: &mut Batch<Self>, local: Span, to: &mut Target, request: Request) -> Result<()> {
        match to.operation {
            "read" => Ok(batch.read(local, to.remote, request)?),
            "atomic" => Ok(batch.fetch_add(local, to.remote, 1, request)?),
            _ => add_connected(batch, local, to, request),
        }
    }
}

impl Requests for Uc {
    fn connect(side: &mut Side<Self>, peer: &Endpoint) -> Result<()> {
        Ok(side.qp.connect_with(peer, &side.attributes)?)
    }

    fn add(batch: &mut Batch<Self>, local: Span, to: &mut Target, request: Request) -> Result<()> {
        add_connected(batch, local, to, request)
    }
}

impl Requests for Ud {
    fn connect(side: &mut Side<Self>, _: &Endpoint) -> Result<()> {
        Ok(side.qp.activate()?)
    }

    fn add(batch: &mut Batch<Self>, local: Span, to: &mut Target, request: Request) -> Result<()> {
        ensure!(to.operation == "send", "UD has no {}", to.operation);
        let qkey = QpOptions::default().qkey;
        Ok(batch.send_to(local, &to.address, to.peer.qpn, qkey, request)?)
    }
}

fn add_connected(
    batch: &mut Batch<impl Connected>,
    local: Span,
    to: &mut Target,
    request: Request,
) -> Result<()> {
    match to.operation {
        "send" => batch.send(local, request)?,
        "write" => batch.write(local, to.remote, request)?,
        "write-immediate" => batch.write(local, to.remote, request.immediate(1))?,
        "bind" => {
            let (window, bytes) = to.window.as_mut().context("this fault makes no window")?;
            batch.bind(window, 0..*bytes, Access::REMOTE_READ, request)?;
        }
        other => bail!("a case has the unknown word {other}"),
    }
    Ok(())
}

fn provoke<T: Requests>(
    fabric: &Fabric,
    devices: &[Device; 2],
    operation: &str,
    fault: &str,
) -> Result<String> {
    let (bytes, right) = match operation {
        "atomic" => (size_of::<u64>(), Access::REMOTE_ATOMIC),
        "read" => (LENGTH, Access::REMOTE_READ),
        _ => (LENGTH, Access::REMOTE_WRITE),
    };
    let mut plan = Plan::<T>::new(devices, bytes)?;
    plan.apply_fault(fault, right)?;
    plan.carry_out(operation)?;
    fabric.run_for(SETTLING);
    Ok(format!("{} | {}", plan.near.report()?, plan.far.report()?))
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let card = (arguments.next()).context("usage: completion_errors CARD CASE...")?;
    let fabric = Fabric::stepped();
    let devices = [fabric.open(&card)?, fabric.open(&card)?];

    for case in arguments {
        let seen = match case.split(' ').collect::<Vec<_>>()[..] {
            ["rc", operation, fault] => provoke::<Rc>(&fabric, &devices, operation, fault),
            ["uc", operation, fault] => provoke::<Uc>(&fabric, &devices, operation, fault),
            ["ud", operation, fault] => provoke::<Ud>(&fabric, &devices, operation, fault),
            _ => bail!("a case is a transport, an operation and a fault, not `{case}`"),
        };
        println!("{case} | {}", seen.with_context(|| case.clone())?);
    }
    let broken = fabric.broken_rules();
    ensure!(broken.is_empty(), "rules were broken: {broken:#?}");
    Ok(())
}
