//! The threads and the instruction set that a CPU routine may use.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use opweave_plugin::{Call, Cancellation, Element, Result};
use smallvec::SmallVec;

use super::parts::Parts;
use crate::simd::Level;

/// The least work that is worth handing to another thread: about 4 µs, in units of one vectorised
/// addition's share for one element.
const LEAST_WORK: usize = 32 * 1024;

/// The most work between two checks for a cancellation: about a millisecond.
pub(crate) const MOST_UNCHECKED: usize = 256 * LEAST_WORK;

/// Several tasks for each thread let the others make up for one that starts late.
const TASKS_PER_THREAD: usize = 4;

type TaskWithRoom<'a, T, R> = dyn Fn(usize, &mut [T], &mut [R]) -> Result<()> + Sync + 'a;
type IndexWithRoom<'a, R> = dyn Fn(usize, &mut [R]) -> Result<()> + Sync + 'a;
type Job<'a, T, R> = dyn Fn(Cpu<'_>, usize, &mut [T], &mut [R]) -> Result<()> + Sync + 'a;

/// What a routine may use of the machine.
#[derive(Clone, Copy)]
pub(crate) struct Cpu<'a> {
    /// The SIMD instructions to use.
    pub(crate) level: Level,
    threads: usize,
    /// Without a call, work is still divided for `threads`, but runs on this one.
    call: Option<&'a Call<'a>>,
    cancellation: Option<Cancellation<'a>>,
}

/// The part of a [`Cpu`] that can go to another thread.
#[derive(Clone, Copy)]
pub(crate) struct Core<'a> {
    level: Level,
    cancellation: Option<Cancellation<'a>>,
}

impl<'a> Core<'a> {
    /// What a task may use: its own thread, and no further memory.
    pub(crate) fn alone(self) -> Cpu<'a> {
        Cpu { level: self.level, threads: 1, call: None, cancellation: self.cancellation }
    }

    /// Fails once the run has been cancelled.
    pub(crate) fn check(self) -> Result<()> {
        self.cancellation.map_or(Ok(()), Cancellation::check)
    }
}

impl<'a> Cpu<'a> {
    pub(crate) fn of(call: &'a Call<'a>) -> Self {
        let cancellation = Some(call.cancellation());
        Self { level: Level::new(), threads: call.thread_budget(), call: Some(call), cancellation }
    }

    #[cfg(test)]
    pub(crate) fn pretend(level: Level, threads: usize) -> Self {
        Self { level, threads, call: None, cancellation: None }
    }

    pub(crate) fn core(self) -> Core<'a> {
        Core { level: self.level, cancellation: self.cancellation }
    }

    /// Working memory with arbitrary values, which lives until the call ends.
    pub(crate) fn scratch<T: Element>(self, len: usize) -> Result<&'a mut [T]> {
        #[cfg(test)]
        if self.call.is_none() {
            return Ok(super::testing::junk(len));
        }
        self.call.expect("tasks are given their memory").scratch(len)
    }

    /// Into how many tasks to divide this much work, in the units of [`LEAST_WORK`].
    pub(crate) fn tasks_for(self, work: usize) -> usize {
        match (work / LEAST_WORK).min(self.threads * TASKS_PER_THREAD) {
            tasks if tasks < 2 || self.threads == 1 => 1,
            tasks if tasks > self.threads => tasks - tasks % self.threads,
            tasks => tasks,
        }
    }

    /// How many threads this much work can keep busy.
    pub(crate) fn threads_for(self, work: usize) -> usize {
        self.tasks_for(work).min(self.threads)
    }

    /// Calls `task` with each index below `count`, in parallel. The error is that of the lowest index.
    ///
    /// Each thread starts on a range of its own, and helps with the others when that is done. So it
    /// mostly gets the same part of each tensor from one operator to the next, and finds it in its cache.
    pub(crate) fn for_each(
        self,
        count: usize,
        task: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()> {
        #[repr(align(128))]
        struct Next(AtomicUsize);

        let Some(call) = self.call.filter(|_| count > 1 && self.threads > 1) else {
            return (0..count).try_for_each(task);
        };
        if count <= self.threads {
            return call.parallel_for(count, task);
        }
        let threads = self.threads;
        let next: SmallVec<[_; 4]> =
            (0..threads).map(|range| Next(share(count, threads, range).start.into())).collect();
        let (end, failure) = (AtomicUsize::new(count), Mutex::new(None));
        call.parallel_for(threads, |own| {
            for range in (own..threads).chain(0..own) {
                let (next, last) = (&next[range].0, share(count, threads, range).end);
                while let Some(index) =
                    Some(next.fetch_add(1, Relaxed)).filter(|&it| it < last.min(end.load(Relaxed)))
                {
                    if let Err(error) = task(index) {
                        let mut failure = failure.lock().expect("nothing panics under the lock");
                        if end.fetch_min(index, Relaxed) > index {
                            *failure = Some(error);
                        }
                    }
                }
            }
            Ok(())
        })?;
        failure.into_inner().expect("nothing panics under the lock").map_or(Ok(()), Err)
    }

    /// Calls `task` with the start and the elements of pieces that cover `data`, in parallel if
    /// `cost` for each element makes it worthwhile. Each piece starts at a multiple of `unit`.
    pub(crate) fn split<T: Send>(
        self,
        data: &mut [T],
        unit: usize,
        cost: usize,
        task: &(dyn Fn(usize, &mut [T]) -> Result<()> + Sync),
    ) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let work = data.len().saturating_mul(cost);
        if work < LEAST_WORK {
            return task(0, data);
        }
        let len = self.piece_len(data.len(), unit, cost);
        let (core, is_long) = (self.core(), work > MOST_UNCHECKED);
        let task = |index, piece: &mut [T]| match is_long {
            true => core.check().and_then(|()| task(index * len, piece)),
            false => task(index * len, piece),
        };
        let (all, data) = (data.len(), Parts::new(data));
        self.for_each(all.div_ceil(len), &|index| {
            // SAFETY: each index is given once, and has elements of its own.
            task(index, unsafe { data.slice(index * len, len.min(all - index * len)) })
        })
    }

    fn piece_len(self, len: usize, unit: usize, cost: usize) -> usize {
        let work = len.saturating_mul(cost);
        len.div_ceil(self.tasks_for(work).max(work / MOST_UNCHECKED)).next_multiple_of(unit)
    }

    /// Like [`split`](Self::split), and lends each task `room` elements of working memory.
    pub(crate) fn split_with<T: Send, R: Element>(
        self,
        data: &mut [T],
        unit: usize,
        cost: usize,
        room: usize,
        task: &TaskWithRoom<'_, T, R>,
    ) -> Result<()> {
        let pieces = data.len().div_ceil(self.piece_len(data.len(), unit, cost).max(1));
        let rooms = Rooms::new(self, pieces, room)?;
        self.split(data, unit, cost, &|start, piece| rooms.lend(|room| task(start, piece, room)))
    }

    /// Like [`for_each`](Self::for_each), and lends each task `room` elements of working memory.
    /// If `threads` is 1, all run on this thread.
    pub(crate) fn for_each_with<R: Element>(
        self,
        count: usize,
        threads: usize,
        room: usize,
        task: &IndexWithRoom<'_, R>,
    ) -> Result<()> {
        let tasks = if threads == 1 { 1 } else { count };
        let (rooms, core) = (Rooms::new(self, tasks, room)?, self.core());
        let task = |index, room: &mut [R]| core.check().and_then(|()| task(index, room));
        self.for_each(tasks, &|first| {
            rooms.lend(|room| share(count, tasks, first).try_for_each(|index| task(index, room)))
        })
    }

    /// Calls `job` with the index and the elements of each `unit` of `data`, and `room` elements
    /// of working memory. Many jobs get a thread each; a few get all threads in turn.
    pub(crate) fn each_with<T: Send, R: Element>(
        self,
        data: &mut [T],
        unit: usize,
        cost: usize,
        room: usize,
        job: &Job<'_, T, R>,
    ) -> Result<()> {
        let each = |cpu: Cpu<'_>, start: usize, data: &mut [T], room: &mut [R]| {
            let mut units = (start / unit..).zip(data.chunks_exact_mut(unit));
            units.try_for_each(|(index, data)| job(cpu, index, data, room))
        };
        let (core, jobs) = (self.core(), data.len() / unit);
        if jobs < self.threads * TASKS_PER_THREAD {
            return each(self, 0, data, self.scratch(room)?);
        }
        self.split_with(data, unit, cost, room, &|start, data, room| {
            each(core.alone(), start, data, room)
        })
    }
}

/// Working memory for each of the tasks that run at a time.
struct Rooms<'a, R>(Mutex<SmallVec<[&'a mut [R]; 4]>>);

impl<'a, R: Element> Rooms<'a, R> {
    fn new(cpu: Cpu<'a>, tasks: usize, len: usize) -> Result<Self> {
        let rooms = (0..tasks.min(cpu.threads)).map(|_| cpu.scratch(len));
        Ok(Self(Mutex::new(rooms.collect::<Result<_>>()?)))
    }

    fn lend(&self, task: impl FnOnce(&mut [R]) -> Result<()>) -> Result<()> {
        let free = || self.0.lock().expect("nothing panics under the lock");
        let room = free().pop().expect("the budget bounds the tasks that run at a time");
        let result = task(room);
        free().push(room);
        result
    }
}

/// One of `parts` nearly equal parts of `0..len`.
#[inline]
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
