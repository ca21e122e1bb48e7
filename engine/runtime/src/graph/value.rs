//! The types and shapes of a graph's inputs and outputs.

use std::fmt;

use crate::tensor::DType;

/// An input of a graph.
#[derive(Clone, Debug)]
pub struct Input {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Option<Vec<Dim>>,
}

impl Input {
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
}

/// The type and shape, such as `f32 [batch, 3]`.
impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shape {
            Some(shape) => write!(f, "{} [{}]", self.dtype, sizes(shape)),
            None => write!(f, "{} of any shape", self.dtype),
        }
    }
}

/// What is known of an input or an output before any run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name.
    pub name: String,
    /// Its element type, if that is known.
    pub dtype: Option<DType>,
    /// Its sizes, if its rank is known. A named one equals the inputs' size of that name.
    pub shape: Option<Vec<Dim>>,
}

/// The type and shape, such as `f32 [batch, ?]`.
impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.dtype.map_or("unknown type", DType::name))?;
        match &self.shape {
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
