//! Asynchronous copies and tensor cores, as the PTX manual describes them.
//!
//! Its fragments are all made of matrices of 8 by 8, of which lane `4 * row + pair` has two neighbours
//! in a row. A matrix of 16 rows has its second register for the lower eight.

use std::array;

use super::Fault;
use super::access::Storage;
use super::races::Visit;
use super::warp::{Mask, lanes};
use crate::limits::WARP;
use crate::memory::GARBAGE;
use crate::ptx::{Place, Register, Row};

/// A warp's copies to shared memory. One may write at any time until it is waited for, so it spoils
/// its place when it starts, and fills it only at the wait. Both count as writes for races.
#[derive(Default)]
pub(super) struct Copies {
    pending: Vec<Copy>,
    /// How many groups each lane has made.
    groups: [usize; WARP],
}

struct Copy {
    lane: usize,
    group: usize,
    address: u64,
    bytes: [u8; 16],
}

impl Copies {
    pub(super) fn start(
        &mut self,
        storage: &mut Storage<'_, '_>,
        warp: Visit,
        registers: &[Row],
        ([to, from], size): ([&Place; 2], Register),
    ) -> Result<(), Fault> {
        for lane in lanes(warp.lanes) {
            let (by, size) = (Visit { lanes: 1 << lane, ..warp }, registers[size][lane] as u32);
            let [address, source] =
                [to, from].map(|it| registers[it.base][lane].wrapping_add(it.offset));
            let mut bytes = [0; 16];
            if size > 0 {
                let size = size.min(16) as usize;
                bytes[..size].copy_from_slice(&storage.read_chunk(by, from.space, source)?[..size]);
            }
            let spoilt = array::from_fn(|at| (GARBAGE >> 16).to_le_bytes()[at % 2]);
            storage.write_chunk(by, address, spoilt)?;
            self.pending.push(Copy { lane, group: self.groups[lane], address, bytes });
        }
        Ok(())
    }

    pub(super) fn group(&mut self, active: Mask) {
        lanes(active).for_each(|lane| self.groups[lane] += 1);
    }

    pub(super) fn wait(
        &mut self,
        storage: &mut Storage<'_, '_>,
        warp: Visit,
        left: usize,
    ) -> Result<(), Fault> {
        let groups = &self.groups;
        let is_due =
            |it: &mut Copy| warp.lanes >> it.lane & 1 == 1 && it.group + left < groups[it.lane];
        self.pending.extract_if(.., is_due).try_for_each(|Copy { lane, address, bytes, .. }| {
            storage.write_chunk(Visit { lanes: 1 << lane, ..warp }, address, bytes)
        })
    }
}

/// `ldmatrix`. Lanes `8 * n` to `8 * n + 7` have the addresses of the rows of matrix `n`.
pub(super) fn load(
    storage: &mut Storage<'_, '_>,
    warp: Visit,
    registers: &mut [Row],
    (rows, to): (&Place, &[Register]),
    is_transposed: bool,
) -> Result<(), Fault> {
    let addresses = registers[rows.base];
    for (&to, addresses) in to.iter().zip(addresses.chunks(8)) {
        let mut matrix = [[0; 16]; 8];
        for (row, address) in matrix.iter_mut().zip(addresses) {
            *row = storage.read_chunk(warp, rows.space, address.wrapping_add(rows.offset))?;
        }
        let element = |row: usize, column: usize| {
            let (row, column) = if is_transposed { (column, row) } else { (row, column) };
            u64::from(u16::from_le_bytes([matrix[row][2 * column], matrix[row][2 * column + 1]]))
        };
        registers[to] = array::from_fn(|lane| {
            element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16
        });
    }
    Ok(())
}

/// `mma.m16n8k16`. The registers of `a` go down and then across, and `b` has a row for each column.
pub(super) fn multiply(
    registers: &mut [Row],
    [to, a, c]: [&[Register; 4]; 3],
    b: &[Register; 2],
    widen: fn(u16) -> f32,
) {
    let element = |register: Register, row: usize, step: usize| {
        widen((registers[register][4 * row + step % 8 / 2] >> (step % 2 * 16)) as u16)
    };
    let left: [[f32; 16]; 16] = array::from_fn(|row| {
        array::from_fn(|step| element(a[row / 8 + step / 8 * 2], row % 8, step))
    });
    let right: [[f32; 8]; 16] =
        array::from_fn(|step| array::from_fn(|column| element(b[step / 8], column, step)));
    let place = |row: usize, column: usize| (row / 8 * 2 + column % 2, row % 8 * 4 + column / 2);
    let c = c.map(|register| registers[register]);
    for (row, left) in left.iter().enumerate() {
        let mut sums: [f32; 8] = array::from_fn(|column| {
            let (part, lane) = place(row, column);
            f32::from_bits(c[part][lane] as u32)
        });
        for (left, right) in left.iter().zip(&right) {
            sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
        }
        for (column, sum) in sums.into_iter().enumerate() {
            let (part, lane) = place(row, column);
            registers[to[part]][lane] = sum.to_bits().into();
        }
    }
}
