//! Testing operators with plain `cargo test`, without the engine.
//!
//! ```
//! use opweave_plugin::{Attributes, In, Out, Result, operator, testing};
//!
//! #[derive(Attributes)]
//! struct Attrs {
//!     factor: f32,
//! }
//!
//! #[operator(domain = "demo")]
//! fn scale(attrs: &Attrs, x: In<f32>, y: Out<f32>) -> Result<()> {
//!     for (y, x) in y.alloc(x.dims())?.iter_mut().zip(x.iter()) {
//!         *y = x * attrs.factor;
//!     }
//!     Ok(())
//! }
//!
//! let mut node = testing::node(scale()).attr("factor", 3.0);
//! assert_eq!(node.run([[1.0_f32, 2.0].into()])?, [[3.0_f32, 6.0].into()]);
//! assert_eq!(node.run([[1, 2].into()]).unwrap_err().message(), "input `x` must be f32, not i32");
//! # Ok::<(), opweave_plugin::Error>(())
//! ```
//!
//! This is a small host of the plugin ABI, so a test calls the callbacks that the engine will call.
//! It runs CPU kernels, refuses what the engine refuses, and is stricter in two ways:
//!
//! - New memory is all ones, so a float that was never written reads as NaN.
//! - A failure while a kernel, a state or the plugin is dropped fails the test.
//!
//! The linker leaves all of it out of a plugin that uses it only in tests.

mod attrs;
mod compare;
mod frame;
mod kernel;
mod loading;
mod memory;
mod services;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::compare::assert_close;
use self::frame::Run;
use self::kernel::{Kernel, Spec};
use self::loading::Registry;
use self::memory::Tensor;
#[cfg(test)]
pub(crate) use self::services::TABLE;
use crate::{Array, AttrValue, Error, Example, Operator, Plugin, Result, ensure};

/// A node of one operator. Anything wrong with it is the error of its runs.
pub fn node(operator: Operator) -> TestNode {
    let name = loading::full_name(&operator.domain, &operator.name);
    TestNode::new(Registry::load(|plugin| plugin.add(operator), &[]), &name)
}

/// Loads a plugin from its set-up function, with options.
///
/// ```
/// use opweave_plugin::{Call, Operator, Plugin, Port, Result, export_plugin, testing};
///
/// export_plugin!("greeter", set_up);
///
/// fn set_up(plugin: &mut Plugin) -> Result<()> {
///     let greeting = plugin.option("greeting").unwrap_or_else(|| "hello".into());
///     plugin.add(Operator::new("greeter", "Greet").output(Port::new("text")).cpu(move |_| {
///         let greeting = greeting.clone();
///         Ok(move |call: &Call| call.output_strings(0, &[], [&greeting]))
///     }))
/// }
///
/// let plugin = testing::plugin(set_up, &[("greeting", "hej")])?;
/// assert_eq!(plugin.node("greeter.Greet").run([])?, ["hej".into()]);
/// # Ok::<(), opweave_plugin::Error>(())
/// ```
pub fn plugin(
    set_up: impl FnOnce(&mut Plugin<'_>) -> Result<()>,
    options: &[(&str, &str)],
) -> Result<TestPlugin> {
    Registry::load(set_up, options).map(TestPlugin)
}

/// A loaded plugin. It shuts down once it and its nodes have been dropped.
pub struct TestPlugin(Registry);

impl TestPlugin {
    /// A node of an operator, named as in a pipeline. It can call the plugin's other operators.
    pub fn node(&self, operator: &str) -> TestNode {
        TestNode::new(Ok(self.0.clone()), operator)
    }
}

/// A node under test. Its kernel is created at the first run, knowing the inputs' types and ranks,
/// and is kept with its state for as long as those stay the same.
#[must_use = "nothing happens until it is run"]
pub struct TestNode {
    kernel: Option<Arc<Kernel>>,
    registry: Result<Registry>,
    operator: String,
    opset: i64,
    attrs: Vec<(String, AttrValue)>,
    /// The inputs that runs do not give: constant or omitted.
    fixed: BTreeMap<usize, Option<Array>>,
    outputs: Option<usize>,
    deadline: Option<Duration>,
    runs: u64,
}

impl TestNode {
    fn new(registry: Result<Registry>, operator: &str) -> Self {
        let (kernel, opset, attrs, fixed, outputs, deadline, runs) = Default::default();
        let operator = operator.into();
        Self { kernel, registry, operator, opset, attrs, fixed, outputs, deadline, runs }
    }

    /// Sets an attribute.
    pub fn attr(mut self, name: &str, value: impl Into<AttrValue>) -> Self {
        self.attrs.push((name.into(), value.into()));
        Self { kernel: None, ..self }
    }

    /// Makes the input at a position a constant, which the kernel's constructor can read and an
    /// output cannot take over. Runs give only the other inputs.
    pub fn constant(mut self, position: usize, value: impl Into<Array>) -> Self {
        self.fixed.insert(position, Some(value.into()));
        Self { kernel: None, ..self }
    }

    /// Omits the optional input at a position. Those at the end can simply be left out of a run.
    pub fn omit_input(mut self, position: usize) -> Self {
        self.fixed.insert(position, None);
        Self { kernel: None, ..self }
    }

    /// Asks for this many outputs, in place of one for each port.
    pub fn outputs(self, outputs: usize) -> Self {
        Self { kernel: None, outputs: Some(outputs), ..self }
    }

    /// Asks for a version of the operator's domain in place of the newest.
    pub fn opset(self, opset: i64) -> Self {
        Self { kernel: None, opset, ..self }
    }

    /// Gives each run this much time, and cancels it after that. The result is still the operator's.
    pub fn deadline(self, time: Duration) -> Self {
        Self { deadline: Some(time), ..self }
    }

    /// Adds an operator for this one to call. There are no built-ins here, so to call `Add`, give a
    /// stand-in such as `Operator::new("", "Add")`.
    pub fn with(self, operator: Operator) -> Self {
        Self { registry: self.registry.and_then(|registry| registry.with(operator)), ..self }
    }

    /// Runs the kernel, and returns its outputs, followed by the inputs that it mutates.
    ///
    /// A call that finishes later gets ten seconds, or one second beyond its deadline.
    pub fn run(&mut self, inputs: impl IntoIterator<Item = Array>) -> Result<Vec<Array>> {
        let ended = || Error::misuse("its data has ended; use `read` to run a source");
        self.call(inputs.into_iter().collect())?.ok_or_else(ended)
    }

    /// Runs a source, and returns its outputs, or `None` at the end of its data.
    pub fn read(&mut self) -> Result<Option<Vec<Array>>> {
        self.call(vec![])
    }

    /// Runs each of the operator's [examples](Operator::example), on a node of its own. Fails if
    /// one does not do what it states, or if there are none.
    pub fn run_examples(&self) -> Result<()> {
        let (operator, _) = self.registry.clone()?.find(&self.operator, self.opset)?;
        ensure!(!operator.examples.is_empty(), "`{}` has no examples", self.operator);
        for (number, example) in (1..).zip(&operator.examples) {
            let Example { attrs, inputs, outputs, .. } = example.clone();
            let omitted = inputs.iter().enumerate().filter(|(_, input)| input.is_none());
            let mut node = Self {
                attrs,
                fixed: omitted.map(|(position, _)| (position, None)).collect(),
                outputs: Some(outputs.len()).filter(|&stated| stated > 0),
                opset: self.opset,
                deadline: self.deadline,
                ..Self::new(self.registry.clone(), &self.operator)
            };
            compare::check(example, node.run(inputs.into_iter().flatten())).map_err(|why| {
                Error::invalid(format_args!("example {number} of `{}` {why}", self.operator))
            })?;
        }
        Ok(())
    }

    fn call(&mut self, given: Vec<Array>) -> Result<Option<Vec<Array>>> {
        let mut inputs: Vec<_> = given.into_iter().map(Some).collect();
        for (&position, input) in &self.fixed {
            inputs.resize(inputs.len().max(position), None);
            inputs.insert(position, input.clone());
        }
        let copy = |(position, input): (usize, &Option<Array>)| {
            let is_constant = self.fixed.contains_key(&position);
            input.as_ref().map(|input| Tensor::copy(input, is_constant)).transpose()
        };
        let inputs = inputs.iter().enumerate().map(copy).collect::<Result<Vec<_>>>()?;

        let registry = self.registry.clone()?;
        let spec = Spec::new(&registry, &self.operator, self.opset, &self.attrs, self.outputs)?;
        let inferred = spec.infer(&inputs)?;
        let kept = self.kernel.take().filter(|kernel| kernel.suits(&inputs));
        let kernel = self.kernel.insert(kept.map_or_else(|| spec.create(&inputs), Ok)?);
        self.runs += 1;
        let deadline = self.deadline.and_then(|time| Instant::now().checked_add(time));
        let run = Run { registry, deadline, number: self.runs - 1, seed: self.runs, depth: 0 };
        let Some(outputs) = frame::call(kernel, run, inputs, vec![])? else { return Ok(None) };
        kernel.spec.check_inference(&inferred, &outputs)?;
        outputs.iter().map(Tensor::to_array).collect::<Result<_>>().map(Some)
    }
}
