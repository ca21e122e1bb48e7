//! `audio.Decode`: a WAV file as one channel of floats.

use std::borrow::Cow;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use hound::{SampleFormat, WavReader, WavSpec};
use opweave_plugin::{Array, Attributes, Call, Error, Example, In, Out, Result, ensure, operator};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler, WindowFunction};

/// A wild rate would make a small file into a huge tensor, or need a huge filter.
const RATES: RangeInclusive<u32> = 1_000..=768_000;

#[derive(Attributes)]
struct Attrs {
    /// How many samples a second to resample to.
    #[attr(default = 16_000)]
    rate: NonZeroU32,
}

/// Decodes a WAV file of 8, 16, 24 or 32-bit integers or 32-bit floats, averages its channels, and
/// resamples it.
#[operator(domain = "audio", pure, never_blocks, example = example())]
pub(crate) fn decode(
    attrs: &Attrs,
    call: &Call,
    /// The bytes of the file, `[1]`.
    content: In<str, 1>,
    /// From -1 to 1, `[n]`.
    samples: Out<f32, 1>,
) -> Result<()> {
    ensure!(content.len() == 1, "it takes one file at a time, not {}", content.len());
    let (mono, from) = read(content.bytes(0)).map_err(|error| {
        Error::new(error.kind(), format_args!("cannot decode the WAV file: {error}"))
    })?;
    let to = attrs.rate.get();
    for rate in [from, to] {
        ensure!(RATES.contains(&rate), "a sample rate of {rate} is not within {RATES:?}");
    }
    call.cancellation().check()?;
    let mono = if from == to { mono } else { resample(&mono, from as usize, to as usize)? };
    samples.alloc([mono.len()])?.copy_from_slice(&mono);
    Ok(())
}

fn resample(mono: &[f32], from: usize, to: usize) -> Result<Vec<f32>> {
    // A block of a tenth of a second gives a steep filter at any rate.
    let (block, window) = (from / 10, WindowFunction::BlackmanHarris2);
    let mut resampler = Fft::new_custom(from, to, block, 1, 1, window, FixedSync::Both)?;
    let input = InterleavedSlice::new(mono, 1, mono.len())?;
    Ok(resampler.process_all(&input, mono.len(), None)?.take_data())
}

/// The mean of the channels, and the sample rate.
fn read(file: &[u8]) -> Result<(Vec<f32>, u32)> {
    let file = with_length(file);
    let mut wav = WavReader::new(&*file).map_err(refusal)?;
    let WavSpec { channels, sample_rate, bits_per_sample, sample_format } = wav.spec();
    let full_scale = 2_f32.powi(i32::from(bits_per_sample) - 1);
    let samples: &mut dyn Iterator<Item = hound::Result<f32>> = match sample_format {
        SampleFormat::Float => &mut wav.samples(),
        SampleFormat::Int => &mut wav.samples().map(|x| x.map(|x: i32| x as f32 / full_scale)),
    };
    let mut mono = Vec::new();
    for (sample, channel) in samples.zip((0..channels).cycle()) {
        let share = sample.map_err(refusal)? / f32::from(channels);
        ensure!(share.is_finite(), "a sample is {share}");
        match mono.last_mut() {
            Some(sum) if channel > 0 => *sum += share,
            _ => mono.push(share),
        }
    }
    ensure!(!mono.is_empty(), "it has no samples");
    Ok((mono, sample_rate))
}

/// A program that writes to a pipe cannot know how long its data will be, and claims 2 or 4 GiB.
fn with_length(file: &[u8]) -> Cow<'_, [u8]> {
    let is_unknown =
        |header: &[u8]| matches!(header, [b'd', b'a', b't', b'a', _, _, 0xff, 0x7f | 0xff]);
    let mut file = Cow::from(file);
    if let Some(at) = file.windows(8).take(1024).position(is_unknown)
        && let Ok(length) = u32::try_from(file.len() - at - 8)
    {
        file.to_mut()[at + 4..at + 8].copy_from_slice(&length.to_le_bytes());
    }
    file
}

fn refusal(error: hound::Error) -> Error {
    match error {
        hound::Error::IoError(_) => Error::invalid("it ends too early"),
        hound::Error::FormatError(why) => Error::invalid(why),
        _ => Error::unsupported("its samples are neither integers nor 32-bit floats"),
    }
}

fn example() -> Example {
    let format = b"fmt \x10\0\0\0\x01\0\x02\0\x80\x3e\0\0\0\x7d\0\0\x02\0\x08\0";
    let stereo = [b"RIFF\x28\0\0\0WAVE", &format[..], b"data\x04\0\0\0\x80\xc0\0\x80"].concat();
    Example::new().input(Array::strings([1], [stereo])).output([0.25_f32, -0.5])
}

#[cfg(test)]
mod tests {
    use std::f32::consts::TAU;
    use std::io::Cursor;

    use hound::WavWriter;
    use opweave_plugin::testing;

    use super::*;

    /// A quarter of a second of a tone, whose channels have a mean amplitude of 0.25.
    fn wav(
        hertz: f32,
        sample_rate: u32,
        channels: u16,
        bits: u16,
        format: SampleFormat,
    ) -> Vec<u8> {
        let spec = WavSpec { channels, sample_rate, bits_per_sample: bits, sample_format: format };
        let mut file = Cursor::new(Vec::new());
        let mut writer = WavWriter::new(&mut file, spec).unwrap();
        for at in 0..sample_rate / 4 {
            for channel in 0..channels {
                let gain = f32::from(channel + 1) / f32::from(channels + 1) / 2.0;
                let x = gain * (TAU * hertz * at as f32 / sample_rate as f32).sin();
                let written = match format {
                    SampleFormat::Float => writer.write_sample(x),
                    SampleFormat::Int => {
                        writer.write_sample((x * (1_u32 << (bits - 1)) as f32) as i32)
                    }
                };
                written.unwrap();
            }
        }
        writer.finalize().unwrap();
        file.into_inner()
    }

    fn decoded(file: &[u8]) -> Result<Vec<f32>> {
        Ok(testing::node(decode()).run([Array::strings([1], [file])])?[0].view().data()?.to_vec())
    }

    #[test]
    fn every_format_gives_the_same_tone() {
        let (int, float) = (SampleFormat::Int, SampleFormat::Float);
        for (rate, channels, bits, format) in [
            (16_000, 1, 16, int),
            (8_000, 1, 8, int),
            (44_100, 2, 24, int),
            (48_000, 6, 32, int),
            (96_000, 2, 32, float),
        ] {
            let samples = decoded(&wav(100.0, rate, channels, bits, format)).unwrap();
            assert_eq!(samples.len(), 4000);
            for (at, sample) in samples.iter().enumerate().take(3900).skip(100) {
                let tone = 0.25 * (TAU * 100.0 * at as f32 / 16_000.0).sin();
                assert!((sample - tone).abs() < 0.015, "sample {at} at a rate of {rate}");
            }
        }
    }

    #[test]
    fn a_tone_that_is_too_high_does_not_alias() {
        let samples = decoded(&wav(9000.0, 44_100, 1, 16, SampleFormat::Int)).unwrap();
        assert!(samples[400..3600].iter().all(|x| x.abs() < 1e-3));
    }

    #[test]
    fn a_file_from_a_pipe_is_read_to_its_end() {
        let mut file = wav(100.0, 16_000, 1, 16, SampleFormat::Int);
        for length in [0x7fff_f000, u32::MAX] {
            file[40..44].copy_from_slice(&length.to_le_bytes());
            assert_eq!(decoded(&file).unwrap().len(), 4000);
        }
    }

    #[test]
    fn bad_files_are_refused() {
        let file = wav(100.0, 16_000, 1, 16, SampleFormat::Int);
        let with =
            |at: usize, bytes: &[u8]| [&file[..at], bytes, &file[at + bytes.len()..]].concat();
        for (file, why) in [
            (b"ID3 and so on".to_vec(), "no RIFF tag"),
            (file[..1000].to_vec(), "it ends too early"),
            (with(20, &[7]), "neither integers nor 32-bit floats"),
            (with(40, &[0; 4]), "it has no samples"),
            (wav(1.0, 10, 1, 16, SampleFormat::Int), "a sample rate of 10"),
            (wav(f32::NAN, 16_000, 1, 32, SampleFormat::Float), "a sample is NaN"),
        ] {
            let error = decoded(&file).unwrap_err();
            assert!(error.message().contains(why), "{error}");
        }
    }
}
