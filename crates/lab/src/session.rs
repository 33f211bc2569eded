//! One run of the command: its device, its implementations and its record file.

use std::path::PathBuf;

use serde_json::{Value, json};
use undivided::{Device, ErrorKind, Result};
use undivided_core::{View, ensure};

use crate::benchmark::{self, Entry, Harness, TimingPlan};
use crate::clock::{self, SampleLength};
use crate::device::BenchDevice;
use crate::error::{in_context, invalid};
use crate::implementation::{Implementation, Peers};
use crate::inputs::Inputs;
use crate::operation::{Check, OURS, Rate, Workload, is_ours};
use crate::ours::Ours;
use crate::output::{Progress, print};
use crate::records::{self, Recorder};
use crate::run_table::RunTable;
use crate::verdict::Verdict;

/// The options of a command that times. `default()` has no rounds, and so only checks.
#[derive(clap::Args, Default)]
pub struct TimingOptions {
    /// Append a JSON record of each row to this file
    #[arg(long, value_name = "FILE.jsonl")]
    pub out: Option<PathBuf>,
    /// Run only these peers, which `undivided info` lists, or `none`
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub peers: Option<Vec<String>>,
    /// Samples of each implementation
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
}

impl TimingOptions {
    fn peer_names(&self, peers: &mut dyn Peers, device: Device) -> Result<Vec<String>> {
        if self.rounds == 0 || self.peers.as_ref().is_some_and(|names| names == &["none"]) {
            return Ok(Vec::new());
        }
        let known = peers.list(device)?;
        let Some(names) = &self.peers else {
            let usual = known.into_iter().filter(|peer| peer.missing.is_none() && !peer.on_request);
            return Ok(usual.map(|peer| peer.name).collect());
        };
        let choices = known.iter().map(|peer| peer.name.as_str()).chain(["none"]).collect::<Vec<_>>().join(", ");
        let hint = if known.is_empty() { " (peers come with the Python package)" } else { "" };
        for name in names {
            let peer = known.iter().find(|peer| peer.name == *name);
            ensure!(peer.is_some(), Value, "expected --peers among {choices} on {device}, got {name:?}{hint}");
            if let Some(reason) = peer.and_then(|peer| peer.missing.as_deref()) {
                return Err(invalid(format!("the peer {name:?} is unavailable: {reason}")));
            }
        }
        Ok(names.clone())
    }
}

pub struct Session<'a> {
    pub device: BenchDevice,
    peers: &'a mut dyn Peers,
    pub peer_names: Vec<String>,
    user_names: Vec<String>,
    rounds: usize,
    recorder: Recorder,
    environment: Value,
    /// Host buffers for downloading results, reused between workloads.
    buffers: Vec<Vec<u8>>,
}

impl<'a> Session<'a> {
    pub fn new(id: Device, timed: &TimingOptions, peers: &'a mut dyn Peers) -> Result<Self> {
        let unusable = |error| invalid(format!("{id} cannot be used: {error}"));
        let (device, peer_names) = (BenchDevice::new(id).map_err(unusable)?, timed.peer_names(peers, id)?);
        let versions = if peer_names.is_empty() { Vec::new() } else { peers.versions()? };
        let (environment, rounds) = (records::environment(&device, versions), timed.rounds.into());
        let recorder = Recorder::new("--out", timed.out.as_deref())?;
        Ok(Self {
            device,
            peers,
            peer_names,
            user_names: Vec::new(),
            rounds,
            recorder,
            environment,
            buffers: Vec::new(),
        })
    }

    /// Adds users' kernels. They run like peers, but their failures set the exit status, like ours.
    pub fn add_user_kernels(&mut self, names: Vec<String>) -> Result<()> {
        for name in names {
            let is_taken = is_ours(&name) || self.peer_names.contains(&name) || self.user_names.contains(&name);
            ensure!(!is_taken, Value, "expected a unique name for each kernel, got {name:?} twice");
            self.user_names.push(name);
        }
        if !self.user_names.is_empty() {
            self.environment = records::environment(&self.device, self.peers.versions()?);
        }
        Ok(())
    }

    /// Benchmarks one workload and appends its records, ours first. A workload that does not fit in memory gets one
    /// entry, with that error.
    fn run(&mut self, workload: &Workload) -> Result<Vec<Entry>> {
        let (operation, fields) = (&workload.operation, workload.record(self.device.id)?);
        let (work, peak) = (operation.work()?, self.device.peak());
        let mut entries = match self.benchmark(workload, &fields) {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                vec![Entry { name: OURS.into(), outcome: Err(error) }]
            }
            Err(error) => return Err(in_context(&workload.name, &error)),
        };
        for entry in &mut entries {
            peak.iter().for_each(|peak| entry.compare_with_peak(peak, &work, operation.multiplied_bytes()));
            let other = if self.user_names.contains(&entry.name) { "user" } else { "peer" };
            let tags = json!({"family": if entry.is_ours() { OURS } else { other }});
            let record = self.recorder.record(&self.environment, &fields, Some(work), &tags, entry);
            self.recorder.append(&record)?;
            self.peers.on_record(&record.to_string())?;
        }
        Ok(entries)
    }

    /// Runs the workloads. As each finishes, prints its rows and passes its entries to `on_entries`.
    pub fn run_all(&mut self, workloads: &[Workload], mut on_entries: impl FnMut(&[Entry])) -> Result<RunTable> {
        if self.device.id == Device::Cpu && self.peer_names.len() + self.user_names.len() > 0 {
            self.device.thread_pool = self.peers.thread_pool(undivided_cpu::threads())?;
        }
        let mut table = RunTable::new(&self.device, workloads, &self.peer_names, &self.user_names, self.rounds > 0)?;
        print(&format!("{}\n\n{}", crate::info::describe(self.device.id)?, table.heading()))?;
        let progress = Progress::new(workloads.len());
        for workload in workloads {
            progress.begin(&workload.name);
            let entries = self.run(workload)?;
            on_entries(&entries);
            progress.end(&table.rows(workload, &entries)?)?;
        }
        drop(progress);
        print(&table.summary()).map(|()| table)
    }

    fn benchmark(&mut self, workload: &Workload, fields: &Value) -> Result<Vec<Entry>> {
        let (device, operation) = (&self.device, &workload.operation);
        let (inputs, results) = (operation.inputs()?, operation.results()?);
        let tensors = inputs.iter().map(|input| &input.layout).chain(&results);
        device.ensure_memory(tensors.map(|layout| layout.dense_bytes() as u128).sum(), operation.sequences())?;
        let rotated = inputs.iter().filter(|input| input.rotated).map(|input| input.layout.dense_bytes()).sum();
        let written = results.iter().map(View::dense_bytes).sum();
        let sets = if self.rounds > 0 { clock::sets_for(device, rotated, written) } else { 1 };
        let inputs = Inputs::new(device, inputs, workload.seed, sets)?;
        let layout = |view: &View| json!({"dtype": view.dtype.name(), "shape": view.shape()});
        let job = json!({
            "workload": fields,
            "stream": device.gpu().map(|stream| stream.handle().expose_provenance()),
            "threads": undivided_cpu::threads(),
            "inputs": inputs.places(),
            "results": results.iter().map(layout).collect::<Value>(),
        });
        let (check, job) = (operation.check(&inputs)?, job.to_string());
        let Self { peers, peer_names, user_names, buffers, .. } = self;
        let work = operation.work()?;
        let length = SampleLength::Estimated { work, sets };
        let cpu_peak_dtype = (device.gpu().is_none() && work.rate == Rate::Flops).then(|| operation.dtype());
        let plan = (self.rounds > 0).then_some(TimingPlan { rounds: self.rounds, length, cpu_peak_dtype });
        let peers = &mut **peers;
        let mut harness =
            BuiltinHarness { device, workload, inputs, results, check, job, peers, peer_names, user_names, buffers };
        benchmark::benchmark(device, &mut harness, plan)
    }
}

/// The harness of a built-in operation.
struct BuiltinHarness<'a> {
    device: &'a BenchDevice,
    workload: &'a Workload,
    inputs: Inputs<'a>,
    results: Vec<View>,
    check: Check,
    job: String,
    peers: &'a mut dyn Peers,
    peer_names: &'a [String],
    user_names: &'a [String],
    buffers: &'a mut Vec<Vec<u8>>,
}

impl<'a> Harness for BuiltinHarness<'a> {
    type Runner = dyn Implementation + 'a;

    fn implementations(&self) -> Vec<String> {
        let others = self.user_names.iter().chain(self.peer_names).cloned();
        self.workload.operation.modes().into_iter().map(Into::into).chain(others).collect()
    }

    fn prepare(&mut self, name: &str) -> Result<Option<Box<Self::Runner>>> {
        let operation = self.workload.operation.as_ref();
        match operation.modes().contains(&name) {
            true => Ok(Some(Box::new(Ours::new(self.device, operation, name, &self.inputs)?))),
            false => Ok(self.peers.prepare(name, &self.job)?.map(|peer| peer as _)),
        }
    }

    fn verify(&mut self, implementation: &mut Self::Runner) -> Result<Verdict> {
        let (addresses, wanted) = (implementation.results()?, self.results.len());
        ensure!(addresses.len() == wanted, Value, "expected {wanted} results, got {}", addresses.len());
        let views: Vec<_> = self.results.iter().zip(&addresses).map(|(layout, &address)| layout.at(address)).collect();
        self.buffers.resize_with(self.buffers.len().max(wanted), Vec::new);
        let read = |(view, buffer): (&View, _)| {
            // SAFETY: an `Implementation` vouches for its results, and is not used while they are checked.
            unsafe { self.device.read(view.address, view.dense_bytes(), buffer) }.map(|bytes| (view.address, bytes))
        };
        let results = views.iter().zip(self.buffers.iter_mut()).map(read).collect::<Result<Vec<_>>>()?.into_iter();
        let findings = (self.check)(&views, &results.chain(self.inputs.regions()).collect())?;
        let operation = &self.workload.operation;
        let mut verdict = Verdict::new(&format!("{}_f64", operation.kind()), operation.result_names(), &findings);
        if !verdict.passed() {
            verdict.failures.extend(implementation.locate_errors()?);
        }
        Ok(verdict)
    }

    fn restore(&mut self, full: bool) -> Result<Option<String>> {
        self.inputs.restore(full)
    }

    /// All implementations share one refresh, since their results are poisoned first.
    fn refresh(&mut self) -> Result<()> {
        if !self.inputs.fresh {
            self.inputs.refresh()?;
            self.check = self.workload.operation.check(&self.inputs)?;
        }
        Ok(())
    }

    /// Only for users' kernels: the test suite stresses ours.
    fn stress(&mut self, name: &str, implementation: &mut Self::Runner, verdict: &mut Verdict) -> Result<bool> {
        if !self.user_names.iter().any(|user| user == name) {
            return Ok(false);
        }
        verdict.failures.extend(implementation.stress()?);
        if verdict.passed() {
            self.device.synchronize()?;
            verdict.add("in a repeated call", self.verify(implementation)?);
        }
        Ok(true)
    }
}
