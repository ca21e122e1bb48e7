//! What becomes of a window's records: finding those that have failed a batch, and restoring the order.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::window::{Batching, Window, shapes};
use super::{Job, complete, size};
use crate::api::Predictor;
use crate::api::reader::Feed;
use crate::base::{Error, ErrorKind, Result, ensure};
use crate::io::data::Record;
use crate::io::output_file::axes;
use crate::tensor::{DType, Tensor, Tensors};

#[derive(Clone)]
enum Fate {
    Unknown,
    /// A piece, and a row of it.
    Row(usize, usize),
    Failed(Error),
}

pub(super) struct Outcome<'o> {
    predictor: &'o Predictor,
    job: &'o Job,
    batching: &'o Batching,
    pub(super) window: &'o Window,
    /// The first record and the outputs of each run that has succeeded.
    pieces: Vec<(usize, Tensors)>,
    fates: Vec<Fate>,
    stop: Option<Error>,
}

/// The error of a job that has no place for a bad record.
pub(super) fn stop(record: &Record, fault: &Error) -> Error {
    let placed = match record.inputs {
        Ok(_) => fault.clone().for_data(&record.span),
        Err(_) => fault.clone().context(record.span.place().0),
    };
    placed.with_advice("to set bad records aside and go on, add `--rejects FILE.jsonl`")
}

impl<'o> Outcome<'o> {
    pub(super) fn new(
        predictor: &'o Predictor,
        job: &'o Job,
        batching: &'o Batching,
        window: &'o Window,
    ) -> Self {
        let fate =
            |it: &Record| it.inputs.as_ref().err().cloned().map_or(Fate::Unknown, Fate::Failed);
        let fates = window.records.iter().map(fate).collect();
        Self { predictor, job, batching, window, pieces: vec![], fates, stop: None }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// Takes the result of a batch. One that has failed for its input is split, and run again.
    pub(super) fn add(&mut self, members: &[usize], result: Result<Tensors>) {
        let error = match result.and_then(|outputs| in_rows(outputs, members.len())) {
            Ok(outputs) => {
                self.batching.learn(size(outputs.iter().map(|it| it.1)) / members.len());
                for (row, &at) in members.iter().enumerate() {
                    self.fates[at] = Fate::Row(self.pieces.len(), row);
                }
                return self.pieces.push((members[0], outputs));
            }
            Err(error) => error,
        };
        let records = &self.window.records;
        let [first, last] =
            [members.iter().min(), members.iter().max()].map(|at| &records[*at.unwrap_or(&0)]);
        let for_all = |error: Error| error.for_data(first.span.to(&last.span));
        self.stop = match members {
            _ if !self.is_for_input(&error) => {
                Some(match self.job.rejects.as_ref().and(error.node()) {
                    Some(_) => for_all(error)
                        .with_advice("no record is set aside for a failure that may pass"),
                    None => for_all(error),
                })
            }
            [_] if self.job.rejects.is_none() => Some(stop(first, &error)),
            &[at] => return self.fates[at] = Fate::Failed(error),
            _ if self.batching.fixed_by.is_some() => Some(for_all(error)),
            _ if !self.predictor.may_run_again(&error) => Some(for_all(error).with_advice(
                "an operator that is not pure has run, so the batch is not split to find the bad \
                 record; to find it or set it aside, use `--batch 1`",
            )),
            _ => return members.chunks(members.len().div_ceil(2)).for_each(|half| self.run(half)),
        };
    }

    /// Whether a failure may be the fault of a record, and not of the machine or a server.
    fn is_for_input(&self, error: &Error) -> bool {
        use ErrorKind::*;
        error.node().is_some()
            && !error.has_lost_state()
            && match error.kind() {
                InvalidInput | Unsupported | Panic => true,
                // A worker may also crash as it starts.
                Crashed => {
                    self.predictor.check_health().err().is_none_or(|it| it.kind() == Unavailable)
                }
                // In this process, a call that hangs would keep its thread, until none is left.
                Deadline => {
                    error.message().contains("CUSTOM_OP_TIMEOUT_MS")
                        && self.predictor.is_pure()
                        && self.predictor.is_isolated(error.plugin())
                }
                _ => false,
            }
    }

    fn run(&mut self, members: &[usize]) {
        if !self.has_stopped() {
            let batch = self.window.stack(members, Feed::of(self.predictor.engine()));
            self.add(
                members,
                batch.and_then(|it| self.predictor.run(complete(it, &self.job.inputs))),
            );
        }
    }

    /// An output that is padded to its batch's longest text would show how the texts were sorted.
    pub(super) fn undo_sorting_if_it_shows(&mut self) {
        let shows = |pair: &[(usize, Tensors)]| {
            let [a, b] =
                [0, 1].map(|at| self.window.records[pair[at].0].inputs.iter().flat_map(shapes));
            a.eq(b) && !have_like_rows(&pair[0].1, &pair[1].1)
        };
        if self.window.is_by_length && !self.has_stopped() && self.pieces.windows(2).any(shows) {
            self.batching.sorts_texts.store(false, Relaxed);
            *self = Self::new(self.predictor, self.job, self.batching, self.window);
            self.batching.choose(&self.window.records, false).iter().for_each(|it| self.run(it));
        }
    }

    /// How many records from the start are settled, and what stops the job after them.
    pub(super) fn settled(&self) -> (usize, Option<Error>) {
        let is_open = |fate: &Fate| match fate {
            Fate::Row(..) => false,
            Fate::Failed(_) => self.job.rejects.is_none(),
            Fate::Unknown => true,
        };
        let count = self.fates.iter().position(is_open).unwrap_or(self.fates.len());
        let bad = self.fault(count).map(|fault| stop(&self.window.records[count], fault));
        (count, bad.or_else(|| self.stop.clone()).or_else(|| self.window.end.clone()))
    }

    pub(super) fn fault(&self, at: usize) -> Option<&Error> {
        if let Fate::Failed(error) = self.fates.get(at)? { Some(error) } else { None }
    }

    /// The good ones of some records, in runs whose rows have one shape: each run's positions and outputs.
    pub(super) fn rows(&self, records: Range<usize>) -> Result<Vec<(Vec<usize>, Tensors)>> {
        let place = |at| {
            if let Fate::Row(piece, row) = self.fates[at] { Some((at, piece, row)) } else { None }
        };
        let places: Vec<_> = records.filter_map(place).collect();
        let outputs = |piece: usize| &self.pieces[piece].1;
        let pool = Feed::of(self.predictor.engine()).pool;
        let run = |places: &[(usize, usize, usize)]| {
            let (first, positions) = (outputs(places[0].1), places.iter().map(|it| it.0).collect());
            let is_whole =
                places.iter().zip(0..).all(|(it, row)| (it.1, it.2) == (places[0].1, row));
            if is_whole && first.iter().all(|it| it.1.shape()[0] == places.len()) {
                return Ok((positions, first.clone()));
            }
            let gather = |(column, (name, like)): (usize, &(_, Tensor))| {
                let all =
                    places.iter().map(|&(_, piece, row)| (&outputs(piece).entries[column].1, row));
                let joined = if like.dtype() == DType::Sequence {
                    Tensor::sequence(all.map(|(it, row)| it.item(row)).collect::<Result<_>>()?)?
                } else {
                    let rows = all
                        .map(|(it, row)| it.slice_at(0, row, pool))
                        .collect::<Result<Vec<_>>>()?;
                    Tensor::stack(rows.iter(), |bytes| pool.storage(bytes))?
                };
                Ok((Clone::clone(name), joined))
            };
            let entries = first.entries.iter().enumerate().map(gather).collect::<Result<_>>()?;
            Ok((positions, Tensors { entries, span: None }))
        };
        let runs = places.chunk_by(|a, b| a.1 == b.1 || have_like_rows(outputs(a.1), outputs(b.1)));
        runs.flat_map(|all| all.chunks(self.batching.size)).map(run).collect()
    }
}

fn have_like_rows(a: &Tensors, b: &Tensors) -> bool {
    a.iter()
        .zip(b.iter())
        .all(|((_, a), (_, b))| a.dtype() == b.dtype() && a.shape()[1..] == b.shape()[1..])
}

/// Each output must have a row for each record, or they would not match. A map is one row.
fn in_rows(mut outputs: Tensors, records: usize) -> Result<Tensors> {
    for (name, tensor) in &mut outputs.entries {
        if tensor.dtype() == DType::Map {
            *tensor = Tensor::sequence(vec![tensor.clone()])?;
        }
        ensure!(
            axes(tensor).first() == Some(&records),
            "output `{name}` is {tensor} for a batch of {records}, but --data needs a row for \
             each record; --input runs the graph once on all the data"
        );
    }
    Ok(outputs)
}
