//! Attribute values: checking them against a declaration, and carrying them across the ABI.

use std::any::Any;
use std::collections::BTreeMap;

use opweave_abi as abi;

use crate::base::{Error, Result, ensure, list};
use crate::graph::Attr;
use crate::operator::host::raw;
use crate::operator::{AttrInfo, OperatorInfo};
use crate::tensor::DType;

/// The name of an element kind.
pub(crate) fn kind_name(code: u32) -> Result<&'static str> {
    Ok(match code {
        abi::ATTR_INT => "int",
        abi::ATTR_FLOAT => "float",
        abi::ATTR_STRING => "string",
        abi::ATTR_TENSOR => "tensor",
        abi::ATTR_BOOL => "bool",
        _ => return Err(Error::unsupported(format_args!("attribute kind {code} is unknown"))),
    })
}

/// One value for each declared attribute, converted to its kind and with defaults filled in. For an
/// operator with open attributes, the name and the value of each other one follow.
pub(crate) fn resolve(
    OperatorInfo { attrs: declared, open_attrs, .. }: &OperatorInfo,
    given: &BTreeMap<String, Attr>,
) -> Result<Vec<Option<Attr>>> {
    let (names, mut others) = (|| declared.iter().map(|attr| &attr.name), vec![]);
    for (name, value) in given.iter().filter(|(name, _)| names().all(|known| known != *name)) {
        ensure!(*open_attrs, "it has no attribute `{name}`; it has {}", list(names()));
        others.extend([name.as_str().into(), convert(&undeclared(name, value), value)?]);
    }
    let value = |attr: &AttrInfo| match given.get(&attr.name) {
        Some(value) => convert(attr, value).map(Some),
        None if attr.required => {
            Err(Error::invalid(format!("attribute `{}` must be set", attr.name)))
        }
        None => Ok(attr.default.clone()),
    };
    declared.iter().map(value).chain(others.into_iter().map(|it| Ok(Some(it)))).collect()
}

/// The declaration that a value suggests.
fn undeclared(name: &str, value: &Attr) -> AttrInfo {
    fn code(value: &Attr) -> u32 {
        match value {
            Attr::Bool(_) | Attr::Int(_) => abi::ATTR_INT,
            Attr::Float(_) => abi::ATTR_FLOAT,
            Attr::String(_) => abi::ATTR_STRING,
            Attr::Tensor(_) => abi::ATTR_TENSOR,
            Attr::List(elements) => elements.iter().map(code).max().unwrap_or(abi::ATTR_INT),
            Attr::Numbers(all) if all.dtype() == DType::I64 => abi::ATTR_INT,
            Attr::Numbers(_) => abi::ATTR_FLOAT,
        }
    }

    let (code, list) = (code(value), matches!(value, Attr::List(_) | Attr::Numbers(_)));
    let (kind, (doc, required, default, is_file)) = (kind_name(code), Default::default());
    let (name, kind) = (name.into(), kind.unwrap_or_default());
    AttrInfo { name, doc, kind, list, required, default, code, is_file }
}

pub(crate) fn convert(attr: &AttrInfo, value: &Attr) -> Result<Attr> {
    let element = |value: &Attr| match (attr.code, value) {
        (abi::ATTR_INT, &Attr::Bool(bool)) => Some(Attr::Int(bool.into())),
        (abi::ATTR_BOOL, &Attr::Int(int @ 0..=1)) => Some(Attr::Bool(int == 1)),
        (abi::ATTR_FLOAT, &Attr::Int(int)) => Some(Attr::Float(int as f64)),
        (abi::ATTR_INT, Attr::Int(_))
        | (abi::ATTR_BOOL, Attr::Bool(_))
        | (abi::ATTR_FLOAT, Attr::Float(_))
        | (abi::ATTR_STRING, Attr::String(_))
        | (abi::ATTR_TENSOR, Attr::Tensor(_)) => Some(value.clone()),
        _ => None,
    };
    let converted = match (attr.list, value) {
        (true, Attr::Numbers(numbers))
            if matches!(
                (attr.code, numbers.dtype()),
                (abi::ATTR_INT, DType::I64) | (abi::ATTR_FLOAT, DType::F64)
            ) =>
        {
            Some(value.clone())
        }
        (true, _) => {
            value.as_list().and_then(|all| all.iter().map(element).collect()).map(Attr::List)
        }
        (false, value) => element(value),
    };
    converted.ok_or_else(|| {
        let (name, kind, list) = (&attr.name, attr.kind, if attr.list { "list of " } else { "" });
        Error::invalid(format_args!("attribute `{name}` must be of kind {list}{kind}, not {value}"))
    })
}

/// Copies a plugin's value.
///
/// # Safety
/// `value` must point at what its kind and count say.
pub(crate) unsafe fn from_abi(value: &abi::AttrValue) -> Result<Option<Attr>> {
    if value.kind == abi::ATTR_NONE {
        return Ok(None);
    }
    let (code, data, count) = (value.kind & !abi::ATTR_LIST, value.data, value.count);
    kind_name(code)?;
    // SAFETY: the caller's promise.
    let mut elements: Vec<_> = unsafe {
        match code {
            abi::ATTR_FLOAT => {
                abi::slice(data.cast(), count).iter().map(|&x| Attr::Float(x)).collect()
            }
            abi::ATTR_STRING => {
                let strings = abi::slice(data.cast::<abi::Str>(), count).iter();
                strings.map(|string| string.as_bytes().into()).collect()
            }
            abi::ATTR_TENSOR => {
                let tensors = abi::slice(data.cast(), count).iter();
                tensors
                    .map(|tensor| raw::tensor(tensor).map(Attr::Tensor))
                    .collect::<Result<_>>()?
            }
            _ => abi::slice(data.cast(), count).iter().map(|&int| Attr::Int(int)).collect(),
        }
    };
    if value.kind & abi::ATTR_LIST != 0 {
        return Ok(Some(Attr::List(elements)));
    }
    ensure!(elements.len() == 1, "an attribute that is not a list has {} values", elements.len());
    Ok(elements.pop())
}

/// Copies a plugin's named values.
///
/// # Safety
/// As for `from_abi`, for each of them, and the names must be valid.
pub(crate) unsafe fn named_from_abi(attrs: &[abi::NamedAttr]) -> Result<BTreeMap<String, Attr>> {
    let mut named = BTreeMap::new();
    for attr in attrs {
        // SAFETY: the caller's promise.
        named.extend(unsafe { from_abi(&attr.value)?.map(|value| (raw::text(attr.name), value)) });
    }
    Ok(named)
}

/// Resolved values as the ABI wants them, with the arrays that they point into.
pub(crate) struct Lowered<'a> {
    pub(crate) raw: Vec<abi::AttrValue>,
    pub(crate) others: Vec<abi::NamedAttr>,
    _arrays: Vec<Box<dyn Any>>,
    _values: &'a [Option<Attr>],
}

impl<'a> Lowered<'a> {
    pub(crate) fn new(declared: &[AttrInfo], values: &'a [Option<Attr>]) -> Self {
        fn array<T: 'static>(
            elements: &[Attr],
            lower: impl Fn(&Attr) -> Option<T>,
        ) -> (*const T, Box<dyn Any>) {
            let array: Vec<_> = elements.iter().filter_map(lower).collect();
            (array.as_ptr(), Box::new(array))
        }

        let mut arrays = Vec::new();
        let mut lower = |(attr, value): (&AttrInfo, &Option<Attr>)| {
            let (kind, elements) = match value {
                None => return abi::AttrValue::NONE,
                Some(Attr::Numbers(numbers)) => {
                    let (kind, count) = (attr.code | abi::ATTR_LIST, numbers.len() as u64);
                    return abi::AttrValue { kind, count, data: numbers.address().cast() };
                }
                Some(Attr::List(elements)) => (attr.code | abi::ATTR_LIST, &elements[..]),
                Some(element) => (attr.code, std::slice::from_ref(element)),
            };
            macro_rules! array_of {
                ($($element:pat => $lowered:expr),*) => {{
                    let lower = |element: &Attr| match element {
                        $($element => Some($lowered),)*
                        _ => None, // `convert` has ruled it out
                    };
                    let (data, owner) = array(elements, lower);
                    arrays.push(owner);
                    data.cast()
                }};
            }
            let data = match attr.code {
                abi::ATTR_FLOAT => array_of!(Attr::Float(float) => *float),
                abi::ATTR_STRING => array_of!(Attr::String(bytes) => abi::Str::new(bytes)),
                abi::ATTR_TENSOR => array_of!(Attr::Tensor(tensor) => tensor.to_abi()),
                _ => array_of!(Attr::Int(int) => *int, Attr::Bool(bool) => i64::from(*bool)),
            };
            abi::AttrValue { kind, count: elements.len() as u64, data }
        };
        let raw = declared.iter().zip(values).map(&mut lower).collect();
        let others = values.get(declared.len()..).unwrap_or_default().chunks(2);
        let others = others.filter_map(|pair| match pair {
            [Some(Attr::String(name)), held @ Some(value)] => Some(abi::NamedAttr {
                name: abi::Str::new(name),
                value: lower((&undeclared("", value), held)),
            }),
            _ => None,
        });
        Self { raw, others: others.collect(), _arrays: arrays, _values: values }
    }
}
