//! Runs one case on one backend.

use std::collections::HashMap;
use std::sync::Arc;

use undivided_core::attention::{Cache, CacheScales, Cached, CachedProblem, Call, Rotary};
use undivided_core::{DType, ErrorKind, Result, View};
use undivided_reference::{CachedRows, Coverage, Expectation, Kv, Output, Reader};

use super::{Case, Fault, Fp8, Tables};
use crate::buffers::Buffers;
use crate::{Backend, Checked, Fill, Operand, Outcome, Storage, Tier};

const STRAY_PAGES: [i32; 3] = [-1, 1 << 30, i32::MIN];

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        self.size()
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let mut run =
            Run { case: self, places: Places::new(self), buffers: Buffers::new(backend), outcome: Outcome::default() };
        match run.passes() {
            Err(error)
                if error.kind() == ErrorKind::Value
                    && self.fault.is_some_and(|fault| error.to_string().contains(fault.name)) => {}
            Err(error) => run.outcome.failures.push(format!("{:?}: {error}", error.kind())),
            Ok(()) => {}
        }
        Ok(run.outcome)
    }
}

/// Where a case's slots lie.
struct Places {
    /// Pages or rows, and the slots in each.
    extents: [usize; 2],
    tables: Tables,
    /// The sequence and the first slot of each page or row in use.
    owners: Arc<HashMap<usize, [usize; 2]>>,
    capacity: usize,
}

impl Places {
    fn new(case: &Case) -> Self {
        let sequences = case.lengths.len();
        let slots = (0..sequences).map(|sequence| case.end(sequence)).max().unwrap_or(0) + case.spare;
        let size = case.page_size.unwrap_or(slots);
        let (width, row_count) = (slots.div_ceil(size.max(1)), sequences + usize::from(case.picks_rows));
        let row = |sequence: usize| if case.picks_rows { sequences - sequence } else { sequence };
        let used = |sequence: usize| case.first_used(sequence) / size.max(1)..case.end(sequence).div_ceil(size.max(1));
        let mut entries: Vec<_> = (0..sequences).flat_map(|at| used(at).map(move |entry| [at, entry])).collect();
        entries.sort_by_key(|[sequence, entry]| (sequence * 7919 + entry * 104_729) % 1009);
        let mut pages = vec![(0..width).map(|entry| STRAY_PAGES[entry % 3]).collect::<Vec<_>>(); row_count];
        let mut owners = HashMap::new();
        for (page, &[sequence, entry]) in (1..).zip(&entries) {
            pages[row(sequence)][entry] = page as i32;
            owners.insert(if case.page_size.is_some() { page } else { row(sequence) }, [sequence, entry * size]);
        }
        let integers = |list: &[usize]| list.iter().map(|&number| number as i32).collect();
        let offsets =
            (0..=sequences).scan(1, |end, at| Some(std::mem::replace(end, *end + case.queries.get(at).unwrap_or(&0))));
        let tables = Tables {
            lengths: integers(&case.lengths),
            rows: (0..sequences).map(|sequence| row(sequence) as i32).collect(),
            starts: integers(case.starts.as_deref().unwrap_or_default()),
            offsets: integers(&offsets.collect::<Vec<_>>()),
            pages,
            positions: width * size + case.queries.iter().max().unwrap_or(&1),
        };
        let count = if case.page_size.is_some() { entries.len() + 1 } else { row_count };
        Self { extents: [count, size], tables, owners: Arc::new(owners), capacity: width * size }
    }
}

struct Run<'a> {
    case: &'a Case,
    places: Places,
    buffers: Buffers<'a>,
    outcome: Outcome,
}

/// `view` with just `count` entries of `axis`, from `first`.
fn narrowed(view: &View, axis: usize, first: usize, count: usize) -> View {
    view.slice(axis, first..first + count).expect("a part of a view is one")
}

impl Run<'_> {
    fn integers(&mut self, name: &'static str, list: &[i32]) -> Result<View> {
        self.buffers.integers(name, self.case.storages[0], list)
    }

    /// q if `which` is 0, and else the new keys or values.
    fn tokens(&mut self, which: usize) -> Result<View> {
        let (case, offsets) = (self.case.clone(), self.places.tables.offsets.clone());
        let (heads, dim) = [(case.heads, case.dim), (case.kv_heads, case.dim), (case.kv_heads, case.value_dim)][which];
        let each = if which == 0 { case.queries.first().copied().unwrap_or(1) } else { case.new };
        let shape = match case.packed {
            true => vec![offsets[offsets.len() - 1] as usize + 1, heads, dim],
            false => vec![case.lengths.len(), each, heads, dim],
        };
        let fill = Fill::by(move |[mut sequence, mut token, head, column]| {
            if case.packed {
                sequence = offsets.partition_point(|&offset| offset as usize <= token).wrapping_sub(1);
                let Some(&first) = offsets.get(sequence).filter(|_| sequence < case.lengths.len()) else {
                    return f64::NAN;
                };
                token -= first as usize;
            }
            case.fills[which].at([sequence, token + if which == 0 { 0 } else { case.lengths[sequence] }, head, column])
        });
        let is_fp8 = which > 0 && self.case.fp8.as_ref().is_some_and(|fp8| fp8.has_fp8_tokens);
        let dtype = if is_fp8 { DType::F8E4M3 } else { self.case.dtype };
        self.buffers.tensor(["q", "new_k", "new_v"][which], dtype, &shape, self.case.storages[0], Some(&fill))
    }

    /// The keys if `which` is 1, and the values if it is 2.
    fn cache(&mut self, which: usize) -> Result<View> {
        let (case, owners, [count, size]) = (self.case.clone(), self.places.owners.clone(), self.places.extents);
        let shape = [count, size, case.kv_heads, if which == 1 { case.dim } else { case.value_dim }];
        let fill = Fill::by(move |[page, place, head, column]| {
            let Some(&[sequence, first]) = owners.get(&page) else { return f64::NAN };
            let is_read = (case.first_used(sequence)..case.lengths[sequence]).contains(&(first + place));
            if is_read { case.fills[which].at([sequence, first + place, head, column]) } else { f64::NAN }
        });
        let dtype = if self.case.fp8.is_some() { DType::F8E4M3 } else { self.case.dtype };
        self.buffers.tensor(["", "k_cache", "v_cache"][which], dtype, &shape, self.case.storages[1], Some(&fill))
    }

    fn call(&mut self, fault: Option<Fault>) -> Result<(Call, Cache)> {
        let (case, mut tables) = (self.case, self.places.tables.clone());
        fault.inspect(|fault| (fault.spoil)(&mut tables));
        let (q, k) = (self.tokens(0)?, self.cache(1)?);
        let v = if case.latent { narrowed(&k, 3, 0, case.value_dim) } else { self.cache(2)? };
        let (alibi, sinks) = (self.buffers.operand("alibi", &case.alibi)?, self.buffers.operand("sinks", &case.sinks)?);
        let Case { scale, causal, window, softcap, batch_invariant, .. } = *case;
        let call = Call { scale, causal, window, softcap, alibi, sinks, ..Call::new(q, k, v) };

        let mut cache = Cache { batch_invariant, ..Cache::new(self.integers("lengths", &tables.lengths)?) };
        cache.rows = case.picks_rows.then(|| self.integers("rows", &tables.rows)).transpose()?;
        cache.starts = case.starts.as_ref().map(|_| self.integers("starts", &tables.starts)).transpose()?;
        cache.query_offsets = case.packed.then(|| self.integers("cu_seqlens_q", &tables.offsets)).transpose()?;
        cache.tree_mask = self.buffers.operand("tree_mask", &case.tree_mask)?;
        cache.new_k = (case.new > 0).then(|| self.tokens(1)).transpose()?;
        cache.new_v = (case.new > 0 && (!case.latent || case.overlaid)).then(|| self.tokens(2)).transpose()?;
        if let Some(Fp8 { scales: [k, v], .. }) = &case.fp8 {
            cache.scales =
                CacheScales { k: self.buffers.operand("k_scale", k)?, v: self.buffers.operand("v_scale", v)? };
        }
        if let Some(size) = case.page_size {
            let shape = [tables.pages.len(), self.places.capacity / size];
            let fill = Fill::by(move |[.., row, entry]| tables.pages[row][entry].into());
            cache.pages = Some(self.buffers.tensor("pages", DType::I32, &shape, case.storages[0], Some(&fill))?);
        }
        if let Some(rotation) = case.rotation {
            let shape = [tables.positions, rotation.pairs];
            let mut table = |name, function: fn(f64) -> f64| {
                let fill = Fill::by(move |[.., position, pair]| function(position as f64 * 0.9f64.powi(pair as i32)));
                self.buffers.tensor(name, rotation.dtype, &shape, case.storages[0], Some(&fill))
            };
            let (cos, sin) = (table("cos", f64::cos)?, table("sin", f64::sin)?);
            cache.rotary = Some(Rotary { cos, sin, interleaved: rotation.interleaved, queries: rotation.queries });
        }
        Ok((call, cache))
    }

    fn run(&mut self, call: &Call, cache: &Cache) -> Result<(CachedProblem, [View; 2])> {
        let problem = CachedProblem::new(call, cache)?;
        let out = self.buffers.output("out", &problem.attention.output_layout(), self.case.storages[2])?;
        let lse = self.buffers.output("lse", &problem.attention.lse_layout()?, Storage::Dense)?;
        if cache.new_k.is_some() {
            [call.k, call.v].iter().for_each(|cache| self.buffers.await_again(cache));
        }
        self.buffers.backend.cached(&Cached::new(problem, &out, Some(&lse))?)?;
        self.outcome.failures.extend(self.buffers.collect()?);
        Ok((problem, [out, lse]))
    }

    fn passes(&mut self) -> Result<()> {
        let (case, (call, cache)) = (self.case, self.call(self.case.fault)?);
        let keep = |view: &View| (self.buffers.address(view), self.buffers.bytes(view).to_vec());
        let before: Vec<_> = [call.k, call.v].iter().filter(|_| case.new > 0).map(keep).collect();
        let (problem, results) = self.run(&call, &cache)?;
        if case.new > 0 {
            self.judge_caches(&problem, &before)?;
        }
        let name = case.fault.filter(|fault| !fault.is_padding).map(|fault| fault.name);
        self.outcome.failures.extend(self.buffers.wrong_record(name.as_slice())?);
        if let Some(fault) = case.fault {
            return self.judge_fault(fault, results);
        }
        let memory = self.buffers.memory();
        let coverage = if case.size() <= Tier::Medium { Coverage::All } else { Coverage::quick(1) };
        for (expected, view) in Expectation::cached(&problem, &memory, coverage)?.tensors.iter().zip(&results) {
            self.outcome.note(expected.judge(view, &memory)?);
        }
        if let Some(known) = case.known {
            let out = problem.attention.in_token_order(&results[0]);
            let reader = memory.reader(&out)?;
            let wrong = rows(&out).flat_map(|row| reader.row(row)).find(|&got| got != known);
            self.outcome
                .failures
                .extend(wrong.map(|got| format!("expected the known value {known} in out, got {got}")));
        }
        if case.batch_invariant {
            let count = case.lengths.len();
            (0..count)
                .step_by(count.div_ceil(4))
                .try_for_each(|sequence| self.run_alone(&call, &cache, sequence, results))?;
        }
        Ok(())
    }

    /// Compares each sequence's rows with those of the sound call.
    fn judge_fault(&mut self, fault: Fault, results: [View; 2]) -> Result<()> {
        let (call, cache) = self.call(None)?;
        let (problem, sound) = self.run(&call, &cache)?;
        let (case, memory) = (self.case, self.buffers.memory());
        for (at, (output, padding)) in [(Output::Out, 0.0), (Output::Lse, f64::NEG_INFINITY)].into_iter().enumerate() {
            let [found, sound] = [results[at], sound[at]].map(|view| output.in_row_order(&problem.attention, &view));
            let readers = [memory.reader(&found)?, memory.reader(&sound)?];
            let wrong = rows(&found).find(|&row @ [batch, token, _]| {
                let later = self.places.tables.offsets.partition_point(|&offset| offset as usize <= token);
                let sequence = if case.packed { later.wrapping_sub(1) } else { batch };
                let is_right = |(got, sound): (f64, f64)| match fault.sequences.contains(&sequence) {
                    true if fault.is_padding => got == padding,
                    true => got.is_nan(),
                    false => got == sound || (got - sound).abs() <= sound.abs().max(1.0) / 64.0,
                };
                sequence < case.lengths.len() && !readers[0].row(row).zip(readers[1].row(row)).all(is_right)
            });
            self.outcome.failures.extend(wrong.map(|row| format!("{output} is wrong at (batch, token, head) {row:?}")));
        }
        Ok(())
    }

    /// Appended slots hold what the reference has, and all others what they held.
    fn judge_caches(&mut self, problem: &CachedProblem, before: &[(u64, Vec<u8>)]) -> Result<()> {
        let (case, memory) = (self.case, self.buffers.memory());
        let before: undivided_reference::Memory = before.iter().map(|(at, bytes)| (*at, bytes.as_slice())).collect();
        let reference = case.fault.is_none().then(|| CachedRows::new(problem, &memory)).transpose()?;
        // A rotation in f32 may round the other way.
        let tolerance = match (case.rotation, case.dtype) {
            (None, _) => 0.0,
            (_, DType::F32) => 1e-6,
            _ => DType::Bf16.epsilon(),
        };
        for (which, cache) in [(Kv::Key, &problem.attention.k), (Kv::Value, &problem.attention.v)] {
            let (now, before) = (memory.reader(cache)?, before.reader(cache)?);
            let wrong = rows(cache).find(|&row @ [page, place, head]| {
                let slot = self.places.owners.get(&page).map(|&[sequence, first]| (sequence, first + place));
                match slot.filter(|&(sequence, slot)| (case.lengths[sequence]..case.end(sequence)).contains(&slot)) {
                    None => !same_bits([&now, &before], [row; 2]),
                    Some((sequence, slot)) => reference.as_ref().is_some_and(|reference| {
                        let mut pairs = now.row(row).zip(reference.slot(which, sequence, slot, head));
                        !pairs.all(|(got, right)| (got - right).abs() <= tolerance * right.abs().max(1.0))
                    }),
                }
            });
            self.outcome
                .failures
                .extend(wrong.map(|row| format!("the {which:?} cache is wrong at (page, slot, head) {row:?}")));
        }
        Ok(())
    }

    /// One sequence as a dense batch of its own. It appends the same keys again.
    fn run_alone(&mut self, call: &Call, cache: &Cache, sequence: usize, together: [View; 2]) -> Result<()> {
        let (case, problem) = (self.case, CachedProblem::new(call, cache)?);
        let (first, queries) = (self.places.tables.offsets[sequence] as usize, case.queries[sequence]);
        let own = |view: View| match case.packed {
            true => narrowed(&problem.attention.in_token_order(&view), 1, first, queries),
            false => narrowed(&view, 0, sequence, 1),
        };
        let entry = |list: View| narrowed(&list, 0, sequence, 1);
        let row = self.places.tables.rows[sequence];
        let [k, v] =
            cache.scales.both().map(|scale| scale.map(|it| if it.shape().len() == 2 { entry(it) } else { it }));
        let cache = Cache {
            lengths: entry(cache.lengths),
            rows: Some(self.integers("rows", &[row])?),
            starts: cache.starts.map(entry),
            new_k: cache.new_k.map(own),
            new_v: cache.new_v.map(own),
            query_offsets: None,
            scales: CacheScales { k, v },
            ..*cache
        };
        let alibi = case.alibi.as_ref().zip(call.alibi);
        let alibi = alibi.map(|(Operand { shape, .. }, slopes)| if shape.len() == 2 { entry(slopes) } else { slopes });
        let (_, alone) = self.run(&Call { q: own(call.q), alibi, ..*call }, &cache)?;
        let by_token = |lse: View| lse.broadcastable::<3>().rearranged([Some(0), Some(2), Some(1), None]);
        let (memory, shift) = (self.buffers.memory(), if case.packed { [0, first] } else { [sequence, 0] });
        let pairs = [[alone[0], problem.attention.in_token_order(&together[0])], [alone[1], together[1]].map(by_token)];
        for [alone, together] in pairs {
            let readers = [&memory.reader(&alone)?, &memory.reader(&together)?];
            if !rows(&alone).all(|row| same_bits(readers, [row, [shift[0], shift[1] + row[1], row[2]]])) {
                self.outcome.failures.push(format!("sequence {sequence} has other bits when it is alone"));
            }
        }
        Ok(())
    }
}

fn rows(view: &View) -> impl Iterator<Item = [usize; 3]> + use<> {
    let [first, second, third] = [0, 1, 2].map(|axis| view.shape()[axis]);
    (0..first * second * third).map(move |at| [at / third / second, at / third % second, at % third])
}

fn same_bits([one, other]: [&Reader; 2], rows: [[usize; 3]; 2]) -> bool {
    one.row(rows[0]).map(f64::to_bits).eq(other.row(rows[1]).map(f64::to_bits))
}
