//! Follows all paths through a program at once, so that the time is linear in the text.

use std::ops::Range;

use opweave_plugin::{Cancellation, Result};
use regex_syntax::hir::Look;

use super::{Regex, Step};

/// How many steps of a search lie between two checks for a cancellation.
const UNCHECKED: usize = 1 << 18;

/// The working memory of searches.
pub(crate) struct Searcher<'a> {
    regex: &'a Regex,
    cancellation: Cancellation<'a>,
    /// The step that each path has reached and where it began, earliest first.
    paths: Vec<(usize, usize)>,
    next_paths: Vec<(usize, usize)>,
    stack: Vec<usize>,
    /// For each step, the last round in which a path reached it. Later paths add nothing there.
    visits: Vec<u64>,
    round: u64,
    work: usize,
}

impl Regex {
    pub(crate) fn searcher<'a>(&'a self, cancellation: Cancellation<'a>) -> Searcher<'a> {
        let visits = vec![0; self.steps.len()];
        let (paths, next_paths, stack) = Default::default();
        Searcher { regex: self, cancellation, paths, next_paths, stack, visits, round: 0, work: 0 }
    }
}

impl Searcher<'_> {
    pub(crate) fn matches_whole(&mut self, text: &str) -> Result<bool> {
        Ok(self.search(text, 0, 0)?.is_some_and(|found| found.end == text.len()))
    }

    /// The longest of the leftmost matches from `from` on.
    pub(crate) fn find(&mut self, text: &str, from: usize) -> Result<Option<Range<usize>>> {
        self.search(text, from, text.len())
    }

    fn search(
        &mut self,
        text: &str,
        mut at: usize,
        mut last_start: usize,
    ) -> Result<Option<Range<usize>>> {
        let (regex, mut best) = (self.regex, None);
        self.paths.clear();
        loop {
            if self.work > UNCHECKED {
                self.work = 0;
                self.cancellation.check()?;
            }
            self.paths.extend((at <= last_start).then_some((regex.start, at)));
            self.round += 1;
            let c = text[at..].chars().next();
            for &(step, start) in &self.paths {
                self.stack.extend((start <= last_start).then_some(step));
                while let Some(step) = self.stack.pop() {
                    if std::mem::replace(&mut self.visits[step], self.round) == self.round {
                        continue;
                    }
                    self.work += 1;
                    match regex.steps[step] {
                        Step::Accept => (best, last_start) = (Some(start..at), start),
                        Step::Char(own, next) if c == Some(own) => {
                            self.next_paths.push((next, start))
                        }
                        Step::Class(class, next)
                            if c.is_some_and(|c| regex.classes[class].contains(c)) =>
                        {
                            self.next_paths.push((next, start))
                        }
                        Step::Look(look, next) if holds(look, text.as_bytes(), at) => {
                            self.stack.push(next)
                        }
                        Step::Fork(one, other) => self.stack.extend([one, other]),
                        _ => {}
                    }
                }
            }
            std::mem::swap(&mut self.paths, &mut self.next_paths);
            self.next_paths.clear();
            match c {
                Some(c) if at < last_start || !self.paths.is_empty() => at += c.len_utf8(),
                _ => return Ok(best),
            }
        }
    }
}

fn holds(look: Look, text: &[u8], at: usize) -> bool {
    let (before, after) = (text[..at].last(), text.get(at));
    let is_word =
        |byte: Option<&u8>| byte.is_some_and(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    match look {
        Look::Start => before.is_none(),
        Look::End => after.is_none(),
        Look::StartLF => before.is_none_or(|&byte| byte == b'\n'),
        Look::EndLF => after.is_none_or(|&byte| byte == b'\n'),
        _ => (is_word(before) != is_word(after)) == (look == Look::WordAscii),
    }
}
