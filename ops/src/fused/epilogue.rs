//! What a product or a convolution does to finished sums while they are in the cache.

use opweave_plugin::{Attr, Call, DType, Node, Operator, Port, Result, ensure};

use super::function;
use crate::elementwise::map::Loop;
use crate::linalg::epilogue::Epilogue;
use crate::simd::Level;
use crate::support::number::Number;
use crate::support::wide;

/// The position of the residual among the inputs.
pub(crate) const RESIDUAL: usize = 3;

pub(crate) type Activation = Box<dyn Fn(Level, Option<&[f32]>, &mut [f32]) + Send + Sync>;

/// Adds the residual, as the fourth input, and the activation.
pub(crate) fn declare(operator: Operator, types: &[DType]) -> Operator {
    let names = "`Clip`, `Gelu`, `HardSigmoid`, `HardSwish`, `LeakyRelu`, `Relu`, `Sigmoid`, `Swish`, `Tanh` or `TanhGelu`.";
    let parameters = "The bounds of `Clip`, or the attributes of another.";
    operator
        .input(
            Port::new("residual")
                .doc("What to add before the activation, in the result's shape.")
                .types(types)
                .optional(),
        )
        .attr(Attr::new::<Option<String>>("activation").doc(names))
        .attr(Attr::new::<Option<Vec<f32>>>("parameters").doc(parameters))
}

pub(crate) fn activation(node: &Node<'_>) -> Result<Option<Activation>> {
    let parameters = node.attr::<Option<Vec<f64>>>("parameters")?.unwrap_or_default();
    let parameters: Vec<_> = parameters.into_iter().map(|parameter| parameter as f32).collect();
    let name = node.attr::<Option<String>>("activation")?;
    name.map(|name| function::named(&name, &parameters)).transpose()
}

/// Refuses a residual that does not have the output's shape.
pub(crate) fn check_residual(call: &Call<'_>, shape: &[usize]) -> Result<()> {
    if let Some(found) = call.has_input(RESIDUAL).then(|| call.shape(RESIDUAL)).transpose()? {
        ensure!(found == shape, "the residual is {found:?}, but the result is {shape:?}");
    }
    Ok(())
}

/// The last steps, after any factor and bias.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ending<'a, T> {
    pub(crate) residual: Option<&'a [T]>,
    pub(crate) activation: Option<(Level, &'a Loop<'a, T>)>,
}

impl<'a> Ending<'a, f32> {
    /// For a call whose output has this shape.
    pub(crate) fn of(
        call: &'a Call<'_>,
        shape: &[usize],
        activation: &'a Option<Activation>,
    ) -> Result<Self> {
        check_residual(call, shape)?;
        let activation =
            activation.as_deref().map(|function| (Level::new(), function as &Loop<'_, f32>));
        Ok(Self { residual: wide::optional(call, RESIDUAL)?, activation })
    }

    /// Calls `compute` with these steps, after a factor and a bias for each column.
    pub(crate) fn as_epilogue<R>(
        self,
        scale: Option<&[f32]>,
        bias: Option<&[f32]>,
        compute: impl FnOnce(&Epilogue<'_>) -> R,
    ) -> R {
        let finish = self
            .activation
            .map(|(level, it)| move |_: usize, sums: &mut [f32]| it(level, None, sums));
        compute(&Epilogue {
            scale,
            bias,
            residual: self.residual,
            finish: finish.as_ref().map(|it| it as _),
        })
    }
}

impl<T: Number> Ending<'_, T> {
    /// Finishes the sums that start at `offset` in the output.
    #[inline(always)]
    pub(crate) fn apply(&self, offset: usize, sums: &mut [T]) {
        if let Some(residual) = self.residual {
            sums.iter_mut().zip(&residual[offset..]).for_each(|(sum, &more)| *sum = sum.add(more));
        }
        if let Some((level, activation)) = self.activation {
            activation(level, None, sums);
        }
    }
}
