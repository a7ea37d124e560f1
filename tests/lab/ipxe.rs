//! iPXE's drivers on the model: two guests join IPoIB's broadcast group, and ping each other.

use std::fmt::Write;
use std::thread;

use anyhow::{Result, ensure};

use crate::cards::Card;
use crate::harness::{Ipxe, Machine, serve};

/// Each guest sends twice as many packets, which takes its longest send ring into a second lap.
const PINGS: u32 = 20;

/// Opens each port in turn, and leaves the last to iPXE's shutdown.
fn script(card: &Card, own: usize, peer: usize) -> Result<String> {
    let (mut script, pause) = (String::from("#!ipxe\n"), Ipxe::pause());
    for port in 0..card.ports {
        // A ping compares its payload. One that a busy host keeps waiting is sent again.
        writeln!(
            script,
            "ifclose
            ifopen net{port}
            iflinkwait net{port}
            set net{port}/ip 10.0.{port}.{own}
            set net{port}/netmask 255.255.255.0
            {pause}
            set answered:int32 0
            :ping{port}
            ping --count 1 --size 1400 10.0.{port}.{peer} || goto ping{port}
            inc answered
            iseq ${{answered}} {PINGS} || goto ping{port}
            ifstat net{port}
            {pause}"
        )?;
    }
    Ok(script)
}

/// Runs both scripts past their next pause, and returns what they printed.
fn step([first, second]: &mut [Ipxe; 2]) -> Result<[String; 2]> {
    // A guest whose console is not read comes to a stop, and the other needs its answers.
    let (one, other) = thread::scope(|scope| {
        let other = scope.spawn(|| second.await_pause());
        (first.await_pause(), other.join())
    });
    let printed = [one?, other.expect("reading does not panic")?];
    first.resume()?;
    second.resume()?;
    Ok(printed)
}

pub fn runs_on_the_model(card: &Card) -> Result<()> {
    let fabric = Machine {
        cards: &[card, card],
        seed: card.stands_for_family.then_some(1),
        ipxe: true,
        ..Machine::default()
    };
    let report = serve(&fabric, |host| {
        let start = |index: usize| {
            let machine = Machine {
                cards: &[card],
                first_card: index,
                ..fabric
            };
            host.start_ipxe(&machine, &script(card, index + 1, 2 - index)?)
        };
        let mut guests = [start(0)?, start(1)?];
        for port in 1..=card.ports {
            step(&mut guests)?;
            for printed in step(&mut guests)? {
                let replies = printed.matches("1400 bytes from").count();
                let works = replies >= PINGS as usize && printed.contains("[Link:up");
                ensure!(works, "on port {port}:\n{printed}");
            }
        }
        guests.into_iter().try_for_each(Ipxe::await_exit)
    })?;

    for seen in &report.cards {
        let last = seen.last_commands.last();
        let stopped = last.is_some_and(|command| command.starts_with("UNMAP_FA"));
        ensure!(stopped, "iPXE's last command was {last:?}");
        // One before iPXE's probe, one after it, and one for each port that it closed.
        let resets = seen.counter("resets")?;
        ensure!(resets == 2 + card.ports as u64, "{resets} resets");
    }
    Ok(())
}
