//! `RoiAlign`.

use opweave_plugin::{Attr, Call, Dim, Error, Kernel, Node, Operator, Port, Result, ensure};

use super::Real;
use super::regions::{self, Band, Regions, Visit};
use crate::support::list::INDICES;
use crate::support::wide::{self, with_float};
use crate::support::{choice, known_shape, onnx, run_dims, shape};

const HALF_PIXEL_SINCE: i64 = 16;
/// Bounds on the samples along one axis, which bound a call's time.
const MOST_SAMPLES_IN_BIN: i64 = 256;
const MOST_PIXELS_IN_REGION: usize = 1 << 20;

pub(super) fn operators() -> [Operator; 2] {
    let operator = || {
        let doc = "Divides each region of an image into bins, and pools samples within each.";
        let mode = "`avg`, or `max` for the greatest weighted pixel that any sample reads.";
        let samples = "The samples along each axis of a bin. 0 takes about one for each pixel.";
        let int = |name, doc, default: i64| Attr::new::<i64>(name).doc(doc).default(default);
        regions::declare(onnx("RoiAlign", doc), "For each region: x1, y1, x2 and y2.")
            .input(batch_indices())
            .attr(Attr::new::<String>("mode").doc(mode).default("avg"))
            .attr(int("output_height", "The rows of bins.", 1))
            .attr(int("output_width", "The columns of bins.", 1))
            .attr(int("sampling_ratio", samples, 0))
            .attr(spatial_scale())
            .example(regions::example(&[0.0, 0.0, 1.0, 1.0]).input([0_i64]))
            .infer(infer)
            .cpu(RoiAlign::new)
    };
    let coordinates = "`half_pixel` shifts regions by -0.5. `output_half_pixel` does not, and \
                       makes them at least one pixel wide.";
    let coordinates = Attr::new::<String>("coordinate_transformation_mode").doc(coordinates);
    [
        operator().opsets(10..HALF_PIXEL_SINCE),
        operator().opsets(HALF_PIXEL_SINCE..).attr(coordinates.default("half_pixel")),
    ]
}

pub(super) fn batch_indices() -> Port {
    Port::new("batch_indices").doc("The image of each region.").types(INDICES).rank(1)
}

pub(super) fn spatial_scale() -> Attr {
    Attr::new::<f32>("spatial_scale").doc("What turns `rois` into pixels of `X`.").default(1.0)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let shapes = [0, 1, 2].map(|index| known_shape(node, index));
    let shape = regions::pooled(shapes, 4, RoiAlign::new(node)?.bins)?;
    node.infer_output(0, node.input(0)?.dtype(), Some(&shape))
}

struct RoiAlign {
    bins: [Dim; 2],
    samples: usize,
    scale: f32,
    takes_max: bool,
    is_shifted: bool,
}

impl RoiAlign {
    fn new(node: &Node<'_>) -> Result<Self> {
        let samples: i64 = node.attr("sampling_ratio")?;
        ensure!(samples >= 0, "`sampling_ratio` must not be negative, but is {samples}");
        if samples > MOST_SAMPLES_IN_BIN {
            return Err(Error::unsupported(format!(
                "a `sampling_ratio` over {MOST_SAMPLES_IN_BIN}"
            )));
        }
        let shifts = [("half_pixel", true), ("output_half_pixel", false)];
        Ok(Self {
            bins: regions::bins(&[node.attr("output_height")?, node.attr("output_width")?])?,
            samples: samples as usize,
            scale: node.attr("spatial_scale")?,
            takes_max: choice(node, "mode", &[("avg", false), ("max", true)])?,
            is_shifted: node.opset() >= HALF_PIXEL_SINCE
                && choice(node, "coordinate_transformation_mode", &shifts)?,
        })
    }

    fn taps<T: Real>(&self, rois: &[T], band: Band, visit: &mut Visit<'_>) -> Result<()> {
        let Band { region, axis, index, bins, size } = band;
        let last = size - 1;
        let shift = T::from_f64(if self.is_shifted { 0.5 } else { 0.0 });
        let [start, end] =
            [1, 3].map(|at| rois[region * 4 + at - axis] * T::from_f64(self.scale.into()) - shift);
        let len = if self.is_shifted { end - start } else { (end - start).greater(T::of(1)) };
        let step = len / T::of(bins);
        let samples = match self.samples {
            0 if len > T::of(MOST_PIXELS_IN_REGION) => {
                return Err(Error::unsupported(format!("a region that is {len:?} pixels long")));
            }
            0 => step.cast::<f64>().ceil() as usize,
            samples => samples,
        };
        let share = if self.takes_max { 1.0 } else { 1.0 / samples as f64 };
        let mut needs_zero = self.takes_max;
        for sample in 0..samples {
            let within = T::from_f64(sample as f64 + 0.5) * step / T::of(samples);
            let position: f64 = (start + T::of(index) * step + within).cast();
            if (-1.0..=size as f64).contains(&position) {
                let position = position.clamp(0.0, last as f64);
                visit((position as usize).min(last), (1.0 - position.fract()) * share);
                visit((position as usize + 1).min(last), position.fract() * share);
            } else if std::mem::take(&mut needs_zero) {
                visit(0, 0.0);
            }
        }
        Ok(())
    }

    fn pool<T: Real>(&self, call: &Call<'_>, shape: &[usize]) -> Result<()> {
        let (rois, images) = (wide::input::<T>(call, 1)?, wide::input::<i64>(call, 2)?);
        let regions = Regions {
            image: &|region| images[region],
            taps: &|band, visit| self.taps(rois, band, visit),
            takes_max: self.takes_max,
            empty: 0.0,
        };
        regions.pool::<T>(call, shape)
    }
}

impl Kernel for RoiAlign {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shapes = [0, 1, 2].map(|index| run_dims(call, index));
        let shape = regions::pooled(shapes.each_ref().map(Option::as_deref), 4, self.bins)?;
        with_float!(call.dtype(0)?, T => self.pool::<T>(call, &shape::sizes(&shape)?))
    }
}
