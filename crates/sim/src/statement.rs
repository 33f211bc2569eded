//! One instruction as it is written, taken apart by the function that decodes it.

use std::collections::VecDeque;

use crate::report::{Result, ensure, fail};
use crate::warp::Lanes;

/// Registers are numbered in the order in which the text first names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub usize);

#[derive(Clone)]
pub enum Source {
    Register(Register),
    Constant(Box<Lanes>),
}

impl Source {
    pub fn constant(value: u64) -> Self {
        Self::Constant(Box::new([value; 32]))
    }
}

/// `[base+offset]`, or `[map, {coordinates}]`.
#[derive(Clone)]
pub struct Address {
    pub base: Source,
    pub offset: u64,
    pub coordinates: Vec<Source>,
}

pub enum Operand {
    /// One value, `{a, b}` or `a|b`. The sink `_` is a register that nothing reads.
    Values(Vec<Source>),
    Address(Address),
}

/// A type that an instruction names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// Also untyped bits, and predicates, which have one.
    Unsigned(u32),
    Signed(u32),
    E4m3,
    F16,
    Bf16,
    F32,
}

impl Type {
    fn parse(word: &str) -> Option<Self> {
        let bits = || word[1..].parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits));
        match word {
            "pred" => Some(Self::Unsigned(1)),
            "e4m3" => Some(Self::E4m3),
            "f16" => Some(Self::F16),
            "bf16" => Some(Self::Bf16),
            "f32" => Some(Self::F32),
            _ if word.starts_with(['u', 'b']) => bits().map(Self::Unsigned),
            _ if word.starts_with('s') => bits().map(Self::Signed),
            _ => None,
        }
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::E4m3 => 8,
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
        }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }

    /// The integer in a register's low bits. The bits above them are never looked at.
    pub fn value(self, register: u64) -> i128 {
        let unused = 64 - self.bits();
        match self {
            Self::Signed(_) => ((register << unused) as i64 >> unused).into(),
            _ => (register << unused >> unused).into(),
        }
    }
}

/// Decoding takes modifiers and operands out. Whatever is left at the end is an error, never ignored.
pub struct Statement<'text> {
    pub name: &'text str,
    pub modifiers: Vec<&'text str>,
    pub operands: VecDeque<Operand>,
    /// The lanes that must execute it together.
    pub members: Option<Source>,
}

impl<'text> Statement<'text> {
    fn take_with<T>(&mut self, parse: impl Fn(&'text str) -> Option<T>) -> Option<T> {
        let index = self.modifiers.iter().position(|word| parse(word).is_some())?;
        parse(self.modifiers.remove(index))
    }

    /// Takes the first modifier that is one of `choices`.
    pub fn any_of(&mut self, choices: &[&'static str]) -> Option<&'static str> {
        self.take_with(|word| choices.iter().copied().find(|&choice| choice == word))
    }

    pub fn one_of(&mut self, choices: &[&'static str]) -> Result<&'static str> {
        let Some(choice) = self.any_of(choices) else {
            fail!(Unsupported, "this form of {} is not modelled: it lacks .{}", self.name, choices.join(" or ."));
        };
        Ok(choice)
    }

    pub fn has(&mut self, modifier: &'static str) -> bool {
        self.any_of(&[modifier]).is_some()
    }

    pub fn require(&mut self, modifiers: &[&'static str]) -> Result<()> {
        modifiers.iter().try_for_each(|&modifier| self.one_of(&[modifier]).map(drop))
    }

    /// Takes modifiers that change nothing that is modelled.
    pub fn allow(&mut self, modifiers: &[&str]) {
        self.modifiers.retain(|word| !modifiers.contains(word));
    }

    /// Takes a modifier such as `v4` or `m64n128k16`, and gives the number between `before` and `after`.
    pub fn number(&mut self, before: &str, after: &str) -> Option<usize> {
        self.take_with(|word| word.strip_prefix(before)?.strip_suffix(after)?.parse().ok())
    }

    pub fn data_type(&mut self) -> Result<Type> {
        let Some(found) = self.take_with(Type::parse) else {
            fail!(Unsupported, "{} is not modelled for .{}", self.name, self.modifiers.join("."));
        };
        Ok(found)
    }

    pub fn integer_type(&mut self) -> Result<Type> {
        let found = self.data_type()?;
        ensure!(found.is_integer(), Unsupported, "{} is not modelled for {found:?}", self.name);
        Ok(found)
    }

    /// `.sync.aligned`: the whole warp executes it together.
    pub fn whole_warp(&mut self) {
        self.allow(&["sync", "aligned"]);
        self.members = Some(Source::constant(u32::MAX.into()));
    }

    /// `.sync`: the last operand names the lanes that execute it together.
    pub fn member_lanes(&mut self) -> Result<()> {
        self.require(&["sync"])?;
        self.operands.rotate_right(self.operands.len().min(1));
        self.members = Some(self.source()?);
        Ok(())
    }

    pub fn sources(&mut self) -> Result<Vec<Source>> {
        match self.operands.pop_front() {
            Some(Operand::Values(values)) => Ok(values),
            _ => fail!(Unsupported, "{} lacks an operand", self.name),
        }
    }

    pub fn source(&mut self) -> Result<Source> {
        let mut values = self.sources()?;
        ensure!(values.len() == 1, Unsupported, "{} is not modelled with a list there", self.name);
        Ok(values.remove(0))
    }

    pub fn optional_source(&mut self) -> Result<Option<Source>> {
        (!self.operands.is_empty()).then(|| self.source()).transpose()
    }

    pub fn constant(&mut self) -> Result<u64> {
        match self.source()? {
            Source::Constant(lanes) => Ok(lanes[0]),
            Source::Register(_) => fail!(Unsupported, "expected a constant operand of {}, got a register", self.name),
        }
    }

    fn as_register(&self, value: Source) -> Result<Register> {
        match value {
            Source::Register(register) => Ok(register),
            Source::Constant(_) => fail!(Unsupported, "expected a register operand of {}, got a constant", self.name),
        }
    }

    pub fn registers(&mut self) -> Result<Vec<Register>> {
        self.sources()?.into_iter().map(|value| self.as_register(value)).collect()
    }

    pub fn register(&mut self) -> Result<Register> {
        self.source().and_then(|value| self.as_register(value))
    }

    pub fn address(&mut self) -> Result<Address> {
        match self.operands.pop_front() {
            Some(Operand::Address(address)) => Ok(address),
            _ => fail!(Unsupported, "{} lacks an address", self.name),
        }
    }

    pub fn ensure_all_taken(&self) -> Result<()> {
        ensure!(
            self.modifiers.is_empty(),
            Unsupported,
            "{} is not modelled with .{}",
            self.name,
            self.modifiers.join(".")
        );
        ensure!(self.operands.is_empty(), Unsupported, "{} is not modelled with so many operands", self.name);
        Ok(())
    }
}
