//! A lane: shared memory in which one thread of the host and one of the worker take turns.
//!
//! It is a file in memory that either side may grow and neither can shrink, so a mapped byte stays
//! there. After a header it is a stack. Whoever has the turn puts tensors' elements on top, then a
//! message, and then passes the turn by counting it up. Any other change to that count means that
//! the memory was corrupted.

use std::fs::File;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};
use std::{hint, io, thread};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::thread::futex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pack::{Sink, Source, Span};
use super::wire::{self, garbled};
use crate::base::{Error, ErrorKind, Result};
use crate::tensor::memory::{Allocation, Reservation, Storage, out_of_memory};

const FIRST_SIZE: usize = 64 << 10;
const ALIGNMENT: usize = 64;
/// A count that memory is unlikely to be overwritten with.
const FIRST_TURN: u32 = 0x6f77_0001;
/// How long each side polls before it sleeps: about what sleeping and being woken would cost. The host
/// may also have to wait for the worker to wake.
const PATIENCE: [Duration; 2] = [Duration::from_micros(150), Duration::from_micros(50)];
const LIFE_IF_GROWN: Duration = Duration::from_secs(10);

#[repr(C)]
struct Header {
    turn: AtomicU32,
    /// For each side.
    is_asleep: [AtomicU32; 2],
    /// Where the message lies. An empty one closes the lane.
    offset: AtomicUsize,
    len: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Host,
    Worker,
}

pub(super) struct Lane {
    file: File,
    map: Arc<MmapRaw>,
    /// Smaller maps of the same file, in which tensors may still lie.
    outgrown: Vec<Arc<MmapRaw>>,
    side: Side,
    /// The count as this side last set or saw it.
    turn: u32,
    /// Where the free part of the stack begins.
    pub(super) top: usize,
    /// For one that has grown: when the host replaces it, to give that memory back.
    expires: Option<Instant>,
    /// The host's copy of a message, or the worker's.
    message: Vec<u8>,
}

impl Lane {
    pub(super) fn create() -> Result<Self> {
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = File::from(rustix::fs::memfd_create("opweave-lane", flags)?);
            file.set_len(FIRST_SIZE as u64)?;
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
            Self::over(file, Side::Host)
        };
        let lane = create().map_err(|error| {
            let why = format_args!("cannot share memory with a worker process: {error}");
            Error::new(ErrorKind::Unavailable, why)
        })?;
        lane.header().turn.store(FIRST_TURN, SeqCst);
        Ok(lane)
    }

    /// The worker's end.
    pub(super) fn open(file: File) -> io::Result<Self> {
        Self::over(file, Side::Worker)
    }

    fn over(file: File, side: Side) -> io::Result<Self> {
        let (map, (outgrown, expires, message)) =
            (Arc::new(MmapRaw::map_raw(&file)?), Default::default());
        Ok(Self { file, map, outgrown, side, turn: FIRST_TURN, top: ALIGNMENT, expires, message })
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub(super) fn has_grown(&self) -> bool {
        self.expires.is_some()
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|at| Instant::now() >= at)
    }

    pub(super) fn expire_if_grown(&mut self) {
        self.expires = self.expires.map(|_| Instant::now());
    }

    fn header(&self) -> &Header {
        // SAFETY: the map is aligned and longer than a header, and any bytes are valid atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    /// Passes the turn.
    pub(super) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let span = self.put(&wire::encode(message)?)?;
        self.pass(span)
    }

    /// Ends the worker's thread, which must be waiting for a request.
    pub(super) fn close(mut self) {
        _ = self.pass(Span { offset: 0, len: 0 });
    }

    fn pass(&mut self, message: Span) -> Result<()> {
        let (header, next) = (self.header(), self.turn.wrapping_add(1));
        header.offset.store(message.offset, Relaxed);
        header.len.store(message.len, Relaxed);
        header.turn.compare_exchange(self.turn, next, SeqCst, SeqCst).map_err(|_| garbled())?;
        if header.is_asleep[1 - self.side as usize].load(SeqCst) != 0 {
            self.wake();
        }
        self.turn = next;
        Ok(())
    }

    /// Wakes the other side, whatever the header says of it.
    pub(super) fn wake(&self) {
        _ = futex::wake(&self.header().turn, futex::Flags::empty(), 1);
    }

    /// Polls for a short while, and returns whether the turn has come.
    pub(super) fn spin(&self) -> bool {
        let (turn, mut start) = (&self.header().turn, None);
        loop {
            for _ in 0..16 {
                if turn.load(SeqCst) != self.turn {
                    return true;
                }
                hint::spin_loop();
            }
            if start.get_or_insert_with(Instant::now).elapsed() >= PATIENCE[self.side as usize] {
                return false;
            }
            thread::yield_now(); // the other side may need this core
        }
    }

    /// Sleeps for at most this long, and returns whether the turn has come.
    pub(super) fn sleep(&self, most: Option<Duration>) -> bool {
        let (header, most) = (self.header(), most.and_then(|most| most.try_into().ok()));
        header.is_asleep[self.side as usize].store(1, SeqCst);
        _ = futex::wait(&header.turn, futex::Flags::empty(), self.turn, most.as_ref());
        header.is_asleep[self.side as usize].store(0, Relaxed);
        header.turn.load(SeqCst) != self.turn
    }

    /// Takes the turn that has come. `None` means that the lane is closed.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.turn = self.turn.wrapping_add(1);
        self.check()?;
        let (offset, len) = (self.header().offset.load(Relaxed), self.header().len.load(Relaxed));
        if len == 0 {
            return Ok(None);
        }
        wire::check_length(len).map_err(|_| garbled())?;
        let mut message = std::mem::take(&mut self.message);
        message.resize(len, 0);
        self.read(offset, &mut message)?;
        let decoded = wire::decode(&message);
        (self.top, self.message) = (offset.next_multiple_of(ALIGNMENT).max(ALIGNMENT), message);
        decoded.map(Some)
    }

    /// Fails if the header has been overwritten during this side's turn.
    pub(super) fn check(&self) -> Result<()> {
        (self.header().turn.load(SeqCst) == self.turn).then_some(()).ok_or_else(garbled)
    }

    /// Takes room from the top of the stack.
    pub(super) fn allocate(&mut self, len: usize) -> Result<Span> {
        let too_large =
            || out_of_memory(format_args!("{len} bytes cannot be shared with a worker"));
        let end = self.top.checked_add(len).and_then(|end| end.checked_next_multiple_of(ALIGNMENT));
        let end = end.ok_or_else(too_large)?;
        if end > self.map.len() {
            let size = end.checked_next_power_of_two().ok_or_else(too_large)? as u64;
            // The seal refuses this if the other side has grown the file further, which is as good.
            _ = self.file.set_len(size);
            self.reach(end).map_err(|_| too_large())?;
        }
        Ok(Span { offset: std::mem::replace(&mut self.top, end), len })
    }

    /// The address of some bytes, which stays valid as long as the current map.
    fn locate(&mut self, Span { offset, len }: Span) -> Result<*mut u8> {
        self.reach(offset.checked_add(len).ok_or_else(garbled)?)?;
        Ok(self.map.as_mut_ptr().wrapping_add(offset))
    }

    /// Maps the file up to `end`, if it is that long.
    fn reach(&mut self, end: usize) -> Result<()> {
        if end > self.map.len() {
            let map = MmapRaw::map_raw(&self.file).ok().filter(|map| map.len() >= end);
            let old = std::mem::replace(&mut self.map, Arc::new(map.ok_or_else(garbled)?));
            self.expires.get_or_insert_with(|| Instant::now() + LIFE_IF_GROWN);
            self.outgrown.push(old);
            self.outgrown.retain(|map| Arc::strong_count(map) > 1);
        }
        Ok(())
    }

    /// In the worker: some bytes as a tensor's memory, which serves until its call has been answered.
    pub(super) fn storage(&mut self, span: Span, counted: Option<Reservation>) -> Result<Storage> {
        let address = NonNull::new(self.locate(span)?).ok_or_else(garbled)?;
        Ok(Storage::foreign(Allocation::new(address, (self.map.clone(), counted))))
    }
}

impl Sink for Lane {
    fn put(&mut self, bytes: &[u8]) -> Result<Span> {
        let (address, len) = (bytes.as_ptr().addr(), bytes.len());
        for map in self.outgrown.iter().chain([&self.map]).filter(|_| self.side == Side::Worker) {
            let offset = address.wrapping_sub(map.as_ptr().addr());
            if offset < map.len() {
                return Ok(Span { offset, len });
            }
        }
        let span = self.allocate(len)?;
        // SAFETY: the span is mapped, and `bytes` lie elsewhere. Nothing here refers to the lane's
        // bytes, so a worker that changes them meanwhile changes only what it will read itself.
        unsafe { self.locate(span)?.copy_from_nonoverlapping(bytes.as_ptr(), len) };
        Ok(span)
    }
}

impl Source for Lane {
    fn read(&mut self, offset: usize, to: &mut [u8]) -> Result<()> {
        let from = self.locate(Span { offset, len: to.len() })?;
        // SAFETY: the span is mapped. If the other process writes there meanwhile, `to` gets some mix
        // of bytes, and it is only `to` that is checked and used.
        unsafe { to.as_mut_ptr().copy_from_nonoverlapping(from, to.len()) };
        Ok(())
    }
}
