//! Operators on strings.

mod concat;
mod full_match;
mod murmur;
mod ngrams;
mod normalise;
mod regex;
mod split;
mod tokenizer;

use opweave_plugin::{Call, DType, Dim, Operator, Port, Result};

use crate::support::shape::{self, Dims};

pub(crate) fn operators() -> Vec<Operator> {
    vec![
        concat::operator(),
        full_match::operator(),
        murmur::operator(),
        ngrams::operator(),
        normalise::operator(),
        split::operator(),
        tokenizer::operator(),
    ]
}

fn strings_port(name: &str, doc: &str) -> Port {
    Port::new(name).doc(doc).types(&[DType::String])
}

/// A shape with one more axis.
fn with_axis(shape: &[Dim], size: Dim) -> Result<Dims> {
    shape::check_rank(shape.len() + 1)?;
    Ok(shape.iter().copied().chain([size]).collect())
}

/// The pieces of each string of an input, one row after another.
#[derive(Default)]
struct Ragged<'a> {
    pieces: Vec<&'a [u8]>,
    /// Where each row ends.
    ends: Vec<usize>,
}

impl Ragged<'_> {
    fn end_row(&mut self) {
        self.ends.push(self.pieces.len());
    }

    fn rows(&self) -> impl Iterator<Item = &[&[u8]]> + Clone {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| &self.pieces[start..end])
    }

    fn width(&self) -> usize {
        self.rows().map(<[_]>::len).max().unwrap_or(0)
    }

    /// Sets the first output to the first input's shape with one more axis, of this width.
    fn output(&self, call: &Call<'_>, width: usize, padding: &[u8]) -> Result<()> {
        let shape = shape::sizes(&with_axis(&shape::dims(call.shape(0)?), width.into())?)?;
        reserve_strings(call, &shape)?;
        let rows = self
            .rows()
            .flat_map(|row| (0..width).map(move |at| row.get(at).map_or(padding, |piece| piece)));
        call.output_strings(0, &shape, rows)
    }
}

/// Fails at once if there is no memory for this many strings, which would take long to measure.
fn reserve_strings(call: &Call<'_>, shape: &[usize]) -> Result<()> {
    match shape.iter().product::<usize>() {
        count if count > 1 << 24 => call.buffer(DType::U64, &[count]).map(drop),
        _ => Ok(()),
    }
}
