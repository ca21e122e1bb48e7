//! Answers a prompt with a language model, and prints the text as it comes.
//!
//! `cargo run --release -p opweave-generate -- "Why is the sky blue?"`

mod chat;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::Result;
use clap::Parser;
use opweave::opweave_plugin::{Call, Operator, Port};
use opweave::{Config, DType, Engine, Graph, Node, PredictorOptions, Tensor};
use opweave_generate::{Decoding, Model, within};
use serde_json::Value;

/// Answers a prompt with a language model
#[derive(Parser)]
struct Arguments {
    /// A question for a chat model, or the start of a text for any other
    prompt: String,
    /// A folder, or hf://OWNER/REPO
    #[arg(long, default_value = "hf://HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: PathBuf,
    /// The model's ONNX file, such as model_q4.onnx
    #[arg(long, value_name = "FILE")]
    decoder: Option<String>,
    /// Continues the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate
    #[arg(long, default_value_t = 256)]
    max_tokens: u32,
    /// 0 picks the likeliest token, and more gives more varied text
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Chooses the random numbers for a temperature above 0
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Fails if generating takes longer
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// Also prints the numbers of the tokens, on the last line
    #[arg(long)]
    ids: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let model = Model(arguments.model.clone());
    let chat = if arguments.raw { None } else { chat::prompt(&model, &arguments.prompt)? };

    let engine = Engine::new(Config::from_env()?)?;
    engine.register("text", opweave_text::set_up)?;
    engine.register("terminal", |plugin| plugin.add(print_new_text()))?;
    let mut options = PredictorOptions::default();
    options.seed = arguments.seed;
    let predictor = engine.predictor_with(graph(&model, &arguments, chat.is_some())?, &options)?;

    let prompt = Tensor::from_strings(&[1], &[chat.unwrap_or(arguments.prompt)])?;
    let outputs = predictor.run_with([("prompt", prompt)], &within(arguments.timeout)?);
    writeln!(io::stdout())?;
    let outputs = outputs?;
    if outputs["is_cut_short"].data::<bool>()?[0] {
        eprintln!("Stopped after {} tokens. --max-tokens allows more.", arguments.max_tokens);
    }
    if arguments.ids {
        writeln!(io::stdout(), "{:?}", outputs["tokens"].data::<i64>()?)?;
    }
    Ok(())
}

/// Tokenizes the prompt, and then decodes, detokenizes and prints in a loop.
fn graph(model: &Model, arguments: &Arguments, is_chat: bool) -> Result<Graph> {
    let tokenizer = model.text("tokenizer.json")?;
    let tokenize = Node::new("tokenize", "text.Tokenize")
        .inputs(["prompt"])
        .attr("tokenizer", &*tokenizer)
        .attr("max_length", i32::MAX)
        .attr("add_special_tokens", !is_chat);
    let decoding = Decoding {
        stop: stop_tokens(model)?,
        decoder: match &arguments.decoder {
            Some(file) => model.graph(&[file])?,
            None => model.graph(&["decoder_model_merged.onnx", "model.onnx"])?,
        },
        max_tokens: arguments.max_tokens,
        temperature: arguments.temperature,
        allowed: None,
        each_step: vec![
            Node::new("text", "text.Detokenize")
                .inputs(["pick.tokens"])
                .attr("tokenizer", tokenizer),
            Node::new("print", "terminal.PrintNewText").inputs(["text"]),
        ],
    };
    let graph = Graph::new().input("prompt", DType::String, [1]).node(tokenize);
    let graph = decoding.add_to(graph, "tokenize.ids")?;
    Ok(graph.output("tokens", Decoding::TOKENS).output("is_cut_short", Decoding::IS_CUT_SHORT))
}

/// A model names one token that ends its text, or several.
fn stop_tokens(model: &Model) -> Result<Vec<i64>> {
    let config: Value =
        model.json("generation_config.json").or_else(|_| model.json("config.json"))?;
    Ok(match &config["eos_token_id"] {
        Value::Array(ids) => ids.iter().filter_map(Value::as_i64).collect(),
        id => id.as_i64().into_iter().collect(),
    })
}

/// Gets the whole text so far in each step, and prints what it has gained.
fn print_new_text() -> Operator {
    Operator::new("terminal", "PrintNewText").input(Port::new("text")).cpu(|_node| {
        let printed = Mutex::new(0);
        Ok(move |call: &Call| {
            // A character can take several tokens, and is a placeholder until its last has come.
            let text = call.input(0)?.strings()?.text(0)?;
            let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
            let mut printed = printed.lock().expect("no call panics");
            if let Some(new) = text.get(*printed..) {
                *printed = text.len();
                write!(io::stdout(), "{new}")?;
            }
            Ok(io::stdout().flush()?)
        })
    })
}
