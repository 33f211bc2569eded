//! The suites of attention.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided::Device;
use undivided_core::DType;
use undivided_core::attention::Layout;

use super::functions::Function;
use super::{Attention, Mode};
use crate::inputs::Distribution;
use crate::operation::{Suite, Workload};

type Named = Vec<(String, Attention)>;

pub const SUITES: [Suite; 10] = [
    Suite {
        name: "flux",
        about: "a diffusion transformer's attention, from kernels-benchmarks",
        make: |device| listed(flux(device), 0),
    },
    Suite { name: "hub", about: "the attention benchmarks of Hugging Face kernels", make: |_| listed(hub(), 42) },
    Suite { name: "long", about: "16,384 tokens, forward and backward", make: |_| listed(long(), 0) },
    Suite { name: "regression", about: "TileLang's flash attention examples", make: |_| listed(regression(), 0) },
    Suite { name: "masks", about: "windows, documents, a bias and unusual head dims", make: |_| listed(masks(), 0) },
    Suite { name: "flex", about: "score and mask functions, forward and backward", make: |_| listed(flex(), 0) },
    Suite { name: "odd", about: "seeded random lengths, batches and head counts", make: |_| listed(odd(), 0) },
    Suite { name: "float32", about: "8,192 tokens in float32, forward and backward", make: |_| listed(float32(), 0) },
    Suite { name: "wide", about: "head dims above 256, forward and backward", make: |_| listed(wide(), 0) },
    Suite { name: "attention_fp8", about: "long sequences in 8 bits, beside 16", make: |_| listed(eight_bit(), 0) },
];

fn listed(named: Named, seed: u64) -> Vec<Workload> {
    named.into_iter().map(|(name, attention)| Workload { seed, ..Workload::new(name, attention) }).collect()
}

fn flux(device: Device) -> Named {
    let (texts, image, heads, dim, dtype): (&[usize], _, _, _, _) = match device {
        Device::Cpu => (&[64, 128, 192, 256], 512, 8, 64, DType::F32),
        _ => (&[128, 256, 320, 384, 448, 512], 1024, 24, 128, DType::Bf16),
    };
    let sized =
        |text| Attention { dtype, distribution: Distribution::Spiky, ..Attention::new([1, image + text, heads, dim]) };
    texts.iter().map(|text| (format!("flux_L{text}"), sized(text))).collect()
}

fn hub() -> Named {
    let sizes: [(_, _, &[usize]); 3] = [
        ("small", [2, 128, 8, 64], &[32, 48, 64]),
        ("medium", [4, 512, 16, 64], &[128, 192, 256, 200, 150]),
        ("large", [8, 1024, 32, 128], &[256, 384, 512, 448, 320, 480, 400, 512]),
    ];
    let kinds = |(size, shape, lengths)| {
        let new = || Attention { dtype: DType::F16, ..Attention::new(shape) };
        [("plain", new()), ("causal", Attention { causal: true, ..new() }), ("varlen", new().ragged(lengths, lengths))]
            .map(|(kind, attention)| (format!("hub_{kind}_{size}"), attention))
    };
    sizes.into_iter().flat_map(kinds).collect()
}

fn long() -> Named {
    let mut workloads = Vec::new();
    for (backward, length) in [(false, 2048), (false, 8192), (true, 2048), (true, 8192)] {
        for (dim, causal) in [64, 128, 256].into_iter().flat_map(|dim| [(dim, false), (dim, true)]) {
            let (pass, mask) = (if backward { "bwd" } else { "fwd" }, if causal { "causal" } else { "full" });
            let mut attention =
                Attention { backward, causal, ..Attention::new([16384 / length, length, 2048 / dim, dim]) };
            attention.modes.extend((backward && length == 8192).then_some(Mode::Deterministic));
            workloads.push((format!("long_{pass}_s{length}_d{dim}_{mask}"), attention));
        }
    }
    workloads
}

fn regression() -> Named {
    let gqa_backward = || Attention { kv_heads: 2, value_dim: 128, ..Attention::new([1, 256, 32, 192]) };
    let gqa_forward = || Attention { kv_heads: 1, ..Attention::new([1, 1024, 16, 128]) };
    let uniform = |dim| Attention { distribution: Distribution::Uniform, ..Attention::new([1, 256, 32, dim]) };
    let examples = [
        ("gqa_bwd_tma_reduce_varlen", gqa_backward().ragged(&[256], &[256])),
        ("gqa_bwd", gqa_backward()),
        ("gqa_bwd_wgmma_pipelined", gqa_backward()),
        ("mha_bwd_bshd", Attention::new([1, 512, 16, 64])),
        ("mha_bwd_bhsd", Attention::new([1, 512, 16, 64])),
        ("mha_bwd_bshd_wgmma_pipelined", Attention::new([1, 256, 32, 64])),
        ("gqa_fwd_bshd_wgmma_pipelined", gqa_forward()),
        ("gqa_fwd_bshd", gqa_forward()),
        ("mha_fwd_bhsd_wgmma_pipelined", uniform(128)),
        ("mha_fwd_bhsd", uniform(64)),
        ("mha_fwd_bshd_wgmma_pipelined", Attention::new([1, 256, 32, 128])),
        ("mha_fwd_bshd", uniform(128)),
        // The original draws each length from 492 to 512; this is one such draw.
        ("mha_fwd_varlen", Attention::new([4, 512, 16, 64]).ragged(&[505, 512, 493, 500], &[497, 509, 502, 511])),
    ];
    let example = |(name, attention): (&str, _)| {
        let layout = if name.contains("_bhsd") { Layout::Bhsd } else { Layout::Bshd };
        let attention = Attention { dtype: DType::F16, backward: name.contains("_bwd"), layout, ..attention };
        (format!("example_{name}"), attention)
    };
    examples.map(example).into()
}

fn masks() -> Named {
    let new = |dim| Attention::new([2, 8192, 16, dim]);
    let masked = || Attention { causal: true, modes: vec![Mode::Native, Mode::Mask], ..new(128) };
    let packed = || Attention { modes: vec![Mode::Native, Mode::Packed], ..new(128) };
    let workloads = [
        ("window", Attention { window: Some(1024), ..masked() }),
        ("documents", Attention { document: Some(1500), ..masked() }),
        ("equal_full", packed()),
        ("equal_causal", Attention { causal: true, ..packed() }),
        ("d80", new(80)),
        ("d96", new(96)),
        ("d192", new(192)),
        // At the suite's length, the bias alone would be 2 GB.
        ("bias", Attention { bias: true, queries: 4096, keys: 4096, ..new(128) }),
    ];
    workloads.map(|(name, attention)| (format!("masks_{name}"), attention)).into()
}

fn flex() -> Named {
    let workload = |(pass, backward), (name, function)| {
        let mut attention = Attention { backward, layout: Layout::Bhsd, ..Attention::new([2, 8192, 16, 128]) };
        attention.function = Some(function);
        attention.modes.extend(matches!(function, Function::Causal | Function::Softcap).then_some(Mode::BuiltIn));
        (format!("flex_{pass}_{name}"), attention)
    };
    [("fwd", false), ("bwd", true)].into_iter().flat_map(|pass| Function::NAMES.map(|it| workload(pass, it))).collect()
}

fn odd() -> Named {
    let mut random = SmallRng::seed_from_u64(0);
    let workload = |index: usize| {
        let (dim, causal) = ([128, 64, 128, 256][index / 2 % 4], index % 2 == 1);
        // Lengths rise from about 200 to about 12,000, and start again.
        let length = (200.0 * 1.4f64.powf((index % 12) as f64 + random.random::<f64>())) as usize | 1;
        let batch = random.random_range(1..=(25_000 / length).clamp(1, 7));
        let group = [1, 1, 1, 3, 5][random.random_range(0..5)];
        let kv_heads = random.random_range(5..=37usize).div_ceil(group);
        let (heads, mask) = (kv_heads * group, if causal { "causal" } else { "full" });
        let name = format!("odd_b{batch}_s{length}_h{heads}_d{dim}_{mask}");
        (name, Attention { causal, kv_heads, ..Attention::new([batch, length, heads, dim]) })
    };
    (0..50).map(workload).collect()
}

/// Forward and backward, full and causal, on four sequences of 2048.
fn each_pass(suite: &str, dims: &[usize], dtype: DType) -> Named {
    let mut workloads = Vec::new();
    for (backward, pass) in [(false, "fwd"), (true, "bwd")] {
        for (dim, (causal, mask)) in dims.iter().flat_map(|&dim| [(dim, (false, "full")), (dim, (true, "causal"))]) {
            let attention = Attention { backward, causal, dtype, ..Attention::new([4, 2048, 2048 / dim, dim]) };
            workloads.push((format!("{suite}_{pass}_d{dim}_{mask}"), attention));
        }
    }
    workloads
}

fn float32() -> Named {
    each_pass("float32", &[64, 128, 256], DType::F32)
}

fn wide() -> Named {
    each_pass("wide", &[320, 512], DType::Bf16)
}

fn eight_bit() -> Named {
    let new = |shape| Attention { fp8: true, modes: vec![Mode::Native, Mode::Wide], ..Attention::new(shape) };
    let lengths = [20_000, 3001, 9000];
    let workloads = [
        ("flux", new([1, 4608, 24, 128])),
        ("wan", new([1, 32_760, 12, 128])),
        ("s16384_full", new([1, 16_384, 16, 128])),
        ("s16384_causal", Attention { causal: true, ..new([1, 16_384, 16, 128]) }),
        ("s65536_causal", Attention { causal: true, kv_heads: 2, ..new([1, 65_536, 8, 128]) }),
        ("packed", Attention { causal: true, kv_heads: 8, ..new([1, 1, 32, 128]).ragged(&lengths, &lengths) }),
    ];
    workloads.map(|(name, attention)| (format!("attention_fp8_{name}"), attention)).into()
}
