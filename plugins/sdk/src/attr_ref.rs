//! Attributes whose kinds are known only at run time.

use opweave_abi as abi;

use crate::{Node, Result, TensorRef};

/// An attribute that a node has, of any kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttrRef<'a> {
    /// Its name.
    pub name: &'a str,
    /// Whether it is a list. Otherwise it has one element.
    pub is_list: bool,
    /// Its elements.
    pub elements: AttrElements<'a>,
}

/// The elements of an [`AttrRef`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AttrElements<'a> {
    /// Integers, or booleans as 0 and 1.
    Ints(&'a [i64]),
    /// Floats.
    Floats(&'a [f64]),
    /// Byte strings.
    Strings(Vec<&'a [u8]>),
    /// Tensors.
    Tensors(Vec<TensorRef<'a>>),
}

impl<'a> Node<'a> {
    /// Every attribute that the node sets or that has a default, with the undeclared ones of an
    /// operator with [open attributes](crate::Operator::open_attrs).
    pub fn attrs(&self) -> Result<Vec<AttrRef<'a>>> {
        let args = self.args;
        // SAFETY: the host's names and values, which live as long as the arguments.
        unsafe {
            let names = self.attr_names.iter().map(String::as_str);
            let declared = names.zip(abi::slice(args.attrs, args.num_attrs));
            let others = abi::slice(args.other_attrs, args.num_other_attrs).iter();
            let others = others.map(|attr| (name(attr.name), &attr.value));
            declared.chain(others).filter_map(|(name, value)| read(name, value)).collect()
        }
    }

    /// The node's name, for messages. It is empty in an engine with version 1.0 of the ABI.
    pub fn name(&self) -> &'a str {
        // SAFETY: it lives as long as the arguments.
        unsafe { name(self.args.name) }
    }
}

/// # Safety
/// The bytes must live for `'a`.
unsafe fn name<'a>(name: abi::Str) -> &'a str {
    // SAFETY: the caller's promise.
    str::from_utf8(unsafe { name.as_bytes() }).unwrap_or_default()
}

/// # Safety
/// `value` must point at what its kind and count say, for `'a`.
unsafe fn read<'a>(name: &'a str, value: &abi::AttrValue) -> Option<Result<AttrRef<'a>>> {
    let &abi::AttrValue { kind, count, data } = value;
    // SAFETY: the caller's promise.
    let elements = unsafe {
        match kind & !abi::ATTR_LIST {
            abi::ATTR_INT | abi::ATTR_BOOL => {
                Ok(AttrElements::Ints(abi::slice(data.cast(), count)))
            }
            abi::ATTR_FLOAT => Ok(AttrElements::Floats(abi::slice(data.cast(), count))),
            abi::ATTR_STRING => {
                let strings = abi::slice(data.cast::<abi::Str>(), count).iter();
                Ok(AttrElements::Strings(strings.map(|string| string.as_bytes()).collect()))
            }
            abi::ATTR_TENSOR => {
                let tensors = abi::slice(data.cast(), count).iter();
                let tensors = tensors.map(|tensor| TensorRef::from_abi(tensor));
                tensors.collect::<Result<_>>().map(AttrElements::Tensors)
            }
            _ => return None,
        }
    };
    Some(elements.map(|elements| AttrRef { name, is_list: kind & abi::ATTR_LIST != 0, elements }))
}
