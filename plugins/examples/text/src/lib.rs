//! What a text model needs around it. `pipeline.toml` puts MiniLM between a Hugging Face tokenizer
//! and pooling, and the `generate` example runs a decoder in a loop with the other operators.

mod decoder_inputs;
mod detokenize;
mod mean_pool;
mod pick_token;
mod tokenize;

use opweave_plugin::{Plugin, Result, export_plugin};

export_plugin!("text", set_up);

/// Adds the operators. A program that links this crate passes it to `Engine::register`.
pub fn set_up(plugin: &mut Plugin<'_>) -> Result<()> {
    plugin.add(tokenize::tokenize())?;
    plugin.add(detokenize::detokenize())?;
    plugin.add(mean_pool::operator())?;
    plugin.add(decoder_inputs::decoder_inputs())?;
    plugin.add(pick_token::pick_token())
}
