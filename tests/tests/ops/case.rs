//! Reads the cases in the `.txt` files beside this one. Each line is one use of an operator:
//!
//! ```text
//! Gather@9,13 axis=1 | f32[2,2] | i64[] 1 -> f32[2] 1 3
//! Gather | f32[2] | i64[] 5 -> error: index 5 is out of range
//! ```
//!
//! It holds for each opset after the `@`, or else for the newest. A tensor without elements counts
//! up from 0, one with `~` holds scattered numbers, and with `~!` NaN and both infinities among
//! them. `_` is an omitted input. The types `float`, `num` and `any` repeat the line for each type of
//! that kind. Several outputs are separated by `|` too. Without `->`, there is one, which is whatever
//! a reference engine gives. In an attribute, `:` separates the elements of a tensor, and a
//! list holds integers, or floats if one has a point, or else strings.
//!
//! The elements of a narrow type are written as their bytes. Containers are `none`,
//! `{f32[1] 5; f32[2] 6 7}` for a sequence, and `<i64[1] 3; f32[1] 0.5>` for a map.
//!
//! A line such as `#: NonZero shaped-by-elements` gives an operator traits:
//!
//! | Trait | Meaning |
//! |---|---|
//! | `shaped-by-elements` | The first input's elements or items decide sizes, or whether the call fails |
//! | `typed-by-items` | Inference cannot tell an output's type or rank, since a container holds it |
//! | `random` | It is not pure |
//! | `outputs=N` | It has this many outputs in a case that states none |
//! | `late=SOME_WORDS` | An error with these words depends on elements, and so waits for a run |

use std::fmt::Debug;
use std::str::FromStr;
use std::sync::LazyLock;

use opweave::{Attr, DType, Element, Node, Tensor, bf16, f16};

#[derive(Clone)]
pub(crate) struct Case {
    /// The line, with its opset and type filled in.
    pub(crate) title: String,
    pub(crate) operator: String,
    pub(crate) opset: Option<i64>,
    pub(crate) attrs: Vec<(String, Attr)>,
    pub(crate) inputs: Vec<Option<Tensor>>,
    /// The outputs, or a part of the error's message.
    pub(crate) expected: Option<Result<Vec<Tensor>, String>>,
}

impl Case {
    /// Whether it removes several axes that an input lists. They may repeat, so only their values
    /// tell the output's rank.
    pub(crate) fn may_repeat_axes(&self) -> bool {
        let drops = self.attrs.iter().any(|(name, value)| name == "keepdims" && *value == 0.into());
        let axes = self.inputs.get(1).and_then(Option::as_ref);
        (drops || self.operator == "Squeeze")
            && axes.is_some_and(|axes| axes.shape().iter().product::<usize>() > 1)
    }

    /// The node, named `node`, without its inputs.
    pub(crate) fn node(&self) -> Node {
        let node = Node::new("node", &self.operator).outputs(self.num_outputs());
        let node = self.opset.into_iter().fold(node, Node::opset);
        self.attrs.iter().fold(node, |node, (name, value)| node.attr(name, value.clone()))
    }

    pub(crate) fn num_outputs(&self) -> usize {
        let stated = traits(&self.operator).find_map(|it| it.strip_prefix("outputs="));
        let required = stated.map_or(1, |count| count.parse().unwrap());
        self.expected.iter().flatten().map(Vec::len).next().unwrap_or(required)
    }

    /// Whether the elements of the first input decide the shape of the output.
    pub(crate) fn is_shaped_by_first_input(&self) -> bool {
        has_trait(&self.operator, "shaped-by-elements")
    }
}

pub(crate) fn traits(operator: &str) -> impl Iterator<Item = &'static str> {
    static LINES: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
        crate::STATED.lines().filter_map(|line| line.strip_prefix("#: ")?.split_once(' ')).collect()
    });
    LINES
        .iter()
        .filter(move |(name, _)| *name == operator)
        .flat_map(|(_, traits)| traits.split(' '))
}

pub(crate) fn has_trait(operator: &str, wanted: &str) -> bool {
    traits(operator).any(|it| it == wanted)
}

pub(crate) fn parse(file: &str) -> Vec<Case> {
    let lines = file.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(for_each_type).flat_map(|line| for_each_opset(&line)).collect()
}

fn for_each_type(line: &str) -> Vec<String> {
    let kinds = [("float[", 4), ("num[", 12), ("any[", DType::ALL.len())];
    let Some((kind, count)) = kinds.into_iter().find(|(kind, _)| line.contains(kind)) else {
        return vec![line.into()];
    };
    DType::ALL[..count].iter().map(|dtype| line.replace(kind, &format!("{dtype}["))).collect()
}

fn for_each_opset(line: &str) -> Vec<Case> {
    let (call, expected) = line.split_once(" -> ").map_or((line, None), |(a, b)| (a, Some(b)));
    let expected = expected.map(|text| match text.strip_prefix("error: ") {
        Some(message) => Err(message.into()),
        None => Ok(text.split(" | ").map(|text| tensor(text, 0)).collect()),
    });
    let mut parts = call.split(" | ");
    let mut words = parts.next().unwrap().split(' ');
    let inputs = (1..).zip(parts).map(|(seed, text)| (text != "_").then(|| tensor(text, seed)));
    let inputs: Vec<_> = inputs.collect();

    let head = words.next().unwrap();
    let (operator, opsets) = head.split_once('@').unwrap_or((head, "newest"));
    let attrs = words.map(|word| word.split_once('=').unwrap());
    let attrs: Vec<_> = attrs.map(|(name, text)| (name.into(), attr(text))).collect();
    let case = |opset: &str| Case {
        title: line.replacen(opsets, opset, 1),
        operator: operator.into(),
        opset: opset.parse().ok(),
        attrs: attrs.clone(),
        inputs: inputs.clone(),
        expected: expected.clone(),
    };
    opsets.split(',').map(case).collect()
}

fn attr(text: &str) -> Attr {
    match text.strip_prefix('[') {
        Some(items) => {
            let items = items.trim_end_matches(']');
            let any_is =
                |wanted: fn(&Attr) -> bool| items.split_terminator(',').any(|it| wanted(&attr(it)));
            match (
                any_is(|it| matches!(it, Attr::String(_))),
                any_is(|it| matches!(it, Attr::Float(_))),
            ) {
                (true, _) => list::<String>(items).into(),
                (_, true) => list::<f64>(items).into(),
                _ => list::<i64>(items).into(),
            }
        }
        None if text.contains('[') => Attr::Tensor(tensor(&text.replace(':', " "), 0)),
        None => (text.parse::<i64>().map(Attr::from))
            .or_else(|_| text.parse::<f64>().map(Attr::from))
            .unwrap_or(text.into()),
    }
}

fn list<T: FromStr<Err: Debug>>(text: &str) -> Vec<T> {
    text.split_terminator(',').map(|item| item.parse().unwrap()).collect()
}

fn tensor(text: &str, seed: usize) -> Tensor {
    fn typed<T: Element + FromStr<Err: Debug>>(shape: &[usize], words: &[String]) -> Tensor {
        Tensor::new::<T>(shape, words.iter().map(|word| word.parse().unwrap()).collect()).unwrap()
    }

    let parts = |text: &str| {
        let mut parts = vec![String::new()];
        for piece in text[1..text.len() - 1].split_terminator("; ") {
            let last = parts.last_mut().unwrap();
            *last += piece;
            // The two parts of a map in a sequence stay together.
            if last.starts_with('<') && !last.ends_with('>') {
                *last += "; "
            } else {
                parts.push(String::new())
            }
        }
        parts[..parts.len() - 1].iter().map(|part| tensor(part, seed)).collect::<Vec<_>>()
    };
    match text.as_bytes() {
        b"none" => return Tensor::none(),
        [b'{', ..] => return Tensor::sequence(parts(text)).unwrap(),
        [b'<', ..] => return Tensor::map(parts(text).remove(0), parts(text).remove(1)).unwrap(),
        _ => {}
    }
    let ((dtype, shape), words) =
        text.split_once(']').and_then(|(head, rest)| Some((head.split_once('[')?, rest))).unwrap();
    let shape = list::<usize>(shape);
    let len = shape.iter().product::<usize>();
    let positions = 0..len;
    let hash = |i: usize| (i * i + i * 31 * seed) % 10_007;
    // Multiples of 1/8 from -4 to 4, so that sums do not depend on their order.
    let scattered = |i: usize| (hash(i) % 65) as f32 / 8.0 - 4.0;
    let words: Vec<_> = match words.trim() {
        "" => positions.map(|i| i.to_string()).collect(),
        "~" if dtype == "u8" => positions.map(|i| (hash(i) as u8).to_string()).collect(),
        "~" if dtype == "i8" => positions.map(|i| (hash(i) as i8).to_string()).collect(),
        "~" => positions.map(|i| scattered(i).to_string()).collect(),
        "~!" => {
            let (mut all, last) = (positions.map(scattered).collect::<Vec<_>>(), len - 1);
            (all[0], all[last / 2], all[last]) = (f32::NEG_INFINITY, f32::NAN, f32::INFINITY);
            all.iter().map(f32::to_string).collect()
        }
        words => words.split(' ').map(String::from).collect(),
    };
    match dtype {
        "f16" => typed::<f16>(&shape, &words),
        "bf16" => typed::<bf16>(&shape, &words),
        "f32" => typed::<f32>(&shape, &words),
        "f64" => typed::<f64>(&shape, &words),
        "i8" => typed::<i8>(&shape, &words),
        "i16" => typed::<i16>(&shape, &words),
        "i32" => typed::<i32>(&shape, &words),
        "i64" => typed::<i64>(&shape, &words),
        "u8" => typed::<u8>(&shape, &words),
        "u16" => typed::<u16>(&shape, &words),
        "u32" => typed::<u32>(&shape, &words),
        "u64" => typed::<u64>(&shape, &words),
        "bool" => Tensor::new(&shape, words.iter().map(|word| word == "1").collect()).unwrap(),
        "string" => Tensor::from_strings(&shape, &words).unwrap(),
        name => {
            let dtype = DType::NARROW.iter().find(|dtype| dtype.name() == name).expect(name);
            Tensor::from_bytes(*dtype, &shape, typed::<u8>(&shape, &words).bytes().unwrap())
                .unwrap()
        }
    }
}
