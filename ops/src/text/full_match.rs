//! `RegexFullMatch`.

use opweave_plugin::{Attr, Call, DType, Example, Operator, Port};

use super::regex::Regex;
use super::strings_port;
use crate::support::{known_shape, onnx};

pub(super) fn operator() -> Operator {
    let pattern = r"A regular expression in the syntax of RE2, without `\C`.";
    onnx("RegexFullMatch", "Tells whether a pattern matches the whole of each string.")
        .opsets(20..)
        .input(strings_port("X", "Strings of any shape. One that is not UTF-8 does not match."))
        .output(Port::new("Y").doc("Whether each matches.").types(&[DType::Bool]))
        .attr(Attr::new::<String>("pattern").doc(pattern))
        .example(Example::new().attr("pattern", "a+").input(["aa", "ab"]).output([true, false]))
        .infer(|node| node.infer_output(0, Some(DType::Bool), known_shape(node, 0)))
        .cpu(|node| {
            let regex = Regex::new(&node.attr::<String>("pattern")?)?;
            Ok(move |call: &Call<'_>| {
                let (x, mut searcher) = (call.input(0)?, regex.searcher(call.cancellation()));
                for (out, bytes) in call.output(0, x.shape())?.iter_mut().zip(x.strings()?.iter()) {
                    *out = str::from_utf8(bytes)
                        .map_or(Ok(false), |text| searcher.matches_whole(text))?;
                }
                Ok(())
            })
        })
}
