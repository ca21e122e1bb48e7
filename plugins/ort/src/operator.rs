//! One operator for all of a library's kernels of one name, which differ in their types or opsets.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ptr;
use std::sync::Arc;

use opweave_plugin::{Call, DType, Error, Kernel, Node, Operator, Port, Result};

use crate::custom_op::{self, CustomOp, port_at};
use crate::info::Info;
use crate::shape::every_type;
use crate::{context, inference, status, table};

/// An operator for each range of opsets that has the same kernels.
pub(crate) fn versions(kernels: &[Arc<CustomOp>]) -> Vec<Operator> {
    let bounds = kernels.iter().flat_map(|it| [*it.opsets.start(), it.opsets.end() + 1]);
    let bounds: Vec<_> = bounds.collect::<BTreeSet<_>>().into_iter().collect();
    let version = |range: &[i64]| {
        let mut covering = kernels.to_vec();
        covering.retain(|kernel| kernel.opsets.contains(&range[0]));
        covering.sort_by_key(|kernel| Reverse(*kernel.opsets.start()));
        let operator = operator(covering.into())?;
        Some(match range[1] > i32::MAX.into() {
            true => operator.opsets(range[0]..),
            false => operator.opsets(range[0]..range[1]),
        })
    };
    bounds.windows(2).filter_map(version).collect()
}

fn operator(kernels: Arc<[Arc<CustomOp>]>) -> Option<Operator> {
    let CustomOp { domain, name, .. } = &**kernels.first()?;
    let operator = Operator::new(domain, name).open_attrs();
    let operator = ports("input", &kernels, |it| &it.inputs).fold(operator, Operator::input);
    let operator = ports("output", &kernels, |it| &it.outputs).fold(operator, Operator::output);
    let is_open = |it: &Arc<CustomOp>| it.outputs.iter().any(|port| port.dtype.is_none());
    let infers =
        kernels.len() > 1 || kernels.iter().any(|it| !it.functions.infer.is_null() || is_open(it));
    let for_inference = kernels.clone();
    let operator =
        if infers { operator.infer(move |node| infer(&for_inference, node)) } else { operator };
    Some(operator.cpu(move |node| {
        let created = candidates(&kernels, node)?.into_iter().map(|it| Created::new(it, node));
        let (created, failures): (Vec<_>, Vec<_>) = created.partition(Result::is_ok);
        let kept = if created.is_empty() { failures } else { created };
        kept.into_iter().collect::<Result<_>>().map(Choice)
    }))
}

/// Ports that allow what any of the kernels does.
fn ports<'k>(
    side: &'k str,
    kernels: &'k [Arc<CustomOp>],
    of: fn(&CustomOp) -> &[custom_op::Port],
) -> impl Iterator<Item = Port> + 'k {
    let count = kernels.iter().map(|kernel| of(kernel).len()).max().unwrap_or(0);
    (0..count).map(move |at| {
        let each = || kernels.iter().map(|kernel| port_at(of(kernel), at));
        let is_allowed =
            |&dtype: &DType| each().flatten().any(|port| port.dtype.is_none_or(|it| it == dtype));
        let types: Vec<_> = every_type().filter(is_allowed).collect();
        let mut port = Port::new(&format!("{side}_{at}")).types(&types);
        if each().any(|port| port.is_none_or(|port| port.is_optional)) {
            port = port.optional();
        }
        let is_variadic = at + 1 == count && each().flatten().any(|port| port.is_variadic);
        if is_variadic { port.variadic() } else { port }
    })
}

/// The kernels that a run of the node may need. There are several only if a type is unknown.
fn candidates<'k>(kernels: &'k [Arc<CustomOp>], node: &Node<'_>) -> Result<Vec<&'k Arc<CustomOp>>> {
    let inputs = (0..node.num_inputs()).map(|at| node.input(at).ok().map(|input| input.dtype()));
    let mut fitting: Vec<_> = kernels.iter().filter(|it| it.takes(inputs.clone())).collect();
    if inputs.clone().flatten().all(|dtype| dtype.is_some()) {
        // Some kernels differ only in the types of their outputs.
        let agrees = |kernel: &Arc<CustomOp>| {
            let stated = Info::new(kernel, node).map(|info| info.outputs).unwrap_or_default();
            let own = (0..).map(|at| kernel.output(at).and_then(|port| port.dtype));
            stated.into_iter().zip(own).all(|(a, b)| a.zip(b).is_none_or(|(a, b)| a == b))
        };
        let best = fitting.iter().position(|kernel| fitting.len() == 1 || agrees(kernel));
        fitting = fitting.into_iter().skip(best.unwrap_or(0)).take(1).collect();
    }
    if fitting.is_empty() { Err(no_kernel(inputs)) } else { Ok(fitting) }
}

fn no_kernel(inputs: impl Iterator<Item = Option<Option<DType>>>) -> Error {
    let name = |input: Option<Option<_>>| input.map_or("none", |it| it.map_or("any", DType::name));
    let types = inputs.map(name).collect::<Vec<_>>().join(", ");
    Error::invalid(format_args!("it has no kernel for inputs of the types ({types})"))
}

fn infer(kernels: &[Arc<CustomOp>], node: &Node<'_>) -> Result<()> {
    let [kernel] = candidates(kernels, node)?[..] else { return Ok(()) };
    let mut info = Info::new(kernel, node)?;
    inference::infer(&mut info, node)?.iter().enumerate().try_for_each(|(at, shape)| {
        let dtype = info.output_type(at, |input| info.input(input).ok()?.dtype);
        node.infer_output(at, dtype, shape.as_deref())
    })
}

/// What the library has made of a node.
struct Created {
    info: Arc<Info>,
    kernel: *const (),
}

// SAFETY: ONNX Runtime also shares a kernel between the threads of concurrent runs.
unsafe impl Send for Created {}
// SAFETY: as above.
unsafe impl Sync for Created {}

impl Created {
    fn new(operator: &Arc<CustomOp>, node: &Node<'_>) -> Result<Self> {
        operator.check_counts(node.num_inputs(), node.num_outputs())?;
        let mut info = Info::new(operator, node)?;
        inference::infer(&mut info, node)?;
        let (info, functions, mut kernel) = (Arc::new(info), operator.functions, ptr::null::<()>());
        let (api, out) = (table::api(0).cast(), (&raw mut kernel).cast_const().cast());
        let arguments = [operator.raw, api, Arc::as_ptr(&info).cast(), out];
        // SAFETY: these are the arguments of both.
        let made = info.lending(node, || unsafe {
            match functions.create_v2.is_null() {
                true => status::call(functions.create, arguments).map(Some),
                false => status::call_for_status(functions.create_v2, arguments).map(|()| None),
            }
        })?;
        Ok(Self { info, kernel: made.unwrap_or(kernel) })
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        let destroy = self.info.operator.functions.destroy;
        if !destroy.is_null() {
            // SAFETY: it takes the kernel, which is not used again.
            _ = unsafe {
                status::call(destroy, [self.kernel, ptr::null(), ptr::null(), ptr::null()])
            };
        }
    }
}

struct Choice(Vec<Created>);

impl Kernel for Choice {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let inputs =
            (0..call.num_inputs()).map(|at| call.has_input(at).then(|| call.dtype(at).ok()));
        let chosen = self.0.iter().find(|it| it.info.operator.takes(inputs.clone()));
        let Created { info, kernel } = chosen.ok_or_else(|| no_kernel(inputs))?;
        // SAFETY: it is destroyed only with `self`.
        unsafe { context::compute(info, *kernel, call) }
    }
}
