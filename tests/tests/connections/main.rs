//! The connection manager between the model's cards.

mod connecting;
mod datagrams;
mod faults;
mod own_qps;

use uhca::cm::{Connection, Event, Failure, Listener, ServiceId, Terms};
use uhca::{Connected, Error, PathQuery, PathRecord, Qp, QpOptions};
use uhca_tests::{MAX_WAIT, Node, Pair, pattern, post};

const SERVICE: ServiceId = ServiceId::tcp(7471);

fn listen(node: &Node) -> Listener {
    node.device.listen(node.port, SERVICE, 8).unwrap()
}

/// Sends a REQ for [`SERVICE`], with the default parameters.
fn send_req(node: &Node, path: &PathRecord, qp: &Qp, data: &[u8]) -> uhca::Result<Connection> {
    (node.device).connect(path, SERVICE, qp, data, &Terms::default())
}

/// One end of a connection.
struct End<T: Connected> {
    qp: Qp<T>,
    connection: Connection,
}

impl<T: Connected> End<T> {
    fn connect(node: &Node, path: &PathRecord, terms: &Terms) -> Self {
        let qp = node.qp(QpOptions::default());
        let connection = node.device.connect(path, SERVICE, &qp, &[], terms).unwrap();
        Self { qp, connection }
    }

    fn accept(node: &Node, listener: &Listener) -> Self {
        let mut qp = node.qp(QpOptions::default());
        let request = listener.wait(MAX_WAIT).unwrap();
        let connection = request.accept(&mut qp, &[], &Terms::default()).unwrap();
        Self { qp, connection }
    }

    fn establish(&mut self) -> uhca::Result<Vec<u8>> {
        self.connection.establish(&mut self.qp, MAX_WAIT)
    }

    #[track_caller]
    fn event(&self) -> Event {
        self.connection.wait(MAX_WAIT).unwrap()
    }
}

/// A connection that `a` asked `b` for.
fn established<T: Connected>(pair: &Pair) -> (End<T>, End<T>) {
    let listener = listen(&pair.b);
    let mut a = End::connect(&pair.a, &pair.a.path_to(&pair.b), &Terms::default());
    let mut b = End::accept(&pair.b, &listener);
    a.establish().unwrap();
    b.establish().unwrap();
    (a, b)
}

#[track_caller]
fn sends<T: Connected>(from: &mut Node, sender: &mut Qp<T>, to: &mut Node, receiver: &mut Qp<T>) {
    let message = pattern(sender.qpn().get().into(), 9000);
    receiver.post_receive(to.buffer(message.len()), 1).unwrap();
    post!(sender.send(from.buffer_of(&message), 2));
    assert_eq!(to.succeed(1).buffer.as_deref(), Some(&message[..]));
    from.succeed(2);
}

#[track_caller]
fn both_send<T: Connected>(pair: &mut Pair, a: &mut Qp<T>, b: &mut Qp<T>) {
    sends(&mut pair.a, a, &mut pair.b, b);
    sends(&mut pair.b, b, &mut pair.a, a);
}

#[track_caller]
fn failure<T: std::fmt::Debug>(result: uhca::Result<T>) -> Failure {
    match result {
        Err(Error::Connection(failure)) => failure,
        other => panic!("{other:?}"),
    }
}

/// `data` as a field of `len` bytes holds it.
fn padded(data: &[u8], len: usize) -> Vec<u8> {
    let mut field = data.to_vec();
    field.resize(len, 0);
    field
}
