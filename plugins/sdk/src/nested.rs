//! References to tensors, and calls of other operators.

use std::ptr;

use opweave_abi as abi;

use crate::attr::Lowered;
use crate::boundary::text;
use crate::tensor::{check_count, fresh, layout, rank, write_strings};
use crate::{AttrValue, Call, DType, Element, Error, Part, Result, TensorRef};

/// A shared, read-only reference to a tensor, to pass to another operator or set as an output.
pub struct Value<'c> {
    pub(crate) call: &'c Call<'c>,
    pub(crate) id: abi::Value,
}

impl Call<'_> {
    /// A reference to an input.
    pub fn value(&self, input: usize) -> Result<Value<'_>> {
        self.input(input)?; // notes the borrow
        // SAFETY: a live handle.
        self.make_value(|id| unsafe { (self.host.value_of_input)(self.raw, input as u64, id) })
    }

    /// Copies elements into a new tensor in host memory.
    pub fn new_value<T: Element>(&self, shape: &[usize], elements: &[T]) -> Result<Value<'_>> {
        check_count(shape, elements.len())?;
        let value = self.allocate_value(&layout(T::DTYPE, shape, 0))?;
        // SAFETY: a new block of this size, which nobody has seen yet.
        unsafe { fresh(value.describe()?.data, elements.len()) }.copy_from_slice(elements);
        Ok(value)
    }

    /// A new tensor of any type but strings, all of whose bytes `fill` writes.
    ///
    /// # Safety
    /// If the type is `bool`, it must leave every byte 0 or 1.
    pub unsafe fn new_bytes(
        &self,
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Value<'_>> {
        if dtype == DType::String {
            return Err(Error::unsupported("a tensor of strings is not supported here"));
        }
        let value = self.allocate_value(&layout(dtype, shape, 0))?;
        let size = shape.iter().product::<usize>() * dtype.size();
        // SAFETY: a new block of this size, which nobody has seen yet.
        fill(unsafe { fresh(value.describe()?.data, size) });
        Ok(value)
    }

    /// Copies strings into a new tensor.
    pub fn new_strings(
        &self,
        shape: &[usize],
        strings: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: Clone>,
    ) -> Result<Value<'_>> {
        let mut value = None;
        let allocate = |layout: &_| Ok(value.insert(self.allocate_value(layout)?).describe()?.data);
        // SAFETY: a new block for this layout, which nobody has seen yet.
        unsafe { write_strings(shape, strings.into_iter(), allocate)? };
        Ok(value.expect("the strings were written"))
    }

    /// Sets an output to a value, without copying.
    pub fn set_output(&self, index: usize, value: &Value<'_>) -> Result<()> {
        let id = value.id_in(self)?;
        // SAFETY: a live handle.
        unsafe { self.host.check((self.host.output_value)(self.raw, index as u64, id)) }
    }

    /// Prepares a call of another operator, named as in a pipeline: `Add` or `probe.Sleep`.
    ///
    /// ```
    /// # use opweave_plugin::{Call, Result};
    /// fn double(call: &Call) -> Result<()> {
    ///     let x = call.value(0)?;
    ///     let sum = call.invoke("Add").input(&x).input(&x).start()?.wait()?;
    ///     call.set_output(0, &sum[0])
    /// }
    /// ```
    pub fn invoke<'r>(&self, operator: &'r str) -> Request<'_, 'r> {
        let (attrs, inputs, parts) = Default::default();
        Request { call: self, operator, opset: 0, attrs, inputs, outputs: 1, parts }
    }

    /// A value with arbitrary content, which must be written before it is read.
    pub(crate) fn allocate_value(&self, layout: &abi::Layout) -> Result<Value<'_>> {
        // SAFETY: a live handle.
        self.make_value(|id| unsafe { (self.host.value_new)(self.raw, layout, id) })
    }

    pub(crate) fn make_value(
        &self,
        service: impl FnOnce(&mut abi::Value) -> *mut abi::Status,
    ) -> Result<Value<'_>> {
        let mut id = 0;
        // SAFETY: each caller passes one of this host's services.
        unsafe { self.host.check(service(&mut id))? };
        Ok(Value { call: self, id })
    }
}

impl<'c> Value<'c> {
    /// The tensor.
    pub fn tensor(&self) -> Result<TensorRef<'_>> {
        // SAFETY: the pointers live until the value is released, and values are never written.
        unsafe { TensorRef::from_abi(&self.describe()?) }
    }

    /// Consecutive elements from `offset` on, in a new shape, on any device and without copying.
    pub fn view(&self, offset: usize, shape: &[usize]) -> Result<Value<'c>> {
        let (call, sizes) = (self.call, shape.as_ptr().cast());
        // SAFETY: a live handle.
        call.make_value(|id| unsafe {
            (call.host.value_view)(call.raw, self.id, offset as u64, sizes, rank(shape), id)
        })
    }

    fn describe(&self) -> Result<abi::Tensor> {
        let (host, mut tensor) = (self.call.host, abi::Tensor::ABSENT);
        // SAFETY: a live handle.
        unsafe { host.check((host.value_tensor)(self.call.raw, self.id, &mut tensor))? };
        Ok(tensor)
    }

    pub(crate) fn id_in(&self, call: &Call<'_>) -> Result<abi::Value> {
        if self.call.raw != call.raw {
            return Err(Error::misuse("the value belongs to another call"));
        }
        Ok(self.id)
    }
}

impl Drop for Value<'_> {
    fn drop(&mut self) {
        // SAFETY: a live handle, and every borrow of the tensor has ended.
        unsafe { (self.call.host.value_release)(self.call.raw, self.id) }
    }
}

/// A call of another operator, not yet started.
#[must_use = "nothing runs until `start`"]
pub struct Request<'c, 'r> {
    call: &'c Call<'c>,
    operator: &'r str,
    opset: i64,
    attrs: Vec<(&'r str, AttrValue)>,
    inputs: Vec<Option<&'r Value<'r>>>,
    outputs: usize,
    /// Where the first outputs go.
    parts: Vec<Part<'c>>,
}

impl<'c, 'r> Request<'c, 'r> {
    /// Asks for a version of the operator's domain in place of the newest.
    pub fn opset(self, opset: i64) -> Self {
        Self { opset, ..self }
    }

    /// Sets an attribute.
    pub fn attr(mut self, name: &'r str, value: impl Into<AttrValue>) -> Self {
        self.attrs.push((name, value.into()));
        self
    }

    /// Adds the next input, or `None` to omit an optional one.
    pub fn input(mut self, value: impl Into<Option<&'r Value<'r>>>) -> Self {
        self.inputs.push(value.into());
        self
    }

    /// Asks for this many outputs in place of one.
    pub fn outputs(self, outputs: usize) -> Self {
        Self { outputs, ..self }
    }

    /// Has the next output written into a part of a [`Buffer`](crate::Buffer), whose type and shape
    /// it must have.
    pub fn output_into(mut self, part: Part<'c>) -> Self {
        self.parts.push(part);
        self
    }

    /// Starts the operator. Several may run at once.
    pub fn start(self) -> Result<Pending<'c>> {
        let call = self.call;
        let (domain, name) = self.operator.rsplit_once('.').unwrap_or(("", self.operator));
        let inputs = self.inputs.iter().map(|input| input.map_or(Ok(0), |v| v.id_in(call)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let given = self.parts.iter().map(|part| part.value.id_in(call));
        let (mut given, outputs) =
            (given.collect::<Result<Vec<_>>>()?, self.outputs.max(self.parts.len()));
        if !given.is_empty() {
            given.resize(outputs, 0);
        }
        let values: Vec<_> = self.attrs.iter().map(|(_, value)| Lowered::new(value)).collect();
        let attrs: Vec<_> = (self.attrs.iter().zip(&values))
            .map(|((name, _), value)| abi::NamedAttr { name: text(name), value: value.raw })
            .collect();
        let request = abi::Request {
            size: size_of::<abi::Request>() as u64,
            domain: text(domain),
            name: text(name),
            opset: self.opset,
            attrs: attrs.as_ptr(),
            num_attrs: attrs.len() as u64,
            inputs: inputs.as_ptr(),
            num_inputs: inputs.len() as u64,
            outputs: if given.is_empty() { ptr::null() } else { given.as_ptr() },
            num_outputs: outputs as u64,
        };
        let mut ticket = 0;
        // SAFETY: a live handle.
        unsafe { call.host.check((call.host.call_start)(call.raw, &request, &mut ticket))? };
        Ok(Pending { call, ticket, outputs, parts: self.parts })
    }
}

/// A started operator. If it fails and is never waited for, the calling operator fails.
pub struct Pending<'c> {
    call: &'c Call<'c>,
    ticket: u64,
    outputs: usize,
    parts: Vec<Part<'c>>,
}

impl<'c> Pending<'c> {
    /// Waits for the outputs. This needs no free thread, so it cannot deadlock the pool.
    pub fn wait(self) -> Result<Vec<Value<'c>>> {
        let (call, mut ids) = (self.call, vec![0; self.outputs]);
        // SAFETY: a live handle, and room for as many outputs as the request asked for.
        unsafe { call.host.check((call.host.call_wait)(call.raw, self.ticket, ids.as_mut_ptr()))? };
        self.parts.into_iter().for_each(Part::mark_written);
        Ok(ids.into_iter().map(|id| Value { call, id }).collect())
    }
}
