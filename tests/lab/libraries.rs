//! The C tests of our libibverbs and librdmacm, on Linux's own stack. One that fails here is wrong.

use anyhow::{Result, ensure};

use crate::cards::Card;
use crate::harness::{Guest, Machine, boot};
use crate::pair::load;

/// Linux takes no InfiniBand connection on loopback, so the tests use these in its place.
const HERE4: &str = "192.0.2.9";
const HERE6: &str = "fd00::1";

/// What the kernel says of errors that the tests provoke.
const PROVOKED: [&str; 4] = [
    "CQ overrun on CQN",
    "command 0xf failed: fw status = 0x21",
    "HW2SW_MPT failed (-16)",
    "has MWs bound to it",
];

/// The ways of `endings-check` that end well.
const ENDINGS: [&str; 5] = [
    "cancelled",
    "cancelled-posting",
    "in-a-handler",
    "main-ends-first",
    "main-ends-after-opening",
];

pub fn pass_on_linux(card: &Card) -> Result<()> {
    let machine = Machine {
        cards: &[card],
        library: true,
        ..Machine::default()
    };
    boot(&machine, |guest| {
        guest.check("load", |guest| bring_up(guest, card))?;
        guest.allowing_warnings(&PROVOKED, |guest| {
            for program in ["library-check", "cm-check"] {
                let suites = guest.succeed(&format!("{program} list"))?.stdout;
                for suite in suites.lines().chain(["wake-ups"]) {
                    passes(guest, program, suite)?;
                }
            }
            Ok(())
        })?;
        for way in ENDINGS {
            passes(guest, "endings-check", way)?;
        }
        Ok(())
    })?;
    Ok(())
}

/// Runs one of a program's suites as a user other than root.
pub fn passes(guest: &mut Guest, program: &str, suite: &str) -> Result<()> {
    guest.check(&format!("{program} {suite}"), |guest| {
        let run = format!("HERE4={HERE4} HERE6={HERE6} as-user unlimited {program} {suite}");
        guest.succeed(&format!("chmod a+rw /dev/infiniband/* && {run}"))?;
        Ok(())
    })
}

fn bring_up(guest: &mut Guest, card: &Card) -> Result<()> {
    guest.succeed("modprobe -a rdma_ucm ib_ipoib")?;
    load(guest, card, 0)?;
    guest.succeed(&format!(
        "ip address add {HERE4}/24 dev ib0 && ip address add {HERE6}/64 dev ib0 nodad && \
         ip link set ib0 up"
    ))?;
    guest.wait_until("ip link show ib0 | grep -q LOWER_UP")?;
    let link = guest.succeed("cat /sys/class/net/ib0/dev_port")?;
    ensure!(link.stdout.trim() == "0", "ib0 is not on port 1{link}");
    Ok(())
}
