//! `OrtKernelContext`: one call of a library's kernel.

use std::ffi::c_void;
use std::sync::Mutex;
use std::{ptr, slice};

use opweave_plugin::{Call, DType, Error, Result, ensure};
use smallvec::SmallVec;

use crate::info::{Info, OUTPUT_TYPES};
use crate::memory::Block;
use crate::shape::Shape;
use crate::status;
use crate::table::Out;
use crate::value::{Elements, Value, lock, sizes};

/// The library's threads may share it. Of the call, they use only what any thread may.
struct Context<'a> {
    call: &'a Call<'a>,
    info: &'a Info,
    inputs: SmallVec<[Option<Value<'a>>; 3]>,
    /// One for each of the operator's, even if the node has fewer. Each is set once.
    outputs: SmallVec<[Mutex<Option<Value<'a>>>; 2]>,
}

/// Calls a kernel that was created with `info`.
///
/// # Safety
/// It must not have been destroyed.
#[inline]
pub(crate) unsafe fn compute(info: &Info, kernel: *const (), call: &Call<'_>) -> Result<()> {
    let (operator, inputs, outputs) = (&*info.operator, SmallVec::new(), SmallVec::new());
    let mut context = Context { call, info, inputs, outputs };
    for at in 0..call.num_inputs() {
        context
            .inputs
            .push(call.has_input(at).then(|| Value::borrow(call.input(at)?)).transpose()?);
    }
    context.outputs.resize_with(call.num_outputs().max(operator.outputs.len()), Mutex::default);
    let arguments = [kernel, ptr::from_ref(&context).cast(), ptr::null(), ptr::null()];
    // SAFETY: the caller's promise, and these are the arguments of both.
    unsafe {
        match operator.functions.compute_v2.is_null() {
            true => _ = status::call(operator.functions.compute, arguments)?,
            false => status::call_for_status(operator.functions.compute_v2, arguments)?,
        }
    }
    (0..call.num_outputs()).try_for_each(|at| context.deliver(at))
}

impl<'a> Context<'a> {
    #[inline]
    fn output_type(&self, index: usize) -> Result<DType> {
        let input_type = |at: usize| self.inputs.get(at)?.as_ref()?.shape.dtype;
        self.info.output_type(index, input_type).ok_or_else(|| {
            Error::invalid(format_args!(
                "the type of output {index} is unknown; declare those of the node's outputs in the \
                 model, or list them in an attribute such as {OUTPUT_TYPES} = [\"f32\"]"
            ))
        })
    }

    #[inline]
    fn allocate(&self, index: usize, sizes: &[usize]) -> Result<Value<'a>> {
        let dtype = self.output_type(index)?;
        let shape = Shape::new(dtype, sizes);
        if dtype == DType::String || index >= self.call.num_outputs() {
            return Value::allocate(shape);
        }
        // SAFETY: `deliver` makes booleans 0 or 1.
        let data = unsafe { self.call.output_bytes(index, dtype, sizes)? }.as_mut_ptr();
        Ok(Value { shape, elements: Elements::Numbers(data.cast(), None) })
    }

    /// Completes an output, once the kernel has returned.
    #[inline]
    fn deliver(&mut self, index: usize) -> Result<()> {
        let output = self.outputs[index].get_mut().ok().and_then(|output| output.as_ref());
        match output {
            Some(Value { shape, .. })
                if !matches!(shape.dtype, Some(DType::Bool | DType::String)) =>
            {
                Ok(())
            }
            _ => self.deliver_special(index),
        }
    }

    fn deliver_special(&self, index: usize) -> Result<()> {
        let mut output = lock(&self.outputs[index]);
        if output.is_none() && self.info.operator.output(index).is_some_and(|port| port.is_optional)
        {
            *output = Some(self.allocate(index, &[0])?);
        }
        match &*output {
            Some(Value { shape, elements: Elements::NewStrings(strings) }) => {
                let strings: Vec<_> = strings.iter().map(lock).collect();
                let sizes: Vec<_> = shape.sizes.iter().map(|&size| size as usize).collect();
                self.call.output_strings(index, &sizes, strings.iter().map(|string| &**string))
            }
            Some(value) => {
                // SAFETY: these are the output's booleans, or there are no elements.
                let bytes = unsafe { slice::from_raw_parts_mut(value.data()?.cast(), value.len()) };
                bytes.iter_mut().for_each(|byte: &mut u8| *byte = (*byte != 0).into());
                Ok(())
            }
            None => Ok(()), // the engine names it
        }
    }
}

type Any = *const c_void;

entries! {
    fn KernelContext_GetInputCount(context: &Context, out: Out<usize>) {
        out.write(context.inputs.len());
    }

    fn KernelContext_GetOutputCount(context: &Context, out: Out<usize>) {
        out.write(context.call.num_outputs());
    }

    fn KernelContext_GetInput(context: &Context, index: usize, out: Out<Any>) {
        let input = context.inputs.get(index).and_then(Option::as_ref);
        out.write(input.map_or(ptr::null(), |input| ptr::from_ref(input).cast()));
    }

    fn KernelContext_GetOutput(
        context: &Context, index: usize, dims: *const i64, rank: usize, out: Out<Any>,
    ) {
        let missing = || Error::invalid(format_args!("it asks for output {index}, which it lacks"));
        let mut output = lock(context.outputs.get(index).ok_or_else(missing)?);
        // SAFETY: the API.
        let sizes = unsafe { sizes(dims, rank)? };
        let value = match &*output {
            Some(value) => value,
            None => output.insert(context.allocate(index, sizes)?),
        };
        let is_same = value.shape.sizes.iter().map(|&size| size as usize).eq(sizes.iter().copied());
        ensure!(is_same, "it asks for output {index} in two shapes");
        out.write(ptr::from_ref(value).cast());
    }

    fn KernelContext_GetScratchBuffer(_context: Any, _info: Any, bytes: usize, out: Out<*mut c_void>) {
        // The library frees it, through the allocator.
        out.write(std::mem::ManuallyDrop::new(Block::new(bytes)?).0.as_ptr());
    }

    fn KernelContext_GetGPUComputeStream(_context: Any, out: Out<Any>) {
        out.write(ptr::null());
    }

    fn KernelContext_ParallelFor(
        context: &Context, function: *const (), total: usize, batches: usize, data: *const (),
    ) {
        let (function, data) = (function.expose_provenance(), data.expose_provenance());
        let batches = if batches == 0 { total } else { batches.min(total) };
        let batch = |number: usize| {
            let bound = |number| (number as u128 * total as u128 / batches as u128) as usize;
            (bound(number)..bound(number + 1)).try_for_each(|index| {
                let [function, data, index] = [function, data, index].map(ptr::with_exposed_provenance);
                // SAFETY: by the API it takes these, on any thread.
                unsafe { status::call(function, [data, index, ptr::null(), ptr::null()]) }.map(drop)
            })
        };
        context.call.parallel_for(batches, batch)?;
    }

    plain:
}
