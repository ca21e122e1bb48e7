//! Attributes through serde: which kind a Rust type asks for, and reading a value as that type.

use std::cell::Cell;

use opweave_abi as abi;
use serde_core::de::value::{Error, SeqDeserializer};
use serde_core::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde_core::forward_to_deserialize_any;

/// Deserializes a value.
///
/// # Safety
/// `value` must point at what its kind and count say.
pub(crate) unsafe fn read<T: DeserializeOwned>(value: &abi::AttrValue) -> Result<T, Error> {
    // SAFETY: the caller's promise.
    let mut elements: Vec<_> = unsafe {
        let ints = || abi::slice(value.data.cast::<i64>(), value.count).iter();
        let floats = || abi::slice(value.data.cast::<f64>(), value.count).iter();
        let strings = || abi::slice(value.data.cast::<abi::Str>(), value.count).iter();
        match value.kind & !abi::ATTR_LIST {
            abi::ATTR_NONE => vec![],
            abi::ATTR_INT => ints().map(|&int| Reader::Int(int)).collect(),
            abi::ATTR_BOOL => ints().map(|&int| Reader::Bool(int != 0)).collect(),
            abi::ATTR_FLOAT => floats().map(|&float| Reader::Float(float)).collect(),
            abi::ATTR_STRING => strings().map(|string| Reader::String(string.as_bytes())).collect(),
            _ => return Err(Error::custom("a tensor is read with `tensor_attr`")),
        }
    };
    T::deserialize(match value.kind & abi::ATTR_LIST {
        0 => elements.pop().unwrap_or(Reader::None),
        _ => Reader::List(elements),
    })
}

enum Reader<'a> {
    None,
    Int(i64),
    Bool(bool),
    Float(f64),
    String(&'a [u8]),
    List(Vec<Reader<'a>>),
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::None => Err(Error::custom("it is not set")),
            Self::Int(int) => visitor.visit_i64(int),
            Self::Bool(bool) => visitor.visit_bool(bool),
            Self::Float(float) => visitor.visit_f64(float),
            Self::String(bytes) => match str::from_utf8(bytes) {
                Ok(text) => visitor.visit_str(text),
                Err(_) => visitor.visit_bytes(bytes),
            },
            Self::List(list) => SeqDeserializer::new(list.into_iter()).deserialize_any(visitor),
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Float(float) if float.is_finite() && (float as f32).is_infinite() => {
                Err(Error::custom(format_args!("{float:e} does not fit f32")))
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::None => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self {
            Self::String(name) => {
                visitor.visit_enum(String::from_utf8_lossy(name).into_deserializer())
            }
            _ => self.deserialize_any(visitor),
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_> for Reader<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Finds what `T` deserializes from.
pub(crate) fn kind_of<T: DeserializeOwned>() -> Probed {
    let probe = Probe::default();
    let _ = T::deserialize(&probe); // stops with an error at the first element
    Probed { kind: probe.kind.get(), optional: probe.optional.get(), is_bytes: probe.bytes.get() }
}

/// What a Rust type asks for.
pub(crate) struct Probed {
    /// `None` if the type has no counterpart.
    pub(crate) kind: Option<u32>,
    pub(crate) optional: bool,
    pub(crate) is_bytes: bool,
}

/// A deserializer without data, which notes what it is asked for.
#[derive(Default)]
struct Probe {
    kind: Cell<Option<u32>>,
    optional: Cell<bool>,
    list: Cell<bool>,
    bytes: Cell<bool>,
}

impl Probe {
    fn stop<T>(&self, kind: Option<u32>) -> Result<T, Error> {
        self.kind.set(kind.map(|kind| if self.list.get() { kind | abi::ATTR_LIST } else { kind }));
        Err(Error::custom("probed"))
    }
}

macro_rules! probe_as {
    ($($kind:ident: $($method:ident)*;)*) => {$($(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
            self.stop(Some(abi::$kind))
        }
    )*)*};
}

impl<'de> Deserializer<'de> for &Probe {
    type Error = Error;

    probe_as! {
        ATTR_BOOL: deserialize_bool;
        ATTR_INT: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64;
        ATTR_INT: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64;
        ATTR_FLOAT: deserialize_f32 deserialize_f64;
        ATTR_STRING: deserialize_char deserialize_str deserialize_string;
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        self.bytes.set(true);
        self.stop(Some(abi::ATTR_STRING))
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        self.stop(None)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.optional.set(!self.list.get());
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.list.replace(true) {
            return self.stop(None);
        }
        visitor.visit_seq(SeqDeserializer::new([self].into_iter()))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Error> {
        self.stop(Some(abi::ATTR_STRING))
    }

    forward_to_deserialize_any! { unit unit_struct tuple_struct map struct identifier ignored_any }
}

impl IntoDeserializer<'_> for &Probe {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::attr::Lowered;
    use crate::{AttrValue, Bytes};

    fn round_trip<T: DeserializeOwned>(value: impl Into<AttrValue>) -> Result<T, String> {
        let value = value.into();
        // SAFETY: `Lowered` points at what it says.
        unsafe { read(&Lowered::new(&value).raw) }.map_err(|error| error.to_string())
    }

    fn kind_and_option<T: DeserializeOwned>() -> (Option<u32>, bool) {
        (kind_of::<T>().kind, kind_of::<T>().optional)
    }

    #[test]
    fn a_rust_type_decides_the_kind() {
        assert_eq!(kind_and_option::<usize>(), (Some(abi::ATTR_INT), false));
        assert_eq!(kind_and_option::<Option<Bytes>>(), (Some(abi::ATTR_STRING), true));
        assert_eq!(kind_and_option::<[f32; 3]>(), (Some(abi::ATTR_FLOAT | abi::ATTR_LIST), false));
        assert_eq!(kind_of::<Vec<Vec<i64>>>().kind, None);
    }

    #[test]
    fn values_are_checked_against_the_rust_type() {
        assert_eq!(round_trip::<[u8; 2]>([1, 2]), Ok([1, 2]));
        assert_eq!(round_trip::<Option<String>>("é"), Ok(Some("é".into())));
        assert_eq!(round_trip(Bytes(vec![255])), Ok(Bytes(vec![255])));
        assert_eq!(round_trip::<f32>(1e300), Err("1e300 does not fit f32".into()));
        assert!(round_trip::<usize>(-1).unwrap_err().contains("-1"));
        assert!(round_trip::<[u8; 2]>([1, 2, 3]).unwrap_err().contains("length 3"));
    }
}
