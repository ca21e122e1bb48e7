//! Checks a node against its operator or model, and puts its inputs in the order of the ports.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::HashMap;

use super::ValueId;
use crate::base::{Error, Result, ensure, list};
use crate::graph::{Attr, Node, Outputs};
use crate::operator::attrs;
use crate::operator::host::NodeSpec;

/// Checks a node against its operator, completes `spec`, and returns the inputs in their order.
pub(super) fn bind(
    node: &Node,
    spec: &mut NodeSpec,
    values: Vec<Option<ValueId>>,
) -> Result<Vec<Option<ValueId>>> {
    let info = &spec.operator.info;
    let inputs = arrange(node, info.inputs.iter().map(|port| port.name.as_str()), values)?;
    let mut given = Cow::Borrowed(&node.attrs);
    if info.open_attrs && !node.output_types.is_empty() {
        let names = Attr::List(node.output_types.iter().map(|dtype| dtype.name().into()).collect());
        given.to_mut().entry(opweave_ort::OUTPUT_TYPES.into()).or_insert(names);
    }
    spec.attrs = attrs::resolve(info, &given)?;
    for name in node.subgraphs.keys() {
        ensure!(info.subgraphs().contains(&&**name), "it takes no subgraph `{name}`");
    }
    for name in info.subgraphs() {
        ensure!(node.subgraphs.contains_key(*name), "the subgraph `{name}` is missing");
    }
    for name in &node.file_names {
        let is_file = info.attrs.iter().any(|attr| attr.is_file && attr.name == *name);
        let text = &node.attrs[name];
        ensure!(
            !is_file,
            "attribute `{name}` takes a file's content, not its name: write {name} = {{ file = {} }}",
            if let Attr::List(texts) = text { &texts[0] } else { text }
        );
    }
    spec.num_outputs = match &node.outputs {
        Outputs::Declared => info.outputs.len(),
        Outputs::Count(count) => *count,
        Outputs::Named(names) => names.len(),
    };
    spec.operator.check_arity(&inputs, spec.num_outputs)?;
    Ok(inputs)
}

/// Puts a node's inputs in the order of the ports, and drops omitted ones from the end.
pub(super) fn arrange<'p>(
    node: &Node,
    ports: impl Iterator<Item = &'p str> + Clone,
    values: Vec<Option<ValueId>>,
) -> Result<Vec<Option<ValueId>>> {
    let positions = LazyCell::new(|| ports.clone().zip(0..).collect::<HashMap<_, usize>>());
    let (mut arranged, mut next) = (Vec::new(), 0);
    for ((port, source), value) in node.inputs.iter().zip(values) {
        let position = match port {
            None => next,
            Some(port) => *positions.get(port.as_str()).ok_or_else(|| {
                Error::invalid(format_args!(
                    "it has no input `{port}`; it has {}",
                    list(ports.clone())
                ))
            })?,
        };
        next = position + 1;
        arranged.resize(arranged.len().max(next), None);
        ensure!(
            arranged[position].is_none(),
            "`{source}` is given for an input that already has a value"
        );
        arranged[position] = value;
    }
    arranged.truncate(arranged.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    Ok(arranged)
}
