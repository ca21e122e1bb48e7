//! `text.Tokenize`: an operator that prepares its node once, and so implements [`Kernel`].

use opweave_plugin::{
    Attributes, Bytes, Call, DType, Error, Example, Kernel, Operator, Port, Result, ensure,
};
use tokenizers::{Encoding, PaddingParams, PostProcessor, Tokenizer, TruncationParams};

#[derive(Attributes)]
struct Attrs {
    /// The content of a `tokenizer.json`.
    tokenizer: Bytes,
    /// The most tokens for one string, special ones included. The rest is cut off.
    #[attr(default = 512)]
    max_length: usize,
}

pub(crate) fn tokenize() -> Operator {
    let output = |name, doc| Port::new(name).doc(doc).types(&[DType::I64]).rank(2);
    Operator::new("text", "Tokenize")
        .doc("Splits strings into tokens with a Hugging Face tokenizer, padding to the longest.")
        .attrs::<Attrs>()
        .input(Port::new("text").doc("The strings, `[batch]`.").types(&[DType::String]).rank(1))
        .output(output("ids", "Each token's number, `[batch, longest]`."))
        .output(output("mask", "1 for a token and 0 for padding, `[batch, longest]`."))
        .output(output("type_ids", "Each token's segment, `[batch, longest]`."))
        .example(example())
        .pure()
        .never_blocks()
        .cpu(|node| Tokenize::new(&Attrs::read(node)?))
}

fn example() -> Example {
    let tokenizer = r#"{
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 1, "hello": 2 } },
        "pre_tokenizer": { "type": "Whitespace" }
    }"#;
    let call = Example::new().attr("tokenizer", tokenizer).input(["hello there", "hello"]);
    call.output([[2_i64, 1], [2, 0]]).output([[1_i64, 1], [1, 0]]).output([[0_i64; 2]; 2])
}

struct Tokenize {
    tokenizer: Tokenizer,
    padding: PaddingParams,
}

impl Tokenize {
    fn new(&Attrs { ref tokenizer, max_length }: &Attrs) -> Result<Self> {
        let mut tokenizer = Tokenizer::from_bytes(&tokenizer.0).map_err(|error| {
            Error::invalid(format_args!("`tokenizer` is not a tokenizer.json: {error}"))
        })?;
        let special = tokenizer.get_post_processor().map_or(0, |adds| adds.added_tokens(false));
        ensure!(
            max_length > special,
            "`max_length` is {max_length}, which leaves no room beside {special} special tokens"
        );
        // Keep the file's padding token and sides, but not its lengths.
        let padding = tokenizer.get_padding().cloned().unwrap_or_default();
        let direction = tokenizer.get_truncation().map(|cut| cut.direction).unwrap_or_default();
        let truncation = TruncationParams { max_length, direction, ..Default::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation)).map_err(Error::invalid)?;
        // The engine owns the threads. This affects only this plugin's copy of the library.
        tokenizers::parallelism::set_parallelism(false);
        Ok(Self { tokenizer, padding })
    }

    /// Encodings of equal length.
    fn encode(&self, texts: &[&str]) -> Result<Vec<Encoding>> {
        let encode = |text: &&str| self.tokenizer.encode_fast(*text, true).map_err(Error::invalid);
        let mut rows = texts.iter().map(encode).collect::<Result<Vec<_>>>()?;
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
        let rows = self.encode(&call.input(0)?.strings()?.texts()?)?;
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
        Tokenize::new(&Attrs { tokenizer: Bytes(file.into()), max_length })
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
