//! `Mod`.

use opweave_plugin::{Attr, Call, Operator};

use super::binary;
use super::zip::{self, Binary};
use crate::support::number::{Exact, Number, with_type};
use crate::support::shared_type;

pub(super) fn operator() -> Operator {
    let doc = "Takes the remainder of `A` divided by `B`. Integers refuse a zero `B`.";
    let fmod = "Whether the result has the sign of `A`, as in C, and not of `B`, as in Python.";
    (binary::pair("Mod", doc).opsets(10..))
        .attr(Attr::new::<bool>("fmod").doc(fmod).default(false))
        .cpu(|node| {
            let is_truncated: bool = node.attr("fmod")?;
            Ok(move |call: &Call<'_>| {
                with_type!(shared_type(call)?, T => binary::fold(call, match is_truncated {
                    true => zip::plain::<Truncated, T>,
                    false => zip::plain::<Floored, T>,
                }).map(drop))
            })
        })
}

struct Truncated;

impl Binary for Truncated {
    fn apply<T: Number>(a: T, b: T) -> Option<T> {
        match (a.to_exact(), b.to_exact()) {
            (Exact::Float(a), Exact::Float(b)) => Some(T::from_f64(a % b)),
            _ => Some(a.sub(a.div(b)?.mul(b))),
        }
    }
}

struct Floored;

impl Binary for Floored {
    fn apply<T: Number>(a: T, b: T) -> Option<T> {
        let (rest, zero) = (Truncated::apply(a, b)?, T::default());
        if rest == zero {
            return Some(if b < zero { zero.neg() } else { zero }); // floats have two zeros
        }
        Some(if (rest < zero) != (b < zero) { rest.add(b) } else { rest })
    }
}
