//! `NonMaxSuppression`.

use opweave_plugin::{
    Array, Attr, Call, DType, Dim, Example, Node, Operator, Port, Result, ensure,
};

use crate::support::cpu::{Core, Cpu};
use crate::support::{check_scalar, known_shape, shape, wide};

const LIMIT: &str = "max_output_boxes_per_class";
const OVERLAP: &str = "iou_threshold";
const SCORE: &str = "score_threshold";
/// Follows the last box that is kept for a class, if there is room.
const END: u64 = u64::MAX;

pub(super) fn operator() -> Operator {
    let doc = "Keeps the best boxes of each class that do not overlap a better one too much. Of \
               equal scores, the first comes first.";
    let port = |name, doc, dtype| Port::new(name).doc(doc).types(&[dtype]);
    let limit = "The most boxes to keep for each image and class. Without it, none.";
    let overlap = "The most intersection over union that kept boxes have. Without it, 0.";
    let selected = "For each kept box: its image, its class and its index.";
    let centred = "Whether a box is its centre's x and y, its width and its height, and not the y \
                   and x of two opposite corners.";
    let example = Example::new()
        .input(Array::new([1, 2, 4], [0.0_f32, 0.0, 2.0, 2.0, 0.0, 0.0, 2.0, 3.0]))
        .input(Array::new([1, 1, 2], [0.6_f32, 0.9]))
        .input([5_i64])
        .input([0.5_f32])
        .output([[0_i64, 0, 1]]);
    // Its time depends on the elements, so it is not `predictable`.
    Operator::new("", "NonMaxSuppression")
        .doc(doc)
        .pure()
        .never_blocks()
        .costly()
        .opsets(10..)
        .input(port("boxes", "A batch, boxes, and four numbers for each.", DType::F32).rank(3))
        .input(port("scores", "A batch, classes, and a score for each box.", DType::F32).rank(3))
        .input(port(LIMIT, limit, DType::I64).optional())
        .input(port(OVERLAP, overlap, DType::F32).optional())
        .input(port(SCORE, "What the score of a kept box must exceed.", DType::F32).optional())
        .output(port("selected_indices", selected, DType::I64).rank(2))
        .attr(Attr::new::<bool>("center_point_box").doc(centred).default(false))
        .example(example)
        .infer(infer)
        .cpu(|node| {
            let is_centred = node.attr("center_point_box")?;
            Ok(move |call: &Call<'_>| run(call, is_centred))
        })
}

fn check(boxes: &[Dim], scores: &[Dim]) -> Result<()> {
    let fits = scores.len() == 3 && shape::agree(boxes, &[scores[0], scores[2], 4.into()]);
    ensure!(fits, "boxes of the shape {boxes:?} do not fit the scores {scores:?}");
    Ok(())
}

fn check_overlap(overlap: f32) -> Result<()> {
    ensure!((0.0..=1.0).contains(&overlap), "`{OVERLAP}` must be from 0 to 1, not {overlap}");
    Ok(())
}

fn infer(node: &Node<'_>) -> Result<()> {
    if let Some((boxes, scores)) = known_shape(node, 0).zip(known_shape(node, 1)) {
        check(boxes, scores)?;
    }
    (2..).zip([LIMIT, OVERLAP, SCORE]).try_for_each(|(at, name)| check_scalar(node, at, name))?;
    if let Some(overlap) = node.input(3).ok().and_then(|input| input.value()) {
        check_overlap(overlap.data()?[0])?;
    }
    node.infer_output(0, Some(DType::I64), Some(&[Dim::UNKNOWN, 3.into()]))
}

/// The least coordinate of a box along both axes, and then the greatest.
type Corners = [f32; 4];

fn corners([a, b, c, d]: [f32; 4], is_centred: bool) -> Corners {
    match is_centred {
        true => [a - c / 2.0, b - d / 2.0, a + c / 2.0, b + d / 2.0],
        false => [a.min(c), b.min(d), a.max(c), b.max(d)],
    }
}

struct Thresholds {
    overlap: f32,
    score: Option<f32>,
}

impl Thresholds {
    #[inline]
    fn excludes(&self, a: &Corners, b: &Corners) -> bool {
        let area = |own: &Corners| (own[2] - own[0]) * (own[3] - own[1]);
        let [first, second] = [0, 1].map(|i| a[i + 2].min(b[i + 2]) - a[i].max(b[i]));
        let shared = first * second;
        first > 0.0 && second > 0.0 && shared / (area(a) + area(b) - shared) > self.overlap
    }

    /// Fills `kept` with the indices of the boxes for one class. `order` has room for all.
    fn select(
        &self,
        core: Core<'_>,
        boxes: &[Corners],
        scores: &[f32],
        order: &mut [u64],
        kept: &mut [u64],
    ) -> Result<()> {
        let passes = |&index: &usize| self.score.is_none_or(|least| scores[index] > least);
        let mut len = 0;
        for index in (0..scores.len()).filter(passes) {
            (order[len], len) = (index as u64, len + 1);
        }
        order[..len].sort_unstable_by(|&i, &j| {
            let (a, b) = (scores[i as usize], scores[j as usize]);
            b.partial_cmp(&a).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())).then(i.cmp(&j))
        });
        let mut count = 0;
        kept.fill(END);
        for (rank, &index) in order[..len].iter().enumerate() {
            if count == kept.len() {
                break;
            }
            if rank % 256 == 255 {
                core.check()?;
            }
            let own = &boxes[index as usize];
            if !kept[..count].iter().any(|&better| self.excludes(own, &boxes[better as usize])) {
                (kept[count], count) = (index, count + 1);
            }
        }
        Ok(())
    }
}

fn run(call: &Call<'_>, is_centred: bool) -> Result<()> {
    let (given, scores) = (call.input(0)?, call.input(1)?);
    check(&shape::dims(given.shape()), &shape::dims(scores.shape()))?;
    let (classes, len, scores) = (scores.shape()[1], scores.shape()[2], scores.data::<f32>()?);
    let limit = wide::scalar::<i64>(call, 2, LIMIT)?.unwrap_or(0).clamp(0, len as i64) as usize;
    let thresholds = Thresholds {
        overlap: wide::scalar(call, 3, OVERLAP)?.unwrap_or(0.0),
        score: wide::scalar(call, 4, SCORE)?,
    };
    check_overlap(thresholds.overlap)?;
    if scores.is_empty() || limit == 0 {
        return call.output::<i64>(0, &[0, 3]).map(drop);
    }

    let boxes = call.scratch::<f32>(given.len())?.as_chunks_mut().0;
    for (to, &from) in boxes.iter_mut().zip(given.data()?.as_chunks().0) {
        *to = corners(from, is_centred);
    }
    let (cpu, kept) = (Cpu::of(call), call.scratch::<u64>(scores.len() / len * limit)?);
    let core = cpu.core();
    cpu.split_with(kept, limit, len / limit * 64, len, &|start, kept, order| {
        (start / limit..).zip(kept.chunks_exact_mut(limit)).try_for_each(|(list, kept)| {
            let (boxes, scores) = (&boxes[list / classes * len..], &scores[list * len..][..len]);
            thresholds.select(core, boxes, scores, order, kept)
        })
    })?;

    let found = kept.iter().enumerate().filter(|&(_, &index)| index != END);
    let out = call.output::<i64>(0, &[found.clone().count(), 3])?;
    for (row, (at, &index)) in out.as_chunks_mut().0.iter_mut().zip(found) {
        *row = [at / limit / classes, at / limit % classes, index as usize].map(|it| it as i64);
    }
    Ok(())
}
