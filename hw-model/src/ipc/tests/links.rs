//! Links, with sound records and with others.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use fastrand::Rng;
use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::IntoBytes;

use super::{burst, bytes};
use crate::ipc::epoll::EpollSet;
use crate::ipc::link::{IpcLink, LinkFds};
use crate::ipc::record::RecordHead;
use crate::ipc::ring::{FILE_BYTES, RING_BYTES, Rings, Side};
use crate::link::Burst;

const START: Duration = Duration::ZERO;

/// Both ends of a link, and its memory.
fn linked(epoll: &EpollSet) -> ([IpcLink; 2], File) {
    let ends = LinkFds::pair().unwrap();
    let memory = File::from(ends[0].memory.try_clone().unwrap());
    (ends.map(|fds| IpcLink::open(fds, epoll).unwrap()), memory)
}

fn contents(burst: &Burst) -> (String, Vec<u8>) {
    (format!("{:?}", burst.header), burst.payload.to_vec())
}

#[test]
fn a_sender_that_heeds_its_credits_loses_nothing() {
    let ([mut near, mut far], _) = linked(&EpollSet::new().unwrap());
    let (mut random, mut sent) = (Rng::with_seed(1), VecDeque::new());
    for _lap in 0..8 {
        near.begin_round(START);
        while !near.is_full() {
            let burst = burst(&mut random);
            near.send_burst(2, &burst, START);
            sent.push_back(contents(&burst));
        }
        let mut arrived = Burst::default();
        far.begin_round(START);
        while let Some(head) = far.next(&mut arrived) {
            assert_eq!((head.port, Some(contents(&arrived))), (2, sent.pop_front()));
        }
        assert!(sent.is_empty() && !far.is_closed() && near.has_work());
    }
}

#[test]
fn a_wakeup_is_sent_once_for_each_request() {
    let (epoll, mut events) = (EpollSet::new().unwrap(), Vec::with_capacity(2));
    let ([mut near, mut far], _) = linked(&epoll);
    let mut wakeups = |far: &mut IpcLink| {
        near.send_burst(1, &Burst::default(), START);
        let ready = epoll.wait(&mut events, Some(Duration::ZERO));
        ready.map(|socket| far.on_readable(socket)).count()
    };
    assert_eq!([wakeups(&mut far), wakeups(&mut far)], [1, 0]);
    far.prepare_to_sleep(true);
    assert_eq!(wakeups(&mut far), 0);
    far.prepare_to_sleep(false);
    assert_eq!([wakeups(&mut far), wakeups(&mut far)], [1, 0]);
}

#[test]
fn corrupt_memory_at_worst_ends_a_link() {
    let (epoll, mut ended) = (EpollSet::new().unwrap(), 0);
    for seed in 0..300 {
        let ([mut near, mut far], memory) = linked(&epoll);
        let (mut random, mut arrived) = (Rng::with_seed(seed), Burst::default());
        for _ in 0..4 {
            near.send_burst(1, &burst(&mut random), START);
            // The words, each on a line of its own, and the first head.
            let places = [128 * random.u64(..8), 4096 + random.u64(..128)];
            let len = random.usize(1..=4);
            let noise = bytes(&mut random, len);
            (memory.write_all_at(&noise, random.choice(places).unwrap())).unwrap();
            near.begin_round(START);
            far.begin_round(START);
            let records = std::iter::from_fn(|| far.next(&mut arrived));
            assert!(records.count() <= RING_BYTES as usize / size_of::<RecordHead>());
        }
        ended += u32::from(far.is_closed());
    }
    assert!((30..270).contains(&ended), "{ended}");
}

#[test]
fn a_head_that_passes_can_be_put_on_the_wire() {
    let (mut random, mut passed) = (Rng::with_seed(2), 0);
    for _ in 0..2000 {
        let mut burst = burst(&mut random);
        let len = burst.payload.len().min(600);
        burst.payload.set_owned(&vec![0; len as usize]);
        let mut head = RecordHead::of_burst(1, &burst.header);
        for _ in 0..3 {
            head.as_mut_bytes()[random.usize(..size_of::<RecordHead>())] = random.u8(..);
        }
        head.payload_bytes = len;
        if let Ok(header) = head.header() {
            burst.header = header;
            assert_eq!(burst.on_the_wire().count(), burst.packets() as usize);
            passed += 1;
        }
    }
    assert!((500..1900).contains(&passed), "{passed}");
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let (_, memory) = linked(&EpollSet::new().unwrap());
    assert!(memory.set_len(0).is_err());

    let loose = File::from(memfd_create("loose", MemfdFlags::ALLOW_SEALING).unwrap());
    loose.set_len(FILE_BYTES as u64).unwrap();
    assert!(Rings::open(loose.try_clone().unwrap().into(), Side::First).is_err());
    loose.set_len(4096).unwrap();
    rustix::fs::fcntl_add_seals(&loose, rustix::fs::SealFlags::SHRINK).unwrap();
    assert!(Rings::open(loose.into(), Side::First).is_err());
}
