//! What a model's file holds that a graph cannot.

use std::collections::{BTreeMap, BTreeSet};

/// A graph with such things can be described, but not planned. Reading goes on past them, so that
/// the refusal can name them all, together with the operators that the engine lacks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unsupported {
    /// Each thing that is not supported, and the first place where it is used.
    pub(crate) reasons: BTreeMap<String, String>,
    /// The names of the inputs and of the constants that were left out.
    pub(crate) inputs: Vec<String>,
    pub(crate) constants: Vec<String>,
    /// The positions of the nodes that lack an attribute.
    pub(crate) nodes: BTreeSet<usize>,
}
