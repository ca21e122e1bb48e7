//! Registering operators that are written in Python, from what `_operator.py` has read in their
//! signatures.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use opweave::opweave_plugin::{self, __private as sdk, Device, Example, Operator, Plugin, Port};
use opweave::{DType, hosted};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::bell::Bell;
use crate::error::{self, OrRaise, invalid};
use crate::gil::{self, Held};
use crate::kernel::{Function, Kernel, Stateful};
use crate::{attr, queue, value};

type Object<'py> = Bound<'py, PyAny>;

static SCRIPT_LOADER: Mutex<Option<Arc<Held>>> = Mutex::new(None);

#[derive(FromPyObject)]
struct Definition<'py> {
    domain: String,
    name: String,
    doc: String,
    inputs: Vec<PortDefinition>,
    outputs: Vec<PortDefinition>,
    attrs: Vec<AttrDefinition<'py>>,
    open_attrs: bool,
    returns_tuple: bool,
    pure: bool,
    state: Option<String>,
    backward_name: String,
    /// The attributes, the inputs, the outputs, and the kind of error if it fails.
    lowered_examples: Vec<ExampleDefinition<'py>>,
    /// For an `async` one: that of the loop which runs it.
    bell: Option<Bell>,
}

type ExampleDefinition<'py> =
    (Vec<(String, Object<'py>)>, Vec<Option<Object<'py>>>, Vec<Object<'py>>, Option<String>);

#[derive(FromPyObject)]
struct PortDefinition {
    name: String,
    types: Vec<String>,
    optional: bool,
    variadic: bool,
}

#[derive(FromPyObject)]
struct AttrDefinition<'py> {
    name: String,
    /// One of the ABI's kinds.
    code: u32,
    required: bool,
    is_file: bool,
    lowered_default: Option<Object<'py>>,
}

impl PortDefinition {
    fn to_port(&self) -> Port {
        let is_listed = |dtype: &DType| self.types.iter().any(|name| name == dtype.name());
        let types: Vec<_> = DType::ALL.iter().copied().filter(is_listed).collect();
        let port = Port::new(&self.name).types(&types);
        let port = if self.optional { port.optional() } else { port };
        if self.variadic { port.variadic() } else { port }
    }
}

pub(crate) fn describe(definition: &Object<'_>) -> PyResult<Operator> {
    let it: Definition<'_> = definition.extract()?;
    let mut operator = Operator::new(&it.domain, &it.name).doc(&it.doc).backward(&it.backward_name);
    operator = it.inputs.iter().map(PortDefinition::to_port).fold(operator, Operator::input);
    operator = it.outputs.iter().map(PortDefinition::to_port).fold(operator, Operator::output);
    for AttrDefinition { name, code, required, is_file, lowered_default } in &it.attrs {
        let declared = sdk::attr_of_kind(name, *code, *required, *is_file);
        operator = operator.attr(match lowered_default {
            Some(default) => declared.default(attr::describe(default)?),
            None => declared,
        });
    }
    for given in &it.lowered_examples {
        operator = operator.example(example(definition.py(), given)?);
    }
    if it.open_attrs {
        operator = operator.open_attrs();
    }
    if it.pure {
        operator = operator.pure();
    }
    if it.bell.is_some() {
        operator = operator.never_blocks().finishes_later();
    }
    let (definition, Definition { returns_tuple, bell, state, .. }) =
        (definition.clone().into(), it);
    let function = Arc::new(Function { definition, returns_tuple, bell });
    let kernel = move |node: &opweave_plugin::Node<'_>| Kernel::new(function.clone(), node);
    Ok(match state.as_deref() {
        None => operator.cpu(move |node| Ok(kernel(node))),
        Some("pooled") => {
            operator.stateful(Device::Cpu, move |it| Ok(Stateful::<false>(kernel(it))))
        }
        Some(_) => operator.stateful(Device::Cpu, move |node| Ok(Stateful::<true>(kernel(node)))),
    })
}

fn example(
    py: Python<'_>,
    (attrs, inputs, outputs, fails): &ExampleDefinition<'_>,
) -> PyResult<Example> {
    let array = |given: &Object<'_>| {
        hosted::array(&value::copy(given)?).map_err(error::from_sdk).or_raise(py)
    };
    let mut example = Example::new();
    for (name, value) in attrs {
        example = example.attr(name, attr::describe(value)?);
    }
    for input in inputs {
        example = match input {
            Some(input) => example.input(array(input)?),
            None => example.omit_input(),
        };
    }
    for output in outputs {
        example = example.output(array(output)?);
    }
    let Some(name) = fails else { return Ok(example) };
    let kind = error::kind(name).ok_or_else(|| invalid(format!("`{name}` is not a kind of error")));
    Ok(example.fails(sdk::error_kind(kind.or_raise(py)? as i32)))
}

/// Names the function that gives the definitions in a file, from its path and its content.
#[pyfunction]
pub(crate) fn set_script_loader(loader: Object<'_>) {
    *SCRIPT_LOADER.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(loader.into()));
    hosted::set_script_loader(load_script);
}

fn load_script(plugin: &mut Plugin<'_>, path: &Path, source: &[u8]) -> opweave::Result<()> {
    let operators = gil::enter(|py| {
        let loader = SCRIPT_LOADER.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let loader = loader.ok_or_else(|| invalid("nothing can load a Python file"))?;
        queue::open(); // a worker has no engine to do that
        let load = || -> PyResult<Vec<_>> {
            let definitions =
                gil::call(loader.bind(py), (path.as_os_str(), PyBytes::new(py, source)))?;
            definitions.extract::<Vec<Object<'_>>>()?.iter().map(describe).collect()
        };
        load().map_err(|raised| error::from_exception(py, raised))
    })?;
    operators.into_iter().try_for_each(|operator| plugin.add(operator)).map_err(error::from_sdk)
}
