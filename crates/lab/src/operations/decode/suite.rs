//! The suites `decode` and `decode_fp8`.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided::{DType, Device};

use super::Decode;
use crate::operation::{Suite, Workload};

pub const SUITE: Suite = Suite { name: "decode", about: "serving from a cache: contiguous, paged and ragged", make };
pub const FP8_SUITE: Suite = Suite { name: "decode_fp8", about: "the suite decode on FP8 caches", make: make_fp8 };

/// The heads of Llama 3 8B, with one query for each sequence.
fn llama(keys: Vec<usize>) -> Decode {
    Decode {
        dtype: DType::Bf16,
        fp8: false,
        queries: vec![1; keys.len()],
        keys,
        heads: 32,
        kv_heads: 8,
        dim: 128,
        value_dim: 128,
        latent: false,
        page_size: None,
        invariant: true,
    }
}

fn paged(decode: Decode) -> Decode {
    Decode { page_size: Some(16), ..decode }
}

fn make(device: Device) -> Vec<Workload> {
    named(device).into_iter().map(|(name, decode)| Workload::new(format!("decode_{name}"), decode)).collect()
}

fn make_fp8(device: Device) -> Vec<Workload> {
    let in_fp8 =
        |(name, decode)| Workload::new(format!("decode_fp8_{name}"), Decode { fp8: true, invariant: false, ..decode });
    named(device).into_iter().map(in_fp8).collect()
}

fn named(device: Device) -> Vec<(String, Decode)> {
    let mut named = Vec::new();
    // On the CPU the last two would be scaled down to about the second.
    let sizes = [(1, 4096), (16, 4096), (1, 131_072), (64, 8192)];
    for &(batch, keys) in &sizes[..if device == Device::Cpu { 2 } else { 4 }] {
        let contiguous = llama(vec![keys; batch]);
        named.push((format!("b{batch}_k{keys}"), contiguous.clone()));
        named.push((format!("b{batch}_k{keys}_paged"), Decode { invariant: false, ..paged(contiguous) }));
    }
    let mut random = SmallRng::seed_from_u64(0);
    let varied: Vec<usize> = (0..48).map(|_| random.random_range(16..4096)).collect();
    let beside = |first: usize, others: &[usize]| [&[first], others].concat();
    named.extend([
        ("one_long".into(), paged(llama(beside(65_536, &[512; 63])))),
        ("varied".into(), paged(llama(varied.clone()))),
        ("speculation".into(), Decode { queries: vec![4; 16], ..paged(llama(vec![4096; 16])) }),
        ("chunked_prefill".into(), Decode { queries: beside(512, &[1; 48]), ..paged(llama(beside(4096, &varied))) }),
    ]);
    // DeepSeek-V3, on one of eight GPUs and on one.
    named.extend([16, 128].map(|heads| {
        let sized = Decode { heads, kv_heads: 1, dim: 576, value_dim: 512, ..llama(vec![4096; 32]) };
        (format!("latent_h{heads}"), Decode { latent: true, page_size: Some(64), ..sized })
    }));
    // The CPU is always batch-invariant.
    named.iter_mut().for_each(|(_, decode)| decode.invariant &= device != Device::Cpu);
    named
}
