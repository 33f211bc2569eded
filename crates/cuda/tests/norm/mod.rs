//! The kernels of the norms and RoPE, with every option, at the sizes where threads hold the most.

use undivided_cases::is_quick;
use undivided_core::norm::{Backward, Call, Kind, Pairing, Pass, Rotation};
use undivided_core::{DType, View};
use undivided_cuda::plan::{self, Chip};

use crate::{MMA_CARDS, assert_plans_are_clean};

/// `interleaved` is `None` without RoPE.
fn passes(kind: Kind, [dtype, other]: [DType; 2], columns: usize, interleaved: Option<bool>) -> [Pass; 3] {
    let dense = |dtype, shape: &[usize]| View::contiguous("a tensor", 1 << 40, dtype, shape).unwrap();
    let (x, table) = (dense(dtype, &[2, 64, 64, columns]), dense(DType::F32, &[64, 1, 128]));
    let rotation = interleaved.map(|interleaved| {
        let pairing = Pairing { head_dim: 128, interleaved, per_column: true, transposed: false };
        Rotation { cos: table, sin: table, positions: None, pairing }
    });
    let weight = Some(dense(other, &[2, 1, 1, columns]));
    let call = Call { weight, plus_one: true, bias: weight, rotation, ..Call::new(x, Some(kind), 1e-5) };
    let backward = Backward { grad: x, grad_sum: Some(x), dweight: weight, dbias: weight };
    [
        Pass::forward(&Call { residual: Some(x), ..call }, &x, Some(&x)),
        Pass::forward(&call, &x, None),
        Pass::backward(&call, &backward, &x),
    ]
    .map(Result::unwrap)
}

#[test]
fn norms_assemble_cleanly() {
    let mut plans = Vec::new();
    let turns = [
        (Kind::Rms, [DType::Bf16; 2], (Chip::H100, "sm_90a")),
        (Kind::Layer, [DType::Bf16, DType::F32], (Chip::H100, "sm_90a")),
        (Kind::Layer, [DType::F32; 2], MMA_CARDS[0]),
        (Kind::Layer, [DType::F16; 2], MMA_CARDS[3]),
    ];
    for (kind, types, (chip, architecture)) in turns {
        let sizes =
            [(4096, None), (128, Some(false)), (1536, Some(true)), (8192, Some(false)), (20_000, None), (1001, None)];
        let passes = sizes.into_iter().flat_map(|(columns, interleaved)| passes(kind, types, columns, interleaved));
        plans.extend(passes.map(|pass| (plan::norm(&pass, &chip).unwrap(), architecture)));
    }
    assert_plans_are_clean(plans.into_iter().take(if is_quick() { 2 } else { usize::MAX }));
}
