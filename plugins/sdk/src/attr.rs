//! Declaring attributes.

use std::ffi::c_void;
use std::ptr;

use opweave_abi as abi;
use serde_core::de::DeserializeOwned;

use crate::attr_serde::{self, Probed};
use crate::{Array, Bytes, Node, Result};

/// An attribute of an operator.
#[derive(Clone, Debug)]
pub struct Attr {
    pub(crate) name: String,
    pub(crate) doc: String,
    /// `None` if the Rust type has no counterpart; registering the operator then fails.
    pub(crate) kind: Option<u32>,
    pub(crate) required: bool,
    pub(crate) is_file: bool,
    pub(crate) default: Option<AttrValue>,
}

impl Attr {
    /// An attribute that is read as `T`: a number, `bool`, `String`, [`Bytes`], an enum of plain
    /// variants that implements `Deserialize`, or a `Vec` or array of these. A node must set it
    /// unless `T` is an `Option` or it has a default.
    pub fn new<T: DeserializeOwned>(name: &str) -> Self {
        let Probed { kind, optional, is_bytes: is_file } = attr_serde::kind_of::<T>();
        let (name, doc) = (name.into(), String::new());
        Self { name, doc, kind, required: !optional, is_file, default: None }
    }

    /// An optional attribute that holds a tensor.
    pub fn tensor(name: &str) -> Self {
        Self { kind: Some(abi::ATTR_TENSOR), ..Self::new::<Option<i64>>(name) }
    }

    /// Says what it means.
    pub fn doc(self, doc: &str) -> Self {
        Self { doc: doc.into(), ..self }
    }

    /// Gives the value for a node that does not set it.
    pub fn default(self, value: impl Into<AttrValue>) -> Self {
        Self { required: false, default: Some(value.into()), ..self }
    }
}

/// A struct whose fields are an operator's attributes. [Derive](macro@crate::Attributes) it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a struct of attributes",
    label = "put `#[derive(Attributes)]` on its definition"
)]
pub trait Attributes: Sized {
    /// The declarations.
    fn declare() -> Vec<Attr>;

    /// Reads a node's values.
    fn read(node: &Node<'_>) -> Result<Self>;
}

/// A value for an attribute, made from a number, a `bool`, a string, an [`Array`], or an array or
/// `Vec` of these.
#[derive(Clone, Debug)]
pub struct AttrValue {
    pub(crate) list: bool,
    pub(crate) elements: Elements,
}

#[derive(Clone, Debug)]
pub(crate) enum Elements {
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Strings(Vec<Vec<u8>>),
    Tensors(Vec<Array>),
}

macro_rules! attr_values {
    ($($rust:ty => $variant:ident $convert:expr;)*) => {$(
        impl From<$rust> for AttrValue {
            fn from(value: $rust) -> Self {
                Self { list: false, ..vec![value].into() }
            }
        }

        impl From<Vec<$rust>> for AttrValue {
            fn from(values: Vec<$rust>) -> Self {
                let elements = Elements::$variant(values.into_iter().map($convert).collect());
                Self { list: true, elements }
            }
        }

        impl<const N: usize> From<[$rust; N]> for AttrValue {
            fn from(values: [$rust; N]) -> Self {
                Vec::from(values).into()
            }
        }
    )*};
}

attr_values! {
    bool => Ints i64::from;
    i32 => Ints i64::from;
    u32 => Ints i64::from;
    i64 => Ints i64::from;
    f32 => Floats f64::from;
    f64 => Floats f64::from;
    &str => Strings Vec::from;
    String => Strings Vec::from;
    Bytes => Strings |bytes| bytes.0;
    Array => Tensors |array| array;
}

/// A value as the ABI wants it, with the arrays that it points into.
pub(crate) struct Lowered<'a> {
    pub(crate) raw: abi::AttrValue,
    _arrays: (Vec<abi::Str>, Vec<abi::Tensor>),
    _value: &'a AttrValue,
}

impl<'a> Lowered<'a> {
    pub(crate) fn new(value: &'a AttrValue) -> Self {
        let (mut strings, mut tensors) = (Vec::new(), Vec::new());
        let (kind, count, data): (_, _, *const c_void) = match &value.elements {
            Elements::Ints(ints) => (abi::ATTR_INT, ints.len(), ints.as_ptr().cast()),
            Elements::Floats(floats) => (abi::ATTR_FLOAT, floats.len(), floats.as_ptr().cast()),
            Elements::Strings(owned) => {
                strings.extend(owned.iter().map(|string| abi::Str::new(string)));
                (abi::ATTR_STRING, strings.len(), strings.as_ptr().cast())
            }
            Elements::Tensors(owned) => {
                tensors.extend(owned.iter().map(Array::to_abi));
                (abi::ATTR_TENSOR, tensors.len(), tensors.as_ptr().cast())
            }
        };
        let kind = if value.list { kind | abi::ATTR_LIST } else { kind };
        let data = if count == 0 { ptr::null() } else { data };
        let raw = abi::AttrValue { kind, count: count as u64, data };
        Self { raw, _arrays: (strings, tensors), _value: value }
    }
}
