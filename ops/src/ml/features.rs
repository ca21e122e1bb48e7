//! Operators that change numeric features and keep their shape: `Binarizer`, `Imputer`,
//! `Normalizer` and `Scaler`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::table::Items;
use super::{FEATURES, as_matrix, f32_port, floats, floats_attr, ints_attr, samples_port};
use crate::support::cpu::Cpu;
use crate::support::number::{Convert, FLOATS, Number};
use crate::support::wide::{self, with_float};
use crate::support::{choice, infer_like_input, known_shape, ml, shape};

pub(super) fn operators() -> [Operator; 4] {
    let port = |name, doc| Port::new(name).doc(doc).types(FEATURES);
    let samples = "N rows of C features, or one row as a vector.";
    let binarizer = ml("Binarizer", "Replaces what is above a threshold by 1, and the rest by 0.")
        .input(port("X", "A tensor of any shape."))
        .output(port("Y", "Ones and zeros, in the same type."))
        .attr(Attr::new::<f32>("threshold").doc("The greatest number that gives 0.").default(0.0))
        .infer(infer_like_input)
        .cpu(|node| {
            let threshold = f64::from(node.attr::<f32>("threshold")?);
            Ok(move |call: &Call<'_>| binarize(call, threshold))
        });
    let replaced = "The float that marks a missing value. It may be NaN.";
    let imputer = ml("Imputer", "Replaces missing values.")
        .input(port("X", samples))
        .output(port("Y", "The result."))
        .attr(floats_attr("imputed_value_floats", "A float for each feature, or one for all."))
        .attr(ints_attr("imputed_value_int64s", "The same for integers."))
        .attr(Attr::new::<f32>("replaced_value_float").doc(replaced).default(0.0))
        .attr(Attr::new::<i64>("replaced_value_int64").doc("The same for integers.").default(0))
        .example(Example::new().attr("imputed_value_floats", [7.0]).input([0.0_f32, 1.0]))
        .infer(infer_like_input)
        .cpu(Imputer::new);
    let norm =
        "`MAX` for the greatest element, `L1` or `L2`. A row whose norm is 0 stays as it is.";
    let normalizer = ml("Normalizer", "Divides each row by its norm.")
        .input(samples_port())
        .output(f32_port("Y", "The result."))
        .attr(Attr::new::<String>("norm").doc(norm).default("MAX"))
        .infer(infer_f32)
        .cpu(|node| {
            let norm = choice(node, "norm", &NORMS)?;
            Ok(move |call: &Call<'_>| normalize(call, norm))
        });
    let scaler = ml("Scaler", "Computes (X - `offset`) · `scale`.")
        .input(port("X", samples))
        .output(f32_port("Y", "The result."))
        .attr(floats_attr("offset", "One for each feature, or one for all. Without it, 0."))
        .attr(floats_attr("scale", "One for each feature, or one for all. Without it, 1."))
        .infer(infer_f32)
        .cpu(Scaler::new);
    [binarizer, imputer, normalizer, scaler]
}

fn infer_f32(node: &Node<'_>) -> Result<()> {
    node.infer_output(0, Some(DType::F32), known_shape(node, 0))
}

/// The number of features: the size of the second axis, or of the only one.
fn feature_count<T: Copy + From<usize>>(shape: &[T]) -> T {
    shape.get(1).or(shape.first()).map_or(1.into(), |&size| size)
}

fn binarize(call: &Call<'_>, threshold: f64) -> Result<()> {
    with_float!(if call.dtype(0)? == DType::F32 { DType::F32 } else { DType::F64 }, T => {
        let (x, threshold) = (wide::input::<T>(call, 0)?, T::from_f64(threshold));
        wide::output(call, call.shape(0)?, |out: &mut [T]| {
            out.iter_mut().zip(x).for_each(|(out, &x)| *out = T::from(x > threshold));
            Ok(())
        })
    })
}

struct Imputer {
    values: Items,
    missing: (f32, i64),
}

impl Imputer {
    fn new(node: &Node<'_>) -> Result<Self> {
        let values = Items::one_of(node, &["imputed_value_floats", "imputed_value_int64s"])?;
        let missing = (node.attr("replaced_value_float")?, node.attr("replaced_value_int64")?);
        let imputer = Self { values, missing };
        node.input(0)?.dtype().map_or(Ok(()), |dtype| imputer.check(dtype)).map(|()| imputer)
    }

    fn check(&self, dtype: DType) -> Result<()> {
        let fits = FLOATS.contains(&dtype) == FLOATS.contains(&self.values.dtype());
        ensure!(fits, "`X` is {dtype}, but the imputed values are {}", self.values.dtype());
        Ok(())
    }
}

impl Kernel for Imputer {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        self.check(call.dtype(0)?)?;
        match &self.values {
            Items::Ints(_, values) => impute(call, self.missing.1, values),
            Items::Floats(_, values) => {
                let missing = self.missing.0;
                with_float!(call.dtype(0)?, T => impute::<T, _>(call, missing.cast(), values))
            }
            Items::Strings(_) => unreachable!("only lists of numbers are read"),
        }
    }
}

fn impute<T: Number, V: Convert>(call: &Call<'_>, missing: T, values: &[V]) -> Result<()> {
    let (x, shape) = (wide::input::<T>(call, 0)?, call.shape(0)?);
    let values = if values.len() == feature_count(shape) { values } else { &values[..1] };
    wide::output(call, shape, |out| {
        for ((out, &x), value) in out.iter_mut().zip(x).zip(values.iter().cycle()) {
            *out = if x == missing || x.is_nan() && missing.is_nan() { value.cast() } else { x };
        }
        Ok(())
    })
}

type Norm = fn(&[f32]) -> f64;

const NORMS: [(&str, Norm); 3] = [
    ("MAX", |row| row.iter().copied().fold(f32::MIN, f32::max).into()),
    ("L1", |row| row.iter().map(|&x| f64::from(x).abs()).sum()),
    ("L2", |row| row.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>().sqrt()),
];

fn normalize(call: &Call<'_>, norm: Norm) -> Result<()> {
    let (x, shape) = (wide::input::<f32>(call, 0)?, call.shape(0)?);
    let [_, width] = as_matrix(shape)?;
    Cpu::of(call).split(call.output::<f32>(0, shape)?, width, 16, &|start, out| {
        for (out, row) in out.chunks_exact_mut(width).zip(x[start..].chunks_exact(width)) {
            let divisor = Some(norm(row)).filter(|&norm| norm != 0.0).unwrap_or(1.0);
            out.iter_mut().zip(row).for_each(|(out, &x)| *out = (f64::from(x) / divisor) as f32);
        }
        Ok(())
    })
}

/// The offset and the scale of each feature, or of all.
struct Scaler(Vec<(f32, f32)>);

impl Scaler {
    fn new(node: &Node<'_>) -> Result<Self> {
        let (offsets, scales) = (floats(node, "offset")?, floats(node, "scale")?);
        let (lens, len) = ([offsets.len(), scales.len()], offsets.len().max(scales.len()).max(1));
        let agree = lens.iter().all(|&own| own <= 1 || own == len);
        ensure!(agree, "`offset` has {} items, but `scale` has {}", lens[0], lens[1]);
        let item = |list: &[f32], at: usize| list.get(at).or(list.first()).copied();
        let pair = |at| (item(&offsets, at).unwrap_or(0.0), item(&scales, at).unwrap_or(1.0));
        let scaler = Self((0..len).map(pair).collect());
        known_shape(node, 0).map_or(Ok(()), |shape| scaler.check(shape)).map(|()| scaler)
    }

    fn check(&self, shape: &[Dim]) -> Result<()> {
        match self.0.len() {
            1 => Ok(()),
            len => super::check_features(feature_count(shape), len),
        }
    }

    fn scale<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let (x, out) = (wide::input::<T>(call, 0)?, call.output::<f32>(0, call.shape(0)?)?);
        let width = self.0.len();
        Cpu::of(call).split(out, width, 2, &|start, out| {
            for (out, row) in out.chunks_exact_mut(width).zip(x[start..].chunks_exact(width)) {
                for ((out, x), (offset, scale)) in out.iter_mut().zip(row).zip(&self.0) {
                    *out = x.sub(offset.cast()).mul(scale.cast()).cast();
                }
            }
            Ok(())
        })
    }
}

impl Kernel for Scaler {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        self.check(&shape::dims(call.shape(0)?))?;
        with_float!(call.dtype(0)?, T => self.scale::<T>(call))
    }
}
