fn read_on_ud(qp: &mut uhca::Qp<uhca::Ud>, remote: uhca::Remote) {
    let _ = qp.batch().read((), remote, 0);
}

fn atomic_on_uc(qp: &mut uhca::Qp<uhca::Uc>, remote: uhca::Remote) {
    let _ = qp.batch().fetch_add((), remote, 1, 0);
}

fn main() {}
