//! The one table of cases that every path passes: each CPU instruction set, the simulator and the GPU.
//!
//! A path implements [`Backend`], and its test calls `run("name", &table(Tier::Tiny), || backend).assert_passed()`.
//! `UNDIVIDED_CASES=window,packed` keeps the cases whose name holds one of those texts, and `-text` drops some.
//! `UNDIVIDED_CASES_SHARE=2/8` keeps every eighth of those, from the third, so that processes can share them.
//! `UNDIVIDED_CASES_VERBOSE=1` names each case as it starts and ends, which finds one that hangs.
//! `UNDIVIDED_QUICK=1` asks every test that has a shorter form for it.

mod backend;
mod buffers;
pub mod cached;
mod case;
mod check;
pub mod cross_entropy;
pub mod experts;
pub mod expr;
pub mod functions;
pub mod grouped;
pub mod matmul;
pub mod norm;
pub mod quantized;
mod report;
pub mod rowwise;
mod storage;
mod table;

pub use backend::{Backend, HostMemory};
pub use case::{Backprop, Case, Fill, Operand, Tier};
pub use check::{Outcome, check};
pub use report::{Checked, Report, chosen, is_chosen, is_quick, run, share};
pub use storage::{Storage, indices};
pub use table::{random, table};
use undivided_core::DType;

/// The float types, in the order in which the tables of GEMMs and of quantizing cycle through them.
const DTYPES: [DType; 3] = [DType::Bf16, DType::F32, DType::F16];
