//! `If`, `Loop`, `Scan` and `SequenceMap`.
//!
//! These are only declarations. Their subgraphs are plans of their own, which the engine runs.

use opweave_plugin::{Attr, DType, Error, Operator, Port};

use crate::support::BoxedKernel;

pub(crate) fn operators() -> Vec<Operator> {
    let condition = |doc| Port::new("cond").doc(doc).types(&[DType::Bool]);
    let branch = declare("If", "Runs one of the subgraphs `then_branch` and `else_branch`.")
        .input(condition("One element: whether to run `then_branch`."))
        .output(values("outputs", "Those of the branch."));
    let repeat = declare("Loop", "Runs the subgraph `body` while its first output is true.")
        .input(Port::new("M").doc("The most trips.").types(&[DType::I64]).optional())
        .input(condition("Whether to make the first trip.").optional())
        .input(
            values("v_initial", "The first values of what each trip hands to the next.").optional(),
        )
        .output(values(
            "v_final_and_scan_outputs",
            "Their last values, then the other outputs of all trips, stacked.",
        ));
    let map = declare("SequenceMap", "Runs the subgraph `body` on each item of a sequence.")
        .input(Port::new("input_sequence").doc("The items.").types(&[DType::Sequence]))
        .input(
            values("additional_inputs", "Sequences of the same length, or tensors for every item.")
                .optional(),
        )
        .output(
            Port::new("out_sequence")
                .doc("One for each output of the body.")
                .types(&[DType::Sequence])
                .variadic(),
        );
    let list = |name, doc| Attr::new::<Vec<i64>>(name).doc(doc).default(Vec::<i64>::new());
    let lengths = Port::new("sequence_lens").doc("The length of each row of the batch.");
    vec![
        branch,
        repeat,
        map.opsets(17..),
        scan(Some(lengths.types(&[DType::I64]).optional()))
            .opsets(8..9)
            .attr(list("directions", "For each scanned input, 1 to go backwards.")),
        scan(None)
            .opsets(9..)
            .attr(list("scan_input_axes", "For each scanned input, the axis to go along."))
            .attr(list("scan_input_directions", "For each scanned input, 1 to go backwards."))
            .attr(list("scan_output_axes", "For each stacked output, its new axis."))
            .attr(list(
                "scan_output_directions",
                "For each stacked output, 1 to put the last trip first.",
            )),
    ]
}

fn scan(first: Option<Port>) -> Operator {
    let operator = declare("Scan", "Runs the subgraph `body` on each slice of some tensors.");
    (first.into_iter().fold(operator, Operator::input))
        .input(values(
            "initial_state_and_scan_inputs",
            "The first state, then the tensors to scan.",
        ))
        .output(values(
            "final_state_and_scan_outputs",
            "The last state, then the other outputs of all trips, stacked.",
        ))
        .attr(Attr::new::<i64>("num_scan_inputs").doc("How many inputs are scanned."))
}

fn declare(name: &str, doc: &str) -> Operator {
    let refusal = "it needs subgraphs, so only a node of a graph can run it";
    Operator::new("", name)
        .doc(doc)
        .cpu(move |_| Err::<BoxedKernel, _>(Error::unsupported(refusal)))
}

fn values(name: &str, doc: &str) -> Port {
    Port::new(name)
        .doc(doc)
        .types(&[DType::ALL, DType::NARROW, DType::CONTAINERS].concat())
        .variadic()
}
