//! `RandomNormal` and `RandomUniform`, and their variants that take the shape of a tensor.

use opweave_plugin::{Attr, Call, DType, Example, Kernel, Node, Operator, Port, Result};

use super::stream::Stream;
use super::{check_type, chosen_type, draw, random};
use crate::support::known_shape;
use crate::support::list::List;
use crate::support::number::FLOATS;
use crate::support::shape::{self, Dims};
use crate::support::wide::with_float;

#[derive(Clone, Copy, PartialEq)]
enum Distribution {
    Normal,
    Uniform,
}

impl Distribution {
    /// The names and the meanings of its parameters, whose defaults are 0 and 1.
    fn parameters(self) -> [(&'static str, &'static str); 2] {
        match self {
            Self::Normal => [("mean", "The mean."), ("scale", "The standard deviation.")],
            Self::Uniform => [("low", "The least number."), ("high", "The end of the range.")],
        }
    }
}

pub(super) fn operators() -> [Operator; 4] {
    let [normal, uniform] =
        [("RandomNormal", Distribution::Normal), ("RandomUniform", Distribution::Uniform)];
    [shaped(normal), like(normal), shaped(uniform), like(uniform)]
}

fn shaped((name, distribution): (&str, Distribution)) -> Operator {
    operator(name, distribution, "Without it, f32.")
        .attr(Attr::new::<Vec<i64>>("shape").doc("The shape."))
        .example(Example::new().attr("shape", [2, 3]))
}

fn like((name, distribution): (&str, Distribution)) -> Operator {
    let input = Port::new("input").doc("A tensor of the shape to fill.").types(DType::ALL);
    operator(&format!("{name}Like"), distribution, "Without it, the input's.")
        .input(input.shape_only())
}

fn operator(name: &str, distribution: Distribution, default_type: &str) -> Operator {
    let kind = if distribution == Distribution::Normal { "normal" } else { "uniform" };
    let dtype = format!("The type, as ONNX numbers it. {default_type}");
    let [(first, first_doc), (second, second_doc)] = distribution.parameters();
    random(name, &format!("Fills a tensor with numbers of a {kind} distribution."))
        .output(Port::new("output").doc("The numbers.").types(FLOATS))
        .attr(Attr::new::<f32>(first).doc(first_doc).default(0.0))
        .attr(Attr::new::<f32>(second).doc(second_doc).default(1.0))
        .attr(Attr::new::<Option<i64>>("dtype").doc(&dtype))
        .infer(move |node| {
            let fill = Fill::new(node, distribution)?;
            node.infer_output(0, fill.dtype, fill.shape.as_deref().or(known_shape(node, 0)))
        })
        .cpu(move |node| Fill::new(node, distribution))
}

/// What it lacks of the type and the shape is the input's.
struct Fill {
    distribution: Distribution,
    parameters: [f64; 2],
    seed: Option<f32>,
    dtype: Option<DType>,
    shape: Option<Dims>,
}

impl Fill {
    fn new(node: &Node<'_>, distribution: Distribution) -> Result<Self> {
        let (default, shape) = match node.input(0) {
            Ok(input) => (input.dtype(), None),
            Err(_) => (Some(DType::F32), List::attribute(node, "shape")?.shape()?),
        };
        let dtype = chosen_type(node, FLOATS)?.or(default).map(|dtype| check_type(dtype, FLOATS));
        let [first, second] = distribution.parameters().map(|(name, _)| node.attr(name));
        let (parameters, seed) = ([first?, second?], node.attr("seed")?);
        Ok(Self { distribution, parameters, seed, dtype: dtype.transpose()?, shape })
    }
}

impl Kernel for Fill {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let dtype = self.dtype.map_or_else(|| check_type(call.dtype(0)?, FLOATS), Ok)?;
        let shape = match &self.shape {
            Some(shape) => shape::sizes(shape)?,
            None => shape::sizes(&shape::dims(call.shape(0)?))?,
        };
        let (mut stream, [first, second]) = (Stream::new(call, self.seed, dtype), self.parameters);
        // A fraction keeps only the bits that the type has, so that none rounds up to 1.
        let steps = match dtype {
            DType::F16 => Some(2048.0),
            DType::BF16 => Some(256.0),
            _ => None,
        };
        let shorten = |x: f64| steps.map_or(x, |steps| (x * steps).floor() / steps);
        let mut next = |_| match self.distribution {
            Distribution::Normal => first + second * stream.normal(),
            Distribution::Uniform => first + (second - first) * shorten(stream.fraction()),
        };
        with_float!(dtype, T => draw::<T>(call, dtype, &shape, &mut next))
    }
}
