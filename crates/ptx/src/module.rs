//! The kernel that is being built on this thread, and its final text.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use crate::launch::Kernel;
use crate::{Parameter, SharedMemory};

/// The oldest GPUs that can run a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Compute capability 8.0 and later.
    Ampere,
    /// Compute capability 9.0 alone.
    Hopper,
}

struct Statement {
    text: String,
    /// The register that it writes, if it does nothing else.
    defines: Option<u32>,
}

#[derive(Default)]
struct Module {
    is_hopper: bool,
    parameters: Vec<String>,
    optional_parameters: BTreeMap<[usize; 2], Vec<String>>,
    directives: String,
    resident_blocks: Option<usize>,
    statements: Vec<Statement>,
    /// Registers of all types, and labels, share one count.
    names: u32,
}

thread_local! {
    static MODULE: RefCell<Module> = RefCell::default();
}

pub(crate) fn new_name() -> u32 {
    MODULE.with_borrow_mut(|module| {
        module.names += 1;
        module.names - 1
    })
}

/// Whether the kernel may use instructions that Ampere lacks.
pub(crate) fn is_hopper() -> bool {
    MODULE.with_borrow(|module| module.is_hopper)
}

pub(crate) fn push(text: String, defines: Option<u32>) {
    MODULE.with_borrow_mut(|module| module.statements.push(Statement { text, defines }));
}

/// Runs `body` with volatile global loads, which may come before `griddep_wait` and leave nothing stale in L1. They are
/// for prefetching: no result may depend on them.
pub fn speculative_loads(body: impl FnOnce()) {
    let first = MODULE.with_borrow(|module| module.statements.len());
    body();
    MODULE.with_borrow_mut(|module| {
        for Statement { text, .. } in &mut module.statements[first..] {
            *text = text.replace("ld.global.", "ld.global.cv.");
        }
    });
}

pub(crate) fn declare_parameter(declaration: String) {
    MODULE.with_borrow_mut(|module| module.parameters.push(declaration));
}

/// Reads a parameter that only some variants of a kernel have. Such parameters follow the kernel's own, in the order of
/// their `place`s, and a launch gives exactly those that the kernel reads.
pub fn optional_parameter<P: Parameter>(place: [usize; 2]) -> P::InKernel {
    let count = MODULE.with_borrow(|module| module.parameters.len());
    let parameter = P::declare(&format!("_optional_{}_{}", place[0], place[1]));
    MODULE.with_borrow_mut(|module| module.optional_parameters.insert(place, module.parameters.split_off(count)));
    parameter
}

pub(crate) fn declare_directive(directive: String) {
    MODULE.with_borrow_mut(|module| module.directives.extend([&directive, " "]));
}

/// Limits the registers of the kernel that is being built, as the second argument of `__launch_bounds__` does.
pub fn min_blocks_per_sm(blocks: usize) {
    MODULE.with_borrow_mut(|module| module.resident_blocks = Some(blocks));
}

/// Appends a statement that has an effect.
macro_rules! emit {
    ($($text:tt)*) => { $crate::module::push(format!($($text)*), None) };
}
pub(crate) use emit;

/// Runs `body` and returns the kernel that it emits. `A` holds its arguments.
pub fn build<A: Parameter>(
    name: &str,
    target: Target,
    threads: usize,
    body: impl FnOnce(&A::InKernel, &mut SharedMemory),
) -> Kernel {
    MODULE.set(Module { is_hopper: target == Target::Hopper, ..Module::default() });
    let mut shared = SharedMemory::new();
    body(&A::declare(""), &mut shared);
    let Module { mut parameters, optional_parameters, directives, resident_blocks, statements, names, .. } =
        MODULE.take();
    parameters.extend(optional_parameters.into_values().flatten());
    let blocks = resident_blocks.unwrap_or(1);
    let architecture = match target {
        Target::Ampere => "sm_80",
        Target::Hopper => "sm_90a",
    };
    // Without a bound on threads and blocks, ptxas ignores `setmaxnreg`.
    let mut text = format!(
        ".version 8.4\n.target {architecture}\n.address_size 64\n.extern .shared .align 1024 .b8 shared[];\n\
         .entry {name}(\n  {}\n) .maxntid {threads} .minnctapersm {blocks} {directives}{{\n  .reg .b32 %r<{names}>;\n  \
         .reg .b64 %d<{names}>;\n  .reg .f32 %f<{names}>;\n  .reg .pred %p<{names}>;\n",
        parameters.join(",\n  ")
    );
    if statements.iter().any(|statement| statement.text.contains("%h")) {
        let _ = writeln!(text, "  .reg .b16 %h<{names}>;");
    }
    for statement in without_dead_values(statements) {
        let indent = if statement.ends_with(':') { "" } else { "  " };
        let _ = writeln!(text, "{indent}{statement}");
    }
    text += "  ret;\n}\n";
    Kernel { name: name.to_owned(), text, threads: threads as u32, shared_bytes: shared.used() as u32 }
}

/// Drops values that nothing reads. A value is defined before its uses, so one backward pass finds them all.
fn without_dead_values(statements: Vec<Statement>) -> impl Iterator<Item = String> {
    let register = |rest: &str| rest.get(1..)?.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    let (mut read, mut kept) = (HashSet::new(), Vec::new());
    for Statement { text, defines } in statements.into_iter().rev() {
        if defines.is_none_or(|name| read.contains(&name)) {
            read.extend(text.split('%').skip(1).filter_map(register));
            kept.push(text);
        }
    }
    kept.into_iter().rev()
}
