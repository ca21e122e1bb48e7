//! Reading a request for inference from JSON, and from the raw tensors that may follow it.
//!
//! No list is built whose length the client chooses freely, and elements go straight into their tensor.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{self, DeserializeSeed, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::deployment::Model;
use crate::infer::{Claim, Job, unsupported};
use crate::refusal::{Refusal, Result, ensure};
use crate::values::{Element, MOST_AXES};

const MOST_TENSORS: usize = 4096;

#[derive(Deserialize)]
#[serde(expecting = "an object with `inputs`")]
struct Request<'r> {
    id: Option<String>,
    #[serde(borrow)]
    parameters: Option<Parameters<'r>>,
    #[serde(borrow)]
    inputs: List<Input<'r>, MOST_TENSORS>,
    #[serde(borrow)]
    outputs: Option<List<Output<'r>, MOST_TENSORS>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name`, `datatype`, `shape` and `data`")]
struct Input<'r> {
    #[serde(borrow)]
    name: Cow<'r, str>,
    #[serde(borrow)]
    datatype: Cow<'r, str>,
    shape: List<i64, MOST_AXES>,
    #[serde(borrow)]
    parameters: Option<Parameters<'r>>,
    #[serde(borrow)]
    data: Option<&'r RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `name`")]
struct Output<'r> {
    #[serde(borrow)]
    name: Cow<'r, str>,
    #[serde(borrow)]
    parameters: Option<Parameters<'r>>,
}

/// Those of a request, an input or an output.
#[derive(Default, Deserialize)]
#[serde(expecting = "an object of parameters")]
struct Parameters<'r> {
    /// In microseconds.
    timeout: Option<u64>,
    binary_data_output: Option<bool>,
    binary_data_size: Option<usize>,
    binary_data: Option<bool>,
    classification: Option<u64>,
    #[serde(borrow)]
    sequence_id: Option<&'r RawValue>,
    shared_memory_region: Option<IgnoredAny>,
}

impl Parameters<'_> {
    fn check(given: Option<Self>) -> Result<Self> {
        match given.unwrap_or_default() {
            Self { classification: Some(1..), .. } => Err(unsupported("classification")),
            Self { shared_memory_region: Some(_), .. } => Err(unsupported("shared_memory_region")),
            Self { sequence_id: Some(id), .. } if !["0", r#""""#].contains(&id.get()) => {
                Err(unsupported("sequence_id"))
            }
            supported => Ok(supported),
        }
    }
}

/// `target` has the most bytes that a tensor may take.
pub(crate) fn decode(
    target: (&Model, usize),
    body: &[u8],
    json_length: Option<usize>,
) -> Result<Job> {
    let parts = body.split_at_checked(json_length.unwrap_or(body.len()));
    let (json, mut raw) = parts.ok_or_else(|| {
        Refusal::invalid("Inference-Header-Content-Length is longer than the body")
    })?;
    // Some editors begin a file with a byte order mark.
    let request = serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json));
    let request: Request<'_> = request.map_err(|error| {
        let line = json.split(|&byte| byte == b'\n').nth(error.line().saturating_sub(1));
        let advice = match line.and_then(|it| it.get(error.column().checked_sub(1)?)) {
            Some(b'N' | b'I') if error.is_syntax() => r#"; write "NaN" and "Infinity" as strings"#,
            _ if json.trim_ascii_start().first().is_some_and(|&it| it != b'{') => {
                "; it must be one object, in UTF-8"
            }
            _ => "",
        };
        Refusal::invalid(format_args!("the request's JSON is wrong: {error}{advice}"))
    })?;
    let general = Parameters::check(request.parameters)?;
    let mut job = Job { id: request.id.unwrap_or_default(), ..Job::default() };
    job.limit_time(Duration::from_micros(general.timeout.unwrap_or(0)));

    for Input { name, datatype, shape, parameters, data } in request.inputs.0 {
        let claim = |encoded_bytes| Claim {
            name: &name,
            datatype: &datatype,
            shape: &shape.0,
            encoded_bytes,
        };
        match (data, Parameters::check(parameters)?.binary_data_size) {
            (Some(data), None) => job.add_input(target, claim(data.get().len()), |header| {
                header.read_elements(|take| elements(data, &shape.0, take))
            })?,
            (None, Some(size)) => {
                let left = raw.len();
                ensure!(
                    size <= left,
                    "input `{name}` claims {size} bytes, but the body has {left} left"
                );
                let own = raw.split_off(..size).unwrap_or_default();
                job.add_input(target, claim(size), |header| header.read_raw(own))?;
            }
            _ => Err(Refusal::invalid(format_args!(
                "input `{name}` needs either `data` or the parameter `binary_data_size`"
            )))?,
        }
    }
    ensure!(raw.is_empty(), "the last {} bytes of the body belong to no input", raw.len());
    let is_raw = general.binary_data_output.unwrap_or(false);
    for Output { name, parameters } in request.outputs.into_iter().flat_map(|list| list.0) {
        job.add_output(
            target.0,
            &name,
            Parameters::check(parameters)?.binary_data.unwrap_or(is_raw),
        )?;
    }
    Ok(job.complete(target.0, is_raw))
}

/// A list that is refused as soon as it has too many items.
struct List<T, const MOST: usize>(Vec<T>);

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for List<T, MOST> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Items<T, const MOST: usize>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>, const MOST: usize> Visitor<'de> for Items<T, MOST> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
                let mut all = vec![];
                while let Some(item) = items.next_element()? {
                    if all.len() == MOST {
                        return Err(de::Error::custom(format_args!(
                            "a list has more than {MOST} items"
                        )));
                    }
                    all.push(item);
                }
                Ok(all)
            }
        }
        deserializer.deserialize_seq(Items::<T, MOST>(PhantomData)).map(Self)
    }
}

type Take<'t> = &'t mut dyn FnMut(Element<'_>) -> Result<()>;

/// Gives the elements of lists that are nested to any depth.
fn elements(data: &RawValue, shape: &[i64], take: Take<'_>) -> Result<()> {
    let mut walker = Walker { take, shape, count: 0, depth: 0, refusal: None };
    let walked = (&mut walker).deserialize(data);
    walked.map_err(|error| {
        walker.refusal.unwrap_or_else(|| Refusal::invalid(error).context("in `data`"))
    })
}

struct Walker<'t> {
    take: Take<'t>,
    shape: &'t [i64],
    /// The elements so far.
    count: i64,
    depth: usize,
    refusal: Option<Refusal>,
}

impl Walker<'_> {
    fn give<E: de::Error>(&mut self, element: Element<'_>) -> Result<(), E> {
        self.count += 1;
        (self.take)(element).map_err(|refusal| E::custom(&self.refusal.insert(refusal).message))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Walker<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Walker<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, a string, a boolean or a list of those")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let before = self.count;
        self.depth += 1;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.depth -= 1;
        // An inner list holds some last axes whole. Otherwise the shape is probably turned around.
        let (len, shape) = (self.count - before, self.shape);
        let size = |from| shape[from..].iter().fold(1_i64, |all, &size| all.saturating_mul(size));
        if self.depth == 0 || (0..=shape.len()).any(|from| size(from) == len) {
            return Ok(());
        }
        let why = format_args!(
            "a list in `data` has {len} elements, which does not fit the shape {shape:?}"
        );
        Err(de::Error::custom(&self.refusal.insert(Refusal::invalid(why)).message))
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        let why = format_args!("element {} is null", self.count);
        Err(E::custom(&self.refusal.insert(Refusal::invalid(why)).message))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.give(Element::Bool(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.give(Element::Integer(value.into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.give(Element::Integer(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.give(Element::Float(value))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
        self.give(Element::Text(value.as_bytes()))
    }
}
