//! Decodes one instruction into steps. Each family's module holds its syntax and its meaning.
//!
//! A family takes the modifiers that it understands out of the [`Decoder`]; one that is left over
//! refuses the instruction.

mod access;
mod bits;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod matrix;
mod rounding;

use super::invalid;
use super::kernel::{Initial, Op, Register, Row, RowFunction, Step};
use super::lower::Builder;
use super::syntax::{Instruction, Operand};
use super::types::{Kind, Type};
use crate::limits::WARP;
use crate::status::{Error, Result};

pub(super) fn decode<'a>(builder: &mut Builder<'a>, instruction: &'a Instruction<'a>) -> Result {
    let mut modifiers: Vec<_> = instruction.opcode.split('.').collect();
    let name = modifiers.remove(0);
    let is_float = matches!(modifiers.last(), Some(&("f32" | "f64")));
    let d = &mut Decoder { builder, instruction, modifiers, guard: None };
    d.guard = match &instruction.guard {
        None => None,
        Some(Operand::Not(name)) => Some((d.named(name)?, false)),
        Some(predicate) => Some((d.source(predicate, Type::PRED)?, true)),
    };
    match name {
        "ld" | "ldu" | "st" | "atom" | "red" | "cvta" => access::decode(d, name),
        "bra" | "call" | "ret" | "exit" | "trap" | "membar" | "bar" | "barrier" | "shfl"
        | "vote" | "activemask" => control::decode(d, name),
        "mov" | "and" | "or" | "xor" | "not" | "lop3" | "shl" | "shr" | "shf" | "bfe" | "bfi"
        | "bfind" | "brev" | "clz" | "popc" | "prmt" => bits::decode(d, name),
        "setp" | "set" | "selp" | "testp" => compare::decode(d, name),
        "cp" | "ldmatrix" | "mma" => matrix::decode(d, name),
        "cvt" if d.modifiers.iter().any(|it| it.ends_with("16x2")) => matrix::decode(d, name),
        "cvt" => convert::decode(d),
        _ if is_float => float::decode(d, name),
        _ => integer::decode(d, name),
    }?;
    if d.modifiers.is_empty() { Ok(()) } else { Err(d.unknown()) }
}

struct Decoder<'a, 'b> {
    builder: &'b mut Builder<'a>,
    instruction: &'a Instruction<'a>,
    modifiers: Vec<&'a str>,
    guard: Option<(Register, bool)>,
}

impl<'a> Decoder<'a, '_> {
    fn unknown(&self) -> Error {
        invalid(self.instruction.line, format!("unknown instruction `{}`", self.instruction.opcode))
    }

    fn malformed(&self, why: impl std::fmt::Display) -> Error {
        invalid(self.instruction.line, format!("`{}`: {why}", self.instruction.opcode))
    }

    /// Takes the first modifier that `read` accepts.
    fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut modifiers = self.modifiers.iter().enumerate();
        let (index, value) = modifiers.find_map(|(index, name)| Some((index, read(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|name| names.contains(&name).then_some(name))
    }

    fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// Takes one of `names`, which the instruction must have.
    fn required(&mut self, names: &[&str]) -> Result<&'a str> {
        self.one_of(names).ok_or_else(|| self.unknown())
    }

    /// Takes the next type, which must pass `allowed`.
    fn ty(&mut self, allowed: impl Fn(Type) -> bool) -> Result<Type> {
        self.take(Type::parse).filter(|&ty| allowed(ty)).ok_or_else(|| self.unknown())
    }

    fn operands<const N: usize>(&self) -> Result<&'a [Operand<'a>; N]> {
        let operands = self.instruction.operands.as_slice();
        operands.try_into().map_err(|_| self.malformed(format_args!("expected {N} operands")))
    }

    fn named(&mut self, name: &'a str) -> Result<Register> {
        let register = self.builder.readable(name);
        register.ok_or_else(|| self.malformed(format_args!("`{name}` is not declared")))
    }

    fn constant(&mut self, value: u64) -> Register {
        self.builder.preset(Initial::Constant(value))
    }

    fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Register> {
        match operand {
            Operand::Name(name) => self.named(name),
            Operand::Not(name) if ty.kind == Kind::Predicate => {
                let (to, from) = (self.builder.temporary(), self.named(name)?);
                self.assign(to, [from], |[p]| !p);
                Ok(to)
            }
            Operand::Literal(literal) => match literal.bits(ty) {
                Some(bits) => Ok(self.constant(bits)),
                None => Err(self.malformed("a number of the wrong type")),
            },
            _ => Err(self.malformed("expected a register or a number")),
        }
    }

    fn destination(&mut self, operand: &Operand<'a>) -> Result<Register> {
        let Operand::Name(name) = operand else {
            return Err(self.malformed("expected a register"));
        };
        let register = self.builder.writable(name);
        register.ok_or_else(|| self.malformed(format_args!("`{name}` is not a declared register")))
    }

    /// The registers of an instruction that has a destination and then sources of these types.
    fn registers<const N: usize>(&mut self, types: [Type; N]) -> Result<(Register, [Register; N])> {
        let operands = self.instruction.operands.as_slice();
        if operands.len() != N + 1 {
            return Err(self.malformed(format_args!("expected {} operands", N + 1)));
        }
        let mut from = [0; N];
        for (index, ty) in types.into_iter().enumerate() {
            from[index] = self.source(&operands[index + 1], ty)?;
        }
        Ok((self.destination(&operands[0])?, from))
    }

    fn emit(&mut self, op: Op) {
        self.builder.emit(Step { line: self.instruction.line, guard: self.guard, op });
    }

    /// Emits `to = lane(from)`.
    fn assign<const N: usize>(&mut self, to: Register, from: [Register; N], lane: impl Lane<N>) {
        self.emit(Op::Compute {
            to,
            from: std::array::from_fn(|index| from[index % N]),
            function: across_warp(lane),
        });
    }

    /// Decodes the operands of a pure instruction and emits it.
    fn compute<const N: usize>(&mut self, types: [Type; N], lane: impl Lane<N>) -> Result {
        let (to, from) = self.registers(types)?;
        self.assign(to, from, lane);
        Ok(())
    }
}

/// Compiles the loop over the warp for `lane`, also with vector instructions where they may exist.
/// Without those, each fused multiply-add is a call into the maths library.
fn across_warp<const N: usize>(lane: impl Lane<N>) -> RowFunction {
    #[inline(always)]
    fn apply<const N: usize>(lane: &impl Lane<N>, rows: [&Row; 4]) -> Row {
        let mut row = [0; WARP];
        for (at, value) in row.iter_mut().enumerate() {
            *value = lane(std::array::from_fn(|index| rows[index][at]));
        }
        row
    }

    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn vectorised<const N: usize>(lane: &impl Lane<N>, rows: [&Row; 4]) -> Row {
            apply(lane, rows)
        }
        // SAFETY: the processor has both features.
        return Box::new(move |rows| unsafe { vectorised(&lane, rows) });
    }
    Box::new(move |rows| apply(&lane, rows))
}

/// What a pure instruction does in one lane. It must not panic, whatever its input.
trait Lane<const N: usize>: Fn([u64; N]) -> u64 + Send + Sync + 'static {}

impl<const N: usize, F: Fn([u64; N]) -> u64 + Send + Sync + 'static> Lane<N> for F {}
