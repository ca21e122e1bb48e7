//! Turns a function into a [`Kernel`]: resolves names by scope, lays out variables, inlines calls.

use std::collections::HashMap;

use super::kernel::{Frame, Initial, Kernel, Op, Register, Step};
use super::syntax::{Function, Module, Statement, Variable};
use super::types::Space;
use super::{decode, invalid};
use crate::limits;
use crate::status::Result;

/// Bounds on inlining, which could otherwise exhaust the stack or the heap.
const MAX_CALL_DEPTH: usize = 16;
const MAX_STEPS: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Symbol<'a> {
    Register(Register),
    Variable(&'a Variable<'a>),
    Label(usize),
}

#[derive(Default)]
struct Scope<'a> {
    symbols: HashMap<&'a str, Symbol<'a>>,
    /// Declarations such as `%r<8>`. A member gets a register when it is first used.
    families: HashMap<&'a str, u64>,
}

pub(super) struct Builder<'a> {
    module: &'a Module<'a>,
    kernel: Kernel,
    /// Of the function being lowered, innermost last.
    scopes: Vec<Scope<'a>>,
    /// By [`Variable::id`].
    addresses: HashMap<usize, u64>,
    presets: HashMap<Initial, Register>,
    /// Each label's place in the code. Until the end, a branch holds an index into this.
    labels: Vec<usize>,
    /// For each call being inlined, the label that its `ret` goes to.
    returns: Vec<usize>,
    /// The carry flag of `add.cc` and its kin.
    pub(super) carry: Register,
}

pub(super) fn lower<'a>(
    module: &'a Module<'a>,
    function: &'a Function<'a>,
    addresses: HashMap<usize, u64>,
) -> Result<Kernel> {
    let mut builder = Builder {
        module,
        kernel: Kernel {
            name: function.name.to_owned(),
            code: Vec::new(),
            registers: vec![Initial::Undefined],
            params: Frame::new(Frame::PARAM),
            shared: Frame::new(Frame::SHARED),
            local: Frame::new(Frame::LOCAL),
            most_dynamic_shared: 0.into(),
            max_block: function.max_block,
            required_block: function.required_block,
        },
        scopes: vec![Scope::default()],
        addresses,
        presets: HashMap::new(),
        labels: Vec::new(),
        returns: Vec::new(),
        carry: 0,
    };
    builder.kernel.shared.push(0);
    for param in function.results.iter().chain(&function.params) {
        builder.declare(param.name, Symbol::Variable(param));
        if function.is_entry {
            builder.addresses.insert(param.id, builder.kernel.params.push(param.size));
        }
    }
    builder.block(&function.body)?;
    builder.finish(function.line)
}

impl<'a> Builder<'a> {
    fn finish(mut self, line: u32) -> Result<Kernel> {
        self.emit(Step { line, guard: None, op: Op::Exit });
        let mut kernel = self.kernel;
        for step in &mut kernel.code {
            if let Op::Branch(target) = &mut step.op {
                *target = self.labels[*target];
            }
        }
        for (what, size, limit) in [
            ("parameters", kernel.params.size(), limits::PARAM_BYTES),
            ("shared memory", kernel.shared.size(), limits::SHARED_BYTES),
            ("local memory", kernel.local.size(), limits::LOCAL_BYTES),
        ] {
            if size > limit {
                let name = &kernel.name;
                let message = format!("`{name}` has {size} bytes of {what}; the limit is {limit}");
                return Err(invalid(line, message));
            }
        }
        Ok(kernel)
    }

    pub(super) fn target(&self) -> u32 {
        self.module.target
    }

    fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the parameters' scope is always there")
    }

    fn declare(&mut self, name: &'a str, symbol: Symbol<'a>) {
        self.scope().symbols.insert(name, symbol);
    }

    fn new_label(&mut self) -> usize {
        self.labels.push(0);
        self.labels.len() - 1
    }

    fn block(&mut self, body: &'a [Statement<'a>]) -> Result {
        self.scopes.push(Scope::default());
        for statement in body {
            if let Statement::Label(name) = statement {
                let label = self.new_label();
                self.declare(name, Symbol::Label(label));
            }
        }
        for statement in body {
            match statement {
                Statement::Register { name, count: None } => {
                    let register = self.temporary();
                    self.declare(name, Symbol::Register(register));
                }
                Statement::Register { name, count: Some(count) } => {
                    self.scope().families.insert(name, *count);
                }
                Statement::Variable(variable) => {
                    self.declare(variable.name, Symbol::Variable(variable));
                }
                Statement::Label(name) => {
                    if let Some(label) = self.label(name) {
                        self.labels[label] = self.kernel.code.len();
                    }
                }
                Statement::Block(body) => self.block(body)?,
                Statement::Instruction(instruction) => decode::decode(self, instruction)?,
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn find(&mut self, name: &'a str) -> Option<Symbol<'a>> {
        let (family, index) = name.split_at(name.trim_end_matches(char::is_numeric).len());
        let index = index.parse::<u64>().ok();
        for depth in (0..self.scopes.len()).rev() {
            let scope = &self.scopes[depth];
            if let Some(symbol) = scope.symbols.get(name) {
                return Some(*symbol);
            }
            if scope.families.get(family).zip(index).is_some_and(|(&count, index)| index < count) {
                let symbol = Symbol::Register(self.temporary());
                self.scopes[depth].symbols.insert(name, symbol);
                return Some(symbol);
            }
        }
        self.module.variables.iter().find(|variable| variable.name == name).map(Symbol::Variable)
    }

    /// A variable takes room in a kernel only once the kernel uses it.
    fn address(&mut self, variable: &Variable<'_>) -> u64 {
        *self.addresses.entry(variable.id).or_insert_with(|| match variable.space {
            Space::Shared if variable.size == 0 => self.kernel.shared.address(0),
            Space::Shared => self.kernel.shared.push(variable.size),
            _ => self.kernel.local.push(variable.size),
        })
    }

    pub(super) fn emit(&mut self, step: Step) {
        self.kernel.code.push(step);
    }

    pub(super) fn temporary(&mut self) -> Register {
        self.kernel.registers.push(Initial::Undefined);
        self.kernel.registers.len() - 1
    }

    /// The read-only register that holds `initial`.
    pub(super) fn preset(&mut self, initial: Initial) -> Register {
        *self.presets.entry(initial).or_insert_with(|| {
            self.kernel.registers.push(initial);
            self.kernel.registers.len() - 1
        })
    }

    pub(super) fn label(&mut self, name: &'a str) -> Option<usize> {
        if let Symbol::Label(label) = self.find(name)? { Some(label) } else { None }
    }

    /// The register to write for `name`, where `_` discards.
    pub(super) fn writable(&mut self, name: &'a str) -> Option<Register> {
        match self.find(name) {
            Some(Symbol::Register(register)) => Some(register),
            _ => (name == "_").then(|| self.temporary()),
        }
    }

    /// The register to read for a register, a special register or a variable's address.
    pub(super) fn readable(&mut self, name: &'a str) -> Option<Register> {
        let initial = match self.find(name) {
            Some(Symbol::Register(register)) => return Some(register),
            Some(Symbol::Variable(variable)) => Initial::Constant(self.address(variable)),
            Some(Symbol::Label(_)) => return None,
            None => special(name)?,
        };
        Some(self.preset(initial))
    }

    /// What `ret` does here.
    pub(super) fn leave(&self) -> Op {
        self.returns.last().map_or(Op::Exit, |&label| Op::Branch(label))
    }

    /// Inlines a call. The callee's results and parameters become other names for `arguments`.
    pub(super) fn inline(
        &mut self,
        line: u32,
        guard: Option<(Register, bool)>,
        name: &str,
        arguments: &[&'a str],
    ) -> Result {
        let refuse = |why: &str| invalid(line, format!("the call of `{name}` {why}"));
        let callee = self.module.functions.iter().find(|f| f.name == name && !f.is_entry);
        let callee = callee.ok_or_else(|| refuse("has no definition in this module"))?;
        if self.returns.len() == MAX_CALL_DEPTH || self.kernel.code.len() > MAX_STEPS {
            return Err(refuse("is recursive, or too deep to inline"));
        }
        if arguments.len() != callee.results.len() + callee.params.len() {
            return Err(refuse("has the wrong number of arguments"));
        }
        let mut scope = Scope::default();
        for (formal, actual) in callee.results.iter().chain(&callee.params).zip(arguments) {
            let Some(symbol @ Symbol::Variable(_)) = self.find(actual) else {
                return Err(refuse("has an argument that is not a `.param` variable"));
            };
            scope.symbols.insert(formal.name, symbol);
        }
        let end = self.new_label();
        if let Some((predicate, wanted)) = guard {
            self.emit(Step { line, guard: Some((predicate, !wanted)), op: Op::Branch(end) });
        }
        let caller = std::mem::replace(&mut self.scopes, vec![scope]);
        self.returns.push(end);
        self.block(&callee.body)?;
        self.returns.pop();
        self.scopes = caller;
        self.labels[end] = self.kernel.code.len();
        Ok(())
    }
}

fn special(name: &str) -> Option<Initial> {
    match name {
        "%laneid" => return Some(Initial::Lane),
        "WARP_SZ" => return Some(Initial::Constant(limits::WARP as u64)),
        _ => {}
    }
    let (vector, axis) = name.split_once('.')?;
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    match vector {
        "%tid" => Some(Initial::ThreadIndex(axis)),
        "%ntid" => Some(Initial::BlockSize(axis)),
        "%ctaid" => Some(Initial::BlockIndex(axis)),
        "%nctaid" => Some(Initial::GridSize(axis)),
        _ => None,
    }
}
