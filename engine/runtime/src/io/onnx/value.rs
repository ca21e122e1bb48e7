//! What a model declares of its inputs and outputs.

use std::cell::LazyCell;
use std::collections::HashMap;

use prost::bytes::Bytes;

use super::node::outputs;
use super::proto::{self, Kind};
use super::{decode, tensor, unsupported};
use crate::base::{Error, Result, ensure};
use crate::graph::{Body, Dim, Graph, Input, ValueInfo};
use crate::tensor::{DType, Tensor, check_rank};

/// A type, read from the outside in.
#[derive(Default)]
struct Declared {
    is_optional: bool,
    /// The value's own, and then its items'. It ends early where the model does not say.
    types: Vec<DType>,
    shape: Option<Vec<Dim>>,
}

fn declared(info: &proto::ValueInfo) -> Result<Declared> {
    use DType::{Map, Sequence};
    let mut all = Declared::default();
    let mut next = info.r#type.as_ref().and_then(|declared| declared.value.clone());
    while let Some(kind) = next.take() {
        let inner = match (kind, &all.types[..]) {
            (Kind::Optional(optional), []) if !all.is_optional => {
                all.is_optional = true;
                optional.elem_type
            }
            (Kind::Sequence(sequence), []) => {
                all.types.push(Sequence);
                sequence.elem_type
            }
            (Kind::Map(map), [] | [Sequence]) => {
                all.types.extend([Map, tensor::element_type(map.key_type)?]);
                map.value_type
            }
            (Kind::Tensor(tensor), outer) => {
                all.shape = tensor.shape.filter(|_| outer.is_empty()).map(shape).transpose()?;
                let number = Some(tensor.elem_type).filter(|&number| number != 0);
                all.types.extend(number.map(tensor::element_type).transpose()?);
                break;
            }
            (Kind::Opaque(_), _) => return Err(unsupported("opaque values")),
            (Kind::SparseTensor(_), _) => return Err(unsupported("sparse inputs and outputs")),
            _ => {
                return Err(unsupported(
                    "containers inside containers, but for maps in a sequence,",
                ));
            }
        };
        next = decode::<proto::Type>(inner)?.value;
    }
    Ok(all)
}

fn shape(shape: proto::Shape) -> Result<Vec<Dim>> {
    check_rank(shape.dim.len())?;
    // Some exporters write -1 for an unknown size, or one word for sizes that have nothing in common.
    let dim = |dim: &proto::Dimension| match dim.dim_value.map(usize::try_from) {
        Some(Ok(size)) => Dim::Fixed(size),
        _ if ["", "-1", "*", "None", "unk"].contains(&&*dim.dim_param) => Dim::Any,
        _ => Dim::from(&*dim.dim_param),
    };
    Ok(shape.dim.iter().map(dim).collect())
}

pub(super) fn declared_input(info: &proto::ValueInfo) -> Result<Input> {
    let Declared { is_optional, types, shape } = declared(info)?;
    let (&dtype, items) =
        types.split_first().ok_or_else(|| Error::invalid("the type is missing"))?;
    ensure!(!dtype.is_container() || !items.is_empty(), "the type of its items is missing");
    Ok(Input { item_types: items.into(), is_optional, ..Input::new(&info.name, dtype, shape) })
}

pub(super) fn declared_output(info: &proto::ValueInfo) -> Result<ValueInfo> {
    let Declared { is_optional, types, shape } = declared(info)?;
    let (dtype, item_types) = (types.first().copied(), types.into_iter().skip(1).collect());
    Ok(ValueInfo { name: info.name.clone(), dtype, shape, item_types, is_optional })
}

/// An input that has an initializer. A declared shape that the initializer does not fit is ignored.
pub(super) fn optional_input(info: &proto::ValueInfo, default: &Tensor) -> Input {
    let input = |shape| Input::new(&info.name, default.dtype(), shape);
    let declared = input(declared(info).ok().and_then(|declared| declared.shape));
    if declared.takes(default) { declared } else { input(None) }
}

/// Some of ONNX Runtime's custom operators leave the types of their outputs to the model.
pub(super) fn note_output_types<'b>(graph: &mut Graph, infos: impl Iterator<Item = &'b Bytes>) {
    let read = |encoded: &Bytes| {
        let info = declared_output(&decode(encoded.clone()).ok()?).ok()?;
        Some((info.name, info.dtype?))
    };
    let types = LazyCell::new(|| infos.filter_map(read).collect::<HashMap<_, _>>());
    for node in &mut graph.nodes {
        let Body::Operator { domain, .. } = &node.body else { continue };
        if !["", "ai.onnx.ml", "com.microsoft"].contains(&domain.as_str()) {
            let all = outputs(node).iter().map(|name| types.get(name).copied());
            node.output_types = all.collect::<Option<_>>().unwrap_or_default();
        }
    }
}
