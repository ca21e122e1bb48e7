//! `Unique`.

use std::cmp::Ordering;

use opweave_plugin::{Attr, Call, DType, Dim, Kernel, Node, Operator, Port, Result};

use super::compress::{axis_attr, infer_sliced, sliced};
use crate::movement::pick;
use crate::support::number::Number;
use crate::support::wide::{self, with_wide};
use crate::support::{known_shape, microsoft, onnx, shape};

pub(super) fn operators() -> [Operator; 2] {
    let list = |name, doc| Port::new(name).doc(doc).types(&[DType::I64]).rank(1);
    let inverse = "For each slice of the input, the index of its equal in the first output.";
    let counts = "How often each occurs.";
    let sorted = "Whether they are in rising order, and not in that of their first occurrences.";
    [
        onnx(
            "Unique",
            "Finds the distinct slices along an axis. All NaNs are equal, and greatest.",
        )
        .opsets(11..)
        .input(Port::new("X").doc("A tensor of any type."))
        .output(Port::new("Y").doc("The distinct slices."))
        .output(list("indices", "Where each first occurs.").optional())
        .output(list("inverse_indices", inverse).optional())
        .output(list("counts", counts).optional())
        .attr(axis_attr())
        .attr(Attr::new::<bool>("sorted").doc(sorted).default(true))
        .infer(|node| infer(node, infer_sliced(node)?, STANDARD))
        .cpu(|node| {
            let (axis, is_sorted) = (node.attr("axis")?, node.attr("sorted")?);
            Ok(Unique { axis, is_sorted, lists: STANDARD })
        }),
        microsoft("Unique", "Finds the distinct elements of a vector, in the order they occur in.")
            .input(Port::new("x").doc("A vector of any type.").rank(1))
            .output(Port::new("y").doc("The distinct elements.").rank(1))
            .output(list("idx", inverse))
            .output(list("counts", counts))
            .infer(|node| {
                let x = known_shape(node, 0).unwrap_or(&[Dim::UNKNOWN]);
                infer(node, Some(sliced(x, None)?), &STANDARD[1..])
            })
            .cpu(|_| Ok(Unique { axis: None, is_sorted: false, lists: &STANDARD[1..] })),
    ]
}

/// What an output after the first holds.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    Firsts,
    Inverse,
    Counts,
}

const STANDARD: &[Listing] = &[Listing::Firsts, Listing::Inverse, Listing::Counts];

fn infer(node: &Node<'_>, input: Option<(shape::Dims, usize)>, lists: &[Listing]) -> Result<()> {
    let mut slices = Dim::UNKNOWN;
    let shape = input.map(|(mut shape, axis)| {
        slices = std::mem::replace(&mut shape[axis], Dim::UNKNOWN);
        shape
    });
    for (index, &list) in (1..node.num_outputs()).zip(lists) {
        let len = if list == Listing::Inverse { slices } else { Dim::UNKNOWN };
        node.infer_output(index, Some(DType::I64), Some(&[len]))?;
    }
    node.infer_output(0, node.input(0)?.dtype(), shape.as_deref())
}

struct Unique {
    axis: Option<i64>,
    is_sorted: bool,
    lists: &'static [Listing],
}

/// Compares the elements or the slices at two indices.
type Compare<'a> = dyn Fn(usize, usize) -> Ordering + 'a;

/// Not generic, since sorting is much code.
fn sort(indices: &mut [i64], compare: &Compare<'_>) {
    indices.sort_unstable_by(|&i, &j| compare(i as usize, j as usize).then(i.cmp(&j)));
}

impl Unique {
    fn numbers<T: Number>(&self, call: &Call<'_>) -> Result<()> {
        let x = wide::input::<T>(call, 0)?;
        self.find(call, &|i, j| {
            x[i].partial_cmp(&x[j]).unwrap_or_else(|| x[i].is_nan().cmp(&x[j].is_nan()))
        })
    }

    fn find(&self, call: &Call<'_>, elements: &Compare<'_>) -> Result<()> {
        let (shape, axis) = sliced(&shape::dims(call.shape(0)?), self.axis)?;
        let mut shape = shape::sizes(&shape)?;
        let (size, width) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
        let len = shape[..axis].iter().product::<usize>() * width;
        let slices = |i: usize, j: usize| {
            let offsets = (0..len).map(|at| at / width * size * width + at % width);
            let mut orders = offsets.map(|at| elements(at + i * width, at + j * width));
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        let slices: &Compare<'_> = if len == 1 { elements } else { &slices };

        let (order, inverse) = (call.scratch::<i64>(size)?, call.scratch::<i64>(size)?);
        order.iter_mut().zip(0..).for_each(|(to, index)| *to = index);
        sort(order, slices);
        // The first of each run of equals moves to the front of `order`, and `inverse` names it.
        let mut count = 0;
        for at in 0..size {
            let index = order[at];
            if count == 0 || slices(order[count - 1] as usize, index as usize).is_ne() {
                (order[count], count) = (index, count + 1);
            }
            inverse[index as usize] = order[count - 1];
        }
        let firsts = &mut order[..count];
        if !self.is_sorted {
            sort(firsts, &|_, _| Ordering::Equal);
        }
        let (ranks, counts) = (call.scratch::<i64>(size)?, call.scratch::<i64>(count)?);
        firsts.iter().zip(0..).for_each(|(&first, rank)| ranks[first as usize] = rank);
        counts.fill(0);
        for first in inverse.iter_mut() {
            *first = ranks[*first as usize];
            counts[*first as usize] += 1;
        }

        for (index, list) in (1..call.num_outputs()).zip(self.lists) {
            let list = match list {
                Listing::Firsts => &*firsts,
                Listing::Inverse => &*inverse,
                Listing::Counts => &*counts,
            };
            call.output(index, &[list.len()])?.copy_from_slice(list);
        }
        shape[axis] = count;
        pick(call, firsts, size, width, &shape)
    }
}

impl Kernel for Unique {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        match call.dtype(0)? {
            DType::String => {
                let x = call.input(0)?.strings()?;
                self.find(call, &|i, j| x.bytes(i).cmp(x.bytes(j)))
            }
            dtype => with_wide!(dtype, T => self.numbers::<T>(call)),
        }
    }
}
