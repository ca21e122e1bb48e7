//! `StringSplit`.

use opweave_plugin::{Attr, Call, DType, Dim, Kernel, Node, Operator, Port, Result};

use super::{Ragged, strings_port, with_axis};
use crate::support::{known_shape, onnx};

pub(super) fn operator() -> Operator {
    let delimiter = "What separates pieces. Without it, a run of spaces does, and spaces at either \
                     end are dropped.";
    let counts = "How many pieces each string has. An empty string has none.";
    onnx("StringSplit", "Splits each string into pieces.")
        .opsets(20..)
        .input(strings_port("X", "Text of any shape."))
        .output(strings_port("Y", "The pieces along a further axis, padded with empty strings."))
        .output(Port::new("Z").doc(counts).types(&[DType::I64]))
        .attr(Attr::new::<String>("delimiter").doc(delimiter).default(""))
        .attr(Attr::new::<Option<i64>>("maxsplit").doc("The most splits to make, from the left."))
        .infer(|node| {
            let shape = known_shape(node, 0).map(|x| with_axis(x, Dim::UNKNOWN)).transpose()?;
            node.infer_output(0, Some(DType::String), shape.as_deref())?;
            node.infer_output(1, Some(DType::I64), known_shape(node, 0))
        })
        .cpu(Split::new)
}

struct Split {
    delimiter: String,
    most_pieces: usize,
}

impl Split {
    fn new(node: &Node<'_>) -> Result<Self> {
        let splits =
            node.attr::<Option<i64>>("maxsplit")?.and_then(|most| usize::try_from(most).ok());
        Ok(Self {
            delimiter: node.attr("delimiter")?,
            most_pieces: splits.map_or(usize::MAX, |most| most + 1),
        })
    }

    fn split<'a>(&self, text: &'a str, pieces: &mut Vec<&'a [u8]>) {
        if !self.delimiter.is_empty() && !text.is_empty() {
            return pieces
                .extend(text.splitn(self.most_pieces, &self.delimiter).map(str::as_bytes));
        }
        let (mut rest, mut left) = (text.trim_matches(' '), self.most_pieces);
        while !rest.is_empty() {
            left -= 1;
            let (piece, after) = rest.split_once(' ').filter(|_| left > 0).unwrap_or((rest, ""));
            pieces.push(piece.as_bytes());
            rest = after.trim_start_matches(' ');
        }
    }
}

impl Kernel for Split {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, mut ragged) = (call.input(0)?, Ragged::default());
        for text in x.strings()?.texts()? {
            self.split(text, &mut ragged.pieces);
            ragged.end_row();
        }
        let counts = call.output::<i64>(1, x.shape())?;
        counts.iter_mut().zip(ragged.rows()).for_each(|(count, row)| *count = row.len() as i64);
        ragged.output(call, ragged.width(), b"")
    }
}
