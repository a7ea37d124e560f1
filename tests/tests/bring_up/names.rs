//! The words that name a device. None of these tests opens a PCI address.

use uhca::model::Fabric;
use uhca::{Device, DeviceName, Error};
use uhca_tests::assert_says;

use crate::card::cards;

#[test]
fn case_and_blanks_do_not_matter() {
    for spec in cards() {
        let (name, capitals) = (spec.name, spec.name.to_uppercase());
        for word in [
            format!("model:{name}"),
            format!("MODEL:{capitals}"),
            format!(" Model : {name}\t\r\n"),
        ] {
            assert_eq!(Device::open(&word).unwrap().info().card, name, "{word:?}");
            let parsed: DeviceName = word.parse().unwrap();
            assert_eq!(parsed.to_string(), format!("model:{name}"));
        }
        let device = Fabric::stepped().open(&format!(" {capitals} ")).unwrap();
        assert_eq!(device.info().card, name);
    }
}

#[test]
fn model_alone_is_a_connectx3() {
    for word in ["model", " MODEL\r\n"] {
        assert_eq!(Device::open(word).unwrap().info().card, "connectx3");
    }
}

#[test]
fn a_fabrics_directory_keeps_its_case_and_colons() {
    for (word, dir, card) in [
        ("fabric:/run/Rack", "/run/Rack", "connectx3"),
        (" FABRIC : Rack 1 : Sinai\r\n", "Rack 1", "sinai"),
        ("fabric:at 12:30", "at 12:30", "connectx3"),
        ("fabric:sinai", "sinai", "connectx3"),
        ("fabric:a:sinai:arbel", "a:sinai", "arbel"),
        ("fabric:a:sinai/", "a:sinai/", "connectx3"),
    ] {
        let name: DeviceName = word.parse().unwrap();
        let (dir, card) = (dir.into(), uhca::ModelCard::named(card).unwrap());
        assert_eq!(name, DeviceName::Fabric { dir, card });
        assert_eq!(name.to_string().parse::<DeviceName>().unwrap(), name);
    }
}

#[test]
fn a_pci_address_may_leave_out_its_domain() {
    for word in ["0000:0a:1f.7", "0a:1f.7", " 0A:1F.7\r\n"] {
        let name: DeviceName = word.parse().unwrap();
        assert!(matches!(name, DeviceName::Pci(_)));
        assert_eq!(name.to_string(), "0000:0a:1f.7");
    }
}

#[test]
fn an_unknown_word_is_shown_with_the_choices() {
    let words = [
        "",
        " ",
        "mlx4_0",
        "sinai",
        "models",
        "model:",
        "model:tavor",
        "model:sinai:1",
        ":sinai",
        "fabric",
        "fabric: ",
        "fabric::sinai",
        "03:00",
        "03:00.8",
        "03:20.0",
        "0g:00.0",
        "+3:00.0",
        "0:0:03:00.0",
        "mödel\n",
    ];
    for word in words {
        let error = word.parse::<DeviceName>().unwrap_err();
        assert!(matches!(error, Error::UnknownDevice { .. }), "{error:?}");
        let choices = "sinai, arbel, connectx2, connectx3";
        assert_says(&error, &[&format!("{word:?}"), "03:00.0", choices]);
    }
    let error = Fabric::stepped().open("tavor").unwrap_err();
    assert_says(&error, &["tavor", "connectx3"]);
}
