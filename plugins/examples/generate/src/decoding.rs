//! A decoder and its KV cache in an ONNX `Loop`.
//!
//! Each trip runs `text.DecoderInputs`, the decoder and `text.PickToken`. It hands the tokens so far
//! and the caches to the next trip. The whole text is one run, so a deadline or a cancellation stops it.

use anyhow::{Result, bail};
use opweave::{DType, Dim, Graph, Input, Node, Tensor};

const CACHE: &str = "past_key_values";
/// The outputs of `text.DecoderInputs`.
const STEP: [&str; 5] =
    ["input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch"];
/// ONNX's number for `f32`.
const F32: i64 = 1;

/// How to generate tokens.
pub struct Decoding {
    /// A decoder as Hugging Face's Optimum exports it. It returns `logits`, and `present.NAME` for
    /// each input `past_key_values.NAME`. An input that the loop does not provide, such as
    /// `encoder_hidden_states`, reads the value of that name in the graph around the loop.
    pub decoder: Graph,
    /// The most tokens to pick.
    pub max_tokens: u32,
    /// The tokens that end the text.
    pub stop: Vec<i64>,
    /// 0 always picks the likeliest token.
    pub temperature: f32,
    /// Which tokens each step may pick, as `text.PickToken` takes it.
    pub allowed: Option<Tensor>,
    /// More nodes to run in each step. They can read the tokens so far as `pick.tokens`.
    pub each_step: Vec<Node>,
}

impl Decoding {
    /// The loop's output that holds the tokens that it has picked, `[1, steps]`.
    pub const TOKENS: &str = "decode.0";
    /// The loop's output that says whether it reached `max_tokens` before the text had ended.
    pub const IS_CUT_SHORT: &str = "decode.1";

    /// Adds the loop to a graph, in which the value `prompt` holds the first tokens, `[1, length]`.
    pub fn add_to(self, mut graph: Graph, prompt: &str) -> Result<Graph> {
        let inputs = self.decoder.inputs().iter();
        let caches: Vec<_> = inputs.filter(|input| is_cache(input)).cloned().collect();

        // The carried values, as the first trip gets them.
        let mut first = vec!["no_tokens".to_string(), "yes".to_string()];
        for cache in &caches {
            let name = format!("empty_{}", cache.name());
            graph = graph.constant(&name, empty(cache)?);
            first.push(name);
        }
        graph = graph
            .constant("no_tokens", Tensor::new::<i64>(&[1, 0], vec![])?)
            .constant("yes", Tensor::scalar(true))
            .constant("max_tokens", Tensor::scalar(i64::from(self.max_tokens)));
        let node = Node::new("decode", "Loop").inputs(["max_tokens", "yes"]).inputs(&first);
        Ok(graph.node(node.subgraph("body", self.body(prompt, &caches)).outputs(first.len())))
    }

    /// One step. The inputs and outputs of a loop's body count by position.
    fn body(self, prompt: &str, caches: &[Input]) -> Graph {
        let mut body = Graph::new()
            .input_of_any_shape("trip", DType::I64)
            .input_of_any_shape("condition", DType::Bool)
            .output("next_condition", "pick.goes_on")
            .input_of_any_shape("picked", DType::I64)
            .output("next_picked", "pick.tokens")
            .input_of_any_shape("is_unfinished", DType::Bool)
            .output("next_is_unfinished", "pick.goes_on");
        for cache in caches {
            body = carry(body, cache);
        }

        let step = Node::new("step", "text.DecoderInputs")
            .inputs([prompt, "picked"])
            .attr("has_cache", !caches.is_empty());
        let sources = self.decoder.inputs().iter().map(|input| match input.name() {
            name if STEP.contains(&name) => format!("step.{name}"),
            name => name.to_string(),
        });
        let sources: Vec<_> = sources.collect();
        let decoder = Node::model("decoder", self.decoder).inputs(sources);
        let logits = Node::new("logits", "Cast").inputs(["decoder.logits"]).attr("to", F32);
        let mut pick = Node::new("pick", "text.PickToken")
            .inputs(["logits", "picked"])
            .attr("stop", self.stop)
            .attr("temperature", self.temperature);
        if let Some(allowed) = self.allowed {
            body = body.constant("allowed", allowed);
            pick = pick.inputs(["allowed"]);
        }
        [step, decoder, logits, pick].into_iter().chain(self.each_step).fold(body, Graph::node)
    }
}

fn is_cache(input: &Input) -> bool {
    input.name().starts_with(CACHE)
}

/// Makes a cache an input and an output of the body.
fn carry(body: Graph, cache: &Input) -> Graph {
    let (past, next) = (cache.name(), format!("next_{}", cache.name()));
    let present = past.replacen(CACHE, "decoder.present", 1);
    let body = body.input_of_any_shape(past, cache.dtype());
    if !past.contains(".encoder.") {
        return body.output(&next, &present);
    }
    // Only the first step computes the encoder's keys and values. Later ones return empty tensors.
    let keep = Node::new(&next, "If")
        .inputs(["step.use_cache_branch"])
        .subgraph("then_branch", Graph::new().output("cache", past))
        .subgraph("else_branch", Graph::new().output("cache", &present));
    body.node(keep.outputs(1)).output(&next, &next)
}

/// A cache of one sequence and no tokens.
fn empty(cache: &Input) -> Result<Tensor> {
    let Some(&[_, Dim::Fixed(heads), _, Dim::Fixed(width)]) = cache.shape() else {
        let name = cache.name();
        bail!("`{name}` is {cache}, not [batch, heads, tokens, width] with fixed heads and width");
    };
    Ok(Tensor::from_bytes(cache.dtype(), &[1, heads, 0, width], &[])?)
}
