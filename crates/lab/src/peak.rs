//! A GPU's theoretical peak rates, at its highest clocks.

use undivided::internal::runtime::Gpu;

use crate::operation::Work;

#[derive(Clone, Copy, Debug)]
pub struct PeakRates {
    /// FLOP/s of dense 16-bit GEMMs on the tensor cores.
    pub flops: f64,
    /// Memory bandwidth in bytes per second.
    pub bytes: f64,
    /// The L2 cache's size: traffic that a sample may save.
    pub cached_bytes: f64,
}

/// An SM's 16-bit FLOPs per cycle. A consumer card may reach only half of it with f32 accumulation.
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

    /// A call's fraction of the roofline, in a sample of `calls`. The tensor cores' rate falls with the element size:
    /// f32 counts as TF32.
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
