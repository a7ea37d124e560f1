//! One-sided requests to a card whose program never polls, as between two processes.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use uhca::{Inline, QpOptions, Rc, Status};
use uhca_tests::{between_processes, contents, post};

/// Only a run that fails takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

fn only(cpu: usize) -> CpuSet {
    let mut set = CpuSet::new();
    set.set(cpu);
    set
}

/// The threads that serve links. This file has one test, so they are all its own.
fn link_threads() -> Vec<Pid> {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let name = |thread: &fs::DirEntry| fs::read_to_string(thread.path().join("comm"));
    threads
        .filter(|thread| name(thread).is_ok_and(|name| name == "uhca-links\n"))
        .filter_map(|thread| Pid::from_raw(thread.file_name().to_str()?.parse().ok()?))
        .collect()
}

#[test]
fn a_target_that_spins_is_served_on_the_requesters_cpu_and_only_while_requests_come() {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let Some((targets, requesters)) = cpus.next().zip(cpus.next()) else {
        return eprintln!("not run: this needs two processors");
    };
    sched_setaffinity(None, &only(targets)).unwrap();
    between_processes(|pair, _| {
        let (mut a, _b) = pair.connect::<Rc>(QpOptions::default().inline_bytes(8));
        let (region, threads) = (pair.b.region_of(&[0; 8]), link_threads());
        let any_on = |cpu| (threads.iter()).any(|&id| sched_getaffinity(Some(id)) == Ok(only(cpu)));
        let (start, mut count) = (Instant::now(), 0u64);
        // Writes until a thread has been seen on the requester's CPU, and then does `last`.
        let mut write_until_moved = |last: &dyn Fn()| {
            let (is_over, mut moved) = (AtomicBool::new(false), 0);
            let goes_on = || !is_over.load(Ordering::Relaxed) && start.elapsed() < PATIENCE;
            sched_setaffinity(None, &only(targets)).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| while goes_on() {});
                sched_setaffinity(None, &only(requesters)).unwrap();
                while moved < 10 && goes_on() {
                    count += 1;
                    post!(a.write(Inline(&count.to_ne_bytes()), region.remote(), count));
                    let done = loop {
                        moved += u32::from(any_on(requesters));
                        if let Some(done) = pair.a.cq.poll().unwrap() {
                            break done;
                        }
                    };
                    assert_eq!((done.id, done.status), (count, Status::Success));
                    assert_eq!(contents(&region), count.to_ne_bytes());
                }
                last();
                is_over.store(true, Ordering::Relaxed);
            });
            assert!(moved >= 10, "no thread moved in {count} writes");
        };
        write_until_moved(&|| ());
        while any_on(requesters) {
            assert!(start.elapsed() < PATIENCE, "a thread has not gone back");
            thread::sleep(Duration::from_millis(1));
        }

        let taskset =
            || (threads.iter()).for_each(|&id| sched_setaffinity(Some(id), &allowed).unwrap());
        write_until_moved(&taskset);
        thread::sleep(Duration::from_millis(100));
        assert!(!any_on(targets), "a thread has undone the user's choice");
    });
}
