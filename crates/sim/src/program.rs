//! From a module's text to instructions that are decoded once.

use std::collections::{HashMap, VecDeque};

use undivided_ptx::launch::Kernel;

use crate::instructions::{self, Action};
use crate::report::{Result, ensure, fail};
use crate::statement::{Address, Operand, Register, Source, Statement};

/// Parameter `i` has the address `PARAMETERS + i * PARAMETER_STRIDE`.
pub const PARAMETERS: u64 = 1 << 20;
pub const PARAMETER_STRIDE: u64 = 128;

/// The first registers of every program. A warp sets all but the sink when it starts. The last is the
/// address of its block's shared memory.
pub const SPECIAL: [&str; 9] =
    ["%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%laneid", "%lanemask_lt", "%cluster_ctarank", "_", "shared"];

pub struct Instruction {
    pub line: u32,
    /// A predicate, and the value that it must have.
    pub guard: Option<(Register, bool)>,
    /// The lanes that must execute it together.
    pub members: Option<Source>,
    pub action: Action,
}

pub struct Parameter {
    pub name: String,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Program {
    pub parameters: Vec<Parameter>,
    pub instructions: Vec<Instruction>,
    pub register_names: Vec<String>,
    pub max_threads: Option<u32>,
    /// How many blocks a multiprocessor is sure to hold.
    pub min_blocks: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// Of each thread's local memory.
    pub local_bytes: usize,
    /// What each register, label, parameter and shared array stands for.
    names: HashMap<String, Source>,
    /// The prefix and the count of each `.reg` declaration.
    declared: Vec<(String, u64)>,
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || "(),[]<>".contains(c)
}

fn words(text: &str) -> Vec<&str> {
    text.split(is_separator).filter(|word| !word.is_empty()).collect()
}

fn number(text: &str) -> Option<u64> {
    if let Some(positive) = text.strip_prefix('-') {
        return number(positive).map(u64::wrapping_neg);
    }
    match text.strip_prefix("0x").or(text.strip_prefix("0f")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

impl Program {
    pub fn new(kernel: &Kernel) -> Result<Self> {
        let mut program = Self::default();
        for name in SPECIAL {
            program.add_register(name);
        }
        let mut lines =
            kernel.text.lines().zip(1..).map(|(text, line)| (text.split("//").next().unwrap_or(text), line));
        let mut header = String::new();
        for (text, _) in lines.by_ref() {
            header.extend([text, " "]);
            if text.contains('{') {
                break;
            }
        }
        program.read_header(&header, &kernel.name).map_err(|report| report.placed(&kernel.name, None, ""))?;
        let mut statements = Vec::new();
        for (text, line) in lines {
            for mut text in text.split(';').map(str::trim) {
                if let Some((label, rest)) = text.split_once(':').filter(|(label, _)| !label.contains(['.', ' '])) {
                    program.names.insert(label.into(), Source::constant(statements.len() as u64));
                    text = rest.trim();
                }
                match words(text)[..] {
                    [] | ["}"] | [".pragma", ..] => {}
                    [".reg", _, prefix, count] if text.contains('<') => {
                        program.declared.push((prefix.into(), number(count).unwrap_or(0)));
                    }
                    [".local", ".align", _, ".b8", name, bytes] => {
                        program.names.insert(name.into(), Source::constant(program.local_bytes as u64));
                        program.local_bytes += number(bytes).unwrap_or(0) as usize;
                    }
                    [".reg", _, ref names @ ..] => names.iter().for_each(|name| drop(program.add_register(name))),
                    _ => statements.push((text, line)),
                }
            }
        }
        for (text, line) in statements.into_iter().chain([("ret", kernel.text.lines().count() as u32)]) {
            let decoded =
                program.decode(text, line).map_err(|report| report.placed(&kernel.name, Some(line), &kernel.text));
            program.instructions.push(decoded?);
        }
        Ok(program)
    }

    fn read_header(&mut self, header: &str, name: &str) -> Result<()> {
        let words = words(header);
        let after = |directive: &str| words.iter().skip_while(|&&word| word != directive).nth(1).copied();
        ensure!(after(".entry") == Some(name), BadLaunch, "the text has no entry of that name");
        self.max_threads = after(".maxntid").or(after(".reqntid")).and_then(|word| word.parse().ok());
        self.min_blocks = after(".minnctapersm").and_then(|word| word.parse().ok()).unwrap_or(1);
        self.cluster = after(".reqnctapercluster").and_then(|word| word.parse().ok()).unwrap_or(1);
        for start in 0..words.len() {
            let (name, bytes) = match words[start..] {
                [".extern", ".shared", ".align", _, _, name, ..] => {
                    self.names.insert(name.into(), Source::Register(Register(SPECIAL.len() - 1)));
                    continue;
                }
                [".param", ".align", _, ".b8", name, bytes, ..] => (name, bytes.parse().unwrap_or(0)),
                [".param", kind, name, ..] => (name, kind.get(2..).and_then(|bits| bits.parse().ok()).unwrap_or(0) / 8),
                _ => continue,
            };
            self.names
                .insert(name.into(), Source::constant(PARAMETERS + self.parameters.len() as u64 * PARAMETER_STRIDE));
            self.parameters.push(Parameter { name: name.into(), bytes });
        }
        Ok(())
    }

    fn add_register(&mut self, name: &str) -> Source {
        let register = Source::Register(Register(self.register_names.len()));
        self.register_names.push(name.into());
        self.names.insert(name.into(), register.clone());
        register
    }

    fn value(&mut self, text: &str) -> Result<Source> {
        let text = text.trim();
        if let Some(known) = self.names.get(text).cloned().or_else(|| number(text).map(Source::constant)) {
            return Ok(known);
        }
        let declares = |(prefix, count): &(String, u64)| {
            text.strip_prefix(prefix).and_then(number).is_some_and(|index| index < *count)
        };
        ensure!(self.declared.iter().any(declares), Unsupported, "`{text}` is no known register, constant or name");
        Ok(self.add_register(text))
    }

    fn values(&mut self, text: &str) -> Result<Vec<Source>> {
        text.trim_matches([' ', '{', '}']).split([',', '|']).map(|value| self.value(value)).collect()
    }

    fn operand(&mut self, text: &str) -> Result<Operand> {
        let Some(inside) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) else {
            return self.values(text).map(Operand::Values);
        };
        let (place, coordinates) = match inside.split_once(',') {
            Some((map, coordinates)) => (map, self.values(coordinates)?),
            None => (inside, Vec::new()),
        };
        let (base, offset) = place.split_once('+').unwrap_or((place, "0"));
        let Some(offset) = number(offset.trim()) else { fail!(Unsupported, "the offset `{offset}` is no number") };
        Ok(Operand::Address(Address { base: self.value(base)?, offset, coordinates }))
    }

    fn operands(&mut self, text: &str) -> Result<VecDeque<Operand>> {
        let mut depth = 0;
        let is_outer_comma = |c| {
            depth += i32::from(matches!(c, '[' | '{')) - i32::from(matches!(c, ']' | '}'));
            c == ',' && depth == 0
        };
        text.split_terminator(is_outer_comma).map(|operand| self.operand(operand.trim())).collect()
    }

    fn decode(&mut self, text: &str, line: u32) -> Result<Instruction> {
        let (mut opcode, mut rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let mut guard = None;
        if let Some(predicate) = opcode.strip_prefix('@') {
            let Source::Register(register) = self.value(predicate.trim_start_matches('!'))? else {
                fail!(Unsupported, "a guard must be a register");
            };
            guard = Some((register, !predicate.starts_with('!')));
            (opcode, rest) = rest.trim().split_once(char::is_whitespace).unwrap_or((rest.trim(), ""));
        }
        let mut modifiers: Vec<&str> = opcode.split('.').collect();
        let mut statement =
            Statement { name: modifiers.remove(0), modifiers, operands: self.operands(rest)?, members: None };
        let action = instructions::decode(&mut statement)?;
        statement.ensure_all_taken()?;
        Ok(Instruction { line, guard, members: statement.members, action })
    }
}
