//! Many streams of bytes in one temporary file, so that each costs no descriptor and no idle buffer.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

/// The most bytes of one stream that stay in memory.
const MOST_BUFFERED: usize = 1 << 16;

pub(super) struct Spill {
    folder: PathBuf,
    /// It has no name, and is made when it is first needed. With its length.
    file: Option<(File, u64)>,
}

impl Spill {
    pub(super) fn new(folder: &Path) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { folder: folder.into(), file: None }))
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<Range<u64>> {
        let (file, length) = match &mut self.file {
            Some(file) => file,
            none => none.insert((tempfile::tempfile_in(&self.folder)?, 0)),
        };
        file.write_all_at(bytes, *length)?;
        *length += bytes.len() as u64;
        Ok(*length - bytes.len() as u64..*length)
    }
}

/// One stream, which is written and then read once.
pub(super) struct Spilled {
    spill: Arc<Mutex<Spill>>,
    /// Its parts in the file, and then the rest.
    parts: VecDeque<Range<u64>>,
    buffer: VecDeque<u8>,
}

impl Spilled {
    pub(super) fn new(spill: &Arc<Mutex<Spill>>) -> Self {
        Self { spill: spill.clone(), parts: VecDeque::new(), buffer: VecDeque::new() }
    }

    /// Moves the buffer's bytes, and then these, to the file.
    fn spill(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut spill = self.spill.lock();
        for bytes in
            [&*self.buffer.make_contiguous(), bytes].into_iter().filter(|it| !it.is_empty())
        {
            let part = spill.append(bytes)?;
            match self.parts.back_mut().filter(|last| last.end == part.start) {
                Some(last) => last.end = part.end,
                None => self.parts.push_back(part),
            }
        }
        self.buffer.clear();
        Ok(())
    }
}

impl Write for Spilled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() + bytes.len() <= MOST_BUFFERED {
            return self.buffer.write(bytes);
        }
        self.spill(bytes).map(|()| bytes.len())
    }

    /// Frees the buffer too.
    fn flush(&mut self) -> io::Result<()> {
        self.spill(&[]).map(|()| self.buffer.shrink_to_fit())
    }
}

impl Read for Spilled {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let spill = self.spill.lock();
        let Some((part, (file, _))) = self.parts.front_mut().zip(spill.file.as_ref()) else {
            return self.buffer.read(buffer);
        };
        let count = buffer.len().min((part.end - part.start) as usize);
        file.read_exact_at(&mut buffer[..count], part.start)?;
        part.start += count as u64;
        if part.is_empty() {
            self.parts.pop_front();
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_streams_come_back_whole() {
        let folder = tempfile::tempdir().unwrap();
        let spill = Spill::new(folder.path());
        let mut streams = [(); 3].map(|()| (Spilled::new(&spill), Vec::new()));
        for turn in 0..60_usize {
            let (stream, expected) = &mut streams[turn % 3];
            let bytes: Vec<_> = (0..turn.pow(3) % 90_001).map(|at| (at + turn) as u8).collect();
            stream.write_all(&bytes).unwrap();
            expected.extend(bytes);
        }
        for (mut stream, expected) in streams {
            let mut found = Vec::new();
            stream.read_to_end(&mut found).unwrap();
            assert!(found == expected && found.len() > MOST_BUFFERED);
        }
    }
}
