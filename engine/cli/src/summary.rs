//! Outputs as a person reads them.

use std::fmt::Display;

use opweave::{DType, Element, Tensor, Tensors, bf16, f16};

const MOST_ROWS: usize = 40;
const MOST_COLUMNS: usize = 8;

/// The first batches of a data set's outputs, and the size of the whole.
#[derive(Default)]
pub(crate) struct Preview {
    batches: Vec<Tensors>,
    records: usize,
}

impl Preview {
    /// Adds outputs that have a row for each record.
    pub(crate) fn add(&mut self, outputs: Tensors) {
        let records = outputs.iter().next().map_or(0, |(_, tensor)| tensor.shape()[0]);
        self.batches.extend((self.records < MOST_ROWS).then_some(outputs));
        self.records += records;
    }

    pub(crate) fn text(&self) -> String {
        let output = |(name, first): (_, &Tensor)| {
            let shape = [&[self.records], &first.shape()[1..]].concat();
            Output { name, shape, parts: self.batches.iter().map(|batch| &batch[name]).collect() }
        };
        let outputs = self.batches.iter().take(1).flat_map(Tensors::iter).map(output);
        blocks(&outputs.collect::<Vec<_>>(), 1)
    }
}

pub(crate) fn outputs(outputs: &Tensors) -> String {
    blocks(&outputs.iter().map(|(name, tensor)| Output::whole(name, tensor)).collect::<Vec<_>>(), 0)
}

/// An output, of which the `parts` are the start, cut along the first axis.
struct Output<'a> {
    name: &'a str,
    shape: Vec<usize>,
    parts: Vec<&'a Tensor>,
}

impl<'a> Output<'a> {
    fn whole(name: &'a str, tensor: &'a Tensor) -> Self {
        Self { name, shape: tensor.shape().into(), parts: vec![tensor] }
    }

    fn heading(&self) -> String {
        match self.parts[0].dtype() {
            DType::None => format!("{}: none", printable(self.name)),
            dtype => format!("{}: {dtype} {:?}", printable(self.name), self.shape),
        }
    }

    fn has_shape_of(&self, other: &Self) -> bool {
        let has_rows = |tensor: &Tensor| !matches!(tensor.dtype(), DType::Map | DType::None);
        let mut pairs = self.parts.iter().zip(&other.parts);
        pairs.all(|(a, b)| a.shape() == b.shape() && has_rows(a) && has_rows(b))
    }

    /// The first positions of all but the last `inner` axes: each as text, its part, and its number there.
    fn positions(&self, inner: usize) -> impl Iterator<Item = (String, usize, usize)> {
        let mut rows_before = 0;
        let of_part = move |(part, tensor): (usize, &&Tensor)| {
            let outer = tensor.shape()[..tensor.shape().len().saturating_sub(inner)].to_vec();
            let (first, count) = (rows_before, outer.iter().product::<usize>());
            rows_before += outer.first().unwrap_or(&0);
            let count = if tensor.is_empty() { 0 } else { count };
            (0..count).map(move |at| (position(&outer, first, at), part, at))
        };
        self.parts.iter().enumerate().flat_map(of_part).take(MOST_ROWS)
    }
}

/// Strings and a sequence's items stand in a table beside the other outputs of their shape. Numbers
/// alone stand in rows, unless they have only the `batch_axes`.
fn blocks(outputs: &[Output<'_>], batch_axes: usize) -> String {
    let blocks = outputs.chunk_by(Output::has_shape_of).flat_map(|group| {
        let is_column = (1..=batch_axes).contains(&group[0].shape.len());
        let is_text = |output: &Output<'_>| {
            matches!(output.parts[0].dtype(), DType::String | DType::Sequence | DType::Map)
        };
        match is_column || group.iter().any(is_text) {
            true => vec![side_by_side(group)],
            false => group.iter().map(rows).collect(),
        }
    });
    blocks.collect::<Vec<_>>().join("\n")
}

fn side_by_side(group: &[Output<'_>]) -> String {
    let mut lines =
        vec![[String::new()].into_iter().chain(group.iter().map(Output::heading)).collect()];
    lines.extend(group[0].positions(0).map(|(position, part, at)| {
        let cells = group.iter().map(|output| element(output.parts[part], at));
        [position].into_iter().chain(cells).collect()
    }));
    table(&lines) + &more(group[0].shape.iter().product())
}

fn rows(output: &Output<'_>) -> String {
    let row = |(position, part, row): (String, usize, usize)| {
        let tensor = output.parts[part];
        let width = tensor.shape().last().copied().unwrap_or(1);
        let shown =
            (0..width.min(MOST_COLUMNS)).map(|column| element(tensor, row * width + column));
        let aligned =
            shown.map(|text| if text.starts_with('-') { text } else { format!(" {text}") });
        let rest = (width > MOST_COLUMNS).then(|| "...".to_owned());
        [position].into_iter().chain(aligned).chain(rest).collect()
    };
    let lines: Vec<_> = output.positions(1).map(row).collect();
    let count = if lines.is_empty() { 0 } else { output.shape.iter().rev().skip(1).product() };
    format!("{}\n{}{}", output.heading(), table(&lines), more(count))
}

fn more(rows: usize) -> String {
    match rows.saturating_sub(MOST_ROWS) {
        0 => String::new(),
        more => format!("... and {more} more rows; --output writes them all\n"),
    }
}

/// The index of the element at `offset`, such as `[0, 2]`, in a part that starts at row `first`.
fn position(shape: &[usize], first: usize, mut offset: usize) -> String {
    let mut index = vec![0; shape.len()];
    for (at, size) in index.iter_mut().zip(shape).rev() {
        (*at, offset) = (offset % size, offset / size);
    }
    index.iter_mut().take(1).for_each(|row| *row += first);
    if index.is_empty() { String::new() } else { format!("{index:?}") }
}

fn element(tensor: &Tensor, at: usize) -> String {
    fn exact<T: Element + Display>(tensor: &Tensor, at: usize) -> Option<String> {
        Some(tensor.data::<T>().ok()?[at].to_string())
    }

    fn rounded<T: Element + Into<f64>>(tensor: &Tensor, at: usize) -> Option<String> {
        let value: f64 = tensor.data::<T>().ok()?[at].into();
        let is_plain = value == 0.0 || (1e-4..1e7).contains(&value.abs());
        Some(if is_plain { format!("{value:.4}") } else { format!("{value:.1e}") })
    }

    fn text(tensor: &Tensor, at: usize) -> Option<String> {
        Some(String::from_utf8_lossy(tensor.strings().ok()?.nth(at)?).into())
    }

    fn item(tensor: &Tensor, at: usize) -> Option<String> {
        Some(inline(&tensor.item(at).ok()?))
    }

    fn entry(tensor: &Tensor, at: usize) -> Option<String> {
        let (keys, values) = tensor.entries().ok()?;
        Some(format!("{}: {}", element(&keys, at), element(&values, at)))
    }

    fn narrow(tensor: &Tensor, at: usize) -> Option<String> {
        let dtype = Some(tensor.dtype()).filter(|dtype| DType::NARROW.contains(dtype))?;
        let alone = Tensor::from_bytes(dtype, &[], &tensor.bytes().ok()?[at..=at]).ok()?;
        Some(element(&alone.widened().ok()?, 0))
    }

    let floats = [rounded::<f32>, rounded::<f64>, rounded::<f16>, rounded::<bf16>];
    let signed = [exact::<i8>, exact::<i16>, exact::<i32>, exact::<i64>];
    let unsigned = [exact::<u8>, exact::<u16>, exact::<u32>, exact::<u64>];
    let others = [exact::<bool>, text, item, entry, narrow];
    let mut readers = floats.into_iter().chain(signed).chain(unsigned).chain(others);
    readers.find_map(|read| read(tensor, at)).unwrap_or_default()
}

/// The start of a sequence's item, on one line.
fn inline(item: &Tensor) -> String {
    let shown = (0..item.len().min(MOST_COLUMNS)).map(|at| element(item, at));
    let shown: Vec<_> = shown.chain((item.len() > MOST_COLUMNS).then(|| "...".into())).collect();
    match item.dtype() {
        DType::Map => format!("{{{}}}", shown.join(", ")),
        _ => format!("{item}: {}", shown.join(" ")),
    }
}

/// Lines up the cells in columns.
pub(crate) fn table(lines: &[Vec<String>]) -> String {
    let lines: Vec<Vec<_>> =
        lines.iter().map(|line| line.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column: usize| {
        let cells = lines.iter().filter_map(|line| line.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..lines.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |line: &Vec<String>| {
        let cells: Vec<_> =
            line.iter().zip(&widths).map(|(cell, &width)| pad(cell, width)).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    lines.iter().map(line).collect()
}

/// Not a format width, which panics beyond 65,535.
fn pad(cell: &str, width: usize) -> String {
    cell.to_owned() + &" ".repeat(width - cell.chars().count())
}

/// Escapes control characters, so that users' text stays text on a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_stand_beside_their_numbers_and_stay_text() {
        let names = Tensor::from_strings(&[2], &["a\x1b[2J", "b"]).unwrap();
        let table = outputs(&[("name", names), ("n", Tensor::from(vec![1, 20]))].into());
        assert_eq!(
            table,
            "     name: string [2]  n: i32 [2]\n[0]  a\\u{1b}[2J        1\n[1]  b                 20\n"
        );
    }

    #[test]
    fn batches_of_different_widths_are_numbered_as_one() {
        let mut preview = Preview::default();
        for (shape, ids) in [([2, 1], vec![1, 2]), ([1, 2], vec![3, 4])] {
            preview.add([("ids", Tensor::new(&shape, ids).unwrap())].into());
        }
        assert_eq!(preview.text(), "ids: i32 [3, 1]\n[0]   1\n[1]   2\n[2]   3   4\n");
    }

    #[test]
    fn numbers_of_any_shape_are_shown_and_long_ones_cut() {
        let rows = |name, tensor: &Tensor| rows(&Output::whole(name, tensor));
        assert_eq!(rows("x", &Tensor::scalar(-0.5_f32)), "x: f32 []\n  -0.5000\n");
        assert_eq!(rows("x", &Tensor::new::<u8>(&[3, 0], vec![]).unwrap()), "x: u8 [3, 0]\n");
        let long = rows("x", &Tensor::new(&[50, 9], vec![1e-9_f64; 450]).unwrap());
        assert!(
            long.ends_with("1.0e-9  ...\n... and 10 more rows; --output writes them all\n"),
            "{long}"
        );
    }
}
