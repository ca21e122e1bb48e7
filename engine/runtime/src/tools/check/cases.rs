//! The calls to try: an operator's examples, calls made up from its ports, and variations of both.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use opweave_abi as abi;

use super::compare::{elements, rebuild, show_first};
use crate::base::Result;
use crate::graph::Attr;
use crate::operator::host::derive_seed;
use crate::operator::{AttrInfo, Example, Operator, PortInfo};
use crate::tensor::{DType, Tensor, bf16, f16};

/// The sizes of made-up inputs, by rank. Equal ones suit most operators, unequal ones show axes that
/// are mixed up, and large odd ones reach the ends of vectorised loops.
const SIZES: [fn(usize, usize) -> usize; 3] = [
    |_, _| 3,
    |_, axis| 3 + axis % 4,
    |rank, _| [0, 1031, 37, 11, 7].get(rank).copied().unwrap_or(1),
];

#[derive(Clone)]
pub(super) struct Case {
    /// Which of the operator's examples it is, from 1.
    pub(super) example: Option<usize>,
    pub(super) call: Example,
    pub(super) num_outputs: usize,
    input_names: Vec<String>,
    /// Whether its description has the elements of numbers too, and not only those of strings.
    shows_values: bool,
}

impl Case {
    pub(super) fn new(operator: &Operator, example: Option<usize>, call: Example) -> Self {
        let (ports, outputs) = (&operator.info.inputs, &operator.info.outputs);
        let name =
            |at: usize| ports.get(at).or(ports.last()).map_or("?".into(), |port| port.name.clone());
        let needed = outputs.iter().rposition(|port| !port.optional).map_or(0, |last| last + 1);
        let num_outputs = match call.outputs.len() {
            0 => needed.max(1).min(outputs.len()),
            stated => stated,
        };
        let input_names = (0..call.inputs.len()).map(name).collect();
        Self { example, num_outputs, input_names, call, shows_values: false }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.call.inputs.iter().flatten()
    }

    /// Whether the two differ only in the shapes and elements of their inputs.
    pub(super) fn is_same_node(&self, other: &Self) -> bool {
        let types = |case: &Self| {
            case.call
                .inputs
                .iter()
                .map(|input| input.as_ref().map(Tensor::dtype))
                .collect::<Vec<_>>()
        };
        (&self.call.attrs, self.num_outputs, types(self))
            == (&other.call.attrs, other.num_outputs, types(other))
    }

    /// Whether an input is empty or has rank 0.
    pub(super) fn is_degenerate(&self) -> bool {
        self.tensors().any(|tensor| tensor.is_empty() || tensor.shape().is_empty())
    }

    /// The same call with one input of rank 0, and with each size in turn set to 0 wherever it occurs.
    pub(super) fn degenerations(&self) -> Vec<Self> {
        let sizes: BTreeSet<_> = self.tensors().flat_map(Tensor::shape).copied().collect();
        let emptied = sizes.into_iter().filter(|&size| size > 0).map(|size| {
            self.with_inputs(|_, tensor| {
                let shape = tensor.shape().iter().map(|&old| if old == size { 0 } else { old });
                rebuild(tensor, &shape.collect::<Vec<_>>(), elements(tensor))
            })
        });
        let scalars = (0..self.call.inputs.len()).map(|chosen| {
            self.with_inputs(|at, tensor| match at == chosen {
                true => rebuild(tensor, &[], elements(tensor)),
                false => Ok(tensor.clone()),
            })
        });
        emptied.chain(scalars).flatten().collect()
    }

    /// The same call with the elements of its first input in reverse order.
    pub(super) fn reversed(&self) -> Result<Self> {
        self.with_inputs(|at, tensor| match at {
            0 => rebuild(tensor, tensor.shape(), elements(tensor).into_iter().rev().collect()),
            _ => Ok(tensor.clone()),
        })
    }

    /// The same call with one other input.
    pub(super) fn with_input(&self, at: usize, input: &Tensor) -> Option<Self> {
        let changed =
            self.with_inputs(|other, old| Ok(if other == at { input } else { old }.clone()));
        Some(changed.ok()?.showing_values())
    }

    pub(super) fn showing_values(&self) -> Self {
        Self { shows_values: true, ..self.clone() }
    }

    pub(super) fn with_inputs(
        &self,
        change: impl Fn(usize, &Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let inputs = self.call.inputs.iter().enumerate();
        let inputs =
            inputs.map(|(at, input)| input.as_ref().map(|old| change(at, old)).transpose());
        let (attrs, inputs) = (self.call.attrs.clone(), inputs.collect::<Result<_>>()?);
        Ok(Self {
            example: None,
            call: Example { attrs, inputs, ..Example::default() },
            ..self.clone()
        })
    }
}

/// Such as `example 1`, or `x: f32 [0, 3]`.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = self.input_names.iter().zip(&self.call.inputs);
        let describe = |(name, input): (_, &Option<Tensor>)| {
            let input = input.as_ref()?;
            let is_shown = (self.shows_values || input.dtype() == DType::String)
                && !elements(input).is_empty();
            let values = is_shown.then(|| format!(" = {}", show_first(input)));
            Some(format!("{name}: {}{}", describe(input), values.unwrap_or_default()))
        };
        let inputs: Vec<_> = inputs.filter_map(describe).collect();
        match self.example {
            Some(number) => write!(f, "example {number}"),
            None if inputs.is_empty() => f.write_str("no inputs"),
            None => f.write_str(&inputs.join(", ")),
        }
    }
}

/// Such as `f32 [3]`, or `sequence [3] of f32 [3]`.
fn describe(value: &Tensor) -> String {
    match (value.part(0), value.entries()) {
        (_, Ok((keys, values))) => format!("{value} from {} to {}", keys.dtype(), values.dtype()),
        (Ok(first), _) => format!("{value} of {}", describe(&first)),
        _ => value.to_string(),
    }
}

/// Calls with every rank up to 4 for the commonest allowed type, and with each other type. They take
/// the attributes of the first example, or else made-up ones where an attribute must be set.
pub(super) fn made_up(operator: &Operator) -> Vec<Case> {
    let (ports, mut cases) = (&operator.info.inputs, Vec::new());
    let required = operator.info.attrs.iter().filter(|attr| attr.required);
    let attrs: BTreeMap<_, _> = match operator.examples.iter().flatten().next() {
        Some(example) => example.attrs.clone(),
        None => required.map(|attr| (attr.name.clone(), made_up_attr(attr))).collect(),
    };
    let mut add = |dtype, rank, size: fn(_, _) -> _, takes_optional: bool| {
        let input = |(seed, port): (_, &PortInfo)| {
            let rank = choose(&port.ranks, rank);
            let shape: Vec<_> = (0..rank).map(|axis| size(rank, axis)).collect();
            let is_given = takes_optional || !port.optional;
            is_given.then(|| value(choose(&port.types, dtype), dtype, &shape, seed).ok())?
        };
        let repeated = ports.last().filter(|port| port.variadic && !port.optional);
        let mut inputs: Vec<_> = (0..).zip(ports.iter().chain(repeated)).map(input).collect();
        inputs.truncate(inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        let call = Example { attrs: attrs.clone(), inputs, ..Example::default() };
        let mut case = Case::new(operator, None, call);
        if takes_optional {
            case.num_outputs = operator.info.outputs.len();
        }
        cases.push(case);
    };

    let is_allowed =
        |dtype: &DType| ports.first().is_none_or(|port| choose(&port.types, *dtype) == *dtype);
    let listed = ports.first().map_or(&[][..], |port| &port.types);
    let holds_any = listed.contains(&DType::Sequence) || listed.contains(&DType::Map);
    let ordinary = [DType::F32, DType::I64].iter().chain(DType::ALL);
    let others = listed.iter().filter(|dtype| !DType::ALL.contains(dtype));
    let mut types = ordinary.filter(|dtype| holds_any || is_allowed(dtype)).chain(others).copied();
    let commonest = types.next().unwrap_or(DType::F32);
    for size in SIZES {
        [2, 1, 3, 4, 0].into_iter().for_each(|rank| add(commonest, rank, size, false));
    }
    [2, 1].into_iter().for_each(|rank| add(commonest, rank, SIZES[0], true));
    types.for_each(|dtype| add(dtype, 2, SIZES[0], false));
    cases
}

/// `wanted` if it is allowed, or else the first that is.
fn choose<T: Copy + PartialEq>(allowed: &[T], wanted: T) -> T {
    allowed.first().filter(|_| !allowed.contains(&wanted)).copied().unwrap_or(wanted)
}

fn made_up_attr(attr: &AttrInfo) -> Attr {
    let element = match attr.code {
        abi::ATTR_STRING => "a".into(),
        abi::ATTR_TENSOR => Tensor::scalar(1.0_f32).into(),
        _ => Attr::Int(1),
    };
    if attr.list { Attr::List(vec![element; 2]) } else { element }
}

/// A value of the type `dtype`. A container holds tensors of the type `held`, if that is ordinary.
fn value(dtype: DType, held: DType, shape: &[usize], seed: u64) -> Result<Tensor> {
    let held = if DType::ALL.contains(&held) { held } else { DType::F32 };
    match dtype {
        DType::Sequence => {
            let item = |at| random(held, shape, derive_seed(seed, at));
            Tensor::sequence((0..3).map(item).collect::<Result<_>>()?)
        }
        DType::Map => {
            let keys = match held {
                DType::F32 | DType::I64 | DType::F64 if shape.len() != 1 => {
                    Tensor::from_strings(&[3], &["a", "weave", ""])?
                }
                _ => vec![1_i64, 0, 7].into(),
            };
            Tensor::map(keys, random(held, &[3], seed)?)
        }
        DType::None => Ok(Tensor::none()),
        _ => random(dtype, shape, seed),
    }
}

/// Floats between -2 and 2, integers that are valid as sizes and as indices, or words.
pub(super) fn random(dtype: DType, shape: &[usize], seed: u64) -> Result<Tensor> {
    const WORDS: [&str; 5] = ["weave", "", "two words", "naïve", "7"];
    let bits = (0..shape.iter().product::<usize>() as u64).map(|at| derive_seed(seed, at));
    if dtype == DType::String {
        let words: Vec<_> = bits.map(|bits| WORDS[bits as usize % WORDS.len()]).collect();
        return Tensor::from_strings(shape, &words);
    }
    let element = |bits: u64| {
        let float = (bits % 4001) as f64 / 1000.0 - 2.0;
        let bits = match dtype {
            DType::F16 => f16::from_f64(float).to_bits().into(),
            DType::BF16 => bf16::from_f64(float).to_bits().into(),
            DType::F32 => (float as f32).to_bits().into(),
            DType::F64 => float.to_bits(),
            DType::Bool | DType::I2 => bits % 2,
            DType::F8E8M0 => 125 + bits % 4,
            DType::F8E4M3FN | DType::F8E4M3FNUZ | DType::F8E5M2 | DType::F8E5M2FNUZ => {
                (0x30 + bits % 16) | (bits & 0x80)
            }
            _ => 1 + bits % 2,
        };
        bits.to_le_bytes().into_iter().take(dtype.size())
    };
    Tensor::from_bytes(dtype, shape, &bits.flat_map(element).collect::<Vec<_>>())
}
