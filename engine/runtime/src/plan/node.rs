//! A node of the flat graph, as the passes read it.

use super::control::Control;
use super::{Flat, ValueId};
use crate::base::Device;
use crate::graph::Attr;
use crate::operator::host::NodeSpec;

#[derive(Clone)]
pub(super) struct FlatNode {
    pub(super) spec: NodeSpec,
    /// Its position before any pass, so that its seed does not depend on which of them run.
    pub(super) number: u64,
    /// Whether it must run although no output reads it, since its inference may have been relied on.
    pub(super) is_kept: bool,
    /// Whether a pass has moved the channels of its tensors, which its errors must then say.
    pub(super) has_channels_last: bool,
    pub(super) inputs: Vec<Option<ValueId>>,
    /// The outputs, and then a new value for each mutated input.
    pub(super) outputs: Vec<ValueId>,
    /// `None` is the predictor's.
    pub(super) device: Option<Device>,
    pub(super) control: Option<Box<Control>>,
}

impl FlatNode {
    pub(super) fn subgraphs(&mut self) -> impl Iterator<Item = &mut Flat> {
        let subgraphs = self.control.iter_mut().flat_map(|control| &mut control.subgraphs);
        subgraphs.map(|subgraph| &mut subgraph.flat)
    }

    /// Its operator's name, if that is a built-in of ONNX's own domain.
    pub(super) fn built_in(&self) -> Option<&str> {
        let info = &self.spec.operator.info;
        info.plugin
            .is_none()
            .then_some(&info.name)
            .filter(|_| info.domain.is_empty())
            .map(String::as_str)
    }

    pub(super) fn is(&self, (domain, name): (&str, &str)) -> bool {
        let info = &self.spec.operator.info;
        info.domain == domain && info.name == name
    }

    /// Whether its operator is built in, in any domain, and has no subgraphs and no effect.
    pub(super) fn is_plain(&self) -> bool {
        let info = &self.spec.operator.info;
        info.plugin.is_none() && info.pure && self.control.is_none()
    }

    pub(super) fn input(&self, position: usize) -> Option<ValueId> {
        *self.inputs.get(position)?
    }

    pub(super) fn attr(&self, name: &str) -> Option<&Attr> {
        let position = self.spec.operator.info.attrs.iter().position(|attr| attr.name == name)?;
        self.spec.attrs[position].as_ref()
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        matches!(self.attr(name), Some(Attr::Bool(true) | Attr::Int(1)))
    }

    pub(super) fn float(&self, name: &str) -> Option<f64> {
        if let &Attr::Float(float) = self.attr(name)? { Some(float) } else { None }
    }

    pub(super) fn int(&self, name: &str) -> Option<i64> {
        as_int(self.attr(name)?)
    }

    pub(super) fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.attr(name)?.as_list()?.iter().map(as_int).collect()
    }
}

fn as_int(attr: &Attr) -> Option<i64> {
    if let &Attr::Int(int) = attr { Some(int) } else { None }
}
