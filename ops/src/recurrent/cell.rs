//! The formulas of one step.

use opweave_plugin::{Node, Result, ensure};

use crate::fused::epilogue::Activation;
use crate::fused::function;
use crate::simd::{Level, dispatch};
use crate::support::number::Number;
use crate::support::staged::add;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Rnn,
    Gru,
    Lstm,
}

impl Kind {
    pub(super) fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    fn activations(self) -> &'static [&'static str] {
        match self {
            Self::Rnn => &["Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        }
    }
}

/// What one direction does to one sequence. Each formula gets `gates`, the product of the input
/// with its bias, and `recurrent`, that of the state.
pub(super) struct Cell {
    level: Level,
    /// Those that the standard calls f, g and h.
    functions: Vec<Activation>,
    clip: Option<f32>,
    couples_gates: bool,
    pub(super) resets_product: bool,
}

impl Cell {
    pub(super) fn for_directions(
        node: &Node<'_>,
        kind: Kind,
        directions: usize,
    ) -> Result<Vec<Self>> {
        let (usual, clip) = (kind.activations(), node.attr::<Option<f32>>("clip")?);
        ensure!(clip.is_none_or(|clip| clip > 0.0), "`clip` must be positive");
        let given = node.attr::<Option<Vec<String>>>("activations")?.unwrap_or_default();
        let names: Vec<_> = match &given[..] {
            [] => usual.repeat(directions),
            given => given.iter().map(String::as_str).collect(),
        };
        let (found, count) = (names.len(), usual.len() * directions);
        // The standard's default for `RNN` has two, whatever the direction.
        let fits = found == count || kind == Kind::Rnn && found == 2;
        ensure!(fits, "`activations` must name {count} functions, not {found}");

        let list = |name| node.attr::<Option<Vec<f32>>>(name).map(Option::unwrap_or_default);
        let mut lists = [list("activation_alpha")?, list("activation_beta")?].map(Vec::into_iter);
        let mut functions =
            names.iter().map(|name| function::with_defaults(name, &mut |at| lists[at].next()));
        let couples_gates = kind == Kind::Lstm && node.attr("input_forget")?;
        let resets_product = kind == Kind::Gru && node.attr("linear_before_reset")?;
        let cell = |_| {
            let functions = functions.by_ref().take(usual.len()).collect::<Result<_>>()?;
            Ok(Self { level: Level::new(), functions, clip, couples_gates, resets_product })
        };
        (0..directions).map(cell).collect()
    }

    fn activate(&self, function: usize, gates: &mut [f32]) {
        if let Some(clip) = self.clip {
            gates.iter_mut().for_each(|x| *x = x.clipped(-clip, clip));
        }
        self.functions[function](self.level, None, gates);
    }

    pub(super) fn rnn(&self, gates: &mut [f32], recurrent: &[f32], state: &mut [f32]) {
        add(gates, recurrent);
        self.activate(0, gates);
        state.copy_from_slice(gates);
    }

    /// The first half of a step: computes z and r, and what the last gate's weights multiply.
    pub(super) fn gru_reset(
        &self,
        gates: &mut [f32],
        recurrent: &[f32],
        state: &[f32],
        to: &mut [f32],
    ) {
        let gates = &mut gates[..recurrent.len()];
        add(gates, recurrent);
        self.activate(0, gates);
        to.copy_from_slice(state);
        if !self.resets_product {
            multiply(to, &gates[state.len()..]);
        }
    }

    pub(super) fn gru_update(&self, gates: &mut [f32], recurrent: &mut [f32], state: &mut [f32]) {
        let [z, r, h] = split(gates);
        if self.resets_product {
            multiply(recurrent, r);
        }
        add(h, recurrent);
        self.activate(1, h);
        for ((state, &z), &h) in state.iter_mut().zip(&*z).zip(&*h) {
            *state = (1.0 - z) * h + z * *state;
        }
    }

    pub(super) fn lstm(
        &self,
        gates: &mut [f32],
        recurrent: &[f32],
        peepholes: Option<&[f32]>,
        [state, memory]: [&mut [f32]; 2],
    ) {
        dispatch!(self.level, _ => {
            add(gates, recurrent);
            let [i, o, f, c] = split(gates);
            let open = |gate: &mut [f32], index: usize, memory: &[f32]| {
                if let Some(peepholes) = peepholes {
                    let terms = peepholes[index * memory.len()..].iter().zip(memory);
                    gate.iter_mut().zip(terms).for_each(|(x, (weight, c))| *x += weight * c);
                }
                self.activate(0, gate);
            };
            open(i, 0, memory);
            match self.couples_gates {
                true => f.iter_mut().zip(&*i).for_each(|(f, i)| *f = 1.0 - i),
                false => open(f, 2, memory),
            }
            self.activate(1, c);
            multiply(memory, f);
            multiply(c, i);
            add(memory, c);
            open(o, 1, memory);
            self.functions[2](self.level, Some(memory), state);
            multiply(state, o);
        });
    }
}

#[inline(always)]
fn multiply(to: &mut [f32], by: &[f32]) {
    to.iter_mut().zip(by).for_each(|(to, by)| *to *= by);
}

#[inline(always)]
fn split<const N: usize>(gates: &mut [f32]) -> [&mut [f32]; N] {
    let mut gates = gates.chunks_exact_mut(gates.len() / N);
    std::array::from_fn(|_| gates.next().expect("there are this many"))
}
