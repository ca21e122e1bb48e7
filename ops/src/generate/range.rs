//! `Range`.

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result, ensure};

use crate::support::number::{Convert, FLOATS, Number, SIGNED};
use crate::support::{check_scalar, infer_shared_type, microsoft, onnx, shape, shared_type, wide};

const PORTS: [&str; 3] = ["start", "limit", "delta"];

pub(super) fn operators() -> [Operator; 3] {
    let port = |index: usize, doc| Port::new(PORTS[index]).doc(doc).types(SIGNED);
    let operator = |start: fn(&str, &str) -> Operator, delta: Port| {
        start("Range", "Makes a vector of evenly spaced numbers.")
            .input(port(0, "The first number."))
            .input(port(1, "The number before which to stop."))
            .input(delta)
            .output(Port::new("output").doc("The numbers.").types(SIGNED).rank(1))
            .infer(infer)
            .cpu(|_| Ok(run))
    };
    let stash_type = "Makes no difference: floats are computed in f64.";
    [
        operator(onnx, port(2, "The step.")).opsets(11..27),
        (operator(onnx, port(2, "The step.")).opsets(27..))
            .attr(Attr::new::<i64>("stash_type").doc(stash_type).default(1)),
        operator(microsoft, port(2, "The step. Without it, 1.").optional()),
    ]
}

/// The length depends on the inputs' elements. If all are known, the engine folds the node.
fn infer(node: &Node<'_>) -> Result<()> {
    (0..).zip(PORTS).try_for_each(|(index, name)| check_scalar(node, index, name))?;
    node.infer_output(0, infer_shared_type(node)?, Some(&[Dim::UNKNOWN]))
}

fn run(call: &Call<'_>) -> Result<()> {
    let dtype: DType = shared_type(call)?;
    if FLOATS.contains(&dtype) {
        return fill(call, |[start, limit, delta]: [f64; 3]| ((limit - start) / delta).ceil());
    }
    fill(call, |[start, limit, delta]: [i64; 3]| match (start < limit) == (delta > 0) {
        true => limit.abs_diff(start).div_ceil(delta.unsigned_abs()) as f64,
        false => 0.0,
    })
}

fn fill<T: Number>(call: &Call<'_>, count: fn([T; 3]) -> f64) -> Result<()> {
    let [start, limit, delta] = [0, 1, 2].map(|index| wide::scalar(call, index, PORTS[index]));
    let numbers @ [start, limit, delta] =
        [start?, limit?, delta?].map(|number| number.unwrap_or(T::from_f64(1.0)));
    ensure!(delta != T::default(), "`delta` is 0");
    let count = count(numbers);
    ensure!(!count.is_nan(), "cannot count from {start:?} to {limit:?} by {delta:?}");
    wide::output(call, &shape::sizes(&[shape::dim(count as usize)?])?, |out| {
        out.iter_mut().zip(0_i64..).for_each(|(out, i)| *out = start.add(delta.mul(i.cast())));
        Ok(())
    })
}
