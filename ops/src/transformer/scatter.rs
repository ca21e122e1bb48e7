//! `TensorScatter`.

use opweave_plugin::{
    Attr, Call, DType, Example, Kernel, Node, Operator, Port, Result, bf16, ensure, f16,
};

use crate::support::inputs::{ANY, Inputs, sample};
use crate::support::number::with_type;
use crate::support::{choice, infer_like_input, onnx, shape};

pub(super) fn operator() -> Operator {
    let types: Vec<_> = (DType::ALL.iter().chain(DType::NARROW).copied())
        .filter(|&it| it != DType::String)
        .collect();
    let port = |name, doc| Port::new(name).doc(doc).types(&types);
    let starts = Port::new("write_indices").doc("Where each sample's update starts, or else 0.");
    let mode = "`linear`, or `circular` to go on from the start at the end.";
    onnx("TensorScatter", "Writes new keys or values into a cache of fixed size.")
        .opsets(24..)
        .input(port("past_cache", "A batch and further axes."))
        .input(port("update", "The same, but perhaps shorter along `axis`."))
        .input(starts.types(&[DType::I64]).rank(1).optional())
        .output(port("present_cache", "The cache with the update.").reuses_input())
        .attr(Attr::new::<i64>("axis").doc("The axis of the tokens.").default(-2))
        .attr(Attr::new::<String>("mode").doc(mode).default("linear"))
        .example(
            Example::new().input(sample(&[2, 3, 2])).input(sample(&[2, 1, 2])).input([2_i64, 0]),
        )
        .infer(|node| {
            Scatter::new(node)?.check(Inputs::Node(node)).and_then(|_| infer_like_input(node))
        })
        .cpu(Scatter::new)
}

struct Scatter {
    axis: i64,
    is_circular: bool,
}

impl Scatter {
    fn new(node: &Node<'_>) -> Result<Self> {
        let is_circular = choice(node, "mode", &[("linear", false), ("circular", true)])?;
        Ok(Self { axis: node.attr("axis")?, is_circular })
    }

    fn check(&self, inputs: Inputs<'_>) -> Result<()> {
        inputs.dtype(&[0, 1])?;
        let Some(cache) = inputs.shape(0) else { return Ok(()) };
        let axis = shape::axis(self.axis, cache.len())?;
        ensure!(axis > 0, "`axis` must not be that of the batch");
        inputs.fit(2, "write_indices", [cache[0]])?;
        let Some(update) = inputs.shape(1) else { return Ok(()) };
        let mut expected = cache.clone();
        expected[axis] = ANY;
        let is_shorter = || cache[axis].size().is_none_or(|size| update[axis].size() <= Some(size));
        ensure!(
            shape::agree(&update, &expected) && is_shorter(),
            "the update {update:?} does not fit into {cache:?}"
        );
        Ok(())
    }

    /// The slices may have several items for each element.
    fn write<T: Copy>(&self, call: &Call<'_>, update: &[T], cache: &mut [T]) -> Result<()> {
        if update.is_empty() {
            return Ok(());
        }
        let shape = call.shape(0)?;
        let axis = shape::axis(self.axis, shape.len())?;
        let (capacity, count) = (shape[axis], call.shape(1)?[axis]);
        let lines: usize = shape[..axis].iter().product();
        let (len, starts) = (
            update.len() / lines / count,
            call.has_input(2).then(|| call.input(2)?.data::<i64>()).transpose()?,
        );
        let pairs = update.chunks_exact(count * len).zip(cache.chunks_exact_mut(capacity * len));
        for (line, (update, cache)) in pairs.enumerate() {
            let start = starts.map_or(0, |starts| starts[line / (lines / shape[0])]);
            let fits = start >= 0 && (self.is_circular || start as usize <= capacity - count);
            ensure!(fits, "index {start} is out of range for writing {count} of {capacity} tokens");
            let start = start as usize % capacity * len;
            let (first, wrapped) = update.split_at(update.len().min(cache.len() - start));
            cache[start..][..first.len()].copy_from_slice(first);
            cache[..wrapped.len()].copy_from_slice(wrapped);
        }
        Ok(())
    }
}

impl Kernel for Scatter {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        self.check(Inputs::Call(call))?;
        let (dtype, update) = (call.dtype(0)?, call.input(1)?);
        let is_done = matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
            && with_type!(dtype, T in [f16, bf16, f32] => match call.reuse::<T>(0, 0)? {
                Some(cache) => self.write(call, update.data()?, cache).map(|()| true),
                None => Ok(false),
            })?;
        if is_done {
            return Ok(());
        }
        // SAFETY: every byte is copied from an input of the same type.
        let cache = unsafe { call.output_bytes(0, dtype, call.shape(0)?)? };
        cache.copy_from_slice(call.input(0)?.bytes()?);
        self.write(call, update.bytes()?, cache)
    }
}
