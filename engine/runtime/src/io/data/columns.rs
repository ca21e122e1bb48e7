//! Which columns, keys or arrays fill which input.

use super::Request;
use super::field::fixed_count;
use crate::base::{Error, Result, ensure, list};
use crate::graph::Input;
use crate::tensor::DType;

/// What a data set offers for each record.
pub(super) struct Columns<'a> {
    /// What one is called: `column`, `key` or `array`.
    pub(super) kind: &'a str,
    /// Empty strings for those that have only a position.
    pub(super) names: &'a [String],
}

impl Columns<'_> {
    /// The positions that fill each input. Only a map may get none.
    pub(super) fn bind(&self, request: &Request) -> Result<Vec<Vec<usize>>> {
        self.kept(request)?;
        if request.options.columns.is_empty()
            && self.names.iter().all(String::is_empty)
            && let Some(bound) = self.in_order(&request.inputs)
        {
            return Ok(bound);
        }
        let bind = |input| {
            let chosen = self.chosen(input, request)?;
            chosen
                .or_else(|| is_map(input).then(|| self.free(request)))
                .or_else(|| self.all_for(input, request))
                .ok_or_else(|| self.unmatched(input, request))
        };
        let bound: Vec<_> = request.inputs.iter().map(bind).collect::<Result<_>>()?;
        let is_ignored = |&(at, name): &(usize, &String)| {
            request.options.unfed_inputs.contains(name)
                && !bound.iter().flatten().any(|&it| it == at)
        };
        match self.names.iter().enumerate().find(is_ignored) {
            None => Ok(bound),
            Some((_, name)) => Err(Error::invalid(format_args!(
                "{kind} `{name}` has the name of an optional input; feed it with \
                 `--column {name}={name}`, or rename the {kind} to keep the default",
                kind = self.kind
            ))),
        }
    }

    /// The positions that the options give an input, or else its name.
    pub(super) fn chosen(&self, input: &Input, request: &Request) -> Result<Option<Vec<usize>>> {
        let name = input.name();
        match spec_for(input, request) {
            Some(spec) => {
                self.select(spec).map(Some).map_err(|e| e.context(format_args!("`{name}={spec}`")))
            }
            None if is_map(input) => Ok(self.find(name)?.map(|at| vec![at])),
            None => Ok(self.find(name)?.map(|at| vec![at]).or_else(|| self.numbered(input))),
        }
    }

    /// The positions of the kept ones.
    pub(super) fn kept(&self, request: &Request) -> Result<Vec<usize>> {
        let find =
            |name: &String| self.position(name).map_err(|it| it.context("`keep` (`--keep`)"));
        request.extras.keep.iter().map(find).collect()
    }

    /// Those that no input has chosen and that are not kept, from the first that has a name.
    fn free(&self, request: &Request) -> Vec<usize> {
        let chosen = |input| self.chosen(input, request).ok().flatten();
        let mut taken: Vec<_> = request.inputs.iter().filter_map(chosen).flatten().collect();
        taken.extend(self.kept(request).unwrap_or_default());
        let first = self.names.iter().position(|name| !name.is_empty()).unwrap_or(0);
        (first..self.names.len()).filter(|at| !taken.contains(at)).collect()
    }

    /// The one of this name; failing that, the one that differs only in case, spaces and punctuation.
    fn find(&self, name: &str) -> Result<Option<usize>> {
        let tests: [fn(&str, &str) -> bool; 2] = [|a, b| a == b, alike];
        for same in tests {
            let mut found = (0..self.names.len()).filter(|&at| same(&self.names[at], name));
            let Some(first) = found.next() else { continue };
            if let Some(second) = found.next() {
                let (kind, first, second) = (self.kind, first + 1, second + 1);
                return Err(Error::invalid(format_args!(
                    "{kind}s {first} and {second} are both named `{name}`; rename one, or choose by position"
                )));
            }
            return Ok(Some(first));
        }
        Ok(None)
    }

    fn select(&self, spec: &str) -> Result<Vec<usize>> {
        if let Some(at) = self.names.iter().position(|name| name == spec && !name.is_empty()) {
            return Ok(vec![self.find(spec)?.unwrap_or(at)]);
        }
        let mut positions = Vec::new();
        for item in spec.split(',') {
            let Some((first, last)) = item.split_once("..") else {
                positions.push(self.position(item)?);
                continue;
            };
            let end = |name: &str, open: usize| match name.trim() {
                "" => self.position(&open.to_string()).map(|_| open - 1),
                name => self.position(name),
            };
            let (first, last) = (end(first, 1)?, end(last, self.names.len())?);
            ensure!(first <= last, "the range `{item}` runs backwards");
            positions.extend(first..=last);
        }
        Ok(positions)
    }

    /// The position of a name, or else of a number that counts from 1.
    fn position(&self, name: &str) -> Result<usize> {
        let name = name.trim();
        let number = name.parse().ok().filter(|n| (1..=self.names.len()).contains(n));
        let is_number = name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let may_be_name =
            !name.is_empty() && (!is_number || self.names.iter().any(|known| known == name));
        let named = if may_be_name { self.find(name)? } else { None };
        named.or(number.map(|number| number - 1)).ok_or_else(|| {
            Error::invalid(format_args!("there is no {} `{name}`; {}", self.kind, self.offer()))
        })
    }

    /// Those such as `x0`, `x1` and `x2` for the input `x`, if no number is missing.
    fn numbered(&self, input: &Input) -> Option<Vec<usize>> {
        let number = |(at, name): (usize, &String)| Some((number_after(input.name(), name)?, at));
        let mut found: Vec<_> = self.names.iter().enumerate().filter_map(number).collect();
        found.sort_unstable();
        let is_run =
            found.first()?.0 <= 1 && found.windows(2).all(|pair| pair[1].0 - pair[0].0 == 1);
        let fits = fixed_count(input).is_none_or(|count| count == found.len());
        (is_run && fits).then(|| found.into_iter().map(|(_, at)| at).collect())
    }

    /// For a sole input, every named one, if there is only one or they are just enough. That leaves
    /// out the nameless index that pandas and R put first. Beside an id, the count fits by chance.
    fn all_for(&self, input: &Input, request: &Request) -> Option<Vec<usize>> {
        let first = self.names.iter().position(|name| !name.is_empty())?;
        // A sole column may be kept too.
        let all = if first + 1 == self.names.len() { vec![first] } else { self.free(request) };
        let names: Vec<_> = all.iter().map(|&at| &self.names[at]).collect();
        let fits = names.len() == 1 || fixed_count(input) == Some(names.len());
        if request.inputs.len() > 1 || !fits || names.iter().any(|name| name.is_empty()) {
            return None;
        }
        // A column that is only the last one left is no surer than several are.
        if first + 1 < self.names.len() {
            if names.iter().any(|name| is_id(name)) {
                return None;
            }
            let (name, kind, names) = (input.name(), self.kind, list(names));
            request.warn(format_args!(
                "no {kind} is named `{name}`, so it takes {names} in this order"
            ));
        }
        Some(all)
    }

    /// Deals nameless columns out to the inputs, if there is one for each input or for each element.
    fn in_order(&self, inputs: &[Input]) -> Option<Vec<Vec<usize>>> {
        let (count, mut next) = (self.names.len(), 0);
        let deal = |input| {
            let share = match fixed_count(input) {
                _ if count == inputs.len() => 1,
                None if inputs.len() == 1 => count,
                share => share?,
            };
            next += (1..=count - next).contains(&share).then_some(share)?;
            Some((next - share..next).collect())
        };
        inputs.iter().map(deal).collect::<Option<_>>().filter(|_| next == count)
    }

    fn unmatched(&self, input: &Input, request: &Request) -> Error {
        let (name, kind, offer) = (input.name(), self.kind, self.offer());
        let count = fixed_count(input).unwrap_or(1).max(1);
        let advice = match self.example(count, request) {
            Some(spec) => format!("choose {kind}s for it, as in `--column {name}={spec}`"),
            None if count == 1 => format!("no {kind} is left for it"),
            None => format!(
                "it needs {count} {kind}s of its own that are not ids, or one that holds lists"
            ),
        };
        Error::invalid(format_args!(
            "no {kind} is named `{name}`; {offer}; this input is {input}: {advice}"
        ))
    }

    /// A spec for `count` values, from those that fill no other input. An id is not one of several.
    fn example(&self, count: usize, request: &Request) -> Option<String> {
        let mut free = self.free(request);
        free.retain(|&at| count == 1 || !is_id(&self.names[at]));
        match free.windows(count).find(|run| run[count - 1] - run[0] == count - 1) {
            Some([first, .., last]) => Some(format!("{}..{}", first + 1, last + 1)),
            // A key or an array often holds several values, but a cell seldom does.
            None if self.kind == "column" => None,
            // The first is no better a guess than any other: it is often an id.
            _ if free.len() > 1 => Some(self.kind.to_uppercase()),
            _ => free.first().map(|&at| match &self.names[at][..] {
                "" => (at + 1).to_string(),
                name => name.into(),
            }),
        }
    }

    fn offer(&self) -> String {
        match self.names {
            [_, ..] if self.names.iter().all(String::is_empty) => {
                format!("there are {} without names", self.names.len())
            }
            names => format!("there are {}", list(names)),
        }
    }
}

/// How many inputs and kept columns would find a name of theirs among these cells. A cell without a letter is taken
/// for data, and so is a lone one such as `x1`.
pub(super) fn count_named<'a>(cells: impl Iterator<Item = &'a str>, request: &Request) -> usize {
    let words: Vec<_> = cells.filter(|cell| cell.contains(char::is_alphabetic)).collect();
    let has = |name: &str| words.iter().any(|word| alike(name, word));
    let is_named = |input: &&Input| match spec_for(input, request) {
        Some(spec) => has(spec) || spec.split(',').flat_map(|item| item.split("..")).any(has),
        None => {
            has(input.name())
                || words.iter().filter_map(|word| number_after(input.name(), word)).count() > 1
        }
    };
    request.inputs.iter().filter(is_named).count()
        + request.extras.keep.iter().filter(|name| has(name)).count()
}

pub(super) fn is_map(input: &Input) -> bool {
    input.dtype() == DType::Map
}

pub(super) fn spec_for<'a>(input: &Input, request: &'a Request) -> Option<&'a str> {
    let given = request.options.columns.iter().find(|(name, _)| name == input.name());
    given.map(|(_, spec)| spec.as_str())
}

/// Whether two names have the same letters and digits, in any case.
pub(super) fn alike(a: &str, b: &str) -> bool {
    essence(a).next().is_some() && essence(a).eq(essence(b))
}

/// The number in a name such as `x_3`, for the stem `x`.
pub(super) fn number_after(stem: &str, name: &str) -> Option<usize> {
    let mut rest = essence(name);
    essence(stem)
        .all(|letter| rest.next() == Some(letter))
        .then(|| rest.collect::<String>())?
        .parse()
        .ok()
}

/// Whether a name is one such as `ID`, `index`, `user_id` or `PassengerId`.
fn is_id(name: &str) -> bool {
    let last = name.rsplit(|letter: char| !letter.is_alphanumeric()).next().unwrap_or(name);
    let stem = name.strip_suffix("Id").or(name.strip_suffix("ID"));
    stem.is_some_and(|stem| stem.ends_with(char::is_lowercase))
        || ["id", "uid", "uuid", "guid"].iter().any(|id| alike(last, id))
        || ["index", "idx", "userid", "rowid", "Unnamed: 0"].iter().any(|id| alike(name, id))
}

fn essence(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
}
