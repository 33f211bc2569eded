//! `wgmma`. Each warp computes its own 16 rows, at some time between the issue and the wait.

use std::array::from_fn;
use std::rc::Rc;

use super::convert::widened;
use super::{Action, Flow, Step, action, float, fp8};
use crate::clock::Agent;
use crate::report::{Result, ensure};
use crate::shared::{CHUNK, Shared, in_block, swizzled};
use crate::statement::{Register, Source, Statement, Type};
use crate::warp::Wait;

/// The K of one instruction.
pub const K: usize = 16;

/// Eight rows of A, or eight columns of B, indexed by k.
pub type Strip = [[f32; 8]; K];
/// The addresses of a strip's chunks.
type Chunks = [u32; K];

enum OperandA {
    Registers(Vec<Register>),
    Descriptor(Source),
}

/// What the instruction's text says.
struct Form {
    kind: Type,
    accumulator: Vec<Register>,
    left: OperandA,
    right: Source,
    accumulates: Source,
    sign: f32,
    /// For A and B: whether it is MN-major.
    transposed: [bool; 2],
}

/// One warp's part of a wgmma in flight.
pub struct Wgmma {
    form: Rc<Form>,
    number: u32,
    due: u64,
    left: Vec<Chunks>,
    right: Vec<Chunks>,
    accumulates: bool,
}

pub fn decode(statement: &mut Statement) -> Result<Action> {
    let execute = of_one_warp(statement)?;
    action(move |step| {
        let (lines, own) = (&mut step.block.group_lines[step.warp.index / 4], step.warp.group_steps);
        if own == lines.len() {
            lines.push(step.line);
        }
        let line = lines[own];
        ensure!(
            line == step.line,
            Undefined,
            "another warp of the warpgroup executes the wgmma of line {line} instead"
        );
        let flow = execute(step)?;
        step.warp.group_steps += usize::from(!matches!(flow, Flow::Blocked(_)));
        Ok(flow)
    })
}

fn of_one_warp(statement: &mut Statement) -> Result<Action> {
    statement.whole_warp();
    match statement.one_of(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => action(|step| {
            step.warp.registers.fences += 1;
            Ok(Flow::Next)
        }),
        "commit_group" => action(|step| {
            step.warp.wgmma_groups.push(step.block.wgmmas[step.warp.index]);
            Ok(Flow::Next)
        }),
        "wait_group" => {
            let still_running = statement.constant()? as usize;
            action(move |step| wait(step, still_running))
        }
        _ => {
            let form = Rc::new(Form::decode(statement)?);
            action(move |step| start(step, &form))
        }
    }
}

impl Form {
    fn decode(statement: &mut Statement) -> Result<Self> {
        let kinds = [statement.data_type()?, statement.data_type()?, statement.data_type()?];
        let is_integer = kinds == [Type::Signed(32), Type::Signed(8), Type::Signed(8)];
        let modelled =
            is_integer || matches!(kinds, [Type::F32, a @ (Type::F16 | Type::Bf16 | Type::E4m3), b] if a == b);
        let has_bytes = kinds[1].bits() == 8;
        ensure!(modelled, Unsupported, "wgmma is not modelled for {kinds:?}");
        let (accumulator, mut left) = (statement.registers()?, statement.sources()?);
        let fits = statement.number("m64n", if has_bytes { "k32" } else { "k16" }) == Some(2 * accumulator.len())
            && accumulator.len().is_multiple_of(4);
        ensure!(fits, Unsupported, "expected the accumulators of wgmma's shape, got {} a thread", accumulator.len());
        let left = match left[..] {
            [Source::Register(a), Source::Register(b), Source::Register(c), Source::Register(d)] => {
                OperandA::Registers(vec![a, b, c, d])
            }
            _ => OperandA::Descriptor(left.remove(0)),
        };
        let (right, accumulates) = (statement.source()?, statement.source()?);
        let sign =
            if is_integer { 1.0 } else { statement.constant()? as i64 as f32 * statement.constant()? as i64 as f32 };
        let has_flag = [!has_bytes && matches!(left, OperandA::Descriptor(_)), !has_bytes];
        let transposed = [has_flag[0] && statement.constant()? == 1, has_flag[1] && statement.constant()? == 1];
        Ok(Self { kind: kinds[1], accumulator, left, right, accumulates, sign, transposed })
    }
}

/// Where strip `strip` of a matrix lies, by the canonical layouts of the PTX manual.
fn locate(descriptor: u64, transposed: bool, strip: u32) -> Chunks {
    let [start, leading, stride] = [0, 16, 32].map(|shift| (descriptor >> shift & 0x3FFF) as u32 * CHUNK);
    let row = [CHUNK, 128, 64, 32][(descriptor >> 62) as usize];
    from_fn(|index| {
        let (half, line, across) = (index as u32 / 8, index as u32 % 8, row / CHUNK);
        let offset = match (transposed, row) {
            (_, CHUNK) => strip * stride + half * leading,
            (false, _) => strip * stride + half * CHUNK,
            (true, _) => strip / across * leading + strip % across * CHUNK + half * stride,
        };
        swizzled(start + offset + line * row, row)
    })
}

fn start(step: &mut Step, form: &Rc<Form>) -> Result<Flow> {
    step.warp.registers.wgmma_lines.push(step.line);
    step.block.wgmmas[step.warp.index] += 1;
    let (number, quarter) = (step.block.wgmmas[step.warp.index], step.warp.index as u32 % 4);
    let access = step.access_by(Agent::wgmmas(step.warp.index), number);
    let claim = |step: &mut Step, descriptor, transposed, strips: std::ops::Range<u32>| -> Result<Vec<Chunks>> {
        let descriptor = step.uniform_as(descriptor, Type::Unsigned(64))?;
        ensure!(
            descriptor >> 49 & 7 == 0,
            Unsupported,
            "descriptor {descriptor:#x} has a base offset, which is not modelled"
        );
        let own = |address| in_block(address, step.warp.rank as u32);
        let strips: Vec<Chunks> = strips.map(|strip| locate(descriptor, transposed, strip).map(own)).collect();
        for &address in strips.as_flattened() {
            step.block.shared.claim(address, CHUNK, &access, &step.warp.clock)?;
        }
        Ok(strips)
    };
    let left = match &form.left {
        OperandA::Descriptor(descriptor) => claim(step, descriptor, form.transposed[0], 2 * quarter..2 * quarter + 2)?,
        OperandA::Registers(fragment) => {
            fragment.iter().try_for_each(|&register| step.warp.registers.lend(register, false))?;
            Vec::new()
        }
    };
    let right = claim(step, &form.right, form.transposed[1], 0..form.accumulator.len() as u32 / 4)?;
    let accumulates = step.uniform_as(&form.accumulates, Type::Unsigned(1))? == 1;
    form.accumulator.iter().try_for_each(|&register| step.warp.registers.lend(register, true))?;
    step.warp.wgmmas.push_back(Wgmma { form: form.clone(), number, due: step.grid.later(), left, right, accumulates });
    step.grid.changes += 1;
    Ok(Flow::Next)
}

fn wait(step: &mut Step, still_running: usize) -> Result<Flow> {
    let last = step.warp.wgmma_groups.iter().rev().nth(still_running).copied().unwrap_or(0);
    if step.block.wgmmas[step.warp.index / 4 * 4..][..4].iter().any(|&started| started < last) {
        return Ok(Flow::Blocked(Wait::Warpgroup));
    }
    land_due(step, last);
    step.warp.registers.awaited = step.warp.registers.awaited.max(last);
    step.warp.clock.raise(Agent::wgmmas(step.warp.index), last);
    Ok(Flow::Next)
}

/// Computes, in order, the warp's wgmmas that are due, and all up to number `needed`.
pub fn land_due(step: &mut Step, needed: u32) {
    while step.warp.wgmmas.front().is_some_and(|wgmma| wgmma.number <= needed || wgmma.due <= step.grid.now) {
        if let Some(wgmma) = step.warp.wgmmas.pop_front() {
            wgmma.compute(step);
        }
    }
}

fn read_strip(shared: &mut Shared, chunks: &Chunks, kind: Type, transposed: bool) -> Strip {
    let mut strip = [[0.0; 8]; K];
    for (index, &address) in chunks.iter().enumerate() {
        let bytes = shared.at(address, CHUNK);
        let values: [f32; 8] =
            from_fn(|element| widened(kind, u16::from_le_bytes([bytes[2 * element], bytes[2 * element + 1]])));
        match transposed {
            true => strip[index] = values,
            false => (0..8).for_each(|inner| strip[index / 8 * 8 + inner][index % 8] = values[inner]),
        }
    }
    strip
}

impl Wgmma {
    /// Lane `4r + c` holds, of A and of the accumulator, columns `2c` and `2c + 1` of row `r` in each 8 × 8 matrix.
    fn compute(&self, step: &mut Step) {
        let Form { kind, sign, transposed, .. } = *self.form;
        if kind == Type::E4m3 {
            let dot = |row: &fp8::Line, column: &fp8::Line, old| {
                float::bits(sign * row.dot(column, sign * float::value(old, false)), false)
            };
            return self.compute_bytes(step, |bytes| fp8::Line::new(|k| bytes[k]), dot);
        }
        if kind == Type::Signed(8) {
            let dot = |row: &[i8; 32], column: &[i8; 32], old| {
                let products = row.iter().zip(column).map(|(&a, &b)| i32::from(a) * i32::from(b));
                products.fold(old as i32, i32::wrapping_add).cast_unsigned().into()
            };
            return self.compute_bytes(step, |bytes| bytes.map(u8::cast_signed), dot);
        }
        let (registers, shared) = (&mut step.warp.registers, &mut step.block.shared);
        let left: [Strip; 2] = from_fn(|half| match &self.form.left {
            OperandA::Descriptor(_) => read_strip(shared, &self.left[half], kind, transposed[0]),
            OperandA::Registers(fragment) => from_fn(|inner| {
                let pairs = registers.unchecked(fragment[inner / 8 * 2 + half]);
                from_fn(|row| widened(kind, (pairs[4 * row + inner % 8 / 2] >> (inner % 2 * 16)) as u16))
            }),
        });
        for (chunks, accumulator) in self.right.iter().zip(self.form.accumulator.chunks(4)) {
            let right = read_strip(shared, chunks, kind, transposed[1]);
            for (left, accumulator) in left.iter().zip(accumulator.chunks(2)) {
                let products = multiply(left, &right);
                for (odd, &sum) in accumulator.iter().enumerate() {
                    for (lane, sum) in registers.unchecked(sum).iter_mut().enumerate() {
                        let old = if self.accumulates { float::value(*sum, false) } else { 0.0 };
                        *sum = float::bits(old + sign * products.as_flattened()[2 * lane + odd], false);
                    }
                }
            }
        }
    }

    /// For 8-bit operands. Of A, a lane holds four adjacent columns in place of two. `decode` makes a line of A or B
    /// from its bytes, and `dot` adds the product of two to a register.
    fn compute_bytes<L>(&self, step: &mut Step, decode: impl Fn([u8; 32]) -> L, dot: impl Fn(&L, &L, u64) -> u64) {
        let (registers, shared) = (&mut step.warp.registers, &mut step.block.shared);
        let mut read = |chunks: &Chunks| -> [L; 8] {
            let bytes = chunks.map(|address| shared.at(address, CHUNK).to_vec());
            from_fn(|line| decode(from_fn(|k| bytes[k / 16 * 8 + line][k % 16])))
        };
        let left: [[L; 8]; 2] = from_fn(|half| match &self.form.left {
            OperandA::Descriptor(_) => read(&self.left[half]),
            OperandA::Registers(fragment) => {
                let words = [0, 2].map(|part| *registers.unchecked(fragment[part + half]));
                from_fn(|row| decode(from_fn(|k| (words[k / 16][4 * row + k % 16 / 4] >> (k % 4 * 8)) as u8)))
            }
        });
        for (chunks, accumulator) in self.right.iter().zip(self.form.accumulator.chunks(4)) {
            let right = read(chunks);
            for (index, &sum) in accumulator.iter().enumerate() {
                for (lane, sum) in registers.unchecked(sum).iter_mut().enumerate() {
                    let (row, column) = (&left[index / 2][lane / 4], &right[lane % 4 * 2 + index % 2]);
                    *sum = dot(row, column, if self.accumulates { *sum } else { 0 });
                }
            }
        }
    }
}

pub fn multiply(left: &Strip, right: &Strip) -> [[f32; 8]; 8] {
    let mut products = [[0.0; 8]; 8];
    for (left, right) in left.iter().zip(right) {
        for (row, left) in products.iter_mut().zip(left) {
            row.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
        }
    }
    products
}
