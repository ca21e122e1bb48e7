//! Operators that look each element up in a list: `CategoryMapper`, `LabelEncoder` and
//! `OneHotEncoder`.

use opweave_plugin::{
    Attr, Bytes, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use super::table::{Index, Items, Repeats, check_keys};
use super::{FEATURES, check_len, f32_port, floats_attr, ints, ints_attr, strings, strings_attr};
use crate::support::shape::{self, Dims};
use crate::support::{known_shape, ml};

const LISTS_SINCE: i64 = 2;
const TENSORS_SINCE: i64 = 4;

pub(super) fn operators() -> [Operator; 5] {
    use DType::*;
    let doc = "Turns strings into integers, or integers into strings.";
    let mapper = two_way(ml("CategoryMapper", doc), |node| {
        Ok((ints(node, "cats_int64s")?, strings(node, "cats_strings")?))
    });
    let mapper = mapper
        .attr(ints_attr("cats_int64s", "The integer of each category."))
        .attr(strings_attr("cats_strings", "The string of each category."));
    let doc = "Turns strings into their positions in a list, or positions into strings.";
    let positions = two_way(ml("LabelEncoder", doc).opsets(1..LISTS_SINCE), |node| {
        let classes = strings(node, "classes_strings")?;
        Ok(((0..classes.len() as i64).collect(), classes))
    });
    let tensors = one_way(&[String, I64, F32, I32, I16, F64])
        .opsets(TENSORS_SINCE..)
        .attr(Attr::tensor("keys_tensor").doc("The keys, in any of the types."))
        .attr(Attr::tensor("values_tensor").doc("The values, in any of the types."))
        .attr(Attr::tensor("default_tensor").doc("The value for any other key, in their type."));
    [
        mapper,
        positions.attr(strings_attr("classes_strings", "The strings.")),
        one_way(&[String, I64, F32]).opsets(LISTS_SINCE..TENSORS_SINCE),
        tensors,
        one_hot(),
    ]
}

fn encoder(operator: Operator, types: &[DType]) -> Operator {
    let doc = "The value for a key that is not listed.";
    operator
        .input(Port::new("X").doc("The keys to look up, in any shape.").types(types))
        .output(Port::new("Y").doc("The value of each.").types(types))
        .attr(Attr::new::<i64>("default_int64").doc(doc).default(-1))
        .attr(Attr::new::<String>("default_string").doc(doc).default("_Unused"))
}

/// Keys, and their values followed by the default.
struct Encoder {
    keys: Index,
    values: Items,
}

impl Kernel for Encoder {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input(0)?;
        self.values.output(call, x.shape(), self.keys.find(call, x)?)
    }
}

fn with_default(node: &Node<'_>, mut values: Items, float: f64) -> Result<Items> {
    values.push(node.attr("default_int64")?, float, &node.attr::<Bytes>("default_string")?.0);
    Ok(values)
}

type Pairs = (Vec<i64>, Vec<Vec<u8>>);

/// An operator whose direction depends on the type of its input.
fn two_way(operator: Operator, read: fn(&Node<'_>) -> Result<Pairs>) -> Operator {
    let other = |dtype| if dtype == DType::String { DType::I64 } else { DType::String };
    encoder(operator, &[DType::I64, DType::String])
        .infer(move |node| {
            node.infer_output(0, node.input(0)?.dtype().map(other), known_shape(node, 0))
        })
        .cpu(move |node| {
            let (ints, strings) = read(node)?;
            check_len("cats_int64s", ints.len(), strings.len())?;
            let (ints, strings) = (Items::Ints(DType::I64, ints), Items::Strings(strings));
            let (by_int, by_string) =
                (Index::new(&ints, Repeats::Last), Index::new(&strings, Repeats::Last));
            let to_strings = Encoder { keys: by_int, values: with_default(node, strings, 0.0)? };
            let to_ints = Encoder { keys: by_string, values: with_default(node, ints, 0.0)? };
            Ok(move |call: &Call<'_>| match call.dtype(0)? {
                DType::String => to_ints.run(call),
                _ => to_strings.run(call),
            })
        })
}

fn one_way(types: &[DType]) -> Operator {
    let doc = "Replaces each key by its value. Of equal keys the first counts. From version 4 on, \
               NaN can be a key.";
    let default = Attr::new::<f32>("default_float").doc("The value for a key that is not listed.");
    let example = Example::new().attr("keys_strings", ["a"]).attr("values_int64s", [7]);
    encoder(ml("LabelEncoder", doc), types)
        .attr(default.default(-0.0))
        .attr(strings_attr("keys_strings", "The keys, if they are strings."))
        .attr(ints_attr("keys_int64s", "The keys, if they are integers."))
        .attr(floats_attr("keys_floats", "The keys, if they are floats."))
        .attr(strings_attr("values_strings", "The values, if they are strings."))
        .attr(ints_attr("values_int64s", "The values, if they are integers."))
        .attr(floats_attr("values_floats", "The values, if they are floats."))
        .example(example.input(["a", "b"]).output([7_i64, -1]))
        .infer(|node| {
            node.infer_output(0, Some(side(node, "values")?.dtype()), known_shape(node, 0))
        })
        .cpu(|node| {
            let (keys, values) = (side(node, "keys")?, side(node, "values")?);
            check_keys(keys.dtype(), node.input(0)?.dtype())?;
            check_len("values_*", values.len(), keys.len())?;
            let mut keys = Index::new(&keys, Repeats::First);
            if node.opset() < TENSORS_SINCE {
                keys.forget_nan();
            }
            Ok(Encoder { keys, values: with_own_default(node, values)? })
        })
}

/// The keys or the values.
fn side(node: &Node<'_>, side: &str) -> Result<Items> {
    let names = ["strings", "int64s", "floats", "tensor"].map(|kind| format!("{side}_{kind}"));
    let count = if node.opset() < TENSORS_SINCE { 3 } else { 4 };
    Items::one_of(node, &names.each_ref().map(String::as_str)[..count])
}

fn with_own_default(node: &Node<'_>, mut values: Items) -> Result<Items> {
    let dtype = values.dtype();
    let tensor =
        if node.opset() < TENSORS_SINCE { None } else { node.tensor_attr("default_tensor")? };
    if let Some(tensor) = tensor {
        let fits = tensor.dtype() == dtype && tensor.len() == 1;
        ensure!(fits, "`default_tensor` must be one element of type {dtype}");
        match Items::of(tensor)? {
            Items::Ints(_, only) => values.push(only[0], 0.0, b""),
            Items::Floats(_, only) => values.push(0, only[0], b""),
            Items::Strings(only) => values.push(0, 0.0, &only[0]),
        }
    } else if matches!(dtype, DType::String | DType::I64 | DType::F32) {
        return with_default(node, values, node.attr("default_float")?);
    } else {
        values.push(-1, -0.0, b"");
    }
    Ok(values)
}

fn one_hot() -> Operator {
    let x = Port::new("X").doc("Categories, in any shape. A float loses its fraction.");
    let zeros = "Whether an unknown category gives all zeros. If 0, it is an error.";
    let categories = |node: &Node<'_>| Items::one_of(node, &["cats_int64s", "cats_strings"]);
    let example = Example::new().attr("cats_int64s", [3, 4]).input([4_i64]);
    ml("OneHotEncoder", "Replaces each category by a row of zeros with a one at its position.")
        .input(x.types(&[FEATURES, &[DType::String]].concat()))
        .output(f32_port("Y", "The shape of `X`, and then an axis for the categories."))
        .attr(ints_attr("cats_int64s", "The categories, if they are numbers."))
        .attr(strings_attr("cats_strings", "The categories, if they are strings."))
        .attr(Attr::new::<i64>("zeros").doc(zeros).default(1))
        .example(example.output([[0.0_f32, 1.0]]))
        .infer(move |node| {
            let categories = categories(node)?;
            check_keys(categories.dtype(), node.input(0)?.dtype())?;
            let shape = known_shape(node, 0).map(|x| one_hot_shape(x, categories.len()));
            node.infer_output(0, Some(DType::F32), shape.transpose()?.as_deref())
        })
        .cpu(move |node| {
            let index = Index::new(&categories(node)?, Repeats::Last);
            let allows_unknown = node.attr::<i64>("zeros")? != 0;
            Ok(move |call: &Call<'_>| encode_one_hot(call, &index, allows_unknown))
        })
}

fn one_hot_shape(x: &[Dim], categories: usize) -> Result<Dims> {
    let shape: Dims = x.iter().copied().chain([categories.into()]).collect();
    shape::check_rank(shape.len())?;
    shape::count(&shape).map(|_| shape)
}

fn encode_one_hot(call: &Call<'_>, index: &Index, allows_unknown: bool) -> Result<()> {
    let (x, width) = (call.input(0)?, index.absent as usize);
    let out =
        call.output::<f32>(0, &shape::sizes(&one_hot_shape(&shape::dims(x.shape()), width)?)?)?;
    out.fill(0.0);
    for (at, (row, &mut found)) in out.chunks_exact_mut(width).zip(index.find(call, x)?).enumerate()
    {
        match row.get_mut(found as usize) {
            Some(hot) => *hot = 1.0,
            None => {
                ensure!(allows_unknown, "the category at index {at} is unknown, and `zeros` is 0");
            }
        }
    }
    Ok(())
}
