//! A request that suits a graph, and the curl command that sends it.

use std::net::{Ipv4Addr, Ipv6Addr};

use opweave::{DType, Dim, Input};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::deployment::Model;
use crate::{Access, Deployment, Options, values};

/// A longer request is fetched from the server, and not spelled out in the command.
const SHORT_BYTES: usize = 400;
/// An input of more elements is given none, so that the server's answer to the example says what it takes.
const MOST_ELEMENTS: usize = 1 << 22;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Open sizes are 1, but for the height and width of what looks like a picture.
fn shape(input: &Input) -> Vec<usize> {
    let dims = input.shape().unwrap_or(&[Dim::Any]);
    let is_picture = dims.len() == 4
        && dims[1..].iter().filter(|it| matches!(it, Dim::Fixed(1 | 3))).count() == 1
        && dims[1..].iter().filter(|it| matches!(it, Dim::Fixed(_))).count() == 1;
    let size = |(axis, dim): (usize, &Dim)| match *dim {
        Dim::Fixed(size) => size,
        _ if is_picture && axis > 0 => 224,
        _ => 1,
    };
    dims.iter().enumerate().map(size).collect()
}

pub(crate) fn request(model: &Model) -> String {
    let input = |input: &Input| {
        let element = match input.dtype() {
            DType::String => r#""Some text""#,
            DType::Bool => "true",
            _ => "1",
        };
        let (name, shape) = (serde_json::Value::from(input.name()), shape(input));
        let len = shape.iter().try_fold(1_usize, |all, &size| all.checked_mul(size));
        let data = vec![element; len.filter(|&len| len <= MOST_ELEMENTS).unwrap_or(0)].join(",");
        let datatype = values::name_of(input.dtype()).unwrap_or_default();
        format!(
            r#"{{"name": {name}, "datatype": "{datatype}", "shape": {shape:?}, "data": [{data}]}}"#
        )
    };
    let inputs = model.predictor().inputs().iter().filter(|input| !input.is_optional());
    format!(r#"{{"inputs": [{}]}}"#, inputs.map(input).collect::<Vec<_>>().join(", "))
}

pub(crate) fn greeting(options: &Options, deployment: &Deployment) -> String {
    let mut address = options.address;
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    let curl = match options.access {
        Access::Token(_) => r#"curl -sS -H "Authorization: Bearer $OPWEAVE_TOKEN""#,
        _ => "curl -sS",
    };
    let command = |model: &Model| {
        let url =
            format!("http://{address}/v2/models/{}", utf8_percent_encode(&model.name, ESCAPED));
        match request(model) {
            // JSON has no other place for a quote than in a string, where it can be escaped.
            short if short.len() <= SHORT_BYTES && short.is_ascii() => {
                format!("{curl} '{url}/infer' -d '{}'\n", short.replace('\'', r"\u0027"))
            }
            _ => format!("{curl} '{url}/example' | {curl} '{url}/infer' --data-binary @-\n"),
        }
    };
    let commands: String = deployment.models.iter().map(|model| command(model)).collect();
    format!("Serving REST and gRPC on {}. Try:\n{commands}", options.address)
}
