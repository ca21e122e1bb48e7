//! `CheckIndices` and `Take`, the halves of a `Gather` whose indices go from the host to a GPU.

use opweave_plugin::{Attr, Call, DType, Example, Node, Operator, Port, Result, ensure};

use super::cuda;
use super::gather::{self, Gather};
use crate::fused::DOMAIN;
use crate::support::list::INDICES;
use crate::support::{built_in, gpu, shape, wide};
use crate::transformer::table;

pub(super) fn operators() -> [Operator; 2] {
    let axis = Attr::new::<i64>("axis").doc("The axis to pick along.").default(0);
    let example = || Example::new().input([5.0_f32, 6.0, 7.0]);
    let checked = |name| Port::new(name).doc("Indices that count from 0.").types(&[DType::I32]);
    [
        built_in(DOMAIN, "CheckIndices", "Refuses the indices that `Gather` would.")
            .input(Port::new("data").doc("What they are for.").shape_only())
            .input(Port::new("indices").doc("A negative one counts from the end.").types(INDICES))
            .output(checked("checked"))
            .attr(axis.clone())
            .attr(
                Attr::new::<Option<String>>("table")
                    .doc("A name for `data`, if none may be negative."),
            )
            .example(example().input([-1_i64, 0]).output([2, 0]))
            .infer(|node| {
                node.input(0)?
                    .shape()
                    .map(|it| shape::axis(node.attr("axis")?, it.len()))
                    .transpose()?;
                node.infer_output(0, Some(DType::I32), node.input(1)?.shape())
            })
            .cpu(|node| {
                let (axis, name) = (node.attr("axis")?, node.attr::<Option<String>>("table")?);
                Ok(move |call: &Call<'_>| check(call, axis, name.as_deref()))
            }),
        built_in(DOMAIN, "Take", "Computes `Gather`. On a GPU, it does not check the indices.")
            .input(Port::new("data").doc("A tensor of any type.").copied())
            .input(checked("indices"))
            .output(Port::new("output").doc("The slices; the axes of `indices` replace `axis`."))
            .attr(axis)
            .example(example().input([2, 0]).output([7.0_f32, 5.0]))
            .infer(gather::infer)
            .cpu(Gather::new)
            .cuda(on_cuda),
    ]
}

fn check(call: &Call<'_>, axis: i64, name: Option<&str>) -> Result<()> {
    let (data, indices) = (call.shape(0)?, wide::input::<i64>(call, 1)?);
    let axis = shape::axis(axis, data.len())?;
    for (to, &index) in call.output::<i32>(0, call.shape(1)?)?.iter_mut().zip(indices) {
        let at = match name {
            Some(name) => table::row(index, data[axis], name),
            None => gather::resolve(index, axis, data),
        };
        *to = gpu::count(at?)?.cast_signed();
    }
    Ok(())
}

fn on_cuda(node: &Node<'_>) -> Result<impl Fn(&Call<'_>) -> Result<()> + use<>> {
    gpu::require_plain(node, 1)?;
    let gather = Gather::new(node)?;
    Ok(move |call: &Call<'_>| {
        let (data, (axis, shape)) = (call.shape(0)?, gather.plan(call)?);
        ensure!(data[axis] > 0 || shape.contains(&0), "no index is in range for {data:?}");
        cuda::take(call, data[axis], data[axis + 1..].iter().product(), &shape)
    })
}
