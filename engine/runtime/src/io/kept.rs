//! Columns that go from a data set to the output, past the graph.

use std::fmt::{self, Write};
use std::sync::Arc;

use crate::base::{Result, ensure};
use crate::tensor::{DType, Tensor, outside_pools};

/// What elements stand for, where a tensor's type does not say.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "parquet"), expect(dead_code, reason = "only Parquet has most of them"))]
pub(super) enum Meaning {
    Plain,
    /// Strings that are no text.
    Binary,
    /// Strings that each hold one JSON value.
    Json,
    /// Days since 1970.
    Date,
    /// Parts of a second, with so many decimal `digits`, since midnight.
    Time {
        digits: u32,
        is_utc: bool,
    },
    /// The same since 1970.
    Timestamp {
        digits: u32,
        is_utc: bool,
    },
    /// Strings of 16 bytes, which are big-endian integers.
    Decimal {
        precision: i32,
        scale: i32,
    },
    /// Strings of 16 bytes.
    Uuid,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Column {
    pub(super) name: Arc<str>,
    /// `None` if only nulls have been seen. With a plain meaning, single plain values may follow.
    pub(super) dtype: DType,
    pub(super) meaning: Meaning,
    /// That of one value, as far as all share it.
    pub(super) shape: Vec<Option<usize>>,
}

impl Column {
    /// One with a single plain element in each record.
    pub(super) fn new(name: &str, dtype: DType) -> Self {
        Self { name: name.into(), dtype, meaning: Meaning::Plain, shape: vec![] }
    }

    /// Whether its values can go into a column like `other`.
    pub(super) fn fits(&self, other: &Self) -> bool {
        let is_simple = other.meaning == Meaning::Plain && other.shape.is_empty();
        self == other || self.dtype == DType::None && (self.meaning != Meaning::Plain || is_simple)
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.meaning {
            Meaning::Plain => write!(f, "{}", self.dtype)?,
            meaning => f.write_str(&format!("{meaning:?}").to_lowercase())?,
        }
        let size = |size: &Option<usize>| size.map_or(String::new(), |it| it.to_string());
        self.shape.iter().try_for_each(|it| write!(f, "[{}]", size(it)))
    }
}

/// A column's value for each of some records. A null is [none](Tensor::none).
pub(super) struct Kept<'a> {
    pub(super) column: &'a Column,
    pub(super) values: Vec<&'a Tensor>,
}

impl Kept<'_> {
    /// All as one tensor, for a format that has neither nulls nor meanings.
    pub(super) fn stacked(&self) -> Result<Tensor> {
        let name = &self.column.name;
        for value in &self.values {
            let advice = "write .parquet or .jsonl";
            ensure!(value.dtype() != DType::None, "`{name}` has a null; {advice}");
            ensure!(value.shape() == self.values[0].shape(), "`{name}` varies in shape; {advice}");
        }
        let all = Tensor::stack(self.values.iter().copied(), outside_pools)?;
        self.column.meaning.spell(&all).map_err(|error| error.context(format_args!("`{name}`")))
    }
}

impl Meaning {
    /// Plain elements as they are, and others as text: ISO 8601, decimal digits or hexadecimal ones.
    pub(super) fn spell(self, tensor: &Tensor) -> Result<Tensor> {
        let texts: Vec<_> = match (self, tensor.dtype()) {
            (Self::Plain | Self::Json, _) | (_, DType::None) => return Ok(tensor.clone()),
            (_, DType::String) => tensor.strings()?.map(|it| self.spell_bytes(it)).collect(),
            (_, DType::I32) => {
                tensor.data::<i32>()?.iter().map(|&it| self.spell_time(it.into())).collect()
            }
            _ => tensor.data()?.iter().map(|&it| self.spell_time(it)).collect(),
        };
        Tensor::from_strings(tensor.shape(), &texts)
    }

    pub(super) fn spell_bytes(self, bytes: &[u8]) -> String {
        if let (Self::Decimal { scale, .. }, Ok(bytes)) = (self, bytes.try_into()) {
            let (value, scale) = (i128::from_be_bytes(bytes), scale.max(0) as usize);
            let mut text = format!("{:01$}", value.unsigned_abs(), scale + 1);
            (scale > 0).then(|| text.insert(text.len() - scale, '.'));
            return if value < 0 { format!("-{text}") } else { text };
        }
        bytes.iter().enumerate().fold(String::new(), |mut text, (at, byte)| {
            let starts_group = self == Self::Uuid && matches!(at, 4 | 6 | 8 | 10);
            _ = write!(text, "{}{byte:02x}", if starts_group { "-" } else { "" });
            text
        })
    }

    /// One that no calendar has, such as DuckDB's infinity, stays a number.
    fn spell_time(self, count: i64) -> String {
        #[cfg(feature = "parquet")]
        if let Some(text) = super::parquet::iso_8601(self, count) {
            return text;
        }
        count.to_string()
    }
}
