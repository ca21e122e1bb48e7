//! Gathers work for a GPU into *stretches*, each of which one thread enqueues, or replays, in one go.
//!
//! A stretch has kernels that only enqueue, their uploads, the arithmetic on shapes and indices between
//! them, and at the end of a graph its downloads. Any other step is a *barrier*. Steps share a stretch if
//! they depend on the same first and the same last barrier. Along a path those only move outwards, so
//! stretches cannot wait for each other in a cycle.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::span::Span;
use super::{Action, HostWork, Plan, Step};
use crate::device::Gpu;

/// The steps are neighbours in their plan, and make up one segment.
pub(crate) struct Stretch {
    pub(crate) gpu: Arc<Gpu>,
    steps: Range<usize>,
    spans: Mutex<Option<Arc<[Arc<Span>]>>>,
}

impl Stretch {
    pub(super) fn steps(&self) -> Range<usize> {
        self.steps.clone()
    }

    /// The parts that can be recorded, in order.
    pub(crate) fn spans(&self, plan: &Plan) -> Arc<[Arc<Span>]> {
        let cut = || {
            let steps: Vec<_> = self.steps().collect();
            let can_be_recorded = |&at: &usize| plan.steps[at].can_be_recorded();
            let parts = steps.split(|at| !can_be_recorded(at)).filter(|part| !part.is_empty());
            parts.map(|part| Span::new(plan, &self.gpu, part[0]..part[0] + part.len())).collect()
        };
        self.spans.lock().get_or_insert_with(cut).clone()
    }

    /// For when a kernel has shown that it cannot be recorded.
    pub(crate) fn cut_again(&self) {
        let outdated = self.spans.lock().take();
        drop(outdated);
    }
}

impl Step {
    pub(crate) fn can_be_recorded(&self) -> bool {
        self.host_work != Some(HostWork::Indices)
            && self.kernel().is_none_or(|kernel| kernel.can_be_recorded())
    }

    /// The GPU that it only enqueues work for.
    fn enqueues_for(&self) -> Option<&Arc<Gpu>> {
        match &self.action {
            Action::Upload(gpu) => Some(gpu),
            Action::Call(kernel, _) => kernel.gpu().filter(|_| kernel.can_be_recorded()),
            _ => None,
        }
    }
}

/// The last and the first barrier that a step depends on, so that an earlier stretch has a lesser one.
type Key = Option<(usize, Reverse<usize>)>;

/// Puts the steps of each stretch side by side, keeping every step after those that it needs.
pub(super) fn gather(steps: &mut Vec<Step>, needs: &[Vec<usize>]) -> Vec<Arc<Stretch>> {
    let Some(gpu) = steps.iter().find_map(Step::enqueues_for).cloned() else { return vec![] };
    let is_on_gpu = |step: &Step| step.enqueues_for().is_some_and(|it| Arc::ptr_eq(it, &gpu));
    let mut is_member: Vec<_> =
        steps.iter().map(|step| is_on_gpu(step) || step.host_work.is_some()).collect();
    let keys = keys(&is_member, needs);

    let mut readers = vec![vec![]; steps.len()];
    (0..steps.len()).for_each(|at| needs[at].iter().for_each(|&need| readers[need].push(at)));
    let is_last_download = |at: usize| {
        matches!(steps[at].action, Action::Download(_))
            && readers[at].is_empty()
            && matches!(needs[at][..], [need] if is_member[need])
    };
    let (mut has_gpu_work, mut is_awaited) = (HashSet::new(), HashSet::new());
    for at in (0..steps.len()).filter(|&at| is_member[at]) {
        let is_inside = |&it: &usize| is_last_download(it) || is_member[it] && keys[it] == keys[at];
        has_gpu_work.extend(is_on_gpu(&steps[at]).then_some(keys[at]));
        is_awaited.extend((!readers[at].iter().all(is_inside)).then_some(keys[at]));
    }
    // A stretch ends only once its downloads have, so it takes them only if nothing waits for it.
    let joins = |&at: &usize| is_last_download(at) && !is_awaited.contains(&keys[at]);
    let downloads: HashSet<_> = (0..steps.len()).filter(joins).collect();
    downloads.iter().for_each(|&at| is_member[at] = true);

    // Indices from the host come first if they can, since a recording cannot go on past them.
    let (mut follows_gpu, mut is_early) = (vec![false; steps.len()], vec![false; steps.len()]);
    let within = |at: usize| {
        let (is_member, keys) = (&is_member, &keys);
        needs[at].iter().copied().filter(move |&need| is_member[need] && keys[need] == keys[at])
    };
    for at in (0..steps.len()).filter(|&at| is_member[at]) {
        follows_gpu[at] = steps[at].host_work.is_none() || within(at).any(|it| follows_gpu[it]);
    }
    for at in (0..steps.len()).rev().filter(|&at| is_member[at]) {
        is_early[at] |= steps[at].host_work == Some(HostWork::Indices) && !follows_gpu[at];
        within(at).for_each(|need| is_early[need] |= is_early[at]);
    }

    let place = |at: usize| match is_member[at] {
        true => {
            (keys[at].map(|key| key.0), Some((keys[at], downloads.contains(&at), !is_early[at])))
        }
        false => (Some(at), None),
    };
    let mut placed: Vec<_> = (0..needs.len()).map(place).zip(steps.drain(..)).collect();
    placed.sort_by_key(|&(place, _)| place);
    let mut stretches = HashMap::<Key, Range<usize>>::new();
    for (at, ((_, member), step)) in placed.into_iter().enumerate() {
        if let Some((key, ..)) = member.filter(|(key, ..)| has_gpu_work.contains(key)) {
            stretches.entry(key).or_insert(at..at).end = at + 1;
        }
        steps.push(step);
    }
    let stretch = |steps| Arc::new(Stretch { gpu: gpu.clone(), steps, spans: Mutex::default() });
    stretches.into_values().map(stretch).collect()
}

fn keys(is_member: &[bool], needs: &[Vec<usize>]) -> Vec<Key> {
    let mut keys = Vec::<Key>::new();
    for needs in needs {
        let own = needs.iter().filter(|&&it| !is_member[it]).map(|&it| (it, Reverse(it)));
        let all = own.chain(needs.iter().filter_map(|&need| keys[need]));
        let key = all.reduce(|a, b| (a.0.max(b.0), a.1.max(b.1)));
        keys.push(key);
    }
    keys
}
