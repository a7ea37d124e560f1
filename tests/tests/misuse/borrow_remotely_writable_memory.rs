fn as_a_slice(region: &uhca::Mr) -> &[u8] {
    region
}

fn by_index(region: &uhca::Mr) -> u8 {
    region[0]
}

fn main() {}
