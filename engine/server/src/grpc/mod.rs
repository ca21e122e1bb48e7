//! The protocol's methods for gRPC. All are unary, so a call is one message each way.

pub(crate) mod messages;
mod wire;

use std::time::Duration;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prost::Message;

use crate::body::{self, Charge, Reply};
use crate::describe::ModelConfig;
use crate::refusal::{Refusal, Result, ensure};
use crate::service::Service;
use crate::{describe, guard, infer};

/// Before a message: whether it is compressed, and its length.
const PREFIX: usize = 5;
/// The limit for requests that are not for inference.
const SMALL_REQUEST: usize = 4096;
/// Clients refuse trailers of more than 8 KiB, and escaping can take 12 bytes for a character.
const MOST_CHARACTERS: usize = 600;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const PROBES: [&str; 3] = ["ServerLive", "ServerReady", "ModelReady"];
const QUESTIONS: [&str; 5] =
    ["ServerMetadata", "ModelMetadata", "ModelConfig", "ModelStatistics", "RepositoryIndex"];

#[derive(Message)]
struct ConfigResponse {
    #[prost(message, required, tag = "1")]
    config: ModelConfig,
}

pub(crate) async fn answer(
    service: &Service,
    head: &Parts,
    body: &mut Incoming,
) -> Response<Reply> {
    let (mut response, mut status) = (Response::new(Reply::default()), HeaderMap::new());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    match call(service, head, body).await {
        Ok(message) => {
            status.insert("grpc-status", HeaderValue::from_static("0"));
            *response.body_mut() = Reply { data: Some(message), trailers: Some(status) };
        }
        Err(refusal) => {
            let message: String = refusal.message.chars().take(MOST_CHARACTERS).collect();
            let message = utf8_percent_encode(&message, ESCAPED).to_string().try_into();
            status.insert("grpc-status", refusal.grpc_code().into());
            _ = message.map(|message| status.insert("grpc-message", message));
            response.headers_mut().extend(status);
        }
    }
    response
}

async fn call(service: &Service, head: &Parts, body: &mut Incoming) -> Result<Bytes> {
    let method = head.uri.path().strip_prefix("/inference.GRPCInferenceService/").unwrap_or("");
    guard::check(&service.options.access, head, PROBES.contains(&method))?;
    let (budget, most) = match method {
        "ModelInfer" => (&service.budget, service.options.max_body),
        _ if PROBES.contains(&method) || QUESTIONS.contains(&method) => {
            (&service.small_budget, SMALL_REQUEST)
        }
        _ => {
            let why = format!("the method {} is not supported", head.uri.path());
            return Err(Refusal::new(StatusCode::NOT_IMPLEMENTED, why));
        }
    };
    let mut charge = budget.admit()?;
    let frame = body::read(body, &mut charge, most, service.options.idle_timeout).await?;
    let encoding = head.headers.get("grpc-encoding").cloned();
    let effort = if frame.first() == Some(&1) { most } else { 0 };
    let (message, charge) =
        infer::convert(effort, move || open(frame, encoding, most, charge)).await?;
    let (name, version) = messages::address(&message).or_else(|error| match method {
        // Its second field is no string.
        "RepositoryIndex" => Ok(("", "")),
        _ => Err(error),
    })?;
    let model = || service.deployment().model(name, version).cloned();
    match method {
        // A lone `bool` is a message with that as its first field.
        "ServerLive" => framed(&true),
        "ServerReady" => framed(&service.is_ready(None).await),
        "ModelReady" => framed(&service.is_ready(Some((name, version))).await),
        "ServerMetadata" => framed(&describe::server()),
        "ModelMetadata" => framed(&describe::model(&*model()?)),
        "ModelConfig" => framed(&ConfigResponse { config: describe::config(&*model()?) }),
        "ModelStatistics" => framed(&describe::statistics(&service.deployment(), name, version)?),
        "RepositoryIndex" => framed(&describe::index(&service.deployment()).await),
        _ => {
            let (model, size, timeout) = (model()?, message.len(), timeout(head)?);
            let decode = move |model: &_| {
                let mut job = messages::decode((model, most), &message)?;
                job.limit_time(timeout);
                Ok(job)
            };
            Ok(infer::run(service, model, (size, charge), decode, messages::encode).await?.0)
        }
    }
}

/// The one message in a request's body.
pub(crate) fn open(
    frame: Vec<u8>,
    encoding: Option<HeaderValue>,
    most: usize,
    mut charge: Charge,
) -> Result<(Bytes, Charge)> {
    let (&[is_compressed, ref len @ ..], rest) =
        frame.split_first_chunk::<PREFIX>().ok_or_else(wire::malformed)?;
    ensure!(
        u32::from_be_bytes(*len) as usize == rest.len(),
        "the body must be exactly one message"
    );
    let message = match (is_compressed, encoding) {
        (0, _) => Bytes::from(frame).slice(PREFIX..),
        (1, Some(encoding)) => body::decompress(encoding.as_bytes(), rest, most)?.into(),
        _ => return Err(wire::malformed()),
    };
    charge.grow_to(message.len()).map(|()| (message, charge))
}

/// Zero if there is none.
fn timeout(head: &Parts) -> Result<Duration> {
    let read = |text: &str| {
        let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
        let units = [
            ("n", 1),
            ("u", 1000),
            ("m", 1_000_000),
            ("S", 1_000_000_000),
            ("M", 60_000_000_000),
            ("H", 3_600_000_000_000),
        ];
        let unit = Duration::from_nanos(units.iter().find(|it| it.0 == unit)?.1);
        Some((unit * number.parse().ok()?).max(Duration::from_nanos(1)))
    };
    let Some(value) = head.headers.get("grpc-timeout") else { return Ok(Duration::ZERO) };
    value.to_str().ok().and_then(read).ok_or_else(|| Refusal::invalid("grpc-timeout is malformed"))
}

fn framed(message: &impl Message) -> Result<Bytes> {
    seal([vec![0; PREFIX], message.encode_to_vec()].concat()).map(Bytes::from)
}

/// Writes the length of a message into the room before it.
fn seal(mut frame: Vec<u8>) -> Result<Vec<u8>> {
    let len = i32::try_from(frame.len() - PREFIX);
    let len = len.map_err(|_| {
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "the response is over gRPC's 2 GiB")
    })?;
    frame[1..PREFIX].copy_from_slice(&len.to_be_bytes());
    Ok(frame)
}
