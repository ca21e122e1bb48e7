//! Takes a layer through its steps.
//!
//! One product gives each direction the input's share of the gates at every step. A step adds the
//! state's share, and leaves the new state where the first gate was, from where `Y` is filled.

use opweave_plugin::{Call, Result, ensure};
use smallvec::SmallVec;

use super::cell::Kind;
use super::layer::{BIAS, Extents, LENGTHS, Layer, PEEPHOLES, STATES};
use crate::support::cpu::Cpu;
use crate::support::inputs::sizes;
use crate::support::staged::{Staged, add};
use crate::support::wide;

/// Fills the last slice with the product of the first and the weights that `Which` selects.
type Multiply<'a, Which> = dyn Fn(Cpu<'_>, Which, &[f32], &mut [f32]) -> Result<()> + Sync + 'a;

#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    /// Selected by the direction.
    pub(super) input: &'a Multiply<'a, usize>,
    /// Selected by the direction and a part, which is 1 for a GRU's last gate and otherwise 0. It
    /// must not ask for working memory. It is also told the step, so that it can take weights that
    /// overflow the cache forwards and backwards in turn.
    pub(super) state: &'a Multiply<'a, ([usize; 2], usize)>,
}

pub(super) fn run(
    call: &Call<'_>,
    layer: &Layer,
    extents: &Extents,
    weights: Weights<'_>,
) -> Result<()> {
    let (cpu, dtype, directions) = (Cpu::of(call), call.dtype(0)?, layer.cells.len());
    let [steps, batch, units] = sizes([extents.steps, extents.batch, extents.units])?;
    let lengths =
        call.has_input(LENGTHS).then(|| call.input(LENGTHS)?.data::<i32>()).transpose()?;
    for (index, &length) in lengths.unwrap_or(&[]).iter().enumerate() {
        let fits = usize::try_from(length).is_ok_and(|length| length <= steps);
        ensure!(fits, "the length at index {index} is {length}, but there are {steps} steps");
    }
    let y = Staged::new(call, 0, dtype, &extents.y)?;
    let state = |index| Staged::new(call, index, dtype, &extents.state);
    let mut last = [state(1)?, state(2)?];
    if !last[0].data.is_empty() {
        let width = layer.kind.gates() * units;
        let (bias, peepholes) = (wide::optional(call, BIAS)?, wide::optional(call, PEEPHOLES)?);
        let job = Job { layer, weights, steps, batch, units, width, lengths, bias, peepholes };
        let initial = [wide::optional(call, STATES[0])?, wide::optional(call, STATES[1])?];
        let mut rooms = SmallVec::<[Room<'_>; 2]>::new();
        for direction in 0..directions {
            rooms.push(job.prepare(cpu, direction, wide::input(call, 0)?, initial)?);
        }
        // Threads that have a direction each need not meet at every step.
        let (core, work) = (cpu.core(), (batch * width).saturating_mul(units));
        match directions == 2 && cpu.threads_for(work) <= 2 {
            true => cpu.split(&mut rooms, 1, work.saturating_mul(steps), &|_, rooms| {
                rooms.iter_mut().try_for_each(|room| job.advance(core.alone(), room))
            })?,
            false => rooms.iter_mut().try_for_each(|room| job.advance(cpu, room))?,
        }
        for room in &rooms {
            job.collect(room, y.data, last.each_mut().map(|state| &mut *state.data));
        }
    }
    [y].into_iter().chain(last).try_for_each(|output| output.finish(call))
}

/// The working memory of a direction.
struct Room<'a> {
    direction: usize,
    /// A row for each of the input's.
    gates: &'a mut [f32],
    /// The state's share of one step's gates.
    recurrent: &'a mut [f32],
    /// The hidden state, and then an LSTM's cell or what a GRU's last gate multiplies.
    states: [&'a mut [f32]; 2],
}

struct Job<'a> {
    layer: &'a Layer,
    weights: Weights<'a>,
    steps: usize,
    batch: usize,
    units: usize,
    /// The units of all gates.
    width: usize,
    lengths: Option<&'a [i32]>,
    bias: Option<&'a [f32]>,
    peepholes: Option<&'a [f32]>,
}

impl Job<'_> {
    fn length(&self, sequence: usize) -> usize {
        self.lengths.map_or(self.steps, |lengths| lengths[sequence] as usize)
    }

    fn longest(&self) -> usize {
        (0..self.batch).map(|sequence| self.length(sequence)).max().unwrap_or(0)
    }

    /// Which of the input's rows a sequence has at a time.
    fn row(&self, sequence: usize, time: usize) -> usize {
        match self.layer.is_batch_first {
            true => sequence * self.steps + time,
            false => time * self.batch + sequence,
        }
    }

    /// Where a sequence starts in a state that has all directions.
    fn state_start(&self, direction: usize, sequence: usize) -> usize {
        self.units
            * match self.layer.is_batch_first {
                true => sequence * self.layer.cells.len() + direction,
                false => direction * self.batch + sequence,
            }
    }

    fn prepare<'c>(
        &self,
        cpu: Cpu<'c>,
        direction: usize,
        x: &[f32],
        initial: [Option<&[f32]>; 2],
    ) -> Result<Room<'c>> {
        let &Self { steps, batch, units, width, .. } = self;
        // Steps that no sequence reaches are left out if they lie at the end.
        let used = if self.layer.is_batch_first { steps } else { self.longest() };
        let (x, gates) = (&x[..x.len() / steps.max(1) * used], cpu.scratch(used * batch * width)?);
        (self.weights.input)(cpu, direction, x, gates)?;
        let mut states = [cpu.scratch(batch * units)?, cpu.scratch(batch * units)?];
        for (state, initial) in states.iter_mut().zip(initial) {
            for (sequence, state) in state.chunks_exact_mut(units).enumerate() {
                match initial.filter(|_| self.length(sequence) > 0) {
                    Some(all) => state
                        .copy_from_slice(&all[self.state_start(direction, sequence)..][..units]),
                    None => state.fill(0.0),
                }
            }
        }
        Ok(Room { direction, gates, recurrent: cpu.scratch(batch * width)?, states })
    }

    fn advance(&self, cpu: Cpu<'_>, room: &mut Room<'_>) -> Result<()> {
        let &Self { batch, units, width, .. } = self;
        let Room { direction, gates, recurrent, states: [state, other] } = room;
        let (direction, kind) = (*direction, self.layer.kind);
        let cell = &self.layer.cells[direction];
        let reverses = self.layer.reverses && direction + 1 == self.layer.cells.len();
        let bias = self.bias.map_or(&[][..], |bias| &bias[2 * direction * width..][..2 * width]);
        let peepholes = self.peepholes.map(|all| &all[3 * direction * units..]);
        let first_width = if kind == Kind::Gru { 2 * units } else { width };
        let biases = [0, width, width + first_width].map(|start| bias.get(start..).unwrap_or(&[]));

        for step in 0..self.longest() {
            cpu.core().check()?;
            // Each sequence that has not ended, with the ranges of its gates and of its state.
            let active = (0..batch).filter_map(|sequence| {
                let from_end = self.length(sequence).checked_sub(step + 1)?;
                let start = self.row(sequence, if reverses { from_end } else { step }) * width;
                Some((sequence, start..start + width, sequence * units..(sequence + 1) * units))
            });
            (self.weights.state)(
                cpu,
                ([direction, 0], step),
                state,
                &mut recurrent[..batch * first_width],
            )?;
            for (sequence, row, own) in active.clone() {
                let recurrent = &mut recurrent[sequence * first_width..][..first_width];
                let (gates, state, other) =
                    (&mut gates[row], &mut state[own.clone()], &mut other[own]);
                add(gates, biases[0]);
                add(recurrent, biases[1]);
                match kind {
                    Kind::Rnn => cell.rnn(gates, recurrent, state),
                    Kind::Gru => cell.gru_reset(gates, recurrent, state, other),
                    Kind::Lstm => cell.lstm(gates, recurrent, peepholes, [state, other]),
                }
            }
            if kind == Kind::Gru {
                (self.weights.state)(
                    cpu,
                    ([direction, 1], step),
                    other,
                    &mut recurrent[..batch * units],
                )?;
                for (_, row, own) in active.clone() {
                    let recurrent = &mut recurrent[own.clone()];
                    add(recurrent, biases[2]);
                    cell.gru_update(&mut gates[row], recurrent, &mut state[own]);
                }
            }
            active.for_each(|(_, row, own)| gates[row][..units].copy_from_slice(&state[own]));
        }
        Ok(())
    }

    /// Writes a direction's part of the outputs.
    fn collect(&self, room: &Room<'_>, y: &mut [f32], mut last: [&mut [f32]; 2]) {
        let (&Self { steps, batch, units, width, .. }, directions) = (self, self.layer.cells.len());
        for sequence in 0..batch {
            for time in 0..steps {
                let row = self.row(sequence, time);
                let at = match self.layer.is_batch_first {
                    true => row * directions + room.direction,
                    false => (time * directions + room.direction) * batch + sequence,
                };
                match time < self.length(sequence) {
                    true => y[at * units..][..units]
                        .copy_from_slice(&room.gates[row * width..][..units]),
                    false => y[at * units..][..units].fill(0.0),
                }
            }
            for (last, state) in last.iter_mut().zip(&room.states) {
                let to = &mut last[self.state_start(room.direction, sequence)..][..units];
                to.copy_from_slice(&state[sequence * units..][..units]);
            }
        }
    }
}
