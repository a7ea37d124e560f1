//! Each command of a card's whole life, made to fail in turn and to hang in turn.
//!
//! This counts the process's descriptors and threads, so it is the only test of its binary.

use std::time::Duration;

use uhca::model::{self, CardSpec, Fabric, Fault, Manager, Opcode, Slot, Topology};
use uhca::{
    Access, Attributes, CommandStatus, Endpoint, Gid, Mtu, Options, Path, Qp, QpOptions, QpState,
    Ud,
};
use uhca_fw_cmds::Family;
use uhca_tests::card_spec;
use uhca_tests::process::Handles;

const TIMEOUT: Duration = Duration::from_millis(20);

/// Opens a card, makes, changes and drops an object of every kind, and closes it.
fn life(slot: &Slot) -> uhca::Result<()> {
    let device = model::open(slot, &Options::default().cqs(8).command_timeout(TIMEOUT))?;
    {
        let (pd, channel, _events) = (
            device.create_pd()?,
            device.create_channel()?,
            device.events()?,
        );
        let (region, _buffer) = (pd.region(1 << 20, Access::all())?, pd.buffer(64)?);
        let (mut cq, mut srq) = (channel.create_cq(8)?, pd.create_srq(4, 1)?);
        cq.resize(64)?;
        srq.set_limit(2)?;
        let mut qp: Qp = pd.create_qp_with_srq(&cq, &cq, &srq, &QpOptions::default())?;
        let own: Endpoint = qp.endpoint()?;
        let attributes = Attributes::default()
            .path(Path::to(uhca::Lid(9)))
            .mtu(Mtu::B256);
        qp.connect_with(&own, &attributes)?;
        qp.modify(QpState::Drained, &Attributes::default())?;
        let mut datagrams: Qp<Ud> = pd.create_qp(&cq, &cq, &QpOptions::default())?;
        datagrams.activate()?;
        let _attachment = datagrams.attach(Gid([0xff; 16]))?;
        if device.info().limits.cq_moderation {
            cq.moderate(2, TIMEOUT)?;
        }
        if device.info().limits.windows {
            region.create_window()?;
        }
    }
    device.close()
}

fn sweep(fabric: &Fabric, spec: &CardSpec, fault: fn(u32) -> Fault, stepped: bool) {
    let slot = fabric.add_card(spec.clone());
    let held = Handles::now();
    life(&slot).unwrap();
    let commands = slot.counters().commands as u32;
    let mut overlooked = Vec::new();
    for after in 0..commands {
        println!("on {}: {:?}", spec.name, fault(after));
        let (start, first) = (fabric.now(), slot.counters().commands);
        slot.inject(fault(after));
        let outcome = life(&slot);
        let history = slot.last_commands();
        let later = (slot.counters().commands - first) as usize - after as usize;
        match outcome {
            Err(error) => {
                let struck = format!("{:?}", history[history.len() - later].opcode);
                assert!(error.to_string().contains(&struck), "{struck}: {error}");
            }
            Ok(()) => overlooked.push(after),
        }
        // On a stepped fabric: one time-out, and the second that a QP may take to flush.
        assert!(fabric.now() - start < Duration::from_secs(2) || !stepped);
        assert_eq!(slot.mappings(), 0);
        held.assert_unchanged();
    }
    // Only a hang keeps a command in the history, to be named.
    let name = |after| {
        slot.inject(Fault::CommandHangs { after });
        life(&slot).unwrap_err();
        slot.last_commands().pop().unwrap().opcode
    };
    // Linux too carries on without the page size, or a port's SL-to-VL table.
    let expected: &[Opcode] = match (spec.family, fault(0)) {
        (Family::Mlx4, Fault::CommandFails { .. }) => {
            &[Opcode::MOD_STAT_CFG, Opcode::MAD_IFC, Opcode::MAD_IFC]
        }
        _ => &[],
    };
    assert_eq!(Vec::from_iter(overlooked.into_iter().map(name)), expected);
    life(&slot).unwrap();
    assert_eq!(fabric.broken_rules(), []);
}

#[test]
fn any_command_can_fail_or_hang_and_nothing_leaks() {
    let fails = |after| Fault::CommandFails {
        after,
        status: CommandStatus::INTERNAL_ERROR,
    };
    let hangs = |after| Fault::CommandHangs { after };
    // With no SM, no command comes unasked.
    let topology = Topology::default();
    for spec in CardSpec::all() {
        for fault in [fails, hangs] {
            let fabric = Fabric::stepped_with(&topology, Manager::None);
            sweep(&fabric, &spec, fault, true);
        }
    }
    // Only a live card has a thread, which both families start and end alike.
    for fault in [fails, hangs] {
        let spec = card_spec("sinai");
        let fabric = Fabric::live_with(&topology, Manager::None);
        sweep(&fabric, &spec, fault, false);
    }
}
