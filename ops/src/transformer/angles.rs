//! The angles by which rotary embeddings turn the pairs of a head.

use opweave_plugin::{Attr, Call, Node, Operator, Result};

use super::table;

/// The cosines and sines of each token of a batch.
pub(super) struct Angles<'a> {
    tables: [&'a mut [f32]; 2],
    pairs: usize,
    is_interleaved: bool,
}

impl<'a> Angles<'a> {
    /// Looks them up in the input `cos` and the next one.
    pub(super) fn new(
        call: &'a Call<'_>,
        cos: usize,
        tokens: usize,
        is_interleaved: bool,
        position: &dyn Fn(usize) -> i64,
    ) -> Result<Self> {
        let rows = |input| table::rows(call, input, tokens, position);
        let tables = [rows((cos, "cos_cache"))?, rows((cos + 1, "sin_cache"))?];
        Ok(Self { tables, pairs: call.shape(cos)?.last().copied().unwrap_or(0), is_interleaved })
    }

    /// Turns the first elements of one of a token's heads.
    pub(super) fn turn(&self, token: usize, head: &mut [f32]) {
        let [cos, sin] =
            self.tables.each_ref().map(|table| &table[token * self.pairs..][..self.pairs]);
        let turn = |x: &mut f32, y: &mut f32, (cos, sin): (&f32, &f32)| {
            (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        };
        if self.is_interleaved {
            let pairs = head.as_chunks_mut::<2>().0.iter_mut();
            pairs.zip(cos.iter().zip(sin)).for_each(|([x, y], angle)| turn(x, y, angle));
        } else {
            let (xs, ys) = head.split_at_mut(self.pairs);
            xs.iter_mut()
                .zip(ys)
                .zip(cos.iter().zip(sin))
                .for_each(|((x, y), angle)| turn(x, y, angle));
        }
    }
}

/// Which pairs follow a token's position in time, in height and in width.
pub(super) struct Sections {
    sizes: [usize; 3],
    take_turns: bool,
    scale: f32,
}

impl Sections {
    pub(super) fn declare(operator: Operator) -> Operator {
        let layout = "Whether the three take turns, rather than each having consecutive pairs.";
        operator
            .attr(
                Attr::new::<[usize; 3]>("mrope_section").doc("How many pairs each position turns."),
            )
            .attr(Attr::new::<bool>("mrope_layout").doc(layout).default(false))
            .attr(
                Attr::new::<f32>("scale").doc("The factor of the cosines and sines.").default(1.0),
            )
    }

    pub(super) fn new(node: &Node<'_>) -> Result<Self> {
        Ok(Self {
            sizes: node.attr("mrope_section")?,
            take_turns: node.attr("mrope_layout")?,
            scale: node.attr("scale")?,
        })
    }

    pub(super) fn pairs(&self) -> usize {
        self.sizes.into_iter().fold(0, usize::saturating_add)
    }

    fn of(&self, pair: usize) -> usize {
        match self.take_turns {
            true if pair / 3 < self.sizes[pair % 3] => pair % 3,
            true => 0,
            false => {
                usize::from(pair >= self.sizes[0])
                    + usize::from(pair >= self.sizes[0] + self.sizes[1])
            }
        }
    }

    /// Takes each pair's angle from those of its position.
    pub(super) fn combine<'a>(&self, [mut first, second, third]: [Angles<'a>; 3]) -> Angles<'a> {
        for (which, table) in first.tables.iter_mut().enumerate() {
            for (at, x) in table.iter_mut().enumerate() {
                *x = self.scale
                    * [*x, second.tables[which][at], third.tables[which][at]]
                        [self.of(at % first.pairs)];
            }
        }
        first
    }
}
