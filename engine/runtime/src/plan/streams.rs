//! Spreads a plan's GPU work over streams, so that its branches overlap on the device.
//!
//! This is only about speed: at run time any step is right on any stream.

use super::{Action, Step};
use crate::device::COMPUTE_STREAMS;

/// What a step has to do with the compute streams.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    None,
    Kernel,
    /// It copies what a kernel wrote, beside that kernel's stream.
    Copy,
}

/// Returns how many streams are used.
pub(super) fn assign(steps: &mut [Step], needs: &[Vec<usize>]) -> usize {
    let part = |step: &Step| match &step.action {
        Action::Call(kernel, _) if kernel.gpu().is_some() => Part::Kernel,
        Action::Call(..) | Action::Control(_) | Action::Upload(_) => Part::None,
        Action::Download(_) | Action::Transfer(..) => Part::Copy,
    };
    let parts: Vec<_> = steps.iter().map(part).collect();
    let streams = choose(&parts, needs);
    for (at, needs) in needs.iter().enumerate() {
        steps[at].stream = streams[at].unwrap_or(0);
        for &need in needs.iter().filter(|&&need| parts[need] == Part::Kernel) {
            steps[need].signals |= match parts[at] {
                Part::None => false,
                Part::Kernel => streams[need] != streams[at],
                Part::Copy => true,
            };
        }
    }
    streams.into_iter().flatten().max().map_or(0, |last| last + 1)
}

/// A kernel continues a stream whose last kernel it needs, or else takes the one longest unused.
fn choose(parts: &[Part], needs: &[Vec<usize>]) -> Vec<Option<usize>> {
    let (mut streams, mut last) = (Vec::<Option<usize>>::new(), [None; COMPUTE_STREAMS]);
    for (at, (part, needs)) in parts.iter().zip(needs).enumerate() {
        let continued = |&need: &usize| streams[need].filter(|&stream| last[stream] == Some(need));
        streams.push(match part {
            Part::None => None,
            Part::Copy => needs.iter().find_map(|&need| streams[need]),
            Part::Kernel => {
                let unused = || (0..COMPUTE_STREAMS).min_by_key(|&stream| last[stream]);
                let stream = needs.iter().filter_map(continued).min().or_else(unused);
                stream.inspect(|&stream| last[stream] = Some(at))
            }
        });
    }
    streams
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_keeps_its_stream_and_each_branch_gets_another() {
        let (none, kernel) = (Part::None, Part::Kernel);
        let parts = [none, kernel, kernel, kernel, kernel, kernel, kernel, Part::Copy];
        let needs: [&[usize]; 8] = [&[], &[0], &[1], &[1], &[1], &[2, 3, 4], &[1, 5], &[3]];
        let streams = choose(&parts, &needs.map(Vec::from));
        assert_eq!(streams[0], None);
        assert_eq!(streams[1..], [0, 0, 1, 2, 0, 0, 1].map(Some));
    }
}
