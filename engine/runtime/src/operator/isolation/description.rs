//! A plugin's description, on its way from the worker to the host.

use std::ptr;
use std::sync::Arc;

use opweave_abi as abi;
use serde::{Deserialize, Serialize};

use super::pack::{PackedAttr, Type};
use super::wire::{Failure, Outcome, garbled};
use super::{Supervisor, proxy};
use crate::base::{Error, Result};
use crate::graph::Attr;
use crate::operator::{AttrInfo, Example, Instance, Operator, PortInfo, attrs};
use crate::tensor::Tensor;
use crate::tensor::memory::Pool;

#[derive(Deserialize, Serialize)]
pub(super) struct Description {
    name: String,
    secret_options: Vec<String>,
    operators: Vec<Described>,
    /// The elements of the attributes' defaults and of the examples.
    elements: Vec<u8>,
}

#[derive(Deserialize, Serialize)]
struct Described {
    domain: String,
    name: String,
    doc: String,
    backward: String,
    opsets: (i64, Option<i64>),
    flags: u32,
    hints: u32,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    attrs: Vec<Attribute>,
    /// Each one's device, and whether it has ordered state.
    kernels: Vec<(i32, bool)>,
    infers: bool,
    examples: Vec<Outcome<PackedExample>>,
}

/// Its tensors travel as attributes do.
#[derive(Deserialize, Serialize)]
struct PackedExample {
    attrs: Vec<(String, PackedAttr)>,
    inputs: Vec<Option<PackedAttr>>,
    outputs: Vec<PackedAttr>,
    failure: Option<Failure>,
}

impl PackedExample {
    fn pack(example: &Example, elements: &mut Vec<u8>) -> Result<Self> {
        let attrs = example
            .attrs
            .iter()
            .map(|(name, it)| Ok((name.clone(), PackedAttr::pack(it, elements)?)));
        let attrs = attrs.collect::<Result<_>>()?;
        let mut pack = |tensor: &Tensor| PackedAttr::pack(&Attr::Tensor(tensor.clone()), elements);
        Ok(Self {
            attrs,
            inputs: example
                .inputs
                .iter()
                .map(|it| it.as_ref().map(&mut pack).transpose())
                .collect::<Result<_>>()?,
            outputs: example.outputs.iter().map(pack).collect::<Result<_>>()?,
            failure: example.failure.map(|kind| Error::new(kind, "").into()),
        })
    }

    fn unpack(self, elements: &mut Vec<u8>, pool: &Arc<Pool>) -> Result<Example> {
        let attrs = self.attrs.into_iter().map(|(name, it)| Ok((name, it.unpack(elements, pool)?)));
        let attrs = attrs.collect::<Result<_>>()?;
        let mut unpack = |packed: &PackedAttr| match packed.unpack(elements, pool)? {
            Attr::Tensor(tensor) => Ok(tensor),
            _ => Err(garbled()),
        };
        Ok(Example {
            attrs,
            inputs: self
                .inputs
                .iter()
                .map(|it| it.as_ref().map(&mut unpack).transpose())
                .collect::<Result<_>>()?,
            outputs: self.outputs.iter().map(unpack).collect::<Result<_>>()?,
            failure: self.failure.map(|failure| Error::from(failure).kind()),
        })
    }
}

#[derive(Deserialize, Serialize)]
struct Port {
    name: String,
    doc: String,
    flags: u32,
    hints: u32,
    types: Vec<Type>,
    ranks: u64,
}

#[derive(Deserialize, Serialize)]
struct Attribute {
    name: String,
    doc: String,
    kind: u32,
    required: bool,
    is_file: bool,
    default: Option<PackedAttr>,
}

impl Description {
    pub(super) fn of(instance: &Instance, operators: &[Arc<Operator>]) -> Result<Self> {
        let mut elements = vec![];
        let operators = operators.iter().map(|operator| Described::of(operator, &mut elements));
        Ok(Self {
            name: instance.session.name.clone().unwrap_or_default(),
            secret_options: instance.secret_options.get().cloned().unwrap_or_default(),
            operators: operators.collect::<Result<_>>()?,
            elements,
        })
    }

    /// Makes the stand-ins, which pass the same checks as any plugin's operators.
    pub(super) fn register(
        mut self,
        supervisor: Supervisor,
        pool: &Arc<Pool>,
    ) -> Result<(Arc<Instance>, Vec<Operator>)> {
        let raw = abi::Plugin {
            size: size_of::<abi::Plugin>() as u64,
            abi_major: abi::ABI_MAJOR,
            abi_minor: abi::ABI_MINOR,
            flags: 0,
            hints: 0,
            name: text(""),
            version: text(""),
            context: ptr::null_mut(),
            shutdown: None,
        };
        let instance = Arc::new(Instance::new(Some(self.name), raw, Some(supervisor)));
        instance.secret_options.get_or_init(|| self.secret_options);
        let register = |described: Described| {
            let mut operator = described.stand_in(&instance)?;
            for (attr, Attribute { default, .. }) in
                operator.info.attrs.iter_mut().zip(&described.attrs)
            {
                if let Some(default) = default {
                    let default = default.unpack(&mut self.elements, pool)?;
                    attr.default = Some(attrs::convert(attr, &default)?);
                }
            }
            let unpack =
                |example: Outcome<PackedExample>| example?.unpack(&mut self.elements, pool);
            operator.examples = described.examples.into_iter().map(unpack).collect();
            Ok::<_, Error>(operator)
        };
        let operators = self.operators.into_iter().map(register).collect::<Result<_>>()?;
        Ok((instance, operators))
    }
}

impl Described {
    fn of(
        Operator { info, raw, kernels, examples, .. }: &Operator,
        elements: &mut Vec<u8>,
    ) -> Result<Self> {
        let port = |port: &PortInfo| Port {
            name: port.name.clone(),
            doc: port.doc.clone(),
            flags: port.flags,
            hints: port.hints,
            types: port.types.iter().copied().map(Type::new).collect(),
            ranks: port.ranks.iter().fold(0, |bits, rank| bits | 1 << rank),
        };
        let attr = |attr: &AttrInfo| {
            Ok(Attribute {
                name: attr.name.clone(),
                doc: attr.doc.clone(),
                kind: attr.code | if attr.list { abi::ATTR_LIST } else { 0 },
                required: attr.required,
                is_file: attr.is_file,
                default: attr
                    .default
                    .as_ref()
                    .map(|it| PackedAttr::pack(it, elements))
                    .transpose()?,
            })
        };
        Ok(Self {
            domain: info.domain.clone(),
            name: info.name.clone(),
            doc: info.doc.clone(),
            backward: info.backward.clone().unwrap_or_default(),
            opsets: (info.first_opset, info.last_opset),
            flags: raw.flags,
            hints: raw.hints,
            inputs: info.inputs.iter().map(port).collect(),
            outputs: info.outputs.iter().map(port).collect(),
            attrs: info.attrs.iter().map(attr).collect::<Result<_>>()?,
            kernels: kernels.iter().map(|it| (it.device, it.state == abi::STATE_ORDERED)).collect(),
            infers: raw.infer.is_some(),
            examples: examples
                .iter()
                .map(|it| Ok(PackedExample::pack(&it.clone()?, elements)?))
                .collect(),
        })
    }

    fn stand_in(&self, instance: &Arc<Instance>) -> Result<Operator> {
        let all_ports = || self.inputs.iter().chain(&self.outputs);
        let types: Vec<Vec<_>> =
            all_ports().map(|port| port.types.iter().map(|it| it.to_abi()).collect()).collect();
        let port = |(port, types): (&Port, &Vec<_>)| abi::Port {
            size: size_of::<abi::Port>() as u64,
            name: text(&port.name),
            doc: text(&port.doc),
            flags: port.flags,
            hints: port.hints,
            types: types.as_ptr(),
            num_types: types.len() as u64,
            ranks: port.ranks,
        };
        let attr = |attr: &Attribute| abi::Attribute {
            size: size_of::<abi::Attribute>() as u64,
            name: text(&attr.name),
            doc: text(&attr.doc),
            kind: attr.kind,
            flags: if attr.required { abi::ATTRIBUTE_REQUIRED } else { 0 },
            default_value: abi::AttrValue::NONE,
            hints: if attr.is_file { abi::ATTRIBUTE_HINT_FILE } else { 0 },
        };
        let ports: Vec<_> = all_ports().zip(&types).map(port).collect();
        let (inputs, outputs) = ports.split_at(self.inputs.len());
        let attrs: Vec<_> = self.attrs.iter().map(attr).collect();
        let kernels: Vec<_> =
            self.kernels.iter().map(|&(device, ordered)| proxy::kernel(device, ordered)).collect();
        let raw = abi::Operator {
            size: size_of::<abi::Operator>() as u64,
            domain: text(&self.domain),
            name: text(&self.name),
            doc: text(&self.doc),
            first_opset: self.opsets.0,
            last_opset: self.opsets.1.unwrap_or(0),
            flags: self.flags,
            hints: self.hints,
            inputs: inputs.as_ptr(),
            num_inputs: inputs.len() as u64,
            outputs: outputs.as_ptr(),
            num_outputs: outputs.len() as u64,
            attrs: attrs.as_ptr(),
            num_attrs: attrs.len() as u64,
            examples: ptr::null(),
            num_examples: 0,
            kernels: kernels.as_ptr(),
            num_kernels: kernels.len() as u64,
            context: ptr::null_mut(),
            infer: self.infers.then_some(proxy::infer),
            extension: None,
            backward: text(&self.backward),
        };
        // SAFETY: every pointer in it is to `self` or to a local above.
        unsafe { Operator::read(&raw, instance) }
    }
}

fn text(text: &str) -> abi::Str {
    abi::Str::new(text.as_bytes())
}
