//! Counts what a graph and the models in it use, and tells what of that the engine lacks.

use std::collections::{BTreeMap, HashSet};

use opweave_ops::NEWEST_OPSET;

use crate::base::{Error, Result};
use crate::graph::extent::Extent;
use crate::graph::{Body, Graph};
use crate::operator::{Catalog, too_new};

/// Far more than any real model lacks. Each takes a search for a similar name.
const MOST_MISSING: usize = 1000;

const NCHWC: &str = "com.microsoft.nchwc";

pub(super) struct Usage<'g> {
    /// How many nodes use each domain, name and opset.
    pub(super) operators: BTreeMap<(&'g str, &'g str, Option<i64>), usize>,
    /// The graph and the models and subgraphs in it, each once, with the prefix of its first use.
    pub(super) graphs: Vec<(String, &'g Graph)>,
}

impl<'g> Usage<'g> {
    /// Fails if the graph is beyond the limits.
    pub(super) fn of(graph: &'g Graph) -> Result<Self> {
        Extent::of(graph)?;
        let (mut operators, mut graphs, mut seen) = (BTreeMap::new(), vec![], HashSet::new());
        let mut waiting = vec![(String::new(), graph)];
        while let Some((prefix, graph)) = waiting.pop() {
            for node in graph.nodes.iter().rev() {
                let subgraphs = node.subgraphs.values();
                waiting
                    .extend(subgraphs.map(|graph| (format!("{prefix}{}/", node.name), &**graph)));
                match &node.body {
                    Body::Graph(model) => waiting.push((format!("{prefix}{}/", node.name), model)),
                    Body::Operator { domain, name } => {
                        *operators.entry((&**domain, &**name, node.opset)).or_default() += 1;
                    }
                }
            }
            if seen.insert(&raw const *graph) {
                graphs.push((prefix, graph));
            }
        }
        Ok(Self { operators, graphs })
    }

    /// Each operator that the catalog lacks, in backquotes, and what may help.
    pub(super) fn missing(&self, catalog: &Catalog) -> Vec<String> {
        let lacked = |&&(domain, name, opset): &&_| catalog.get(domain, name, opset).is_none();
        let mut lacked = self.operators.keys().filter(lacked);
        let errors = lacked.by_ref().take(MOST_MISSING).filter_map(|&(domain, name, opset)| {
            Some(catalog.find(domain, name, opset).err()?.to_string())
        });
        let mut missing: Vec<_> = errors.collect();
        missing.dedup();
        missing.extend(Some(lacked.count()).filter(|&n| n > 0).map(|n| format!("and {n} more")));
        missing
    }

    /// Everything else that is not supported, each with a place where it is used.
    pub(super) fn unsupported(&self) -> Vec<String> {
        let reasons = self.graphs.iter().flat_map(|(prefix, graph)| {
            let model = prefix.strip_suffix('/').map(|name| format!("node `{name}`: "));
            let model = model.unwrap_or_default();
            graph
                .unsupported
                .reasons
                .iter()
                .map(move |(why, place)| format!("{model}{place}: {why}"))
        });
        reasons.take(MOST_MISSING).collect()
    }

    /// Refuses a graph that cannot run, and gives all the reasons.
    pub(super) fn check(&self, catalog: &Catalog) -> Result<()> {
        let newest = self
            .operators
            .keys()
            .filter(|(domain, ..)| domain.is_empty())
            .filter_map(|key| key.2)
            .max();
        if let Some(opset) = newest.filter(|&opset| opset > NEWEST_OPSET) {
            return Err(Error::unsupported(format_args!("the graph uses ONNX {}", too_new(opset))));
        }
        if self.operators.keys().any(|&(domain, name, opset)| {
            domain == NCHWC && catalog.get(domain, name, opset).is_none()
        }) {
            return Err(Error::unsupported(format_args!(
                "ONNX Runtime has optimised this model for one processor, with operators of `{NCHWC}`; \
                 use the original model, or save it at the level ORT_ENABLE_EXTENDED"
            )));
        }
        let operators = match &self.missing(catalog)[..] {
            [] => None,
            [only] => Some(format!("unknown operator {only}")),
            several => Some(format!("unknown operators {}", several.join(", "))),
        };
        let reasons: Vec<_> = operators.into_iter().chain(self.unsupported()).collect();
        if reasons.is_empty() { Ok(()) } else { Err(Error::unsupported(reasons.join("; "))) }
    }
}
