//! Describing an operator.

use std::ops::{Bound, RangeBounds};

use opweave_abi as abi;

use crate::kernel::{Factory, Stateless};
use crate::{Attr, Attributes, DType, Device, Example, Kernel, Node, Result, StatefulKernel};

/// An input or output of an operator. The engine checks its types and ranks before a kernel runs.
#[derive(Clone, Debug)]
pub struct Port {
    pub(crate) name: String,
    pub(crate) doc: String,
    pub(crate) flags: u32,
    pub(crate) hints: u32,
    pub(crate) types: Vec<abi::DataType>,
    pub(crate) ranks: u64,
}

impl Port {
    /// A required port of any rank and [ordinary type](DType::ALL).
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), doc: String::new(), flags: 0, hints: 0, types: vec![], ranks: 0 }
    }

    /// Says what it means.
    pub fn doc(self, doc: &str) -> Self {
        Self { doc: doc.into(), ..self }
    }

    /// Allows only these types, which may include narrow ones and containers.
    pub fn types(self, types: &[DType]) -> Self {
        Self { types: types.iter().map(|dtype| dtype.to_abi()).collect(), ..self }
    }

    /// Allows this rank, and only ranks named this way.
    pub fn rank(self, rank: usize) -> Self {
        Self { ranks: self.ranks | 1 << rank.min(63), ..self }
    }

    /// Lets a node omit it.
    pub fn optional(self) -> Self {
        self.flag(abi::PORT_OPTIONAL)
    }

    /// Lets the last port stand for one or more; if also optional, for any number.
    pub fn variadic(self) -> Self {
        self.flag(abi::PORT_VARIADIC)
    }

    /// Keeps it in host memory even for a CUDA kernel.
    pub fn on_host(self) -> Self {
        self.flag(abi::PORT_HOST)
    }

    /// Says that kernels read only the type and shape of this input.
    pub fn shape_only(self) -> Self {
        self.flag(abi::PORT_SHAPE_ONLY)
    }

    /// Says that kernels [change this input](crate::Call::input_mut), for later nodes to see.
    pub fn mutated(self) -> Self {
        self.flag(abi::PORT_MUTATED)
    }

    /// Lets this output [take over an input's buffer](crate::Call::reuse).
    pub fn reuses_input(self) -> Self {
        Self { hints: self.hints | abi::PORT_HINT_REUSES_INPUT, ..self }
    }

    /// Says that this output may be an input or a [view](crate::Value::view) of one.
    pub fn view(self) -> Self {
        Self { hints: self.hints | abi::PORT_HINT_VIEW, ..self }
    }

    /// Says that outputs of this input's type hold only copies of its elements, and of other such
    /// inputs', whatever their values. The engine can then follow shapes through a pure operator.
    pub fn copied(self) -> Self {
        Self { hints: self.hints | abi::PORT_HINT_COPIED, ..self }
    }

    fn flag(self, flag: u32) -> Self {
        Self { flags: self.flags | flag, ..self }
    }
}

pub(crate) type Infer = Box<dyn Fn(&Node<'_>) -> Result<()> + Send + Sync>;

/// An operator: its description, and a kernel for each device.
///
/// ```
/// use opweave_plugin::{Attr, Call, DType, Kernel, Operator, Port, Result};
///
/// struct Scale(f32);
///
/// impl Kernel for Scale {
///     fn run(&self, call: &Call) -> Result<()> {
///         let x = call.input(0)?;
///         for (y, x) in call.output::<f32>(0, x.shape())?.iter_mut().zip(x.data::<f32>()?) {
///             *y = x * self.0;
///         }
///         Ok(())
///     }
/// }
///
/// let scale = Operator::new("demo", "Scale")
///     .input(Port::new("x").types(&[DType::F32]))
///     .output(Port::new("y").types(&[DType::F32]))
///     .attr(Attr::new::<f32>("factor").default(2.0))
///     .pure()
///     .never_blocks()
///     .cpu(|node| Ok(Scale(node.attr("factor")?)));
/// ```
#[must_use = "add it to a plugin"]
pub struct Operator {
    pub(crate) domain: String,
    pub(crate) name: String,
    pub(crate) doc: String,
    pub(crate) backward: String,
    pub(crate) opsets: (i64, i64),
    pub(crate) flags: u32,
    pub(crate) hints: u32,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) attrs: Vec<Attr>,
    pub(crate) examples: Vec<Example>,
    pub(crate) infer: Option<Infer>,
    pub(crate) kernels: Vec<Factory>,
}

impl Operator {
    /// An operator for every version of its domain, which may block and is not pure.
    pub fn new(domain: &str, name: &str) -> Self {
        Self {
            domain: domain.into(),
            name: name.into(),
            doc: String::new(),
            backward: String::new(),
            opsets: (0, 0),
            flags: 0,
            hints: 0,
            inputs: vec![],
            outputs: vec![],
            attrs: vec![],
            examples: vec![],
            infer: None,
            kernels: vec![],
        }
    }

    /// Says what it does.
    pub fn doc(self, doc: &str) -> Self {
        Self { doc: doc.into(), ..self }
    }

    /// Limits it to these versions of its domain.
    pub fn opsets(self, opsets: impl RangeBounds<i64>) -> Self {
        let bound = |bound, inwards: i64| match bound {
            Bound::Included(&opset) => opset,
            Bound::Excluded(&opset) => i64::saturating_add(opset, inwards),
            Bound::Unbounded => 0,
        };
        Self { opsets: (bound(opsets.start_bound(), 1), bound(opsets.end_bound(), -1)), ..self }
    }

    /// Adds the next input.
    pub fn input(mut self, port: Port) -> Self {
        self.inputs.push(port);
        self
    }

    /// Adds the next output.
    pub fn output(mut self, port: Port) -> Self {
        self.outputs.push(port);
        self
    }

    /// Adds an attribute.
    pub fn attr(mut self, attr: Attr) -> Self {
        self.attrs.push(attr);
        self
    }

    /// Adds the fields of `A` as attributes.
    pub fn attrs<A: Attributes>(mut self) -> Self {
        self.attrs.extend(A::declare());
        self
    }

    /// Lets a node set attributes that are not declared, which [`Node::attrs`] lists. An engine with
    /// version 1.0 of the ABI refuses the plugin.
    pub fn open_attrs(self) -> Self {
        Self { flags: self.flags | abi::OPERATOR_OPEN_ATTRIBUTES, ..self }
    }

    /// Names the operator of the same domain that computes its gradients. That takes this one's
    /// inputs, its outputs and a gradient for each output, and those of its attributes that it
    /// declares too. It gives the gradients of the first inputs, in their order.
    pub fn backward(self, name: &str) -> Self {
        Self { backward: name.into(), ..self }
    }

    /// Adds an example. `opweave check` needs one unless it can make up a valid call by itself.
    pub fn example(mut self, example: Example) -> Self {
        self.examples.push(example);
        self
    }

    /// Promises that the outputs depend only on the inputs and attributes, and that there is no
    /// other effect. The engine may then fold, merge or remove its nodes.
    pub fn pure(self) -> Self {
        Self { hints: self.hints | abi::OPERATOR_HINT_PURE, ..self }
    }

    /// Promises never to sleep, wait or do I/O. It then runs on the compute pool.
    pub fn never_blocks(self) -> Self {
        Self { hints: self.hints | abi::OPERATOR_HINT_NEVER_BLOCKS, ..self }
    }

    /// Promises what [`pure`](Self::pure) does, except that the outputs also depend on the
    /// [seed](crate::Call::seed). The engine may then remove its nodes, but does not fold them.
    pub fn random(self) -> Self {
        Self { hints: self.hints | abi::OPERATOR_HINT_RANDOM, ..self }
    }

    /// Promises that a call's time follows from the sizes of its tensors. The engine may then run
    /// it in sequence with other nodes, where waking another thread would cost more than it gains.
    pub fn predictable(self) -> Self {
        Self { hints: self.hints | abi::OPERATOR_HINT_PREDICTABLE, ..self }
    }

    /// Says that its work may grow with the product of its tensors' sizes, as that of a matrix
    /// multiplication does. The engine then folds it only where they are small.
    pub fn costly(self) -> Self {
        Self { hints: self.hints | abi::OPERATOR_HINT_COSTLY, ..self }
    }

    /// Says that, given large constant weights, it keeps every thread of its budget busy.
    pub fn uses_every_thread(self) -> Self {
        Self { hints: self.hints | abi::OPERATOR_HINT_USES_EVERY_THREAD, ..self }
    }

    /// Promises that its inputs broadcast, and that each element of its only output follows in one
    /// way from those at its position. The engine may then put their axes in another order.
    pub fn elementwise(self) -> Self {
        Self { hints: self.hints | abi::OPERATOR_HINT_ELEMENTWISE, ..self }
    }

    /// Lets its kernels [finish later](crate::Call::finish_later).
    pub fn finishes_later(self) -> Self {
        Self { flags: self.flags | abi::OPERATOR_FINISHES_LATER, ..self }
    }

    /// Adds inference, which [tells what it can](Node::infer_output) of the outputs, or refuses
    /// the node. Without it, the engine knows only what the output ports allow.
    pub fn infer(self, infer: impl Fn(&Node<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { infer: Some(Box::new(infer)), ..self }
    }

    /// Adds the CPU kernel. `create` runs once for each node, and can pack constant inputs.
    pub fn cpu<K: Kernel>(
        self,
        create: impl Fn(&Node<'_>) -> Result<K> + Send + Sync + 'static,
    ) -> Self {
        self.stateless(Device::Cpu, create)
    }

    /// Adds the CUDA kernel. If `create` fails as [unsupported](crate::Error::unsupported), that
    /// node runs on the CPU.
    pub fn cuda<K: Kernel>(
        self,
        create: impl Fn(&Node<'_>) -> Result<K> + Send + Sync + 'static,
    ) -> Self {
        self.stateless(Device::Cuda, create)
    }

    /// Adds a kernel with mutable state.
    pub fn stateful<K: StatefulKernel>(
        mut self,
        device: Device,
        create: impl Fn(&Node<'_>) -> Result<K> + Send + Sync + 'static,
    ) -> Self {
        self.kernels.push(Factory::new(device, K::SHARING as u32, create));
        self
    }

    fn stateless<K: Kernel>(
        mut self,
        device: Device,
        create: impl Fn(&Node<'_>) -> Result<K> + Send + Sync + 'static,
    ) -> Self {
        let create = move |node: &Node<'_>| create(node).map(Stateless);
        self.kernels.push(Factory::new(device, abi::STATE_NONE, create));
        self
    }
}
