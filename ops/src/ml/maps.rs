//! Operators between maps and tensors: `CastMap`, `DictVectorizer` and `ZipMap`.

use opweave_plugin::{
    Attr, Call, DType, Dim, Error, ErrorKind, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::table::{Index, Items, Repeats};
use super::{
    check_features, count_samples, ints_attr, known_samples, positive, samples_port, strings_attr,
};
use crate::support::{choice, ml};

pub(super) fn operators() -> [Operator; 3] {
    let map = |doc| Port::new("X").doc(doc).types(&[DType::Map]);
    let form = "`DENSE` for the values in the order of their keys, or `SPARSE` to put each at the \
                position that its key names.";
    let cast_to = Attr::new::<String>("cast_to").doc("`TO_FLOAT`, `TO_INT64` or `TO_STRING`.");
    let cast = ml("CastMap", "Turns the values of a map into a row.")
        .input(map("A map from integers to floats or strings."))
        .output(Port::new("Y").doc("One row.").types(&CASTS.map(|(_, dtype)| dtype)).rank(2))
        .attr(cast_to.default("TO_FLOAT"))
        .attr(Attr::new::<String>("map_form").doc(form).default("DENSE"))
        .attr(Attr::new::<i64>("max_map").doc("The length of a sparse row.").default(1))
        .infer(|node| {
            let cast = CastMap::new(node)?;
            let shape = [1.into(), cast.sparse_len.map_or(Dim::UNKNOWN, Dim::from)];
            node.infer_output(0, Some(cast.dtype), Some(&shape))
        })
        .cpu(CastMap::new);
    let row = "One row in the type of the values, with 0 or an empty string for a missing key.";
    let not_a_map = Example::new().input([1.0_f32]).fails(ErrorKind::InvalidInput);
    let vectorizer =
        ml("DictVectorizer", "Turns a map into a row with a column for each known key.")
            .input(map("A map. Keys that are not in the vocabulary are ignored."))
            .output(Port::new("Y").doc(row).rank(2))
            .attr(ints_attr("int64_vocabulary", "The key of each column, if they are integers."))
            .attr(strings_attr("string_vocabulary", "The key of each column, if they are strings."))
            .example(not_a_map.attr("string_vocabulary", ["a", "b"]))
            .infer(|node| {
                node.infer_output(0, None, Some(&[1.into(), vocabulary(node)?.len().into()]))
            })
            .cpu(|node| {
                let keys = vocabulary(node)?;
                let index = Index::new(&keys, Repeats::First);
                let columns = index.positions(&keys);
                Ok(move |call: &Call<'_>| vectorize(call, &index, &columns))
            });
    let zip = ml("ZipMap", "Turns each row of scores into a map from labels to scores.")
        .input(samples_port().doc("N rows of scores, or one as a vector.").types(&[DType::F32]))
        .output(Port::new("Z").doc("A sequence of N maps.").types(&[DType::Sequence]))
        .attr(ints_attr("classlabels_int64s", "The label of each column, if they are integers."))
        .attr(strings_attr("classlabels_strings", "The label of each column, if they are strings."))
        .example(Example::new().attr("classlabels_int64s", [3, 4]).input([[0.25_f32, 0.75]]))
        .infer(|node| node.infer_output(0, Some(DType::Sequence), Some(&known_samples(node)?[..1])))
        .cpu(ZipMap::new);
    [cast, vectorizer, zip]
}

const CASTS: [(&str, DType); 3] =
    [("TO_FLOAT", DType::F32), ("TO_INT64", DType::I64), ("TO_STRING", DType::String)];

struct CastMap {
    dtype: DType,
    sparse_len: Option<usize>,
}

impl CastMap {
    fn new(node: &Node<'_>) -> Result<Self> {
        let is_sparse = choice(node, "map_form", &[("DENSE", false), ("SPARSE", true)])?;
        let sparse_len = is_sparse.then(|| positive(node, "max_map")).transpose()?;
        Ok(Self { dtype: choice(node, "cast_to", &CASTS)?, sparse_len })
    }

    fn cast(&self, values: Items) -> Result<Items> {
        fn parse<T: std::str::FromStr>(string: &[u8]) -> Option<T> {
            str::from_utf8(string).ok()?.trim().parse().ok()
        }
        let refuse = |string: &[u8]| {
            Error::invalid(format_args!("\"{}\" is not a number", string.escape_ascii()))
        };
        let float = |string: &Vec<u8>| parse::<f64>(string).ok_or_else(|| refuse(string));
        let int = |string: &Vec<u8>| parse(string).map_or_else(|| Ok(float(string)? as i64), Ok);
        let print = |x: f64| format!("{:.6}", x as f32).to_lowercase().into_bytes();
        Ok(match (values, self.dtype) {
            (Items::Strings(all), DType::F32) => {
                Items::Floats(DType::F32, all.iter().map(float).collect::<Result<_>>()?)
            }
            (Items::Strings(all), DType::I64) => {
                Items::Ints(DType::I64, all.iter().map(int).collect::<Result<_>>()?)
            }
            (strings @ Items::Strings(_), _) => strings,
            (Items::Floats(_, all), DType::String) => {
                Items::Strings(all.into_iter().map(print).collect())
            }
            (Items::Ints(_, all), DType::String) => {
                Items::Strings(all.into_iter().map(|x| print(x as f64)).collect())
            }
            (Items::Floats(_, all), dtype) => Items::Floats(dtype, all),
            (Items::Ints(_, all), dtype) => Items::Ints(dtype, all),
        })
    }
}

impl Kernel for CastMap {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (keys, values) = call.value(0)?.entries()?;
        let (keys, mut values) = (keys.tensor()?, self.cast(Items::of(values.tensor()?)?)?);
        let keys = if keys.is_empty() { &[] } else { keys.data::<i64>()? };
        let positions = call.scratch::<u64>(self.sparse_len.unwrap_or(keys.len()))?;
        if self.sparse_len.is_some() {
            // ONNX Runtime pads strings with this one.
            values.push(0, 0.0, b"0.f");
            positions.fill(keys.len() as u64);
            for (at, &key) in (0..).zip(keys) {
                ensure!(key >= 0, "the key {key} is not an index of a sparse row");
                positions.get_mut(key as usize).into_iter().for_each(|position| *position = at);
            }
        } else {
            positions.iter_mut().zip(0..).for_each(|(position, at)| *position = at);
            positions.sort_by_key(|&at| keys[at as usize]);
        }
        values.output(call, &[1, positions.len()], positions)
    }
}

fn vocabulary(node: &Node<'_>) -> Result<Items> {
    Items::one_of(node, &["int64_vocabulary", "string_vocabulary"])
}

/// `columns` has the index's position for the key of each column.
fn vectorize(call: &Call<'_>, index: &Index, columns: &[u64]) -> Result<()> {
    let (keys, values) = call.value(0)?.entries()?;
    let (keys, mut values) = (keys.tensor()?, Items::of(values.tensor()?)?);
    let entries = call.scratch::<u64>(columns.len() + 1)?;
    entries.fill(values.len() as u64);
    if !keys.is_empty() {
        (0..).zip(index.find(call, keys)?).for_each(|(at, found)| entries[*found as usize] = at);
    }
    // A repeated key has the position of its first column, which this leaves as it is.
    (0..).zip(columns).for_each(|(column, &first)| entries[column] = entries[first as usize]);
    values.push(0, 0.0, b"");
    values.output(call, &[1, columns.len()], &entries[..columns.len()])
}

struct ZipMap {
    labels: Items,
    /// The columns whose labels do not come again.
    kept: Vec<usize>,
}

impl ZipMap {
    fn new(node: &Node<'_>) -> Result<Self> {
        let labels = Items::one_of(node, &["classlabels_int64s", "classlabels_strings"])?;
        check_features(known_samples(node)?[1], labels.len())?;
        let last = Index::new(&labels, Repeats::Last).positions(&labels);
        Ok(Self { kept: (0..last.len()).filter(|&at| last[at] == at as u64).collect(), labels })
    }
}

impl Kernel for ZipMap {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (columns, width) = (self.labels.len(), self.kept.len());
        let (rows, kept) = (count_samples(call, columns)?, self.kept.iter());
        let keys = match &self.labels {
            Items::Strings(all) => call.new_strings(&[width], kept.clone().map(|&at| &all[at]))?,
            Items::Ints(_, all) => {
                call.new_value(&[width], &kept.clone().map(|&at| all[at]).collect::<Vec<_>>())?
            }
            Items::Floats(..) => unreachable!("no list of floats is read"),
        };
        let scores = if width == columns {
            call.value(0)?
        } else {
            let (x, copy) = (call.input(0)?.data::<f32>()?, call.scratch(rows * width)?);
            let picked = x.chunks_exact(columns).flat_map(|row| kept.clone().map(|&at| row[at]));
            copy.iter_mut().zip(picked).for_each(|(to, score)| *to = score);
            call.new_value(&[rows, width], copy)?
        };
        call.set_output(0, &call.map(&keys, &scores.view(0, &[rows, width])?)?)
    }
}
