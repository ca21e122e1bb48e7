//! `MaxRoiPool`.

use opweave_plugin::{Attr, Call, Dim, Kernel, Node, Operator, Result};

use super::regions::{self, Band, Regions, Visit};
use super::roi_align::spatial_scale;
use crate::support::wide::{self, with_float};
use crate::support::{known_shape, onnx, run_dims, shape};

pub(super) fn operator() -> Operator {
    let doc = "Divides each region of an image into bins, and takes the greatest pixel of each.";
    regions::declare(onnx("MaxRoiPool", doc), "For each region: its image, x1, y1, x2 and y2.")
        .attr(Attr::new::<Vec<i64>>("pooled_shape").doc("The rows and the columns of bins."))
        .attr(spatial_scale())
        .example(regions::example(&[0.0, 0.0, 0.0, 1.0, 1.0]).attr("pooled_shape", [1, 2]))
        .infer(infer)
        .cpu(MaxRoiPool::new)
}

fn infer(node: &Node<'_>) -> Result<()> {
    let shapes = [known_shape(node, 0), known_shape(node, 1), None];
    let shape = regions::pooled(shapes, 5, MaxRoiPool::new(node)?.bins)?;
    node.infer_output(0, node.input(0)?.dtype(), Some(&shape))
}

struct MaxRoiPool {
    bins: [Dim; 2],
    scale: f32,
}

impl MaxRoiPool {
    fn new(node: &Node<'_>) -> Result<Self> {
        let bins = regions::bins(&node.attr::<Vec<i64>>("pooled_shape")?)?;
        Ok(Self { bins, scale: node.attr("spatial_scale")? })
    }

    /// A region includes its last pixel, and neighbouring bins share the pixel where they meet.
    fn taps(&self, rois: &[f32], band: Band, visit: &mut Visit<'_>) -> Result<()> {
        let Band { region, axis, index, bins, size } = band;
        let [first, last] = [2, 4].map(|at| (rois[region * 5 + at - axis] * self.scale).round());
        let step = (last - first + 1.0).max(1.0) / bins as f32;
        let edges = [(index as f32 * step).floor(), ((index + 1) as f32 * step).ceil()];
        let [start, end] = edges.map(|edge| ((first + edge) as usize).min(size));
        (start..end).for_each(|pixel| visit(pixel, 1.0));
        Ok(())
    }
}

impl Kernel for MaxRoiPool {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, rois) = (run_dims(call, 0), run_dims(call, 1));
        let shape = regions::pooled([x.as_deref(), rois.as_deref(), None], 5, self.bins)?;
        let (shape, rois) = (shape::sizes(&shape)?, wide::input::<f32>(call, 1)?);
        let regions = Regions {
            image: &|region| rois[region * 5] as i64,
            taps: &|band, visit| self.taps(rois, band, visit),
            takes_max: true,
            empty: 0.0,
        };
        with_float!(call.dtype(0)?, T => regions.pool::<T>(call, &shape))
    }
}
