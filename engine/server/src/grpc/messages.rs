//! Reading `ModelInferRequest`, and writing `ModelInferResponse`.

use std::time::Duration;

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::wire::{Value, walk};
use super::{PREFIX, seal};
use crate::deployment::{Model, VERSION};
use crate::describe::TensorMetadata;
use crate::infer::{Answer, Claim, Job, unsupported};
use crate::refusal::{Refusal, Result, ensure};
use crate::values::{self, Element, MOST_AXES};

/// The model's name and version, with which every request about a model begins.
pub(crate) fn address(message: &[u8]) -> Result<(&str, &str)> {
    let (mut name, mut version) = ("", "");
    walk(message, |number, value| match number {
        1 => value.text().map(|text| name = text),
        2 => value.text().map(|text| version = text),
        _ => Ok(()),
    })?;
    Ok((name, version))
}

/// `target` has the most bytes that a tensor may take.
pub(crate) fn decode(target @ (model, _): (&Model, usize), message: &[u8]) -> Result<Job> {
    let (mut job, mut raws) = (Job::default(), vec![]);
    let most = model.predictor().inputs().len() + model.predictor().optional_inputs().len();
    walk(message, |number, value| match number {
        3 => value.text().map(|id| job.id = id.into()),
        4 => parameter(value, &mut job),
        6 => output(value.bytes()?, model, &mut job),
        7 if raws.len() == most => {
            Err(Refusal::invalid("it has more raw contents than the graph has inputs"))
        }
        7 => value.bytes().map(|raw| raws.push(raw)),
        _ => Ok(()),
    })?;
    walk(message, |number, value| match number {
        5 => input(value.bytes()?, raws.get(job.inputs.len()).copied(), target, &mut job),
        _ => Ok(()),
    })?;
    ensure!(
        raws.is_empty() || raws.len() == job.inputs.len(),
        "it needs raw contents for each input, or for none"
    );
    Ok(job.complete(model, true))
}

fn input(message: &[u8], raw: Option<&[u8]>, target: (&Model, usize), job: &mut Job) -> Result<()> {
    let (mut name, mut datatype, mut shape, mut contents) = ("", "", vec![], &[][..]);
    walk(message, |number, value| match number {
        1 => value.text().map(|text| name = text),
        2 => value.text().map(|text| datatype = text),
        3 => value.each_varint(|size| {
            ensure!(shape.len() < MOST_AXES, "an input has more than {MOST_AXES} axes");
            shape.push(size as i64);
            Ok(())
        }),
        4 => parameter(value, job),
        5 => value.bytes().map(|bytes| contents = bytes),
        _ => Ok(()),
    })?;
    ensure!(
        raw.is_none() || contents.is_empty(),
        "input `{name}` has both contents and raw contents"
    );
    let claim =
        Claim { name, datatype, shape: &shape, encoded_bytes: raw.unwrap_or(contents).len() };
    job.add_input(target, claim, |header| match raw {
        Some(raw) => header.read_raw(raw),
        None => header.read_elements(|take| elements(contents, take)),
    })
}

fn elements(contents: &[u8], take: &mut dyn FnMut(Element<'_>) -> Result<()>) -> Result<()> {
    walk(contents, |number, value| match number {
        1 => value.each_varint(|it| take(Element::Bool(it != 0))),
        2 => value.each_varint(|it| take(Element::Integer((it as i32).into()))),
        3 => value.each_varint(|it| take(Element::Integer((it as i64).into()))),
        4 | 5 => value.each_varint(|it| take(Element::Integer(it.into()))),
        6 => value.each_fixed(|it| take(Element::Float(f32::from_le_bytes(it).into()))),
        7 => value.each_fixed(|it| take(Element::Float(f64::from_le_bytes(it)))),
        8 => take(Element::Text(value.bytes()?)),
        _ => Ok(()),
    })
}

fn output(message: &[u8], model: &Model, job: &mut Job) -> Result<()> {
    let mut name = "";
    walk(message, |number, value| match number {
        1 => value.text().map(|text| name = text),
        2 => parameter(value, job),
        _ => Ok(()),
    })?;
    job.add_output(model, name, true)
}

/// Takes an entry of any map of parameters.
fn parameter(entry: Value<'_>, job: &mut Job) -> Result<()> {
    let (mut key, mut given) = ("", Value::Varint(0));
    walk(entry.bytes()?, |number, value| match number {
        1 => value.text().map(|text| key = text),
        2 => walk(value.bytes()?, |_, value| {
            given = value;
            Ok(())
        }),
        _ => Ok(()),
    })?;
    match (key, given) {
        (_, Value::Varint(0) | Value::Bytes([])) => {}
        ("timeout", Value::Varint(microseconds)) => {
            job.limit_time(Duration::from_micros(microseconds))
        }
        ("classification" | "sequence_id" | "shared_memory_region", _) => {
            return Err(unsupported(key));
        }
        _ => {}
    }
    Ok(())
}

/// All but the raw contents, which are appended without a copy in between.
#[derive(Message)]
struct Response {
    #[prost(string, tag = "1")]
    model_name: String,
    #[prost(string, tag = "2")]
    model_version: String,
    #[prost(string, tag = "3")]
    id: String,
    #[prost(message, repeated, tag = "5")]
    outputs: Vec<TensorMetadata>,
}

pub(crate) fn encode(Answer { model, id, outputs }: Answer) -> Result<(Vec<u8>, ())> {
    let describe = |(name, _, tensor): &(String, _, opweave::Tensor)| TensorMetadata {
        name: name.clone(),
        datatype: values::name_of(tensor.dtype()).unwrap_or_default().into(),
        shape: tensor.shape().iter().map(|&size| size as i64).collect(),
    };
    let (model_name, model_version) = (model.name.clone(), VERSION.into());
    let head =
        Response { model_name, model_version, id, outputs: outputs.iter().map(describe).collect() };
    let mut out = vec![0; PREFIX];
    head.encode_raw(&mut out);
    for (.., tensor) in &outputs {
        let raw = values::raw(tensor)?;
        encode_key(6, WireType::LengthDelimited, &mut out);
        encode_varint(raw.len() as u64, &mut out);
        out.extend_from_slice(&raw);
    }
    Ok((seal(out)?, ()))
}
