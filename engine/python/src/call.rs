//! Calling one operator, with no graph around it.

use opweave::{Node, RunOptions, Tensor, hosted};
use pyo3::prelude::*;

use crate::engine::Engine;
use crate::error::OrRaise;
use crate::{attr, kernel, value, wait};

type Object<'py> = Bound<'py, PyAny>;

/// Without an engine, the call nests in the operator that this thread runs.
#[pyfunction]
pub(crate) fn call<'py>(
    py: Python<'py>,
    engine: Option<&Engine>,
    operator: &str,
    inputs: Vec<Option<Object<'py>>>,
    attrs: Vec<(String, Object<'py>)>,
    outputs: Option<usize>,
    opset: Option<i64>,
) -> PyResult<Vec<Object<'py>>> {
    let mut node = Node::new("call", operator);
    for (name, value) in &attrs {
        node = node.attr(name, attr::import(value)?);
    }
    node = opset.into_iter().fold(node, Node::opset);
    node = outputs.into_iter().fold(node, Node::outputs);
    let mut loans = Vec::new();
    let mut import = |input| value::import(input, &mut loans)?.or_raise(py);
    let inputs = inputs.iter().map(|input| input.as_ref().map(&mut import).transpose());
    let inputs = inputs.collect::<PyResult<Vec<_>>>()?;

    let results: opweave::Result<Vec<Tensor>> = match engine {
        Some(Engine(engine)) => wait::for_future(py, async {
            if outputs.is_none() {
                node = node
                    .outputs(hosted::usual_outputs(&hosted::describe(engine, operator, opset)?));
            }
            let results = engine.call(node, inputs, &RunOptions::default()).await?;
            Ok(results.into_iter().map(|(_, tensor)| tensor).collect())
        })?,
        None => {
            py.detach(|| kernel::with_current(|call| call.ok_or_else(outside)?.call(node, inputs)))
        }
    };
    loans.into_iter().for_each(|loan| loan.end(py));
    results.or_raise(py)?.into_iter().map(|tensor| value::export(py, tensor)).collect()
}

fn outside() -> opweave::Error {
    opweave::Error::new(opweave::ErrorKind::Misuse, "this thread runs no operator")
}
