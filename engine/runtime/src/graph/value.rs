//! The types and shapes of a graph's inputs and outputs.

use std::fmt;

use crate::tensor::{DType, Tensor};

/// An input of a graph.
#[derive(Clone, Debug)]
pub struct Input {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Option<Vec<Dim>>,
    pub(crate) item_types: Vec<DType>,
    pub(crate) is_optional: bool,
}

impl Input {
    pub(crate) fn new(name: &str, dtype: DType, shape: Option<Vec<Dim>>) -> Self {
        Self { name: name.into(), dtype, shape, item_types: vec![], is_optional: false }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its sizes, unless it may have any rank.
    pub fn shape(&self) -> Option<&[Dim]> {
        self.shape.as_deref()
    }

    /// What a container holds: `[F32]` for a sequence of `f32`, `[String, F32]` for a map from strings
    /// to `f32`, and `[Map, I64, F32]` for a sequence of maps.
    pub fn item_types(&self) -> &[DType] {
        &self.item_types
    }

    /// Whether it also takes [none](Tensor::none), which is what a run gets that leaves it out.
    pub fn is_optional(&self) -> bool {
        self.is_optional
    }

    /// Whether a value has the declared type and shape.
    pub(crate) fn takes(&self, value: &Tensor) -> bool {
        let fits = |(dim, size): (&Dim, _)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
        let has_shape = |dims: &[Dim]| {
            dims.len() == value.shape().len() && dims.iter().zip(value.shape()).all(fits)
        };
        let has_items = || self.item_types.iter().zip(item_types(value)).all(|(&a, b)| a == b);
        value.dtype() == self.dtype && self.shape().is_none_or(has_shape) && has_items()
            || self.is_optional && value.dtype() == DType::None
    }
}

/// What a container holds, as far as it shows.
pub(crate) fn item_types(value: &Tensor) -> Vec<DType> {
    match value.dtype() {
        DType::Sequence => {
            value.part(0).map_or(vec![], |item| [vec![item.dtype()], item_types(&item)].concat())
        }
        DType::Map => (0..2).flat_map(|at| value.part(at)).map(|part| part.dtype()).collect(),
        _ => vec![],
    }
}

/// Such as `sequence of map from i64 to f32`.
pub(crate) fn container_name(dtype: DType, items: &[DType]) -> String {
    match (dtype, items) {
        (DType::Sequence, [item, rest @ ..]) => {
            format!("sequence of {}", container_name(*item, rest))
        }
        (DType::Map, [key, value]) => format!("map from {key} to {value}"),
        _ => dtype.to_string(),
    }
}

/// The type and shape, such as `f32 [batch, 3]`.
impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_optional { "optional " } else { "" })?;
        match &self.shape {
            _ if self.dtype.is_container() => {
                f.write_str(&container_name(self.dtype, &self.item_types))
            }
            Some(shape) => write!(f, "{} [{}]", self.dtype, sizes(shape)),
            None => write!(f, "{} of any shape", self.dtype),
        }
    }
}

/// What is known of an input or an output before any run.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name.
    pub name: String,
    /// Its element type, if that is known.
    pub dtype: Option<DType>,
    /// Its sizes, if its rank is known. A named one equals the inputs' size of that name.
    pub shape: Option<Vec<Dim>>,
    /// [What a container holds](Input::item_types), if the graph declares that.
    pub item_types: Vec<DType>,
    /// Whether the graph declares that it may be [none](Tensor::none).
    pub is_optional: bool,
}

impl From<&Input> for ValueInfo {
    fn from(input: &Input) -> Self {
        let Input { name, dtype, shape, item_types, is_optional } = input.clone();
        Self { name, dtype: Some(dtype), shape, item_types, is_optional }
    }
}

/// The type and shape, such as `f32 [batch, ?]`.
impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_optional { "optional " } else { "" })?;
        let name = self.dtype.map(|dtype| container_name(dtype, &self.item_types));
        f.write_str(name.as_deref().unwrap_or("unknown type"))?;
        match &self.shape {
            _ if self.dtype.is_some_and(DType::is_container) => Ok(()),
            Some(shape) => write!(f, " [{}]", sizes(shape)),
            None if self.dtype.is_some() => f.write_str(" of any shape"),
            None => Ok(()),
        }
    }
}

fn sizes(shape: &[Dim]) -> String {
    shape.iter().map(Dim::to_string).collect::<Vec<_>>().join(", ")
}

/// The size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// Any size, but the same wherever the name appears.
    Named(String),
    /// Any size.
    Any,
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Dim {
    /// A name, or `?` for any size.
    fn from(name: &str) -> Self {
        if name == "?" { Self::Any } else { Self::Named(name.into()) }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Any => f.write_str("?"),
        }
    }
}
