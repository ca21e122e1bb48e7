//! The keys of a pipeline file. They can never be taken back.

use std::fmt;
use std::marker::PhantomData;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::{self, Deserializer, Unexpected};
use toml::{Spanned, Value};

use crate::base::list;
use crate::graph::Dim;
use crate::tensor::DType;

/// A table in the file's order, whose keys know their lines.
pub(super) type Table<T> = IndexMap<Spanned<String>, T>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pipeline {
    /// Checked before the rest, which another version may spell differently.
    #[serde(rename = "version")]
    _version: de::IgnoredAny,
    #[serde(default)]
    pub(super) inputs: Table<Keyed<Input>>,
    #[serde(default)]
    pub(super) constants: Table<Keyed<Data>>,
    #[serde(default)]
    pub(super) nodes: Table<Keyed<Node>>,
    pub(super) outputs: IndexMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    pub(super) r#type: InputType,
    pub(super) shape: Option<Vec<Size>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    pub(super) op: Option<String>,
    pub(super) model: Option<String>,
    #[serde(default)]
    pub(super) inputs: Sources,
    #[serde(default)]
    pub(super) attrs: Table<Value>,
    pub(super) opset: Option<i64>,
    pub(super) outputs: Option<i64>,
    pub(super) device: Option<String>,
}

/// A constant, or a table in an attribute: either `file`, or `type`, `value` and perhaps `shape`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Data {
    pub(super) file: Option<String>,
    pub(super) r#type: Option<Type>,
    pub(super) shape: Option<Vec<usize>>,
    pub(super) value: Option<Value>,
}

/// A struct that must be written as a table. serde alone would also take an array of its fields.
pub(super) struct Keyed<T>(pub(super) T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Keyed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<T, A::Error> {
                T::deserialize(de::value::MapAccessDeserializer::new(table))
            }
        }

        deserializer.deserialize_map(Visitor(PhantomData)).map(Self)
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Type(pub(super) DType);

impl TryFrom<String> for Type {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        element_type(&name).map(Self)
    }
}

fn element_type(name: &str) -> Result<DType, String> {
    let dtype = DType::ALL.iter().chain(DType::NARROW).find(|dtype| dtype.name() == name);
    let unknown = || format!("unknown type `{name}`, expected one of {}", list(DType::ALL));
    dtype.copied().ok_or_else(unknown)
}

/// Such as `f32` or `optional sequence of map from i64 to f32`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct InputType {
    pub(super) is_optional: bool,
    /// Its own, and then its items'.
    pub(super) types: Vec<DType>,
}

impl TryFrom<String> for InputType {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let value = name.strip_prefix("optional ");
        let (is_optional, value) = (value.is_some(), value.unwrap_or(&name));
        let item = value.strip_prefix("sequence of ");
        let (mut types, item) =
            (Vec::from_iter(item.and(Some(DType::Sequence))), item.unwrap_or(value));
        match item.strip_prefix("map from ").and_then(|rest| rest.split_once(" to ")) {
            None => types.push(element_type(item)?),
            Some((key @ ("i64" | "string"), value)) => {
                types.extend([DType::Map, element_type(key)?, element_type(value)?]);
            }
            Some((key, _)) => return Err(format!("a map's keys are i64 or strings, not {key}")),
        }
        Ok(Self { is_optional, types })
    }
}

pub(super) struct Size(pub(super) Dim);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Dim;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a size, a name, or \"?\" for any size")
            }

            fn visit_i64<E: de::Error>(self, size: i64) -> Result<Dim, E> {
                let negative = |_| E::invalid_value(Unexpected::Signed(size), &self);
                usize::try_from(size).map(Dim::Fixed).map_err(negative)
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Dim, E> {
                // A number in quotes would look like a fixed size, and allow any.
                if name.is_empty() || name.parse::<i64>().is_ok() {
                    return Err(E::invalid_value(Unexpected::Str(name), &self));
                }
                Ok(name.into())
            }
        }

        deserializer.deserialize_any(Visitor).map(Self)
    }
}

/// What feeds a node: each port's name, unless they go by position, and its value.
#[derive(Default)]
pub(super) struct Sources(pub(super) Vec<(Option<String>, String)>);

impl<'de> Deserialize<'de> for Sources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Sources;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an array of values, or a table of them by port")
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, mut all: A) -> Result<Sources, A::Error> {
                let mut sources = Vec::new();
                while let Some(source) = all.next_element()? {
                    sources.push((None, source));
                }
                Ok(Sources(sources))
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut all: A) -> Result<Sources, A::Error> {
                let mut sources = Vec::new();
                while let Some((port, source)) = all.next_entry()? {
                    sources.push((Some(port), source));
                }
                Ok(Sources(sources))
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}
