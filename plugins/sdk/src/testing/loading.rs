//! Loading a plugin: the services of a loader handle, and the host's copy of each description.

use std::sync::Arc;
use std::{ptr, thread};

use opweave_abi as abi;

use super::attrs;
use super::services::{TABLE, serve, to_result};
use crate::boundary::{report_panics_as_errors, text};
use crate::{
    Array, Attr, DType, Error, ErrorKind, Example, Operator, Plugin, Port, Result, TensorRef,
    ensure,
};

/// The operators that a test can reach.
#[derive(Clone, Default)]
pub(super) struct Registry(Vec<Arc<Registered>>);

/// An operator, as it described itself through the ABI.
pub(super) struct Registered {
    pub(super) name: String,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
    pub(super) attrs: Vec<Attr>,
    pub(super) examples: Vec<Example>,
    /// Its pointers, but for the callbacks and the context, are no longer valid.
    pub(super) raw: abi::Operator,
    pub(super) kernels: Vec<abi::Kernel>,
    _plugin: Option<Arc<Instance>>,
}

/// Shuts the plugin down when its last operator goes.
struct Instance(abi::Plugin);

// SAFETY: by the ABI's rule 5, callbacks and their contexts may be used from any thread at once.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}
// SAFETY: as above.
unsafe impl Send for Instance {}
// SAFETY: as above.
unsafe impl Sync for Instance {}

/// What a loader handle points at.
#[derive(Default)]
struct Loading<'a> {
    options: &'a [(&'a str, &'a str)],
    asked: Vec<String>,
    registry: Registry,
    plugin: Option<Arc<Instance>>,
}

impl Registry {
    pub(super) fn load(
        set_up: impl FnOnce(&mut Plugin<'_>) -> Result<()>,
        options: &[(&str, &str)],
    ) -> Result<Self> {
        report_panics_as_errors();
        let mut loading = Loading { options, ..Loading::default() };
        let loader = ptr::from_mut(&mut loading).cast();
        // SAFETY: this host's table, and a loader that outlives the call.
        unsafe { to_result(crate::plugin::init(&TABLE, loader, "test", "", set_up))? };
        for &(name, _) in options {
            let is_known = loading.asked.iter().any(|asked| asked == name);
            ensure!(is_known, "it has no option `{name}`; it has {}", list(&loading.asked));
        }
        Ok(loading.registry)
    }

    pub(super) fn with(mut self, operator: Operator) -> Result<Self> {
        let loaded = Self::load(|plugin| plugin.add(operator), &[])?;
        loaded.0.into_iter().try_for_each(|operator| self.add(operator))?;
        Ok(self)
    }

    /// The operator for an opset, or for 0 the newest, and the opset that its node gets.
    pub(super) fn find(&self, name: &str, opset: i64) -> Result<(Arc<Registered>, i64)> {
        let serves = |operator: &&Arc<Registered>| {
            operator.name == name && (opset == 0 || operator.opsets().contains(&opset))
        };
        let found = self.0.iter().filter(serves).max_by_key(|operator| operator.raw.first_opset);
        let Some(found) = found else {
            let version = if opset == 0 { String::new() } else { format!(" for opset {opset}") };
            return Err(Error::unsupported(format_args!(
                "this test has no operator `{name}`{version}, only {}; built-ins are not here, so \
                 supply a stand-in through `TestNode::with`",
                list(self.0.iter().map(|operator| &operator.name))
            )));
        };
        let newest = found.raw.last_opset.max(*found.opsets().start());
        Ok((found.clone(), if opset == 0 { newest } else { opset }))
    }

    fn add(&mut self, new: Arc<Registered>) -> Result<()> {
        let clashes = |old: &Arc<Registered>| {
            let (a, b) = (old.opsets(), new.opsets());
            old.name == new.name && a.start() <= b.end() && b.start() <= a.end()
        };
        ensure!(!self.0.iter().any(clashes), "operator `{}` is registered twice", new.name);
        self.0.push(new);
        Ok(())
    }
}

impl Registered {
    /// # Safety
    /// `raw` must be as the ABI says.
    unsafe fn read(raw: abi::Operator, plugin: Option<Arc<Instance>>) -> Result<Self> {
        // SAFETY: the caller's promise covers every pointer in the description.
        unsafe {
            let port = |port: &abi::Port| Port {
                flags: port.flags,
                hints: port.hints,
                types: abi::slice(port.types, port.num_types).into(),
                ranks: port.ranks,
                ..Port::new(&string(port.name))
            };
            let attr = |attr: &abi::Attribute| Attr {
                name: string(attr.name),
                doc: String::new(),
                kind: Some(attr.kind),
                required: attr.flags & abi::ATTRIBUTE_REQUIRED != 0,
                is_file: attr.hints & abi::ATTRIBUTE_HINT_FILE != 0,
                default: attrs::copy(&attr.default_value),
            };
            let array = |tensor: &abi::Tensor| array(tensor);
            let example = |raw: &abi::Example| Example {
                attrs: attrs::copy_named(raw.attrs, raw.num_attrs),
                inputs: abi::slice(raw.inputs, raw.num_inputs).iter().map(array).collect(),
                outputs: abi::slice(raw.outputs, raw.num_outputs).iter().flat_map(array).collect(),
                failure: (raw.failure != 0).then(|| ErrorKind::from_code(raw.failure as i32)),
            };
            let name = string(raw.name);
            ensure!(!name.is_empty() && !name.contains('.'), "a name is not empty and has no dot");
            Ok(Self {
                name: full_name(&string(raw.domain), &name),
                inputs: abi::slice(raw.inputs, raw.num_inputs).iter().map(port).collect(),
                outputs: abi::slice(raw.outputs, raw.num_outputs).iter().map(port).collect(),
                attrs: abi::slice(raw.attrs, raw.num_attrs).iter().map(attr).collect(),
                examples: abi::slice(raw.examples, raw.num_examples).iter().map(example).collect(),
                kernels: abi::slice(raw.kernels, raw.num_kernels).into(),
                raw,
                _plugin: plugin,
            })
        }
    }

    /// Refuses the descriptions that the SDK can build and the engine does not accept.
    fn check(&self) -> Result<()> {
        ensure!(!self.opsets().is_empty(), "it has no opset");
        for ports in [&self.inputs, &self.outputs] {
            distinct("port", ports.iter().map(|port| &*port.name).collect())?;
            let early = ports.iter().rev().skip(1).any(|port| port.has(abi::PORT_VARIADIC));
            ensure!(!early, "only a last port can be variadic");
        }
        for port in &self.inputs {
            let is_both = port.has(abi::PORT_MUTATED) && port.has(abi::PORT_SHAPE_ONLY);
            ensure!(!is_both, "input `{}` cannot be both mutated and shape only", port.name);
        }
        for port in &self.outputs {
            let is_as_input = port.has(abi::PORT_MUTATED | abi::PORT_SHAPE_ONLY);
            ensure!(!is_as_input, "output `{}` cannot be mutated or shape only", port.name);
        }
        distinct("attribute", self.attrs.iter().map(|attr| &*attr.name).collect())?;
        for attr in &self.attrs {
            attr.default.as_ref().map(|default| attrs::convert(attr, default)).transpose()?;
        }
        let is_ordered = self.kernels.iter().any(|kernel| kernel.state == abi::STATE_ORDERED);
        let is_pure = self.raw.hints & abi::OPERATOR_HINT_PURE != 0;
        ensure!(!(is_ordered && is_pure), "ordered state is not pure");
        ensure!(!self.kernels.is_empty(), "it has no kernel");
        let device = |raw: &abi::Kernel| if raw.device == abi::DEVICE_CPU { "cpu" } else { "cuda" };
        distinct("kernel for", self.kernels.iter().map(device).collect())
    }

    fn opsets(&self) -> std::ops::RangeInclusive<i64> {
        let abi::Operator { first_opset, last_opset, .. } = self.raw;
        first_opset.max(1)..=if last_opset == 0 { i64::MAX } else { last_opset }
    }

    pub(super) fn never_blocks(&self) -> bool {
        self.raw.hints & abi::OPERATOR_HINT_NEVER_BLOCKS != 0
    }

    pub(super) fn finishes_later(&self) -> bool {
        self.raw.flags & abi::OPERATOR_FINISHES_LATER != 0
    }
}

impl Port {
    pub(super) fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// `side` is `input` or `output`.
    pub(super) fn check(&self, side: &str, dtype: DType, rank: usize) -> Result<()> {
        let types: Vec<_> = self.types.iter().filter_map(|&raw| DType::from_abi(raw)).collect();
        let ranks: Vec<_> = (0..64).filter(|rank| self.ranks >> rank & 1 != 0).collect();
        let name = &self.name;
        let fits = types.is_empty() || types.contains(&dtype);
        ensure!(fits, "{side} `{name}` must be {}, not {dtype}", or(&types));
        let fits = ranks.is_empty() || ranks.contains(&rank);
        ensure!(fits, "{side} `{name}` must have rank {}, not {rank}", or(&ranks));
        Ok(())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(shutdown) = self.0.shutdown {
            // SAFETY: every operator, and so every kernel, holds this instance: it is the last call.
            expect_clean(unsafe { to_result(shutdown(self.0.context)) });
        }
    }
}

/// Fails the test for a callback that has no caller to report to.
pub(super) fn expect_clean(result: Result<()>) {
    if let Err(error) = result {
        assert!(thread::panicking(), "the plugin failed while cleaning up: {error}");
    }
}

pub(super) unsafe extern "C" fn describe_plugin(
    loader: *mut abi::Loader,
    plugin: *const abi::Plugin,
) -> *mut abi::Status {
    // SAFETY: the ABI.
    unsafe { (*loader.cast::<Loading<'_>>()).plugin = Some(Arc::new(Instance(*plugin))) };
    ptr::null_mut()
}

pub(super) unsafe extern "C" fn register_operator(
    loader: *mut abi::Loader,
    description: *const abi::Operator,
) -> *mut abi::Status {
    serve(|| {
        // SAFETY: the ABI.
        let loading = unsafe { &mut *loader.cast::<Loading<'_>>() };
        // SAFETY: the ABI.
        let operator = unsafe { Registered::read(*description, loading.plugin.clone())? };
        let blame = |error| Error::invalid(format_args!("operator `{}`: {error}", operator.name));
        operator.check().map_err(blame)?;
        loading.registry.add(Arc::new(operator))
    })
}

pub(super) unsafe extern "C" fn option(
    loader: *mut abi::Loader,
    name: abi::Str,
    value: *mut abi::Str,
) -> u32 {
    // SAFETY: the ABI.
    let (loading, name, value) =
        unsafe { (&mut *loader.cast::<Loading<'_>>(), string(name), &mut *value) };
    let found = loading.options.iter().rfind(|(given, _)| *given == name);
    loading.asked.push(name);
    found.inspect(|(_, found)| *value = text(found)).is_some().into()
}

pub(super) fn full_name(domain: &str, name: &str) -> String {
    if matches!(domain, "" | "ai.onnx") { name.into() } else { format!("{domain}.{name}") }
}

/// # Safety
/// `text` must point at as many bytes as it says.
pub(super) unsafe fn string(text: abi::Str) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { text.as_bytes() }).into()
}

/// Copies a tensor, unless it stands for an omitted input.
///
/// # Safety
/// `tensor` must point at what it describes.
pub(super) unsafe fn array(tensor: &abi::Tensor) -> Option<Array> {
    // SAFETY: the caller's promise.
    unsafe { TensorRef::from_abi(tensor) }.and_then(Array::copy).ok()
}

/// Names for a message.
pub(super) fn list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

fn or(choices: &[impl ToString]) -> String {
    choices.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ")
}

fn distinct(what: &str, names: Vec<&str>) -> Result<()> {
    for (position, name) in names.iter().enumerate() {
        ensure!(!names[..position].contains(name), "the {what} `{name}` is declared twice");
    }
    Ok(())
}
