//! `TfIdfVectorizer`.

use std::collections::HashMap;

use opweave_plugin::{
    Attr, Call, DType, Dim, Example, Kernel, Node, Operator, Port, Result, ensure,
};

use crate::ml::table::{Index, Items, Repeats, check_keys};
use crate::ml::{check_len, floats, floats_attr, ints, ints_attr, positive, strings_attr};
use crate::support::cpu::{Core, Cpu};
use crate::support::shape::{self, Dims};
use crate::support::{choice, known_shape, onnx};

/// The work of looking up one item, in the units of [`Cpu::split`].
const LOOKUP_COST: usize = 128;

pub(super) fn operator() -> Operator {
    let (number, list) = (|name, doc| Attr::new::<i64>(name).doc(doc), Attr::new::<Vec<i64>>);
    let x = Port::new("X").doc("N rows of tokens, or one as a vector.").rank(0).rank(1).rank(2);
    let y = Port::new("Y").doc("The columns, for each row.").types(&[DType::F32]);
    let mode = "`TF` for the count, `IDF` for the weight if the count is not 0, or `TFIDF` for \
                their product.";
    let example = (Example::new().attr("mode", "TF").attr("max_skip_count", 0))
        .attr("min_gram_length", 1)
        .attr("max_gram_length", 1)
        .attr("pool_int64s", [7, 8])
        .attr("ngram_counts", [0])
        .attr("ngram_indexes", [0, 1]);
    onnx("TfIdfVectorizer", "Counts the known n-grams in sequences of tokens.")
        .opsets(9..)
        .input(x.types(&[DType::String, DType::I32, DType::I64]))
        .output(y)
        .attr(Attr::new::<String>("mode").doc(mode))
        .attr(number("min_gram_length", "The fewest tokens in an n-gram that counts."))
        .attr(number("max_gram_length", "The most tokens in an n-gram that counts."))
        .attr(number(
            "max_skip_count",
            "The widest gap between tokens. An n-gram's gaps are equal.",
        ))
        .attr(ints_attr("pool_int64s", "The tokens of all known n-grams, from the shortest on."))
        .attr(strings_attr("pool_strings", "The same, if they are strings."))
        .attr(list("ngram_counts").doc("Where in the pool the n-grams of each length start."))
        .attr(list("ngram_indexes").doc("The column of each n-gram."))
        .attr(floats_attr("weights", "The weight of each n-gram. Without it, 1."))
        .example(example.input([8_i64, 8]).output([0.0_f32, 2.0]))
        .infer(|node| {
            let width = width(&ints(node, "ngram_indexes")?)?;
            let shape = known_shape(node, 0).map(|x| output_shape(x, width)).transpose()?;
            node.infer_output(0, Some(DType::F32), shape.as_deref())
        })
        .cpu(Vectorizer::new)
}

fn width(columns: &[i64]) -> Result<usize> {
    let fits = !columns.is_empty() && columns.iter().all(|&column| (0..i64::MAX).contains(&column));
    ensure!(fits, "`ngram_indexes` must have items, and only columns from 0 on");
    Ok(columns.iter().max().map_or(0, |&last| last as usize + 1))
}

fn output_shape(x: &[Dim], width: usize) -> Result<Dims> {
    let shape: Dims =
        x[..x.len().saturating_sub(1)].iter().copied().chain([width.into()]).collect();
    shape::count(&shape).map(|_| shape)
}

/// The n-grams form a trie. The node of a single token is that token's position in the index.
struct Vectorizer {
    tokens: Index,
    /// The node for a node and one more token.
    children: HashMap<(u64, u64), u64>,
    /// For each node, the column and the weight of the n-gram that ends there.
    grams: Vec<Option<(usize, f32)>>,
    width: usize,
    longest: usize,
    /// The greatest distance from one token of an n-gram to the next.
    reach: usize,
    counts: bool,
}

impl Vectorizer {
    fn new(node: &Node<'_>) -> Result<Self> {
        let modes = [("TF", (true, false)), ("IDF", (false, true)), ("TFIDF", (true, true))];
        let (counts, weighs) = choice(node, "mode", &modes)?;
        let (shortest, longest) =
            (positive(node, "min_gram_length")?, positive(node, "max_gram_length")?);
        ensure!(shortest <= longest, "`min_gram_length` is above `max_gram_length`");
        let skips: i64 = node.attr("max_skip_count")?;
        ensure!(skips >= 0, "`max_skip_count` cannot be {skips}");
        let pool = Items::one_of(node, &["pool_int64s", "pool_strings"])?;
        check_keys(pool.dtype(), node.input(0)?.dtype())?;
        let (columns, weights) = (ints(node, "ngram_indexes")?, floats(node, "weights")?);
        if !weights.is_empty() {
            check_len("weights", weights.len(), columns.len())?;
        }

        let (tokens, width) = (Index::new(&pool, Repeats::First), width(&columns)?);
        let (pool, mut bounds) = (tokens.positions(&pool), ints(node, "ngram_counts")?);
        bounds.push(pool.len() as i64);
        let (mut children, mut grams, mut count) = (HashMap::new(), vec![None; pool.len()], 0);
        for (len, bounds) in (1..).zip(bounds.windows(2)) {
            let part = pool.get(bounds[0] as usize..bounds[1] as usize);
            let is_whole = part.is_some_and(|part| part.len() % len == 0);
            ensure!(is_whole, "`ngram_counts` does not mark off whole {len}-grams in the pool");
            for gram in part.unwrap_or_default().chunks_exact(len) {
                count += 1;
                if !(shortest..=longest).contains(&len) {
                    continue;
                }
                ensure!(
                    count <= columns.len(),
                    "`ngram_indexes` has fewer items than there are n-grams"
                );
                let end = gram[1..].iter().fold(gram[0], |parent, &token| {
                    *children.entry((parent, token)).or_insert_with(|| {
                        grams.push(None);
                        grams.len() as u64 - 1
                    })
                });
                let weight =
                    weights.get(count - 1).filter(|_| weighs).map_or(1.0, |&weight| weight);
                let earlier = grams[end as usize].replace((columns[count - 1] as usize, weight));
                ensure!(earlier.is_none(), "the pool has a {len}-gram twice");
            }
        }
        Ok(Self { tokens, children, grams, width, longest, reach: skips as usize + 1, counts })
    }

    fn count(&self, core: Core<'_>, row: &[u64], out: &mut [f32]) -> Result<()> {
        let mut note = |node: u64| {
            if let Some((column, weight)) = self.grams[node as usize] {
                out[column] = if self.counts { out[column] + weight } else { weight };
            }
        };
        let mut work = 0;
        for (start, &first) in
            row.iter().enumerate().filter(|&(_, &token)| token != self.tokens.absent)
        {
            note(first);
            let reach =
                if self.children.is_empty() { 0 } else { self.reach.min(row.len() - start - 1) };
            for distance in 1..=reach {
                let mut node = first;
                for &token in
                    row[start + distance..].iter().step_by(distance).take(self.longest - 1)
                {
                    work += 1;
                    let Some(&child) = self.children.get(&(node, token)) else { break };
                    note(child);
                    node = child;
                }
            }
            if work > 1 << 16 {
                work = 0;
                core.check()?;
            }
        }
        Ok(())
    }
}

impl Kernel for Vectorizer {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (cpu, x, width) = (Cpu::of(call), call.input(0)?, self.width);
        let out =
            call.output::<f32>(0, &shape::sizes(&output_shape(&shape::dims(x.shape()), width)?)?)?;
        let (tokens, len, core) =
            (&*self.tokens.find(call, x)?, x.shape().last().map_or(1, |&len| len), cpu.core());
        cpu.split(out, width, 1 + len.saturating_mul(LOOKUP_COST) / width, &|start, out| {
            out.fill(0.0);
            let mut rows = (start / width..).zip(out.chunks_exact_mut(width));
            rows.try_for_each(|(row, out)| self.count(core, &tokens[row * len..][..len], out))
        })
    }
}
