//! Prints what is said in a WAV file, with Whisper.
//!
//! `cargo run --release -p opweave-speech -- speech.wav`

mod audio;
mod rules;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use opweave::{Config, DType, Engine, Graph, Node, Tensor};
use opweave_generate::{Decoding, Model, within};
use opweave_plugin::{In, operator};
use serde::Deserialize;

use crate::rules::Rules;

/// Prints what is said in a WAV file, a line for each stretch of up to 30 seconds
#[derive(Parser)]
struct Arguments {
    /// A WAV file of any length, sample rate and number of channels
    file: PathBuf,
    /// A Whisper model: a folder, or hf://OWNER/REPO
    #[arg(long, default_value = "hf://Xenova/whisper-tiny.en")]
    model: PathBuf,
    /// The code of the language, such as de. A multilingual model otherwise detects it
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Fails if transcribing takes longer
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
}

/// From a model's `config.json`.
#[derive(Deserialize)]
struct Sizes {
    num_mel_bins: i64,
    vocab_size: usize,
}

fn main() -> Result<()> {
    let Arguments { file, model, language, timeout } = Arguments::parse();
    let wav = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;

    let engine = Engine::new(Config::from_env()?)?;
    engine.register("audio", audio::set_up)?;
    engine.register("text", opweave_text::set_up)?;
    engine.register("terminal", |plugin| plugin.add(print_line()))?;

    let each_window = Node::new("windows", "Loop")
        .inputs(["", "always", "zero"])
        .subgraph("body", transcribe_window(&Model(model), language.as_deref())?);
    let graph = Graph::new()
        .input("wav", DType::String, [1])
        .constant("always", Tensor::scalar(true))
        .constant("zero", Tensor::scalar(0_i64))
        .node(Node::new("samples", "audio.Decode").inputs(["wav"]))
        .node(each_window.outputs(2))
        .output("lines", "windows.1");
    let wav = Tensor::from_strings(&[1], &[wav])?;
    engine.predictor(graph)?.run_with([("wav", wav)], &within(timeout)?)?;
    Ok(())
}

/// The body of the loop over the recording. It encodes one window, and decodes in a loop of its own.
fn transcribe_window(model: &Model, language: Option<&str>) -> Result<Graph> {
    let sizes: Sizes = model.json("config.json")?;
    let rules: Rules = model.json("generation_config.json")?;
    let decoding = Decoding {
        allowed: Some(rules.allowed(sizes.vocab_size, language)?),
        decoder: model.graph(&["decoder_model_merged.onnx", "decoder_model.onnx"])?,
        max_tokens: rules.max_length,
        stop: vec![rules.eos_token_id],
        temperature: 0.0,
        each_step: vec![],
    };
    // The decoder finds the encoder's result by this name.
    let encoder = Node::model("encoder_hidden_states", model.graph(&["encoder_model.onnx"])?);
    let text =
        Node::new("text", "text.Detokenize").attr("tokenizer", model.text("tokenizer.json")?);

    let body = Graph::new()
        .input_of_any_shape("number", DType::I64)
        .input_of_any_shape("has_audio", DType::Bool)
        .input_of_any_shape("start", DType::I64)
        .constant("prompt", Tensor::new(&[1, 1], vec![rules.decoder_start_token_id])?)
        .node(Node::new("window", "audio.Window").inputs(["samples", "start"]))
        .node(Node::new("mel", "audio.LogMel").inputs(["window"]).attr("bands", sizes.num_mel_bins))
        .node(encoder.inputs(["mel"]));
    Ok(decoding
        .add_to(body, "prompt")?
        .node(text.inputs([Decoding::TOKENS]))
        .node(Node::new("print", "terminal.PrintLine").inputs(["text", Decoding::IS_CUT_SHORT]))
        .output("has_more", "window.goes_on")
        .output("next_start", "window.end")
        .output("line", "text"))
}

/// Prints a window's text as soon as it is known.
#[operator(domain = "terminal")]
fn print_line(text: In<str, 1>, is_cut_short: In<bool, 0>) -> opweave_plugin::Result<()> {
    writeln!(io::stdout(), "{}", text.text(0)?.trim())?;
    if is_cut_short[0] {
        eprintln!("The line above reached the model's limit of tokens, so words may be missing.");
    }
    Ok(())
}
