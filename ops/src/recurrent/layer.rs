//! `RNN`, `GRU` and `LSTM`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::cell::{Cell, Kind};
use super::unroll::{self, Weights};
use crate::linalg::product::Pass;
use crate::linalg::stack::Stack;
use crate::support::inputs::{ANY, Inputs, infer_outputs, sample, times};
use crate::support::staged::SINGLES;
use crate::support::{choice, onnx};

const LAYOUT_SINCE: i64 = 14;

pub(super) const BIAS: usize = 3;
pub(super) const LENGTHS: usize = 4;
/// The initial hidden state, and that of the cell.
pub(super) const STATES: [usize; 2] = [5, 6];
pub(super) const PEEPHOLES: usize = 7;

pub(super) fn operators() -> impl Iterator<Item = Operator> {
    let layout = "Whether the batch is the first axis of `X`, `Y` and the states.";
    let layout = Attr::new::<bool>("layout").doc(layout).default(false);
    [Kind::Rnn, Kind::Gru, Kind::Lstm].into_iter().flat_map(move |kind| {
        [
            operator(kind).opsets(7..LAYOUT_SINCE),
            operator(kind).opsets(LAYOUT_SINCE..).attr(layout.clone()),
        ]
    })
}

fn operator(kind: Kind) -> Operator {
    let operator = match kind {
        Kind::Rnn => onnx("RNN", "Runs a simple recurrent layer over sequences."),
        Kind::Gru => {
            onnx("GRU", "Runs gated recurrent units over sequences. The gates are z, r and h.")
        }
        Kind::Lstm => {
            onnx("LSTM", "Runs long short-term memory over sequences. The gates are i, o, f and c.")
        }
    };
    let weights = [
        Port::new("W").doc("The input's weights: directions, all gates' units, and features."),
        Port::new("R").doc("The state's weights: directions, all gates' units, and units."),
    ];
    let rows = 2 * kind.gates();
    let example = Example::new().input(sample(&[3, 2, 3])).input(sample(&[1, rows, 3]));
    let new = move |node: &Node<'_>| {
        Layer::new(node, kind, node.opset() >= LAYOUT_SINCE && node.attr("layout")?)
    };
    declare(operator, kind, SINGLES, weights.map(|port| port.types(SINGLES)))
        .example(example.input(sample(&[1, rows, 2])))
        .infer(move |node| new(node)?.infer(node))
        .cpu(move |node| {
            let shares = if kind == Kind::Gru { [2, 1] } else { Stack::WHOLE };
            let stacks = [Stack::new(node, 1, Stack::WHOLE)?, Stack::new(node, 2, shares)?];
            Ok(FloatLayer { layer: new(node)?, stacks })
        })
}

/// Declares all that does not depend on the form of the weights.
pub(super) fn declare(
    operator: Operator,
    kind: Kind,
    types: &[DType],
    [w, r]: [Port; 2],
) -> Operator {
    let port = |name, doc, rank| Port::new(name).doc(doc).types(types).rank(rank);
    let lengths =
        "The steps of each sequence. Beyond them `Y` is 0, as are the states of an empty one.";
    let activations = "The functions of each direction, in place of the usual ones.";
    let parameter = |name, which| {
        let doc = format!("The {which} parameter of each of `activations` that has one.");
        Attr::new::<Option<Vec<f32>>>(name).doc(&doc)
    };
    let direction = "`forward`, `reverse` or `bidirectional`.";
    let operator = operator
        .costly()
        .input(port("X", "Steps, a batch and features.", 3))
        .input(w.rank(3))
        .input(r.rank(3))
        .input(port("B", "For each direction, the biases of `W` and then of `R`.", 2).optional())
        .input(Port::new("sequence_lens").doc(lengths).types(&[DType::I32]).rank(1).optional())
        .input(port("initial_h", "The first state: directions, the batch and units.", 3).optional())
        .output(port("Y", "Every state: steps, directions, the batch and units.", 4).optional())
        .output(port("Y_h", "The last state.", 3).optional())
        .attr(Attr::new::<Option<Vec<String>>>("activations").doc(activations))
        .attr(parameter("activation_alpha", "first"))
        .attr(parameter("activation_beta", "second"))
        .attr(Attr::new::<Option<f32>>("clip").doc("The greatest magnitude of a gate's input."))
        .attr(Attr::new::<String>("direction").doc(direction).default("forward"))
        .attr(Attr::new::<Option<usize>>("hidden_size").doc("The number of units."));
    let flag = |name, doc| Attr::new::<bool>(name).doc(doc).default(false);
    match kind {
        Kind::Rnn => operator,
        Kind::Gru => operator.attr(flag(
            "linear_before_reset",
            "Whether r scales the product with `R`, not the state.",
        )),
        Kind::Lstm => operator
            .input(port("initial_c", "The cell's first state.", 3).optional())
            .input(port("P", "For each direction, the peepholes of i, o and f.", 2).optional())
            .output(port("Y_c", "The cell's last state.", 3).optional())
            .attr(flag("input_forget", "Whether f is 1 - i.")),
    }
}

/// The attributes.
pub(super) struct Layer {
    pub(super) kind: Kind,
    /// One for each direction.
    pub(super) cells: Vec<Cell>,
    /// Whether the last direction starts from the end.
    pub(super) reverses: bool,
    pub(super) is_batch_first: bool,
    /// Whether the weights are integers, with the gates along their last axis.
    pub(super) is_quantised: bool,
    units: Dim,
}

/// The sizes of a layer's tensors.
pub(super) struct Extents {
    pub(super) dtype: Option<DType>,
    pub(super) steps: Dim,
    pub(super) batch: Dim,
    pub(super) units: Dim,
    pub(super) y: [Dim; 4],
    pub(super) state: [Dim; 3],
}

impl Layer {
    pub(super) fn new(node: &Node<'_>, kind: Kind, is_batch_first: bool) -> Result<Self> {
        let options =
            [("forward", (1, false)), ("reverse", (1, true)), ("bidirectional", (2, true))];
        let (directions, reverses) = choice(node, "direction", &options)?;
        let units = node.attr::<Option<usize>>("hidden_size")?.map_or(ANY, Dim::from);
        ensure!(units.size() != Some(0), "`hidden_size` must be positive, not 0");
        let cells = Cell::for_directions(node, kind, directions)?;
        Ok(Self { kind, cells, reverses, is_batch_first, is_quantised: false, units })
    }

    pub(super) fn extents(&self, inputs: Inputs<'_>) -> Result<Extents> {
        let directions = Dim::from(self.cells.len());
        let [outer, inner, features] = inputs.fit(0, "X", [ANY; 3])?;
        let [steps, batch] = if self.is_batch_first { [inner, outer] } else { [outer, inner] };
        let weights = |gates, columns| match self.is_quantised {
            true => [directions, columns, gates],
            false => [directions, gates, columns],
        };
        let units =
            inputs.fit(2, "R", weights(ANY, self.units))?[2 - usize::from(self.is_quantised)];
        let gates = times(units, self.kind.gates())?;
        inputs.fit(1, "W", weights(gates, features))?;
        inputs.fit(2, "R", weights(gates, units))?;
        inputs.fit(BIAS, "B", [directions, times(gates, 2)?])?;
        inputs.fit(LENGTHS, "sequence_lens", [batch])?;
        inputs.fit(PEEPHOLES, "P", [directions, times(units, 3)?])?;
        let (y, state) = match self.is_batch_first {
            true => ([batch, steps, directions, units], [batch, directions, units]),
            false => ([steps, directions, batch, units], [directions, batch, units]),
        };
        inputs.fit(STATES[0], "initial_h", state)?;
        inputs.fit(STATES[1], "initial_c", state)?;
        let floats = [1, 2, 0, BIAS, STATES[0], STATES[1], PEEPHOLES];
        let dtype = inputs.dtype(&floats[if self.is_quantised { 2 } else { 0 }..])?;
        Ok(Extents { dtype, steps, batch, units, y, state })
    }

    pub(super) fn infer(&self, node: &Node<'_>) -> Result<()> {
        let Extents { dtype, y, state, .. } = self.extents(Inputs::Node(node))?;
        infer_outputs(node, &[(dtype, &y), (dtype, &state), (dtype, &state)])
    }
}

struct FloatLayer {
    layer: Layer,
    stacks: [Stack; 2],
}

impl Kernel for FloatLayer {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let extents = self.layer.extents(Inputs::Call(call))?;
        let [w, r] = [self.stacks[0].panels(call)?, self.stacks[1].panels(call)?];
        let weights = Weights {
            input: &|cpu, direction, x, out| w.multiply(cpu, [direction, 0], Pass::Once, x, out),
            state: &|cpu, (part, step), state, out| {
                r.multiply(cpu, part, [Pass::Forwards, Pass::Backwards][step % 2], state, out)
            },
        };
        unroll::run(call, &self.layer, &extents, weights)
    }
}
