//! Causal attention over a KV cache, as one of the lab's operations.

mod read;
mod suite;

use std::rc::Rc;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use undivided::{DType, Result, raw};
use undivided_core::View;
use undivided_core::attention::{Cache, CacheScales, CachedProblem, Causal};
use undivided_reference::Expectation;

use crate::device::BenchDevice;
use crate::inputs::{Distribution, Input, Inputs, cu_seqlens};
use crate::operation::{Call, Check, Kind, OURS, Operation, Override, Rate, Work};

pub const KIND: Kind = Kind { name: "decode", suites: &[suite::SUITE, suite::FP8_SUITE], read: read::read };

const INVARIANT: &str = "undivided-invariant";
/// A record omits a longer list of equal lengths, which would make its line too long to read back.
const MAX_LISTED: usize = 1 << 16;

#[derive(Clone, Debug)]
pub struct Decode {
    dtype: DType,
    /// Whether the caches are FP8, with a scale for each head. They are judged by exact arithmetic on what they hold.
    fp8: bool,
    /// Each sequence's queries, packed unless all have as many, and its keys, including the queries' own.
    queries: Vec<usize>,
    keys: Vec<usize>,
    heads: usize,
    kv_heads: usize,
    dim: usize,
    value_dim: usize,
    /// MLA: the values are the keys' first columns.
    latent: bool,
    /// The pages are shuffled.
    page_size: Option<usize>,
    /// Whether the batch-invariant mode gets a row too.
    invariant: bool,
}

impl Decode {
    fn is_packed(&self) -> bool {
        self.queries.iter().any(|&count| count != self.queries[0])
    }

    fn longest(&self) -> usize {
        self.keys.iter().copied().max().unwrap_or(0)
    }

    /// The layout of q or of the output.
    fn tokens(&self, name: &str, dim: usize) -> Result<View> {
        let shape = match self.is_packed() {
            true => vec![self.queries.iter().sum(), self.heads, dim],
            false => vec![self.queries.len(), self.queries[0], self.heads, dim],
        };
        View::contiguous(name, 0, self.dtype, &shape)
    }

    fn page_count(&self, size: usize) -> usize {
        self.keys.iter().map(|keys| keys.div_ceil(size)).sum()
    }

    fn cache(&self, name: &str, dim: usize) -> Result<View> {
        let [count, size] =
            self.page_size.map_or([self.keys.len(), self.longest()], |size| [self.page_count(size), size]);
        View::contiguous(name, 0, self.cache_type(), &[count, size, self.kv_heads, dim])
    }

    fn cache_type(&self) -> DType {
        if self.fp8 { DType::F8E4M3 } else { self.dtype }
    }

    /// They differ by head, and are no powers of 2.
    fn scales(&self, name: &'static str, first: f32) -> Result<Input> {
        let (heads, scale) = (self.kv_heads, move |head: usize| first + 0.05 * (head % 8) as f32);
        let layout = View::contiguous(name, 0, DType::F32, &[heads])?;
        Ok(Input::given(name, layout, move || (0..heads).flat_map(|head| scale(head).to_ne_bytes()).collect()))
    }

    fn page_table(&self, size: usize) -> Vec<u8> {
        let mut free: Vec<i32> = (0..self.page_count(size) as i32).collect();
        free.shuffle(&mut SmallRng::seed_from_u64(0));
        let entries = self.keys.iter().flat_map(|&keys| (0..self.longest()).step_by(size).map(move |slot| slot < keys));
        entries.flat_map(|is_used| free.pop_if(|_| is_used).unwrap_or(-1).to_ne_bytes()).collect()
    }

    fn arguments(&self, inputs: &Inputs, set: usize, batch_invariant: bool) -> Result<(raw::Call, Cache)> {
        let k = inputs.view("k", set)?;
        let columns = || View::new("v", k.address, k.dtype, self.cache("v", self.value_dim)?.shape(), k.strides());
        let v = inputs.find("v", set).map_or_else(columns, Ok)?;
        let call = raw::Call { causal: Causal::BottomRight, ..raw::Call::new(inputs.view("q", set)?, k, v) };
        let (pages, query_offsets) = (inputs.find("pages", set), inputs.find("cu_seqlens_q", set));
        let scales = CacheScales { k: inputs.find("k_scale", set), v: inputs.find("v_scale", set) };
        let cache = Cache { pages, query_offsets, scales, batch_invariant, ..Cache::new(inputs.view("lengths", set)?) };
        Ok((call, cache))
    }
}

/// One number if all are equal, and else their range.
fn spread(counts: &[usize]) -> String {
    let (min, max) = (counts.iter().min().unwrap_or(&0), counts.iter().max().unwrap_or(&0));
    if min == max { max.to_string() } else { format!("{min}..{max}") }
}

impl Operation for Decode {
    fn kind(&self) -> &'static str {
        KIND.name
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn describe(&self) -> String {
        let Self { dtype, heads, kv_heads, dim, value_dim, .. } = self;
        let (batch, queries, keys) = (self.keys.len(), spread(&self.queries), spread(&self.keys));
        let dims = if dim == value_dim { dim.to_string() } else { format!("{dim}/{value_dim}") };
        let mut words = vec![format!("decode {dtype} ({batch}, {queries}/{keys}, {heads}/{kv_heads}, {dims})")];
        words.extend(self.fp8.then(|| "FP8 cache".into()));
        words.extend(self.latent.then(|| "latent".into()));
        words.extend(self.page_size.map(|size| format!("pages of {size}")));
        words.join(" ")
    }

    fn fields(&self) -> Value {
        let listed = |counts: &[usize]| {
            (counts.len() <= MAX_LISTED || counts.iter().any(|&count| count != counts[0])).then(|| json!(counts))
        };
        let mut fields = json!({
            "batch": self.keys.len(),
            "seq_len": self.queries.iter().max(),
            "kv_len": self.longest(),
            "lengths": listed(&self.queries),
            "kv_lengths": listed(&self.keys),
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.dim,
            "value_dim": self.value_dim,
            "latent": self.latent,
            "page_size": self.page_size,
        });
        if self.fp8 {
            fields["fp8_cache"] = true.into();
        }
        fields
    }

    fn work(&self) -> Result<Work> {
        let sequences =
            self.queries.iter().zip(&self.keys).map(|(&queries, &keys)| [queries, keys].map(|it| it as f64));
        let pairs: f64 = sequences.map(|[queries, keys]| queries * (keys - (queries - 1.0) / 2.0)).sum();
        let [queries, keys] = [&self.queries, &self.keys].map(|counts| counts.iter().sum::<usize>() as f64);
        let of_query = self.heads as f64 * (self.dim + self.value_dim) as f64;
        let of_key = self.kv_heads as f64 * (self.dim + if self.latent { 0 } else { self.value_dim }) as f64;
        let bytes = queries * of_query * self.dtype.bytes() as f64 + keys * of_key * self.cache_type().bytes() as f64;
        Ok(Work { flops: (2.0 * pairs * of_query) as u64, bytes: bytes as u64, rate: Rate::Bytes })
    }

    fn sequences(&self) -> usize {
        self.keys.len()
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let integers = |name, list: Vec<i32>| {
            Ok(Input::integers(name, View::contiguous(name, 0, DType::I32, &[list.len()])?, list))
        };
        // Peers without pages copy the caches beforehand.
        let cache = |name, dim| {
            Ok(Input { refreshed: false, ..Input::random(name, self.cache(name, dim)?, Distribution::Normal) })
        };
        let q = Input::random("q", self.tokens("q", self.dim)?, Distribution::Normal);
        let mut inputs =
            vec![Ok(q), cache("k", self.dim), integers("lengths", self.keys.iter().map(|&keys| keys as i32).collect())];
        inputs.extend((!self.latent).then(|| cache("v", self.value_dim)));
        inputs.extend(self.is_packed().then(|| integers("cu_seqlens_q", cu_seqlens(&self.queries))));
        inputs.extend(self.fp8.then(|| self.scales("k_scale", 0.8)));
        inputs.extend((self.fp8 && !self.latent).then(|| self.scales("v_scale", 0.9)));
        if let Some(size) = self.page_size {
            let (shape, own) = ([self.keys.len(), self.longest().div_ceil(size)], self.clone());
            let layout = View::contiguous("pages", 0, DType::I32, &shape)?;
            inputs.push(Ok(Input::given("pages", layout, move || own.page_table(size))));
        }
        inputs.into_iter().collect()
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(vec![self.tokens("out", self.value_dim)?])
    }

    fn modes(&self) -> Vec<&'static str> {
        [OURS].into_iter().chain(self.invariant.then_some(INVARIANT)).collect()
    }

    fn prepare<'a>(&'a self, mode: &str, _: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| self.arguments(inputs, set, mode == INVARIANT))?;
        Ok(Box::new(move |caller, set, results| {
            let (call, cache) = &sets[set];
            // SAFETY: the contract of `Call`. Nothing is appended to the cache.
            unsafe { raw::attention_cached(caller, call, cache, results[0], None) }.map(drop)
        }))
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let (call, cache) = self.arguments(inputs, 0, false)?;
        let expectation =
            Expectation::cached(&CachedProblem::new(&call, &cache)?, &inputs.memory(), inputs.coverage())?;
        Ok(Box::new(move |results, memory| Ok(vec![expectation.tensors[0].judge(&results[0], memory)?])))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        let dtype = change.only_type("attention over a cache")?;
        Ok((dtype != self.dtype).then(|| Rc::new(Self { dtype, ..self.clone() }) as _))
    }

    /// Halves the batch if it is large, and otherwise the lengths.
    fn halved(&self) -> Option<Rc<dyn Operation>> {
        let half = |counts: &[usize]| match counts.len() {
            count @ 9.. => counts[..count / 2].to_vec(),
            _ => counts.iter().map(|count| count.div_ceil(2)).collect(),
        };
        let halved = Self { queries: half(&self.queries), keys: half(&self.keys), ..self.clone() };
        (halved.keys != self.keys).then(|| Rc::new(halved) as _)
    }
}
