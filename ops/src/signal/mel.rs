//! `MelWeightMatrix`.

use opweave_plugin::{Call, DType, Dim, Example, Node, Operator, Port, Result, ensure};

use super::{Integers, SINCE, half_spectrum, integer_port, output_type, output_type_attr};
use crate::support::number::{FLOATS, NUMBERS};
use crate::support::{check_scalar, onnx, shape, wide};

const EDGES: [(usize, &str); 2] = [(3, "lower_edge_hertz"), (4, "upper_edge_hertz")];

pub(super) fn operator() -> Operator {
    let [lower, upper] = EDGES.map(|(_, name)| Port::new(name).types(FLOATS));
    let output = "A row for each of `dft_length` / 2 + 1 frequencies, and a column for each band.";
    let example = Example::new().input(2_i64).input(8_i64).input(100_i64);
    onnx("MelWeightMatrix", "Makes triangular filters that are evenly spaced on the mel scale.")
        .opsets(SINCE..)
        .input(integer_port("num_mel_bins", "The number of bands."))
        .input(integer_port("dft_length", "The length of the transform that gives the spectrum."))
        .input(integer_port("sample_rate", "The samples in a second."))
        .input(lower.doc("The frequency at which the first band starts."))
        .input(upper.doc("The frequency below which the last band ends."))
        .output(Port::new("output").doc(output).types(NUMBERS).rank(2))
        .attr(output_type_attr())
        .example(example.input(0.0_f32).input(50.0_f32))
        .infer(infer)
        .cpu(|node| {
            let dtype = output_type(node)?;
            Ok(move |call: &Call<'_>| run(call, dtype))
        })
}

fn infer(node: &Node<'_>) -> Result<()> {
    EDGES.iter().try_for_each(|&(index, name)| check_scalar(node, index, name))?;
    let (shape, _) = geometry(Integers::Known(node))?;
    node.infer_output(0, Some(output_type(node)?), Some(&shape))
}

/// The output's shape, and the transform's length and the sample rate.
fn geometry(inputs: Integers<'_>) -> Result<([Dim; 2], [Dim; 2])> {
    let (len, rate) = (inputs.required(1, "dft_length", 0)?, inputs.required(2, "sample_rate", 1)?);
    let shape = [half_spectrum(len), inputs.required(0, "num_mel_bins", 0)?];
    shape::count(&shape).map(|_| (shape, [len, rate]))
}

fn run(call: &Call<'_>, dtype: DType) -> Result<()> {
    let (shape, sampling) = geometry(Integers::Given(call))?;
    let (shape, [len, rate]) = (shape::sizes(&shape)?, sampling.map(|dim| dim.size().unwrap_or(0)));
    let (rows, bands) = (shape[0], shape[1]);
    let row_of = |hertz: f64| ((len as f64 + 1.0) * hertz / rate as f64).floor();
    let [lowest, highest] = EDGES.map(|(index, name)| {
        let hertz = wide::scalar::<f64>(call, index, name)?.unwrap_or_default();
        ensure!(
            (0.0..rows as f64).contains(&row_of(hertz)),
            "`{name}` is beyond the spectrum, at {hertz}"
        );
        Ok(2595.0 * (1.0 + hertz / 700.0).log10())
    });
    let (lowest, highest) = (lowest?, highest?);
    let step = (highest - lowest) / (bands as f64 + 2.0);
    let corner = |index: usize| {
        let hertz = 700.0 * (10_f64.powf((lowest + step * index as f64) / 2595.0) - 1.0);
        (row_of(hertz) as usize).min(rows - 1)
    };
    let weights = call.scratch::<f64>(rows * bands)?;
    weights.fill(0.0);
    for band in 0..bands {
        let [start, peak, end] = [band, band + 1, band + 2].map(corner);
        for row in start..peak {
            weights[row * bands + band] = (row - start) as f64 / (peak - start) as f64;
        }
        weights[peak * bands + band] = f64::from(start <= peak);
        for row in peak..end {
            weights[row * bands + band] = (end - row) as f64 / (end - peak) as f64;
        }
    }
    wide::write(call, 0, dtype, &shape, weights)
}
