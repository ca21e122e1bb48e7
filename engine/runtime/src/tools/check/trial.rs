//! Going through an operator's cases, and judging each.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_abi as abi;

use super::bench::{Bench, Feeding, Mishap};
use super::cases::{self, Case};
use super::margins::FILLINGS;
use super::review::Review;
use super::{Event, compare, inference, timing};
use crate::api::Engine;
use crate::base::{Device, Error, ErrorKind};
use crate::operator::Operator;
use crate::tensor::Tensor;

/// The most faults, and the most warnings, that are told of one operator.
const MOST_FINDINGS: usize = 3;
/// The checks with threads and clocks get the examples, and this many made-up calls of each size.
const MOST_TIMED: usize = 2;
/// How many more calls must show that a result follows the filling of memory.
const CONFIRMATIONS: usize = 30;

pub(super) struct Trial<'r> {
    operator: Arc<Operator>,
    cpu: Option<Bench>,
    gpu: Option<Bench>,
    report: &'r mut dyn FnMut(Event),
}

/// What has been learnt so far.
#[derive(Default)]
struct Tally {
    checked: usize,
    /// The faults and the warnings, without their cases and numbers.
    findings: [HashSet<String>; 2],
    /// Of the made-up calls, the first refusal, and the first panic on ordinary inputs.
    refusal: Option<String>,
    panic: Option<String>,
}

impl<'r> Trial<'r> {
    pub(super) fn new(
        engine: &Engine,
        operator: Arc<Operator>,
        patience: Duration,
        report: &'r mut dyn FnMut(Event),
    ) -> Self {
        let has = |device| operator.kernel(device).is_some();
        let cpu =
            has(abi::DEVICE_CPU).then(|| Bench::with_margins(engine, operator.clone(), patience));
        let has_gpu = has(abi::DEVICE_CUDA) && engine.config().device != Device::Cpu;
        let gpu = has_gpu.then(|| Bench::on(engine, operator.clone(), patience));
        Self { operator, cpu, gpu, report }
    }

    /// Returns the number of cases that could be judged.
    pub(super) fn run(mut self) -> usize {
        let Some(patience) = self.cpu.as_ref().or(self.gpu.as_ref()).map(|bench| bench.patience)
        else {
            (self.report)(Event::Warning(
                "it was not checked: it has no kernel for this device".into(),
            ));
            return 0;
        };
        let (mut tally, mut queue) = (Tally::default(), VecDeque::new());
        for (number, example) in (1..).zip(self.operator.examples.clone()) {
            match example {
                Ok(call) => queue.push_back(Case::new(&self.operator, Some(number), call)),
                Err(error) => {
                    self.tell(&mut tally, true, &format!("example {number}"), error.message())
                }
            }
        }
        queue.extend(cases::made_up(&self.operator));

        let (start, mut seen, mut timed) = (Instant::now(), HashSet::new(), [0; 2]);
        let mut passed = vec![];
        while let Some(case) = queue.pop_front() {
            let label = case.to_string();
            let is_overdue =
                case.example.is_none() && tally.checked > 0 && start.elapsed() > patience;
            if is_overdue || !seen.insert((label.clone(), case.num_outputs)) {
                continue;
            }
            let timed = &mut timed[usize::from(case.tensors().any(|input| input.len() > 1000))];
            let is_timed = case.example.is_some() || (*timed < MOST_TIMED && !case.is_degenerate());
            match self.judge(&case, is_timed) {
                Ok(warning) => {
                    tally.checked += 1;
                    *timed += usize::from(is_timed && case.example.is_none());
                    warning.inspect(|warning| self.tell(&mut tally, false, &label, warning));
                    if case.example.is_some() || !case.is_degenerate() {
                        case.degenerations().into_iter().for_each(|case| queue.push_front(case));
                        let has_elements = case.tensors().all(|input| !input.is_empty());
                        passed.extend(has_elements.then_some(case));
                    }
                }
                Err(Mishap::Refused(error)) => self.weigh_refusal(&mut tally, &case, &error),
                Err(Mishap::Fault(fault)) => self.tell(&mut tally, true, &label, &fault),
                Err(Mishap::Stuck(fault)) => {
                    (self.report)(Event::Fault(format!("{fault} ({label})")));
                    return tally.checked;
                }
            }
        }
        let is_reviewed = self.operator.info.plugin.is_some() && tally.findings[0].is_empty();
        if let Some(bench) = self.cpu.as_ref().filter(|_| is_reviewed) {
            passed.sort_by_key(|case| case.example.is_none());
            for (is_fault, label, finding) in Review::run(bench, &passed, self.report) {
                self.tell(&mut tally, is_fault, &label, &finding);
            }
        }
        self.conclude(tally)
    }

    fn conclude(self, Tally { checked, findings, refusal, panic }: Tally) -> usize {
        let is_unchecked = checked == 0 && findings[0].is_empty();
        match (panic, refusal) {
            (Some(panic), _) if checked == 0 => (self.report)(Event::Fault(panic)),
            (Some(panic), _) => {
                (self.report)(Event::Warning(panic + "; refuse such inputs with an error"))
            }
            (None, Some(refusal)) if is_unchecked && findings[1].is_empty() => {
                (self.report)(Event::Warning(format!(
                    "it was not checked: it refuses every made-up call, so give it an example: {refusal}"
                )))
            }
            _ => {}
        }
        checked
    }

    /// Reports a finding, unless one like it has been.
    fn tell(&mut self, tally: &mut Tally, is_fault: bool, label: &str, finding: &str) {
        let told = &mut tally.findings[usize::from(!is_fault)];
        let gist = finding.replace(|c: char| !c.is_alphabetic(), "");
        if told.len() < MOST_FINDINGS && told.insert(gist) {
            let text = format!("{finding} ({label})");
            (self.report)(if is_fault { Event::Fault(text) } else { Event::Warning(text) });
        }
    }

    fn weigh_refusal(&mut self, tally: &mut Tally, case: &Case, error: &Error) {
        let (kind, message, label) = (error.kind(), error.message(), case.to_string());
        let mut examples = self.operator.examples.iter().flatten();
        let is_its_job = case.example.is_none() && examples.any(|call| call.failure == Some(kind));
        let (is_fault, finding) = match kind {
            _ if case.call.failure == Some(kind) => return tally.checked += 1,
            _ if is_its_job => return,
            ErrorKind::Misuse => (true, format!("it breaks a rule: {message}")),
            ErrorKind::Crashed => (true, format!("it crashes: {message}")),
            ErrorKind::Unavailable if case.example.is_some() => {
                (false, format!("it was not checked: something is unavailable: {message}"))
            }
            _ if case.example.is_some() => (true, format!("it fails: {message}")),
            ErrorKind::Panic if case.is_degenerate() && tally.checked > 0 => {
                (true, format!("it mishandles an empty or rank-0 input: {message}"))
            }
            ErrorKind::Panic => {
                tally
                    .panic
                    .get_or_insert(format!("it {} ({label})", message.trim_start_matches("it ")));
                return;
            }
            _ => {
                tally.refusal.get_or_insert(format!("{message} ({label})"));
                return;
            }
        };
        self.tell(tally, is_fault, &label, &finding);
    }

    /// Tries one case in every way, and returns a warning if there is one.
    fn judge(&mut self, case: &Case, is_timed: bool) -> Result<Option<String>, Mishap> {
        let Self { operator, cpu, gpu, report } = self;
        let mut announce = |how: &str| report(Event::Calling(format!("{case}{how}")));
        let Some(bench) = cpu.as_ref().or(gpu.as_ref()) else { return Ok(None) };
        let mut fill_and_call = |filling: usize| {
            announce("");
            bench.margins.fill_with(FILLINGS[filling]);
            bench.call(case, Feeding::Plain)
        };
        let start = Instant::now();
        let outputs = fill_and_call(0)?;
        // Those checks make many calls without a word, which would look like a hang.
        let is_timed = is_timed && start.elapsed() < bench.patience / 8;
        if let Some(kind) = case.call.failure {
            return Err(Mishap::Fault(format!("it succeeds, but should fail as {kind:?}")));
        }
        // In this order, a result that merely changes is not taken for one that follows the filling.
        let later = [fill_and_call(1)?, fill_and_call(1)?, fill_and_call(0)?];
        // For an operator that is not pure, that order can also come about by chance.
        let mut follows_filling = |at: usize| {
            let repeats = |call: usize| {
                fill_and_call(call % 2)
                    .is_ok_and(|again| again[at] == [&outputs, &later[0]][call % 2][at])
            };
            (0..CONFIRMATIONS).all(repeats)
        };
        check_repeats(operator, &outputs, &later, &mut follows_filling)?;
        check_same(operator, &outputs, &case.call.outputs, "")?;
        inference::contradiction(bench, case, &outputs).map(Mishap::Fault).map_or(Ok(()), Err)?;

        let mut others = vec![
            (bench, Feeding::Again, ", after other calls of its kernel"),
            (bench, Feeding::InPlace, ", when it may reuse its inputs"),
            (bench, Feeding::ConstantsFrom(1), ", when all but its first input are constants"),
            (bench, Feeding::ConstantsFrom(0), ", when its inputs are constants"),
        ];
        if let Some(gpu) = gpu.as_ref().filter(|_| cpu.is_some()) {
            others.push((gpu, Feeding::Plain, ", on CUDA"));
            others.push((gpu, Feeding::ConstantsFrom(1), ", on CUDA with constants"));
        }
        let is_repeatable = later.iter().all(|later| *later == outputs);
        for (bench, feeding, how) in others {
            announce(how);
            let found = match bench.call(case, feeding) {
                // A service may be busy, and state may depend on the earlier calls.
                Err(Mishap::Refused(error))
                    if error.kind() == ErrorKind::Unavailable
                        || (feeding == Feeding::Again && !operator.info.pure) =>
                {
                    continue;
                }
                Err(Mishap::Refused(error)) => {
                    return Err(Mishap::Fault(format!("it fails{how}: {}", error.message())));
                }
                found => found?,
            };
            if operator.info.pure || (is_repeatable && bench.engine.config().device != Device::Cpu)
            {
                check_same(operator, &found, &outputs, how)?;
            }
        }

        let Some(bench) = cpu.as_ref().filter(|_| is_timed) else { return Ok(None) };
        announce(", on several threads");
        if operator.info.pure && !timing::survives_overlap(bench, case)? {
            let fault = "it is declared pure, but its results change under concurrent calls";
            return Err(Mishap::Fault(fault.into()));
        }
        announce("");
        let idle =
            if operator.info.never_blocks { timing::time_off_processor(bench, case)? } else { 0.0 };
        bench.inspect(case, &[], &[])?;
        Ok((idle > 0.5).then(|| {
            let percent = (idle * 100.0).round();
            format!(
                "it promises never to block, but spends {percent}% of its time off the processor"
            )
        }))
    }
}

/// Judges four equal calls, of which the two in the middle had memory with another filling.
fn check_repeats(
    operator: &Operator,
    outputs: &[Tensor],
    [second, third, fourth]: &[Vec<Tensor>; 3],
    follows_filling: &mut dyn FnMut(usize) -> bool,
) -> Result<(), Mishap> {
    for (at, first) in outputs.iter().enumerate() {
        let (name, unwritten) = (&operator.output(at).name, compare::unwritten(first, &second[at]));
        let fault = match unwritten.first() {
            Some(position) => format!(
                "it leaves {} of the {} elements of output `{name}` unwritten, from element {position}",
                unwritten.len(),
                first.len()
            ),
            None if [second, third, fourth].iter().all(|later| later[at] == *first) => continue,
            None if fourth[at] == *first && second[at] == third[at] && follows_filling(at) => {
                format!("output `{name}` depends on memory that was never written")
            }
            None if operator.info.pure => {
                format!("it is declared pure, but output `{name}` changes between runs")
            }
            None => continue,
        };
        return Err(Mishap::Fault(fault));
    }
    Ok(())
}

fn check_same(
    operator: &Operator,
    found: &[Tensor],
    expected: &[Tensor],
    how: &str,
) -> Result<(), Mishap> {
    let mut pairs = found.iter().zip(expected).enumerate();
    let fault = pairs.find_map(|(at, (found, expected))| {
        let difference = compare::difference(found, expected)?;
        Some(format!("output `{}` {difference}{how}", operator.output(at).name))
    });
    fault.map(Mishap::Fault).map_or(Ok(()), Err)
}
