//! Rows from an array whose first axis varies fastest.

use std::io::{self, Cursor, Read};
use std::os::unix::fs::FileExt;

use crate::io::data::stream::Tail;
use crate::io::tensors::npy::{Layout, to_row_major};

/// About how many bytes are reordered at once. Each block costs a read for each element of a row.
const BLOCK: usize = if cfg!(test) { 64 } else { 16 << 20 };

/// The elements in row-major order.
pub(super) struct RowMajor {
    start: Tail,
    width: usize,
    rows: usize,
    rows_done: usize,
    /// The shape of the current block.
    shape: Vec<usize>,
    block: Vec<u8>,
    ordered: Cursor<Vec<u8>>,
}

impl RowMajor {
    pub(super) fn new(start: Tail, layout: &Layout) -> Self {
        let (shape, width, ordered) = (layout.shape.clone(), layout.width, Cursor::default());
        Self { start, width, rows: shape[0], rows_done: 0, shape, block: vec![], ordered }
    }

    fn next_block(&mut self) -> io::Result<()> {
        let row_size = self.shape[1..].iter().product::<usize>() * self.width;
        let rows = (BLOCK / row_size.max(1)).clamp(1, self.rows - self.rows_done);
        self.block.resize(rows * row_size, 0);
        for (column, part) in self.block.chunks_mut(rows * self.width).enumerate() {
            let offset = (column * self.rows + self.rows_done) * self.width;
            self.start.file.read_exact_at(part, self.start.position + offset as u64)?;
        }
        self.shape[0] = rows;
        self.rows_done += rows;
        to_row_major(&self.block, &self.shape, self.width, self.ordered.get_mut());
        self.ordered.set_position(0);
        Ok(())
    }
}

impl Read for RowMajor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_used_up = self.ordered.position() == self.ordered.get_ref().len() as u64;
        if is_used_up && self.rows_done < self.rows {
            self.next_block()?;
        }
        self.ordered.read(buffer)
    }
}
