//! The answers about the server and its models. Each is both a message of gRPC and a JSON object.

use std::time::{Duration, UNIX_EPOCH};

use opweave::{DType, Dim, ValueInfo};
use prost::Message;
use serde::{Serialize, Serializer};

use crate::deployment::{Deployment, Model, VERSION};
use crate::refusal::Result;
use crate::values::{TYPES, carried_type, name_of};

const PLATFORM: &str = "opweave";

#[derive(Message, Serialize)]
pub(crate) struct ServerMetadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
    #[prost(string, repeated, tag = "3")]
    extensions: Vec<String>,
}

pub(crate) fn server() -> ServerMetadata {
    let extensions = ["binary_tensor_data", "model_configuration", "statistics"];
    let (name, version) = (PLATFORM.into(), env!("CARGO_PKG_VERSION").into());
    ServerMetadata { name, version, extensions: extensions.map(String::from).into() }
}

#[derive(Message, Serialize)]
pub(crate) struct ModelMetadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, repeated, tag = "2")]
    versions: Vec<String>,
    #[prost(string, tag = "3")]
    platform: String,
    #[prost(message, repeated, tag = "4")]
    inputs: Vec<TensorMetadata>,
    #[prost(message, repeated, tag = "5")]
    outputs: Vec<TensorMetadata>,
}

#[derive(Message, Serialize)]
pub(crate) struct TensorMetadata {
    #[prost(string, tag = "1")]
    pub(crate) name: String,
    #[prost(string, tag = "2")]
    pub(crate) datatype: String,
    #[prost(int64, repeated, tag = "3")]
    pub(crate) shape: Vec<i64>,
}

/// The protocol cannot say that a rank is unknown, so that is given as one open size.
fn tensor(info: &ValueInfo) -> TensorMetadata {
    let size = |dim: &Dim| if let Dim::Fixed(size) = *dim { size as i64 } else { -1 };
    let shape = info.shape.as_ref().filter(|_| !info.dtype.is_some_and(DType::is_container));
    TensorMetadata {
        name: info.name.clone(),
        datatype: info.dtype.map(carried_type).and_then(name_of).unwrap_or("INVALID").into(),
        shape: shape.map_or(vec![-1], |shape| shape.iter().map(size).collect()),
    }
}

pub(crate) fn model(model: &Model) -> ModelMetadata {
    ModelMetadata {
        name: model.name.clone(),
        versions: vec![VERSION.into()],
        platform: PLATFORM.into(),
        inputs: model.predictor().inputs().iter().map(|input| tensor(&input.into())).collect(),
        outputs: model.predictor().outputs().iter().map(tensor).collect(),
    }
}

#[derive(Message, Serialize)]
pub(crate) struct ModelConfig {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    platform: String,
    #[prost(int32, tag = "4")]
    max_batch_size: i32,
    #[prost(message, repeated, tag = "5")]
    input: Vec<InputConfig>,
    #[prost(message, repeated, tag = "6")]
    output: Vec<OutputConfig>,
    #[prost(message, optional, tag = "11")]
    #[serde(skip_serializing_if = "Option::is_none")]
    dynamic_batching: Option<DynamicBatching>,
}

#[derive(Message, Serialize)]
struct InputConfig {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "2")]
    #[serde(serialize_with = "type_name")]
    data_type: i32,
    #[prost(int64, repeated, tag = "4")]
    dims: Vec<i64>,
    #[prost(bool, tag = "8")]
    optional: bool,
}

#[derive(Message, Serialize)]
struct OutputConfig {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "2")]
    #[serde(serialize_with = "type_name")]
    data_type: i32,
    #[prost(int64, repeated, tag = "3")]
    dims: Vec<i64>,
}

#[derive(Message, Serialize)]
struct DynamicBatching {}

fn type_name<S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    let name = usize::try_from(number - 1).map_or("INVALID", |at| TYPES[at].1);
    serializer.collect_str(&format_args!("TYPE_{}", name.replace("BYTES", "STRING")))
}

pub(crate) fn config(served: &Model) -> ModelConfig {
    let ModelMetadata { name, platform, inputs, outputs, .. } = model(served);
    // A size of batch says that every tensor has the batch's axis, which `dims` then leaves out.
    // Clients cannot cope with `dims` that are empty.
    let has_rows = |it: &TensorMetadata| matches!(it.shape[..], [-1, _, ..]);
    let is_batched = served.max_batch > 1 && inputs.iter().chain(&outputs).all(has_rows);
    let port = |TensorMetadata { name, datatype, shape }| OutputConfig {
        name,
        data_type: TYPES.iter().position(|it| it.1 == datatype).map_or(0, |at| at as i32 + 1),
        dims: shape[is_batched.into()..].into(),
    };
    let input = |(OutputConfig { name, data_type, dims }, input): (_, &opweave::Input)| {
        InputConfig { name, data_type, dims, optional: input.is_optional() }
    };
    ModelConfig {
        name,
        platform,
        max_batch_size: if is_batched {
            served.max_batch.try_into().unwrap_or(i32::MAX)
        } else {
            0
        },
        input: inputs.into_iter().map(port).zip(served.predictor().inputs()).map(input).collect(),
        output: outputs.into_iter().map(port).collect(),
        dynamic_batching: is_batched.then_some(DynamicBatching {}),
    }
}

#[derive(Message, Serialize)]
pub(crate) struct Statistics {
    #[prost(message, repeated, tag = "1")]
    model_stats: Vec<ModelStatistics>,
}

#[derive(Message, Serialize)]
struct ModelStatistics {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
    #[prost(uint64, tag = "3")]
    last_inference: u64,
    #[prost(uint64, tag = "4")]
    inference_count: u64,
    #[prost(uint64, tag = "5")]
    execution_count: u64,
    #[prost(message, required, tag = "6")]
    inference_stats: Times,
}

#[derive(Message, Serialize)]
struct Times {
    #[prost(message, required, tag = "1")]
    success: Time,
    #[prost(message, required, tag = "2")]
    fail: Time,
    #[prost(message, required, tag = "3")]
    queue: Time,
    #[prost(message, required, tag = "4")]
    compute_input: Time,
    #[prost(message, required, tag = "5")]
    compute_infer: Time,
    #[prost(message, required, tag = "6")]
    compute_output: Time,
    #[prost(message, required, tag = "7")]
    cache_hit: Time,
    #[prost(message, required, tag = "8")]
    cache_miss: Time,
}

#[derive(Message, Serialize)]
struct Time {
    #[prost(uint64, tag = "1")]
    count: u64,
    #[prost(uint64, tag = "2")]
    ns: u64,
}

/// Of the model with this name and version, or for an empty name of all.
pub(crate) fn statistics(deployment: &Deployment, name: &str, version: &str) -> Result<Statistics> {
    let time = |(count, time): (u64, Duration)| Time { count, ns: time.as_nanos() as u64 };
    let one = |model: &Model| {
        let (totals, stats) = (model.counters.read(), model.batcher.stats());
        let failures = totals.by_status.iter().filter(|it| *it.0 != 200).map(|it| *it.1);
        let since_epoch = totals.latest.and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        ModelStatistics {
            name: model.name.clone(),
            version: VERSION.into(),
            last_inference: since_epoch.unwrap_or_default().as_millis() as u64,
            inference_count: stats.rows,
            execution_count: stats.batches,
            inference_stats: Times {
                success: time(totals.successes()),
                fail: time(failures.fold(Default::default(), |a, b| (a.0 + b.0, a.1 + b.1))),
                queue: time((stats.runs, stats.waited)),
                compute_input: time((stats.runs, Duration::ZERO)),
                compute_infer: time((stats.runs, stats.computed)),
                compute_output: time((stats.runs, Duration::ZERO)),
                ..Times::default()
            },
        }
    };
    let model_stats = match name {
        "" => deployment.models.iter().map(|model| one(model)).collect(),
        _ => vec![one(deployment.model(name, version)?)],
    };
    Ok(Statistics { model_stats })
}

#[derive(Message)]
pub(crate) struct Index {
    #[prost(message, repeated, tag = "1")]
    pub(crate) models: Vec<IndexEntry>,
}

#[derive(Message, Serialize)]
pub(crate) struct IndexEntry {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
    #[prost(string, tag = "3")]
    state: String,
    #[prost(string, tag = "4")]
    reason: String,
}

pub(crate) async fn index(deployment: &Deployment) -> Index {
    let mut models = vec![];
    for model in &deployment.models {
        let reason = model.health().await.err();
        let state = if reason.is_some() { "UNAVAILABLE" } else { "READY" }.into();
        let (name, version) = (model.name.clone(), VERSION.into());
        models.push(IndexEntry { name, version, state, reason: reason.unwrap_or_default() });
    }
    Index { models }
}
