//! Running `If`, `Loop`, `Scan` and `SequenceMap`.
//!
//! Each trip is a run of a subgraph's plan, nested in the operation of its step. One that only
//! computes runs in line. Any other is pushed into that operation's child scope and waited for, which
//! needs no free thread. A trip leaves nothing behind, and checks that the run is still wanted.

use std::mem;
use std::sync::Arc;

use opweave_scheduler::Context;

use super::{OrderedStates, Run};
use crate::base::{Error, Result, ensure};
use crate::operator::host::{Inputs, RunSettings, derive_seed};
use crate::plan::control::{Body, Flow, Kind, Lane, condition};
use crate::tensor::memory::Pool;
use crate::tensor::{DType, Stack, Tensor};

/// The trips through one subgraph, in one run of its step.
struct Trips<'a> {
    run: &'a Run,
    context: &'a Context<'a>,
    pool: &'a Arc<Pool>,
    body: &'a Body,
    states: Arc<OrderedStates>,
    captures: Vec<Tensor>,
    /// The step's own seed, and how many trips there have been.
    seed: u64,
    count: u64,
}

impl Run {
    /// Returns the outputs of the step at this position.
    #[inline(never)]
    pub(super) fn control(
        &self,
        at: usize,
        flow: &Flow,
        mut inputs: Inputs,
        context: &Context<'_>,
    ) -> Result<Vec<Tensor>> {
        let chosen = match (&flow.kind, &inputs[0]) {
            (Kind::If, Some(first)) => usize::from(!condition(first)?),
            _ => 0,
        };
        let body = &flow.bodies[chosen];
        let captures = inputs.drain(body.captures.clone()).flatten().collect();
        inputs.truncate(flow.bodies[0].captures.start);
        let mut trips = Trips {
            run: self,
            context,
            pool: &self.predictor.resources.host,
            body,
            states: self.states.of_body(at, chosen),
            captures,
            seed: derive_seed(self.settings.seed, self.plan.steps[at].number),
            count: 0,
        };
        let mut inputs = inputs.into_iter();
        match &flow.kind {
            // With the run's own seed, as if the branch stood in place of the node.
            Kind::If => {
                let captures = mem::take(&mut trips.captures); // so that they can change in place
                trips.run_with(captures, self.settings.seed)
            }
            Kind::Loop { .. } => {
                let [most, goes_on] = [(); 2].map(|()| inputs.next().flatten());
                trips.repeat(most, goes_on, inputs.flatten().collect())
            }
            Kind::Scan { inputs: lanes, outputs, is_batched: false, .. } => {
                trips.scan(inputs.flatten().collect(), lanes, outputs)
            }
            Kind::Scan { inputs: lanes, .. } => {
                let lengths = inputs.next().flatten();
                trips.scan_batch(lengths, inputs.flatten().collect(), lanes)
            }
            Kind::SequenceMap => trips.map(&inputs.flatten().collect::<Vec<_>>()),
        }
    }
}

impl Trips<'_> {
    fn trip(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.count += 1;
        self.run_with(inputs, derive_seed(self.seed, self.count))
    }

    fn run_with(&self, mut inputs: Vec<Tensor>, seed: u64) -> Result<Vec<Tensor>> {
        let Self { run: outer, context, body, .. } = *self;
        outer.check_is_wanted(context)?;
        inputs.extend(self.captures.iter().cloned());
        let (plan, settings) = (body.plan.clone()?, RunSettings { seed, ..outer.settings });
        let run =
            Run::new(plan, self.states.clone(), outer.predictor.clone(), settings, false, inputs);
        outer.stopper.get().inspect(|&stopper| _ = run.stopper.set(stopper.clone()));
        if body.runs_in_line {
            let ran =
                (0..run.plan.segments.len()).try_for_each(|at| run.segment(at, None, context));
            run.outcome(ran.map_err(Into::into))?;
        } else {
            run.outcome(run.batch(context.scope(), false)?.run())?;
        }
        run.plan.outputs.iter().map(|(_, source)| run.output(source)).collect()
    }

    /// Checks that what a trip hands on, as the inputs from `first` on, has kept its type.
    fn check_carried(&self, first: usize, carried: &[Tensor]) -> Result<()> {
        for (at, (value, dtype)) in carried.iter().zip(&self.body.input_types[first..]).enumerate()
        {
            let (found, dtype) = (value.dtype(), dtype.unwrap_or(value.dtype()));
            ensure!(found == dtype, "a trip turned carried value {at} from {dtype} into {found}");
        }
        Ok(())
    }

    /// Takes a trip's last outputs, and adds one to each stack.
    fn push(&self, outputs: &mut Vec<Tensor>, stacks: &mut [Stack]) -> Result<()> {
        let first = outputs.len() - stacks.len();
        for ((at, output), stack) in (first..).zip(outputs.drain(first..)).zip(stacks) {
            let blame = |error: Error| error.context(format_args!("output {at} of its body"));
            stack.push(&output, self.pool).map_err(blame)?;
        }
        Ok(())
    }

    /// A stack for each of the body's outputs from `first` on.
    fn stacks(&self, first: usize, most: usize) -> Vec<Stack> {
        self.body.absent_outputs[first..].iter().map(|_| Stack::new(most)).collect()
    }

    fn finish(&self, stacks: Vec<Stack>) -> impl Iterator<Item = Result<Tensor>> {
        let absent = &self.body.absent_outputs[self.body.absent_outputs.len() - stacks.len()..];
        stacks.into_iter().zip(absent).map(|(stack, absent)| stack.finish(absent, self.pool))
    }

    fn repeat(
        &mut self,
        most: Option<Tensor>,
        goes_on: Option<Tensor>,
        mut carried: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let most = match most.as_ref().map(|most| (most, most.data::<i64>())) {
            None => i64::MAX,
            Some((_, Ok(&[most]))) => most.max(0),
            Some((most, _)) => {
                return Err(Error::invalid(format_args!("`M` must be one i64, not {most}")));
            }
        };
        let mut goes_on = goes_on.as_ref().map_or(Ok(true), condition)?;
        let mut stacks = self.stacks(1 + carried.len(), most as usize);
        let shape = if self.body.are_vectors[0] { &[1][..] } else { &[] };
        let reads_number = self.body.plan.as_ref().is_ok_and(|plan| plan.reads[0] > 0);
        // The plan has the condition as a constant.
        let unread = Tensor::none();
        let mut number = 0;
        while goes_on && number < most {
            let first =
                if reads_number { Tensor::new(shape, vec![number])? } else { unread.clone() };
            carried.splice(..0, [first, unread.clone()]);
            carried = self.trip(carried)?;
            self.push(&mut carried, &mut stacks)?;
            goes_on = condition(&carried.remove(0))?;
            self.check_carried(2, &carried)?;
            number += 1;
        }
        carried.into_iter().map(Ok).chain(self.finish(stacks)).collect()
    }

    fn scan(
        &mut self,
        mut inputs: Vec<Tensor>,
        lanes: &[Lane],
        outputs: &[Lane],
    ) -> Result<Vec<Tensor>> {
        let scanned = inputs.split_off(inputs.len() - lanes.len());
        let (axes, length) = measure(&scanned, lanes)?;
        let mut stacks = self.stacks(inputs.len(), length);
        let mut results = self.steps(inputs, &scanned, (&axes, lanes), length, &mut stacks)?;
        for (stacked, lane) in self.finish(stacks).zip(outputs) {
            let stacked = stacked?;
            let axis = lane.axis(stacked.shape().len())?;
            results.push(stacked.move_first_axis(axis, lane.is_reversed, self.pool)?);
        }
        Ok(results)
    }

    /// Makes a trip for each of the first `length` slices, and returns the last state.
    fn steps(
        &mut self,
        mut state: Vec<Tensor>,
        scanned: &[Tensor],
        (axes, lanes): (&[usize], &[Lane]),
        length: usize,
        stacks: &mut [Stack],
    ) -> Result<Vec<Tensor>> {
        for step in 0..length {
            for ((input, &axis), lane) in scanned.iter().zip(axes).zip(lanes) {
                let index = if lane.is_reversed { length - 1 - step } else { step };
                state.push(input.slice_at(axis, index, self.pool)?);
            }
            state = self.trip(state)?;
            self.push(&mut state, stacks)?;
            self.check_carried(0, &state)?;
        }
        Ok(state)
    }

    /// Scans each row of a batch, and pads the outputs of the shorter ones.
    fn scan_batch(
        &mut self,
        lengths: Option<Tensor>,
        inputs: Vec<Tensor>,
        lanes: &[Lane],
    ) -> Result<Vec<Tensor>> {
        let (_, rows) = measure(&inputs, &vec![Lane::default(); inputs.len()])?;
        let lengths = lengths.as_ref().map(Tensor::data::<i64>).transpose()?;
        ensure!(
            lengths.is_none_or(|it| it.len() == rows),
            "`sequence_lens` must have {rows} elements"
        );
        let (carried, mut all) = (inputs.len() - lanes.len(), self.stacks(0, rows));
        for row in 0..rows {
            self.run.check_is_wanted(self.context)?;
            let state = inputs.iter().map(|input| input.slice_at(0, row, self.pool));
            let mut state = state.collect::<Result<Vec<_>>>()?;
            let scanned = state.split_off(carried);
            let (axes, longest) = measure(&scanned, lanes)?;
            let length = lengths.map_or(longest as i64, |lengths| lengths[row]);
            ensure!(
                (1..=longest as i64).contains(&length),
                "a length must be 1 to {longest}, not {length}"
            );
            let mut stacks = self.stacks(carried, longest);
            let mut results =
                self.steps(state, &scanned, (&axes, lanes), length as usize, &mut stacks)?;
            for (stack, absent) in stacks.iter_mut().zip(&self.body.absent_outputs[carried..]) {
                stack.pad(absent, self.pool)?;
            }
            results.extend(self.finish(stacks).collect::<Result<Vec<_>>>()?);
            self.push(&mut results, &mut all)?;
        }
        self.finish(all).collect()
    }

    fn map(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let is_sequence = |input: &Tensor| input.dtype() == DType::Sequence;
        let (first, length) = (&inputs[0], inputs[0].len());
        ensure!(
            is_sequence(first),
            "input `input_sequence` must be sequence, not {}",
            first.dtype()
        );
        for other in inputs.iter().filter(|input| is_sequence(input)).map(Tensor::len) {
            ensure!(
                other == length,
                "the sequences must have one length, not {length} and {other}"
            );
        }
        let mut results = vec![vec![]; self.body.absent_outputs.len()];
        for at in 0..length {
            let item = |input: &Tensor| {
                if is_sequence(input) { input.part(at) } else { Ok(input.clone()) }
            };
            let outputs = self.trip(inputs.iter().map(item).collect::<Result<_>>()?)?;
            results.iter_mut().zip(outputs).for_each(|(items, output)| items.push(output));
        }
        results.into_iter().map(Tensor::sequence).collect()
    }
}

/// The axis along which each tensor is scanned, and the length that they share.
fn measure(scanned: &[Tensor], lanes: &[Lane]) -> Result<(Vec<usize>, usize)> {
    let axes = scanned.iter().zip(lanes).map(|(input, lane)| lane.axis(input.shape().len()));
    let axes = axes.collect::<Result<Vec<_>>>()?;
    let length = scanned[0].shape()[axes[0]];
    for other in scanned.iter().zip(&axes).map(|(input, &axis)| input.shape()[axis]) {
        ensure!(
            other == length,
            "the scanned inputs must have one length, not {length} and {other}"
        );
    }
    Ok((axes, length))
}
