//! The command's arguments, and what each subcommand does with them.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser};
use undivided::{DType, Device, Error, ErrorKind, Result};
use undivided_core::ensure;

use crate::race::Race;
use crate::record::Recorder;
use crate::rig::Rig;
use crate::suites::{CPU_OPERATIONS, SUITES};
use crate::table::Table;
use crate::workload::Workload;
use crate::{Peers, info, ptx};

const WELL: u8 = 0;
const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// Verifies and times attention kernels.
///
/// Exit status: 0 if all is well, 1 if a check failed, 2 for bad usage or input.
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
        /// [default: all]
        #[arg(value_name = "SUITE", value_parser = suite_names())]
        suites: Vec<String>,
        #[command(flatten)]
        choice: Choice,
    },
    /// Check workloads and time them, beside the peers that are installed
    Bench {
        #[arg(required = true, value_name = "SUITE", value_parser = suite_names())]
        suites: Vec<String>,
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        bench: Timed,
    },
    /// Print the kernels that a problem gets on an H100
    Ptx(ptx::Arguments),
}

fn suite_names() -> PossibleValuesParser {
    PossibleValuesParser::new(SUITES.map(|suite| suite.name))
}

fn float_types() -> impl TypedValueParser<Value = DType> {
    const TYPES: [DType; 3] = [DType::F16, DType::Bf16, DType::F32];
    let named = |name: String| TYPES.into_iter().find(|dtype| dtype.name() == name).ok_or("no such type");
    PossibleValuesParser::new(TYPES.map(DType::name)).try_map(named)
}

#[derive(Args)]
struct Choice {
    /// Keep the workloads whose name holds one of these texts
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    filter: Vec<String>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
    #[command(flatten)]
    changes: Changes,
}

#[derive(Args)]
pub struct Changes {
    /// Use this type in place of each workload's own
    #[arg(long, value_parser = float_types())]
    dtype: Option<DType>,
    /// Take the backward pass of each workload
    #[arg(long)]
    backward: bool,
}

#[derive(Args, Default)]
struct Timed {
    /// Append a JSON record of each row to this file
    #[arg(long, value_name = "FILE.jsonl")]
    out: Option<PathBuf>,
    /// Run only these peers, which `undivided info` lists, or `none`
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    peers: Option<Vec<String>>,
    /// Samples of each contender
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

impl Changes {
    /// A changed workload gets another name, so that its records are not taken for the original's.
    pub fn applied_to(&self, mut workload: Workload) -> Workload {
        if self.backward && !workload.backward {
            (workload.backward, workload.name) = (true, format!("{}+backward", workload.name));
        }
        if let Some(dtype) = self.dtype.filter(|&dtype| dtype != workload.dtype) {
            (workload.dtype, workload.name) = (dtype, format!("{}+{dtype}", workload.name));
        }
        workload
    }
}

impl Choice {
    fn workloads(&self, names: &[String], device: Device) -> Result<Vec<Workload>> {
        let suites = SUITES.iter().filter(|suite| names.is_empty() || names.iter().any(|name| name == suite.name));
        let kept =
            |workload: &Workload| self.filter.is_empty() || self.filter.iter().any(|text| workload.name.contains(text));
        let workloads = suites.flat_map(|suite| suite.workloads(device)).filter(kept);
        let most = if device == Device::Cpu { CPU_OPERATIONS } else { u64::MAX };
        let workloads = workloads.map(|workload| self.changes.applied_to(workload).scaled_to(most));
        let (workloads, filter) = (workloads.collect::<Result<Vec<_>>>()?, self.filter.join(","));
        ensure!(
            !workloads.is_empty(),
            Value,
            "--filter is {filter:?}, which no workload of these suites has in its name"
        );
        Ok(workloads)
    }
}

impl Timed {
    fn peer_names(&self, peers: &mut dyn Peers, device: Device) -> Result<Vec<String>> {
        if self.rounds == 0 || self.peers.as_ref().is_some_and(|names| names == &["none"]) {
            return Ok(Vec::new());
        }
        let known = peers.list(device)?;
        let Some(names) = &self.peers else {
            let usual = known.into_iter().filter(|peer| peer.missing.is_none() && !peer.on_request);
            return Ok(usual.map(|peer| peer.name).collect());
        };
        for name in names {
            let choices: Vec<_> = known.iter().map(|peer| peer.name.as_str()).chain(["none"]).collect();
            let (peer, choices) = (known.iter().find(|peer| peer.name == *name), choices.join(", "));
            let hint = if known.is_empty() { " (peers come with the Python package)" } else { "" };
            ensure!(peer.is_some(), Value, "--peers has {name:?}; on {device} these would fit: {choices}{hint}");
            let missing = peer.and_then(|peer| peer.missing.as_deref());
            ensure!(
                missing.is_none(),
                Value,
                "--peers has {name:?}, which is unavailable: {}",
                missing.unwrap_or_default()
            );
        }
        Ok(names.clone())
    }
}

fn print(text: &str) -> Result<u8> {
    let mut output = io::stdout().lock();
    output.write_all(text.as_bytes()).and_then(|()| output.flush()).map(|()| WELL).map_err(|error| {
        let kind = if error.kind() == io::ErrorKind::BrokenPipe { ErrorKind::Interrupted } else { ErrorKind::Value };
        Error::new(kind, format!("the output cannot be written: {error}"))
    })
}

fn race(suites: &[String], choice: &Choice, bench: &Timed, peers: &mut dyn Peers) -> Result<u8> {
    let device = choice.device.unwrap_or_else(Device::best);
    let workloads = choice.workloads(suites, device)?;
    let rig =
        Rig::new(device).map_err(|error| Error::new(ErrorKind::Value, format!("{device} cannot be used: {error}")))?;
    let peer_names = bench.peer_names(peers, device)?;
    let versions = if peer_names.is_empty() { Vec::new() } else { peers.versions()? };
    let mut recorder = bench.out.as_ref().map(|path| Recorder::new(path, &rig, versions)).transpose()?;

    let mut table = Table::new(&rig, &workloads, &peer_names, bench.rounds > 0);
    print(&format!("{}\n\n{}", info::describe(device)?, table.heading()))?;
    let mut race = Race { rig: &rig, peers, peer_names, rounds: bench.rounds.into() };
    for workload in &workloads {
        let entries =
            race.run(workload).map_err(|error| Error::new(error.kind(), format!("{}: {error}", workload.name)))?;
        if let Some(recorder) = &mut recorder {
            entries.iter().try_for_each(|entry| recorder.append(workload, entry))?;
        }
        print(&table.rows(workload, &entries)?)?;
    }
    print(&table.summary())?;
    Ok(if table.failed == 0 { WELL } else { FAILED })
}

/// Runs the command, whose first argument is its own name, and gives its exit status.
pub fn main(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>, peers: &mut dyn Peers) -> u8 {
    let done = match Command::try_parse_from(arguments) {
        Ok(Command::Info) => info::info(peers).and_then(|text| print(&text)),
        Ok(Command::List { device }) => print(&info::list(device.unwrap_or_else(Device::best))),
        Ok(Command::Verify { suites, choice }) => race(&suites, &choice, &Timed::default(), peers),
        Ok(Command::Bench { suites, choice, bench }) => race(&suites, &choice, &bench, peers),
        Ok(Command::Ptx(arguments)) => ptx::ptx(&arguments).and_then(|text| print(&text)),
        Err(usage) => {
            let _ = usage.print();
            Ok(if usage.use_stderr() { BAD_USAGE } else { WELL })
        }
    };
    done.unwrap_or_else(|error| match error.kind() {
        // Whoever read the output has left, and needs no message.
        ErrorKind::Interrupted => FAILED,
        kind => {
            eprintln!("error: {error}");
            if matches!(kind, ErrorKind::Device | ErrorKind::OutOfMemory) { FAILED } else { BAD_USAGE }
        }
    })
}
