//! JSON Lines: an object on each line.

use super::columns::{Columns, alike, is_map, number_after, spec_for};
use super::field::Field;
use super::json::{self, Member};
use super::lines::Lines;
use super::{Request, Source};
use crate::base::{Error, Result, ensure};
use crate::tensor::Span;

pub(super) struct Objects {
    lines: Lines,
    /// The keys that fill each input, as the first object has them. `None` if the lines hold bare
    /// values for a sole input. A map without keys here takes all that no other input does.
    keys: Option<Vec<Vec<String>>>,
    /// The inputs that are filled by keys such as `x0` and `x1`, and by how many.
    numbered: Vec<(String, usize)>,
    /// Those of the current line.
    members: Vec<Member>,
}

impl Objects {
    pub(super) fn open(lines: Lines, request: &Request) -> Result<Self> {
        let mut objects = Self { lines, keys: None, numbered: vec![], members: vec![] };
        objects.lines.hold();
        if objects.lines.advance_past_blanks()? {
            let line = objects.lines.number;
            objects.bind(request).map_err(|error| error.context(format_args!("line {line}")))?;
            objects.fill(&mut request.fields())?;
        }
        objects.lines.release(0);
        Ok(objects)
    }

    fn bind(&mut self, request: &Request) -> Result<()> {
        let line = self.lines.line();
        let in_list = line.trim().strip_prefix('[').map(str::trim_start);
        ensure!(
            line.trim() != "{"
                && !in_list.is_some_and(|rest| rest.is_empty() || rest.starts_with('{')),
            "JSON Lines has one whole object on each line; convert the file, as with `jq -c '.[]'`"
        );
        if request.inputs.len() == 1
            && request.options.columns.is_empty()
            && !line.trim_start().starts_with('{')
            && !is_map(&request.inputs[0])
        {
            return Ok(());
        }
        json::members(line, &mut self.members)?;
        let names =
            self.members.iter().map(|(key, _)| Ok(json::unquote(&line[key.clone()])?.into()));
        let names: Vec<String> = names.collect::<Result<_>>()?;
        let columns = Columns { kind: "key", names: &names };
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
                if keys.iter().flatten().all(|taken| *taken != key) {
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
    fn read(&mut self, fields: &mut [Field]) -> Result<Option<Span>> {
        if !self.lines.advance_past_blanks()? {
            return Ok(None);
        }
        self.fill(fields)?;
        Ok(Some(self.lines.span(self.lines.number)))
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

/// The value of a key, which may be spelled as loosely as an input's name.
fn find<'a>(line: &'a str, members: &[Member], wanted: &str) -> Result<&'a str> {
    let tests: [fn(&str, &str) -> bool; 2] = [|a, b| a == b, alike];
    for same in tests {
        let is_wanted = |(key, _): &&Member| {
            json::unquote(&line[key.clone()]).is_ok_and(|key| same(&key, wanted))
        };
        let mut found = members.iter().filter(is_wanted);
        if let Some((_, value)) = found.next() {
            ensure!(found.next().is_none(), "the object has it twice");
            return Ok(&line[value.clone()]);
        }
    }
    Err(Error::invalid("the object lacks it"))
}
