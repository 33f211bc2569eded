//! Which blocks of a float mask are skipped. The table's cases are too small for that.

use undivided_cases::{Case, Fill, Operand, check};
use undivided_core::attention::mask_blocks::SOME_HIDDEN;
use undivided_core::{DType, Result};
use undivided_cuda::plan::{Chip, Plan};
use undivided_ptx::launch::{Address, Argument};
use undivided_sim::Simulator;

use crate::attention::{Machine, Planned, simulator};

/// Of the table, for 6 by 6 blocks.
const ENTRIES: usize = 36;

/// Counts the hidden blocks of each plan. The table is the first thing in its scratch.
struct Counting(Simulator, Vec<usize>);

impl Machine for Counting {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        self.0.upload(bytes)
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.0.download(address, length)
    }

    fn run(&mut self, plan: &Plan) -> Result<()> {
        let (table, mut plan) = (self.upload(&[0; ENTRIES])?, plan.clone());
        for argument in plan.launches.iter_mut().flat_map(|launch| &mut launch.arguments) {
            if let Argument::Pointer(address @ Address::Scratch(0)) = argument {
                *address = Address::Absolute(table);
            }
        }
        Machine::run(&mut self.0, &plan)?;
        let entries = self.download(table, ENTRIES)?;
        self.1.push(entries.into_iter().filter(|&entry| entry == SOME_HIDDEN).count());
        Ok(())
    }
}

/// In each pass. The results are checked too.
fn hidden_blocks(case: &Case, mma_only: bool) -> Vec<usize> {
    let mut backend = Planned::like(Chip { mma_only, ..Chip::H100 }, Counting(simulator(1), Vec::new()), 1, true);
    assert_eq!(check(case, &mut backend).failures, [""; 0], "{}", case.name);
    backend.machine.1
}

/// The first `padding` queries have `low` at every key.
fn causal(dtype: DType, low: f64, keys: usize, padding: usize) -> Case {
    let fill = Fill::by(move |[.., query, key]| if key <= query && query >= padding { 0.0 } else { low });
    let case = Case::new("causal float mask", [1, 370, 8, 16]).lengths(370, keys);
    Case { bias: Some(Operand::new(dtype, &[370, keys], fill)), kv_heads: 2, repeats: 0, ..case }
}

#[test]
fn blocks_that_are_sure_to_vanish_are_skipped() {
    let lowest = f64::from(f32::MIN);
    assert_eq!(hidden_blocks(&causal(DType::Bf16, -3.3e38, 376, 0), false), [15, 15]);
    // A row of the lowest float is the mean of V, so the first two rows of blocks stay.
    assert_eq!(hidden_blocks(&causal(DType::F32, lowest, 371, 70), true), [6, 6]);
    for (dtype, low) in [(DType::F16, -65504.0), (DType::F32, -1e4), (DType::Bf16, f64::NEG_INFINITY)] {
        assert_eq!(hidden_blocks(&causal(dtype, low, 372, 0).forward_only(), false), [15], "{low}");
    }
}

#[test]
fn blocks_that_might_show_stay() {
    let base = causal(DType::F16, -65504.0, 376, 0);
    let spoiled = |input: usize, value: f64| {
        let place = |at: [usize; 4]| at == [0, 369, 1, 15];
        base.clone().with(|case| case.fills[input] = case.fills[input].clone().except(value, place))
    };
    let nan_bias = Fill::by(|[.., query, key]| {
        if (query, key) == (5, 2) {
            f64::NAN
        } else if key <= query {
            0.0
        } else {
            -1e30
        }
    });
    let nan_bias = Case { bias: Some(Operand::new(DType::F32, &[370, 376], nan_bias)), ..base.clone() };
    assert_eq!(hidden_blocks(&nan_bias.forward_only(), false), [10]);
    for case in [spoiled(0, f64::NAN), spoiled(1, 1e6), spoiled(2, f64::INFINITY), causal(DType::F32, -20.0, 376, 0)] {
        assert_eq!(hidden_blocks(&case.forward_only(), false), [0]);
    }
    assert_eq!(hidden_blocks(&spoiled(3, 1e30), false), [15, 0]);
}
