//! Users' functions and block masks: each alone, on every kind of batch, and beside the other options.

use undivided_core::DType;

use super::features::{blocky_mask, slopes};
use crate::functions::{Blocks, Functions};
use crate::{Case, Fill, Operand};

fn with(base: &Case, (name, functions): (&str, Functions)) -> Case {
    Case { functions: Some(functions), ..base.named(name) }
}

fn named(all: Vec<(&'static str, Functions)>, name: &str) -> (&'static str, Functions) {
    all.into_iter().find(|(own, _)| *own == name).expect("there is such a function")
}

fn blocks(case: &Case, size: [usize; 2], is_per_head: bool) -> Case {
    let name = format!("blocks_{}_{}{}", size[0], size[1], if is_per_head { "_per_head" } else { "" });
    Case { blocks: Some(Blocks { size, is_per_head }), ..case.named(name) }
}

/// The table of relative positions, under a mask that differs by head.
fn both(base: &Case) -> Case {
    let (_, mut functions) = named(Functions::score_mods(base.scores()), "table");
    functions.formulas[1] = named(Functions::mask_mods(base.scores()), "window_per_head").1.formulas[1].clone();
    with(base, ("both", functions))
}

fn each_alone(base: &Case) -> Vec<Case> {
    let all = [Functions::score_mods(base.scores()), Functions::mask_mods(base.scores())].concat();
    let mask = |name| with(base, named(Functions::mask_mods(base.scores()), name));
    let exact =
        |name| Case { deterministic: true, repeats: 1, ..with(&base.named("deterministic"), named(all.clone(), name)) };
    let mut cases = vec![
        blocks(base, [128, 128], false),
        blocks(&mask("neighbourhood"), [64, 128], false),
        blocks(&mask("causal"), [24, 10], false),
        blocks(&mask("documents"), [128, 32], true),
        blocks(&both(base), [100, 50], true),
        exact("buckets"),
        exact("gates"),
    ];
    cases.extend(all.iter().cloned().map(|functions| with(base, functions)));
    cases
}

fn beside_options(base: &Case) -> Vec<Case> {
    let (scores, end) = (base.scores(), base.keys as i32);
    let bias = Some(Operand::new(DType::F32, &scores[2..], Fill::normal(3, 1.0)));
    let causal = with(base, named(Functions::mask_mods(scores), "causal"));
    vec![
        both(&base.named("packed").packed(&[base.queries, 0, 1, 70], &[base.keys, 9, 65, 30])),
        both(&Case { key_range: Some([vec![0, 37], vec![end / 2, end - 3]]), ..base.named("key_range") }),
        both(&Case { mask: Some(blocky_mask(&scores[2..], 5)), bias, ..base.named("mask_and_bias") }),
        both(&Case { softcap: Some(2.0), alibi: Some(slopes(DType::F32, &[base.heads])), ..base.named("softcap") }),
        blocks(&Case { window: [90, 40], dropout: 0.25, kv_heads: 1, ..causal.named("window") }, [64, 64], false),
    ]
}

pub fn cases() -> Vec<Case> {
    let small = Case::new("function", [2, 135, 2, 64]).lengths(135, 150);
    let mut cases = [each_alone(&small), beside_options(&small)].concat();
    let wide = Case { kv_heads: 1, ..Case::new("function/dim_128", [1, 260, 2, 128]) };
    let few = Case { kv_heads: 1, ..Case::new("function/few_queries", [1, 2, 2, 64]).lengths(2, 2500).forward_only() };
    for base in [small.typed(DType::F32), wide, few, Case::new("function/dim_320", [1, 70, 2, 320])] {
        let neighbourhood = with(&base, named(Functions::mask_mods(base.scores()), "neighbourhood"));
        cases.extend([both(&base), blocks(&both(&base), [128, 128], true), blocks(&neighbourhood, [128, 48], false)]);
    }
    cases.extend(each_alone(&Case::new("function/tiles", [2, 520, 2, 128]).lengths(520, 700)));
    let waves = Case { kv_heads: 4, ..Case::new("function/waves", [2, 2100, 8, 128]) };
    let documents = with(&waves, named(Functions::mask_mods(waves.scores()), "documents"));
    cases.extend([blocks(&documents, [128, 128], false), blocks(&waves, [128, 128], true)]);
    // Without gradients for their tensors, they get dQaccum.
    let fixed = ["softcap", "table"].map(|name| named(Functions::score_mods(waves.scores()), name));
    cases.extend(fixed.map(|(name, it)| with(&waves, (name, Functions { learns: false, ..it }))));
    cases
}
