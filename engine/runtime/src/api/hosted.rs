//! What the Python package needs to host operators, beyond the SDK. It is not a stable interface.
//!
//! A function may keep its inputs, and its exception must reach the caller, so these kernels work with
//! the engine's own tensors and errors.

use std::collections::BTreeMap;

use opweave_plugin::{__private as sdk, Array, Plugin};

use super::Engine;
use crate::base::{Error, ErrorKind, Origin, Result};
use crate::graph::{Attr, Body, Node, Outputs};
use crate::operator::format::SCRIPT_LOADER;
pub use crate::operator::format::ScriptLoader;
use crate::operator::host::{Frame, Planning, Request};
use crate::operator::{OperatorInfo, isolation};
use crate::tensor::Tensor;

/// Lets this process load `.py` files itself.
pub fn set_script_loader(loader: ScriptLoader) {
    _ = SCRIPT_LOADER.set(loader);
}

/// Whether this process was started as a worker.
pub fn is_worker() -> bool {
    isolation::is_worker()
}

/// Like [`Engine::register`], in place of the plugin that has the same key.
pub fn register(
    engine: &Engine,
    key: &str,
    name: &str,
    setup: impl FnOnce(&mut Plugin<'_>) -> Result<()>,
) -> Result<()> {
    engine.0.resources.registry.replace_in_process(key, name, |plugin| Ok(setup(plugin)?))?;
    engine.0.calls.plans.clear();
    Ok(())
}

/// The newest version of an operator, such as `MatMul` or `probe.Sleep`, or that for an opset.
pub fn describe(engine: &Engine, operator: &str, opset: Option<i64>) -> Result<OperatorInfo> {
    let (domain, name) = operator.rsplit_once('.').unwrap_or(("", operator));
    let found = engine.0.resources.registry.catalog().find(domain, name, opset);
    Ok(found.map_err(|error| error.context("unknown operator"))?.0.info.clone())
}

/// How many outputs a call gets if it does not say.
pub fn usual_outputs(operator: &OperatorInfo) -> usize {
    operator.usual_outputs()
}

/// An error that has arisen in a node, of an operator, from a plugin.
pub fn error_in(kind: ErrorKind, message: &str, origin: (String, String, Option<String>)) -> Error {
    let (node, operator, plugin) = origin;
    Error::new(kind, message).arising_in(|| Origin { node, operator, plugin })
}

/// What a source fails with when it has no more data.
pub fn end_of_data() -> Error {
    Error::end_of_data()
}

/// A copy of a tensor, for an operator's description.
pub fn array(tensor: &Tensor) -> opweave_plugin::Result<Array> {
    tensor.raw()?;
    // SAFETY: a tensor in host memory describes itself truly.
    unsafe { sdk::copy_tensor(&tensor.to_abi()) }
}

/// The attributes that a node sets or that have defaults.
///
/// # Safety
/// The operator must have been added to an engine of this copy of the library.
pub unsafe fn attrs(node: &opweave_plugin::Node<'_>) -> BTreeMap<String, Attr> {
    // SAFETY: by the caller's promise, this is what the handle points at.
    let spec = unsafe { &*sdk::raw_node(node).cast::<Planning<'_>>() }.spec;
    let declared = &spec.operator.info.attrs;
    let names = declared.iter().map(|attr| attr.name.clone());
    let others = spec.attrs[declared.len()..].chunks(2).filter_map(|pair| match pair {
        [Some(Attr::String(name)), value] => Some((String::from_utf8_lossy(name).into(), value)),
        _ => None,
    });
    let plain =
        |value: &Attr| value.as_list().map_or(value.clone(), |list| Attr::List(list.into()));
    let all = names.zip(&spec.attrs).chain(others);
    all.filter_map(|(name, value)| Some((name, plain(value.as_ref()?)))).collect()
}

/// A call of a hosted operator.
#[derive(Clone, Copy)]
pub struct Call<'a>(&'a Frame<'a>);

impl<'a> Call<'a> {
    /// # Safety
    /// As for [`attrs`].
    #[inline]
    pub unsafe fn of(call: &'a opweave_plugin::Call<'_>) -> Self {
        // SAFETY: by the caller's promise, this is what the handle points at.
        Self(unsafe { Frame::of(sdk::raw_call(call)) })
    }

    /// Its inputs, which may be kept. So a worker's are copied, since the next call overwrites them,
    /// as are those that the caller has lent and may refill. A pure operator keeps nothing.
    pub fn inputs(self) -> impl Iterator<Item = Result<Option<Tensor>>> {
        let is_borrowed = self.0.is_in_worker() && !self.0.kernel.operator.finishes_later;
        let keep = move |input: &Tensor| match (is_borrowed, self.0.kernel.operator.info.pure) {
            (true, _) => self.copy(input),
            (_, true) => Ok(input.clone()),
            _ => input.clone().unlent(&self.0.resources().host),
        };
        self.0.inputs.iter().map(move |input| input.as_ref().map(keep).transpose())
    }

    /// How many outputs the node has.
    pub fn num_outputs(self) -> usize {
        self.0.kernel.num_outputs
    }

    /// A copy in the engine's memory.
    pub fn copy(self, tensor: &Tensor) -> Result<Tensor> {
        tensor.copy_in(|bytes| self.0.resources().host.storage(bytes))
    }

    /// Sets all outputs, or fails the call.
    pub fn finish(self, outputs: Result<Vec<Tensor>>) {
        self.0.adopt(outputs.map(Into::into));
    }

    /// Whether this is a worker, and the call came from its host.
    pub fn is_isolated(self) -> bool {
        self.0.is_in_worker()
    }

    /// Whether its run has been cancelled.
    pub fn is_cancelled(self) -> bool {
        self.0.is_cancelled()
    }

    /// Like [`Engine::call`], as a nested call.
    pub fn call(self, node: Node, inputs: Vec<Option<Tensor>>) -> Result<Vec<Tensor>> {
        let Node { body: Body::Operator { domain, name }, opset, attrs, outputs, .. } = node else {
            return Err(Error::misuse("a model is not an operator"));
        };
        let (inputs, given) = (inputs.into(), vec![]);
        let num_outputs = if let Outputs::Count(count) = outputs { Some(count) } else { None };
        let request = Request { domain, name, opset, attrs, inputs, num_outputs, given };
        Ok(self.0.wait_for_nested(self.0.start_nested(Box::new(request))?)?.into_vec())
    }
}
