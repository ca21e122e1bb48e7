//! `audio.Window`: a long recording in pieces that a model can take.

use opweave_plugin::{Attributes, Example, In, Out, Result, ensure, operator};

#[derive(Attributes)]
struct Attrs {
    /// The most samples in a window. The default is 30 seconds at 16 kHz.
    #[attr(default = 480_000)]
    length: usize,
}

/// Takes the next window of a recording. If the rest is too long, the window ends at the quietest
/// moment near its limit, so that it seldom cuts a word in two.
#[operator(domain = "audio", pure, never_blocks, example = example())]
pub(crate) fn window(
    attrs: &Attrs,
    /// The whole recording, `[n]`.
    samples: In<f32, 1>,
    /// Where the window starts.
    start: In<i64, 0>,
    /// At most `length` samples.
    window: Out<f32, 1>,
    /// Where the next one starts.
    end: Out<i64, 0>,
    /// Whether there is a next one.
    goes_on: Out<bool, 0>,
) -> Result<()> {
    let (start, count) = (start[0], samples.len());
    ensure!(attrs.length > 0, "`length` must be positive");
    ensure!(
        (0..=count as i64).contains(&start),
        "`start` is {start}, but there are {count} samples"
    );
    let rest = &samples.get(start as usize..).unwrap_or_default();
    let length = cut(rest, attrs.length);
    window.alloc([length])?.copy_from_slice(&rest[..length]);
    end.alloc([])?.fill(start + length as i64);
    goes_on.alloc([])?.fill(length < rest.len());
    Ok(())
}

/// How many samples to take. Of 30 seconds, it searches the last 5 for the quietest 0.2.
fn cut(rest: &[f32], limit: usize) -> usize {
    let (search, pause) = (limit / 6, (limit / 150).max(1));
    if rest.len() <= limit {
        return rest.len();
    }
    // Leave more than a scrap for the last window, since a model makes up words for one.
    let last = limit.min(rest.len() - search);
    let energy = |end: usize| rest[end - pause..end].iter().map(|x| x * x).sum::<f32>();
    let ends = (last - search..=last).rev().step_by(pause.div_ceil(4));
    ends.min_by(|&a, &b| energy(a).total_cmp(&energy(b))).unwrap_or(last) - pause / 2
}

fn example() -> Example {
    let call = Example::new().attr("length", 2).input([0.1_f32, 0.2, 0.3, 0.4]).input(1_i64);
    call.output([0.2_f32, 0.3]).output(3_i64).output(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_ends_in_the_middle_of_a_pause() {
        let mut samples = vec![1.0; 5000];
        samples[2700..2720].fill(0.0);
        assert_eq!(cut(&samples, 3000), 2710);
    }

    #[test]
    fn the_last_window_is_no_scrap() {
        assert_eq!(cut(&[1.0; 3000], 3000), 3000);
        assert!(cut(&[1.0; 3001], 3000) <= 2501);
    }

    #[test]
    fn every_window_makes_progress_within_its_limit() {
        for (limit, extra) in (1..400).flat_map(|limit| [(limit, 1), (limit, 999)]) {
            assert!((1..=limit).contains(&cut(&vec![0.0; limit + extra], limit)));
        }
    }
}
