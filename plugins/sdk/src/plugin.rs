//! A plugin's instance in one engine, and registering its operators.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use opweave_abi as abi;

use crate::attr::Lowered;
use crate::boundary::{Host, text};
use crate::call::{Rights, bit};
use crate::example::LoweredExample;
use crate::kernel::{Binding, Context};
use crate::operator::Infer;
use crate::{Attr, Device, Error, Node, Operator, Port, Result, older_host};

/// What lives from a plugin's set-up to its shutdown.
struct Instance {
    host: Host,
    contexts: Vec<Context>,
    hooks: Vec<Box<dyn FnOnce() + Send>>,
}

/// A plugin being loaded into one engine.
pub struct Plugin<'a> {
    loader: *mut abi::Loader,
    instance: &'a mut Instance,
}

impl Plugin<'_> {
    /// The embedder's value for an option. Loading fails if it gives one that is never asked for.
    pub fn option(&self, name: &str) -> Option<String> {
        self.read_option(name, false)
    }

    /// Like [`option`](Self::option), for a password or a key. The engine never stores its value,
    /// so a Python predictor's pickle leaves it out.
    pub fn secret_option(&self, name: &str) -> Option<String> {
        self.read_option(name, true)
    }

    fn read_option(&self, name: &str, is_secret: bool) -> Option<String> {
        let (host, mut value) = (self.instance.host, text(""));
        let service = if is_secret { host.secret_option } else { host.option };
        // SAFETY: a live handle; the value is copied while the loader lives.
        unsafe {
            let found = service(self.loader, text(name), &mut value) != 0;
            found.then(|| String::from_utf8_lossy(value.as_bytes()).into_owned())
        }
    }

    /// Runs `hook` once the engine and all of its predictors have been dropped.
    pub fn on_shutdown(&mut self, hook: impl FnOnce() + Send + 'static) {
        self.instance.hooks.push(Box::new(hook));
    }

    /// Registers an operator.
    pub fn add(&mut self, operator: Operator) -> Result<()> {
        let Instance { host, contexts, .. } = self.instance;
        let attr_names: Arc<[_]> = operator.attrs.iter().map(|attr| attr.name.clone()).collect();
        let defaults: Vec<_> =
            operator.attrs.iter().map(|attr| attr.default.as_ref().map(Lowered::new)).collect();
        let attrs = (operator.attrs.iter().zip(&defaults))
            .map(|(attr, default)| lower_attr(attr, default.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = operator.inputs.iter().map(lower_port).collect();
        let outputs: Vec<_> = operator.outputs.iter().map(lower_port).collect();
        let examples: Vec<_> = operator.examples.iter().map(LoweredExample::new).collect();
        let raw_examples: Vec<_> = examples.iter().map(|example| example.raw).collect();

        let mut kernels = Vec::new();
        for factory in operator.kernels {
            let rights = Rights {
                mutated_inputs: ports_with(&operator.inputs, abi::PORT_MUTATED),
                host_outputs: ports_with(&operator.outputs, abi::PORT_HOST),
                on_cpu: factory.device == Device::Cpu,
                may_write_inputs: true,
            };
            let binding = Binding { host: *host, attr_names: attr_names.clone(), rights };
            let (kernel, context) = (factory.bind)(binding);
            kernels.push(kernel);
            contexts.push(context);
        }
        let inference =
            operator.infer.map(|infer| Arc::new(Inference { host: *host, attr_names, infer }));
        contexts.extend(inference.clone().map(|inference| inference as Context));

        let description = abi::Operator {
            size: size_of::<abi::Operator>() as u64,
            domain: text(&operator.domain),
            name: text(&operator.name),
            doc: text(&operator.doc),
            first_opset: operator.opsets.0,
            last_opset: operator.opsets.1,
            flags: operator.flags,
            // An engine that does not know the first hint would fold a node that has the second.
            hints: match operator.hints & abi::OPERATOR_HINT_RANDOM {
                0 => operator.hints,
                _ => operator.hints & !abi::OPERATOR_HINT_PURE,
            },
            inputs: inputs.as_ptr(),
            num_inputs: inputs.len() as u64,
            outputs: outputs.as_ptr(),
            num_outputs: outputs.len() as u64,
            attrs: attrs.as_ptr(),
            num_attrs: attrs.len() as u64,
            examples: raw_examples.as_ptr(),
            num_examples: raw_examples.len() as u64,
            kernels: kernels.as_ptr(),
            num_kernels: kernels.len() as u64,
            context: inference.as_ref().map_or(ptr::null(), Arc::as_ptr).cast_mut().cast(),
            infer: inference.as_ref().map(|_| Inference::run as _),
            extension: None,
            backward: text(&operator.backward),
        };
        // SAFETY: a live handle; the instance keeps the contexts until its shutdown.
        unsafe { host.check((host.register_operator)(self.loader, &description)) }
    }
}

/// The bits of the ports that have `flag`. A variadic port covers all later positions.
fn ports_with(ports: &[Port], flag: u32) -> u64 {
    let bits = |(index, port): (usize, &Port)| match port.flags {
        flags if flags & flag == 0 => 0,
        flags if flags & abi::PORT_VARIADIC == 0 => bit(index),
        _ => !(bit(index) - 1),
    };
    ports.iter().enumerate().map(bits).fold(0, |all, bits| all | bits)
}

fn lower_port(port: &Port) -> abi::Port {
    abi::Port {
        size: size_of::<abi::Port>() as u64,
        name: text(&port.name),
        doc: text(&port.doc),
        flags: port.flags,
        hints: port.hints,
        types: port.types.as_ptr(),
        num_types: port.types.len() as u64,
        ranks: port.ranks,
    }
}

fn lower_attr(attr: &Attr, default: Option<&Lowered<'_>>) -> Result<abi::Attribute> {
    let kind = attr.kind.ok_or_else(|| {
        let allowed = "a number, a bool, a string, a plain enum, or a list of these";
        Error::misuse(format_args!("attribute `{}` must be {allowed}", attr.name))
    })?;
    Ok(abi::Attribute {
        size: size_of::<abi::Attribute>() as u64,
        name: text(&attr.name),
        doc: text(&attr.doc),
        kind,
        flags: if attr.required { abi::ATTRIBUTE_REQUIRED } else { 0 },
        default_value: default.map_or(abi::AttrValue::NONE, |default| default.raw),
        hints: if attr.is_file { abi::ATTRIBUTE_HINT_FILE } else { 0 },
    })
}

/// The context of an operator's `infer` callback.
struct Inference {
    host: Host,
    attr_names: Arc<[String]>,
    infer: Infer,
}

impl Inference {
    unsafe extern "C" fn run(
        context: *mut c_void,
        raw: *mut abi::Node,
        args: *const abi::NodeArgs,
    ) -> *mut abi::Status {
        // SAFETY: the context that `add` registered, and arguments valid for this callback.
        let (Self { host, attr_names, infer }, args) =
            unsafe { (&*context.cast(), &older_host::node_args(args)) };
        host.guard(|| infer(&Node { host: *host, raw, args, attr_names }))
    }
}

/// Describes a plugin to the host and runs its set-up function.
///
/// # Safety
/// `host` and `loader` are what a host passes to `opweave_plugin_init`.
pub unsafe fn init(
    host: *const abi::Host,
    loader: *mut abi::Loader,
    name: &str,
    version: &str,
    setup: impl FnOnce(&mut Plugin<'_>) -> Result<()>,
) -> *mut abi::Status {
    // SAFETY: the table lives as long as the process.
    let mut host = Host { table: unsafe { older_host::complete(host) }, link: ptr::null_mut() };
    let instance = Box::into_raw(Box::new(Instance { host, contexts: vec![], hooks: vec![] }));
    let description = abi::Plugin {
        size: size_of::<abi::Plugin>() as u64,
        abi_major: abi::ABI_MAJOR,
        abi_minor: abi::ABI_MINOR,
        flags: 0,
        hints: 0,
        name: text(name),
        version: text(version),
        context: instance.cast(),
        shutdown: Some(shutdown),
    };
    // SAFETY: a live handle. If the host refuses, the instance is still ours to free; otherwise
    // the host leaves it alone until after this function has returned.
    unsafe {
        let status = (host.describe_plugin)(loader, &description);
        if !status.is_null() {
            drop(Box::from_raw(instance));
            return status;
        }
        host.link = (host.session)(loader);
        (*instance).host = host;
        host.guard(|| setup(&mut Plugin { loader, instance: &mut *instance }))
    }
}

unsafe extern "C" fn shutdown(context: *mut c_void) -> *mut abi::Status {
    // SAFETY: the box from `init`, which the host hands back exactly once.
    let Instance { host, contexts, hooks } = *unsafe { Box::from_raw(context.cast()) };
    host.guard(|| {
        drop(contexts);
        hooks.into_iter().for_each(|hook| hook());
        Ok(())
    })
}
