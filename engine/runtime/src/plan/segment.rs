//! Groups steps into segments, each of which the scheduler runs as one operation.
//!
//! First each step joins a *chain*: a sequence on one pool in which every step needs the one before
//! it, so that running it in order loses nothing. Light steps, which gain nothing from overlap,
//! may join without that need, and so do predictable steps [in line](line_up) with one that uses every thread.
//! Then the chains are cut wherever one must wait for another, and between different blocking operators,
//! each of which has its own share of the pool.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use opweave_scheduler::Group;

use super::{Segment, Source, Step, Stretch};

/// What segmenting needs to know of a step.
struct Task {
    /// The earlier steps whose outputs it reads.
    needs: Vec<usize>,
    may_block: bool,
    group: Group,
    is_light: bool,
    stands_alone: bool,
    /// Whether it is a predictable operator on the CPU, which waits for nothing.
    only_computes: bool,
    fills_the_pool: bool,
}

struct Chain {
    last: usize,
    last_heavy: usize,
    /// The last step that waits for another chain.
    last_join: usize,
    /// For other chains: the latest of their steps that this one has waited for.
    has_waited_for: HashMap<usize, usize>,
}

pub(super) fn segments(
    steps: &[Step],
    mut needs: Vec<Vec<usize>>,
    mut stretches: Vec<Arc<Stretch>>,
) -> Vec<Segment> {
    hold_back(steps, &mut needs);
    stretches.sort_by_key(|stretch| Reverse(stretch.steps().start));
    // A stretch is one task. For each task, its first step and its stretch.
    let (mut tasks, mut starts, mut task_of) = (vec![], vec![], Vec::<usize>::new());
    while let Some(step) = steps.get(task_of.len()) {
        let first = task_of.len();
        let stretch = stretches.pop_if(|stretch| stretch.steps().start == first);
        let own = stretch.as_ref().map_or(first..first + 1, |stretch| stretch.steps());
        let earlier = needs[own.clone()].iter().flatten().filter(|&&need| need < first);
        tasks.push(Task {
            needs: earlier.map(|&need| task_of[need]).collect(),
            may_block: step.may_block(),
            group: step.group,
            is_light: step.is_light && stretch.is_none(),
            stands_alone: step.stands_alone() || stretch.is_some(),
            only_computes: step.only_computes() && stretch.is_none(),
            fills_the_pool: step.fills_the_pool && stretch.is_none(),
        });
        task_of.resize(own.end, starts.len());
        starts.push((first, stretch));
    }
    let mut segments = group(tasks);
    for segment in &mut segments {
        segment.stretch = starts[segment.steps[0]].1.take();
        match &segment.stretch {
            Some(stretch) => segment.steps = stretch.steps().collect(),
            None => segment.steps.iter_mut().for_each(|task| *task = starts[*task].0),
        }
    }
    segments
}

/// Has a step that computes from constants alone wait for the last other input of its first reader.
/// Otherwise a run could begin by dequantising all of its weights.
fn hold_back(steps: &[Step], needs: &mut [Vec<usize>]) {
    let (mut is_fixed, mut first_reader) = (vec![false; steps.len()], vec![None; steps.len()]);
    for (at, step) in steps.iter().enumerate() {
        let slots = step.inputs.iter().filter(|input| matches!(input, Source::Slot(_))).count();
        is_fixed[at] = step.only_computes()
            && slots == needs[at].len()
            && needs[at].iter().all(|&need| is_fixed[need]);
        needs[at].iter().for_each(|&need| _ = first_reader[need].get_or_insert(at));
    }
    for at in (0..steps.len()).rev().filter(|&at| is_fixed[at] && !steps[at].is_light) {
        let theirs = first_reader[at].iter().flat_map(|&reader| &needs[reader]).copied();
        let latest = theirs.filter(|&need| need < at && !is_fixed[need]).max();
        needs[at].extend(latest);
    }
}

/// Makes the steps of each region that has a pool-filling one run in their order.
///
/// A *region* is steps that only compute, and that lie between the same other steps, none of which a
/// line therefore delays. Beside large multiplications, its branches gain little from overlap. They cost much:
/// the run moves to whichever thread ends one last, and each move wakes another, often on a busy core.
///
/// Returns the step at which each one's region ends.
fn line_up(tasks: &mut [Task]) -> Vec<Option<usize>> {
    let mut readers = vec![vec![]; tasks.len()];
    for (at, task) in tasks.iter().enumerate() {
        task.needs.iter().for_each(|&need| readers[need].push(at));
    }
    let starts = borders(tasks, 0..tasks.len(), |at| &tasks[at].needs);
    let ends = borders(tasks, (0..tasks.len()).rev(), |at| &readers[at]);
    let region = |at: usize| (starts[at], ends[at]);
    let lined: HashSet<_> =
        (0..tasks.len()).filter(|&at| tasks[at].fills_the_pool).map(region).collect();
    let mut last = HashMap::new();
    for (at, task) in tasks.iter_mut().enumerate() {
        if task.only_computes && lined.contains(&region(at)) {
            task.needs.extend(last.insert(region(at), at));
        }
    }
    ends
}

/// For each step, the nearest in one direction that does more than compute, or at which the paths to
/// several such steps part. `order` visits a step after its `neighbours`.
fn borders<'t>(
    tasks: &[Task],
    order: impl Iterator<Item = usize>,
    neighbours: impl Fn(usize) -> &'t [usize],
) -> Vec<Option<usize>> {
    let mut borders = vec![None; tasks.len()];
    for at in order {
        let mut theirs = neighbours(at).iter().filter_map(|&neighbour| borders[neighbour]);
        let first = theirs.next();
        let is_inside = tasks[at].only_computes && theirs.all(|other| Some(other) == first);
        borders[at] = if is_inside { first } else { Some(at) };
    }
    borders
}

fn group(mut tasks: Vec<Task>) -> Vec<Segment> {
    let ends = line_up(&mut tasks);
    let (mut chains, mut chain_of) = (Vec::<Chain>::new(), Vec::<usize>::new());
    // For each step: the one before it in its chain, and those of other chains that it waits for.
    let mut links: Vec<(Option<usize>, Vec<usize>)> = Vec::new();
    let mut is_awaited = vec![false; tasks.len()];
    tasks.iter_mut().for_each(|task| task.needs.sort_unstable_by(|a, b| b.cmp(a)));

    for (at, task) in tasks.iter().enumerate() {
        let has_ended_in = |chain: usize, step: usize| {
            chain_of[step] == chain
                || chains[chain].has_waited_for.get(&chain_of[step]) >= Some(&step)
        };
        let mut candidates =
            task.needs.iter().filter(|&&need| tasks[need].may_block == task.may_block);
        // A light step must neither make its chain wait, nor be made to wait for what it does not need.
        let rides_on = task.needs.first().filter(|&&need| {
            let (chain, heavy) = (chain_of[need], chains[chain_of[need]].last_heavy);
            // Behind a heavy step, it holds back only those that wait for that step anyway.
            let delays_none = need >= heavy || ends[at].is_none() || ends[at] == ends[heavy];
            task.is_light
                && delays_none
                && !tasks[need].may_block
                && need >= chains[chain].last_join
                && task.needs.iter().all(|&other| has_ended_in(chain, other))
        });
        let joins = rides_on
            .or_else(|| candidates.find(|&&need| need >= chains[chain_of[need]].last_heavy));
        let (is_rider, joined) = (rides_on.is_some(), joins.map(|&need| chain_of[need]));

        let number = joined.unwrap_or_else(|| {
            chains.push(Chain {
                last: at,
                last_heavy: at,
                last_join: at,
                has_waited_for: HashMap::new(),
            });
            chains.len() - 1
        });
        let (chain, mut waits) = (&mut chains[number], Vec::new());
        for &need in task.needs.iter().filter(|&&need| chain_of[need] != number) {
            if chain.has_waited_for.get(&chain_of[need]) < Some(&need) {
                chain.has_waited_for.insert(chain_of[need], need);
                is_awaited[need] = true;
                waits.push(need);
            }
        }
        if !is_rider {
            chain.last_heavy = at;
        }
        if !waits.is_empty() || task.stands_alone {
            chain.last_join = at;
        }
        links.push((joined.map(|_| std::mem::replace(&mut chain.last, at)), waits));
        chain_of.push(number);
    }

    let (mut segments, mut segment_of) = (Vec::<Segment>::new(), Vec::<usize>::new());
    for (at, (before, waits)) in links.into_iter().enumerate() {
        let continues = |&before: &usize| {
            waits.is_empty()
                && !is_awaited[before]
                && !tasks[before].stands_alone
                && !tasks[at].stands_alone
                && tasks[at].group == tasks[before].group
        };
        let segment =
            before.filter(continues).map(|before| segment_of[before]).unwrap_or_else(|| {
                let after = before.iter().chain(&waits).map(|&step| segment_of[step]).collect();
                segments.push(Segment { steps: vec![], after, stretch: None });
                segments.len() - 1
            });
        segments[segment].steps.push(at);
        segment_of.push(segment);
    }
    segments
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::operator::host::derive_seed;

    /// `h` is heavy, `l` light, `f` fills the pool, `b` is blocking and `a` stands alone.
    fn task(kind: char, needs: &[usize]) -> Task {
        Task {
            needs: needs.into(),
            may_block: kind == 'b',
            group: Group::default(),
            is_light: kind == 'l',
            stands_alone: kind == 'a',
            only_computes: "hlf".contains(kind),
            fills_the_pool: kind == 'f',
        }
    }

    fn steps(tasks: &[(char, &[usize])]) -> Vec<Vec<usize>> {
        let tasks = tasks.iter().map(|&(kind, needs)| task(kind, needs)).collect();
        group(tasks).into_iter().map(|segment| segment.steps).collect()
    }

    #[test]
    fn a_chain_with_residuals_and_shape_arithmetic_is_one_segment() {
        let tasks: [(_, &[_]); 6] =
            [('h', &[]), ('h', &[0]), ('l', &[0]), ('l', &[2]), ('h', &[1, 3]), ('h', &[0, 4])];
        assert_eq!(steps(&tasks), [[0, 1, 2, 3, 4, 5]]);
    }

    #[test]
    fn branches_and_pools_are_kept_apart() {
        assert_eq!(
            steps(&[('h', &[]), ('h', &[0]), ('h', &[0]), ('h', &[1, 2])]),
            [[0], [1], [2], [3]]
        );
        assert_eq!(steps(&[('b', &[]), ('b', &[0]), ('h', &[1]), ('h', &[2])]), [[0, 1], [2, 3]]);
        assert_eq!(steps(&[('h', &[]), ('a', &[0]), ('h', &[1])]), [[0], [1], [2]]);
    }

    #[test]
    fn branches_around_a_large_product_are_one_segment_for_each_source() {
        let tasks: [(_, &[_]); 5] =
            [('h', &[]), ('h', &[]), ('f', &[0]), ('h', &[0]), ('h', &[1, 2, 3])];
        assert_eq!(steps(&tasks), [[0, 1, 2, 3, 4]]);
        let tasks: [(_, &[_]); 6] =
            [('b', &[]), ('b', &[]), ('f', &[0]), ('f', &[1]), ('h', &[0]), ('h', &[1])];
        assert_eq!(steps(&tasks), [vec![0], vec![1], vec![2, 4], vec![3, 5]]);
    }

    /// The steps that are sure to have ended before each step, in the graph and in the segments.
    fn ancestors(needs: &[Vec<usize>]) -> Vec<BTreeSet<usize>> {
        needs.iter().fold(Vec::new(), |mut all: Vec<BTreeSet<_>>, needs| {
            all.push(
                needs.iter().flat_map(|&need| all[need].iter().copied().chain([need])).collect(),
            );
            all
        })
    }

    #[test]
    fn random_graphs_keep_every_order_and_never_wait_for_a_slow_step_in_vain() {
        for seed in 0..4000 {
            let random =
                |step: usize, part| derive_seed(derive_seed(seed, step as u64), part) as usize;
            let choices = if seed % 2 == 0 { 7 } else { 5 };
            let kinds: Vec<_> = (0..14)
                .map(|at| ['h', 'h', 'f', 'b', 'a', 'l', 'l'][random(at, 9) % choices])
                .collect();
            let needs = |at: usize| {
                (0..random(at, 8) as u64 % 3)
                    .filter(|_| at > 0)
                    .map(|part| random(at, part) % at)
                    .collect()
            };
            let needs: Vec<Vec<_>> = (0..kinds.len()).map(needs).collect();
            let segments =
                group(kinds.iter().zip(&needs).map(|(&kind, needs)| task(kind, needs)).collect());

            let mut scheduled = vec![vec![]; kinds.len()];
            for Segment { steps, after, .. } in &segments {
                scheduled[steps[0]]
                    .extend(after.iter().flat_map(|&other| segments[other].steps.last()));
                steps.windows(2).for_each(|pair| scheduled[pair[1]].push(pair[0]));
            }
            let both = ancestors(&needs).into_iter().zip(ancestors(&scheduled));
            for ((needed, scheduled), kind) in both.zip(&kinds) {
                assert!(needed.is_subset(&scheduled), "seed {seed}");
                let mut in_vain = scheduled.difference(&needed);
                assert!(in_vain.all(|&step| matches!(kinds[step], 'h' | 'l' | 'f')), "seed {seed}");
                if matches!(kind, 'b' | 'a') {
                    let mut in_vain = scheduled.difference(&needed);
                    assert!(in_vain.all(|&step| kinds[step] == 'l'), "seed {seed}: it is delayed");
                }
            }
        }
    }
}
