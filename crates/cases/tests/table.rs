//! The table against a stand-in path that writes the reference's own values: the known values check the reference,
//! and planted faults check the checks.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU8, Ordering};

use undivided_cases::{Backend, Case, HostMemory, Tier, check, indices, run, table};
use undivided_core::attention::{Backward, Forward, mask_blocks};
use undivided_core::{DType, Error, ErrorKind, Result, View};
use undivided_reference::{Coverage, Expectation, Output, Upstream, encode};

type Fault = fn(&mut HostMemory, &Forward) -> Result<()>;

struct Oracle {
    memory: HostMemory,
    /// Runs after each forward pass.
    fault: Fault,
}

fn oracle(fault: Fault) -> Oracle {
    Oracle { memory: HostMemory::default(), fault }
}

fn set(memory: &mut HostMemory, view: &View, index: [usize; 4], value: f64) -> Result<()> {
    memory.bytes_mut(view.address_of(&index), view.dtype.bytes()).map(|bytes| encode(view.dtype, value, bytes))
}

impl Oracle {
    fn write(&mut self, expectation: &Expectation, views: impl IntoIterator<Item = View>) -> Result<()> {
        expectation.tensors.iter().zip(views).try_for_each(|(expected, view)| {
            indices(&view).try_for_each(|index| set(&mut self.memory, &view, index, expected.value(index).unwrap()))
        })
    }
}

impl Backend for Oracle {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        Ok(self.memory.upload(bytes))
    }

    fn download(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.memory.download(address, length)
    }

    fn forward(&mut self, pass: &Forward) -> Result<()> {
        let problem = &pass.problem;
        let expectation = Expectation::forward(problem, &self.memory.contents(), Coverage::All)?;
        let (layout, output) = (problem.lse_layout()?, expectation.tensors[1].output);
        let lse = pass.lse.map(|address| output.in_row_order(problem, &layout.at(address)));
        self.write(&expectation, [pass.out].into_iter().chain(lse))?;
        (self.fault)(&mut self.memory, pass)
    }

    fn backward(&mut self, pass @ Backward { problem, views, .. }: &Backward) -> Result<()> {
        let (dbias, dsinks) = (views.dbias.is_some(), views.dsinks.is_some());
        let upstream =
            Upstream { grad: problem.in_callers_order(&views.grad), grad_lse: views.grad_lse, dbias, dsinks };
        let expectation =
            Expectation::with_captured(problem, &upstream, Some(pass), &self.memory.contents(), Coverage::All)?;
        let dsinks = views.dsinks.map(|view| view.rearranged([None, None, Some(0), None]));
        let captured = pass.captured_gradients().map(|(at, view)| Output::Dcaptured(at).in_row_order(problem, &view));
        let others = views.dbias.into_iter().chain(dsinks).chain(captured);
        self.write(&expectation, [views.dq, views.dk, views.dv].into_iter().chain(others))
    }

    fn prepare_mask(&mut self, mask: &View, prepared: &View) -> Result<()> {
        use mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
        let mask = mask_blocks::collapsed(mask)?;
        let table = mask_blocks::Prepared::new(prepared, mask.shape())?.table;
        self.memory.bytes_mut(prepared.address, prepared.dense_bytes())?.fill(0);
        for index @ [batch, head, query, key] in indices(&mask) {
            let seen = self.memory.bytes_mut(mask.address_of(&index), 1)?[0] != 0;
            let entry = table.address_of(&[batch, head, query / BLOCK, key / BLOCK]);
            self.memory.bytes_mut(entry, 1)?[0] |= if seen { SOME_SEEN } else { SOME_HIDDEN };
        }
        Ok(())
    }
}

#[test]
fn the_reference_gives_the_known_values() {
    run("reference", &table(Tier::Tiny), || oracle(|_, _| Ok(()))).assert_passed();
}

#[test]
fn names_are_unique_and_every_tier_has_cases() {
    let cases = table(Tier::Large);
    let mut names = HashSet::new();
    cases.iter().for_each(|case| assert!(names.insert(&case.name), "{} is there twice", case.name));
    for tier in [Tier::Tiny, Tier::Medium, Tier::Large] {
        let count = cases.iter().filter(|case| case.tier() == tier).count();
        println!("{tier:?}: {count}");
        assert!(count > 0);
    }
}

fn unsupported(_: &mut HostMemory, _: &Forward) -> Result<()> {
    Err(Error::new(ErrorKind::Unsupported, "not here"))
}

#[test]
fn planted_faults_are_named() {
    static CALLS: AtomicU8 = AtomicU8::new(0);
    let faults: [(Fault, &str); 7] = [
        (|memory, pass| set(memory, &pass.out, [0, 7, 1, 3], 9.0), "out at batch 0, token 7, head 1, dim 3 is 9"),
        (|memory, pass| memory.bytes_mut(pass.out.address, 2).map(|bytes| bytes.fill(0xFF)), "is NaN"),
        (|memory, pass| memory.bytes_mut(pass.lse.unwrap(), 4).map(|bytes| bytes.fill(0)), "lse at batch 0, token 0"),
        (|memory, pass| set(memory, &pass.out, [0, 20, 0, 0], 0.0), "out was written outside its elements"),
        (|memory, pass| set(memory, &pass.problem.k, [0, 0, 0, 1], 0.0), "k was changed, first at byte 2"),
        (
            |memory, pass| {
                memory.bytes_mut(pass.lse.unwrap(), 1).map(|bytes| bytes[0] = CALLS.fetch_add(1, Ordering::Relaxed))
            },
            "lse has other bits",
        ),
        (unsupported, "Unsupported: not here"),
    ];
    let case = Case { repeats: 1, ..Case::new("fault", [1, 20, 2, 16]) };
    for (fault, message) in faults {
        let failures = check(&case, &mut oracle(fault)).failures;
        assert!(failures.iter().any(|failure| failure.contains(message)), "{message:?} is not in {failures:?}");
    }
}

#[test]
fn a_run_tells_of_every_failure() {
    let cases = [DType::F16, DType::Bf16, DType::F32].map(|dtype| Case::new("fault", [1, 4, 1, 8]).typed(dtype));
    let report = run("refusing", &cases, || oracle(unsupported)).to_string();
    assert!(report.contains("0 passed, 3 failed"), "{report}");
    assert!(report.contains("forward: Unsupported: not here"), "{report}");
    assert_eq!(run("panicking", &cases, || oracle(|_, _| panic!("planted"))).failed().count(), 3);
}
