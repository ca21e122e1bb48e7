//! `text.Tokenize`: an operator that prepares its node once, and so implements [`Kernel`].

use opweave_plugin::{
    Attributes, Bytes, Call, DType, Error, Example, Kernel, Operator, Port, Result, ensure,
};
use tokenizers::{
    Encoding, PaddingParams, PostProcessor, Tokenizer, TruncationParams, truncate_encodings,
};

#[derive(Attributes)]
struct Attrs {
    /// The content of a `tokenizer.json`.
    tokenizer: Bytes,
    /// The most tokens in a row, special ones included. The rest is cut off, and a pair loses
    /// tokens from its longer string first.
    #[attr(default = 512)]
    max_length: usize,
    /// Whether to add the tokenizer's special tokens. A chat template writes its own.
    #[attr(default = true)]
    add_special_tokens: bool,
}

pub(crate) fn tokenize() -> Operator {
    let input = |name, doc| Port::new(name).doc(doc).types(&[DType::String]).rank(1);
    let pair = "The second string of each row, such as a passage for the query in `text`, \
                `[batch]`. If either input has one string, it goes with each of the other's.";
    let output = |name, doc| Port::new(name).doc(doc).types(&[DType::I64]).rank(2);
    Operator::new("text", "Tokenize")
        .doc("Splits strings into tokens with a Hugging Face tokenizer, padding to the longest.")
        .attrs::<Attrs>()
        .input(input("text", "The strings, `[batch]`."))
        .input(input("pair", pair).optional())
        .output(output("ids", "Each token's number, `[batch, longest]`."))
        .output(output("mask", "1 for a token and 0 for padding, `[batch, longest]`."))
        .output(output("type_ids", "Each token's segment, `[batch, longest]`."))
        .example(example())
        .example(example_of_pairs())
        .pure()
        .never_blocks()
        .cpu(|node| Tokenize::new(&Attrs::read(node)?, node.has_input(1)))
}

fn example() -> Example {
    let tokenizer = r#"{
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 1, "hello": 2 } },
        "pre_tokenizer": { "type": "Whitespace" }
    }"#;
    let call = Example::new().attr("tokenizer", tokenizer).input(["hello there", "hello"]);
    call.output([[2_i64, 1], [2, 0]]).output([[1_i64, 1], [1, 0]]).output([[0_i64; 2]; 2])
}

fn example_of_pairs() -> Example {
    let tokenizer = r#"{
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 3, "why": 4, "so": 5 } },
        "post_processor": { "type": "BertProcessing", "cls": ["<", 1], "sep": [">", 2] }
    }"#;
    let call = Example::new().attr("tokenizer", tokenizer).input(["why"]).input(["so", "thus"]);
    let call = call.output([[1_i64, 4, 2, 5, 2], [1, 4, 2, 3, 2]]);
    call.output([[1_i64; 5]; 2]).output([[0_i64, 0, 0, 1, 1]; 2])
}

/// Pairs the strings by position, or a single one with each of the others.
fn pairs<'a>(firsts: &[&'a str], seconds: &[&'a str]) -> Result<Vec<(&'a str, &'a str)>> {
    match (firsts, seconds) {
        (&[first], _) => Ok(seconds.iter().map(|&second| (first, second)).collect()),
        (_, &[second]) => Ok(firsts.iter().map(|&first| (first, second)).collect()),
        _ => {
            let (text, pair) = (firsts.len(), seconds.len());
            ensure!(
                text == pair,
                "`text` has {text} strings, so `pair` needs {text} or 1, not {pair}"
            );
            Ok(firsts.iter().copied().zip(seconds.iter().copied()).collect())
        }
    }
}

struct Tokenize {
    tokenizer: Tokenizer,
    padding: PaddingParams,
    /// To the room that the special tokens leave.
    pair_truncation: TruncationParams,
    add_special_tokens: bool,
}

impl Tokenize {
    fn new(attrs: &Attrs, is_pair: bool) -> Result<Self> {
        let &Attrs { ref tokenizer, max_length, add_special_tokens } = attrs;
        let mut tokenizer = Tokenizer::from_bytes(&tokenizer.0).map_err(|error| {
            Error::invalid(format_args!("`tokenizer` is not a tokenizer.json: {error}"))
        })?;
        let special = tokenizer.get_post_processor().map_or(0, |adds| adds.added_tokens(is_pair));
        ensure!(
            max_length > special,
            "`max_length` is {max_length}, which leaves no room beside {special} special tokens"
        );
        // Keep the file's padding token and sides, but not its lengths.
        let padding = tokenizer.get_padding().cloned().unwrap_or_default();
        let direction = tokenizer.get_truncation().map(|cut| cut.direction).unwrap_or_default();
        let cut_to = |max_length| TruncationParams { max_length, direction, ..Default::default() };
        let truncation = (!is_pair).then(|| cut_to(max_length));
        tokenizer.with_padding(None).with_truncation(truncation).map_err(Error::invalid)?;
        let pair_truncation = cut_to(max_length - if add_special_tokens { special } else { 0 });
        // The engine owns the threads. This affects only this plugin's copy of the library.
        tokenizers::parallelism::set_parallelism(false);
        Ok(Self { tokenizer, padding, pair_truncation, add_special_tokens })
    }

    fn encode(&self, texts: &[&str]) -> Result<Vec<Encoding>> {
        self.pad(
            texts.iter().map(|&text| self.tokenizer.encode_fast(text, self.add_special_tokens)),
        )
    }

    /// Left to truncate, the library stops reading each string at the limit. It then cannot tell
    /// which is longer, and differs from Python's `tokenizers` by a token.
    fn encode_pair(&self, (first, second): (&str, &str)) -> tokenizers::Result<Encoding> {
        let encode = |text| self.tokenizer.encode_fast(text, false);
        let (first, mut second) = (encode(first)?, encode(second)?);
        second.set_type_ids(vec![1; second.len()]);
        let (mut first, mut second) =
            truncate_encodings(first, Some(second), &self.pair_truncation)?;
        // Otherwise each piece that was cut off is paired with each of the other string's.
        second.iter_mut().chain([&mut first]).for_each(|part| part.set_overflowing(vec![]));
        self.tokenizer.post_process(first, second, self.add_special_tokens)
    }

    /// Encodings of equal length.
    fn pad(
        &self,
        rows: impl Iterator<Item = tokenizers::Result<Encoding>>,
    ) -> Result<Vec<Encoding>> {
        let mut rows = rows.collect::<Result<Vec<_>, _>>().map_err(Error::invalid)?;
        let longest = rows.iter().map(Encoding::len).max().unwrap_or(0);
        let PaddingParams { pad_id, pad_type_id, pad_token, direction, .. } = &self.padding;
        for row in &mut rows {
            row.pad(longest, *pad_id, *pad_type_id, pad_token, *direction);
        }
        Ok(rows)
    }
}

impl Kernel for Tokenize {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let texts = |input| call.input(input)?.strings()?.texts();
        let rows = if call.has_input(1) {
            self.pad(pairs(&texts(0)?, &texts(1)?)?.into_iter().map(|pair| self.encode_pair(pair)))?
        } else {
            self.encode(&texts(0)?)?
        };
        let shape = [rows.len(), rows.first().map_or(0, Encoding::len)];
        let fields = [Encoding::get_ids, Encoding::get_attention_mask, Encoding::get_type_ids];
        for (index, field) in fields.into_iter().enumerate() {
            let output = call.output::<i64>(index, &shape)?;
            for (to, &from) in output.iter_mut().zip(rows.iter().flat_map(field)) {
                *to = from.into();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use opweave_plugin::testing;

    use super::*;

    const FILE: &str = r#"{
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 3, "a": 4, "b": 5 } },
        "pre_tokenizer": { "type": "Whitespace" },
        "post_processor": { "type": "BertProcessing", "cls": ["<", 1], "sep": [">", 2] },
        "padding": {
            "strategy": { "Fixed": 128 }, "direction": "Right",
            "pad_id": 9, "pad_type_id": 0, "pad_token": "_"
        }
    }"#;

    fn kernel(file: &str, max_length: usize) -> Result<Tokenize> {
        let attrs = Attrs { tokenizer: Bytes(file.into()), max_length, add_special_tokens: true };
        Tokenize::new(&attrs, false)
    }

    fn node(max_length: i64) -> testing::TestNode {
        testing::node(tokenize()).attr("tokenizer", FILE).attr("max_length", max_length)
    }

    #[test]
    fn a_pair_has_two_segments_and_its_longer_string_is_cut() -> Result<()> {
        let found = node(7).run([["a", "a a a a a", "a"].into(), ["b b b b b", "b", ""].into()])?;
        let ids = [[1_i64, 4, 2, 5, 5, 5, 2], [1, 4, 4, 4, 2, 5, 2], [1, 4, 2, 2, 9, 9, 9]];
        let mask = [[1_i64; 7], [1; 7], [1, 1, 1, 1, 0, 0, 0]];
        let types = [[0_i64, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 0, 0, 0]];
        assert_eq!(found, [ids.into(), mask.into(), types.into()]);
        Ok(())
    }

    #[test]
    fn the_longer_of_two_long_strings_keeps_the_odd_token() -> Result<()> {
        let found = node(6).run([["a a a a a a a a"].into(), ["b b b b b b b"].into()])?;
        assert_eq!(found[0], [[1_i64, 4, 4, 2, 5, 2]].into());
        Ok(())
    }

    #[test]
    fn one_string_is_paired_with_each_of_the_others() {
        assert_eq!(pairs(&["q"], &["a", "b"]).unwrap(), [("q", "a"), ("q", "b")]);
        assert_eq!(pairs(&["a", "b"], &["q"]).unwrap(), [("a", "q"), ("b", "q")]);
        assert_eq!(pairs(&["q"], &[]).unwrap(), []);
        let error = pairs(&["a"; 2], &["b"; 3]).unwrap_err();
        assert!(error.message().contains("`pair` needs 2 or 1, not 3"));
    }

    #[test]
    fn a_pair_needs_room_for_its_extra_special_token() {
        let error = node(3).run([["a"].into(), ["b"].into()]).unwrap_err();
        assert!(error.message().contains("no room beside 3"), "{error}");
    }

    #[test]
    fn special_tokens_can_be_left_out() -> Result<()> {
        let found = node(8).attr("add_special_tokens", false).run([["a b"].into()])?;
        assert_eq!(found[0], [[4_i64, 5]].into());
        Ok(())
    }

    #[test]
    fn rows_are_padded_to_the_longest_and_not_to_the_length_in_the_file() {
        let rows = kernel(FILE, 16).unwrap().encode(&["a c", ""]).unwrap();
        assert!(rows.iter().map(Encoding::get_ids).eq([[1, 4, 3, 2], [1, 2, 9, 9]]));
        assert_eq!(rows[1].get_attention_mask(), [1, 1, 0, 0]);
    }

    #[test]
    fn long_text_is_cut_and_keeps_its_special_tokens() {
        assert_eq!(kernel(FILE, 3).unwrap().encode(&["b a a"]).unwrap()[0].get_ids(), [1, 5, 2]);
    }

    #[test]
    fn an_empty_batch_has_no_rows() {
        assert!(kernel(FILE, 3).unwrap().encode(&[]).unwrap().is_empty());
    }

    #[test]
    fn bad_attributes_are_named() {
        let refusal = |file, max_length| kernel(file, max_length).err().unwrap().to_string();
        assert!(refusal(FILE, 2).contains("`max_length` is 2, which leaves no room beside 2"));
        assert!(refusal("vocab.txt", 8).contains("not a tokenizer.json"));
    }
}
