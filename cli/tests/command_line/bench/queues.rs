//! perftest's flags for queues, groups and time.

use super::figures_agree;
use crate::{CARDS, json};

#[test]
fn each_shape_of_queue_moves_the_right_data() {
    for card in ["sinai", "connectx3"] {
        for (words, iterations, key, value) in [
            ("write-bw -q 5 -l 7 -t 20", 250, "cq_mod", 7),
            ("write-bw -l 300 -I 64 -c UC", 50, "tx_depth", 300),
            ("write-bw -b -m 512 -S 3", 50, "mtu", 512),
            ("read-bw -b -q 2 -o 1 -Q 500", 100, "cq_mod", 128),
            ("send-bw -q 3 --use-srq -r 16 -t 4", 150, "rx_depth", 16),
            ("send-bw -c UD -q 2 -b --use-srq", 100, "qps", 2),
            ("send-bw -e -r 2 -t 8 --seed 1", 50, "rx_depth", 2),
            ("send-bw -g", 50, "qps", 1),
            (
                "send-lat -g -M 255:1:0:0:0:0:0:0:0:0:0:0:0:0:0:0xff",
                50,
                "tx_depth",
                1,
            ),
            ("send-lat -e -t 4 --use-srq --seed 1", 50, "tx_depth", 4),
            ("read-lat -e --seed 1", 50, "warm_up", 50),
            ("write-lat -I 0 --warm-up 300", 50, "warm_up", 300),
        ] {
            let report = json(&format!(
                "bench {words} -s 60 -n 50 -d model:{card} --peer model:{card}"
            ));
            let result = &report["results"][0];
            assert_eq!(
                [&result["iterations"], &report[key]],
                [iterations, value],
                "{words}"
            );
            assert_eq!(result["lost"].as_u64().unwrap_or(0), 0, "{words}");
            figures_agree(if words.contains("-bw") { "bw" } else { "lat" }, result);
        }
    }
}

#[test]
fn perftests_long_names_are_taken() {
    let report = json(
        "bench ib_send_bw -q 9 --ib-dev=model:arbel --ib-port=2 --size=16 --iters=32 --qp=2 --tx-depth=8 \
         --rx-depth=64 --post_list=4 --cq-mod=2 --inline_size=16 --mtu=1024 --connection=UC \
         --qp-timeout=10 --sl=1 --bidirectional --events --CPU-freq --noPeak --report_gbits",
    );
    let keys = [
        "port",
        "qps",
        "tx_depth",
        "rx_depth",
        "post_list",
        "cq_mod",
        "inline_bytes",
        "mtu",
        "sl",
    ];
    assert_eq!(
        keys.map(|key| &report[key]),
        [2, 2, 8, 64, 4, 2, 16, 1024, 1]
            .map(serde_json::Value::from)
            .each_ref()
    );
    assert_eq!(report["results"][0]["received"], 2 * 2 * 32);
}

#[test]
fn a_timed_run_ends_on_a_whole_message() {
    for test in [
        "write-bw -q 3 -l 4",
        "send-bw -b",
        "read-lat",
        "write-lat",
        "send-lat -c UD",
    ] {
        let report = json(&format!("bench {test} -s 300 -D 0.02 --warm-up 1"));
        assert!(report["results"][0]["iterations"].as_u64() > Some(0));
    }
    json("bench atomic-bw -b -D 0.02");
}

#[test]
fn the_defaults_make_room_for_many_qps_and_fit_every_card() {
    let report = json("bench send-bw -s 8 -n 2 -q 300 -d model:sinai");
    assert_eq!(report["rx_depth"], 131_071 / 300);
    for (card, _) in CARDS {
        for (test, inline) in [
            ("write-lat", 220),
            ("send-lat", 236),
            ("send-lat -c UD", 188),
        ] {
            let report = json(&format!("bench {test} -s {inline} -n 2 -d model:{card}"));
            assert_eq!(report["inline_bytes"], inline);
        }
    }
}

#[test]
fn datagrams_finish_under_loss_and_are_counted() {
    let report =
        json("bench send-bw -c UD -s 8 -n 400 --warm-up 0 --peer model --fault link:drop=10%");
    let count = |key: &str| report["results"][0][key].as_u64().unwrap();
    assert_eq!([count("sent"), count("received") + count("lost")], [400; 2]);
    assert!((10..100).contains(&count("lost")), "{report}");
}
