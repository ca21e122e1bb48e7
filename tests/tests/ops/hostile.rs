//! Damages the stated cases at random. Each must give a result that inference agrees with, or an
//! error that blames the input. `ROUNDS` asks for more damage than is done by default.

use opweave::{Attr, Config, DType, ErrorKind, Tensor};

use crate::case::Case;
use crate::{Feed, Watcher, run, stated_cases};

const NUMBERS: [i64; 14] =
    [0, 1, -1, 2, 3, -2, 5, 33, 1 << 20, (1 << 31) - 1, 1 << 32, 1 << 62, i64::MAX, i64::MIN];
const FRACTIONS: [f32; 8] = [0.0, -1.0, 0.3, 7.0, 1e-30, 1e30, f32::INFINITY, f32::NAN];

struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(1).wrapping_mul(6_364_136_223_846_793_005);
        (self.0 >> 33) as usize % end
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Changes, adds or removes an item.
    fn edit<T: Copy>(&mut self, items: &[T], options: &[T]) -> Vec<T> {
        let (mut items, new) = (items.to_vec(), self.pick(options));
        match (self.below(items.len() + 1), self.below(5)) {
            (at, kind) if at == items.len() || kind == 0 => items.insert(at, new),
            (at, 1) => _ = items.remove(at),
            (at, _) => items[at] = new,
        }
        items
    }

    /// Damages the elements or the shape. Only an empty tensor gets huge sizes.
    fn tensor(&mut self, old: &Tensor) -> Option<Tensor> {
        fn fitted<T: opweave::Element>(old: &Tensor, items: Vec<T>) -> Option<Tensor> {
            let shape = if items.len() == old.len() { old.shape() } else { &[items.len()] };
            Tensor::new(shape, items).ok()
        }
        match (old.dtype(), self.below(3)) {
            (DType::I64, 1..) => return fitted(old, self.edit(old.data().ok()?, &NUMBERS)),
            (DType::F32, 0) => return fitted(old, self.edit(old.data().ok()?, &FRACTIONS)),
            _ => {}
        }
        let sizes: &[_] = if old.is_empty() { &[0, 2, 1 << 31, 1 << 61] } else { &[0, 0, 1, 2, 3] };
        let shape = self.edit(old.shape(), sizes);
        let len = shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size));
        let len = len.filter(|&len| len < 1000)?;
        match old.dtype() {
            DType::String => Tensor::from_strings(&shape, &vec!["1"; len]).ok(),
            dtype => Tensor::from_bytes(dtype, &shape, &vec![0; len * dtype.size()]).ok(),
        }
    }

    fn damage(&mut self, case: &mut Case) {
        if case.inputs.is_empty() && case.attrs.is_empty() {
            return;
        }
        let at = self.below(case.inputs.len() + case.attrs.len());
        if let Some(input) = case.inputs.get_mut(at) {
            *input = input.as_ref().and_then(|old| self.tensor(old).or(Some(old.clone())));
            return;
        }
        let (_, attr) = &mut case.attrs[at - case.inputs.len()];
        *attr = match &*attr {
            Attr::Int(_) => self.pick(&NUMBERS).into(),
            Attr::Float(_) => self.pick(&FRACTIONS).into(),
            Attr::List(items) => {
                let others: Vec<Attr> = match items.first() {
                    Some(Attr::Float(_)) => FRACTIONS.map(Attr::from).into(),
                    Some(Attr::String(_)) => vec!["".into(), "x".into(), items[0].clone()],
                    _ => NUMBERS.map(Attr::from).into(),
                };
                let [items, others] = [items, &others].map(Vec::from_iter);
                Attr::List(self.edit(&items, &others).into_iter().cloned().collect())
            }
            Attr::String(text) => Attr::from(&self.edit(text, b"ij,.->")[..]),
            other => other.clone(),
        };
    }
}

#[test]
fn damaged_cases_fail_cleanly_or_agree_with_inference() {
    check(|_| ());
}

pub(crate) fn check(configure: fn(&mut Config)) {
    let watcher = Watcher::new(|config| {
        config.memory_limit = 1 << 20;
        configure(config);
    });
    let rounds = std::env::var("ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let (cases, mut random, mut failures, mut results) = (stated_cases(), Random(1), vec![], 0);
    for mut case in cases.iter().cycle().take(rounds * cases.len()).cloned() {
        (0..=random.below(4)).for_each(|_| random.damage(&mut case));
        let feed = random.pick(&[Feed::AnyShape, Feed::KnownShape, Feed::Weights]);
        let inputs: Vec<_> =
            case.inputs.iter().flatten().map(|it| (it.shape(), it.data::<i64>().ok())).collect();
        let title = format!("{} as {:?} {inputs:?} with {feed:?}", case.title, case.attrs);
        let problem = match run(&watcher.engine, &case, feed) {
            Ok((_, outputs)) => {
                results += 1;
                watcher.disagreement(&case, Feed::Weights, &outputs, false)
            }
            Err(error) => {
                use ErrorKind::*;
                let is_fair = matches!(error.kind(), InvalidInput | Unsupported | OutOfMemory);
                (!is_fair).then(|| error.to_string())
            }
        };
        failures.extend(problem.map(|problem| format!("{title}\n    {problem}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(results > cases.len() / 10, "only {results} damaged cases ran");
}
