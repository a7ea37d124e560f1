//! Each mapping and command of an open and a close made to go wrong in turn, and cards that die.

use std::ops::Range;
use std::time::Duration;

use uhca::model::{CardSpec, CommandRecord, Fabric, Fault, Opcode};
use uhca::{CommandStatus, Error, Event, Options, PathQuery};
use uhca_fw_cmds::Family;
use uhca_tests::{assert_err, assert_says, card_spec};

use crate::card::{Card, cards, move_data};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Which of a card's commands, counted from 0, belong to an open and which to the close.
fn phases(spec: &CardSpec) -> (Range<u32>, Range<u32>) {
    let card = Card::unplugged(spec);
    let device = card.open().unwrap();
    let opened = card.slot.counters().commands as u32;
    card.close(device);
    (0..opened, opened..card.slot.counters().commands as u32)
}

/// The newest command that ended with `status`.
fn last_with_status(card: &Card, status: Option<CommandStatus>) -> CommandRecord {
    let commands = card.slot.last_commands();
    *commands
        .iter()
        .rfind(|command| command.status == status)
        .unwrap()
}

fn failing(spec: &CardSpec, after: u32) -> Card {
    println!("command {after} fails");
    let (card, status) = (Card::unplugged(spec), CommandStatus::INTERNAL_ERROR);
    card.slot.inject(Fault::CommandFails { after, status });
    card
}

#[test]
fn any_mapping_of_an_open_can_fail() {
    for spec in cards() {
        let failures = (0..).map_while(|after| {
            let card = Card::new(&spec);
            card.slot.inject(Fault::MappingFails { after });
            let error = card.open().err()?;
            assert!(matches!(error, Error::System { .. }), "{error:?}");
            assert_says(&error, &["cannot map", "injected fault"]);
            card.assert_clean();
            card.assert_works();
            Some(())
        });
        // At the least: mailboxes, the firmware's area, and the auxiliary memory or an EQ.
        assert!(failures.count() >= 3);
    }
}

#[test]
fn a_mapping_that_fails_later_costs_only_that_call() {
    for card in Card::each() {
        let device = card.open().unwrap();
        let (pd, mappings) = (device.create_pd().unwrap(), card.slot.mappings());
        card.slot.inject(Fault::MappingFails { after: 0 });
        assert_says(
            &pd.buffer(1 << 20).unwrap_err(),
            &["cannot map 1048576 bytes"],
        );
        assert_eq!(card.slot.mappings(), mappings);
        pd.buffer(1 << 20).unwrap();
        drop(pd);
        card.close(device);
    }
}

#[test]
fn any_command_of_an_open_can_fail() {
    for spec in cards() {
        let mut vl_tables_missed = 0;
        for after in phases(&spec).0 {
            let card = failing(&spec, after);
            let outcome = card.open();
            let opcode = last_with_status(&card, Some(CommandStatus::INTERNAL_ERROR)).opcode;
            // Linux too carries on without the page size, or a port's SL-to-VL table.
            if opcode == Opcode::MOD_STAT_CFG || opcode == Opcode::MAD_IFC && outcome.is_ok() {
                let device = outcome.unwrap();
                if opcode == Opcode::MAD_IFC {
                    vl_tables_missed += 1;
                    assert!(card.slot.plug(1) && card.slot.plug(2));
                    let port = device.wait_until_active(vl_tables_missed, TIMEOUT).unwrap();
                    device
                        .find_path(port.number, &PathQuery::to(port.gid))
                        .unwrap();
                }
                card.close(device);
                continue;
            }
            let error = outcome.unwrap_err();
            assert!(matches!(error, Error::CommandFailed { command, .. } if command == opcode));
            assert_says(&error, &[&format!("{opcode:?}"), "0x01: internal error"]);
            assert!(card.fabric.now() < TIMEOUT);
            card.assert_clean();
            card.assert_works();
        }
        let vl_tables = if spec.family == Family::Mlx4 { 2 } else { 0 };
        assert_eq!(vl_tables_missed, vl_tables);
    }
}

#[test]
fn when_an_answer_to_the_sm_fails_it_asks_again() {
    for spec in cards() {
        let (own, card) = (phases(&spec).0.end, Card::new(&spec));
        let _device = card.open().unwrap();
        let mut answers = 0;
        for after in own..card.slot.counters().commands as u32 {
            let card = failing(&spec, after);
            assert!(card.slot.plug(1) && card.slot.plug(2));
            match card.open() {
                Ok(device) => {
                    answers += 1;
                    move_data(&device, spec.limits.ports);
                    card.close(device);
                }
                // One of the driver's own, such as its look at the port.
                Err(error) => assert!(matches!(error, Error::CommandFailed { .. }), "{error:?}"),
            }
            card.assert_clean();
        }
        assert!(answers >= 4, "{answers}");
    }
}

#[test]
fn any_command_of_a_close_can_fail() {
    for spec in cards() {
        for after in phases(&spec).1 {
            let card = failing(&spec, after);
            let error = card.open().unwrap().close().unwrap_err();
            let opcode = last_with_status(&card, Some(CommandStatus::INTERNAL_ERROR)).opcode;
            assert!(matches!(error, Error::DeviceFailed { .. }), "{error:?}");
            assert_says(&error, &[&format!("{opcode:?}"), "internal error"]);
            card.assert_clean();
            card.assert_works();
        }
    }
}

#[test]
fn any_command_can_hang_and_costs_one_time_out() {
    for spec in cards() {
        let (open, close) = phases(&spec);
        for after in open.start..close.end {
            println!("command {after} hangs");
            let card = Card::unplugged(&spec);
            card.slot.inject(Fault::CommandHangs { after });
            let outcome = card.open_with(Options::default().command_timeout(TIMEOUT));
            let error = outcome.and_then(uhca::Device::close).unwrap_err();
            let opcode = last_with_status(&card, None).opcode;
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
            assert!((TIMEOUT..2 * TIMEOUT).contains(&card.fabric.now()));
            card.assert_clean();
            card.assert_works();
        }
    }
}

#[test]
fn after_a_time_out_every_call_says_so_at_once() {
    for card in Card::each() {
        let device = card.open().unwrap();
        card.slot.inject(Fault::CommandHangs { after: 0 });
        assert_err!(device.port(1), Error::CommandTimeout { .. });

        let (then, commands) = (card.fabric.now(), card.slot.counters().commands);
        let calls = [
            device.port(1).err(),
            device.create_pd().err(),
            device.create_cq(1).err(),
            device.close().err(),
        ];
        for error in calls {
            assert_says(&error.unwrap(), &["stopped after a failure", "MAD_IFC"]);
        }
        assert!(card.fabric.now() - then < TIMEOUT);
        assert_eq!(card.slot.counters().commands, commands);
        card.assert_clean();
        card.assert_works();
    }
}

#[test]
fn a_slow_reset_is_waited_for_but_not_for_ever() {
    for spec in cards() {
        let slow = |seconds: u64| {
            let (card, extra) = (Card::new(&spec), Duration::from_secs(seconds));
            card.slot.inject(Fault::SlowReset { extra });
            card
        };
        slow(2).assert_works();

        let card = slow(3600);
        assert_err!(card.open(), Error::CardGone);
        assert_eq!(
            (card.slot.counters().commands, card.slot.mappings()),
            (0, 0)
        );
        assert_eq!(card.fabric.broken_rules(), []);
    }
}

#[test]
fn a_reset_that_starts_late_looks_instant_to_a_driver_that_does_not_wait() {
    let card = Card::new(&card_spec("sinai"));
    card.slot.inject(Fault::LateReset);
    card.slot.write_bar(0, 0xf_0010, &1u32.to_be_bytes());
    let vendors = [0, 600, 400].map(|later| {
        let mut vendor = [0; 2];
        card.slot.sleep(Duration::from_millis(later));
        card.slot.read_config(0, &mut vendor);
        u16::from_le_bytes(vendor)
    });
    assert_eq!(vendors, [0x15b3, 0xffff, 0x15b3]);
}

#[test]
fn an_interrupt_that_never_comes_is_not_taken_for_a_hung_command() {
    for card in Card::each() {
        card.slot.inject(Fault::InterruptsLost);
        let error = card.refusal();
        assert!(matches!(error, Error::NoInterrupt), "{error:?}");
        assert_says(&error, &["MSI-X", "pci=nomsi"]);
    }
}

/// Strikes an open card with `fault`: one event, then `phrases` from waits, calls and the close.
fn dies(card: &Card, fault: Fault, limit: Duration, phrases: &[&str]) {
    let device = card.open().unwrap();
    let (events, mut cq) = (device.events().unwrap(), device.create_cq(1).unwrap());
    card.slot.inject(fault);
    assert_says(&cq.wait(limit).unwrap_err(), phrases);
    assert_eq!(events.wait(limit).unwrap(), Event::DeviceFatal);
    assert_says(&device.port(1).unwrap_err(), phrases);
    assert_eq!(events.take(), None);
    drop((events, cq));
    assert_says(&device.close().unwrap_err(), phrases);
    assert_eq!(card.slot.mappings(), 0);
}

/// Each kind of fabric, and how long a failure may go unnoticed there. A busy host needs slack.
fn fabrics() -> [(Fabric, Duration); 2] {
    [
        (Fabric::stepped(), Duration::from_secs(1)),
        (Fabric::live(), Duration::from_secs(30)),
    ]
}

#[test]
fn firmware_that_dies_is_reported_with_its_error_buffer_and_restarted_by_the_next_open() {
    for spec in cards() {
        for (fabric, limit) in fabrics() {
            let card = Card::on(fabric, &spec);
            let phrases = ["firmware died", "[001805a5, 00000000, "];
            dies(&card, Fault::FirmwareDies, limit, &phrases);
            card.assert_clean();
            card.assert_works();
        }
    }
}

#[test]
fn firmware_that_dies_under_a_command_is_noticed_within_a_second() {
    for card in Card::each() {
        let device = card.open().unwrap();
        card.slot.inject(Fault::FirmwareDies);
        let then = card.fabric.now();
        let message = device.port(1).unwrap_err().to_string();
        assert!(card.fabric.now() - then < Duration::from_secs(1));
        let words = message.split(['[', ']']).nth(1).expect(&message);
        assert_eq!(words.split(", ").count(), 16);
    }
}

#[test]
fn a_card_that_leaves_the_bus_is_reported_as_lost() {
    for spec in cards() {
        for (fabric, limit) in fabrics() {
            let card = Card::on(fabric, &spec);
            let phrases = ["left the bus", "power-cycle"];
            dies(&card, Fault::LeavesTheBus, limit, &phrases);
            assert_says(&card.open().unwrap_err(), &["left the bus"]);
            card.slot.reset();
            card.assert_works();
        }
    }
}
