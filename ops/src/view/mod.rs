//! Operators that read no element: they give a tensor another shape, or tell its shape.
//! One kernel serves every device.

mod flatten;
mod identity;
mod memcpy;
mod reshape;
mod shape;
mod squeeze;
mod unsqueeze;

use opweave_plugin::{Call, Dim, Kernel, Node, Operator, Port, Result};

use crate::support::list::{List, ListSource};
use crate::support::shape::{Dims, dims, sizes};
use crate::support::{gpu, onnx};

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![flatten::operator(), identity::operator()];
    operators.extend(memcpy::operators());
    operators.extend(reshape::operators());
    operators.extend(shape::operators());
    operators.extend(squeeze::operators());
    operators.extend(unsqueeze::operators());
    operators
}

/// The new shape, from what is known of the old one and of a list. It is `None` if its rank is
/// unknown, which it never is in a run.
type Rule = fn(Option<&[Dim]>, &List) -> Result<Option<Dims>>;

/// The kernel of an operator whose output is its first input in another shape.
struct View {
    list: ListSource,
    rule: Rule,
}

impl View {
    /// Declares all but the list, which is the second input or an attribute.
    fn operator(
        name: &str,
        doc: &str,
        output: &str,
        new: fn(&Node<'_>) -> Result<Self>,
    ) -> Operator {
        Self::declare(onnx(name, doc), output, new)
    }

    /// The same in any domain.
    fn declare(operator: Operator, output: &str, new: fn(&Node<'_>) -> Result<Self>) -> Operator {
        operator
            .input(Port::new("data").doc("A tensor of any type.").copied())
            .output(Port::new(output).doc("The same elements, without a copy.").view())
            .infer(move |node| new(node)?.infer(node))
            .cpu(new)
            .cuda(move |node| gpu::refuse_strings(node).and(new(node)))
    }

    fn infer(&self, node: &Node<'_>) -> Result<()> {
        let data = node.input(0)?;
        let shape = (self.rule)(data.shape(), &self.list.infer(node)?)?;
        node.infer_output(0, data.dtype(), shape.as_deref())
    }
}

impl Kernel for View {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let shape = (self.rule)(Some(&dims(call.shape(0)?)), &self.list.read(call)?)?;
        let shape = sizes(&shape.expect("a run knows every rank"))?;
        call.set_output(0, &call.value(0)?.view(0, &shape)?)
    }
}
