//! How a contender is timed.

use std::thread;
use std::time::{Duration, Instant};

use undivided::{DType, Result};
use undivided_core::View;

use crate::Contender;
use crate::rig::{Copies, Rig};

/// The sets of inputs on a GPU together exceed any L2 cache.
pub const ROTATED_BYTES: usize = 128 << 20;
/// Before each sample. Without it a GPU throttles whoever runs later, and a CPU peer's threads are still spinning.
const REST: Duration = Duration::from_millis(30);
/// A sample's length in seconds, and the operations a second and the least seconds a call that are assumed to reach it.
const GPU_SAMPLE: (f64, f64, f64) = (2e-3, 500e12, 10e-6);
const CPU_SAMPLE: (f64, f64, f64) = (20e-3, 100e9, 100e-6);
/// Filling this takes a GPU about 0.3 ms, in which the host launches the graph, so no sample starts with an idle GPU.
const LEAD_IN: (usize, usize) = (256 << 20, 4);
/// Batches of calls before the samples. They give the host's time, so each must fit the driver's queue.
const WARM_UP: (usize, usize) = (3, 64);

/// What a sample measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// CUDA events around a graph's replay.
    Graph,
    /// CUDA events around calls that could not be captured.
    Events,
    /// The host's clock around calls on the CPU.
    Wall,
}

/// In seconds a call.
#[derive(Clone, Debug)]
pub struct Timing {
    pub method: Method,
    pub samples: Vec<f64>,
    /// The host's part of a GPU call.
    pub host: Option<f64>,
    pub calls: usize,
    pub warm_up_calls: usize,
}

/// Quantile q of n values is the sorted one at floor(q(n − 1)).
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(share * (sorted.len() - 1) as f64) as usize]
}

impl Timing {
    pub fn median(&self) -> f64 {
        quantile(&self.samples, 0.5)
    }
}

pub struct Clock<'a> {
    rig: &'a Rig,
    /// In a sample: the same for every contender.
    calls: usize,
    lead_in: Option<Copies<'a>>,
}

impl<'a> Clock<'a> {
    pub fn new(rig: &'a Rig, operations: u64, sets: usize) -> Result<Self> {
        let (length, rate, shortest) = if rig.gpu().is_some() { GPU_SAMPLE } else { CPU_SAMPLE };
        let calls = (length / (operations as f64 / rate).max(shortest)).ceil() as usize;
        let lead_in = View::contiguous("the lead-in", 0, DType::U8, &[LEAD_IN.0])?;
        let lead_in = rig.gpu().map(|_| rig.allocate(&lead_in, 1)).transpose()?;
        Ok(Self { rig, calls: calls.next_multiple_of(sets), lead_in })
    }

    /// Warms `contender` up and captures it. The timing has no samples yet.
    pub fn prepare(&self, contender: &mut dyn Contender) -> Result<Timing> {
        let calls = self.calls.min(WARM_UP.1);
        let batch = |_| {
            let start = Instant::now();
            contender.run(calls)?;
            let host = start.elapsed().as_secs_f64() / calls as f64;
            self.rig.synchronize().map(|()| host)
        };
        let host = quantile(&(0..WARM_UP.0).map(batch).collect::<Result<Vec<_>>>()?, 0.5);
        let method = match self.rig.gpu() {
            None => Method::Wall,
            Some(_) if contender.capture(self.calls).is_ok() => Method::Graph,
            Some(_) => Method::Events,
        };
        if method == Method::Graph {
            // The first launch uploads the graph.
            contender.replay()?;
        }
        self.rig.synchronize()?;
        let (host, warm_up_calls) = (self.rig.gpu().map(|_| host), WARM_UP.0 * calls);
        Ok(Timing { method, samples: Vec::new(), host, calls: self.calls, warm_up_calls })
    }

    pub fn sample(&mut self, contender: &mut dyn Contender, timing: &mut Timing) -> Result<()> {
        thread::sleep(REST);
        let seconds = if let Some((stream, lead_in)) = self.rig.gpu().zip(self.lead_in.as_mut()) {
            (0..LEAD_IN.1).try_for_each(|_| lead_in.poison())?;
            let start = stream.record()?;
            if timing.method == Method::Graph { contender.replay() } else { contender.run(self.calls) }?;
            stream.record()?.seconds_since(&start)?
        } else {
            let start = Instant::now();
            contender.run(self.calls)?;
            start.elapsed().as_secs_f64()
        };
        timing.samples.push(seconds / self.calls as f64);
        Ok(())
    }
}

#[test]
fn quantiles_round_down() {
    let values = [5.0, 1.0, 4.0, 2.0, 3.0];
    assert_eq!([0.1, 0.5, 0.9, 1.0].map(|share| quantile(&values, share)), [1.0, 3.0, 4.0, 5.0]);
}
