fn after_posting(qp: &mut uhca::Qp, mut buffer: uhca::Buffer) {
    let _ = qp.post_receive(buffer, 0);
    buffer[0] = 1;
}

fn through_an_earlier_slice(qp: &mut uhca::Qp, buffer: uhca::Buffer) -> u8 {
    let bytes: &[u8] = &buffer;
    let _ = qp.batch().send(buffer, 0);
    bytes[0]
}

fn main() {}
