//! The p-norm that `LpPool` and `GlobalLpPool` take.

use opweave_plugin::{Attr, Node, Result, ensure};

use crate::support::number::Number;

#[derive(Clone, Copy)]
pub(crate) struct Norm(i64);

impl Norm {
    pub(crate) fn attr() -> Attr {
        Attr::new::<i64>("p").doc("The power of the terms, and the root of their sum.").default(2)
    }

    pub(crate) fn new(node: &Node<'_>) -> Result<Self> {
        let p = node.attr("p")?;
        ensure!(p > 0, "`p` must be positive, not {p}");
        Ok(Self(p))
    }

    /// What an element adds to the sum.
    pub(crate) fn power<T: Number>(self, x: T) -> T {
        match self.0 {
            1 => x.abs(),
            2 => x.mul(x),
            p => T::from_f64(x.cast::<f64>().abs().powf(p as f64)),
        }
    }

    /// The norm for a sum.
    pub(crate) fn root<T: Number>(self, sum: T) -> T {
        match self.0 {
            1 => sum,
            2 => T::from_f64(sum.cast::<f64>().sqrt()),
            p => T::from_f64(sum.cast::<f64>().powf(1.0 / p as f64)),
        }
    }
}
