//! Each instruction is one function from its [`Statement`] to a closure that executes it for a warp.

pub mod barrier;
pub mod cluster;
mod collective;
mod convert;
pub mod cp_async;
mod float;
mod fp8;
mod integer;
mod memory;
mod mma;
pub mod tma;
pub mod wgmma;

use crate::block::Block;
use crate::clock::{Access, Agent};
use crate::grid::Grid;
use crate::report::{Result, ensure, fail};
use crate::statement::{Address, Register, Source, Statement, Type};
use crate::warp::{Lanes, Wait, Warp, lanes};

/// Where the active lanes go next.
pub enum Flow {
    Next,
    Jump(usize),
    Exit,
    /// On to the next instruction, but this one may be part of a spin, so others run first.
    Polled(Wait),
    /// This instruction again, once something has changed.
    Blocked(Wait),
}

/// All that one instruction of one warp can reach.
pub struct Step<'a, 'grid> {
    pub warp: &'a mut Warp,
    pub block: &'a mut Block,
    pub grid: &'a mut Grid<'grid>,
    /// The lanes that execute it; never none.
    pub active: u32,
    pub line: u32,
}

pub type Action = Box<dyn Fn(&mut Step) -> Result<Flow>>;

pub fn decode(statement: &mut Statement) -> Result<Action> {
    let is_float = statement.modifiers.contains(&"f32");
    let name = statement.name;
    match name {
        "mov" => integer::mov(statement),
        "selp" => integer::select(statement),
        "setp" => integer::compare(statement),
        "cvt" => convert::convert(statement),
        "cvta" => convert::address(statement),
        "ld" if statement.has("param") => memory::load_parameter(statement),
        "ld" | "st" if statement.has("local") => memory::local(statement),
        "st" if statement.has("async") => cluster::send(statement),
        "ld" => memory::load(statement),
        "st" => memory::store(statement),
        "atom" | "red" => memory::atomic(statement),
        "fence" | "membar" => memory::fence(statement),
        "ldmatrix" | "stmatrix" => collective::matrices(statement),
        "shfl" => collective::shuffle(statement),
        "vote" => collective::vote(statement),
        "redux" => collective::reduce(statement),
        "elect" => collective::elect(statement),
        "mapa" => cluster::map_address(statement),
        "barrier" if statement.has("cluster") => cluster::barrier(statement),
        "bar" | "barrier" => barrier::named(statement),
        "mbarrier" => barrier::mbarrier(statement),
        "setmaxnreg" => barrier::register_budget(statement),
        "griddepcontrol" => barrier::griddepcontrol(statement),
        "cp" if statement.modifiers.contains(&"bulk") => tma::bulk(statement),
        "cp" => cp_async::decode(statement),
        "mma" => mma::decode(statement),
        "wgmma" => wgmma::decode(statement),
        "bra" => {
            let (uniform, target) = (statement.has("uni"), statement.constant()? as usize);
            action(move |step| {
                let whole = step.warp.paths.iter().any(|path| path.lanes == step.active);
                ensure!(whole || !uniform, Undefined, "only lanes {:#010x} take a uniform branch", step.active);
                Ok(Flow::Jump(target))
            })
        }
        "ret" | "exit" => action(|_| Ok(Flow::Exit)),
        "trap" => action(|_| fail!(Undefined, "the kernel traps")),
        "createpolicy" | "nanosleep" | "prefetch" => hint(statement),
        "fma" if !is_float => convert::fma_of_pairs(statement),
        _ if is_float => float::arithmetic(statement),
        _ => integer::arithmetic(statement),
    }
}

fn action(execute: impl Fn(&mut Step) -> Result<Flow> + 'static) -> Result<Action> {
    Ok(Box::new(execute))
}

/// An instruction that changes only how long things take.
fn hint(statement: &mut Statement) -> Result<Action> {
    statement.modifiers.clear();
    statement.operands.clear();
    action(|_| Ok(Flow::Next))
}

/// An instruction whose one result is a function of `N` operands of the same lane.
fn each_lane<const N: usize>(statement: &mut Statement, compute: impl Fn([u64; N]) -> u64 + 'static) -> Result<Action> {
    let result = statement.register()?;
    let sources = (0..N).map(|_| statement.source()).collect::<Result<Vec<_>>>()?;
    action(move |step| {
        let mut inputs = [&[0; 32]; N];
        for (input, source) in inputs.iter_mut().zip(&sources) {
            *input = step.read(source)?;
        }
        let mut values = [0; 32];
        for (lane, value) in values.iter_mut().enumerate() {
            *value = compute(std::array::from_fn(|operand| inputs[operand][lane]));
        }
        step.write(result, &values)
    })
}

impl Step<'_, '_> {
    pub fn read<'a>(&'a self, source: &'a Source) -> Result<&'a Lanes> {
        self.warp.registers.read(source)
    }

    fn write(&mut self, register: Register, values: &Lanes) -> Result<Flow> {
        self.warp.registers.write(register, self.active, values).map(|()| Flow::Next)
    }

    fn uniform_as(&self, source: &Source, kind: Type) -> Result<u64> {
        let values = self.read(source)?;
        let first = kind.value(values[self.active.trailing_zeros() as usize]);
        let agree =
            matches!(source, Source::Constant(_)) || lanes(self.active).all(|lane| kind.value(values[lane]) == first);
        ensure!(agree, Undefined, "an operand that must be the same in all lanes differs between them");
        Ok(first as u64)
    }

    /// A 32-bit operand that all active lanes must agree on.
    pub fn uniform(&self, source: &Source) -> Result<u64> {
        self.uniform_as(source, Type::Unsigned(32))
    }

    fn addresses(&self, address: &Address) -> Result<Lanes> {
        Ok(self.read(&address.base)?.map(|base| base.wrapping_add(address.offset)))
    }

    /// A read by this instruction on behalf of `agent`.
    fn access_by(&self, agent: Agent, time: u32) -> Access {
        let (block, line, warp) = (self.block.index, self.line, self.warp.index as u8);
        Access { agent, time, block, line, warp, reads: true, writes: false, strong: false }
    }

    /// A read by the warp itself, later than all that it has released so far.
    fn own_access(&mut self) -> Access {
        let agent = Agent::warp(self.warp.index);
        let time = self.warp.clock.time(agent) + 1;
        self.warp.clock.raise(agent, time);
        self.access_by(agent, time)
    }
}
