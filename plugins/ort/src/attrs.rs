//! A node's attributes, as `OrtKernelInfo` and `OrtOpAttr` give them.

use std::ffi::{CString, c_char, c_void};

use opweave_plugin::{AttrElements, AttrRef, Error, ErrorKind, Result};

use crate::info::Info;
use crate::shape::store;
use crate::status::{Text, c_string};
use crate::table::Out;
use crate::value::Value;

/// `OrtOpAttrType`. That of a list is one more.
const INT: i32 = 1;
const FLOAT: i32 = 3;
const STRING: i32 = 5;
const TENSOR: i32 = 8;

/// A copy, since a kernel may read it in any run.
pub(crate) struct Attr {
    pub(crate) name: CString,
    is_list: bool,
    elements: Elements,
}

enum Elements {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Strings(Vec<Vec<u8>>),
    Tensors(Vec<Value<'static>>),
}

impl Attr {
    pub(crate) fn new(attr: &AttrRef<'_>) -> Result<Self> {
        let elements = match &attr.elements {
            AttrElements::Ints(ints) => Elements::Ints(ints.to_vec()),
            AttrElements::Floats(all) => {
                Elements::Floats(all.iter().map(|&it| it as f32).collect())
            }
            AttrElements::Strings(all) => {
                Elements::Strings(all.iter().map(|it| it.to_vec()).collect())
            }
            AttrElements::Tensors(tensors) => {
                let copies = tensors.iter().map(|&tensor| Value::borrow(tensor)?.copy());
                Elements::Tensors(copies.collect::<Result<_>>()?)
            }
            _ => {
                return Err(Error::unsupported(format_args!(
                    "attribute `{}` is unknown",
                    attr.name
                )));
            }
        };
        Ok(Self { name: c_string(attr.name.as_bytes()), is_list: attr.is_list, elements })
    }

    fn kind(&self) -> i32 {
        match self.elements {
            Elements::Ints(_) => INT + i32::from(self.is_list),
            Elements::Floats(_) => FLOAT + i32::from(self.is_list),
            Elements::Strings(_) => STRING + i32::from(self.is_list),
            Elements::Tensors(_) => TENSOR,
        }
    }

    fn mismatch(&self, wanted: &str) -> Error {
        Error::invalid(format_args!("attribute `{}` must be {wanted}", self.name.to_string_lossy()))
    }

    pub(crate) fn strings(&self) -> &[Vec<u8>] {
        if let Elements::Strings(strings) = &self.elements { strings } else { &[] }
    }

    /// Its bytes as one of the API's kinds. Integers also serve as floats.
    fn encode(&self, kind: i32) -> Result<Vec<u8>> {
        let (is_list, element) = (kind % 2 == 0, (kind - 1) | 1);
        Ok(match (&self.elements, element) {
            _ if is_list != self.is_list => return Err(self.mismatch(kind_name(kind))),
            (Elements::Ints(none), _) if none.is_empty() => vec![],
            (Elements::Ints(all), INT) => all.iter().flat_map(|it| it.to_ne_bytes()).collect(),
            (Elements::Ints(all), FLOAT) => {
                all.iter().flat_map(|&it| (it as f32).to_ne_bytes()).collect()
            }
            (Elements::Floats(all), FLOAT) => all.iter().flat_map(|it| it.to_ne_bytes()).collect(),
            (Elements::Strings(all), STRING) if is_list => [all.join(&0), vec![0]].concat(),
            (Elements::Strings(all), STRING) => all.concat(),
            _ => return Err(self.mismatch(kind_name(kind))),
        })
    }

    fn tensor(&self) -> Result<Box<Value<'static>>> {
        match &self.elements {
            Elements::Tensors(all) if !self.is_list => all[0].copy().map(Box::new),
            _ => Err(self.mismatch("a tensor")),
        }
    }
}

fn kind_name(kind: i32) -> &'static str {
    let names = ["an integer", "a list of integers", "a float", "a list of floats", "a string"];
    names.get((kind - 1) as usize).unwrap_or(&"a list of strings")
}

/// Stores how many elements of `width` bytes there are, and unless `to` is null, those too.
///
/// # Safety
/// `to` must be null, or have room for as many as `count` says at first.
unsafe fn give(bytes: &[u8], width: usize, to: *mut u8, count: *mut usize) -> Result<()> {
    let needed = bytes.len() / width;
    // SAFETY: the caller's promise. Without a buffer, the count may not have been set.
    unsafe {
        let room = if to.is_null() { usize::MAX } else { count.read() };
        count.write(needed);
        check_room(needed, room)?;
        store(bytes.iter().copied(), to, if to.is_null() { 0 } else { bytes.len() });
    }
    Ok(())
}

/// The same for text, which gets a terminator.
///
/// # Safety
/// As for `give`.
pub(crate) unsafe fn give_text(text: &[u8], to: *mut u8, size: *mut usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { give(&[text, &[0]].concat(), 1, to, size) }
}

fn check_room(needed: usize, room: usize) -> Result<()> {
    (needed <= room)
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Misuse, "its buffer is too small"))
}

entries! {
    fn KernelInfoGetAttribute_int64(info: &Info, name: Text, out: *mut u8) {
        // SAFETY: the API.
        unsafe { give(&info.attr(name)?.encode(INT)?, 8, out, &mut 1)? };
    }

    fn KernelInfoGetAttribute_float(info: &Info, name: Text, out: *mut u8) {
        // SAFETY: the API.
        unsafe { give(&info.attr(name)?.encode(FLOAT)?, 4, out, &mut 1)? };
    }

    fn KernelInfoGetAttribute_string(info: &Info, name: Text, out: *mut u8, size: *mut usize) {
        // SAFETY: the API.
        unsafe { give_text(&info.attr(name)?.encode(STRING)?, out, size)? };
    }

    fn KernelInfoGetAttributeArray_int64(info: &Info, name: Text, out: *mut u8, count: *mut usize) {
        // SAFETY: the API.
        unsafe { give(&info.attr(name)?.encode(INT + 1)?, 8, out, count)? };
    }

    fn KernelInfoGetAttributeArray_float(info: &Info, name: Text, out: *mut u8, count: *mut usize) {
        // SAFETY: the API.
        unsafe { give(&info.attr(name)?.encode(FLOAT + 1)?, 4, out, count)? };
    }

    fn KernelInfoGetAttribute_tensor(
        info: &Info, name: Text, _allocator: *const c_void, out: Out<Box<Value<'static>>>,
    ) {
        out.write(info.attr(name)?.tensor()?);
    }

    fn ReadOpAttr(attr: &Attr, kind: i32, to: *mut u8, room: usize, size: Out<usize>) {
        let bytes = attr.encode(kind)?;
        size.write(bytes.len());
        check_room(bytes.len(), room)?;
        // SAFETY: the API.
        unsafe { store(bytes.into_iter(), to, room) };
    }

    fn OpAttr_GetType(attr: &Attr, out: Out<i32>) {
        out.write(attr.kind());
    }

    fn OpAttr_GetName(attr: &Attr, out: Out<*const c_char>) {
        out.write(attr.name.as_ptr());
    }

    fn OpAttr_GetTensorAttributeAsOrtValue(attr: &Attr, out: Out<Box<Value<'static>>>) {
        out.write(attr.tensor()?);
    }

    plain:
}
