//! `GridSample`.

use opweave_plugin::{
    Array, Attr, Call, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::Real;
use super::points::{self, Near, Points};
use crate::support::cpu::Cpu;
use crate::support::number::FLOATS;
use crate::support::shape::{self, Dims};
use crate::support::wide::{self, with_float};
use crate::support::{choice, known_shape, microsoft, onnx};

const RENAMED_SINCE: i64 = 20;

pub(super) fn operators() -> [Operator; 3] {
    let declare = |start: fn(&str, &str) -> Operator, modes, linear| {
        let grid = "For each point of each image, its coordinates from -1 to 1, last axis first.";
        let padding = "What lies outside the image: `zeros`, `border` or `reflection`.";
        let example = Example::new()
            .input(Array::new([1, 1, 1, 2], [2.0_f32, 4.0]))
            .input(Array::new([1, 1, 1, 2], [0.0_f32, 0.0]))
            .output(Array::new([1, 1, 1, 1], [3.0_f32]));
        start("GridSample", "Interpolates each channel of an image at the points of a grid.")
            .input(Port::new("X").doc("A batch, channels and up to three axes.").types(FLOATS))
            .input(Port::new("grid").doc(grid).types(FLOATS))
            .output(Port::new("Y").doc("Each channel at each point.").types(FLOATS))
            .attr(align_corners())
            .attr(Attr::new::<String>("mode").doc(modes).default(linear))
            .attr(Attr::new::<String>("padding_mode").doc(padding).default("zeros"))
            .example(example)
            .infer(infer)
            .cpu(GridSample::new)
    };
    let old = "`bilinear`, `nearest` or `bicubic`.";
    [
        declare(onnx, old, "bilinear").opsets(16..RENAMED_SINCE),
        declare(onnx, "`linear`, `nearest` or `cubic`.", "linear").opsets(RENAMED_SINCE..),
        declare(microsoft, old, "bilinear"),
    ]
}

pub(super) fn align_corners() -> Attr {
    let doc = "Whether -1 and 1 are the centres of the outermost pixels, and not their edges.";
    Attr::new::<bool>("align_corners").doc(doc).default(false)
}

fn sampled(x: &[Dim], grid: &[Dim]) -> Result<Dims> {
    ensure!(x.len() > 2, "{x:?} is not a batch, channels and spatial axes");
    let axes = x.len() - 2;
    let fits =
        grid.len() == x.len() && shape::agree(&[grid[0], grid[axes + 1]], &[x[0], axes.into()]);
    ensure!(fits, "a grid of the shape {grid:?} does not fit the input {x:?}");
    points::check_axes(axes)?;
    let batch = shape::unify(x[0], grid[0]).unwrap_or(x[0]);
    Ok([batch, x[1]].iter().chain(&grid[1..=axes]).copied().collect())
}

fn infer(node: &Node<'_>) -> Result<()> {
    let shapes = known_shape(node, 0).zip(known_shape(node, 1));
    let shape = shapes.map(|(x, grid)| sampled(x, grid)).transpose()?;
    node.infer_output(0, node.input(0)?.dtype(), shape.as_deref())
}

#[derive(Clone, Copy)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

#[derive(Clone, Copy)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

struct GridSample {
    mode: Mode,
    padding: Padding,
    aligns_corners: bool,
}

impl GridSample {
    fn new(node: &Node<'_>) -> Result<Self> {
        let [linear, cubic] = match node.opset() {
            ..RENAMED_SINCE => ["bilinear", "bicubic"],
            _ => ["linear", "cubic"],
        };
        let modes = [(linear, Mode::Linear), ("nearest", Mode::Nearest), (cubic, Mode::Cubic)];
        let paddings = [
            ("zeros", Padding::Zeros),
            ("border", Padding::Border),
            ("reflection", Padding::Reflection),
        ];
        Ok(Self {
            mode: choice(node, "mode", &modes)?,
            padding: choice(node, "padding_mode", &paddings)?,
            aligns_corners: node.attr("align_corners")?,
        })
    }

    /// The position in pixels for a coordinate.
    fn position<T: Real>(&self, coordinate: T, size: usize) -> f64 {
        let (one, two, size) = (T::of(1), T::of(2), T::of(size));
        match self.aligns_corners {
            true => ((coordinate + one) / two * (size - one)).cast(),
            false => (((coordinate + one) * size - one) / two).cast(),
        }
    }

    /// The index whose element stands at one that may be outside the axis, unless a zero does.
    fn source(&self, index: i64, size: usize) -> Option<usize> {
        let last = size.checked_sub(1)? as i64;
        points::inside(index, size).or_else(|| match self.padding {
            Padding::Zeros => None,
            Padding::Border => Some(index.clamp(0, last) as usize),
            Padding::Reflection => {
                // Mirrors at the edges show the outermost pixels twice.
                let twice = i64::from(!self.aligns_corners);
                let period = last.saturating_add(twice).saturating_mul(2).max(1);
                let index = index.rem_euclid(period);
                Some(if index > last { period - twice - index } else { index } as usize)
            }
        })
    }

    fn near(&self, position: f64, size: usize) -> Near {
        let keep = |taps: &[(i64, f64)]| {
            taps.iter().filter_map(|&(at, weight)| Some((self.source(at, size)?, weight))).collect()
        };
        match self.mode {
            Mode::Nearest => keep(&[(points::split(position.round_ties_even()).0, 1.0)]),
            Mode::Linear => keep(&points::linear(position)),
            Mode::Cubic => {
                let (floor, fraction) = points::split(position);
                keep(&[-1, 0, 1, 2].map(|step| (floor + step, cubic(step as f64 - fraction))))
            }
        }
    }

    fn sample<T: Real>(&self, call: &Call<'_>, shape: &[usize]) -> Result<()> {
        let (x, grid) = (wide::input::<T>(call, 0)?, wide::input::<T>(call, 1)?);
        let (spatial, count) = (&call.shape(0)?[2..], shape[2..].iter().product());
        let locate = |image: usize, point: usize, axis: usize| {
            let coordinate = grid[(image * count + point + 1) * spatial.len() - 1 - axis];
            self.near(self.position(coordinate, spatial[axis]), spatial[axis])
        };
        let points = Points { channels: shape[1], spatial, count, locate: &locate };
        wide::output(call, shape, |out| points.sample(Cpu::of(call), x, out))
    }
}

/// The weight of cubic convolution with the coefficient -0.75, at a distance of up to 2.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..=1.0 => (1.25 * x - 2.25) * x * x + 1.0,
        x => -0.75 * (((x - 5.0) * x + 8.0) * x - 4.0),
    }
}

impl Kernel for GridSample {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shape = sampled(&shape::dims(call.shape(0)?), &shape::dims(call.shape(1)?))?;
        with_float!(call.dtype(0)?, T => self.sample::<T>(call, &shape::sizes(&shape)?))
    }
}
