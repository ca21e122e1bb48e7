//! `OrtCustomOp`: one of a library's kernels, and what it says of itself.

use std::ops::RangeInclusive;
use std::{mem, ptr};

use opweave_plugin::{DType, Error, Result, ensure};

use crate::shape;
use crate::status::{self, Text};

/// A function of the library, or null.
type Function = *const ();

const MOST_PORTS: usize = 1 << 12;
const OPTIONAL: i32 = 1;
const VARIADIC: i32 = 2;

/// The fields after `version`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Functions {
    pub(crate) create: Function,
    name: Function,
    provider: Function,
    input_type: Function,
    input_count: Function,
    output_type: Function,
    output_count: Function,
    pub(crate) compute: Function,
    pub(crate) destroy: Function,
    /// Since version 8.
    input_characteristic: Function,
    output_characteristic: Function,
    /// Since version 14.
    _input_memory: Function,
    least_inputs: Function,
    are_inputs_alike: Function,
    least_outputs: Function,
    are_outputs_alike: Function,
    /// Since version 16.
    pub(crate) create_v2: Function,
    pub(crate) compute_v2: Function,
    /// Since version 17.
    pub(crate) infer: Function,
    first_opset: Function,
    last_opset: Function,
}

pub(crate) struct CustomOp {
    pub(crate) raw: *const (),
    pub(crate) functions: Functions,
    pub(crate) domain: String,
    pub(crate) name: String,
    pub(crate) opsets: RangeInclusive<i64>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    /// Whether the tensors of a variadic output have one type.
    are_outputs_alike: bool,
    are_inputs_alike: bool,
    /// How many inputs, and how many outputs, a variadic port makes a node need.
    least: [usize; 2],
}

// SAFETY: ONNX Runtime also calls these functions from any thread, and from several at once.
unsafe impl Send for CustomOp {}
// SAFETY: as above.
unsafe impl Sync for CustomOp {}

#[derive(Clone, Copy)]
pub(crate) struct Port {
    /// `None` allows any.
    pub(crate) dtype: Option<DType>,
    pub(crate) is_optional: bool,
    pub(crate) is_variadic: bool,
}

/// The port at a position. A variadic one covers all later positions.
#[inline]
pub(crate) fn port_at(ports: &[Port], position: usize) -> Option<&Port> {
    ports.get(position).or_else(|| ports.last().filter(|last| last.is_variadic))
}

impl CustomOp {
    /// Returns `None` for a kernel that is not for the CPU, or has a type that no tensor here has.
    ///
    /// # Safety
    /// `raw` must be an `OrtCustomOp` that is never freed.
    pub(crate) unsafe fn read(domain: &str, raw: *const ()) -> Result<Option<Self>> {
        // SAFETY: the caller's promise. A struct has only the fields of its version.
        let functions = unsafe {
            let count = match raw.cast::<u32>().read() {
                ..8 => 9,
                8..14 => 11,
                14..16 => 16,
                16 => 18,
                _ => 21,
            };
            let mut functions: Functions = mem::zeroed();
            ptr::from_mut(&mut functions)
                .cast::<Function>()
                .copy_from(raw.cast::<Function>().add(1), count);
            functions
        };
        // A missing function gives zero.
        let ask = |function: Function, index: usize| match function.is_null() {
            true => Ok(ptr::null()),
            // SAFETY: each of these takes the operator, and perhaps a position.
            false => unsafe {
                status::call(
                    function,
                    [raw, ptr::without_provenance(index), ptr::null(), ptr::null()],
                )
            },
        };
        let number = |function, index| Ok::<_, Error>(ask(function, index)?.addr() as i32);
        // SAFETY: it returns a C string or null.
        let text =
            |function| Ok::<_, Error>(unsafe { Text::new(ask(function, 0)?.cast()) }.to_string());
        let ports = |count, dtype, characteristic| {
            let count = ask(count, 0)?.addr();
            ensure!(count <= MOST_PORTS, "an operator claims {count} ports");
            let port = |at| {
                let kind = number(characteristic, at)?;
                let (is_optional, is_variadic) =
                    (kind >= OPTIONAL, kind == VARIADIC && at + 1 == count);
                Ok(shape::dtype(number(dtype, at)?).ok().map(|dtype| Port {
                    dtype,
                    is_optional,
                    is_variadic,
                }))
            };
            (0..count).map(port).collect::<Result<Option<Vec<_>>>>()
        };

        let it = functions;
        let (name, provider) = (text(it.name)?, text(it.provider)?);
        if !["", "CPUExecutionProvider"].contains(&provider.as_str()) {
            return Ok(None);
        }
        let has = |functions: [Function; 2]| functions.iter().any(|function| !function.is_null());
        ensure!(
            has([it.create, it.create_v2]) && has([it.compute, it.compute_v2]),
            "operator `{name}` cannot create a kernel, or cannot compute"
        );
        let inputs = ports(it.input_count, it.input_type, it.input_characteristic)?;
        let outputs = ports(it.output_count, it.output_type, it.output_characteristic)?;
        let Some((inputs, outputs)) = inputs.zip(outputs) else { return Ok(None) };
        let first = number(it.first_opset, 0)?.max(1);
        let last = Some(number(it.last_opset, 0)?).filter(|&last| last > 0).unwrap_or(i32::MAX);
        let is_variadic = outputs.last().is_some_and(|last| last.is_variadic);
        let are_outputs_alike = !is_variadic || number(it.are_outputs_alike, 0)? != 0;
        let (domain, opsets) = (domain.into(), first.into()..=last.into());
        let is_variadic = |ports: &[Port]| ports.last().is_some_and(|last| last.is_variadic);
        let are_inputs_alike = is_variadic(&inputs) && number(it.are_inputs_alike, 0)? != 0;
        let least = |ports: &[Port], function| match is_variadic(ports) {
            true => {
                number(function, 0).map(|n| if n > 0 { ports.len() - 1 + n as usize } else { 0 })
            }
            false => Ok(0),
        };
        let least = [least(&inputs, it.least_inputs)?, least(&outputs, it.least_outputs)?];
        Ok(Some(Self {
            raw,
            functions,
            domain,
            name,
            opsets,
            inputs,
            outputs,
            are_outputs_alike,
            are_inputs_alike,
            least,
        }))
    }

    pub(crate) fn check_counts(&self, inputs: usize, outputs: usize) -> Result<()> {
        let [least_inputs, least_outputs] = self.least;
        ensure!(inputs >= least_inputs, "it needs at least {least_inputs} inputs");
        ensure!(outputs >= least_outputs, "it needs at least {least_outputs} outputs");
        Ok(())
    }

    #[inline]
    pub(crate) fn output(&self, position: usize) -> Option<&Port> {
        port_at(&self.outputs, position)
    }

    /// The input whose type an output of open type has, by ONNX Runtime's rule.
    pub(crate) fn input_followed_by(&self, output: usize) -> Option<usize> {
        let is_free = self.output(output)?.is_variadic && !self.are_outputs_alike;
        self.inputs.iter().rposition(|port| port.dtype.is_none()).filter(|_| !is_free)
    }

    /// Whether it takes these inputs, of which each may be omitted or of an unknown type.
    #[inline]
    pub(crate) fn takes(
        &self,
        mut inputs: impl Iterator<Item = Option<Option<DType>>> + Clone,
    ) -> bool {
        let fits = |port: &Port, input: Option<Option<DType>>| match input {
            None => port.is_optional,
            Some(dtype) => dtype.zip(port.dtype).is_none_or(|(found, wanted)| found == wanted),
        };
        let rest = self.inputs.last().filter(|last| last.is_variadic);
        let mut variadic =
            inputs.clone().skip(self.inputs.len().saturating_sub(1)).flatten().flatten();
        (!self.are_inputs_alike
            || variadic.next().is_none_or(|first| variadic.all(|it| it == first)))
            && self.inputs.iter().all(|port| fits(port, inputs.next().flatten()))
            && inputs.all(|input| rest.is_some_and(|port| fits(port, input)))
    }
}
