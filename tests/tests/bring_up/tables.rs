//! Running out: of each of the card's tables, and of the IOMMU's mappings.

use std::ptr::NonNull;

use uhca::{Access, Device, Error, Mr, Options, Pd, QpOptions, Rc};
use uhca_tests::assert_says;

use crate::card::{Card, cards, move_data};

/// Makes objects until the table is full, checks the error and that a drop makes room for one
/// more, and returns how many fitted.
#[track_caller]
fn exhaust<T>(phrases: &[&str], mut make: impl FnMut() -> uhca::Result<T>) -> u32 {
    let mut held: Vec<T> = std::iter::from_fn(|| make().ok()).collect();
    for _ in 0..3 {
        let error = make().err().unwrap();
        assert!(matches!(error, Error::TableFull { .. }), "{error:?}");
        assert_says(&error, phrases);
        held.swap_remove(0);
        held.push(make().unwrap());
    }
    held.len() as u32
}

/// Runs `test` on every card, which must then work and close as if nothing had happened.
fn on_each(options: Options, test: impl Fn(&Card, &Device, &Pd)) {
    for card in Card::each() {
        let device = card.open_with(options).unwrap();
        test(&card, &device, &device.create_pd().unwrap());
        move_data(&device, 1);
        card.close(device);
    }
}

#[test]
fn qps() {
    // More than one chunk of ICM holds.
    on_each(Options::default().qps(300), |_, device, pd| {
        let (cq, options) = (device.create_cq(1).unwrap(), QpOptions::default());
        let make = || pd.create_qp::<Rc>(&cq, &cq, &options);
        assert_eq!(exhaust(&["QPs is full, at 300", "Options::qps"], make), 300);
    });
}

#[test]
fn cqs() {
    on_each(Options::default().cqs(600), |_, device, _| {
        let make = || device.create_cq(1);
        assert_eq!(exhaust(&["CQs is full, at 600", "Options::cqs"], make), 600);
    });
}

#[test]
fn srqs() {
    on_each(Options::default().srqs(300), |_, _, pd| {
        let make = || pd.create_srq(1, 1);
        assert_eq!(
            exhaust(&["SRQs is full, at 300", "Options::srqs"], make),
            300
        );
    });
}

#[test]
fn regions() {
    on_each(Options::default().regions(600), |_, _, pd| {
        let make = || pd.region(1, Access::empty());
        let fitted = exhaust(&["regions is full, at 600", "Options::regions"], make);
        assert_eq!(fitted, 600);
    });
}

#[test]
fn domains() {
    on_each(Options::default(), |_, device, _| {
        let fitted = exhaust(&["protection domains"], || device.create_pd());
        assert_eq!(1 + fitted, device.info().limits.pds);
    });
}

#[test]
fn mtt_entries_are_named_when_they_and_not_memory_run_out() {
    on_each(Options::default().translations(256), |_, device, pd| {
        assert_eq!(device.info().limits.translations, 256);
        let phrases = ["MTT entries is full", "Options::translations"];
        let make = || pd.region(64 << 20, Access::REMOTE_WRITE);
        let fitted = exhaust(&phrases, make);
        assert!(fitted >= 8, "{fitted}");
        assert_eq!(exhaust(&phrases, make), fitted);
    });
}

/// With Linux's default tables, a real ConnectX-2 refused the 33rd.
#[test]
fn forty_regions_of_a_gibibyte_fit_and_cost_a_mapping_each() {
    on_each(Options::default(), |card, _, pd| {
        drop(pd.region(1, Access::empty()));
        let before = card.slot.mappings();
        let make = |_| pd.region(1 << 30, Access::REMOTE_WRITE).unwrap();
        let _regions: Vec<Mr> = (0..40).map(make).collect();
        assert_eq!(card.slot.mappings(), before + 40);
    });
}

#[test]
fn options_too_small_to_start_with_are_refused_by_name() {
    for card in Card::each() {
        let error = card
            .open_with(Options::default().translations(0))
            .unwrap_err();
        assert_says(&error, &["Options::translations"]);
        card.assert_clean();
    }
}

#[test]
fn options_at_their_extremes_open_or_are_refused() {
    let all = Options::default();
    let setters: [fn(Options, u32) -> Options; 5] = [
        Options::qps,
        Options::cqs,
        Options::srqs,
        Options::regions,
        Options::translations,
    ];
    for spec in cards() {
        for options in setters
            .iter()
            .flat_map(|set| [0, 1, u32::MAX].map(|count| set(all, count)))
        {
            println!("{options:?}");
            let card = Card::new(&spec);
            match card.open_with(options) {
                Ok(device) => device.close().unwrap(),
                Err(error) => assert_says(&error, &["Options"]),
            }
            card.assert_clean();
        }
    }
}

/// A byte that can be registered any number of times.
struct Byte(NonNull<[u8]>);

impl Byte {
    fn leaked() -> Self {
        Self(NonNull::from(vec![0].leak()))
    }

    #[allow(unsafe_code)]
    fn register(&self, pd: &Pd) -> uhca::Result<Mr> {
        // SAFETY: the byte is never freed, and nothing reads or writes it.
        unsafe { pd.register(self.0, Access::empty()) }
    }
}

#[test]
fn a_hundred_thousand_registrations_leave_no_mapping_behind() {
    let byte = Byte::leaked();
    on_each(Options::default().regions(16), |card, _, pd| {
        drop(byte.register(pd).unwrap());
        let before = card.slot.mappings();
        for _ in 0..100_000 {
            drop(byte.register(pd).unwrap());
        }
        assert_eq!(card.slot.mappings(), before);
    });
}

#[test]
fn the_limit_on_mappings_is_shown_and_named() {
    let byte = Byte::leaked();
    for card in Card::each() {
        let mut host = card.slot.host();
        host.max_mappings = 65_535;
        card.slot.set_host(host);
        let device = card.open().unwrap();
        let pd = device.create_pd().unwrap();
        let shown = device.info().limits.registrations;
        let held: Vec<Mr> = std::iter::from_fn(|| byte.register(&pd).ok()).collect();
        assert!((65_000..=held.len() as u32).contains(&shown), "{shown}");
        assert!(card.slot.mappings() >= 65_534);
        assert_says(&byte.register(&pd).unwrap_err(), &["dma_entry_limit"]);
        drop(held);
        byte.register(&pd).unwrap();
        move_data(&device, 1);
        drop(pd);
        card.close(device);
    }
}
