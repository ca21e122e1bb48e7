//! Which runs can share a batch, joining their inputs, and dividing the outputs among them.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::request::Request;
use crate::api::{Predictor, lengths};
use crate::base::{Device, Error, Result, ensure};
use crate::graph::{Dim, Input, ValueInfo};
use crate::tensor::memory::Pool;
use crate::tensor::{DType, Tensor, Tensors};

pub(super) struct Rows {
    /// For each input: whether it has the rows. The others must be equal throughout a batch.
    is_joined: Vec<bool>,
    hasher: RandomState,
    is_on_cpu: bool,
    /// Whether the outputs are known to have the rows, by their shapes or from a run that went alone.
    is_proven: AtomicBool,
    /// Set once an output has had no row for each of the batch's. It could again have them by chance.
    has_failed: AtomicBool,
}

/// The name of a first axis. Some exporters make up a new one for each size that they do not know.
fn name(shape: Option<&[Dim]>) -> Option<&str> {
    match shape?.first()? {
        Dim::Named(name) if !name.starts_with("unk__") => Some(name),
        _ => None,
    }
}

fn is_open(shape: Option<&[Dim]>) -> bool {
    shape.is_none_or(|shape| !matches!(shape.first(), None | Some(Dim::Fixed(_))))
}

impl Rows {
    pub(super) fn of(predictor: &Predictor) -> Result<Self> {
        if let Some(node) = predictor.ordered_node() {
            return Err(Error::invalid(format_args!("node `{node}` has ordered state")));
        }
        ensure!(predictor.settings.device_outputs.is_empty(), "some outputs stay on the device");
        for output in predictor.outputs() {
            let has_rows = match output.dtype {
                Some(DType::Sequence) => {
                    output.item_types.first().is_none_or(|it| *it == DType::Map)
                }
                Some(DType::Map) => false,
                _ => is_open(output.shape.as_deref()),
            };
            ensure!(has_rows, "output `{}` is {output}, which has no rows to divide", output.name);
        }
        let inputs = predictor.inputs();
        let names = || inputs.iter().filter_map(|input| name(input.shape()));
        let mut kept = predictor.outputs().iter().filter_map(|it| name(it.shape.as_deref()));
        let rows = kept.find(|&kept| names().any(|it| it == kept)).or_else(|| names().next());
        for output in predictor.outputs().iter().filter(|it| it.dtype != Some(DType::Sequence)) {
            let Some([first, later @ ..]) = output.shape.as_deref() else { continue };
            let is_rows = |dim: &Dim| matches!(dim, Dim::Named(it) if Some(&**it) == rows);
            let mut others = inputs.iter().filter_map(|it| it.shape()?.get(1..)).flatten();
            let is_other = matches!(first, Dim::Named(_)) && others.any(|it| it == first)
                || name(output.shape.as_deref()).is_some_and(|it| names().any(|name| name == it))
                    && !is_rows(first);
            ensure!(
                !is_other && !later.iter().any(is_rows),
                "output `{}` is {output}, which does not have the batch as its first axis alone",
                output.name
            );
        }
        let has_rows = |input: &Input| {
            is_open(input.shape())
                && !input.dtype().is_container()
                && name(input.shape()).is_none_or(|it| Some(it) == rows)
        };
        let is_joined: Vec<_> = inputs.iter().map(has_rows).collect();
        ensure!(is_joined.contains(&true), "no input has a first axis of open size");
        let is_on_cpu = predictor.settings.device == Device::Cpu;
        let is_known =
            |it: &ValueInfo| name(it.shape.as_deref()).is_some_and(|it| Some(it) == rows);
        let is_proven = predictor.outputs().iter().all(is_known).into();
        Ok(Self {
            is_joined,
            is_proven,
            hasher: RandomState::new(),
            is_on_cpu,
            has_failed: false.into(),
        })
    }

    pub(super) fn may_join(&self) -> bool {
        self.is_proven.load(Relaxed) && !self.has_failed.load(Relaxed)
    }

    /// Copies the inputs that a whole batch takes from its first member, if they are only lent. That
    /// caller may leave, and change them.
    pub(super) fn detach(&self, inputs: &mut [Tensor], pool: &Arc<Pool>) -> Result<()> {
        let mut shared = inputs.iter_mut().zip(&self.is_joined).filter(|it| !it.1);
        shared.try_for_each(|(input, _)| input.clone().unlent(pool).map(|own| *input = own))
    }

    /// How many rows a run has, and a hash of all that its batch must share. `None` if it cannot join one.
    pub(super) fn classify(&self, inputs: &[Tensor]) -> Option<(usize, u64)> {
        (inputs.len() == self.is_joined.len()).then_some(())?;
        let (mut rows, mut hasher) = (None, self.hasher.build_hasher());
        for (tensor, &is_joined) in inputs.iter().zip(&self.is_joined) {
            tensor.dtype().name().hash(&mut hasher);
            if tensor.dtype() == DType::None {
                continue;
            }
            let elements = tensor.raw().ok().filter(|_| !tensor.dtype().is_container())?;
            if is_joined {
                let (&first, rest) = tensor.shape().split_first()?;
                (first > 0 && *rows.get_or_insert(first) == first).then_some(())?;
                rest.hash(&mut hasher);
            } else {
                (tensor.shape(), elements).hash(&mut hasher);
            }
        }
        Some((rows?, hasher.finish()))
    }

    /// The [length](lengths) of a run's longest text, if that matters.
    pub(super) fn length(&self, inputs: &[Tensor]) -> usize {
        let joined = inputs.iter().zip(&self.is_joined).filter(|it| *it.1 && self.is_on_cpu);
        lengths::longest(joined.map(|it| it.0))
    }

    /// The inputs of a batch, whose members have the same key.
    pub(super) fn join(&self, members: &[Arc<Request>], pool: &Arc<Pool>) -> Result<Vec<Tensor>> {
        let rows = members.iter().map(|member| member.rows).sum();
        let join = |(at, first): (usize, &Tensor)| {
            if !self.is_joined[at] || first.dtype() == DType::None {
                return Ok(first.clone());
            }
            let shape = [&[rows], &first.shape()[1..]].concat();
            let parts = members.iter().map(|member| &member.inputs[at]);
            Tensor::concatenate(&shape, parts, |bytes| pool.storage(bytes))
        };
        members[0].inputs.iter().enumerate().map(join).collect()
    }

    /// Each member's outputs. They are copies, so that none keeps another's rows alive or can reach them.
    pub(super) fn divide(
        &self,
        outputs: Tensors,
        members: &[Arc<Request>],
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensors>> {
        let rows: usize = members.iter().map(|member| member.rows).sum();
        // The items of other sequences need not be rows, even if there are as many.
        let has_rows = |it: &Tensor| match it.dtype() {
            DType::Sequence => {
                it.len() == rows && it.item(0).is_ok_and(|it| it.dtype() == DType::Map)
            }
            dtype => !dtype.is_container() && it.shape().first() == Some(&rows),
        };
        if members[0].key.is_some() {
            let fits = outputs.iter().all(|(_, tensor)| has_rows(tensor));
            if fits { &self.is_proven } else { &self.has_failed }.store(true, Relaxed);
        }
        if members.len() == 1 {
            return Ok(vec![outputs]);
        }
        ensure!(!self.has_failed.load(Relaxed), "an output has no row for each of the batch's");
        let mut end = 0;
        let own = |member: &Arc<Request>| {
            end += member.rows;
            let part = |(name, tensor): &(Arc<str>, Tensor)| {
                Ok((name.clone(), copy(tensor, end - member.rows..end, pool)?))
            };
            Ok(Tensors {
                entries: outputs.entries.iter().map(part).collect::<Result<_>>()?,
                span: None,
            })
        };
        members.iter().map(own).collect()
    }
}

fn copy(tensor: &Tensor, rows: Range<usize>, pool: &Arc<Pool>) -> Result<Tensor> {
    match (tensor.dtype(), tensor.as_table()) {
        (_, Some((keys, values))) => Tensor::table(keys, values.copy_rows(rows, pool)?),
        (DType::Sequence, _) => {
            Tensor::sequence(rows.map(|row| tensor.item(row)).collect::<Result<_>>()?)
        }
        _ => tensor.copy_rows(rows, pool),
    }
}
