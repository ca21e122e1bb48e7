//! Walking the fields of a protobuf message in place.
//!
//! A generated decoder builds every repeated field first, so two bytes of a request could take hundreds.

use prost::encoding::decode_varint;

use crate::refusal::{Refusal, Result};

#[derive(Clone, Copy)]
pub(super) enum Value<'m> {
    Varint(u64),
    /// A string, a message, or packed numbers.
    Bytes(&'m [u8]),
    /// A float of 4 or 8 bytes.
    Fixed(&'m [u8]),
}

pub(super) fn malformed() -> Refusal {
    Refusal::invalid("the message is not valid protobuf for this method")
}

fn varint(rest: &mut &[u8]) -> Result<u64> {
    decode_varint(rest).map_err(|_| malformed())
}

/// Calls `visit` with each field's number and value.
pub(super) fn walk<'m>(
    mut rest: &'m [u8],
    mut visit: impl FnMut(u64, Value<'m>) -> Result<()>,
) -> Result<()> {
    let take = |rest: &mut &'m [u8], len: u64| rest.split_off(..len as usize).ok_or_else(malformed);
    while !rest.is_empty() {
        let key = varint(&mut rest)?;
        let value = match key & 7 {
            0 => Value::Varint(varint(&mut rest)?),
            1 => Value::Fixed(take(&mut rest, 8)?),
            2 => Value::Bytes(varint(&mut rest).and_then(|len| take(&mut rest, len))?),
            5 => Value::Fixed(take(&mut rest, 4)?),
            _ => return Err(malformed()),
        };
        visit(key >> 3, value)?;
    }
    Ok(())
}

impl<'m> Value<'m> {
    pub(super) fn bytes(self) -> Result<&'m [u8]> {
        if let Self::Bytes(bytes) = self { Ok(bytes) } else { Err(malformed()) }
    }

    pub(super) fn text(self) -> Result<&'m str> {
        str::from_utf8(self.bytes()?).map_err(|_| malformed())
    }

    /// Gives one integer, or each of those that are packed.
    pub(super) fn each_varint(self, mut take: impl FnMut(u64) -> Result<()>) -> Result<()> {
        if let Self::Varint(number) = self {
            return take(number);
        }
        let mut rest = self.bytes()?;
        while !rest.is_empty() {
            take(varint(&mut rest)?)?;
        }
        Ok(())
    }

    /// The same for floats.
    pub(super) fn each_fixed<const SIZE: usize>(
        self,
        take: impl FnMut([u8; SIZE]) -> Result<()>,
    ) -> Result<()> {
        let (Self::Fixed(bytes) | Self::Bytes(bytes)) = self else { return Err(malformed()) };
        let (floats, []) = bytes.as_chunks() else { return Err(malformed()) };
        floats.iter().copied().try_for_each(take)
    }
}
