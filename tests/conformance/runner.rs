//! Runs one model after another for `node_tests.py`, so that a thousand cases need one process.
//!
//! A message is a line of JSON, followed by the bytes of each numeric tensor that it lists, in the
//! order of their mention. Each request, a model and inputs, gets outputs or an error.

use std::error::Error;
use std::io::{self, BufRead, Write};

use opweave::{Config, DType, Engine, Graph, Tensor};
use serde_json::{Value, from_value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Named = Vec<(String, Tensor)>;

fn main() -> Result<()> {
    let (engine, mut stdin) = (Engine::new(Config::from_env()?)?, io::stdin().lock());
    loop {
        let mut line = String::new();
        if stdin.read_line(&mut line)? == 0 {
            return Ok(());
        }
        let request: Value = serde_json::from_str(&line)?;
        let listed = request["tensors"].as_array().into_iter().flatten();
        let input = |listed: &Value| {
            Ok((from_value(listed["name"].clone())?, receive(listed, &mut stdin)?))
        };
        let inputs = listed.map(input).collect::<Result<_>>()?;
        match run(&engine, request["model"].as_str().ok_or("no model")?, inputs) {
            Ok(outputs) => send(json!({}), &outputs)?,
            Err(error) => {
                let kind = format!("{:?}", error.kind());
                send(json!({ "error": error.to_string(), "kind": kind }), &[])?;
            }
        }
    }
}

fn run(engine: &Engine, model: &str, inputs: Named) -> opweave::Result<Named> {
    let outputs = engine.predictor(Graph::load(model)?)?.run(inputs)?;
    Ok(outputs.iter().map(|(name, tensor)| (name.into(), tensor.clone())).collect())
}

fn receive(listed: &Value, from: &mut dyn BufRead) -> Result<Tensor> {
    let mut types = [DType::ALL, DType::NARROW, DType::CONTAINERS].into_iter().flatten();
    let dtype = *types.find(|dtype| listed["type"] == dtype.name()).ok_or("no type")?;
    let shape: Vec<usize> = from_value(listed["shape"].clone())?;
    let parts = listed["parts"].as_array().into_iter().flatten().map(|part| receive(part, from));
    let mut parts = parts.collect::<Result<Vec<_>>>()?;
    Ok(match dtype {
        DType::Sequence => Tensor::sequence(parts)?,
        DType::Map => Tensor::map(parts.remove(0), parts.remove(0))?,
        DType::None => Tensor::none(),
        DType::String => {
            Tensor::from_strings(&shape, &from_value::<Vec<String>>(listed["strings"].clone())?)?
        }
        _ => {
            let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
            from.read_exact(&mut bytes)?;
            Tensor::from_bytes(dtype, &shape, &bytes)?
        }
    })
}

fn send(mut message: Value, tensors: &[(String, Tensor)]) -> io::Result<()> {
    let mut bytes = Vec::new();
    message["names"] = tensors.iter().map(|(name, _)| name.as_str()).collect();
    message["tensors"] = tensors.iter().map(|(_, tensor)| list(tensor, &mut bytes)).collect();
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "{message}")?;
    stdout.write_all(&bytes)?;
    stdout.flush()
}

fn list(tensor: &Tensor, bytes: &mut Vec<u8>) -> Value {
    bytes.extend(tensor.bytes().unwrap_or_default());
    let strings = tensor.strings().into_iter().flatten().map(String::from_utf8_lossy);
    let parts =
        tensor.items().or_else(|_| tensor.entries().map(|(keys, values)| vec![keys, values]));
    let parts: Vec<_> = parts.iter().flatten().map(|part| list(part, bytes)).collect();
    let (dtype, strings) = (tensor.dtype().name(), strings.collect::<Vec<_>>());
    json!({ "type": dtype, "shape": tensor.shape(), "strings": strings, "parts": parts })
}
