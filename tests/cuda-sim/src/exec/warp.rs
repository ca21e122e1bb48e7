//! Runs the 32 lanes of a warp.
//!
//! Each lane has a place in the code. Those furthest behind run together, so lanes that part at a
//! branch join up again where their paths meet. A lane stops at a barrier, and at a collective
//! whose other members have not arrived.

use super::access::Storage;
use super::matrix::{self, Copies};
use super::races::{Races, Visit};
use super::{Fault, Launch, collective, coordinates, volume};
use crate::limits::WARP;
use crate::memory::GARBAGE;
use crate::ptx::{Collective, Initial, Op, Register, Row, Step};
use crate::status::{Error, Result, Status};

/// A set of lanes.
pub(super) type Mask = u32;

pub(super) fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lanes in which a predicate is true.
pub(super) fn truth(row: &Row) -> Mask {
    row.iter().enumerate().fold(0, |mask, (lane, &value)| mask | (value as Mask & 1) << lane)
}

pub(super) struct Warp<'a> {
    launch: &'a Launch,
    /// The index in the block of lane 0.
    first: usize,
    pub(super) registers: Vec<Row>,
    /// The next step of each lane, or the one at which it has stopped.
    places: [usize; WARP],
    /// The lanes that exist and have not exited.
    pub(super) live: Mask,
    at_barrier: Mask,
    at_collective: Mask,
    copies: Copies,
}

impl<'a> Warp<'a> {
    pub(super) fn new(launch: &'a Launch, first: usize) -> Self {
        let row = |initial: &Initial| match *initial {
            Initial::Undefined | Initial::BlockIndex(_) => [GARBAGE; WARP],
            Initial::Constant(value) => [value; WARP],
            Initial::BlockSize(axis) => [launch.block[axis].into(); WARP],
            Initial::GridSize(axis) => [launch.grid[axis].into(); WARP],
            Initial::Lane => std::array::from_fn(|lane| lane as u64),
            Initial::ThreadIndex(axis) => {
                std::array::from_fn(|lane| coordinates((first + lane) as u64, launch.block)[axis])
            }
        };
        let registers = launch.kernel.registers.iter().map(row).collect();
        let places = [0; WARP];
        Warp {
            launch,
            first,
            registers,
            places,
            live: 0,
            at_barrier: 0,
            at_collective: 0,
            copies: Copies::default(),
        }
    }

    /// Readies the warp for a block. Ordinary registers keep what the last block left in them.
    pub(super) fn start(&mut self, block: [u64; 3]) {
        for (row, initial) in self.registers.iter_mut().zip(&self.launch.kernel.registers) {
            if let Initial::BlockIndex(axis) = *initial {
                *row = [block[axis]; WARP];
            }
        }
        let count = (volume(self.launch.block) as usize - self.first).min(WARP);
        self.live = Mask::MAX >> (WARP - count);
        (self.places, self.copies) = Default::default();
    }

    /// The threads at a barrier, each with its step.
    pub(super) fn waiting(&self) -> impl Iterator<Item = (usize, usize)> {
        lanes(self.at_barrier).map(|lane| (self.first + lane, self.places[lane]))
    }

    pub(super) fn pass_barrier(&mut self) {
        lanes(std::mem::take(&mut self.at_barrier)).for_each(|lane| self.places[lane] += 1);
    }

    /// Runs until every lane has exited or reached a barrier.
    pub(super) fn run(&mut self, storage: &mut Storage<'_, '_>) -> Result<(), Fault> {
        loop {
            let ready = self.live & !self.at_barrier & !self.at_collective;
            if let Some(step) = self.earliest(ready) {
                let group = self.lanes_at(ready, step);
                let meeting = self.earliest(ready & !group).unwrap_or(usize::MAX);
                self.run_group(group, step, meeting, storage)?;
            } else if self.at_collective != 0 {
                self.resume_collective(&mut storage.races)?;
            } else {
                return Ok(());
            }
        }
    }

    fn earliest(&self, among: Mask) -> Option<usize> {
        lanes(among).map(|lane| self.places[lane]).min()
    }

    fn lanes_at(&self, among: Mask, step: usize) -> Mask {
        lanes(among).filter(|&lane| self.places[lane] == step).fold(0, |mask, at| mask | 1 << at)
    }

    fn park(&mut self, mask: Mask, step: usize) {
        lanes(mask).for_each(|lane| self.places[lane] = step);
    }

    fn fault(&self, lane: usize, step: usize, error: Error) -> Fault {
        Fault { thread: self.first + lane, step, error }
    }

    /// Runs `group` from `step` until it splits, stops, or catches up with others at `meeting`.
    fn run_group(
        &mut self,
        mut group: Mask,
        mut step: usize,
        meeting: usize,
        storage: &mut Storage<'_, '_>,
    ) -> Result<(), Fault> {
        let code = &self.launch.kernel.code;
        while group != 0 && step < meeting {
            let Step { guard, op, .. } = &code[step];
            let active = match *guard {
                None => group,
                Some((predicate, true)) => group & truth(&self.registers[predicate]),
                Some((predicate, false)) => group & !truth(&self.registers[predicate]),
            };
            let by = Visit { warp: (self.first / WARP) as u8, lanes: active, step: step as u32 };
            match op {
                _ if active == 0 => {}
                Op::Compute { to, from, function } => {
                    let row = function(from.map(|register| &self.registers[register]));
                    self.write(*to, active, &row);
                }
                Op::Load { place, to } => storage.load(by, &mut self.registers, place, to)?,
                Op::Store { place, from } => storage.store(by, &self.registers, place, from)?,
                Op::Atomic { place, to, from: [a, b], update } => {
                    storage.update(by, &mut self.registers, place, [*to, *a, *b], update)?;
                }
                Op::StartCopy { to, from, bytes } => {
                    self.copies.start(storage, by, &self.registers, ([to, from], *bytes))?;
                }
                Op::GroupCopies => self.copies.group(active),
                Op::AwaitCopies(left) => self.copies.wait(storage, by, *left)?,
                Op::LoadMatrices { .. } | Op::MultiplyMatrices { .. } if active != Mask::MAX => {
                    let error = Status::IllegalInstruction.because("it needs the whole warp");
                    return Err(self.fault(active.trailing_zeros() as usize, step, error));
                }
                Op::LoadMatrices { rows, to, is_transposed } => {
                    matrix::load(storage, by, &mut self.registers, (rows, to), *is_transposed)?;
                }
                Op::MultiplyMatrices { to, a, b, c, widen } => {
                    matrix::multiply(&mut self.registers, [to, a, c], b, *widen);
                }
                Op::Branch(target) if active == group => {
                    step = *target;
                    continue;
                }
                Op::Branch(target) => {
                    self.park(active, *target);
                    self.park(group & !active, step + 1);
                    return Ok(());
                }
                Op::ActiveMask(to) => self.write(*to, active, &[active.into(); WARP]),
                Op::Collective { members, what } => {
                    let early =
                        active & !self.meet(step, active, *members, what, &mut storage.races)?;
                    self.park(early, step);
                    self.at_collective |= early;
                    group &= !early;
                }
                Op::Barrier(_) => {
                    self.park(active, step);
                    self.at_barrier |= active;
                    group &= !active;
                }
                Op::Trap => {
                    let error = Status::LaunchFailed.because("trap");
                    return Err(self.fault(active.trailing_zeros() as usize, step, error));
                }
                Op::Exit => {
                    self.live &= !active;
                    group &= !active;
                }
            }
            step += 1;
        }
        self.park(group, step);
        Ok(())
    }

    pub(super) fn write(&mut self, to: Register, active: Mask, row: &Row) {
        let to = &mut self.registers[to];
        // Lanes that are not live never read their registers again in this block.
        if active == self.live {
            *to = *row;
        } else {
            lanes(active).for_each(|lane| to[lane] = row[lane]);
        }
    }

    /// Runs a collective for those of `arrived` whose live members are all there, and returns them.
    fn meet(
        &mut self,
        step: usize,
        arrived: Mask,
        members: Register,
        what: &Collective,
        races: &mut Races,
    ) -> Result<Mask, Fault> {
        let named = self.registers[members].map(|mask| mask as Mask);
        let members = named.map(|mask| mask & self.live);
        let mut complete = 0;
        for lane in lanes(arrived) {
            if members[lane] & 1 << lane == 0 {
                let error = Status::IllegalInstruction.because("the lane is not in its own mask");
                return Err(self.fault(lane, step, error));
            }
            complete |= Mask::from(members[lane] & !arrived == 0) << lane;
        }
        // The first lane of each group speaks for it.
        for lane in lanes(complete).filter(|&lane| members[lane].trailing_zeros() as usize == lane)
        {
            races.meet(named[lane]);
        }
        collective::execute(self, what, complete, &members);
        Ok(complete)
    }

    /// With no lane free to run, some collective must now be complete, or none ever will be.
    fn resume_collective(&mut self, races: &mut Races) -> Result<(), Fault> {
        let code = &self.launch.kernel.code;
        for lane in lanes(self.at_collective) {
            let step = self.places[lane];
            if let Op::Collective { members, what } = &code[step].op {
                let arrived = self.lanes_at(self.at_collective, step);
                let complete = self.meet(step, arrived, *members, what, races)?;
                if complete != 0 {
                    self.at_collective &= !complete;
                    self.park(complete, step + 1);
                    return Ok(());
                }
            }
        }
        let lane = self.at_collective.trailing_zeros() as usize;
        let error = Status::LaunchFailed.because("lanes in the mask never get here");
        Err(self.fault(lane, self.places[lane], error))
    }
}
