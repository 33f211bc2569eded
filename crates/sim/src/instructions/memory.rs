//! Loads, stores, atomics and fences.

use undivided_ptx::launch::Argument;

use super::{Action, Flow, Step, action, cluster, float};
use crate::clock::{Access, Agent};
use crate::report::{Result, ensure, fail};
use crate::statement::{Statement, Type};
use crate::warp::{FRESH, Wait, lanes};

pub fn from_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Whether the bytes changed.
pub fn replace(bytes: &mut [u8], value: u64) -> bool {
    let new = &value.to_le_bytes()[..bytes.len()];
    let changed = bytes != new;
    bytes.copy_from_slice(new);
    changed
}

/// What an access or a fence orders, and for whom.
#[derive(Clone, Copy)]
struct Semantics {
    strong: bool,
    acquires: bool,
    releases: bool,
    other_blocks: bool,
}

impl Semantics {
    fn decode(statement: &mut Statement, default: &'static str) -> Self {
        let choices = ["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"];
        let order = statement.any_of(&choices).unwrap_or(default);
        Self {
            strong: order != "weak",
            acquires: matches!(order, "acquire" | "acq_rel" | "sc"),
            releases: matches!(order, "release" | "acq_rel" | "sc"),
            other_blocks: !matches!(statement.any_of(&["cta", "cluster", "gpu", "gl", "sys"]), Some("cta" | "cluster")),
        }
    }

    fn release(self, step: &mut Step) {
        if self.releases {
            step.block.released.join(&step.warp.clock);
            if self.other_blocks {
                step.grid.memory.release(step.block.index, &step.warp.clock);
            }
        }
    }

    fn acquire(self, step: &mut Step) {
        if self.acquires {
            step.warp.clock.join(&step.block.released);
            if self.other_blocks {
                step.grid.memory.acquire(&mut step.warp.clock);
            }
        }
    }
}

/// What loads, stores and atomics have in common.
#[derive(Clone, Copy)]
struct Form {
    global: bool,
    /// Whether it reaches the shared memory of the whole cluster.
    cluster: bool,
    /// See [`undivided_ptx::speculative_loads`].
    is_speculative: bool,
    kind: Type,
    /// In a vector, or 1.
    elements: usize,
    semantics: Semantics,
}

impl Form {
    fn decode(statement: &mut Statement, order: &'static str) -> Result<Self> {
        let is_speculative = statement.has("cv");
        statement.allow(&["ca", "cg", "cs", "wb", "wt"]);
        if statement.has("L2::cache_hint") {
            statement.operands.pop_back();
        }
        statement.modifiers.retain(|word| !word.starts_with("L1::") && !word.starts_with("L2::"));
        let space = statement.one_of(&["global", "shared", "shared::cta", "shared::cluster"])?;
        Ok(Self {
            global: space == "global",
            cluster: space == "shared::cluster",
            is_speculative,
            kind: statement.data_type()?,
            elements: statement.number("v", "").unwrap_or(1),
            semantics: Semantics::decode(statement, order),
        })
    }

    fn bytes(self) -> u32 {
        self.kind.bits() / 8 * self.elements as u32
    }

    fn ensure_fits(self, values: usize) -> Result<()> {
        ensure!(
            values == self.elements && self.bytes() <= 16,
            Unsupported,
            "expected a value for each element of a vector of up to 16 bytes, got {values}"
        );
        Ok(())
    }

    /// Calls `visit` with each active lane, each index in its vector, and that element's bytes.
    fn visit(
        self,
        step: &mut Step,
        addresses: &[u64; 32],
        [reads, writes]: [bool; 2],
        mut visit: impl FnMut(usize, usize, &mut [u8]),
    ) -> Result<()> {
        let (access, bytes) =
            (Access { reads, writes, strong: self.semantics.strong, ..step.own_access() }, self.bytes());
        self.semantics.release(step);
        if !self.global {
            step.warp.note_shared_access(step.active, &access);
        }
        for lane in lanes(step.active) {
            let address = addresses[lane];
            let claimed = if self.global {
                let memory = &mut *step.grid.memory;
                ensure!(
                    address.is_multiple_of(bytes.into()),
                    Misaligned,
                    "lane {lane}: {bytes} bytes at {}",
                    memory.describe(address)
                );
                if self.is_speculative {
                    memory.at(address, bytes)
                } else {
                    memory.claim(address, bytes, &access, &step.warp.clock)
                }
            } else {
                cluster::ensure_in_reach(step, address as u32, self.cluster)?;
                step.block.shared.claim(address as u32, bytes, &access, &step.warp.clock)
            };
            let vector = claimed.map_err(|mut report| {
                report.message.insert_str(0, &format!("lane {lane}: "));
                report
            })?;
            vector
                .chunks_mut(bytes as usize / self.elements)
                .enumerate()
                .for_each(|(index, bytes)| visit(lane, index, bytes));
        }
        self.semantics.acquire(step);
        Ok(())
    }

    fn polled(self, step: &Step, addresses: &[u64; 32]) -> Flow {
        let address = addresses[step.active.trailing_zeros() as usize];
        Flow::Polled(if self.global { Wait::Global(address) } else { Wait::Shared(address as u32) })
    }
}

pub fn load(statement: &mut Statement) -> Result<Action> {
    let (constant, form) = (statement.has("nc"), Form::decode(statement, "weak")?);
    let (results, address) = (statement.registers()?, statement.address()?);
    form.ensure_fits(results.len())?;
    action(move |step| {
        let (addresses, mut values) = (step.addresses(&address)?, vec![FRESH; results.len()]);
        form.visit(step, &addresses, [true, false], |lane, index, bytes| {
            values[index][lane] = form.kind.value(from_bytes(bytes)) as u64
        })?;
        if constant {
            lanes(step.active).try_for_each(|lane| step.grid.memory.ensure_constant(addresses[lane], form.bytes()))?;
        }
        for (&result, values) in results.iter().zip(&values) {
            step.write(result, values)?;
        }
        Ok(if form.semantics.strong { form.polled(step, &addresses) } else { Flow::Next })
    })
}

pub fn store(statement: &mut Statement) -> Result<Action> {
    let form = Form::decode(statement, "weak")?;
    let (address, sources) = (statement.address()?, statement.sources()?);
    form.ensure_fits(sources.len())?;
    action(move |step| {
        let values = sources.iter().map(|source| step.read(source).copied()).collect::<Result<Vec<_>>>()?;
        let (addresses, mut changed) = (step.addresses(&address)?, false);
        form.visit(step, &addresses, [false, true], |lane, index, bytes| {
            changed |= replace(bytes, values[index][lane])
        })?;
        step.grid.changes += u64::from(changed);
        Ok(Flow::Next)
    })
}

/// Four words of local memory, at the same place in all lanes.
pub fn local(statement: &mut Statement) -> Result<Action> {
    statement.require(&["v4", "f32"])?;
    let stores = statement.name == "st";
    if stores && statement.operands.len() == 2 {
        statement.operands.swap(0, 1);
    }
    let (registers, address) = (statement.registers()?, statement.address()?);
    action(move |step| {
        let place = (step.uniform(&address.base)? + address.offset) as usize;
        ensure!(place.is_multiple_of(16), Misaligned, "16 bytes at offset {place} of local memory");
        ensure!(place / 4 + 4 <= step.warp.local.len(), OutOfBounds, "16 bytes at offset {place} of local memory");
        for (&register, word) in registers.iter().zip(place / 4..) {
            if stores {
                let values = *step.warp.registers.get(register)?;
                lanes(step.active).for_each(|lane| step.warp.local[word][lane] = values[lane]);
            } else {
                step.write(register, &step.warp.local[word].clone())?;
            }
        }
        Ok(Flow::Next)
    })
}

/// How `atom`, `red` and `redux` combine an old value with an operand.
pub fn combination(statement: &mut Statement, kind: Type, flush: bool) -> Result<impl Fn(u64, u64) -> u64 + use<>> {
    let name = statement.one_of(&["add", "min", "max", "and", "or", "xor", "exch", "inc", "dec"])?;
    ensure!(kind.is_integer() || (name, kind) == ("add", Type::F32), Unsupported, "{name} of {kind:?} is not modelled");
    let combine: fn(i128, i128) -> i128 = match name {
        "add" => |old, new| old + new,
        "min" => i128::min,
        "max" => i128::max,
        "and" => |old, new| old & new,
        "or" => |old, new| old | new,
        "xor" => |old, new| old ^ new,
        "exch" => |_, new| new,
        "inc" => |old, most| if old >= most { 0 } else { old + 1 },
        _ => |old, most| if old == 0 || old > most { most } else { old - 1 },
    };
    Ok(move |old, new| match kind {
        Type::F32 => float::bits(float::value(old, flush) + float::value(new, flush), flush),
        _ => combine(kind.value(old), kind.value(new)) as u64,
    })
}

pub fn atomic(statement: &mut Statement) -> Result<Action> {
    let form = Form::decode(statement, "relaxed")?;
    let results = if statement.name == "atom" { statement.registers()? } else { Vec::new() };
    let address = statement.address()?;
    let expected = statement.has("cas").then(|| statement.source()).transpose()?;
    let combine = expected.is_none().then(|| combination(statement, form.kind, form.global)).transpose()?;
    let sources = statement.sources()?;
    form.ensure_fits(sources.len())?;
    action(move |step| {
        let mut values = sources.iter().map(|source| step.read(source).copied()).collect::<Result<Vec<_>>>()?;
        let expected = *expected.as_ref().map_or(Ok(&FRESH), |expected| step.read(expected))?;
        let (addresses, mut changed) = (step.addresses(&address)?, false);
        form.visit(step, &addresses, [true, true], |lane, index, bytes| {
            let (old, operand) = (from_bytes(bytes), values[index][lane]);
            let swapped = if form.kind.value(old) == form.kind.value(expected[lane]) { operand } else { old };
            changed |= replace(bytes, combine.as_ref().map_or(swapped, |combine| combine(old, operand)));
            values[index][lane] = old;
        })?;
        for (&result, old) in results.iter().zip(&values) {
            step.write(result, old)?;
        }
        step.grid.changes += u64::from(changed);
        Ok(if changed || results.is_empty() { Flow::Next } else { form.polled(step, &addresses) })
    })
}

pub fn load_parameter(statement: &mut Statement) -> Result<Action> {
    let (kind, result, address) = (statement.data_type()?, statement.register()?, statement.address()?);
    action(move |step| {
        let argument = step.grid.argument(step.addresses(&address)?[step.active.trailing_zeros() as usize])?;
        let value = match (argument, kind) {
            (Argument::I32(value), Type::Signed(32) | Type::Unsigned(32)) => *value as u64,
            (Argument::I64(value), Type::Signed(64) | Type::Unsigned(64)) => *value as u64,
            (Argument::F32(value), Type::F32 | Type::Unsigned(32)) => value.to_bits().into(),
            (Argument::Pointer(pointer), Type::Signed(64) | Type::Unsigned(64)) => pointer.resolve(step.grid.bases),
            _ => fail!(BadLaunch, "{argument:?} is read as {kind:?}"),
        };
        step.write(result, &[value; 32])
    })
}

pub fn fence(statement: &mut Statement) -> Result<Action> {
    if statement.has("mbarrier_init") {
        statement.require(&["release", "cluster"])?;
        return action(|step| {
            step.warp.initialized.clone_from(&step.warp.clock);
            Ok(Flow::Next)
        });
    }
    if statement.has("proxy") {
        statement.require(&["async"])?;
        let covers_shared = statement.any_of(&["global", "shared::cta", "shared::cluster"]) != Some("global");
        return action(move |step| {
            let clock = &mut step.warp.clock;
            for warp in (0..step.block.wgmmas.len()).filter(|_| covers_shared) {
                clock.raise(Agent::fenced(warp), clock.time(Agent::warp(warp)));
                clock.raise(Agent::fenced_cp_asyncs(warp), clock.time(Agent::cp_asyncs(warp)));
            }
            Ok(Flow::Next)
        });
    }
    let semantics = Semantics::decode(statement, "acq_rel");
    action(move |step| {
        semantics.acquire(step);
        semantics.release(step);
        Ok(Flow::Next)
    })
}
