//! The suites of workloads.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided::Device;
use undivided_core::DType;
use undivided_core::attention::Layout;

use crate::workload::{Distribution, Form, Workload};

/// The most operations of a workload on the CPU: some tens of milliseconds on two cores.
pub const CPU_OPERATIONS: u64 = 4_000_000_000;

pub struct Suite {
    pub name: &'static str,
    pub about: &'static str,
    workloads: fn(Device) -> Vec<Workload>,
}

pub const SUITES: [Suite; 8] = [
    Suite { name: "flux", about: "a diffusion transformer's attention, from kernels-benchmarks", workloads: flux },
    Suite { name: "hub", about: "the attention benchmarks of Hugging Face kernels", workloads: hub },
    Suite { name: "long", about: "16,384 tokens, forward and backward", workloads: long },
    Suite { name: "regression", about: "TileLang's flash attention examples", workloads: regression },
    Suite { name: "masks", about: "windows, documents, a bias and unusual head dims", workloads: masks },
    Suite { name: "odd", about: "seeded lengths, batches and head counts that no model chose", workloads: odd },
    Suite { name: "float32", about: "8,192 tokens in float32, forward and backward", workloads: float32 },
    Suite { name: "wide", about: "head dims above 256, forward and backward", workloads: wide },
];

impl Suite {
    /// At their full size.
    pub fn workloads(&self, device: Device) -> Vec<Workload> {
        (self.workloads)(device).into_iter().map(|workload| Workload { suite: self.name, ..workload }).collect()
    }
}

fn flux(device: Device) -> Vec<Workload> {
    let (texts, image, heads, dim, dtype): (&[usize], _, _, _, _) = match device {
        Device::Cpu => (&[64, 128, 192, 256], 512, 8, 64, DType::F32),
        _ => (&[128, 256, 320, 384, 448, 512], 1024, 24, 128, DType::Bf16),
    };
    let sized = |text: &usize| Workload::new(format!("flux_L{text}"), [1, image + text, heads, dim]);
    texts.iter().map(|text| Workload { dtype, distribution: Distribution::Spiky, ..sized(text) }).collect()
}

fn hub(_: Device) -> Vec<Workload> {
    let sizes: [(_, _, &[usize]); 3] = [
        ("small", [2, 128, 8, 64], &[32, 48, 64]),
        ("medium", [4, 512, 16, 64], &[128, 192, 256, 200, 150]),
        ("large", [8, 1024, 32, 128], &[256, 384, 512, 448, 320, 480, 400, 512]),
    ];
    let kinds = |(size, shape, lengths)| {
        let new = |kind| Workload { dtype: DType::F16, seed: 42, ..Workload::new(format!("hub_{kind}_{size}"), shape) };
        [new("plain"), Workload { causal: true, ..new("causal") }, new("varlen").ragged(lengths, lengths)]
    };
    sizes.into_iter().flat_map(kinds).collect()
}

fn long(_: Device) -> Vec<Workload> {
    let mut workloads = Vec::new();
    for (backward, length) in [(false, 2048), (false, 8192), (true, 2048), (true, 8192)] {
        for (dim, causal) in [64, 128, 256].into_iter().flat_map(|dim| [(dim, false), (dim, true)]) {
            let (pass, mask) = (if backward { "bwd" } else { "fwd" }, if causal { "causal" } else { "full" });
            let shape = [16384 / length, length, 2048 / dim, dim];
            let mut workload = Workload::new(format!("long_{pass}_s{length}_d{dim}_{mask}"), shape);
            workload.forms.extend((backward && length == 8192).then_some(Form::Deterministic));
            workloads.push(Workload { backward, causal, ..workload });
        }
    }
    workloads
}

fn regression(_: Device) -> Vec<Workload> {
    let new = |name: &str, shape| Workload {
        dtype: DType::F16,
        backward: name.contains("_bwd"),
        layout: if name.contains("_bhsd") { Layout::Bhsd } else { Layout::Bshd },
        ..Workload::new(format!("example_{name}"), shape)
    };
    let grouped_backward = |name| Workload { key_heads: 2, value_dim: 128, ..new(name, [1, 256, 32, 192]) };
    let grouped_forward = |name| Workload { key_heads: 1, ..new(name, [1, 1024, 16, 128]) };
    let uniform = |name, dim| Workload { distribution: Distribution::Uniform, ..new(name, [1, 256, 32, dim]) };
    vec![
        grouped_backward("gqa_bwd_tma_reduce_varlen").ragged(&[256], &[256]),
        grouped_backward("gqa_bwd"),
        grouped_backward("gqa_bwd_wgmma_pipelined"),
        new("mha_bwd_bshd", [1, 512, 16, 64]),
        new("mha_bwd_bhsd", [1, 512, 16, 64]),
        new("mha_bwd_bshd_wgmma_pipelined", [1, 256, 32, 64]),
        grouped_forward("gqa_fwd_bshd_wgmma_pipelined"),
        grouped_forward("gqa_fwd_bshd"),
        uniform("mha_fwd_bhsd_wgmma_pipelined", 128),
        uniform("mha_fwd_bhsd", 64),
        new("mha_fwd_bshd_wgmma_pipelined", [1, 256, 32, 128]),
        uniform("mha_fwd_bshd", 128),
        // The original draws each length from 492 to 512; this is one such draw.
        new("mha_fwd_varlen", [4, 512, 16, 64]).ragged(&[505, 512, 493, 500], &[497, 509, 502, 511]),
    ]
}

fn masks(_: Device) -> Vec<Workload> {
    let new = |name: &str, dim| Workload::new(format!("masks_{name}"), [2, 8192, 16, dim]);
    let masked = |name| Workload { causal: true, forms: vec![Form::Native, Form::Mask], ..new(name, 128) };
    let packed = |name| Workload { forms: vec![Form::Native, Form::Packed], ..new(name, 128) };
    vec![
        Workload { window: Some(1024), ..masked("window") },
        Workload { document: Some(1500), ..masked("documents") },
        packed("equal_full"),
        Workload { causal: true, ..packed("equal_causal") },
        new("d80", 80),
        new("d96", 96),
        new("d192", 192),
        // At the suite's length, the bias alone would be 2 GB.
        Workload { bias: true, queries: 4096, keys: 4096, ..new("bias", 128) },
    ]
}

fn odd(_: Device) -> Vec<Workload> {
    let mut random = SmallRng::seed_from_u64(0);
    let workload = |turn: usize| {
        let (dim, causal) = ([128, 64, 128, 256][turn / 2 % 4], turn % 2 == 1);
        // Lengths rise from about 200 to about 12,000.
        let length = (200.0 * 1.4f64.powf(turn as f64 + random.random::<f64>())) as usize | 1;
        let batch = random.random_range(1..=(25_000 / length).clamp(1, 7));
        let group = [1, 1, 1, 3, 5][random.random_range(0..5)];
        let key_heads = random.random_range(5..=37usize).div_ceil(group);
        let (heads, mask) = (key_heads * group, if causal { "causal" } else { "full" });
        let name = format!("odd_b{batch}_s{length}_h{heads}_d{dim}_{mask}");
        Workload { causal, key_heads, ..Workload::new(name, [batch, length, heads, dim]) }
    };
    (0..12).map(workload).collect()
}

/// Forward and backward, full and causal, on four sequences of 2048.
fn each_pass(suite: &str, dims: &[usize], dtype: DType) -> Vec<Workload> {
    let mut workloads = Vec::new();
    for (backward, pass) in [(false, "fwd"), (true, "bwd")] {
        for (dim, (causal, mask)) in dims.iter().flat_map(|&dim| [(dim, (false, "full")), (dim, (true, "causal"))]) {
            let plain = Workload::new(format!("{suite}_{pass}_d{dim}_{mask}"), [4, 2048, 2048 / dim, dim]);
            workloads.push(Workload { backward, causal, dtype, ..plain });
        }
    }
    workloads
}

fn float32(_: Device) -> Vec<Workload> {
    each_pass("float32", &[64, 128, 256], DType::F32)
}

fn wide(_: Device) -> Vec<Workload> {
    each_pass("wide", &[320, 512], DType::Bf16)
}
