//! Kernels as functions from a configuration to PTX.

pub(crate) mod cached;
pub(crate) mod experts;
pub(crate) mod helpers;
pub(crate) mod hopper;
pub(crate) mod lengths;
pub(crate) mod matmul;
pub(crate) mod mma;
pub(crate) mod norm;
pub(crate) mod parts;
pub(crate) mod quantized;
pub(crate) mod rowwise;

use undivided_ptx::launch::Kernel;
use undivided_ptx::{Float, Target};

pub use self::cached::combine::Tasks;
pub use self::hopper::forward::{KvLayout, Scheduler};
pub use self::lengths::fault::Fault;
pub use self::parts::masking::MaskLayout;

/// Names one kernel, with all that its text depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    Forward(hopper::forward::Config),
    Backward(hopper::backward::Config),
    MmaForward(mma::forward::Config),
    MmaBackward(mma::backward::Config),
    Matmul(matmul::hopper::Config),
    MmaMatmul(matmul::mma::Config),
    SplitKReduce(helpers::split_k_reduce::Config, Target),
    CrossEntropy(helpers::cross_entropy::Config, Target),
    CrossEntropyCombine(bool, Target),
    CrossEntropyReduce(Float, Target),
    CheckOffsets(usize, Target),
    ExpertsSort(experts::sort::Config, Target),
    ExpertsGate(experts::gate::Config, Target),
    ExpertsGemv(experts::gemv::Config, Target),
    ExpertsCombine(experts::combine::Config, Target),
    Realign(helpers::realign::Config, Target),
    Quantize(quantized::quantize::Config, Target),
    Dequantize(quantized::dequantize::Config, Target),
    Rowwise(rowwise::Config, Target),
    Norm(norm::Config, Target),
    NormReduce(norm::reduce::Config, Target),
    Append(cached::append::Config, Target),
    WriteCache(cached::write::Config, Target),
    Decode(cached::decode::Config, Target),
    Combine(cached::combine::Config, Target),
    CheckLengths(lengths::Config, Target),
    Merge(helpers::merge::Config, Target),
    MergeBackward(Float, Target),
    QuantizeAttention(helpers::eight_bit::Config, Target),
    Preprocess(helpers::preprocess::Config, Target),
    DqConvert(helpers::dq_convert::Config, Target),
    StridedSum(helpers::strided_sum::Config, Target),
    MaskBlocks(helpers::mask_blocks::Config, Target),
    FunctionMask(helpers::function_mask::Config, Target),
    BiasBlocks(helpers::bias_blocks::Stage, Target),
    BlockKinds(Target),
    TileOrder(Target),
    Superaccumulator(Float, Target),
}

impl Variant {
    pub fn build(&self) -> Kernel {
        match self {
            Self::Forward(config) => config.build(),
            Self::Backward(config) => config.build(),
            Self::MmaForward(config) => config.build(),
            Self::MmaBackward(config) => config.build(),
            Self::Matmul(config) => config.build(),
            Self::MmaMatmul(config) => config.build(),
            Self::SplitKReduce(config, target) => config.build(*target),
            Self::CrossEntropy(config, target) => config.build(*target),
            Self::CrossEntropyCombine(smooths, target) => helpers::cross_entropy::build_combine(*smooths, *target),
            Self::CrossEntropyReduce(float, target) => helpers::cross_entropy::build_reduce(*float, *target),
            Self::CheckOffsets(bytes, target) => lengths::offsets::build(*bytes, *target),
            Self::ExpertsSort(config, target) => config.build(*target),
            Self::ExpertsGate(config, target) => config.build(*target),
            Self::ExpertsGemv(config, target) => config.build(*target),
            Self::ExpertsCombine(config, target) => config.build(*target),
            Self::Realign(config, target) => config.build(*target),
            Self::Quantize(config, target) => config.build(*target),
            Self::Dequantize(config, target) => config.build(*target),
            Self::Rowwise(config, target) => config.build(*target),
            Self::Norm(config, target) => config.build(*target),
            Self::NormReduce(config, target) => config.build(*target),
            Self::Append(config, target) => config.build(*target),
            Self::WriteCache(config, target) => config.build(*target),
            Self::Decode(config, target) => config.build(*target),
            Self::Combine(config, target) => config.build(*target),
            Self::CheckLengths(config, target) => config.build(*target),
            Self::Merge(config, target) => config.build(*target),
            Self::MergeBackward(float, target) => helpers::merge::build_backward(*float, *target),
            Self::QuantizeAttention(config, target) => config.build(*target),
            Self::Preprocess(config, target) => config.build(*target),
            Self::DqConvert(config, target) => config.build(*target),
            Self::StridedSum(config, target) => config.build(*target),
            Self::MaskBlocks(config, target) => config.build(*target),
            Self::FunctionMask(config, target) => config.build(*target),
            Self::BiasBlocks(stage, target) => stage.build(*target),
            Self::BlockKinds(target) => helpers::block_lists::build_kinds(*target),
            Self::TileOrder(target) => helpers::block_lists::build_order(*target),
            Self::Superaccumulator(float, target) => helpers::superaccumulator::build(*float, *target),
        }
    }

    pub fn target(&self) -> Target {
        match *self {
            Self::Forward(_) | Self::Backward(_) => Target::Hopper,
            Self::MmaForward(_) | Self::MmaBackward(_) => Target::Ampere,
            Self::Matmul(_) => Target::Hopper,
            Self::MmaMatmul(config) => config.target,
            Self::Quantize(_, target) | Self::Dequantize(_, target) => target,
            Self::CrossEntropy(_, target)
            | Self::CrossEntropyCombine(_, target)
            | Self::CrossEntropyReduce(_, target) => target,
            Self::SplitKReduce(_, target) | Self::Realign(_, target) | Self::CheckOffsets(_, target) => target,
            Self::ExpertsSort(_, target) | Self::ExpertsGate(_, target) | Self::ExpertsCombine(_, target) => target,
            Self::ExpertsGemv(_, target) => target,
            Self::Rowwise(_, target) | Self::Norm(_, target) | Self::NormReduce(_, target) => target,
            Self::Preprocess(_, target)
            | Self::DqConvert(_, target)
            | Self::StridedSum(_, target)
            | Self::MaskBlocks(_, target) => target,
            Self::FunctionMask(_, target) | Self::Superaccumulator(_, target) => target,
            Self::BiasBlocks(_, target) | Self::BlockKinds(target) | Self::TileOrder(target) => target,
            Self::WriteCache(_, target) | Self::QuantizeAttention(_, target) => target,
            Self::Append(_, target) | Self::Decode(_, target) | Self::Combine(_, target) => target,
            Self::CheckLengths(_, target) | Self::Merge(_, target) | Self::MergeBackward(_, target) => target,
        }
    }
}
