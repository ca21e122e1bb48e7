//! Attributes that hold the content of a file.

use std::fmt;
use std::ops::Deref;

use serde_core::de::{self, Deserialize, Deserializer};

use crate::Result;

/// A string attribute that need not be text, such as the content of a file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Bytes;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string or a file")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Bytes, E> {
                Ok(Bytes(bytes.into()))
            }

            fn visit_str<E>(self, text: &str) -> Result<Bytes, E> {
                Ok(Bytes(text.into()))
            }
        }

        deserializer.deserialize_byte_buf(Visitor)
    }
}

/// A file that is parsed once for each node, as the graph is planned. It dereferences to `T`.
///
/// ```
/// use opweave_plugin::{Attributes, FromFile, In, Out, Parsed, Result, operator, testing};
///
/// struct Words(Vec<String>);
///
/// impl FromFile for Words {
///     fn from_file(content: &[u8]) -> Result<Self> {
///         Ok(Self(str::from_utf8(content)?.lines().map(String::from).collect()))
///     }
/// }
///
/// #[derive(Attributes)]
/// struct Attrs {
///     /// In a pipeline: `words = { file = "words.txt" }`.
///     words: Parsed<Words>,
/// }
///
/// #[operator(domain = "demo", pure, never_blocks)]
/// fn is_known(attrs: &Attrs, text: In<str, 1>, known: Out<bool, 1>) -> Result<()> {
///     let Words(words) = &*attrs.words;
///     for (known, text) in known.zeros([text.len()])?.iter_mut().zip(text.texts()?) {
///         *known = words.iter().any(|word| word == text);
///     }
///     Ok(())
/// }
///
/// let mut node = testing::node(is_known()).attr("words", "warp\nweft");
/// assert_eq!(node.run([["weft", "loom"].into()])?, [[true, false].into()]);
/// # Ok::<(), opweave_plugin::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Parsed<T>(pub T);

/// What a [`Parsed`] attribute can hold.
pub trait FromFile: Sized {
    /// Parses a file's content. An error refuses the graph, and names the node and the attribute.
    fn from_file(content: &[u8]) -> Result<Self>;
}

impl<T> Deref for Parsed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<'de, T: FromFile> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Bytes(content) = Bytes::deserialize(deserializer)?;
        T::from_file(&content).map(Self).map_err(de::Error::custom)
    }
}
