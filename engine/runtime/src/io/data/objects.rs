//! JSON Lines: an object on each line.

use super::columns::{Columns, is_map, number_after, spec_for};
use super::field::Field;
use super::json::{self, Member};
use super::keys::{self, find};
use super::lines::{self, Lines};
use super::{Found, Request, Source};
use crate::base::{Error, Result, ensure};
use crate::io::kept::Column;

/// How many lines a job tries for a good one to learn the keys from.
const TRIED: usize = 100;

pub(super) struct Objects {
    lines: Lines,
    /// The keys that fill each input, as the first object has them. `None` if the lines hold bare
    /// values for a sole input. A map without keys here takes all that no other input does.
    keys: Option<Vec<Vec<String>>>,
    /// The inputs that are filled by keys such as `x0` and `x1`, and by how many.
    numbered: Vec<(String, usize)>,
    /// Those of the current line.
    members: Vec<Member>,
    /// `None` if there are no lines.
    kept: Option<Vec<Column>>,
}

impl Objects {
    pub(super) fn open(lines: Lines, request: &Request) -> Result<Self> {
        let mut objects = Self { lines, keys: None, numbered: vec![], members: vec![], kept: None };
        objects.lines.hold();
        if objects.lines.advance_past_blanks()? {
            let (line, number) = (objects.lines.line().trim(), objects.lines.number);
            let in_list = line.strip_prefix('[').map(str::trim_start);
            ensure!(
                line != "{" && !in_list.is_some_and(|it| it.is_empty() || it.starts_with('{')),
                "line {number}: JSON Lines has one whole object on each line; convert the file, as \
                 with `jq -c '.[]'`"
            );
            // A first line that lacks an input's key must not have another one taken in its place.
            let may_look =
                request.extras.is_job && (objects.lines.is_file() || request.extras.is_patient);
            if !may_look || objects.learn(request, true).is_err() {
                objects.lines.rewind(0);
                objects.lines.advance_past_blanks()?;
                objects.learn(request, false).map_err(|error| objects.lines.explain(error))?;
            }
            objects.kept = Some(keys::sample(&mut objects.lines, request)?);
        }
        objects.lines.release(0);
        Ok(objects)
    }

    /// Takes the keys from the current line. A job takes them from the first good one, if that comes soon.
    fn learn(&mut self, request: &Request, by_name: bool) -> Result<()> {
        let (mut first_error, mut fallback) = (None, None);
        for _ in 0..if request.extras.is_job { TRIED } else { 1 } {
            let number = self.lines.number;
            (self.keys, self.numbered) = (None, vec![]);
            let bound =
                self.bind(request, by_name).map_err(|it| it.context(format_args!("line {number}")));
            if bound.is_ok() && fallback.is_none() {
                fallback = Some((self.keys.clone(), self.numbered.clone()));
            }
            match bound.and_then(|()| self.fill(&mut request.fields())) {
                Ok(()) => return Ok(()),
                Err(error) => _ = first_error.get_or_insert(error),
            }
            if !request.extras.is_job || !self.lines.advance_past_blanks().unwrap_or(false) {
                break;
            }
        }
        match fallback.filter(|_| request.extras.is_job) {
            Some(bound) => (self.keys, self.numbered) = bound,
            None => return first_error.map_or(Ok(()), Err),
        }
        Ok(())
    }

    fn bind(&mut self, request: &Request, by_name: bool) -> Result<()> {
        let line = self.lines.line();
        if !by_name
            && request.inputs.len() == 1
            && request.options.columns.is_empty()
            && request.extras.keep.is_empty()
            && !line.trim_start().starts_with('{')
            && !is_map(&request.inputs[0])
        {
            return Ok(());
        }
        json::members(line, &mut self.members)?;
        let names =
            self.members.iter().map(|(key, _)| Ok(json::unquote(&line[key.clone()])?.into()));
        let mut names: Vec<String> = names.collect::<Result<_>>()?;
        let specs = request.options.columns.iter().flat_map(|(_, spec)| spec.split(','));
        let nested = specs.filter(|it| it.contains('.') && find(line, &self.members, it).is_ok());
        // A kept key may be missing from this object.
        for name in nested.chain(request.extras.keep.iter().map(String::as_str)) {
            if !names.iter().any(|known| known == name) {
                names.push(name.into());
            }
        }
        let columns = Columns { kind: "key", names: &names };
        for input in request.inputs.iter().filter(|input| by_name && !is_map(input)) {
            ensure!(columns.chosen(input, request)?.is_some(), "no key is named for an input");
        }
        let mut bound = columns.bind(request)?;
        for (input, positions) in request.inputs.iter().zip(&mut bound) {
            let is_numbered = |&at: &usize| number_after(input.name(), &names[at]).is_some();
            if is_map(input) {
                *positions = columns.chosen(input, request)?.unwrap_or_default();
            } else if spec_for(input, request).is_none() && positions.iter().all(is_numbered) {
                self.numbered.push((input.name().into(), positions.len()));
            }
        }
        let keys =
            |positions: Vec<usize>| positions.into_iter().map(|at| names[at].clone()).collect();
        self.keys = Some(bound.into_iter().map(keys).collect());
        Ok(())
    }

    fn fill(&mut self, fields: &mut [Field]) -> Result<()> {
        let (line, number) = (self.lines.line(), self.lines.number);
        let in_line = |error: Error| error.context(format_args!("line {number}"));
        let Some(keys) = &self.keys else { return fill(&mut fields[0], line, 1).map_err(in_line) };
        json::members(line, &mut self.members).map_err(in_line)?;
        let in_key = |key: &str, error: Error| in_line(error.context(format_args!("key `{key}`")));
        let kept = self.kept.as_deref().unwrap_or_default();
        for (field, column) in fields[keys.len()..].iter_mut().zip(kept) {
            let filled = keys::keep(line, &self.members, column, field);
            filled.map_err(|error| in_key(&column.name, error))?;
        }
        for (field, own) in fields.iter_mut().zip(keys) {
            for key in own {
                let filled = find(line, &self.members, key).and_then(|value| match field.map() {
                    Some(map) if own.len() == 1 && map.is_whole(key, value) => {
                        map.push_object(value)
                    }
                    Some(map) => map.push(key, value),
                    None => fill(field, value, own.len()),
                });
                filled.map_err(|error| in_key(key, error))?;
            }
            let Some(map) = field.map().filter(|_| own.is_empty()) else { continue };
            for (key, value) in &self.members {
                let key = json::unquote(&line[key.clone()]).map_err(in_line)?;
                let is_kept = kept.iter().any(|column| *column.name == *key);
                if !is_kept && keys.iter().flatten().all(|taken| *taken != key) {
                    map.push(&key, &line[value.clone()]).map_err(|error| in_key(&key, error))?;
                }
            }
        }
        self.check_numbered().map_err(in_line)
    }

    /// Refuses an `x2` where the first object ends at `x1`, which would be left out.
    fn check_numbered(&self) -> Result<()> {
        for (input, expected) in &self.numbered {
            let key = |(key, _): &Member| json::unquote(&self.lines.line()[key.clone()]).ok();
            let keys = self.members.iter().filter_map(key);
            let count = keys.filter_map(|key| number_after(input, &key)).count();
            ensure!(
                count <= *expected,
                "{count} keys number `{input}`, but only {expected} in the first object; \
                 put the values in a list, or choose keys with `--column`"
            );
        }
        Ok(())
    }
}

impl Source for Objects {
    fn read(&mut self, fields: &mut [Field]) -> Result<Found> {
        if !self.lines.advance_past_blanks()? {
            return Ok(None);
        }
        let (span, filled) = (self.lines.span(self.lines.number), self.fill(fields));
        let is_text = self.lines.check(self.lines.line()).map_err(|error| span.in_file(error));
        if is_text.is_err() {
            lines::mend(fields);
        }
        Ok(Some((span, is_text.and(filled))))
    }

    fn kept(&self) -> Option<&[Column]> {
        self.kept.as_deref()
    }

    fn text(&self) -> Option<String> {
        Some(lines::shown(self.lines.line()))
    }
}

/// Adds the value of one of a field's `keys`.
fn fill(field: &mut Field, value: &str, keys: usize) -> Result<()> {
    let shape = json::push(field, value)?;
    if keys == 1 {
        return field.fit(&shape);
    }
    ensure!(shape.is_empty(), "keys that share an input must have one value each, not a list");
    field.fit_columns(keys)
}
