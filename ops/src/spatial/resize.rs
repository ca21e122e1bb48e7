//! `Resize`, and `Upsample`, which came before it. They interpolate along one axis at a time.

use opweave_plugin::{
    Attr, Call, DType, Dim, Error, Example, Kernel, Node, Operator, Port, Result, TensorRef, ensure,
};

use super::sampling::{Coordinates, Filter, Rounding, Scaling};
use crate::movement::remap::{Filler, remap};
use crate::support::cpu::Cpu;
use crate::support::list::{List, list_port};
use crate::support::number::{Convert, FLOATS, Number};
use crate::support::shape::{self, Dims, PerAxis, Sizes};
use crate::support::{choice, onnx, wide};

const SCALES_INPUT_SINCE: i64 = 9;
const RENAMED_SINCE: i64 = 10;
const SIZES_SINCE: i64 = 11;
const AXES_SINCE: i64 = 18;

pub(super) fn operators() -> [Operator; 5] {
    let text = |name, doc, default| Attr::new::<String>(name).doc(doc).default(default);
    let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
    let number = |name, doc, default| Attr::new::<f64>(name).doc(doc).default(default);
    let scales = Port::new("scales").doc("A factor for each axis.").types(&[DType::F32]).on_host();
    let operator = |name| {
        onnx(name, "Changes the sizes of axes by sampling.")
            .costly()
            .input(Port::new("X").doc("A tensor of numbers, or for `nearest` of any type."))
            .output(Port::new("Y").doc("The result, with the same rank."))
            .attr(text("mode", "`nearest`, `linear` or `cubic`.", "nearest"))
            .infer(infer)
            .cpu(Resize::new)
    };
    let example = Example::new().input([1, 2]).output([1, 1, 2, 2]);
    let with_scales =
        |name| operator(name).input(scales.clone()).example(example.clone().input([2.0_f32]));
    let with_sizes = || {
        let roi =
            "For `tf_crop_and_resize`, the start on each axis and then the end, as fractions.";
        let coordinates = "How a position in the output becomes one in the input.";
        let outside = "Whether positions outside the input have no weight.";
        let rounding = "`round_prefer_floor`, `round_prefer_ceil`, `floor` or `ceil`.";
        operator("Resize")
            .input(Port::new("roi").doc(roi).types(FLOATS).on_host().optional())
            .input(scales.clone().optional())
            .input(list_port("sizes", "A size for each axis, in place of `scales`.").optional())
            .attr(text("coordinate_transformation_mode", coordinates, "half_pixel"))
            .attr(number("cubic_coeff_a", "The coefficient of the cubic curve.", -0.75))
            .attr(flag("exclude_outside", outside))
            .attr(number("extrapolation_value", "The result outside a cropped input.", 0.0))
            .attr(text("nearest_mode", rounding, "round_prefer_floor"))
            .example(example.clone().omit_input().omit_input().input([4_i64]))
    };
    let axes = "The axes that the other inputs speak of. Without it, all.";
    let aspect =
        "`stretch`, or one factor for all axes: `not_larger` or `not_smaller` than `sizes`.";
    [
        (operator("Upsample").opsets(7..SCALES_INPUT_SINCE))
            .attr(Attr::new::<Vec<f32>>("scales").doc("A factor for each axis."))
            .example(example.clone().attr("scales", [2.0])),
        with_scales("Upsample").opsets(SCALES_INPUT_SINCE..RENAMED_SINCE),
        with_scales("Resize").opsets(RENAMED_SINCE..SIZES_SINCE),
        with_sizes().opsets(SIZES_SINCE..AXES_SINCE),
        (with_sizes().opsets(AXES_SINCE..))
            .attr(flag("antialias", "Whether shrinking averages over all that it drops."))
            .attr(Attr::new::<Option<Vec<i64>>>("axes").doc(axes))
            .attr(text("keep_aspect_ratio_policy", aspect, "stretch")),
    ]
}

fn infer(node: &Node<'_>) -> Result<()> {
    let (x, resize) = (node.input(0)?, Resize::new(node)?);
    x.dtype().map_or(Ok(()), |dtype| resize.check_type(dtype))?;
    let [scales, sizes] = [resize.scales_input, 3].map(|i| node.input(i).ok().map(|it| it.value()));
    let shape = x.shape().map(|x| match (scales, sizes) {
        (Some(None), _) | (_, Some(None)) => shape::unknown(x.len()),
        _ => Ok(resize.sizes(x, scales.flatten(), sizes.flatten())?.0),
    });
    node.infer_output(0, x.dtype(), shape.transpose()?.as_deref())
}

struct Resize {
    /// Without one, the nearest element is taken.
    filter: Option<Filter>,
    rounding: Rounding,
    coordinates: Coordinates,
    extrapolation: f64,
    axes: List,
    /// Chooses one factor for all axes.
    keeps_aspect: Option<fn(f64, f64) -> f64>,
    scales_input: usize,
    /// The attribute of the oldest version.
    scales: Vec<f32>,
}

impl Resize {
    fn new(node: &Node<'_>) -> Result<Self> {
        let degree = choice(node, "mode", &[("nearest", 0), ("linear", 1), ("cubic", 3)])?;
        let mut filter = Filter {
            cubic: (degree == 3).then_some(-0.75),
            antialias: false,
            excludes_outside: false,
        };
        let mut resize = Self {
            filter: None,
            rounding: Rounding::Oldest,
            coordinates: Coordinates::Asymmetric,
            extrapolation: 0.0,
            axes: List::Omitted,
            keeps_aspect: None,
            scales_input: 1,
            scales: if node.opset() < SCALES_INPUT_SINCE { node.attr("scales")? } else { vec![] },
        };
        if node.opset() >= SIZES_SINCE {
            let roundings = [
                ("round_prefer_floor", Rounding::HalfDown),
                ("round_prefer_ceil", Rounding::HalfUp),
                ("floor", Rounding::Down),
                ("ceil", Rounding::Up),
            ];
            let coordinates = [
                ("half_pixel", Coordinates::HalfPixel),
                ("half_pixel_symmetric", Coordinates::HalfPixelSymmetric),
                ("pytorch_half_pixel", Coordinates::PytorchHalfPixel),
                ("tf_half_pixel_for_nn", Coordinates::HalfPixelForNearest),
                ("align_corners", Coordinates::AlignCorners),
                ("asymmetric", Coordinates::Asymmetric),
                ("tf_crop_and_resize", Coordinates::Crop),
            ];
            resize.rounding = choice(node, "nearest_mode", &roundings)?;
            resize.coordinates = choice(node, "coordinate_transformation_mode", &coordinates)?;
            (resize.extrapolation, resize.scales_input) = (node.attr("extrapolation_value")?, 2);
            filter.cubic = filter.cubic.and(Some(node.attr("cubic_coeff_a")?));
            filter.excludes_outside = node.attr("exclude_outside")?;
        }
        if node.opset() >= AXES_SINCE {
            let [least, greatest]: [fn(f64, f64) -> f64; 2] = [f64::min, f64::max];
            let policies =
                [("stretch", None), ("not_larger", Some(least)), ("not_smaller", Some(greatest))];
            resize.keeps_aspect = choice(node, "keep_aspect_ratio_policy", &policies)?;
            (resize.axes, filter.antialias) =
                (List::attribute(node, "axes")?, node.attr("antialias")?);
        }
        Ok(Self { filter: (degree > 0).then_some(filter), ..resize })
    }

    fn check_type(&self, dtype: DType) -> Result<()> {
        let can_blend = !matches!(dtype, DType::Bool | DType::String);
        ensure!(can_blend || self.filter.is_none(), "only `nearest` can resize {dtype} elements");
        Ok(())
    }

    /// The shape of the output, and its known sizes before they were rounded.
    fn sizes(
        &self,
        x: &[Dim],
        scales: Option<TensorRef<'_>>,
        sizes: Option<TensorRef<'_>>,
    ) -> Result<(Dims, PerAxis<f64>)> {
        let scales = scales.map_or(Ok(&self.scales[..]), |scales| scales.data::<f32>())?;
        let sizes = sizes.map_or(Ok(&[][..]), |sizes| sizes.data::<i64>())?;
        let axes = self.axes.axes(x.len())?.unwrap_or_default();
        ensure!(
            [[axes.len(), 0], [0, axes.len()]].contains(&[scales.len(), sizes.len()]),
            "either `scales` or `sizes` must have {} elements, and the other none",
            axes.len()
        );
        let size = |axis: usize| x[axis].size().map_or(f64::NAN, |size| size as f64);
        let (mut shape, mut exact) =
            (Dims::from_slice(x), (0..x.len()).map(size).collect::<PerAxis<_>>());
        let whole =
            |size: f64| if size.is_nan() { Ok(Dim::UNKNOWN) } else { shape::dim(size as usize) };
        for (&axis, &scale) in axes.iter().zip(scales).filter(|(_, scale)| **scale != 1.0) {
            ensure!(scale > 0.0 && scale.is_finite(), "a scale must be positive, not {scale}");
            exact[axis] *= f64::from(scale);
            shape[axis] = whole(f64::from(exact[axis] as f32))?; // so that 10 times 0.7 is 7
        }
        for (&axis, &asked) in axes.iter().zip(sizes) {
            let is_possible = asked == 0 || asked > 0 && size(axis) != 0.0;
            ensure!(is_possible, "cannot resize axis {axis} of {x:?} to {asked}");
            (shape[axis], exact[axis]) = ((asked as usize).into(), asked as f64);
        }
        if let Some(choose) = self.keeps_aspect.filter(|_| !sizes.is_empty()) {
            let scale = axes.iter().map(|&axis| exact[axis] / size(axis)).fold(f64::NAN, choose);
            let is_known = axes.iter().all(|&axis| x[axis].size().is_some());
            for &axis in &axes {
                exact[axis] = if is_known { (size(axis) * scale).max(0.0) } else { f64::NAN };
                shape[axis] = whole(exact[axis].round())?;
            }
        }
        shape::count(&shape).map(|_| (shape, exact))
    }

    fn scalings(&self, call: &Call<'_>) -> Result<(Sizes, PerAxis<Scaling>)> {
        let x = call.shape(0)?;
        let [scales, sizes] = [self.scales_input, 3].map(|index| call.input(index).ok());
        let (shape, exact) = self.sizes(&shape::dims(x), scales, sizes)?;
        let (shape, coordinates, region) = (shape::sizes(&shape)?, self.coordinates, [0.0, 1.0]);
        // As in PyTorch and ONNX Runtime, scales that change no size change nothing.
        let exact = if *shape == *x { x.iter().map(|&size| size as f64).collect() } else { exact };
        let scaling = |axis: usize| Scaling {
            input: x[axis],
            output: shape[axis],
            exact: exact[axis],
            region,
            coordinates,
        };
        let mut scalings: PerAxis<_> = (0..x.len()).map(scaling).collect();
        if coordinates == Coordinates::Crop {
            let axes = self.axes.axes(x.len())?.unwrap_or_default();
            let roi = wide::optional::<f64>(call, 1)?.filter(|roi| roi.len() == 2 * axes.len());
            let wrong = || Error::invalid("`roi` must have a start and an end for each axis");
            let (starts, ends) = roi.ok_or_else(wrong)?.split_at(axes.len());
            for (index, &axis) in axes.iter().enumerate() {
                scalings[axis].region = [starts[index], ends[index]];
            }
        }
        Ok((shape, scalings))
    }

    fn blend<T: Number>(
        &self,
        call: &Call<'_>,
        filter: Filter,
        scalings: &[Scaling],
        out: &mut [T],
    ) -> Result<()> {
        // Axes that shrink go first, so that no step is larger than the input or the output. Of
        // those that grow, the innermost goes first, since it is the slowest.
        let mut axes: PerAxis<_> =
            (0..scalings.len()).rev().filter(|&axis| !scalings[axis].changes_nothing()).collect();
        axes.sort_by_key(|&axis| scalings[axis].output > scalings[axis].input);
        let (mut from, mut shape) = (wide::input::<T>(call, 0)?, Sizes::from_slice(call.shape(0)?));
        let width = |shape: &[usize], axis: usize| shape[axis + 1..].iter().product();
        let Some((&last, others)) = axes.split_last() else {
            out.copy_from_slice(from);
            return Ok(());
        };
        for &axis in others {
            shape[axis] = scalings[axis].output;
            let to = call.scratch(shape.iter().product())?;
            filter.interpolate(Cpu::of(call), &scalings[axis], width(&shape, axis), from, to)?;
            from = to;
        }
        shape[last] = scalings[last].output;
        filter.interpolate(Cpu::of(call), &scalings[last], width(&shape, last), from, out)?;
        for &axis in axes.iter().filter(|_| self.coordinates == Coordinates::Crop) {
            scalings[axis].extrapolate(width(&shape, axis), self.extrapolation.cast(), out);
        }
        Ok(())
    }
}

impl Kernel for Resize {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (dtype, (shape, scalings)) = (call.dtype(0)?, self.scalings(call)?);
        self.check_type(dtype)?;
        let Some(filter) = self.filter else {
            let nearest = |axis: usize, index| scalings[axis].nearest(index, self.rounding);
            return remap(call, &shape, Filler::Number(self.extrapolation), &nearest);
        };
        if matches!(dtype, DType::F16 | DType::BF16 | DType::F32) {
            return wide::output::<f32>(call, &shape, |out| {
                self.blend(call, filter, &scalings, out)
            });
        }
        wide::output::<f64>(call, &shape, |out| {
            self.blend(call, filter, &scalings, out)?;
            let truncates = filter.cubic.is_none() && !filter.antialias; // as ONNX Runtime does
            // The margin keeps a whole number that was missed by rounding from losing 1.
            let whole = |x: f64| {
                if truncates { (x + 1e-6_f64.copysign(x)).trunc() } else { x.round_ties_even() }
            };
            out.iter_mut().filter(|_| dtype != DType::F64).for_each(|x| *x = whole(*x));
            Ok(())
        })
    }
}
