//! One cable, no switch, and no SM but `uhca sm` on `vfio-pci`.

use anyhow::{Result, bail, ensure};

use super::{FAMILIES, peer};
use crate::harness::{Guest, Machine, bdf, boot};
use crate::pair::load;

const ONE_CABLE: &str = r#"
Ca 1 "H-0002c90300000010"
[1](2c90300000011) "H-0002c90300000020"[1](2c90300000021)
Ca 2 "H-0002c90300000020"
"#;
const PORT_GUIDS: [&str; 2] = ["0002:c903:0000:0011", "0002:c903:0000:0021"];
const BOTH_ARE_ACTIVE: &str = "[ $(grep -c 'is active' sm.log) = 2 ]";

pub fn goes_active() -> Result<()> {
    let machine = Machine {
        cards: &FAMILIES,
        unmanaged: true,
        topology: Some(ONE_CABLE),
        examples: &[peer::PROGRAM],
        iommu: true,
        ..Machine::default()
    };
    boot(&machine, |guest| {
        guest.check("uhca sm on ConnectX, Linux on InfiniHost", |guest| {
            run_sm(guest, 1, |guest| {
                let device = load(guest, FAMILIES[0], 0)?;
                let lid = format!("echo $(($(cat /sys/class/infiniband/{device}/ports/1/lid)))");
                Ok(guest.succeed(&lid)?.stdout.trim().into())
            })
        })?;
        guest.succeed("rmmod ib_mthca")?;
        guest.check("uhca sm on InfiniHost, our driver on ConnectX", |guest| {
            run_sm(guest, 0, |guest| {
                // It stays for as long as its input does.
                let stay = format!("until {BOTH_ARE_ACTIVE}; do sleep 0.1; done");
                let node = guest.succeed(&format!("{stay} | {} {}", peer::PROGRAM, bdf(1)))?;
                match node.stdout.split(' ').nth(2) {
                    Some(lid) => Ok(lid.into()),
                    None => bail!("no LID{node}"),
                }
            })
        })
    })?;
    Ok(())
}

/// Runs the SM on `card` while `other_end` waits for its own port, and returns its LID.
fn run_sm(
    guest: &mut Guest,
    card: usize,
    other_end: impl FnOnce(&mut Guest) -> Result<String>,
) -> Result<()> {
    guest.succeed(&format!("uhca bind {} && : >sm.log", bdf(card)))?;
    let sm = guest.start(&format!(
        "echo $$ >sm.pid; exec uhca sm -d {} >sm.log",
        bdf(card)
    ))?;
    let lid = other_end(guest)?;
    guest.wait_until(BOTH_ARE_ACTIVE)?;
    let log = guest.succeed("kill $(cat sm.pid) && cat sm.log")?;
    let sm = guest.wait(sm)?;
    ensure!(sm.status == 0, "the SM failed{sm}");

    let own = format!("port {} is active", PORT_GUIDS[card]);
    let other = format!("port {} is active, LID {lid}\n", PORT_GUIDS[1 - card]);
    let has_both = log.stdout.contains(&own) && log.stdout.contains(&other);
    ensure!(has_both, "no `{own}`, or no `{other}`{log}");
    Ok(())
}
