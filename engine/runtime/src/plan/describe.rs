//! What can be told of a graph without running it, even if it cannot run.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::usage::Usage;
use super::{Flat, infer, lower};
use crate::base::{ErrorKind, Result};
use crate::graph::{Dim, Graph, Input, ValueInfo};
use crate::operator::host::PredictorSettings;
use crate::operator::info::full_name;
use crate::tensor::Tensor;

/// A graph's description.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GraphInfo {
    /// Its inputs. Those whose type is not supported come last, without one.
    pub inputs: Vec<ValueInfo>,
    /// Its inputs that have default values.
    pub optional_inputs: Vec<ValueInfo>,
    /// Its outputs as they are inferred, or where that finds nothing, as a model declares them.
    pub outputs: Vec<ValueInfo>,
    /// How many nodes use each operator, in its models and functions too.
    pub operators: BTreeMap<String, usize>,
    /// The size of its constants.
    pub weight_bytes: usize,
    /// The operators that the engine lacks, each as a message that names it.
    pub missing: Vec<String>,
    /// What else it has that is not supported, each as a message that says where.
    pub unsupported: Vec<String>,
}

pub(crate) fn describe(graph: &Graph, settings: &Arc<PredictorSettings>) -> Result<GraphInfo> {
    let usage = Usage::of(graph)?;
    let (catalog, mut unsupported) = (&settings.catalog, usage.unsupported());
    let unknown = |name: &String| ValueInfo { name: name.clone(), ..ValueInfo::default() };

    let mut flat = lower::lower_supported(graph, catalog, false)?;
    if let Err(error) = infer::infer_and_fold(&mut flat, settings, [true; 2]) {
        if error.kind() != ErrorKind::Unsupported {
            return Err(error);
        }
        unsupported.push(error.to_string());
    }
    let mut outputs = outputs(&flat, &graph.inputs, &graph.declared);
    for (output, declared) in outputs.iter_mut().zip(&graph.declared) {
        output.dtype = output.dtype.or(declared.dtype);
        output.shape = output.shape.take().or_else(|| declared.shape.clone());
    }

    let inputs = graph.inputs.iter().map(ValueInfo::from);
    let mut operators = BTreeMap::new();
    for (&(domain, name, _), count) in &usage.operators {
        *operators.entry(full_name(domain, name)).or_default() += count;
    }
    let constants = usage.graphs.iter().flat_map(|(_, graph)| &graph.constants);
    Ok(GraphInfo {
        inputs: inputs.chain(graph.unsupported.inputs.iter().map(unknown)).collect(),
        optional_inputs: graph.optional_inputs.iter().map(ValueInfo::from).collect(),
        outputs,
        operators,
        weight_bytes: Tensor::distinct_bytes(constants.map(|(_, tensor)| tensor)),
        missing: usage.missing(catalog),
        unsupported,
    })
}

/// What inference has found of the outputs, in terms of the sizes that the inputs name. Where
/// that leaves a size unknown, it has the name that the model has `declared`.
pub(super) fn outputs(flat: &Flat, inputs: &[Input], declared: &[ValueInfo]) -> Vec<ValueInfo> {
    let sizes = inputs.iter().zip(&flat.values).flat_map(|(input, known)| {
        known.shape.iter().flatten().copied().zip(input.shape.iter().flatten())
    });
    let symbols: HashMap<_, _> = sizes.collect();
    let names: Vec<_> = symbols.values().copied().collect();
    let dim = |&size: &i64| match usize::try_from(size) {
        Ok(size) => Dim::Fixed(size),
        Err(_) => symbols.get(&size).map_or(Dim::Any, |&dim| dim.clone()),
    };
    let output = |(name, value): &(Arc<str>, usize)| {
        let known = &flat.values[*value];
        let shape = known.shape.as_ref().map(|sizes| sizes.iter().map(dim).collect());
        ValueInfo { name: name.to_string(), dtype: known.dtype, shape, ..ValueInfo::default() }
    };
    let mut outputs: Vec<_> = flat.outputs.iter().map(output).collect();
    for (output, declared) in outputs.iter_mut().zip(declared) {
        output.is_optional = declared.is_optional;
        if output.dtype.is_none_or(|it| Some(it) == declared.dtype)
            && !declared.item_types.is_empty()
        {
            (output.dtype, output.item_types) = (declared.dtype, declared.item_types.clone());
        }
        let shapes = output.shape.as_mut().zip(declared.shape.as_ref());
        let shapes = shapes.filter(|(shape, declared)| shape.len() == declared.len());
        for (dim, declared) in shapes.into_iter().flat_map(|(a, b)| a.iter_mut().zip(b)) {
            if *dim == Dim::Any && names.contains(&declared) {
                *dim = declared.clone();
            }
        }
    }
    outputs
}
