//! `--pcap`: a model fabric's traffic, saved for Wireshark.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args, Default)]
pub struct Pcap {
    /// Save the model's packets for Wireshark, which slows the run. FILE is replaced, and is
    /// complete once the command has ended
    #[arg(long = "pcap", value_name = "FILE")]
    pub path: Option<PathBuf>,
}

impl Pcap {
    /// Makes the file, if one was asked for, and gives it to `start`.
    pub fn start(&self, start: impl FnOnce(BufWriter<File>) -> io::Result<()>) -> Result<()> {
        let create = |path| File::create(path).map(BufWriter::new).and_then(start);
        self.check(self.path.as_ref().map_or(Ok(()), create))
    }

    /// Names the file in a failure to write it.
    pub fn check(&self, written: io::Result<()>) -> Result<()> {
        written.with_context(|| {
            let path = self.path.clone().unwrap_or_default();
            format!(
                "cannot write {}; give --pcap a place that you can write, with room",
                path.display()
            )
        })
    }
}
