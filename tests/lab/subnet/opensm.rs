//! Debian's opensm, with its default settings.

use anyhow::{Result, ensure};

use crate::harness::Guest;

const LOG: &str = "/tmp/opensm.log";

/// Starts it on the first port of `device`, and returns once it has swept the subnet.
pub fn start(guest: &mut Guest, device: &str) -> Result<()> {
    let guid = format!("$(ibstat -p {device} | head -n 1)");
    // `-d 2` writes each line of the log at once.
    guest.succeed(&format!(
        "rm -f {LOG} && opensm --daemon --pidfile opensm.pid -d 2 --log_file {LOG} --guid {guid}"
    ))?;
    let waited = guest.wait_until(&format!("grep -q 'SUBNET UP' {LOG}"));
    if let Err(error) = waited {
        return Err(error.context(guest.succeed(&format!("tail -n 60 {LOG}"))?.to_string()));
    }
    Ok(())
}

pub fn has_no_complaint(guest: &mut Guest) -> Result<()> {
    let errors = guest.run(&format!("grep -w ERR {LOG}"))?;
    ensure!(errors.status == 1, "opensm complained{errors}");
    Ok(())
}

pub fn stop(guest: &mut Guest) -> Result<()> {
    guest.succeed("kill $(cat opensm.pid)")?;
    guest.wait_until("! pidof opensm")
}
