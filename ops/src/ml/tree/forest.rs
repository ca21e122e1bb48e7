//! The evaluator that all tree ensembles share.
//!
//! All nodes of all trees lie in one array. A leaf is a node whose children are itself, so several
//! trees can be descended in step without a branch to mispredict. A row's weights are always
//! combined in the order of the trees, so no result depends on the number of threads.

use std::ops::Range;

use opweave_plugin::{Result, ensure};

use crate::support::cpu::{Core, Cpu, MOST_UNCHECKED};
use crate::support::number::Number;

/// How many trees are descended in step.
const LANES: usize = 8;
/// How many rows go through some trees before the next trees are fetched.
const BLOCK_ROWS: usize = 64;
/// The work of one step down a tree, in the units of [`Cpu::split`].
const STEP_COST: usize = 16;

/// The outcomes of comparing a feature with a threshold. The bit of each is at
/// `(feature <= threshold) + 2 * (feature >= threshold)`.
const MISSING: u32 = 1;
const LESS: u32 = 2;
const GREATER: u32 = 4;
const EQUAL: u32 = 8;
/// Marks a test of membership, whose outcome is `EQUAL` for a member and `LESS` for any other.
pub(super) const MEMBER: u32 = 16;
const FEATURE_SHIFT: u32 = 5;

/// The outcomes that each mode sends to the true child, in the order of `TreeEnsemble`'s numbers.
pub(super) const MODES: [(&str, u32); 7] = [
    ("BRANCH_LEQ", LESS | EQUAL),
    ("BRANCH_LT", LESS),
    ("BRANCH_GTE", GREATER | EQUAL),
    ("BRANCH_GT", GREATER),
    ("BRANCH_EQ", EQUAL),
    ("BRANCH_NEQ", LESS | GREATER | MISSING),
    ("BRANCH_MEMBER", MEMBER | EQUAL),
];

/// The score of a target that no leaf has given a weight. No sum of weights has these bits.
const UNSCORED: f64 = -0.0;

pub(super) fn is_scored(score: f64) -> bool {
    score.to_bits() != UNSCORED.to_bits()
}

#[derive(Clone, Copy)]
pub(super) struct Branch<T> {
    threshold: T,
    /// The feature, above the outcomes that lead to the true child.
    test: u32,
    /// The false child and the true one.
    children: [u32; 2],
}

impl Branch<f64> {
    pub(super) fn new(
        mode: u32,
        feature: i64,
        threshold: f64,
        missing_is_true: bool,
        children: [u32; 2],
    ) -> Result<Self> {
        ensure!(
            (0..1 << (32 - FEATURE_SHIFT)).contains(&feature),
            "feature {feature} is out of range"
        );
        // No number is ordered with NaN, yet none of them is missing.
        let (mode, threshold) = match threshold.is_nan() && mode & MEMBER == 0 {
            true if mode & MISSING != 0 => (MISSING | LESS | GREATER | EQUAL, 0.0),
            true => (0, 0.0),
            false => (mode, threshold),
        };
        let test = (feature as u32) << FEATURE_SHIFT | mode | u32::from(missing_is_true);
        Ok(Self { threshold, test, children })
    }

    pub(super) fn leaf(position: u32) -> Self {
        Self { threshold: 0.0, test: LEAF, children: [position; 2] }
    }
}

/// The test of a leaf, which no branch has.
const LEAF: u32 = LESS | GREATER;

/// How the weights of a target combine.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aggregate {
    Average,
    Sum,
    Min,
    Max,
}

pub(super) struct Forest<T> {
    pub(super) roots: Vec<u32>,
    pub(super) nodes: Vec<Branch<T>>,
    /// For each node, its part of `weights` if it is a leaf, and otherwise of `members`.
    pub(super) spans: Vec<Range<u32>>,
    /// Each with its target.
    pub(super) weights: Vec<(u32, T)>,
    /// Sorted within each set.
    pub(super) members: Vec<T>,
}

/// What a forest needs of a run.
#[derive(Clone, Copy)]
pub(super) struct Demands {
    /// The fewest features in a row.
    pub(super) features: usize,
    /// The most work for one row.
    pub(super) cost: usize,
}

impl Forest<f64> {
    /// Refuses a forest with a cycle. Branches may share a child.
    pub(super) fn check(&self, name: &dyn Fn(usize) -> String) -> Result<Demands> {
        let children = |at: usize| {
            let node = &self.nodes[at];
            node.children.iter().filter(|_| node.test != LEAF).map(|&child| child as usize)
        };
        let count = self.nodes.len();
        let mut parents = vec![0_usize; count];
        (0..count).flat_map(children).for_each(|child| parents[child] += 1);
        let mut order: Vec<_> = (0..count).filter(|&at| parents[at] == 0).collect();
        let mut done = 0;
        while let Some(&at) = order.get(done) {
            for child in children(at) {
                parents[child] -= 1;
                order.extend((parents[child] == 0).then_some(child));
            }
            done += 1;
        }
        let stuck = parents.iter().position(|&parents| parents > 0);
        ensure!(stuck.is_none(), "there is a cycle at or above {}", name(stuck.unwrap_or(0)));

        let mut steps = parents;
        for &at in order.iter().rev() {
            steps[at] = 1 + children(at)
                .map(|child| steps[child])
                .max()
                .unwrap_or(self.spans[at].len() / 4);
        }
        let branches = self.nodes.iter().filter(|node| node.test != LEAF);
        let features = branches.map(|node| (node.test >> FEATURE_SHIFT) as usize + 1).max();
        let steps: usize = self.roots.iter().map(|&root| steps[root as usize]).sum();
        Ok(Demands { features: features.unwrap_or(0), cost: steps.saturating_mul(STEP_COST) })
    }

    pub(super) fn convert<T: Number>(&self) -> Forest<T> {
        let node = |&Branch { threshold, test, children }: &Branch<f64>| Branch {
            threshold: T::from_f64(threshold),
            test,
            children,
        };
        // Adding zero turns -0 into 0.
        let weight = |&(target, weight)| (target, T::from_f64(weight).add(T::default()));
        Forest {
            roots: self.roots.clone(),
            nodes: self.nodes.iter().map(node).collect(),
            spans: self.spans.clone(),
            weights: self.weights.iter().map(weight).collect(),
            members: self.members.iter().map(|&member| T::from_f64(member)).collect(),
        }
    }
}

impl<T: Number> Forest<T> {
    /// Combines the weights that each row of `x` reaches into a row of `targets` scores. `x` has
    /// at least one feature, and all that the forest demands.
    pub(super) fn score(
        &self,
        cpu: Cpu<'_>,
        x: &[T],
        [targets, cost]: [usize; 2],
        aggregate: Aggregate,
        out: &mut [T],
    ) -> Result<()> {
        let features = x.len() / (out.len() / targets);
        let watched = Some(cpu.core()).filter(|_| cost > MOST_UNCHECKED / BLOCK_ROWS);
        cpu.split(out, targets, cost.div_ceil(targets), &|start, out| {
            out.fill(T::from_f64(UNSCORED));
            let blocks = x[start / targets * features..].chunks(BLOCK_ROWS * features);
            for (x, out) in blocks.zip(out.chunks_mut(BLOCK_ROWS * targets)) {
                for roots in self.roots.chunks(LANES) {
                    watched.map_or(Ok(()), Core::check)?;
                    let lanes = std::array::from_fn(|lane| roots[lane % roots.len()]);
                    for (row, scores) in x.chunks_exact(features).zip(out.chunks_exact_mut(targets))
                    {
                        self.combine(&self.descend(lanes, row)[..roots.len()], aggregate, scores);
                    }
                }
            }
            Ok(())
        })
    }

    /// The leaves that a row reaches from these nodes.
    fn descend(&self, mut lanes: [u32; LANES], row: &[T]) -> [u32; LANES] {
        loop {
            let mut moved = 0;
            for at in &mut lanes {
                let node = &self.nodes[*at as usize];
                let x = row[(node.test >> FEATURE_SHIFT) as usize];
                let outcome = match node.test & MEMBER {
                    0 => u32::from(x <= node.threshold) + 2 * u32::from(x >= node.threshold),
                    _ => self.membership(*at, x).ilog2(),
                };
                let next = node.children[(node.test >> outcome & 1) as usize];
                (moved, *at) = (moved | (next ^ *at), next);
            }
            if moved == 0 {
                return lanes;
            }
        }
    }

    #[inline(never)]
    fn membership(&self, node: u32, x: T) -> u32 {
        let members = &self.members[self.span(node)];
        match members.get(members.partition_point(|&member| member < x)) {
            Some(&member) if member == x => EQUAL,
            _ if x.is_nan() => MISSING,
            _ => LESS,
        }
    }

    fn combine(&self, leaves: &[u32], aggregate: Aggregate, scores: &mut [T]) {
        for &leaf in leaves {
            for &(target, weight) in &self.weights[self.span(leaf)] {
                let score = &mut scores[target as usize];
                *score = match aggregate {
                    Aggregate::Average | Aggregate::Sum => score.add(weight),
                    Aggregate::Min if weight < *score => weight,
                    Aggregate::Max if weight > *score => weight,
                    _ if is_scored(score.cast()) => *score,
                    _ => weight,
                };
            }
        }
    }

    fn span(&self, node: u32) -> Range<usize> {
        let span = &self.spans[node as usize];
        span.start as usize..span.end as usize
    }
}
