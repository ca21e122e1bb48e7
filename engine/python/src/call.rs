//! Calling one operator, with no graph around it.

use std::sync::Mutex;

use opweave::{Error, ErrorKind, Node, RunOptions, Tensor, hosted};
use pyo3::prelude::*;

use crate::engine::Engine;
use crate::error::OrRaise;
use crate::{attr, kernel, value, wait};

type Object<'py> = Bound<'py, PyAny>;

/// Starting is apart from waiting, so that the package can fix what the name means under a lock.
#[pyclass(frozen, module = "opweave._opweave")]
pub(crate) struct Call(Mutex<Option<Started>>);

enum Started {
    Run(opweave::PendingRun),
    Nested(opweave::Result<Vec<Tensor>>),
}

#[pymethods]
impl Call {
    /// Without an engine, it uses the operators of the call that this thread is in, and has ended
    /// when this returns.
    #[new]
    fn new<'py>(
        py: Python<'py>,
        engine: Option<&Engine>,
        operator: &str,
        inputs: Vec<Option<Object<'py>>>,
        attrs: Vec<(String, Object<'py>)>,
        outputs: Option<usize>,
        opset: Option<i64>,
    ) -> PyResult<Self> {
        let mut node = opset.into_iter().fold(Node::new("call", operator), Node::opset);
        for (name, value) in &attrs {
            node = node.attr(name, attr::import(value)?);
        }
        let import = |input| value::import(input, &mut Vec::new())?.or_raise(py);
        let inputs = inputs.iter().map(|input| input.as_ref().map(import).transpose());
        let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
        let start = || {
            let Some(Engine(engine)) = engine else {
                let node = outputs.into_iter().fold(node, Node::outputs);
                let nest =
                    |call: Option<hosted::Call<'_>>| call.ok_or_else(misuse)?.call(node, inputs);
                return Ok(Started::Nested(kernel::with_current(nest)));
            };
            let usual = hosted::usual_outputs(&hosted::describe(engine, operator, opset)?);
            let node = node.outputs(outputs.unwrap_or(usual));
            Ok(Started::Run(engine.call(node, inputs, &RunOptions::default())))
        };
        Ok(Self(Some(py.detach(start).or_raise(py)?).into()))
    }

    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        let unnamed = |named: opweave::Tensors| named.into_iter().map(|it| it.1).collect();
        let results = match kernel::take(&self.0) {
            Some(Started::Nested(results)) => results,
            Some(Started::Run(run)) if kernel::is_in_operator() => {
                py.detach(|| run.wait()).map(unnamed)
            }
            Some(Started::Run(run)) => wait::for_future(py, run)?.map(unnamed),
            None => Err(misuse()),
        };
        results.or_raise(py)?.into_iter().map(|tensor| value::export(py, tensor)).collect()
    }
}

fn misuse() -> Error {
    Error::new(ErrorKind::Misuse, "there is no such call on this thread")
}
