//! A decoded kernel: flat code over numbered registers, with every call inlined.
//!
//! Literals, addresses of variables and special registers are registers too, filled before a block
//! starts. An address is the same in its own space and in the generic one.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;

use super::types::{Space, Type};
use crate::limits::WARP;

pub(crate) type Register = usize;
/// One register across a warp.
pub(crate) type Row = [u64; WARP];
/// A pure function of up to four rows. It sees inactive lanes too, so it accepts any input.
pub(crate) type RowFunction = Box<dyn Fn([&Row; 4]) -> Row + Send + Sync>;
/// An atomic's new value, from the old one and two operands.
pub(crate) type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub(crate) struct Kernel {
    pub(crate) name: String,
    /// Ends with an unguarded [`Op::Exit`].
    pub(crate) code: Vec<Step>,
    /// What each register holds at the start.
    pub(crate) registers: Vec<Initial>,
    pub(crate) params: Frame,
    /// Variable 0 is the dynamic shared memory, whose size the launch gives.
    pub(crate) shared: Frame,
    /// One thread's local variables, and the parameters of the functions that it calls.
    pub(crate) local: Frame,
    /// What the host has asked for, if it has.
    pub(crate) most_dynamic_shared: AtomicUsize,
    pub(crate) max_block: Option<[u32; 3]>,
    pub(crate) required_block: Option<[u32; 3]>,
}

/// Variables that are stored back to back, but whose addresses are far apart, so that running off
/// one does not reach the next.
#[derive(Clone)]
pub(crate) struct Frame {
    base: u64,
    pub(crate) variables: Vec<Range<usize>>,
}

impl Frame {
    /// Shared addresses fit in 32 bits; the other two lie between host and device addresses.
    pub(super) const SHARED: u64 = 1 << 31;
    pub(super) const LOCAL: u64 = 1 << 58;
    pub(super) const PARAM: u64 = 1 << 59;
    const STRIDE: u64 = 1 << 20;
    /// A variable starts this far into its stride, so that an underrun is blamed on it too.
    const MARGIN: u64 = Self::STRIDE / 4;

    pub(super) fn new(base: u64) -> Frame {
        Frame { base, variables: Vec::new() }
    }

    pub(crate) fn size(&self) -> usize {
        self.variables.iter().map(Range::len).sum()
    }

    pub(super) fn address(&self, index: usize) -> u64 {
        self.base + index as u64 * Self::STRIDE + Self::MARGIN
    }

    /// Adds a variable and returns its address.
    pub(super) fn push(&mut self, size: usize) -> u64 {
        let start = self.size();
        self.variables.push(start..start + size);
        self.address(self.variables.len() - 1)
    }

    /// The storage of the variable that `address` belongs to, and the wrapping offset into it.
    #[inline]
    pub(crate) fn locate(&self, address: u64) -> Option<(Range<usize>, u64)> {
        let offset = address.checked_sub(self.base)?;
        let range = self.variables.get((offset / Self::STRIDE) as usize)?;
        Some((range.clone(), (offset % Self::STRIDE).wrapping_sub(Self::MARGIN)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Initial {
    Undefined,
    Constant(u64),
    ThreadIndex(usize),
    BlockSize(usize),
    BlockIndex(usize),
    GridSize(usize),
    Lane,
}

pub(crate) struct Step {
    /// The line of the PTX that this came from.
    pub(crate) line: u32,
    /// A predicate, and the value that it must have.
    pub(crate) guard: Option<(Register, bool)>,
    pub(crate) op: Op,
}

pub(crate) enum Op {
    Compute {
        to: Register,
        from: [Register; 4],
        function: RowFunction,
    },
    Load {
        place: Place,
        to: Vec<Register>,
    },
    Store {
        place: Place,
        from: Vec<Register>,
    },
    Atomic {
        place: Place,
        to: Register,
        from: [Register; 2],
        update: Update,
    },
    /// Starts to copy 16 bytes to shared memory, of which so many are read and the rest are zeros.
    StartCopy {
        to: Place,
        from: Place,
        bytes: Register,
    },
    /// Makes a group of the thread's latest copies.
    GroupCopies,
    /// Waits for all of the thread's groups but so many.
    AwaitCopies(usize),
    /// The whole warp loads a matrix of 8 by 8 for each register.
    LoadMatrices {
        rows: Place,
        to: Vec<Register>,
        is_transposed: bool,
    },
    /// The whole warp computes `a` · `b` + `c`, for 16 by 16 times 16 by 8.
    MultiplyMatrices {
        to: [Register; 4],
        a: [Register; 4],
        b: [Register; 2],
        c: [Register; 4],
        widen: fn(u16) -> f32,
    },
    Branch(usize),
    ActiveMask(Register),
    /// Waits for the lanes that `members` names.
    Collective {
        members: Register,
        what: Collective,
    },
    /// Waits for the block, and may reduce a predicate over it.
    Barrier(Option<Reduction>),
    Trap,
    Exit,
}

#[derive(PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) space: Space,
    pub(crate) base: Register,
    pub(crate) offset: u64,
    /// The type of one element.
    pub(crate) ty: Type,
    /// Whether the access is atomic or volatile, and so meant to meet other threads' accesses.
    pub(crate) atomic: bool,
}

pub(crate) enum Collective {
    Sync,
    Vote(Reduction),
    Shuffle { mode: Shuffle, to: Register, in_range: Register, from: [Register; 3] },
}

#[derive(Clone, Copy)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

pub(crate) struct Reduction {
    pub(crate) tally: Tally,
    pub(crate) to: Register,
    pub(crate) predicate: Register,
}

#[derive(Clone, Copy)]
pub(crate) enum Tally {
    All,
    Any,
    Uniform,
    Ballot,
    Count,
}
