//! What an operator says of itself.

use std::fmt;

use crate::base::{Error, Result, ensure};
use crate::graph::Attr;
use crate::tensor::DType;

/// An operator's description.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OperatorInfo {
    /// Its domain; ONNX's own is empty.
    pub domain: String,
    /// Its name within the domain.
    pub name: String,
    /// Its plugin, unless it is built in.
    pub plugin: Option<String>,
    /// What it does.
    pub doc: String,
    /// The first version of the domain that this description holds for.
    pub first_opset: i64,
    /// The last such version, unless it holds for every later one.
    pub last_opset: Option<i64>,
    /// Its inputs.
    pub inputs: Vec<PortInfo>,
    /// Its outputs.
    pub outputs: Vec<PortInfo>,
    /// Its attributes.
    pub attrs: Vec<AttrInfo>,
    /// Whether a node may set other attributes too.
    pub open_attrs: bool,
    /// The name of the operator in its domain that computes its gradients.
    pub backward: Option<String>,
    /// Whether its outputs depend only on its inputs and attributes.
    pub pure: bool,
    /// Whether it runs on the compute pool and not on the custom-op pool.
    pub never_blocks: bool,
    /// The kinds of device that it has a kernel for: `cpu` and `cuda`.
    pub devices: Vec<&'static str>,
}

/// Its name as a pipeline spells it, such as `MatMul` or `probe.Sleep`.
impl fmt::Display for OperatorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&full_name(&self.domain, &self.name))
    }
}

impl OperatorInfo {
    /// How many outputs a call gets if it does not say: the first, and all that are not optional.
    pub(crate) fn usual_outputs(&self) -> usize {
        let last_required = self.outputs.iter().rposition(|port| !port.optional);
        self.outputs.len().min(last_required.unwrap_or(0) + 1)
    }

    /// The names of the [subgraphs](crate::Node::subgraph) that a node of it needs.
    pub fn subgraphs(&self) -> &'static [&'static str] {
        match (&self.plugin, &*self.domain, &*self.name) {
            (None, "", "If") => &["then_branch", "else_branch"],
            (None, "", "Loop" | "Scan" | "SequenceMap") => &["body"],
            _ => &[],
        }
    }
}

pub(crate) fn full_name(domain: &str, name: &str) -> String {
    if domain.is_empty() { name.into() } else { format!("{domain}.{name}") }
}

/// An input or output of an operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its name.
    pub name: String,
    /// What it means.
    pub doc: String,
    /// The allowed types; empty allows all the [ordinary ones](DType::ALL).
    pub types: Vec<DType>,
    /// The allowed ranks; empty allows all.
    pub ranks: Vec<usize>,
    /// Whether a node may omit it.
    pub optional: bool,
    /// Whether it stands for several.
    pub variadic: bool,
    pub(crate) flags: u32,
    pub(crate) hints: u32,
    /// A bit for each type that it takes.
    pub(crate) allowed: u32,
}

/// Those bits, for a port that lists `types`, and that does or does not look at its elements.
pub(crate) fn allowed_types(types: &[DType], reads_elements: bool) -> u32 {
    let narrow = if reads_elements { &[] } else { DType::NARROW };
    let (listed, more) = if types.is_empty() { (DType::ALL, narrow) } else { (types, &[][..]) };
    listed.iter().chain(more).fold(0, |bits, &dtype| bits | 1 << dtype as u32)
}

impl PortInfo {
    #[inline]
    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Checks what is known of a tensor. `side` is `input` or `output`.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        side: &str,
        dtype: Option<DType>,
        rank: Option<usize>,
    ) -> Result<()> {
        let has_rank = self.ranks.is_empty() || rank.is_none_or(|rank| self.ranks.contains(&rank));
        match dtype.is_none_or(|dtype| self.allows(dtype)) && has_rank {
            true => Ok(()),
            false => self.explain(side, dtype, rank),
        }
    }

    #[inline(always)]
    fn allows(&self, dtype: DType) -> bool {
        self.allowed >> dtype as u32 & 1 != 0
    }

    #[cold]
    fn explain(&self, side: &str, dtype: Option<DType>, rank: Option<usize>) -> Result<()> {
        let name = &self.name;
        if let Some(dtype) = dtype.filter(|&dtype| !self.allows(dtype)) {
            ensure!(!self.types.is_empty(), "{side} `{name}` cannot be of type {dtype}");
            let allowed = or(&self.types);
            return Err(Error::invalid(format_args!(
                "{side} `{name}` must be {allowed}, not {dtype}"
            )));
        }
        if let Some(rank) = rank.filter(|_| !self.ranks.is_empty()) {
            let allowed = &self.ranks;
            ensure!(
                allowed.contains(&rank),
                "{side} `{name}` must have rank {}, not {rank}",
                or(allowed)
            );
        }
        Ok(())
    }
}

fn or(choices: &[impl ToString]) -> String {
    choices.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ")
}

/// The port at a position; a variadic last one covers all the later positions.
#[inline]
pub(crate) fn port_at(ports: &[PortInfo], position: usize) -> Option<&PortInfo> {
    ports.get(position).or_else(|| ports.last().filter(|last| last.variadic))
}

/// An attribute of an operator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttrInfo {
    /// Its name.
    pub name: String,
    /// What it means.
    pub doc: String,
    /// `int`, `float`, `bool`, `string` or `tensor`.
    pub kind: &'static str,
    /// Whether it is a list of that kind.
    pub list: bool,
    /// Whether a node must set it.
    pub required: bool,
    /// Its value for a node that does not set it.
    pub default: Option<Attr>,
    /// The ABI's kind of one element.
    pub(crate) code: u32,
    /// Whether it usually holds a file's content.
    pub(crate) is_file: bool,
}
