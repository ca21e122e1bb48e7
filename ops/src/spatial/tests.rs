//! Compares each tuned loop with the definition, on random windows.

use super::channels_last::depthwise::Depthwise;
use super::channels_last::{conv, plane, winograd};
use super::convolve::{Convolution, Epilogue};
use super::pooling;
use super::window::{Slide, Slides};
use crate::linalg::{self, operand};
use crate::simd::Level;
use crate::support::number::Number;
use crate::support::testing::{Random, assert_close, cpus, indices, junk, offset};

/// A window with any stride, dilation and padding, and up to `longest` outputs.
fn any_slide(random: &mut Random, longest: usize) -> Slide {
    let (taps, stride, dilation) =
        (random.size(4), random.pick(&[1, 1, 2, 3]), random.pick(&[1, 1, 2, 3, 6]));
    slide(random, longest, taps, stride, dilation)
}

fn slide(
    random: &mut Random,
    longest: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
) -> Slide {
    let (output, mut pads) =
        (random.size(longest), [(); 2].map(|()| random.pick(&[0, 0, 1, 1, 2, 5])));
    let padded = (output - 1) * stride + (taps - 1) * dilation + 1 + random.below(stride);
    pads[0] = pads[0].min(padded);
    pads[1] = pads[1].min(padded - pads[0]);
    Slide { input: padded - pads[0] - pads[1], output, taps, stride, dilation, pads }
}

fn any_slides(random: &mut Random) -> Slides {
    let longest = random.pick(&[&[70][..], &[6, 40], &[9, 9], &[3, 3, 10]]);
    longest.iter().map(|&longest| any_slide(random, longest)).collect()
}

fn sizes(slides: &[Slide], size: fn(&Slide) -> usize) -> Vec<usize> {
    slides.iter().map(size).collect()
}

/// For each output and each tap, the offset in a channel of the input, unless it is padding.
fn windows(slides: &[Slide]) -> Vec<Vec<Option<usize>>> {
    let [inputs, outputs, taps] =
        [sizes(slides, |s| s.input), sizes(slides, |s| s.output), sizes(slides, |s| s.taps)];
    let source = |output: &[usize], tap: &[usize]| {
        let along = |(axis, slide): (usize, &Slide)| {
            let padded = output[axis] * slide.stride + tap[axis] * slide.dilation;
            padded.checked_sub(slide.pads[0]).filter(|&at| at < slide.input)
        };
        let index: Option<Vec<_>> = slides.iter().enumerate().map(along).collect();
        index.map(|index| offset(&index, &inputs))
    };
    indices(&outputs)
        .map(|output| indices(&taps).map(|tap| source(&output, &tap)).collect())
        .collect()
}

/// Random operands, and what the definition makes of them.
struct Example {
    input: Vec<f32>,
    weights: Vec<f32>,
    bias: Vec<f32>,
    expected: Vec<f32>,
}

impl Example {
    fn new(random: &mut Random, images: usize, conv: &Convolution) -> Self {
        let (&Convolution { groups, channels, filters, .. }, windows) =
            (conv, windows(&conv.slides));
        let (plane, taps) = (sizes(&conv.slides, |s| s.input).iter().product(), windows[0].len());
        let input = random.floats(&[images, groups, channels, plane]);
        let weights = random.floats(&[groups, filters, channels, taps]);
        let bias = random.floats(&[groups, filters]);
        let sum = |at: Vec<usize>| {
            let (filter, first) = (at[1] * filters + at[2], (at[0] * groups + at[1]) * channels);
            let terms = (0..channels * taps).map(|i| {
                let x =
                    windows[at[3]][i % taps].map_or(0.0, |j| input[(first + i / taps) * plane + j]);
                x * weights[filter * channels * taps + i]
            });
            terms.sum::<f32>() + bias[filter]
        };
        let expected = indices(&[images, groups, filters, windows.len()]).map(sum).collect();
        Self { input, weights, bias, expected }
    }

    fn epilogue(&self) -> Epilogue<'_, f32> {
        Epilogue { scale: None, bias: Some(&self.bias), ending: Default::default() }
    }

    /// The same with the channels last.
    fn channels_last(self, images: usize, conv: &Convolution) -> Self {
        let transposed = |from: &[f32], channels: usize| {
            let pixels = from.len() / (images * channels);
            indices(&[images, pixels, channels])
                .map(|at| from[(at[0] * channels + at[2]) * pixels + at[1]])
                .collect()
        };
        let input = transposed(&self.input, conv.groups * conv.channels);
        Self { input, expected: transposed(&self.expected, conv.groups * conv.filters), ..self }
    }

    /// The weights as the loops with the channels last take them, and their sizes.
    fn arranged(&self, level: Level, conv: &Convolution) -> (&[f32], [usize; 3]) {
        let sizes = [conv.groups * conv.filters, conv.channels, conv.depth() / conv.channels];
        let len = if conv.groups > 1 {
            self.weights.len()
        } else {
            operand::packed_len(level, self.weights.len(), conv.filters)
        };
        let arranged = junk(len);
        conv::arrange(level, conv.groups, sizes, &self.weights, arranged);
        (arranged, sizes)
    }

    fn adding_bias(&self) -> linalg::epilogue::Epilogue<'_> {
        linalg::epilogue::Epilogue { bias: Some(&self.bias), ..Default::default() }
    }
}

#[test]
fn direct_sums_and_products_match_the_definition() {
    for mut random in Random::cases(150) {
        let (groups, channels, filters) =
            random.pick(&[(1, 1, 1), (5, 1, 2), (2, 3, 7), (1, 50, 13), (1, 200, 3), (1, 2, 150)]);
        let conv = Convolution { groups, channels, filters, slides: any_slides(&mut random) };
        let images = if channels * filters > 99 { 1 } else { random.pick(&[1, 2, 13]) };
        let example @ Example { input, weights, expected, .. } =
            &Example::new(&mut random, images, &conv);
        for cpu in cpus() {
            for is_direct in [true, false] {
                let mut out = vec![7.0; expected.len()];
                match is_direct {
                    true => conv.direct(cpu, input, weights, example.epilogue(), &mut out),
                    false => conv.by_product(cpu, input, weights, example.epilogue(), &mut out),
                }
                .unwrap();
                assert_close(&out, expected, 0.0, (&conv, cpu.level));
            }
        }
    }
}

#[test]
fn windows_with_the_channels_last_match_the_definition() {
    for mut random in Random::cases(120) {
        let (channels, filters) = random.pick(&[(1, 1), (3, 7), (50, 13), (200, 3), (2, 150)]);
        let conv = Convolution { groups: 1, channels, filters, slides: any_slides(&mut random) };
        let images = if channels * filters > 99 { 1 } else { random.pick(&[1, 2, 13]) };
        let example = Example::new(&mut random, images, &conv).channels_last(images, &conv);
        for cpu in cpus() {
            let ((weights, sizes), mut out) =
                (example.arranged(cpu.level, &conv), vec![7.0; example.expected.len()]);
            conv::by_product(
                cpu,
                &conv.slides,
                sizes,
                [&example.input, weights],
                &example.adding_bias(),
                &mut out,
            )
            .unwrap();
            assert_close(&out, &example.expected, 0.0, (&conv, cpu.level));
        }
    }
}

#[test]
fn depthwise_loops_match_the_definition() {
    let mut checked = 0;
    for mut random in Random::cases(200) {
        let (taps, stride) = random.pick(&[(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)]);
        let across = [slide(&mut random, 24, taps, stride, 1), any_slide(&mut random, 9)];
        let slides = [any_slide(&mut random, 4), across[usize::from(random.below(4) == 0)]]
            .into_iter()
            .collect();
        let (channels, images) = (random.pick(&[2, 8, 16, 19, 70]), random.size(2));
        let conv = Convolution { groups: channels, channels: 1, filters: 1, slides };
        let example = Example::new(&mut random, images, &conv).channels_last(images, &conv);
        for cpu in cpus().filter(|_| example.weights.iter().all(|weight| weight.is_finite())) {
            let ((weights, _), mut out) =
                (example.arranged(cpu.level, &conv), vec![7.0; example.expected.len()]);
            let (slides, input, epilogue) =
                (plane(&conv.slides).unwrap(), &example.input, &example.adding_bias());
            Depthwise { slides, channels, input, weights, epilogue }
                .convolve(cpu, &mut out)
                .unwrap();
            assert_close(&out, &example.expected, 0.0, (&conv, cpu.level));
            checked += 1;
        }
    }
    assert!(checked > 400);
}

#[test]
fn winograd_is_close_to_the_definition_or_declines() {
    let mut outcomes = [0; 2];
    for mut random in Random::cases(80) {
        let (channels, filters, images, longest) = random.pick(&[
            (12, 13, 3, 30),
            (16, 32, 7, 7),
            (33, 17, 1, 20),
            (131, 35, 2, 6),
            (20, 100, 1, 9),
        ]);
        let slides = [(); 2].map(|()| slide(&mut random, longest, 3, 1, 1));
        let conv =
            Convolution { groups: 1, channels, filters, slides: slides.into_iter().collect() };
        let example @ Example { input, weights, expected, .. } =
            &Example::new(&mut random, images, &conv).channels_last(images, &conv);
        // A millionth of the most that the terms can add up to.
        let error = 1e-6 * 16.0 * conv.depth() as f32;
        let finish =
            |_, results: &mut [f32]| results.iter_mut().for_each(|result| *result = -*result);
        let epilogue =
            &linalg::epilogue::Epilogue { finish: Some(&finish), ..example.adding_bias() };
        let expected: Vec<_> = expected.iter().map(|result| -result).collect();
        for cpu in cpus() {
            let ((packed, _), mut out) =
                (example.arranged(cpu.level, &conv), vec![7.0; expected.len()]);
            let is_done = winograd::Job { channels, filters, slides, input, packed, epilogue }
                .convolve(cpu, &mut out)
                .unwrap();
            match is_done {
                true => assert_close(&out, &expected, error, (&conv, cpu.level)),
                false => assert!(!input.iter().chain(weights).all(|x| x.is_finite()), "{conv:?}"),
            }
            outcomes[usize::from(is_done)] += 1;
        }
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}

#[test]
fn pools_match_the_definition() {
    for mut random in Random::cases(300) {
        let (slides, channels) = (any_slides(&mut random), random.pick(&[1, 3, 40]));
        let (windows, plane) = (windows(&slides), sizes(&slides, |s| s.input).iter().product());
        let input = &random.floats(&[channels, plane]);
        let each = |reduce: &dyn Fn(Vec<f32>) -> f32| -> Vec<f32> {
            let elements = |at: Vec<usize>| {
                windows[at[1]].iter().flatten().map(|i| input[at[0] * plane + i]).collect()
            };
            indices(&[channels, windows.len()]).map(elements).map(reduce).collect()
        };
        let greatest = each(&|x| x.into_iter().fold(f32::NEG_INFINITY, f32::greater));
        let means = each(&|x| x.iter().sum::<f32>() / x.len() as f32);
        let padded_means = each(&|x| x.iter().sum::<f32>() / windows[0].len() as f32);
        for cpu in cpus() {
            let (mut out, context) = (vec![7.0; greatest.len()], (&slides, cpu.level));
            pooling::max(cpu, &slides, input, &mut out).unwrap();
            assert_close(&out, &greatest, 0.0, context);
            for (counts_padding, expected) in [(false, &means), (true, &padded_means)] {
                pooling::mean(cpu, &slides, counts_padding, input, &mut out).unwrap();
                assert_close(&out, expected, 0.0, context);
            }
            let mut offsets = vec![7; out.len()];
            pooling::locate_max(cpu, &slides, input, &mut offsets).unwrap();
            let found =
                offsets.iter().map(|&at| usize::try_from(at).map_or(f32::LOWEST, |at| input[at]));
            assert_close(&found.collect::<Vec<_>>(), &greatest, 0.0, context);
        }
    }
}
