//! Two-level accumulation, with flushes so frequent that tiny cases have many. Only a GPU shows the drift that it ends.

use undivided_cases::{Checked, Tier, cached, matmul, run, table};
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, simulator};
use crate::tables::thinning;

fn flush_often(kernel: &mut Variant) {
    let interval = match kernel {
        Variant::Forward(config) => &mut config.features.flush_interval,
        Variant::Backward(config) => &mut config.features.flush_interval,
        Variant::MmaForward(config) => &mut config.features.flush_interval,
        Variant::MmaBackward(config) => &mut config.features.flush_interval,
        Variant::Decode(config, _) => &mut config.features.flush_interval,
        Variant::Matmul(config) => &mut config.flush_interval,
        Variant::MmaMatmul(config) => &mut config.flush_interval,
        _ => return,
    };
    *interval = Some(64);
}

/// Every eleventh case, and those whose maximum moves after a flush.
fn passes(table: Vec<impl Checked>) {
    let is_kept = |at: usize, name: &str| at.is_multiple_of(11) || name.starts_with("climb") || name.contains("huge");
    let kept = table.into_iter().enumerate().filter(|(at, case)| is_kept(*at, case.name()));
    let cases: Vec<_> = kept.map(|(_, case)| case).step_by(thinning()).collect();
    for model in [Chip::H100, Chip::A100] {
        let backend = || {
            let mut backend = Planned::like(model, simulator(2), 2, false);
            backend.change = flush_often;
            backend
        };
        run(&format!("simulator ({}, two-level)", model.path().unwrap()), &cases, backend).assert_passed();
    }
}

#[test]
fn attention_passes() {
    passes(table(Tier::Tiny));
}

#[test]
fn attention_over_a_cache_passes() {
    passes(cached::table(Tier::Tiny));
}

#[test]
fn gemms_pass() {
    passes(matmul::table(Tier::Tiny));
}
