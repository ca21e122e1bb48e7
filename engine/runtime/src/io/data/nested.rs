//! Maps and sequences, from JSON and from columns.

use std::borrow::Cow;

use super::columns::alike;
use super::field::Field;
use super::{excerpt, json, value};
use crate::base::{Error, Result, ensure};
use crate::graph::Input;
use crate::tensor::memory::Storage;
use crate::tensor::{DType, Tensor, outside_pools};

/// Reads the JSON for an input that is not a plain tensor.
pub(in crate::io) fn read(text: &str, input: &Input) -> Result<Tensor> {
    if input.is_optional() && text.trim() == "null" {
        return Ok(Tensor::none());
    }
    if input.dtype() == DType::Sequence {
        let item = input.part(input.item_types());
        let read = |(index, text): (usize, &str)| {
            read(text, &item).map_err(|error| error.context(format_args!("item {index}")))
        };
        let items = json::list(text)?.into_iter().enumerate().map(read);
        return Tensor::sequence(items.collect::<Result<_>>()?);
    }
    let mut field = Field::new(input);
    match field.map() {
        Some(map) => map.push_object(text)?,
        None => {
            ensure!(!input.dtype().is_container(), "the input does not declare what it holds");
            let shape = json::push(&mut field, text)?;
            field.set_shape(&shape);
        }
    }
    field.tensor(&outside_pools)
}

/// A map, while it is read.
pub(super) struct Entries {
    /// The name of its input.
    name: String,
    keys: Field,
    pub(super) values: Field,
    len: usize,
}

impl Entries {
    pub(super) fn of(input: &Input) -> Option<Self> {
        let (DType::Map, &[key, value]) = (input.dtype(), input.item_types()) else { return None };
        let [keys, values] = [key, value].map(|dtype| Field::new(&input.part(&[dtype])));
        Some(Self { name: input.name().into(), keys, values, len: 0 })
    }

    pub(super) fn clear(&mut self) {
        self.keys.clear();
        self.values.clear();
        self.len = 0;
    }

    /// Whether the only column that it reads holds all of the map, and not one value.
    pub(super) fn is_whole(&self, column: &str, text: &str) -> bool {
        text.trim_start().starts_with('{') || alike(column, &self.name)
    }

    /// Starts an entry, whose value must follow.
    pub(super) fn push_key(&mut self, key: &str) -> Result<()> {
        self.len += 1;
        value::push(&mut self.keys, key).map_err(|error| error.context("as a map's key"))
    }

    /// Adds an entry whose value is JSON.
    pub(super) fn push(&mut self, key: &str, value: &str) -> Result<()> {
        self.push_key(key)?;
        let shape = json::push(&mut self.values, value)?;
        ensure!(shape.is_empty(), "a map's value cannot be a list");
        Ok(())
    }

    /// Adds the members of a JSON object.
    pub(super) fn push_object(&mut self, text: &str) -> Result<()> {
        let mut members = Vec::new();
        json::members(text, &mut members)?;
        members.into_iter().try_for_each(|(key, value)| {
            let key = json::unquote(&text[key])?;
            self.push(&key, &text[value]).map_err(|e| e.context(format_args!("key `{key}`")))
        })
    }

    pub(super) fn tensor(&mut self, memory: &dyn Fn(usize) -> Result<Storage>) -> Result<Tensor> {
        self.keys.set_shape(&[self.len]);
        self.values.set_shape(&[self.len]);
        let keys = self.keys.tensor(memory)?;
        check_distinct(&keys)?;
        Tensor::map(keys, self.values.tensor(memory)?)
    }
}

fn check_distinct(keys: &Tensor) -> Result<()> {
    let mut texts: Vec<Cow<'_, str>> = match keys.data::<i64>() {
        Ok(numbers) => numbers.iter().map(|number| number.to_string().into()).collect(),
        Err(_) => keys.strings()?.map(String::from_utf8_lossy).collect(),
    };
    texts.sort_unstable();
    match texts.windows(2).find(|pair| pair[0] == pair[1]) {
        None => Ok(()),
        Some(pair) => Err(Error::invalid(format_args!("key {} is there twice", excerpt(&pair[0])))),
    }
}
