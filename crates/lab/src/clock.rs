//! How a contender is timed.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use undivided::{DType, ErrorKind, Result};
use undivided_core::View;

use crate::device::{BenchDevice, Buffers};
use crate::exception;
use crate::implementation::Runner;
use crate::operation::Work;
use crate::statistics::quantile;

/// The sets of inputs on a GPU together exceed any L2 cache.
const ROTATED_BYTES: usize = 128 << 20;
/// With more sets than a sample has calls, none is used twice after the lead-in has emptied the cache.
const MAX_SETS: usize = 256;
/// Before each sample. Without it a GPU throttles whoever runs later, and a CPU peer's threads are still spinning.
const COOL_DOWN: Duration = Duration::from_millis(30);
/// Of each measurement of the cores' limit.
const LIMIT_DURATION: Duration = Duration::from_millis(10);
/// Filling this takes a GPU about 0.3 ms, in which the host launches the graph, so no sample starts with an idle GPU.
const LEAD_IN: (usize, usize) = (256 << 20, 4);
/// Batches of calls before the samples. They give the host's time, so each must fit the driver's queue.
const WARM_UP: (usize, usize) = (3, 64);
/// A contender that is far slower than assumed, such as an interpreted kernel, gets only the calls that fit in this.
const LONGEST_SAMPLE: Duration = Duration::from_millis(250);
/// Calls that must all be slow to show that, since one may be disturbed or compile again.
const PROBES: usize = 3;
/// A GPU that is still busy this long after the lab's stream is done has work on another stream.
const OTHER_STREAM_LAG: Duration = Duration::from_micros(100);

/// A sample's length, and the speeds that are assumed to reach it.
struct SampleTarget {
    seconds: f64,
    flops: f64,
    bytes: f64,
    shortest_call: f64,
}

const GPU_TARGET: SampleTarget = SampleTarget { seconds: 2e-3, flops: 500e12, bytes: 3e12, shortest_call: 10e-6 };
const CPU_TARGET: SampleTarget = SampleTarget { seconds: 20e-3, flops: 100e9, bytes: 20e9, shortest_call: 100e-6 };

/// What a sample measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// CUDA events around a graph's replay.
    Graph,
    /// CUDA events around calls that could not be captured.
    Events,
    /// The host's clock, around calls on the CPU or on streams of their own.
    Wall,
}

/// In seconds a call.
#[derive(Clone, Debug)]
pub struct Timing {
    pub method: Method,
    /// Why a GPU's calls are not timed in a graph.
    pub reason: Option<String>,
    pub samples: Vec<f64>,
    /// The share of each sample on the CPU in which a thread was ready but had no core, where the system tells.
    pub waits: Vec<f64>,
    /// The most operations a second that the CPU's cores could do just after each sample, if that was measured.
    pub limits: Vec<f64>,
    /// The host's part of a GPU call.
    pub host: Option<f64>,
    pub calls: usize,
    pub warm_up_calls: usize,
}

impl Timing {
    pub fn median(&self) -> f64 {
        quantile(&self.samples, 0.5)
    }

    /// The median of the cores' limits.
    pub fn limit(&self) -> Option<f64> {
        (!self.limits.is_empty()).then(|| quantile(&self.limits, 0.5))
    }
}

/// How many calls make a sample.
#[derive(Clone, Copy, Debug)]
pub enum SampleLength {
    /// The same number for every contender but a very slow one. It goes through the sets of inputs a whole number of times.
    Estimated { work: Work, sets: usize },
    /// As many as each contender's own speed asks for, found after this many calls.
    Measured { warm_up_calls: usize },
}

/// The sets of inputs to time with, if each has this many bytes.
pub fn sets_for(device: &BenchDevice, bytes: usize) -> usize {
    if device.gpu().is_some() { ROTATED_BYTES.div_ceil(bytes.max(1)).min(MAX_SETS) } else { 1 }
}

/// The seconds that each of our threads has waited for a core so far.
fn waits() -> HashMap<PathBuf, f64> {
    let of_thread = |path: PathBuf| {
        let nanoseconds: f64 = fs::read_to_string(path.join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()?;
        Some((path, nanoseconds / 1e9))
    };
    fs::read_dir("/proc/self/task").into_iter().flatten().filter_map(|thread| of_thread(thread.ok()?.path())).collect()
}

/// One batch of plain calls.
struct Batch {
    /// Until the last call returned, the lab's stream was done, and the device was.
    host: Duration,
    stream: Duration,
    device: Duration,
}

pub struct Clock<'a> {
    device: &'a BenchDevice,
    length: SampleLength,
    l2_flush: Option<Buffers<'a>>,
}

impl<'a> Clock<'a> {
    pub fn new(device: &'a BenchDevice, length: SampleLength) -> Result<Self> {
        let l2_flush = View::contiguous("the lead-in", 0, DType::U8, &[LEAD_IN.0])?;
        Ok(Self { device, length, l2_flush: device.gpu().map(|_| device.allocate(&l2_flush, 1)).transpose()? })
    }

    fn batch(&self, runner: &mut (impl Runner + ?Sized), calls: usize) -> Result<Batch> {
        self.device.synchronize()?;
        let start = Instant::now();
        runner.run(calls)?;
        let host = start.elapsed();
        self.device.stream().synchronize()?;
        let stream = start.elapsed();
        self.device.synchronize()?;
        Ok(Batch { host, stream, device: start.elapsed() })
    }

    /// The calls in a sample, and those that were made to find out.
    fn calls(&self, runner: &mut (impl Runner + ?Sized)) -> Result<(usize, usize)> {
        let pace = if self.device.gpu().is_some() { GPU_TARGET } else { CPU_TARGET };
        let to_fill = |seconds: f64| (pace.seconds / seconds.max(pace.shortest_call)).ceil() as usize;
        match self.length {
            SampleLength::Estimated { work, sets } => {
                let seconds = (work.flops as f64 / pace.flops).max(work.bytes as f64 / pace.bytes);
                let (usual, mut max) = (to_fill(seconds).next_multiple_of(sets), 1);
                for probes in 1..=PROBES {
                    max = max.max(LONGEST_SAMPLE.div_duration_f64(self.batch(runner, 1)?.device) as usize);
                    if max >= usual {
                        return Ok((usual, probes));
                    }
                }
                Ok((max, PROBES))
            }
            SampleLength::Measured { warm_up_calls } => {
                let mut fastest = Duration::MAX;
                for _ in 0..warm_up_calls.max(1) {
                    fastest = fastest.min(self.batch(runner, 1)?.device);
                }
                // A power of two, so that runs of the same code mostly agree on it.
                Ok((to_fill(fastest.as_secs_f64()).next_power_of_two(), warm_up_calls.max(1)))
            }
        }
    }

    /// Warms `runner` up and captures it. The timing has no samples yet.
    pub fn prepare(&self, runner: &mut (impl Runner + ?Sized)) -> Result<Timing> {
        let (calls, warm_up_calls) = self.calls(runner)?;
        let mut timing = Timing {
            method: Method::Wall,
            reason: None,
            samples: Vec::new(),
            waits: Vec::new(),
            limits: Vec::new(),
            host: None,
            calls,
            warm_up_calls,
        };
        if self.device.gpu().is_none() && matches!(self.length, SampleLength::Measured { .. }) {
            return Ok(timing);
        }
        let in_batch = calls.min(WARM_UP.1);
        let batches = (0..WARM_UP.0).map(|_| self.batch(runner, in_batch)).collect::<Result<Vec<_>>>()?;
        timing.warm_up_calls += WARM_UP.0 * in_batch;
        if self.device.gpu().is_none() {
            return Ok(timing);
        }
        // Getting to a batch, such as by way of Python, is no part of a call.
        let empty = (0..WARM_UP.0).map(|_| self.batch(runner, 0)).collect::<Result<Vec<_>>>()?;
        let entering = empty.iter().map(|batch| batch.host).min().unwrap_or_default();
        let of_call = |batch: &Batch| batch.host.saturating_sub(entering).as_secs_f64() / in_batch as f64;
        let host: Vec<_> = batches.iter().map(of_call).collect();
        timing.host = Some(quantile(&host, 0.5));
        if batches.iter().all(|batch| batch.device - batch.stream > OTHER_STREAM_LAG) {
            timing.reason = Some("it works on another stream".into());
            return Ok(timing);
        }
        // Only a graph's last call is checked. On a set that is new to it, it could do work that the others leave out.
        if calls > in_batch {
            self.batch(runner, calls)?;
            timing.warm_up_calls += calls;
        }
        match runner.capture(calls) {
            // The first launch uploads the graph.
            Ok(()) => timing.method = runner.replay().map(|()| Method::Graph)?,
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => (timing.method, timing.reason) = (Method::Events, Some(exception::message(&error))),
        }
        self.device.synchronize().map(|()| timing)
    }

    pub fn sample(&mut self, runner: &mut (impl Runner + ?Sized), timing: &mut Timing) -> Result<()> {
        thread::sleep(COOL_DOWN);
        if let Some(l2_flush) = &mut self.l2_flush {
            (0..LEAD_IN.1).try_for_each(|_| l2_flush.poison())?;
        }
        let seconds = match (self.device.gpu(), timing.method) {
            (Some(stream), Method::Graph) => {
                let start = stream.record()?;
                runner.replay()?;
                stream.record()?.seconds_since(&start)?
            }
            (Some(stream), Method::Events) => {
                // No other stream may start before the first event, or end after the second.
                self.device.synchronize()?;
                let start = stream.record()?;
                runner.run(timing.calls)?;
                self.device.synchronize()?;
                stream.record()?.seconds_since(&start)?
            }
            (Some(_), Method::Wall) => self.batch(runner, timing.calls)?.device.as_secs_f64(),
            (None, _) => {
                let (before, seconds) = (waits(), self.batch(runner, timing.calls)?.device.as_secs_f64());
                let waited = waits().into_iter().filter_map(|(thread, after)| Some(after - before.get(&thread)?));
                timing.waits.extend(waited.reduce(f64::max).map(|waited| (waited / seconds).min(1.0)));
                seconds
            }
        };
        timing.samples.push(seconds / timing.calls as f64);
        Ok(())
    }

    /// Measures the cores' limit for products of `dtype`. It moves with their clocks, so each sample needs its own.
    pub fn sample_limit(&self, dtype: DType, timing: &mut Timing) -> Result<()> {
        let runner = undivided_cpu::Runner::new(undivided_cpu::Path::named(self.device.path)?);
        runner.measure_limit(dtype, LIMIT_DURATION).map(|limit| timing.limits.push(limit))
    }
}
