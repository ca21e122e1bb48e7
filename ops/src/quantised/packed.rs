//! An input in the layout that a kernel reads: packed once if it is a constant, else in each call.

use opweave_plugin::{Block, Call, Element, Node, Result, Shared, TensorRef};

type Fill<'a, T> = dyn Fn(TensorRef<'_>, &mut [T]) -> Result<()> + 'a;

/// How to make `len` elements of an input.
pub(super) struct Recipe<'a, T> {
    len: usize,
    fill: Box<Fill<'a, T>>,
}

impl<'a, T> Recipe<'a, T> {
    pub(super) fn new(
        len: usize,
        fill: impl Fn(TensorRef<'_>, &mut [T]) -> Result<()> + 'a,
    ) -> Self {
        Self { len, fill: Box::new(fill) }
    }
}

#[derive(Default)]
pub(super) struct Packed<T>(Option<Shared<Block<T>>>);

impl<T: Element> Packed<T> {
    /// Packs and releases the input if it is a constant. `layout` names all else that the recipe
    /// depends on.
    pub(super) fn new(
        node: &Node<'_>,
        input: usize,
        layout: &str,
        recipe: Recipe<'_, T>,
    ) -> Result<Self> {
        let Some(tensor) = constant(node, input) else { return Ok(Self(None)) };
        let layout = format!("{layout} of {} {:?}", tensor.dtype(), tensor.shape());
        let block =
            node.shared_block(input, &layout, recipe.len, |to| (recipe.fill)(tensor, to))?;
        node.release_input(input)?;
        Ok(Self(Some(block)))
    }

    pub(super) fn early(&self) -> Option<&[T]> {
        self.0.as_ref().map(|block| &block[..])
    }

    pub(super) fn get<'c>(
        &'c self,
        call: &'c Call<'_>,
        input: usize,
        recipe: Recipe<'_, T>,
    ) -> Result<&'c [T]> {
        if let Some(packed) = self.early() {
            return Ok(packed);
        }
        let packed = call.scratch(recipe.len)?;
        (recipe.fill)(call.input(input)?, packed)?;
        Ok(packed)
    }
}

/// An input that is a constant with at least one element.
pub(super) fn constant<'a>(node: &Node<'a>, input: usize) -> Option<TensorRef<'a>> {
    node.input(input).ok()?.value().filter(|tensor| !tensor.is_empty())
}
