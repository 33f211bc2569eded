//! A case's buffers on a backend: inputs that must come back unchanged, and poisoned outputs between guard zones.

use rayon::prelude::*;
use undivided_core::attention::{self, Call, KeyRange, Layout, Offsets, Seed};
use undivided_core::{DType, Result, View};
use undivided_reference::{Memory, encode};

use crate::functions::Functions;
use crate::storage::{POISON, for_each_element};
use crate::{Backend, Case, Fill, Operand, Storage};

/// It has bits in both halves, and an f64 holds it exactly.
const SEED: u64 = 0x0012_3456_789A_BCDE;

struct Buffer {
    name: &'static str,
    address: u64,
    /// Its address counts from the buffer's start.
    view: View,
    /// What the backend holds, as far as is known.
    bytes: Vec<u8>,
    /// Whether the next pass is to write it.
    awaited: bool,
}

pub struct Buffers<'a> {
    pub backend: &'a mut dyn Backend,
    all: Vec<Buffer>,
}

impl<'a> Buffers<'a> {
    pub fn new(backend: &'a mut dyn Backend) -> Self {
        Self { backend, all: Vec::new() }
    }

    /// An input, or without a fill an output.
    pub fn tensor(
        &mut self,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
        storage: Storage,
        fill: Option<&Fill>,
    ) -> Result<View> {
        let (view, length) = storage.lay_out(dtype, shape)?;
        let mut bytes = vec![POISON; length];
        if let Some(fill) = fill {
            for_each_element(&view, &mut bytes, |index, bytes| encode(dtype, fill.at(index), bytes));
        }
        let address = self.backend.upload(&bytes)?;
        self.all.push(Buffer { name, address, view, bytes, awaited: fill.is_none() });
        Ok(view.at(address + view.address))
    }

    pub fn output(&mut self, name: &'static str, like: &View, storage: Storage) -> Result<View> {
        self.tensor(name, like.dtype, like.shape(), storage, None)
    }

    pub fn operand(&mut self, name: &'static str, operand: &Option<Operand>) -> Result<Option<View>> {
        operand.as_ref().map(|given| self.input(name, given)).transpose()
    }

    pub fn input(&mut self, name: &'static str, given: &Operand) -> Result<View> {
        self.tensor(name, given.dtype, &given.shape, given.storage, Some(&given.fill))
    }

    pub fn functions(&mut self, functions: &Option<Functions>) -> Result<Option<attention::Functions>> {
        let Some(functions) = functions else { return Ok(None) };
        functions.placed(|tensor| self.input("a captured tensor", tensor)).map(Some)
    }

    pub fn integers(&mut self, name: &'static str, storage: Storage, list: &[i32]) -> Result<View> {
        let (shape, list) = ([list.len()], list.to_vec());
        self.tensor(name, DType::I32, &shape, storage, Some(&Fill::by(move |[.., at]| list[at].into())))
    }

    fn lengths(&mut self, name: &'static str, case: &Case, lists: &Option<[Vec<i32>; 2]>) -> Result<Option<[View; 2]>> {
        let Some([first, second]) = lists else { return Ok(None) };
        let storage = if matches!(case.storages[0], Storage::Expanded(_)) { Storage::Dense } else { case.storages[0] };
        Ok(Some([self.integers(name, storage, first)?, self.integers(name, storage, second)?]))
    }

    /// Input `which` of q, k, v and the output's gradient, in the caller's order.
    pub fn tokens(&mut self, case: &Case, which: usize) -> Result<View> {
        let of_keys = matches!(which, 1 | 2);
        let (tokens, heads) = if of_keys { (case.keys, case.kv_heads) } else { (case.queries, case.heads) };
        let dim = if which < 2 { case.dim } else { case.value_dim };
        let in_use: Vec<_> = match (&case.offsets, &case.key_range) {
            _ if case.bad_lengths => vec![0..tokens as i32; case.batch],
            (Some(offsets), _) => {
                let offsets = &offsets[usize::from(of_keys)];
                vec![offsets[0]..offsets[offsets.len() - 1]; case.batch]
            }
            (_, Some([starts, ends])) if of_keys => starts.iter().zip(ends).map(|(&start, &end)| start..end).collect(),
            _ => vec![0..tokens as i32; case.batch],
        };
        let swapped = case.layout == Layout::Bhsd && case.offsets.is_none();
        let ordered = move |[batch, first, second, dim]: [usize; 4]| match swapped {
            true => [batch, second, first, dim],
            false => [batch, first, second, dim],
        };
        let values = case.fills[which].clone().except(f64::NAN, move |at| !in_use[at[0]].contains(&(at[1] as i32)));
        let fill = Fill::by(move |index| values.at(ordered(index)));
        let shape = &ordered([case.batch, tokens, heads, dim])[usize::from(case.offsets.is_some())..];
        self.tensor(["q", "k", "v", "grad"][which], case.dtype, shape, case.storages[which], Some(&fill))
    }

    /// Uploads the inputs of the forward pass.
    pub fn call(&mut self, case: &Case) -> Result<Call> {
        let stored_seed = case.stored_seed.then(|| Operand::new(DType::I64, &[1], Fill::all(SEED as f64)));
        Ok(Call {
            layout: case.layout,
            offsets: self.lengths("cu_seqlens", case, &case.offsets)?.map(|[queries, keys]| Offsets { queries, keys }),
            key_range: self.lengths("key_range", case, &case.key_range)?.map(|[start, end]| KeyRange { start, end }),
            scale: case.scale,
            causal: case.causal,
            diagonal: case.diagonal,
            window: case.window,
            softcap: case.softcap,
            alibi: self.operand("alibi", &case.alibi)?,
            sinks: self.operand("sinks", &case.sinks)?,
            mask: self.operand("mask", &case.mask)?,
            bias: self.operand("bias", &case.bias)?,
            functions: self.functions(&case.functions)?,
            block_mask: case
                .blocks
                .map(|it| it.placed(case.scores(), |list| self.input("block_mask", list)))
                .transpose()?,
            dropout: case.dropout,
            allows_8_bits: case.allows_8_bits,
            seed: Some(self.operand("seed", &stored_seed)?.map_or(Seed::Value(SEED), Seed::Stored)),
            ..Call::new(self.tokens(case, 0)?, self.tokens(case, 1)?, self.tokens(case, 2)?)
        })
    }

    /// Fetches every buffer after a pass, and tells of each write outside that pass's outputs.
    pub fn collect(&mut self) -> Result<Vec<String>> {
        let mut faults = Vec::new();
        for buffer in &mut self.all {
            let found = self.backend.download(buffer.address, buffer.bytes.len())?;
            let mut outside = None;
            if std::mem::take(&mut buffer.awaited) {
                let outside = outside.insert(found.clone());
                for_each_element(&buffer.view, outside, |_, bytes| bytes.fill(POISON));
            }
            let compared = outside.as_ref().unwrap_or(&found);
            if *compared != buffer.bytes {
                let first = compared.par_iter().zip(&buffer.bytes).position_first(|(now, before)| now != before);
                let offset = first.unwrap_or_default() as i64 - buffer.view.address as i64;
                let fault = if outside.is_some() { "written outside its elements" } else { "changed" };
                faults.push(format!("{} was {fault}, first at byte {offset} from its start", buffer.name));
            }
            buffer.bytes = found;
        }
        Ok(faults)
    }

    /// A failure, unless the backend has recorded a fault that holds one of `names`, or none where there are no names.
    pub fn wrong_record(&mut self, names: &[&str]) -> Result<Option<String>> {
        Ok(match self.backend.recorded_fault()? {
            None if names.is_empty() => None,
            Some(fault) if names.iter().any(|name| fault.contains(name)) => None,
            recorded => Some(format!("the recorded fault is {recorded:?}; expected one that names any of {names:?}")),
        })
    }

    pub fn memory(&self) -> Memory<'_> {
        self.all.iter().map(|buffer| (buffer.address, buffer.bytes.as_slice())).collect()
    }

    fn place_of(&self, view: &View) -> usize {
        let place = self.all.iter().position(|buffer| buffer.address + buffer.view.address == view.address);
        place.expect("the view is of one of these buffers")
    }

    /// The whole buffer behind `view`.
    pub fn bytes(&self, view: &View) -> &[u8] {
        &self.all[self.place_of(view)].bytes
    }

    /// Where that buffer starts.
    pub fn address(&self, view: &View) -> u64 {
        self.all[self.place_of(view)].address
    }

    /// Lets the next pass change the elements of an input.
    pub fn await_again(&mut self, view: &View) {
        let place = self.place_of(view);
        let buffer = &mut self.all[place];
        for_each_element(&buffer.view, &mut buffer.bytes, |_, bytes| bytes.fill(POISON));
        buffer.awaited = true;
    }
}
