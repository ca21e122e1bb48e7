//! One call of a stand-in: sending it, serving its nested calls, and trying it again after a crash.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use opweave_abi as abi;
use parking_lot::Mutex;

use super::lane::Lane;
use super::new_id;
use super::pack::{Value, map_present, pack_all, unpack_all};
use super::patience::Patience;
use super::process::{POLL, Process};
use super::proxy::{Callee, supervisor};
use super::reports::Left;
use super::supervisor::Setback;
use super::wire::{self, Input, Nested, Reply, Request, Run};
use crate::base::{Alarm, Error, Result};
use crate::operator::host::{self, Frame, Outputs};
use crate::tensor::{DType, Tensor};

/// How many calls that were to finish later may want a spare at once. With only one, a call that hangs
/// would hold up the rest, and the spare would be shut down after each.
const RETRYING_THREADS: usize = 8;

pub(super) fn run(frame: &Frame<'_>, callee: &Callee) -> Result<()> {
    let supervisor = supervisor(&callee.proxy.spec)?;
    let main = supervisor.main(&|| frame.is_cancelled());
    let home = callee.state.as_ref().map_or(0, |state| state.home.load(Relaxed));
    let claim = main.map(|main| supervisor.helpers.choose(main, home));
    match claim.and_then(|claim| attempt(frame, callee, &claim.process, true)) {
        Ok(None) => {}
        Ok(Some(outputs)) => frame.adopt(Ok(outputs)),
        Err(Setback::Lost(_)) if frame.kernel.operator.is_removable() => repeat(frame, callee),
        Err(setback) => frame.adopt(Err(setback.into())),
    }
    Ok(())
}

fn repeat(frame: &Frame<'_>, callee: &Callee) {
    let alone = supervisor(&callee.proxy.spec).and_then(|supervisor| {
        supervisor.alone(&|| frame.is_cancelled(), |spare| {
            frame.start_over();
            attempt(frame, callee, spare, false)
        })
    });
    frame.adopt(alone.map(Option::unwrap_or_default));
}

/// Ends the calls that were to finish later in a worker that has gone.
pub(super) fn end_orphans(orphans: Vec<Left>, process: &Process, end: &Error) {
    let mut repeatable = VecDeque::new();
    for Left { call, patience, callee, .. } in orphans {
        let Some(frame) = call.frame() else { continue };
        let own = patience.verdict.clone().or_else(|| patience.lateness(process));
        // This stands unless another attempt is made. That could start no nested call, without a body.
        frame.adopt(Err(own.clone().unwrap_or_else(|| end.clone())));
        if own.is_none() && frame.kernel.operator.is_removable() && !frame.has_started_calls() {
            repeatable.push_back((callee, call));
        }
    }
    // Whoever restarts the worker joins this thread, and must not wait for these.
    let (count, queue) = (repeatable.len(), Arc::new(Mutex::new(repeatable)));
    for queue in std::iter::repeat_n(queue, count.min(RETRYING_THREADS)) {
        _ = thread::Builder::new().name("opweave-retry".into()).spawn(move || {
            for orphan in std::iter::from_fn(|| queue.lock().pop_front()) {
                orphan.1.frame().inspect(|frame| repeat(frame, &orphan.0));
            }
        });
    }
}

/// Returns `None` if the call has been left to finish later, which only one that `may_leave` is.
fn attempt(
    frame: &Frame<'_>,
    callee: &Callee,
    process: &Arc<Process>,
    may_leave: bool,
) -> Result<Option<Outputs>, Setback> {
    if let Some(state) = &callee.state
        && ![0, process.id].contains(&state.home.load(Relaxed))
    {
        return Err(Error::state_lost().into());
    }
    for is_last in [false, true] {
        let id = new_id();
        let patience = Patience::new(&frame.kernel.name, id, process.launch.timeout);
        let (in_flight, nested_crash, alarm) = (Some(process.calls.clone()), None, None);
        let mut attempt =
            Attempt { frame, callee, process, id, patience, in_flight, nested_crash, alarm };
        let finishes_later = frame.kernel.operator.finishes_later;
        if finishes_later {
            process.expect(id);
        }
        let answer = process.with_lane(|lane| attempt.converse(lane));
        let result = match answer {
            Ok(Answer::Outputs(outputs)) => Some(Ok(Some(outputs))),
            Ok(Answer::Returned) if finishes_later => Some(attempt.finish_later(may_leave)),
            Ok(Answer::NoKernel) if !is_last => None,
            Ok(_) => Some(Err(process.lose(wire::garbled()))),
            Err(setback) => Some(Err(setback)),
        };
        if finishes_later {
            process.forget(id);
        }
        match result {
            None => callee.proxy.create_in(process, &|| frame.is_cancelled())?,
            Some(result) => return attempt.judge(result),
        }
    }
    Err(process.lose(wire::garbled()))
}

enum Answer {
    Outputs(Outputs),
    Returned,
    NoKernel,
}

struct Attempt<'a> {
    frame: &'a Frame<'a>,
    callee: &'a Callee,
    process: &'a Arc<Process>,
    id: u64,
    patience: Patience,
    in_flight: Option<Arc<()>>,
    /// The error of a nested call that has crashed.
    nested_crash: Option<Error>,
    /// Stops its nested calls when it times out.
    alarm: Option<Alarm>,
}

impl Attempt<'_> {
    fn judge(self, result: Result<Option<Outputs>, Setback>) -> Result<Option<Outputs>, Setback> {
        if self.process.end().is_none() && !matches!(result, Ok(None)) {
            self.process.has_served.store(true, Relaxed);
        }
        match (result, self.nested_crash) {
            (Ok(None), _) => Ok(None),
            // Trying it again would crash again, at every level of the nesting.
            (Err(Setback::Lost(_)), Some(cause)) => Err(cause.into()),
            (result, _) if self.patience.verdict.is_some() => result,
            (result, _) => {
                self.patience.lateness(self.process).map_or(result, |late| Err(late.into()))
            }
        }
    }

    fn converse(&mut self, held: &mut Option<Lane>) -> Result<Answer, Setback> {
        let (frame, process) = (self.frame, self.process);
        let mut request = Request::Run(self.describe(held.as_mut().ok_or_else(wire::garbled)?)?);
        loop {
            let lane = held.as_mut().ok_or_else(|| process.lose(wire::garbled()))?;
            let reply =
                process.exchange(lane, &request, &mut self.patience, &|| frame.is_cancelled());
            if !matches!(reply, Ok(Reply::NoKernel)) {
                self.callee.state.iter().for_each(|state| state.home.store(process.id, Relaxed));
            }
            // From here on the worker is waiting for an answer, so a failure is sent and not returned.
            request = match reply? {
                Reply::Done(values) => {
                    let outputs = unpack_all(&values, lane, &frame.resources().host);
                    lane.check().map_err(|error| process.lose(error))?;
                    return outputs.map(Answer::Outputs).map_err(|it| process.lose_if_garbled(it));
                }
                Reply::Returned => return Ok(Answer::Returned),
                Reply::NoKernel => return Ok(Answer::NoKernel),
                Reply::Start(nested) => {
                    let nested = self.allow_nested().and_then(|()| self.unpack(nested, lane));
                    let ticket = self.lending(held, || frame.start_nested(nested?));
                    Request::Started(ticket.map_err(Into::into))
                }
                Reply::Wait(ticket) => {
                    let is_open = frame.has_ticket(ticket);
                    let outputs = self.lending(held, || frame.wait_for_nested(ticket));
                    if is_open {
                        self.patience.excuse();
                    }
                    let lane = held.as_mut().ok_or_else(|| process.lose(wire::garbled()))?;
                    Request::Ended(outputs.and_then(|it| pack_all(&it, lane)).map_err(Into::into))
                }
                other => return Err(process.unexpected(other)),
            };
            self.patience.check(process, frame.is_cancelled());
        }
    }

    /// A call that has been told to stop may start no more nested ones, so its waits for them end.
    fn allow_nested(&mut self) -> Result<()> {
        if let Some(late) = self.patience.lateness(self.process) {
            return Err(late);
        } else if self.frame.is_cancelled() {
            return Err(Error::cancelled());
        }
        if let Some((at, timeout)) = self.patience.due().filter(|_| self.alarm.is_none()) {
            let process = Arc::downgrade(self.process);
            let is_running = move || process.upgrade().is_some_and(|it| it.end().is_none());
            self.alarm = self.frame.stop_run_at(at, timeout, is_running)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn describe(&self, lane: &mut Lane) -> Result<Run> {
        let (Callee { proxy, state }, frame) = (self.callee, self.frame);
        let input = |(at, input): (usize, &Option<Tensor>)| {
            let Some(input) = input else { return Ok(Input::Omitted) };
            let known = proxy.inputs.get(at).and_then(|known| known.as_ref()?.constant.as_ref());
            if input.address().is_null()
                || frame.kernel.operator.input(at).has(abi::PORT_SHAPE_ONLY)
            {
                Ok(Input::Given(Value::outline(input)))
            } else if known.is_some_and(|constant| constant.is_clone_of(input)) {
                Ok(Input::Constant)
            } else {
                Value::pack(input, lane).map(Input::Given)
            }
        };
        let (run, seed) = frame.settings();
        Ok(Run {
            id: self.id,
            kernel: proxy.id,
            ordered_state: state.as_ref().map(|state| state.id),
            inputs: frame.inputs.iter().enumerate().map(input).collect::<Result<_>>()?,
            seed,
            run_seed: run.seed,
            time_left: self.patience.time_left(run.deadline),
        })
    }

    #[inline(never)]
    fn unpack(&self, nested: Nested, lane: &mut Lane) -> Result<Box<host::Request>> {
        let Nested { domain, name, opset, attrs, inputs, num_outputs, given } = nested;
        let pool = &self.frame.resources().host;
        let attrs = attrs.into_iter().map(|(name, attr)| Ok((name, attr.unpack(lane, pool)?)));
        let attrs = attrs.collect::<Result<_>>()?;
        let inputs = map_present(&inputs, |input| input.unpack(lane, pool))?;
        let given = map_present(&given, |given| match given {
            Value::Outline(dtype, shape) if dtype.get()? != DType::String => {
                Tensor::allocate(pool, dtype.get()?, shape, 0)
            }
            _ => Err(wire::garbled()),
        })?;
        lane.check()?;
        Ok(Box::new(host::Request { domain, name, opset, attrs, inputs, num_outputs, given }))
    }

    /// Does something for a nested call, which may use the lane if it runs on this thread.
    fn lending<T>(
        &mut self,
        held: &mut Option<Lane>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        held.take().into_iter().for_each(|lane| self.process.lend(lane));
        let result = work();
        *held = self.process.take_lent();
        if let Err(error) = &result
            && error.origin().is_some()
            && self.process.end().is_some()
        {
            self.nested_crash.get_or_insert_with(|| error.clone());
        }
        result
    }

    fn finish_later(&mut self, may_leave: bool) -> Result<Option<Outputs>, Setback> {
        let Self { frame, process, id, .. } = *self;
        if let Some(call) = frame.keep_open().filter(|_| may_leave) {
            let (callee, patience) = (self.callee.clone(), self.patience.clone());
            if process.leave(id, Left { call, callee, patience, _in_flight: self.in_flight.take() })
            {
                return Ok(None);
            }
        }
        loop {
            if let Some(result) = process.take_result(id) {
                return Ok(Some(result?));
            }
            self.patience.check(process, frame.is_cancelled());
            process.check_is_alive(&self.patience)?;
            thread::sleep(POLL);
        }
    }
}
