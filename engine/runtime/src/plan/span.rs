//! A *span* is a part of a [stretch](super::stretch) that can be recorded, with its recordings.
//!
//! What its steps do follows from the shapes of its inputs, and from the elements of those that it reads
//! on the host. Those make up the *signature* of a run. One that keeps coming is recorded.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Action, Plan, Source, ValueId};
use crate::device::{COMPUTE_STREAMS, Gpu, Recording};
use crate::operator::host::Kernel;
use crate::tensor::Tensor;
use crate::tensor::memory::Hoard;

/// A signature is recorded when it comes for this time.
const SIGHTINGS: i32 = 3;
/// After a recording has been refused, this many more must pass.
const PAUSE: i32 = 1000;
/// The most signatures that are counted, and the most recordings.
const MOST_COUNTED: usize = 1024;
const MOST_RECORDINGS: usize = 64;
/// The recordings may hold this part of the device's memory.
const SHARE_OF_MEMORY: usize = 8;
/// One gives way to another only after this many runs without it, so that many shapes do not churn.
const STALE_AFTER: u64 = 256;

pub(crate) struct Span {
    pub(crate) steps: Range<usize>,
    pub(crate) inputs: Vec<Input>,
    /// The slots that it fills for others, and how often those read each.
    pub(crate) outputs: Vec<(ValueId, u32)>,
    /// The steps that a recording calls: all but the uploads of inputs, and the downloads.
    pub(crate) recorded: Vec<usize>,
    pub(crate) downloads: Vec<usize>,
    budget: usize,
    shelf: Mutex<Shelf>,
}

/// A slot that others fill.
#[derive(Default)]
pub(crate) struct Input {
    pub(crate) slot: ValueId,
    pub(crate) reads: u32,
    pub(crate) is_read_on_host: bool,
    /// The slot from which kernels read it on the device: this one, or that of its upload.
    pub(crate) on_device: Option<ValueId>,
}

/// A recording, with all that it relies on.
pub(crate) struct Replay {
    /// First, since dropping it waits for its work.
    pub(crate) recording: Recording,
    /// For each of the span's outputs: the tensor, if it is on the host.
    pub(crate) on_host: Vec<Option<Tensor>>,
    pub(crate) _kernels: Vec<Arc<Kernel>>,
    pub(crate) _constants: Vec<Source>,
}

#[derive(Default)]
struct Shelf {
    hasher: RandomState,
    sightings: HashMap<u64, i32>,
    kept: Vec<Kept>,
    runs: u64,
}

struct Kept {
    signature: Vec<u8>,
    replay: Arc<Replay>,
    last_run: u64,
}

/// What to do in a run.
pub(crate) enum Choice {
    Replay(Arc<Replay>),
    Record,
    Call,
}

impl Span {
    pub(super) fn new(plan: &Plan, gpu: &Gpu, steps: Range<usize>) -> Arc<Self> {
        let (mut inputs, mut filled) = (BTreeMap::<_, Input>::new(), BTreeMap::new());
        let (mut recorded, mut downloads) = (vec![], vec![]);
        for at in steps.clone() {
            let (step, mut is_recorded) = (&plan.steps[at], true);
            for (position, source) in step.inputs.iter().enumerate() {
                let &Source::Slot(slot) = source else { continue };
                if let Some(reads_left) = filled.get_mut(&slot) {
                    *reads_left -= 1;
                    continue;
                }
                let input = inputs.entry(slot).or_insert(Input { slot, ..Input::default() });
                input.reads += 1;
                match &step.action {
                    _ if step.reads_only_the_shape(position) => {}
                    Action::Call(kernel, _)
                        if kernel.is_on_host(kernel.operator.input(position)) =>
                    {
                        input.is_read_on_host = true;
                    }
                    Action::Upload(_) => {
                        (input.on_device, is_recorded) = (Some(step.outputs[0]), false)
                    }
                    _ => input.on_device = Some(slot),
                }
            }
            if let Action::Download(_) = step.action {
                downloads.push(at);
                continue;
            }
            recorded.extend(is_recorded.then_some(at));
            filled.extend(step.outputs.iter().map(|&slot| (slot, plan.reads[slot])));
        }
        let span = Arc::new(Self {
            steps,
            inputs: inputs.into_values().collect(),
            outputs: filled.into_iter().filter(|&(_, reads_left)| reads_left > 0).collect(),
            recorded,
            downloads,
            budget: gpu.capacity() / SHARE_OF_MEMORY,
            shelf: Mutex::default(),
        });
        gpu.add_hoard(Arc::downgrade(&span) as _);
        span
    }

    /// Runs overlap on the device only if each has a recording of its own, so a signature gets
    /// another while all that it has are busy.
    pub(crate) fn choose(&self, signature: &[u8]) -> Choice {
        let shelf = &mut *self.shelf.lock();
        shelf.runs += 1;
        let (runs, has_room) = (shelf.runs, shelf.has_room(self.budget));
        let mut own: Vec<_> =
            shelf.kept.iter_mut().filter(|it| it.signature == signature).collect();
        let is_idle =
            |it: &&mut Kept| Arc::strong_count(&it.replay) == 1 && it.replay.recording.is_idle();
        let idle = own.iter().position(is_idle);
        if idle.is_none() && own.len() < COMPUTE_STREAMS {
            if shelf.sightings.len() >= MOST_COUNTED {
                shelf.sightings.clear();
            }
            let sightings = shelf.sightings.entry(shelf.hasher.hash_one(signature)).or_default();
            *sightings = (*sightings + 1).min(SIGHTINGS);
            if *sightings == SIGHTINGS && has_room {
                *sightings = 0;
                return Choice::Record;
            }
        }
        let oldest = || (0..own.len()).min_by_key(|&at| own[at].last_run);
        let Some(chosen) = idle.or_else(oldest) else { return Choice::Call };
        own[chosen].last_run = runs;
        Choice::Replay(own[chosen].replay.clone())
    }

    /// Takes a new recording, or for `None` notes that none could be made. Returns it if it is kept.
    pub(crate) fn keep(&self, signature: Vec<u8>, replay: Option<Replay>) -> Option<Arc<Replay>> {
        let (mut evicted, replay) = (vec![], replay.map(Arc::new));
        let shelf = &mut *self.shelf.lock();
        if let Some(replay) = &replay {
            let room = self.budget.checked_sub(replay.recording.bytes());
            let fits = |shelf: &Shelf| room.is_some_and(|room| shelf.fits_in(room));
            while let Some(stale) = shelf.stalest().filter(|_| room.is_some() && !fits(shelf)) {
                evicted.push(shelf.kept.swap_remove(stale));
            }
            if fits(shelf) {
                shelf.kept.push(Kept { signature, replay: replay.clone(), last_run: shelf.runs });
                return Some(replay.clone());
            }
        }
        shelf.sightings.insert(shelf.hasher.hash_one(signature), -PAUSE);
        None
    }
}

impl Shelf {
    /// Whether the recordings take at most this many bytes, and there may be one more.
    fn fits_in(&self, bytes: usize) -> bool {
        let sizes = self.kept.iter().map(|it| it.replay.recording.bytes());
        self.kept.len() < MOST_RECORDINGS && sizes.sum::<usize>() <= bytes
    }

    fn has_room(&self, budget: usize) -> bool {
        self.fits_in(budget) || self.stalest().is_some()
    }

    fn stalest(&self) -> Option<usize> {
        let oldest = (0..self.kept.len()).min_by_key(|&at| self.kept[at].last_run);
        oldest.filter(|&at| self.runs - self.kept[at].last_run >= STALE_AFTER)
    }
}

impl Hoard for Span {
    fn give_up(&self) {
        let mut shelf = self.shelf.lock();
        let kept = std::mem::take(&mut shelf.kept);
        for Kept { signature, .. } in &kept {
            let hash = shelf.hasher.hash_one(signature);
            shelf.sightings.insert(hash, -PAUSE);
        }
        drop(shelf);
    }
}
