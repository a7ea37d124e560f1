//! The instructions that the driver spends on a request, as callgrind counts them.

use std::hint::black_box;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use uhca::model::{self, CardSpec, Fabric, Slot};
use uhca::{Access, Buffer, Completion, Cq, Mr, Options, Qp, QpOptions, Request, Status};

use crate::{Figure, Target, stdout_of};

const REQUESTS: usize = 1024;
const MESSAGE_BYTES: usize = 64;
const ID: u64 = 7;

/// The order in which [`Rig::round`] calls [`counted`].
const STEPS: [&str; 4] = [
    "post_send",
    "poll of a send",
    "post_recv",
    "poll of a receive",
];
/// Each batch size, with libmlx4's count for each step (rdma-core 691953d8d, `-O2`).
const LIBMLX4: [(usize, [u16; 4]); 2] = [(1, [211, 155, 103, 155]), (16, [149, 115, 56, 115])];

pub fn count(card: &'static str) -> Result<Vec<Figure>> {
    let folder = tempfile::tempdir()?;
    stdout_of(
        Command::new("valgrind")
            .current_dir(&folder)
            .args(["--quiet", "--tool=callgrind", "--callgrind-out-file=counts"])
            // Counting is on inside the first function, and off again inside the second.
            .arg(format!("--toggle-collect={COUNTED}"))
            .arg(format!("--toggle-collect={MODEL_ENTRY}"))
            .arg(format!("--zero-before={COUNTED}"))
            .arg(format!("--dump-after={COUNTED}"))
            .arg(env::current_exe()?)
            .args(["exercise", card]),
    )?;

    let steps = LIBMLX4.into_iter().flat_map(|(batch, counts)| {
        let name = move |step| format!("{step}, batch {batch}");
        STEPS.map(name).into_iter().zip(counts)
    });
    let figure = |(dump, (name, libmlx4)): (u8, (String, u16))| {
        let dump = fs::read_to_string(folder.path().join(format!("counts.{dump}")));
        let total = total(&dump.with_context(|| format!("callgrind did not count {name}"))?)?;
        Ok(Figure {
            card,
            name,
            value: total as f64 / REQUESTS as f64,
            unit: "instructions",
            target: Some(Target::Below(libmlx4.into())),
        })
    };
    (1..).zip(steps).map(figure).collect()
}

const COUNTED: &str = "targets::instructions::counted";
const MODEL_ENTRY: &str = "uhca::pci::bar::Callee::write";

fn total(dump: &str) -> Result<usize> {
    let total = dump.lines().find_map(|line| line.strip_prefix("totals:"));
    let total = total.context("callgrind gave no total")?.trim().parse()?;
    ensure!(total > REQUESTS, "callgrind counted next to nothing");
    Ok(total)
}

/// Callgrind knows this by its name.
#[inline(never)]
fn counted(step: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(black_box(step)())
}

pub fn exercise(card: &str) -> Result<()> {
    // Stepped, the model has no thread that could run while we count.
    let fabric = Fabric::stepped();
    let mut rig = Rig::new(fabric.add_card(CardSpec::named(card).context("no such card")?))?;
    // The first poll of a CQ also learns of its QPs.
    rig.round(1, |step| step())?;
    for (batch, _) in LIBMLX4 {
        rig.round(batch, counted)?;
    }
    ensure!(
        fabric.broken_rules().is_empty(),
        "{:?}",
        fabric.broken_rules()
    );
    Ok(())
}

/// Two connected QPs on one card.
struct Rig {
    slot: Slot,
    cq: Cq,
    near: Qp,
    far: Qp,
    target: Mr,
    /// Empty places are those of posted buffers.
    buffers: Vec<Option<Buffer>>,
}

type Runner = fn(&mut dyn FnMut() -> Result<()>) -> Result<()>;

impl Rig {
    fn new(slot: Slot) -> Result<Self> {
        let device = model::open(&slot, &Options::default())?;
        let (pd, depth) = (device.create_pd()?, 2 * REQUESTS as u32);
        let cq = device.create_cq(2 * depth)?;
        let options = QpOptions::default().send_depth(depth).receive_depth(depth);
        let mut near: Qp = pd.create_qp(&cq, &cq, &options)?;
        let mut far: Qp = pd.create_qp(&cq, &cq, &options)?;
        near.connect(&far.endpoint()?)?;
        far.connect(&near.endpoint()?)?;
        Ok(Self {
            slot,
            cq,
            near,
            far,
            target: pd.region(MESSAGE_BYTES, Access::REMOTE_WRITE)?,
            buffers: pd
                .buffers(REQUESTS, MESSAGE_BYTES)?
                .into_iter()
                .map(Some)
                .collect(),
        })
    }

    /// Takes every buffer through each of [`STEPS`].
    fn round(&mut self, batch: usize, run: Runner) -> Result<()> {
        self.slot.hold();
        let before = self.slot.counters().packets_sent;
        run(&mut || self.post_writes(batch))?;
        ensure!(
            self.slot.counters().packets_sent == before,
            "the held card ran"
        );
        self.slot.release();
        self.settle();
        run(&mut || self.poll(batch))?;

        run(&mut || self.post_receives(batch))?;
        self.send_to_each_receive()?;
        run(&mut || self.poll(batch))?;
        self.cq.wait(Duration::from_secs(1))?.ok()?;
        ensure!(
            self.buffers.iter().all(Option::is_some),
            "a buffer did not come back"
        );
        Ok(())
    }

    // These loops are counted too, so they do no more than any caller must. Each batch goes
    // through `black_box`, so that none can reuse what the one before it loaded.

    #[inline(never)]
    fn post_writes(&mut self, size: usize) -> Result<()> {
        let target = self.target.remote();
        for places in self.buffers.chunks_exact_mut(size) {
            let mut batch = black_box(&mut self.near).batch();
            for place in places {
                let Some(buffer) = place.take() else { break };
                batch.write(buffer, target, ID)?;
            }
            batch.submit();
        }
        Ok(())
    }

    #[inline(never)]
    fn post_receives(&mut self, size: usize) -> Result<()> {
        for places in self.buffers.chunks_exact_mut(size) {
            let mut batch = black_box(&mut self.far).receive_batch();
            for place in places {
                let Some(buffer) = place.take() else { break };
                batch.receive(buffer, ID)?;
            }
            batch.submit();
        }
        Ok(())
    }

    #[inline(never)]
    fn poll(&mut self, size: usize) -> Result<()> {
        for places in self.buffers.chunks_exact_mut(size) {
            let cq = black_box(&mut self.cq);
            for place in places {
                let polled = cq.poll();
                // Every field must be worked out and stored, as those of an `ibv_wc` are.
                black_box(&polled);
                match polled {
                    Ok(Some(Completion {
                        status: Status::Success,
                        buffer,
                        ..
                    })) => *place = buffer,
                    other => bail!("a poll gave {other:?}"),
                }
            }
        }
        Ok(())
    }

    /// Only the last send is signalled, so its completion follows those of all the receives.
    fn send_to_each_receive(&mut self) -> Result<()> {
        let (message, mut batch) = (self.target.span(..)?, self.near.batch());
        for left in (0..REQUESTS).rev() {
            batch.send(message, Request::new(ID).signalled(left == 0))?;
        }
        batch.submit();
        self.settle();
        Ok(())
    }

    /// Lets the card finish, so that no counted poll finds nothing and runs the model.
    fn settle(&self) {
        self.slot.sleep(Duration::from_millis(100));
    }
}
