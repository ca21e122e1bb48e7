//! The values of attributes.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::tensor::Tensor;

/// The value of an attribute. Integers also serve as floats, and 0 and 1 as booleans.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attr {
    /// A boolean.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A float.
    Float(f64),
    /// Text, or the content of a file.
    String(Arc<[u8]>),
    /// A tensor.
    Tensor(Tensor),
    /// A list of one of the others.
    List(Vec<Attr>),
    /// A long list from a model's file, as a vector of `i64` or `f64`. Trees have millions of numbers.
    #[doc(hidden)]
    Numbers(Tensor),
}

impl Attr {
    /// A list that is compact, and quick to clone, if it is long.
    #[cfg(feature = "onnx")]
    pub(crate) fn numbers<T: crate::tensor::Element + Into<Self>>(numbers: Vec<T>) -> Self {
        if numbers.len() > 256 { Self::Numbers(numbers.into()) } else { numbers.into() }
    }

    /// The elements of a list in either form.
    pub(crate) fn as_list(&self) -> Option<Cow<'_, [Self]>> {
        match self {
            Self::List(elements) => Some(elements.into()),
            Self::Numbers(numbers) => Some(match numbers.data() {
                Ok(ints) => ints.iter().copied().map(Self::Int).collect(),
                Err(_) => numbers.data().ok()?.iter().copied().map(Self::Float).collect(),
            }),
            _ => None,
        }
    }

    /// Like `==`, but floats go by their bits, so that -0 is not 0, and NaN is itself.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::List(a), Self::List(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_same(b))
            }
            _ => self == other,
        }
    }

    /// Values that are [the same](Self::is_same) hash alike.
    pub(crate) fn hash(&self, hasher: &mut impl Hasher) {
        match self {
            Self::Bool(bool) => bool.hash(hasher),
            Self::Int(int) => int.hash(hasher),
            Self::Float(float) => float.to_bits().hash(hasher),
            Self::String(bytes) => bytes.hash(hasher),
            Self::Tensor(tensor) | Self::Numbers(tensor) => {
                (tensor.shape(), tensor.raw().ok()).hash(hasher)
            }
            Self::List(values) => values.iter().for_each(|value| value.hash(hasher)),
        }
    }
}

/// The value as a pipeline file would spell it, with long strings and lists cut short.
impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(bool) => write!(f, "{bool}"),
            Self::Int(int) => write!(f, "{int}"),
            // Most floats were written as f32, which reads better in its own precision.
            &Self::Float(float) if f64::from(float as f32) == float => {
                write!(f, "{:?}", float as f32)
            }
            Self::Float(float) => write!(f, "{float:?}"),
            Self::String(bytes) if bytes.len() > 80 => {
                write!(f, "a string of {} bytes", bytes.len())
            }
            Self::String(bytes) => write!(f, "{:?}", String::from_utf8_lossy(bytes)),
            Self::Tensor(tensor) => write!(f, "a tensor of {tensor}"),
            Self::Numbers(numbers) => write!(f, "a list of {} values", numbers.len()),
            Self::List(values) if values.len() > 16 => {
                write!(f, "a list of {} values", values.len())
            }
            Self::List(values) => {
                write!(f, "[{}]", values.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

macro_rules! attr_from {
    ($($rust:ty => $variant:ident $convert:expr;)*) => {$(
        impl From<$rust> for Attr {
            fn from(value: $rust) -> Self {
                Self::$variant($convert(value))
            }
        }
    )*};
}

attr_from! {
    bool => Bool bool::from;
    i32 => Int i64::from;
    i64 => Int i64::from;
    f32 => Float f64::from;
    f64 => Float f64::from;
    &str => String |text: &str| text.as_bytes().into();
    String => String |text: String| text.into_bytes().into();
    &[u8] => String Arc::from;
    Tensor => Tensor Tensor::from;
}

impl<T: Into<Attr>> From<Vec<T>> for Attr {
    fn from(values: Vec<T>) -> Self {
        Self::List(values.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Attr>, const N: usize> From<[T; N]> for Attr {
    fn from(values: [T; N]) -> Self {
        Vec::from(values).into()
    }
}
