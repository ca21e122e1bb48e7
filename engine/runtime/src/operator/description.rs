//! A registered operator: the host's checked copy of a plugin's description.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use opweave_abi as abi;
use opweave_plugin::__private::dtype_from_abi;
use opweave_scheduler::{Group, Name};

use super::info::{allowed_types, port_at};
use super::math::MathLibraries;
use super::{Instance, attrs};
use crate::base::{Error, ErrorKind, Origin, Result, ensure, list};
use crate::graph::Attr;
use crate::operator::host::raw;
use crate::operator::{AttrInfo, OperatorInfo, PortInfo};
use crate::tensor::Tensor;

const OPERATOR_FLAGS: u32 = abi::OPERATOR_FINISHES_LATER | abi::OPERATOR_OPEN_ATTRIBUTES;
const OUTPUT_FLAGS: u32 = abi::PORT_OPTIONAL | abi::PORT_VARIADIC | abi::PORT_HOST;
const INPUT_FLAGS: u32 = OUTPUT_FLAGS | abi::PORT_MUTATED | abi::PORT_SHAPE_ONLY;
/// The most outputs of one node.
pub(crate) const MOST_OUTPUTS: usize = 1 << 16;

pub(crate) struct Operator {
    pub(crate) info: OperatorInfo,
    /// With its domain, for a trace, which must not keep the plugin alive.
    pub(crate) name: Name,
    pub(crate) finishes_later: bool,
    /// Its share of the custom-op pool.
    pub(crate) group: Group,
    pub(crate) math: MathLibraries,
    /// Only its callbacks and context are still valid.
    pub(crate) raw: abi::Operator,
    pub(super) kernels: Vec<abi::Kernel>,
    /// One that cannot be read matters only to whoever checks the operator.
    pub(crate) examples: Vec<Result<Example>>,
    /// Keeps the contexts valid.
    pub(crate) plugin: Arc<Instance>,
}

/// A call that an operator gives as an example.
#[derive(Clone, Default)]
pub(crate) struct Example {
    pub(crate) attrs: BTreeMap<String, Attr>,
    pub(crate) inputs: Vec<Option<Tensor>>,
    /// Empty if they are not stated.
    pub(crate) outputs: Vec<Tensor>,
    pub(crate) failure: Option<ErrorKind>,
}

// SAFETY: by the ABI's rule 5, callbacks and their contexts may be used from any thread at once.
unsafe impl Send for Operator {}
// SAFETY: as above.
unsafe impl Sync for Operator {}

impl Operator {
    /// # Safety
    /// `description` must be as the ABI says.
    pub(crate) unsafe fn read(
        description: *const abi::Operator,
        plugin: &Arc<Instance>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise covers every pointer in the description.
        unsafe {
            let raw = raw::sized(description)?;
            let name = super::info::full_name(&raw::text(raw.domain), &raw::text(raw.name));
            Self::read_parts(raw, plugin)
                .map_err(|error| error.context(format_args!("operator `{name}`")))
        }
    }

    /// # Safety
    /// As for `read`.
    unsafe fn read_parts(raw: abi::Operator, plugin: &Arc<Instance>) -> Result<Self> {
        plugin.check_flags(raw.flags, OPERATOR_FLAGS)?;
        // SAFETY: the caller's promise covers every pointer in the description.
        let (mut info, kernels) = unsafe {
            let ports = |ports, count, flags| -> Result<Vec<_>> {
                raw::sized_array(ports, count)?
                    .iter()
                    .map(|port| read_port(port, flags, plugin))
                    .collect()
            };
            let attrs = raw::sized_array(raw.attrs, raw.num_attrs)?;
            let domain = raw::text(raw.domain);
            let info = OperatorInfo {
                domain: if domain == "ai.onnx" { String::new() } else { domain },
                name: raw::text(raw.name),
                plugin: plugin.session.name.clone(),
                doc: raw::text(raw.doc),
                first_opset: raw.first_opset.max(1),
                last_opset: Some(raw.last_opset).filter(|&last| last != 0),
                inputs: ports(raw.inputs, raw.num_inputs, INPUT_FLAGS)?,
                outputs: ports(raw.outputs, raw.num_outputs, OUTPUT_FLAGS)?,
                attrs: attrs.iter().map(|attr| read_attr(attr, plugin)).collect::<Result<_>>()?,
                open_attrs: raw.flags & abi::OPERATOR_OPEN_ATTRIBUTES != 0,
                backward: Some(raw::text(raw.backward)).filter(|name| !name.is_empty()),
                pure: raw.hints & (abi::OPERATOR_HINT_PURE | abi::OPERATOR_HINT_RANDOM)
                    == abi::OPERATOR_HINT_PURE,
                never_blocks: raw.hints & abi::OPERATOR_HINT_NEVER_BLOCKS != 0,
                devices: vec![],
            };
            (info, raw::sized_array(raw.kernels, raw.num_kernels)?)
        };

        ensure!(
            !info.name.is_empty() && !info.name.contains('.'),
            "a name is not empty and has no dot"
        );
        ensure!(info.last_opset.is_none_or(|last| last >= info.first_opset), "it has no opset");
        for ports in [&info.inputs, &info.outputs] {
            check_distinct("port", ports.iter().map(|port| &port.name))?;
            ensure!(
                !ports.iter().rev().skip(1).any(|port| port.variadic),
                "only a last port can be variadic"
            );
        }
        check_distinct("attribute", info.attrs.iter().map(|attr| &attr.name))?;
        for kernel in &kernels {
            ensure!(kernel.run.is_some(), "a kernel has no run function");
            plugin.check_flags(kernel.state.saturating_sub(abi::STATE_ORDERED), 0)?;
            let has_state = kernel.state != abi::STATE_NONE;
            ensure!(
                !has_state || kernel.state_new.is_some(),
                "a kernel with state has no state_new"
            );
            ensure!(
                !(kernel.state == abi::STATE_ORDERED && info.pure),
                "ordered state is not pure"
            );
            match kernel.device {
                abi::DEVICE_CPU => info.devices.push("cpu"),
                abi::DEVICE_CUDA => info.devices.push("cuda"),
                _ => {}
            }
        }
        ensure!(!kernels.is_empty(), "it has no kernel");
        check_distinct("kernel for", info.devices.iter())?;
        let finishes_later = raw.flags & abi::OPERATOR_FINISHES_LATER != 0;
        // SAFETY: the caller's promise.
        let examples = unsafe {
            let examples = raw::sized_array(raw.examples, raw.num_examples)?;
            examples.iter().map(|example| read_example(example)).collect()
        };
        let (name, math) = (info.to_string().into(), MathLibraries::default());
        Ok(Self {
            info,
            name,
            finishes_later,
            group: Group::new(),
            math,
            raw,
            kernels,
            examples,
            plugin: plugin.clone(),
        })
    }

    /// Whether it declares one of the ABI's operator hints.
    pub(crate) fn declares(&self, hint: u32) -> bool {
        self.raw.hints & hint != 0
    }

    /// Whether it stands in for one in a worker process.
    pub(crate) fn is_isolated(&self) -> bool {
        self.plugin.supervisor.is_some()
    }

    /// Whether a call has no effect but its outputs.
    pub(crate) fn is_removable(&self) -> bool {
        self.declares(abi::OPERATOR_HINT_PURE | abi::OPERATOR_HINT_RANDOM)
    }

    /// Whether it can run while a graph is planned, on constants.
    pub(crate) fn is_foldable(&self) -> bool {
        self.info.pure
            && self.info.never_blocks
            && !self.finishes_later
            && self.kernel(abi::DEVICE_CPU).is_some()
    }

    /// Whether it waits for nothing, and its time follows from the sizes of its tensors.
    pub(crate) fn is_predictable(&self) -> bool {
        self.declares(abi::OPERATOR_HINT_PREDICTABLE)
            && self.info.never_blocks
            && !self.finishes_later
    }

    /// Whether it has inference that its outputs could contradict. That of built-ins shares its rule
    /// with their kernels.
    pub(crate) fn has_unproven_inference(&self) -> bool {
        self.raw.infer.is_some() && self.info.plugin.is_some()
    }

    pub(crate) fn kernel(&self, device: i32) -> Option<&abi::Kernel> {
        self.kernels.iter().find(|kernel| kernel.device == device)
    }

    pub(crate) fn origin(&self, node: &str) -> Origin {
        Origin {
            node: node.into(),
            operator: self.info.to_string(),
            plugin: self.info.plugin.clone(),
        }
    }

    /// The port of an input position that `check_arity` has accepted.
    #[inline]
    pub(crate) fn input(&self, position: usize) -> &PortInfo {
        &self.info.inputs[position.min(self.info.inputs.len() - 1)]
    }

    /// The port of an output position that `check_arity` has accepted.
    #[inline]
    pub(crate) fn output(&self, position: usize) -> &PortInfo {
        &self.info.outputs[position.min(self.info.outputs.len() - 1)]
    }

    /// Checks which inputs a node has, and how many outputs.
    pub(crate) fn check_arity<T>(&self, inputs: &[Option<T>], outputs: usize) -> Result<()> {
        let OperatorInfo { inputs: ports, outputs: results, .. } = &self.info;
        let names = |ports: &[PortInfo]| list(ports.iter().map(|port| &port.name));
        let fits = |ports, count: usize| count == 0 || port_at(ports, count - 1).is_some();
        let given = inputs.len();
        ensure!(fits(ports, given), "it was given {given} inputs, but takes {}", names(ports));
        for position in 0..ports.len().max(given) {
            let (port, input) = (self.input(position), inputs.get(position));
            let may_omit = port.optional && !(port.variadic && input.is_some());
            ensure!(
                may_omit || input.is_some_and(Option::is_some),
                "input `{}` is missing",
                port.name
            );
        }
        let needed = results.iter().rposition(|port| !port.optional).map_or(0, |last| last + 1);
        ensure!(
            (needed..=MOST_OUTPUTS).contains(&outputs) && fits(results, outputs),
            "it was asked for {outputs} outputs, but gives {}",
            names(results)
        );
        Ok(())
    }
}

fn check_distinct<T: AsRef<str>>(what: &str, names: impl Iterator<Item = T>) -> Result<()> {
    let mut seen = HashSet::new();
    for name in names {
        let name = name.as_ref();
        ensure!(seen.insert(name.to_owned()), "the {what} `{name}` is declared twice");
    }
    Ok(())
}

/// # Safety
/// The port's pointers must be valid.
unsafe fn read_port(port: &abi::Port, known_flags: u32, plugin: &Instance) -> Result<PortInfo> {
    plugin.check_flags(port.flags, known_flags)?;
    // SAFETY: the caller's promise.
    let (name, doc, declared) = unsafe {
        (raw::text(port.name), raw::text(port.doc), abi::slice(port.types, port.num_types))
    };
    let both = abi::PORT_MUTATED | abi::PORT_SHAPE_ONLY;
    ensure!(port.flags & both != both, "input `{name}` cannot be both mutated and shape only");
    // A type from a later version is one that no tensor here can have.
    let types: Vec<_> = declared.iter().copied().filter_map(dtype_from_abi).collect();
    if types.is_empty() && !declared.is_empty() {
        return Err(Error::unsupported(format_args!("port `{name}` allows no known type")));
    }
    let is_input = known_flags == INPUT_FLAGS;
    let reads_elements = is_input
        && port.flags & abi::PORT_SHAPE_ONLY == 0
        && port.hints & abi::PORT_HINT_COPIED == 0;
    Ok(PortInfo {
        allowed: allowed_types(&types, reads_elements),
        name,
        doc,
        types,
        ranks: (0..64).filter(|rank| port.ranks >> rank & 1 != 0).collect(),
        optional: port.flags & abi::PORT_OPTIONAL != 0,
        variadic: port.flags & abi::PORT_VARIADIC != 0,
        flags: port.flags,
        hints: port.hints,
    })
}

/// # Safety
/// The example's pointers must be valid.
unsafe fn read_example(example: &abi::Example) -> Result<Example> {
    // SAFETY: the caller's promise.
    unsafe {
        let input = |input: &abi::Tensor| (input.dtype.lanes != 0).then(|| raw::tensor(input));
        let inputs = abi::slice(example.inputs, example.num_inputs).iter();
        let outputs = abi::slice(example.outputs, example.num_outputs).iter();
        Ok(Example {
            attrs: attrs::named_from_abi(abi::slice(example.attrs, example.num_attrs))?,
            inputs: inputs.map(|tensor| input(tensor).transpose()).collect::<Result<_>>()?,
            outputs: outputs.map(|tensor| raw::tensor(tensor)).collect::<Result<_>>()?,
            failure: (example.failure != 0).then(|| ErrorKind::from_code(example.failure as i32)),
        })
    }
}

/// # Safety
/// The attribute's pointers must be valid.
unsafe fn read_attr(attr: &abi::Attribute, plugin: &Instance) -> Result<AttrInfo> {
    plugin.check_flags(attr.flags, abi::ATTRIBUTE_REQUIRED)?;
    // SAFETY: the caller's promise.
    let (name, doc, default) = unsafe {
        (raw::text(attr.name), raw::text(attr.doc), attrs::from_abi(&attr.default_value)?)
    };
    let (code, list) = (attr.kind & !abi::ATTR_LIST, attr.kind & abi::ATTR_LIST != 0);
    let (kind, required) = (attrs::kind_name(code)?, attr.flags & abi::ATTRIBUTE_REQUIRED != 0);
    let is_file = attr.hints & abi::ATTRIBUTE_HINT_FILE != 0;
    let info = AttrInfo { name, doc, kind, list, required, default: None, code, is_file };
    let default = default.map(|default| attrs::convert(&info, &default)).transpose();
    Ok(AttrInfo { default: default.map_err(|error| error.context("a default"))?, ..info })
}
