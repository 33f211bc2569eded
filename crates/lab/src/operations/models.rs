//! The suites of popular models' shapes. Sizes are those of their published configurations.

use undivided::{DType, Device};

use super::attention::Attention;
use super::matmul::Matmul;
use crate::operation::{Suite, Workload};

pub const SUITES: [Suite; 3] = [
    Suite { name: "models", about: "the attention of text, vision, speech, image and video models", make: attention },
    Suite {
        name: "models_linear",
        about: "their linear layers",
        make: |device| gemms(device, "linear", Matmul::linear),
    },
    Suite {
        name: "models_dw",
        about: "those layers' weight gradients",
        make: |device| gemms(device, "dw", Matmul::weight_gradient),
    },
];

fn attention(_: Device) -> Vec<Workload> {
    let new = Attention::new;
    let decoder = |shape, kv_heads| Attention { causal: true, kv_heads, ..new(shape) };
    let cross = |shape, keys| Attention { keys, ..new(shape) };
    let biased = |shape| Attention { bias: true, ..new(shape) };
    // A padded batch, packed: lengths from a quarter of the longest to all of it.
    let packed = |shape @ [batch, longest, ..]: [usize; 4]| {
        let lengths: Vec<_> = (1..=batch).map(|at| longest / 4 + longest * 3 / 4 * at / batch).collect();
        new(shape).ragged(&lengths, &lengths)
    };
    let models = [
        ("gpt2", decoder([8, 1024, 12, 64], 12)),
        ("llama3_1b", decoder([2, 4096, 32, 64], 8)),
        ("llama3_8b", decoder([1, 8192, 32, 128], 8)),
        ("qwen2_7b", decoder([2, 2048, 28, 128], 4)),
        ("phi3_mini", decoder([2, 2048, 32, 96], 32)),
        ("gemma3_4b", Attention { window: Some(1023), ..decoder([1, 4096, 8, 256], 4) }),
        ("deepseek_v3", Attention { value_dim: 128, ..decoder([1, 2048, 128, 192], 128) }),
        ("bert", packed([32, 512, 12, 64])),
        ("minilm", packed([256, 128, 12, 32])),
        ("t5_base", biased([16, 512, 12, 64])),
        ("vit_b", new([128, 197, 12, 64])),
        ("dinov2_l", new([8, 1370, 16, 64])),
        ("siglip_so400m", new([16, 729, 16, 72])),
        ("swin_t", biased([2048, 49, 3, 32])),
        ("whisper_large", new([4, 1500, 20, 64])),
        ("whisper_large_cross", cross([8, 128, 20, 64], 1500)),
        ("sd15", new([2, 4096, 8, 40])),
        ("sdxl", new([2, 1024, 20, 64])),
        ("sdxl_cross", cross([2, 4096, 10, 64], 77)),
        ("flux", new([1, 4608, 24, 128])),
        ("wan_1b", new([1, 32_760, 12, 128])),
        ("wan_1b_cross", cross([1, 32_760, 12, 128], 512)),
        ("animatediff", new([2048, 16, 8, 80])),
    ];
    models.map(|(name, attention)| Workload::new(format!("models_{name}"), attention)).into()
}

/// A name, the tokens of a batch, the width, and that of the MLP.
const LAYERS: [(&str, [usize; 3]); 12] = [
    ("gpt2", [8192, 768, 3072]),
    ("llama3_1b", [8192, 2048, 8192]),
    ("llama3_8b", [4096, 4096, 14_336]),
    ("qwen2_7b", [4096, 3584, 18_944]),
    ("minilm", [16_384, 384, 1536]),
    ("vit_b", [25_216, 768, 3072]),
    ("siglip_so400m", [11_664, 1152, 4304]),
    ("swin_t", [100_352, 96, 384]),
    ("whisper_large", [6000, 1280, 5120]),
    ("sdxl", [8192, 640, 2560]),
    ("flux", [4608, 3072, 12_288]),
    ("wan_1b", [32_760, 1536, 8960]),
];

fn gemms(device: Device, kind: &str, gemm: fn(DType, [usize; 3]) -> Matmul) -> Vec<Workload> {
    let of_model = |&(name, [tokens, width, wide]): &(&str, [usize; 3])| {
        let tokens = if device == Device::Cpu { tokens / 64 } else { tokens };
        [("out", [width, width]), ("up", [width, wide]), ("down", [wide, width])].map(|(layer, [inner, columns])| {
            Workload::new(format!("models_{kind}_{name}_{layer}"), gemm(DType::Bf16, [tokens, inner, columns]))
        })
    };
    // The widest weights would take a CPU long to fill and check.
    LAYERS.iter().filter(|(_, [_, width, _])| device != Device::Cpu || *width < 1024).flat_map(of_model).collect()
}
