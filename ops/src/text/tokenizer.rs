//! `com.microsoft.Tokenizer`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Error, Example, Kernel, Node, Operator, Result, ensure,
};

use super::regex::{Regex, Searcher};
use super::{Ragged, strings_port, with_axis};
use crate::ml::{positive, strings_attr};
use crate::support::{known_shape, microsoft};

pub(super) fn operator() -> Operator {
    let output = "The tokens along a further axis. An input without elements keeps its shape.";
    let mark = "Whether to put the characters 2 and 3 around each string's tokens.";
    let tokens =
        "In place of `separators`: a pattern of RE2, whose longest matches are the tokens.";
    let separators = "Patterns of RE2 to split at, one after another. A single empty one makes \
                      each character a token.";
    let example = Example::new().attr("mark", 0).attr("mincharnum", 1).attr("pad_value", "#");
    microsoft("Tokenizer", "Splits each string into tokens.")
        .input(strings_port("X", "A vector or a matrix of text.").rank(1).rank(2))
        .output(strings_port("Y", output))
        .attr(Attr::new::<bool>("mark").doc(mark))
        .attr(Attr::new::<i64>("mincharnum").doc("The fewest characters in a token."))
        .attr(Attr::new::<String>("pad_value").doc("What fills up the shorter rows."))
        .attr(strings_attr("separators", separators))
        .attr(Attr::new::<Option<String>>("tokenexp").doc(tokens))
        .example(example.attr("separators", [" "]).input(["a b", "c"]))
        .infer(|node| {
            let is_full = |x: &&[Dim]| x.iter().all(|dim| dim.size().is_some_and(|size| size > 0));
            let shape = match known_shape(node, 0) {
                Some(x) if x.iter().any(|dim| dim.size() == Some(0)) => Some(x.into()),
                x => x.filter(is_full).map(|x| with_axis(x, Dim::UNKNOWN)).transpose()?,
            };
            node.infer_output(0, Some(DType::String), shape.as_deref())
        })
        .cpu(Tokenizer::new)
}

struct Tokenizer {
    /// Each in turn refines the tokens. Without any, a token is a character.
    patterns: Vec<Regex>,
    /// Whether the patterns match what lies between tokens.
    separates: bool,
    fewest: usize,
    marks: bool,
    padding: String,
}

impl Tokenizer {
    fn new(node: &Node<'_>) -> Result<Self> {
        let separators: Vec<String> = node.attr::<Option<_>>("separators")?.unwrap_or_default();
        let (separates, fewest) = (!separators.is_empty(), positive(node, "mincharnum")?);
        let mut patterns = separators;
        if !separates {
            let pattern = node.attr::<Option<String>>("tokenexp")?.filter(|text| !text.is_empty());
            patterns.push(pattern.ok_or_else(|| Error::invalid("set `separators` or `tokenexp`"))?);
        }
        if patterns == [if separates { "" } else { "." }] {
            ensure!(fewest == 1, "`mincharnum` must be 1 where each character is a token");
            patterns.clear();
        }
        let patterns = patterns.iter().map(|pattern| Regex::new(pattern)).collect::<Result<_>>()?;
        let (marks, padding) = (node.attr("mark")?, node.attr("pad_value")?);
        Ok(Self { patterns, separates, fewest, marks, padding })
    }

    fn refine<'a>(
        &self,
        searcher: &mut Searcher<'_>,
        text: &'a str,
        tokens: &mut Vec<&'a str>,
    ) -> Result<()> {
        let mut keep = |token: &'a str| {
            let is_long = token.chars().nth(self.fewest - 1).is_some();
            tokens.extend(is_long.then_some(token));
            is_long
        };
        let mut from = 0;
        while let Some(found) = searcher.find(text, from)? {
            let is_whole = match self.separates {
                true => {
                    keep(&text[from..found.start]);
                    !found.is_empty()
                }
                false => keep(&text[found.clone()]),
            };
            from = match text[found.start..].chars().next() {
                _ if is_whole => found.end,
                Some(skipped) => found.start + skipped.len_utf8(),
                None => return Ok(()),
            };
        }
        if self.separates {
            keep(&text[from..]);
        }
        Ok(())
    }
}

impl Kernel for Tokenizer {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, mut ragged) = (call.input(0)?, Ragged::default());
        if x.is_empty() {
            return call.output_strings(0, x.shape(), [""; 0]);
        }
        let searchers = self.patterns.iter().map(|regex| regex.searcher(call.cancellation()));
        let (mut searchers, mut has_tokens) = (searchers.collect::<Vec<_>>(), false);
        for text in x.strings()?.texts()? {
            let mut tokens = match searchers.is_empty() {
                true => text.split_inclusive(|_| true).collect(),
                false => vec![text],
            };
            for searcher in &mut searchers {
                for text in std::mem::take(&mut tokens) {
                    self.refine(searcher, text, &mut tokens)?;
                }
            }
            has_tokens |= !tokens.is_empty();
            let [start, end] = ["\x02", "\x03"].map(|mark| self.marks.then_some(mark));
            ragged.pieces.extend(start.into_iter().chain(tokens).chain(end).map(str::as_bytes));
            ragged.end_row();
        }
        ragged.output(call, if has_tokens { ragged.width() } else { 0 }, self.padding.as_bytes())
    }
}
