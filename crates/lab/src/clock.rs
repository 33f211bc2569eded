//! Times an implementation: warm-up, CUDA graph capture, and samples.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use undivided::{DType, ErrorKind, Result};
use undivided_core::View;

use crate::device::{BenchDevice, Buffers};
use crate::error;
use crate::implementation::Runner;
use crate::operation::Work;
use crate::statistics::quantile;

/// On a GPU the input sets together have this many bytes, which exceeds any L2 cache.
const ROTATED_BYTES: usize = 128 << 20;
/// More than the calls in a sample, so that even tiny inputs are not reused after the L2 flush.
const MAX_SETS: usize = 256;
/// Each set has its own results. Where those are this large, writing them evicts the inputs anyway.
const MAX_RESULT_BYTES: usize = 4_000_000_000;
/// The pause before each sample. Without it a hot GPU throttles the next implementation, and a CPU peer's threads are
/// still spinning.
const COOL_DOWN: Duration = Duration::from_millis(30);
/// The duration of one measurement of the CPU's peak rate.
const CPU_PEAK_DURATION: Duration = Duration::from_millis(10);
/// The memsets that flush L2 also hide the graph's launch. The fewest take about 0.3 ms; a slow host needs more, above
/// all to launch from Python.
const FLUSH_BYTES: usize = 256 << 20;
const FLUSH_PASSES: RangeInclusive<usize> = 4..=128;
/// The warm-up batches also measure the host's time for a call, so each must fit in the driver's launch queue.
const WARM_UP_BATCHES: usize = 3;
const WARM_UP_CALLS: usize = 64;
/// A very slow implementation, such as an interpreted kernel, gets only the calls that fit in this time.
const LONGEST_SAMPLE: Duration = Duration::from_millis(250);
/// It counts as slow only if this many calls all are, since one may be disturbed or recompile.
const PROBES: usize = 3;
/// A GPU that is still busy this long after the lab's stream is done has work on another stream.
const OTHER_STREAM_LAG: Duration = Duration::from_micros(100);

/// A sample's target duration, and the rates from which its number of calls is estimated.
struct SampleTarget {
    seconds: f64,
    flops: f64,
    bytes: f64,
    shortest_call: f64,
}

const GPU_TARGET: SampleTarget = SampleTarget { seconds: 2e-3, flops: 500e12, bytes: 3e12, shortest_call: 10e-6 };
const CPU_TARGET: SampleTarget = SampleTarget { seconds: 20e-3, flops: 100e9, bytes: 20e9, shortest_call: 100e-6 };

/// What a sample measures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Method {
    /// CUDA events around a graph's replay.
    Graph,
    /// CUDA events around calls that could not be captured.
    Events,
    /// The host's clock, around calls on the CPU or on streams of their own.
    #[default]
    Wall,
}

/// Times are in seconds per call.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    pub method: Method,
    /// Why a GPU's calls are not timed in a graph.
    pub reason: Option<String>,
    pub samples: Vec<f64>,
    /// For each CPU sample, the fraction of it that a runnable thread spent waiting for a core. Linux only.
    pub waits: Vec<f64>,
    /// The CPU's peak FLOP/s just after each sample, if it was measured.
    pub cpu_peaks: Vec<f64>,
    /// The host's time for a GPU call.
    pub host: Option<f64>,
    pub calls: usize,
    pub warm_up_calls: usize,
}

impl Timing {
    pub fn median(&self) -> f64 {
        quantile(&self.samples, 0.5)
    }

    pub fn cpu_peak(&self) -> Option<f64> {
        (!self.cpu_peaks.is_empty()).then(|| quantile(&self.cpu_peaks, 0.5))
    }
}

/// How many calls make a sample.
#[derive(Clone, Copy, Debug)]
pub enum SampleLength {
    /// From the work, so the same for every implementation but a very slow one. A multiple of the number of input sets.
    Estimated { work: Work, sets: usize },
    /// From each implementation's own speed over this many warm-up calls.
    Measured { warm_up_calls: usize },
}

/// The number of input sets, if each has so many bytes of inputs and of results.
pub fn sets_for(device: &BenchDevice, inputs: usize, results: usize) -> usize {
    let most = if device.gpu().is_some() { (MAX_RESULT_BYTES / results.max(1)).clamp(1, MAX_SETS) } else { 1 };
    ROTATED_BYTES.div_ceil(inputs.max(1)).min(most)
}

/// The seconds that each thread of this process has spent on the run queue so far.
fn waits() -> HashMap<PathBuf, f64> {
    let of_thread = |path: PathBuf| {
        let nanoseconds: f64 = fs::read_to_string(path.join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()?;
        Some((path, nanoseconds / 1e9))
    };
    fs::read_dir("/proc/self/task").into_iter().flatten().filter_map(|thread| of_thread(thread.ok()?.path())).collect()
}

/// The elapsed times of a batch of calls outside a graph.
struct Batch {
    /// Until the last call returned, until the lab's stream was done, and until all streams were.
    host: Duration,
    stream: Duration,
    device: Duration,
}

pub struct Clock<'a> {
    device: &'a BenchDevice,
    length: SampleLength,
    l2_flush: Option<Buffers<'a>>,
    flush_passes: usize,
}

impl<'a> Clock<'a> {
    pub fn new(device: &'a BenchDevice, length: SampleLength) -> Result<Self> {
        let l2_flush = View::contiguous("the L2 flush", 0, DType::U8, &[FLUSH_BYTES])?;
        let l2_flush = device.gpu().map(|_| device.allocate(&l2_flush, 1)).transpose()?;
        Ok(Self { device, length, l2_flush, flush_passes: *FLUSH_PASSES.start() })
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

    /// Returns the calls in a sample, and the calls that were made to determine that.
    fn calls(&self, runner: &mut (impl Runner + ?Sized)) -> Result<(usize, usize)> {
        let target = if self.device.gpu().is_some() { GPU_TARGET } else { CPU_TARGET };
        let to_fill = |seconds: f64| (target.seconds / seconds.max(target.shortest_call)).ceil() as usize;
        match self.length {
            SampleLength::Estimated { work, sets } => {
                let seconds = (work.flops as f64 / target.flops).max(work.bytes as f64 / target.bytes);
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

    /// Warms `runner` up and captures its graph, which is used unless `verify_graph` fails. The timing has no samples
    /// yet.
    pub fn prepare<R: Runner + ?Sized>(
        &self,
        runner: &mut R,
        verify_graph: impl FnOnce(&mut R) -> Result<()>,
    ) -> Result<Timing> {
        let (calls, warm_up_calls) = self.calls(runner)?;
        let mut timing = Timing { calls, warm_up_calls, ..Timing::default() };
        if self.device.gpu().is_none() && matches!(self.length, SampleLength::Measured { .. }) {
            return Ok(timing);
        }
        let in_batch = calls.min(WARM_UP_CALLS);
        let batches = (0..WARM_UP_BATCHES).map(|_| self.batch(runner, in_batch)).collect::<Result<Vec<_>>>()?;
        timing.warm_up_calls += WARM_UP_BATCHES * in_batch;
        if self.device.gpu().is_none() {
            return Ok(timing);
        }
        // The fixed cost of a batch, such as entering Python, is not part of a call.
        let empty = (0..WARM_UP_BATCHES).map(|_| self.batch(runner, 0)).collect::<Result<Vec<_>>>()?;
        let overhead = empty.iter().map(|batch| batch.host).min().unwrap_or_default();
        let of_call = |batch: &Batch| batch.host.saturating_sub(overhead).as_secs_f64() / in_batch as f64;
        let host: Vec<_> = batches.iter().map(of_call).collect();
        timing.host = Some(quantile(&host, 0.5));
        if batches.iter().all(|batch| batch.device - batch.stream > OTHER_STREAM_LAG) {
            timing.reason = Some("it works on another stream".into());
            return Ok(timing);
        }
        // Only a graph's last call is checked, so run every set first: a kernel that caches by address would otherwise
        // do its work only in the checked call.
        if calls > in_batch {
            self.batch(runner, calls)?;
            timing.warm_up_calls += calls;
        }
        match runner.capture(calls).and_then(|()| verify_graph(runner)) {
            // The first launch uploads the graph.
            Ok(()) => timing.method = runner.replay().map(|()| Method::Graph)?,
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) => (timing.method, timing.reason) = (Method::Events, Some(error::message(&error))),
        }
        self.device.synchronize().map(|()| timing)
    }

    pub fn sample(&mut self, runner: &mut (impl Runner + ?Sized), timing: &mut Timing) -> Result<()> {
        thread::sleep(COOL_DOWN);
        let (began, before_flush) = (Instant::now(), self.device.gpu().map(|stream| stream.record()).transpose()?);
        if let Some(l2_flush) = &mut self.l2_flush {
            (0..self.flush_passes).try_for_each(|_| l2_flush.poison())?;
        }
        let seconds = match (self.device.gpu(), timing.method) {
            (Some(stream), Method::Graph) => {
                let start = stream.record()?;
                runner.replay()?;
                let (end, launching) = (stream.record()?, began.elapsed().as_secs_f64());
                let seconds = end.seconds_since(&start)?;
                // If the flush may have ended before the launch did, the sample holds a wait for the host.
                let flushing = start.seconds_since(&before_flush.expect("a GPU has the event"))?;
                if launching > flushing && self.flush_passes < *FLUSH_PASSES.end() {
                    self.flush_passes *= 2;
                    return self.sample(runner, timing);
                }
                seconds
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

    /// Measures the CPU's peak FMA rate for `dtype`. It follows the clock frequency, so each sample needs its own.
    pub fn sample_cpu_peak(&self, dtype: DType, timing: &mut Timing) -> Result<()> {
        let runner = undivided_cpu::Runner::new(undivided_cpu::Path::named(self.device.path)?);
        let runner = undivided_cpu::Runner { pool: self.device.thread_pool, ..runner };
        runner.measure_limit(dtype, CPU_PEAK_DURATION).map(|limit| timing.cpu_peaks.push(limit))
    }
}
