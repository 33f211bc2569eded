//! The launches and the arguments for the gradients of a score function's captured tensors.

use undivided_core::attention::Backward;
use undivided_core::attention::functions::MAX_TENSORS;
use undivided_core::superaccumulator::WORDS;
use undivided_core::{DType, Result};
use undivided_ptx::launch::{Address, Argument};

use super::builder::PlanBuilder;
use super::functions::program_arguments;
use super::tensor::{Tensor, float};
use crate::kernels::Variant;
use crate::kernels::helpers::superaccumulator;
use crate::kernels::parts::captured_gradient::CapturedGradients;

/// For the kernel that adds to them.
pub fn feature(pass: &Backward) -> Option<CapturedGradients> {
    let (precise_tanh, deterministic) = (pass.problem.dtype == DType::F32, pass.deterministic);
    pass.captured.loads.map(|loads| CapturedGradients { loads, precise_tanh, deterministic })
}

/// For each captured tensor that gets a gradient, where its terms are summed.
pub struct Sums([Address; MAX_TENSORS]);

/// Of f32, with the sums along the last axis.
fn floats(address: Address, count: usize, each: usize) -> Tensor {
    let shape = if each == 1 { [1, 1, 1, count] } else { [1, 1, count, each] };
    Tensor::dense(address, DType::F32, shape)
}

impl Sums {
    /// Allocates and clears them.
    pub fn new(builder: &mut PlanBuilder, pass: &Backward) -> Result<Self> {
        let (mut sums, each) = ([Address::NULL; MAX_TENSORS], if pass.deterministic { 2 * WORDS } else { 1 });
        for (tensor, gradient) in pass.captured_gradients() {
            let is_in_place = each == 1 && gradient.dtype == DType::F32;
            let count = gradient.elements();
            sums[tensor] =
                if is_in_place { Address::Absolute(gradient.address) } else { builder.scratch(4 * each * count) };
            builder.clear(&floats(sums[tensor], count, each))?;
        }
        Ok(Self(sums))
    }

    /// The kernel's last optional parameters.
    pub fn arguments(&self, pass: &Backward) -> Vec<Argument> {
        let (score_mod, mut arguments) = (pass.problem.score_mod(), Vec::new());
        for load in pass.captured.loads.iter().flat_map(|loads| loads.0) {
            arguments.push(Argument::Pointer(self.0[load.tensor]));
            arguments.extend(program_arguments(&score_mod, load.program));
        }
        arguments
    }

    /// Rounds them into the gradients.
    pub fn finish(&self, builder: &mut PlanBuilder, pass: &Backward) -> Result<()> {
        for (tensor, gradient) in pass.captured_gradients() {
            let (sums, totals, count) = (self.0[tensor], Address::Absolute(gradient.address), gradient.elements());
            if pass.deterministic {
                let kernel = Variant::Superaccumulator(float(gradient.dtype), builder.target);
                let arguments = superaccumulator::Arguments { sums, totals, count: count as i32 };
                builder.launch_tasks(kernel, &[count], 1, &arguments)?;
            } else if sums != totals {
                builder.copy(&floats(sums, count, 1), &Tensor::dense(totals, gradient.dtype, [1, 1, 1, count]))?;
            }
        }
        Ok(())
    }
}
