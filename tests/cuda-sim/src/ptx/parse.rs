//! A recursive-descent parser from tokens to syntax.

use super::invalid;
use super::lex::{Token, is_word};
use super::syntax::{Function, Instruction, Literal, Module, Operand, Statement, Variable};
use super::types::{Space, Type};
use crate::limits;
use crate::status::{Error, Result, Status};

/// Keeps the recursion off the end of the caller's stack.
const MAX_NESTING: usize = 32;

pub(super) fn parse(tokens: Vec<Token<'_>>, capability: u32) -> Result<Module<'_>> {
    let mut parser = Parser { tokens, at: 0 };
    let mut module = Module { target: parser.header(capability)?, ..Module::default() };
    while !parser.peek().is_empty() {
        match parser.peek() {
            ".visible" | ".extern" | ".weak" => parser.at += 1,
            ".entry" | ".func" => module.functions.extend(parser.function()?),
            ".global" | ".const" | ".shared" => {
                module.variables.push(parser.variable()?);
                parser.expect(";")?;
            }
            ".file" => parser.skip_line(),
            ".section" => parser.skip_past("}")?,
            _ => return Err(parser.unexpected("a function or a variable")),
        }
    }
    Ok(module)
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    at: usize,
}

impl<'a> Parser<'a> {
    /// The next token, which is empty at the end.
    fn peek(&self) -> &'a str {
        self.tokens.get(self.at).map_or("", |token| token.text)
    }

    fn line(&self) -> u32 {
        self.tokens.get(self.at).or(self.tokens.last()).map_or(1, |token| token.line)
    }

    fn unexpected(&self, wanted: &str) -> Error {
        match self.peek() {
            "" => invalid(self.line(), format!("expected {wanted}, found the end")),
            found => invalid(self.line(), format!("expected {wanted}, found `{found}`")),
        }
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    fn take<T>(&mut self, wanted: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        let value = read(self.peek()).ok_or_else(|| self.unexpected(wanted))?;
        self.at += 1;
        Ok(value)
    }

    fn skip_line(&mut self) {
        let line = self.line();
        self.at += self.tokens[self.at..].iter().take_while(|token| token.line == line).count();
    }

    fn skip_past(&mut self, end: &str) -> Result {
        while !self.peek().is_empty() && self.peek() != end {
            self.at += 1;
        }
        self.expect(end)
    }

    /// Items between commas, and then `end`.
    fn list<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() && !self.eat(",") {
                return Err(self.unexpected(&format!("`,` or `{end}`")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn name(&mut self) -> Result<&'a str> {
        let starts_name = |c: char| is_word(c) && c != '.' && !c.is_ascii_digit();
        self.take("a name", |text| text.starts_with(starts_name).then_some(text))
    }

    fn literal(&mut self) -> Result<Literal> {
        let negative = self.eat("-");
        let literal = self.take("a number", Literal::parse)?;
        Ok(if negative { literal.negated() } else { literal })
    }

    fn value(&mut self, ty: Type) -> Result<u64> {
        let line = self.line();
        self.literal()?.bits(ty).ok_or_else(|| invalid(line, "a number of the wrong type"))
    }

    fn ty(&mut self) -> Result<Type> {
        self.take("a type", |text| Type::parse(text.strip_prefix('.')?))
    }

    /// Returns the target.
    fn header(&mut self, capability: u32) -> Result<u32> {
        self.expect(".version")?;
        let version: (u32, u32) = self.take("a version", |text| {
            let (major, minor) = text.split_once('.')?;
            Some((major.parse().ok()?, minor.parse().ok()?))
        })?;
        if version > limits::PTX_VERSION {
            let ((a, b), (c, d)) = (version, limits::PTX_VERSION);
            let detail = format!("PTX {a}.{b} is newer than this driver's {c}.{d}");
            return Err(Status::UnsupportedPtxVersion.because(detail));
        }
        self.expect(".target")?;
        let target = self.take(&format!("a target up to sm_{capability}"), |text| {
            let target: u32 = text.strip_prefix("sm_")?.parse().ok()?;
            (target <= capability).then_some(target)
        })?;
        self.expect(".address_size")?;
        self.expect("64").map(|()| target)
    }

    fn variable(&mut self) -> Result<Variable<'a>> {
        let (id, line) = (self.at, self.line());
        let space = self.take("a state space", |text| Space::parse(text.strip_prefix('.')?))?;
        // Every variable gets an address of its own that is aligned for anything.
        if self.eat(".align") {
            self.value(Type::U32)?;
        }
        let ty = self.ty()?;
        let name = self.name()?;
        let mut size = ty.bytes();
        while self.eat("[") {
            let count = if self.peek() == "]" { 0 } else { self.value(Type::U64)? };
            size = size.saturating_mul(count as usize);
            self.expect("]")?;
        }
        let mut initial = Vec::new();
        if matches!(space, Space::Global | Space::Const) && self.eat("=") {
            let values = match self.eat("{") {
                true => self.list("}", |parser| parser.value(ty))?,
                false => vec![self.value(ty)?],
            };
            values.iter().for_each(|value| initial.extend(&value.to_le_bytes()[..ty.bytes()]));
        }
        if size > limits::MEMORY || size < initial.len() || (size == 0 && space != Space::Shared) {
            return Err(invalid(line, format!("`{name}` has an impossible size")));
        }
        Ok(Variable { id, name, space, size, initial })
    }

    fn parameters(&mut self) -> Result<Vec<Variable<'a>>> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        self.list(")", |parser| match parser.peek() {
            ".param" => parser.variable(),
            _ => Err(parser.unexpected("`.param`")),
        })
    }

    fn extent(&mut self) -> Result<[u32; 3]> {
        let mut extent = [1; 3];
        for size in &mut extent {
            *size = self.value(Type::U32)? as u32;
            if !self.eat(",") {
                break;
            }
        }
        Ok(extent)
    }

    /// `None` for a declaration without a body.
    fn function(&mut self) -> Result<Option<Function<'a>>> {
        let (line, is_entry) = (self.line(), self.peek() == ".entry");
        self.at += 1;
        let results = if is_entry { Vec::new() } else { self.parameters()? };
        let name = self.name()?;
        let params = self.parameters()?;
        let (mut max_block, mut required_block) = (None, None);
        while !self.eat("{") {
            if self.eat(";") {
                return Ok(None);
            } else if self.eat(".maxntid") {
                max_block = Some(self.extent()?);
            } else if self.eat(".reqntid") {
                required_block = Some(self.extent()?);
            } else if self.eat(".minnctapersm") || self.eat(".maxnreg") {
                self.value(Type::U32)?;
            } else if !self.eat(".noreturn") {
                return Err(self.unexpected("`{`"));
            }
        }
        let body = self.block(0)?;
        Ok(Some(Function {
            name,
            line,
            is_entry,
            results,
            params,
            max_block,
            required_block,
            body,
        }))
    }

    /// The statements after a `{`, and its `}`.
    fn block(&mut self, depth: usize) -> Result<Vec<Statement<'a>>> {
        if depth > MAX_NESTING {
            return Err(invalid(self.line(), "blocks are nested too deeply"));
        }
        let mut body = Vec::new();
        while !self.eat("}") {
            match self.peek() {
                "{" => {
                    self.at += 1;
                    body.push(Statement::Block(self.block(depth + 1)?));
                }
                ".reg" => {
                    self.at += 1;
                    self.ty()?;
                    body.extend(self.list(";", Self::register)?);
                }
                ".shared" | ".local" | ".param" => {
                    body.push(Statement::Variable(self.variable()?));
                    self.expect(";")?;
                }
                ".loc" => self.skip_line(),
                ".pragma" => self.skip_past(";")?,
                _ => body.push(self.label_or_instruction()?),
            }
        }
        Ok(body)
    }

    fn register(&mut self) -> Result<Statement<'a>> {
        let name = self.name()?;
        let mut count = None;
        if self.eat("<") {
            count = Some(self.value(Type::U32)?);
            self.expect(">")?;
        }
        Ok(Statement::Register { name, count })
    }

    fn label_or_instruction(&mut self) -> Result<Statement<'a>> {
        let line = self.line();
        let guard = if self.eat("@") { Some(self.scalar()?) } else { None };
        let opcode = self.name()?;
        if guard.is_none() && self.eat(":") {
            return Ok(Statement::Label(opcode));
        }
        let operands = self.list(";", Self::operand)?;
        Ok(Statement::Instruction(Instruction { line, guard, opcode, operands }))
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        if self.eat("{") {
            self.list("}", Self::scalar).map(Operand::Vector)
        } else if self.eat("(") {
            self.list(")", Self::name).map(Operand::List)
        } else if self.eat("[") {
            let base = self.name()?;
            let offset = if self.eat("+") { self.value(Type::U64)? } else { 0 };
            self.expect("]")?;
            Ok(Operand::Address(base, offset))
        } else {
            self.scalar()
        }
    }

    fn scalar(&mut self) -> Result<Operand<'a>> {
        if self.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return self.literal().map(Operand::Literal);
        }
        if self.eat("!") {
            return self.name().map(Operand::Not);
        }
        let name = self.name()?;
        Ok(if self.eat("|") { Operand::Pair(name, self.name()?) } else { Operand::Name(name) })
    }
}
