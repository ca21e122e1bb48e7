//! Bundles the branches of a wide graph, so that a thousand of them cost as much to schedule as a few.
//!
//! Segments that wait for the same ones, and that the same ones wait for, can start and end together
//! without delaying anything.

use std::collections::HashMap;

use super::Segment;

/// Fewer segments stay operations of their own, which a stall report can name.
const FEWEST: usize = 8;

/// Segments that may run in any order, or just one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bundle {
    pub(crate) segments: Vec<usize>,
    /// The earlier bundles that must end first.
    pub(crate) after: Vec<usize>,
}

pub(super) fn bundles(segments: &[Segment], may_share: impl Fn(&Segment) -> bool) -> Vec<Bundle> {
    let sorted = |mut numbers: Vec<usize>| {
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    };
    let mut sides: Vec<_> = segments.iter().map(|it| (sorted(it.after.clone()), vec![])).collect();
    for (number, segment) in segments.iter().enumerate() {
        segment.after.iter().for_each(|&other| sides[other].1.push(number));
    }
    let mut alike = HashMap::<_, Vec<_>>::new();
    for number in (0..segments.len()).filter(|&number| may_share(&segments[number])) {
        alike.entry(&sides[number]).or_default().push(number);
    }
    let (mut bundles, mut bundle_of) = (Vec::new(), vec![None; segments.len()]);
    for (number, side) in sides.iter().enumerate() {
        if bundle_of[number].is_none() {
            let members = alike.get(side).filter(|all| all.len() >= FEWEST && all[0] == number);
            let segments = members.cloned().unwrap_or_else(|| vec![number]);
            segments.iter().for_each(|&member| bundle_of[member] = Some(bundles.len()));
            let after = sorted(side.0.iter().filter_map(|&other| bundle_of[other]).collect());
            bundles.push(Bundle { segments, after });
        }
    }
    bundles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_branches_between_the_same_segments_are_bundled() {
        // A source, 11 branches, and a join that leaves out the last. The third may not share.
        let after = [vec![vec![]], vec![vec![0]; 11], vec![(1..=10).collect()]].concat();
        let segments: Vec<_> = (0..)
            .zip(after)
            .map(|(step, after)| Segment { steps: vec![step], after, stretch: None })
            .collect();
        let found = bundles(&segments, |segment| segment.steps != [3]);
        let found: Vec<_> = found.iter().map(|it| (&it.segments[..], &it.after[..])).collect();
        let many = [1, 2, 4, 5, 6, 7, 8, 9, 10];
        let expected: [(&[_], &[_]); 5] =
            [(&[0], &[]), (&many, &[0]), (&[3], &[0]), (&[11], &[0]), (&[12], &[1, 2])];
        assert_eq!(found, expected);
        assert_eq!(bundles(&segments, |segment| segment.steps[0] < FEWEST).len(), segments.len());
    }
}
