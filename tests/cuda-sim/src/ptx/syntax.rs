//! A PTX module as it is written, with names not yet resolved.

use super::types::{Kind, Space, Type};

#[derive(Default)]
pub(super) struct Module<'a> {
    /// The compute capability that it is for.
    pub(super) target: u32,
    pub(super) variables: Vec<Variable<'a>>,
    pub(super) functions: Vec<Function<'a>>,
}

pub(super) struct Variable<'a> {
    /// Unique in the module.
    pub(super) id: usize,
    pub(super) name: &'a str,
    pub(super) space: Space,
    /// In bytes; 0 for dynamic shared memory.
    pub(super) size: usize,
    pub(super) initial: Vec<u8>,
}

pub(super) struct Function<'a> {
    pub(super) name: &'a str,
    pub(super) line: u32,
    pub(super) is_entry: bool,
    pub(super) results: Vec<Variable<'a>>,
    pub(super) params: Vec<Variable<'a>>,
    pub(super) max_block: Option<[u32; 3]>,
    pub(super) required_block: Option<[u32; 3]>,
    pub(super) body: Vec<Statement<'a>>,
}

pub(super) enum Statement<'a> {
    /// One register, or with a count the family `name0`, `name1` and so on.
    Register {
        name: &'a str,
        count: Option<u64>,
    },
    Variable(Variable<'a>),
    Label(&'a str),
    Block(Vec<Statement<'a>>),
    Instruction(Instruction<'a>),
}

pub(super) struct Instruction<'a> {
    pub(super) line: u32,
    pub(super) guard: Option<Operand<'a>>,
    /// With its modifiers, such as `ld.global.f32`.
    pub(super) opcode: &'a str,
    pub(super) operands: Vec<Operand<'a>>,
}

pub(super) enum Operand<'a> {
    Name(&'a str),
    /// `!p`
    Not(&'a str),
    /// `d|p`
    Pair(&'a str, &'a str),
    Literal(Literal),
    /// `[name+offset]`
    Address(&'a str, u64),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `(a, b)`
    List(Vec<&'a str>),
}

#[derive(Clone, Copy)]
pub(super) enum Literal {
    Integer(u64),
    F32(f32),
    F64(f64),
}

impl Literal {
    pub(super) fn parse(text: &str) -> Option<Literal> {
        let radix = |digits: &str, radix| {
            u64::from_str_radix(digits.strip_suffix('U').unwrap_or(digits), radix).ok()
        };
        Some(match text.split_at_checked(2).unwrap_or((text, "")) {
            ("0f" | "0F", hex) => Literal::F32(f32::from_bits(u32::from_str_radix(hex, 16).ok()?)),
            ("0d" | "0D", hex) => Literal::F64(f64::from_bits(radix(hex, 16)?)),
            ("0x" | "0X", hex) => Literal::Integer(radix(hex, 16)?),
            _ if text.contains('.') => Literal::F64(text.parse().ok()?),
            _ => Literal::Integer(radix(text, if text.starts_with('0') { 8 } else { 10 })?),
        })
    }

    pub(super) fn negated(self) -> Literal {
        match self {
            Literal::Integer(value) => Literal::Integer(value.wrapping_neg()),
            Literal::F32(value) => Literal::F32(-value),
            Literal::F64(value) => Literal::F64(-value),
        }
    }

    /// The literal as a value of `ty`, if it can be one.
    pub(super) fn bits(self, ty: Type) -> Option<u64> {
        Some(match (self, ty.kind, ty.bits) {
            (Literal::Integer(_), Kind::Float, _) => return None,
            (Literal::Integer(value), Kind::Predicate, _) => u64::from(value != 0),
            (Literal::Integer(value), ..) => value,
            (Literal::F32(value), Kind::Float | Kind::Bits, 32) => value.to_bits().into(),
            (Literal::F32(value), Kind::Float, 64) => f64::from(value).to_bits(),
            (Literal::F64(value), Kind::Float, 32) => (value as f32).to_bits().into(),
            (Literal::F64(value), Kind::Float | Kind::Bits, 64) => value.to_bits(),
            _ => return None,
        })
    }
}
