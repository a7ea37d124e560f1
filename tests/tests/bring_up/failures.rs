//! Each mapping and command of an open and a close made to go wrong in turn, and cards that die.

use std::ops::Range;
use std::time::Duration;

use uhca::model::{CardSpec, CommandRecord, Fabric, Fault, Opcode, Status};
use uhca::{Error, Event, Options, PathQuery};
use uhca_fw_cmds::Family;

use crate::rig::{Rig, assert_says, cards, move_data};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Which of a card's commands, counted from 0, belong to an open and which to the close.
fn phases(spec: &CardSpec) -> (Range<u32>, Range<u32>) {
    let rig = Rig::unplugged(spec);
    let device = rig.open().unwrap();
    let opened = rig.slot.counters().commands as u32;
    rig.close(device);
    (0..opened, opened..rig.slot.counters().commands as u32)
}

/// The newest command that ended so.
fn struck(rig: &Rig, status: Option<Status>) -> CommandRecord {
    let commands = rig.slot.last_commands();
    *commands
        .iter()
        .rfind(|command| command.status == status)
        .unwrap()
}

fn failing(spec: &CardSpec, after: u32) -> Rig {
    println!("command {after} fails");
    let (rig, status) = (Rig::unplugged(spec), Status::INTERNAL_ERROR);
    rig.slot.inject(Fault::CommandFails { after, status });
    rig
}

#[test]
fn any_mapping_of_an_open_can_fail() {
    for spec in cards() {
        let failures = (0..).map_while(|after| {
            let rig = Rig::new(&spec);
            rig.slot.inject(Fault::MappingFails { after });
            let error = rig.open().err()?;
            assert!(matches!(error, Error::System { .. }), "{error:?}");
            assert_says(&error, &["cannot map", "injected fault"]);
            rig.assert_clean();
            rig.assert_works();
            Some(())
        });
        // At the least: mailboxes, the firmware's area, and the auxiliary memory or an EQ.
        assert!(failures.count() >= 3);
    }
}

#[test]
fn a_mapping_that_fails_later_costs_only_that_call() {
    for spec in cards() {
        let rig = Rig::new(&spec);
        let device = rig.open().unwrap();
        let (pd, mappings) = (device.create_pd().unwrap(), rig.slot.mappings());
        rig.slot.inject(Fault::MappingFails { after: 0 });
        assert_says(
            &pd.buffer(1 << 20).unwrap_err(),
            &["cannot map 1048576 bytes"],
        );
        assert_eq!(rig.slot.mappings(), mappings);
        pd.buffer(1 << 20).unwrap();
        drop(pd);
        rig.close(device);
    }
}

#[test]
fn any_command_of_an_open_can_fail() {
    for spec in cards() {
        let mut lane_maps_missed = 0;
        for after in phases(&spec).0 {
            let rig = failing(&spec, after);
            let outcome = rig.open();
            let opcode = struck(&rig, Some(Status::INTERNAL_ERROR)).opcode;
            // Linux too carries on without the page size, or a port's SL-to-VL table.
            if opcode == Opcode::MOD_STAT_CFG || opcode == Opcode::MAD_IFC && outcome.is_ok() {
                let device = outcome.unwrap();
                if opcode == Opcode::MAD_IFC {
                    lane_maps_missed += 1;
                    assert!(rig.slot.plug(1) && rig.slot.plug(2));
                    let port = device.wait_until_active(lane_maps_missed, TIMEOUT).unwrap();
                    device
                        .find_path(port.number, &PathQuery::to(port.gid))
                        .unwrap();
                }
                rig.close(device);
                continue;
            }
            let error = outcome.unwrap_err();
            assert!(matches!(error, Error::CommandFailed { command, .. } if command == opcode));
            assert_says(&error, &[&format!("{opcode:?}"), "0x01: internal error"]);
            assert!(rig.fabric.now() < TIMEOUT);
            rig.assert_clean();
            rig.assert_works();
        }
        let lane_maps = if spec.family == Family::Mlx4 { 2 } else { 0 };
        assert_eq!(lane_maps_missed, lane_maps);
    }
}

#[test]
fn when_an_answer_to_the_manager_fails_it_asks_again() {
    for spec in cards() {
        let (own, rig) = (phases(&spec).0.end, Rig::new(&spec));
        let _device = rig.open().unwrap();
        let mut answers = 0;
        for after in own..rig.slot.counters().commands as u32 {
            let rig = failing(&spec, after);
            assert!(rig.slot.plug(1) && rig.slot.plug(2));
            match rig.open() {
                Ok(device) => {
                    answers += 1;
                    move_data(&device, spec.limits.ports);
                    rig.close(device);
                }
                // One of the driver's own, such as its look at the port.
                Err(error) => assert!(matches!(error, Error::CommandFailed { .. }), "{error:?}"),
            }
            rig.assert_clean();
        }
        assert!(answers >= 4, "{answers}");
    }
}

#[test]
fn any_command_of_a_close_can_fail() {
    for spec in cards() {
        for after in phases(&spec).1 {
            let rig = failing(&spec, after);
            let error = rig.open().unwrap().close().unwrap_err();
            let opcode = struck(&rig, Some(Status::INTERNAL_ERROR)).opcode;
            assert!(matches!(error, Error::DeviceFailed { .. }), "{error:?}");
            assert_says(&error, &[&format!("{opcode:?}"), "internal error"]);
            rig.assert_clean();
            rig.assert_works();
        }
    }
}

#[test]
fn any_command_can_hang_and_costs_one_time_out() {
    for spec in cards() {
        let (open, close) = phases(&spec);
        for after in open.start..close.end {
            println!("command {after} hangs");
            let rig = Rig::unplugged(&spec);
            rig.slot.inject(Fault::CommandHangs { after });
            let outcome = rig.open_with(Options::default().command_timeout(TIMEOUT));
            let error = outcome.and_then(uhca::Device::close).unwrap_err();
            let opcode = struck(&rig, None).opcode;
            match error {
                Error::CommandTimeout {
                    command, waited, ..
                } if open.contains(&after) => {
                    assert_eq!((command, waited), (opcode, TIMEOUT));
                }
                Error::DeviceFailed { .. } if close.contains(&after) => {}
                _ => panic!("{error:?}"),
            }
            assert_says(
                &error,
                &[&format!("{opcode:?}"), "within 3s", "open the card again"],
            );
            assert!((TIMEOUT..2 * TIMEOUT).contains(&rig.fabric.now()));
            rig.assert_clean();
            rig.assert_works();
        }
    }
}

#[test]
fn after_a_time_out_every_call_says_so_at_once() {
    for spec in cards() {
        let rig = Rig::new(&spec);
        let device = rig.open().unwrap();
        rig.slot.inject(Fault::CommandHangs { after: 0 });
        assert!(matches!(device.port(1), Err(Error::CommandTimeout { .. })));

        let (then, commands) = (rig.fabric.now(), rig.slot.counters().commands);
        let calls = [
            device.port(1).err(),
            device.create_pd().err(),
            device.create_cq(1).err(),
            device.close().err(),
        ];
        for error in calls {
            assert_says(&error.unwrap(), &["stopped after a failure", "MAD_IFC"]);
        }
        assert!(rig.fabric.now() - then < TIMEOUT);
        assert_eq!(rig.slot.counters().commands, commands);
        rig.assert_clean();
        rig.assert_works();
    }
}

#[test]
fn a_slow_reset_is_waited_for_but_not_for_ever() {
    for spec in cards() {
        let slow = |seconds: u64| {
            let (rig, extra) = (Rig::new(&spec), Duration::from_secs(seconds));
            rig.slot.inject(Fault::SlowReset { extra });
            rig
        };
        slow(2).assert_works();

        let rig = slow(3600);
        assert!(matches!(rig.open(), Err(Error::CardGone)));
        assert_eq!((rig.slot.counters().commands, rig.slot.mappings()), (0, 0));
        assert_eq!(rig.fabric.broken_rules(), []);
    }
}

#[test]
fn a_reset_that_starts_late_looks_instant_to_a_driver_that_does_not_wait() {
    let rig = Rig::new(&crate::rig::card("sinai"));
    rig.slot.inject(Fault::LateReset);
    rig.slot.write_bar(0, 0xf_0010, &1u32.to_be_bytes());
    let vendors = [0, 600, 400].map(|later| {
        let mut vendor = [0; 2];
        rig.slot.sleep(Duration::from_millis(later));
        rig.slot.read_config(0, &mut vendor);
        u16::from_le_bytes(vendor)
    });
    assert_eq!(vendors, [0x15b3, 0xffff, 0x15b3]);
}

#[test]
fn an_interrupt_that_never_comes_is_not_taken_for_a_hung_command() {
    for spec in cards() {
        let rig = Rig::new(&spec);
        rig.slot.inject(Fault::InterruptsLost);
        let error = rig.refusal();
        assert!(matches!(error, Error::NoInterrupt), "{error:?}");
        assert_says(&error, &["MSI-X", "pci=nomsi"]);
    }
}

/// Strikes an open card with `fault`: one event, then `phrases` from waits, calls and the close.
fn dies(rig: &Rig, fault: Fault, patience: Duration, phrases: &[&str]) {
    let device = rig.open().unwrap();
    let (events, mut cq) = (device.events().unwrap(), device.create_cq(1).unwrap());
    rig.slot.inject(fault);
    assert_says(&cq.wait(patience).unwrap_err(), phrases);
    assert_eq!(events.wait(patience).unwrap(), Event::DeviceFatal);
    assert_says(&device.port(1).unwrap_err(), phrases);
    assert_eq!(events.take(), None);
    drop((events, cq));
    assert_says(&device.close().unwrap_err(), phrases);
    assert_eq!(rig.slot.mappings(), 0);
}

/// Each kind of fabric, and how long a failure may go unnoticed there. A busy host needs slack.
fn fabrics() -> [(Fabric, Duration); 2] {
    [
        (Fabric::stepped(), Duration::from_secs(1)),
        (Fabric::live(), Duration::from_secs(30)),
    ]
}

#[test]
fn firmware_that_dies_is_reported_with_its_last_words_and_restarted_by_the_next_open() {
    for spec in cards() {
        for (fabric, patience) in fabrics() {
            let rig = Rig::on(fabric, &spec);
            dies(
                &rig,
                Fault::FirmwareDies,
                patience,
                &["firmware died", "[001805a5, 00000000, "],
            );
            rig.assert_clean();
            rig.assert_works();
        }
    }
}

#[test]
fn firmware_that_dies_under_a_command_is_noticed_within_a_second() {
    for spec in cards() {
        let rig = Rig::new(&spec);
        let device = rig.open().unwrap();
        rig.slot.inject(Fault::FirmwareDies);
        let then = rig.fabric.now();
        let message = device.port(1).unwrap_err().to_string();
        assert!(rig.fabric.now() - then < Duration::from_secs(1));
        let words = message.split(['[', ']']).nth(1).expect(&message);
        assert_eq!(words.split(", ").count(), 16);
    }
}

#[test]
fn a_card_that_leaves_the_bus_is_reported_as_lost() {
    for spec in cards() {
        for (fabric, patience) in fabrics() {
            let rig = Rig::on(fabric, &spec);
            dies(
                &rig,
                Fault::LeavesTheBus,
                patience,
                &["left the bus", "power-cycle"],
            );
            assert_says(&rig.open().unwrap_err(), &["left the bus"]);
            rig.slot.reset();
            rig.assert_works();
        }
    }
}
