//! The suites of seeded random shapes, which find the slow cases that nobody thought of.

use std::ops::RangeInclusive;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use undivided::{DType, Device};

use super::attention::Attention;
use super::matmul::Matmul;
use crate::operation::{Operation, Suite, Workload};

pub const SUITES: [Suite; 2] = [
    Suite {
        name: "random",
        about: "attention of seeded random shapes, forward and backward",
        make: |device| drawn(device, "random", attention),
    },
    Suite {
        name: "random_matmul",
        about: "GEMMs of seeded random shapes and layouts",
        make: |device| drawn(device, "random_matmul", gemm),
    },
];

/// Below this a launch's latency is all that is timed, and above it a run takes too long.
const FLOPS: RangeInclusive<u64> = 1 << 28..=1 << 39;
const MAX_BYTES: u64 = 1 << 28;

fn drawn<O: Operation + 'static>(device: Device, suite: &str, draw: fn(&mut SmallRng) -> (String, O)) -> Vec<Workload> {
    let mut random = SmallRng::seed_from_u64(0);
    let fits = |it: &O| it.work().is_ok_and(|work| FLOPS.contains(&work.flops) && work.bytes <= MAX_BYTES);
    let all = std::iter::repeat_with(|| draw(&mut random)).filter(|(_, operation)| fits(operation));
    let named = all.map(|(name, operation)| Workload::new(format!("{suite}_{name}"), operation));
    named.take(if device == Device::Cpu { 8 } else { 100 }).collect()
}

/// Each octave is as likely as any other.
fn size(random: &mut SmallRng, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(random.random())).round() as usize
}

fn attention(random: &mut SmallRng) -> (String, Attention) {
    let (batch, queries, kv_heads) = (size(random, 1, 512), size(random, 16, 16_384), size(random, 1, 32));
    let [group, dim] = [&[1, 1, 1, 2, 4, 7][..], &[32, 40, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256]]
        .map(|choices| *choices.choose(random).expect("there are choices"));
    let keys = if random.random_ratio(1, 4) { size(random, 16, 16_384) } else { queries };
    let (causal, backward) = (keys == queries && random.random(), random.random_ratio(1, 3));
    let (heads, pass) = (group * kv_heads, if backward { "bwd" } else { "fwd" });
    let mask = if causal { "causal" } else { "full" };
    let name = format!("{pass}_b{batch}_s{queries}x{keys}_h{heads}x{kv_heads}_d{dim}_{mask}");
    (name, Attention { keys, kv_heads, causal, backward, ..Attention::new([batch, queries, heads, dim]) })
}

fn gemm(random: &mut SmallRng) -> (String, Matmul) {
    let [inner, columns] = [(); 2].map(|()| size(random, 64, 16_384).next_multiple_of(16));
    let sizes = [size(random, 16, 32_768), inner, columns];
    let (layout, gemm) = match random.random_range(0..3) {
        0 => ("nt", Matmul::linear(DType::Bf16, sizes)),
        1 => ("nn", Matmul::new(DType::Bf16, sizes)),
        _ => ("tn", Matmul::weight_gradient(DType::Bf16, sizes)),
    };
    (format!("{layout}_{}", gemm.label()), gemm)
}
