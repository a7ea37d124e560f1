//! The combinations of flags that are wrong on any card.

use std::path::Path;

use anyhow::{Result, ensure};
use uhca::DeviceName;

use super::Arguments;
use crate::bench::kind::{ATOMIC_BYTES, Connection, Metric, Operation, Test};
use crate::output::UsageError;
use crate::save;

impl Arguments {
    pub fn check(&self) -> Result<()> {
        let (test, operation) = (self.test, self.test.operation());
        let resized = self.all || self.size.is_some_and(|size| size != ATOMIC_BYTES as u64);
        ensure!(
            !resized || operation != Operation::Atomic,
            UsageError(format!(
                "an atomic is always {ATOMIC_BYTES} bytes; leave -s and -a out"
            ))
        );

        let streams = test.metric() == Metric::Bandwidth;
        let (sends, fetches) = (operation == Operation::Send, test.fetches());
        let (inline, polls) = (self.inline_size > Some(0), test != Test::WriteLat);
        for (given, fits, flag, tests) in [
            (self.qp > 1, streams, "-q", "bandwidth tests"),
            (self.post_list > 1, streams, "-l", "bandwidth tests"),
            (self.cq_mod > Some(1), streams, "-Q", "bandwidth tests"),
            (self.bidirectional, streams, "-b", "bandwidth tests"),
            (self.use_srq, sends, "--use-srq", "sends"),
            (self.mcg, sends, "-g", "sends"),
            (inline, !fetches, "-I", "sends and writes"),
            (self.outs.is_some(), fetches, "-o", "reads and atomics"),
            (self.events, polls, "-e", "tests that wait for completions"),
        ] {
            ensure!(
                !given || fits,
                UsageError(format!("{flag} is for {tests}; leave it out of {test}"))
            );
        }
        ensure!(
            !self.mcg || (self.connection() == Connection::Ud && self.qp == 1),
            UsageError("multicast is from one UD QP to another; leave -c and -q out".into())
        );
        ensure!(
            !self.has_both_ends() || self.port.is_none(),
            UsageError("-p is for one end; give --listen to be the server, or its HOST".into())
        );
        ensure!(
            self.has_both_ends() || !matches!(self.device.name()?, DeviceName::Model(_)),
            UsageError(
                "no other process can reach a private model; start `uhca fabric --dir DIR`, and \
                 give both ends -d fabric:DIR"
                    .into()
            )
        );
        (self.plot.as_deref()).map_or(Ok(()), |file| self.check_plot(file))
    }

    fn check_plot(&self, file: &Path) -> Result<()> {
        ensure!(
            self.all || self.test.metric() == Metric::Latency,
            UsageError("one bandwidth makes no plot; give -a, or leave --plot out".into())
        );
        let is_svg = (file.extension()).is_some_and(|end| end.eq_ignore_ascii_case("svg"));
        let refusal = |why| UsageError(format!("cannot plot to {}: {why}", file.display()));
        ensure!(is_svg, refusal("give a name that ends in .svg".into()));
        let advice = "give a file in a folder that you may write to";
        Ok(save::check(file).map_err(|error| refusal(format!("{error}; {advice}")))?)
    }
}
