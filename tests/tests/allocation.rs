//! Posting and polling never allocate or free. This has an allocator, so it is a program of its own.

use uhca::{Inline, QpOptions, Rc, Request, Status};
use uhca_tests::heap::{Counting, calls_in};
use uhca_tests::on_every_pair;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_data_path_does_not_touch_the_allocator() {
    assert_eq!(calls_in(|| drop(std::hint::black_box(Box::new(1)))), 2);
    on_every_pair(|pair| {
        // A seeded card looks after each store, and its own allocations would count.
        if pair.a.slot.fabric().seed().is_some() {
            return;
        }
        let (mut a, mut b) = pair.connect::<Rc>(QpOptions::default().inline_bytes(100));
        let region = pair.b.region_of(&[0; 128]);
        let mut ours = pair.a.pd.buffers(48, 8).unwrap();
        let mut theirs = pair.b.pd.buffers(32, 100).unwrap();
        // The first poll after a QP is made reads its note.
        assert!(pair.a.cq.poll().unwrap().is_none() && pair.b.cq.poll().unwrap().is_none());

        for count in [1, 16, 16, 16, 1] {
            // Held, the model does nothing at a doorbell, so its own allocations stay out.
            pair.a.slot.hold();
            let posting = calls_in(|| {
                let (mut sends, mut receives) = (a.batch(), b.receive_batch());
                for id in 0..count {
                    (0..2).for_each(|_| receives.receive(theirs.pop().unwrap(), id).unwrap());
                    let (target, quiet) = (region.remote(), Request::new(id).signalled(false));
                    sends.write(ours.pop().unwrap(), target, quiet).unwrap();
                    sends.fetch_add(ours.pop().unwrap(), target, 1, id).unwrap();
                    sends.send(Inline(&[1; 100]), id).unwrap();
                    sends.send(ours.pop().unwrap(), id).unwrap();
                }
                receives.submit();
                sends.submit();
            });
            pair.a.slot.release();
            pair.fabric.run_for(std::time::Duration::from_millis(1));

            let polling = calls_in(|| {
                for (cq, pool, completions) in [
                    (&mut pair.a.cq, &mut ours, 4 * count),
                    (&mut pair.b.cq, &mut theirs, 2 * count),
                ] {
                    for _ in 0..completions {
                        let done = cq.poll().unwrap().unwrap();
                        assert_eq!(done.status, Status::Success);
                        pool.extend(done.buffer);
                    }
                    assert!(cq.poll().unwrap().is_none());
                }
            });
            assert_eq!((posting, polling), (0, 0));
        }
    });
}
