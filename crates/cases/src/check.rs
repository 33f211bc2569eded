//! Runs one case on one backend.

use rayon::prelude::*;
use undivided_core::attention::{Backward, BackwardViews, Call, Forward, Problem, Saved, mask_blocks};
use undivided_core::{DType, Error, ErrorKind, Result, View};
use undivided_reference::{Coverage, Expectation, Finding, Output, Upstream, rounded};

use crate::buffers::Buffers;
use crate::storage::unflatten;
use crate::{Backend, Backprop, Case, Checked, Fill, Storage, Tier};

/// Cases run side by side, so this is about a second of one core, and the same rows on every machine.
const LARGE_COVERAGE: Coverage = Coverage::Sampled { seed: 1, budget: 2_000_000_000 };

const LENGTHS: &[&str] = &["cu_seqlens", "key_range"];

/// What came of one case.
#[derive(Debug, Default)]
pub struct Outcome {
    pub failures: Vec<String>,

    /// The largest share of its allowance that an error took.
    pub allowance_used: f64,
    pub rms_ratio: f64,
}

impl Outcome {
    pub(crate) fn note(&mut self, finding: Finding) {
        self.allowance_used = self.allowance_used.max(finding.allowance_used);
        self.rms_ratio = self.rms_ratio.max(finding.rms_ratio.unwrap_or_default());
        self.failures.extend(finding.failure);
    }
}

pub fn check(case: &Case, backend: &mut dyn Backend) -> Outcome {
    let mut run = Run { case, buffers: Buffers::new(backend), outcome: Outcome::default(), pass: "forward" };
    if let Err(error) = run.passes() {
        run.stopped_by(&error);
    }
    run.outcome
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        self.tier()
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        Ok(check(self, backend))
    }
}

type Results = Vec<(Output, View)>;

struct Run<'a> {
    case: &'a Case,
    buffers: Buffers<'a>,
    outcome: Outcome,
    pass: &'static str,
}

impl Run<'_> {
    fn stopped_by(&mut self, error: &Error) {
        let names_lengths = LENGTHS.iter().any(|name| error.to_string().contains(name));
        match error.kind() {
            ErrorKind::Value if self.case.bad_lengths && names_lengths => {}
            kind => self.outcome.failures.push(format!("{}: {kind:?}: {error}", self.pass)),
        }
    }

    fn passes(&mut self) -> Result<()> {
        let (case, mut call) = (self.case, self.buffers.call(self.case)?);

        if let Some(mask) = call.mask.filter(|_| case.prepared) {
            (call.mask, call.prepared_mask) = (Some(mask_blocks::collapsed(&mask)?), Some(self.prepare(&mask)?));
        }
        let problem = Problem::new(&call)?;
        let coverage = if case.tier() <= Tier::Medium { Coverage::All } else { LARGE_COVERAGE };

        let (results, saved) = self.forward(&problem)?;
        self.outcome.failures.extend(self.buffers.wrong_record(if case.bad_lengths { LENGTHS } else { &[] })?);
        self.judge_literals(&problem, &results)?;
        if !case.bad_lengths {
            self.judge(&Expectation::forward(&problem, &self.buffers.memory(), coverage)?, &results)?;
        }
        for _ in 0..case.repeats {
            let (again, _) = self.forward(&problem)?;
            self.compare_bits(&results, &again);
        }
        let Some(saved) = saved else { return Ok(()) };

        self.pass = "backward";
        let rows = problem.lse_layout()?;
        let grad_lse =
            |fill| self.buffers.tensor("grad_lse", DType::F32, rows.shape(), case.result_storage, Some(fill));
        let upstream = Upstream {
            grad_lse: case.grad_lse.as_ref().map(grad_lse).transpose()?,
            grad: self.buffers.tokens(case, 3)?,
            dbias: case.extra_gradients && call.bias.is_some(),
            dsinks: case.extra_gradients && call.sinks.is_some(),
        };
        let backward = |run: &mut Self| run.backward(&call, &upstream, results[0].1, saved);
        let (gradients, pass) = backward(self)?;
        self.judge_literals(&problem, &gradients)?;
        if !case.bad_lengths {
            let expectation =
                Expectation::with_captured(&problem, &upstream, Some(&pass), &self.buffers.memory(), coverage)?;
            self.judge(&expectation, &gradients)?;
        }
        for _ in 0..case.repeats {
            let (again, _) = backward(self)?;
            self.compare_bits(&gradients, &again);
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        self.buffers.collect().map(|faults| self.outcome.failures.extend(faults))
    }

    fn prepare(&mut self, mask: &View) -> Result<View> {
        use mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
        let prepared = self.buffers.output("the prepared mask", &mask_blocks::prepared_for(mask)?, Storage::Dense)?;
        self.buffers.backend.prepare_mask(mask, &prepared)?;
        self.collect()?;
        let (memory, mask) = (self.buffers.memory(), mask_blocks::collapsed(mask)?);
        // The passes judge the bits: the reference reads the mask itself.
        let table = mask_blocks::Prepared::new(&prepared, mask.shape())?.table;
        let (values, entries) = (memory.reader(&mask)?, memory.reader(&table)?);
        let within = |axis: usize, block: usize| block * BLOCK..mask.shape()[axis].min((block + 1) * BLOCK);
        let wrong = par_indices(&table).find_map_first(|index @ [batch, head, rows, columns]| {
            let pairs = within(2, rows).flat_map(|query| within(3, columns).map(move |key| [batch, head, query, key]));
            let bits = pairs.map(|pair| if values.get(&pair) == 0.0 { SOME_HIDDEN } else { SOME_SEEN });
            let (got, right) = (entries.get(&index) as u8, bits.fold(0, |all, bit| all | bit));
            (got != right).then(|| format!("expected {right} at {index:?} of the mask's table, got {got}"))
        });
        self.outcome.failures.extend(wrong);
        Ok(prepared)
    }

    fn forward(&mut self, problem: &Problem) -> Result<(Results, Option<Saved>)> {
        let (case, buffers) = (self.case, &mut self.buffers);
        let out = buffers.output("out", &problem.output_layout(), case.result_storage)?;
        let mut optional =
            |name, like: View, wanted: bool| wanted.then(|| buffers.output(name, &like, Storage::Dense)).transpose();
        let lse = optional("lse", problem.lse_layout()?, case.lse || case.backprop == Backprop::FromLse)?;
        let statistics =
            optional("statistics", problem.statistics_layout()?, case.backprop == Backprop::FromStatistics)?;
        buffers.backend.forward(&Forward::new(*problem, &out, lse.as_ref(), statistics.as_ref())?)?;
        self.collect()?;
        let saved = statistics.map(Saved::Statistics).or(lse.filter(|_| case.backprop != Backprop::No).map(Saved::Lse));
        Ok(([(Output::Out, out)].into_iter().chain(lse.map(|lse| (Output::Lse, lse))).collect(), saved))
    }

    fn backward(&mut self, call: &Call, upstream: &Upstream, out: View, saved: Saved) -> Result<(Results, Backward)> {
        let (case, buffers, problem) = (self.case, &mut self.buffers, Problem::new(call)?);
        let mut gradient = |name, like: &View| buffers.output(name, like, case.result_storage);
        let views = BackwardViews {
            grad: upstream.grad,
            out,
            saved,
            grad_lse: upstream.grad_lse,
            dq: gradient("dq", &call.q)?,
            dk: gradient("dk", &call.k)?,
            dv: gradient("dv", &call.v)?,
            dbias: call.bias.filter(|_| upstream.dbias).map(|bias| gradient("dbias", &bias)).transpose()?,
            dsinks: call.sinks.filter(|_| upstream.dsinks).map(|sinks| gradient("dsinks", &sinks)).transpose()?,
        };
        let learned: Vec<_> = call.functions.iter().flat_map(|functions| functions.learned()).collect();
        let dcaptured =
            |&tensor: &usize| buffers.output("dcaptured", &problem.captured_gradient_layout(tensor)?, Storage::Dense);
        let dcaptured = learned.iter().map(dcaptured).collect::<Result<Vec<_>>>()?;
        let mut pass = Backward::new(problem, &views, case.deterministic)?;
        pass.add_captured_gradients(&dcaptured)?;
        buffers.backend.backward(&pass)?;
        self.collect()?;
        let mut results = vec![(Output::Dq, views.dq), (Output::Dk, views.dk), (Output::Dv, views.dv)];
        results.extend(views.dbias.map(|view| (Output::Dbias, view)));
        results.extend(views.dsinks.map(|view| (Output::Dsinks, view)));
        results.extend(learned.into_iter().map(Output::Dcaptured).zip(dcaptured));
        Ok((results, pass))
    }

    fn judge(&mut self, expectation: &Expectation, results: &Results) -> Result<()> {
        let (memory, outcome) = (self.buffers.memory(), &mut self.outcome);
        for (expected, (output, view)) in expectation.tensors.iter().zip(results) {
            assert_eq!(expected.output, *output);
            outcome.note(expected.judge(view, &memory)?);
        }
        Ok(())
    }

    fn judge_literals(&mut self, problem: &Problem, results: &Results) -> Result<()> {
        let (memory, outcome) = (self.buffers.memory(), &mut self.outcome);
        for (output, view) in results {
            for (_, literal) in self.case.literals.iter().filter(|(of, _)| of == output) {
                let view = output.in_row_order(problem, view);
                let reader = memory.reader(&view)?;
                let wrong = first_difference(&view, literal, |index| reader.get(&index));
                outcome.failures.extend(wrong.map(|(index, got, right)| {
                    format!("expected the known value {right} in {output} at {}, got {got}", output.place(index))
                }));
            }
        }
        Ok(())
    }

    fn compare_bits(&mut self, first: &Results, again: &Results) {
        for ((output, first), (_, again)) in first.iter().zip(again) {
            if self.buffers.bytes(first) != self.buffers.bytes(again) {
                self.outcome.failures.push(format!("{output} has other bits when the pass is repeated"));
            }
        }
    }
}

fn par_indices(view: &View) -> impl IndexedParallelIterator<Item = [usize; 4]> {
    (0..view.elements()).into_par_iter().with_min_len(1 << 12).map(unflatten(view))
}

/// Known values get a flat tolerance, so that they hold even where plain attention is far off.
fn first_difference(
    view: &View,
    literal: &Fill,
    got: impl Fn([usize; 4]) -> f64 + Sync,
) -> Option<([usize; 4], f64, f64)> {
    let tolerance = if view.dtype == DType::F32 { 1e-5 } else { DType::Bf16.epsilon() };
    par_indices(view).find_map_first(|index| {
        let (got, right) = (got(index), rounded(view.dtype, literal.at(index)));
        let close = right.is_finite() && (got - right).abs() <= tolerance * right.abs().max(0.125);
        (!(close || got == right || (got.is_nan() && right.is_nan()))).then_some((index, got, right))
    })
}
