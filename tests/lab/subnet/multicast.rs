//! `mckey`, with itself and with `uhca mcast`.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::FAMILIES;
use super::connections::completed;
use super::linux_node::LinuxNode;
use crate::cards::Card;
use crate::harness::{Guest, Host, Job, Output, Program, parse_json};

/// An `mckey` that receives. It looks at no completion, and only counts them.
struct Receiver {
    job: Job,
    log: String,
}

impl Receiver {
    /// Returns once it has joined.
    fn start(guest: &mut Guest, linux: &LinuxNode, flags: &str) -> Result<Self> {
        let log = guest.succeed("mktemp")?.stdout.trim().to_owned();
        let command = format!("stdbuf -oL {} >{log}", mckey(linux, flags));
        let job = guest.start(&linux.command(&command))?;
        let receiver = Self { job, log };
        receiver.await_words(guest, "joined")?;
        Ok(receiver)
    }

    /// Returns all that it has said by then.
    fn await_words(&self, guest: &mut Guest, words: &str) -> Result<Output> {
        let log = &self.log;
        guest.wait_until(&format!("grep -qe '{words}' -e 'return status' {log}"))?;
        let said = guest.succeed(&format!("cat {log}"))?;
        ensure!(said.stdout.contains(words), "no `{words}`{said}");
        Ok(said)
    }

    fn finish(self, guest: &mut Guest) -> Result<Output> {
        let mut output = guest.wait(self.job)?;
        output.stdout = guest.succeed(&format!("cat {}", self.log))?.stdout;
        completed(&output).map(|()| output)
    }
}

fn mckey(linux: &LinuxNode, flags: &str) -> String {
    format!("mckey -b {} {flags}", linux.ip)
}

pub fn between_linux_nodes(guest: &mut Guest, [slow, fast]: &[LinuxNode; 2]) -> Result<()> {
    guest.check("mckey, both ways", |guest| {
        // With `-p 2` a group has the broadcast group's rate, so the faster port can create it.
        let ways = [
            (fast, slow, "-m 239.0.0.1"),
            (slow, fast, "-m 239.0.0.2 -p 2"),
        ];
        let mut running = Vec::new();
        for (from, to, group) in ways {
            let receiver = Receiver::start(guest, to, group)?;
            let sender = mckey(from, &format!("{group} -s"));
            running.push((guest.start(&from.command(&sender))?, receiver));
        }
        running.into_iter().try_for_each(|(sender, receiver)| {
            completed(&guest.wait(sender)?)?;
            receiver.finish(guest).map(drop)
        })
    })
}

/// The receivers want one message more than the first sender has. One that came twice, or failed
/// and so flushed the other receives, would end them before the second.
pub fn to_mckey(host: &Host, guest: &mut Guest, linux: &[LinuxNode; 2]) -> Result<()> {
    const GROUP: &str = "-m 239.1.2.3 -S 1000";
    guest.check("uhca mcast -s -o to mckey", |guest| {
        let start = |linux| Receiver::start(guest, linux, &format!("{GROUP} -C 20"));
        let receivers: Vec<Receiver> = linux.iter().map(start).collect::<Result<_>>()?;
        let mut reports = Vec::new();
        for (card, count) in FAMILIES.into_iter().zip([19, 1]) {
            for receiver in &receivers {
                let said = receiver.await_words(guest, "receiving")?;
                ensure!(!said.stdout.contains("complete"), "it ended early{said}");
            }
            let sender = mcast(host, card, &format!("{GROUP} -s -o -C {count}"))?;
            reports.push(report(sender, count, 0)?);
        }
        for receiver in receivers {
            let output = receiver.finish(guest)?;
            (reports.iter()).try_for_each(|report| is_same_group(report, &output))?;
        }
        Ok(())
    })
}

pub fn from_mckey(host: &Host, guest: &mut Guest, linux: &[LinuxNode; 2]) -> Result<()> {
    const GROUP: &str = "-m 239.4.5.6 -S 1000";
    guest.check("mckey -s -o to uhca mcast", |guest| {
        let join = |card: &Card, flags: &str| mcast(host, card, &format!("{GROUP} -C 20 {flags}"));
        let [slow, fast] = FAMILIES;
        // It creates the group, so it is a member all the while.
        let send_only = join(slow, "-o")?;
        let receivers = [join(slow, "")?, join(fast, "")?];

        let send =
            |from: &LinuxNode| guest.start(&from.command(&mckey(from, &format!("{GROUP} -s -o"))));
        let senders: Vec<Job> = linux.iter().map(send).collect::<Result<_>>()?;
        let senders: Vec<Output> = senders
            .into_iter()
            .map(|job| guest.wait(job))
            .collect::<Result<_>>()?;
        senders.iter().try_for_each(completed)?;
        for receiver in receivers {
            is_same_group(&report(receiver, 0, 20)?, &senders[0])?;
        }
        send_only.terminate();
        is_same_group(&report(send_only, 0, 0)?, &senders[1])
    })
}

/// Starts `uhca mcast` on a new node, and returns once that has joined.
fn mcast(host: &Host, card: &Card, flags: &str) -> Result<Program> {
    let device = host.device(card);
    let common = ["mcast", "--json", "--wait", "100", "-d", &device];
    let arguments: Vec<&str> = common.into_iter().chain(flags.split_whitespace()).collect();
    let mut program = host.run(host.uhca()?, &arguments)?;
    program.await_progress("joined")?;
    Ok(program)
}

fn report(mcast: Program, sent: u64, received: u64) -> Result<Value> {
    let report: Value = parse_json(&mcast.finish()?)?;
    let counts = ["sent", "received", "lost"].map(|key| report[key].as_u64());
    let expected = [sent, received, 0];
    ensure!(
        counts == expected.map(Some),
        "not {expected:?} sent, received and lost: {report}"
    );
    Ok(report)
}

/// Both must have made the same MGID of the address, and been given the same MLID.
fn is_same_group(report: &Value, mckey: &Output) -> Result<()> {
    let (mgid, mlid) = (report["mgid"].as_str(), report["mlid"].as_u64());
    let joined = format!(
        "joined dgid: {} mlid {:#x} ",
        mgid.unwrap_or("?"),
        mlid.unwrap_or(0)
    );
    ensure!(
        mckey.stdout.contains(&joined),
        "not the group of {report}{mckey}"
    );
    Ok(())
}
