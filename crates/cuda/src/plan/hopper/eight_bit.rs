//! The launches of 8-bit attention: the quantizing pass, and then the forward kernel on its results.

use undivided_core::attention::Forward;
use undivided_core::{DType, Result, ensure};
use undivided_ptx::launch::Address;
use undivided_ptx::{Float, Parameter};

use super::forward::{self, Operands};
use crate::kernels::Variant;
use crate::kernels::helpers::eight_bit::{self, Arguments, BLOCK, Config, ROW_NOTE_BYTES, Stage, TILE_ROWS};
use crate::kernels::parts::geometry::Side;
use crate::plan::builder::PlanBuilder;
use crate::plan::problem;
use crate::plan::schedule::Work;
use crate::plan::tensor::Tensor;
use crate::plan::tuning::eight_bit::Choice;

pub fn forward(builder: &mut PlanBuilder, pass: &Forward, work: &Work, choice: &Choice) -> Result<()> {
    let (problem, sizes, batching) = (&pass.problem, &pass.problem.sizes, choice.config.features.batching);
    let Float::Half(element) = choice.config.elements.out else { unreachable!("8-bit attention has 16-bit inputs") };
    let [q, k, v] = [&problem.q, &problem.k, &problem.v].map(|view| builder.copy_in(&Tensor::of(view)));
    let sources = [q?, k?, v?];
    let slots =
        |side: Side| eight_bit::slots(batching, sizes.batch, side.pick(sizes.queries, sizes.keys), sizes.sequences);
    let q = builder.scratch_tensor(DType::F8E4M3, [sizes.batch, sizes.queries, sizes.heads, BLOCK]);
    let tiles = [slots(Side::Keys), sizes.kv_heads, TILE_ROWS, BLOCK];
    let [k, v] = [(); 2].map(|()| builder.scratch_tensor(DType::F8E4M3, tiles).permuted([0, 2, 1, 3]));
    let arguments = Arguments {
        sources: sources.map(|source| source.arguments()),
        dims: sources.map(|source| source.shape[3] as i32),
        targets: [q, k, v].map(|target| target.arguments()),
        means: builder.scratch_tensor(DType::F32, [sizes.sequences, sizes.kv_heads, BLOCK, 1]).arguments(),
        row_notes: builder.scratch(sizes.rows() * ROW_NOTE_BYTES),
        geometry: problem::geometry(problem),
        kv_heads: sizes.kv_heads as i32,
        key_slots: slots(Side::Keys) as i32,
        scale: problem.scale as f32,
    };
    let blocks = 2 * slots(Side::Keys) * sizes.kv_heads + slots(Side::Queries) * sizes.heads;
    ensure!(i32::try_from(blocks).is_ok(), Unsupported, "expected under 2^31 blocks to quantize, got {blocks}");
    for (stage, blocks) in [(Stage::Means, sizes.sequences * sizes.kv_heads), (Stage::Tiles, blocks)] {
        let kernel = Variant::QuantizeAttention(Config { stage, element, batching }, builder.target);
        builder.launch(kernel, blocks, &arguments);
    }
    let operands = Operands {
        q,
        k: k.map(TILE_ROWS, false)?,
        v: v.map(TILE_ROWS, false)?,
        cache: None,
        optional: arguments.row_notes.to_arguments(),
        out: Tensor::of(&pass.out),
        lse: pass.lse.map_or(Address::NULL, Address::Absolute),
        statistics: Address::NULL,
    };
    forward::launch(builder, problem, work, (choice.config, choice.waves), &operands)
}
