fn span_of(source: &impl uhca::Source) -> Option<uhca::Span> {
    source.spans().next()
}

fn main() {}
