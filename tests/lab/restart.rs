//! A guest that reboots, and then dies, while its cards are moving data.

use anyhow::{Result, ensure};

use crate::cards::{CONNECTX3, SINAI};
use crate::harness::{Guest, Machine, serve};
use crate::pair::{Pair, load};
use crate::stock::pingpong;

pub fn spares_the_other_cards() -> Result<()> {
    let machine = |cards| Machine {
        cards,
        ..Machine::default()
    };
    let victim = Machine {
        first_card: 1,
        reboots: true,
        count_doorbells: true,
        ..machine(&[SINAI, CONNECTX3])
    };
    serve(&machine(&[SINAI, SINAI, CONNECTX3]), |host| {
        let mut bystander = host.start(&machine(&[SINAI]))?;
        let device = bystander.check("load in the bystander", |guest| load(guest, SINAI, 0))?;

        let mut guest = host.start(&victim)?;
        let pair = load_both(&mut guest, "load")?;
        keep_busy(&mut guest, &pair)?;
        guest.reboot()?;
        let pair = load_both(&mut guest, "load after a reboot")?;
        keep_busy(&mut guest, &pair)?;
        drop(guest);

        let mut guest = host.start(&victim)?;
        let pair = load_both(&mut guest, "load in a new QEMU after SIGKILL")?;
        pingpong(&mut guest, &pair, "ibv_rc_pingpong -c -e")?;
        let loopback = Pair::new(&device, &device);
        pingpong(&mut bystander, &loopback, "ibv_rc_pingpong -c -e")
    })
    .map(drop)
}

fn load_both(guest: &mut Guest, title: &str) -> Result<Pair> {
    guest.check(title, |guest| {
        Ok(Pair::new(
            &load(guest, SINAI, 0)?,
            &load(guest, CONNECTX3, 1)?,
        ))
    })
}

/// Starts an exchange that outlasts the guest.
fn keep_busy(guest: &mut Guest, pair: &Pair) -> Result<()> {
    const TCP_PORT: u16 = 18515;
    guest.check("move data", |guest| {
        let [server, client] = &pair.devices;
        let command = format!("ibv_rc_pingpong -e -p {TCP_PORT} -n 1000000000");
        let _server = guest.start(&format!("{command} -d {server}"))?;
        let _client = guest.start(&format!(
            "await-listener {TCP_PORT} && {command} -d {client} 127.0.0.1"
        ))?;
        ensure!(guest.await_doorbells(1000), "no data moved");
        Ok(())
    })
}
