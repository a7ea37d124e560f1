//! Each verb, between two QPs of one port, with every byte compared.

use std::ops::Range;
use std::time::Duration;

use super::Checked;
use crate::{
    Access, Attributes, Completion, Connected, Cq, Device, Error, Gid, Group, Inline, JoinOptions,
    Lid, Mr, Path, Pd, Port, Qp, QpOptions, QpState, Rc, Request, Span, Status, Transport, Trigger,
    Uc, Ud,
};

type Check = fn(&Device, &Port) -> Checked<&'static str>;

pub(super) const VERBS: [(&str, Check); 10] = [
    ("send", send),
    ("events", events),
    ("write", write),
    ("read", read),
    ("atomics", atomics),
    ("srq", shared_receive_queue),
    ("windows", windows),
    ("uc", unreliable_connection),
    ("ud", datagram),
    ("multicast", multicast),
];

/// Thousands of times what a request takes.
const PATIENCE: Duration = Duration::from_secs(10);
/// Several packets at any MTU, and a part of one.
const LONG: usize = 10_000;
/// Less than any MTU, and than any card's inline limit.
const SHORT: usize = 24;
/// What a datagram's buffer keeps for a GRH.
const GRH: usize = 40;
const IMMEDIATE: u32 = 0x0102_0304;

/// Posts one request.
macro_rules! post {
    ($qp:expr, $verb:ident($($argument:expr),*)) => {{
        let mut batch = $qp.batch();
        let posted = batch.$verb($($argument),*)?;
        batch.submit();
        posted
    }};
}

/// What two QPs need: the first one's requests end in `sent`, and take `source` to `target`.
struct Bench {
    pd: Pd,
    sent: Cq,
    received: Cq,
    options: QpOptions,
    source: Mr,
    target: Mr,
}

/// No byte is zero, and no two nearby stretches are alike.
fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + 1) as u8).collect()
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Checked<()> {
    if holds {
        Ok(())
    } else {
        Err(otherwise().into())
    }
}

/// The usual advice for a time-out is about the peer, and here there is none.
fn within_time<T>(waited: crate::Result<T>, otherwise: &str) -> Checked<T> {
    match waited {
        Err(Error::TimedOut { .. }) => Err(format!("{otherwise} within {PATIENCE:?}").into()),
        outcome => Ok(outcome?),
    }
}

fn succeed(cq: &mut Cq, what: &str) -> Checked<Completion> {
    let done = within_time(cq.wait(PATIENCE), &format!("{what} did not complete"))?;
    require(done.status == Status::Success, || {
        format!(
            "{what} failed, with vendor error {:#04x}: {}",
            done.vendor_error, done.status
        )
    })?;
    Ok(done)
}

impl Bench {
    fn new(device: &Device, port: u8, access: Access) -> Checked<Self> {
        let pd = device.create_pd()?;
        let (source, target) = (pd.region(LONG, access)?, pd.region(LONG + 1, access)?);
        source.write(0, &pattern(LONG))?;
        let options = QpOptions::default().port(port).inline_bytes(SHORT as u32);
        let options = options.send_depth(4).receive_depth(4);
        Ok(Self {
            sent: device.create_cq(8)?,
            received: device.create_cq(8)?,
            options: options.send_segments(1).receive_segments(1),
            pd,
            source,
            target,
        })
    }

    fn qp<T: Transport>(&self) -> Checked<Qp<T>> {
        Ok(self
            .pd
            .create_qp(&self.sent, &self.received, &self.options)?)
    }

    fn connect<T: Connected>(&self, mut far: Qp<T>) -> Checked<(Qp<T>, Qp<T>)> {
        let mut near = self.qp()?;
        near.connect(&far.endpoint()?)?;
        far.connect(&near.endpoint()?)?;
        Ok((near, far))
    }

    fn pair<T: Connected>(&self) -> Checked<(Qp<T>, Qp<T>)> {
        self.connect(self.qp()?)
    }

    fn data(&self, len: usize) -> Checked<Span> {
        Ok(self.source.span(..len)?)
    }

    fn room(&self) -> Checked<Span> {
        Ok(self.target.span(..LONG)?)
    }

    /// Checks that the pattern has come to `place`, with nothing after it, and wipes it.
    fn arrived(&self, place: Range<usize>) -> Checked<()> {
        let (mut expected, mut found) = (pattern(place.len()), vec![0; place.len() + 1]);
        expected.push(0);
        self.target.read(place.start, &mut found)?;
        if let Some(at) = (0..found.len()).find(|&at| found[at] != expected[at]) {
            let (found, expected, len) = (found[at], expected[at], place.len());
            return Err(
                format!("byte {at} of {len} arrived as {found:#04x}, not {expected:#04x}").into(),
            );
        }
        Ok(self.target.write(0, &vec![0; place.end])?)
    }

    /// Checks both ends of a send that has been posted.
    fn delivered(&mut self, place: Range<usize>, immediate: Option<u32>) -> Checked<()> {
        succeed(&mut self.sent, "the send")?;
        let done = succeed(&mut self.received, "the receive")?;
        let (found, expected) = ((done.bytes, done.immediate), (place.end as u32, immediate));
        require(found == expected, || {
            format!("the receive's length and immediate are {found:?}, not {expected:?}")
        })?;
        self.arrived(place)
    }

    fn send<T: Connected>(&mut self, near: &mut Qp<T>, far: &mut Qp<T>) -> Checked<()> {
        far.post_receive(self.room()?, 0)?;
        post!(near, send(self.data(LONG)?, 0));
        self.delivered(0..LONG, None)
    }

    fn write<T: Connected>(&mut self, near: &mut Qp<T>, far: &mut Qp<T>) -> Checked<()> {
        far.post_receive((), 0)?;
        let request = Request::new(0).immediate(IMMEDIATE);
        post!(near, write(self.data(LONG)?, self.target.remote(), request));
        self.delivered(0..LONG, Some(IMMEDIATE))
    }

    fn datagram_pair(&self) -> Checked<(Qp<Ud>, Qp<Ud>)> {
        let (mut near, mut far): (Qp<Ud>, Qp<Ud>) = (self.qp()?, self.qp()?);
        near.activate()?;
        far.activate()?;
        far.post_receive(self.room()?, 0)?;
        Ok((near, far))
    }
}

/// A QP in the error state flushes what it is rung for. That needs no link, so a doorbell that is
/// lost is not taken for a manager that is silent. A ConnectX may find the request by itself, but
/// only a doorbell arms its CQ.
pub(super) fn doorbell(device: &Device, port: u8) -> Checked {
    let (mut bench, channel) = (
        Bench::new(device, port, Access::empty())?,
        device.create_channel()?,
    );
    bench.sent = channel.create_cq(8)?;
    let mut qp: Qp = bench.qp()?;
    // Linux drains a queue in this way, but only that of a QP which has been connected.
    qp.connect(&qp.endpoint()?.lid(Lid(1)))?;
    qp.modify(QpState::Error, &Attributes::default())?;
    bench.sent.arm(Trigger::Any);
    post!(qp, send((), 0));
    within_time(
        channel.wait(PATIENCE),
        "commands through BAR 0 work, but doorbells in BAR 2 had no effect",
    )?;
    let status = within_time(
        bench.sent.wait(PATIENCE),
        "an event came, but no completion",
    )?
    .status;
    require(status == Status::Flushed, || {
        format!("a failed QP's request was not flushed, but ended with: {status}")
    })?;
    Ok("the card was rung, and gave a completion and an event".into())
}

fn send(device: &Device, port: &Port) -> Checked<&'static str> {
    let mut bench = Bench::new(device, port.number, Access::empty())?;
    let (mut near, mut far) = bench.pair::<Rc>()?;
    bench.send(&mut near, &mut far)?;
    far.post_receive(bench.room()?, 0)?;
    post!(
        near,
        send(
            Inline(&pattern(SHORT)),
            Request::new(0).immediate(IMMEDIATE)
        )
    );
    bench.delivered(0..SHORT, Some(IMMEDIATE))?;
    Ok("from memory, and inline with an immediate")
}

fn events(device: &Device, port: &Port) -> Checked<&'static str> {
    let (mut bench, channel) = (
        Bench::new(device, port.number, Access::empty())?,
        device.create_channel()?,
    );
    bench.received = channel.create_cq(8)?;
    let (mut near, mut far) = bench.pair::<Rc>()?;
    far.post_receive(bench.room()?, 0)?;
    bench.received.arm(Trigger::Solicited);
    post!(near, send(bench.data(SHORT)?, Request::new(0).solicited()));
    let event = channel.wait(PATIENCE);
    bench.delivered(0..SHORT, None)?;
    within_time(event, "a solicited message came, but raised no event")?;
    Ok("a solicited message woke a channel")
}

fn write(device: &Device, port: &Port) -> Checked<&'static str> {
    let mut bench = Bench::new(device, port.number, Access::REMOTE_WRITE)?;
    let (mut near, mut far) = bench.pair::<Rc>()?;
    post!(near, write(bench.data(LONG)?, bench.target.remote(), 0));
    succeed(&mut bench.sent, "the write")?;
    bench.arrived(0..LONG)?;
    bench.write(&mut near, &mut far)?;
    Ok("without and with an immediate")
}

fn read(device: &Device, port: &Port) -> Checked<&'static str> {
    let mut bench = Bench::new(device, port.number, Access::REMOTE_READ)?;
    let (mut near, _far) = bench.pair::<Rc>()?;
    post!(near, read(bench.room()?, bench.source.remote(), 0));
    succeed(&mut bench.sent, "the read")?;
    bench.arrived(0..LONG)?;
    Ok("of several packets")
}

fn atomics(device: &Device, port: &Port) -> Checked<&'static str> {
    const FIRST: u64 = 0x0102_0304_ffff_ffff;
    const LAST: u64 = 0x1122_3344_5566_7788;
    let mut bench = Bench::new(device, port.number, Access::REMOTE_ATOMIC)?;
    let (mut near, _far) = bench.pair::<Rc>()?;
    let (counter, target) = (bench.source.remote(), &bench.target);
    bench.source.write(0, &FIRST.to_ne_bytes())?;
    post!(near, fetch_add(target.span(..8)?, counter, 1, 0));
    succeed(&mut bench.sent, "the fetch-and-add")?;
    post!(
        near,
        compare_swap(target.span(8..16)?, counter, FIRST + 1, LAST, 0)
    );
    succeed(&mut bench.sent, "the compare-and-swap")?;

    let mut found = [[0; 8]; 3];
    target.read(0, found[..2].as_flattened_mut())?;
    bench.source.read(0, &mut found[2])?;
    let (found, expected) = (found.map(u64::from_ne_bytes), [FIRST, FIRST + 1, LAST]);
    require(found == expected, || {
        format!("the counter went through {found:x?}, not {expected:x?}")
    })?;
    Ok("fetch-and-add and compare-and-swap")
}

fn shared_receive_queue(device: &Device, port: &Port) -> Checked<&'static str> {
    let mut bench = Bench::new(device, port.number, Access::empty())?;
    let mut srq = bench.pd.create_srq(1, 1)?;
    let far = (bench.pd).create_qp_with_srq(&bench.sent, &bench.received, &srq, &bench.options)?;
    let (mut near, _far) = bench.connect::<Rc>(far)?;
    srq.post(bench.room()?, 0)?;
    post!(near, send(bench.data(LONG)?, 0));
    bench.delivered(0..LONG, None)?;
    Ok("a send took a shared receive")
}

fn windows(device: &Device, port: &Port) -> Checked<&'static str> {
    let mut bench = Bench::new(device, port.number, Access::REMOTE_READ)?;
    let mut window = bench.target.create_window()?;
    let (mut near, mut far) = bench.pair::<Rc>()?;
    let opening = post!(far, bind(&mut window, 0..LONG, Access::REMOTE_WRITE, 0));
    succeed(&mut bench.sent, "the bind")?;
    post!(near, write(bench.data(LONG)?, opening, 0));
    succeed(&mut bench.sent, "the write through the window")?;
    bench.arrived(0..LONG)?;
    post!(far, invalidate(&window, opening.rkey, 0));
    succeed(&mut bench.sent, "the invalidation")?;
    Ok("bound, written through and invalidated")
}

fn unreliable_connection(device: &Device, port: &Port) -> Checked<&'static str> {
    let mut bench = Bench::new(device, port.number, Access::REMOTE_WRITE)?;
    let (mut near, mut far) = bench.pair::<Uc>()?;
    bench.send(&mut near, &mut far)?;
    bench.write(&mut near, &mut far)?;
    Ok("a send and a write")
}

fn datagram(device: &Device, port: &Port) -> Checked<&'static str> {
    let mut bench = Bench::new(device, port.number, Access::empty())?;
    let (mut near, far) = bench.datagram_pair()?;
    let address = bench.pd.create_ah(port.number, &Path::to(port.lid))?;
    post!(
        near,
        send_to(
            bench.data(SHORT)?,
            &address,
            far.qpn(),
            bench.options.qkey,
            0
        )
    );
    bench.delivered(GRH..GRH + SHORT, None)?;
    Ok("a datagram")
}

fn multicast(device: &Device, port: &Port) -> Checked<&'static str> {
    /// A transient, link-local group.
    const PREFIX: u64 = 0xff12 << 48;
    device
        .0
        .require(device.info().limits.groups > 0, "multicast")?;
    let mut bench = Bench::new(device, port.number, Access::empty())?;
    let (mut near, far) = bench.datagram_pair()?;
    // Named after the port, so that no other host is in it.
    let membership = far.join(&JoinOptions::of(Gid::new(PREFIX, port.guid)))?;
    let group = membership.wait()?;
    let address = bench.pd.create_ah(port.number, &group.path)?;
    post!(
        near,
        send_to(bench.data(SHORT)?, &address, Group::QPN, group.qkey, 0)
    );
    bench.delivered(GRH..GRH + SHORT, None)?;
    membership.leave()?;
    Ok("joined a new group, heard it and left")
}
