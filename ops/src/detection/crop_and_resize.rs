//! `com.microsoft.CropAndResize`, which models from TensorFlow have.

use opweave_plugin::{Attr, Call, Dim, Kernel, Node, Operator, Result};

use super::regions::{self, Band, Regions, Visit};
use super::roi_align::batch_indices;
use crate::support::list::{INDICES, ListSource, list_port};
use crate::support::wide::{self, with_float};
use crate::support::{choice, known_shape, microsoft, run_dims, shape};

const SIZE: ListSource = ListSource::Input(3);

pub(super) fn operator() -> Operator {
    let doc = "Samples each region of an image at evenly spaced points, from corner to corner.";
    let rois = "For each region: y1, x1, y2 and x2, as fractions of the image.";
    let outside = "The result outside the image.";
    regions::declare(microsoft("CropAndResize", doc), rois)
        .input(batch_indices())
        .input(list_port("crop_size", "The rows and the columns of points.").types(INDICES).rank(1))
        .attr(Attr::new::<f64>("extrapolation_value").doc(outside).default(0.0))
        .attr(Attr::new::<String>("mode").doc("`bilinear` or `nearest`.").default("bilinear"))
        .example(regions::example(&[0.0, 0.0, 1.0, 1.0]).input([0]).input([3, 3]))
        .infer(infer)
        .cpu(|node| {
            Ok(CropAndResize {
                is_nearest: choice(node, "mode", &[("bilinear", false), ("nearest", true)])?,
                outside: node.attr("extrapolation_value")?,
            })
        })
}

fn infer(node: &Node<'_>) -> Result<()> {
    let bins = SIZE.infer(node)?.items().map_or(Ok([Dim::UNKNOWN; 2]), regions::bins)?;
    let shape = regions::pooled([0, 1, 2].map(|index| known_shape(node, index)), 4, bins)?;
    node.infer_output(0, node.input(0)?.dtype(), Some(&shape))
}

struct CropAndResize {
    is_nearest: bool,
    outside: f64,
}

impl CropAndResize {
    fn taps(&self, rois: &[f32], band: Band, visit: &mut Visit<'_>) -> Result<()> {
        let Band { region, axis, index, bins, size } = band;
        let ([start, end], last) = ([0, 2].map(|at| rois[region * 4 + at + axis]), size - 1);
        let position = match bins - 1 {
            0 => 0.5 * (start + end) * last as f32,
            steps if index == steps => end * last as f32,
            steps => {
                start * last as f32 + index as f32 * ((end - start) * last as f32 / steps as f32)
            }
        };
        let pixel = |whole: f32| (whole as usize).min(last);
        match (0.0..=last as f32).contains(&position) {
            false => {}
            true if self.is_nearest => visit(pixel(position.round()), 1.0),
            true => {
                visit(pixel(position.floor()), 1.0 - f64::from(position.fract()));
                visit(pixel(position.ceil()), position.fract().into());
            }
        }
        Ok(())
    }
}

impl Kernel for CropAndResize {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let bins = regions::bins(SIZE.read(call)?.items().unwrap_or_default())?;
        let shapes = [0, 1, 2].map(|index| run_dims(call, index));
        let shape = regions::pooled(shapes.each_ref().map(Option::as_deref), 4, bins)?;
        let (rois, images) = (wide::input::<f32>(call, 1)?, wide::input::<i64>(call, 2)?);
        let regions = Regions {
            image: &|region| images[region],
            taps: &|band, visit| self.taps(rois, band, visit),
            takes_max: false,
            empty: self.outside,
        };
        with_float!(call.dtype(0)?, T => regions.pool::<T>(call, &shape::sizes(&shape)?))
    }
}
