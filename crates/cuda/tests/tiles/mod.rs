//! Assembles each tile that the planner chooses for attention, over every head dim and a sweep of sizes.

use std::collections::BTreeMap;

use undivided_cases::is_quick;
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::{Chip, Plan};

use crate::assert_plans_are_clean;
use crate::problems::Options;

const LENGTHS: [usize; 17] = [1, 16, 30, 48, 64, 77, 96, 112, 128, 192, 256, 400, 640, 1152, 2048, 5000, 32768];

/// What of a kernel sets the sizes of its wgmmas and of its buffers.
fn tile(kernel: &Variant) -> Option<String> {
    Some(match kernel {
        Variant::Forward(it) => format!("forward {:?}", (it.dim, it.value_dim, it.warpgroups, it.keys)),
        Variant::Backward(it) => {
            format!("backward {:?}", (it.dim, it.value_dim, it.warpgroups, it.columns, it.gradients(), it.paired))
        }
        _ => return None,
    })
}

/// A launch for each tile. Where several options choose a tile, it is with those that have the most features.
fn launches(dims: impl Iterator<Item = [usize; 2]>) -> Vec<Plan> {
    let mut found = BTreeMap::new();
    for dims in dims {
        for (window, deterministic) in [([-1, -1], false), ([-1, -1], true), ([-1, 0], false), ([300, 20], false)] {
            for (queries, keys, heads) in LENGTHS.into_iter().flat_map(|queries| {
                LENGTHS.into_iter().flat_map(move |keys| [1, 12, 132, 2000].map(|heads| (queries, keys, heads)))
            }) {
                let sizes = [1, queries, keys, heads, heads];
                for plan in (Options { dims, sizes, window, deterministic, lse: true, ..Options::PLAIN })
                    .plans(&Chip::H100, true)
                {
                    for launch in &plan.launches {
                        found.extend(
                            tile(&launch.kernel)
                                .map(|tile| (tile, Plan { launches: vec![launch.clone()], ..plan.clone() })),
                        );
                    }
                }
            }
        }
    }
    println!("{} tiles", found.len());
    found.into_values().collect()
}

#[test]
fn every_tile_assembles_cleanly() {
    let equal = (16..=256).step_by(16).map(|dim| [dim; 2]).filter(|&[dim, _]| !is_quick() || dim == 192);
    let unequal = [[192, 128], [64, 256], [256, 64]].into_iter().filter(|_| !is_quick());
    assert_plans_are_clean(launches(equal.chain(unequal)).into_iter().map(|plan| (plan, "sm_90a")));
}
