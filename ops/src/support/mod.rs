//! What the families of operators share.

pub(crate) mod cpu;
pub(crate) mod gpu;
pub(crate) mod inputs;
pub(crate) mod list;
pub(crate) mod number;
pub(crate) mod parts;
pub(crate) mod shape;
pub(crate) mod staged;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod walk;
pub(crate) mod wide;

use opweave_plugin::{Call, DType, Dim, Error, Node, Operator, Result, ensure};

/// A kernel whose type does not tell what it does.
pub(crate) type BoxedKernel = Box<dyn Fn(&Call<'_>) -> Result<()> + Send + Sync>;

/// Starts the declaration of a pure, never-blocking operator of ONNX's own domain.
pub(crate) fn onnx(name: &str, doc: &str) -> Operator {
    built_in("", name, doc)
}

/// The same in ONNX Runtime's domain.
pub(crate) fn microsoft(name: &str, doc: &str) -> Operator {
    built_in("com.microsoft", name, doc)
}

/// The same in ONNX's domain for classical machine learning.
pub(crate) fn ml(name: &str, doc: &str) -> Operator {
    built_in("ai.onnx.ml", name, doc)
}

pub(crate) fn built_in(domain: &str, name: &str, doc: &str) -> Operator {
    Operator::new(domain, name).doc(doc).pure().never_blocks().predictable()
}

/// The element type that all inputs of a node must share, if that of any is known.
pub(crate) fn infer_shared_type(node: &Node<'_>) -> Result<Option<DType>> {
    agree((0..node.num_inputs()).filter_map(|index| node.input(index).ok()?.dtype()))
}

/// The element type that all inputs of a call must share.
pub(crate) fn shared_type(call: &Call<'_>) -> Result<DType> {
    agree((0..call.num_inputs()).filter_map(|index| call.dtype(index).ok()))?;
    call.dtype(0)
}

/// The one type that these are, if there are any.
pub(crate) fn agree(dtypes: impl Iterator<Item = DType>) -> Result<Option<DType>> {
    let mut first = None;
    for dtype in dtypes {
        let first = *first.get_or_insert(dtype);
        ensure!(dtype == first, "the inputs must have one type, not {first} and {dtype}");
    }
    Ok(first)
}

/// Inference for an output with the type and shape of the first input.
pub(crate) fn infer_like_input(node: &Node<'_>) -> Result<()> {
    let input = node.input(0)?;
    node.infer_output(0, input.dtype(), input.shape())
}

/// The shape of an input, if the node has it and its rank is known.
pub(crate) fn known_shape<'a>(node: &Node<'a>, index: usize) -> Option<&'a [Dim]> {
    node.input(index).ok()?.shape()
}

/// The shape of an input, if the call has it.
pub(crate) fn run_dims(call: &Call<'_>, index: usize) -> Option<shape::Dims> {
    call.has_input(index).then(|| call.shape(index).map(shape::dims).ok())?
}

/// Reads an attribute whose text names one of `options`.
pub(crate) fn choice<T: Copy>(node: &Node<'_>, name: &str, options: &[(&str, T)]) -> Result<T> {
    let text: String = node.attr(name)?;
    let chosen = options.iter().find(|(option, _)| *option == text);
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let options: Vec<_> = options.iter().map(|&(option, _)| option).collect();
        Error::invalid(format_args!("`{name}` must be one of {}, not {text:?}", options.join(", ")))
    })
}

/// Refuses a node if an input is known not to have exactly one element.
pub(crate) fn check_scalar(node: &Node<'_>, index: usize, name: &str) -> Result<()> {
    known_shape(node, index).map_or(Ok(()), |shape| shape::check_single(shape, name))
}
