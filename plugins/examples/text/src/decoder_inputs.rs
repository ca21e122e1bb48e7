//! `text.DecoderInputs`: what a decoder is fed in one step.

use opweave_plugin::{Array, Attributes, Example, In, Out, Result, ensure, operator};

#[derive(Attributes)]
struct Attrs {
    /// Whether the decoder has a KV cache. Without one, it reads every token in every step.
    #[attr(default = true)]
    has_cache: bool,
}

/// Makes a decoder's inputs for one step, under the names that Hugging Face's exports give them.
/// The first step reads the whole prompt, and each later one only the newest token.
#[operator(domain = "text", pure, never_blocks, example = first_step(), example = later_step())]
#[expect(clippy::too_many_arguments, reason = "each is a port")]
pub(crate) fn decoder_inputs(
    attrs: &Attrs,
    /// The tokens that generation starts from, `[1, length]`.
    prompt: In<i64, 2>,
    /// The tokens that earlier steps have picked, `[1, steps]`.
    picked: In<i64, 2>,
    /// The tokens that are not in the cache yet, `[1, new]`.
    input_ids: Out<i64, 2>,
    /// A 1 for every token, `[1, length + steps]`.
    attention_mask: Out<i64, 2>,
    /// The positions of the new tokens, `[1, new]`.
    position_ids: Out<i64, 2>,
    /// The same, `[new]`.
    cache_position: Out<i64, 1>,
    /// Whether the cache holds anything, `[1]`.
    use_cache_branch: Out<bool, 1>,
) -> Result<()> {
    let ([prompts, length], [rows, steps]) = (prompt.shape(), picked.shape());
    ensure!(prompts == 1 && rows == 1, "`prompt` and `picked` must each have one row");
    ensure!(length > 0, "the prompt has no tokens");
    let tokens = [prompt.row(0), picked.row(0)].concat();
    let cached = if attrs.has_cache && steps > 0 { tokens.len() - 1 } else { 0 };
    let positions: Vec<_> = (cached as i64..tokens.len() as i64).collect();

    input_ids.alloc([1, positions.len()])?.copy_from_slice(&tokens[cached..]);
    attention_mask.alloc([1, tokens.len()])?.fill(1);
    position_ids.alloc([1, positions.len()])?.copy_from_slice(&positions);
    cache_position.alloc([positions.len()])?.copy_from_slice(&positions);
    use_cache_branch.alloc([1])?.fill(cached > 0);
    Ok(())
}

fn first_step() -> Example {
    let call = Example::new().input([[7_i64, 8]]).input(Array::new([1, 0], [0_i64; 0]));
    let call = call.output([[7_i64, 8]]).output([[1_i64, 1]]);
    call.output([[0_i64, 1]]).output([0_i64, 1]).output([false])
}

fn later_step() -> Example {
    let call = Example::new().input([[7_i64, 8]]).input([[9_i64]]);
    call.output([[9_i64]]).output([[1_i64; 3]]).output([[2_i64]]).output([2_i64]).output([true])
}
