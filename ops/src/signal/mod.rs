//! Fourier transforms, and the windows and filters that go with them.

mod dft;
mod fft;
mod mel;
mod stft;
mod window;

use opweave_plugin::{Attr, Call, DType, Dim, Node, Operator, Port, Result, ensure};

use crate::elementwise::cast::onnx_type;
use crate::support::list::{INDICES, List, ListSource};
use crate::support::number::NUMBERS;

/// The version that brought all of these operators.
const SINCE: i64 = 17;

pub(crate) fn operators() -> Vec<Operator> {
    let mut operators = vec![mel::operator(), stft::operator()];
    operators.extend(dft::operators());
    operators.extend(window::operators());
    operators
}

/// An input that holds one integer.
fn integer_port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(INDICES)
}

/// Where a shape rule gets the integers of its inputs.
#[derive(Clone, Copy)]
enum Integers<'a> {
    Known(&'a Node<'a>),
    Given(&'a Call<'a>),
}

impl Integers<'_> {
    fn list(self, index: usize) -> Result<List> {
        match self {
            Self::Known(node) => ListSource::Input(index).infer(node),
            Self::Given(call) => ListSource::Input(index).read(call),
        }
    }

    /// An input that is a size of at least `least`, unless it is omitted.
    fn size(self, index: usize, name: &str, least: i64) -> Result<Option<Dim>> {
        let size = match self.list(index)? {
            List::Omitted => return Ok(None),
            list => list.single(name)?,
        };
        let Some(size) = size else { return Ok(Some(Dim::UNKNOWN)) };
        ensure!(size >= least, "`{name}` must be at least {least}, not {size}");
        Ok(Some((size as usize).into()))
    }

    /// Like [`size`](Self::size), for an input that is required.
    fn required(self, index: usize, name: &str, least: i64) -> Result<Dim> {
        Ok(self.size(index, name, least)?.unwrap_or(Dim::UNKNOWN))
    }
}

/// How many frequencies of a real signal's spectrum are not the mirror images of others.
fn half_spectrum(len: Dim) -> Dim {
    len.size().map_or(Dim::UNKNOWN, |len| (len / 2 + 1).into())
}

/// Refuses a last axis that is neither that of real numbers nor that of complex ones.
fn check_parts(parts: Dim) -> Result<()> {
    let fits = matches!(parts.size(), None | Some(1 | 2));
    ensure!(fits, "the last axis must have size 1, or 2 for complex numbers, not {parts:?}");
    Ok(())
}

fn output_type_attr() -> Attr {
    let doc = "The type, as ONNX numbers it: 1 is f32, 11 is f64.";
    Attr::new::<i64>("output_datatype").doc(doc).default(1)
}

fn output_type(node: &Node<'_>) -> Result<DType> {
    let dtype = onnx_type(node.attr("output_datatype")?)?;
    ensure!(NUMBERS.contains(&dtype), "`output_datatype` must be a type of numbers, not {dtype}");
    Ok(dtype)
}
