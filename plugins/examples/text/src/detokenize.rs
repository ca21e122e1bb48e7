//! `text.Detokenize`: tokens as text again.

use opweave_plugin::{Attributes, Error, Example, FromFile, In, Out, Parsed, Result, operator};

struct Tokenizer(tokenizers::Tokenizer);

impl FromFile for Tokenizer {
    fn from_file(content: &[u8]) -> Result<Self> {
        tokenizers::Tokenizer::from_bytes(content).map(Self).map_err(Error::invalid)
    }
}

#[derive(Attributes)]
struct Attrs {
    /// The content of a `tokenizer.json`.
    tokenizer: Parsed<Tokenizer>,
}

/// Joins tokens into strings with a Hugging Face tokenizer. Special tokens are left out, and so are
/// numbers that it does not know, since many models have more logits than tokens.
#[operator(domain = "text", pure, never_blocks, example = example())]
pub(crate) fn detokenize(
    attrs: &Attrs,
    /// Each token's number, `[batch, length]`.
    ids: In<i64, 2>,
    /// `[batch]`.
    text: Out<str, 1>,
) -> Result<()> {
    let (Tokenizer(tokenizer), [batch, _]) = (&*attrs.tokenizer, ids.shape());
    let decode = |row| {
        let ids: Vec<u32> = ids.row(row).iter().flat_map(|&id| id.try_into()).collect();
        tokenizer.decode(&ids, true).map_err(Error::invalid)
    };
    text.set([batch], &(0..batch).map(decode).collect::<Result<Vec<_>>>()?)
}

fn example() -> Example {
    let tokenizer = r#"{
        "model": { "type": "WordLevel", "unk_token": "?", "vocab": { "?": 0, "to": 1, "be": 2 } }
    }"#;
    Example::new().attr("tokenizer", tokenizer).input([[1_i64, 2], [2, 9]]).output(["to be", "be"])
}
