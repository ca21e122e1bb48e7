//! NumPy's `.npy`: a header that is a Python literal, and then the elements.

use std::io::{Read, Write};

use serde::Deserialize;

use super::spool::Spool;
use crate::base::{Error, Result, ensure};
use crate::io::unavailable;
use crate::tensor::{DType, Tensor, bf16, count};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const LONGEST_HEADER: usize = 10_000;
/// The types of fixed size, with their codes but for the byte order.
const TYPES: [(DType, &str); 12] = [
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::Bool, "b1"),
];

pub(super) fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

pub(super) fn read(mut bytes: &[u8]) -> Result<Tensor> {
    let (layout, _) = Layout::read(&mut bytes)?;
    layout.check_size(bytes.len() as u64)?;
    let Layout { dtype, shape, width, .. } = &layout;
    let mut data = Vec::new();
    if layout.is_fortran {
        to_row_major(bytes, shape, *width, &mut data);
    } else {
        data.extend_from_slice(bytes);
    }
    layout.to_little_endian(&mut data);
    if *dtype != DType::String {
        return Tensor::from_bytes(*dtype, shape, &data);
    }
    let strings = data.chunks_exact(*width).map(|element| {
        let mut string = Vec::new();
        layout.decode_string(element, &mut string).map(|()| string)
    });
    Tensor::from_strings(shape, &strings.collect::<Result<Vec<_>>>()?)
}

/// How an array's elements are stored.
pub(in crate::io) struct Layout {
    pub(in crate::io) dtype: DType,
    pub(in crate::io) shape: Vec<usize>,
    /// The bytes of one element, never 0.
    pub(in crate::io) width: usize,
    /// Whether the first axis varies fastest.
    pub(in crate::io) is_fortran: bool,
    is_big_endian: bool,
    is_unicode: bool,
}

impl Layout {
    /// Little-endian numbers in row-major order.
    pub(in crate::io) fn plain(dtype: DType, shape: &[usize]) -> Self {
        let (shape, width) = (shape.into(), dtype.size());
        Self { dtype, shape, width, is_fortran: false, is_big_endian: false, is_unicode: false }
    }

    /// Reads a header and no further. Also returns its length.
    pub(in crate::io) fn read(file: &mut impl Read) -> Result<(Self, u64)> {
        let mut bytes = Vec::new();
        let mut more = |count: usize| {
            let read = file.take(count as u64).read_to_end(&mut bytes).map_err(Error::invalid)?;
            Ok::<_, Error>(bytes[bytes.len() - read..].to_vec())
        };
        ensure!(recognises(&more(MAGIC.len())?), "not a .npy file");
        let length = match more(2)?[..] {
            [1, _] => more(2)?,
            [2 | 3, _] => more(4)?,
            _ => return Err(damaged()),
        };
        let length = length.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        let text = more(length.min(LONGEST_HEADER + 1))?;
        if text.len() < length || length > LONGEST_HEADER {
            return Err(damaged());
        }
        let Header { descr, fortran_order: is_fortran, shape } = Header::parse(&text)?;
        count(&shape)?;
        let (dtype, width) = element_type(&descr)?;
        let (is_big_endian, is_unicode) = (descr.starts_with('>'), descr.contains('U'));
        let layout = Self { dtype, shape, width, is_fortran, is_big_endian, is_unicode };
        Ok((layout, bytes.len() as u64))
    }

    /// Checks that the elements take `found` bytes.
    pub(in crate::io) fn check_size(&self, found: u64) -> Result<()> {
        let Self { dtype, shape, width, .. } = self;
        let needed = count(shape)? as u128 * *width as u128;
        ensure!(
            needed == found.into(),
            "{dtype} {shape:?} takes {needed} bytes, but the file has {found}"
        );
        Ok(())
    }

    pub(in crate::io) fn to_little_endian(&self, data: &mut [u8]) {
        if self.is_big_endian && (self.is_unicode || self.dtype != DType::String) {
            let unit = if self.is_unicode { 4 } else { self.width };
            data.chunks_exact_mut(unit).for_each(<[u8]>::reverse);
        }
    }

    /// Appends a little-endian string, without its padding, to `bytes`. Unicode becomes UTF-8.
    pub(in crate::io) fn decode_string(&self, element: &[u8], bytes: &mut Vec<u8>) -> Result<()> {
        let end = element.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        if !self.is_unicode {
            bytes.extend_from_slice(&element[..end]);
            return Ok(());
        }
        for &point in element[..end.next_multiple_of(4)].as_chunks().0 {
            let letter = char::from_u32(u32::from_le_bytes(point));
            let letter = letter.ok_or_else(|| Error::invalid("a string is not valid Unicode"))?;
            bytes.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes());
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    /// The literals that a plain array's header holds are JSON, but for their spelling.
    fn parse(text: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(text).replace(char::is_whitespace, "");
        if text.contains('[') {
            return Err(Error::unsupported("structured arrays are not supported; save one field"));
        }
        // Python 2 wrote `L` after large sizes.
        let spellings = [
            ("'", "\""),
            ("True", "true"),
            ("False", "false"),
            ("L,", ","),
            ("L)", ")"),
            (",)", ")"),
            (",}", "}"),
            ("(", "["),
            (")", "]"),
        ];
        let json = spellings.iter().fold(text, |text, (python, json)| text.replace(python, json));
        serde_json::from_str(&json).map_err(|_| damaged())
    }
}

fn damaged() -> Error {
    Error::invalid("the .npy header is damaged or cut short")
}

/// The type and the bytes of one element. Every byte order but `>` is this machine's.
fn element_type(descr: &str) -> Result<(DType, usize)> {
    let code = descr.strip_prefix(['<', '>', '=', '|']).unwrap_or(descr);
    let strings = |length: &str, unit: usize| {
        let width = length.parse::<usize>().ok().and_then(|length| length.checked_mul(unit));
        Ok((DType::String, width.filter(|&width| width > 0).ok_or_else(damaged)?))
    };
    match code.split_at_checked(1) {
        Some(("S" | "a", length)) => strings(length, 1),
        Some(("U", length)) => strings(length, 4),
        Some(("O", _)) => Err(Error::unsupported(
            "arrays of Python objects are not supported; convert it first, as with astype(str)",
        )),
        _ => {
            let known = TYPES.iter().find(|(_, known)| *known == code);
            known.map(|&(dtype, _)| (dtype, dtype.size())).ok_or_else(|| {
                Error::unsupported(format_args!("NumPy's type `{descr}` is not supported"))
            })
        }
    }
}

/// Puts elements of `width` bytes whose first axis varies fastest into `ordered`.
pub(in crate::io) fn to_row_major(
    data: &[u8],
    shape: &[usize],
    width: usize,
    ordered: &mut Vec<u8>,
) {
    ordered.clear();
    for mut index in 0..data.len() / width {
        let mut source = 0;
        for size in shape.iter().rev() {
            source = source * size + index % size;
            index /= size;
        }
        ordered.extend_from_slice(&data[source * width..][..width]);
    }
}

pub(super) fn admit(tensor: &Tensor) -> Result<()> {
    ensure!(
        !tensor.strings().is_ok_and(|mut strings| strings.any(|string| string.ends_with(b"\0"))),
        "a string ends in a NUL byte, which NumPy would drop"
    );
    Ok(())
}

pub(super) fn write(file: &mut impl Write, array: Spool) -> Result<()> {
    match (array.dtype, TYPES.iter().find(|(dtype, _)| *dtype == array.dtype)) {
        (_, Some((_, code))) => {
            write_header(file, code, &array.shape)?;
            array.copy_to(file)
        }
        (DType::BF16, _) => {
            write_header(file, "f4", &array.shape)?;
            array.convert_to(file, |element, wide| {
                wide.extend(bf16::from_le_bytes([element[0], element[1]]).to_f32().to_le_bytes());
            })
        }
        (DType::String, _) => write_strings(file, array),
        (dtype, _) => Err(Error::unsupported(format_args!("NumPy has no {dtype}"))),
    }
}

/// Writes text if every string is text, and bytes otherwise.
fn write_strings(file: &mut impl Write, array: Spool) -> Result<()> {
    let is_text = array.most_letters.is_some();
    let length = array.most_letters.unwrap_or(array.most_bytes).max(1);
    let (kind, width) = if is_text { ('U', 4 * length) } else { ('S', length) };
    write_header(file, &format!("{kind}{length}"), &array.shape)?;
    array.convert_to(file, |string, padded| {
        let end = padded.len() + width;
        match str::from_utf8(string) {
            Ok(text) if is_text => {
                padded.extend(text.chars().flat_map(|c| u32::from(c).to_le_bytes()))
            }
            _ => padded.extend_from_slice(string),
        }
        padded.resize(end, 0);
    })
}

fn write_header(file: &mut impl Write, code: &str, shape: &[usize]) -> Result<()> {
    const START: usize = MAGIC.len() + 4;
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // NumPy starts the elements at a multiple of 64 bytes.
    let length = (START + text.len() + 1).next_multiple_of(64) - START;
    let text = format!("{text:0$}\n", length - 1);
    let header = [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), text.as_bytes()].concat();
    file.write_all(&header).map_err(unavailable)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::testing::{assert_refused, assert_survives_damage, npy};

    #[test]
    fn fortran_order_and_big_endian_are_undone() {
        let data = [0_i16, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11].map(i16::to_be_bytes).concat();
        let tensor = read(&npy("'>i2'", "True", "(2, 3, 2)", &data)).unwrap();
        assert_eq!(tensor, Tensor::new(&[2, 3, 2], (0..12_i16).collect()).unwrap());
    }

    #[test]
    fn every_spelling_of_this_machine_s_byte_order_is_read() {
        for (descr, shape) in [("'=f4'", "(1,)"), ("'f4'", "(1L,)"), ("\"|f4\"", "( 1, )")] {
            let tensor = read(&npy(descr, "False", shape, &1.5_f32.to_le_bytes()));
            assert_eq!(tensor.unwrap(), vec![1.5_f32].into());
        }
    }

    #[test]
    fn strings_lose_only_their_padding() {
        let data = [0xe9, 0x1f600, 0x61, 0].map(u32::to_be_bytes).concat();
        let tensor = read(&npy("'>U2'", "False", "(2,)", &data)).unwrap();
        assert_eq!(tensor, Tensor::from_strings(&[2], &["é😀", "a"]).unwrap());
        let tensor = read(&npy("'|S4'", "False", "()", b"\xff\0a\0")).unwrap();
        assert_eq!(tensor, Tensor::from_strings(&[], &[b"\xff\0a"]).unwrap());
    }

    #[test]
    fn what_cannot_be_read_is_named() {
        let nested = "(".repeat(4000);
        for (descr, shape, expected) in [
            ("'|O'", "(1,)", "Python objects"),
            ("'<c8'", "(1,)", "type `<c8`"),
            ("[('a', '<i4')]", "(1,)", "structured"),
            ("'<U1'", "(1,)", "not valid Unicode"),
            ("'<i2'", "(1,)", "takes 2 bytes, but the file has 4"),
            ("'<f4'", "(1000000000000,)", "takes 4000000000000 bytes"),
            ("'<f4'", "(4294967296, 4294967296, 0)", "too many elements"),
            ("'<U0'", "(1000000000000,)", "damaged"),
            ("'<U9999999999999999999'", "(1,)", "damaged"),
            ("'<f4'", "(-1,)", "damaged"),
            ("'<f4'", &nested, "damaged"),
        ] {
            assert_refused(read(&npy(descr, "False", shape, &[0xff; 4])), expected);
        }
    }

    #[test]
    fn damage_is_survived() {
        assert_survives_damage(&npy("'>U1'", "True", "(2, 1)", b"\0\0\0a\0\0\0b"), read);
    }
}
