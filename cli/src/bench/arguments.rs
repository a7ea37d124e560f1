//! What the user asked for, and what is wrong with it whatever the card.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;
use uhca::{DeviceName, Gid, Mtu, Options};

use super::memory::ATOMIC_BYTES;
use super::row::Unit;
use super::test::{Connection, Metric, Operation, Test};
use crate::WrongCall;
use crate::cards::Choice;
use crate::model_flags::ModelFlags;

const WHERE: &str = "Where";
const WHAT: &str = "What to send";
const QUEUES: &str = "Queues";
const HOST: &str = "This host";
const OUTPUT: &str = "Output";

/// The long names are perftest's, as it spells them.
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// What to measure
    #[arg(ignore_case = true)]
    pub test: Test,
    /// Be the client of `uhca bench --listen`, or of perftest, on this host [default: run both ends]
    #[arg(conflicts_with_all = ["listen", "peer"])]
    pub host: Option<String>,
    #[command(flatten)]
    pub device: Choice,
    #[command(flatten)]
    pub model: ModelFlags,

    /// Be the server of one client: `uhca bench TEST HOST`, or perftest
    #[arg(long, conflicts_with = "peer", help_heading = WHERE)]
    pub listen: bool,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::UNSPECIFIED.into(), requires = "listen", help_heading = WHERE)]
    pub bind: IpAddr,
    /// The server's TCP port. With 0 it takes a free one
    #[arg(short, long, default_value_t = 18515, help_heading = WHERE)]
    pub port: u16,
    /// A second card, for the far end [default: both ends are on one card]
    #[arg(long, value_name = "DEVICE", help_heading = WHERE)]
    pub peer: Option<DeviceName>,
    /// The card's port
    #[arg(short = 'i', long, value_name = "PORT", default_value_t = 1, help_heading = WHERE)]
    pub ib_port: u8,
    /// Run a subnet manager on the first card's port, as `uhca sm` would
    #[arg(long, help_heading = WHERE)]
    pub sm: bool,
    /// Seconds to wait for a port to become active, for the peer to answer, or for any progress
    #[arg(long, value_name = "SECONDS", default_value_t = 60, help_heading = WHERE)]
    pub wait: u32,

    /// The transport [default: RC, or UD with -g]
    #[arg(short, long, ignore_case = true, help_heading = WHAT)]
    connection: Option<Connection>,
    /// Bytes in a message, such as 512, 64K or 1MiB [default: 64K for bandwidth, 2 for latency]
    #[arg(short, long, value_parser = size, help_heading = WHAT)]
    pub size: Option<u64>,
    /// Every power of two from 2 bytes to 8 MiB, or on UD to the MTU
    #[arg(short, long, conflicts_with = "size", help_heading = WHAT)]
    pub all: bool,
    /// Messages of each size, on each QP [default: 1000, or 5000 for write-bw]
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..=u64::MAX), help_heading = WHAT)]
    pub iters: Option<u64>,
    /// Send each size for this long instead
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "iters", help_heading = WHAT)]
    pub duration: Option<Duration>,
    /// Untimed messages before each size, on each QP [default: 128, or -n if that is less]
    #[arg(long, value_name = "COUNT", help_heading = WHAT)]
    pub warm_up: Option<u64>,
    /// Send both ways at once, and add up the rates
    #[arg(short, long, help_heading = WHAT)]
    pub bidirectional: bool,
    /// The MTU, from 256 to 4096 [default: the smaller of the two ports']
    #[arg(short, long, value_parser = mtu, help_heading = WHAT)]
    pub mtu: Option<Mtu>,
    /// The service level
    #[arg(short = 'S', long, default_value_t = 0, value_parser = value_parser!(u8).range(..=15), help_heading = WHAT)]
    pub sl: u8,
    /// Send to a multicast group
    #[arg(short = 'g', long, conflicts_with = "bidirectional", help_heading = WHAT)]
    pub mcg: bool,
    /// The server's group, as an IPv6 address or as 16 bytes with colons between them
    #[arg(short = 'M', long = "MGID", default_value = "ff01:0:2:c985::", value_parser = mgid, requires = "mcg", help_heading = WHAT)]
    pub mgid: Gid,

    /// QPs at each end
    #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u32).range(1..), help_heading = QUEUES)]
    pub qp: u32,
    /// Requests under way on each QP [default: 128, or 1 for latency]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..), help_heading = QUEUES)]
    pub tx_depth: Option<u32>,
    /// Receives posted on each QP, or on the SRQ [default: 512, or up to 16000 for send-bw on UC and UD]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..), help_heading = QUEUES)]
    pub rx_depth: Option<u32>,
    /// Requests for each doorbell
    #[arg(short = 'l', long = "post_list", alias = "post-list", default_value_t = 1, value_parser = value_parser!(u32).range(1..), help_heading = QUEUES)]
    pub post_list: u32,
    /// Requests for each completion [default: 100, or -l, or 1 for a single size over 8K]
    #[arg(short = 'Q', long, value_parser = value_parser!(u32).range(1..), help_heading = QUEUES)]
    pub cq_mod: Option<u32>,
    /// Messages up to this size travel inside their request [default: 0; about 200 in a ping-pong]
    #[arg(short = 'I', long = "inline_size", alias = "inline-size", value_name = "BYTES", help_heading = QUEUES)]
    pub inline_size: Option<u32>,
    /// Reads or atomics in flight on each QP [default: the most that the card serves]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..), help_heading = QUEUES)]
    pub outs: Option<u32>,
    /// On RC, wait 4.096 us times 2 to this power for an acknowledgement; with 0, for ever
    #[arg(short = 'u', long, default_value_t = 14, value_parser = value_parser!(u8).range(..=31), help_heading = QUEUES)]
    pub qp_timeout: u8,
    /// Take receives from one shared queue
    #[arg(long, help_heading = QUEUES)]
    pub use_srq: bool,
    /// Sleep until a completion's interrupt instead of polling
    #[arg(short, long, help_heading = QUEUES)]
    pub events: bool,
    /// On ConnectX, push each request to the card instead of ringing for it
    #[arg(long, help_heading = QUEUES)]
    pub blueflame: bool,

    /// Measure on this CPU alone, and keep the driver's own thread off it
    #[arg(long, value_name = "NUMBER", help_heading = HOST)]
    pub cpu: Option<usize>,
    /// Put the messages in huge pages of 2 MiB
    #[arg(long = "use_hugepages", alias = "use-hugepages", help_heading = HOST)]
    pub use_hugepages: bool,
    /// Taken for perftest's sake: the clock does not depend on the CPU's frequency
    #[arg(short = 'F', long = "CPU-freq", help_heading = HOST)]
    _cpu_freq: bool,

    /// Show bandwidth in Gb/s instead of MiB/s
    #[arg(long = "report_gbits", alias = "report-gbits", help_heading = OUTPUT)]
    pub report_gbits: bool,
    /// Do not measure the peak
    #[arg(short = 'N', long = "noPeak", alias = "no-peak", help_heading = OUTPUT)]
    pub no_peak: bool,
    /// Print one JSON object instead of the table
    #[arg(long, help_heading = OUTPUT)]
    pub json: bool,
    /// Print CSV instead of the table
    #[arg(long, conflicts_with = "json", help_heading = OUTPUT)]
    pub csv: bool,
    /// Draw the sweep of -a, or one size's latencies, as SVG
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub plot: Option<PathBuf>,
}

impl Arguments {
    pub fn options(&self) -> Options {
        Options::default()
            .blueflame(self.blueflame)
            .huge_pages(self.use_hugepages)
            .reserved_cpu(self.cpu)
    }

    pub fn connection(&self) -> Connection {
        let usual = if self.mcg {
            Connection::Ud
        } else {
            Connection::Rc
        };
        self.connection.unwrap_or(usual)
    }

    pub fn unit(&self) -> Unit {
        match self.report_gbits {
            true => Unit::GigabitsPerSecond,
            false => Unit::MebibytesPerSecond,
        }
    }

    pub fn check(&self) -> Result<()> {
        let (test, operation) = (self.test, self.test.operation());
        let resized = self.all || self.size.is_some_and(|size| size != ATOMIC_BYTES as u64);
        ensure!(
            !resized || operation != Operation::Atomic,
            WrongCall(format!(
                "an atomic is always {ATOMIC_BYTES} bytes; leave -s and -a out"
            ))
        );

        let (streams, sends) = (
            test.metric() == Metric::Bandwidth,
            operation == Operation::Send,
        );
        let fetches = matches!(operation, Operation::Read | Operation::Atomic);
        for (given, fits, flag, place) in [
            (self.qp > 1, streams, "-q", "bandwidth tests"),
            (self.post_list > 1, streams, "-l", "bandwidth tests"),
            (self.cq_mod > Some(1), streams, "-Q", "bandwidth tests"),
            (self.bidirectional, streams, "-b", "bandwidth tests"),
            (self.use_srq, sends, "--use-srq", "sends"),
            (self.mcg, sends, "-g", "sends"),
            (
                self.inline_size > Some(0),
                !fetches,
                "-I",
                "sends and writes",
            ),
            (self.outs.is_some(), fetches, "-o", "reads and atomics"),
            (
                self.events,
                test != Test::WriteLat,
                "-e",
                "tests that wait for completions",
            ),
        ] {
            ensure!(
                !given || fits,
                WrongCall(format!("{flag} is for {place}; leave it out of {test}"))
            );
        }
        ensure!(
            !self.mcg || (self.connection() == Connection::Ud && self.qp == 1),
            WrongCall("multicast is from one UD QP to another; leave -c and -q out".into())
        );
        ensure!(
            !(self.listen || self.host.is_some())
                || !matches!(self.device.name()?, DeviceName::Model(_)),
            WrongCall(
                "no other process can reach a private model; start `uhca fabric --dir DIR`, and \
                 give both ends -d fabric:DIR"
                    .into()
            )
        );
        self.plot
            .as_deref()
            .map_or(Ok(()), |file| self.check_plot(file))
    }

    fn check_plot(&self, file: &Path) -> Result<()> {
        ensure!(
            self.all || self.test.metric() == Metric::Latency,
            WrongCall("one bandwidth makes no plot; give -a, or leave --plot out".into())
        );
        let is_svg = file
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case("svg"));
        ensure!(
            is_svg && file.with_file_name(".").is_dir(),
            WrongCall(format!(
                "cannot plot to {}; give --plot a name that ends in .svg, in a folder that exists",
                file.display()
            ))
        );
        Ok(())
    }
}

/// As in perftest, K and M are powers of two, however they are spelt.
pub fn size(text: &str) -> Result<u64, &'static str> {
    const FORM: &str = "give a whole number of bytes, or of K, M or G, such as 512, 64K or 1MiB";
    let text = text.trim().to_ascii_uppercase();
    let unit = text.trim_start_matches(|digit: char| digit.is_ascii_digit());
    let count = &text[..text.len() - unit.len()];
    let scale: u64 = match unit.trim_start() {
        _ if count.is_empty() => return Err(FORM),
        "" | "B" => 1,
        "K" | "KB" | "KIB" => 1 << 10,
        "M" | "MB" | "MIB" => 1 << 20,
        "G" | "GB" | "GIB" => 1 << 30,
        _ => return Err(FORM),
    };
    match count
        .parse()
        .ok()
        .and_then(|count| scale.checked_mul(count))
    {
        Some(0) => Err("a message has at least 1 byte"),
        Some(bytes) => Ok(bytes),
        None => Err("that is past every card's limit; a message is under 2 GiB"),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.trim().trim_end_matches(['s', 'S']).parse().ok();
    time.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|time| !time.is_zero())
        .ok_or("give a number of seconds, such as 10 or 0.5")
}

fn mtu(text: &str) -> Result<Mtu, &'static str> {
    let found = Mtu::ALL
        .into_iter()
        .find(|mtu| size(text) == Ok(mtu.bytes().into()));
    found.ok_or("give 256, 512, 1024, 2048 or 4096")
}

/// perftest takes 16 numbers, each decimal or with `0x`.
fn mgid(text: &str) -> Result<Gid, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let byte = |field: &str| match field.strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16).ok(),
        None => field.parse().ok(),
    };
    let bytes = || {
        text.split(':')
            .map(byte)
            .collect::<Option<Vec<u8>>>()?
            .try_into()
            .ok()
    };
    let address = text
        .parse()
        .ok()
        .map(|address: std::net::Ipv6Addr| address.octets());
    (address.or_else(bytes).map(Gid))
        .filter(|gid| gid.is_multicast())
        .ok_or("give a GID that starts with ff, such as ff12:4001:ffff::1")
}
