//! The protocol's paths for REST.

pub(crate) mod request;
pub(crate) mod response;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{
    ALLOW, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE,
};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::json;

use crate::body::{self, Reply};
use crate::refusal::{Refusal, Result};
use crate::service::Service;
use crate::{describe, example, guard, infer, metrics};

/// Where the JSON ends in a body that has raw tensors after it.
const JSON_LENGTH: &str = "inference-header-content-length";
const JSON: &str = "application/json";

pub(crate) async fn answer(
    service: &Service,
    head: &Parts,
    body: &mut Incoming,
) -> Response<Reply> {
    route(service, head, body).await.unwrap_or_else(|Refusal { status, message }| {
        let mut response = json(status, &json!({ "error": message }));
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((RETRY_AFTER, "1")),
            StatusCode::METHOD_NOT_ALLOWED if head.method == Method::POST => Some((ALLOW, "GET")),
            StatusCode::METHOD_NOT_ALLOWED => Some((ALLOW, "POST")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, it)| (name, HeaderValue::from_static(it))));
        response
    })
}

async fn route(service: &Service, head: &Parts, body: &mut Incoming) -> Result<Response<Reply>> {
    let path: Vec<_> = head.uri.path().split('/').filter(|part| !part.is_empty()).collect();
    let is_probe = matches!(path[..], ["v2", "health", _] | ["v2", "models", _, .., "ready"]);
    guard::check(&service.options.access, head, is_probe)?;
    let takes_post =
        matches!(path[..], ["v2", "models", _, .., "infer"] | ["v2", "repository", ..]);
    let is_allowed = match head.method {
        Method::POST => takes_post,
        Method::GET | Method::HEAD => !takes_post,
        _ => false,
    };
    let unknown = || {
        let why = "there is no such path; inference is at /v2/models/NAME/infer";
        Err(Refusal::new(StatusCode::NOT_FOUND, why))
    };
    if let ["v2", "repository", "models", ..]
    | ["v2", "systemsharedmemory" | "cudasharedmemory", ..] = path[..]
    {
        let why = "loading models by request and shared memory are not supported";
        return Err(Refusal::new(StatusCode::NOT_FOUND, why));
    } else if !matches!(path[..], ["v2", ..] | ["metrics"]) {
        return unknown();
    } else if !is_allowed {
        let why = if takes_post {
            "this path takes POST"
        } else {
            "this path takes GET; inference is at /v2/models/NAME/infer"
        };
        return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, why));
    }

    let (name, version, action) = match path[..] {
        ["metrics"] => {
            return Ok(reply("text/plain; version=0.0.4; charset=utf-8", metrics::page(service)));
        }
        ["v2"] => return Ok(ok(&describe::server())),
        ["v2", "health", "live"] => return Ok(ok(&json!({ "live": true }))),
        ["v2", "health", "ready"] => return Ok(readiness(service.is_ready(None).await)),
        ["v2", "repository", "index"] => {
            return Ok(ok(&describe::index(&service.deployment()).await.models));
        }
        ["v2", "models", "stats"] => {
            return Ok(ok(&describe::statistics(&service.deployment(), "", "")?));
        }
        ["v2", "models", name, "versions", version, ref action @ ..] => (name, version, action),
        ["v2", "models", name, ref action @ ..] => (name, "", action),
        _ => return unknown(),
    };
    let name = &*percent_decode_str(name).decode_utf8_lossy();
    let model = || service.deployment().model(name, version).cloned();
    match action {
        [] => Ok(ok(&describe::model(&*model()?))),
        ["ready"] => Ok(readiness(service.is_ready(Some((name, version))).await)),
        ["config"] => Ok(ok(&describe::config(&*model()?))),
        ["stats"] => Ok(ok(&describe::statistics(&service.deployment(), name, version)?)),
        ["example"] => Ok(reply(JSON, example::request(&*model()?))),
        ["infer"] => {
            let (model, most) = (model()?, service.options.max_body);
            let mut charge = service.budget.admit()?;
            let bytes = body::read(body, &mut charge, most, service.options.idle_timeout).await?;
            let encoding =
                head.headers.get(CONTENT_ENCODING).filter(|it| *it != "identity").cloned();
            let (size, json_length) =
                (encoding.as_ref().map_or(bytes.len(), |_| most), json_length(head)?);
            let decode = move |model: &_| {
                let plain = encoding.map(|it| body::decompress(it.as_bytes(), &bytes, most));
                request::decode((model, most), &plain.unwrap_or(Ok(bytes))?, json_length)
            };
            let (bytes, json_length) =
                infer::run(service, model, (size, charge), decode, response::encode).await?;
            let mut response =
                reply(json_length.map_or(JSON, |_| "application/octet-stream"), bytes);
            json_length.map(|length| response.headers_mut().insert(JSON_LENGTH, length.into()));
            Ok(response)
        }
        _ => unknown(),
    }
}

fn json_length(head: &Parts) -> Result<Option<usize>> {
    let read = |value: &HeaderValue| {
        let length = value.to_str().ok().and_then(|text| text.parse().ok());
        length.ok_or_else(|| Refusal::invalid("Inference-Header-Content-Length must be a number"))
    };
    head.headers.get(JSON_LENGTH).map(read).transpose()
}

fn readiness(is_ready: bool) -> Response<Reply> {
    let status = if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    json(status, &json!({ "ready": is_ready }))
}

fn ok(value: &impl Serialize) -> Response<Reply> {
    json(StatusCode::OK, value)
}

fn json(status: StatusCode, value: &impl Serialize) -> Response<Reply> {
    let mut text = serde_json::to_vec(value).expect("every key is a string");
    text.push(b'\n');
    let mut response = reply(JSON, text);
    *response.status_mut() = status;
    response
}

fn reply(kind: &'static str, bytes: impl Into<Bytes>) -> Response<Reply> {
    let mut response = Response::new(Reply { data: Some(bytes.into()), trailers: None });
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
