//! `audio.LogMel`: the spectrogram that Whisper was trained on.

use std::f64::consts::PI;
use std::num::NonZeroU8;

use opweave_plugin::{Array, Attributes, Call, Example, In, Out, Result, ensure, operator};
use realfft::RealFftPlanner;

const RATE: f64 = 16_000.0;
/// A frame covers 25 ms, and one starts every 10 ms.
const FRAME: usize = 400;
const HOP: usize = 160;

#[derive(Attributes)]
struct Attrs {
    /// How many bands of frequencies there are.
    #[attr(default = 80)]
    bands: NonZeroU8,
    /// How many frames there are, at 100 a second. Shorter audio is padded with silence.
    #[attr(default = 3000)]
    frames: u16,
}

/// Computes Whisper's log-mel spectrogram.
#[operator(domain = "audio", pure, never_blocks, example = example())]
pub(crate) fn log_mel(
    attrs: &Attrs,
    call: &Call,
    /// Audio at 16 kHz, `[n]`. More than fits in the frames is an error.
    samples: In<f32, 1>,
    /// `[1, bands, frames]`.
    features: Out<f32, 3>,
) -> Result<()> {
    let (bands, frames) = (usize::from(attrs.bands.get()), usize::from(attrs.frames));
    let (count, room) = (samples.len(), frames * HOP);
    ensure!(count <= room, "{frames} frames hold {room} samples, not {count}: use `audio.Window`");
    // Frames reach beyond both ends, where the padded audio is mirrored.
    let sample = |at: usize| {
        let at = at.abs_diff(FRAME / 2);
        let at = (room - 1).abs_diff((room - 1).abs_diff(at));
        f64::from(samples.get(at).copied().unwrap_or(0.0))
    };
    let hann: Vec<_> = (0..FRAME).map(|at| (PI * at as f64 / FRAME as f64).sin().powi(2)).collect();
    let (filters, fft) = (filters(bands), RealFftPlanner::new().plan_fft_forward(FRAME));
    let (mut wave, mut spectrum) = (fft.make_input_vec(), fft.make_output_vec());

    let mut features = features.alloc([1, bands, frames])?;
    for frame in 0..frames {
        call.cancellation().check()?;
        for (at, value) in wave.iter_mut().enumerate() {
            *value = hann[at] * sample(frame * HOP + at);
        }
        fft.process(&mut wave, &mut spectrum)?;
        for (band, filter) in filters.iter().enumerate() {
            let power: f64 =
                filter.iter().map(|&(bin, gain)| gain * spectrum[bin].norm_sqr()).sum();
            features[[0, band, frame]] = power.max(1e-10).log10() as f32;
        }
    }
    // Keep 80 dB below the loudest value, and scale that to about -1..1.
    let floor = features.iter().copied().fold(f32::MIN, f32::max) - 8.0;
    features.iter_mut().for_each(|value| *value = (value.max(floor) + 4.0) / 4.0);
    Ok(())
}

/// For each band, the gains of the FFT's bins in it. They form overlapping triangles of equal area.
fn filters(bands: usize) -> Vec<Vec<(usize, f64)>> {
    // Slaney's mel scale is linear up to 15 mel, which is 1 kHz. Then 27 mel are a factor of 6.4.
    let hertz = |mel: f64| match mel {
        ..15.0 => mel / 15.0 * 1000.0,
        _ => 1000.0 * 6.4_f64.powf((mel - 15.0) / 27.0),
    };
    let top = 15.0 + 27.0 * (RATE / 2.0 / 1000.0).log(6.4);
    let filter = |band: usize| {
        let [low, peak, high] =
            [0, 1, 2].map(|at| hertz(top * (band + at) as f64 / (bands + 1) as f64));
        let gains = (0..=FRAME / 2).map(|bin| {
            let frequency = bin as f64 * RATE / FRAME as f64;
            let height =
                f64::min((frequency - low) / (peak - low), (high - frequency) / (high - peak));
            (bin, height * 2.0 / (high - low))
        });
        gains.filter(|&(_, gain)| gain > 0.0).collect()
    };
    (0..bands).map(filter).collect()
}

fn example() -> Example {
    let silence = Example::new().attr("bands", 2).attr("frames", 3).input([0_f32; 4]);
    silence.output(Array::new([1, 2, 3], [-1.5_f32; 6]))
}

#[cfg(test)]
mod tests {
    use opweave_plugin::testing;

    use super::*;

    fn features(samples: &[f32]) -> Result<Vec<f32>> {
        let mut node = testing::node(log_mel()).attr("bands", 3).attr("frames", 3);
        Ok(node.run([Array::new([samples.len()], samples)])?[0].view().data()?.to_vec())
    }

    #[test]
    fn it_agrees_with_the_feature_extractor_of_transformers() {
        let saw: Vec<_> = (0..450_u16).map(|at| f32::from(at % 37) / 37.0 - 0.5).collect();
        let expected =
            [1.03322, 1.04542, 1.04485, 0.80823, 0.83857, 0.83951, 0.65322, 0.68267, 0.6828];
        let found = features(&saw).unwrap();
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?}");
    }

    #[test]
    fn too_much_audio_is_refused_and_not_cut() {
        assert!(features(&[0.0; 480]).is_ok());
        assert!(features(&[0.0; 481]).unwrap_err().message().contains("hold 480 samples, not 481"));
    }
}
