//! Classical machine learning: all of `ai.onnx.ml`.
//!
//! The standard leaves much open here, above all for two classes. Converters are written against
//! ONNX Runtime, so where the two disagree these operators do as it does. The exception is
//! `TreeEnsemble`, whose numbers for softmax and the logistic function it swaps.

mod columns;
mod distance;
mod encode;
mod features;
mod linear;
mod maps;
mod scores;
mod svm;
pub(crate) mod table;
mod tree;

use opweave_plugin::{Attr, Bytes, Call, DType, Dim, Node, Operator, Port, Result, ensure};

use crate::support::{known_shape, shape};

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![distance::operator()];
    operators.extend(columns::operators());
    operators.extend(encode::operators());
    operators.extend(features::operators());
    operators.extend(linear::operators());
    operators.extend(maps::operators());
    operators.extend(svm::operators());
    operators.extend(tree::operators());
    operators
}

/// The types of numeric features.
const FEATURES: &[DType] = &[DType::F32, DType::F64, DType::I32, DType::I64];

/// The input of a model.
fn samples_port() -> Port {
    Port::new("X")
        .doc("N rows of C features, or one row as a vector.")
        .types(FEATURES)
        .rank(1)
        .rank(2)
}

fn f32_port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(&[DType::F32])
}

/// The rows and columns of a matrix, or of a vector that stands for one row.
fn as_matrix<T: Copy + From<usize>>(shape: &[T]) -> Result<[T; 2]> {
    ensure!(matches!(shape.len(), 1 | 2), "`X` must have rank 1 or 2, not {}", shape.len());
    Ok([if shape.len() == 1 { 1.into() } else { shape[0] }, shape[shape.len() - 1]])
}

/// What is known of the rows and columns of the first input.
fn known_samples(node: &Node<'_>) -> Result<[Dim; 2]> {
    known_shape(node, 0).map_or(Ok([Dim::UNKNOWN; 2]), as_matrix)
}

/// Inference for an output of `width` floats for each row of the first input.
fn infer_rows(node: &Node<'_>, index: usize, width: usize) -> Result<()> {
    let shape = [known_samples(node)?[0], shape::dim(width)?];
    shape::count(&shape)?;
    node.infer_output(index, Some(DType::F32), Some(&shape))
}

/// The rows of the first input, which must have this many columns.
fn count_samples(call: &Call<'_>, features: usize) -> Result<usize> {
    let [rows, columns] = as_matrix(call.shape(0)?)?;
    check_features(columns.into(), features).map(|()| rows)
}

fn check_features(found: Dim, wanted: usize) -> Result<()> {
    let fits = found.size().is_none_or(|found| found == wanted);
    ensure!(fits, "`X` has {found:?} features, but the model takes {wanted}");
    Ok(())
}

/// Declares an optional list of integers.
pub(crate) fn ints_attr(name: &str, doc: &str) -> Attr {
    Attr::new::<Option<Vec<i64>>>(name).doc(doc)
}

/// Declares an optional list of floats.
pub(crate) fn floats_attr(name: &str, doc: &str) -> Attr {
    Attr::new::<Option<Vec<f32>>>(name).doc(doc)
}

/// Declares an optional list of strings.
pub(crate) fn strings_attr(name: &str, doc: &str) -> Attr {
    Attr::new::<Option<Vec<String>>>(name).doc(doc)
}

/// Reads a list, which is empty if the node does not set it.
pub(crate) fn ints(node: &Node<'_>, name: &str) -> Result<Vec<i64>> {
    Ok(node.attr::<Option<_>>(name)?.unwrap_or_default())
}

/// Like [`ints`].
pub(crate) fn floats(node: &Node<'_>, name: &str) -> Result<Vec<f32>> {
    Ok(node.attr::<Option<_>>(name)?.unwrap_or_default())
}

/// Like [`ints`]. The strings need not be UTF-8.
pub(crate) fn strings(node: &Node<'_>, name: &str) -> Result<Vec<Vec<u8>>> {
    let strings: Vec<Bytes> = node.attr::<Option<_>>(name)?.unwrap_or_default();
    Ok(strings.into_iter().map(|string| string.0).collect())
}

/// Reads an attribute that must be at least 1.
pub(crate) fn positive(node: &Node<'_>, name: &str) -> Result<usize> {
    let count: i64 = node.attr(name)?;
    ensure!(count > 0, "`{name}` must be at least 1, not {count}");
    Ok(count as usize)
}

/// Refuses a list that does not have the length that the others imply.
pub(crate) fn check_len(name: &str, found: usize, wanted: usize) -> Result<()> {
    ensure!(found == wanted, "`{name}` must have {wanted} items, not {found}");
    Ok(())
}
