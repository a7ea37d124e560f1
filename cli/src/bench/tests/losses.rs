//! Links that drop packets, or deliver them late.

use super::*;

#[test]
fn losses_are_those_of_the_link() -> Result<()> {
    for test in [
        "send-bw -c UD",
        "send-bw -c UC -q 2",
        "write-bw -c UC",
        "send-lat -c UD",
    ] {
        let run = Run::of(&format!("{test} -s 8 -n 200 --warm-up 0"))?;
        let run = run.on_link("drop=10%")?.sped_up(1000);
        let result = run.go()?;
        let [sent, received, lost] =
            ["sent", "received", "lost"].map(|key| result[key].as_u64().unwrap());
        assert_eq!(sent, received + lost);
        let dropped = run.slot.port_counters(1).unwrap().send_discards;
        assert!(dropped > 0);
        match test {
            // The server answers just what the client's link has not dropped.
            "send-lat -c UD" => assert_eq!(sent, 400 - dropped),
            _ => assert_eq!(lost, dropped),
        }
    }
    Ok(())
}

#[test]
fn a_lost_write_is_not_blamed_on_the_card() -> Result<()> {
    // Of 256 packets one is all but sure to be lost.
    let run = Run::of("write-bw -c UC -m 256 -n 2 --warm-up 0")?.on_link("drop=5%")?;
    assert_fails(run.sped_up(1000).go(), "which never resend");
    Ok(())
}

#[test]
fn a_late_answer_is_not_taken_for_the_next() -> Result<()> {
    for test in ["send-lat -c UD", "write-lat -c UC"] {
        // By the benchmark's clock an answer takes 600 ms, and the next message goes before that.
        let run = Run::of(&format!("{test} -n 8 --warm-up 0"))?;
        assert_fails(
            run.on_link("delay=300us")?.sped_up(1000).go(),
            "no message was answered",
        );
    }
    Ok(())
}

#[test]
fn a_dead_link_gives_its_cause_and_no_figure() -> Result<()> {
    for (test, phrase) in [
        ("send-bw -c UD", "no message is known to have arrived"),
        ("write-bw -c UC", "no message is known to have arrived"),
        ("send-lat -c UC", "20 messages in a row got no answer"),
        ("write-lat -c UC", "20 messages in a row got no answer"),
        ("write-bw -u 5", "transport retries exceeded"),
        ("write-lat -u 5", "transport retries exceeded"),
        ("send-lat -u 5", "transport retries exceeded"),
        ("read-lat -u 5", "transport retries exceeded"),
        ("write-bw -u 0 --wait 2", "nothing happened for 2s"),
    ] {
        let run = Run::of(&format!("{test} -s 8 -n 30"))?;
        assert_fails(run.on_link("drop=100%")?.sped_up(1000).go(), phrase);
    }
    Ok(())
}
