//! Bytes as text: UTF-8, or UTF-16 after a byte order mark.

use encoding_rs::{Decoder, DecoderResult, UTF_8};

use crate::base::{Error, Result, ensure};
use crate::tensor::memory::out_of_memory;

pub(super) fn decode(bytes: &[u8]) -> Result<String> {
    let mut text = String::new();
    match decode_more(
        &mut UTF_8.new_decoder(),
        &mut &*bytes,
        true,
        &mut text,
        ("save the file as UTF-8", None),
    ) {
        Ok(()) => Ok(text),
        Err(error) => Err(error.context(line_at(&text, text.len()))),
    }
}

/// Appends the next bytes to `text`, up to the first that is not text. `advice` is for that error,
/// and `stand_in` takes the place of what is wrong, so that the rest of `bytes` can follow.
pub(super) fn decode_more(
    decoder: &mut Decoder,
    bytes: &mut &[u8],
    is_last: bool,
    text: &mut String,
    (advice, stand_in): (&str, Option<&str>),
) -> Result<()> {
    let start = text.len();
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    text.try_reserve(room.unwrap_or(usize::MAX)).map_err(out_of_memory)?;
    let (result, read) = decoder.decode_to_string_without_replacement(bytes, text, is_last);
    *bytes = &bytes[read..];
    text.extend(stand_in.filter(|_| result != DecoderResult::InputEmpty));
    // Binary data, or UTF-16 without its mark, can happen to be valid UTF-8.
    if let Some(offset) = text[start..].find('\0') {
        match stand_in {
            Some(mark) => *text = text.replace('\0', mark),
            None => text.truncate(start + offset),
        }
        return Err(Error::invalid(
            "a NUL character is not text; if the file is UTF-16, save it as UTF-8",
        ));
    }
    let encoding = decoder.encoding().name();
    ensure!(result == DecoderResult::InputEmpty, "not valid {encoding} text; {advice}");
    Ok(())
}

/// Names the line that holds a byte, such as `line 3`.
pub(super) fn line_at(text: &str, offset: usize) -> String {
    format!("line {}", 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::testing::assert_refused;

    #[test]
    fn a_byte_order_mark_picks_the_encoding() {
        for bytes in
            [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"]
        {
            assert_eq!(decode(bytes).unwrap(), "é");
        }
    }

    #[test]
    fn what_is_not_text_is_named_by_line() {
        assert_refused(decode(b"one\ncaf\xe9\nthree"), "line 2: not valid UTF-8");
        assert_refused(decode(b"\xff\xfea\0\n\0b"), "line 2: not valid UTF-16LE");
        assert_refused(decode(b"a\0b\0"), "line 1: a NUL character");
    }
}
