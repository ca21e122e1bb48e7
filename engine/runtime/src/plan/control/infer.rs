//! Inference through subgraphs, and putting the branch of an `If` with a known condition in its place.

use std::mem;

use smallvec::smallvec;

use super::{Control, Kind, Lane, Subgraph, condition};
use crate::base::{ErrorKind, Result};
use crate::operator::host::{Known, NodeSpec};
use crate::plan::infer::Inference;
use crate::plan::{FlatNode, ValueId};
use crate::tensor::{DType, Tensor, check_rank};

/// How often a loop's body is inferred in the hope that its carried values keep their shapes.
const GUESSES: usize = 2;

impl Inference<'_> {
    /// Adds the node, or what replaces it, to `kept`.
    pub(in crate::plan) fn control(
        &mut self,
        mut node: FlatNode,
        mut control: Box<Control>,
        kept: &mut Vec<FlatNode>,
    ) -> Result<()> {
        let blame = |error| node.spec.blame(error);
        node.spec.infer(&self.settings.resources, &self.flat.known_inputs(&node)).map_err(blame)?;
        let known = |input: &Option<ValueId>| input.map(|it| self.flat.values[it].clone());
        let inputs: Vec<_> = node.inputs.iter().map(|it| known(it).unwrap_or_default()).collect();
        if let (Kind::If, Some(constant), true) = (&control.kind, &inputs[0].constant, self.folds())
        {
            let taken = usize::from(!condition(constant).map_err(blame)?);
            return self.inline(&node, control.subgraphs.swap_remove(taken), kept);
        }
        let outputs = self.control_outputs(&mut control, inputs).map_err(blame)?;
        self.record(&node.outputs, outputs);
        node.control = Some(control);
        kept.push(node);
        Ok(())
    }

    fn inline(
        &mut self,
        node: &FlatNode,
        branch: Subgraph,
        kept: &mut Vec<FlatNode>,
    ) -> Result<()> {
        let (operator, opset) =
            self.settings.catalog.built_in("", "Identity").expect("it is built in");
        let spec = NodeSpec { operator, opset, attrs: vec![], num_outputs: 1, ..node.spec.clone() };
        let mut flat = branch.flat;
        for (&(_, inner), &outer) in flat.outputs.iter().zip(&node.outputs) {
            let (spec, inputs, outputs) = (spec.clone(), vec![Some(inner)], vec![outer]);
            flat.nodes.push(FlatNode { spec, inputs, outputs, control: None, ..*node });
        }
        self.nodes(flat.nodes, flat.expectations, kept)
    }

    fn control_outputs(
        &mut self,
        control: &mut Control,
        mut inputs: Vec<Known>,
    ) -> Result<Vec<Known>> {
        let subgraphs = &mut control.subgraphs[..];
        match control.kind {
            Kind::If => self.branches(subgraphs),
            Kind::Loop { carried } => {
                let body = &mut subgraphs[0];
                let one = |at: usize| if body.ranks[at] == Some(1) { &[1][..] } else { &[] };
                inputs[0] = Known::like(&Tensor::new(one(0), vec![0_i64])?);
                inputs[1] = Known::constant(Tensor::new(one(1), vec![true])?);
                let outputs = self.trips(body, inputs, [2, 1], carried)?;
                let (last, each) = outputs[1..].split_at(carried);
                let stacks = each.iter().map(|known| stacked(known, Lane::default(), -1));
                last.iter().cloned().map(Ok).chain(stacks).collect()
            }
            Kind::Scan { carried, is_batched: true, .. } => {
                let inputs = inputs[1..].iter().map(type_of).collect();
                Ok(self
                    .trips(&mut subgraphs[0], inputs, [0, 0], carried)?
                    .iter()
                    .map(type_of)
                    .collect())
            }
            Kind::Scan { carried, inputs: ref lanes, outputs: ref stacks, .. } => {
                let mut length = -1;
                for (known, lane) in inputs[carried..].iter_mut().zip(lanes) {
                    known.constant = None;
                    if let Some(shape) = &mut known.shape {
                        length = shape.remove(lane.axis(shape.len())?);
                    }
                }
                let outputs = self.trips(&mut subgraphs[0], inputs, [0, 0], carried)?;
                let (last, each) = outputs.split_at(carried);
                let stacks =
                    each.iter().zip(stacks).map(|(known, &lane)| stacked(known, lane, length));
                last.iter().cloned().map(Ok).chain(stacks).collect()
            }
            Kind::SequenceMap => {
                let whole = |known: &Known| known.dtype.is_some_and(|it| it != DType::Sequence);
                let inputs =
                    inputs.into_iter().map(|it| if whole(&it) { it } else { Known::default() });
                let sequence = Known {
                    dtype: Some(DType::Sequence),
                    shape: Some(smallvec![-1]),
                    constant: None,
                };
                Ok(vec![sequence; self.subgraph(&mut subgraphs[0], inputs.collect())?.len()])
            }
        }
    }

    /// A branch that suits other shapes or constants than these may never be taken, so its failure
    /// waits for a run.
    fn branches(&mut self, branches: &mut [Subgraph]) -> Result<Vec<Known>> {
        let mut outputs = |branch: &mut Subgraph| match self.subgraph(branch, vec![]) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                (branch.flat, branch.failure) = (Default::default(), Some(error.clone()));
                Ok(Err(error))
            }
            result => result.map(Ok),
        };
        match (outputs(&mut branches[0])?, outputs(&mut branches[1])?) {
            (Ok(a), Ok(b)) => Ok(a.iter().zip(&b).map(|(a, b)| common(a, b)).collect()),
            (Ok(only), _) | (_, Ok(only)) => Ok(only.iter().map(|it| common(it, it)).collect()),
            (Err(error), _) => Err(error),
        }
    }

    /// Infers a loop's body, whose `carried` inputs and outputs start at these positions. The outputs
    /// at those positions are returned as what holds after any number of trips.
    ///
    /// A guess at the carried shapes is proven if a trip keeps it. Only a body with no further
    /// subgraphs is guessed at, or nesting would take exponential time. Their types must stay
    /// the same, which each trip checks.
    fn trips(
        &mut self,
        body: &mut Subgraph,
        mut inputs: Vec<Known>,
        [first_input, first_output]: [usize; 2],
        carried: usize,
    ) -> Result<Vec<Known>> {
        let (given, returned) =
            (first_input..first_input + carried, first_output..first_output + carried);
        for known in &mut inputs[given.clone()] {
            *known = if type_of(known).dtype.is_some() {
                common(known, known)
            } else {
                Known::default()
            };
        }
        let is_innermost = !body.flat.nodes.iter().any(FlatNode::repeats);
        let mut proven = None;
        for _ in (0..GUESSES).filter(|_| is_innermost) {
            let mut guessed = body.clone();
            let Ok(outputs) = self.subgraph(&mut guessed, inputs.clone()) else { break };
            let mut holds = true;
            for (known, output) in inputs[given.clone()].iter_mut().zip(&outputs[returned.clone()])
            {
                let shape = common(known, output).shape;
                holds &= mem::replace(&mut known.shape, shape) == known.shape;
            }
            if holds {
                (*body, proven) = (guessed, Some(outputs));
                break;
            }
        }
        let mut outputs = match proven {
            Some(outputs) => outputs,
            None => {
                inputs[given.clone()].iter_mut().for_each(|known| known.shape = None);
                self.subgraph(body, inputs.clone())?
            }
        };
        outputs[returned].clone_from_slice(&inputs[given]);
        Ok(outputs)
    }

    fn subgraph(&mut self, subgraph: &mut Subgraph, inputs: Vec<Known>) -> Result<Vec<Known>> {
        self.record(&subgraph.inputs, inputs);
        let flat = &mut subgraph.flat;
        self.nodes(mem::take(&mut flat.nodes), mem::take(&mut flat.expectations), &mut flat.nodes)?;
        Ok(flat.outputs.iter().map(|&(_, value)| self.flat.values[value].clone()).collect())
    }
}

impl FlatNode {
    /// Whether it is or holds a loop.
    fn repeats(&self) -> bool {
        self.control.as_ref().is_some_and(|control| {
            let mut nodes = control.subgraphs.iter().flat_map(|it| &it.flat.nodes);
            !matches!(control.kind, Kind::If) || nodes.any(Self::repeats)
        })
    }
}

/// The type and sizes that two values have in common.
fn common(a: &Known, b: &Known) -> Known {
    let shapes = a.shape.as_ref().zip(b.shape.as_ref()).filter(|(a, b)| a.len() == b.len());
    let size = |(&a, &b): (&i64, &i64)| if a == b { a } else { -1 };
    let shape = shapes.map(|(a, b)| a.iter().zip(b).map(size).collect());
    Known { dtype: a.dtype.filter(|_| a.dtype == b.dtype), shape, constant: None }
}

/// Only the type, unless that is a container's, which a loop may turn into none and back.
fn type_of(known: &Known) -> Known {
    Known { dtype: known.dtype.filter(|dtype| !dtype.is_container()), ..Known::default() }
}

/// The outputs of `length` trips. Without a trip an unknown size becomes 0, so no name holds.
fn stacked(each: &Known, lane: Lane, length: i64) -> Result<Known> {
    let mut all = Known { shape: each.shape.clone(), ..type_of(each) };
    if let Some(shape) = &mut all.shape {
        check_rank(shape.len() + 1)?;
        shape.iter_mut().for_each(|size| *size = (*size).max(-1));
        shape.insert(lane.axis(shape.len() + 1)?, length);
    }
    Ok(all)
}
