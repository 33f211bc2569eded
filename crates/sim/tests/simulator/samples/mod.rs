//! Small kernels for each family of instructions. Each has a result that is known without the simulator, and gives
//! the same on a real GPU.

mod copies;
mod fp8;
mod mma;
mod scalars;
mod warps;

use undivided_ptx::launch::{Address, Argument, Kernel, Launch, Plan, TensorMap};
use undivided_sim::{Result, Settings, Simulator};

pub const SHARED_BYTES: u32 = 32 << 10;

/// A kernel with an input, an output that starts as zeros, and perhaps a tensor map of either.
#[derive(Clone, Default)]
pub struct Sample {
    pub name: String,
    pub body: String,
    pub threads: u32,
    pub blocks: u32,
    pub input: Vec<u8>,
    pub output_words: usize,
    /// Its address is an offset into the input, or into the output if `maps_output`.
    pub map: Option<TensorMap>,
    pub maps_output: bool,
    /// The first words of the output.
    pub expected: Vec<u32>,
    /// If the words are floats, the relative error that they may have. Any NaN then stands for any other.
    pub tolerance: Option<f32>,
}

impl Sample {
    /// One block, whose output is as long as `expected`.
    pub fn new(name: &str, threads: u32, body: &str, expected: Vec<u32>) -> Self {
        let (name, body, output_words) = (name.into(), body.into(), expected.len());
        Self { name, body, threads, blocks: 1, output_words, expected, ..Self::default() }
    }

    /// Whether it has an instruction that came with Hopper.
    pub fn needs_hopper(&self) -> bool {
        let names =
            ["wgmma", ".bulk", "try_wait", "expect_tx", "elect", "stmatrix", "fence.proxy", "setmaxnreg", "griddep"];
        self.body.contains("e4m3") || names.iter().any(|name| self.body.contains(name))
    }

    pub fn kernel(&self) -> Kernel {
        let Self { body, threads, .. } = self;
        let target = if self.needs_hopper() { "sm_90a" } else { "sm_80" };
        let (parameter, handle) = match self.map {
            Some(_) => (", .param .align 64 .b8 map[128]", "mov.u64 %map, map; cvta.param.u64 %map, %map;"),
            None => ("", ""),
        };
        let text = format!(
            ".version 8.4\n.target {target}\n.address_size 64\n.extern .shared .align 1024 .b8 shared[];
            .entry sample(.param .u64 input, .param .u64 output, .param .u64 flags{parameter})
            .maxntid {threads} .minnctapersm 1 {{
            .reg .b32 %thread, %warp, %block, %shared, %a, %b, %c, %x;
            .reg .b64 %input, %output, %flags, %map, %place, %A, %B, %C, %X;
            .reg .pred %first, %p, %q;
            .reg .b16 %h<2>; .reg .b32 %r<20>; .reg .f32 %f<128>;
            ld.param.u64 %input, [input]; ld.param.u64 %output, [output]; ld.param.u64 %flags, [flags]; {handle}
            mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %shared, shared;
            shr.u32 %warp, %thread, 5; setp.eq.u32 %first, %thread, 0;
            {body}
            ret;\n}}\n"
        );
        Kernel { name: "sample".into(), text, threads: *threads, shared_bytes: SHARED_BYTES }
    }

    pub fn plan(&self, input: u64, output: u64) -> Plan<Kernel> {
        let mut arguments =
            [Address::Absolute(input), Address::Absolute(output), Address::Flags(0)].map(Argument::Pointer).to_vec();
        let base = if self.maps_output { output } else { input } as i64;
        arguments.extend(
            self.map.map(|map| Argument::TensorMap(TensorMap { address: map.address.offset(base), ..map }.into())),
        );
        let launch = Launch { kernel: self.kernel(), blocks: self.blocks, arguments, pdl: false };
        Plan { launches: vec![launch], scratch_bytes: 0, uses_flags: true }
    }

    pub fn simulate(&self, settings: Settings) -> Result<Vec<u32>> {
        let mut simulator = Simulator::new(settings);
        let input = simulator.memory.allocate("input", self.input.clone());
        let output = simulator.memory.allocate("output", vec![0; 4 * self.output_words]);
        simulator.run(&self.plan(input, output), Kernel::clone)?;
        Ok(words(simulator.memory.contents(output)))
    }

    /// Says where `found` differs from `wanted`, as far as that goes.
    pub fn difference(&self, found: &[u32], wanted: &[u32]) -> Option<String> {
        let close = |found: f32, wanted: f32, tolerance: f32| {
            (found.is_nan() && wanted.is_nan()) || (found - wanted).abs() < tolerance * wanted.abs().max(1e-30)
        };
        let differs = |&index: &usize| {
            let [found, wanted] = [found[index], wanted[index]];
            found != wanted
                && !self.tolerance.is_some_and(|most| close(f32::from_bits(found), f32::from_bits(wanted), most))
        };
        let wrong: Vec<usize> = (0..wanted.len()).filter(differs).collect();
        let first: Vec<String> = wrong
            .iter()
            .take(6)
            .map(|&word| format!("word {word} is {:#x}, not {:#x}", found[word], wanted[word]))
            .collect();
        (!wrong.is_empty()).then(|| format!("{}: {} words differ: {}", self.name, wrong.len(), first.join("; ")))
    }
}

pub fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// Where the byte at `offset` of a tile goes, if the tile's rows are `row_bytes` long and swizzled.
fn swizzled(offset: usize, row_bytes: usize) -> usize {
    let (chunk, chunks) = (offset / 16, row_bytes / 16);
    (chunk ^ (chunk / 8 % chunks)) * 16 + offset % 16
}

/// The block runs `step` for each word of `bytes`, with `%a` at it in shared memory and `%place` at it in `global`.
fn each_word(global: &str, bytes: usize, step: &str) -> String {
    format!(
        "shl.b32 %b, %thread, 2; mov.u32 %c, %ntid.x;
        NEXT_{global}: setp.ge.u32 %p, %b, {bytes}; @%p bra DONE_{global};
        add.s32 %a, %shared, %b; mad.wide.u32 %place, %b, 1, %{global};
        {step}
        mad.lo.s32 %b, %c, 4, %b; bra NEXT_{global};
        DONE_{global}:\n"
    )
}

/// Copies the start of the input to shared memory.
fn copy_to_shared(bytes: usize) -> String {
    each_word("input", bytes, "ld.global.nc.b32 %x, [%place]; st.shared.b32 [%a], %x;")
}

/// The same, then fenced and synchronized for TMA and wgmma.
pub fn fill_shared(bytes: usize) -> String {
    copy_to_shared(bytes) + "fence.proxy.async.shared::cta; bar.sync 0;\n"
}

/// Copies the start of shared memory to the output.
pub fn dump_shared(bytes: usize) -> String {
    each_word("output", bytes, "ld.shared.b32 %x, [%a]; st.global.b32 [%place], %x;")
}

pub fn all() -> Vec<Sample> {
    [scalars::samples(), warps::samples(), mma::samples(), fp8::samples(), copies::samples()].concat()
}

#[test]
fn samples_give_their_known_results() {
    let mut failures = Vec::new();
    for (sample, seed) in all().iter().flat_map(|sample| (0..3).map(move |seed| (sample, seed))) {
        assert!(!sample.expected.is_empty(), "{} expects nothing", sample.name);
        failures.extend(match sample.simulate(Settings { seed, ..Settings::default() }) {
            Ok(found) => sample.difference(&found, &sample.expected),
            Err(report) => Some(format!("{}: {report}", sample.name)),
        });
    }
    failures.dedup();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// The simulator takes any instruction for any target, so only ptxas shows that these can run before Hopper.
#[test]
fn the_other_samples_assemble_for_ampere() {
    let Ok(ptxas) = std::env::var("PTXAS") else { return eprintln!("SKIPPED: PTXAS names no assembler") };
    for sample in all().iter().filter(|sample| !sample.needs_hopper()) {
        let arguments = ["-arch", "sm_80", "-o", "/dev/null", "--input-as-string", &sample.kernel().text];
        let output = std::process::Command::new(&ptxas).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}: {}", sample.name, String::from_utf8_lossy(&output.stderr));
    }
}
