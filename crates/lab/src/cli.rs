//! The command's arguments, and what each subcommand does with them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser};
use undivided::{DType, Device, ErrorKind, Result};
use undivided_core::ensure;

use crate::error::{in_context, invalid};
use crate::fields::float_type;
use crate::operation::{Override, Workload};
use crate::operations::basics::{self, TASKS};
use crate::operations::suites;
use crate::output::{print, warn};
use crate::session::{Session, TimingOptions};
use crate::sizing::{size, sweep};
use crate::{Peers, compare, info, ptx, report, workload_file};

pub const SUCCESS: u8 = 0;
const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// Verifies and times kernels.
///
/// Exit status: 0 if all is well, 1 for a failed check or a regression, 2 for bad usage or input.
#[derive(Parser)]
#[command(name = "undivided", bin_name = "undivided", version)]
enum Command {
    /// Show the devices, the paths in use, and why one is unavailable
    Info,
    /// Show the suites and their workloads
    List {
        /// cpu, cuda or cuda:N [default: a GPU if there is one]
        #[arg(long)]
        device: Option<Device>,
    },
    /// Check workloads against the f64 reference
    Verify {
        /// Suites that `undivided list` shows, or files of workloads [default: all suites]
        #[arg(value_name = "SUITE|FILE.toml", value_parser = suite_or_file)]
        suites: Vec<String>,
        /// Check only these tasks of the suite `basics`
        #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = PossibleValuesParser::new(TASKS))]
        task: Vec<String>,
        #[command(flatten)]
        selection: Selection,
    },
    /// Check workloads and time them, beside the peers that are installed
    Bench {
        /// Suites that `undivided list` shows, or files of workloads
        #[arg(required = true, value_name = "SUITE|FILE.toml", value_parser = suite_or_file)]
        suites: Vec<String>,
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        bench: TimingOptions,
    },
    /// Check and time GEMMs or layers over lists and ranges of sizes
    #[command(subcommand)]
    Sweep(sweep::Sweep),
    /// Say what a model's sizes waste on a GPU, and propose nearby ones
    Size(size::Arguments),
    /// Say what has become faster or slower, or has begun to fail
    Compare(compare::Arguments),
    /// Draw records as one file of HTML, SVG or Markdown
    Report(report::Arguments),
    /// Print the kernels that a problem gets on an H100
    Ptx(ptx::Arguments),
    /// Write a local package for Hugging Face `kernels` (only in the wheel's command)
    ExportKernel { dir: PathBuf },
}

fn suite_or_file(argument: &str) -> Result<String, String> {
    let names: Vec<_> = suites().map(|suite| suite.name).collect();
    match names.iter().find(|name| name.eq_ignore_ascii_case(argument)) {
        Some(&name) => Ok(name.into()),
        None if workload_file::is_toml(argument) => Ok(argument.into()),
        None => Err(format!("expected FILE.toml or one of {}", names.join(", "))),
    }
}

#[derive(Args)]
struct Selection {
    /// Keep the workloads whose name holds one of these texts
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    filter: Vec<String>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
    /// Run your own kernel too: a function or an undivided.lab.Kernel in a Python file or module, or an operation that
    /// a Rust library exports. Repeatable
    #[arg(long, value_name = "[NAME=]FILE.py:FUNCTION")]
    kernel: Vec<String>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
pub struct Overrides {
    /// Use float16, bfloat16 or float32 in place of each workload's own type
    #[arg(long, value_parser = float_type)]
    pub dtype: Option<DType>,
    /// Take the backward pass of each workload
    #[arg(long)]
    pub backward: bool,
}

impl Overrides {
    fn applied_to(&self, workload: Workload) -> Result<Workload> {
        let name = workload.name.clone();
        let mut overrides =
            self.backward.then_some(Override::Backward).into_iter().chain(self.dtype.map(Override::Type));
        overrides.try_fold(workload, Workload::changed).map_err(|error| in_context(&name, &error))
    }
}

impl Selection {
    fn workloads(&self, names: &[String], device: Device) -> Result<Vec<Workload>> {
        let suites = suites().filter(|suite| names.is_empty() || names.iter().any(|name| name == suite.name));
        let kept =
            |workload: &Workload| self.filter.is_empty() || self.filter.iter().any(|text| workload.name.contains(text));
        let (mut workloads, mut left_out, filter) = (Vec::new(), Vec::new(), self.filter.join(","));
        for workload in suites.flat_map(|suite| suite.workloads(device)).filter(kept) {
            match self.overrides.applied_to(workload) {
                Err(error) if error.kind() == ErrorKind::Unsupported => left_out.push(error),
                changed => workloads.push(changed?.scaled_for(device)?),
            }
        }
        // Workloads from files are not scaled down on a CPU.
        for name in names.iter().filter(|name| workload_file::is_toml(name)) {
            for workload in workload_file::read(Path::new(name))?.into_iter().filter(kept) {
                workloads.push(self.overrides.applied_to(workload)?);
            }
        }
        if let Some(first) = left_out.first() {
            ensure!(!workloads.is_empty(), Value, "{first}");
            warn(&format!("--backward leaves out {} workloads, such as {first}", left_out.len()));
        }
        ensure!(!workloads.is_empty(), Value, "expected --filter to match a workload's name, got {filter:?}");
        Ok(workloads)
    }
}

pub fn status(failures: usize) -> u8 {
    if failures == 0 { SUCCESS } else { FAILED }
}

fn show(text: &str) -> Result<u8> {
    print(text).map(|()| SUCCESS)
}

fn benchmark(suites: &[String], selection: &Selection, timed: &TimingOptions, peers: &mut dyn Peers) -> Result<u8> {
    let device = selection.device.unwrap_or_else(Device::best);
    let workloads = selection.workloads(suites, device)?;
    let operations: Vec<_> = workloads.iter().map(|workload| workload.operation.kind()).collect();
    let user_kernels = peers.user_kernels(&selection.kernel, &operations)?;
    let mut session = Session::new(device, timed, peers)?;
    session.add_user_kernels(user_kernels)?;
    let table = session.run_all(&workloads, |_| ())?;
    Ok(status(table.failed + table.too_large))
}

fn verify(mut suites: Vec<String>, tasks: Vec<String>, mut selection: Selection, peers: &mut dyn Peers) -> Result<u8> {
    if !tasks.is_empty() {
        let alone = selection.filter.is_empty() && suites.iter().all(|name| name == basics::SUITE.name);
        ensure!(alone, Value, "expected no other suite and no --filter with --task, which picks from the suite basics");
        (suites, selection.filter) = (vec![basics::SUITE.name.into()], tasks);
    }
    benchmark(&suites, &selection, &TimingOptions::default(), peers)
}

fn perform(command: Command, peers: &mut dyn Peers) -> Result<u8> {
    match command {
        Command::Info => info::info(peers).and_then(|text| show(&text)),
        Command::List { device } => show(&info::list(device.unwrap_or_else(Device::best))),
        Command::Verify { suites, task, selection } => verify(suites, task, selection, peers),
        Command::Bench { suites, selection, bench } => benchmark(&suites, &selection, &bench, peers),
        Command::Sweep(arguments) => sweep::sweep(&arguments, peers),
        Command::Size(arguments) => size::size(&arguments, peers),
        Command::Compare(arguments) => {
            compare::compare(&arguments).map(|regressed| if regressed { FAILED } else { SUCCESS })
        }
        Command::Report(arguments) => report::command(&arguments).map(|()| SUCCESS),
        Command::Ptx(arguments) => ptx::ptx(&arguments).and_then(|text| show(&text)),
        // The Python entry point handles this command itself.
        Command::ExportKernel { dir } => Err(invalid(format!(
            "export-kernel needs the Python package: run `python -m undivided export-kernel {dir:?}`"
        ))),
    }
}

/// As [`main`], for a caller that wants bad usage and input as an error.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>, peers: &mut dyn Peers) -> Result<u8> {
    let bad_usage = |usage: clap::Error| {
        let text = usage.to_string();
        invalid(text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
    };
    perform(Command::try_parse_from(arguments).map_err(bad_usage)?, peers)
}

/// Runs the command, whose first argument is its own name, and gives its exit status.
pub fn main(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>, peers: &mut dyn Peers) -> u8 {
    let done = match Command::try_parse_from(arguments) {
        Ok(command) => perform(command, peers),
        Err(usage) => {
            let _ = usage.print();
            Ok(if usage.use_stderr() { BAD_USAGE } else { SUCCESS })
        }
    };
    done.unwrap_or_else(|error| match error.kind() {
        // The output pipe has closed, so nobody would see a message.
        ErrorKind::Interrupted => FAILED,
        kind => {
            eprintln!("error: {error}");
            if matches!(kind, ErrorKind::Device | ErrorKind::OutOfMemory) { FAILED } else { BAD_USAGE }
        }
    })
}
