//! What a control-flow node does with its inputs and outputs, checked against its subgraphs.

use super::Subgraph;
use crate::base::{Error, Result, ensure};
use crate::plan::FlatNode;

/// Each trip of a `Loop` or a `Scan` hands its `carried` values to the next.
#[derive(Clone)]
pub(crate) enum Kind {
    If,
    Loop {
        carried: usize,
    },
    Scan {
        carried: usize,
        inputs: Vec<Lane>,
        outputs: Vec<Lane>,
        /// As in opset 8, where the first input gives lengths, and all others have a batch axis.
        is_batched: bool,
    },
    SequenceMap,
}

/// The way that a `Scan` goes through a tensor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lane {
    axis: i64,
    pub(crate) is_reversed: bool,
}

impl Lane {
    pub(crate) fn axis(self, rank: usize) -> Result<usize> {
        let axis = if self.axis < 0 { self.axis + rank as i64 } else { self.axis };
        usize::try_from(axis).ok().filter(|&axis| axis < rank).ok_or_else(|| {
            Error::invalid(format_args!("axis {} is out of range for rank {rank}", self.axis))
        })
    }
}

impl Kind {
    /// That of a node whose operator has subgraphs. If `all_outputs`, it is given as many outputs as
    /// they have.
    pub(in crate::plan) fn of(
        node: &mut FlatNode,
        subgraphs: &[Subgraph],
        all_outputs: bool,
    ) -> Result<Self> {
        let (given, first) = (node.inputs.len(), subgraphs[0].flat.outputs.len());
        let count = |extra: usize| {
            if all_outputs { first.saturating_sub(extra) } else { node.spec.num_outputs }
        };
        let (kind, inputs, extra) = match node.built_in() {
            Some("If") => (Self::If, 0, 0),
            Some("Loop") => (Self::Loop { carried: given.saturating_sub(2) }, given.max(2), 1),
            Some("Scan") => {
                let is_batched = node.spec.opset < 9;
                let given = given - usize::from(is_batched);
                (Self::scan(node, given, count(0), is_batched)?, given, 0)
            }
            _ => (Self::SequenceMap, given, 0),
        };
        let outputs = count(extra);
        for (name, subgraph) in node.spec.operator.info.subgraphs().iter().zip(subgraphs) {
            let found = [subgraph.inputs.len(), subgraph.flat.outputs.len()];
            for (what, found, needed) in
                [("inputs", found[0], inputs), ("outputs", found[1], outputs + extra)]
            {
                ensure!(
                    found == needed,
                    "the subgraph `{name}` must have {needed} {what}, not {found}"
                );
            }
        }
        if let Self::Loop { carried } | Self::Scan { carried, .. } = kind {
            ensure!(
                outputs >= carried,
                "it carries {carried} values, but has only {outputs} outputs"
            );
        }
        if matches!(kind, Self::Loop { .. }) {
            node.inputs.resize(inputs, None);
        }
        node.spec.num_outputs = outputs;
        Ok(kind)
    }

    fn scan(node: &FlatNode, inputs: usize, outputs: usize, is_batched: bool) -> Result<Self> {
        let scanned = node.int("num_scan_inputs").unwrap_or_default();
        ensure!(
            (1..=inputs as i64).contains(&scanned),
            "`num_scan_inputs` must be 1 to {inputs}, not {scanned}"
        );
        let carried = inputs - scanned as usize;
        let lanes = |axes: &str, directions: &str, count: usize| {
            let list = |name| {
                let list =
                    node.ints(name).filter(|list| !list.is_empty()).unwrap_or(vec![0; count]);
                ensure!(
                    list.len() == count,
                    "`{name}` must have {count} values, not {}",
                    list.len()
                );
                Ok(list)
            };
            let lane = |(axis, direction)| {
                ensure!(
                    direction == 0 || direction == 1,
                    "`{directions}` must be 0 or 1, not {direction}"
                );
                Ok(Lane { axis, is_reversed: direction == 1 })
            };
            list(axes)?.into_iter().zip(list(directions)?).map(lane).collect::<Result<_>>()
        };
        let directions = if is_batched { "directions" } else { "scan_input_directions" };
        let inputs = lanes("scan_input_axes", directions, scanned as usize)?;
        let outputs =
            lanes("scan_output_axes", "scan_output_directions", outputs.saturating_sub(carried))?;
        Ok(Self::Scan { carried, inputs, outputs, is_batched })
    }
}
