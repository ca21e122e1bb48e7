//! Reading records a window at a time, and choosing each window's batches.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;

use crate::api::reader::{Feed, Stage, stack};
use crate::api::{Predictor, lengths};
use crate::base::{Device, Error, Result, ensure};
use crate::graph::{Dim, Input};
use crate::io::data::{DataSet, Record};
use crate::tensor::{DType, Tensors};

const DEFAULT_BATCH: usize = 32;
/// The batches of a window that is sorted: at first, and once the size of the outputs is known.
const BATCHES: (usize, usize) = (8, 64);
/// About the most bytes of a window's inputs, and of its outputs.
const BYTES: usize = 32 << 20;
/// So many bad records end a window, even if its batch is not full.
const MOST_BAD: usize = 4096;

/// How records are put into batches.
pub(super) struct Batching {
    pub(super) size: usize,
    /// The input that allows no other size.
    pub(super) fixed_by: Option<Input>,
    /// Whether records may change places. If so, those of one shape go together.
    sorts: bool,
    /// Whether texts go with those of their length, since a tokenizer pads a batch to its longest.
    pub(super) sorts_texts: AtomicBool,
    /// On a CPU, a batch that is not full costs less than padding does.
    is_on_cpu: bool,
    /// The records of the next window that is sorted.
    window: AtomicUsize,
}

impl Batching {
    pub(super) fn new(
        predictor: &Predictor,
        inputs: &[Input],
        asked: Option<usize>,
    ) -> Result<Self> {
        // A map is one record.
        let fixes = |input: &Input| match (input.dtype(), input.shape()) {
            (DType::Map, _) => Some(1),
            (_, Some(&[Dim::Fixed(size), ..])) => Some(size),
            _ => None,
        };
        let fixed = inputs
            .iter()
            .filter_map(|it| Some((it, fixes(it)?)))
            .min_by_key(|it| it.0.dtype() != DType::Map);
        if let Some(((input, size), asked)) = fixed.zip(asked) {
            let name = input.name();
            ensure!(
                asked == size,
                "input `{name}` is {input}, so --batch must be {size}, not {asked}"
            );
        }
        let size = fixed.map(|it| it.1).or(asked).unwrap_or(DEFAULT_BATCH);
        ensure!(size > 0, "a batch's size must be at least 1");
        let is_open = |dim: &Dim| !matches!(dim, Dim::Fixed(_));
        let varies = |it: &Input| {
            it.dtype() == DType::String
                || it.shape().is_none_or(|it| it.iter().skip(1).any(is_open))
        };
        let sorts = size > 1 && fixed.is_none() && predictor.is_pure() && inputs.iter().any(varies);
        Ok(Self {
            size,
            fixed_by: fixed.map(|it| it.0.clone()),
            sorts,
            sorts_texts: (sorts && inputs.iter().any(|it| it.dtype() == DType::String)).into(),
            is_on_cpu: predictor.device() == Device::Cpu,
            window: size.saturating_mul(BATCHES.0).into(),
        })
    }

    /// Notes how many bytes of output a record has had.
    pub(super) fn learn(&self, bytes: usize) {
        let batches = (BYTES / bytes.max(1) / self.size).clamp(1, BATCHES.1);
        self.window.store(self.size.saturating_mul(batches), Relaxed);
    }

    /// The positions of the records of each batch.
    pub(super) fn choose(&self, records: &[Record], by_length: bool) -> Vec<Vec<usize>> {
        let length =
            |it: &Tensors| if by_length { lengths::longest(it.iter().map(|it| it.1)) } else { 0 };
        let good =
            records.iter().enumerate().filter_map(|(at, it)| Some((at, it.inputs.as_ref().ok()?)));
        let mut good: Vec<_> = good.map(|(at, inputs)| (at, inputs, length(inputs))).collect();
        if self.sorts {
            good.sort_by(|a, b| shapes(a.1).cmp(shapes(b.1)).then(a.2.cmp(&b.2)));
        }
        let (mut batches, mut rest) = (vec![], &good[..]);
        while let [(_, first, length), ..] = rest {
            let suits = |(_, other, own): &&(_, &Tensors, usize)| {
                shapes(first).eq(shapes(other))
                    && (!self.is_on_cpu || lengths::like(*length).contains(own))
            };
            let members: Vec<_> =
                rest.iter().take(self.size).take_while(suits).map(|it| it.0).collect();
            rest = &rest[members.len()..];
            batches.push(members);
        }
        batches
    }
}

/// What the records of a batch must share. A sequence's items need not.
pub(super) fn shapes(record: &Tensors) -> impl Iterator<Item = &[usize]> {
    record.iter().filter(|it| !it.1.dtype().is_container()).map(|it| it.1.shape())
}

pub(super) struct Window {
    /// In the data's order.
    pub(super) records: Vec<Record>,
    pub(super) batches: Vec<Vec<usize>>,
    pub(super) is_by_length: bool,
    /// What stops the job after these records.
    pub(super) end: Option<Error>,
    /// Whether the data is known to end with them.
    pub(super) is_last: bool,
}

impl Window {
    pub(super) fn inputs<'w>(
        &'w self,
        members: &'w [usize],
    ) -> impl Iterator<Item = &'w Tensors> + Clone {
        members.iter().flat_map(|&at| &self.records[at].inputs)
    }

    pub(super) fn stack(&self, members: &[usize], feed: Feed<'_>) -> Result<Tensors> {
        let records: Vec<_> = self.inputs(members).collect();
        let ends = members.iter().min().zip(members.iter().max());
        let span =
            ends.map(|(&first, &last)| self.records[first].span.to(&self.records[last].span));
        Ok(Tensors { span, ..stack(&records, feed)? })
    }
}

/// Gives the batches of each window, after it has sent the window. For none, it gives an empty one.
pub(super) struct Windows {
    data: DataSet,
    batching: Arc<Batching>,
    goes_on: bool,
    sender: Sender<Arc<Window>>,
    /// With how many of its batches have been given.
    current: Option<(Arc<Window>, usize)>,
    /// Those that were sent. Freeing them on the thread that has made them halves a small graph's time.
    sent: Vec<Arc<Window>>,
    has_ended: bool,
}

impl Windows {
    pub(super) fn new(
        data: DataSet,
        batching: Arc<Batching>,
        goes_on: bool,
        sender: Sender<Arc<Window>>,
    ) -> Self {
        Self { data, batching, goes_on, sender, current: None, sent: vec![], has_ended: false }
    }

    fn read(&mut self, feed: Feed<'_>) -> Window {
        let batching @ &Batching { size, sorts, .. } = &*self.batching;
        let wanted = if sorts { batching.window.load(Relaxed) } else { size };
        let needs_all = batching.fixed_by.is_some() && size > 1;
        let (mut records, mut good, mut bytes) = (Vec::with_capacity(wanted.min(4096)), 0, 0);
        let (mut end, mut is_last) = (None, false);
        while !self.has_ended && good < wanted && (bytes < BYTES || good % size > 0) {
            let bad = records.len() - good;
            if (bad >= MOST_BAD || bad > size && bytes >= BYTES) && !(needs_all && good > 0) {
                break;
            }
            match self.data.record(feed.pool) {
                Ok(Some(record)) => {
                    let inputs = record.inputs.iter().flat_map(|it| it.iter().map(|it| it.1));
                    bytes += super::size(inputs.chain(&record.kept))
                        + record.text.as_ref().map_or(0, String::len);
                    good += usize::from(record.inputs.is_ok());
                    self.has_ended = record.inputs.is_err() && !self.goes_on;
                    records.push(record);
                }
                Ok(None) => (self.has_ended, is_last) = (true, true),
                Err(error) => (self.has_ended, end) = (true, Some(error)),
            }
        }
        let is_by_length = batching.sorts_texts.load(Relaxed);
        let mut batches = batching.choose(&records, is_by_length);
        if let Some(input) =
            batching.fixed_by.as_ref().filter(|_| batches.iter().any(|it| it.len() < size))
        {
            let (name, found) = (input.name(), batches[0].len());
            let stop = records
                .last()
                .and_then(|it| Some(super::outcome::stop(it, it.inputs.as_ref().err()?)));
            let which = if batches.len() > 1 { "a batch of one shape" } else { "the last batch" };
            end = end.or(stop.filter(|_| !self.goes_on)).or(Some(Error::invalid(format_args!(
                "{which} has {found} of the {size} records that input `{name}` ({input}) fixes; \
                 pad the data, or give the graph a named batch size"
            ))));
            (records, batches, self.has_ended) = (vec![], vec![], true);
        }
        Window { records, batches, is_by_length, end, is_last }
    }
}

impl Stage for Windows {
    fn next(&mut self, feed: Feed<'_>) -> Result<Option<Tensors>> {
        let (window, given) =
            match self.current.take().filter(|(it, given)| *given < it.batches.len()) {
                Some(current) => current,
                None if self.has_ended => return Ok(None),
                None => {
                    self.sent.retain(|window| Arc::strong_count(window) > 1);
                    let window = Arc::new(self.read(feed));
                    self.sent.push(window.clone());
                    _ = self.sender.send(window.clone());
                    (window, 0)
                }
            };
        let batch = window.batches.get(given).map(|members| window.stack(members, feed));
        self.current = Some((window, given + 1));
        batch.unwrap_or_else(|| Ok(Tensors::default())).map(Some)
    }

    fn restart(&mut self, _: u64) -> Result<()> {
        Err(Error::misuse("a job makes one pass"))
    }
}
