//! Shapes, and the levels by which Parquet describes nested lists.
//!
//! Each element, null or empty list has two. Its *repetition* level is the depth of the list that it
//! continues, or 0 if it starts a row. Its *definition* level counts the lists and optional fields
//! around it that are present.

use smallvec::SmallVec;

use crate::base::{Error, Result, ensure};

pub(super) type Shape = SmallVec<[usize; 4]>;

/// The definition and repetition level of each entry for a value of this shape, in lists that are
/// never null. `outer` is the definition level of the outermost one.
pub(super) fn of(shape: &[usize], outer: i16) -> impl Iterator<Item = (i16, i16)> {
    let filled = &shape[..shape.iter().position(|&size| size == 0).unwrap_or(shape.len())];
    let levels = move |at: usize| {
        let (mut depth, mut stride) = (filled.len(), 1);
        while depth > 0 && at.is_multiple_of(stride * filled[depth - 1]) {
            (stride, depth) = (stride * filled[depth - 1], depth - 1);
        }
        (outer + filled.len() as i16, depth as i16)
    };
    (0..filled.iter().product()).map(levels)
}

/// The shape of a row's lists, or `None` if the row is null. `lists` has the definition level of an
/// entry in each, and `most` is that of an element.
pub(super) fn shape(
    (definitions, repetitions): (&[i16], &[i16]),
    lists: &[i16],
    most: i16,
) -> Result<Option<Shape>> {
    let first = definitions[0];
    let depth = lists.iter().filter(|&&level| level <= first).count();
    if first < lists[0] - 1 {
        return Ok(None);
    }
    let is_null = |&level: &i16| level != most && !lists.contains(&(level + 1));
    if definitions.iter().any(is_null) {
        return Err(Error::invalid("a value in the list is missing (null); fill it in"));
    }
    let (mut shape, mut outer) = (Shape::from_elem(0, lists.len()), 1);
    for (size, level) in shape.iter_mut().zip(1..).take(depth) {
        let entries = repetitions.iter().filter(|&&it| it <= level).count();
        (*size, outer) = (entries / outer.max(1), entries);
    }
    let is_regular = definitions.iter().all(|&level| level == first)
        && (lists.len() == 1 || of(&shape, 0).map(|it| it.1).eq(repetitions.iter().copied()));
    ensure!(is_regular, "the lists differ in length or depth; pad them to one shape");
    Ok(Some(shape))
}

/// The most entries of a row, in `count` repetition levels of up to `most` as a page packs them: in
/// runs of one level, and in groups of eight. `open` counts those of the row that is not over.
pub(super) fn longest_row(mut packed: &[u8], most: i16, mut count: u64, open: &mut u64) -> u64 {
    let (bits, mut longest) = (16 - most.leading_zeros() as usize, 0);
    let mut add = |is_zero: bool, times: u64| {
        let times = times.min(count);
        (*open, count) = (if is_zero && times > 0 { 1 } else { *open + times }, count - times);
        longest = longest.max(*open);
    };
    while let Some(header) = varint(&mut packed).filter(|_| bits > 0) {
        let len = if header % 2 == 0 {
            bits.div_ceil(8)
        } else {
            (header / 2).min(1 << 32) as usize * bits
        };
        let bytes = packed.split_off(..len.min(packed.len())).unwrap_or_default();
        if header % 2 == 0 {
            add(bytes.iter().all(|&byte| byte == 0), header / 2);
            continue;
        }
        for start in (0..bytes.len() * 8 / bits).map(|at| at * bits) {
            add((start..start + bits).all(|bit| bytes[bit / 8] >> (bit % 8) & 1 == 0), 1);
        }
    }
    longest
}

pub(super) fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(bytes.split_off(..len)?.iter().rfold(0, |all, &byte| all << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_shape_comes_back_from_its_levels() {
        for number in 0..64 {
            let mut sizes = [number / 16, number / 4 % 4, number % 4];
            let (definitions, repetitions): (Vec<_>, Vec<_>) = of(&sizes, 1).unzip();
            // Nothing tells the sizes inside an empty list.
            sizes.iter_mut().skip_while(|size| **size > 0).for_each(|size| *size = 0);
            assert_eq!(
                *shape((&definitions, &repetitions), &[2, 3, 4], 4).unwrap().unwrap(),
                sizes
            );
        }
        assert!(shape((&[2; 4], &[0, 2, 2, 1]), &[1, 2], 2).is_err());
    }

    #[test]
    fn a_row_is_counted_across_runs_groups_and_pages() {
        // The levels 0 1 1 0 1 1 1 1, and then a thousand of 1.
        let (packed, mut open) = ([0b11, 0b1111_0110, 0xd0, 0x0f, 1], 0);
        assert_eq!(longest_row(&packed, 1, 1008, &mut open), 1005);
        assert_eq!(longest_row(&packed[2..], 1, 10, &mut open), 1015);
    }
}
