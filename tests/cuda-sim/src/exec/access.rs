//! A kernel's accesses to memory, a warp at a time. Each passes through [`Storage::reach`].

use std::ops::Range;

use super::races::{Races, Visit};
use super::warp::{Mask, lanes};
use super::{Fault, Launch, coordinates, volume};
use crate::limits::WARP;
use crate::memory::{Footprint, Use, within};
use crate::ptx::{Frame, Place, Register, Row, Space, Type, Update};
use crate::status::{Error, Result, Status};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    Read,
    Write,
    /// An atomic or volatile access, which may race with others of its kind.
    Atomic,
}

impl Intent {
    fn noun(self) -> &'static str {
        match self {
            Intent::Read => "read",
            Intent::Write => "write",
            Intent::Atomic => "atomic or volatile access",
        }
    }
}

/// The most bytes in one access.
const WIDEST: usize = 32;

/// An access of `len` bytes, which is a power of two, by some lanes at one address.
#[derive(Clone, Copy)]
struct Access<'a> {
    space: Space,
    address: u64,
    len: usize,
    intent: Intent,
    how: Use,
    by: Visit,
    /// What a store is about to write.
    value: &'a [u8],
}

impl Access<'_> {
    #[inline]
    fn new(place: &Place, parts: usize, how: Use, by: Visit, registers: &[Row]) -> Self {
        let mut address = registers[place.base][by.thread() % WARP].wrapping_add(place.offset);
        if place.space == Space::Shared {
            // The register may be a 32-bit one.
            address &= u64::from(u32::MAX);
        }
        let intent = match how {
            _ if place.atomic => Intent::Atomic,
            Use::Read => Intent::Read,
            Use::Write => Intent::Write,
        };
        let len = place.ty.bytes() * parts;
        Access { space: place.space, address, len, intent, how, by, value: &[] }
    }

    /// One of 16 bytes.
    fn chunk(space: Space, address: u64, how: Use, by: Visit) -> Self {
        let address = if space == Space::Shared { address & u64::from(u32::MAX) } else { address };
        let intent = if how == Use::Read { Intent::Read } else { Intent::Write };
        Access { space, address, len: 16, intent, how, by, value: &[] }
    }

    #[cold]
    fn fault(self, error: Error) -> Fault {
        let Access { address, len, intent, by, .. } = self;
        let error = error.at(format_args!("{} of {len} bytes at {address:#x}", intent.noun()));
        Fault { thread: by.thread(), step: by.step as usize, error }
    }
}

/// All the memory that a block can reach.
pub(super) struct Storage<'a, 'f> {
    launch: &'a Launch,
    global: &'a mut Footprint<'f>,
    params: Vec<u8>,
    /// The kernel's frame, with the dynamic part given its size.
    shared_frame: Frame,
    pub(super) shared: Vec<u8>,
    pub(super) races: Races,
    /// The threads' frames, back to back.
    pub(super) local: Vec<u8>,
    local_size: usize,
}

impl<'a, 'f> Storage<'a, 'f> {
    pub(super) fn new(launch: &'a Launch, global: &'a mut Footprint<'f>) -> Self {
        let kernel = &*launch.kernel;
        let (fixed, local_size) = (kernel.shared.size(), kernel.local.size());
        let mut shared_frame = kernel.shared.clone();
        shared_frame.variables[0] = fixed..fixed + launch.dynamic_shared;
        Storage {
            launch,
            global,
            params: launch.arguments.clone(),
            shared: vec![0; shared_frame.size()],
            races: Races::new(kernel, shared_frame.size()),
            shared_frame,
            local: vec![0; local_size * volume(launch.block) as usize],
            local_size,
        }
    }

    pub(super) fn load(
        &mut self,
        warp: Visit,
        registers: &mut [Row],
        place: &Place,
        to: &[Register],
    ) -> Result<(), Fault> {
        // The inner loops of products get copies of the code in which all this is constant.
        let tile = Place { space: Space::Shared, ty: Type::F32, atomic: false, ..*place };
        match *to {
            [a, b, c, d] if *place == tile => self.load_runs(warp, registers, &tile, &[a, b, c, d]),
            [a] if *place == tile => self.load_runs(warp, registers, &tile, &[a]),
            _ => self.load_runs(warp, registers, place, to),
        }
    }

    /// Neighbouring lanes that read one address do so together, unless each has its own memory there.
    #[inline(always)]
    fn load_runs(
        &mut self,
        mut warp: Visit,
        registers: &mut [Row],
        place: &Place,
        to: &[Register],
    ) -> Result<(), Fault> {
        let (size, bases) = (place.ty.bytes(), registers[place.base]);
        let repeats = match place.space {
            Space::Local | Space::Param | Space::Generic if self.local_size > 0 => 0,
            _ => (1..WARP).fold(0, |mask, at| mask | Mask::from(bases[at] == bases[at - 1]) << at),
        };
        while warp.lanes != 0 {
            let first = warp.lanes.trailing_zeros();
            let count = ((repeats & warp.lanes) >> first | 1).trailing_ones();
            let by = Visit { lanes: Mask::MAX >> (Mask::BITS - count) << first, ..warp };
            warp.lanes &= !by.lanes;
            let bytes = self.reach(Access::new(place, to.len(), Use::Read, by, registers))?;
            for lane in lanes(by.lanes) {
                for (index, &to) in to.iter().enumerate() {
                    registers[to][lane] = place.ty.extend(read(&bytes[index * size..][..size]));
                }
            }
        }
        Ok(())
    }

    pub(super) fn store(
        &mut self,
        warp: Visit,
        registers: &[Row],
        place: &Place,
        from: &[Register],
    ) -> Result<(), Fault> {
        let (size, mut value) = (place.ty.bytes(), [0; WIDEST]);
        let value = &mut value[..size * from.len()];
        for lane in lanes(warp.lanes) {
            for (index, &from) in from.iter().enumerate() {
                write(&mut value[index * size..][..size], registers[from][lane]);
            }
            let by = Visit { lanes: 1 << lane, ..warp };
            let access = Access::new(place, from.len(), Use::Write, by, registers);
            self.reach(Access { value, ..access })?.copy_from_slice(value);
        }
        Ok(())
    }

    pub(super) fn update(
        &mut self,
        warp: Visit,
        registers: &mut [Row],
        place: &Place,
        [to, a, b]: [Register; 3],
        update: &Update,
    ) -> Result<(), Fault> {
        for lane in lanes(warp.lanes) {
            let by = Visit { lanes: 1 << lane, ..warp };
            let bytes = self.reach(Access::new(place, 1, Use::Write, by, registers))?;
            let old = read(bytes);
            write(bytes, update(old, registers[a][lane], registers[b][lane]));
            registers[to][lane] = old;
        }
        Ok(())
    }

    pub(super) fn read_chunk(
        &mut self,
        by: Visit,
        space: Space,
        address: u64,
    ) -> Result<[u8; 16], Fault> {
        let bytes = self.reach(Access::chunk(space, address, Use::Read, by))?;
        Ok(std::array::from_fn(|at| bytes[at]))
    }

    /// To shared memory.
    pub(super) fn write_chunk(
        &mut self,
        by: Visit,
        address: u64,
        value: [u8; 16],
    ) -> Result<(), Fault> {
        let access = Access::chunk(Space::Shared, address, Use::Write, by);
        self.reach(Access { value: &value, ..access }).map(|to| to.copy_from_slice(&value))
    }

    #[inline(always)]
    fn reach(&mut self, access: Access<'_>) -> Result<&mut [u8], Fault> {
        self.find(access).map_err(|error| access.fault(error))
    }

    #[inline(always)]
    fn find(&mut self, access: Access<'_>) -> Result<&mut [u8]> {
        use Space::{Const, Generic, Global, Local, Param, Shared};
        let Access { space, address, len, intent, how, by, value } = access;
        let kernel = &self.launch.kernel;
        let part = |(variable, offset): (Range<usize>, u64), what| {
            let part = within(variable.len(), offset, len, what);
            part.map(|part| variable.start + part.start..variable.start + part.end)
        };
        if address & (len as u64 - 1) != 0 {
            Err(Status::MisalignedAddress.because("misaligned"))
        } else if matches!(space, Shared | Generic)
            && let Some(found) = self.shared_frame.locate(address)
        {
            let range = part(found, "shared variable")?;
            let bytes = &mut self.shared[range.clone()];
            match self.races.access(range, intent, intent == Intent::Write && bytes != value, by) {
                Ok(()) => Ok(bytes),
                Err((intent, other)) => Err(race(self.launch, intent, other)),
            }
        } else if matches!(space, Local | Param | Generic)
            && let Some(found) = kernel.local.locate(address)
        {
            Ok(&mut self.local[by.thread() * self.local_size..][part(found, "local variable")?])
        } else if (space, how) == (Param, Use::Read)
            && let Some(found) = kernel.params.locate(address)
        {
            Ok(&mut self.params[part(found, "parameter")?])
        } else if matches!(space, Global | Const | Generic) {
            self.global.bytes(address, len, how)
        } else {
            Err(Status::IllegalAddress.because("not in any variable of the instruction's space"))
        }
    }
}

#[cold]
fn race(launch: &Launch, intent: Intent, other: Visit) -> Error {
    let (noun, thread) = (intent.noun(), coordinates(other.thread() as u64, launch.block));
    let line = launch.kernel.code[other.step as usize].line;
    Status::LaunchFailed.because(format!(
        "race in shared memory: no barrier follows the {noun} by thread {thread:?} on line {line}"
    ))
}

#[inline]
fn read(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

#[inline]
fn write(bytes: &mut [u8], value: u64) {
    match bytes.len() {
        4 => bytes.copy_from_slice(&(value as u32).to_le_bytes()),
        len => bytes.copy_from_slice(&value.to_le_bytes()[..len]),
    }
}
