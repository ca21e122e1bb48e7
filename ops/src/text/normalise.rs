//! `StringNormalizer`.

use std::collections::HashSet;

use opweave_plugin::{Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Result, ensure};

use super::strings_port;
use crate::ml::strings_attr;
use crate::support::shape::{self, Dims};
use crate::support::{choice, known_shape, onnx};

pub(super) fn operator() -> Operator {
    let action = Attr::new::<String>("case_change_action").doc("`LOWER`, `UPPER` or `NONE`.");
    let sensitive =
        Attr::new::<bool>("is_case_sensitive").doc("Whether case matters in stop words.");
    let locale = "With `C` or `POSIX` only ASCII letters have a case, and `tr` and `az` tell i \
                  from ı. Any other gets Unicode's rules. It need not be installed.";
    onnx("StringNormalizer", "Drops the strings that are stop words, and changes the others' case.")
        .opsets(10..)
        .input(strings_port("X", "A vector of text, or a matrix of one row.").rank(1).rank(2))
        .output(strings_port("Y", "What remains, or else one empty string."))
        .attr(action.default("NONE"))
        .attr(sensitive.default(false))
        .attr(Attr::new::<String>("locale").doc(locale).default(""))
        .attr(strings_attr("stopwords", "The strings to drop."))
        .example(Example::new().attr("stopwords", ["a"]).input(["A", "b"]).output(["b"]))
        .infer(|node| {
            let keeps_all = Normalizer::new(node)?.stop_words.is_empty();
            let shape = known_shape(node, 0)
                .map(|x| output_shape(x, x[x.len() - 1].size().filter(|_| keeps_all)));
            node.infer_output(0, Some(DType::String), shape.transpose()?.as_deref())
        })
        .cpu(Normalizer::new)
}

fn output_shape(x: &[Dim], kept: Option<usize>) -> Result<Dims> {
    let is_row = x.len() == 1 || shape::unify(x[0], 1.into()).is_some();
    ensure!(is_row, "`X` must be a vector or have one row, not the shape {x:?}");
    let len = kept.map_or(Dim::UNKNOWN, |kept| kept.max(1).into());
    Ok([1.into(), len][2 - x.len()..].into())
}

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Same,
    Lower,
    Upper,
}

#[derive(Clone, Copy)]
enum Alphabet {
    Ascii,
    Turkic,
    Unicode,
}

impl Alphabet {
    /// Changes each character into one other, as C's `towlower` and `towupper` do.
    fn convert(self, text: &str, case: Case) -> String {
        let convert = |c: char| match (self, case, c) {
            (_, Case::Same, _) => c,
            (Self::Turkic, Case::Lower, 'I') => 'ı',
            (Self::Turkic, Case::Upper, 'i') => 'İ',
            (Self::Ascii, ..) if !c.is_ascii() => c,
            (_, Case::Lower, _) => c.to_lowercase().next().unwrap_or(c),
            (_, Case::Upper, _) => upper(c),
        };
        text.chars().map(convert).collect()
    }
}

fn upper(c: char) -> char {
    let mut full = c.to_uppercase();
    // Greek letters with an iota below have a single capital as well.
    let distance = match c {
        _ if full.len() == 1 => return full.next().unwrap_or(c),
        'ᾀ'..='ᾇ' | 'ᾐ'..='ᾗ' | 'ᾠ'..='ᾧ' => 8,
        'ᾳ' | 'ῃ' | 'ῳ' => 9,
        _ => 0,
    };
    char::from_u32(u32::from(c) + distance).unwrap_or(c)
}

struct Normalizer {
    alphabet: Alphabet,
    case: Case,
    /// The case in which stop words are kept and compared.
    compared: Case,
    stop_words: HashSet<String>,
}

impl Normalizer {
    fn new(node: &Node<'_>) -> Result<Self> {
        let alphabet = match &*node.attr::<String>("locale")? {
            "C" | "POSIX" => Alphabet::Ascii,
            name if matches!(name.split(['_', '-', '.']).next(), Some("tr" | "az")) => {
                Alphabet::Turkic
            }
            _ => Alphabet::Unicode,
        };
        let cases = [("LOWER", Case::Lower), ("UPPER", Case::Upper), ("NONE", Case::Same)];
        let compared = if node.attr("is_case_sensitive")? { Case::Same } else { Case::Lower };
        let words: Vec<String> = node.attr::<Option<_>>("stopwords")?.unwrap_or_default();
        let stop_words = words.iter().map(|word| alphabet.convert(word, compared)).collect();
        Ok(Self {
            alphabet,
            case: choice(node, "case_change_action", &cases)?,
            compared,
            stop_words,
        })
    }
}

impl Kernel for Normalizer {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input(0)?;
        let is_kept = |text: &&str| {
            self.stop_words.is_empty()
                || !self.stop_words.contains(&self.alphabet.convert(text, self.compared))
        };
        let kept = x.strings()?.texts()?.into_iter().filter(is_kept);
        let mut kept: Vec<_> = kept.map(|text| self.alphabet.convert(text, self.case)).collect();
        kept.resize(kept.len().max(1), String::new());
        let shape = shape::sizes(&output_shape(&shape::dims(x.shape()), Some(kept.len()))?)?;
        call.output_strings(0, &shape, &kept)
    }
}
