//! Regular expressions in the syntax of RE2.
//!
//! `regex_syntax` parses them. The search is here because tokenising needs the longest of the
//! leftmost matches, which the usual crates do not offer.

mod dialect;
mod search;

use std::collections::HashMap;

use opweave_plugin::{Error, Result, ensure};
use regex_syntax::hir::{Class, Hir, HirKind, Look};
pub(super) use search::Searcher;

/// The most parts that a pattern has once its counted repetitions are written out.
const MAX_PARTS: usize = 200_000;

/// Each names the steps that follow it.
enum Step {
    Accept,
    Char(char, usize),
    /// By its position among the classes.
    Class(usize, usize),
    Look(Look, usize),
    Fork(usize, usize),
}

struct CharClass {
    ascii: u128,
    ranges: Vec<(char, char)>,
}

impl CharClass {
    fn new(class: &Class) -> Self {
        let ranges: Vec<_> = match class {
            Class::Unicode(class) => {
                class.iter().map(|range| (range.start(), range.end())).collect()
            }
            Class::Bytes(class) => {
                class.iter().map(|range| (range.start().into(), range.end().into())).collect()
            }
        };
        let codes =
            ranges.iter().flat_map(|&(first, last)| u32::from(first)..=u32::from(last).min(127));
        Self { ascii: codes.fold(0, |set, code| set | 1 << code), ranges }
    }

    fn contains(&self, c: char) -> bool {
        if c.is_ascii() {
            return self.ascii >> u32::from(c) & 1 != 0;
        }
        let at = self.ranges.partition_point(|&(_, last)| last < c);
        self.ranges.get(at).is_some_and(|&(first, _)| first <= c)
    }
}

pub(super) struct Regex {
    steps: Vec<Step>,
    classes: Vec<CharClass>,
    start: usize,
}

/// Builds a program from its end to its start.
struct Compiler {
    regex: Regex,
    /// The position of each class by its address, so that repetitions share it.
    positions: HashMap<*const Class, usize>,
    parts: usize,
}

impl Regex {
    pub(super) fn new(pattern: &str) -> Result<Self> {
        let hir = regex_syntax::parse(&dialect::translate(pattern)).map_err(|error| {
            let why = match error {
                regex_syntax::Error::Parse(error) => error.kind().to_string(),
                regex_syntax::Error::Translate(error) => error.kind().to_string(),
                other => other.to_string(),
            };
            Error::invalid(format_args!("cannot use the pattern `{pattern}`: {why}"))
        })?;
        let regex = Self { steps: vec![Step::Accept], classes: vec![], start: 0 };
        let mut compiler = Compiler { regex, positions: Default::default(), parts: 0 };
        let start = compiler.compile(&hir, 0)?;
        Ok(Self { start, ..compiler.regex })
    }
}

impl Compiler {
    fn push(&mut self, step: Step) -> Result<usize> {
        self.regex.steps.push(step);
        self.count_part().map(|()| self.regex.steps.len() - 1)
    }

    fn count_part(&mut self) -> Result<()> {
        self.parts += 1;
        ensure!(self.parts <= MAX_PARTS, "the pattern is too large");
        Ok(())
    }

    /// The step that matches `hir` and goes on to `next`. The parser limits the depth.
    fn compile(&mut self, hir: &Hir, mut next: usize) -> Result<usize> {
        self.count_part()?;
        match hir.kind() {
            HirKind::Empty => Ok(next),
            HirKind::Literal(bytes) => (String::from_utf8_lossy(&bytes.0).chars().rev())
                .try_fold(next, |next, c| self.push(Step::Char(c, next))),
            HirKind::Class(class) => {
                let classes = &mut self.regex.classes;
                let position = *self.positions.entry(class).or_insert_with(|| {
                    classes.push(CharClass::new(class));
                    classes.len() - 1
                });
                self.push(Step::Class(position, next))
            }
            &HirKind::Look(look) => {
                use Look::*;
                let is_known =
                    matches!(look, Start | End | StartLF | EndLF | WordAscii | WordAsciiNegate);
                ensure!(is_known, "the pattern has a flag that RE2 lacks");
                self.push(Step::Look(look, next))
            }
            HirKind::Capture(group) => self.compile(&group.sub, next),
            HirKind::Concat(parts) => {
                parts.iter().rev().try_fold(next, |next, part| self.compile(part, next))
            }
            HirKind::Alternation(options) => {
                let first = self.compile(&options[0], next)?;
                options[1..].iter().try_fold(first, |others, option| {
                    let own = self.compile(option, next)?;
                    self.push(Step::Fork(own, others))
                })
            }
            HirKind::Repetition(repeat) => {
                let (exit, mut required) = (next, repeat.min);
                if let Some(most) = repeat.max {
                    for _ in repeat.min..most {
                        let body = self.compile(&repeat.sub, next)?;
                        next = self.push(Step::Fork(body, exit))?;
                    }
                } else {
                    let fork = self.push(Step::Accept)?;
                    let body = self.compile(&repeat.sub, fork)?;
                    self.regex.steps[fork] = Step::Fork(body, exit);
                    (next, required) = if required == 0 { (fork, 0) } else { (body, required - 1) };
                }
                (0..required).try_fold(next, |next, _| self.compile(&repeat.sub, next))
            }
        }
    }
}
