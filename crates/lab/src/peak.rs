//! The most that a GPU can do in theory, at its highest clocks.

use undivided::internal::runtime::Gpu;

use crate::operation::Work;

#[derive(Clone, Copy, Debug)]
pub struct PeakRates {
    /// Of dense 16-bit products on the tensor cores, a second.
    pub flops: f64,
    /// A second, to and from its memory.
    pub bytes: f64,
    /// What a sample may find in the L2 cache, or leave there.
    pub cached_bytes: f64,
}

/// A multiprocessor's 16-bit operations in a cycle. A consumer card may reach only half of it with f32 sums.
fn flops_per_cycle(capability: (u32, u32)) -> Option<f64> {
    match capability {
        (7, _) | (8, 6 | 9) | (12, _) => Some(1024.0),
        (8, 0 | 7) => Some(2048.0),
        (9, 0) => Some(4096.0),
        (10, _) => Some(8192.0),
        _ => None,
    }
}

impl PeakRates {
    /// `None` for a chip that is not known.
    pub fn of(gpu: &Gpu) -> Option<Self> {
        let (chip, (cycles, bytes)) = (gpu.chip(), gpu.top_speeds().ok()?);
        let flops = flops_per_cycle(chip.capability)? * f64::from(chip.multiprocessors) * cycles;
        (flops > 0.0 && bytes > 0.0).then_some(Self { flops, bytes, cached_bytes: chip.l2_bytes as f64 })
    }

    /// The share that a call takes of the nearer limit, in a sample of `calls`. The tensor cores' rate falls with the
    /// size of an element: f32 counts as TF32.
    pub fn fraction(&self, work: &Work, element_bytes: usize, seconds: f64, calls: usize) -> f64 {
        let computing = work.flops as f64 / (self.flops * 2.0 / element_bytes as f64);
        let moving = (work.bytes as f64 - self.cached_bytes / calls as f64) / self.bytes;
        computing.max(moving) / seconds
    }
}

#[test]
fn the_nearer_limit_counts() {
    let peak = PeakRates { flops: 1e15, bytes: 1e12, cached_bytes: 1e6 };
    let work = |flops, bytes| Work { flops, bytes, rate: crate::operation::Rate::Flops };
    assert_eq!(peak.fraction(&work(1_000_000_000_000, 1000), 2, 2e-3, 1), 0.5);
    assert_eq!(peak.fraction(&work(1_000_000_000_000, 1000), 4, 1e-3, 1), 2.0);
    assert_eq!(peak.fraction(&work(0, 1_000_500_000), 2, 4e-3, 2), 0.25);
}
